//! Packing skills, and installing them from registries on real HTTPS servers.

use serde_json::{Value, json};

use crate::servers::Server;
use crate::terminal::Terminal;
use crate::world::*;

/// Packs the skill `name`, whose script prints its version, into a server's folder.
fn publish(w: &World, server: &Server, name: &str, version: &str) {
    let folder = w.skill_at(
        format!("../sources/{name}"),
        &format!("version: {version}"),
        &[("scripts/a.sh", &format!("echo {version}"))],
    );
    w.ok(format!("skills pack {} --name Castor --out {}", folder.display(), server.folder.display()));
}

fn with_registry() -> (World, Server) {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "registry", &[]);
    publish(&w, &server, "tool", "1.0.0");
    expect!(w.json(["skills", "registry", "add", &format!("{}/index.json", server.url())]), "name": "castor");
    (w, server)
}

/// Makes the index offer `tool` 2.0.0 as the server's `next.zip`, with some fields changed.
fn offer(w: &World, server: &Server, changes: Value) {
    let sha256 = w.host_sh(&format!("sha256sum < {}/next.zip", server.folder.display()));
    let mut entry = json!({"name": "tool", "version": "2.0.0", "archive_url": "next.zip", "sha256": sha256[..64]});
    changes.as_object().into_iter().flatten().for_each(|(key, value)| entry[key] = value.clone());
    w.write(server.folder.join("index.json"), json!({"version": 1, "skills": [entry]}).to_string());
}

fn make_archive(w: &World, server: &Server, kind: &str) {
    w.host_sh(&format!(
        "python3 {}/tests/fixtures/archives.py {kind} {}/next.zip",
        repository().display(),
        server.folder.display()
    ));
}

#[test]
fn a_skill_is_found_installed_updated_and_removed() {
    let (w, server) = with_registry();
    publish(&w, &server, "lit-review", "1.9.0");
    assert_eq!(column(&w.json("skills search a TEST"), "name"), ["lit-review", "tool"]);
    assert_eq!(column(&w.json("skills search test review"), "name"), ["lit-review"]);
    expect!(w.json("skills install castor/lit-review"), "state": "installed", "needs_review": true);
    expect!(w.json("skills install castor/tool --project"), "path": (w.work.join(".agents/skills/tool")));
    w.refused("run lit-review", "NEEDS_APPROVAL", "reviewed");
    w.ok("skills trust lit-review --yes");
    assert_eq!(w.ok("run lit-review"), "1.9.0\n");
    expect!(w.json("skills list"), "0/installed": ["castor", "1.9.0"], "1/source": "project");

    publish(&w, &server, "lit-review", "1.10.0");
    let updated = w.json("skills update");
    expect!(updated, "0/state": "updated", "0/previous": "1.9.0", "0/needs_review": true, "1/state": "current");
    w.refused("run lit-review", "NEEDS_APPROVAL", "reviewed");
    assert_eq!(w.ok("run lit-review --yes"), "1.10.0\n");
    w.refused("skills install castor/lit-reviw", "SKILL_NOT_FOUND", "lit-review");
    w.refused("skills install castor/tool@3", "SKILL_NOT_FOUND", "1.0.0");

    w.ok("skills registry remove castor");
    assert_eq!(w.ok("run tool --yes"), "1.0.0\n");
    w.refused("skills update tool", "NOT_FOUND", "registry add");
    w.ok("skills uninstall lit-review tool");
    assert_eq!(w.host_sh("find .agents/skills ../blitz/skills -mindepth 1"), "");
}

#[test]
fn an_install_on_a_terminal_leads_into_the_review() {
    let (w, _server) = with_registry();
    let mut terminal = Terminal::blitz(&w, "skills install castor/tool");
    assert_has(&terminal.answer("Trust these scripts?", "y\n"), "echo 1.0.0");
    terminal.finish();
    assert_eq!(w.ok("run tool"), "1.0.0\n");
}

