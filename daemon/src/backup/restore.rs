//! `blitzd --restore`: stages and verifies the new state, stops the daemon, and installs that state.
//!
//! It is a process of its own and not a route, because no daemon starts on a damaged database.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use blitz_wire::{Home, RestoreSource, Restored};
use serde_json::json;

use super::archive::{extract_archive, make_invalid_backup_error};
use super::install::install_state;
use super::{
    CHANGES_DIRECTORY, OBJECTS_DIRECTORY, copy_if_present, create_staging_directory, is_object_intact, list_file_names,
    list_version_objects,
};
use crate::error::{Code, Doing, Result};
use crate::files::Doomed;
use crate::paths::{DATABASE_NAME, Paths, shown};
use crate::store::{DatabaseCopy, get_sidecar_path};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn restore(source: &RestoreSource) -> Result<Restored> {
    let home = Home::from_env()?;
    let daemon_lock = crate::server::prepare(&home)?;
    let paths = Paths::create_directories(&home)?;
    let _restore_lock = lock_file(File::open(&paths.state)).doing("wait for another restore")?;
    // The temporary directory will not do, since a daemon that starts meanwhile empties it.
    drop(Doomed(paths.state.join("restoring")));
    let staging = Doomed(paths.state.join("restoring"));
    create_staging_directory(&staging.0).doing("create a staging directory")?;

    let (database, incomplete_tables, _start_lock) = match source {
        RestoreSource::Backup(path) => {
            (stage_backup(&paths, path.path(), &staging.0)?, Vec::new(), lock_home(&home, &daemon_lock)?)
        }
        RestoreSource::Salvage => {
            let (start_lock, damaged) = (lock_home(&home, &daemon_lock)?, staging.0.join("damaged.db"));
            copy_database(&paths.database, &damaged).doing(format_args!("copy {}", shown(&paths.database)))?;
            let (database, incomplete_tables) = DatabaseCopy::salvage(&damaged, &staging.0.join(DATABASE_NAME))?;
            (database, incomplete_tables, start_lock)
        }
    };
    let (versions, held_run_count) = (database.list_versions()?, database.list_held_runs()?.len());
    database.prepare_to_replace(&paths.database, &json!({"source": source, "incomplete_tables": incomplete_tables}))?;
    let version_objects = list_version_objects(&versions);
    let replaced = install_state(&paths, &staging.0, &version_objects).doing("install the restored state")?;
    let objects = paths.state.join(OBJECTS_DIRECTORY);
    Ok(Restored {
        replaced: replaced.map(shown),
        held_run_count,
        version_count: versions.len(),
        missing_objects: version_objects.into_iter().filter(|name| !is_object_intact(&objects, name)).collect(),
        incomplete_tables,
    })
}

fn stage_backup(paths: &Paths, backup: &Path, staging: &Path) -> Result<DatabaseCopy> {
    if backup.canonicalize().doing(format_args!("open {}", shown(backup)))? == paths.state {
        let message = format!("{} is the state that would be replaced", shown(backup));
        return Err(Code::InvalidInput.error(message, "Name a backup, or pass --salvage."));
    }
    if backup.is_dir() {
        copy_state_directory(backup, staging).doing(format_args!("copy {}", shown(backup)))?;
    } else {
        extract_archive(backup, staging)?;
    }
    DatabaseCopy::open(&staging.join(DATABASE_NAME)).map_err(|mut error| {
        error.message = error.message.replace(&format!("{}/", staging.display()), "");
        if error.code == Code::Corrupt { make_invalid_backup_error(backup, error) } else { error }
    })
}

fn copy_database(source: &Path, target: &Path) -> io::Result<()> {
    copy_if_present(source, target)?;
    copy_if_present(&get_sidecar_path(source, "-wal"), &get_sidecar_path(target, "-wal")).map(drop)
}

fn copy_state_directory(source: &Path, staging: &Path) -> io::Result<()> {
    copy_database(&source.join(DATABASE_NAME), &staging.join(DATABASE_NAME))?;
    for directory in [CHANGES_DIRECTORY, OBJECTS_DIRECTORY] {
        for name in list_file_names(&source.join(directory))? {
            copy_if_present(&source.join(directory).join(&name), &staging.join(directory).join(&name))?;
        }
    }
    Ok(())
}

fn lock_file(opened: io::Result<File>) -> io::Result<File> {
    opened.and_then(|file| file.lock().map(|()| file))
}

/// Stops the daemon and takes `daemon_lock`. Clients that would start another wait for the returned lock.
fn lock_home(home: &Home, daemon_lock: &File) -> Result<File> {
    let start_lock = lock_file(File::create(home.start_lock())).doing("wait for a starting daemon")?;
    let deadline = Instant::now() + STOP_TIMEOUT;
    while daemon_lock.try_lock().is_err() {
        if blitz::Client::at(home.socket()).stop_if_idle().is_err_and(|error| error.code == Code::VersionMismatch) {
            let hint = "Nothing has been replaced. Wait for the runs, or end them with `blitz daemon stop`.";
            return Err(Code::Busy.error("the daemon has runs in progress", hint));
        }
        if Instant::now() > deadline {
            let message = format!("the daemon of {} did not stop in {} s", shown(&home.0), STOP_TIMEOUT.as_secs());
            return Err(Code::Busy.error(message, "Nothing has been replaced. Stop it, and try again."));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(start_lock)
}
