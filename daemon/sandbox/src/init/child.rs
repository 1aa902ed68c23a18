//! Starting the script's process.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use blitz_bundles::gvisor::SCRIPT_ROOT;
use blitz_bundles::seccomp;
use nix::sys::signal::SigSet;
use rustix::fs::Mode;
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use seccompiler::BpfProgram;

use super::supervisor::Supervisor;
use crate::failure::{Failure, Result, Step};
use crate::messages::Command;
use crate::{Channel, privileges};

/// Where an interpreter finds its instructions. It writes one byte there when it is ready for them.
pub(super) const INSTRUCTIONS_FD: i32 = 3;
/// The kernel refuses processes only a little past the limit, so that a script which has passed it can be seen to.
const SPARE_PROCESSES: u64 = 8;

pub(super) struct Child {
    pub pid: Pid,
    pub instructions: Option<UnixStream>,
    /// To one that is confined, and has yet to hear what it is to execute.
    pub spare: Option<Channel>,
}

/// The inner error is the errno of a program that could not be executed.
type Started = Result<std::result::Result<Child, i32>>;

impl Child {
    /// With an image, the process has that open too, and stops before its first instruction. For a command with no
    /// words it is a spare.
    pub fn start(
        supervisor: &Supervisor<'_>,
        streams: &[OwnedFd; 3],
        command: &Command,
        image: Option<&std::fs::File>,
    ) -> Started {
        let pair =
            command.instructions.as_ref().map(|_| UnixStream::pair()).transpose().step("create a socket pair")?;
        let (instructions, theirs) = pair.unzip();
        let (outcome, report) = Channel::pair().step("create a socket pair")?;
        let Some(pid) = blitz_sys::fork().step("fork")? else {
            drop(outcome);
            if supervisor.traces {
                let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable);
                if report.send(&(), &[]).and_then(|()| report.receive::<()>()).is_err() {
                    blitz_sys::exit_now(127)
                }
            }
            let keep = |image| rustix::io::fcntl_setfd(image, rustix::io::FdFlags::empty()).is_ok();
            if image.is_some_and(|image| !keep(image) || nix::sys::ptrace::traceme().is_err()) {
                blitz_sys::exit_now(127)
            }
            let Err(problem) = execute(supervisor, streams, command, theirs, &report);
            let _ = report.send(&problem, &[]);
            blitz_sys::exit_now(127)
        };
        drop((report, theirs));
        if supervisor.traces {
            let traced = outcome.receive::<()>().and_then(|()| Supervisor::trace(pid));
            traced
                .and_then(|()| outcome.send(&(), &[]))
                .step("trace the script (is kernel.yama.ptrace_scope above 1?)")?;
        }
        Self { pid, instructions, spare: None }.started(outcome)
    }

    fn started(self, outcome: Channel) -> Started {
        match outcome.receive::<Problem>() {
            Ok(Problem::Setup(failure)) => Err(failure),
            Ok(Problem::Execute(errno)) => Ok(Err(errno)),
            Ok(Problem::NoCommand) => Ok(Ok(Self { spare: Some(outcome), ..self })),
            // The channel closes when the program has been executed.
            Err(_) => Ok(Ok(self)),
        }
    }

    /// Has a spare execute the command. Any other is left as it is.
    pub fn assign(mut self, command: &Command) -> Started {
        let Some(channel) = self.spare.take() else { return Ok(Ok(self)) };
        channel.send(command, &[]).step("pass the command")?;
        self.started(channel)
    }

    /// A child that has died fails the write, and its exit status tells the rest.
    pub fn instruct(self, instructions: &[u8]) -> Pid {
        if let Some(mut socket) = self.instructions {
            let instructions = instructions.to_vec();
            let is_long = instructions.len() > 16 << 10;
            let write = move || {
                let _ = socket.write_all(&instructions).and_then(|()| socket.shutdown(std::net::Shutdown::Write));
                // One that was not started ahead has yet to say that it is ready.
                std::mem::forget(socket);
            };
            // A traced child cannot get as far as reading while this thread waits for it.
            if is_long { drop(std::thread::spawn(write)) } else { write() }
        }
        self.pid
    }

    /// It leads a process group, in which are any helpers that it has started.
    pub fn dismiss(self) {
        let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
enum Problem {
    Setup(Failure),
    Execute(i32),
    /// It waits for one.
    NoCommand,
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        Self::Setup(failure)
    }
}

