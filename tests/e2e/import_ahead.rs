//! A trusted script's first imports are done before it is asked for, if they load only modules on the tested list.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::servers::Server;
use crate::world::*;

const MODULE_LIST: &str = include_str!("../../daemon/guest/preload-modules.txt");
const STATE_SCRIPT: &str = include_str!("../fixtures/interpreter_state.py");
const PYTHON_RELEASES: [&str; 5] = ["3.10", "3.11", "3.12", "3.13", "3.14"];

/// Each section's distribution and major versions, and its names.
fn parse_module_list() -> Vec<(Vec<&'static str>, Vec<&'static str>)> {
    let parse_section = |section: &'static str| {
        let (header, names) = section.split_once(']').unwrap();
        (header.split(' ').collect(), names.split_whitespace().collect())
    };
    MODULE_LIST.split("\n[").skip(1).map(parse_section).collect()
}

/// Whether a distribution whose `NAME-VERSION` starts with `prefix` is installed in the test Python `release`.
fn has_distribution(release: &str, prefix: &str) -> bool {
    let entries = std::fs::read_dir(tool(&format!("preload/{release}/lib/python{release}/site-packages"))).unwrap();
    entries.flatten().any(|entry| entry.file_name().to_string_lossy().to_lowercase().starts_with(prefix))
}

/// Puts the test Python `release` on PATH, and returns a statement for each listed module that it has.
pub fn use_python_release(w: &mut World, release: &str) -> Vec<String> {
    w.prepend_path(&tool(&format!("preload/{release}/bin")));
    let is_installed =
        |distribution| distribution == "standard" || has_distribution(release, &format!("{distribution}-"));
    let names =
        parse_module_list().into_iter().filter(|(header, _)| is_installed(header[0])).flat_map(|(_, names)| names);
    names.filter(|name| !name.starts_with('~')).map(|name| format!("import {name}\n")).collect()
}

/// Creates the skill `state`. A fixed hash seed makes its output reproducible, and its first run start a new Python.
pub fn create_state_skill(w: &World, statements: &[String]) {
    let declared = "scripts: [{relative_path: scripts/state.py, environment_variables: {PYTHONHASHSEED: '0'}}]";
    w.trusted("state", declared, &[("scripts/state.py", &format!("{}pass\n{STATE_SCRIPT}", statements.concat()))]);
}

/// Runs the skill `state`, and returns its result and its lines.
pub fn capture_state(w: &World) -> (Value, BTreeSet<String>) {
    let requested_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let output = feed(w.spawn("run state -- argument"), requested_at.to_string().as_bytes());
    assert_eq!(lossy(&output.stderr), "");
    (w.json("runs list --limit 1")[0].take(), succeeded(output).lines().map(String::from).collect())
}

#[track_caller]
pub fn assert_same_state(cold: &BTreeSet<String>, warm: &BTreeSet<String>) {
    assert!(cold.len() > 10_000 && cold.contains("logging.'_startTime'=clock during the run"));
    let differences = [cold.difference(warm), warm.difference(cold)].map(|lines| Vec::from_iter(lines.take(30)));
    assert!(cold == warm, "only cold, and only warm: {differences:#?}");
}

fn assert_preloaded_state_equals_cold_state(backend: &'static str, release: &str) {
    if release != "3.11" && newer_tools().is_none() {
        return;
    }
    let mut w = World::on(backend);
    let statements = use_python_release(&mut w, release);
    create_state_skill(&w, &statements);
    let (result, cold) = capture_state(&w);
    expect!(result, "imported_ahead": 0);
    w.await_pool();
    let (result, warm) = capture_state(&w);
    let preloaded_count = result["imported_ahead"].as_u64().unwrap() as usize;
    assert_eq!(statements.get(preloaded_count), None, "this statement was not preloaded");
    assert_same_state(&cold, &warm);
}

mod listed_modules_have_the_same_state_preloaded_as_cold {
    use super::assert_preloaded_state_equals_cold_state as assert_equal_states;

    #[test]
    fn python_3_10() {
        assert_equal_states("bubblewrap", "3.10");
    }

    #[test]
    fn python_3_11() {
        assert_equal_states("gvisor", "3.11");
    }

    #[test]
    fn python_3_12() {
        assert_equal_states("landlock", "3.12");
    }

    #[test]
    fn python_3_13() {
        assert_equal_states("gvisor_2022", "3.13");
    }

    #[test]
    fn python_3_14() {
        assert_equal_states("landlock", "3.14");
    }
}

#[test]
fn every_listed_version_is_installed_in_a_tested_python() {
    for (header, _) in parse_module_list().into_iter().skip(1).filter(|_| newer_tools().is_some()) {
        let versions = header[1..].iter().map(|major| format!("{major}.")).chain([String::new()]);
        for prefix in versions.map(|version| format!("{}-{version}", header[0])) {
            assert!(PYTHON_RELEASES.iter().any(|release| has_distribution(release, &prefix)), "{prefix}");
        }
    }
}

