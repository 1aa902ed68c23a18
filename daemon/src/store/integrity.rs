//! Opening a database file, and detecting damage before anything is written to it.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::revision::Revision;
use crate::error::{Code, Error, Result};

/// `user_version` counts how many of these have run. One that is released never changes.
pub(super) const MIGRATIONS: [&str; 3] =
    [include_str!("migrations/1.sql"), include_str!("migrations/2.sql"), include_str!("migrations/3.sql")];
/// The first schema version with the table `commits`.
const COMMIT_COUNT_VERSION: usize = 3;

const RECOVERY_HINT: &str = "Nothing has been deleted. Run `blitz restore BACKUP`, or `blitz restore --salvage` to \
    continue with the records that are still readable. Both keep the present files in state/replaced.";

/// The path of a database's write-ahead log (`-wal`) or shared memory file (`-shm`).
pub fn get_sidecar_path(database: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([database.as_os_str(), suffix.as_ref()]).into()
}

/// `problem` completes "the database PATH …".
pub(super) fn make_damage_error(path: &Path, problem: impl Display) -> Error {
    Code::Corrupt.error(format!("the database {} {problem}", path.display()), RECOVERY_HINT)
}

/// Only what SQLite identifies as corruption is reported as damage. A full disk is not.
pub(super) fn convert_error(path: &Path, error: &rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            make_damage_error(path, format_args!("is truncated or corrupt ({error})"))
        }
        _ => Code::Io.error(
            format!("the database {} failed: {error}", path.display()),
            "Check the free space and the permissions of $BLITZ_HOME.",
        ),
    }
}

/// Opens an existing file. Closing the connection leaves the log as it is, which preserves a damaged one.
pub(super) fn connect(path: &Path) -> Result<Connection> {
    // SQLite would treat an empty file as a new database, and delete its log.
    match path.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            return Err(make_damage_error(path, "is missing"));
        }
        Ok(metadata) if metadata.len() == 0 => return Err(make_damage_error(path, "is empty")),
        _ => {}
    }
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let open = || {
        let connection = Connection::open_with_flags(path, flags)?;
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map(|_| connection)
    };
    open().map_err(|error| convert_error(path, &error))
}

pub(super) fn read_schema_version(connection: &Connection) -> rusqlite::Result<usize> {
    connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).map(|version| version as usize)
}

pub(super) fn check_schema_version(path: &Path, version: usize) -> Result {
    if version > MIGRATIONS.len() {
        let message = format!("{} was written by a newer blitzd", path.display());
        return Err(Code::VersionMismatch.error(message, "Upgrade blitzd, or set BLITZ_HOME to another folder."));
    }
    Ok(())
}

/// Brings the schema up to `target_version`, in one transaction.
pub(super) fn migrate(connection: &Connection, target_version: usize) -> rusqlite::Result<()> {
    let transaction = connection.unchecked_transaction()?;
    for (index, migration) in MIGRATIONS[..target_version].iter().enumerate().skip(read_schema_version(connection)?) {
        transaction.execute_batch(&format!("{migration}; PRAGMA user_version = {}", index + 1))?;
    }
    transaction.commit()
}

pub(super) fn read_revision(connection: &Connection) -> rusqlite::Result<Revision> {
    connection
        .prepare_cached("SELECT commit_count, head_seq FROM commits, chain")?
        .query_row((), |row| Ok(Revision { commit_count: row.get(0)?, audit_seq: row.get(1)? }))
}

/// Reads every page. `pragma` is `quick_check`, or `integrity_check`, which also compares indexes with their tables.
pub(super) fn check_pages(connection: &Connection, path: &Path, pragma: &str) -> Result {
    let report: String = connection
        .query_row(&format!("PRAGMA {pragma}(1)"), (), |row| row.get(0))
        .map_err(|error| convert_error(path, &error))?;
    match report.lines().last().unwrap_or_default() {
        "ok" => Ok(()),
        problem => Err(make_damage_error(path, format_args!("is truncated or corrupt ({problem})"))),
    }
}

/// Opens the database at `path` if it is intact, of a known schema, and not older than `lower_bound`.
pub(super) fn open_verified(path: &Path, lower_bound: Option<Revision>) -> Result<Connection> {
    let connection = connect(path)?;
    let log_path = get_sidecar_path(path, "-wal");
    // A damaged header can also surface as a generic error, such as "unsupported file format".
    let convert = |error: rusqlite::Error| match error.sqlite_error_code() {
        None | Some(ErrorCode::Unknown) => make_damage_error(path, format_args!("is corrupt ({error})")),
        _ => convert_error(path, &error),
    };
    let version = read_schema_version(&connection).map_err(convert)?;
    check_schema_version(path, version)?;
    if version == 0 {
        let problem = format!("has no tables: its log {} is missing, truncated or corrupt", log_path.display());
        return Err(make_damage_error(path, problem));
    }
    let audit_seq: i64 = connection.query_row("SELECT head_seq FROM chain", (), |row| row.get(0)).map_err(convert)?;
    check_pages(&connection, path, "quick_check")?;
    let is_behind = match lower_bound {
        None => false,
        Some(bound) if version < COMMIT_COUNT_VERSION => audit_seq < bound.audit_seq,
        Some(bound) => read_revision(&connection).map_err(convert)? < bound,
    };
    if is_behind {
        let problem = format!(
            "lacks its latest commits: its log {} is missing, truncated or corrupt, or an older copy has replaced it",
            log_path.display()
        );
        return Err(make_damage_error(path, problem));
    }
    Ok(connection)
}
