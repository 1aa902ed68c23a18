//! `mount_setattr(2)`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::checked;

/// What to change on a mount and all mounts beneath it. Set-id bits and devices are always disabled.
#[derive(Clone, Copy, Default)]
pub struct MountAttributes<'a> {
    pub read_only: bool,
    /// The user namespace through which the mount shows owners. The mount must still be detached.
    pub owners: Option<BorrowedFd<'a>>,
}

pub fn set_mount_attributes(mount: BorrowedFd<'_>, attributes: MountAttributes<'_>) -> io::Result<()> {
    let flag = |wanted: bool, bit: u64| if wanted { bit } else { 0 };
    let request = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NOSUID
            | libc::MOUNT_ATTR_NODEV
            | flag(attributes.read_only, libc::MOUNT_ATTR_RDONLY)
            | flag(attributes.owners.is_some(), libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: 0,
        userns_fd: attributes.owners.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path is a C string, and the kernel reads the given number of bytes from a live `request`.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr(), flags, &request, size_of_val(&request))
    })
    .map(drop)
}
