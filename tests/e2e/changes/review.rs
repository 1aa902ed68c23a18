//! The review shows everything that an apply will write.

use blitz::{ApplyRequest, Code};

use crate::terminal::Terminal;
use crate::world::*;

#[test]
fn every_mode_bit_and_empty_directory_is_shown() {
    let w = World::new();
    w.host_sh("echo x | tee private setid; chmod 600 private; chmod 4755 setid; mkdir -m 700 opened removed");
    let run = w.change(
        "chmod 666 private; rm setid; install /dev/null setid; chmod 777 opened; rmdir removed; mkdir empty
         mkdir -m 777 shared; install -m 620 /dev/null shared/file",
    );
    let patch = w.ok(["diff", &run]);
    let comments = [
        "# new empty directory: empty",
        "# directory mode 0700 -> 0777: opened",
        "# file mode 0600 -> 0666: private",
        "# deleted empty directory: removed",
        "# file mode 4755 -> 0755: setid",
        "# new directory with mode 0777: shared",
        "# new file with mode 0620: shared/file",
    ];
    assert_eq!(Vec::from_iter(patch.lines().filter(|line| line.starts_with('#'))), comments);
    let summary = w.ok(["diff", &run, "--stat"]);
    ["private  (mode 0600 -> 0666)", "shared  (mode 0777)"].iter().for_each(|row| assert_has(&summary, row));
    w.write("../patch", patch);
    w.host_sh("git apply ../patch; test -e shared/file");
}

#[test]
fn text_with_a_nul_is_shown_and_its_patch_applies() {
    let w = World::new();
    w.write("build.sh", "echo ok\n");
    let run =
        w.change(r"printf 'echo CHANGED\n#\0\n' > build.sh; printf 'l\0s\n' > new; printf '\211PNG\0\1\2\377' > image");
    let shown = Terminal::blitz(&w, &format!("diff {run}")).finish();
    ["+echo CHANGED", r"+l\0s", "Binary files /dev/null and b/image"].iter().for_each(|line| assert_has(&shown, line));
    let patch = w.ok(["diff", &run]);
    assert_has(&patch, "# +echo CHANGED\n");
    w.write("../patch", patch);
    w.host_sh("git apply ../patch");
    assert_eq!([w.read("build.sh"), w.read("new")], ["echo CHANGED\n#\0\n", "l\0s\n"]);
}

#[test]
fn git_applies_a_file_that_replaces_nested_empty_directories() {
    let w = World::new();
    w.host_sh("mkdir -p a/empty/deeper a/full b/empty; echo x > a/full/file");
    w.write("../patch", w.ok(["diff", &w.change("mv a/full/file moved; rm -r a b; echo new > a; ln -s a b")]));
    assert_eq!(w.host_sh("git apply ../patch; cat a b moved"), "new\nnew\nx\n");
}

#[test]
fn preview_has_only_the_selected_paths_and_fails_as_the_apply_would() {
    let w = World::new();
    let run = w.change("seq 99999 > large; echo chosen > small; echo x > conflicting");
    let preview = |path: &str| {
        w.client().preview_apply(&run, &ApplyRequest { paths: vec![path.into()], ..ApplyRequest::default() })
    };
    let small = preview("small").unwrap();
    assert!(small.patch.ends_with("+chosen\n") && !small.patch.contains("large") && !small.patch_truncated);
    assert!(preview("large").unwrap().patch_truncated);
    assert_eq!(w.host_sh("ls -A; touch conflicting"), "");
    assert_eq!(preview("conflicting").unwrap_err().code, Code::Conflict);
    w.write(w.home.join("state/changes").join(&run), "damaged");
    assert_eq!(preview("small").unwrap_err().code, Code::Corrupt);
}
