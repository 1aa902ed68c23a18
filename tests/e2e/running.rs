//! `blitz run` and `blitz exec`: arguments, streams, results and exit statuses.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;

use crate::world::*;

on_each_backend! {
    fn a_script_gets_its_arguments_and_gives_its_result(w) {
        let code = "import sys\nprint(sys.argv[1:])\nprint('warning', file=sys.stderr)\nsys.exit(3)";
        w.trusted("greet", "", &[("scripts/greet.py", code)]);
        let result = w.json(["run", "greet", "--", "a b", "--json", "", "$HOME"]);
        expect!(result, "status": "exited", "exit_code": 3, "stdout": "['a b', '--json', '', '$HOME']\n",
            "stderr": "warning\n", "truncated": false, "sandbox": (w.sandbox), "tier": 2, "output_dir": null,
            "output_files": [], "changes": [], "error": null);
        let plain = w.output("run greet");
        assert_eq!((plain.status.code(), &*lossy(&plain.stdout), &*lossy(&plain.stderr)), (Some(3), "[]\n", "warning\n"));
    }

    fn streams_are_carried_byte_for_byte(w) {
        let bytes: Vec<u8> = (0..3_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
        let output = feed(w.spawn("exec -- tee /dev/stderr"), &bytes);
        assert!(output.stdout == bytes && output.stderr == bytes, "{}", output.status);
        let odd = OsStr::from_bytes(b"caf\xe9");
        assert_eq!(w.blitz("exec -- printf %s").arg(odd).output().unwrap().stdout, odd.as_bytes());
    }

    fn input_and_output_flow_while_the_script_runs(w) {
        let mut child = w.spawn(["exec", "--", "bash", "-c", "while read -r line; do echo \"got $line\"; done"]);
        for word in ["one", "two"] {
            writeln!(child.stdin.as_mut().unwrap(), "{word}").unwrap();
            assert_eq!(next_line(&mut child), format!("got {word}"));
        }
        assert!(feed(child, b"").status.success());
    }

    fn a_timeout_a_signal_and_an_exit_code_are_told_apart(w) {
        let late = w.json(["exec", "--timeout", "1.5", "--", "sh", "-c", "echo begun; sleep 60"]);
        expect!(late, "status": "timed_out", "exit_code": 124, "stdout": "begun\n");
        expect!(w.sh("kill -TERM $$"), "status": "signaled", "exit_code": 143);
        expect!(w.sh("exit 137"), "status": "exited", "exit_code": 137);
    }

    fn read_shows_one_more_path_without_its_blocked_files(w) {
        let file = w.write("../elsewhere/one.txt", "one\n");
        w.write("../data/two.txt", "two\n");
        w.write("../data/.env", "MARKER\n");
        let code = format!("cat {} ../data/two.txt; ls -A ../data; touch ../data/x || echo x >> {0} || echo closed", file.display());
        let result = w.json(["exec", "--read", "../elsewhere/one.txt", "--read", "../data", "--", "sh", "-c", &code]);
        expect!(result, "stdout": "one\ntwo\ntwo.txt\nclosed\n");
        expect!(w.sh("cat ../data/two.txt"), "exit_code": 1);
    }
}

#[test]
fn the_working_folder_is_the_callers_within_the_workspace() {
    let w = World::new();
    w.write("sub/file", "");
    let pwd = |cwd: &str| {
        succeeded(w.blitz("exec --workspace").arg(&w.work).arg("pwd").current_dir(w.work.join(cwd)).output().unwrap())
    };
    assert_eq!(pwd("sub").trim(), w.work.join("sub").to_str().unwrap());
    assert_eq!(pwd("..").trim(), w.work.to_str().unwrap());
}

#[test]
fn the_home_folder_and_the_root_are_no_workspace() {
    let w = World::new();
    let note = w.write("../user/note", "MARKER");
    for cwd in [w.root.join("user"), "/".into()] {
        let output = w.blitz("exec -- cat").arg(&note).current_dir(cwd).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b""[..]));
        assert_has(&lossy(&output.stderr), "without a workspace");
    }
}

#[test]
fn a_script_goes_by_its_name_its_file_or_its_path() {
    let w = World::new();
    let files = [
        ("scripts/a.py", "print('a')"),
        ("scripts/sub/b.sh", "echo b"),
        ("tools/c.py", "print('c')"),
        ("lib/d.py", "print('d')"),
    ];
    w.trusted("many", "scripts:\n- {name: third, relative_path: tools/c.py}", &files);
    for (script, printed) in [
        ("a", "a"),
        ("a.py", "a"),
        ("scripts/a.py", "a"),
        ("b", "b"),
        ("sub/b.sh", "b"),
        ("third", "c"),
        ("lib/d.py", "d"),
    ] {
        assert_eq!(w.ok(["run", "many", script]).trim(), printed);
    }
}

#[test]
fn a_skill_is_a_library_for_its_scripts_and_for_exec() {
    let w = World::new();
    let main = "import sibling, scripts.sibling, core.tool\nfrom .sibling import NAME\nprint(NAME, core.tool.NAME)";
    w.trusted(
        "lib",
        "",
        &[("scripts/main.py", main), ("scripts/sibling.py", "NAME = 's'"), ("core/tool.py", "NAME = 't'")],
    );
    assert_eq!(w.ok("run lib main"), "s t\n");
    assert_eq!(w.ok(["exec", "--skill", "lib", "--", "python", "-c", "import core.tool as t; print(t.NAME)"]), "t\n");
}

#[test]
fn a_result_holds_the_start_of_long_output_in_whole_characters() {
    let result = World::new().python("print('x' + '€' * 4_000_000)");
    assert_eq!(result["truncated"], true);
    assert!(text(&result["stdout"]).len() > 8_000_000 && text(&result["stdout"]).ends_with('€'));
}

#[test]
fn mistakes_get_a_code_and_a_hint() {
    let mut w = World::new();
    w.trusted("report", "", &[("scripts/monthly.py", ""), ("scripts/yearly.py", "")]);
    w.refused("run reprot", "SKILL_NOT_FOUND", "Did you mean `report`");
    w.refused("run report montly", "SCRIPT_NOT_FOUND", "Did you mean `monthly`");
    w.refused("run report", "SCRIPT_NOT_FOUND", "monthly, yearly");
    w.refused("run report monthly --timeout 0", "INVALID_INPUT", "--timeout");
    w.refused("run report monthly --read nowhere", "INVALID_INPUT", "nowhere");
    w.refused("run report monthly --workspace nowhere", "INVALID_INPUT", "nowhere");
    w.refused("run report monthly --no-such-flag", "INVALID_INPUT", "--no-such-flag");
    w.refused("exec -- no-such-program", "PROGRAM_NOT_FOUND", "no-such-program");
    w.write("broken/SKILL.md", "---\nname: broken\n");
    w.refused("run ./broken", "INVALID_SKILL", "line 1");
    assert_eq!(w.output("run reprot").status.code(), Some(125));
    w.set("PATH", "/nonexistent");
    w.refused("run report monthly", "PROGRAM_NOT_FOUND", "python3");
}
