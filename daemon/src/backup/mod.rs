//! `blitz backup` and `blitz restore`. A backup has the database, the held changes and the objects that it refers to.

mod archive;
mod create;
mod install;
mod restore;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use blitz_policy::version::Frozen;
pub use create::create_backup;
pub use restore::restore;

use crate::files::copy_hashed;
use crate::skills::Snapshots;

/// Both are relative to `$BLITZ_HOME/state`, and to the root of a backup.
const CHANGES_DIRECTORY: &str = "changes";
const OBJECTS_DIRECTORY: &str = "store/objects";

fn list_version_objects(versions: &[Frozen]) -> BTreeSet<String> {
    let downloads = versions.iter().flat_map(|version| version.downloads.iter().copied());
    Snapshots::list_object_names(versions.iter().flat_map(|version| version.files.values()), downloads)
}

/// Whether the object `name` in `directory` exists, and has the hash that its name starts with.
fn is_object_intact(directory: &Path, name: &str) -> bool {
    let hashed = File::open(directory.join(name)).and_then(|file| copy_hashed(file, io::sink()));
    hashed.is_ok_and(|(sha256, _)| name.starts_with(&sha256.to_string()))
}

/// Returns false if `source` does not exist.
fn copy_if_present(source: &Path, target: &Path) -> io::Result<bool> {
    match fs::copy(source, target) {
        Err(error) if error.kind() == ErrorKind::NotFound && !source.exists() => Ok(false),
        copied => copied.map(|_| true),
    }
}

/// The same by a hard link, where the filesystem allows one.
fn link_if_present(source: &Path, target: &Path) -> io::Result<bool> {
    match fs::hard_link(source, target) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => copy_if_present(source, target),
        linked => linked.map(|()| true),
    }
}

/// Empty if `directory` does not exist.
fn list_file_names(directory: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect(),
    }
}

/// Creates `directory` with the subdirectories of a backup.
fn create_staging_directory(directory: &Path) -> io::Result<()> {
    [CHANGES_DIRECTORY, OBJECTS_DIRECTORY].iter().try_for_each(|name| fs::create_dir_all(directory.join(name)))
}
