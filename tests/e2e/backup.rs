//! `blitz backup` and `blitz restore`.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::world::*;

/// Creates the trusted version `tool@1`, which has no directory any more, and an applied edit of `file`.
/// Returns the id of the edit's run.
pub fn populate_state(w: &World) -> String {
    w.skill_at("skills/tool", "", &[("scripts/a.sh", "echo frozen")]);
    w.ok("skills trust tool --yes");
    w.ok("skills cut tool");
    w.host_sh("rm -r skills; echo original > file");
    let run_id = w.change("echo edited > file");
    w.ok(["apply", &run_id]);
    run_id
}

/// Asserts that everything from [`populate_state`] still works.
#[track_caller]
pub fn assert_state_works(w: &World, run_id: &str) {
    assert_eq!(w.ok("run tool@1"), "frozen\n");
    w.ok(["undo", run_id]);
    assert_eq!(w.read("file"), "original\n");
    w.ok(["apply", run_id]);
    w.ok("audit verify");
}

#[test]
fn backup_restores_into_an_empty_home_and_has_no_credentials() {
    let mut w = World::new();
    let run_id = populate_state(&w);
    w.ok("skills sign tool@1");
    expect!(w.json("backup ../backup.zip"), "format": 1, "held_run_count": 1, "version_count": 1, "missing_objects": []);
    assert_eq!(w.host_sh("stat -c %a ../backup.zip"), "600\n");
    assert_lacks(&w.host_sh("python3 -m zipfile -l ../backup.zip"), "signing-key");
    w.refused("backup ../backup.zip", "CONFLICT", "already exists");
    w.refused("backup ../blitz/state/tmp/backup.zip", "INVALID_INPUT", "inside the state");
    w.stop();
    w.host_sh("rm -r ../blitz");
    expect!(w.json("restore ../backup.zip"), "version_count": 1, "missing_objects": []);
    expect!(w.json("audit --limit 1"), "0/event": "restore");
    assert_state_works(&w, &run_id);
    w.ok("skills verify tool@1");
}

#[test]
fn backups_taken_during_runs_and_discards_are_consistent() {
    let w = World::new();
    let is_done = AtomicBool::new(false);
    w.change("echo held > first");
    let outputs = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                w.ok(["discard", &w.change("echo $RANDOM > other")]);
            }
        });
        let outputs = Vec::from_iter((0..6).map(|index| w.output(format!("backup ../{index}.zip"))));
        is_done.store(true, Ordering::Relaxed);
        outputs
    });
    for (index, output) in outputs.into_iter().enumerate() {
        succeeded(output);
        let restored = World::new();
        restored.ok(format!("restore {}/{index}.zip", w.root.display()));
        restored.ok("audit verify");
        let runs = restored.json("runs list");
        let held = Vec::from_iter(runs.as_array().unwrap().iter().filter(|run| run["changes_state"] == "held"));
        assert!(!held.is_empty());
        held.iter().for_each(|run| assert_has(&restored.ok(["diff", text(&run["run_id"])]), "@@ -0,0 +1"));
    }
}

#[test]
fn restore_keeps_what_it_replaces_and_can_be_taken_back() {
    let w = World::new();
    w.ok("backup ../empty.zip");
    let run_id = populate_state(&w);
    let replaced = w.json("restore ../empty.zip")["replaced"].clone();
    w.refused("run tool@1", "SKILL_NOT_FOUND", "tool@1");
    // As expiry would, since no record refers to them now.
    w.host_sh("rm ../blitz/state/changes/*");
    w.ok(["restore", text(&replaced)]);
    assert_state_works(&w, &run_id);
}

