//! Safe wrappers for the few system calls that no library offers safely. All `unsafe` of the project is here.
#![allow(unsafe_code)]

mod calls;
mod mount;
mod net;
mod notify;
mod process;
mod trace;
mod wait;
mod writeback;

pub use calls::call_loop;
pub use mount::{MountAttributes, set_mount_attributes};
pub use net::{loopback_up, peer_groups};
pub use notify::{Rename, RenameListener};
pub use process::{close_inherited, close_promptly, exit_now, fork, hand_down, reset_signals};
pub use trace::{Resume, resume};
pub use wait::{Change, wait_any};
pub use writeback::start_writeback;

/// Turns the C convention of "-1 and errno" into a `Result`.
fn checked(result: impl Into<i64>) -> std::io::Result<i64> {
    match result.into() {
        -1 => Err(std::io::Error::last_os_error()),
        value => Ok(value),
    }
}
