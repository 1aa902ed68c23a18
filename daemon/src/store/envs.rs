//! Which installs the user has approved, and who uses each environment.

use std::path::{Path, PathBuf};

use blitz_policy::Digest;

use super::{Db, Store, VersionRecord, bytes, path, timestamp};
use crate::error::Result;
use crate::skills::Loaded;

pub struct EnvUse {
    pub folder: PathBuf,
    pub name: String,
    pub content_hash: String,
    pub time: String,
}

impl EnvUse {
    pub fn is_by_version(&self) -> bool {
        self.folder == Path::new(&self.content_hash) && !self.content_hash.is_empty()
    }
}

impl Db<'_> {
    /// A version's use has its id in place of a folder.
    pub fn keep_env(&self, env: &str, version: &VersionRecord) -> Result {
        let id = version.id.to_string();
        self.run(
            "INSERT OR REPLACE INTO env_uses VALUES (?, ?, ?, ?, ?)",
            (env, id.as_bytes(), version.to_string(), &id, timestamp()),
        )
    }
}

impl Store {
    pub fn is_install_approved(&self, list: &[String]) -> Result<bool> {
        let hash = Digest::of_json(&list).to_string();
        Ok(self.read(|db| db.one("SELECT 1 FROM installs WHERE hash = ?", [hash], |_| Ok(())))?.is_some())
    }

    pub fn approve_install(&self, list: &[String]) -> Result {
        self.write(|db| db.run("INSERT OR IGNORE INTO installs VALUES (?)", [Digest::of_json(&list).to_string()]))
    }

    pub fn note_env_use(&self, env: &str, skill: Option<&Loaded>) -> Result {
        if let Some(version) = skill.and_then(|loaded| loaded.version.as_ref()) {
            return self.write_deferred(|db| db.keep_env(env, &version.record));
        }
        let folder = skill.map_or(Path::new(""), |loaded| &loaded.files.path);
        let (name, hash) = skill
            .map_or(("exec", String::new()), |loaded| (loaded.skill.name(), loaded.skill.content_hash.to_string()));
        self.write_deferred(|db| {
            db.run(
                "INSERT OR REPLACE INTO env_uses VALUES (?, ?, ?, ?, ?)",
                (env, bytes(folder), name, hash, timestamp()),
            )
        })
    }

    pub fn env_uses(&self, env: &str) -> Result<Vec<EnvUse>> {
        self.read(|db| {
            db.all("SELECT folder, name, content_hash, time FROM env_uses WHERE env = ?", [env], |row| {
                Ok(EnvUse {
                    folder: path(row.get(0)?),
                    name: row.get(1)?,
                    content_hash: row.get(2)?,
                    time: row.get(3)?,
                })
            })
        })
    }

    pub fn forget_env(&self, env: &str) -> Result {
        self.write(|db| db.run("DELETE FROM env_uses WHERE env = ?", [env]))
    }
}
