//! Seccomp notifications for the rename calls, which seccompiler cannot express.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

use crate::checked;

#[cfg(target_arch = "x86_64")]
const PLAIN_RENAME: libc::c_long = libc::SYS_rename;
#[cfg(not(target_arch = "x86_64"))]
const PLAIN_RENAME: libc::c_long = libc::SYS_renameat;

/// Hears of each rename by a process and its descendants, before the kernel carries it out.
pub struct RenameListener(OwnedFd);

/// A rename that waits for [`RenameListener::resume`].
pub struct Rename {
    id: u64,
    /// The calling thread.
    pub thread: u32,
    /// What moves, as a folder descriptor and the address of a path, both in the caller. An exchange has two.
    pub moved: Vec<(i32, u64)>,
}

impl RenameListener {
    /// Starts listening to the calling thread, which must have set `no_new_privs`.
    ///
    /// The kernel allows one listener per process. Asking for another answers EINVAL in place of EBUSY, which
    /// gVisor takes as a kernel without the feature, and works around.
    pub fn install() -> io::Result<Self> {
        let step = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
        let load = |offset: u32| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
        let equal = |call: libc::c_long, jt: u8, jf: u8| step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, jt, jf);
        let answer = |action: u32| step(BPF_RET | BPF_K, action, 0, 0);
        let mut steps = [
            load(0),
            equal(PLAIN_RENAME, 7, 0),
            equal(libc::SYS_renameat, 6, 0),
            equal(libc::SYS_renameat2, 5, 0),
            equal(libc::SYS_seccomp, 0, 3),
            load(24), // the second argument: flags
            step(BPF_JMP | BPF_JSET | BPF_K, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32, 0, 1),
            answer(libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32),
            answer(libc::SECCOMP_RET_ALLOW),
            answer(libc::SECCOMP_RET_USER_NOTIF),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: `program` describes `steps`, and both outlive the call.
        let fd = checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })?;
        // SAFETY: the call returned a new descriptor that nothing else owns.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    pub fn receive(&self) -> io::Result<Rename> {
        // SAFETY: `seccomp_notif` holds only integers, and the kernel wants it zeroed.
        let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request writes one `seccomp_notif`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) })?;
        let (call, args) = (libc::c_long::from(notice.data.nr), notice.data.args);
        let moved = if call == libc::SYS_renameat2 && args[4] & u64::from(libc::RENAME_EXCHANGE) != 0 {
            vec![(args[0] as i32, args[1]), (args[2] as i32, args[3])]
        } else if call == libc::SYS_renameat2 || call == libc::SYS_renameat {
            vec![(args[0] as i32, args[1])]
        } else {
            vec![(libc::AT_FDCWD, args[0])]
        };
        Ok(Rename { id: notice.id, thread: notice.pid, moved })
    }

    /// Fails with ENOENT once the caller has been killed or interrupted. From then on `rename.thread` may identify
    /// another thread, and the addresses in `rename.moved` may hold other data.
    pub fn check_pending(&self, rename: &Rename) -> io::Result<()> {
        // SAFETY: this request reads one `u64`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &rename.id) }).map(drop)
    }

    /// Makes the caller's descriptor `number` refer to what `new` does.
    pub fn replace_fd(&self, rename: &Rename, number: u32, new: BorrowedFd<'_>) -> io::Result<()> {
        let request = libc::seccomp_notif_addfd {
            id: rename.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: new.as_raw_fd() as u32,
            newfd: number,
            newfd_flags: libc::O_CLOEXEC as u32,
        };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }).map(drop)
    }

    /// Lets the kernel go on with the rename, under its usual checks.
    pub fn resume(&self, rename: Rename) -> io::Result<()> {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut reply = libc::seccomp_notif_resp { id: rename.id, val: 0, error: 0, flags };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &mut reply) }).map(drop)
    }
}

impl From<OwnedFd> for RenameListener {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for RenameListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_notification_is_invalid_after_its_caller_is_killed() {
        // The filter applies to the installing thread and its children only.
        let spawn_caller = || {
            rustix::thread::set_no_new_privs(true).unwrap();
            let listener = RenameListener::install().unwrap();
            (listener, Command::new("mv").args(["/nonexistent/source", "/nonexistent/target"]).spawn().unwrap())
        };
        let (listener, mut caller) = std::thread::spawn(spawn_caller).join().unwrap();
        let rename = listener.receive().unwrap();
        listener.check_pending(&rename).unwrap();
        caller.kill().unwrap();
        caller.wait().unwrap();
        assert_eq!(listener.check_pending(&rename).unwrap_err().raw_os_error(), Some(libc::ENOENT));
    }
}
