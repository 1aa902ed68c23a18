//! The user's registries.

use blitz_wire::Registry;

use super::Db;
use crate::error::Result;

impl Db<'_> {
    pub fn registries(&self) -> Result<Vec<Registry>> {
        self.all("SELECT name, url, has_token FROM registries ORDER BY name", (), |row| {
            Ok(Registry { name: row.get(0)?, url: row.get(1)?, has_token: row.get(2)? })
        })
    }

    pub fn put_registry(&self, Registry { name, url, has_token }: &Registry) -> Result {
        self.run("INSERT OR REPLACE INTO registries VALUES (?, ?, ?)", (name, url, has_token))
    }

    /// The receipt, as JSON, of each install that is still in the audit chain.
    pub fn list_audited_installs(&self) -> Result<Vec<String>> {
        self.all("SELECT data FROM audit WHERE event = 'skill-install'", (), |row| row.get(0))
    }

    pub fn remove_registry(&self, name: &str) -> Result {
        self.run("DELETE FROM registries WHERE name = ?", [name])
    }
}
