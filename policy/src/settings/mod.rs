//! The settings files, and the one policy that follows from them.

mod daemon;
mod file;
mod merge;
mod values;

pub use daemon::{Daemon, Service, View};
pub use file::{SettingsFile, SkillGrant};
pub use merge::{Layers, Limits, PackageRules, Policy};
pub use values::{Sandbox, SandboxChoice, Size};
