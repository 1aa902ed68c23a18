//! The package, installed in a container with a real systemd.

use std::process::Stdio;

use crate::machine::{Machine, finish};
use crate::world::*;

const BACKENDS: [&str; 3] = ["gvisor", "bubblewrap", "landlock"];
const CURL: &str = "curl -s --unix-socket /run/blitz/blitzd.sock";
const OWN_DAEMON: &str = "BLITZ_HOME=~/.blitz";

#[test]
fn two_users_run_skills_on_every_backend_and_own_all_that_comes_back() {
    let m = Machine::boot();
    for (user, sandbox) in ["alice", "bob"].into_iter().flat_map(|user| BACKENDS.map(|sandbox| (user, sandbox))) {
        let summary = m.json(user, &format!("run csv-summary --yes --sandbox {sandbox} -- sales.csv"));
        expect!(summary, "exit_code": 0, "sandbox": sandbox, "usage/approximate_limits": false);
        assert!(summary["output_files"][0].is_string(), "{summary}");
        let tidied = m.json(user, &format!("run tidy-text --yes --keep --sandbox {sandbox} -- notes.txt"));
        expect!(tidied, "changes_state": "applied");
        assert_eq!(
            m.sh(user, &format!("blitz exec --keep --sandbox {sandbox} -- sh -c 'id -un | tee {sandbox}'")),
            user
        );
        m.sh(user, &format!("blitz undo {}", text(&tidied["run_id"])));
        assert_eq!(m.root(&format!(r"find /home/{user} ! -user {user} -o ! -group {user}")), "");
        expect!(m.json(user, "daemon status"), "managed": true);
    }
    for sandbox in BACKENDS {
        m.root("mkdir -p ~/work; echo MARKER > /usr/closed; chmod 600 /usr/closed");
        m.root(&format!("blitz exec --keep --sandbox {sandbox} -- sh -c '! cat /usr/closed && echo x > {sandbox}'"));
    }
    let exited = |uid, count| format!("blitz_runs_total{{uid=\"{uid}\",status=\"exited\"}} {count}\n");
    assert_has(&m.sh("bob", &format!("{CURL} http://blitz/metrics; blitz daemon stop")), &exited(1001, 9));
    eventually("the file has everyone's metrics", || {
        let all = m.root("cat /run/blitz/metrics.prom");
        [exited(0, 3), exited(1000, 9), exited(1001, 9)].iter().all(|sample| all.contains(sample))
    });
    assert_has(&m.root("journalctl -u blitzd -o cat _UID=$(id -u bob)"), "status=Exited");
}

#[test]
fn neither_user_reaches_anything_of_the_others() {
    let m = Machine::boot();
    m.sh("alice", "echo MARKER > secret; mkdir -p ~/.blitz/skills; cp -r skills/tidy-text ~/.blitz/skills/private");
    let ended = m.json("alice", "exec -- sh -c 'cat secret | tee copy'");
    expect!(ended, "stdout": "MARKER\n", "changes_state": "held");
    let asking = m.json("alice", "run csv-summary --detach -- sales.csv");
    let running = m.begin("alice", "");
    let [ended, asking_id, approval] = [&ended["run_id"], &asking["run_id"], &asking["approval"]["id"]].map(text);
    let runs = m.json("alice", "runs list");

    for id in column(&runs, "run_id").into_iter().chain([approval]) {
        for command in
            ["runs show", "runs logs", "runs cancel", "diff", "apply", "discard", "undo", "approvals approve"]
        {
            expect!(m.json("bob", &format!("{command} {id}")), "error/code": "NOT_FOUND");
        }
    }
    m.sh("bob", "ln -s /home/alice/work link; ln -s /home/alice/work/secret file; ln -s /home/alice/.blitz/skills/private skills/linked");
    for words in [
        "exec --workspace /home/alice/work -- cat secret",
        "exec --workspace link -- cat secret",
        "exec --read /home/alice/work/secret -- cat /home/alice/work/secret",
        "exec --read file -- cat file",
        "exec -- cat file link/secret",
        "run /home/alice/.blitz/skills/private --yes",
        "run linked --yes",
        "skills read linked",
        &format!("exec --from {ended} -- cat copy"),
    ] {
        assert_lacks(&m.fails("bob", &format!("blitz {words}")), "MARKER");
    }
    // Not even with her socket open to him, or her home named as his.
    m.root("chmod 711 /home/alice /home/alice/.blitz; chmod 666 /home/alice/.blitz/daemon.sock");
    m.fails("bob", "curl -s --unix-socket /home/alice/.blitz/daemon.sock http://blitz/v1/runs");
    m.fails("bob", "BLITZ_HOME=/home/alice/.blitz blitz runs list");
    assert_lacks(&m.sh("bob", "HOME=/home/alice blitz runs list; blitz audit; blitz approvals list"), ended);

    finish(running);
    expect!(m.json("alice", "approvals list"), "0/run_id": asking_id);
    assert_eq!(m.sh("alice", &format!("blitz apply {ended} >/dev/null; cat copy")), "MARKER");
}

