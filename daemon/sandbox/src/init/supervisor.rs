//! The init's loop: it reaps, serves the calls at which the script stops, answers DNS, and reports what is used.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use blitz_bundles::Plan;
use blitz_sys::{Change, Resume, resume, wait_any};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SIGCHLD, SIGKILL, SigSet, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use rustix::process::Pid;

use super::bare::{self, Guard};
use super::call::{Address, Call};
use super::exit;
use super::network::Network;
use super::stragglers::{Grace, LOOK_EVERY};
use super::usage::{self, Meter};
use crate::Channel;
use crate::failure::{Result, Step};
use crate::messages::{Ended, Report, Usage};

/// Between samples, unless taking one is so slow that it would use more than a fifth of a processor.
const SAMPLING: Duration = Duration::from_millis(40);

pub(super) struct Supervisor<'a> {
    pub plan: Plan,
    /// Set for a job that has no namespaces.
    pub guard: Option<Guard>,
    /// Whether the script's processes are traced, and stop at some calls.
    pub traces: bool,
    /// gVisor 20221219 rejects this flag, which `ls PATH` and `stat` pass. So it is cleared on the way.
    pub rejects_no_automount: bool,
    daemon: &'a Channel,
    network: Network<'a>,
    /// Whether the daemon is listening for reports.
    running: bool,
    child_changed: SignalFd,
    /// The traced threads that have been seen and not seen to end.
    threads: HashSet<i32>,
    meter: Meter,
}

