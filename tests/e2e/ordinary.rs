//! A sandbox is a normal small Linux.

use std::os::unix::fs::symlink;

use crate::world::*;

on_each_backend! {
    fn everyday_scripts_print_the_same_as_with_no_sandbox(w) {
        w.write("data.txt", "b\na\n");
        let folder = w.trusted("everyday", "", &[("scripts/everyday.py", include_str!("../fixtures/everyday.py"))]);
        let terminals = if w.is_bare { "" } else { "terminals" };
        let expected = w.host_sh(&format!("python3 {}/scripts/everyday.py {terminals}", folder.display()));
        assert_has(&expected, "forkserver [0, 1, 4, 9]");
        expect!(w.json(format!("run everyday -- {terminals}")), "stderr": "", "stdout": expected, "exit_code": 0, "changes": []);
        if !w.is_bare {
            expect!(w.sh("whoami >/dev/null && getent passwd $(id -u) | cut -d: -f6 | grep -cx $HOME"), "stdout": "1\n");
        }
    }

    fn a_skill_runs_from_any_path(w) {
        let files = [("scripts/a.sh", "#!/bin/bash\ncat $(dirname $0)/../note"), ("scripts/b.js", "console.log('js')"), ("note", "shell\n")];
        let folder = w.skill_at("../node_modules/a folder/odd", "", &files);
        symlink(folder, w.work.join("link")).unwrap();
        assert_eq!(w.ok("run ./link a --yes") + &w.ok("run ./link b --yes"), "shell\njs\n");
    }

    fn an_interpreter_in_the_home_folder_is_shown_without_the_rest(w) {
        w.host_sh("python3 -m venv --without-pip ../user/python; echo 'NAME = 1' > $(echo ../user/python/lib/*/site-packages)/own.py");
        let notes = w.write("../user/notes", "");
        w.write_program("../user/shims/python3", &format!("#!/bin/sh\nexec {}/user/python/bin/python3 \"$@\"\n", w.root.display()));
        w.prepend_path(&w.root.join("user/shims"));
        expect!(w.python(&format!("import os, own; print(own.NAME, os.system('cat {notes:?} 2>/dev/null') == 0)")), "stdout": "1 False\n");
    }
}

#[test]
fn a_link_in_etc_to_somewhere_unmounted_still_reads() {
    let mut w = World::new();
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    chmod(folder.path(), 0o755);
    let etc = w.own_etc();
    symlink(w.write(folder.path().join("bundle.crt"), "public\n"), etc.join("bundle.crt")).unwrap();
    expect!(w.sh("cat /etc/bundle.crt"), "stdout": "public\n");
}
