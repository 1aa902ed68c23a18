//! Forking, and the state that a new program inherits.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use rustix::process::Pid;

use crate::checked;

/// Forks, and gives the child's id in the parent and `None` in the child. Fails in a process that has threads.
pub fn fork() -> io::Result<Option<Pid>> {
    // Does nothing in a single-threaded process, and fails in any other.
    unshare(CloneFlags::CLONE_THREAD)?;
    // SAFETY: this is the only thread, so the child inherits no lock that another thread holds.
    let pid = checked(unsafe { libc::fork() })?;
    Ok(Pid::from_raw(pid as i32))
}

/// Ends a forked child without running its parent's exit handlers.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` takes no pointer and does not return.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor above stderr but `keep`, which it gives. Call it first in `main`, before anything owns one.
pub fn close_inherited(keep: Option<i32>) -> io::Result<Option<OwnedFd>> {
    // SAFETY: this takes no pointer, and fails for a number that is not open.
    let kept = keep.filter(|number| unsafe { libc::fcntl(*number, libc::F_SETFD, libc::FD_CLOEXEC) } == 0);
    let listed = std::fs::read_dir("/proc/self/fd")?;
    let numbers: Vec<i32> = listed.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|number| *number > 2 && Some(*number) != kept) {
        // SAFETY: no object owns these numbers yet. The listing's own is closed already, which gives EBADF.
        unsafe { libc::close(number) };
    }
    // SAFETY: `fcntl` has shown it to be open, and no object owns it yet.
    Ok(kept.map(|number| unsafe { OwnedFd::from_raw_fd(number) }))
}

/// Makes `fd` descriptor `number` of the program that this process executes next.
///
/// Whatever had that number is replaced, so executing or exiting must follow with no use of other descriptors.
pub fn hand_down(fd: OwnedFd, number: i32) -> io::Result<()> {
    if fd.as_raw_fd() == number {
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::empty())?;
        let _ = fd.into_raw_fd();
        return Ok(());
    }
    // SAFETY: `fd` is open, and `number` is open afterwards, so an owner of it never holds a closed descriptor.
    checked(unsafe { libc::dup2(fd.as_raw_fd(), number) }).map(drop)
}

/// Unblocks every signal and restores its default action, since ignored and blocked signals outlive `exec`.
pub fn reset_signals() -> io::Result<()> {
    for each in Signal::iterator().filter(|each| !matches!(each, Signal::SIGKILL | Signal::SIGSTOP)) {
        // SAFETY: the default action runs no code of ours.
        unsafe { signal(each, SigHandler::SigDfl) }?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Drops descriptors that a stranger may have queued others on. Closing one of those can wait for as long as its maker
/// likes, unless a signal is pending, so a timer soon sends one. The process must have a single thread.
pub fn close_promptly<T>(descriptors: T) {
    extern "C" fn nothing(_: libc::c_int) {}
    let set_timer = |microseconds| {
        let interval = libc::timeval { tv_sec: 0, tv_usec: microseconds };
        let timer = libc::itimerval { it_interval: interval, it_value: interval };
        // SAFETY: it reads one `itimerval`, and is given no place to write the old one.
        unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) }
    };
    // SAFETY: the handler does nothing.
    let _ = unsafe { signal(Signal::SIGALRM, SigHandler::Handler(nothing)) };
    set_timer(200);
    drop(descriptors);
    set_timer(0);
}