impl<'a> Supervisor<'a> {
    pub fn new(plan: Plan, daemon: &'a Channel) -> Result<Self> {
        let signals = SigSet::from(SIGCHLD);
        let child_changed = signals
            .thread_block()
            .and_then(|()| SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK))
            .step("watch for children")?;
        let rejects_no_automount = rustix::fs::statat(CWD, "/", AtFlags::NO_AUTOMOUNT).err() == Some(Errno::INVAL);
        Ok(Self {
            guard: None,
            traces: plan.online || plan.backend.is_bare() || rejects_no_automount,
            rejects_no_automount,
            daemon,
            network: Network::new(&plan, daemon)?,
            running: false,
            child_changed,
            threads: HashSet::new(),
            meter: Meter::new(&plan)?,
            plan,
        })
    }

    /// Traces a process and all that descend from it. They die with the init.
    pub fn trace(child: Pid) -> io::Result<()> {
        let descendants = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
        let stops = Options::PTRACE_O_TRACESECCOMP | Options::PTRACE_O_EXITKILL;
        Ok(ptrace::seize(nix::unistd::Pid::from_raw(child.as_raw_pid()), descendants | stops)?)
    }

    /// Serves the children until `fd` can be read.
    pub fn serve_until(&mut self, fd: BorrowedFd<'_>) -> io::Result<()> {
        loop {
            let mut watched = [fd, self.child_changed.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[0].revents().is_empty() {
                return Ok(());
            }
            let _ = self.child_changed.read_signal();
            while let Ok(Some(change)) = wait_any(false) {
                self.serve(change, Resume::Run);
            }
        }
    }

    /// Returns once the script has ended and no other process is left.
    pub fn see_through(&mut self, script: Pid, outputs: &[OwnedFd; 2], memory_bytes: u64) -> Result<(Ended, Usage)> {
        self.running = true;
        let script = script.as_raw_pid();
        self.threads.insert(script);
        let mut next_sample = Instant::now() + SAMPLING;
        let (mut more, mut ended) = (false, None);
        let (status, usage) = 'script: loop {
            let pause = match ended {
                _ if more => Duration::ZERO,
                Some(_) => LOOK_EVERY,
                None => next_sample.saturating_duration_since(Instant::now()),
            };
            let sources = [self.child_changed.as_fd()].into_iter().chain(self.network.sockets());
            let mut watched: Vec<PollFd<'_>> = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let pause = Timespec::try_from(pause).ok();
            rustix::io::retry_on_intr(|| poll(&mut watched, pause.as_ref())).step("wait for the script")?;
            let ready: Vec<usize> = (1..watched.len()).filter(|index| !watched[*index].revents().is_empty()).collect();
            ready.into_iter().for_each(|index| self.network.serve(index - 1));

            let _ = self.child_changed.read_signal();
            self.guard.iter().for_each(Guard::answer_finished);
            // So many at most, or a flood of children would keep it from sampling.
            for _ in 0..64 {
                let changed = match (wait_any(false), &ended) {
                    (changed, Some((status, _))) if is_none_left(&changed) => {
                        break 'script (*status, self.meter.sample(&[], memory_bytes));
                    }
                    (changed, _) => changed.step("wait for the script")?,
                };
                more = changed.is_some();
                let Some(change @ Change { thread, status, cpu_ms, largest_bytes }) = changed else { break };
                if thread == script && status.stopped_signal().is_none() {
                    ended.get_or_insert((status, Grace::new()));
                }
                if let Some(status) = exit::of_last_thread(change) {
                    let rest = self.meter.sample(&[], memory_bytes);
                    break 'script (
                        status,
                        Usage {
                            cpu_ms: cpu_ms + rest.cpu_ms,
                            largest_bytes: largest_bytes.max(rest.largest_bytes),
                            ..rest
                        },
                    );
                }
                self.serve(change, if self.traces { Resume::Run } else { Resume::Detach });
            }
            if let Some((status, grace)) = &mut ended
                && grace.is_over(outputs, || self.processes())
            {
                break (*status, self.kill_the_rest(memory_bytes));
            }
            let began = Instant::now();
            if began >= next_sample || (self.guard.is_some() && self.threads.len() > self.plan.processes as usize) {
                let usage = self.sample(memory_bytes);
                self.daemon.send(&Report::Usage(usage), &[]).step("reach the daemon")?;
                next_sample = Instant::now() + SAMPLING.max(began.elapsed() * 4);
            }
        };
        self.network.finish();
        let signal = status.signal().map(Ended::Signaled);
        Ok((signal.unwrap_or(Ended::Exited(status.code().unwrap_or_default())), usage))
    }

    pub fn sample(&self, memory_bytes: u64) -> Usage {
        self.meter.sample(&self.processes(), memory_bytes)
    }

    fn processes(&self) -> Vec<i32> {
        match self.guard {
            Some(_) => {
                self.threads.iter().copied().filter(|thread| bare::process_of(*thread) == Some(*thread)).collect()
            }
            None => usage::all_processes(),
        }
    }

    /// Notes a process's end, or deals with its stop and lets it go on.
    pub fn serve(&mut self, change: Change, how: Resume) {
        let thread = change.thread;
        let Some(signal) = change.status.stopped_signal() else {
            self.threads.remove(&thread);
            return;
        };
        self.threads.insert(thread);
        let _ = match change.event() {
            libc::PTRACE_EVENT_SECCOMP => {
                if Call::of(thread).is_none_or(|call| self.decide(call)) {
                    resume(thread, how, 0)
                } else {
                    Ok(())
                }
            }
            libc::PTRACE_EVENT_STOP
                if (libc::SIGSTOP..=libc::SIGTTOU).contains(&signal) && !self.plan.backend.is_gvisor() =>
            {
                resume(thread, Resume::Listen, 0)
            }
            0 => resume(thread, how, signal),
            _ => resume(thread, how, 0),
        };
    }

    /// Says whether the thread may go on now.
    fn decide(&mut self, mut call: Call) -> bool {
        if let Some(guard) = &mut self.guard {
            return guard.decide(call, &mut self.network);
        }
        let flag = libc::AT_NO_AUTOMOUNT as u64;
        match call.number() {
            libc::SYS_statx => call.set_argument(2, call.argument(2) & !flag),
            libc::SYS_newfstatat => call.set_argument(3, call.argument(3) & !flag),
            libc::SYS_bind => self.network.may_serve |= matches!(call.address(), Ok(Address::Inet(_))),
            libc::SYS_listen => self.network.may_serve = true,
            // Left as it is, a connection reaches nothing outside.
            libc::SYS_connect if self.running => {
                if let Ok(Address::Inet(address)) = call.address()
                    && !self.network.is_own(address)
                    && let Err(error) = self.network.route(address).and_then(|relay| call.set_address(relay))
                {
                    call.answer(Err(error));
                }
            }
            _ => {}
        }
        true
    }

    fn kill_the_rest(&mut self, memory_bytes: u64) -> Usage {
        let (left, mut changed) = (self.sample(memory_bytes), wait_any(false));
        while !is_none_left(&changed) {
            self.threads.extend(changed.ok().flatten().map(|change| change.thread));
            let victims: Vec<i32> = match self.guard {
                Some(_) => self.threads.drain().filter_map(bare::process_of).collect(),
                // All others in this process namespace.
                None => vec![-1],
            };
            victims.into_iter().for_each(|pid| _ = kill(nix::unistd::Pid::from_raw(pid), SIGKILL));
            changed = wait_any(true);
        }
        let ended = self.meter.sample(&[], memory_bytes);
        Usage { cpu_ms: ended.cpu_ms, largest_bytes: ended.largest_bytes, ..left }
    }
}

/// Every process descends from the init or is traced by it, so having no children means that none is left.
fn is_none_left(changed: &io::Result<Option<Change>>) -> bool {
    changed.as_ref().err().and_then(Errno::from_io_error) == Some(Errno::CHILD)
}