#[test]
fn the_root_part_has_no_capability_and_runs_nothing_of_a_users() {
    let m = Machine::boot();
    m.sh("alice", r"mkdir -p ~/.blitz/bin; printf '#!/bin/sh\ntouch /home/alice/ran.$$\n' > ~/.blitz/bin/runsc; chmod +x ~/.blitz/bin/runsc");
    m.sh(
        "alice",
        "cp ~/.blitz/bin/runsc ~/named; RUNSC_PATH=~/named blitz exec -- true; PATH=/usr/bin blitz exec -- true",
    );
    assert_eq!(m.sh("alice", "stat -c %U ~/ran.* | uniq; test $(ls ~/ran.* | wc -l) -ge 2"), "alice");
    let (service, daemon) = (m.service_pid(), m.daemon_pid("alice"));
    for pid in [service.clone(), daemon.to_string()] {
        assert_eq!(m.root(&format!("grep -cE '^Cap(Prm|Eff|Amb|Inh):.0{{16}}' /proc/{pid}/status")), "4");
    }
    // It has no way into a home folder, while the daemon sees the host's mounts, even a later one in /tmp.
    assert_eq!(m.root(&format!("ls /proc/{service}/root/home")), "");
    m.root("mkdir /tmp/later; mount -t tmpfs later /tmp/later; echo here > /tmp/later/file");
    assert_eq!(m.sh("alice", "cd /tmp/later; blitz exec -- cat file"), "here");

    m.root("mkdir /etc/systemd/system/blitzd.service.d");
    m.root(r"printf '[Service]\nNoNewPrivileges=yes\nInaccessiblePaths=/tmp /srv\nProtectProc=invisible\n' > /etc/systemd/system/blitzd.service.d/more.conf");
    m.root("systemctl daemon-reload; systemctl restart blitzd");
    assert_eq!(m.sh("bob", "cd /tmp/later; blitz exec -- cat file"), "here");

    let subordinate = m.root("grep alice /etc/subuid | cut -d: -f2");
    // However quick the refusal, the client gets to read it.
    let ask = format!("for _ in $(seq 100); do setpriv --reuid {subordinate} {CURL} http://blitz/v1/health; done");
    assert_eq!(m.root(&ask).matches("subordinate").count(), 100);
}

#[test]
fn a_caller_with_other_mounts_is_never_served_other_files() {
    let m = Machine::boot();
    m.sh("alice", "mkdir ~/other ~/data; echo host | tee which > ~/data/which; echo own > ~/other/which");
    let inside = |covered: &str, code: &str| format!("bwrap --dev-bind / / --bind ~/other {covered} {code}");
    for daemon in ["", OWN_DAEMON] {
        for (covered, words) in [
            ("~/work", "exec -- cat which"),
            ("~/data", "exec --read ~/data/which -- cat ~/data/which"),
            ("~/work", "skills list"),
        ] {
            let refused = m.fails("alice", &format!("{daemon} {}", inside(covered, &format!("blitz {words}"))));
            assert_has(&refused, "other mounts");
        }
        assert_eq!(m.sh("alice", &format!("{daemon} {}", inside("~/data", "blitz exec -- cat which"))), "host");
    }
    let request = r#"-d '{"command": ["cat", "which"], "workspace": "/home/alice/work"}' http://blitz/v1/runs"#;
    assert_has(&m.sh("alice", &inside("~/work", &format!("{CURL} {request}"))), "CONFLICT");
    // A program that has dropped its rights by itself is closed to its own user's daemon, and is still served.
    let dropped = "import os, socket; os.setgroups([1000]); os.setgid(1000); os.setuid(1000)\n\
        s = socket.socket(socket.AF_UNIX); s.connect('/run/blitz/blitzd.sock'); body = b'{\"workspace\": \"/home/alice/work\"}'\n\
        s.sendall(b'POST /v1/doctor HTTP/1.1\\r\\ncontent-length: %d\\r\\n\\r\\n%s' % (len(body), body)); print(s.recv(12))";
    assert_has(&m.root(&format!("python3 - <<'END'\n{dropped}\nEND")), "200");
    assert_has(&m.root(&format!("unshare -m python3 - <<'END'\n{dropped}\nEND")), "409");
}

