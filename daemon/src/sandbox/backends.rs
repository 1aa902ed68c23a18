//! Which backends work here. Each is found for the caller, and proved by a test run.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::layout::SKILLS;
use blitz_bundles::{Attachment, Backend, Source};
use blitz_policy::Digest;
use blitz_policy::settings::Sandbox as Name;
use blitz_sandbox::messages::{self, Ended, Report};
use blitz_wire::OsText;
use parking_lot::Mutex;

use super::{Blueprint, Toolbox};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Error, Result};
use crate::files::Stamp;
use crate::host::output_of;

/// How long a failed test run, or the fallback to Landlock without namespaces, is cached.
const RETRY_AFTER: Duration = Duration::from_secs(300);

type Program = (Name, PathBuf, Option<Stamp>, Option<u8>);
type Verdict = Arc<Mutex<Option<(Instant, Result<Backend>)>>>;

#[derive(Default)]
pub struct Backends(Mutex<HashMap<Program, Verdict>>);

impl Backends {
    /// The first of `candidates` that works.
    pub fn choose(&self, daemon: &Daemon, caller: &Caller, candidates: &[Name]) -> Result<Backend> {
        let mut failures = Vec::new();
        for name in candidates {
            match self.prove(daemon, caller, *name, false) {
                Ok(backend) => return Ok(backend),
                Err(error) => failures.push(error),
            }
        }
        let reasons: Vec<&str> = failures.iter().map(|error| error.message.as_str()).collect();
        let hint = failures.last().map_or("", |error| &error.hint);
        Err(Code::NoSandbox.error(format!("no sandbox works, so nothing runs: {}", reasons.join("; ")), hint))
    }

    /// A success is remembered for as long as the program, this daemon's build and the kernel stay the same.
    /// The fallback without namespaces is not, because a namespace limit may have been reached only temporarily.
    pub fn prove(&self, daemon: &Daemon, caller: &Caller, name: Name, afresh: bool) -> Result<Backend> {
        let program = locate(daemon, caller, name)?;
        let stamp = Stamp::at(&program);
        let abi = caller.variable("BLITZ_LANDLOCK_ABI").and_then(|abi| abi.parse().ok());
        let verdict = self.0.lock().entry((name, program.clone(), stamp, abi)).or_default().clone();
        let mut verdict = verdict.lock();
        let is_final = |backend: &Backend| !backend.is_bare();
        if let Some((when, outcome)) = verdict.as_ref().filter(|_| !afresh)
            && (outcome.as_ref().is_ok_and(is_final) || when.elapsed() < RETRY_AFTER)
        {
            return outcome.clone();
        }
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let namespaces = ["user", "mnt"].map(|kind| std::fs::read_link(format!("/proc/self/ns/{kind}")).ok());
        let key = Digest::of_json(&format!(
            "{:?}",
            (name, OsText::from(&program), stamp, daemon.launcher.build(), boot, namespaces, abi)
        ));
        let outcome = match daemon
            .store
            .recall::<Option<Backend>>(key)
            .flatten()
            .filter(|backend| !afresh && is_final(backend))
        {
            Some(backend) => Ok(backend),
            None => {
                let tested = |backend: Backend| test_run(daemon, caller, &backend).map(|()| backend);
                let outcome = match describe(name, program).and_then(tested) {
                    // A boot has this code only for `SetupErrorKind::NamespacesUnavailable`.
                    Err(error) if name == Name::Landlock && error.code == Code::NoSandbox => {
                        tested(Backend::Bare { abi: abi.unwrap_or(u8::MAX) })
                    }
                    outcome => outcome,
                };
                daemon.store.remember(key, &outcome.as_ref().ok());
                outcome.map_err(|error| Error { hint: remedy(name, true).into(), ..error })
            }
        };
        tracing::info!(backend = name.name(), problem = ?outcome.as_ref().err().map(|error| &error.message), "tested");
        verdict.insert((Instant::now(), outcome)).1.clone()
    }
}

