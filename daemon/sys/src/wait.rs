//! Waiting for children and traced threads.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use crate::checked;

/// A thread has stopped or ended.
#[derive(Clone, Copy)]
pub struct Change {
    pub thread: i32,
    pub status: ExitStatus,
    /// Both are of its process so far, with the children that it has reaped.
    pub cpu_ms: u64,
    pub largest_bytes: u64,
}

impl Change {
    /// The `PTRACE_EVENT_` of a stop, or 0.
    pub fn event(&self) -> i32 {
        self.status.into_raw() >> 16
    }
}

/// `None` if nothing has changed and it may not block. Having no children is an error.
pub fn wait_any(block: bool) -> io::Result<Option<Change>> {
    let flags = libc::__WALL | if block { 0 } else { libc::WNOHANG };
    // SAFETY: `rusage` holds only numbers.
    let (mut status, mut usage): (i32, libc::rusage) = (0, unsafe { std::mem::zeroed() });
    // SAFETY: it writes one of each.
    let thread = checked(unsafe { libc::wait4(-1, &mut status, flags, &mut usage) })? as i32;
    let milliseconds = |time: libc::timeval| (time.tv_sec * 1000 + time.tv_usec / 1000) as u64;
    Ok((thread != 0).then(|| Change {
        thread,
        status: ExitStatus::from_raw(status),
        cpu_ms: milliseconds(usage.ru_utime) + milliseconds(usage.ru_stime),
        largest_bytes: (usage.ru_maxrss as u64) << 10,
    }))
}
