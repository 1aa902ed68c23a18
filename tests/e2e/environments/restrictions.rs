//! Pins, locks, overrides, cool-downs and index restrictions: each is honoured or refused.

use serde_json::json;

use crate::servers::Server;
use crate::world::*;

const PRINT_PYTHON: &str = "import alpha, beta\nprint(alpha.VERSION, beta.VERSION)";
const PRINT_NPM: &str = "const left = require('left')\nconsole.log(left.version, left.inner)";
const PROJECT: &str = "[project]\nname = 'tool'\nversion = '0'\ndependencies = ['alpha']\n";
const MANIFEST: &str = r#"{"dependencies": {"left": "*"}}"#;
/// About 2,000 years, so that it falls before every upload whatever today's date is.
const LONG_AGE_DAYS: u32 = 730_000;

/// `alpha` depends on `beta`, and `left` on `inner`. Version 1 of each is from 2020, and version 2 from 2024.
fn start_index(w: &mut World) -> Server {
    let index = Server::start_index(w);
    let code = |version| format!("exports.version = '{version}'; exports.inner = require('inner').version");
    let mut packages = Vec::new();
    for (version, time) in [("1.0.0", "2020-01-01T12:00:00Z"), ("2.0.0", "2024-01-01T12:00:00Z")] {
        let left = json!({"dependencies": {"inner": "*"}, "bin": {"left": "index.js"}});
        packages.extend([
            json!({"name": "alpha", "version": version, "time": time, "needs": ["beta"]}),
            json!({"name": "beta", "version": version, "time": time}),
            json!({"name": "left", "version": version, "time": time, "npm": left, "files": {"index.js": code(version)}}),
            json!({"name": "inner", "version": version, "time": time, "npm": {}}),
        ]);
    }
    index.publish(packages.into());
    index
}

/// Replaces the skill `tool`, whose scripts `py` and `js` print the versions that they get.
fn write_skill(w: &World, files: &[(&str, &str)]) {
    let _ = std::fs::remove_dir_all(w.home.join("skills/tool"));
    w.skill("tool", "", &[&[("scripts/py.py", PRINT_PYTHON), ("scripts/js.js", PRINT_NPM)], files].concat());
}

#[track_caller]
fn assert_versions(w: &World, script: &str, files: &[(&str, &str)], expected: &str) {
    write_skill(w, files);
    let result = w.json(["run", "tool", script, "--yes"]);
    assert_eq!(result["stdout"].as_str().map(str::trim), Some(expected), "{files:?}: {result}");
}

/// Replaces `beta` 1.0.0 with a wheel of other content, and updates the hash that the index lists.
fn replace_beta(index: &Server) {
    index
        .publish(json!({"name": "beta", "time": "2020-01-01T12:00:00Z", "files": {"beta.py": "VERSION = 'replaced'"}}));
}

#[test]
fn a_script_lock_written_by_uv_fixes_versions_and_hashes() {
    let mut w = World::new();
    let index = start_index(&mut w);
    let script = format!("# /// script\n# dependencies = ['alpha']\n# ///\n{PRINT_PYTHON}");
    write_skill(&w, &[("scripts/py.py", &script), ("scripts/other.py", &script)]);
    w.host_sh(&format!(
        "uv lock -q --default-index {} --script ../blitz/skills/tool/scripts/py.py -P beta==1.0.0",
        index.url()
    ));
    assert_eq!(w.ok("run tool py --yes") + &w.ok("run tool other --yes"), "2.0.0 1.0.0\n2.0.0 2.0.0\n");
    w.ok("envs prune --all");
    replace_beta(&index);
    w.refused("run tool py --yes", "INSTALL_FAILED", "ash mismatch");
}