fn locate(daemon: &Daemon, caller: &Caller, name: Name) -> Result<PathBuf> {
    let missing = |message: String| Code::NoSandbox.error(message, remedy(name, false));
    match name {
        Name::Gvisor => match caller.env.get("RUNSC_PATH").filter(|path| !path.0.is_empty()) {
            Some(named) => Some(caller.absolute(named.path())?)
                .filter(|path| caller.search.accepts(path))
                .ok_or_else(|| missing(format!("RUNSC_PATH ({named}) is not a program outside the workspace"))),
            None => {
                (caller.search.find("runsc").or(Some(daemon.paths.bin.join("runsc")).filter(|path| path.is_file())))
                    .ok_or_else(|| missing("runsc is not installed".into()))
            }
        },
        Name::Bubblewrap => caller.search.find("bwrap").ok_or_else(|| missing("bwrap is not installed".into())),
        Name::Landlock => Ok(PathBuf::new()),
    }
}

fn remedy(name: Name, installed: bool) -> &'static str {
    match (name, installed) {
        (Name::Gvisor, false) => {
            "Install gVisor (`apt install runsc`), or put runsc on PATH, in $BLITZ_HOME/bin or at RUNSC_PATH."
        }
        (Name::Bubblewrap, false) => "Install the `bubblewrap` package.",
        (Name::Landlock, _) => {
            "It needs Landlock: Linux 5.19 or later with user namespaces, or 6.2 or later with ptrace."
        }
        _ => "Check that this user may create user namespaces (`unshare -Ur true`), or try a newer release.",
    }
}

fn describe(name: Name, program: PathBuf) -> Result<Backend> {
    let program = if name == Name::Landlock {
        program
    } else {
        program.canonicalize().doing(format_args!("find {}", program.display()))?
    };
    Ok(match name {
        Name::Gvisor => {
            let listing =
                output_of(Command::new(&program).arg("flags").env_clear()).doing("ask runsc for its flags")?;
            let listing = String::from_utf8_lossy(&listing);
            let flags = listing.lines().filter_map(|line| line.strip_prefix("  -")?.split_whitespace().next());
            let used = flags.filter(|flag| blitz_bundles::gvisor::OPTIONAL_FLAGS.contains(flag));
            Backend::Gvisor { runsc: program.into(), flags: used.map(String::from).collect() }
        }
        Name::Bubblewrap => Backend::Bubblewrap { bwrap: program.into() },
        Name::Landlock => Backend::Landlock,
    })
}

/// Boots a sandbox, attaches a folder as a request would, and has a shell write there.
fn test_run(daemon: &Daemon, caller: &Caller, backend: &Backend) -> Result {
    let mut sandbox = daemon.launcher.boot(&Blueprint::new(daemon, caller, backend.clone(), &Toolbox::default())?)?;
    let failed = |why: String| Code::SandboxFailed.error(format!("the test run failed: {why}"), "");
    sandbox.scratch.make_folder("test", 0o755).doing("make a test folder")?;
    sandbox
        .attach(&Attachment { source: Source::Scratch { name: "test".into() }, target: SKILLS.into(), writable: true })?
        .map_err(failed)?;
    let argv = ["/bin/sh", "-c", ": > done"].map(Into::into).into();
    let command = messages::Command { argv, cwd: SKILLS.into(), umask: 0o022, ..Default::default() };
    sandbox.start(command, false, caller.policy.limits.memory)?;
    let ended = loop {
        if let (Report::Ended(ended, _), _) = sandbox.report()? {
            break ended.map_err(|failure| sandbox.failed(failure))?;
        }
    };
    match ended {
        Ended::Exited(0) if matches!(sandbox.scratch.stat("test/done"), Ok(Some(_))) => Ok(()),
        ended => {
            let mut said = [0; 500];
            let length = rustix::io::read(&sandbox.outputs[1], &mut said[..]).unwrap_or(0);
            let said = String::from_utf8_lossy(&said[..length]);
            Err(failed(format!("a shell could not write its output folder ({ended:?}) {}", said.trim())))
        }
    }
}
