//! Cutting, promoting, signing and running versions.

use serde_json::{Value, json};

use crate::servers::Server;
use crate::world::*;

pub fn write_tool(w: &World, word: &str) {
    w.skill_at("skills/tool", "", &[("scripts/a.sh", &format!("echo {word}"))]);
}

/// Cuts a new version of `tool` that prints `word`, and gives its id.
pub fn cut(w: &World, word: &str) -> String {
    write_tool(w, word);
    let version = w.json("skills cut tool");
    expect!(version, "created": true, "head": true, "status": "CANDIDATE");
    text(&version["id"]).into()
}

#[test]
fn content_names_a_version_and_only_new_content_moves_the_head() {
    let w = World::new();
    let (first, second) = (cut(&w, "one"), cut(&w, "two"));
    write_tool(&w, "one");
    w.write("skills/tool/.env", "MARKER");
    expect!(w.json("skills cut tool"), "created": false, "id": first, "version": 1, "head": false);
    w.ok("skills sign tool@1");
    w.ok("skills promote tool@1 --yes");
    expect!(w.json("skills versions tool"), "0/id": first, "0/status": "ELIGIBLE", "1/version": 2, "1/head": true);
    // For text in ASCII, sorted keys and no spaces are RFC 8785's form.
    w.write("../snapshot.json", w.json("skills versions tool@1")[0]["snapshot"].to_string());
    assert_eq!(w.host_sh("sha256sum < ../snapshot.json")[..64], first);
    assert_eq!(w.host_sh("grep -rla MARKER ../blitz || true"), "");
    // Two scripts and the one SKILL.md.
    assert_eq!(w.host_sh("ls ../blitz/state/store/objects | wc -l"), "3\n");

    w.host_sh("rm -r skills");
    w.skill_at("skills/tool@1", "", &[("scripts/a.sh", "echo impostor")]);
    for (version, word) in [("1", "one\n"), (&first, "one\n"), (&second[..10], "two\n"), ("head", "two\n")] {
        expect!(w.json(format!("run tool@{version} --yes")), "stdout": word);
    }
    expect!(w.json("run tool@2 --yes"), "skill_version": second);
    assert_eq!(w.ok("skills read tool@1 scripts/a.sh"), "echo one");
    w.refused("run tool@3", "SKILL_NOT_FOUND", "tool@3");
    w.refused("run tool@1 --workspace ../user", "SKILL_NOT_FOUND", "this workspace");
    w.refused("skills add-package tool@1 six", "INVALID_INPUT", "never changes");

    w.refused("skills retire tool", "INVALID_INPUT", "tool@2");
    expect!(w.json("skills retire tool@2"), "status": "RETIRED", "id": second);
    for words in ["run tool@2 --yes", "skills promote tool@2", "exec --skill tool@2 -- true"] {
        w.refused(words, "CONFLICT", &second);
    }
}

#[test]
fn a_version_has_the_trust_of_its_folder_and_outlasts_the_collection_of_garbage() {
    let mut w = World::new();
    cut(&w, "one");
    w.refused("run tool@1", "NEEDS_APPROVAL", "skills trust tool@1");
    w.ok("skills trust tool --yes");
    w.ok("run tool@1");
    write_tool(&w, "two");
    w.ok("skills trust tool --yes");
    w.stop();
    w.host_sh("touch -d 2001-01-01 ../blitz/state/store/trees/*; echo orphan > ../blitz/state/store/objects/orphan");
    w.ok("runs list");
    eventually("garbage is collected", || !w.has("../blitz/state/store/objects/orphan"));
    assert_eq!(w.ok("run tool@1"), "one\n");
}

