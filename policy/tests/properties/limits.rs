//! Deep, wide and repetitive input is refused at a stated limit, and input of a realistic size is not.

use std::cell::Cell;

use blitz_policy::Manifest;
use blitz_policy::evals::Playbook;
use blitz_policy::imports::Imports;
use blitz_policy::registry::{Index, entry_path};
use blitz_policy::settings::{Layers, SettingsFile};
use blitz_policy::skill::{Folder, Skill, check_input_syntax};
use proptest::prelude::*;

use crate::{Files, skill};

const HEADER: &str = "---\nname: tool\ndescription: A test\n";

fn nest(open: &str, close: &str, depth: usize) -> String {
    format!("{}1{}", open.repeat(depth), close.repeat(depth))
}

fn repeat_numbered(count: usize, format_item: impl Fn(usize) -> String) -> String {
    (0..count).map(format_item).collect()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, impl ToString>, expected: &str) {
    let message = outcome.err().map_or("it was accepted".into(), |error| error.to_string());
    assert!(message.contains(expected), "{expected:?} is not in {message:.300}");
}

fn check_front_matter(fields: &str) -> Result<(), blitz_policy::Refusal> {
    skill(&format!("{HEADER}{fields}\n---\n")).check_readable()
}

properties! {
    #[test]
    fn load_cost_is_linear_in_the_size_of_front_matter_with_aliases(
        key_count in 1..12usize, level_count in 1..7usize, fan_out in 1..12usize, has_syntax_error: bool
    ) {
        let format_level = |level: usize| format!(",&a{} [{}]", level + 1, format!("*a{level},").repeat(fan_out));
        let keys = repeat_numbered(key_count, |key| format!("  k{key}: [&a0 x{}]\n", repeat_numbered(level_count, format_level)));
        let fields = if has_syntax_error { format!("note: a: b\n{}", keys.replace("  k", "k")) } else { format!("metadata:\n{keys}") };
        let loaded = skill(&format!("{HEADER}{fields}---\n"));
        prop_assert!(loaded.load_cost_bytes < (48 << 10) + 128 * fields.len(), "{}", loaded.load_cost_bytes);
        prop_assert!(loaded.check_readable().is_ok() || fan_out.pow(level_count as u32) > 8);
    }

    #[test]
    fn input_is_refused_exactly_if_an_object_repeats_a_key(keys in prop::collection::vec("[a-d]", 0..5), depth in 0..20usize) {
        let entries = Vec::from_iter(keys.iter().map(|key| format!(r#""{key}": ":""#))).join(",");
        let input = format!("{}{{{entries}}}{}", r#"{"a":["#.repeat(depth), "]}".repeat(depth));
        let is_unique = std::collections::HashSet::<&String>::from_iter(&keys).len() == keys.len();
        prop_assert_eq!(check_input_syntax(&input).is_ok(), is_unique);
    }
}

#[test]
fn front_matter_is_bounded() {
    for (fields, expected) in [
        (format!("agents: {}", nest("[", "]", 200_000)), "not valid YAML"),
        (format!("agents:\n{}", nest("- ", "", 200_000)), "not valid YAML"),
        (format!("metadata: [{}]", "{a: b},".repeat(20_000)), "too many values"),
        (format!("note: a: b\n{}", "a: [\n".repeat(50_000)), "too many values"),
        (format!("metadata: [&a {}, {}]", "x".repeat(10_000), "*a,".repeat(200)), "aliases"),
        ("%TAG !a! prefix".into(), "%TAG"),
        (format!("skills: a\nagents: {}", "a ".repeat(2000)), "`agents`"),
        (format!("allowed-tools: {}(a,b)", "x".repeat(300)), "256 bytes"),
        (format!("compiled_reference:\n  json_schema: '{}'", nest("{\"not\":", "}", 1000)), "`json_schema`"),
        (format!("compiled_reference:\n  json_schema: '[{}1]'", "1,".repeat(200_000)), "`json_schema`"),
        (repeat_numbered(5000, |key| format!("key{key}: 1\n")) + "execution_hint: {}", "execution_hint"),
    ] {
        assert_refused(check_front_matter(&fields), expected);
    }
    let many_keys = repeat_numbered(5000, |key| format!("key{key}: 1\n"));
    assert_eq!(skill(&format!("{HEADER}{many_keys}---\n")).definition.problems.len(), 100);
    let scripts = repeat_numbered(200, |script| {
        format!("- {{name: s{script}, relative_path: a.py, environment_variables: *env}}\n")
    });
    check_front_matter(&format!("metadata: &env {{A: one, B: two, C: three}}\nscripts:\n{scripts}")).unwrap();
}

#[test]
fn toml_is_bounded() {
    let parse = |text: String| Playbook::parse(text.as_bytes(), "a.toml");
    assert_refused(parse(format!("a = {}", nest("[", "]", 50_000))), "line 1");
    assert_refused(parse(format!("a = {}", nest("{a=", "}", 50_000))), "line 1");
    assert_refused(parse(format!("{}a = 1", "a.".repeat(50_000))), "line 1");
    assert_refused(parse(format!("[{}a]", "a.".repeat(50_000))), "line 1");
    assert_refused(parse(format!("a = [{}]", "{a.b.c=1},".repeat(50_000))), "too many values");
    let fixture = "{1.5,2.5}\n".repeat(100_000);
    parse(format!("trigger = 'a'\nscripts = ['a']\n[[case]]\nstdin = \'\'\'{fixture}\'\'\'")).unwrap();
}

#[test]
fn project_patterns_are_bounded() {
    let merge = |patterns: String| {
        let text = format!("[skills.policy]\nblocked_paths = [{patterns}]");
        Layers { project: SettingsFile::parse(text.as_bytes(), "settings.toml")?, ..Layers::default() }.policy(&[])
    };
    assert_refused(merge(repeat_numbered(3000, |index| format!("'a{index}',"))), "limits");
    assert_refused(merge(format!("'{}'", "*a".repeat(3000))), "limits");
    assert_refused(merge(format!("'{}'", "a".repeat(100_000))), "limits");
    assert_refused(merge(format!("'{}'", nest("{", "}", 20_000))), "not a valid pattern");
    assert!(
        merge(repeat_numbered(200, |index| format!("'data{index}/*.db',")))
            .unwrap()
            .blocked
            .hides("/data7/a.db".as_ref())
    );
}

#[test]
fn json_and_paths_are_bounded() {
    let parse = |entries: String| Index::parse(format!(r#"{{"version": 1, "skills": [{entries}]}}"#).as_bytes());
    assert_refused(parse(nest("[", "]", 100_000)), "recursion limit");
    assert_refused(parse(r#"{"a":1},"#.repeat(400_000) + "1"), "too many values");
    assert_refused(parse("1,".repeat(200_000) + "1"), "200000 entries");
    assert_refused(check_input_syntax(&nest("[", "]", 100_000)), "recursion limit");
    assert_refused(entry_path(&"a/".repeat(200)), "128 components");
    assert_refused(entry_path(&"a".repeat(5000)), "4095 bytes");
}

#[test]
fn manifests_and_locks_are_bounded() {
    for (name, content, expected) in [
        ("package-lock.json", format!("[{}1]", r#"{"a":1},"#.repeat(400_000)), "too many values"),
        ("package.json", nest("[", "]", 100_000), "recursion limit"),
        ("bun.lock", nest("[", "]", 100_000), "depth"),
        ("uv.lock", format!("a = [{}]", "{a.b.c=1},".repeat(50_000)), "too many values"),
        ("pyproject.toml", format!("a = {}", nest("[", "]", 50_000)), "pyproject.toml"),
    ] {
        let files = Files::new(&[("SKILL.md", HEADER), ("scripts/a.sh", ""), (name, &content)]);
        assert_refused((*Skill::load("tool", &files).scripts[0].packages).as_ref(), expected);
    }
}

struct CountingDirectory(Files, Cell<usize>);

impl Folder for CountingDirectory {
    fn manifest(&self) -> &Manifest {
        self.0.manifest()
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, String> {
        self.1.set(self.1.get() + 1);
        self.0.read(path)
    }
}

#[test]
fn a_module_that_is_imported_repeatedly_is_read_once() {
    let code = "import {a} from './b.js'\n".repeat(500) + &"/* unclosed\n// comment\n".repeat(5000);
    let files = Files::new(&[("SKILL.md", HEADER), ("scripts/a.js", &code), ("scripts/b.js", "import 'left-pad'")]);
    let script = Skill::load("tool", &files).scripts.remove(0);
    let folder = CountingDirectory(files, 0.into());
    assert!(Imports::of(&script, &folder).required.contains("left-pad"));
    assert_eq!(folder.1.get(), 2);
}

#[test]
fn the_python_scanner_skips_overlong_module_names_and_files() {
    let code = format!("import {}a\nimport large\nimport alpha\n", "a.".repeat(100_000));
    let large = format!("import beta\n#{}", "x".repeat(16 << 20));
    let files = Files::new(&[("SKILL.md", HEADER), ("scripts/a.py", &code), ("large.py", &large)]);
    let imports = Imports::of(&Skill::load("tool", &files).scripts[0], &files);
    assert_eq!(Vec::from_iter(imports.required), ["alpha"]);
}
