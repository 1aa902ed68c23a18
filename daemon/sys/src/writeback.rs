//! Starting the writeback of a file without waiting for the device.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::checked;

/// Submits every dirty page of `file` for writing, which write-protects it in all shared mappings.
pub fn start_writeback(file: BorrowedFd<'_>) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes only integers.
    checked(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) }).map(drop)
}
