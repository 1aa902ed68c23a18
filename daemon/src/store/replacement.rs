//! Copies of the database: a snapshot for a backup, and the file that a restore puts in place.

use std::path::Path;

use blitz_policy::version::Frozen;
use blitz_policy::{Digest, Manifest};
use rusqlite::types::Value;
use rusqlite::{Connection, params_from_iter};
use serde::Serialize;

use super::integrity::{self, MIGRATIONS, convert_error};
use super::{Db, Store, bytes, failed, parse, revision};
use crate::error::Result;

impl Store {
    /// Writes a consistent copy to the new file `path`. Writers are not blocked meanwhile.
    pub fn write_snapshot(&self, path: &Path) -> Result<DatabaseCopy> {
        // Only the main connection is certain to have opened the files before they were deleted.
        let connection = if self.check_files().is_ok() { &self.background } else { &self.db };
        Db(&connection.lock()).run("VACUUM INTO CAST(? AS TEXT)", [bytes(path)])?;
        DatabaseCopy::open(path)
    }

    pub fn has_held_changes(&self, run_id: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM held WHERE run_id = ? AND data IS NOT NULL";
        Ok(self.read(|db| db.one(sql, [run_id], |_| Ok(())))?.is_some())
    }
}

/// A database file that no daemon has open.
pub struct DatabaseCopy(Connection);

impl DatabaseCopy {
    /// Verifies every page and index, merges the log into the file, and migrates it.
    pub fn open(path: &Path) -> Result<Self> {
        let connection = integrity::open_verified(path, None)?;
        integrity::check_pages(&connection, path, "integrity_check")?;
        let prepared = connection.pragma_update(None, "journal_mode", "DELETE");
        prepared
            .and_then(|()| integrity::migrate(&connection, MIGRATIONS.len()))
            .map_err(|error| convert_error(path, &error))?;
        Ok(Self(connection))
    }

    /// Creates `path` from the readable rows of `damaged`. Also returns the tables that have unreadable rows.
    pub fn salvage(damaged: &Path, path: &Path) -> Result<(Self, Vec<String>)> {
        let source = integrity::connect(damaged).ok();
        // With this, SQLite reads a file that is shorter than its header says.
        source.iter().for_each(|source| _ = source.pragma_update(None, "writable_schema", true));
        let version = source.as_ref().and_then(|source| integrity::read_schema_version(source).ok());
        let version = version.filter(|version| *version > 0).unwrap_or(MIGRATIONS.len());
        integrity::check_schema_version(damaged, version)?;
        let rebuild = || {
            let target = Connection::open(path)?;
            integrity::migrate(&target, version)?;
            let incomplete_tables = copy_tables(source.as_ref(), &target)?;
            integrity::migrate(&target, MIGRATIONS.len()).map(|()| (Self(target), incomplete_tables))
        };
        rebuild().map_err(|error| convert_error(path, &error))
    }

    /// The runs whose changes and saved originals it refers to.
    pub fn list_held_runs(&self) -> Result<Vec<String>> {
        Db(&self.0).all("SELECT run_id FROM held WHERE data IS NOT NULL", (), |row| row.get(0))
    }

    pub fn list_versions(&self) -> Result<Vec<Frozen>> {
        let rows = Db(&self.0).all("SELECT id, data FROM snapshots", (), |row| <(String, String)>::try_from(row))?;
        // A damaged record is reported by each use of its version, and must not stop a backup of the others.
        rows.iter().filter(|(id, data)| Digest::of(data).to_string() == *id).map(|(_, data)| parse(data)).collect()
    }

    pub fn list_trusted_manifests(&self) -> Result<Vec<Manifest>> {
        Db(&self.0).list_trusted_manifests()
    }

    /// Prepares it to replace the database at `destination` by one rename, and records `event` in its audit chain.
    pub fn prepare_to_replace(self, destination: &Path, event: &impl Serialize) -> Result {
        let bound = revision::read_lower_bound(destination).unwrap_or_default();
        Db(&self.0).atomically(|db| {
            db.run("DELETE FROM facts", ())?;
            db.run("UPDATE commits SET commit_count = max(commit_count, ?) + 1", [bound.commit_count])?;
            db.audit("restore", None, event)
        })?;
        self.0.pragma_update(None, "journal_mode", "WAL").map_err(failed)
    }
}

/// Returns the tables of which some rows could not be read.
fn copy_tables(source: Option<&Connection>, target: &Connection) -> rusqlite::Result<Vec<String>> {
    let transaction = target.unchecked_transaction()?;
    let mut statement = target.prepare("SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY name")?;
    let tables: Vec<String> = statement.query_map((), |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
    let mut incomplete_tables = Vec::new();
    for table in tables {
        let copy = |order| source.map_or(Ok(false), |source| copy_rows(source, target, &table, order));
        if !copy("ASC")? {
            // The rows after a bad page are read from the other end. Audit records there could not be verified.
            if table != "audit" {
                copy("DESC")?;
            }
            incomplete_tables.push(table);
        }
    }
    if incomplete_tables.iter().any(|table| table == "audit" || table == "chain") {
        target.execute_batch(
            "UPDATE chain SET head_seq = pruned_seq, head_hash = pruned_hash, recovered_seq = 0;
             UPDATE chain SET head_seq = last.seq, head_hash = last.hash
                 FROM (SELECT seq, hash FROM audit ORDER BY seq DESC LIMIT 1) AS last",
        )?;
    }
    transaction.commit().map(|()| incomplete_tables)
}

/// Copies rows in `order` of their rowid, and returns false at the first one that is unreadable or invalid.
fn copy_rows(source: &Connection, target: &Connection, table: &str, order: &str) -> rusqlite::Result<bool> {
    let columns = Vec::from_iter(target.prepare(&format!("SELECT * FROM {table}"))?.column_names()).join("\", \"");
    let Ok(mut select) = source.prepare(&format!("SELECT rowid, \"{columns}\" FROM {table} ORDER BY rowid {order}"))
    else {
        return Ok(false);
    };
    let column_count = select.column_count();
    let placeholders = vec!["?"; column_count].join(", ");
    let mut insert =
        target.prepare(&format!("INSERT OR REPLACE INTO {table} (rowid, \"{columns}\") VALUES ({placeholders})"))?;
    let read_row = |row: &rusqlite::Row<'_>| (0..column_count).map(|index| row.get(index)).collect();
    for values in select.query_map((), read_row)? {
        let Ok::<Vec<Value>, _>(values) = values else { return Ok(false) };
        match insert.execute(params_from_iter(values)) {
            Err(error) if error.sqlite_error_code() == Some(rusqlite::ErrorCode::ConstraintViolation) => {
                return Ok(false);
            }
            inserted => inserted?,
        };
    }
    Ok(true)
}
