//! Damage to the database is reported and deletes nothing. A crash or a full disk is not reported as damage.

use std::process::Stdio;

use crate::backup::{assert_state_works, populate_state};
use crate::world::*;

/// Overwrites 64 bytes of `$1` at the offset `$2`.
const OVERWRITE: &str = "overwrite() { yes | head -c 64 | dd of=$1 bs=1 seek=$2 conv=notrunc status=none; }";

fn run_in_state_directory(w: &World, code: &str) -> String {
    w.host_sh(&format!("{OVERWRITE}; cd ../blitz/state; {code}"))
}

/// Of every file that cannot be rebuilt. SQLite creates an empty log when it opens a database.
fn hash_state_files(w: &World) -> String {
    run_in_state_directory(
        w,
        "find . -type f -size +0 ! -path './cache/*' ! -path './tmp/*' ! -name '*-shm' | sort | xargs sha256sum",
    )
}

#[test]
fn damaged_database_or_log_is_named_changes_no_file_and_can_be_restored() {
    let mut w = World::new();
    w.ok("runs list");
    w.stop();
    run_in_state_directory(&w, "cp blitz.db ../../older.db");
    let run_id = populate_state(&w);
    w.ok("backup ../backup.zip");
    w.kill_daemon();
    run_in_state_directory(&w, "rm -r cache; cp -a . ../../killed");
    w.ok("runs list");
    w.stop();
    run_in_state_directory(&w, "rm -r cache; cp -a . ../../stopped");

    for (state, damage, expected) in [
        ("stopped", "rm blitz.db*", "blitz.db is missing"),
        ("stopped", "rm blitz.db* revision.json", "blitz.db is missing"),
        ("stopped", ": > blitz.db", "blitz.db is empty"),
        ("stopped", "truncate -s 50000 blitz.db", "blitz.db is truncated or corrupt"),
        ("stopped", "truncate -s -4096 blitz.db", "blitz.db is truncated or corrupt"),
        ("stopped", "overwrite blitz.db 0", "blitz.db is truncated or corrupt"),
        ("stopped", "overwrite blitz.db 4096", "blitz.db is truncated or corrupt"),
        ("stopped", "cp ../../older.db blitz.db", "older copy"),
        ("killed", "rm blitz.db", "blitz.db is missing"),
        ("killed", ": > blitz.db", "blitz.db is empty"),
        ("killed", "rm blitz.db-wal", "blitz.db-wal"),
        ("killed", ": > blitz.db-wal", "blitz.db-wal"),
        ("killed", "truncate -s $(($(stat -c %s blitz.db-wal) / 2)) blitz.db-wal", "blitz.db-wal"),
        ("killed", "overwrite blitz.db-wal 0", "blitz.db-wal"),
        ("killed", "overwrite blitz.db-wal 20000", "blitz.db-wal"),
    ] {
        println!("{state}: {damage}");
        w.host_sh(&format!("rm -r ../blitz/state; cp -a ../{state} ../blitz/state"));
        run_in_state_directory(&w, damage);
        let expected_hashes = hash_state_files(&w);
        let refusal = w.refused("audit verify", "CORRUPT", expected);
        assert_refused(&refusal, "CORRUPT", "blitz restore");
        assert_eq!(hash_state_files(&w), expected_hashes);

        w.ok("restore --salvage");
        w.ok("audit verify");
        w.ok("restore ../backup.zip");
        assert_has(&w.ok(["diff", &run_id]), "-original");
        w.stop();
    }
    assert_state_works(&w, &run_id);
}

#[test]
fn salvage_keeps_the_tables_that_are_readable() {
    let mut w = World::new();
    let run_id = populate_state(&w);
    w.ok("exec -- seq 100000");
    w.stop();
    run_in_state_directory(&w, "truncate -s -40960 blitz.db");
    w.refused("runs list", "CORRUPT", "--salvage");
    let restored = w.json("restore --salvage");
    expect!(restored, "version_count": 1, "held_run_count": 1);
    assert_has(&restored["incomplete_tables"].to_string(), "logs");
    assert_state_works(&w, &run_id);
}

#[test]
fn undetectably_older_database_causes_no_deletion() {
    let mut w = World::new();
    w.ok("runs list");
    w.stop();
    run_in_state_directory(&w, "cp blitz.db ../../older.db");
    let run_id = populate_state(&w);
    // The second round has the store of a release that kept no lists of retained objects.
    for preparation in ["true", "rm -r store/retained"] {
        w.stop();
        run_in_state_directory(&w, "mv blitz.db ../../newer.db; cp ../../older.db blitz.db; rm revision.json");
        run_in_state_directory(&w, &format!("{preparation}; touch -d 2001-01-01 store/trees/*"));
        w.ok("runs list");
        eventually("the trees are collected", || run_in_state_directory(&w, "ls store/trees").is_empty());
        // A cut waits for the garbage collection to end.
        w.skill_at("../other", "", &[]);
        w.ok("skills cut ../other");
        w.stop();
        run_in_state_directory(&w, "mv ../../newer.db blitz.db; rm revision.json");
        assert_state_works(&w, &run_id);
    }
}

