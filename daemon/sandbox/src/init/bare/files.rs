//! The guard's part in calls on files.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::{Call, Guard};

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// A path that leads to what a descriptor of the init's refers to, even if that is a link.
pub(super) fn through(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

impl Guard {
    /// Opens what a thread means by a folder's descriptor and a path, if it may write that.
    pub(super) fn open_writable(&self, thread: i32, folder: i32, path: &Path, follow: bool) -> Result<OwnedFd> {
        let own = PathBuf::from(format!("/proc/{thread}"));
        let base = own.join(if folder == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{folder}") });
        let is_base = path.as_os_str().is_empty();
        let whole = match path.strip_prefix("/proc/self") {
            Ok(inner) => own.join(inner),
            _ if is_base => base,
            _ => base.join(path),
        };
        let last = if follow || is_base { OFlags::empty() } else { OFlags::NOFOLLOW };
        let fd = rustix::fs::open(whole, OFlags::PATH | OFlags::CLOEXEC | last, Mode::empty())?;
        let real = std::fs::read_link(through(&fd)).map_err(|_| Errno::NAMETOOLONG)?;
        if self.paths.writable.iter().any(|folder| real.starts_with(folder)) { Ok(fd) } else { Err(Errno::PERM) }
    }

    /// Sets a mode, an owner or times.
    #[allow(non_upper_case_globals)]
    pub(super) fn set_attribute(&self, call: &Call) -> Result<()> {
        use libc::*;
        let follows = |flags: usize| call.int(flags) & AT_SYMLINK_NOFOLLOW == 0;
        // The folder, where the path is, whether a link is followed, and where the values begin.
        let (folder, path, follow, first) = match call.number() {
            SYS_chmod | SYS_chown => (AT_FDCWD, Some(0), true, 1),
            SYS_lchown => (AT_FDCWD, Some(0), false, 1),
            SYS_fchmod | SYS_fchown => (call.int(0), None, true, 1),
            SYS_fchmodat => (call.int(0), Some(1), true, 2),
            SYS_fchownat => (call.int(0), Some(1), follows(4), 2),
            _ => (call.int(0), Some(1).filter(|_| call.argument(1) != 0), follows(3), 2),
        };
        let path = path.map(|index| call.path(index, self::PATH_MAX)).transpose()?.unwrap_or_default();
        let file = self.open_writable(call.thread, folder, &path, follow)?;
        match call.number() {
            // Only a mount could keep the host from honouring set-id bits.
            SYS_chmod | SYS_fchmod | SYS_fchmodat => {
                rustix::fs::chmod(through(&file), Mode::from_raw_mode(call.int(first) as u32 & 0o1777))
            }
            SYS_utimensat => rustix::fs::utimensat(CWD, through(&file), &new_times(call)?, AtFlags::empty()),
            _ => {
                let [uid, gid] =
                    [first, first + 1].map(|index| Some(call.int(index) as u32).filter(|id| *id != u32::MAX));
                rustix::fs::chownat(&file, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)
            }
        }
    }

    /// Semaphores, and so process pools, need `/dev/shm`. The host's is closed, so they get a private folder.
    pub(super) fn move_shared_memory(&self, call: &mut Call, paths: &[usize]) {
        for index in paths {
            if call.path(*index, 9).is_ok_and(|start| start.as_os_str() == "/dev/shm/")
                && let Some(name) = call.path(*index, PATH_MAX).unwrap_or_default().file_name()
            {
                let _ = call.substitute(*index, self.shared_memory.join(name).as_os_str().as_encoded_bytes());
            }
        }
    }
}

fn new_times(call: &Call) -> Result<Timestamps> {
    let now = [0, rustix::fs::UTIME_NOW].map(i64::to_ne_bytes).concat().repeat(2);
    let bytes = if call.argument(2) == 0 { now } else { call.read(2, 32)? };
    let number = |index: usize| i64::from_ne_bytes(bytes.as_chunks().0[index]);
    let [last_access, last_modification] = [0, 2].map(|at| Timespec { tv_sec: number(at), tv_nsec: number(at + 1) });
    Ok(Timestamps { last_access, last_modification })
}
