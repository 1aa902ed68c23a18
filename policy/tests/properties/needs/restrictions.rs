//! Lock files, overrides and cool-downs: what they are read as, and the limits on reading them.

use std::collections::BTreeMap;

use blitz_policy::packages::Packages;
use blitz_policy::packages::cooldown::{Cooldown, Cutoff, EffectiveCutoffs};
use blitz_policy::settings::{Layers, Policy, SettingsFile};
use blitz_policy::skill::Skill;
use blitz_policy::version::{Pinned, Resolved};
use blitz_policy::{Ask, Digest, Options, Standing, Subject};
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::Files;

const MANIFEST: (&str, &str) = ("package.json", r#"{"dependencies": {"left": "^1"}}"#);
const REQUIREMENTS: (&str, &str) = ("requirements.txt", "alpha");

fn load_skill(files: &[(&str, &str)]) -> Skill {
    let fixed = [("SKILL.md", "---\nname: tool\n---\n"), ("scripts/a.sh", "")];
    Skill::load("tool", &Files::new(&[&fixed, files].concat()))
}

fn resolve_packages(skill: &Skill) -> Result<Packages, String> {
    let (options, standing) = (&Options::default(), &Standing::default());
    let ask = Ask { skill: Some(skill), subject: Subject::Script(&skill.scripts[0]), options, standing };
    make_default_policy().packages_for(&ask).map_err(|refusal| refusal.message)
}

fn make_default_policy() -> Policy {
    let [system, user, project] = [b""; 3].map(|text| SettingsFile::parse(text, "").unwrap());
    Layers { system, user, project }.policy(&[]).unwrap()
}

fn read_packages(files: &[(&str, &str)]) -> Result<Packages, String> {
    resolve_packages(&load_skill(files))
}

/// The version that Node finds for `name` from the package at `path`, and the path of what it finds.
fn resolve_module<'a>(lock: &'a BTreeMap<String, Value>, path: &str, name: &str) -> Option<(&'a String, &'a Value)> {
    let parents = path.rmatch_indices("/node_modules/").map(|(index, _)| &path[..index]);
    let mut candidates = [path].into_iter().chain(parents).map(|parent| format!("{parent}/node_modules/{name}"));
    let found = candidates.find_map(|candidate| lock.get_key_value(&candidate));
    found.or(lock.get_key_value(&format!("node_modules/{name}"))).map(|(path, entry)| (path, &entry["version"]))
}

#[test]
fn every_python_lock_format_gives_the_same_pin() {
    let hash = Digest::of("wheel");
    let start = "name = 'Alpha'\nversion = '1.0'";
    for (name, lock) in [
        ("uv.lock", format!("[[package]]\n{start}\nwheels = [{{url = 'x', hash = 'sha256:{hash}'}}]")),
        (
            "poetry.lock",
            format!(
                "[[package]]\n{start}\nfiles = [{{hash = 'sha256:{hash}'}}]\nsource = {{type = 'legacy', url = 'x'}}"
            ),
        ),
        ("poetry.lock", format!("[[package]]\n{start}\n[metadata.files]\nAlpha = [{{hash = 'sha256:{hash}'}}]")),
        ("pdm.lock", format!("[[package]]\n{start}\nfiles = [{{hash = 'sha256:{hash}'}}]")),
        ("pylock.toml", format!("[[packages]]\n{start}\nsdist = {{url = 'x', hashes.sha256 = '{hash}'}}")),
        (
            "Pipfile.lock",
            json!({"default": {"alpha": {"version": "==1.0", "hashes": [format!("sha256:{hash}")]}}}).to_string(),
        ),
    ] {
        let packages = read_packages(&[REQUIREMENTS, (name, &lock)]).unwrap();
        let lines = Vec::from_iter(packages.python_pins.iter().map(|pin| pin.line()));
        assert_eq!(lines, [format!("alpha==1.0 --hash=sha256:{hash}")], "{name}");
        assert!(packages.python_restrictions.is_empty(), "{name}");
    }
}

#[test]
fn a_pin_is_stale_only_under_the_marker_of_the_requirement() {
    let requirements = "alpha<2; python_version < '3.10'\nalpha>=2; python_version >= '3.10'";
    let lock = "[[package]]\nname = 'alpha'\nversion = '1'\nresolution-markers = [\"python_full_version < '3.10'\"]\n\
                [[package]]\nname = 'alpha'\nversion = '2'\nresolution-markers = [\"python_full_version >= '3.10'\"]";
    assert_eq!(read_packages(&[("requirements.txt", requirements), ("uv.lock", lock)]).unwrap().python_pins.len(), 2);
}

