//! The history of runs, which is read from the audit chain, and what they printed.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use blitz_wire::{OsText, RunLogs, RunRecord};

use super::{Db, Store, parse};
use crate::changes::Held;
use crate::error::{Code, Result};

/// A record lists this many changes and output files. Its hashes cover them all.
const MAX_RECORDED: usize = 200;
const MAX_LOG_BYTES: i64 = 256 << 20;

impl Db<'_> {
    fn record(&self, data: &str) -> Result<RunRecord> {
        let mut record: RunRecord = parse(data)?;
        record.result.changes_state = self.held_state(&record.result.run_id)?.or(record.result.changes_state);
        Ok(record)
    }

    fn save_logs(&self, run_id: &str, logs: &RunLogs) -> Result {
        let [stdout, stderr] = [&logs.stdout, &logs.stderr].map(|text| text.0.as_encoded_bytes());
        self.run(
            "INSERT INTO logs VALUES (?, ?, ?, ?, ?)",
            (run_id, (stdout.len() + stderr.len()) as i64, logs.truncated, stdout, stderr),
        )
    }
}

impl Store {
    /// Records the end of a run. That shortens the record's lists. Only a run with `held` changes waits for the disk.
    pub fn end_run(&self, record: &mut RunRecord, logs: &RunLogs, held: Option<&Held>) -> Result {
        let result = &mut record.result;
        result.changes.truncate(MAX_RECORDED);
        result.output_files.truncate(MAX_RECORDED);
        // It repeats the arguments, which may hold secrets.
        result.approval = None;
        let run_id = &record.result.run_id;
        self.commit(held.is_some(), |db| {
            held.iter().try_for_each(|held| db.hold(held))?;
            if !(logs.stdout.0.is_empty() && logs.stderr.0.is_empty()) {
                db.save_logs(run_id, logs)?;
            }
            db.audit("ended", Some(run_id), record)
        })
    }

    /// Of a run that has ended.
    pub fn run(&self, run_id: &str) -> Result<RunRecord> {
        self.read(|db| {
            let data = db.one("SELECT data FROM audit WHERE run_id = ? AND event = 'ended'", [run_id], |row| {
                row.get::<_, String>(0)
            })?;
            let unknown = || {
                Code::NotFound
                    .error(format!("there is no finished run `{run_id}`"), "`blitz runs list` shows the recent ones.")
            };
            let mut record = db.record(&data.ok_or_else(unknown)?)?;
            let sql = "SELECT data ->> 'message' FROM audit WHERE run_id = ? AND event = 'recovered' ORDER BY seq";
            record.result.notes.extend(db.all(sql, [run_id], |row| row.get::<_, String>(0))?);
            Ok(record)
        })
    }

    /// The newest first.
    pub fn runs(&self, limit: u32) -> Result<Vec<RunRecord>> {
        self.read(|db| {
            let rows =
                db.all("SELECT data FROM audit WHERE event = 'ended' ORDER BY seq DESC LIMIT ?", [limit], |row| {
                    row.get::<_, String>(0)
                })?;
            rows.iter().map(|data| db.record(data)).collect()
        })
    }

    /// Empty for a run that printed nothing, or whose output has been dropped for newer.
    pub fn logs(&self, run_id: &str) -> Result<RunLogs> {
        self.run(run_id)?;
        let text = |bytes: Vec<u8>| OsText(OsString::from_vec(bytes));
        let read = |row: &rusqlite::Row<'_>| {
            Ok(RunLogs { stdout: text(row.get(0)?), stderr: text(row.get(1)?), truncated: row.get(2)? })
        };
        Ok(self
            .read(|db| db.one("SELECT stdout, stderr, truncated FROM logs WHERE run_id = ?", [run_id], read))?
            .unwrap_or_default())
    }

    pub fn prune_logs(&self) -> Result {
        let sql = "DELETE FROM logs WHERE rowid <= (SELECT id FROM \
                   (SELECT rowid AS id, sum(size) OVER (ORDER BY rowid DESC) AS total FROM logs) WHERE total > ? LIMIT 1)";
        self.write_deferred(|db| db.run(sql, [MAX_LOG_BYTES]))
    }

    /// Records the end of each run that a dead daemon left open. Call it before any run starts.
    pub fn close_interrupted_runs(&self) -> Result {
        let sql = "SELECT data FROM audit AS begun WHERE seq > (SELECT recovered_seq FROM chain) AND event IN ('started', 'waiting') \
                   AND NOT EXISTS (SELECT 1 FROM audit WHERE run_id = begun.run_id AND seq > begun.seq AND event IN ('started', 'waiting', 'ended'))";
        self.write_deferred(|db| {
            for data in db.all(sql, (), |row| row.get::<_, String>(0))? {
                let mut record: RunRecord = parse(&data)?;
                record.result.fail(Code::DaemonUnavailable.error("the daemon died during the run", "Run it again."));
                db.audit("ended", Some(&record.result.run_id), &record)?;
            }
            db.run("UPDATE chain SET recovered_seq = head_seq WHERE recovered_seq != head_seq", ())
        })
    }
}
