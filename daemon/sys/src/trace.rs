//! Resuming a traced process. nix cannot pass on a real-time signal, which glibc's threads depend on.

use std::io;

use crate::checked;

#[derive(Clone, Copy)]
pub enum Resume {
    Run = libc::PTRACE_CONT as isize,
    /// It stays stopped, as after SIGSTOP, and can be continued by a signal.
    Listen = libc::PTRACE_LISTEN as isize,
    Detach = libc::PTRACE_DETACH as isize,
}

/// `signal` is delivered unless it is 0.
pub fn resume(pid: i32, how: Resume, signal: i32) -> io::Result<()> {
    // SAFETY: none of these requests reads or writes this process's memory.
    checked(unsafe { libc::ptrace(how as _, pid, 0usize, signal as usize) }).map(drop)
}
