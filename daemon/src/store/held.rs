//! Held changes, and the journal of applying them.

use std::collections::HashSet;
use std::path::Path;

use blitz_wire::ChangesState;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Db, Store, bytes, json, parse, path};
use crate::changes::{Content, Held};
use crate::error::Result;
use crate::files::Time;

impl Db<'_> {
    pub fn hold(&self, held: &Held) -> Result {
        let nodes = held.set.entries.iter().flat_map(|entry| [&entry.before, &entry.after]).flatten();
        let size: u64 = nodes.map(|node| if let Content::File(blob) = &node.content { blob.length } else { 0 }).sum();
        let values =
            (&held.run_id, bytes(held.workspace.path()), json(&held.state())?, Time::now().0, size as i64, json(held)?);
        self.run("INSERT INTO held (run_id, workspace, state, touched, size, data) VALUES (?, ?, ?, ?, ?, ?)", values)
    }

    /// `just_applied` makes it the one that a bare undo takes back. With no entries left, it counts as discarded.
    pub fn update_held(&self, held: &Held, just_applied: bool) -> Result {
        let entries = &held.set.entries;
        let (state, data) =
            if entries.is_empty() { (ChangesState::Discarded, None) } else { (held.state(), Some(json(held)?)) };
        let sql = "UPDATE held SET state = ?, data = ?, touched = ?, applied = CASE \
                   WHEN ? THEN (SELECT coalesce(max(applied), 0) + 1 FROM held) WHEN ? THEN applied END WHERE run_id = ?";
        self.run(
            sql,
            (json(&state)?, data, Time::now().0, just_applied, entries.iter().any(|entry| entry.applied), &held.run_id),
        )
    }

    /// The run stays the one that a bare undo names, so that the undo fails and takes back no earlier run.
    pub fn drop_undo_data(&self, run_id: &str) -> Result {
        self.run("UPDATE held SET data = NULL WHERE run_id = ?", [run_id])
    }

    pub(super) fn held_state(&self, run_id: &str) -> Result<Option<ChangesState>> {
        self.one("SELECT state FROM held WHERE run_id = ?", [run_id], |row| row.get::<_, String>(0))?
            .map(|state| parse(&state))
            .transpose()
    }

    pub fn begin_journal(&self, id: &str, steps: &impl Serialize, phase: &impl Serialize) -> Result {
        self.run("INSERT INTO journal_steps VALUES (?, ?)", (id, json(steps)?))?;
        self.set_phase(id, phase)
    }

    pub fn set_phase(&self, id: &str, phase: &impl Serialize) -> Result {
        self.run("INSERT OR REPLACE INTO journal VALUES (?, ?)", (id, json(phase)?))
    }
}

impl Store {
    pub fn end_journal(&self, id: &str) -> Result {
        self.write_deferred(|db| {
            db.run("DELETE FROM journal WHERE id = ?", [id])?;
            db.run("DELETE FROM journal_steps WHERE id = ?", [id])
        })
    }

    /// The changes themselves are missing if they were discarded, or are older than `keep_seconds`.
    pub fn held(&self, run_id: &str, keep_seconds: u32) -> Result<Option<(ChangesState, Option<Held>)>> {
        let sql = "SELECT state, CASE WHEN touched >= ? THEN data END FROM held WHERE run_id = ?";
        let row = self.read(|db| {
            db.one(sql, (Time::now().0 - i64::from(keep_seconds), run_id), |row| {
                <(String, Option<String>)>::try_from(row)
            })
        })?;
        row.map(|(state, data)| Ok((parse(&state)?, data.as_deref().map(parse).transpose()?))).transpose()
    }

    /// The run last applied to a workspace that holds `within`.
    pub fn last_applied(&self, within: Option<&Path>) -> Result<Option<String>> {
        let sql = "SELECT run_id, workspace FROM held WHERE applied IS NOT NULL ORDER BY applied DESC";
        let rows = self.read(|db| db.all(sql, (), |row| Ok((row.get(0)?, path(row.get(1)?)))))?;
        Ok(rows
            .into_iter()
            .find(|(_, workspace)| within.is_some_and(|within| within.starts_with(workspace)))
            .map(|(run_id, _)| run_id))
    }

    /// Gives the runs whose changes it has dropped, which are never those of `needed_runs`.
    pub fn expire_held(&self, keep_seconds: u32, needed_runs: &[&str]) -> Result<Vec<String>> {
        let sql = "UPDATE held SET data = NULL, state = CASE WHEN state = ?1 THEN state ELSE ?2 END \
                   WHERE touched < ?3 AND data IS NOT NULL AND run_id NOT IN (SELECT value FROM json_each(?4)) \
                   RETURNING run_id";
        let oldest = Time::now().0 - i64::from(keep_seconds);
        let values = (json(&ChangesState::Applied)?, json(&ChangesState::Expired)?, oldest, json(&needed_runs)?);
        self.write(|db| db.all(sql, values, |row| row.get(0)))
    }

    pub fn held_bytes(&self) -> Result<u64> {
        let sum = self
            .read(|db| db.one("SELECT total(size) FROM held WHERE data IS NOT NULL", (), |row| row.get::<_, f64>(0)))?;
        Ok(sum.unwrap_or_default() as u64)
    }

    pub fn held_runs(&self) -> Result<HashSet<String>> {
        self.read(|db| db.all("SELECT run_id FROM held WHERE data IS NOT NULL", (), |row| row.get(0)))
            .map(HashSet::from_iter)
    }

    pub fn journals<Steps: DeserializeOwned, Phase: DeserializeOwned>(&self) -> Result<Vec<(Steps, Phase)>> {
        let sql = "SELECT data, phase FROM journal JOIN journal_steps USING (id)";
        let rows = self.read(|db| db.all(sql, (), |row| <(String, String)>::try_from(row)))?;
        rows.iter().map(|(steps, phase)| Ok((parse(steps)?, parse(phase)?))).collect()
    }
}
