//! Each limit ends a run under its own name, with cgroups and without.

use crate::world::*;

const HOG: &str =
    "import time\nheld = []\nfor _ in range(60): held.append(b'x' * (10 << 20)); time.sleep(0.005)\ntime.sleep(30)";
const FLOOD: &str = "for n in $(seq 150); do sleep 30 & done; wait";

fn limits_are_told_apart(w: &World, settings: &str) {
    w.policy(&format!("max_processes = 40\nmax_disk = '20M'\n{settings}"));
    let hog = w.refused(["exec", "--memory", "100M", "--", "python3", "-c", HOG], "OUT_OF_MEMORY", "max_memory");
    expect!(hog, "status": "out_of_memory", "exit_code": 137, "usage/limit_hit": "memory");
    expect!(w.refused(["exec", "--", "bash", "-c", FLOOD], "LIMIT_EXCEEDED", "max_processes"), "usage/limit_hit": "processes");
    for folder in ["$TMPDIR", "$SKILL_OUTPUT", "."] {
        let result = w.sh(&format!("head -c 30M /dev/zero > {folder}/big; true"));
        expect!(result, "status": "limit_exceeded", "usage/limit_hit": "disk");
        assert_ne!(result["changes_state"], "held");
    }
    let busy = "import time\nheld = b'x' * (50 << 20)\nwhile time.process_time() < 0.3: pass\nexit(137)";
    let within = w.json(["exec", "--memory", "100M", "--", "python3", "-c", busy]);
    expect!(within, "status": "exited", "exit_code": 137, "usage/limit_hit": null);
    let [cpu, peak] = ["cpu_ms", "peak_memory_bytes"].map(|name| within["usage"][name].as_u64().unwrap());
    assert!((250..3000).contains(&cpu) && (50 << 20..100 << 20).contains(&peak), "{within}");
}

const STORAGE_METHODS: [&str; 6] = ["deep", "unlinked", "unreadable", "fallocate", "mapped", "queued"];

#[track_caller]
fn assert_disk_limit_stops_run(w: &World, method: &str, directory: &str) {
    let result = w.json(["exec", "--", "python3", "-c", include_str!("../fixtures/fill_disk.py"), method, directory]);
    let is_stopped = result["usage"]["limit_hit"] == "disk" && result["stdout"] == "";
    assert!(is_stopped, "{method} in {directory}: {}", result.to_string().chars().take(1000).collect::<String>());
}

#[test]
fn max_disk_counts_inodes_and_extended_attributes() {
    for (backend, view, directory) in
        [("landlock", "auto", "."), ("landlock", "auto", "$HOME"), ("landlock", "copy", ".")]
    {
        let w = World::on(backend);
        w.policy(&format!("max_disk = '4M'\n[daemon]\nview = '{view}'"));
        ["empty", "xattrs"].iter().for_each(|method| assert_disk_limit_stops_run(&w, method, directory));
    }
}

#[test]
fn max_disk_holds_in_an_overlay_and_in_private_directories() {
    for (backend, directory) in [("landlock", "."), ("gvisor", "$TMPDIR"), ("bare", "$HOME")] {
        let w = World::on(backend);
        w.policy("max_disk = '4M'");
        STORAGE_METHODS.iter().for_each(|method| assert_disk_limit_stops_run(&w, method, directory));
    }
}

#[test]
fn max_disk_holds_in_a_copy() {
    for (backend, method_count) in [("bubblewrap", 6), ("bare", 2), ("gvisor", 6), ("gvisor_2022", 2)] {
        let w = World::on(backend);
        w.policy("max_disk = '4M'\n[daemon]\nview = 'copy'");
        STORAGE_METHODS[..method_count].iter().for_each(|method| assert_disk_limit_stops_run(&w, method, "."));
    }
}

