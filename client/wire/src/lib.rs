//! What blitzd and its clients say to each other, and where they meet.

mod backup;
mod changes;
mod envs;
mod error;
pub mod frame;
mod home;
mod jobs;
mod object;
pub mod recent;
mod records;
mod registries;
mod run;
pub mod seen;
mod skills;
mod text;
mod versions;

pub use backup::{Backup, BackupRequest, RestoreSource, Restored};
pub use changes::{Applied, ApplyRequest, Change, ChangeKind, ChangeStat, ChangesState, LeftOut, Preview, UndoRequest};
pub use envs::{EnvRequest, EnvView, Refreshed};
pub use error::{Code, Error, ErrorBody};
pub use home::{Home, SYSTEM_SOCKET, with_socket_address};
pub use jobs::{Contents, Delivery, JobOrigin, Parcel, ReceiveRequest, ShipRequest, Shipped};
pub use object::Object;
pub use records::{
    AuditRecord, AuditReport, BackendReport, DaemonStatus, Doctor, Health, PoolStatus, RunLogs, RunRecord,
};
pub use registries::{
    InstallRequest, InstallState, Installed, Offered, PackRequest, Packed, Registry, RegistryRequest, SearchResult,
};
pub use run::{Approval, AskRequest, Connection, Context, Question, RunRequest, RunResult, Status, Usage};
pub use skills::{Finding, NewSkill, Review, ScriptView, SkillRequest, SkillView, Trusted};
pub use text::{OsText, spelled, visible, whole_characters};
pub use versions::{CaseResult, Evidence, Pin, Playbook, Release, Signature, Version, VersionRequest, VersionStatus};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A request that names its client's version in this header is served only by a daemon of that version.
pub const VERSION_HEADER: &str = "blitz-version";

/// A request that names a `$BLITZ_HOME` in this header, percent-encoded, is served only by that home's daemon.
pub const HOME_HEADER: &str = "blitz-home";
/// The most that the JSON of one request may take.
pub const MAX_REQUEST_BYTES: usize = 16 << 20;

/// The exit status of a `blitzd` that finds another one serving its home.
pub const EXIT_ALREADY_RUNNING: u8 = 3;

/// Every version serves this route to every other, so that a client can replace an idle daemon.
pub const STOP_ROUTE: &str = "/v1/daemon/stop";
