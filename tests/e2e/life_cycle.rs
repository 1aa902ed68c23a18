//! However a run ends, nothing of it is left, and nobody else is held up.

use std::time::Duration;

use rustix::process::Signal;

use crate::world::*;

const NO_POOL: &str = "[daemon]\npool_memory = 0";
const TREE: [&str; 5] =
    ["exec", "--", "bash", "-c", "setsid sleep 600 & (trap '' TERM INT; sleep 600) & echo begun; wait"];

on_each_backend! {
    fn a_signal_or_a_vanished_client_ends_the_whole_tree(w) {
        w.settings(NO_POOL);
        for (signal, status) in [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)] {
            let mut client = w.spawn(TREE);
            assert_eq!(next_line(&mut client), "begun");
            assert!(!w.sandbox_processes().is_empty());
            kill(client.id(), signal);
            assert_eq!(client.wait().unwrap().code(), status);
            eventually("nothing is left", || w.sandbox_processes().is_empty());
        }
        eventually("all are on record", || column(&w.json("runs list"), "status") == ["cancelled"; 3]);
    }

    fn cancelling_at_any_moment_leaves_nothing(w) {
        w.settings(NO_POOL);
        w.ok("exec -- true");
        for step in 0..16u64 {
            let mut client = w.spawn(TREE);
            std::thread::sleep(Duration::from_micros(step * step * step * 80));
            client.kill().unwrap();
            client.wait().unwrap();
        }
        eventually("nothing is left", || w.json("daemon status")["active_runs"] == 0 && w.sandbox_processes().is_empty());
    }

    fn the_result_comes_after_the_last_write_of_any_thread_or_process(w) {
        let prelude = "import ctypes, mmap, os, threading, time\nfile = open('made', 'w+b', 0)\n";
        for (ending, status) in [
            ("file.truncate(4); view = mmap.mmap(file.fileno(), 4); view[:] = b'last'; os._exit(3)", 3),
            ("threading.Thread(target=lambda: (time.sleep(.1), file.write(b'last'), os._exit(4))).start()\nctypes.CDLL(None).syscall(60, 0)", 4),
            ("file.write(b'last')\nif not os.fork(): time.sleep(5); file.write(b'late')\nos._exit(5)", 5),
        ] {
            let result = w.json(["exec", "--", "python3", "-c", &format!("{prelude}{ending}")]);
            expect!(result, "status": "exited", "exit_code": status);
            assert_has(&w.ok(["diff", result["run_id"].as_str().unwrap()]), "+last\n");
        }
    }

    fn a_script_that_leaves_a_sleeper_returns_at_once(w) {
        for left in ["sleep 600", "while :; do :; done"] {
            let result = w.json(["exec", "--timeout", "60", "--", "sh", "-c", &format!("{left} & echo done")]);
            expect!(result, "status": "exited", "stdout": "done\n");
            assert_has(text(&result["notes"][0]), "left running");
        }
    }

    fn output_that_is_still_on_its_way_through_another_process_arrives(w) {
        let result = w.json(["exec", "--", "bash", "-c", "exec > >(tee log); echo one; echo two; exit 3"]);
        expect!(result, "exit_code": 3, "stdout": "one\ntwo\n", "changes/0/path": "log", "notes": []);
        // It has more than the pipes hold, and the client takes none of it for longer than a busy one is given.
        let stalled = w.spawn(["exec", "--", "bash", "-c", "head -c 20000000 /dev/zero & sleep 0.1"]);
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert_eq!(feed(stalled, b"").stdout.len(), 20_000_000);
    }

    fn scripts_die_with_the_daemon(w) {
        let mut client = w.spawn(TREE);
        next_line(&mut client);
        w.kill_daemon();
        assert_eq!(client.wait().unwrap().code(), Some(125));
        eventually("nothing is left", || w.sandbox_processes().is_empty());
        expect!(w.json("runs list"), "0/status": "failed", "0/error/code": "DAEMON_UNAVAILABLE");
    }

    fn a_script_may_ignore_a_large_input(w) {
        for command in ["exec -- true", "exec -- head -c 1"] {
            assert!(feed(w.spawn(command), &vec![b'x'; 30 << 20]).status.success());
        }
    }
}

#[test]
fn a_stalled_client_holds_up_nobody_and_loses_nothing() {
    let w = World::new();
    let mut stalled = w.spawn(["exec", "--", "sh", "-c", "echo begun; head -c 50000000 /dev/zero"]);
    next_line(&mut stalled);
    assert_eq!(w.ok("exec -- echo other"), "other\n");
    assert_eq!(feed(stalled, b"").stdout.len(), 50_000_000);
}

/// tokio retires a thread after ten idle seconds.
#[test]
fn a_long_script_outlives_idle_threads() {
    assert_eq!(World::new().ok(["exec", "--", "sh", "-c", "sleep 11; echo alive"]), "alive\n");
}

#[test]
fn clean_up_copes_with_closed_and_very_deep_folders() {
    let w = World::new();
    w.settings("[daemon]\nview = \"copy\"\npool_memory = 0");
    let code = "import os\nos.mkdir('closed'); open('closed/file', 'w'); os.chmod('closed', 0)\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')";
    assert!(w.python(code)["status"].is_string());
    eventually("the copy is gone", || std::fs::read_dir(w.home.join("state/tmp")).unwrap().count() == 1);
    assert_eq!(tree(&w.work).len(), 0);
}
