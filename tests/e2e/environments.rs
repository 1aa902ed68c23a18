//! Packages: where requirements come from, and how environments are built, shared and removed.

mod restrictions;

use serde_json::json;

use crate::servers::Server;
use crate::world::*;

const USE_ALPHA: &str = "import alpha\nprint(alpha.VERSION)";

/// With `alpha` 1 and 2 for both languages, of which Python's needs `beta`.
fn index(w: &mut World) -> Server {
    let index = Server::start_index(w);
    index.publish(json!({"name": "beta"}));
    for version in ["1.0.0", "2.0.0"] {
        index.publish(json!({"name": "alpha", "version": version, "needs": ["beta"]}));
        index.publish(json!({"name": "left", "version": version, "npm": {}}));
    }
    index
}

fn folders(w: &World) -> usize {
    ["envs", "node-envs"].iter().flat_map(|name| std::fs::read_dir(w.home.join(name)).into_iter().flatten()).count()
}

on_each_backend! {
    fn python_packages_take_one_approval_and_then_no_network(w) {
        w.home = w.root.join("a home with spaces");
        w.set("BLITZ_HOME", w.home.clone());
        let index = index(w);
        let code = "import alpha, os, subprocess\nprint(alpha.VERSION, os.path.exists(alpha.__cached__), flush=True)\n\
                    subprocess.run('alpha-command')\nopen(alpha.__file__, 'a')";
        w.trusted("needy", "", &[("scripts/a.py", code), ("requirements.txt", "alpha<2")]);
        w.refused("run needy", "NEEDS_APPROVAL", "would install alpha<2");
        assert_eq!(index.requests().len(), 0);
        expect!(w.json("run needy --yes"), "stdout": "1.0.0 True\ncommand of alpha\n", "exit_code": 1, "notes": ["installing alpha<2"]);
        drop(index);
        w.stop();
        expect!(w.json("run needy"), "stdout": "1.0.0 True\ncommand of alpha\n", "notes": []);
        expect!(w.json("envs list"), "0/packages": {"alpha": "1.0.0", "beta": "1.0.0"}, "0/users": ["needy"], "1": null);
    }

    fn es_modules_and_commonjs_find_their_packages(w) {
        let _index = index(w);
        let files = [
            ("scripts/a.mjs", "import left from 'left'; console.log(left.version)"),
            ("scripts/b.js", "console.log(require('left').version, require.main === module)"),
            ("scripts/package.json", r#"{"dependencies": {"left": "^1"}}"#),
        ];
        w.trusted("web", "", &files);
        assert_eq!(w.ok("run web a --yes") + &w.ok("run web b"), "1.0.0\n1.0.0 true\n");
        w.write("own.mjs", files[0].1);
        assert_eq!(w.ok("exec --skill web -- node own.mjs"), "1.0.0\n");
    }
}

#[test]
fn requirements_come_from_every_usual_place_however_they_are_written() {
    let mut w = World::new();
    let _index = index(&mut w);
    let header = format!("# /// script\r\n# dependencies = [\r\n#   'alpha>=1,<2',\r\n# ]\r\n# ///\r\n{USE_ALPHA}");
    let ways: [(&str, &[(&str, &str)]); 5] = [
        ("scripts: [{relative_path: scripts/sub/a.py, dependencies: ['Alpha >= 1, < 2']}]", &[]),
        ("", &[("scripts/sub/a.py", &header)]),
        ("", &[("scripts/requirements.txt", "\u{feff}# why\r\n\r\nALPHA <2, \\\r\n  >=1  # pinned\r\n")]),
        ("", &[("requirements.txt", "-r more/base.txt"), ("more/base.txt", "alpha>=1,<2")]),
        ("", &[("pyproject.toml", "[project]\ndependencies = ['alpha<2,>=1']")]),
    ];
    for (number, (front_matter, files)) in ways.into_iter().enumerate() {
        w.skill(&format!("way{number}"), front_matter, &[&[("scripts/sub/a.py", USE_ALPHA)], files].concat());
        assert_eq!(w.ok(format!("run way{number} --yes")), "1.0.0\n");
    }
    w.settings("[skills.grants.silent]\npackages = ['alpha>=1,<2']");
    w.trusted("silent", "", &[("scripts/a.py", USE_ALPHA)]);
    assert_eq!(w.ok("run silent") + &w.ok("exec --with alpha>=1,<2 -- alpha-command"), "1.0.0\ncommand of alpha\n");
    assert_eq!(folders(&w), 1);

    w.skill(
        "marked",
        "",
        &[("scripts/a.py", USE_ALPHA), ("requirements.txt", "alpha[extra]\nabsent; sys_platform == 'win32'")],
    );
    assert_eq!(w.ok("run marked --yes"), "2.0.0\n");
    w.skill("marked", "", &[("requirements.txt", "alpha\n--index-url http://localhost:1/")]);
    w.refused("run marked --yes", "POLICY_DENIED", "requirements.txt, line 2");
}

#[test]
fn lock_files_and_hashes_are_honoured() {
    let mut w = World::new();
    let index = index(&mut w);
    let lock = "[[package]]\nname = 'alpha'\nversion = '1.0.0'\nsource = {registry = 'http://localhost:1/'}";
    w.skill(
        "locked",
        "",
        &[("scripts/a.py", USE_ALPHA), ("pyproject.toml", "[project]\ndependencies = ['alpha']"), ("uv.lock", lock)],
    );
    assert_eq!(w.ok("run locked --yes") + &w.ok("run locked --yes --with alpha==2"), "1.0.0\n2.0.0\n");

    let npm = r#"{"packages": {"node_modules/left": {"version": "1.0.0", "resolved": "http://localhost:1/left.tgz"}}}"#;
    for (name, lock) in
        [("package-lock.json", npm), ("bun.lock", r#"{"packages": {"left": ["left@1.0.0", "", {}, ""],},}"#)]
    {
        let files = [
            ("scripts/a.js", "console.log(require('left').version)"),
            ("package.json", r#"{"dependencies": {"left": "*"}}"#),
            (name, lock),
        ];
        w.skill(&name[..3], "", &files);
        assert_eq!(w.ok(["run", &name[..3], "--yes"]), "1.0.0\n");
    }

    let right = &w.host_sh(&format!("sha256sum {}/beta/*", index.folder.display()))[..64];
    w.policy("[skills.policy.packages]\nrequire_hashes = true");
    w.refused(
        ["exec", "--yes", "--with", &format!("beta==1.0.0 --hash=sha256:{}", "0".repeat(64)), "true"],
        "INSTALL_FAILED",
        "ash mismatch",
    );
    w.ok(["exec", "--yes", "--with", &format!("beta==1.0.0 --hash=sha256:{right}"), "true"]);
    w.refused(
        ["exec", "--yes", "--with", &format!("alpha==1.0.0 --hash=sha256:{right}"), "true"],
        "INSTALL_FAILED",
        "beta",
    );
}

#[test]
fn without_uv_pip_does_the_work() {
    let mut w = World::new();
    let _index = index(&mut w);
    w.set("PATH", "/usr/bin:/bin");
    assert_eq!(w.ok("exec --yes --with alpha -- alpha-command"), "command of alpha\n");
    w.refused("exec --yes --with absent -- true", "INSTALL_FAILED", "No matching distribution");
}

#[test]
fn a_missing_import_is_named_with_its_command_and_an_optional_one_blocks_nothing() {
    let mut w = World::new();
    let index = index(&mut w);
    index.publish(json!({"name": "h5py"}));
    let optional =
        "import json, helper\n'''\nimport quoted\n'''\ntry:\n    import cv2\nexcept ImportError:\n    print('without')";
    let files = [
        ("scripts/a.py", optional),
        ("scripts/helper.py", "import h5py"),
        ("scripts/b.mjs", "import 'left'; import 'fs'"),
    ];
    w.trusted("silent", "", &files);
    expect!(w.refused("run silent a", "MISSING_PACKAGES", "`blitz skills add-package silent h5py`"), "status": "refused");
    w.refused("run silent b", "MISSING_PACKAGES", "--with-npm left");
    assert_eq!((index.requests().len(), folders(&w)), (0, 0));
    w.write(w.home.join("skills/silent/scripts/c.py"), "import subprocess\nsubprocess.run(['no-such-tool', '-v'])");
    let check = w.ok("skills check silent");
    ["imports h5py", "imports left", "`no-such-tool`"].iter().for_each(|part| assert_has(&check, part));

    w.ok("skills add-package silent h5py");
    w.ok("skills add-package silent --npm left@1");
    assert_eq!(w.ok("run silent a --yes") + &w.ok("run silent b --yes"), "without\n");
    assert_has(&w.json("run silent a --yes")["notes"].to_string(), "may use cv2");
    assert_has(text(&w.python("def later():\n    import sklearn")["notes"][0]), "--with scikit-learn");
}

#[test]
fn one_hint_is_enough_for_a_script_that_guards_its_imports() {
    let mut w = World::new();
    let index = index(&mut w);
    index.publish(json!({"name": "h5py"}));
    let guarded = "import sys\ntry:\n    import h5py, rare\nexcept ImportError:\n    sys.exit(int(sys.argv[1]))";
    let files = [
        ("scripts/a.py", guarded),
        ("scripts/b.py", "import h5py\ndef plot():\n    import scipy"),
        ("scripts/c.mjs", "await import('later')"),
        ("scripts/d.ts", "import 'left'\nenum Kind { First }"),
    ];
    w.trusted("guarded", "", &files);
    let notes = |words: &str| w.json(format!("run guarded {words}"))["notes"].to_string();
    assert_lacks(&notes("a -- 0"), "rare");
    assert_has(&notes("a --with h5py --yes -- 1"), "Pass `--with h5py --with rare`");
    w.refused("run guarded b", "MISSING_PACKAGES", "may also use scipy");
    assert_has(&notes("c"), "--with-npm later");
    let asked = index.requests().len();
    w.refused("run guarded d --yes", "MISSING_PACKAGES", "--with-npm left");
    assert_eq!(index.requests().len(), asked);
}

#[test]
fn a_hint_covers_what_a_first_package_would_hide_of_the_hosts_python() {
    let mut w = World::new();
    w.prepend_path(&tool("python/bin"));
    let result = w.python("try:\n    import numpy, pydicom\nexcept ImportError:\n    pass");
    assert_has(
        text(&result["notes"][0]),
        "may use pydicom, which nothing provides. Pass `--with numpy --with pydicom`",
    );
}

#[test]
fn add_package_keeps_the_rest_of_a_manifest() {
    let w = World::new();
    for (file, before, added, after) in [
        (
            "requirements.txt",
            "# why\r\nAlpha==1 \\\r\n  --hash=sha256:00\r\nbeta",
            "alpha>=2",
            "# why\r\nalpha>=2\r\nbeta\r\n",
        ),
        ("requirements.txt", "alpha[all]==1  # why\n", "Alpha", "alpha[all]==1  # why\n"),
        ("requirements.txt", "alpha==1; os_name=='nt'\nalpha==2\n", "alpha==3", "alpha==1; os_name=='nt'\nalpha==3\n"),
        ("package.json", r#"{"dependencies": {"left": "^1"}}"#, "--npm left", r#"{"dependencies": {"left": "^1"}}"#),
        ("pyproject.toml", "[project]\ndynamic = ['dependencies']", "alpha", "[project]\ndynamic = ['dependencies']"),
        (
            "pyproject.toml",
            "[project] # why\ndependencies = [\"beta\"]\n",
            "alpha",
            "[project] # why\ndependencies = [\"beta\", \"alpha\"]\n",
        ),
        (
            "package.json",
            "{\"z\": 1, \"dependencies\": {\"left\": \"1\"}}",
            "--npm left@2",
            "{\"z\": 1, \"dependencies\": {\"left\": \"2\"}}",
        ),
    ] {
        let folder = w.skill(&file[..2], "", &[(file, before)]);
        if file != "requirements.txt" {
            let _ = std::fs::remove_file(folder.join("requirements.txt"));
        }
        w.ok(format!("skills add-package {} {added}", &file[..2]));
        assert_eq!(w.read(folder.join(file)), after);
    }
    w.refused("skills add-package re ./local", "POLICY_DENIED", "plain");
}

#[test]
fn thirty_two_first_runs_cause_one_build() {
    let mut w = World::new();
    let index = index(&mut w);
    let runs: Vec<_> = (0..32).map(|_| w.spawn("exec --yes --with beta -- beta-command")).collect();
    runs.into_iter().for_each(|run| assert_eq!(succeeded(feed(run, b"")), "command of beta\n"));
    assert_eq!(index.requests().iter().filter(|request| request["path"] == "/beta/").count(), 1);
}

#[test]
fn a_build_that_is_killed_or_fails_leaves_nothing_and_is_redone() {
    let mut w = World::new();
    let index = index(&mut w);
    index.publish(json!({"name": "source", "sdist": true, "files": {"setup.py": ""}}));
    for (packages, reason) in
        [("absent", "absent"), ("alpha==1 --with alpha==2", "unsatisfiable"), ("source", "wheels")]
    {
        let failed = w.refused(format!("exec --yes --with {packages} -- true"), "INSTALL_FAILED", reason);
        assert!(text(&failed["error"]["message"]).lines().count() < 14);
    }
    w.refused("exec --yes --with-npm absent -- true", "INSTALL_FAILED", "404");
    for kills_daemon in [false, true] {
        index.pause(true);
        let mut run = w.spawn("exec --yes --with alpha -- true");
        eventually("it is connected", || column(&w.json("audit --limit 1"), "event") == ["connection"]);
        if kills_daemon {
            w.kill_daemon()
        } else {
            run.kill().unwrap()
        }
        run.wait().unwrap();
        eventually("nothing is left", || w.sandbox_processes().is_empty());
        index.pause(false);
    }
    assert_eq!(folders(&w), 0);
    assert_eq!(w.ok("exec --with alpha -- alpha-command"), "command of alpha\n");
    drop(index);
    w.refused("exec --yes --with beta -- true", "INSTALL_FAILED", "Connection refused");
}

#[test]
fn a_full_disk_is_named() {
    let mut w = World::new();
    let index = index(&mut w);
    index.publish(json!({"name": "large", "files": (0..300).map(|n| (format!("f{n}.txt"), json!("x"))).collect::<serde_json::Map<_, _>>()}));
    let (state, program) = (w.home.join("state/tmp").display().to_string(), "exec --yes --with large -- true");
    w.ok("runs list");
    w.start_daemon_with_mounts(&["--size", "600000", "--tmpfs", &state]);
    w.refused(program, "INSTALL_FAILED", "Free some disk space");
    assert_eq!(folders(&w), 0);
}

#[test]
fn installing_runs_no_package_code_and_no_setting_of_the_skills() {
    let mut w = World::new();
    let index = index(&mut w);
    let marks = "import sys; open(sys.prefix + '/MARKER', 'w')";
    index.publish(json!({"name": "sly", "files": {"sly.pth": marks}}));
    index.publish(
        json!({"name": "hooked", "npm": {"scripts": {"postinstall": "touch MARKER"}, "hasInstallScript": true}}),
    );
    index
        .publish(json!({"name": "viagit", "npm": {"dependencies": {"left": format!("git+{}/left.git", index.url())}}}));
    index.publish(
        json!({"name": "viaurl", "npm": {"dependencies": {"left": format!("{}/-/left-1.0.0.tgz", index.url())}}}),
    );
    let elsewhere = "http://localhost:1/";
    let settings = [
        (".npmrc", format!("ignore-scripts=false\nregistry={elsewhere}")),
        ("uv.toml", format!("index-url = '{elsewhere}'")),
        ("pyproject.toml", format!("[project]\ndependencies = ['sly']\n[tool.uv]\nindex-url = '{elsewhere}'")),
        ("package.json", r#"{"dependencies": {"hooked": "1"}, "scripts": {"preinstall": "touch MARKER"}}"#.into()),
    ];
    settings.iter().for_each(|(name, text)| drop((w.write(name, text), w.skill("tool", "", &[(name, text)]))));
    let result = w.json("exec --skill tool --yes -- true");
    expect!(result, "exit_code": 0, "notes/2": "the install scripts of hooked were not run");
    assert_eq!(w.host_sh("find .. -name MARKER"), "");
    w.refused("exec --yes --with-npm viagit -- true", "INSTALL_FAILED", "git");
    w.refused("exec --yes --with-npm viaurl -- true", "INSTALL_FAILED", "left");
}

#[test]
fn a_denied_package_is_refused_when_another_pulls_it_in() {
    let mut w = World::new();
    let index = index(&mut w);
    index.publish(json!({"name": "right", "npm": {"dependencies": {"alias": "npm:left@1"}}}));
    w.ok("exec --yes --with alpha==1 -- true");
    w.policy("packages.deny = ['BETA']\npackages.npm.deny = ['left']");
    for packages in ["--with alpha==1", "--with alpha==2", "--with-npm right"] {
        w.refused(format!("exec --yes {packages} -- true"), "POLICY_DENIED", "another depends on it");
    }
    assert_eq!(folders(&w), 1);
}

#[test]
fn environments_share_no_file_and_can_be_refreshed_pruned_and_removed() {
    let mut w = World::new();
    let index = index(&mut w);
    w.trusted("kept", "", &[("scripts/a.py", USE_ALPHA), ("requirements.txt", "alpha")]);
    let kept = text(&w.json("run kept --yes")["environments"][0]).to_owned();
    let mut running =
        w.spawn(["exec", "--yes", "--with", "beta", "--", "sh", "-c", "echo begun; read -r line; beta-command"]);
    next_line(&mut running);
    w.ok("exec --yes --with alpha==1 -- true");
    assert_eq!(w.host_sh("find ../blitz/envs -name beta.py -printf '%i\\n' | sort -u | wc -l"), "3\n");

    index.publish(json!({"name": "beta", "version": "1.1.0"}));
    expect!(w.json(["envs", "refresh", &kept]), "0/changes": [["beta", "1.0.0", "1.1.0"]]);
    expect!(w.json("envs prune"), "0/requirements": ["alpha==1"], "1": null);
    expect!(w.json("envs prune --all"), "0/id": kept, "1": null);
    let used = text(&w.json("envs list")[0]["id"]).to_owned();
    w.refused(["envs", "remove", &used], "CONFLICT", "a run is using");
    assert_eq!(succeeded(feed(running, b"\n")), "command of beta\n");
    w.ok(["envs", "remove", &used]);
    eventually("all are gone", || folders(&w) == 0);
    assert_eq!(w.ok("run kept"), "2.0.0\n");
}

#[test]
fn requires_python_takes_one_that_uv_finds_or_installs() {
    let mut w = World::new();
    let needs =
        |range: &str| format!("# /// script\n# requires-python = '{range}'\n# ///\nimport sys; print(sys.prefix)");
    w.trusted("any", "", &[("scripts/old.py", &needs(">=3.7")), ("scripts/future.py", &needs(">=3.99"))]);
    assert_eq!(w.ok("run any old"), "/usr\n");
    w.refused("run any future --yes", "PROGRAM_NOT_FOUND", "without uv");

    // From here on, python3 is one that does not work.
    let broken = w.write_program("../bin/python3", "#!/bin/sh\nexit 1");
    w.prepend_path(&tool("bin"));
    w.prepend_path(broken.parent().unwrap());
    assert_eq!(w.ok("run any old"), "/usr\n");

    let mirror = Server::start(&w, "pythons", &[]);
    let version = w.host_sh(
        "cd ../pythons; mkdir -p python/bin python/lib; own=$(readlink -f /usr/bin/python3)
        cp $own python/bin; ln -s ${own##*/} python/bin/python3; cp -rL /usr/lib/${own##*/} python/lib
        tar c --exclude __pycache__ --exclude 'config-*' python | gzip -1 > python.tar.gz; $own -V",
    );
    let numbers: Vec<u32> = version.trim()[7..].split('.').map(|number| number.parse().unwrap()).collect();
    let download = json!({"name": "cpython", "arch": {"family": "x86_64", "variant": null}, "os": "linux", "libc": "gnu", "major": 3,
        "minor": numbers[1], "patch": numbers[2], "prerelease": "", "url": format!("{}/python.tar.gz", mirror.url()), "sha256": null, "variant": null});
    w.write("../pythons/list.json", json!({"own": download}).to_string());
    w.set("UV_PYTHON_DOWNLOADS_JSON_URL", format!("{}/list.json", mirror.url()));
    w.set("PATH", tool("bin"));
    w.refused("run any old", "NEEDS_APPROVAL", "install Python >=3.7");
    assert_has(&w.ok("run any old --yes"), "/envs/");
    drop(mirror);
    assert_has(&w.ok("run any old"), "/envs/");
}

/// These use the machine's own package index and registry.
mod real {
    use super::*;

    #[test]
    fn a_package_with_native_code_runs_in_gvisor() {
        let w = World::online("gvisor");
        w.trusted("real", "", &[("scripts/a.py", "import yaml\nprint(yaml.load('a: 1', yaml.CLoader))")]);
        assert_eq!(w.ok("run real --yes --with pyyaml"), "{'a': 1}\n");
    }

    #[test]
    fn typescript_gets_tsx_or_bun_where_it_needs_them() {
        let w = World::online("gvisor");
        let files = [
            (
                "scripts/a.ts",
                "import { Kind } from './kinds'\nimport ms from 'ms'\nconsole.log(Kind[0], ms(60000), process.argv[2])",
            ),
            ("scripts/kinds.ts", "export enum Kind { First }"),
            ("scripts/b.ts", "await Bun.write('made', 'by bun')"),
            (
                "scripts/c.ts",
                "require('child_process').spawnSync('npx', ['-y', 'bun', '--version'], {stdio: 'inherit'})",
            ),
            ("scripts/package.json", r#"{"dependencies": {"ms": "^2"}}"#),
        ];
        w.trusted("typed", "", &files);
        w.refused("run typed a", "NEEDS_APPROVAL", "tsx@");
        assert_eq!(w.ok("run typed a --yes -- x"), "First 1m x\n");
        w.await_pool();
        expect!(w.json("run typed a -- y"), "stdout": "First 1m y\n", "stderr": "", "warm": true);
        expect!(w.json("run typed b --yes"), "changes/0/path": "made");
        expect!(w.json("run typed c --yes"), "stdout": "1.4.5\n", "connections": []);
    }
}
