//! The revision file: a lower bound on what the database must contain.
//!
//! SQLite reads a missing, truncated or corrupt write-ahead log as a shorter history, and reports nothing. This file is
//! written after each commit, so a database behind it has lost commits. It is never ahead of the database after a crash,
//! and therefore needs no `fsync`. A file that cannot be parsed sets no bound.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "revision.json";
const FORMAT: u32 = 1;
/// Every write replaces one whole sector, which needs no new space on a full disk.
const FILE_BYTES: usize = 512;

/// A point in a database's history. The field order is the sort order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Revision {
    /// The number of durable transactions.
    pub commit_count: i64,
    /// The newest audit record, which also counts deferred transactions.
    pub audit_seq: i64,
}

#[derive(Serialize, Deserialize)]
struct Content {
    format: u32,
    /// Flushed to disk.
    synced: Revision,
    /// In the page cache, and so certain only during the boot `boot_id`.
    written: Revision,
    boot_id: String,
}

pub(super) struct RevisionFile {
    file: File,
    content: Content,
}

fn read_boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

/// The oldest revision that the database at `database` may have, if one is recorded.
pub(super) fn read_lower_bound(database: &Path) -> Option<Revision> {
    let content: Content = serde_json::from_slice(&std::fs::read(database.with_file_name(FILE_NAME)).ok()?).ok()?;
    let is_same_boot = !content.boot_id.is_empty() && content.boot_id == read_boot_id();
    (content.format == FORMAT).then_some(if is_same_boot { content.written } else { content.synced })
}

impl RevisionFile {
    /// `current` must be on disk.
    pub fn open(database: &Path, current: Revision) -> io::Result<Self> {
        let path = database.with_file_name(FILE_NAME);
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        file.set_len(FILE_BYTES as u64)?;
        let content = Content { format: FORMAT, synced: current, written: current, boot_id: read_boot_id() };
        let opened = Self { file, content };
        opened.save();
        Ok(opened)
    }

    pub fn get_written(&self) -> Revision {
        self.content.written
    }

    pub fn record_commit(&mut self, revision: Revision, is_synced: bool) {
        self.content.written = revision;
        if is_synced {
            self.content.synced = revision;
        }
        self.save();
    }

    pub fn record_sync(&mut self, revision: Revision) {
        if revision > self.content.synced {
            self.content.synced = revision;
            self.save();
        }
    }

    /// A failed write leaves an older bound, which is still a valid one.
    fn save(&self) {
        let mut bytes = serde_json::to_vec(&self.content).unwrap_or_default();
        bytes.resize(FILE_BYTES, b' ');
        let _ = self.file.write_all_at(&bytes, 0);
    }
}
