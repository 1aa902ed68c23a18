//! The SQLite database: the audit chain, held changes, trust, versions, and facts that are slow to find again.

mod audit;
mod envs;
mod held;
mod integrity;
mod registries;
mod releases;
mod replacement;
pub mod retention;
mod revision;
mod runs;
mod trust;
mod versions;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use blitz_policy::Digest;
pub use envs::EnvUse;
pub use integrity::get_sidecar_path;
use parking_lot::Mutex;
pub use releases::{Attempt, ReleaseRecord};
pub use replacement::DatabaseCopy;
use rusqlite::{Connection, OptionalExtension, Params, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use trust::TrustRecord;
pub use versions::{VersionRecord, Which};

use self::integrity::{MIGRATIONS, convert_error, make_damage_error, read_revision};
use self::revision::RevisionFile;
use crate::durable::{sync_ancestors, sync_path};
use crate::error::{Code, Doing, Error, Result};
use crate::paths::Paths;

const LOG_BYTES: u32 = 4 << 20;
/// Names the database in errors that have no access to its path.
const SYMBOLIC_PATH: &str = "$BLITZ_HOME/state/blitz.db";

pub struct Store {
    db: Mutex<Connection>,
    /// Checkpoints wait for the disk, so they have a connection of their own and hold up no run.
    background: Mutex<Connection>,
    revision_file: Mutex<RevisionFile>,
    path: PathBuf,
    log: PathBuf,
    /// Of the database and the log that the connections have open.
    inodes: [Option<u64>; 2],
}

/// The database, for one caller at a time.
pub struct Db<'a>(&'a Connection);

fn failed(error: impl std::fmt::Display + 'static) -> Error {
    match (&error as &dyn std::any::Any).downcast_ref() {
        Some(sqlite_error) => convert_error(SYMBOLIC_PATH.as_ref(), sqlite_error),
        None => make_damage_error(SYMBOLIC_PATH.as_ref(), format_args!("has an invalid record: {error}")),
    }
}

fn get_inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.ino())
}

/// Whether no database has ever existed in this home.
fn is_new_home(paths: &Paths) -> bool {
    let has_entries = |directory: &Path| std::fs::read_dir(directory).is_ok_and(|mut all| all.next().is_some());
    matches!(paths.database.try_exists(), Ok(false))
        && revision::read_lower_bound(&paths.database).is_none()
        && !get_sidecar_path(&paths.database, "-wal").exists()
        && !has_entries(&paths.changes)
        && !has_entries(&paths.store.join("objects"))
}

/// The file appears complete, by a rename, so a crash never leaves one that looks damaged.
fn create_database(paths: &Paths) -> Result {
    let staged = paths.aside();
    let create = || {
        let connection = Connection::open(&staged.0)?;
        connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
        integrity::migrate(&connection, MIGRATIONS.len())?;
        connection.pragma_update(None, "journal_mode", "WAL")
    };
    create().map_err(|error| convert_error(&paths.database, &error))?;
    // The home may be new too, and its parent need not be readable.
    let _ = paths.home.parent().map(sync_path);
    sync_path(&staged.0)
        .and_then(|()| std::fs::rename(&staged.0, &paths.database))
        .and_then(|()| sync_ancestors(&paths.state, 1))
        .doing(format_args!("create {}", paths.database.display()))
}

impl Store {
    /// Fails with [`Code::Corrupt`], and changes nothing, if the database is missing, damaged or has lost commits.
    pub fn open(paths: &Paths) -> Result<Self> {
        if is_new_home(paths) {
            create_database(paths)?;
        }
        let (path, log) = (paths.database.clone(), get_sidecar_path(&paths.database, "-wal"));
        let db = integrity::open_verified(&path, revision::read_lower_bound(&path))?;
        db.set_prepared_statement_cache_capacity(64);
        let configure = || {
            db.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
            db.pragma_update(None, "journal_size_limit", LOG_BYTES)?;
            integrity::migrate(&db, MIGRATIONS.len())?;
            read_revision(&db)
        };
        let revision = configure().map_err(|error| convert_error(&path, &error))?;
        let revision_file = sync_path(&log).and_then(|()| RevisionFile::open(&path, revision));
        Ok(Self {
            revision_file: revision_file.doing(format_args!("record the revision of {}", path.display()))?.into(),
            background: integrity::connect(&path)?.into(),
            inodes: [get_inode(&path), get_inode(&log)],
            db: db.into(),
            path,
            log,
        })
    }

    pub fn read<T>(&self, act: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        act(&Db(&self.db.lock()))
    }

    /// Commits all that `act` writes, or none of it. The commit is on disk when this returns.
    pub fn write<T>(&self, act: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        self.commit(true, act)
    }

    /// For the history of runs and for caches. The commit survives the death of this process at once, and a power loss
    /// after the next [`Self::checkpoint`].
    fn write_deferred<T>(&self, act: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        self.commit(false, act)
    }

