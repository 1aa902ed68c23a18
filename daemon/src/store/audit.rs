//! The audit chain.

use blitz_policy::Digest;
use blitz_wire::{AuditRecord, AuditReport};
use serde::Serialize;

use super::{Db, Store, failed, json, parse, timestamp};
use crate::error::{Code, Result};

/// Each part has its length before it, so that no two records give the same bytes.
fn link(previous: &str, seq: i64, time: &str, event: &str, run_id: Option<&str>, data: &str) -> String {
    let parts = [previous, &seq.to_string(), time, event, run_id.unwrap_or_default(), data]
        .map(|part| format!("{}:{part}", part.len()));
    Digest::of(parts.concat()).to_string()
}

impl Db<'_> {
    fn head(&self) -> Result<(i64, String)> {
        self.one("SELECT head_seq, head_hash FROM chain", (), |row| row.try_into())?
            .ok_or_else(|| failed("the chain has no head"))
    }

    pub fn audit(&self, event: &str, run_id: Option<&str>, data: &impl Serialize) -> Result {
        let (previous_seq, previous) = self.head()?;
        let (seq, time, data) = (previous_seq + 1, timestamp(), json(data)?);
        let hash = link(&previous, seq, &time, event, run_id, &data);
        self.run("INSERT INTO audit VALUES (?, ?, ?, ?, ?, ?)", (seq, time, event, run_id, data, &hash))?;
        self.run("UPDATE chain SET head_seq = ?, head_hash = ?", (seq, hash))
    }
}

impl Store {
    /// A record with a `run_id` is part of that run's history, and is flushed with it. Any other is flushed at once.
    pub fn audit(&self, event: &str, run_id: Option<&str>, data: &impl Serialize) -> Result {
        self.commit(run_id.is_none(), |db| db.audit(event, run_id, data))
    }

    /// The newest records, oldest first.
    pub fn audit_records(&self, limit: u32) -> Result<Vec<AuditRecord>> {
        let rows: Vec<(i64, String, String, Option<String>, String, String)> =
            self.read(|db| db.all("SELECT * FROM audit ORDER BY seq DESC LIMIT ?", [limit], |row| row.try_into()))?;
        let record = |(seq, time, event, run_id, data, hash): (_, _, _, _, String, _)| {
            Ok(AuditRecord { seq, time, event, run_id, data: parse(&data)?, hash })
        };
        rows.into_iter().rev().map(record).collect()
    }

    pub fn verify_audit(&self) -> Result<AuditReport> {
        let broken = |seq: i64| {
            let message = format!("the audit chain breaks at record {seq}: it was changed or removed");
            Code::Corrupt.error(message, "Keep a copy of $BLITZ_HOME/state/blitz.db as evidence.")
        };
        self.check_integrity()?;
        Db(&self.background.lock()).snapshot(|db| {
            let start =
                db.one("SELECT pruned_seq, pruned_hash FROM chain", (), |row| <(i64, String)>::try_from(row))?;
            let (mut seq, mut previous) = start.ok_or_else(|| broken(0))?;
            let mut statement = db.0.prepare("SELECT * FROM audit ORDER BY seq").map_err(failed)?;
            let mut records = 0;
            for row in statement
                .query_map((), |row| <(i64, String, String, Option<String>, String, String)>::try_from(row))
                .map_err(failed)?
            {
                seq += 1;
                let (stored_seq, time, event, run_id, data, hash) = row.map_err(|_| broken(seq))?;
                if stored_seq != seq || hash != link(&previous, seq, &time, &event, run_id.as_deref(), &data) {
                    return Err(broken(seq));
                }
                (previous, records) = (hash, records + 1);
            }
            if db.head()? != (seq, previous.clone()) {
                return Err(broken(seq + 1));
            }
            Ok(AuditReport { ok: true, records, head: previous })
        })
    }

    /// Removes the oldest records. The chain then starts from the last one removed.
    pub fn prune_audit(&self, keep: u32) -> Result {
        self.write_deferred(|db| {
            let last =
                db.one("SELECT seq, hash FROM audit WHERE seq = ?", [db.head()?.0 - i64::from(keep)], |row| {
                    <(i64, String)>::try_from(row)
                })?;
            let Some((seq, hash)) = last else { return Ok(()) };
            db.run(
                "DELETE FROM logs WHERE run_id IN (SELECT run_id FROM audit WHERE seq <= ? AND event = 'ended')",
                [seq],
            )?;
            db.run(
                "DELETE FROM held WHERE data IS NULL AND run_id IN (SELECT run_id FROM audit WHERE seq <= ?)",
                [seq],
            )?;
            db.run("DELETE FROM audit WHERE seq <= ?", [seq])?;
            db.run("UPDATE chain SET pruned_seq = ?, pruned_hash = ?", (seq, hash))
        })
    }
}

impl Db<'_> {
    /// Reads that all see the same moment.
    fn snapshot<T>(&self, act: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let _reading = self.0.unchecked_transaction().map_err(failed)?;
        act(self)
    }
}