pub(super) fn apply(filters: std::result::Result<Vec<BpfProgram>, impl Display>) -> Result {
    let filters = filters.step("compile the seccomp filter")?;
    filters.iter().try_for_each(|filter| seccompiler::apply_filter(filter).step("apply the seccomp filter"))
}

fn execute(
    supervisor: &Supervisor<'_>,
    [stdin, stdout, stderr]: &[OwnedFd; 3],
    command: &Command,
    instructions: Option<UnixStream>,
    init: &Channel,
) -> std::result::Result<Infallible, Problem> {
    confine(supervisor)?;
    // Older gVisor answers 0 in place of the session's id, which rustix rejects.
    nix::unistd::setsid().step("start a session")?;
    SigSet::empty().thread_set_mask().step("unblock signals")?;
    let ask = || init.send(&Problem::NoCommand, &[]).and_then(|()| init.receive::<Command>());
    let assigned = command.argv.is_empty().then(ask).transpose().step("wait for the command")?;
    let command = assigned.as_ref().unwrap_or(command);
    rustix::process::umask(Mode::from_raw_mode(command.umask));
    std::env::set_current_dir(&command.cwd).step(format_args!("enter {}", command.cwd.display()))?;
    rustix::stdio::dup2_stdin(stdin)
        .and_then(|()| rustix::stdio::dup2_stdout(stdout))
        .and_then(|()| rustix::stdio::dup2_stderr(if command.merge_output { stdout } else { stderr }))
        .step("connect the script's streams")?;
    if let Some(socket) = instructions {
        blitz_sys::hand_down(socket.into(), INSTRUCTIONS_FD).step("pass the instructions")?;
    }
    let (program, arguments) = command.argv.split_first().ok_or(Problem::Execute(libc::ENOENT))?;
    let variables = supervisor.plan.env.iter().chain(&command.env).map(|(name, value)| (name, value));
    let error = std::process::Command::new(program).args(arguments).env_clear().envs(variables).exec();
    Err(Problem::Execute(error.raw_os_error().unwrap_or(libc::EINVAL)))
}

/// What the script gives up beyond what the init has.
fn confine(Supervisor { plan, guard, rejects_no_automount, .. }: &Supervisor<'_>) -> Result {
    if plan.backend.is_gvisor() {
        nix::unistd::setresuid(0.into(), 0.into(), 0.into()).step("take the script's uid")?;
        // In this order: a process that has changed its root may not create a user namespace.
        privileges::enter_user_namespace(plan.user)?;
        rustix::process::chroot(SCRIPT_ROOT).step("enter the script's root")?;
        privileges::drop_capabilities()?;
    }
    let limit = |resource, most: u64| {
        let most = Some(getrlimit(resource).maximum.map_or(most, |hard| hard.min(most)));
        setrlimit(resource, Rlimit { current: most, maximum: most }).step("set resource limits")
    };
    limit(Resource::Core, 0)?;
    if *rejects_no_automount {
        apply(seccomp::stop_at_no_automount())?;
    }
    if let Some(guard) = guard {
        // Without a user namespace, RLIMIT_NPROC would count all of the user's processes.
        return guard.confine();
    }
    if plan.online {
        apply(seccomp::stop_at_connect())?;
    }
    limit(Resource::Nproc, u64::from(plan.processes) + SPARE_PROCESSES)
}