    fn commit<T>(&self, is_durable: bool, act: impl FnOnce(&Db<'_>) -> Result<T>) -> Result<T> {
        self.check_files()?;
        self.read(|db| {
            if is_durable {
                db.0.execute_batch("PRAGMA synchronous = FULL").map_err(failed)?;
            }
            let earlier_changes = db.0.total_changes();
            let outcome = db.atomically(|db| {
                let value = act(db)?;
                // SQLite does not flush for a transaction that changes nothing.
                let is_synced = is_durable && db.0.total_changes() != earlier_changes;
                if is_synced {
                    db.run("UPDATE commits SET commit_count = commit_count + 1", ())?;
                }
                Ok((value, read_revision(db.0).map_err(failed)?, is_synced))
            });
            if is_durable {
                let _ = db.0.execute_batch("PRAGMA synchronous = NORMAL");
            }
            let (value, revision, is_synced) = outcome?;
            self.revision_file.lock().record_commit(revision, is_synced);
            Ok(value)
        })
    }

    /// A commit to a file that has been deleted or replaced would be lost when the daemon exits.
    fn check_files(&self) -> Result {
        let mut files = [&self.path, &self.log].into_iter().zip(self.inodes);
        match files.find(|(path, inode)| get_inode(path) != *inode) {
            None => Ok(()),
            Some((path, _)) => Err(Code::Corrupt.error(
                format!("{} has been deleted or replaced while the daemon had it open", path.display()),
                "Before the daemon exits, save its records with `blitz backup FILE`. Then run `blitz restore FILE`.",
            )),
        }
    }

    /// Verifies every page and index.
    pub fn check_integrity(&self) -> Result {
        self.check_files()?;
        integrity::check_pages(&integrity::connect(&self.path)?, &self.path, "integrity_check")
    }

    /// Puts the log on disk and, once it is long, into the database. The write after that waits for the disk.
    pub fn checkpoint(&self) {
        let revision = self.revision_file.lock().get_written();
        let Ok(log) = std::fs::File::open(&self.log) else { return };
        if log.sync_data().is_ok() {
            self.revision_file.lock().record_sync(revision);
        }
        // The second pass has little left, and lets the log start over.
        let pass = |db: &Connection| db.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |row| row.get::<_, i64>(1));
        if log.metadata().is_ok_and(|log| log.len() > LOG_BYTES.into())
            && self.background.try_lock().is_some_and(|db| pass(&db).is_ok_and(|pages| pages > 2000))
        {
            let _ = pass(&self.db.lock());
        }
    }

    /// Moves the whole log into the database file, so that a copy of that file alone is complete.
    /// Every later access blocks, so the process must exit next.
    pub fn close(&self) {
        let db = self.db.lock();
        match db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0)) {
            Ok(false) => {
                let mut revision_file = self.revision_file.lock();
                let revision = revision_file.get_written();
                revision_file.record_sync(revision);
            }
            outcome => tracing::warn!(?outcome, log = ?self.log, "the final checkpoint failed, so the log is kept"),
        }
        std::mem::forget(db);
    }

    /// Facts are only a cache, so failing to keep one is no error.
    pub fn remember(&self, key: Digest, fact: &impl Serialize) {
        let _ = self.write_deferred(|db| {
            db.run("INSERT OR REPLACE INTO facts (key, value) VALUES (?, ?)", (key.to_string(), json(fact)?))?;
            db.run("DELETE FROM facts WHERE rowid <= (SELECT max(rowid) FROM facts) - 1000", ())
        });
    }

    pub fn recall<T: DeserializeOwned>(&self, key: Digest) -> Option<T> {
        let found = self.read(|db| {
            db.one("SELECT value FROM facts WHERE key = ?", [key.to_string()], |row| row.get::<_, String>(0))
        });
        parse(&found.ok()??).ok()
    }
}

impl Db<'_> {
    fn atomically<T>(&self, act: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.run("BEGIN IMMEDIATE", ())?;
        let outcome = act(self).and_then(|value| self.run("COMMIT", ()).map(|()| value));
        if outcome.is_err() {
            let _ = self.run("ROLLBACK", ());
        }
        outcome
    }

    fn run(&self, sql: &str, values: impl Params) -> Result {
        self.0.prepare_cached(sql).and_then(|mut statement| statement.execute(values)).map(drop).map_err(failed)
    }

    fn one<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.0
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_row(values, read).optional())
            .map_err(failed)
    }

    fn all<T>(
        &self,
        sql: &str,
        values: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.0
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_map(values, read)?.collect())
            .map_err(failed)
    }
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).doing("serialize a record")
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(failed)
}

/// A path as a column holds it.
fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_encoded_bytes()
}

fn path(bytes: Vec<u8>) -> std::path::PathBuf {
    <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes).into()
}

/// In RFC 3339, to the millisecond.
pub fn timestamp() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
