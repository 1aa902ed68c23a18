//! An edit to a skill or to `/etc` takes effect at the next command, however it was made.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use crate::world::*;

/// Maps the file in `argv[1]` and closes it. For each line of stdin, it writes that line at the offset in `argv[2]`.
const MAPPING_WRITER: &str = "import mmap, sys
with open(sys.argv[1], 'r+b') as file:
    mapping = mmap.mmap(file.fileno(), 0)
for line in sys.stdin.buffer:
    offset = int(sys.argv[2])
    mapping[0]
    mapping[offset : offset + 3] = line[:3]
    print(flush=True)";

/// Runs `command` until the daemon can have cached what it read, and checks its output.
#[track_caller]
fn assert_cached_output(w: &World, command: &str, expected: &str) {
    for _ in 0..2 {
        assert_has(&w.ok(command), expected);
    }
}

/// `WORD` in `command` stands for the text that was written.
fn assert_mapped_writes_are_noticed(w: &World, file: &Path, offset: usize, command: &str) {
    let mut writer = w.unconfined("python3");
    writer.args(["-c", MAPPING_WRITER]).arg(file).arg(offset.to_string());
    let mut writer = writer.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    // The first write makes the page dirty, after which the kernel would not update the file's times.
    for word in ["one", "two", "six"] {
        writeln!(writer.stdin.as_ref().unwrap(), "{word}").unwrap();
        next_line(&mut writer);
        assert_cached_output(w, &command.replace("WORD", word), word);
    }
    succeeded(feed(writer, b""));
}

#[test]
fn a_write_through_a_hard_link_that_was_made_later_is_noticed() {
    let w = World::new();
    let directory = w.skill("edited", "", &[("scripts/a.sh", "echo old")]);
    assert_cached_output(&w, "run edited --yes", "old");
    for (file, link) in [("scripts/a.sh", "../script"), ("SKILL.md", "../main")] {
        std::fs::hard_link(directory.join(file), w.work.join(link)).unwrap();
    }
    assert_cached_output(&w, "run edited --yes", "old");
    w.host_sh("touch -r ../script ../times; printf 'echo new' > ../script; touch -r ../times ../script");
    assert_cached_output(&w, "run edited --yes", "new");
    w.write("../main", "---\nname: renamed\ndescription: A test\n---\n");
    assert_cached_output(&w, "run renamed --yes", "new");
}

#[test]
fn a_write_through_a_mapping_is_noticed_on_disk_and_in_tmpfs() {
    let w = World::new();
    let in_memory = tempfile::tempdir_in("/dev/shm").unwrap();
    for parent in [w.root.as_path(), in_memory.path()] {
        let directory = w.skill_at(parent.join("mapped"), "", &[("scripts/a.sh", "echo old")]);
        let command = format!("run {} --yes", directory.display());
        assert_mapped_writes_are_noticed(&w, &directory.join("scripts/a.sh"), "echo ".len(), &command);
    }
    let main_file = w.skill("old", "", &[("scripts/a.sh", "")]).join("SKILL.md");
    assert_mapped_writes_are_noticed(&w, &main_file, "---\nname: ".len(), "skills show WORD");
}

#[test]
fn a_write_to_the_source_of_a_bind_mount_is_noticed() {
    let mut w = World::new();
    let script = w.skill("mounted", "", &[("scripts/a.sh", "")]).join("scripts/a.sh");
    let source = w.write("../source", "echo old");
    w.start_daemon_with_mounts(&["--bind", source.to_str().unwrap(), script.to_str().unwrap()]);
    assert_cached_output(&w, "run mounted --yes", "old");
    w.write(source, "echo new");
    assert_cached_output(&w, "run mounted --yes", "new");
}

#[test]
fn a_write_to_etc_through_a_hard_link_is_noticed() {
    let mut w = World::new();
    let source = w.write("../source", "old");
    std::fs::hard_link(&source, w.own_etc().join("linked")).unwrap();
    assert_cached_output(&w, "exec -- cat /etc/linked", "old");
    w.write(source, "new");
    assert_cached_output(&w, "exec -- cat /etc/linked", "new");
}