#[test]
fn concurrent_cuts_make_one_version_for_each_content() {
    let w = World::new();
    (0..6).for_each(|number| {
        drop(w.skill_at(format!("../{number}/tool"), "", &[("scripts/a.sh", &format!("echo {number}"))]))
    });
    let cuts = Vec::from_iter((0..24).map(|number| w.spawn(format!("skills cut ../{}/tool --json", number % 6))));
    let cuts = Vec::from_iter(cuts.into_iter().map(|cut| parse(feed(cut, b""))));
    assert_eq!(cuts.iter().filter(|cut| cut["created"] == true).count(), 6);
    cuts.iter()
        .zip(cuts.iter().skip(6))
        .for_each(|(a, b)| assert_eq!((&a["id"], &a["version"]), (&b["id"], &b["version"])));
    let versions = w.json("skills versions");
    assert_eq!(
        Value::from_iter(versions.as_array().unwrap().iter().map(|each| each["version"].clone())),
        json!([1, 2, 3, 4, 5, 6])
    );
}

#[test]
fn a_kill_at_any_step_of_a_cut_loses_nothing() {
    let mut w = World::new();
    cut(&w, "first");
    let round = std::cell::Cell::new(0);
    let check = |w: &World| {
        expect!(w.json("skills cut tool"), "version": (round.get() + 1), "head": true);
        assert_eq!(w.ok("skills read tool@head scripts/a.sh"), format!("echo {}", round.get()));
        assert_eq!(w.ok("skills read tool@1 scripts/a.sh"), "echo first");
    };
    let set_up = |w: &World| write_tool(w, &(round.replace(round.get() + 1) + 1).to_string());
    let interrupted = w.kill_at_each(&["write", "renameat", "pwrite64"], "skills cut tool", set_up, check);
    assert!(interrupted >= 10, "only {interrupted} cuts were interrupted");
    w.ok("audit verify");
}

