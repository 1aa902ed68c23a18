//! A set-up step that went wrong. There is no going on with less protection.

use std::fmt::{self, Display};
use std::io;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetupErrorKind {
    /// The host denied creating a namespace, mapping ids or mounting `/proc`. Only this kind selects Landlock
    /// without namespaces.
    NamespacesUnavailable,
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: SetupErrorKind,
    /// Completes "could not …".
    pub step: String,
    pub cause: String,
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "could not {}: {}", self.step, self.cause)
    }
}

impl std::error::Error for Failure {}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

pub(crate) trait Step<T> {
    /// Names the step that this result is the outcome of.
    fn step(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> Step<T> for std::result::Result<T, E> {
    fn step(self, step: impl Display) -> Result<T> {
        self.map_err(|cause| Failure { kind: SetupErrorKind::Other, step: step.to_string(), cause: cause.to_string() })
    }
}

pub(crate) trait NamespaceStep<T> {
    /// Like [`Step::step`], for a call that fails on a host that denies namespaces.
    fn namespace_step(self, step: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> NamespaceStep<T> for std::result::Result<T, E> {
    fn namespace_step(self, step: &str) -> Result<T> {
        use libc::{EACCES, EINVAL, ENOSPC, ENOSYS, EPERM, EROFS, EUSERS};
        self.map_err(Into::into).map_err(|cause: io::Error| {
            // ENOSPC is the result of a `user.max_*_namespaces` limit, and EINVAL of a kernel built without them.
            let kind = match cause.raw_os_error() {
                Some(EPERM | EACCES | EROFS | EINVAL | ENOSYS | ENOSPC | EUSERS) => {
                    SetupErrorKind::NamespacesUnavailable
                }
                _ => SetupErrorKind::Other,
            };
            Failure { kind, step: step.into(), cause: cause.to_string() }
        })
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn only_a_denied_namespace_call_has_kind_namespaces_unavailable() {
        let step = "create a user namespace";
        let get_kind = |result: Result| result.unwrap_err().kind;
        assert_eq!(get_kind(Err(Errno::PERM).namespace_step(step)), SetupErrorKind::NamespacesUnavailable);
        assert_eq!(get_kind(Err(Errno::NOMEM).namespace_step(step)), SetupErrorKind::Other);
        assert_eq!(get_kind(Err(Errno::PERM).step(step)), SetupErrorKind::Other);
    }
}
