//! `blitz fleet` and `blitz worker`: jobs, their files and their results, carried by NATS JetStream.
//!
//! Daemons pack, check and run everything. This crate only moves it, and sees that each job gets one result.

mod address;
mod batch;
mod broker;
mod durability;
mod lines;
mod messages;
mod objects;
mod queue;
mod streams;
mod submit;
mod worker;

pub use address::Address;
pub use batch::{Batch, JobState, Summary};
pub use broker::Broker;
pub use lines::{Line, parse_lines};
pub use messages::WorkerView;
pub use streams::Storage;
pub use submit::{Submission, submit};
pub use worker::{WorkerOptions, work};

use blitz::{Code, Error};

fn io_failed(action: &str) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Code::Io.error(format!("could not {action}: {error}"), "Check the free space in $TMPDIR.")
}

/// A place for a large parcel's objects, on their way between a daemon and the broker. Most parcels never need it made.
struct Spool(std::path::PathBuf);

impl Spool {
    /// Nobody can guess its name, and so make it first.
    fn within(folder: &std::path::Path, prefix: &str) -> Self {
        Self(folder.join(format!("{prefix}{}", uuid::Uuid::new_v4().simple())))
    }

    fn new() -> Self {
        Self::within(&std::env::temp_dir(), "blitz-fleet-")
    }

    fn make(&self) -> blitz::Result<()> {
        std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
            .create(&self.0)
            .map_err(io_failed("make a folder"))
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// Whether the broker, the daemon or its machine is at fault, so that the same request may work later.
fn may_pass(error: &blitz::Error) -> bool {
    use Code::*;
    matches!(error.code, BrokerUnavailable | DaemonUnavailable | VersionMismatch | InvalidSettings | Io | Busy)
}
