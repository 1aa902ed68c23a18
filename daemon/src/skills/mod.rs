//! Skills on disk: finding them, hashing them, copying them for a run, and telling the user about them.

mod audience;
pub mod author;
mod blocked;
mod catalog;
mod choice;
pub mod describe;
mod fingerprints;
mod folder;
mod listing;
pub mod missing;
mod objects;
mod remote;
pub mod review;
pub mod schema;
mod shelf;
mod snapshot;

use std::path::Path;
use std::sync::Arc;

pub use audience::Audience;
pub use blocked::Unblocked;
pub use catalog::{Catalog, Found, Source};
pub use choice::{Chosen, Wanted, choose};
pub use folder::{Folders, Loaded, MAX_BYTES, MAX_FILES};
pub use objects::mode;
pub use shelf::Shelf;
pub use snapshot::{Snapshot, Snapshots};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::Result;

/// The skill that a name, a folder or `NAME@VERSION` stands for, and any of the project's that it takes precedence over.
pub fn open(daemon: &Daemon, caller: &Caller, wanted: &Path) -> Result<(Found, Arc<Loaded>, Vec<Found>)> {
    if let Some(record) = crate::versions::meant_by(daemon, caller, &wanted.to_string_lossy())? {
        let loaded = daemon.versions.load(daemon, &record)?;
        return Ok((Found { name: record.name, path: record.folder, source: Source::Version }, loaded, Vec::new()));
    }
    let (found, others) = daemon.catalog.resolve(daemon, caller, wanted)?;
    daemon.folders.load(&found.path).map(|loaded| (found, loaded, others))
}