#[test]
fn database_deleted_under_a_running_daemon_refuses_writes_and_can_be_saved() {
    let w = World::new();
    let run_id = populate_state(&w);
    run_in_state_directory(&w, "rm blitz.db*");
    w.refused("exec -- true", "CORRUPT", "blitz.db has been deleted");
    w.refused("doctor", "CORRUPT", "blitz backup");
    w.ok("backup ../backup.zip");
    w.ok("restore ../backup.zip");
    assert_state_works(&w, &run_id);
}

#[test]
fn kill_or_full_disk_at_any_write_of_start_and_stop_is_not_damage() {
    let mut w = World::new();
    let mut interrupted_count = 0;
    for injection in ["fsync:signal=KILL", "ftruncate:signal=KILL", "pwrite64:signal=KILL", "pwrite64:error=ENOSPC"] {
        // Creating the tables takes most of the writes, so those are sampled.
        for number in (1..).step_by(if injection.starts_with("pwrite64") { 4 } else { 1 }) {
            w.host_sh("rm -rf ../blitz/state");
            let mut tracer = w.unconfined("strace");
            let repeat = if injection.contains("ENOSPC") { "+" } else { "" };
            tracer.args(["-o", "../trace", &format!("-einject={injection}:when={number}{repeat}")]);
            let mut tracer = tracer.arg(built("blitzd")).stderr(Stdio::null()).spawn().unwrap();
            eventually("the daemon exits", || {
                let _ = w.client().untrust_project(&blitz::SkillRequest {
                    context: blitz::Context { workspace: Some((&w.work).into()), ..Default::default() },
                    ..Default::default()
                });
                let _ = w.client().stop();
                tracer.try_wait().unwrap().is_some()
            });
            w.ok("audit verify");
            w.stop();
            let trace = w.read("../trace");
            if !trace.contains("INJECTED") && !trace.contains("killed by SIGKILL") {
                break;
            }
            interrupted_count += 1;
        }
    }
    assert!(interrupted_count >= 20, "{interrupted_count}");
}

/// The paths that the daemon flushes while it serves `arguments`, in order. The periodic `fdatasync` is left out.
fn trace_flushed_paths(w: &World, arguments: &str) -> Vec<String> {
    let mut tracer = w.unconfined("strace");
    tracer.args(["-fyo", "../trace", "-etrace=fsync,syncfs", "-p", &w.daemon_pid().to_string()]);
    let mut tracer = tracer.stderr(Stdio::piped()).spawn().unwrap();
    let mut stderr = std::io::BufReader::new(tracer.stderr.take().unwrap());
    std::io::BufRead::read_line(&mut stderr, &mut String::new()).unwrap();
    w.ok(arguments);
    // On SIGTERM, strace can hang in detaching from a process that is forking.
    tracer.kill().and_then(|()| tracer.wait()).unwrap();
    let trace = w.read("../trace");
    trace
        .lines()
        .filter_map(|line| Some(line.split_once("sync")?.1.split_once('<')?.1.split_once('>')?.0.into()))
        .collect()
}

#[test]
fn acknowledged_commands_flush_files_before_the_database_and_a_plain_run_flushes_nothing() {
    let w = World::new();
    w.skill_at("../source/tool", "", &[("scripts/a.sh", "echo one")]);
    w.ok("skills pack ../source/tool --out ../registry --name ours");
    w.ok("exec -- true");
    let sha256 = w.host_sh("sha256sum < ../source/tool/scripts/a.sh")[..64].to_owned();
    let log = "blitz.db-wal";
    for (arguments, expected_suffixes) in [
        ("skills registry add ../registry", vec![log]),
        ("skills install ours/tool", vec!["scripts/a.sh", "/skills", log]),
        ("skills trust tool --yes", vec![log]),
        ("skills cut tool", vec![&*sha256, "store/objects", "store/retained", log]),
        ("exec -- cp /etc/passwd copy", vec!["state/changes", log]),
        ("skills uninstall tool", vec!["/skills", log]),
    ] {
        let paths = trace_flushed_paths(&w, arguments);
        let mut remaining = paths.iter();
        for suffix in expected_suffixes {
            assert!(remaining.any(|path| path.ends_with(suffix)), "`{arguments}` lacks {suffix} in order: {paths:?}");
        }
    }
    assert_eq!(trace_flushed_paths(&w, "exec -- echo unchanged"), Vec::<String>::new());
}
