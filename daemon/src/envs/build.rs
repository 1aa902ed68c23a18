//! Running an installer. It is one more sandbox: with the daemon's way out, no workspace, and one folder to write.
//!
//! Its cache lies in that folder and goes with it, so no build can leave anything for another.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::layout::{BIN, BUILD};
use blitz_bundles::{Attachment, Entry, Source};
use blitz_policy::settings::{Limits, Sandbox as BackendName, Size};
use blitz_policy::{HostPattern, Network};
use blitz_sandbox::messages::Ended;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::command::prepare_command;
use super::enforcement::{check_before_build, list_links_mounts};
use super::{Inventory, Kind, Mirror, Recipe};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::egress::{Egress, Proxies, Rules, spelled};
use crate::error::{Code, Doing, Result};
use crate::files::Root;
use crate::host::Interpreter;
use crate::sandbox::{Blueprint, Monitor, Sandbox, Toolbox};

const DEADLINE: Duration = Duration::from_secs(3600);
const MAX_DISK: Size = Size(32 << 30);
/// How many of the installer's last lines an error quotes.
const REASON_LINES: usize = 8;

/// An environment to provide, and the means to build it.
pub struct Order<'a> {
    pub caller: &'a Caller,
    pub recipe: Recipe,
    pub mirror: Mirror,
    /// The one that it is for.
    pub interpreter: Option<Arc<Interpreter>>,
    pub sandboxes: &'a [BackendName],
    /// Hosts that the run has been granted, which a mirror may send the installer to.
    pub hosts: Vec<HostPattern>,
    /// The skill names a default index, and the user's is used instead.
    pub names_unused_index: bool,
}

/// Whoever waits for a build.
pub trait Attendant {
    fn run_id(&self) -> Option<&str>;
    /// Fails once the build is no longer wanted.
    fn check(&mut self) -> Result;
    fn note(&mut self, note: String);
    fn progress(&mut self, line: &str);
}

