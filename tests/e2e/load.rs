//! Many clients at once, with cancellations and limits. `BLITZ_LOAD_RUNS=10000` gives the long form.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::world::*;

fn one_run(w: &World, number: usize) {
    let sandbox = ["landlock", "bubblewrap", "landlock", "bubblewrap", "gvisor"][number % 5];
    let run = |options: &str, code: &str| {
        let mut command = w.blitz(format!("exec --json --sandbox {sandbox} {options} --"));
        parse(command.args(["sh", "-c", code, &number.to_string()]).output().unwrap())
    };
    match number % 16 {
        0 => expect!(run("--timeout 0.05", "sleep 60"), "status": "timed_out"),
        1 => {
            expect!(run("--memory 30M", "exec awk 'BEGIN { s = \"x\"; for (n = 0; n < 29; n++) s = s s; system(\"sleep 60\") }'"), "status": "out_of_memory")
        }
        2 => {
            let id = run("--detach", "sleep 600")["run_id"].clone();
            expect!(w.json(["runs", "cancel", text(&id)]), "status": "cancelled");
        }
        3 => {
            let result = run("", "echo $0 > file");
            assert_has(&w.ok(["diff", text(&result["run_id"])]), &format!("+{number}\n"));
            w.ok(["discard", text(&result["run_id"])]);
        }
        4..10 => {
            expect!(w.json(format!("run echo --sandbox {sandbox} -- {number}")), "stdout": (format!("{number}\n")))
        }
        _ => expect!(run("", "echo $0; exit 3"), "stdout": (format!("{number}\n")), "exit_code": 3),
    }
}

/// The daemon's memory in kilobytes, its descriptors, and its files on disk, once all is quiet.
/// The pool is emptied first, by one more run, since its size follows the last burst.
fn holdings(w: &World) -> [usize; 3] {
    w.settings("[daemon]\npool_memory = 0");
    w.ok("exec -- true");
    w.await_pool();
    w.settings("");
    let pid = w.daemon_pid();
    let counted = w.host_sh(&format!(
        "awk '/RssAnon/ {{ print $2 }}' /proc/{pid}/status; ls /proc/{pid}/fd | wc -l; find ../blitz | wc -l"
    ));
    Vec::from_iter(counted.lines().map(|line| line.parse().unwrap())).try_into().unwrap()
}

#[test]
fn no_result_is_wrong_or_lost_and_what_the_daemon_holds_levels_off() {
    let total: usize = std::env::var("BLITZ_LOAD_RUNS").map_or(256, |runs| runs.parse().unwrap());
    let w = World::new();
    w.trusted("echo", "", &[("scripts/a.py", "import sys; print(sys.argv[1])")]);
    let halves = [0..total / 2, total / 2..total].map(|numbers| {
        let next = AtomicUsize::new(numbers.start);
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| numbers.contains(number));
        std::thread::scope(|scope| {
            (0..64).for_each(|_| drop(scope.spawn(|| std::iter::from_fn(take).for_each(|number| one_run(&w, number)))))
        });
        holdings(&w)
    });
    println!("memory (kB), descriptors and files after each half: {halves:?}");
    let [[memory, descriptors, files], after] = halves;
    assert!(after[0] < memory * 3 / 2 + 8192 && after[1] < descriptors + 5 && after[2] <= files, "{halves:?}");
    assert_eq!(w.json(format!("runs list --limit {}", total + 3)).as_array().unwrap().len(), total + 2);
    expect!(w.json("audit verify"), "ok": true);
}
