//! Registries, and the skills that are installed from them or from git.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, OsText};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Registry {
    pub name: String,
    /// Of its index.
    pub url: String,
    /// Whether it was added with a token. The client keeps that, and sends it with each request.
    pub has_token: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RegistryRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// A new one is by default named after its index.
    pub name: Option<String>,
    /// The address or the path of the index to add.
    pub url: Option<String>,
    /// Used to read the index, and not stored.
    pub token: Option<String>,
}

/// The body of `search`, `install`, `update` and `uninstall`. Each uses the fields that it needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct InstallRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// What to search for, or the skills to update or uninstall. An update takes all by default.
    pub words: Vec<String>,
    /// What to install: `REGISTRY/NAME`, perhaps with `@VERSION`, or a git URL.
    pub source: Option<String>,
    /// The skill's folder within a repository.
    pub path: Option<String>,
    /// A branch, tag or commit.
    pub revision: Option<String>,
    /// Means the workspace's `.agents/skills` alone.
    pub project: bool,
    /// Drops local edits, and replaces what was installed from elsewhere.
    pub force: bool,
    /// By the URL of their registry.
    pub tokens: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Offered {
    pub registry: String,
    pub name: String,
    pub version: String,
    pub description: String,
    pub sha256: String,
    pub castor_id: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct SearchResult {
    pub skills: Vec<Offered>,
    /// The registries that could not be read, and the entries that were passed over.
    pub problems: Vec<Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InstallState {
    Installed,
    Updated,
    Current,
    Removed,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Installed {
    pub name: String,
    pub path: String,
    pub state: InstallState,
    /// The registry's name, or the repository's URL.
    pub source: String,
    /// The registry's version, or the commit.
    pub version: String,
    /// The one that it replaced.
    pub previous: Option<String>,
    /// Whether it has scripts that are not trusted yet.
    pub needs_review: bool,
    /// Why its update failed. That keeps no other skill from being updated.
    pub error: Option<Error>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PackRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// By default, the project's.
    pub skills: Vec<OsText>,
    /// The folder of the archives and `index.json`. By default, `registry` in the workspace.
    pub out: Option<OsText>,
    /// The registry's name in the index.
    pub name: Option<String>,
    /// Replaces a version that was packed with other content.
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Packed {
    pub name: String,
    pub version: String,
    pub archive: String,
    pub sha256: String,
    /// Its blocked files.
    pub left_out: Vec<String>,
}