#[test]
fn every_yarn_and_pnpm_format_gives_the_same_tree() {
    let pnpm_9 = "importers: {IMPORTER: {dependencies: {left: {specifier: ^1, version: 1.2.0(peer@1.0.0)}}}}\n\
                  packages: {left@1.2.0: {}, '@team/inner@2.0.0': {}}\n\
                  snapshots: {left@1.2.0(peer@1.0.0): {dependencies: {'@team/inner': 2.0.0}}, '@team/inner@2.0.0': {}}";
    let yarn_1 = "# yarn lockfile v1\r\n\"@team/inner@^2\", \"@team/inner@2\":\r\n  version \"2.0.0\"\r\n\r\n\
                  left@^1:\r\n  version \"1.2.0\"\r\n  dependencies:\r\n    \"@team/inner\" \"2\"\r\n";
    let yarn_4 = "__metadata: {version: 8}\n\"@team/inner@npm:2, @team/inner@npm:^2\": {version: 2.0.0}\n\
                  \"left@npm:^1\": {version: 1.2.0, dependencies: {\"@team/inner\": \"npm:^2\"}}";
    let pnpm_5 = "lockfileVersion: 5.4\ndependencies: {left: 1.2.0_peer@1.0.0}\n\
                  packages: {/left/1.2.0_peer@1.0.0: {dependencies: {'@team/inner': 2.0.0}}, /@team/inner/2.0.0: {}}";
    let pnpm_6 = "lockfileVersion: '6.0'\ndependencies: {left: {version: 1.2.0}}\n\
                  packages: {/left@1.2.0: {dependencies: {'@team/inner': 2.0.0}}, /@team/inner@2.0.0: {}}";
    let member = ("scripts/package.json", MANIFEST.1);
    for (manifest, name, lock) in [
        (MANIFEST, "yarn.lock", yarn_1.into()),
        (MANIFEST, "yarn.lock", yarn_4.into()),
        (member, "yarn.lock", yarn_1.into()),
        (MANIFEST, "pnpm-lock.yaml", pnpm_5.into()),
        (MANIFEST, "pnpm-lock.yaml", pnpm_6.into()),
        (
            MANIFEST,
            "pnpm-lock.yaml",
            format!("---\nfirst: document\n---\nlockfileVersion: '9.0'\n{}", pnpm_9.replace("IMPORTER", ".")),
        ),
        (member, "pnpm-lock.yaml", format!("lockfileVersion: '9.0'\n{}", pnpm_9.replace("IMPORTER", "scripts"))),
    ] {
        let tree = read_packages(&[manifest, (name, &lock)]).unwrap().npm_lock;
        let versions = Value::from_iter(tree.into_iter().map(|(path, entry)| (path, entry["version"].clone())));
        assert_eq!(versions, json!({"node_modules/left": "1.2.0", "node_modules/@team/inner": "2.0.0"}), "{lock}");
    }
}

#[test]
fn every_installers_cooldown_is_read_in_its_own_unit() {
    for (name, text) in [
        (".npmrc", "min-release-age = 2 # days"),
        (".npmrc", "minimum-release-age=2880"),
        ("pnpm-workspace.yaml", "minimumReleaseAge: 2880"),
        (".yarnrc.yml", "npmMinimalAgeGate: 2d"),
        ("bunfig.toml", "[install]\nminimumReleaseAge = 172800"),
        ("uv.toml", "[pip]\nexclude-newer = 'P2D'"),
        ("pyproject.toml", "[tool.uv]\nexclude-newer = '48 hours'"),
        ("pyproject.toml", "[tool.pdm.resolution]\nexclude-newer = '2d'"),
        ("poetry.toml", "solver.min-release-age = 2"),
    ] {
        let packages = read_packages(&[MANIFEST, REQUIREMENTS, (name, text)]).unwrap();
        let cooldowns = packages.npm_restrictions.cooldowns.iter().chain(&packages.python_restrictions.cooldowns);
        assert_eq!(Vec::from_iter(cooldowns.map(|each| each.cutoff)), [Some(Cutoff::AgeSeconds(172_800))], "{name}");
    }
}