#[test]
fn state_is_the_same_with_and_without_the_service_and_needs_no_home_folder() {
    let m = Machine::boot();
    m.root("useradd --system --no-create-home worker; install -d -o worker /srv/work; cp -r /usr/share/doc/blitzd/examples/* /srv/work");
    let users = [("alice", "cd ~/work"), ("worker", "cd /srv/work")];
    for (user, go) in users {
        m.sh(user, &format!("{go}; blitz skills trust csv-summary --yes; blitz run csv-summary -- sales.csv"));
    }
    assert_eq!(m.root("stat -c '%U %a' /var/lib/blitz/*/"), "worker 700");
    // Another $HOME means another home, as it does without the service.
    assert_eq!(
        m.sh("alice", "mkdir ~/second; HOME=~/second blitz runs list --json; HOME=~/second blitz daemon stop"),
        "[]\nStopped."
    );

    // Whoever gets that uid next starts afresh.
    m.root("useradd --system --no-create-home gone; useradd --no-create-home --non-unique -u $(id -u gone) next");
    m.sh("gone", "blitz exec -- true; blitz daemon stop");
    m.root("userdel --force gone");
    assert_eq!(m.sh("next", "blitz runs list --json"), "[]");

    for (user, go) in users {
        m.sh(user, &format!("{go}; blitz backup backup.zip; blitz exec -- true; blitz restore backup.zip"));
    }

    m.root("systemctl stop blitzd.socket blitzd");
    for (user, go) in users {
        m.sh(user, &format!("{go}; blitz run csv-summary -- sales.csv"));
        expect!(m.json(user, "daemon status"), "managed": false);
        assert_eq!(column(&m.json(user, "runs list"), "status"), ["exited", "exited"]);
    }
}

