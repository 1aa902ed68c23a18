//! The pool, and that a warm run cannot be told from `python3 script.py`.

use std::os::unix::process::ExitStatusExt;
use std::process::{Output, Stdio};

use crate::world::*;

/// Each is one script. They are separated by lines of `# ---`.
const CASES: &str = include_str!("../fixtures/differential.txt");

/// What a shell would see, with the skill's two paths spelled alike.
fn observed(w: &World, output: Output, folder: &str) -> (Option<i32>, String, String) {
    let status = output.status.code().or(output.status.signal().map(|signal| 128 + signal));
    let tidy = |bytes: &[u8]| w.unmoved(&lossy(bytes)).replace(folder, "SKILL");
    (status, tidy(&output.stdout), tidy(&output.stderr))
}

on_each_backend! {
    fn a_warm_run_is_like_python_itself(w) {
        let cases: Vec<(String, &str)> = CASES.split("# ---\n").enumerate().map(|(n, code)| (format!("scripts/case{n}.py"), code)).collect();
        let files: Vec<(&str, &str)> = cases.iter().map(|(name, code)| (name.as_str(), *code)).collect();
        let folder = w.trusted("same", "", &files);
        w.write("data.txt", "");
        w.json("run same case0");
        for (name, code) in files {
            w.await_pool();
            w.write("data.txt", name);
            let mut python = w.unconfined("env");
            python.args(["--default-signal", "python3"]);
            python.env("PYTHONPATH", &folder).env("PYTHONDONTWRITEBYTECODE", "1").arg(folder.join(name)).args(["a b", "-c", "é"]);
            let python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let expected = observed(w, feed(python, b"in\xff\n"), folder.to_str().unwrap());
            let ours = feed(w.spawn(["run", "same", name, "--", "a b", "-c", "é"]), b"in\xff\n");
            assert_eq!(observed(w, ours, "/run/blitz/skills/same"), expected, "{code}");
            expect!(w.json("runs list --limit 1"), "0/warm": true);
        }
    }

    fn a_warm_run_sees_the_workspace_as_it_is_now(w) {
        w.host_sh("echo old | tee edited replaced deleted");
        w.sh("cat *");
        w.await_pool();
        w.host_sh("echo new > edited; echo new > spare; mv spare replaced; rm deleted; echo new > added");
        expect!(w.sh("grep . *"), "warm": true, "stdout": "added:new\nedited:new\nreplaced:new\n");
    }
}

#[test]
fn it_follows_demand_within_its_budget_and_drains_when_idle() {
    let w = World::new();
    let pool = || w.client().status().unwrap().unwrap().pool;
    let burst = || {
        (0..6)
            .map(|_| w.spawn("exec -- true"))
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|run| drop(succeeded(feed(run, b""))))
    };
    expect!(w.sh("true"), "warm": false);
    w.await_pool();
    assert_eq!(pool().ready, 2);
    eventually("it has seen a burst", || (burst(), pool().target > 2).1);

    w.settings("[daemon]\npool_memory = \"13M\"");
    burst();
    w.await_pool();
    assert_eq!(pool().ready, 1);

    w.settings("[daemon]\npool_idle_seconds = 1");
    w.sh("true");
    eventually("it has drained", || w.sandbox_processes().is_empty());
    expect!(w.sh("true"), "warm": false, "exit_code": 0);
}

#[test]
fn a_variable_that_python_reads_as_it_starts_takes_effect() {
    let w = World::new();
    let declared = "scripts:\n- {relative_path: scripts/a.py, environment_variables: {PYTHONOPTIMIZE: '1', TZ: XYZ-3}}";
    w.trusted("early", declared, &[("scripts/a.py", "import time; print(__debug__, time.tzname[0])")]);
    for _ in 0..2 {
        assert_eq!(w.ok("run early"), "False XYZ\n");
        w.await_pool();
    }
}

#[test]
fn a_boot_that_stalls_is_replaced() {
    let mut w = World::on("gvisor");
    let open = tempfile::tempdir().unwrap();
    chmod(open.path(), 0o777);
    let (real, stalled) = (open.path().join("real"), open.path().join("stalled"));
    std::fs::copy(tool("bin/runsc-2024"), &real).unwrap();
    let code = format!(
        "#!/bin/sh\ncase \"$*\" in *--bundle*) /bin/mkdir {stalled:?} 2>&- && exec /bin/sleep 600;; esac\nexec {real:?} \"$@\""
    );
    let wrapper = w.write_program(open.path().join("runsc"), &code);
    w.set("RUNSC_PATH", wrapper);
    expect!(w.sh("echo fine"), "sandbox": "gvisor", "stdout": "fine\n");
    assert!(stalled.exists());
}

#[test]
fn in_gvisor_a_command_is_the_same_in_a_process_that_has_waited() {
    let w = World::on("gvisor");
    w.write("sub/data", "");
    let code = "pwd; umask; env | grep -v ^SKILL_OUTPUT | sort; ls /proc/self/fd; cat; ulimit -a; id; \
                grep -E '^(Cap|Seccomp)' /proc/self/status; echo process $$; echo error >&2; exit 3";
    let [new, waited] = [0, 1].map(|_| {
        let mut command = w.blitz(["exec", "--workspace", "..", "sh", "-c", code]);
        command.current_dir(w.work.join("sub")).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let seen = observed(&w, feed(command.spawn().unwrap(), b"input\n"), "/run/blitz");
        w.await_pool();
        seen
    });
    // A new one comes after the Python that was dismissed.
    assert_eq!(waited, (Some(3), new.1.replace("process 3", "process 2"), new.2));
    assert_has(&waited.1, "process 2");
    w.refused("exec no-such-program", "PROGRAM_NOT_FOUND", "no-such-program");
}