/// Comparing states would miss a lookup of a file that exists in neither run.
#[test]
fn no_listed_module_reads_the_working_directory_or_starts_a_program() {
    let mut w = World::new();
    let statements = use_python_release(&mut w, "3.11");
    let script = w.write("../imports.py", format!("{}open('control', 'w')", statements.concat()));
    let calls = "trace=%file,getcwd,umask,connect";
    w.host_sh(&format!(
        "strace -f --seccomp-bpf -qq -o ../trace -e {calls} -e signal=none python3 -B {}",
        script.display()
    ));
    let trace = w.read("../trace");
    let is_run_dependent = |line: &&str| {
        let has_relative_path = line.split('"').nth(1).is_some_and(|path| !path.is_empty() && !path.starts_with('/'));
        has_relative_path || ["getcwd(", "umask(", "connect(", "execve("].iter().any(|call| line.contains(call))
    };
    let found = Vec::from_iter(trace.lines().skip(1).filter(is_run_dependent));
    assert!(found.len() == 1 && found[0].contains("control"), "{found:#?}");
}

/// Puts an empty virtual environment on PATH, and returns its site-packages.
fn create_virtual_environment(w: &mut World) -> PathBuf {
    w.host_sh("python3 -m venv --without-pip ../venv");
    w.prepend_path(&w.root.join("venv/bin"));
    w.host_sh("python3 -c 'import site; print(site.getsitepackages()[0])'").trim().into()
}

/// Installs `files` as the distribution `name_and_version`.
fn install_distribution(w: &World, site_packages: &Path, name_and_version: &str, files: &[(&str, &str)]) {
    let rows = files.iter().map(|(path, code)| format!("{path},,{}\n", code.len()));
    w.write(site_packages.join(format!("{name_and_version}.dist-info/RECORD")), rows.collect::<Vec<_>>().concat());
    files.iter().for_each(|(path, code)| drop(w.write(site_packages.join(path), code)));
}

/// The result of a run from a full pool, after one like it.
fn second_run(w: &World, command: &str) -> Value {
    w.json(command);
    w.await_pool();
    w.json(command)
}

/// Module code whose effect shows whether the run executed it.
const RECORD_ARGUMENTS: &str = "import sys; sys.modules['json'].ARGUMENTS = sys.argv[1:]";

#[test]
fn an_unlisted_module_and_all_after_it_are_imported_by_the_run() {
    let mut w = World::on("gvisor");
    let index = Server::start_index(&mut w);
    index.publish(json!({"name": "unlisted", "files": {"unlisted.py": RECORD_ARGUMENTS}}));
    let declared = "scripts: [{relative_path: scripts/a.py, dependencies: [unlisted]}]";
    w.trusted(
        "ahead",
        declared,
        &[("scripts/a.py", "import json\nimport unlisted\nimport csv\nprint(json.ARGUMENTS)")],
    );
    expect!(second_run(&w, "run ahead --yes -- one"), "imported_ahead": 1, "stdout": "['one']\n");
}

#[test]
fn other_code_under_a_listed_name_is_imported_by_the_run() {
    let mut w = World::new();
    let site_packages = create_virtual_environment(&mut w);
    let install = |name: &str, files: &[(&str, &str)]| install_distribution(&w, &site_packages, name, files);
    install("other-6.0", &[("yaml/__init__.py", RECORD_ARGUMENTS)]);
    install("pypdf-1.0", &[("pypdf/__init__.py", RECORD_ARGUMENTS)]);
    install("lxml-6.0", &[("lxml/__init__.py", "")]);
    w.write(site_packages.join("lxml/__init__.py"), RECORD_ARGUMENTS);
    install("pandas-3.0", &[("pandas/__init__.py", "try: import accelerator\nexcept ImportError: pass")]);
    install("accelerator-1.0", &[("accelerator.py", RECORD_ARGUMENTS)]);
    install("pillow-12.0", &[("PIL/__init__.py", ""), ("PIL/Unlisted.py", RECORD_ARGUMENTS)]);
    install("xlsxwriter-3.0", &[("xlsxwriter.py", &format!("{RECORD_ARGUMENTS}; print('warning', file=sys.stderr)"))]);
    let shadow = format!("{RECORD_ARGUMENTS}; bisect = bisect_left = None");
    let cases = [
        ("import yaml", "another-distribution.txt"),
        ("import pypdf", "untested-version.txt"),
        ("import lxml", "edited-file.txt"),
        ("import pandas", "optional-dependency.txt"),
        ("from PIL import Unlisted", "unlisted-submodule.txt"),
        ("import xlsxwriter", "output.txt"),
        ("import random", "scripts/bisect.py"),
        ("import random", "bisect/__init__.py"),
    ];
    for (index, (statement, file)) in cases.into_iter().enumerate() {
        let code = format!("import json\n{statement}\nprint(json.ARGUMENTS)");
        w.trusted(&format!("case{index}"), "", &[("scripts/a.py", &code), (file, &shadow)]);
        let result = second_run(&w, &format!("run case{index} a -- one"));
        assert_eq!(
            (&result["imported_ahead"], &result["stdout"]),
            (&json!(1), &json!("['one']\n")),
            "{file}: {result}"
        );
    }
}

