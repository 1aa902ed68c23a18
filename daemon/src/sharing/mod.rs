//! Skills that come from, and go to, other people: registries, git repositories and archives.

mod archive;
mod git;
pub mod install;
mod installer;
pub mod pack;
mod receipt;
pub mod registries;
mod unpack;

pub use receipt::Receipt;
