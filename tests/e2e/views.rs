//! The script's view of the workspace behaves like a normal folder.

mod host_changes;

use crate::world::*;

fn protections(w: &World) -> String {
    w.json("runs list --limit 1")[0]["protections"].to_string()
}

on_each_backend! {
    fn a_folder_can_be_renamed(w) {
        w.write("src/deep/file", "content\n");
        let result = w.python("import os\nos.listdir('src/deep')\nos.rename('src', 'lib')\nprint(open('lib/deep/file').read(), end='')");
        expect!(result, "stdout": "content\n", "changes": [{"path": "lib/deep/file", "kind": "renamed", "from": "src/deep/file"}]);
        assert_has(&protections(w), if w.is_bare { "workspace-copy" } else { "workspace-overlay" });
    }

    fn a_workspace_may_hold_another_mount(w) {
        w.write("../volume/file", "1\n");
        w.write("../volume/.env", "MARKER\n");
        w.write("data/covered", "");
        w.start_daemon_with_mounts(&["--bind", w.root.join("volume").to_str().unwrap(), w.work.join("data").to_str().unwrap()]);
        let result = w.sh("ls -A data; echo 2 >> data/file");
        expect!(result, "stdout": "file\n", "changes": [{"path": "data/file", "kind": "modified"}]);
        w.ok(["apply", text(&result["run_id"])]);
        assert_eq!(w.read("../volume/file"), "1\n2\n");
    }

    fn a_file_of_another_group_can_be_edited_and_keeps_it(w) {
        let groups = rustix::process::getgroups().unwrap().into_iter().map(|group| group.as_raw());
        let own = rustix::process::getegid().as_raw();
        let group = groups.chain(is_root().then_some(61235)).find(|group| *group != own && !w.is_bare).unwrap_or(own);
        w.host_sh(&format!("echo 1 > shared; chgrp {group} shared"));
        w.ok(["apply", &w.change("echo 2 >> shared")]);
        assert_eq!(w.host_sh("cat shared; stat -c %g shared"), format!("1\n2\n{group}\n"));
    }

    fn it_is_read_only_where_the_skill_or_the_policy_says_so(w) {
        let script = [("scripts/a.sh", "touch $TMPDIR/a && echo -n tmp; touch ${SKILL_OUTPUT:-/none}/a && echo -n ' output'; touch a && echo -n ' workspace'")];
        w.trusted("silent", "", &script);
        w.trusted("yes", "execution_hints: {writes_workspace: true}", &script);
        w.trusted("no", "execution_hints: {writes_workspace: false}", &script);
        w.trusted("one", "execution_hints: {hitl_tier: TIER_1_AUTO_READ, writes_workspace: true}", &script);
        let writes = |run: &str| text(&w.json(format!("run {run}"))["stdout"]).to_owned();
        assert_eq!(["silent", "yes", "no", "one", "yes --read-only"].map(writes),
            ["tmp output workspace", "tmp output workspace", "tmp output", "tmp", "tmp output"]);
        w.policy("undeclared_writes = \"deny\"");
        assert_eq!(["silent", "yes"].map(writes), ["tmp output", "tmp output workspace"]);
    }
}

#[test]
fn a_filesystem_that_overlayfs_rejects_gets_a_copy() {
    let w = World::new();
    w.write("file", "1\n");
    // Overlays stack two deep at most.
    let stack = "cd ..; mkdir -p t; mount -t tmpfs t t; for n in 1 2; do mkdir t/u$n t/w$n; \
        mount -t overlay o -o userxattr,lowerdir=work,upperdir=t/u$n,workdir=t/w$n work; done; \
        cd work; $0 exec --json --sandbox landlock -- sh -c 'echo 2 >> file; cat file'";
    let mut inside = w.unconfined("unshare");
    inside.args([if is_root() { "-m" } else { "-Urm" }, "sh", "-ec", stack]).arg(built("blitz"));
    expect!(parse(inside.output().unwrap()), "stdout": "1\n2\n", "changes/0/path": "file");
    assert_has(&protections(&w), "workspace-copy");
}

#[test]
fn a_flood_of_changes_between_runs_hides_no_new_secret() {
    let w = World::new();
    w.write("sub/file", "");
    w.sh("true");
    let pid = w.daemon_pid();
    kill(pid, rustix::process::Signal::STOP);
    let queue: usize = w.read("/proc/sys/fs/inotify/max_queued_events").trim().parse().unwrap();
    (0..queue.min(200_000)).for_each(|number| drop(w.write(format!("f{}", number % 2), "")));
    w.write("sub/.env", "MARKER\n");
    kill(pid, rustix::process::Signal::CONT);
    crate::confinement::assert_hidden(&w, "cat sub/.env", 1);
}