#[test]
fn an_edit_to_a_preloaded_file_of_the_host_takes_effect() {
    let mut w = World::new();
    let site_packages = create_virtual_environment(&mut w);
    install_distribution(&w, &site_packages, "PyYAML-6.0", &[("yaml/__init__.py", "VALUE = 1")]);
    w.trusted("edited", "", &[("scripts/a.py", "import yaml\nprint(yaml.VALUE)")]);
    expect!(second_run(&w, "run edited"), "imported_ahead": 1, "stdout": "1\n");
    w.await_pool();
    w.write(site_packages.join("yaml/__init__.py"), "VALUE = 2");
    expect!(w.json("run edited"), "stdout": "2\n");
    expect!(second_run(&w, "run edited"), "imported_ahead": 1, "stdout": "2\n");
}

#[test]
fn startup_hooks_are_evaluated_by_the_run() {
    let mut w = World::new();
    let site_packages = create_virtual_environment(&mut w);
    let workspace_file = w.write("source/module.py", "");
    let hook = format!("import os, sys; sys.FOUND = os.path.exists({workspace_file:?})");
    let script = ("scripts/a.py", "import json, sys\nprint(sys.FOUND)");
    w.trusted("own", "", &[script, ("sitecustomize.py", &hook)]);
    expect!(second_run(&w, "run own a"), "imported_ahead": 0, "stdout": "True\n");

    w.trusted("plain", "", &[script]);
    let hook_file = w.write(site_packages.join("hook.pth"), &hook);
    expect!(second_run(&w, "run plain"), "imported_ahead": 0, "warm": true, "stdout": "True\n");

    // An editable installation of the workspace.
    w.write(hook_file, w.work.join("source").to_str().unwrap());
    w.trusted("editable", "", &[("scripts/a.py", "import json\nprint(__import__('module').__name__)")]);
    expect!(second_run(&w, "run editable"), "stdout": "module\n");
}

#[test]
fn an_import_path_in_the_workspace_shadows_a_listed_module() {
    let w = World::new();
    let library = w.write("library/csv.py", "VALUE = 'own'").with_file_name("");
    let declared =
        format!("scripts: [{{relative_path: scripts/a.py, environment_variables: {{PYTHONPATH: {library:?}}}}}]");
    w.trusted("path", &declared, &[("scripts/a.py", "import csv\nprint(csv.VALUE)")]);
    expect!(second_run(&w, "run path"), "imported_ahead": 0, "stdout": "own\n");
}

/// Each script prints the time at which one of its clocks started, in seconds since 1970, on each line.
#[test]
fn the_clocks_of_python_node_and_bash_start_with_the_run() {
    let python = "import logging\nimport time\nprint(time.time() - logging.makeLogRecord({}).relativeCreated / 1000)";
    let bash = "#!/bin/bash\nprintf '%(%s)T\\n' -2; echo $((EPOCHSECONDS - SECONDS))";
    let node = "const elapsed = [process.uptime() * 1000, performance.now(), performance.mark('a').startTime,
        performance.measure('b').duration, performance.measure('c', 'a').duration, new Event('d').timeStamp,
        performance.nodeTiming.duration, performance.eventLoopUtilization().active];
        for (const start of [performance.timeOrigin, ...elapsed.map((each) => Date.now() - each)]) console.log(start / 1000);";
    let mut worlds = vec![World::new()];
    worlds.extend(newer_tools().map(|directory| {
        let mut w = World::new();
        w.prepend_path(&directory);
        w
    }));
    let scripts = [("scripts/a.py", python), ("scripts/b.sh", bash), ("scripts/c.js", node)];
    for w in &worlds {
        w.trusted("clocks", "", &scripts);
        scripts.iter().for_each(|(path, _)| drop(w.ok(["run", "clocks", path])));
        w.await_pool();
    }
    std::thread::sleep(Duration::from_millis(2100));
    for (w, (path, _)) in worlds.iter().flat_map(|w| scripts.map(|script| (w, script))) {
        let get_time = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let (requested_at, result) = (get_time(), w.json(["run", "clocks", path]));
        expect!(result, "warm": true, "exit_code": 0);
        // bash counts whole seconds.
        let is_in_run = |line: &str| (requested_at - 1.1..get_time() + 0.1).contains(&line.parse().unwrap());
        assert!(text(&result["stdout"]).trim().split('\n').all(is_in_run), "{path} after {requested_at}: {result}");
    }
}

