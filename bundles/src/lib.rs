//! What one sandbox shows its script, described once as a [`Plan`] and rendered for each backend.

pub mod bubblewrap;
pub mod gvisor;
pub mod landlock;
pub mod layout;
mod plan;
pub mod seccomp;

pub use plan::{Attachment, Backend, Entry, INODE_BYTES, Identity, Ids, MERGED_DIRECTORY, Plan, Source};
