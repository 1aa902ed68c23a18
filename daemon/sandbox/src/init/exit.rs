//! Hearing of the script's end before gVisor frees its memory, which takes longer than a small script does.
//!
//! The script's first thread is traced for its exit alone. It stops there, and never executes again.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use blitz_sys::Change;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use super::call::Call;

/// For its other threads, which are dying with it.
const PATIENCE: Duration = Duration::from_millis(2);

/// If this fails, its end is heard of in the usual way.
pub(super) fn watch(script: i32) {
    let _ = ptrace::seize(Pid::from_raw(script), Options::PTRACE_O_TRACEEXIT);
}

/// Its status, if it has stopped at its exit and only the init is left beside it.
pub(super) fn of_last_thread(change: Change) -> Option<ExitStatus> {
    if change.event() != libc::PTRACE_EVENT_EXIT || Call::of(change.thread)?.number() != libc::SYS_exit_group {
        return None;
    }
    let began = Instant::now();
    // gVisor counts all threads of the sandbox at one instant, so a chain of forks cannot slip by.
    while rustix::system::sysinfo().procs != 2 {
        if began.elapsed() > PATIENCE {
            return None;
        }
        std::thread::sleep(PATIENCE / 20);
    }
    ptrace::getevent(Pid::from_raw(change.thread)).ok().map(|status| ExitStatus::from_raw(status as i32))
}
