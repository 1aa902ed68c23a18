//! Held changes: diff, apply, undo and discard.

mod left_out;
mod metadata;
mod model;
mod recovery;
mod review;
mod sequences;

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::world::*;

/// What git keeps of a tree: files and links, and only the owner's permission to execute.
fn as_git_sees(folder: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let leaves = tree(folder).into_iter().filter(|(_, (mode, _))| mode & 0o170000 != 0o040000);
    leaves.map(|(path, (mode, content))| (path, (mode & 0o170100, content))).collect()
}

fn random_operations(w: &World, seeds: std::ops::Range<u32>) {
    let folder = w.trusted("random", "", &[("scripts/operations.py", include_str!("../fixtures/operations.py"))]);
    let script = folder.join("scripts/operations.py").display().to_string();
    for seed in seeds {
        w.host_sh(&format!(
            "find . -mindepth 1 -delete; rm -rf ../direct ../patched; python3 {script} start{seed} 80 grow; cp -a . ../direct; cp -a . ../patched"
        ));
        let original = tree(&w.work);
        let direct = w.host_sh(&format!("cd ../direct; python3 {script} {seed} 25"));
        let result = w.json(format!("run random -- {seed} 25"));
        expect!(result, "stdout": direct, "stderr": "", "error": null, "left_out": []);
        assert_eq!(tree(&w.work), original, "seed {seed}");

        let run = text(&result["run_id"]);
        w.write("../patch", w.output(["diff", run]).stdout);
        w.host_sh("cd ../patched; git apply --allow-empty ../patch");
        assert_eq!(as_git_sees(&w.root.join("patched")), as_git_sees(&w.root.join("direct")), "seed {seed}");
        w.ok(["apply", run]);
        assert_eq!(tree(&w.work), tree(&w.root.join("direct")), "seed {seed}");
        w.ok("undo");
        assert_eq!(tree(&w.work), original, "seed {seed}");
    }
}

on_each_backend! {
    fn apply_equals_the_operations_done_directly_and_undo_the_original(w) {
        random_operations(w, 0..if w.sandbox == "gvisor" { 8 } else { 24 });
    }

    fn the_same_holds_for_a_real_copy(w) {
        w.settings("[daemon]\nview = \"copy\"");
        random_operations(w, 100..104);
    }

    fn changes_are_listed_and_held(w) {
        w.host_sh("echo 1 > edit; echo 2 > drop; echo 3 > move; echo 4 > same; echo secret > .env");
        let result = w.sh("echo x >> edit; rm drop; mv move moved; echo 4 > same; echo 5 > new; cat edit");
        expect!(result, "stdout": "1\nx\n", "changes_state": "held", "changes": [
            {"path": "drop", "kind": "deleted"}, {"path": "edit", "kind": "modified"},
            {"path": "moved", "kind": "renamed", "from": "move"}, {"path": "new", "kind": "added"},
        ]);
        assert_eq!(w.read("edit"), "1\n");
    }

    fn hidden_files_do_not_show_as_deleted(w) {
        w.host_sh("mkdir app; echo secret > app/.env; echo 1 > app/main; mkfifo pipe");
        w.ok(["apply", &w.change("rm -r app")]);
        assert_eq!((w.read("app/.env").as_str(), w.has("app/main"), w.has("pipe")), ("secret\n", false, true));
    }

    fn an_edit_on_the_host_during_the_run_is_a_conflict(w) {
        w.host_sh("echo 1 | tee edited deleted");
        let mut run = w.spawn(["exec", "--", "sh", "-c", "echo 2 | tee edited deleted made; read -r line"]);
        next_line(&mut run);
        w.host_sh("echo 3 | tee edited made; rm deleted");
        writeln!(run.stdin.as_mut().unwrap()).unwrap();
        succeeded(feed(run, b""));
        let (before, runs) = (tree(&w.work), w.json("runs list"));
        w.refused(["apply", text(&runs[0]["run_id"])], "CONFLICT", "deleted (deleted), edited (changed), made (changed)");
        assert_eq!(tree(&w.work), before);
    }

    fn from_continues_another_runs_changes(w) {
        w.host_sh("mkdir doc; echo old > doc/text; tar cf doc.tar doc; rm -r doc; echo x > gone");
        let unpacked = w.change("tar xf doc.tar; rm gone");
        let edited = w.json(["exec", "--from", &unpacked, "--", "sh", "-ec", "test ! -e gone; echo new > doc/text"]);
        let packed = w.json(["exec", "--from", text(&edited["run_id"]), "--", "sh", "-ec", "tar cf doc.tar doc; rm -r doc"]);
        expect!(packed, "changes": [{"path": "doc.tar", "kind": "modified"}, {"path": "gone", "kind": "deleted"}]);
        w.ok(["apply", text(&packed["run_id"])]);
        assert_eq!(w.host_sh("tar xOf doc.tar doc/text; ls"), "new\ndoc.tar\n");
    }
}

