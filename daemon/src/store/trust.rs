//! The content that the user has trusted.

use std::path::{Path, PathBuf};

use blitz_policy::{Digest, Manifest};

use super::{Db, Store, bytes, json, parse, path};
use crate::error::Result;

pub struct TrustRecord<'a> {
    pub content_hash: Digest,
    pub path: &'a Path,
    pub name: &'a str,
    /// The workspace and the hash of its settings, if the trust is the project's.
    pub project: Option<(&'a Path, Digest)>,
    pub manifest: &'a Manifest,
}

impl Db<'_> {
    pub fn trust(&self, record: &TrustRecord<'_>) -> Result {
        let (project, settings) =
            record.project.map(|(project, settings)| (bytes(project), settings.to_string())).unzip();
        let values = (
            record.content_hash.to_string(),
            bytes(record.path),
            record.name,
            project,
            settings,
            json(record.manifest)?,
        );
        self.run("INSERT INTO trust VALUES (?, ?, ?, ?, ?, ?)", values)
    }

    /// Forgets this content wherever it lies, and all that was ever trusted in this folder.
    pub fn untrust(&self, content_hash: Digest, folder: &Path) -> Result {
        self.run("DELETE FROM trust WHERE content_hash = ? OR path = ?", (content_hash.to_string(), bytes(folder)))
    }

    pub(super) fn list_trusted_manifests(&self) -> Result<Vec<Manifest>> {
        let sql = "SELECT manifest FROM trust WHERE rowid IN (SELECT max(rowid) FROM trust GROUP BY path)";
        self.all(sql, (), |row| row.get::<_, String>(0))?.iter().map(|manifest| parse(manifest)).collect()
    }

    pub fn untrust_project(&self, project: &Path) -> Result {
        self.run("DELETE FROM trust WHERE project = ?", [bytes(project)])
    }
}

impl Store {
    pub fn is_trusted(&self, content_hash: Digest, workspace: Option<&Path>, settings: Digest) -> Result<bool> {
        let sql = "SELECT 1 FROM trust WHERE content_hash = ? AND (project IS NULL OR (project = ? AND project_settings = ?))";
        Ok(self
            .read(|db| db.one(sql, (content_hash.to_string(), workspace.map(bytes), settings.to_string()), |_| Ok(())))?
            .is_some())
    }

    /// The folder and content of each skill trusted under this name, the earliest first.
    pub fn trusted_as(&self, name: &str) -> Result<Vec<(PathBuf, String)>> {
        self.read(|db| {
            db.all("SELECT path, content_hash FROM trust WHERE name = ? ORDER BY rowid", [name], |row| {
                Ok((path(row.get(0)?), row.get(1)?))
            })
        })
    }

    pub fn last_trusted_in(&self, folder: &Path) -> Result<Option<Manifest>> {
        let sql = "SELECT manifest FROM trust WHERE path = ? ORDER BY rowid DESC";
        self.read(|db| db.one(sql, [bytes(folder)], |row| row.get::<_, String>(0)))?
            .map(|manifest| parse(&manifest))
            .transpose()
    }

    /// What a later review may need to compare with: the newest trusted content of each folder.
    pub fn trusted_manifests(&self) -> Result<Vec<Manifest>> {
        self.read(|db| db.list_trusted_manifests())
    }
}