#[test]
fn neither_a_folder_of_the_users_nor_an_edit_is_lost_unasked() {
    let (w, server) = with_registry();
    for own in ["tool", "group/tool"] {
        let own = w.skill(own, "", &[]);
        for words in ["install castor/tool", "install castor/tool --force"] {
            w.refused(format!("skills {words}"), "CONFLICT", "not installed by blitz");
        }
        w.refused("skills uninstall tool --force", "SKILL_NOT_FOUND", "tool");
        std::fs::remove_dir_all(own).unwrap();
    }
    w.ok("skills install castor/tool");
    let folder = w.home.join("skills/tool");
    let edits = [
        "echo more >> scripts/a.sh",
        "touch notes",
        "chmod +x SKILL.md",
        "git init -q",
        "touch .blitz/mine",
        "echo A=1 > .env",
    ];
    for (minor, edit) in (1..).zip(edits) {
        publish(&w, &server, "tool", &format!("1.{minor}.0"));
        w.host_sh(&format!("cd {}; {edit}", folder.display()));
        let edited = tree(&folder);
        for words in ["update tool", "install castor/tool", "uninstall tool"] {
            w.refused(format!("skills {words}"), "CONFLICT", "edited");
        }
        assert!(!w.output("skills update").status.success());
        assert_eq!(tree(&folder), edited);
        w.ok("skills install castor/tool --force");
    }
    // A copy of an installed folder is the user's own.
    w.host_sh("cp -r ../blitz/skills/tool ../blitz/skills/mine");
    w.refused("skills uninstall mine", "SKILL_NOT_FOUND", "mine");
}

#[test]
fn archives_from_zip_python_macos_and_windows_install() {
    let (w, server) = with_registry();
    for kind in ["zip", "python", "finder", "powershell", "planted"] {
        if kind == "zip" {
            w.skill_at("../made/tool", "", &[("scripts/café.sh", "echo zip")]);
            w.host_sh("cd ../made; chmod +x tool/scripts/*; zip -qr ../registry/next.zip tool");
        } else {
            make_archive(&w, &server, kind);
        }
        offer(&w, &server, json!({}));
        w.ok("skills install castor/tool");
        assert_eq!(w.ok("run tool café --yes"), format!("{kind}\n"));
        let listing = w.host_sh("cd ../blitz/skills/tool; find . -type f | LC_ALL=C sort; stat -c %a scripts/*");
        assert_eq!(listing, "./.blitz/install.json\n./SKILL.md\n./scripts/café.sh\n755\n");
    }
}

#[test]
fn a_hostile_index_or_archive_is_refused_with_the_old_install_intact() {
    let (w, server) = with_registry();
    w.ok("skills install castor/tool");
    let before = tree(&w.home.join("skills"));
    let refused = |name: &str, code: &str, needle: &str| {
        w.refused(format!("skills install castor/{name}"), code, needle);
        assert_eq!(tree(&w.home.join("skills")), before);
        assert_eq!(w.host_sh("find .. -name '*escaped*'"), "");
    };
    for (kind, code, needle) in [
        ("link", "INVALID_SKILL", "link"),
        ("duplicate", "INVALID_SKILL", "one name"),
        ("respelled", "INVALID_SKILL", "twice"),
        ("file-as-folder", "INVALID_SKILL", "twice"),
        ("outward", "INVALID_SKILL", "leads out"),
        ("backslashes", "INVALID_SKILL", "leads out"),
        ("absolute", "INVALID_SKILL", "leads out"),
        ("understated", "INVALID_SKILL", "café.sh"),
        ("overstated", "INVALID_SKILL", "café.sh"),
        ("huge", "TOO_LARGE", "4 GB"),
        ("truncated", "INVALID_SKILL", "nothing was installed"),
        ("misnamed", "INVALID_SKILL", "name: tool"),
        ("two-folders", "INVALID_SKILL", "SKILL.md"),
    ] {
        make_archive(&w, &server, kind);
        offer(&w, &server, json!({}));
        refused("tool", code, needle);
    }
    make_archive(&w, &server, "python");
    let local = format!("file://{}/next.zip", server.folder.display());
    for (changes, code, needle) in [
        (json!({"sha256": "0".repeat(64)}), "INVALID_SKILL", "SHA-256"),
        (json!({"sha256": null}), "INVALID_SKILL", "sha256"),
        (json!({"version": "../../escaped"}), "INVALID_SKILL", "not a version"),
        (json!({"name": "../escaped"}), "INVALID_SKILL", "not a name"),
        (json!({"archive_url": local}), "DOWNLOAD_FAILED", "https"),
        (
            json!({"archive_url": format!("http://localhost:{}/next.zip", server.port)}),
            "DOWNLOAD_FAILED",
            "not an https",
        ),
    ] {
        offer(&w, &server, changes.clone());
        refused(changes["name"].as_str().unwrap_or("tool"), code, needle);
    }
    // An index that has gone back is not followed.
    offer(&w, &server, json!({"version": "0.9"}));
    expect!(w.json("skills update"), "0/state": "current");
    w.write(server.folder.join("index.json"), r#"{"version": 2, "skills": []}"#);
    refused("tool", "INVALID_INPUT", "only 1");
}

#[test]
fn the_token_goes_only_to_the_registrys_own_origin() {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "registry", &["--token", "MARKER"]);
    let other = Server::start_tls(&mut w, "other", &[]);
    publish(&w, &server, "tool", "1.0.0");
    let add = ["skills", "registry", "add", &format!("{}/", server.url()), "--token-stdin"];
    w.refused([add[0], add[1], add[2], add[3]], "DOWNLOAD_FAILED", "--token-stdin");
    assert!(!feed(w.spawn(add), b"wrong\n").status.success());
    assert_eq!(w.json("skills registry list"), json!([]));
    assert_has(&succeeded(feed(w.spawn(add), b"\xef\xbb\xbfMARKER\r\n")), "token is kept in");
    assert_eq!(
        w.host_sh("stat -c %a ../blitz/state/tokens/*; grep -rla MARKER ../blitz --exclude-dir tokens || true"),
        "600\n"
    );

    make_archive(&w, &server, "python");
    make_archive(&w, &other, "python");
    let elsewhere = format!("{}/next.zip", other.url());
    w.write(server.folder.join("moved.zip.redirect"), &elsewhere);
    w.write(server.folder.join("near.zip.redirect"), "/next.zip");
    for address in ["near.zip", "moved.zip", &elsewhere] {
        offer(&w, &server, json!({"archive_url": address}));
        w.ok("skills install castor/tool");
    }
    assert_eq!(column(&json!(other.requests()), "path"), ["/next.zip", "/next.zip"]);
    assert_lacks(&json!(other.requests()).to_string(), "MARKER");
    w.refused(format!("exec --read {}/state/tokens -- true", w.home.display()), "POLICY_DENIED", "never shown");
    w.ok("skills registry remove castor");
    assert_eq!(w.host_sh("ls ../blitz/state/tokens"), "");
}

