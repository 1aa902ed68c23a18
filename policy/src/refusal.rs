//! Why something may not run.

/// A refusal says what is wrong, and the one thing that would put it right.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
    pub hint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Policy,
    InvalidSkill,
    InvalidSettings,
    InvalidInput,
    ScriptNotFound,
    Unsupported,
}

impl Reason {
    pub fn refuse(self, message: impl Into<String>, hint: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: message.into(), hint: hint.into() }
    }
}
