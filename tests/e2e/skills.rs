//! Finding, loading, showing and making skills.

use serde_json::{Map, Value, json};

use crate::world::*;

const HELLO: &[(&str, &str)] = &[("scripts/hello.py", "print('hello')")];

#[test]
fn skills_are_found_in_three_places_and_edits_are_seen_at_once() {
    let w = World::new();
    w.skill("mine", "", HELLO);
    w.skill_at("skills/shared", "", &[]);
    w.skill_at("skills/shared/extras/nested", "", &[]);
    w.skill_at(".agents/skills/group/agent", "", &[]);
    let listed = w.json("skills list");
    assert_eq!(column(&listed, "name"), ["agent", "mine", "nested", "shared"]);
    assert_eq!(column(&listed, "source"), ["project", "user", "project", "project"]);

    assert_eq!(w.ok("run mine --yes"), "hello\n");
    w.skill("mine", "", &[("scripts/hello.py", "print('HELLO')")]);
    w.host_sh("rm -r .agents; sed -i 's/name: nested/name: renamed/' skills/shared/extras/nested/SKILL.md");
    assert_eq!(w.ok("run mine --yes"), "HELLO\n");
    assert_eq!(column(&w.json("skills list"), "name"), ["mine", "renamed", "shared"]);
}

#[test]
fn a_projects_skill_never_silently_replaces_the_users() {
    let w = World::new();
    w.trusted("tool", "", &[("scripts/a.py", "print('user')")]);
    w.skill_at("skills/tool", "", &[("scripts/a.py", "print('project')")]);
    let result = w.json("run tool");
    expect!(result, "stdout": "user\n");
    assert_has(text(&result["notes"][0]), "skills/tool");
    assert_has(&w.ok("skills list"), "shadowed");
    expect!(w.json("run skills/tool"), "status": "needs_approval");
}

#[test]
fn there_are_four_kinds() {
    let w = World::new();
    w.skill("plain", "", &[]);
    w.skill("guide", "", &[("references/forms.md", "About forms"), ("references/.env", "MARKER")]);
    w.skill("tool", "", HELLO);
    w.skill("both", "skills: [plain, guide]", &[]);
    for (name, kind) in [("plain", "simple"), ("guide", "references"), ("tool", "scripts"), ("both", "combines")] {
        expect!(w.json(["skills", "show", name]), "kinds": [kind]);
    }
    assert_eq!(w.ok("skills read guide forms.md"), "About forms");
    w.refused("skills read guide ../plain/SKILL.md", "NOT_FOUND", "no file");
    w.refused("skills read guide .env", "POLICY_DENIED", "blocked");
    let instructions = w.ok("skills read both");
    ["About both.", "About plain.", "About guide."].iter().for_each(|part| assert_has(&instructions, part));

    w.skill("plain", "skills: [both, absent]", &[]);
    let check = w.output("skills check both");
    assert_eq!(check.status.code(), Some(1));
    assert_has(&lossy(&check.stdout), "both -> plain -> both");
    assert_has(&lossy(&check.stdout), "no skill `absent`");
}

#[test]
fn agents_limits_who_is_offered_a_skill() {
    let w = World::new();
    w.skill("open", "", &[]);
    w.skill("picky", "agents: [reviewer]", &[]);
    assert_eq!(column(&w.json("skills list --agent reviewer"), "name"), ["open", "picky"]);
    assert_eq!(column(&w.json("skills list --agent writer"), "name"), ["open"]);
}

#[test]
fn every_field_of_the_definition_is_known_and_shown() {
    let w = World::new();
    w.write("skills/full/SKILL.md", include_str!("../fixtures/every-field.md"));
    let shown = w.json("skills show full");
    expect!(shown, "findings": [], "license": "MIT", "version": "1.10", "authors/0/email": "team@example.com",
        "metadata/count": 3, "tags": ["a", "b"], "tool_requirements/2/scopes": ["gh:*"], "tier": 2,
        "execution_hints/preferred_model": "any", "resources/0/interpretation/summary": "Short",
        "input_schema/additionalProperties": false, "scripts/0/name": "hello", "scripts/0/allowed": true, "source_uri": "git://source");
    assert_eq!(w.ok("skills read full glossary"), "A term");
    assert_eq!(w.ok("skills read full usage"), "An example");
}

