//! Writing a backup, while the daemon goes on serving.

use std::path::Path;

use blitz_wire::{Backup, BackupRequest};

use super::archive::{FORMAT, write_archive};
use super::{
    CHANGES_DIRECTORY, OBJECTS_DIRECTORY, create_staging_directory, is_object_intact, link_if_present,
    list_version_objects,
};
use crate::durable::sync_path;
use crate::error::{Code, Doing, Result};
use crate::files::Doomed;
use crate::paths::{DATABASE_NAME, Paths, shown};
use crate::skills::Snapshots;
use crate::store::{DatabaseCopy, Store};

const MAX_SNAPSHOT_ATTEMPTS: usize = 20;

/// A copy of the database, with hard links to the files that it refers to, so that nothing can delete those.
struct StagedBackup {
    directory: Doomed,
    database: DatabaseCopy,
    /// Relative to `directory`.
    file_names: Vec<String>,
}

pub fn create_backup(store: &Store, paths: &Paths, request: &BackupRequest) -> Result<Backup> {
    let path = request.path.path();
    let output_directory = check_destination(paths, path)?;
    let StagedBackup { directory, database, mut file_names } = stage_database_and_changes(store, paths)?;

    let versions = database.list_versions()?;
    let version_objects = list_version_objects(&versions);
    let manifests = database.list_trusted_manifests()?;
    let reviewed_objects = Snapshots::list_object_names(manifests.iter().flat_map(|each| each.files.values()), []);
    let (source, staged) = (paths.state.join(OBJECTS_DIRECTORY), directory.0.join(OBJECTS_DIRECTORY));
    let mut missing_objects = Vec::new();
    for name in version_objects.union(&reviewed_objects) {
        link_if_present(&source.join(name), &staged.join(name)).doing(format_args!("stage the object {name}"))?;
        if is_object_intact(&staged, name) {
            file_names.push(format!("{OBJECTS_DIRECTORY}/{name}"));
        } else if version_objects.contains(name) {
            missing_objects.push(name.clone());
        }
    }

    let write = || {
        let output = tempfile::Builder::new().prefix(".blitz-backup-").tempfile_in(output_directory)?;
        write_archive(&directory.0, file_names, output.as_file())?;
        output.as_file().sync_all()?;
        let size_bytes = output.persist_noclobber(path)?.metadata()?.len();
        sync_path(output_directory).map(|()| size_bytes)
    };
    Ok(Backup {
        size_bytes: write().doing(format_args!("write {}", shown(path)))?,
        path: shown(path),
        format: FORMAT,
        held_run_count: database.list_held_runs()?.len(),
        version_count: versions.len(),
        missing_objects,
    })
}

/// Returns the directory that is to contain `path`.
fn check_destination<'a>(paths: &Paths, path: &'a Path) -> Result<&'a Path> {
    let invalid = |problem: &str| {
        let hint = "Give the absolute path of a new file, in a directory outside $BLITZ_HOME/state.";
        Code::InvalidInput.error(format!("cannot write a backup to `{}`: {problem}", shown(path)), hint)
    };
    let directory =
        path.parent().filter(|_| path.is_absolute()).ok_or_else(|| invalid("it is not an absolute path"))?;
    let resolved = directory.canonicalize().map_err(|error| invalid(&error.to_string()))?;
    if resolved.starts_with(&paths.state) {
        return Err(invalid("it is inside the state that it backs up"));
    }
    if path.symlink_metadata().is_ok() {
        return Err(Code::Conflict.error(format!("{} already exists", shown(path)), "Name a new file."));
    }
    Ok(directory)
}

/// Takes a new snapshot if a run's changes are discarded or expire between the snapshot and the link to them.
fn stage_database_and_changes(store: &Store, paths: &Paths) -> Result<StagedBackup> {
    'attempt: for _ in 0..MAX_SNAPSHOT_ATTEMPTS {
        let directory = paths.aside();
        create_staging_directory(&directory.0).doing("create a staging directory")?;
        let database = store.write_snapshot(&directory.0.join(DATABASE_NAME))?;
        let mut file_names = vec![DATABASE_NAME.to_owned()];
        for run_id in database.list_held_runs()? {
            let name = format!("{CHANGES_DIRECTORY}/{run_id}");
            // A run that changed only directories or links has no file.
            if link_if_present(&paths.state.join(&name), &directory.0.join(&name))
                .doing(format_args!("stage {name}"))?
            {
                file_names.push(name);
            } else if !store.has_held_changes(&run_id)? {
                continue 'attempt;
            }
        }
        return Ok(StagedBackup { directory, database, file_names });
    }
    let message = format!("held changes were discarded during each of {MAX_SNAPSHOT_ATTEMPTS} snapshots");
    Err(Code::Busy.error(message, "Try again."))
}
