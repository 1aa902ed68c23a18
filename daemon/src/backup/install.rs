//! Putting a staged state in place. Every step but the last only adds, and the last is one rename of the database.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{CHANGES_DIRECTORY, OBJECTS_DIRECTORY, is_object_intact, link_if_present, list_file_names};
use crate::durable::{sync_ancestors, sync_path, sync_tree};
use crate::files::Doomed;
use crate::paths::{DATABASE_NAME, Paths};
use crate::store::{get_sidecar_path, retention};

/// The caller holds the home's lock. Returns the directory that has the replaced files, if there were any.
pub(super) fn install_state(
    paths: &Paths,
    staging: &Path,
    version_objects: &BTreeSet<String>,
) -> io::Result<Option<PathBuf>> {
    sync_tree(staging)?;
    let replaced = preserve_present_state(paths)?;

    retention::initialize(&paths.store)?;
    retention::retain_objects(&paths.store, version_objects.clone())?;
    let (staged_objects, objects) = (staging.join(OBJECTS_DIRECTORY), paths.state.join(OBJECTS_DIRECTORY));
    fs::create_dir_all(&objects)?;
    for name in list_file_names(&staged_objects)? {
        if !is_object_intact(&objects, &name) && is_object_intact(&staged_objects, &name) {
            // The trees are a cache, and may have hard links to a damaged object.
            drop(Doomed(paths.store.join("trees")));
            fs::rename(staged_objects.join(&name), objects.join(&name))?;
        }
    }
    for name in list_file_names(&staging.join(CHANGES_DIRECTORY))? {
        fs::rename(staging.join(CHANGES_DIRECTORY).join(&name), paths.changes.join(&name))?;
    }
    sync_ancestors(&objects, 1)?;
    sync_path(&paths.changes)?;

    // SQLite would replay the old log into the new file. After a clean stop that log is empty.
    for suffix in ["-wal", "-shm", "-journal"] {
        match fs::remove_file(get_sidecar_path(&paths.database, suffix)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    sync_path(&paths.state)?;
    fs::rename(staging.join(DATABASE_NAME), &paths.database)?;
    sync_ancestors(&paths.state, 1).map(|()| replaced)
}

/// Links the database, its log and all held changes into a new directory, which nothing ever deletes.
fn preserve_present_state(paths: &Paths) -> io::Result<Option<PathBuf>> {
    let changes = list_file_names(&paths.changes)?.into_iter().map(|name| format!("{CHANGES_DIRECTORY}/{name}"));
    let candidates = [DATABASE_NAME.into(), format!("{DATABASE_NAME}-wal")].into_iter().chain(changes);
    let names = Vec::from_iter(candidates.filter(|name| paths.state.join(name).is_file()));
    if names.is_empty() {
        return Ok(None);
    }
    let directory = paths.state.join("replaced").join(crate::store::timestamp().replace(':', ""));
    fs::create_dir_all(directory.join(CHANGES_DIRECTORY))?;
    names.iter().try_for_each(|name| link_if_present(&paths.state.join(name), &directory.join(name)).map(drop))?;
    sync_tree(&directory)?;
    sync_ancestors(&directory, 2).map(|()| Some(directory))
}
