//! Versions of skills, with their evidence and signatures.

use std::path::{Path, PathBuf};

use blitz_policy::Digest;
use blitz_policy::version::{Frozen, Signer};
use blitz_wire::{Evidence, VersionStatus};

use rusqlite::params_from_iter;
use rusqlite::types::Value;

use super::{Db, bytes, failed, json, parse, path, timestamp};
use crate::error::{Code, Result};

#[derive(Clone)]
pub struct VersionRecord {
    pub workspace: PathBuf,
    pub id: Digest,
    pub name: String,
    pub number: u32,
    pub status: VersionStatus,
    pub is_playbook: bool,
    pub is_head: bool,
    pub created: String,
    /// Both are of the folder that it was first cut from.
    pub content_hash: Digest,
    pub folder: PathBuf,
}

impl std::fmt::Display for VersionRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.name, self.number)
    }
}

#[derive(Clone, Copy)]
pub enum Which<'a> {
    All,
    Named(&'a str),
    Numbered(&'a str, u32),
    /// By the first hexadecimal digits of its id.
    Starting(&'a str),
    Source(Digest),
}

impl Db<'_> {
    /// By name and number.
    pub fn versions(&self, workspace: &Path, which: Which<'_>) -> Result<Vec<VersionRecord>> {
        let (condition, values) = match which {
            Which::All => ("true", vec![]),
            Which::Named(name) => ("name = ?2", vec![name.into()]),
            Which::Numbered(name, number) => ("name = ?2 AND number = ?3", vec![name.into(), number.to_string()]),
            Which::Starting(digits) => ("id >= ?2 AND id < ?3", vec![digits.into(), format!("{digits}g")]),
            Which::Source(source) => ("source = ?2", vec![source.to_string()]),
        };
        let values = [Value::Blob(bytes(workspace).into())].into_iter().chain(values.into_iter().map(Value::Text));
        let sql = format!(
            "SELECT id, name, number, status, is_playbook, created, content_hash, folder, \
             number = (SELECT max(number) FROM versions WHERE workspace = ?1 AND name = each.name) \
             FROM versions AS each WHERE workspace = ?1 AND {condition}"
        );
        type Row = (String, String, u32, String, bool, String, String, Vec<u8>, bool);
        let record = |(id, name, number, status, is_playbook, created, content_hash, folder, is_head): Row| {
            let (id, content_hash) = (id.parse().map_err(failed)?, content_hash.parse().map_err(failed)?);
            let (workspace, status, folder) = (workspace.into(), parse(&status)?, path(folder));
            Ok(VersionRecord {
                workspace,
                id,
                name,
                number,
                status,
                is_playbook,
                is_head,
                created,
                content_hash,
                folder,
            })
        };
        let rows = self.all(&sql, params_from_iter(values), |row| Row::try_from(row))?;
        let mut records: Vec<VersionRecord> = rows.into_iter().map(record).collect::<Result<_>>()?;
        records.sort_by(|a, b| (&a.name, a.number).cmp(&(&b.name, b.number)));
        Ok(records)
    }

    /// Gives the version that has this source, and says whether it is new.
    pub fn add_version(
        &self,
        workspace: &Path,
        frozen: &Frozen,
        content_hash: Digest,
        folder: &Path,
    ) -> Result<(VersionRecord, bool)> {
        let source = frozen.source();
        let find = || self.versions(workspace, Which::Source(source)).map(|mut found| found.pop());
        if let Some(existing) = find()? {
            return Ok((existing, false));
        }
        let (name, is_playbook) = (&frozen.name, frozen.playbook.is_some());
        let head = self.versions(workspace, Which::Named(name))?.pop();
        if head.as_ref().is_some_and(|head| head.is_playbook != is_playbook) {
            return Err(
                Code::Conflict.error(format!("{name} names both a playbook and a skill"), "Rename one of them.")
            );
        }
        let data = frozen.canonical();
        let (id, status) = (Digest::of(&data).to_string(), json(&VersionStatus::Candidate)?);
        self.run("INSERT OR REPLACE INTO snapshots VALUES (?, ?)", (&id, data))?;
        let number = head.map_or(1, |head| head.number + 1);
        self.run(
            "INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                bytes(workspace),
                &id,
                name,
                number,
                status,
                is_playbook,
                timestamp(),
                content_hash.to_string(),
                bytes(folder),
                source.to_string(),
            ),
        )?;
        self.audit("cut", None, &serde_json::json!({"skill": name, "version": number, "id": id}))?;
        Ok((find()?.ok_or_else(|| failed("the new version is missing"))?, true))
    }

    /// Checked against its id.
    pub fn frozen(&self, id: Digest) -> Result<Frozen> {
        let data =
            self.one("SELECT data FROM snapshots WHERE id = ?", [id.to_string()], |row| row.get::<_, String>(0))?;
        let damaged = || {
            Code::Corrupt
                .error(format!("the record of version {id} is damaged"), "Restore $BLITZ_HOME/state from a backup.")
        };
        parse(&data.filter(|data| Digest::of(data) == id).ok_or_else(damaged)?)
    }

    /// Of every workspace. Those that are retired are kept too, as a record of what ran.
    pub fn each_frozen(&self, mut visit: impl FnMut(Frozen)) -> Result {
        let ids = self.all("SELECT id FROM snapshots", (), |row| row.get::<_, String>(0))?;
        ids.iter().try_for_each(|id| self.frozen(id.parse().map_err(failed)?).map(&mut visit))
    }

    pub fn is_in_service(&self, id: &str) -> Result<bool> {
        let values = (id, json(&VersionStatus::Retired)?);
        Ok(self.one("SELECT 1 FROM versions WHERE id = ? AND status != ?", values, |_| Ok(()))?.is_some())
    }

    /// A retired version stays so.
    pub fn set_status(&self, version: &VersionRecord, status: VersionStatus) -> Result {
        let values =
            (json(&status)?, bytes(&version.workspace), version.id.to_string(), json(&VersionStatus::Retired)?);
        self.run("UPDATE versions SET status = ? WHERE workspace = ? AND id = ? AND status != ?", values)?;
        self.audit(
            "version",
            None,
            &serde_json::json!({"version": version.to_string(), "id": version.id, "status": status}),
        )
    }

    pub fn add_evidence(&self, version: &VersionRecord, evidence: &Evidence) -> Result {
        self.run(
            "INSERT INTO evidence VALUES (?, ?, ?)",
            (bytes(&version.workspace), version.id.to_string(), json(evidence)?),
        )
    }

    pub fn evidence(&self, version: &VersionRecord) -> Result<Vec<Evidence>> {
        let sql = "SELECT data FROM evidence WHERE workspace = ? AND id = ? ORDER BY rowid";
        let rows = self.all(sql, (bytes(&version.workspace), version.id.to_string()), |row| row.get::<_, String>(0))?;
        rows.iter().map(|data| parse(data)).collect()
    }

    pub fn add_signature(&self, id: Digest, signer: Signer, signature: &str) -> Result {
        self.run(
            "INSERT OR REPLACE INTO signatures VALUES (?, ?, ?)",
            (id.to_string(), String::from(signer), signature),
        )?;
        self.audit("sign", None, &serde_json::json!({"id": id, "signer": signer}))
    }

    /// Each signer and signature as stored, and not yet checked.
    pub fn signatures(&self, id: Digest) -> Result<Vec<(String, String)>> {
        self.all("SELECT signer, signature FROM signatures WHERE id = ?", [id.to_string()], |row| row.try_into())
    }
}
