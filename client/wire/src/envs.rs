//! Environments: the packages that have been installed for scripts.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Context;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EnvRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// Which to remove or refresh. A refresh takes all by default.
    pub ids: Vec<String>,
    /// Prunes also those that a skill still needs.
    pub all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EnvView {
    pub id: String,
    /// `python`, `npm`, or `interpreter` for a Python that uv installed.
    pub kind: String,
    pub path: String,
    pub requirements: Vec<String>,
    /// The version of each package in it.
    pub packages: BTreeMap<String, String>,
    /// The version of the interpreter that it is for.
    pub interpreter: String,
    /// The skills that have used it, and `exec`.
    pub users: Vec<String>,
    pub size_bytes: u64,
    pub last_used: String,
    pub in_use: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Refreshed {
    pub id: String,
    /// Each package that differs, with its version before and after.
    pub changes: Vec<(String, Option<String>, Option<String>)>,
}
