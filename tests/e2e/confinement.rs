//! What a script cannot see or touch. Each test first shows that the same script can without a sandbox.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::world::*;

/// Asserts that shell code finds `count` markers with no sandbox, and none in one.
#[track_caller]
pub fn assert_hidden(w: &World, code: &str, count: usize) {
    let code = format!("{{ {code}; }} 2>/dev/null; echo finished");
    assert_eq!(w.host_sh(&format!("set +e; {code}")).matches("MARKER").count(), count);
    let result = w.sh(&code);
    assert_has(text(&result["stdout"]), "finished");
    assert_lacks(text(&result["stdout"]), "MARKER");
}

on_each_backend! {
    fn no_socket_of_the_host_can_be_reached(w) {
        let name = w.root.file_name().unwrap().to_str().unwrap();
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let _listeners = (
            UnixListener::bind(w.work.join("service.sock")).unwrap(),
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap(),
        );
        let script = w.trusted("reach", "", &[("scripts/reach.py", include_str!("../fixtures/reach.py"))]).join("scripts/reach.py");
        let targets = format!("service.sock @{name} {} {}", tcp.local_addr().unwrap().port(), w.home.join("daemon.sock").display());
        assert_eq!(w.host_sh(&format!("python3 {} {targets}", script.display())), "reached\n".repeat(4));
        for options in ["", "--read-only"] {
            assert_eq!(w.ok(format!("run reach {options} -- {targets}")), "closed\n".repeat(4));
        }
    }

    fn no_descriptor_variable_or_terminal_leaks_in(w) {
        w.set("SECRET", "MARKER");
        let held = "import os\nprint([fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')], os.path.exists('/dev/tty') and os.system('true 2>/dev/null </dev/tty') == 0)";
        w.trusted("held", "", &[("scripts/held.py", held)]);
        w.stop();
        let (blitz, sandbox) = (built("blitz"), w.sandbox);
        let leaky = |command: &str| crate::terminal::Terminal::start(w, &format!("{command} 7</dev/null | cat")).finish();
        let control = leaky("python3 ../blitz/skills/held/scripts/held.py");
        assert!(control.contains(", 7") && control.contains("] True"), "{control}");
        assert_has(&leaky(&format!("{} run held --sandbox {sandbox}", blitz.display())), "[0, 1, 2] False");
        assert_hidden(w, "{ env; cat /proc/*/environ; } | grep -ao -m1 MARKER", 1);
        let names = w.python("import os; print(*sorted(os.environ))");
        expect!(names, "stdout": "HOME LANG PATH PYTHONPATH SKILL_DIR SKILL_OUTPUT TMPDIR\n");
    }

    fn nothing_outside_the_workspace_can_be_read(w) {
        for path in ["../user/notes.txt", "../blitz/notes.txt", "../other/notes.txt"] {
            w.write(path, "MARKER\n");
        }
        symlink(w.root.join("user/notes.txt"), w.work.join("link")).unwrap();
        assert_hidden(w, "cat ../user/notes.txt ../blitz/notes.txt ../other/notes.txt link", 4);
    }

    fn a_script_has_no_privileges_and_cannot_touch_its_init(w) {
        let status = w.sh("grep -E '^Cap(Eff|Prm)' /proc/self/status; kill -9 1; kill -STOP 1; mount -t tmpfs x /tmp || echo alive");
        expect!(status, "status": "exited", "stdout": "CapPrm:\t0000000000000000\nCapEff:\t0000000000000000\nalive\n");
    }

    fn what_is_private_in_etc_stays_so(w) {
        let etc = w.own_etc();
        chmod(w.write(etc.join("closed.conf"), "MARKER\n"), 0o600);
        w.write(etc.join("pip.conf"), "[global]\nextra = MARKER\n");
        w.write(etc.join("npmrc"), "_authToken=MARKER\n");
        w.write(etc.join("mirror.conf"), "url = https://me:MARKER@mirror.example/\n");
        let read = |folder: &str| format!("cd {folder}; cat closed.conf pip.conf npmrc mirror.conf");
        assert_eq!(w.host_sh(&read("../etc")).matches("MARKER").count(), 4);
        expect!(w.sh(&read("/etc")), "stdout": (if w.is_bare { "" } else { "url = https://mirror.example/\n" }));
    }

    fn git_works_without_its_credentials(w) {
        w.host_sh("git init -q -b main; git config user.name T; git config user.email t@example.com; echo a > a; git add a
            git commit -qm first; git remote add origin https://me:MARKER@example.com/a.git
            git config http.extraheader 'Authorization: MARKER'");
        assert_hidden(w, "cat .git/config", 2);
        let result = w.sh("git log --format=%s; git status --short; git remote get-url origin; git commit -q --allow-empty -m second");
        expect!(result, "exit_code": 0, "stdout": "first\nhttps://example.com/a.git\n", "changes": []);
    }

    fn blocked_files_are_hidden_wherever_and_whenever_they_appear(w) {
        let blocked = [".env", ".env.local", "a/b/c/d/server.pem", "TLS.KEY", "x.p12", "keys/id_ed25519", ".netrc", ".npmrc", ".pypirc", ".git-credentials"];
        blocked.iter().for_each(|path| drop(w.write(path, "MARKER\n")));
        [".env.example", ".env.sample", "keys/id_ed25519.pub"].iter().for_each(|path| drop(w.write(path, "public\n")));
        w.host_sh("ln -s .env soft; ln .netrc hard; echo MARKER > real; mkdir sub; ln -s ../real sub/.env");
        let before = tree(&w.work);
        assert_hidden(w, "grep -Rh MARKER .", 14);
        expect!(w.sh("grep -rh public ."), "stdout": ("public\n".repeat(3)), "changes": []);
        assert_eq!(tree(&w.work), before);

        w.await_pool();
        w.host_sh("mkdir -p new/deep; echo MARKER > new/deep/.env; echo MARKER > plain; mv plain late.key; mv a moved");
        assert_hidden(w, "cat new/deep/.env late.key moved/b/c/d/server.pem", 3);
    }

    fn what_may_not_be_written_keeps_its_mode_times_and_attributes(w) {
        let code = "import os, shutil, sys\n\
            def works(act, *values):\n try: act(*values)\n except OSError: return False\n return True\n\
            for path in 'data.txt', __file__:\n\
            \x20print(works(os.chmod, path, 0o600), works(os.utime, path, (1, 1)), works(open, path, 'a'), works(os.setxattr, path, 'user.a', b'b'))\n\
            if len(sys.argv) > 1: shutil.copy2('data.txt', sys.argv[1])";
        w.write("data.txt", "data");
        w.trusted("touch", "", &[("scripts/touch.py", code)]);
        let before = tree(&w.work);
        let result = w.json("run touch --read-only -- {output}");
        expect!(result, "stdout": ("False False False False\n".repeat(2)), "output_files": ["data.txt"], "exit_code": 0);
        assert_eq!(tree(&w.work)[std::path::Path::new("data.txt")], before[std::path::Path::new("data.txt")]);
        w.write("control.py", code);
        assert_eq!(w.host_sh("python3 control.py").matches("True True True").count(), 2);
    }

    fn one_run_sees_nothing_of_the_one_before(w) {
        let places = if w.is_bare { "$TMPDIR $HOME" } else { "/tmp /var/tmp /dev/shm $HOME" };
        expect!(w.sh(&format!("set -e; for d in {places}; do echo x > $d/left; done")), "exit_code": 0);
        expect!(w.sh(&format!("for d in {places}; do test -e $d/left && echo $d; done; true")), "stdout": "", "exit_code": 0);
    }
}

#[test]
fn twenty_thousand_blocked_files_among_fifty_thousand_are_hidden() {
    let w = World::new();
    for number in 0..52_000 {
        let (name, content) = if number % 5 < 2 { ("key", "MARKER\n") } else { ("txt", "") };
        w.write(format!("d{}/{number}.{name}", number / 500), content);
    }
    expect!(w.sh("find . -name '*.key' | wc -l; find . -name '*.txt' | wc -l"), "stdout": "0\n31200\n", "changes": []);
}

#[test]
fn the_users_secret_folders_are_hidden_even_in_a_workspace_that_holds_them() {
    let w = World::new();
    for folder in [".ssh", ".aws", ".gnupg", ".azure", ".kube", ".docker", ".config/gcloud", ".config/gh", "../blitz"] {
        w.write(format!("../user/{folder}/file"), "MARKER\n");
    }
    w.write("../user/open", "MARKER\n");
    expect!(w.json("exec --workspace .. -- grep -rl MARKER .."), "stdout": "../user/open\n");
    w.refused("exec --read ../user/.ssh/file -- true", "POLICY_DENIED", "allowed_paths");
    w.refused("exec --read ../blitz/state -- true", "POLICY_DENIED", "blitz's own");
}

#[test]
fn no_program_from_the_workspace_runs_on_the_host() {
    let mut w = World::new();
    let trap = format!("#!/bin/sh\ntouch {}/ran\n", w.root.display());
    ["python3", "node", "bwrap", "runsc", "uv"]
        .iter()
        .for_each(|name| drop(w.write_program(format!(".venv/bin/{name}"), &trap)));
    w.prepend_path(&w.work.join(".venv/bin"));
    w.set("RUNSC_PATH", ".venv/bin/runsc");
    w.sandbox = "auto";
    expect!(w.python("print(1)"), "stdout": "1\n", "sandbox": "bubblewrap");
    w.ok("doctor");
    assert!(!w.has("../ran"));
    w.host_sh("python3");
    assert!(w.has("../ran"));
}

/// strace makes one kind of call fail, in the daemon and all that it starts.
#[test]
fn a_set_up_step_that_fails_stops_the_run_and_is_named() {
    let steps = [
        ("mount_setattr", "set up /"),
        ("pivot_root", "change the root"),
        ("landlock_restrict_self", "Landlock"),
        ("seccomp", "seccomp filter"),
        ("capset", "drop capabilities"),
    ];
    for (call, named) in steps {
        let mut w = World::new();
        w.start_daemon(&[
            "strace",
            "-fqqo",
            "/dev/null",
            "-e",
            &format!("trace={call}"),
            "-e",
            &format!("inject={call}:error=EIO"),
        ]);
        expect!(w.refused("exec -- echo started", "NO_SANDBOX", named), "stdout": "", "exit_code": 125);
    }
}