#[test]
fn python_constraints_overrides_and_cooldowns_of_a_skill_are_honoured() {
    let mut w = World::new();
    let index = start_index(&mut w);
    for (settings, expected) in [
        ("constraint-dependencies = ['beta<2']", "2.0.0 1.0.0"),
        ("override-dependencies = ['alpha==1.0.0']", "1.0.0 2.0.0"),
        ("exclude-newer = '2020-01-01'", "1.0.0 1.0.0"),
        ("exclude-newer = '2021-01-01T00:00:00Z'\nexclude-newer-package = {beta = false}", "1.0.0 2.0.0"),
        ("resolution = 'lowest-direct'", "1.0.0 2.0.0"),
    ] {
        assert_versions(&w, "py", &[("pyproject.toml", &format!("{PROJECT}[tool.uv]\n{settings}"))], expected);
    }
    let header = format!(
        "# /// script\n# dependencies = ['alpha']\n# [tool.uv]\n# exclude-newer = '2021-01-01'\n# ///\n{PRINT_PYTHON}"
    );
    assert_versions(&w, "py", &[("scripts/py.py", &header)], "1.0.0 1.0.0");
    assert_versions(
        &w,
        "py",
        &[("requirements.txt", "alpha>0.5\n-c limits.txt"), ("limits.txt", "alpha>=0.1,<2")],
        "1.0.0 2.0.0",
    );
    w.refused("run tool py --yes --with alpha==2.0.0", "INSTALL_FAILED", "unsatisfiable");

    write_skill(&w, &[("pyproject.toml", &format!("{PROJECT}[tool.uv]\nexclude-dependencies = ['beta']"))]);
    assert_has(text(&w.json("exec --skill tool --yes -- python -m beta")["stderr"]), "No module named beta");
    write_skill(&w, &[("pyproject.toml", PROJECT), ("uv.toml", &format!("exclude-newer = '{LONG_AGE_DAYS} days'"))]);
    w.refused("run tool py --yes", "INSTALL_FAILED", "alpha");
    let lock = format!("[[package]]\nname = 'beta'\nversion = '1.0.0'\nsource = {{git = '{}/beta'}}", index.url());
    write_skill(&w, &[("pyproject.toml", PROJECT), ("uv.lock", &lock)]);
    w.refused("run tool py --yes", "POLICY_DENIED", "beta cannot be installed from the index");

    w.set("PATH", "/usr/bin:/bin");
    write_skill(&w, &[("pyproject.toml", &format!("{PROJECT}[tool.uv]\noverride-dependencies = ['beta==1.0.0']"))]);
    w.refused("run tool py --yes", "PROGRAM_NOT_FOUND", "pip cannot honour `override-dependencies`");
}

#[test]
fn a_dependency_comes_from_its_own_index_after_approval() {
    let mut w = World::new();
    let _index = start_index(&mut w);
    let private = Server::start(&w, "private", &["--login", "me:MARKER"]);
    private.publish(
        json!([{"name": "alpha", "version": "0.1.0", "needs": ["beta"]}, {"name": "beta", "version": "0.1.0"}]),
    );
    let url = private.url();
    let uv = format!(
        "{PROJECT}[tool.uv]\nsources.alpha.index = 'own'\nindex = [{{name = 'own', url = '{url}', explicit = true}}]"
    );
    let poetry = format!(
        "[tool.poetry]\ndependencies.alpha.source = 'own'\nsource = [{{name = 'own', url = '{url}', priority = 'explicit'}}]"
    );
    w.ok("exec --yes --with alpha -- true");
    w.trusted("bound", "", &[("scripts/py.py", PRINT_PYTHON), ("pyproject.toml", &uv)]);
    w.refused("run bound", "NEEDS_APPROVAL", &url);
    // Only the user's settings can name a private address.
    w.refused("run bound --yes", "INSTALL_FAILED", "alpha");
    assert_eq!(private.requests().len(), 0);

    w.write(
        "../user/.config/uv/uv.toml",
        format!("[[index]]\nurl = 'http://me:MARKER@localhost:{}'\nexplicit = true", private.port),
    );
    for project in [&uv, &poetry] {
        assert_versions(&w, "py", &[("pyproject.toml", project)], "0.1.0 2.0.0");
    }
    assert_versions(
        &w,
        "py",
        &[("pyproject.toml", &format!("{PROJECT}[[tool.uv.index]]\nurl = '{url}'"))],
        "0.1.0 0.1.0",
    );
    w.policy(&format!("packages.index = '{url}/other'"));
    w.refused("run bound --yes", "POLICY_DENIED", "`index` under [skills.policy.packages] rules out");
    w.policy("packages.allow = ['alpha']");
    w.refused("run bound --yes", "POLICY_DENIED", "`allow`");
}