#[test]
fn one_line_says_how_to_see_and_apply_them() {
    let w = World::new();
    let stderr = lossy(&w.output("exec -- touch new").stderr);
    let run = w.json("runs list")[0]["run_id"].clone();
    assert_eq!(
        stderr,
        format!("blitz: 1 change held: `blitz diff {0}` to see, `blitz apply {0}` to keep\n", text(&run))
    );
    assert_has(&w.ok(["diff", text(&run), "--stat"]), "added  new");
}

#[test]
fn changes_apply_by_path_and_survive_restarts() {
    let mut w = World::new();
    w.write("a", "old\n");
    let original = (tree(&w.work), w.work.join("a").metadata().unwrap().mtime_nsec());
    let run = w.change("echo new > a; mkdir -p d/e; echo new | tee d/e/b c");
    w.kill_daemon();
    expect!(w.json(["apply", &run, "d/e/b", "a"]), "still_held": 1);
    assert_eq!((w.read("d/e/b").as_str(), w.has("c")), ("new\n", false));
    w.refused(["apply", &run, "other"], "NOT_FOUND", "other");
    w.ok(["apply", &run]);
    w.refused(["apply", &run], "CONFLICT", "already been applied");
    w.stop();
    w.set("PATH", "/nonexistent");
    w.ok("undo");
    assert_eq!((tree(&w.work), w.work.join("a").metadata().unwrap().mtime_nsec()), original);
}

#[test]
fn an_edit_since_the_run_or_since_the_apply_is_refused_by_name() {
    let w = World::new();
    w.host_sh("echo 1 | tee a b");
    let run = w.change("echo 2 | tee a b");
    w.write("b", "3\n");
    w.refused(["apply", &run], "CONFLICT", "b (changed)");
    assert_eq!(w.read("a"), "1\n");
    w.ok(["apply", &run, "a"]);
    w.write("a", "4\n");
    w.refused("undo", "CONFLICT", "a (changed)");
    assert_eq!(w.read("a"), "4\n");
}

#[test]
fn apply_never_writes_git_a_blocked_path_or_through_a_link() {
    let w = World::new();
    w.host_sh("git init -q; mkdir sub ../outside");
    let run = w.change("mkdir -p x/.GIT; echo x | tee .git/hooks/pre-commit x/.GIT/config .env fine");
    let applied = w.ok(["apply", &run]);
    for path in [".git/hooks/pre-commit", "x/.GIT/config", ".env"] {
        assert_has(&applied, &format!("Left out {path}"));
        assert!(!w.has(path));
    }
    let run = w.change("echo x > sub/file");
    w.host_sh("rmdir sub; ln -s ../outside sub");
    w.refused(["apply", &run], "CONFLICT", "sub");
    assert!(w.has("fine") && !w.has("../outside/file"));
}

#[test]
fn keep_applies_at_once_unless_a_path_is_flagged() {
    let w = World::new();
    expect!(w.json("exec --keep -- touch plain"), "changes_state": "applied");
    let flagged = [
        ".envrc",
        ".blitz/settings.toml",
        ".agents/skills/x/y",
        ".github/workflows/ci.yml",
        "sub/.vscode/tasks.json",
        "bare/HEAD",
    ];
    for path in flagged {
        let result = w.json(["exec", "--keep", "--", "sh", "-c", "mkdir -p $(dirname $0); touch $0 other", path]);
        expect!(result, "changes_state": "held");
        assert_has(text(&result["notes"][0]), path);
    }
    expect!(w.json("exec --keep -- ln -s /etc/passwd link"), "changes_state": "held");
    expect!(w.json("exec --yes -- touch other"), "changes_state": "held");
    assert_eq!(Vec::from_iter(tree(&w.work).into_keys()), [Path::new("plain")]);
}

