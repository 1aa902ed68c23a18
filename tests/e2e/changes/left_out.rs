//! Paths that are left out: they cost only themselves, and never turn a move into a deletion.

use crate::world::*;

/// Copies stdin to a file whose path has over 4,400 bytes.
const WRITE_DEEP_FILE: &str = r#"python3 -c '
import os, sys
for _ in range(22): os.mkdir("d" * 200); os.chdir("d" * 200)
open("file", "w").write(sys.stdin.read())'"#;

#[test]
fn move_to_a_left_out_path_holds_all_changes() {
    let w = World::new();
    w.host_sh("git init -q; git config user.name A; git config user.email a@example.invalid; echo one > work");
    w.host_sh(
        "git add .; git commit -qm one; echo uncommitted >> work; mkdir app; echo secret > app/.env; mkfifo pipe",
    );
    let scripts = [
        "git stash -q".into(),
        "git commit -qam two; git reset -q --hard HEAD~".into(),
        "git switch -qc topic; echo new > work".into(),
        "mv work .git/COMMIT_EDITMSG".into(),
        "mv work .env".into(),
        "mkdir -p nested/.git; mv work nested/.git/index".into(),
        "gzip < work > work.key; rm work".into(),
        "tail -1 work > .env; sed -i 2d work".into(),
        "rm -r app; mv work app".into(),
        "rm -f pipe; mkdir pipe; mv work pipe".into(),
        "mkdir $SKILL_OUTPUT/.git; mv work $SKILL_OUTPUT/.git".into(),
        format!("{WRITE_DEEP_FILE} < work; rm work"),
    ];
    for script in &scripts {
        let result = w.json(["exec", "--keep", "--", "bash", "-ec", &format!("touch other; {script}")]);
        expect!(result, "exit_code": 0, "changes_state": "held");
        assert_has(
            text(&result["notes"][0]),
            "--keep applied nothing, because content removed from work may have moved",
        );
        w.refused(["apply", text(&result["run_id"])], "CONFLICT", "--force");
        assert_eq!((w.read("work").as_str(), w.has("other")), ("one\nuncommitted\n", false), "{script}");
    }
}

#[test]
fn dependent_change_needs_force_also_in_a_continued_run() {
    let w = World::new();
    w.write("work", "data\n");
    let first = w.change("mv work .env");
    let second = w.json(["exec", "--from", &first, "--", "touch", "other"]);
    assert_has(text(&second["notes"][0]), "may have moved to .env");
    let run = text(&second["run_id"]);
    w.refused(["apply", run], "CONFLICT", ".env");
    assert_has(&w.ok(["diff", run]), "# content removed from work may have moved to .env");
    // Release 0.4.0 stored no dependency.
    let sql = "UPDATE held SET data = json_remove(data, '$.set.left_out_count', '$.set.dependency') WHERE run_id = ?";
    assert_eq!(rusqlite::Connection::open(w.home.join("state/blitz.db")).unwrap().execute(sql, [&first]), Ok(1));
    w.refused(["apply", &first], "CONFLICT", ".env");
    w.ok(["apply", run, "other"]);
    w.ok(["apply", run, "--force"]);
    assert_eq!(w.host_sh("ls -A"), "other\n");

    let renamed = w.change("mv other renamed");
    w.policy("blocked_paths = [\"renamed\"]");
    w.refused(["exec", "--from", &renamed, "--", "true"], "IO", "renamed has become a blocked path");
}

#[test]
fn changes_that_drop_no_content_are_independent() {
    let w = World::new();
    w.host_sh("git init -q; seq 3 | tee extended moved chmoded rewritten");
    let script = "echo x > .env; sed -i 2ia extended; mv moved there; chmod +x chmoded; echo x > added";
    expect!(w.json(["exec", "--keep", "--", "sh", "-ec", script]), "changes_state": "applied");
    w.host_sh("git add .");
    let script = "echo x > rewritten; git rm -qf extended; git init -q nested; git add rewritten
                  git -c user.name=A -c user.email=a@example.invalid commit -qm one";
    expect!(w.json(["exec", "--keep", "--", "sh", "-ec", script]), "changes_state": "applied");
}

on_each_backend! {
    fn path_that_is_too_long_costs_only_itself(w) {
        let result = w.sh(&format!("set -e; echo work > result; echo x | {WRITE_DEEP_FILE}"));
        expect!(result, "stderr": "", "error": null, "left_out_count": 1, "left_out/0/reason": "its path is longer than 4,095 bytes");
        w.ok(["apply", text(&result["run_id"])]);
        assert_eq!(w.read("result"), "work\n");
        w.ok("undo");
        assert_eq!(w.host_sh("ls -A"), "");
    }
}

#[test]
fn file_over_max_disk_or_unreadable_costs_only_itself() {
    let w = World::new();
    w.policy("max_disk = \"2M\"");
    w.host_sh("truncate -s 3M large; mkdir directory; echo x > directory/unreadable; chmod 0 directory/unreadable");
    let result =
        w.refused(["exec", "--", "sh", "-c", "rm -rf large directory; echo work > result"], "LIMIT_EXCEEDED", "large");
    w.ok(["apply", "--force", text(&result["run_id"])]);
    assert_eq!((w.read("result").as_str(), w.has("large"), w.has("directory")), ("work\n", true, !is_root()));
}

#[test]
fn size_limit_leaves_out_both_halves_of_a_rename_and_what_replaces_a_file() {
    let w = World::new();
    w.settings("[daemon]\ntotal_disk = \"3M\"");
    w.host_sh("truncate -s 2M moved; truncate -s 4M replaced");
    let script = "mv moved there; rm replaced; mkdir replaced; echo x | tee replaced/file result";
    let result = w.refused(["exec", "--", "sh", "-c", script], "LIMIT_EXCEEDED", "total_disk");
    w.ok(["apply", "--force", text(&result["run_id"])]);
    assert_eq!(w.host_sh("find . -type f | sort"), "./moved\n./replaced\n./result\n");
}

#[test]
fn dependency_is_named_beside_each_other_reason_to_hold_changes() {
    let w = World::new();
    w.write("work", "data\n");
    let failed = w.sh("mv work .env; exit 1");
    w.refused(["apply", text(&failed["run_id"])], "CONFLICT", "half done, and content removed from work");
    let flagged = w.json(["exec", "--keep", "--", "sh", "-c", "mv work .env; touch AGENTS.md"]);
    assert_has(text(&flagged["notes"][0]), "agent settings, and content removed from work");
    let renamed = w.sh("mkdir __pycache__; mv work __pycache__/work.pyc");
    expect!(renamed, "changes/0/path": "__pycache__/work.pyc", "changes/0/from": "work");
}

#[test]
fn count_includes_paths_that_are_not_listed() {
    let w = World::new();
    let script = "for n in $(seq 300); do touch $n.pem; mkfifo $SKILL_OUTPUT/$n; done; touch kept";
    assert_has(&lossy(&w.output(["exec", "--", "sh", "-c", script]).stderr), "and 599 more");
    assert_has(&w.ok(["apply", text(&w.json("runs list")[0]["run_id"])]), "Left out 200 more.");
}