#[test]
fn untidy_files_load_like_tidy_ones() {
    let w = World::new();
    let tidy = "---\nname: odd\ndescription: Use when: it is needed\nallowed-tools: Read, Bash(git:*) Write\nextra-key: 1\n\
                execution_hints:\n  hitl_tier: TIER_3_MANDATORY_APPROVAL\n---\nBody\n";
    for (file, content) in [
        ("SKILL.md", tidy.into()),
        ("SKILL.md", format!("\u{feff}\n{}", tidy.replace('\n', "\r\n"))),
        ("skill.md", tidy.into()),
    ] {
        let _ = std::fs::remove_dir_all(w.work.join("skills"));
        w.write(format!("skills/other-folder/{file}"), content);
        w.write("skills/other-folder/scripts/a.sh", "\u{feff}#!/bin/bash\r\necho ran\r\n");
        let shown = w.json("skills show odd");
        expect!(shown, "description": "Use when: it is needed", "tier": 3, "instructions": "Body", "tool_requirements/1/scopes": ["git:*"]);
        assert_has(&w.ok("skills check"), "0 errors, 3 warnings");
        assert_eq!(w.ok("run odd --yes"), "ran\n");
    }
}

#[test]
fn a_safety_field_that_cannot_be_read_blocks_the_scripts_and_hides_no_other_skill() {
    let w = World::new();
    w.trusted("sound", "", HELLO);
    let broken = [
        ("execution_hints: {hitl_tier: 3}", "never a number"),
        ("execution_hints: {hitl_tier: TIER_9}", "TIER_3_MANDATORY_APPROVAL"),
        ("execution_hints: {requires_human_approval: maybe}", "true or false"),
        ("execution_hints: {requires_human_aproval: true}", "requires_human_approval"),
        ("execution_hints: {hitl_tier: TIER_3", "bracket"),
        ("hitl_tier: TIER_3_MANDATORY_APPROVAL", "execution_hints"),
        ("strict_schema: true", "compiled_reference"),
        ("json_schema: {type: object}", "compiled_reference"),
        ("scripts: [{relative_path: ../sound/scripts/hello.py}]", "within the skill"),
    ];
    for (front_matter, fix) in broken {
        w.skill("broken", front_matter, HELLO);
        assert_has(text(&w.refused("run broken hello --yes", "INVALID_SKILL", fix)["error"]["message"]), "line 4");
        assert_eq!(w.ok("run sound"), "hello\n");
    }
    assert_eq!(column(&w.json("skills list"), "name"), ["broken", "sound"]);
    assert_has(&w.ok("doctor"), "error: broken");
}

