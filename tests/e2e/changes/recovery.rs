//! Recovery of an interrupted apply.

use std::path::{Path, PathBuf};

use crate::world::*;

pub fn list_temporary_files(workspace: &Path) -> Vec<PathBuf> {
    let paths =
        tree(workspace).into_keys().filter(|path| path.file_name().unwrap().to_string_lossy().starts_with(".blitz-"));
    paths.map(|path| workspace.join(path)).collect()
}

fn start_daemon_with_rename_fault(w: &mut World, fault: &str) {
    let (workspace, inject) = (w.work.display().to_string(), format!("-einject=renameat2:{fault}"));
    w.start_daemon(&["strace", "-fqqo", "/dev/null", "-P", &workspace, "-etrace=renameat2", &inject]);
}

/// Kills the daemon during an apply that edits `a` to `d` and adds `added`, just before it replaces `c`.
fn interrupt_apply(w: &mut World) -> String {
    w.host_sh("echo old | tee a b c d");
    let run = w.change("echo new | tee a added b c d");
    start_daemon_with_rename_fault(w, "signal=KILL:when=6");
    assert!(!w.output(["apply", &run]).status.success());
    w.stop();
    assert_eq!(w.host_sh("cat a added b c d"), "new\nnew\nnew\nold\nold\n");
    run
}

#[test]
fn originals_come_from_saved_copies_after_temporary_files_are_removed() {
    let mut w = World::new();
    let run = interrupt_apply(&mut w);
    w.host_sh("rm .blitz-*");
    let notes = w.sh("true")["notes"].to_string();
    assert_has(&notes, &format!("interrupted apply of run {run}"));
    assert_has(&notes, "rolled back; originals restored from their saved copies: 2");
    assert_eq!(w.host_sh("ls -A; cat *"), "a\nb\nc\nd\nold\nold\nold\nold\n");
    assert_has(&w.read(w.home.join("daemon.log")), "rolled back");
    assert_has(&w.ok(["runs", "show", &run]), "rolled back");
    w.ok(["apply", &run]);
}

#[test]
fn edits_after_a_crash_are_kept_and_reported() {
    let mut w = World::new();
    let run = interrupt_apply(&mut w);
    // The same content as the run's, but written by the user.
    w.host_sh("echo mine > a; echo old > b; echo new > added");
    let notes = w.json(["discard", &run])["notes"].to_string();
    assert_has(&notes, "left as they are: a, added; originals kept: a in .blitz-");
    assert_eq!(w.host_sh("cat a added b c d .blitz-*"), "mine\nnew\nold\nold\nold\nold\n");
}

#[test]
fn interrupted_apply_is_rolled_back_or_reported_after_a_restore() {
    for has_journal in [true, false] {
        let mut w = World::new();
        w.ok("backup ../backup");
        interrupt_apply(&mut w);
        // A revision ahead of the database counts as damage, so no daemon starts before the restore.
        let path = w.home.join("state/revision.json");
        let mut revision: serde_json::Value = w.read(&path).parse().unwrap();
        revision["written"]["commit_count"] = 1000.into();
        w.write(path, revision.to_string());
        w.ok(if has_journal { "restore --salvage" } else { "restore ../backup" });
        let notes = w.sh("true")["notes"].to_string();
        assert_has(&notes, if has_journal { "was rolled back" } else { "the files that it replaced are there" });
        assert_eq!(w.host_sh(if has_journal { "cat a b" } else { "cat .blitz-*.old" }), "old\nold\n");
    }
}

#[test]
fn failed_rollback_is_reported_and_repeated() {
    let mut w = World::new();
    w.host_sh("echo old | tee a b");
    let run = w.change("echo new | tee a b");
    start_daemon_with_rename_fault(&mut w, "error=EIO:when=3+");
    let result = w.json(["apply", &run]);
    assert_refused(&result, "IO", "the rollback failed too");
    w.stop();
    assert_has(&w.json(["apply", &run])["notes"].to_string(), "rolled back");
    assert_eq!(w.host_sh("ls -A; cat *"), "a\nb\nnew\nnew\n");
}

#[test]
fn journal_row_of_an_ended_transaction_has_no_effect() {
    for is_from_release_0_4 in [false, true] {
        let mut w = World::new();
        let run = interrupt_apply(&mut w);
        let open_database = || rusqlite::Connection::open(w.home.join("state/blitz.db")).unwrap();
        let copy = w.root.join("journal.db").display().to_string();
        let save = format!(
            "ATTACH '{copy}' AS saved; CREATE TABLE saved.phases AS SELECT * FROM journal;
             CREATE TABLE saved.steps AS SELECT * FROM journal_steps"
        );
        open_database().execute_batch(&save).unwrap();
        w.ok(["apply", &run]);
        w.host_sh("rm d");
        w.client().stop().unwrap();

        let data = if is_from_release_0_4 { "json_remove(data, '$.operation', '$.time_updates')" } else { "data" };
        let restore = format!(
            "ATTACH '{copy}' AS saved; INSERT INTO journal SELECT * FROM saved.phases;
             INSERT INTO journal_steps SELECT id, {data} FROM saved.steps"
        );
        open_database().execute_batch(&restore).unwrap();
        let count_rows = || open_database().query_row("SELECT count(*) FROM journal", [], |row| row.get::<_, u32>(0));
        assert_eq!(count_rows(), Ok(1));
        expect!(w.json(["runs", "show", &run]), "changes_state": "applied");
        assert_eq!(w.host_sh("ls -A; cat *"), "a\nadded\nb\nc\nnew\nnew\nnew\nnew\n");
        assert_eq!(count_rows(), Ok(0));
    }
}

#[test]
fn discard_frees_undo_data_for_later_runs() {
    let w = World::new();
    w.settings("[daemon]\ntotal_disk = \"5M\"");
    w.host_sh("head -c 1M /dev/urandom > data");
    let append = ["exec", "--keep", "--", "sh", "-c", "echo row >> data"];
    let runs = [w.json(append), w.json(append)].map(|result| text(&result["run_id"]).to_owned());
    w.refused(append, "LIMIT_EXCEEDED", "blitz discard");
    assert_has(&w.json(["discard", &runs[1]])["notes"].to_string(), "cannot be undone");
    assert!(!w.has(w.home.join("state/changes").join(&runs[1])));
    expect!(w.json(["runs", "show", &runs[1]]), "changes_state": "applied");
    w.refused("undo", "EXPIRED", "undo data");
    expect!(w.json(append), "changes_state": "applied");
    assert_eq!(w.host_sh("tail -c 12 data"), "row\nrow\nrow\n");
}