#[test]
fn an_unsupported_restriction_refuses_only_runs_that_resolve_packages() {
    for (manifest, file, expected) in [
        (MANIFEST, ("bun.lockb", ""), "not supported"),
        (MANIFEST, ("pnpm-lock.yaml", "lockfileVersion: '99.0'"), "`lockfileVersion` is 99.0"),
        (MANIFEST, ("yarn.lock", "<<<<<<< HEAD"), "yarn.lock: line 1"),
        (REQUIREMENTS, ("uv.toml", "exclude-newer = '1 month'"), "`exclude-newer`"),
        (REQUIREMENTS, ("pyproject.toml", "[tool.uv]\nno-index = true"), "`no-index`"),
        (
            REQUIREMENTS,
            ("pyproject.toml", "[[tool.uv.index]]\nurl = 'https://a:b@index.example'"),
            "without credentials",
        ),
    ] {
        let message = read_packages(&[manifest, file]).unwrap_err();
        assert!(message.contains(expected), "{message}");
        assert!(read_packages(&[file]).unwrap().is_empty());
    }
}

#[test]
fn a_version_of_format_0_keeps_its_id_and_its_pins() {
    let stored = r#"{"scripts":["a"],"python":{"alpha":"2"},"npm":{"node_modules/left":{"version":"1.0.0"}}}"#;
    let resolved: Resolved = serde_json::from_str(stored).unwrap();
    assert_eq!(serde_json::to_string(&resolved).unwrap(), stored);
    let resolve_version = |files: &[(&str, &str)]| {
        let version = Pinned { id: Digest::of(""), folder_hash: None, packages: vec![resolved.clone()] };
        resolve_packages(&Skill { version: Some(version), ..load_skill(files) }).unwrap()
    };
    let restricted = [
        ("requirements.txt", "alpha\n-c limits.txt"),
        ("limits.txt", "alpha<3"),
        ("pyproject.toml", "[tool.uv]\nexclude-newer = '2020-01-01'\nno-index = true"),
        ("package.json", r#"{"dependencies": {"left": "^1"}, "overrides": {"left": "1.1.0"}}"#),
        ("bun.lockb", ""),
    ];
    assert_eq!(resolve_version(&restricted), resolve_version(&[REQUIREMENTS, MANIFEST]));
}

#[test]
fn oversized_input_is_refused() {
    let chain = Vec::from_iter((0..200).map(|number| (format!("r{number}.txt"), format!("-r r{}.txt", number + 1))));
    let chain = Vec::from_iter(chain.iter().map(|(name, text)| (name.as_str(), text.as_str())));
    let message = read_packages(&[&[("requirements.txt", "-r r0.txt")], &chain[..]].concat()).unwrap_err();
    assert!(message.contains("more than 100 requirements files"), "{message}");

    let marker =
        Vec::from_iter((0..18).map(|number| format!("(extra=='a{number}' or extra=='b{number}')"))).join(" and ");
    let repeated = String::from_iter((0..40).map(|number| format!("alpha!={number}\n")));
    // Each level needs the other version of both packages, so no copy can be shared.
    let cycle = "left@^1, left@1:\n  version \"1.0.0\"\n  dependencies:\n    right \"1\"\n\
                 right@1:\n  version \"1.0.0\"\n  dependencies:\n    left \"2\"\n\
                 left@2:\n  version \"2.0.0\"\n  dependencies:\n    right \"2\"\n\
                 right@2:\n  version \"2.0.0\"\n  dependencies:\n    left \"1\"\n";
    let nested = "[".repeat(100_000);
    for (name, text, expected) in [
        ("requirements.txt", format!("alpha; {marker}"), "too many different comparisons"),
        ("requirements.txt", repeated, "more than 32"),
        ("requirements.txt", "#".repeat(9 << 20), "larger than 8 MiB"),
        ("requirements.txt", "a".repeat(1 << 20), "too long"),
        ("pyproject.toml", format!("a = [{}]", "{},".repeat(200_000)), "too many values"),
        ("yarn.lock", cycle.into(), "nested more than"),
        ("pnpm-lock.yaml", "a: &a [x]\nb: [*a, *a]".into(), "aliases"),
        ("pnpm-lock.yaml", nested.clone(), "pnpm-lock.yaml"),
        ("bun.lock", nested.clone(), "bun.lock"),
        ("package-lock.json", nested.clone(), "package-lock.json"),
        ("uv.lock", format!("a = {nested}"), "uv.lock"),
        ("uv.lock", format!("{}b = 1", "a.".repeat(100_000)), "uv.lock"),
    ] {
        let message = read_packages(&[MANIFEST, (name, &text)]).unwrap_err();
        assert!(message.contains(expected) && message.len() < 2000, "{name}: {message:.200}");
    }
}

#[test]
fn scripts_in_one_directory_share_one_copy_of_its_lock() {
    let skill = load_skill(&[MANIFEST, ("scripts/b.sh", "")]);
    assert!(std::sync::Arc::ptr_eq(&skill.scripts[0].packages, &skill.scripts[1].packages));
}

const FILE_NAMES: [&str; 10] = [
    "package.json",
    "yarn.lock",
    "pnpm-lock.yaml",
    "pnpm-workspace.yaml",
    ".npmrc",
    ".yarnrc.yml",
    "bunfig.toml",
    "uv.toml",
    "poetry.toml",
    "Pipfile.lock",
];
const FRAGMENTS: [&str; 28] = [
    "\n",
    "  ",
    ":",
    ": ",
    "{",
    "}",
    "[",
    "]",
    "\"",
    ",",
    "=",
    "@",
    "/",
    ">",
    "é",
    "1.0.0",
    "left",
    "left@^1:\n",
    "__metadata:\n",
    "lockfileVersion: 5\n",
    "dependencies",
    "packages",
    "overrides",
    "npm:",
    "$",
    "solver",
    "exclude-newer",
    "before",
];

fn make_cooldown() -> impl Strategy<Value = Cooldown> {
    let cutoff = || {
        option::of(prop_oneof![
            any::<i64>().prop_map(Cutoff::UnixTime),
            (0..i64::MAX).prop_map(Cutoff::AgeSeconds),
            (0..9_i64).prop_map(Cutoff::UnixTime)
        ])
    };
    (cutoff(), btree_map("[ab]", cutoff(), 0..3)).prop_map(|(cutoff, packages)| Cooldown { cutoff, packages })
}

properties! {
    #[test]
    fn a_converted_lock_resolves_every_edge_to_its_locked_version(edges in vec(btree_map(0..4_usize, 1..3_usize, 0..3), 8)) {
        let mut lock = "left@^1:\n  version \"1.0.0\"\n  dependencies:\n    p0 \"1\"\n    p1 \"2\"\n".to_owned();
        for (number, dependencies) in edges.iter().enumerate() {
            lock += &format!("p{}@{version}:\n  version \"{version}.0.0\"\n  dependencies:\n", number / 2, version = number % 2 + 1);
            lock.extend(dependencies.iter().map(|(name, version)| format!("    p{name} \"{version}\"\n")));
        }
        let tree = match read_packages(&[MANIFEST, ("yarn.lock", &lock)]) {
            Ok(packages) => packages.npm_lock,
            Err(message) => {
                prop_assert!(message.contains("nested more than") || message.contains("too large"), "{message}");
                return Ok(());
            }
        };
        prop_assert_eq!(resolve_module(&tree, "node_modules/left", "p1").map(|found| found.1), Some(&json!("2.0.0")));
        for (path, entry) in tree.iter().filter(|(_, entry)| entry["name"] != "left") {
            let get_digit = |key: &str, index: usize| usize::from(entry[key].as_str().unwrap().as_bytes()[index] - b'0');
            for (name, version) in &edges[get_digit("name", 1) * 2 + get_digit("version", 0) - 1] {
                let found = resolve_module(&tree, path, &format!("p{name}")).map(|found| found.1);
                prop_assert_eq!(found, Some(&json!(format!("{version}.0.0"))), "{} needs p{}", path, name);
            }
        }
    }

    #[test]
    fn a_further_cooldown_never_admits_a_newer_release(first in make_cooldown(), second in make_cooldown()) {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let (alone, both) = (EffectiveCutoffs::new([&first].into_iter(), now), EffectiveCutoffs::new([&first, &second].into_iter(), now));
        for name in ["a", "b", "c"] {
            let [alone, both] = [&alone, &both].map(|cutoffs| *cutoffs.packages.get(name).unwrap_or(&cutoffs.default));
            prop_assert!(alone.is_none_or(|alone| both.is_some_and(|both| both <= alone)));
        }
    }

    #[test]
    fn a_malformed_file_is_read_or_refused_by_name(name in proptest::sample::select(&FILE_NAMES[..]), parts in vec(proptest::sample::select(&FRAGMENTS[..]), 0..12)) {
        let text = parts.concat();
        let manifest = json!({"dependencies": {"left": "^1"}, "overrides": {&text: {".": &text}}, "resolutions": {&text: "1"}}).to_string();
        let files = if name == MANIFEST.0 { vec![(name, manifest.as_str())] } else { vec![MANIFEST, REQUIREMENTS, (name, &text)] };
        if let Err(message) = read_packages(&files) {
            prop_assert!(message.starts_with(name), "{message}");
        }
    }
}