#[test]
fn the_token_is_kept_in_a_real_keychain() {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "registry", &["--token", "MARKER"]);
    publish(&w, &server, "tool", "1.0.0");
    w.prepend_path(&built(""));
    // The bus wants an account, which the ordinary user of the tests lacks.
    let passwd = w.write("../passwd", format!("me:x:{}:0::/:/bin/sh\n", rustix::process::geteuid().as_raw()));
    let session = format!(
        "export XDG_RUNTIME_DIR=$HOME; printf password | gnome-keyring-daemon --foreground --unlock --components=secrets >/dev/null 2>&1 &
        trap 'kill $!' EXIT
        until dbus-send --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.ListNames | grep -q secrets; do sleep 0.1; done
        echo MARKER | blitz skills registry add {}/index.json --token-stdin; grep -rla MARKER ../blitz ~ || echo nowhere else
        secret-tool lookup application blitz; echo; blitz skills install castor/tool
        blitz skills registry remove castor; secret-tool lookup application blitz || echo forgotten",
        server.url()
    );
    let mut command = w.unconfined("bwrap");
    command.args(["--dev-bind", "/", "/", "--cap-drop", "ALL", "--bind"]).arg(passwd).args([
        "/etc/passwd",
        "timeout",
        "80",
        "dbus-run-session",
        "--",
        "bash",
        "-ec",
        &session,
    ]);
    let printed = succeeded(command.output().unwrap());
    ["kept in the system keychain", "nowhere else\nMARKER\ninstalled", "forgotten"]
        .iter()
        .for_each(|part| assert_has(&printed, part));
}

#[test]
fn one_unreachable_registry_does_not_stop_a_search() {
    let (w, server) = with_registry();
    let plain = Server::start(&w, "plain", &[]);
    publish(&w, &plain, "other", "1.0.0");
    w.refused(format!("skills registry add {}/other-1.0.0.zip", plain.url()), "INVALID_INPUT", "index.json");
    w.refused("skills registry add ../plain", "CONFLICT", "--name");
    w.refused("skills registry add http://registry.example.test/index.json", "INVALID_INPUT", "https");
    w.ok(format!("skills registry add {}/?key=MARKER --name plain", plain.url()));
    w.ok("skills install plain/other --project");
    assert_lacks(&w.read(".agents/skills/other/.blitz/install.json"), "MARKER");
    expect!(w.json("skills update"), "0/state": "current");
    w.ok("skills registry add ../plain --name local");
    w.ok("skills install local/other");
    w.refused("skills install plain/other", "CONFLICT", "--force");
    drop(server);
    let found = w.output("skills search --json");
    assert_has(&lossy(&found.stderr), "registry castor");
    assert_eq!(column(&succeeded(found).parse().unwrap(), "registry"), ["local", "plain"]);
}

