//! A throwaway home, workspace and daemon for one test.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use blitz::{Client, Home};
use serde_json::Value;
use tempfile::TempDir;

pub use crate::checks::*;

/// Makes each function a test on every backend. `bare` is Landlock at ABI 4, in a daemon that is denied namespaces.
macro_rules! on_each_backend {
    ($($(#[$doc:meta])* fn $name:ident($world:ident) $body:block)*) => {$(
        $(#[$doc])*
        fn $name($world: &mut World) $body

        mod $name {
            on_each_backend!(@tests $name: gvisor gvisor_2022 bubblewrap landlock bare);
        }
    )*};
    (@tests $name:ident: $($backend:ident)*) => {$(
        #[test]
        fn $backend() {
            super::$name(&mut crate::world::World::on(stringify!($backend)));
        }
    )*};
}

/// Asserts that each of some JSON's fields equals the given value.
macro_rules! expect {
    ($value:expr, $($pointer:literal : $expected:tt),+ $(,)?) => {{
        let value = &$value;
        $(assert_eq!(
            value.pointer(concat!("/", $pointer)).unwrap_or_default(),
            &serde_json::json!($expected),
            "{} of {value}",
            $pointer
        );)+
    }};
}

const NO_NAMESPACES: [&str; 8] =
    ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"];

pub struct World {
    pub root: PathBuf,
    pub work: PathBuf,
    pub home: PathBuf,
    pub sandbox: &'static str,
    pub env: BTreeMap<&'static str, OsString>,
    pub is_bare: bool,
    daemon: Option<Child>,
    _folder: TempDir,
}

/// Arguments: one text that is split at spaces, or a list.
pub trait Words {
    fn words(&self) -> Vec<OsString>;
}

impl Words for &str {
    fn words(&self) -> Vec<OsString> {
        self.split_whitespace().map(Into::into).collect()
    }
}

impl Words for String {
    fn words(&self) -> Vec<OsString> {
        self.as_str().words()
    }
}

impl<const N: usize> Words for [&str; N] {
    fn words(&self) -> Vec<OsString> {
        self.iter().map(Into::into).collect()
    }
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// One of the programs under test.
pub fn built(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().with_file_name(name)
}

pub fn tool(name: &str) -> PathBuf {
    let path = repository().join("target/tools").join(name);
    assert!(path.exists(), "{path:?} is missing: run tests/tools");
    path
}

/// The folder with PowerShell and a current Node. Only outside CI may it be missing.
pub fn newer_tools() -> Option<PathBuf> {
    (std::env::var_os("CI").is_some() || repository().join("target/tools/conda").exists()).then(|| tool("conda/bin"))
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl World {
    /// For what is the same on every backend.
    pub fn new() -> Self {
        Self::on("landlock")
    }

    pub fn on(backend: &'static str) -> Self {
        let folder = tempfile::Builder::new().prefix("blitz-test-").tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let (work, home) = (root.join("work"), root.join("blitz"));
        for path in [&work, &home, &root.join("user")] {
            fs::create_dir(path).unwrap();
        }
        let runsc = tool(if backend == "gvisor_2022" { "bin/runsc-2022" } else { "bin/runsc-2024" });
        let env = [
            ("PATH", "/usr/bin:/bin".into()),
            ("LANG", "C.UTF-8".into()),
            ("HOME", root.join("user").into()),
            ("BLITZ_HOME", home.clone().into()),
            ("RUNSC_PATH", runsc.into()),
        ];
        let is_bare = backend == "bare";
        let sandbox = if is_bare { "landlock" } else { backend.trim_end_matches("_2022") };
        let env = env.into_iter().chain(is_bare.then(|| ("BLITZ_LANDLOCK_ABI", "4".into()))).collect();
        Self { root, work, home, sandbox, env, is_bare, daemon: None, _folder: folder }
    }

    /// With uv, and what it takes to reach the default indexes from here.
    pub fn online(backend: &'static str) -> Self {
        let mut w = Self::on(backend);
        w.prepend_path(&tool("bin"));
        for name in
            ["SSL_CERT_FILE", "HTTPS_PROXY", "NO_PROXY", "PIP_INDEX_URL", "UV_DEFAULT_INDEX", "NPM_CONFIG_REGISTRY"]
        {
            std::env::var_os(name).into_iter().for_each(|value| w.set(name, value));
        }
        w
    }

    pub fn set(&mut self, name: &'static str, value: impl AsRef<OsStr>) {
        self.env.insert(name, value.as_ref().into());
    }

    pub fn prepend_path(&mut self, folder: &Path) {
        self.set("PATH", format!("{}:{}", folder.display(), self.env["PATH"].display()));
    }

    /// `path` is absolute, or within the workspace.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.work.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn write_program(&self, path: impl AsRef<Path>, code: &str) -> PathBuf {
        let path = self.write(path, code);
        chmod(&path, 0o755);
        path
    }

    pub fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.work.join(&path)).unwrap_or_else(|error| panic!("{:?}: {error}", path.as_ref()))
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.work.join(path).symlink_metadata().is_ok()
    }

    pub fn settings(&self, text: &str) {
        self.write(self.home.join("config.toml"), text);
    }

    pub fn policy(&self, text: &str) {
        self.settings(&format!("[skills.policy]\n{text}\n"));
    }

    /// A skill in `folder`, named after it, with more front matter and some files.
    pub fn skill_at(&self, folder: impl AsRef<Path>, front_matter: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.work.join(folder);
        let name = folder.file_name().unwrap().display();
        self.write(
            folder.join("SKILL.md"),
            format!("---\nname: {name}\ndescription: A test\n{front_matter}\n---\nAbout {name}.\n"),
        );
        files.iter().for_each(|(path, content)| drop(self.write(folder.join(path), content)));
        folder
    }

    /// One of the user's own skills, not yet reviewed.
    pub fn skill(&self, name: &str, front_matter: &str, files: &[(&str, &str)]) -> PathBuf {
        self.skill_at(self.home.join("skills").join(name), front_matter, files)
    }

    pub fn trusted(&self, name: &str, front_matter: &str, files: &[(&str, &str)]) -> PathBuf {
        let folder = self.skill(name, front_matter, files);
        self.ok(["skills", "trust", name, "--yes"]);
        folder
    }

    /// A program with no sandbox, in the workspace.
    pub fn unconfined(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(&self.work).stdin(Stdio::null());
        command
    }

    /// What a shell prints with no sandbox. It must succeed.
    pub fn host_sh(&self, code: &str) -> String {
        succeeded(self.unconfined("bash").args(["-ec", code]).output().unwrap())
    }

    /// `run` and `exec` get this world's backend, unless they name one.
    pub fn blitz(&self, words: impl Words) -> Command {
        let mut words = words.words();
        if (words[0] == "run" || words[0] == "exec") && !words.iter().any(|word| word == "--sandbox") {
            words.splice(1..1, ["--sandbox".into(), self.sandbox.into()]);
        }
        if self.is_bare && self.client().status().is_ok_and(|status| status.is_none()) {
            succeeded(
                self.unconfined("bwrap")
                    .args(&NO_NAMESPACES[1..])
                    .arg(built("blitz"))
                    .args(["runs", "list"])
                    .output()
                    .unwrap(),
            );
        }
        let mut command = self.unconfined(built("blitz"));
        command.args(words);
        command
    }

    pub fn spawn(&self, words: impl Words) -> Child {
        self.blitz(words).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn output(&self, words: impl Words) -> Output {
        self.blitz(words).output().unwrap()
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, words: impl Words) -> String {
        succeeded(self.output(words))
    }

    /// Adds `--json`. The command may fail.
    #[track_caller]
    pub fn json(&self, words: impl Words) -> Value {
        let command = self.blitz(words);
        parse(self.unconfined(command.get_program()).arg("--json").args(command.get_args()).output().unwrap())
    }

    /// Asserts that a command fails with this code, and that its message or hint has `needle`.
    #[track_caller]
    pub fn refused(&self, words: impl Words, code: &str, needle: &str) -> Value {
        let result = self.json(words);
        assert_refused(&result, code, needle);
        result
    }

    /// The result of some shell code in the sandbox.
    #[track_caller]
    pub fn sh(&self, code: &str) -> Value {
        self.json(["exec", "--", "bash", "-c", code])
    }

    /// The id of a run of some shell code, which must succeed.
    #[track_caller]
    pub fn change(&self, code: &str) -> String {
        let result = self.sh(&format!("set -e; {code}"));
        expect!(result, "exit_code": 0);
        text(&result["run_id"]).into()
    }

    /// The result of a skill's Python script.
    #[track_caller]
    pub fn python(&self, code: &str) -> Value {
        self.skill("probe", "", &[("scripts/probe.py", code)]);
        self.json("run probe --yes")
    }

    /// Takes out the folder beneath which a sandbox without namespaces has its paths.
    pub fn unmoved(&self, text: &str) -> String {
        let start = format!("{}/state/tmp/", self.home.display());
        let mut parts = text.split(&start);
        let first = parts.next().into_iter();
        first.chain(parts.map(|part| part.split_once("/root").unwrap().1)).collect()
    }

    pub fn client(&self) -> Client {
        Client::at(Home(self.home.clone()).socket())
    }

    pub fn daemon_pid(&self) -> u32 {
        self.client().status().unwrap().unwrap().pid
    }

    /// Starts the daemon by hand, behind `wrapper` if that is not empty.
    pub fn start_daemon(&mut self, wrapper: &[&str]) {
        self.stop();
        let blitzd = built("blitzd");
        let wrapper = wrapper.iter().chain(NO_NAMESPACES.iter().filter(|_| self.is_bare));
        let words: Vec<&OsStr> = wrapper.map(OsStr::new).chain([blitzd.as_os_str()]).collect();
        let log = fs::File::create(self.home.join("daemon.log")).unwrap();
        self.daemon = Some(self.unconfined(words[0]).args(&words[1..]).stderr(log).spawn().unwrap());
        eventually("the daemon listens", || self.client().status().is_ok_and(|status| status.is_some()));
    }

    /// Starts the daemon among mounts of its own, given as options of `bwrap`.
    pub fn start_daemon_with_mounts(&mut self, mounts: &[&str]) {
        self.start_daemon(&[&["bwrap", "--dev-bind", "/", "/"], mounts].concat());
    }

    /// Starts the daemon with a copy of `/etc` in place of the machine's, and gives that copy's path.
    pub fn own_etc(&mut self) -> PathBuf {
        let etc = self.root.join("etc");
        self.host_sh("cp -a /etc .. 2>/dev/null || test -e ../etc/passwd");
        self.start_daemon_with_mounts(&["--bind", etc.to_str().unwrap(), "/etc"]);
        etc
    }

    /// Has the daemon resolve these names to this machine, and no others at all.
    pub fn own_names(&mut self, names: &str) {
        let hosts = self.write("../hosts", format!("127.0.0.1 localhost {names}\n"));
        let switch = self.write("../nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n");
        let [hosts, switch] = [hosts, switch].map(|path| path.display().to_string());
        self.start_daemon_with_mounts(&["--bind", &hosts, "/etc/hosts", "--bind", &switch, "/etc/nsswitch.conf"]);
    }

    pub fn stop(&mut self) {
        let _ = self.client().stop();
        self.daemon.take().map(|mut daemon| daemon.wait());
    }

    /// Runs `blitz words` again and again, with a daemon that is killed at each of its calls of these kinds in turn.
    /// `set_up` goes before each try, and `check` after it. Gives how many were cut short.
    pub fn kill_at_each(
        &mut self,
        calls: &[&str],
        words: &str,
        set_up: impl Fn(&Self),
        check: impl Fn(&Self),
    ) -> usize {
        let mut interrupted = 0;
        for call in calls {
            for number in 1.. {
                set_up(self);
                self.ok("runs list");
                let (trace, inject) = (format!("-etrace={call}"), format!("-einject={call}:signal=KILL:when={number}"));
                let mut tracer = self.unconfined("strace");
                tracer.args(["-fo", "/dev/null", &trace, &inject, "-p", &self.daemon_pid().to_string()]);
                let mut tracer = tracer.stderr(Stdio::piped()).spawn().unwrap();
                let mut said = std::io::BufReader::new(tracer.stderr.as_mut().unwrap());
                std::io::BufRead::read_line(&mut said, &mut String::new()).unwrap();
                let succeeded = self.output(words).status.success();
                self.stop();
                tracer.wait().unwrap();
                check(self);
                if succeeded {
                    break;
                }
                interrupted += 1;
            }
        }
        interrupted
    }

    pub fn kill_daemon(&mut self) {
        let pid = self.daemon_pid();
        kill(pid, rustix::process::Signal::KILL);
        eventually("the daemon is dead", || self.client().status().is_ok_and(|status| status.is_none()));
    }

    /// Waits until the pool has been filled for what was last run.
    pub fn await_pool(&self) {
        eventually("the pool is full", || {
            let pool = self.client().status().unwrap().unwrap().pool;
            pool.ready >= pool.target && pool.busy == 0
        });
    }

    /// The processes that have some mount or folder of this world's: launchers, and all in their sandboxes.
    pub fn sandbox_processes(&self) -> Vec<PathBuf> {
        let own = format!("{}/state", self.home.display());
        let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let works_there = |process: &PathBuf| process.join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(&own));
        all.filter(|process| {
            works_there(process)
                || fs::read_to_string(process.join("mountinfo")).is_ok_and(|table| table.contains(&own))
        })
        .collect()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.stop();
        if std::thread::panicking() {
            eprintln!("daemon.log:\n{}", fs::read_to_string(self.home.join("daemon.log")).unwrap_or_default());
        }
        let _ = Command::new("chmod").arg("-R").arg("u+rwX").arg(&self.root).stderr(Stdio::null()).status();
    }
}
