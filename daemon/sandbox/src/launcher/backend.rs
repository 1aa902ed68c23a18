//! Starting the backend as the first process of a new process namespace, so that killing it kills all.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use blitz_bundles::layout::{HOSTNAME, INIT, INIT_ARGUMENT, stage};
use blitz_bundles::{Backend, Plan, bubblewrap, gvisor};
use blitz_sys::RenameListener;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::fs::CWD;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use super::stage::{Stage, clone_mount, place_read_only};
use crate::failure::{NamespaceStep, Result, Step};
use crate::{Channel, mount_point, privileges};

/// Current releases of runsc look for their helpers in this folder beside the program.
const RUNSC_HELPERS: &str = "gvisor-bin";

pub(super) struct Running {
    pid: Pid,
    /// Becomes readable when the sandbox has ended.
    pub process: OwnedFd,
    pub renames: Option<RenameListener>,
}

impl Running {
    pub fn start(plan: &Plan, stage: &mut Stage, init_channel: OwnedFd) -> Result<Self> {
        let mut command = command(plan)?;
        command.env_clear().stdin(init_channel);
        let stand_in = stage.owners.namespace(privileges::ROOT)?;
        let (ours, theirs) = Channel::pair().step("create a socket pair")?;
        unshare(CloneFlags::CLONE_NEWPID).namespace_step("create a process namespace")?;
        let Some(pid) = blitz_sys::fork().step("fork")? else {
            drop(ours);
            let Err(failure) = become_backend(plan, stand_in, &theirs, command);
            let _ = theirs.send(&Result::<()>::Err(failure), &[]);
            blitz_sys::exit_now(1)
        };
        drop((theirs, command));
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).step("watch the backend")?;
        let (confined, mut listener) = ours.receive_with_fds::<Result>().step("start the backend")?;
        confined?;
        // The channel closes when the program has been executed.
        if let Ok(Err(failure)) = ours.receive::<Result>() {
            return Err(failure);
        }
        Ok(Self { pid, process, renames: listener.pop().map(RenameListener::from) })
    }

    /// Returns once every process of the sandbox is gone.
    pub fn destroy(self) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

fn command(plan: &Plan) -> Result<Command> {
    let (program, arguments): (OsString, Vec<OsString>) = match &plan.backend {
        Backend::Gvisor { runsc, flags } => {
            let spec = gvisor::spec().step("describe the OCI bundle")?;
            spec.save(Path::new(stage::BUNDLE).join("config.json")).step("write the OCI bundle")?;
            let helpers = Path::new(runsc).with_file_name(RUNSC_HELPERS);
            if helpers.is_dir() {
                stage_program(helpers.as_os_str(), RUNSC_HELPERS, true)?;
            }
            (stage_program(runsc, "runsc", false)?, gvisor::arguments(flags).into_iter().map(Into::into).collect())
        }
        Backend::Bubblewrap { bwrap } => (stage_program(bwrap, "bwrap", false)?, bubblewrap::arguments(plan)),
        Backend::Landlock | Backend::Bare { .. } => (INIT.into(), vec![INIT_ARGUMENT.into()]),
    };
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

/// Puts a program where a stand-in can reach it, and gives its path there.
fn stage_program(source: &OsStr, name: &str, folder: bool) -> Result<OsString> {
    let point = mount_point::make(Path::new(stage::PROGRAM), Path::new(name), folder, 0o755);
    point
        .and_then(|point| place_read_only(&clone_mount(CWD, source, true)?, &point))
        .step(format_args!("mount {}", source.display()))?;
    Ok(stage::path(&format!("{}/{name}", stage::PROGRAM)).into())
}

fn become_backend(
    plan: &Plan,
    stand_in: Option<BorrowedFd<'_>>,
    launcher: &Channel,
    mut command: Command,
) -> Result<Infallible> {
    let built_in = plan.backend == Backend::Landlock;
    let mut namespaces = CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET;
    // bwrap makes the others itself. runsc does too, but only for the sandbox and not for its control socket.
    if !matches!(plan.backend, Backend::Bubblewrap { .. }) {
        namespaces |= CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWCGROUP;
    }
    unshare(namespaces).namespace_step("create namespaces")?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC).step("separate mounts")?;
    if !plan.backend.is_gvisor() {
        blitz_sys::loopback_up().step("bring up loopback")?;
        // For the init's name server, which says so if it cannot start.
        let _ = std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    }
    if built_in {
        enter_root()?;
    } else {
        mount_proc("/proc")?;
        rustix::mount::mount_bind_recursive(".", stage::PATH).step("mount the stage")?;
    }
    std::env::set_current_dir("/").step("leave the stage")?;
    rustix::process::setsid().step("start a session")?;

    if let Some(namespace) = stand_in {
        let (uid, gid) = (Uid::from_raw(0), Gid::from_raw(0));
        setns(namespace, CloneFlags::CLONE_NEWUSER)
            .and_then(|()| setgroups(&[]))
            .and_then(|()| setresgid(gid, gid, gid))
            .and_then(|()| setresuid(uid, uid, uid))
            .step("give up root")?;
    } else if built_in {
        privileges::enter_user_namespace(plan.user)?;
    }
    if built_in {
        privileges::drop_capabilities()?;
    }
    // A change of ids clears this, so it comes after. Had the launcher died by now, the send below would fail.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("tie the sandbox to its launcher")?;
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    let listener = RenameListener::install().ok();
    let fds = Vec::from_iter(listener.as_ref().map(AsFd::as_fd));
    launcher.send(&Result::Ok(()), &fds).step("reach the launcher")?;
    Err(command.exec()).step(format_args!("execute {}", command.get_program().display()))
}

fn mount_proc(path: &str) -> Result {
    mount("proc", path, "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)
        .namespace_step("mount /proc")
}

/// What bwrap and runsc do for themselves.
fn enter_root() -> Result {
    nix::unistd::sethostname(HOSTNAME).step("set the host name")?;
    std::env::set_current_dir(stage::ROOT).step("enter the root")?;
    mount_proc("proc")?;
    devices().step("set up /dev")?;
    rustix::process::pivot_root(".", ".").step("change the root")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH).step("drop the host's root")?;
    let read_only = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    rustix::mount::mount_remount("/", read_only, "").step("make the root read-only")
}

fn devices() -> std::io::Result<()> {
    let dev = Path::new("dev");
    std::fs::create_dir_all(dev.join("pts"))?;
    for name in ["null", "zero", "full", "random", "urandom", "tty"] {
        mount_bind(Path::new("/dev").join(name), mount_point::make(dev, Path::new(name), false, 0)?)?;
    }
    let options = c"newinstance,ptmxmode=0666,mode=620";
    mount("devpts", dev.join("pts"), "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?;
    symlink("pts/ptmx", dev.join("ptmx"))?;
    symlink("/proc/self/fd", dev.join("fd"))?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), dev.join(name))?;
    }
    Ok(())
}
