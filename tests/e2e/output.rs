//! Output folders.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use crate::world::*;

on_each_backend! {
    fn output_is_listed_owned_by_the_caller_and_ignored_by_git(w) {
        w.host_sh("git init -q");
        w.trusted("report", "", &[("scripts/a.sh", "echo $SKILL_OUTPUT; mkdir $SKILL_OUTPUT/sub; echo 1 > $1; echo 2 > $SKILL_OUTPUT/sub/b")]);
        for options in ["", "--read-only"] {
            let result = w.json(format!("run report {options} -- {{output}}/a.csv"));
            let folder = w.work.join(".blitz/skill-output/report").join(text(&result["run_id"]));
            expect!(result, "output_dir": folder, "output_files": ["a.csv", "sub/b"], "changes": []);
            assert_eq!(w.unmoved(text(&result["stdout"])), format!("{}\n", folder.display()));
            assert_eq!(w.read(folder.join("a.csv")), "1\n");
            assert_eq!(folder.join("sub/b").metadata().unwrap().uid(), rustix::process::geteuid().as_raw());
        }
        assert_eq!(w.host_sh("git status --porcelain"), "");
    }

    fn an_empty_output_folder_is_not_left(w) {
        expect!(w.sh("test -d $SKILL_OUTPUT && mkdir $SKILL_OUTPUT/empty"), "exit_code": 0, "output_dir": null);
        assert!(!w.has(".blitz"));
    }

    fn only_plain_files_come_out(w) {
        let outside = w.write("../outside", "as it was");
        let result = w.sh(&format!("cd $SKILL_OUTPUT; ln -s {} out; ln -s ../.. up; mkfifo pipe; echo x > tool; chmod 6777 tool; ln -s tool alias; mkdir .git; touch .git/config", outside.display()));
        expect!(result, "output_files": ["alias", "tool"]);
        assert_eq!(Path::new(text(&result["output_dir"])).join("tool").metadata().unwrap().mode() & 0o7777, 0o755);
        assert_has(&result["left_out"].to_string(), "link out of the output folder");
    }
}

#[test]
fn a_link_named_blitz_is_not_followed() {
    let w = World::new();
    std::fs::create_dir(w.root.join("target")).unwrap();
    symlink("../target", w.work.join(".blitz")).unwrap();
    let result = w.sh("echo x > $SKILL_OUTPUT/file");
    expect!(result, "output_files": ["file"]);
    assert!(Path::new(text(&result["output_dir"])).starts_with(&w.home));
    assert_eq!(tree(&w.root.join("target")).len(), 0);
}

#[test]
fn output_goes_to_the_home_when_the_workspace_cannot_be_written() {
    let mut w = World::new();
    let work = w.work.display().to_string();
    w.start_daemon_with_mounts(&["--ro-bind", &work, &work]);
    let result = w.sh("echo $SKILL_OUTPUT | tee $SKILL_OUTPUT/file");
    let folder = Path::new(text(&result["output_dir"]));
    assert!(folder.starts_with(&w.home));
    assert_eq!(w.read(folder.join("file")).trim(), folder.to_str().unwrap());
}