#[test]
fn it_takes_over_from_an_on_demand_daemon_without_harming_its_runs() {
    let m = Machine::boot();
    let run = m.begin("alice", OWN_DAEMON);
    expect!(m.json("alice", "runs list"), "0/status": "running");
    assert_eq!(m.sh("alice", "echo through | blitz exec -- cat"), "through");
    expect!(m.json("alice", "daemon status"), "managed": false);
    finish(run);
    eventually("the service has the home", || m.json("alice", "daemon status")["managed"] == true);
    assert_eq!(column(&m.json("alice", "runs list"), "status"), ["exited", "exited"]);
    assert_has(&m.sh("alice", &format!("{OWN_DAEMON} blitz daemon status --json")), r#""managed":true"#);
}

#[test]
fn a_daemon_has_the_groups_of_its_caller() {
    let m = Machine::boot();
    m.root("groupadd team; install -d -g team -m 750 /srv/team; echo shared > /srv/team/file");
    let read = "blitz exec --workspace /srv/team -- cat file";
    m.fails("alice", read);
    m.root("usermod -aG team alice");
    assert_eq!(m.sh("alice", read), "shared");
    m.root("gpasswd -d alice team");
    assert_lacks(&m.fails("alice", read), "shared");
}

#[test]
fn the_systems_settings_cap_everyone_and_a_broken_file_changes_nothing() {
    let m = Machine::boot();
    let own = "[daemon]\ntotal_memory = '9G'\nmax_runs = 9\n[skills.policy]\nlanguages = ['shell', 'python']";
    m.sh("alice", &format!("mkdir ~/.blitz; echo \"{own}\" > ~/.blitz/config.toml"));
    m.sh("alice", "blitz exec -- python3 -V");
    m.root("groupadd sandboxers; usermod -aG sandboxers alice");
    m.settings("[service]\ngroup = 'sandboxers'\n[daemon]\ntotal_memory = '400M'\nmax_runs = 1\nmax_queue = 0\n[skills.policy]\nlanguages = ['shell']");
    let is_capped = || {
        assert_refused(&m.json("bob", "exec -- true"), "POLICY_DENIED", "sandboxers");
        assert_refused(&m.json("alice", "exec -- python3 -V"), "POLICY_DENIED", "python");
    };
    is_capped();
    expect!(m.json("alice", "exec --sandbox landlock -- sh -c 'head -c 600M /dev/zero | tail'"), "status": "out_of_memory");
    let run = m.begin("alice", "");
    assert_refused(&m.json("alice", "exec -- true"), "BUSY", "max_runs");
    finish(run);
    // The cap is root's, so it also holds for a daemon that its user has tampered with.
    let cap = m.root("find /sys/fs/cgroup -regex '.*/blitz-users/1000/memory.\\(max\\|limit_in_bytes\\)'");
    assert_eq!(m.root(&format!("cat {cap}")), ((400 + 256) << 20).to_string());
    m.fails("alice", &format!("echo 9G > {cap}"));

    for (broken, cause) in
        [("[skills.policy]\nlanguagse = []", "languagse"), ("[service]\ngroup = 'none-such'", "none-such")]
    {
        m.settings(broken);
        m.fails("root", "systemctl reload blitzd");
        is_capped();
        m.sh("alice", "blitz daemon stop");
        is_capped();
        assert_has(&m.json("alice", "exec -- true")["notes"].to_string(), "config.toml has a mistake");
        eventually("the journal names the mistake", || m.root("journalctl -u blitzd -p err").contains(cause));
    }
    m.fails("root", "systemctl restart blitzd");
    assert_refused(&m.json("alice", "runs list"), "INVALID_SETTINGS", "none-such");
    m.settings("");
    eventually("it starts again", || m.json("bob", "exec -- python3 -V")["exit_code"] == 0);
}

#[test]
fn unenforceable_total_refuses_runs_and_other_settings_still_apply() {
    let m = Machine::boot();
    let held_run = m.json("alice", "exec -- touch created")["run_id"].clone();
    // Under cgroup v2 the controllers share one mount, so only the whole of it can be taken away.
    if m.root("test ! -e /sys/fs/cgroup/cpu/tasks || echo v1") == "v1" {
        m.root("umount --lazy $(realpath /sys/fs/cgroup/cpu)");
        m.restart_service_with("");
        m.settings("[daemon]\ntotal_memory = '400M'");
        expect!(m.json("alice", "exec -- true"), "exit_code": 0, "usage/approximate_limits": false);
        m.settings("[daemon]\ntotal_cpus = 1");
        assert_refused(&m.json("alice", "exec -- true"), "UNSUPPORTED", "blitz-users/1000/cpu.cfs_quota_us");
        m.settings("");
    }
    m.restart_service_with("ProtectControlGroups=yes");
    expect!(m.json("alice", "exec -- python3 -V"), "exit_code": 0);
    m.settings("[daemon]\ntotal_memory = '400M'\n[skills.policy]\nlanguages = ['shell']");
    for should_restart in [false, true] {
        if should_restart {
            m.root("systemctl restart blitzd");
        }
        assert_refused(&m.json("alice", "exec -- python3 -V"), "POLICY_DENIED", "python");
        assert_refused(&m.json("alice", "exec -- true"), "UNSUPPORTED", "/sys/fs/cgroup/");
    }
    assert_has(&m.json("bob", "doctor")["notes"].to_string(), "Every run is refused");
    m.sh("alice", &format!("blitz apply {}; test -e created", text(&held_run)));
    m.settings("[skills.policy]\nlanguages = ['shell']");
    expect!(m.json("alice", "exec -- true"), "exit_code": 0);
}

#[test]
fn an_upgrade_or_a_stop_lets_runs_finish_up_to_a_deadline() {
    let m = Machine::boot();
    let (run, service, daemon) = (m.begin("alice", ""), m.service_pid(), m.daemon_pid("alice"));
    m.root("dpkg -i /mnt/blitzd.deb");
    eventually("the new program runs", || m.root(&format!("readlink /proc/{service}/exe")) == "/usr/bin/blitzd");
    ["alice", "bob"].into_iter().for_each(|user| assert_eq!(m.sh(user, "blitz exec -- echo meanwhile"), "meanwhile"));
    finish(run);
    eventually("her daemon is new", || m.daemon_pid("alice") != daemon);
    expect!(m.json("alice", "exec -- true"), "usage/approximate_limits": false);

    let run = m.begin("alice", "");
    m.root("systemctl restart --no-block blitzd");
    eventually("it is stopping", || m.root("systemctl show -P ActiveState blitzd") == "deactivating");
    let queued = m.command("bob", "blitz exec -- echo afterwards").stdout(Stdio::piped()).spawn().unwrap();
    finish(run);
    assert_eq!(succeeded(queued.wait_with_output().unwrap()), "afterwards\n");

    m.settings("[service]\nstop_seconds = 1");
    let run = m.begin("alice", "");
    m.root("systemctl stop blitzd");
    assert_has(&lossy(&feed(run, b"").stderr), "cancelled");
    assert_eq!(m.root("systemctl show -P Result blitzd"), "success");

    // A command that has waited for a service that does not come back gets a daemon on demand.
    m.settings("");
    let run = m.begin("alice", "");
    m.root("systemctl stop --no-block blitzd.socket blitzd");
    eventually("it is stopping", || m.root("systemctl show -P ActiveState blitzd") == "deactivating");
    let queued = m.command("bob", "blitz exec -- echo afterwards").stdout(Stdio::piped()).spawn().unwrap();
    eventually("it waits", || m.root("grep -c blitzd.sock /proc/net/unix").parse::<u8>().unwrap() > 2);
    finish(run);
    assert_eq!(succeeded(queued.wait_with_output().unwrap()), "afterwards\n");
}

/// Whoever lets go last of a socket with unsent data can be made to wait for it.
#[test]
fn a_lingering_socket_on_a_refused_connection_holds_up_nobody() {
    let m = Machine::boot();
    m.settings("[service]\ngroup = 'bob'");
    m.sh("bob", "blitz runs list");
    let service = m.service_pid();
    m.root(&format!("kill -STOP {service}"));
    let send = "import socket, struct, sys\nserver = socket.create_server(('127.0.0.1', 0))\n\
        slow = socket.create_connection(server.getsockname()); slow.setblocking(False); slow.send(bytes(1 << 25))\n\
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 600))\n\
        s = socket.socket(socket.AF_UNIX); s.connect('/run/blitz/blitzd.sock')\n\
        socket.send_fds(s, [b'x'], [slow.fileno()]); slow.close(); print(flush=True); sys.stdin.read()";
    let mut sender = m.command("alice", &format!("python3 -c \"{send}\""));
    let mut sender = sender.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    next_line(&mut sender);
    m.root(&format!("kill -CONT {service}"));
    m.sh("bob", "blitz runs list");
    assert_eq!(m.service_pid(), service);
    succeeded(feed(sender, b""));
}

#[test]
fn one_users_crash_garbage_or_flood_disturbs_nobody_else() {
    let m = Machine::boot();
    let (run, service) = (m.begin("bob", ""), m.service_pid());
    let flood = "import resource, socket, sys\nresource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))\nheld = []\n\
        for number in range(3000):\n held.append(socket.socket(socket.AF_UNIX)); held[-1].connect('/run/blitz/blitzd.sock')\n\
        \x20try: held[-1].send([b'', b'\\0\\xff\\r\\n\\r\\n', b'POST /v1/runs HTTP/1.1\\r\\ncontent-length: 9\\r\\n\\r\\n{'][number % 3])\n\
        \x20except OSError: pass\nprint(flush=True); sys.stdin.read()";
    for signal in ["CONT", "STOP"] {
        let daemon = m.daemon_pid("alice");
        let code = format!("kill -{signal} {daemon}; python3 -c \"{flood}\"");
        let mut flooder = m.command("alice", &code).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        next_line(&mut flooder);
        assert_eq!(m.sh("bob", "blitz exec -- echo served"), "served");
        assert!(m.root(&format!("ls /proc/{service}/fd | wc -l")).parse::<u32>().unwrap() < 100);
        m.sh("alice", &format!("kill -KILL {daemon}"));
        succeeded(feed(flooder, b""));
        assert_eq!(m.sh("alice", "blitz exec -- echo back"), "back");
    }
    m.sh("alice", r"printf '[daemon]\nmax_runs = 2' > ~/.blitz/config.toml; for _ in $(seq 20); do blitz exec --detach -- sleep 60; done");
    assert_has(&m.sh("alice", &format!("{CURL} http://blitz/metrics")), "blitz_runs_queued{uid=\"1000\"} 18\n");
    assert_eq!(m.sh("bob", "blitz exec -- echo served"), "served");
    finish(run);

    // A daemon that cannot start says why.
    m.sh("bob", "blitz daemon stop; mv ~/.blitz/state ~/state; touch ~/.blitz/state");
    assert_refused(&m.json("bob", "runs list"), "IO", "state");
    assert_eq!(m.service_pid(), service);
    // systemd replaces a service that has stopped answering.
    m.root(r"mkdir /run/systemd/system/blitzd.service.d; printf '[Service]\nWatchdogSec=3\nTimeoutAbortSec=1\n' > /run/systemd/system/blitzd.service.d/a.conf");
    m.sh("alice", "blitz daemon stop");
    m.root("systemctl daemon-reload; systemctl restart blitzd");
    let service = m.service_pid();
    m.root(&format!("sleep 5; test $(systemctl show -P MainPID blitzd) = {service}; kill -STOP {service}"));
    assert_eq!(m.sh("alice", "blitz exec -- echo again"), "again");
}

#[test]
fn without_a_keychain_a_registrys_token_is_a_systemd_credential() {
    let m = Machine::boot();
    let server = repository().join("tests/fixtures/server.py");
    m.root("cd /usr/share/doc/blitzd/examples; blitz skills pack --out /srv/registry --name ours");
    m.root(&format!(
        "cd /srv/registry; systemd-run --same-dir -p StandardOutput=file:/srv/port python3 {} --token MARKER",
        server.display()
    ));
    eventually("the server listens", || !m.root("cat /srv/port || true").is_empty());
    let add = "echo MARKER | blitz skills registry add http://localhost:$(cat /srv/port)/ --token-stdin";
    assert_has(&m.root(add), "systemd credential");
    m.root("blitz skills install ours/tidy-text; ! grep -ra MARKER ~/.blitz");
    // This systemd encrypts only for root, but can hand a credential to anybody's unit.
    assert_has(&m.sh("alice", &format!("{add}; rm ~/.blitz/state/tokens/*")), "mode 600 file");
    m.fails("alice", "blitz skills search");
    assert_has(
        &m.root("systemd-run --pipe --uid alice -p SetCredential=blitz-registry-ours:MARKER blitz skills search"),
        "tidy-text",
    );
}

#[test]
fn the_user_units_serve_one_user_without_the_service() {
    let m = Machine::boot();
    m.root("systemctl disable --now blitzd.socket; systemctl start user@1000");
    let systemctl = |words: &str| m.sh("alice", &format!("XDG_RUNTIME_DIR=/run/user/1000 systemctl --user {words}"));
    systemctl("enable --now blitzd.socket");
    for sandbox in BACKENDS {
        expect!(m.json("alice", &format!("run csv-summary --yes --sandbox {sandbox} -- sales.csv")), "exit_code": 0);
    }
    assert_eq!(m.daemon_pid("alice").to_string(), systemctl("show -P MainPID blitzd"));
    m.sh("alice", "blitz daemon stop");
    let run = m.begin("alice", "");
    systemctl("stop --no-block blitzd");
    eventually("it is stopping", || systemctl("show -P ActiveState blitzd") == "deactivating");
    finish(run);
    expect!(m.json("alice", "daemon status"), "managed": true);

    m.sh("alice", "blitz backup ~/backup.zip; blitz daemon stop; : > ~/.blitz/state/blitz.db");
    assert_refused(&m.json("alice", "runs list"), "CORRUPT", "blitz.db is empty");
    m.sh("alice", "blitz restore ~/backup.zip");
    expect!(m.json("alice", "runs list"), "0/status": "exited");
}

#[test]
fn the_package_has_its_manuals_and_removing_it_keeps_users_data() {
    let m = Machine::boot();
    assert_has(&m.root("man blitz-run"), "--allow-host");
    assert_has(&m.root("man 8 blitzd"), "--system");
    assert_has(&m.root(". /usr/share/bash-completion/completions/blitz; complete -p blitz"), "_blitz");
    assert_eq!(m.root("systemd-analyze verify blitzd.service blitzd.socket 2>&1; dpkg --verify blitzd"), "");
    // Every setting that the file shows is a real one.
    m.root(r"sed -i 's/^#\([a-z]\)/\1/' /etc/blitz/config.toml; grep -q ^max_runs /etc/blitz/config.toml; blitzd --system --check");
    m.settings("");
    for user in ["alice", "nobody"] {
        m.sh(user, "blitz exec -- true");
    }
    m.root("dpkg --purge blitzd; ! pgrep blitzd; test ! -e /etc/blitz; test ! -e /run/blitz/blitzd.sock; dpkg -i /mnt/blitzd.deb");
    for user in ["alice", "nobody"] {
        expect!(m.json(user, "runs list"), "0/status": "exited");
    }
}

/// The shipped unit, with the suite in the place of the service, and joining the host as a user's daemon does.
#[test]
fn the_suite_passes_under_the_shipped_unit() {
    let m = Machine::boot();
    // A container cannot deny itself namespaces, which the `bare` tests and the two `max_disk_holds` and the
    // `measuring_a_copy` tests need. The `max_disk_counts` test's extended attributes do not reach the limit here.
    let suite = std::env::current_exe().unwrap();
    let start = format!(
        "nsenter -t 1 -m -n -i setpriv --reuid alice --regid alice --clear-groups --no-new-privs {} \
         --skip max_disk_holds_in --skip measuring_a_copy --skip max_disk_counts_inodes \
         --skip ::bare --skip environments:: ordinary:: confinement:: network:: output:: limits::",
        suite.display()
    );
    m.root(&format!(
        r"sed -e 's|^ExecStart=.*|ExecStart={start}\nStandardOutput=file:/suite.log|; s/^Type=.*/Type=oneshot/' \
            -e '/^\(Restart\|Watchdog\|ExecReload\)/d' /lib/systemd/system/blitzd.service > /etc/systemd/system/suite.service"
    ));
    let log = m.root("systemctl start suite || true; cat /suite.log");
    assert_has(&log, "test result: ok.");
    assert_has(&log, "gvisor ... ok");
}

#[test]
fn the_workers_unit_runs_jobs_as_its_user_and_drains() {
    let m = Machine::boot();
    let url = "NATS_URL=nats://127.0.0.1:4333";
    m.root(&format!("systemd-run {} -js -a 127.0.0.1 -p 4333 -sd /tmp/nats", tool("bin/nats-server").display()));
    m.sh("alice", "cd skills/tidy-text; echo 'sleep $1; id -un | tee who' > scripts/who.sh");
    m.settings(&format!(
        "[skills.policy]\ntrusted_hashes = [{}]",
        m.json("alice", "skills show tidy-text")["content_hash"]
    ));
    m.root(&format!(
        "echo {url} > /etc/blitz/worker.env; systemctl reload-or-restart blitzd; systemctl start blitz-worker@bob"
    ));
    eventually("the worker is there", || {
        m.sh("alice", &format!("{url} blitz fleet workers || true")).contains("working")
    });
    m.sh("alice", &format!("{url} blitz fleet submit tidy-text who --key k --detach -- 3"));
    eventually("the job runs", || m.json("bob", "runs list")[0]["status"] == "running");
    m.root("systemctl stop blitz-worker@bob");
    let result: serde_json::Value = m.sh("alice", &format!("{url} blitz fleet result k --json")).parse().unwrap();
    expect!(result, "stdout": "bob\n", "sandbox": "gvisor", "job/attempts": 1);
    assert_eq!(m.sh("alice", &format!("blitz apply {} >/dev/null; stat -c %U who", text(&result["run_id"]))), "alice");
}