#[test]
fn measuring_a_copy_counts_hard_links_once_and_keeps_modes() {
    let w = World::on("bare");
    w.policy("max_disk = '4M'");
    let result = w.sh("cd $TMPDIR; mkdir d; head -c 3M /dev/zero > d/a; ln d/a d/b; exec 3<d/a; chmod 300 d; sleep 0.3
        until test $(stat -c %a d) = 300; do sleep 0.01; done");
    expect!(result, "status": "exited", "exit_code": 0);
}

on_each_backend! {
    fn with_cgroups_where_they_are_delegated(w) {
        limits_are_told_apart(w, "");
        if is_root() && !w.is_bare && std::env::var_os("CI").is_some() {
            expect!(w.sh("true"), "usage/approximate_limits": false);
        }
    }

    fn with_sampling_alone(w) {
        limits_are_told_apart(w, "[daemon]\ncgroups = false");
        expect!(w.sh("true"), "usage/approximate_limits": true);
        assert_has(&w.ok("doctor"), "Limits are approximate");
        w.policy("max_cpus = 1\n[daemon]\ncgroups = false");
        w.refused("exec -- true", "UNSUPPORTED", "max_cpus");
    }
}

#[test]
fn a_quiet_run_finishes_beside_a_memory_hog_and_a_process_flood() {
    let w = World::on("gvisor");
    w.policy("max_processes = 100\nmax_memory = '200M'");
    let mut quiet = w.spawn(["exec", "--", "sh", "-c", "echo begun; read -r line; seq 100000 | sort -n | tail -1"]);
    next_line(&mut quiet);
    let noisy = [
        w.spawn(["exec", "--", "python3", "-c", HOG]),
        w.spawn(["exec", "--sandbox", "landlock", "--", "bash", "-c", FLOOD]),
    ];
    assert_eq!(succeeded(feed(quiet, b"\n")), "100000\n");
    assert_eq!(noisy.map(|run| feed(run, b"").status.code()), [Some(137); 2]);
}

#[test]
fn a_run_gets_only_its_share_of_processors() {
    let w = World::new();
    w.policy("max_cpus = 1");
    let result = w.sh("for n in 1 2 3; do timeout 1 sh -c 'while :; do :; done' & done; wait");
    if result["status"] == "refused" {
        w.policy("");
        expect!(w.sh("true"), "usage/approximate_limits": true);
        return;
    }
    assert!(result["usage"]["cpu_ms"].as_f64().unwrap() < result["duration_ms"].as_f64().unwrap() * 1.25, "{result}");
}

#[test]
fn captured_output_and_held_changes_have_their_own_bounds() {
    let w = World::new();
    w.policy("max_output = '1K'\n[daemon]\ntotal_disk = '3M'");
    expect!(w.sh("yes | head -c 5000"), "status": "exited", "truncated": true, "stdout": ("y\n".repeat(512)));
    let first = w.change("head -c 2M /dev/zero > a");
    w.refused(["exec", "--", "sh", "-c", "head -c 2M /dev/zero > b"], "LIMIT_EXCEEDED", "total_disk");
    w.ok(["discard", &first]);
    w.change("head -c 2M /dev/zero > b");
}

#[test]
fn past_capacity_runs_wait_in_order_and_then_hear_busy() {
    let w = World::new();
    w.settings("[daemon]\nmax_runs = 1\nmax_queue = 2");
    let mut first = w.spawn(["exec", "--", "sh", "-c", "echo begun; read -r line"]);
    next_line(&mut first);
    let [dropped, waiting] = [0, 1].map(|_| w.ok("exec --detach -- echo late").trim().to_owned());
    expect!(w.refused("exec -- true", "BUSY", "max_queue"), "status": "refused");
    expect!(w.json(["runs", "cancel", &dropped]), "status": "cancelled");
    assert_eq!(w.ok(["runs", "logs", &waiting]), "");
    succeeded(feed(first, b"\n"));
    eventually("the next has run", || w.ok(["runs", "logs", &waiting]) == "late\n");
}

#[test]
fn the_next_daemon_removes_a_dead_ones_cgroups() {
    let mut w = World::new();
    let result = w.sh("true");
    if result["usage"]["approximate_limits"] == true {
        return assert!(!is_root() || std::env::var_os("CI").is_none());
    }
    w.await_pool();
    let own = w.read(w.sandbox_processes()[0].join("cgroup"));
    let name = own.split('/').find(|part| part.starts_with("blitzd-")).unwrap().to_owned();
    let left = |w: &World| w.host_sh(&format!("find /sys/fs/cgroup -name {name} 2>/dev/null || true"));
    assert_ne!(left(&w), "");
    w.kill_daemon();
    eventually("its sandboxes are gone", || w.sandbox_processes().is_empty());
    w.ok("runs list");
    assert_eq!(left(&w), "");
}