#[test]
fn a_failed_runs_changes_can_be_seen_but_are_not_offered() {
    let w = World::new();
    let result = w.json(["exec", "--keep", "--", "sh", "-c", "echo half > a; exit 1"]);
    expect!(result, "changes_state": "not_offered");
    assert_has(&w.ok(["diff", text(&result["run_id"])]), "+half");
    w.refused(["apply", text(&result["run_id"])], "CONFLICT", "failed");
    assert!(!w.has("a"));
}

#[test]
fn what_is_gone_moved_or_too_large_is_a_clear_error() {
    let w = World::new();
    w.refused("apply 0123456789ab", "NOT_FOUND", "runs list");
    w.refused("undo", "NOT_FOUND", "no applied changes");
    let run = w.change("touch a");
    w.ok(["discard", &run]);
    w.refused(["apply", &run], "NOT_FOUND", "discarded");

    let run = w.change("touch a");
    w.host_sh("cd ..; mv work moved; mkdir work");
    w.refused(["apply", &run], "CONFLICT", "moved");
    w.settings("[daemon]\nkeep_changes_seconds = 1");
    eventually("they expire", || w.json(["diff", &run])["error"]["code"] == "EXPIRED");

    w.policy("max_disk = \"2M\"");
    expect!(w.refused(["exec", "--", "sh", "-c", "head -c 9M /dev/zero > big; true"], "LIMIT_EXCEEDED", "max_disk"), "status": "limit_exceeded");
    w.refused("exec -- truncate -s 1T sparse", "LIMIT_EXCEEDED", "max_disk");
    assert_eq!(tree(&w.work).len() + tree(&w.root.join("moved")).len(), 0);
}

#[test]
fn undo_changes_nothing_when_its_data_is_gone() {
    let w = World::new();
    w.write("a", "old");
    let run = w.change("echo new | tee a b");
    w.ok(["apply", &run]);
    std::fs::remove_file(w.home.join("state/changes").join(&run)).unwrap();
    let before = tree(&w.work);
    w.refused("undo", "CORRUPT", "saved copy");
    assert_eq!(tree(&w.work), before);
}

/// strace kills the daemon at, or fails, its Nth call of one kind on a folder of the workspace, for each N.
#[test]
fn apply_is_all_or_nothing_across_a_crash_or_a_full_disk() {
    let mut w = World::new();
    let set_up = "find . -mindepth 1 -delete; mkdir old; echo 1 | tee edit drop old/file";
    let edit = "echo 2 > edit; rm -r drop old; mkdir new; echo 2 > new/file; ln -s edit link";
    w.host_sh(&format!("{set_up}; {edit}"));
    let (after, mut interrupted) = (tree(&w.work), 0);
    let folders =
        ["", "old", "new"].map(|name| format!("-P{}", w.work.join(name).display()).trim_end_matches('/').to_owned());
    for (call, fault) in ["renameat2", "unlinkat", "mkdirat", "symlinkat", "fsync"]
        .map(|call| (call, "signal=KILL"))
        .into_iter()
        .chain(["renameat2", "mkdirat", "symlinkat"].map(|call| (call, "error=ENOSPC")))
    {
        for number in 1.. {
            w.host_sh(set_up);
            let (before, run) = (tree(&w.work), w.change(edit));
            let (trace, inject) = (format!("-etrace={call}"), format!("-einject={call}:{fault}:when={number}"));
            w.start_daemon(&["strace", "-fqqo", "/dev/null", &folders[0], &folders[1], &folders[2], &trace, &inject]);
            let succeeded = w.output(["apply", &run]).status.success();
            w.stop();
            let state = w.json(["runs", "show", &run])["changes_state"].clone();
            assert_eq!(tree(&w.work), if state == "applied" { after.clone() } else { before }, "{inject}");
            if succeeded {
                break;
            }
            interrupted += 1;
        }
    }
    assert!(interrupted >= 20, "only {interrupted} applies were interrupted");
}