#[test]
fn a_version_keeps_its_packages_whatever_happens_to_the_index() {
    let mut w = World::new();
    let index = Server::start_index(&mut w);
    let publish = |version: &str| {
        index.publish(json!({"name": "alpha", "version": version, "needs": ["beta"]}));
        index.publish(json!({"name": "beta", "version": version}));
        index.publish(json!({"name": "left", "version": version, "npm": {"dependencies": {"right": "*"}}}));
        index.publish(json!({"name": "right", "version": version, "npm": {}}));
    };
    publish("1.0.0");
    let files = [
        ("requirements.txt", "alpha"),
        ("package.json", r#"{"dependencies": {"left": "*"}}"#),
        ("scripts/py.py", "import alpha, beta; print(alpha.VERSION, beta.VERSION)"),
        ("scripts/js.cjs", "console.log(require('left').version, require('right').version)"),
    ];
    w.skill_at("skills/tool", "", &files);
    w.refused("skills cut tool", "NEEDS_APPROVAL", "alpha");
    let id = w.json("skills cut tool --yes")["id"].clone();
    let has = |skill: &str, versions: &str| {
        ["py", "js"].iter().for_each(|script| assert_eq!(w.ok(["run", skill, script, "--yes"]), versions))
    };

    publish("2.0.0");
    w.ok("envs refresh");
    has("tool", "2.0.0 2.0.0\n");
    has("tool@1", "1.0.0 1.0.0\n");
    expect!(w.json("skills cut tool"), "created": false, "id": id);
    w.ok("envs prune --all");
    has("tool@1", "1.0.0 1.0.0\n");
    assert_eq!(
        w.ok(["exec", "--skill", "tool@1", "--yes", "--", "python", "-c", "import beta; print(beta.VERSION)"]),
        "1.0.0\n"
    );

    w.write("skills/tool/more", "");
    w.ok("skills cut tool");
    w.host_sh("rm ../index/beta/beta-1*");
    w.ok("envs refresh");
    drop(index);
    w.host_sh("rm -r skills");
    w.ok("envs prune");
    has("tool@1", "1.0.0 1.0.0\n");
    has("tool@2", "2.0.0 2.0.0\n");
    ["tool@1", "tool@2"].into_iter().for_each(|version| drop(w.ok(["skills", "retire", version])));
    w.ok("envs prune");
    assert_eq!(w.json("envs list"), json!([]));
}

on_each_backend! {
    fn eval_cases_run_in_the_sandbox_on_their_own_files(w) {
        w.policy(&format!("sandbox = '{}'", w.sandbox));
        w.write("real.txt", "MARKER");
        let code = "ls; cat - data/in; echo $1 >> data/in; echo made > $SKILL_OUTPUT/out; echo odd >&2; exit 3";
        let case = "\u{feff}[[case]]\r\nargs = ['two words']\r\nstdin = '''\r\nfed\r\n'''\r\nfiles.'data/in'.from = 'sample'\r\n\
            [case.expect]\r\nexit_code = 3\r\nstdout = \"data\\nfed\\n1\\n\"\r\nstderr.contains = 'od'\r\n\
            output.out = \"made\\n\"\r\nfiles.'data/in' = \"1\\ntwo words\\n\"\r\n";
        w.skill_at("skills/tool", "", &[("scripts/a.sh", code), ("sample", "1\n"), ("Evals.toml", case)]);
        w.ok("skills cut tool");
        let before = tree(&w.work);
        w.refused("skills promote tool@1", "NEEDS_APPROVAL", "--yes");
        let promoted = w.json("skills promote tool@1 --yes");
        expect!(promoted, "status": "ELIGIBLE", "evidence/0/passed": true, "evidence/0/cases/0/sandbox": (w.sandbox));
        expect!(promoted, "evidence/0/cases/0/stderr": "odd\n");
        assert_has(&w.ok(["runs", "logs", text(&promoted["evidence"][0]["cases"][0]["run_id"])]), "fed");
        assert_eq!(tree(&w.work), before);
    }
}

#[test]
fn each_unmet_expectation_or_rule_of_the_policy_keeps_a_version_a_candidate() {
    let w = World::new();
    write_tool(&w, "one; echo 1 > file");
    for (expectation, code, needle) in [
        ("exit_code = 1", "GATE_FAILED", "exited with 0"),
        ("stdout = 'one'", "GATE_FAILED", r#"has "one\n" where "one""#),
        ("stdout.contains = 'two'", "GATE_FAILED", "lacks"),
        ("stderr = 'x'", "GATE_FAILED", "stderr"),
        ("output.report = ''", "GATE_FAILED", "report"),
        ("files.file = '2'", "GATE_FAILED", "the file file"),
        ("files.'../file' = ''", "INVALID_SKILL", "cannot name a file"),
        ("stdot = ''", "INVALID_SKILL", "stdout"),
        ("stdout.contain = ''", "INVALID_SKILL", "contains"),
    ] {
        w.write("skills/tool/evals.toml", format!("[[case]]\nexpect.{expectation}"));
        w.ok("skills cut tool");
        w.refused("skills promote tool --yes", code, needle);
        let passed = (code == "GATE_FAILED").then_some(false);
        expect!(w.json("skills versions tool@head"), "0/status": "CANDIDATE", "0/evidence/0/passed": passed);
    }
    w.write("skills/tool/evals.toml", "");
    w.ok("skills cut tool");
    w.refused("skills promote tool --yes", "INVALID_SKILL", "`case`");
    w.write("skills/tool/evals.toml", "[[case]]\nexpect.files.file = \"1\\n\"");
    w.ok("skills cut tool");
    w.write(".blitz/settings.toml", "skills.policy.languages = ['python']");
    w.refused("skills promote tool --yes", "POLICY_DENIED", "shell");
    w.write(".blitz/settings.toml", "skills.policy.undeclared_writes = 'deny'");
    w.refused("skills promote tool --yes", "GATE_FAILED", "file");
    w.write(".blitz/settings.toml", "");
    expect!(w.json("skills promote tool --yes"), "status": "ELIGIBLE", "evidence/1/passed": true);
}

#[test]
fn the_policy_can_trust_signers_in_place_of_hashes() {
    let w = World::new();
    let (signed, _) = (cut(&w, "one"), cut(&w, "two"));
    w.refused("skills verify tool@1", "BAD_SIGNATURE", "not signed");
    w.host_sh("cd ..; openssl genpkey -algorithm ed25519 | sed 's/$/\\r/' > key.pem");
    let signature = w.json("skills sign tool@1 --key ../key.pem")["signatures"][0].clone();
    let own = w.json("skills sign tool@2")["signatures"][0]["signer"].clone();
    assert_eq!(w.host_sh("stat -c %a ../blitz/state/signing-key.pem"), "600\n");
    w.host_sh(&format!(
        "cd ..; printf 'blitz skill version {signed}' > message; echo {} | tr a-f A-F | basenc -d --base16 > signature
        openssl pkeyutl -verify -rawin -inkey key.pem -in message -sigfile signature",
        text(&signature["signature"])
    ));
    w.refused(["skills", "verify", "tool@1", "--signer", text(&own)], "BAD_SIGNATURE", text(&own));
    w.refused("skills sign tool@1 --key ../message", "INVALID_INPUT", "openssl genpkey");

    w.policy(&format!("trusted_signers = [{}]", signature["signer"]));
    expect!(w.json("skills verify tool@1"), "signatures/0/trusted": true);
    assert_eq!(w.ok("run tool@1"), "one\n");
    for words in ["run tool@2 --yes", "run tool --yes", "exec -- true"] {
        w.refused(words, "POLICY_DENIED", "trusted_signers");
    }
    // A project's signers only narrow what runs.
    w.policy("");
    w.write(".blitz/settings.toml", format!("skills.policy.trusted_signers = [{own}]"));
    w.refused("run tool@2", "NEEDS_APPROVAL", "reviewed");
    w.refused("run tool@1 --yes", "POLICY_DENIED", "trusted_signers");

    let db = rusqlite::Connection::open(w.home.join("state/blitz.db")).unwrap();
    db.execute("INSERT INTO signatures SELECT ?1, signer, signature FROM signatures WHERE id != ?1", [&signed])
        .unwrap();
    w.refused("run tool@1 --yes", "POLICY_DENIED", "trusted_signers");
    w.refused("skills verify tool@1", "BAD_SIGNATURE", "does not fit");
}

#[test]
fn a_hash_on_one_requirement_leaves_the_others_pinned() {
    let mut w = World::new();
    let index = Server::start_index(&mut w);
    ["alpha", "beta"].iter().for_each(|name| index.publish(json!({"name": name})));
    let requirements = format!("alpha==1.0.0 --hash=sha256:{}\nbeta", &w.host_sh("sha256sum ../index/alpha/*")[..64]);
    w.skill_at(
        "skills/tool",
        "",
        &[("requirements.txt", &requirements), ("scripts/a.py", "import beta; print(beta.VERSION)")],
    );
    w.ok("skills cut tool --yes");
    index.publish(json!({"name": "beta", "version": "2.0.0"}));
    w.ok("envs prune --all");
    assert_eq!(w.ok("run tool --yes") + &w.ok("run tool@1 --yes"), "2.0.0\n1.0.0\n");
}

#[test]
fn what_a_project_blocks_is_neither_trusted_unseen_nor_skipped_as_a_gate() {
    let w = World::new();
    w.skill_at("skills/tool", "", &[("scripts/a.sh", ""), ("evals.toml", ""), ("helper", "")]);
    for file in ["a.sh", "evals.toml"] {
        w.write(".blitz/settings.toml", format!("skills.policy.blocked_paths = ['{file}']"));
        w.refused("skills cut tool", "POLICY_DENIED", file);
    }
    w.write(".blitz/settings.toml", "skills.policy.blocked_paths = ['helper']");
    w.ok("skills cut tool");
    w.ok("skills trust tool@1 --yes");
    w.ok("run tool@1");
    w.refused("run tool", "NEEDS_APPROVAL", "reviewed");
}

#[test]
fn a_yes_on_the_terminal_answers_only_the_question_that_was_shown() {
    let mut w = World::new();
    let index = Server::start_index(&mut w);
    index.publish(json!({"name": "alpha"}));
    w.skill_at("skills/tool", "", &[("requirements.txt", "alpha"), ("scripts/a.py", "")]);
    w.write("playbooks/book.toml", "trigger = 'Always'\nscripts = ['tool']\n[[case]]\n[[case]]");
    let mut terminal = crate::terminal::Terminal::blitz(&w, "playbook promote book");
    assert_has(&terminal.answer("Go on?", "y\n"), "install alpha");
    assert_has(&terminal.answer("Go on?", "y\n"), "has not been reviewed");
    assert_has(&terminal.finish(), "2 eval cases passed");
}

#[test]
fn a_downloaded_script_is_part_of_its_version() {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "host", &[]);
    w.write(server.folder.join("a.sh"), "echo one");
    let sha256 = w.host_sh("sha256sum < ../host/a.sh")[..64].to_owned();
    w.skill_at(
        "skills/tool",
        &format!("scripts: [{{name: a, storage_uri: '{}/a.sh', storage_sha256: '{sha256}'}}]", server.url()),
        &[],
    );
    w.ok("skills cut tool");
    drop(server);
    assert_eq!(w.ok("run tool@1 --yes"), "one\n");
    w.write(w.home.join("state/store/objects").join(sha256), "echo two");
    ["skills verify tool@1", "run tool@1 --yes"]
        .into_iter()
        .for_each(|words| drop(w.refused(words, "CORRUPT", "storage_uri")));
}

#[test]
fn a_damaged_version_does_not_run_and_a_cut_mends_it() {
    let mut w = World::new();
    cut(&w, "one");
    w.ok("run tool@1 --yes");
    w.stop();
    w.host_sh("printf 'echo two' > $(grep -l 'echo one' ../blitz/state/store/objects/*)");
    w.refused("run tool@1 --yes", "CORRUPT", "scripts/a.sh");
    expect!(w.json("skills cut tool"), "created": false);
    assert_eq!(w.ok("run tool@1 --yes"), "one\n");
}

#[test]
fn a_database_of_the_first_format_opens_whole() {
    let mut w = World::new();
    w.trusted("tool", "", &[("scripts/a.sh", "echo kept | tee file")]);
    let run = w.json("run tool")["run_id"].clone();
    w.stop();
    w.host_sh("cd ../blitz/state; mkdir new; mv blitz.db* new");
    let db = rusqlite::Connection::open(w.home.join("state/blitz.db")).unwrap();
    db.execute_batch(&w.read(repository().join("daemon/src/store/migrations/1.sql"))).unwrap();
    db.execute_batch(&format!(
        "PRAGMA user_version = 1; DELETE FROM chain; ATTACH '{}/state/new/blitz.db' AS new",
        w.home.display()
    ))
    .unwrap();
    for table in ["audit", "chain", "logs", "held", "trust"] {
        db.execute(&format!("INSERT INTO main.{table} SELECT * FROM new.{table}"), ()).unwrap();
    }
    drop(db);
    assert_eq!(w.ok(["runs", "logs", text(&run)]), "kept\n");
    for words in [&format!("apply {}", text(&run)), "audit verify", "skills cut tool", "run tool@1"] {
        w.ok(words);
    }
}

#[test]
fn an_eval_case_reads_no_file_that_has_been_blocked_since_the_cut() {
    let w = World::new();
    let uses = ["stdin.from", "files.copy.from", "expect.stdout.from", "expect.files.made.from"];
    for (number, (key, file)) in uses.iter().flat_map(|key| [(key, "private"), (key, "link")]).enumerate() {
        let cases = format!("[[case]]\n{key} = '{file}'");
        let files = [("scripts/a.sh", "cat - *; touch made"), ("private", "MARKER"), ("evals.toml", &cases)];
        w.skill_at("skills/tool", "", &files);
        w.host_sh("ln -sf private skills/tool/link");
        w.policy("");
        w.ok("skills cut tool");
        w.policy("blocked_paths = ['private']");
        let refusal = w.json(format!("skills promote tool@{} --yes", number + 1));
        assert_has(text(&refusal["error"]["message"]), "is a blocked path");
        assert_lacks(&format!("{refusal}{}", w.json("skills versions")), "MARKER");
    }
}
