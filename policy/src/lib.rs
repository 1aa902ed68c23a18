//! Skill definitions, settings, and the decisions made from them. Nothing here opens a file, socket or process.

mod blocked;
pub mod evals;
mod flagged;
mod hash;
pub mod imports;
mod judge;
pub mod limits;
mod nearest;
pub mod packages;
mod refusal;
pub mod registry;
pub mod settings;
pub mod skill;
mod tier;
mod toml_file;
pub mod version;

pub use blocked::Blocked;
pub use flagged::{flagged, is_git};
pub use hash::{Digest, Hasher, Manifest, ManifestEntry};
pub use judge::{
    Ask, Concern, Grant, HostPattern, Network, Options, Standing, Subject, Writes, canonical_host, is_public, judge,
    judge_content,
};
pub use nearest::{did_you_mean, nearest};
pub use refusal::{Reason, Refusal};
pub use tier::Tier;
