//! A container booted with systemd, in which the package is installed and `alice` and `bob` have accounts.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use serde_json::Value;

use crate::world::*;

pub struct Machine {
    boot: Child,
    init: String,
}

/// The one in `BLITZ_PACKAGE`, or else one made of the programs under test.
fn package() -> &'static Path {
    static PACKAGE: OnceLock<PathBuf> = OnceLock::new();
    let pack = || {
        let mut command = Command::new(repository().join("packaging/deb"));
        command.arg(built("")).env("CARGO_TARGET_DIR", built("package"));
        succeeded(command.output().unwrap()).trim().into()
    };
    PACKAGE.get_or_init(|| std::env::var_os("BLITZ_PACKAGE").map_or_else(pack, PathBuf::from))
}

impl Machine {
    pub fn boot() -> Self {
        assert!(is_root(), "a container needs root");
        let mut boot = Command::new(repository().join("tests/boot"));
        boot.arg("--bind-ro")
            .arg(format!("{}:/mnt/blitzd.deb", package().display()))
            .arg("--bind-ro")
            .arg(repository());
        let mut boot = boot.args(["--tmpfs", "/home"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let children = format!("/proc/{0}/task/{0}/children", next_line(&mut boot));
        let mut init = String::new();
        eventually("systemd has started", || {
            init = std::fs::read_to_string(&children).unwrap().trim().into();
            std::fs::exists(format!("/proc/{init}/root/run/systemd/private")).unwrap_or(false)
        });
        let machine = Self { boot, init };
        machine.root("systemctl is-system-running --wait; dpkg -i /mnt/blitzd.deb");
        machine.root("for each in alice bob; do useradd -m $each; chmod 700 /home/$each; done");
        for user in ["alice", "bob"] {
            machine.sh(user, "cp -r /usr/share/doc/blitzd/examples ~/work");
        }
        machine
    }

    /// Shell code, as `user`, in `~/work` if that exists.
    pub fn command(&self, user: &str, code: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &self.init, "sh", "-c"]);
        command.arg(r#"exec setpriv --reuid "$0" --regid "$(id -g "$0")" --init-groups --reset-env bash -ec "$1""#);
        command.args([user, &format!("cd ~/work 2>/dev/null || cd /\n{code}")]).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn sh(&self, user: &str, code: &str) -> String {
        succeeded(self.command(user, code).output().unwrap()).trim().into()
    }

    #[track_caller]
    pub fn root(&self, code: &str) -> String {
        self.sh("root", code)
    }

    /// What some code prints on either stream. It must fail.
    #[track_caller]
    pub fn fails(&self, user: &str, code: &str) -> String {
        let output = self.command(user, code).output().unwrap();
        assert!(!output.status.success(), "{code} succeeded: {output:?}");
        lossy(&[output.stdout, output.stderr].concat())
    }

    /// `words` follow `blitz --json`. The command may fail.
    #[track_caller]
    pub fn json(&self, user: &str, words: &str) -> Value {
        parse(self.command(user, &format!("blitz --json {words}")).output().unwrap())
    }

    /// A run that has started, and ends by printing "done" once it is fed a line. `prefix` goes before `blitz`.
    pub fn begin(&self, user: &str, prefix: &str) -> Child {
        let mut command =
            self.command(user, &format!("{prefix} blitz exec -- sh -c 'echo started; read line; echo done'"));
        let mut run = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(next_line(&mut run), "started");
        run
    }

    /// Restarts the service with these additional `[Service]` lines.
    pub fn restart_service_with(&self, lines: &str) {
        let directory = "/run/systemd/system/blitzd.service.d";
        self.root(&format!("mkdir -p {directory}; cat > {directory}/test.conf <<'END'\n[Service]\n{lines}\nEND"));
        self.root("systemctl daemon-reload; systemctl restart blitzd");
    }

    pub fn settings(&self, text: &str) {
        self.root(&format!("cat > /etc/blitz/config.toml <<'END'\n{text}\nEND"));
    }

    pub fn daemon_pid(&self, user: &str) -> u64 {
        self.json(user, "daemon status")["pid"].as_u64().unwrap()
    }

    pub fn service_pid(&self) -> String {
        self.root("systemctl show -P MainPID blitzd")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let journal = self.command("root", "journalctl -u blitzd -n 40").output();
            eprintln!("{}", journal.map(|output| lossy(&output.stdout)).unwrap_or_default());
        }
        drop(self.boot.stdin.take());
        let _ = self.boot.wait();
    }
}

/// Lets a run from [`Machine::begin`] end, which it must do well.
#[track_caller]
pub fn finish(run: Child) {
    assert_eq!(succeeded(feed(run, b"\n")), "done\n");
}
