//! Promoted playbooks, and releases.

use std::collections::BTreeMap;
use std::path::Path;

use blitz_policy::Digest;
use blitz_policy::version::Verified;
use blitz_wire::Evidence;
use serde::{Deserialize, Serialize};

use super::{Db, bytes, json, parse};
use crate::error::Result;

/// A playbook's try at its gates.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    /// Of the fields in its file.
    pub definition: Digest,
    pub verified: Verified,
    pub evidence: Evidence,
}

pub struct ReleaseRecord {
    pub name: String,
    pub digest: String,
    pub created: String,
    /// By the name of their skill.
    pub pins: BTreeMap<String, Digest>,
}

impl Db<'_> {
    /// Its last attempt, and the version that it is pinned to.
    pub fn playbook(&self, workspace: &Path, id: &str) -> Result<Option<(Attempt, Option<String>)>> {
        let sql = "SELECT data, version FROM playbooks WHERE workspace = ? AND id = ?";
        let row = self.one(sql, (bytes(workspace), id), |row| <(String, Option<String>)>::try_from(row))?;
        row.map(|(data, version)| Ok((parse(&data)?, version))).transpose()
    }

    pub fn add_attempt(&self, workspace: &Path, id: &str, attempt: &Attempt) -> Result {
        let sql = "INSERT INTO playbooks VALUES (?1, ?2, ?3, NULL) ON CONFLICT DO UPDATE SET data = ?3";
        self.run(sql, (bytes(workspace), id, json(attempt)?))?;
        let digest = attempt.verified.configuration_digest;
        self.audit(
            "playbook",
            None,
            &serde_json::json!({"id": id, "passed": attempt.evidence.passed, "digest": digest}),
        )
    }

    pub fn pin_playbook(&self, workspace: &Path, id: &str, version: Digest) -> Result {
        self.run(
            "UPDATE playbooks SET version = ? WHERE workspace = ? AND id = ?",
            (version.to_string(), bytes(workspace), id),
        )
    }

    /// All, or those with this name or digest. The oldest comes first.
    pub fn releases(&self, workspace: &Path, wanted: Option<&str>) -> Result<Vec<ReleaseRecord>> {
        let sql = "SELECT name, digest, created, pins FROM releases \
            WHERE workspace = ?1 AND (?2 IS NULL OR name = ?2 OR digest = ?2) ORDER BY rowid";
        let rows =
            self.all(sql, (bytes(workspace), wanted), |row| <(String, String, String, String)>::try_from(row))?;
        rows.into_iter()
            .map(|(name, digest, created, pins)| Ok(ReleaseRecord { name, digest, created, pins: parse(&pins)? }))
            .collect()
    }

    pub fn add_release(
        &self,
        workspace: &Path,
        ReleaseRecord { name, digest, created, pins }: &ReleaseRecord,
    ) -> Result {
        self.run(
            "INSERT INTO releases VALUES (?, ?, ?, ?, ?)",
            (bytes(workspace), name, digest, created, json(pins)?),
        )?;
        self.audit("release", None, &serde_json::json!({"name": name, "digest": digest, "pins": pins}))
    }
}
