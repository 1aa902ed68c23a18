//! Confining a script that has no namespaces.
//!
//! Landlock decides what it may open. For what Landlock leaves open (attributes, sockets, other processes) the
//! script stops, and the guard here decides. A call whose arguments lie in the script's memory is carried out on a
//! copy of them and never passed on, since another thread could change them after the check.

mod files;
mod relocate;
mod sockets;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, channel};

use blitz_bundles::landlock::Paths;
use blitz_bundles::layout::{BARE_SHM, OWN};
use blitz_bundles::{Backend, Entry, Plan, seccomp};
use blitz_sys::{Resume, resume};
use nix::sys::signal::{SIGCHLD, kill};
use nix::unistd::{Pid, getpgid};
use rustix::io::Errno;

use super::call::Call;
use super::network::Network;
use super::workers::Workers;
use crate::failure::{Result, Step};
use crate::messages::Job;
use crate::mount_point::beneath;

pub(super) struct Guard {
    abi: u8,
    paths: Paths,
    shared_memory: PathBuf,
    listening: sockets::Listening,
    workers: Workers,
    /// Calls that a worker has carried out, and whose threads are still stopped.
    answers: (Sender<Answer>, Receiver<Answer>),
}

type Answer = (Call, rustix::io::Result<()>);

/// The process that a thread belongs to, if it is one of the script's.
pub(super) fn process_of(thread: i32) -> Option<i32> {
    let status = std::fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name: &str| status.lines().rev().find_map(|line| line.strip_prefix(name)?.trim().parse::<i32>().ok());
    field("Tgid:").filter(|_| field("TracerPid:") == Some(std::process::id() as i32))
}

impl Guard {
    /// The launcher has laid out the sandbox's own paths beneath the working folder. The job is pointed there.
    pub fn new(plan: &mut Plan, job: &mut Job) -> Result<Self> {
        let root = std::env::current_dir().step("find the sandbox's folder")?;
        if plan.online {
            sockets::check_available()?;
        }
        let mut paths = Paths { readable: vec![root.clone(), "/proc".into()], writable: Vec::new() };
        let hidden = plan.entries.iter().filter(|entry| matches!(entry, Entry::Hidden { .. }));
        let hidden: Vec<&Path> = hidden.map(Entry::target).collect();
        let mut moved = vec![PathBuf::from(OWN)];
        for entry in &plan.entries {
            match entry {
                Entry::Host { source, target, .. } => {
                    paths.allow_except(Path::new(source), &hidden);
                    moved.extend((source != target).then(|| target.into()));
                }
                Entry::Private { target } => {
                    paths.writable.push(beneath(&root, Path::new(target)));
                    moved.push(target.into());
                }
                _ => {}
            }
        }
        for mount in &job.mounts {
            let real = std::fs::canonicalize(&mount.source).step(format_args!("find {}", mount.target.display()))?;
            if mount.writable { &mut paths.writable } else { &mut paths.readable }.push(real);
            moved.push(mount.target.clone().into());
        }
        relocate::job(plan, job, &root, &moved);
        let abi = if let Backend::Bare { abi } = plan.backend { abi } else { u8::MAX };
        Ok(Self {
            abi,
            paths,
            shared_memory: beneath(&root, Path::new(BARE_SHM)),
            listening: Default::default(),
            workers: Workers::default(),
            answers: channel(),
        })
    }

    /// In the script's process.
    pub fn confine(&self) -> Result {
        self.paths.restrict(self.abi).step("apply the Landlock ruleset")?;
        super::child::apply(seccomp::bare_filters())
    }

    /// Says whether the thread may go on now. Otherwise [`Self::answer_finished`] lets it, after a SIGCHLD.
    pub fn decide(&mut self, mut call: Call, network: &mut Network<'_>) -> bool {
        if call.number() != libc::SYS_connect {
            self.decide_at_once(call);
            return true;
        }
        let outcome = match self.connect(&call, network) {
            Ok(Some(dial)) => {
                let (answers, call) = (self.answers.0.clone(), call.clone());
                let started = self.workers.run(move || {
                    let _ = answers.send((call, dial.connect()));
                    let _ = kill(Pid::this(), SIGCHLD);
                });
                if started.is_ok() {
                    return false;
                }
                Err(Errno::AGAIN)
            }
            outcome => outcome.map(drop),
        };
        call.answer(outcome);
        true
    }

    pub fn answer_finished(&self) {
        for (mut call, outcome) in self.answers.1.try_iter() {
            call.answer(outcome);
            let _ = resume(call.thread, Resume::Run, 0);
        }
    }

    #[allow(non_upper_case_globals)]
    fn decide_at_once(&mut self, mut call: Call) {
        use libc::*;
        let is_own = |thread: i32| process_of(thread).is_some();
        let target = call.int(0);
        let outcome = match call.number() {
            SYS_openat => return self.move_shared_memory(&mut call, &[1]),
            SYS_unlink => return self.move_shared_memory(&mut call, &[0]),
            SYS_link => return self.move_shared_memory(&mut call, &[0, 1]),
            SYS_bind => return sockets::keep_to_loopback(&mut call),
            SYS_listen => self.listen(&call),

            SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_chown | SYS_lchown | SYS_fchown | SYS_fchownat
            | SYS_utimensat => self.set_attribute(&call),
            SYS_setpriority if target == PRIO_PROCESS as i32 && (call.int(1) == 0 || is_own(call.int(1))) => return,
            SYS_setpriority => Err(Errno::PERM),
            // The script leads its own session, so each of its process groups holds only its own processes.
            SYS_kill if target == 0 || (target < -1 && is_own_group(target.wrapping_neg())) => return,
            _ if target > 0 && is_own(target) => return,
            _ => Err(Errno::SRCH),
        };
        call.answer(outcome);
    }
}

fn is_own_group(group: i32) -> bool {
    let is_member = |pid: &i32| getpgid(Some(Pid::from_raw(*pid))) == Ok(Pid::from_raw(group));
    let member = Some(group).filter(is_member).or_else(|| super::usage::all_processes().into_iter().find(is_member));
    member.and_then(process_of).is_some()
}