#[test]
fn input_is_checked_against_the_schema_before_it_reaches_stdin() {
    let w = World::new();
    let schema = r#"json_schema: '{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}'"#;
    let skill = |more: &str| {
        w.trusted("typed", &format!("compiled_reference:\n  {schema}\n  {more}"), &[("scripts/a.sh", "cat")])
    };
    let run = |input: &'static str| ["run", "typed", "--input", input];
    skill("strict_schema: true");
    assert_eq!(w.ok(run(r#"{"n": 1}"#)), r#"{"n": 1}"#);
    w.refused(run(r#"{"n": "one"}"#), "INVALID_INPUT", "/n");
    w.refused(run(r#"{"n": 1, "note": 2}"#), "INVALID_INPUT", "note");
    w.refused(run(r#"{"n": "one", "n": 1}"#), "INVALID_INPUT", "twice");
    w.refused(run("{"), "INVALID_INPUT", "JSON");
    skill("allowed_properties: [note]");
    w.ok(run(r#"{"n": 1, "note": 2}"#));
    w.refused(run(r#"{"n": 1, "other": 2}"#), "INVALID_INPUT", "other");
}

fn write_schema_skill(w: &World, schema: &Value) {
    w.skill("typed", &format!("compiled_reference:\n  json_schema: '{schema}'"), &[("scripts/a.sh", "cat")]);
}

/// A schema of `length` definitions, each of which `wrap` builds from a reference to the next.
fn build_reference_chain(length: usize, wrap: impl Fn(Value) -> Value, last: Value) -> Value {
    let reference = |index: usize| json!({"$ref": format!("#/$defs/d{index}")});
    let mut definitions = Map::from_iter((0..length).map(|index| (format!("d{index}"), wrap(reference(index + 1)))));
    definitions.insert(format!("d{length}"), last);
    json!({"$defs": definitions, "$ref": "#/$defs/d0"})
}

fn read_peak_memory_mb(w: &World) -> u64 {
    let status = w.read(format!("/proc/{}/status", w.daemon_pid()));
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    kilobytes.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[test]
fn a_costly_schema_is_refused_and_the_daemon_survives() {
    let w = World::new();
    w.ok("skills list");
    let daemon_pid = w.daemon_pid();
    let patterns = Vec::from_iter((0..2000).map(|index| json!({"pattern": format!("(\\p{{L}}{{90}}){index}")})));
    let backtracking = json!({"items": {"not": {"pattern": "^(a|a?)+(?=b)\\1$"}}});
    for (schema, input, code, expected) in [
        (build_reference_chain(3000, |next| next, json!({})), json!({}), "INVALID_SKILL", "2000 `$ref`s"),
        (json!({"allOf": patterns}), json!("a"), "INVALID_SKILL", "2 s of processor time"),
        (
            json!({"allOf": vec![backtracking; 200]}),
            json!(vec!["a".repeat(16); 2000]),
            "INVALID_INPUT",
            "2 s of processor time",
        ),
        (
            build_reference_chain(60, |next| json!({"anyOf": [next, next]}), json!(false)),
            json!({}),
            "INVALID_INPUT",
            "schema",
        ),
        (json!({"type": "strin"}), json!({}), "INVALID_SKILL", "not a valid schema"),
        (json!({"$ref": "#/missing"}), json!({}), "INVALID_SKILL", "not a valid schema"),
    ] {
        write_schema_skill(&w, &schema);
        w.refused(["run", "typed", "--input", &input.to_string()], code, expected);
    }
    w.refused("run typed --yes", "INVALID_SKILL", "not a valid schema");
    expect!(w.json("skills show typed"), "scripts/0/allowed": false);
    assert_eq!(w.output("skills check").status.code(), Some(1));

    let recursive = json!({"type": "array", "items": {"$ref": "#"}});
    for schema in [recursive, build_reference_chain(200, |next| json!({"allOf": [next]}), json!({"type": "array"}))] {
        write_schema_skill(&w, &schema);
        assert_eq!(w.ok("run typed --yes --input [[[]]]"), "[[[]]]");
        w.refused("run typed --yes --input 1", "INVALID_INPUT", "array");
    }
    assert_eq!(w.daemon_pid(), daemon_pid);
    assert!(read_peak_memory_mb(&w) < 100);
}

#[test]
fn many_costly_skills_neither_add_up_in_memory_nor_hide_an_ordinary_one() {
    let w = World::new();
    let level = |name: &str, item: &str| format!("&{name} [{}]", [item; 10].join(","));
    let aliases =
        format!("metadata: [{},{},{},{}]", level("a", "x"), level("b", "*a"), level("c", "*b"), level("d", "*c"));
    let maps = format!("metadata: [{}]", "{a: b},".repeat(3000));
    (0..200).for_each(|index| drop(w.skill_at(format!("skills/aliases-{index}"), &aliases, &[])));
    (0..60).for_each(|index| drop(w.skill_at(format!("skills/maps-{index}"), &maps, &[])));
    let large = w.skill_at("../large", "", &[]).join("SKILL.md");
    std::fs::File::options().write(true).open(&large).unwrap().set_len(70 << 20).unwrap();
    for index in 0..3 {
        std::fs::create_dir(w.work.join(format!("skills/large-{index}"))).unwrap();
        std::fs::hard_link(&large, w.work.join(format!("skills/large-{index}/SKILL.md"))).unwrap();
    }
    w.skill_at("skills/ordinary", "", HELLO);

    let listed = w.json("skills list");
    assert_has(text(&listed[0]["findings"][0]["message"]), "are not listed");
    assert_has(text(&listed[1]["findings"][0]["message"]), "aliases");
    assert!(column(&listed, "name").contains(&"ordinary"));
    assert!(read_peak_memory_mb(&w) < 140, "{} MB", read_peak_memory_mb(&w));
    assert_eq!(w.ok("run ordinary --yes"), "hello\n");
}

#[test]
fn a_compiled_references_hash_is_checked() {
    let w = World::new();
    let with_hash = |hash: &str| w.skill("locked", &format!("compiled_reference:\n  sha256_hash: {hash}"), HELLO);
    with_hash("unknown");
    let hint = w.refused("run locked --yes", "INVALID_SKILL", "does not match")["error"]["hint"].clone();
    let folder = with_hash(text(&hint).trim_end_matches('.').rsplit(' ').next().unwrap());
    assert_eq!(w.ok("run locked --yes"), "hello\n");
    w.write(folder.join("scripts/hello.py"), "print('other')");
    w.refused("run locked --yes", "INVALID_SKILL", "does not match");
}

#[test]
fn authors_start_from_a_template_or_a_copy() {
    let w = World::new();
    for language in ["python", "shell", "javascript"] {
        w.ok(format!("skills new in-{language} --language {language}"));
        assert_eq!(w.ok(format!("run in-{language} --yes -- you")), "Hello, you\n");
    }
    w.ok("skills copy in-python mine --user");
    expect!(w.json("skills show mine"), "source": "user", "findings": []);
    w.refused("skills new in-python", "CONFLICT", "already exists");
    w.refused("skills new ../up", "INVALID_INPUT", "lower-case");
    assert_has(&w.ok("skills check"), "Checked 4 skills: 0 errors, 0 warnings");
}

#[test]
fn check_fails_for_each_script_that_a_run_would_not_find_and_the_others_still_run() {
    let w = World::new();
    for (path, code, fix) in
        [("scripts/gone.py", "SCRIPT_NOT_FOUND", "line 4"), (".ssh/a.py", "POLICY_DENIED", "allowed_paths")]
    {
        w.policy("blocked_paths = ['.ssh']");
        let files = [HELLO[0], (".ssh/a.py", "")];
        w.trusted("partly", &format!("scripts: [{{name: lost, relative_path: {path}}}]"), &files);
        w.refused("run partly lost", code, fix);
        let checked = w.output("skills check partly");
        assert_eq!(checked.status.code(), Some(1));
        assert_has(&lossy(&checked.stdout), fix);
        assert_eq!(w.ok("run partly hello"), "hello\n");
    }
}

#[test]
fn a_newcomers_slips_are_answered_with_what_to_type() {
    let w = World::new();
    w.skill("hello", "requires_python: '>=3'\nnetwork: true", HELLO);
    let advice = w.ok("skills check");
    ["an item of `scripts`", "custom_hints"].into_iter().for_each(|place| assert_has(&advice, place));
    w.refused("run hello sales.csv", "SCRIPT_NOT_FOUND", "after `--`");
    w.refused("run hello -- --yes", "NEEDS_APPROVAL", "--yes before `--`");
    w.refused(["exec", "ls | wc"], "PROGRAM_NOT_FOUND", "sh -c");
    w.refused("skills install ./", "DOWNLOAD_FAILED", "skills copy");
    let mut at_home = w.blitz("skills new more --json");
    assert_refused(&parse(at_home.env("HOME", &w.work).output().unwrap()), "INVALID_INPUT", "--user");
    let folder = w.skill("frozen", "", HELLO);
    w.ok("skills cut frozen");
    std::fs::remove_dir_all(folder).unwrap();
    w.refused("run frozen", "SKILL_NOT_FOUND", "frozen@head");
    w.trusted("flat", "", &[("top.sh", "echo top"), ("tools/deep.py", "print('deep')")]);
    w.refused("run flat", "SCRIPT_NOT_FOUND", "tools/deep.py, top.sh");
    assert_eq!(w.ok("run flat top") + &w.ok("run flat deep.py"), "top\ndeep\n");
    let outside = w.write(w.root.join("elsewhere/data.txt"), "");
    assert_has(text(&w.json("exec cat ../elsewhere/data.txt")["notes"][0]), "argument 1 is outside the workspace");
    expect!(w.json(format!("exec --read {0} cat {0} /etc/missing", outside.display())), "exit_code": 1, "notes": []);
    w.write("old.txt", "");
    w.ok(["exec", "--keep", "sh", "-c", "rm old.txt; echo > new.txt"]);
    assert_has(&w.ok("undo"), "removed   new.txt\n  restored  old.txt");
}

#[test]
fn a_file_that_is_named_many_times_counts_each_time() {
    let w = World::new();
    w.policy("max_disk = '2M'");
    let files = String::from_iter((0..3).map(|index| format!("files.f{index} = {{from = 'data'}}\n")));
    w.skill("copies", "", &[HELLO[0], ("data", &"x".repeat(1 << 20)), ("evals.toml", &format!("[[case]]\n{files}"))]);
    w.ok("skills cut copies");
    w.refused("skills promote copies@1", "TOO_LARGE", "max_disk");

    w.skill_at("skills/links", "", &[]);
    w.host_sh(
        "mkdir playbooks skills/links/scripts; truncate -s 8M skills/links/data
        for i in {1..70}; do ln -s ../data skills/links/scripts/$i.sh; truncate -s 1M playbooks/$i.toml; done",
    );
    w.refused("run links 1 --yes", "INVALID_SKILL", "512 MB");
    w.refused("skills review links", "TOO_LARGE", "128 MB");
    w.refused("playbook list", "TOO_LARGE", "64 MB");
}