#[test]
fn every_run_has_its_own_random_numbers() {
    let w = World::new();
    w.trusted("dice", "", &[("scripts/a.py", "import random, uuid\nprint(random.random(), uuid.uuid4())")]);
    let [a, b] = [0, 1].map(|_| second_run(&w, "run dice"));
    assert!(a["imported_ahead"] != 0 && b["imported_ahead"] != 0);
    assert!(text(&a["stdout"]).split(' ').zip(text(&b["stdout"]).split(' ')).all(|(a, b)| a != b));
}

#[test]
fn nothing_is_imported_before_review_at_tier_three_or_with_the_network() {
    let w = World::new();
    let script = [("scripts/a.py", "import json")];
    w.skill("unreviewed", "", &script);
    w.trusted("risky", "execution_hints: {requires_human_approval: true}", &script);
    w.trusted("plain", "", &script);
    for run in ["unreviewed", "risky", "plain --allow-host localhost:1"] {
        expect!(second_run(&w, &format!("run {run} --yes")), "imported_ahead": 0, "warm": true);
    }
    expect!(second_run(&w, "run plain"), "imported_ahead": 1);
}

#[test]
fn a_changed_variable_or_a_skills_own_module_is_never_served_stale() {
    let mut w = World::new();
    w.policy("env_passthrough = ['COLUMNS']");
    let code = "import json\nimport os, helper\nimport csv\nprint(os.environ['COLUMNS'])";
    w.trusted(
        "vary",
        "execution_hints: {environment_variables: [COLUMNS]}",
        &[("scripts/a.py", code), ("scripts/helper.py", "")],
    );
    w.set("COLUMNS", "1");
    expect!(second_run(&w, "run vary a"), "imported_ahead": 2, "stdout": "1\n");
    w.await_pool();
    w.set("COLUMNS", "2");
    expect!(w.json("run vary a"), "imported_ahead": 0, "stdout": "2\n");
}

on_each_backend! {
    fn a_bash_that_has_waited_is_like_a_new_one(w) {
        let code = r#"#!/bin/bash
            echo "$_ $? $0 ${BASH_SOURCE[*]} ${FUNCNAME[*]} $LINENO $# $- $((SECONDS < 2)) $SHLVL $PWD ${OLDPWD-unset}"
            printf '%q\n' "$@" | cksum; (return 2>/dev/null) || echo executed; umask; cat; echo to stderr >&2; ls /proc/self/fd
            env | sort | grep -v ^SKILL_OUTPUT; test -d "$SKILL_OUTPUT"; compgen -v -A function | xargs; shopt -p; trap; missing; exit 3"#;
        w.trusted("shell", "", &[("scripts/a.sh", code)]);
        w.write("it's here/file", "");
        let odd: std::ffi::OsString = std::os::unix::ffi::OsStringExt::from_vec(b"\xff'$(exit)\\\n*".to_vec());
        for redirection in ["", "2>&1"] {
            w.stop();
            // `SECONDS` follows the clock's whole seconds, so even in a new bash it may be 1.
            let [new, waited] = [0, 2100].map(|wait| {
                w.ok("runs list");
                w.await_pool();
                std::thread::sleep(std::time::Duration::from_millis(wait));
                let (blitz, mut shell) = (w.blitz("run shell --workspace .. --"), w.unconfined("sh"));
                shell.args(["-c", &format!("cd it*; umask 27; echo input | \"$@\" {redirection}"), "-"]).arg(blitz.get_program());
                let output = shell.args(blitz.get_args()).args(["".into(), "é ".repeat(3000).into(), odd.clone()]).output().unwrap();
                (output.status.code(), w.unmoved(&lossy(&output.stdout)), w.unmoved(&lossy(&output.stderr)))
            });
            assert_eq!((new.0, &new), (Some(3), &waited));
        }
        // More than a waiting one is given.
        let long = "x".repeat(100_000);
        w.trusted("long", "", &[("scripts/a.sh", "echo ${#1} ${#2}")]);
        for _ in 0..3 {
            assert_eq!(w.ok(["run", "long", "--", &long, &long]), "100000 100000\n");
            w.await_pool();
        }
        let waits = |process: &std::path::PathBuf| std::fs::read(process.join("cmdline")).is_ok_and(|line| line.starts_with(b"/bin/bash"));
        assert!(w.is_bare || w.sandbox == "gvisor" || w.sandbox_processes().iter().any(waits));
    }
}