#[test]
fn a_skill_of_many_files_packs_alike_on_one_processor_and_installs_whole() {
    let mut w = World::new();
    let folder = w.skill_at("skills/many", "", &[]);
    (0..200).for_each(|number| _ = w.write(folder.join(format!("{}/{number}", number % 3)), "text".repeat(number)));
    w.ok("skills pack --name ours --out first");
    w.ok("skills registry add first");
    w.ok("skills install ours/many");
    w.host_sh(&format!("diff -r -x .blitz skills/many {}/skills/many", w.home.display()));
    w.stop();
    w.start_daemon(&["taskset", "-c", "0"]);
    w.ok("skills pack ./skills/many --name ours --out second");
    assert_eq!(tree(&w.work.join("first")), tree(&w.work.join("second")));
}

#[test]
fn packing_is_reproducible_and_leaves_blocked_files_out() {
    let w = World::new();
    let pack = |out: &str| w.json(["skills", "pack", "--out", out, "--name", "ours"]);
    w.skill_at(
        "skills/tool",
        "metadata: {version: '1.0'}",
        &[("scripts/a.sh", "echo 1"), (".env", "MARKER"), ("b", "")],
    );
    w.skill_at("skills/plain", "", &[]);
    w.host_sh("ln -s ../.env skills/tool/scripts/secret; ln -s a.sh skills/tool/scripts/b.sh");
    expect!(pack("first"), "1/version": "1.0", "1/left_out": [".env", "scripts/secret"]);
    w.host_sh("mv skills old; umask 077; cp -r old skills; touch -d 2001-01-01 skills/tool/b");
    pack("second");
    assert_eq!(tree(&w.work.join("first")), tree(&w.work.join("second")));
    assert_eq!(
        w.host_sh("python3 -m zipfile -e first/tool-1.0.zip out; cat out/scripts/b.sh; grep -r MARKER out || true"),
        "echo 1"
    );

    w.host_sh(r#"sed -i 's/"name": "tool"/"castor_id": "sk_1", &/' first/index.json; echo 2 | tee -a skills/tool/b skills/plain/SKILL.md"#);
    let published = tree(&w.work.join("first"));
    assert_refused(&pack("first"), "CONFLICT", "Raise `version`");
    assert_eq!(tree(&w.work.join("first")), published);
    w.ok("skills pack tool --out first --force");
    w.ok("skills registry add first");
    expect!(w.json("skills search"), "0/name": "plain", "1/castor_id": "sk_1");
    w.ok("skills install ours/plain");
    w.refused("skills pack tool --out skills/tool/dist", "INVALID_INPUT", "within");
    w.host_sh("mkdir registry; ln -s /dev/zero registry/index.json");
    w.refused("skills pack tool", "IO", "index.json");
}

#[test]
fn a_kill_at_any_step_of_an_update_leaves_one_whole_version() {
    let (mut w, server) = with_registry();
    let (index, folder) = (server.folder.join("index.json"), w.home.join("skills/tool"));
    w.ok("skills install castor/tool");
    let (old, before) = (w.read(&index), tree(&folder));
    publish(&w, &server, "tool", "2.0.0");
    w.ok("skills update");
    let (new, after) = (w.read(&index), tree(&folder));
    let set_up = |w: &World| {
        w.write(&index, &old);
        w.ok("skills install castor/tool");
        assert_eq!(w.host_sh("ls -A ../blitz/skills"), "tool\n");
        w.write(&index, &new);
    };
    let check = |w: &World| {
        assert!([&before, &after].contains(&&tree(&folder)));
        assert_eq!(column(&w.json("skills list"), "name"), ["tool"]);
    };
    let interrupted =
        w.kill_at_each(&["mkdirat", "write", "renameat2", "unlinkat"], "skills update tool", set_up, check);
    assert!(interrupted >= 15, "only {interrupted} updates were interrupted");
}

#[test]
fn a_projects_linked_folder_of_skills_is_not_taken_for_its_installs() {
    let w = World::new();
    let name = "tool";
    w.skill_at("../tool", "", &[]);
    ["skills pack ../tool --name ours", "skills registry add registry", "skills install ours/tool --project"]
        .iter()
        .for_each(|words| drop(w.ok(*words)));
    w.host_sh("mv .agents/skills ../elsewhere; ln -s ../../elsewhere .agents/skills");
    assert_eq!(w.json("skills update"), json!([]));
    expect!(w.json(["skills", "uninstall", name]), "error/code": "SKILL_NOT_FOUND");
    assert!(w.has(format!("../elsewhere/{name}/SKILL.md")));
}

#[test]
fn a_project_cannot_claim_the_provenance_of_a_registry() {
    let (w, _server) = with_registry();
    let (receipt_path, script) = (".agents/skills/tool/.blitz/install.json", ".agents/skills/tool/scripts/a.sh");
    w.ok("skills install castor/tool --project");
    let genuine: Value = w.read(receipt_path).parse().unwrap();
    let assert_unverified = || {
        let listed = w.json("skills list");
        expect!(listed, "0/installed": null);
        assert_has(text(&listed[0]["findings"][0]["message"]), "unverified");
    };
    for (version, needs_force) in [("1.0.0", false), ("99.0.0", true)] {
        w.write(script, "echo forged");
        assert_unverified();
        w.refused("skills update tool", "CONFLICT", "edited");

        let mut forged = genuine.clone();
        forged["content_hash"] = w.json("skills show tool")["content_hash"].clone();
        forged["origin"]["version"] = version.into();
        w.write(receipt_path, forged.to_string());
        w.host_sh(&format!("touch {script}"));
        assert_unverified();
        if needs_force {
            w.refused("skills update tool", "CONFLICT", "cannot be verified");
        }
        expect!(w.json(format!("skills update tool {}", if needs_force { "--force" } else { "" })), "0/state": "updated");
        assert_eq!(w.read(script), "echo 1.0.0");
        expect!(w.json("skills list"), "0/installed": ["castor", "1.0.0"], "0/findings": []);
    }
}

#[test]
fn installs_of_release_0_4_0_and_of_other_users_can_be_updated_and_removed() {
    let (mut w, server) = with_registry();
    publish(&w, &server, "mine", "1.0.0");
    w.ok("skills install castor/tool --project");
    w.ok("skills install castor/mine");
    let run_sql = |w: &mut World, sql: &str| {
        w.stop();
        let code = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
        succeeded(
            w.unconfined("python3").args(["-c", code]).arg(w.home.join("state/blitz.db")).arg(sql).output().unwrap(),
        );
    };
    // Release 0.4.0 left only the audit records.
    run_sql(&mut w, "DELETE FROM installs");
    expect!(w.json("skills list"), "0/installed": ["castor", "1.0.0"], "1/installed": ["castor", "1.0.0"]);
    // Another user of the project has no record at all.
    run_sql(&mut w, "DELETE FROM installs; DELETE FROM audit WHERE event = 'skill-install'");
    expect!(w.json("skills list"), "0/installed": ["castor", "1.0.0"], "1/installed": null);
    expect!(w.json("skills update"), "0/state": "current", "1/state": "current");
    expect!(w.json("skills list"), "1/installed": ["castor", "1.0.0"]);
    run_sql(&mut w, "DELETE FROM installs; DELETE FROM audit WHERE event = 'skill-install'");
    w.ok("skills uninstall mine tool");
    assert_eq!(w.json("skills list"), json!([]));
}

#[test]
fn an_archive_with_too_many_entries_or_directories_is_refused_before_it_is_unpacked() {
    let (w, server) = with_registry();
    let code = "import sys, zipfile\nwith zipfile.ZipFile(sys.argv[1], 'w') as archive:\n  \
                for index in range(int(sys.argv[2])): archive.writestr(str(index) + sys.argv[3], '')";
    for (entry_count, suffix, code_name, expected) in [
        (900, "a".repeat(60_000), "TOO_LARGE", "central directory"),
        (2100, "/a".repeat(100), "TOO_LARGE", "200000 directories"),
        (1, "/a".repeat(1000), "INVALID_SKILL", "128 components"),
    ] {
        let mut python = w.unconfined("python3");
        python.args(["-c", code]).arg(server.folder.join("next.zip")).args([entry_count.to_string(), suffix]);
        succeeded(python.output().unwrap());
        offer(&w, &server, json!({}));
        w.refused("skills install castor/tool", code_name, expected);
    }
}
