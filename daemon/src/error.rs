//! Turning what goes wrong into errors that a user can act on.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use blitz_policy::{Reason, Refusal};
pub use blitz_wire::{Code, Error};

pub type Result<T = ()> = std::result::Result<T, Error>;

pub fn refused(Refusal { reason, message, hint }: Refusal) -> Error {
    let code = match reason {
        Reason::Policy => Code::PolicyDenied,
        Reason::InvalidSkill => Code::InvalidSkill,
        Reason::InvalidSettings => Code::InvalidSettings,
        Reason::InvalidInput => Code::InvalidInput,
        Reason::ScriptNotFound => Code::ScriptNotFound,
        Reason::Unsupported => Code::Unsupported,
    };
    code.error(message, hint)
}

pub trait Doing<T> {
    /// Says what was being done. It completes "could not …".
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error: io::Error = error.into();
            let hint = match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "Free some disk space, and try again.",
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => "Check who may read and write it.",
                ErrorKind::NotFound | ErrorKind::NotADirectory => "Check the path.",
                ErrorKind::InvalidFilename => "Paths are limited to 4,095 bytes.",
                _ => "Try again. `blitz doctor` checks the set-up.",
            };
            Code::Io.error(format!("could not {action}: {error}"), hint)
        })
    }
}
