//! Backing up and restoring the daemon's state.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::OsText;
use crate::seen::NamesPaths;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BackupRequest {
    /// The absolute path of the file to create. It must not exist.
    pub path: OsText,
}

impl NamesPaths for BackupRequest {
    fn paths(&self) -> Vec<PathBuf> {
        self.path.path().parent().filter(|parent| parent.is_absolute()).map(Into::into).into_iter().collect()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Backup {
    pub path: String,
    /// The version of the file's format.
    pub format: u32,
    pub size_bytes: u64,
    /// The runs whose changes can be applied or undone.
    pub held_run_count: usize,
    pub version_count: usize,
    /// The versions' files that are missing from the store or damaged, and so are not in the backup.
    pub missing_objects: Vec<String>,
}

/// What a restore takes the records from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestoreSource {
    /// The absolute path of a backup file, or of a directory that is a copy of `$BLITZ_HOME/state`.
    Backup(OsText),
    /// The rows of the present database that are still readable.
    Salvage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restored {
    /// The directory that has the replaced database and held changes, if there were any. It can be restored in turn.
    pub replaced: Option<String>,
    pub held_run_count: usize,
    pub version_count: usize,
    /// The versions' files that neither the source nor the store has.
    pub missing_objects: Vec<String>,
    /// After a salvage, the tables that had unreadable rows.
    pub incomplete_tables: Vec<String>,
}
