//! The two single-threaded programs inside `blitzd`, and the messages that the daemon exchanges with them.
//!
//! The [`launcher`] stays outside a sandbox: it makes its namespaces and mounts, and starts the backend. The
//! [`init`] is the first process inside: it starts the script and reports its end.

mod channel;
mod failure;
pub mod init;
pub mod launcher;
pub mod messages;
mod mount_point;
mod privileges;

pub use channel::Channel;
pub use failure::{Failure, SetupErrorKind};