#[test]
fn invalid_backup_replaces_nothing() {
    let w = World::new();
    let run_id = populate_state(&w);
    w.ok("backup ../backup.zip");
    let pid = w.daemon_pid();
    let rehash = "m['files'][n] = {'sha256': hashlib.sha256(f[n]).hexdigest(), 'size': len(f[n])}";
    for (edit, code, expected) in [
        ("f['blitz.db'] += b'x'".into(), "CORRUPT", "SHA-256"),
        (format!("f['changes/{run_id}'] = b'other'"), "CORRUPT", &*run_id),
        (format!("del f['changes/{run_id}']"), "CORRUPT", &*run_id),
        (format!("n = 'blitz.db'; f[n] = f[n][:8192]; {rehash}"), "CORRUPT", "blitz.db"),
        (format!("n = 'changes/../../outside'; f[n] = b'x'; {rehash}"), "CORRUPT", "outside"),
        ("del m['files']['blitz.db']".into(), "CORRUPT", "does not list"),
        ("m = {'format': 2}".into(), "VERSION_MISMATCH", "format 2"),
    ] {
        let script = format!(
            "import hashlib, json, zipfile\nz = zipfile.ZipFile('../backup.zip')\n\
             f = {{n: z.read(n) for n in z.namelist()}}; m = json.loads(f['manifest.json'])\n{edit}\n\
             f['manifest.json'] = json.dumps(m)\n\
             with zipfile.ZipFile('../edited.zip', 'w') as z: [z.writestr(*item) for item in f.items()]"
        );
        succeeded(w.unconfined("python3").args(["-c", &script]).output().unwrap());
        w.refused("restore ../edited.zip", code, expected);
    }
    w.host_sh("head -c -30 ../backup.zip > ../edited.zip; mkdir ../directory");
    w.refused("restore ../edited.zip", "CORRUPT", "edited.zip");
    w.refused("restore ../directory", "CORRUPT", "blitz.db is missing");
    w.refused("restore ../absent.zip", "IO", "absent.zip");

    let running = w.ok("exec --detach -- sleep 600");
    w.refused("restore ../backup.zip", "BUSY", "runs in progress");
    w.ok(["runs", "cancel", running.trim()]);
    assert_eq!(w.daemon_pid(), pid);
    assert!(!["replaced", "restoring", "outside"].iter().any(|name| w.has(w.home.join("state").join(name))));
    assert_state_works(&w, &run_id);
}

#[test]
fn damaged_object_is_reported_by_backup_and_repaired_by_restore() {
    let mut w = World::new();
    let run_id = populate_state(&w);
    w.ok("backup ../intact.zip");
    w.stop();
    let object =
        w.host_sh("cd ../blitz/state/store/objects; o=$(grep -l frozen *); printf 'echo thawed' > $o; echo $o");
    let output = w.output("backup ../incomplete.zip");
    assert_eq!(output.status.code(), Some(1));
    assert_has(&lossy(&output.stdout), object.trim());
    expect!(w.json("restore ../incomplete.zip"), "missing_objects": [(object.trim())]);
    expect!(w.json("restore ../intact.zip"), "missing_objects": []);
    assert_state_works(&w, &run_id);
}

#[test]
fn restore_killed_at_any_rename_or_unlink_leaves_a_working_state() {
    let mut w = World::new();
    let run_id = populate_state(&w);
    w.ok("backup ../backup.zip");
    let request = serde_json::json!({"backup": w.root.join("backup.zip")}).to_string();
    let mut interrupted_count = 0;
    for calls in ["/^rename", "?unlink"] {
        for number in 1.. {
            w.stop();
            let mut tracer = w.unconfined("strace");
            tracer.args(["-o", "/dev/null", &format!("-einject={calls}:signal=KILL:when={number}")]);
            let status = tracer.arg(built("blitzd")).args(["--restore", &request]).output().unwrap().status;
            assert_has(&w.ok(["diff", &run_id]), "+edited");
            if status.success() {
                break;
            }
            interrupted_count += 1;
            assert!(number < 50, "the restore fails without a kill: {status}");
        }
    }
    assert!(interrupted_count >= 3);
    assert_state_works(&w, &run_id);
}

#[test]
fn database_file_of_a_stopped_daemon_is_complete() {
    let mut w = World::new();
    let run_id = populate_state(&w);
    w.stop();
    w.host_sh("cd ../blitz; mv state ../old; mkdir state; cp -r ../old/{blitz.db,changes,store} state");
    assert_state_works(&w, &run_id);
}
