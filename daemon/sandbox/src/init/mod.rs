//! The init: the first process of a sandbox. It alone holds the channel to the daemon, so a script cannot forge its end.

mod ahead;
mod bare;
mod call;
mod child;
mod dns;
mod exit;
mod image;
mod network;
mod root;
mod stragglers;
mod supervisor;
mod tables;
mod usage;
mod workers;

use std::os::fd::OwnedFd;
use std::process::ExitCode;

use blitz_bundles::{Backend, Plan, landlock};
use nix::unistd::setresuid;
use rustix::process::DumpableBehavior;

use self::bare::Guard;
use self::child::Child;
use self::supervisor::Supervisor;
use crate::Channel;
use crate::failure::{Result, Step};
use crate::messages::{Command, Ended, Imaging, Job, Prepared, Report, Usage};

pub fn main() -> ExitCode {
    let Ok(daemon) = blitz_sys::close_inherited(None).and_then(|_| Channel::from_stdin()) else {
        return ExitCode::FAILURE;
    };
    let ready = prepare(&daemon);
    let reported = daemon.send(&ready.as_ref().map(|ready| &ready.prepared), &[]);
    let (Ok(Ready { mut supervisor, streams, waiting, .. }), Ok(())) = (ready, reported) else {
        return ExitCode::FAILURE;
    };
    if let Ok(job) = daemon.receive::<Job>() {
        let (ended, usage) = run(&mut supervisor, streams, waiting, job)
            .map_or_else(|failure| (Err(failure), Usage::default()), |(ended, usage)| (Ok(ended), usage));
        let _ = daemon.send(&Report::Ended(ended, usage), &[]);
        // Tearing down now would compete with the daemon's reply. The launcher does it afterwards.
        let _ = daemon.receive::<()>();
    }
    ExitCode::SUCCESS
}

struct Ready<'a> {
    supervisor: Supervisor<'a>,
    streams: [OwnedFd; 3],
    waiting: Option<Child>,
    prepared: Prepared,
}

fn prepare(daemon: &Channel) -> Result<Ready<'_>> {
    let ((plan, imaging), mut fds) = daemon.receive_with_fds::<(Plan, Option<Imaging>)>().step("read the plan")?;
    let image = imaging.and_then(|imaging| Some((imaging, fds.pop()?.into())));
    let streams: [OwnedFd; 3] = fds.try_into().map_err(|_| "some are missing").step("receive the script's streams")?;
    if plan.backend.is_gvisor() {
        root::build(&plan)?;
        // gVisor does not shield process 1 from signals, but it does shield one with another real uid.
        setresuid(1.into(), 0.into(), 1.into()).step("shield the init")?;
    } else {
        // Keeps the script, which has the same uid, from tracing this process or opening its descriptors.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("shield the init")?;
        if plan.backend == Backend::Landlock {
            landlock::restrict().step("apply the Landlock ruleset")?;
        }
        child::apply(blitz_bundles::seccomp::filters())?;
    }
    let mut supervisor = Supervisor::new(plan, daemon)?;
    let (waiting, prepared) = match supervisor.plan.waiting.clone() {
        Some(argv) if argv.is_empty() => {
            (Child::start(&supervisor, &streams, &Command::default(), None)?.ok(), Prepared::default())
        }
        Some(argv) => {
            ahead::start(&mut supervisor, &streams, argv, image).map(|(child, prepared)| (Some(child), prepared))?
        }
        None => (None, Prepared::default()),
    };
    if supervisor.plan.backend.is_gvisor() {
        root::rehearse();
        supervisor.sample(u64::MAX);
    }
    Ok(Ready { supervisor, streams, waiting, prepared })
}

fn run(
    supervisor: &mut Supervisor<'_>,
    streams: [OwnedFd; 3],
    waiting: Option<Child>,
    mut job: Job,
) -> Result<(Ended, Usage)> {
    let mut written = Vec::new();
    if supervisor.plan.backend.is_bare() {
        supervisor.guard = Some(Guard::new(&mut supervisor.plan, &mut job)?);
    } else {
        written = root::attach(&job.mounts)?;
    }
    let started = match waiting {
        Some(waiting) if job.may_wait || waiting.spare.is_some() => waiting.assign(&job.command)?,
        unused => {
            unused.into_iter().for_each(Child::dismiss);
            Child::start(supervisor, &streams, &job.command, None)?
        }
    };
    let child = match started {
        Ok(child) => child,
        Err(errno) => return Ok((Ended::NotStarted(errno), Usage::default())),
    };
    if supervisor.plan.backend.is_gvisor() && !supervisor.traces {
        exit::watch(child.pid.as_raw_pid());
    }
    let script = child.instruct(job.command.instructions.as_deref().unwrap_or_default());
    // The script now holds the only read end of its stdin, so the daemon learns when it stops reading.
    let [stdin, outputs @ ..] = streams;
    drop(stdin);
    let outcome = supervisor.see_through(script, &outputs, job.memory_bytes)?;
    root::flush(&written)?;
    Ok(outcome)
}