/// Leaves the environment in `folder`, as [`super::CONTENT`].
pub(super) fn build(
    daemon: &Daemon,
    order: &Order<'_>,
    folder: &Path,
    attendant: &mut dyn Attendant,
) -> Result<Inventory> {
    let Order { caller, recipe, mirror, .. } = order;
    let what = if recipe.kind == Kind::Interpreter {
        format!("Python {}", recipe.requirements.join(","))
    } else {
        recipe.listed().join(", ")
    };
    let uv = caller.search.find("uv").filter(|_| recipe.kind != Kind::Npm).map(|uv| super::pythons::real_uv(&uv));
    check_before_build(order, uv.is_some())?;
    let origin =
        if order.names_unused_index { " from your own index, and not the one in the skill's settings" } else { "" };
    attendant.note(format!("installing {what}{origin}"));
    let trust = daemon.certificates.trusted_by(caller, &mirror.certificates)?;
    let mut tools = Toolbox { trust: Some(trust.clone()), ..Toolbox::default() };
    if recipe.kind == Kind::Python {
        tools.python.clone_from(&order.interpreter)
    } else {
        tools.others.extend(order.interpreter.clone())
    }
    tools.more.extend(list_links_mounts(daemon, order)?);
    tools.more.extend(uv.as_ref().map(|uv| Entry::Host {
        source: uv.into(),
        target: format!("{BIN}/uv").into(),
        owner: None,
    }));
    tools.more.extend((recipe.kind == Kind::Python).then(|| Entry::File {
        target: format!("{BIN}/build.py").into(),
        text: include_str!("../../guest/build.py").into(),
    }));
    let backend = daemon.backends.choose(daemon, caller, order.sandboxes)?;
    let mut sandbox = daemon.launcher.boot(&Blueprint::new(daemon, caller, backend, &tools)?)?;

    let prepare = || {
        let inner = folder.strip_prefix(&daemon.paths.temporary).map_err(io::Error::other)?;
        let work = Root::open(&daemon.paths.temporary)?
            .owned_by(sandbox.blueprint.plan.stand_in)
            .make_folders(inner, 0o755)?;
        prepare_command(recipe, uv.is_some(), &work).map(|command| (work, command))
    };
    let (work, command) = prepare().doing("prepare the build")?;
    let attachment =
        Attachment { source: Source::Stored { path: folder.into() }, target: BUILD.into(), writable: true };
    sandbox.attach(&attachment)?.map_err(|reason| Code::SandboxFailed.error(reason, "Run `blitz doctor`."))?;

    let egress = Egress::new(Rules {
        network: Network::Public(order.hosts.iter().cloned().collect()),
        own: mirror.list_hosts(),
        // No package's code runs, unless one is built from source.
        trusts_names: recipe.wheels_only,
        credentials: mirror.list_credentials(recipe.kind),
        proxies: Proxies::of(caller, mirror.proxy.as_deref())?,
        trust: Some(trust),
    });
    let limits = Limits { disk: MAX_DISK, ..caller.policy.limits };
    let mut monitor = Monitor::new(daemon, attendant.run_id(), &sandbox, limits, egress)?;
    monitor.count(&work)?;
    sandbox.stdin = None;
    sandbox.start(command, false, limits.memory)?;
    let mut lines = VecDeque::new();
    let ended = attend(&sandbox, &mut monitor, attendant, &mut lines)?;
    let failed = |reason: String| {
        let hint = match recipe.kind {
            _ if reason.contains("No space left") => "Free some disk space, and try again.",
            _ if reason.contains("ash mismatch") || reason.contains("EINTEGRITY") => {
                "The index has another file than the one that was locked. If that is expected, lock or cut again."
            }
            _ if reason.contains("no such option") => "Install uv, which supports that setting.",
            _ if !recipe.merge_restrictions().cooldowns.is_empty() => {
                "Check the names and versions. A cool-down, yours or the skill's, excludes releases after its cutoff."
            }
            Kind::Python => {
                "Check the names and versions, and `index` and `wheels_only` under [skills.policy.packages]."
            }
            Kind::Npm => "Check the names and versions, and `registry` under [skills.policy.packages.npm].",
            Kind::Interpreter => "Install that Python yourself, or set UV_PYTHON_INSTALL_MIRROR.",
        };
        Code::InstallFailed.error(format!("could not install {what}:\n{reason}"), hint)
    };
    match ended {
        Ended::Exited(0) => Inventory::take(recipe, &work).map_err(|error| failed(error.to_string())),
        Ended::NotStarted(_) => {
            Err(Code::ProgramNotFound.error("the installer is missing", "Install npm beside node, or uv."))
        }
        _ => {
            let problems = monitor
                .finish()
                .1
                .into_iter()
                .filter_map(|each| Some(format!("{}: {}", spelled(&each.host, each.port), each.problem?)));
            Err(failed(lines.into_iter().chain(problems.take(3)).collect::<Vec<_>>().join("\n")))
        }
    }
}

/// Passes on what the installer prints, and keeps the last of it.
fn attend(
    sandbox: &Sandbox,
    monitor: &mut Monitor<'_>,
    attendant: &mut dyn Attendant,
    last: &mut VecDeque<String>,
) -> Result<Ended> {
    let (began, mut pending, mut buffer, mut ended) = (Instant::now(), Vec::new(), [0; 8192], None);
    loop {
        let read = rustix::io::read(&sandbox.outputs[0], &mut buffer[..]);
        pending.extend(&buffer[..read.unwrap_or(0)]);
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n').or((pending.len() > 8192).then_some(0)) {
            let line: String =
                String::from_utf8_lossy(pending.drain(..=end).as_slice()).trim().chars().take(400).collect();
            if !line.is_empty()
                && !["Using Python", "npm error A complete log", "npm error Log files"]
                    .iter()
                    .any(|noise| line.starts_with(noise))
            {
                attendant.progress(&line);
                last.push_back(line);
                last.drain(..last.len().saturating_sub(REASON_LINES));
            }
        }
        match ended {
            Some(ended) if read.unwrap_or(0) == 0 => return Ok(ended),
            Some(_) => continue,
            None => attendant.check()?,
        }
        if began.elapsed() > DEADLINE {
            return Err(
                Code::InstallFailed.error("the installer was stopped after an hour", "Check the index, and try again.")
            );
        }
        let mut watched = vec![PollFd::from_borrowed_fd(sandbox.reports(), PollFlags::IN)];
        watched.extend((read != Ok(0)).then(|| PollFd::new(&sandbox.outputs[0], PollFlags::IN)));
        let _ = poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: 50_000_000 }));
        if !watched[0].revents().is_empty() {
            ended = monitor.step(sandbox)?;
        }
    }
}
