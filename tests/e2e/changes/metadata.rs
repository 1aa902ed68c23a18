//! Modes, modification times and holes across apply, undo and `--from`.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use crate::world::*;

fn list_by_age(w: &World) -> String {
    w.host_sh("ls -tr").replace('\n', " ")
}

on_each_backend! {
    fn order_of_modification_times_is_kept(w) {
        w.host_sh("echo x | tee same z chmoded moved > /dev/null; touch -d 2001-01-01 chmoded; touch -d 2002-01-01 moved");
        let first = w.change(
            "chmod +x chmoded; mv moved there; touch -d 2003-01-01 dated
             for name in same z a; do sleep 0.02; echo x > $name; [ $name != z ] || echo y > z; done; sleep 0.02; ln -s z link",
        );
        let second = w.json(["exec", "--from", &first, "--", "sh", "-c", "echo x > m; ls -tr | tr '\\n' ' '"]);
        expect!(second, "stdout": "chmoded there dated same z a link m ");
        let original_time = w.work.join("same").metadata().unwrap().modified().unwrap();
        // A build on the host, after the run, must be older than the applied sources.
        w.host_sh("touch built");
        w.ok(["apply", text(&second["run_id"]), "a"]);
        w.ok(["apply", text(&second["run_id"])]);
        w.host_sh("touch later");
        assert_eq!(list_by_age(w), "chmoded there dated same built z a link m later ");
        w.ok("undo");
        assert_eq!(w.work.join("same").metadata().unwrap().modified().unwrap(), original_time);
    }

    fn sparse_files_stay_sparse(w) {
        w.host_sh("truncate -s 4M original; head -c 1M /dev/zero > dense");
        let first = w.change("echo x | tee -a original dense; truncate -s 4M new $SKILL_OUTPUT/out");
        let second = w.json(["exec", "--from", &first, "--", "true"]);
        let run = text(&second["run_id"]);
        let count_bytes = |path: std::path::PathBuf| path.metadata().unwrap().blocks() * 512;
        assert!(count_bytes(w.home.join("state/changes").join(run)) < 3 << 20);
        assert!(count_bytes(w.work.join(format!(".blitz/skill-output/exec/{first}/out"))) < 1 << 20);
        w.ok(["apply", run]);
        assert_eq!(w.host_sh("stat -c %s original new; tail -c 2 original"), "4194306\n4194304\nx\n");
        assert_eq!(["original", "new", "dense"].map(|name| count_bytes(w.work.join(name)) < 1 << 20), [true, true, false]);
        w.ok("undo");
        assert!(count_bytes(w.work.join("original")) < 1 << 20);
    }

    fn directory_mode_changed_on_the_host_is_not_reverted(w) {
        w.host_sh("mkdir -m 700 .blitz; mkdir -m 750 host both script; touch host/file");
        let script = "echo x | tee host/file .blitz/file; chmod 755 both script; echo ready; read -r line";
        let mut run = w.spawn(["exec", "--", "sh", "-c", script]);
        while next_line(&mut run) != "ready" {}
        w.host_sh("chmod 700 host both; touch script/file");
        writeln!(run.stdin.as_mut().unwrap()).unwrap();
        succeeded(feed(run, b""));
        let run = text(&w.json("runs list")[0]["run_id"]).to_owned();
        w.refused(["apply", &run], "CONFLICT", "began: both (changed)");
        w.ok(["apply", &run, "host", "script", ".blitz"]);
        assert_eq!(w.host_sh("stat -c %a .blitz host both script; cat host/file"), "700\n700\n700\n755\nx\n");
    }
}

#[test]
fn new_output_stays_older_than_a_source_edited_during_the_review() {
    let w = World::new();
    let run = w.change("echo 1 > output");
    w.host_sh("sleep 0.02; echo 2 > source");
    expect!(w.json(["exec", "--from", &run, "--", "ls", "-tr"]), "stdout": "output\nsource\n");
    w.ok(["apply", &run]);
    assert_eq!(list_by_age(&w), "output source ");
}

#[test]
fn from_keeps_a_directory_that_the_host_has_created_too() {
    for view in ["auto", "copy"] {
        let w = World::new();
        w.settings(&format!("[daemon]\nview = \"{view}\""));
        let first = w.change("mkdir directory; touch directory/script");
        w.host_sh("mkdir -m 700 directory; touch directory/host");
        let second = w.json(["exec", "--from", &first, "--", "ls", "directory"]);
        expect!(second, "stdout": "host\nscript\n", "changes": [{"path": "directory/script", "kind": "added"}]);
    }
}

#[test]
fn file_in_a_read_only_directory_is_applied_and_undone() {
    let w = World::new();
    w.host_sh("mkdir directory; echo old > directory/file; chmod 555 directory");
    w.ok(["apply", &w.change("echo new > directory/file")]);
    assert_eq!(w.host_sh("stat -c %a directory; cat directory/*"), "555\nnew\n");
    w.ok("undo");
    assert_eq!(w.host_sh("stat -c %a directory; cat directory/*"), "555\nold\n");
}
