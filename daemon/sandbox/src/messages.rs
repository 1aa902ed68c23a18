//! What the daemon says to the launcher and the init, in the order in which it is said.
//!
//! | To | Message | Descriptors | Reply |
//! |---|---|---|---|
//! | launcher | [`Boot`] | the init's channel | `Result<Built, Failure>`, with the scratch folder |
//! | init | `Plan`, and perhaps [`Imaging`] | stdin, stdout, stderr, that image | `Result<Prepared, Failure>`, once the interpreter waits |
//! | launcher | `Attachment`, repeated | | `Result<Attached, Failure>` |
//! | init | [`Job`] | | [`Report`]s, some of which want an answer |
//!
//! The launcher destroys the sandbox when its channel ends.

use std::ffi::OsString;

use blitz_bundles::Plan;
use serde::{Deserialize, Serialize};

use crate::Failure;

#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub plan: Plan,
    /// An empty folder for the launcher's tmpfs to cover.
    pub stage: OsString,
    /// A folder to make on disk: for scratch space where tmpfs cannot carry an overlay (before Linux 6.6), and for
    /// the whole stage where there are no namespaces.
    pub disk: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct Built {
    /// Whether a folder in an overlay can be renamed. If not, a writable view has to be a copy.
    pub renames_folders: bool,
}

/// What to do with an image of the interpreter after its imports.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Imaging {
    /// The sandbox can then take no job.
    Capture,
    /// If that fails, the imports are done as usual.
    Restore,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Prepared {
    /// How many import statements the interpreter has executed.
    pub imported: usize,
    /// The files of the modules that it has loaded. Empty if it was restored from an image.
    pub source_files: Vec<OsString>,
    /// Whether the image was captured or restored, or why not.
    pub imaged: Option<Result<(), String>>,
}

#[derive(Serialize, Deserialize)]
pub enum Attached {
    /// In place.
    Done,
    /// Within the init's reach. The job must ask for it to be bound.
    Late(LateMount),
    /// This filesystem cannot be shown that way, for the given reason. Nothing was mounted.
    Unsupported(String),
}

#[derive(Serialize, Deserialize)]
pub struct LateMount {
    pub source: OsString,
    pub target: OsString,
    pub folder: bool,
    pub writable: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub mounts: Vec<LateMount>,
    pub command: Command,
    /// Whether the interpreter that waits, if there is one, may be given the instructions in place of the command.
    pub may_wait: bool,
    /// Above this, memory is measured with care.
    pub memory_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<OsString>,
    /// Added to the plan's.
    pub env: Vec<(OsString, OsString)>,
    pub cwd: OsString,
    pub umask: u32,
    /// Send stderr down stdout's pipe, which keeps their order.
    pub merge_output: bool,
    /// Offered on descriptor 3, as to an interpreter that waited.
    pub instructions: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ended {
    Exited(i32),
    Signaled(i32),
    /// The program could not be executed. This is the errno.
    NotStarted(i32),
}

/// What the init says while a job runs.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// May the script look up this name? The answer is a `bool`.
    Lookup(String),
    /// May it connect there? The answer is a `bool`.
    Check(Destination),
    /// It has connected. The socket comes along or, since none can leave gVisor, a `()` answers with one.
    Open(Destination),
    Usage(Usage),
    /// The last. No other process is left.
    Ended(Result<Ended, Failure>, Usage),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    /// A name or an address.
    pub host: String,
    pub port: u16,
}

/// What the script's processes take together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_ms: u64,
    /// Now, with files that live in memory.
    pub memory_bytes: u64,
    /// The most that any one process which has ended ever held.
    pub largest_bytes: u64,
    /// At the end, those that were left and have been killed.
    pub tasks: u32,
    /// In the private folders.
    pub disk_bytes: u64,
    pub disk_full: bool,
}