#[test]
fn the_users_python_settings_are_honoured() {
    let mut w = World::new();
    let index = start_index(&mut w);
    let extra = Server::start(&w, "extra", &[]);
    extra.publish(
        json!([{"name": "alpha", "version": "0.1.0", "needs": ["beta"]}, {"name": "beta", "version": "3.0.0"}]),
    );
    let constraints = w.write("../constraints.txt", "beta<2").display().to_string();
    let settings_file = w.write("../settings.toml", "exclude-newer = '2021-01-01'").display().to_string();
    let files = [("requirements.txt", "alpha")];
    for (name, value, expected) in [
        ("UV_EXCLUDE_NEWER", "2021-01-01".into(), "1.0.0 1.0.0"),
        ("PIP_UPLOADED_PRIOR_TO", "2024-01-01".into(), "1.0.0 1.0.0"),
        ("UV_CONFIG_FILE", settings_file, "1.0.0 1.0.0"),
        ("PIP_CONSTRAINT", constraints.clone(), "2.0.0 1.0.0"),
        ("UV_OVERRIDE", constraints, "2.0.0 1.0.0"),
        ("UV_DEFAULT_INDEX", format!("own={}", extra.url()), "0.1.0 3.0.0"),
        ("UV_INDEX", extra.url(), "0.1.0 3.0.0"),
        ("PIP_EXTRA_INDEX_URL", extra.url(), "2.0.0 3.0.0"),
        ("UV_FIND_LINKS", format!("{}/beta/", extra.url()), "2.0.0 3.0.0"),
    ] {
        w.set(name, value);
        assert_versions(&w, "py", &files, expected);
        w.env.remove(name);
    }
    // A skill cannot relax the user's cool-down.
    w.set("UV_EXCLUDE_NEWER", "2021-01-01");
    let relaxed = format!("{PROJECT}[tool.uv]\nexclude-newer = '1 day'\nexclude-newer-package = {{beta = false}}");
    assert_versions(&w, "py", &[("pyproject.toml", &relaxed)], "1.0.0 1.0.0");
    let request_count = index.requests().len();
    w.set("UV_EXCLUDE_NEWER", "soon");
    w.refused("run tool py --yes", "INVALID_SETTINGS", "`exclude-newer` is `soon`");
    w.env.remove("UV_EXCLUDE_NEWER");
    w.set("UV_CONFIG_FILE", "/absent/uv.toml");
    w.refused("run tool py --yes", "INVALID_SETTINGS", "UV_CONFIG_FILE");
    assert_eq!(index.requests().len(), request_count);
}

on_each_backend! {
    fn no_index_installs_from_a_find_links_directory_alone(w) {
        let index = Server::start_index(w);
        index.publish(json!({"name": "beta"}));
        w.write("../user/.config/pip/pip.conf", "[install]\nno-index = yes\n[global]\nno-index = no");
        w.refused("exec --yes --with beta -- true", "INSTALL_FAILED", "`no-index`");
        w.set("PIP_FIND_LINKS", format!("/absent {}/beta", index.folder.display()));
        assert_eq!(w.ok("exec --yes --with beta -- beta-command"), "command of beta\n");
        assert_eq!(index.requests().len(), 0);
        w.write("../index/beta/notes.txt", "private");
        w.policy("packages.wheels_only = false");
        w.refused("exec --yes --with beta -- true", "POLICY_DENIED", "notes.txt");
    }
}

