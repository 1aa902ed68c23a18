//! The one shape of every failure.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// The command or setting that fixes it.
    pub hint: String,
}

/// The body of an HTTP error.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: Error,
}

/// Codes are stable. New ones may be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum Code {
    InvalidInput,
    InvalidSkill,
    InvalidSettings,
    TooLarge,
    NotFound,
    SkillNotFound,
    ScriptNotFound,
    ProgramNotFound,
    MissingPackages,
    InstallFailed,
    PolicyDenied,
    NeedsApproval,
    ApprovalDenied,
    Unsupported,
    NoSandbox,
    SandboxFailed,
    DownloadFailed,
    TimedOut,
    OutOfMemory,
    LimitExceeded,
    Busy,
    Cancelled,
    Conflict,
    Expired,
    Corrupt,
    Io,
    VersionMismatch,
    DaemonUnavailable,
    OtherHome,
    GateFailed,
    BadSignature,
    BrokerUnavailable,
    BlockedFileExposed,
    // A code from a later version.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

impl Code {
    pub fn error(self, message: impl Into<String>, hint: impl Into<String>) -> Error {
        Error { code: self, message: message.into(), hint: hint.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
