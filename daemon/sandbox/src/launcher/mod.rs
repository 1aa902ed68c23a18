//! The launcher: one process per sandbox, which owns its namespaces and mounts.
//!
//! All it makes lives in those namespaces, so nothing is left on the host however it ends.

mod attach;
mod backend;
mod bare;
mod rename;
mod stage;

use std::os::fd::AsFd;
use std::process::ExitCode;

use blitz_bundles::Attachment;
use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use self::backend::Running;
use self::stage::Stage;
use crate::failure::{NamespaceStep, Result, Step};
use crate::messages::{Boot, Built};
use crate::{Channel, privileges};

pub fn main() -> ExitCode {
    let prepared = blitz_sys::close_inherited(None).and_then(|_| blitz_sys::reset_signals());
    let Ok(daemon) = prepared.and_then(|()| Channel::from_stdin()) else { return ExitCode::FAILURE };
    match launch(&daemon) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            let _ = daemon.send(&Result::<Built>::Err(failure), &[]);
            ExitCode::FAILURE
        }
    }
}

fn launch(daemon: &Channel) -> Result {
    let (boot, mut fds) = daemon.receive_with_fds::<Boot>().step("read the plan")?;
    let init_channel = fds.pop().ok_or("it was not sent").step("receive the init's channel")?;
    if boot.plan.backend.is_bare() {
        return bare::launch(daemon, &boot, init_channel);
    }
    // Root keeps its own privileges here, since only they can map a workspace to the stand-in.
    if boot.plan.stand_in.is_none() {
        privileges::enter_user_namespace(privileges::ROOT)?;
    }
    unshare(CloneFlags::CLONE_NEWNS).namespace_step("create a mount namespace")?;
    let mut stage = Stage::build(&boot)?;
    let running = Running::start(&boot.plan, &mut stage, init_channel)?;
    let built: Result<Built> = Ok(Built { renames_folders: running.renames.is_some() });
    if daemon.send(&built, &[stage.scratch.as_fd()]).is_ok() {
        serve(daemon, &mut stage, &running);
    }
    running.destroy();
    Ok(())
}

/// Returns when the daemon hangs up or the sandbox ends.
fn serve(daemon: &Channel, stage: &mut Stage, running: &Running) {
    loop {
        let mut watched = vec![PollFd::new(&running.process, PollFlags::IN), PollFd::new(daemon, PollFlags::IN)];
        watched.extend(running.renames.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN)));
        if retry_on_intr(|| poll(&mut watched, None)).is_err() || !watched[0].revents().is_empty() {
            return;
        }
        if !watched[1].revents().is_empty() {
            let Ok(attachment) = daemon.receive::<Attachment>() else { return };
            if daemon.send(&stage.attach(&attachment), &[]).is_err() {
                return;
            }
        } else if let Some(listener) = &running.renames {
            if !watched[2].revents().contains(PollFlags::IN) {
                return;
            }
            rename::serve_one(listener, stage.writable_overlay);
        }
    }
}