#[test]
fn npm_overrides_are_honoured_in_every_spelling() {
    let mut w = World::new();
    let index = start_index(&mut w);
    index.publish(json!({"name": "exact", "npm": {"dependencies": {"inner": "2.0.0"}}, "files": {"index.js": "module.exports = require('inner')"}}));
    let make_manifest =
        |more: &str| format!(r#"{{"dependencies": {{"left": "*"}}, "devDependencies": {{"inner": "1"}}, {more}}}"#);
    for (overrides, expected) in [
        (r#""overrides": {"left": {"inner": "$inner"}}"#, "2.0.0 1.0.0"),
        (r#""resolutions": {"**/inner": "1.0.0", "left": "^1"}"#, "1.0.0 1.0.0"),
        (r#""pnpm": {"overrides": {"left@>1": "1.0.0", "absent>inner": "1"}}"#, "1.0.0 2.0.0"),
    ] {
        assert_versions(&w, "js", &[("package.json", &make_manifest(overrides))], expected);
    }
    // Without the override, npm would replace the locked version with the one that `exact` asks for.
    let lock = json!({"packages": {
        "node_modules/exact": {"version": "1.0.0", "dependencies": {"inner": "2.0.0"}},
        "node_modules/inner": {"version": "1.0.0"},
    }});
    let files = [
        ("scripts/js.js", "console.log(require('exact').version)"),
        ("package.json", r#"{"dependencies": {"exact": "1"}, "overrides": {"inner": "1.0.0"}}"#),
        ("package-lock.json", &lock.to_string()),
    ];
    assert_versions(&w, "js", &files, "1.0.0");
    w.ok("skills cut tool --yes");
    w.ok("envs prune --all");
    assert_eq!(w.ok("run tool@1 js --yes"), "1.0.0\n");

    write_skill(&w, &[("package.json", &make_manifest(r#""overrides": {"inner": "file:../inner"}"#))]);
    w.refused("run tool js --yes", "POLICY_DENIED", "inner cannot be installed from the index");
    w.policy("packages.npm.allow = ['left']");
    write_skill(&w, &[("package.json", &make_manifest(r#""overrides": {"left": "npm:inner@1"}"#))]);
    w.refused("run tool js --yes", "POLICY_DENIED", "inner is not on the allow list");
}

#[test]
fn yarn_and_pnpm_locks_fix_versions_and_hashes() {
    let mut w = World::new();
    let index = start_index(&mut w);
    index.publish(json!({"name": "foreign", "npm": {"os": ["darwin"]}}));
    index.publish(json!({"name": "portable", "npm": {"optionalDependencies": {"foreign": "1"}, "dependencies": {"alias": "npm:inner@*"}}}));
    let listing: serde_json::Value = w.read("../index/inner").parse().unwrap();
    let get_integrity = |version: &str| text(&listing["versions"][version]["dist"]["integrity"]).to_owned();
    let make_yarn_lock = |integrity: String| {
        format!(
            "left@*:\n  version \"1.0.0\"\n  dependencies:\n    inner \"*\"\n\n\
             inner@*, \"alias@npm:inner@*\":\n  version \"1.0.0\"\n  integrity {integrity}\n\n\
             inner@>=1:\n  version \"2.0.0\"\n\nforeign@1:\n  version \"1.0.0\"\n\n\
             portable@1:\n  version \"1.0.0\"\n  dependencies:\n    alias \"npm:inner@*\"\n  optionalDependencies:\n    foreign \"1\"\n"
        )
    };
    let code = format!("{PRINT_NPM}\nconsole.log(require('inner').version, require('ali' + 'as').version)");
    let manifest = r#"{"dependencies": {"left": "*", "inner": ">=1", "portable": "1"}}"#;
    let lock = make_yarn_lock(get_integrity("1.0.0"));
    assert_versions(
        &w,
        "js",
        &[("scripts/js.js", &code), ("package.json", manifest), ("yarn.lock", &lock)],
        "1.0.0 1.0.0\n2.0.0 1.0.0",
    );
    assert_eq!(
        w.host_sh("cd ../blitz/node-envs/*/env/node_modules; echo * .bin/*"),
        "alias inner left portable .bin/left\n"
    );
    write_skill(&w, &[("package.json", MANIFEST), ("yarn.lock", &make_yarn_lock(get_integrity("2.0.0")))]);
    w.refused("run tool js --yes", "INSTALL_FAILED", "another file than the one that was locked");

    let pnpm_lock = "lockfileVersion: '9.0'\nimporters: {.: {dependencies: {left: {specifier: '*', version: 2.0.0}}}}\n\
                     packages: {left@2.0.0: {}, inner@1.0.0: {}}\nsnapshots: {left@2.0.0: {dependencies: {inner: 1.0.0}}, inner@1.0.0: {}}";
    assert_versions(&w, "js", &[("package.json", MANIFEST), ("pnpm-lock.yaml", pnpm_lock)], "2.0.0 1.0.0");
    w.ok("skills cut tool --yes");
    drop(index);
    assert_eq!(w.ok("run tool@1 js --yes"), "2.0.0 1.0.0\n");
}

#[test]
fn npm_cooldowns_and_scopes_are_honoured() {
    let mut w = World::new();
    let _index = start_index(&mut w);
    assert_versions(&w, "js", &[("package.json", MANIFEST), (".npmrc", "before=2021-01-01")], "1.0.0 1.0.0");
    write_skill(
        &w,
        &[
            ("package.json", r#"{"dependencies": {"@team/left": "1"}}"#),
            (".npmrc", "@team:registry=https://team.example"),
        ],
    );
    w.refused("exec --skill tool --yes -- true", "POLICY_DENIED", "@team:registry=URL");
    w.write("../user/.npmrc", format!("min-release-age={LONG_AGE_DAYS}"));
    w.refused("exec --yes --with-npm inner -- true", "INSTALL_FAILED", "inner");
    w.set("NPM_CONFIG_MIN_RELEASE_AGE", "1");
    assert_versions(&w, "js", &[("package.json", MANIFEST)], "2.0.0 2.0.0");
}

#[test]
fn a_rebuilt_version_is_checked_by_hash_with_either_installer() {
    for path in [format!("{}:/usr/bin:/bin", tool("bin").display()), "/usr/bin:/bin".into()] {
        let mut w = World::new();
        let index = start_index(&mut w);
        w.set("PATH", path);
        write_skill(&w, &[("requirements.txt", "alpha\n-c limits.txt"), ("limits.txt", "beta<2")]);
        w.ok("skills cut tool --yes");
        w.ok("envs prune --all");
        assert_eq!(w.ok("run tool@1 py --yes"), "2.0.0 1.0.0\n");
        w.ok("envs prune --all");
        replace_beta(&index);
        w.refused("run tool@1 py --yes", "INSTALL_FAILED", "ash mismatch");
    }
}

#[test]
fn an_index_cannot_add_a_package_to_a_rebuilt_version() {
    let mut w = World::new();
    let index = start_index(&mut w);
    let needs = ["delta; sys_platform == 'win32'", "delta; extra == 'more' and python_version >= '3'"];
    index.publish(json!([{"name": "gamma", "needs": needs, "time": "2020-01-01T12:00:00Z"}, {"name": "delta"}]));
    write_skill(&w, &[("requirements.txt", "alpha\ngamma")]);
    w.ok("skills cut tool --yes");
    assert_eq!(w.ok("exec --skill tool@1 --yes --with gamma[more] -- delta-command"), "command of delta\n");
    w.ok("envs prune --all");
    // The wheel is unchanged, and the metadata that the index serves beside it has the dependency without a marker.
    w.write(
        "../index/gamma/index.html",
        w.read("../index/gamma/index.html").replace("<a ", "<a data-core-metadata=\"true\" "),
    );
    let metadata = "Metadata-Version: 2.1\nName: gamma\nVersion: 1.0.0\nRequires-Dist: delta\n";
    w.write("../index/gamma/gamma-1.0.0-py3-none-any.whl.metadata", metadata);
    w.refused("run tool@1 py --yes", "INSTALL_FAILED", "the index added delta");
}

#[test]
fn a_cut_gets_the_hashes_that_an_older_environment_record_lacks() {
    let mut w = World::new();
    let index = start_index(&mut w);
    assert_versions(&w, "py", &[("requirements.txt", "alpha")], "2.0.0 2.0.0");
    w.stop();
    let path = w.host_sh("ls ../blitz/envs/*/record.json");
    let mut record: serde_json::Value = w.read(path.trim()).parse().unwrap();
    record["inventory"].as_object_mut().unwrap().remove("hashes").unwrap();
    w.write(path.trim(), record.to_string());
    index.publish(json!({"name": "beta", "version": "3.0.0", "time": "2024-06-01T00:00:00Z"}));
    w.ok("skills cut tool --yes");
    assert_eq!(w.ok("run tool@1 py --yes"), "2.0.0 2.0.0\n");
    w.ok("envs prune --all");
    index
        .publish(json!({"name": "beta", "version": "2.0.0", "time": "2024-01-01T12:00:00Z", "files": {"more.py": ""}}));
    w.refused("run tool@1 py --yes", "INSTALL_FAILED", "ash mismatch");
}

#[test]
fn a_utf16_requirements_file_is_read_and_edited() {
    let mut w = World::new();
    let _index = start_index(&mut w);
    write_skill(&w, &[]);
    let units = "\u{feff}alpha==1.0.0\r\n".encode_utf16();
    w.write(w.home.join("skills/tool/requirements.txt"), Vec::from_iter(units.flat_map(u16::to_le_bytes)));
    assert_eq!(w.ok("run tool py --yes"), "1.0.0 2.0.0\n");
    w.ok("skills add-package tool beta<2");
    assert_eq!(w.ok("run tool py --yes"), "1.0.0 1.0.0\n");
}
