//! What the daemon tells of its past and of itself.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Finding, OsText, RunResult};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunRecord {
    /// Without its output, which [`RunLogs`] has.
    #[serde(flatten)]
    pub result: RunResult,
    pub started: String,
    pub skill: Option<String>,
    /// The script's name, or the command's program.
    pub script: Option<String>,
    pub workspace: Option<String>,
    /// Of the skill, arguments, environment, policy and outputs. Arguments may hold secrets, so only this is kept.
    pub hashes: Map<String, Value>,
    pub protections: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RunLogs {
    pub stdout: OsText,
    pub stderr: OsText,
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditRecord {
    pub seq: i64,
    pub time: String,
    pub event: String,
    pub run_id: Option<String>,
    pub data: Value,
    pub hash: String,
}

/// Of a chain that is whole.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditReport {
    pub ok: bool,
    pub records: u64,
    /// The newest record's hash. Kept elsewhere, it shows a chain that was rewritten from start to end.
    pub head: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DaemonStatus {
    pub running: bool,
    pub pid: u32,
    pub version: String,
    pub socket: String,
    /// Whether the system service or systemd has started it, and will again.
    #[serde(default)]
    pub managed: bool,
    pub active_runs: usize,
    pub pool: PoolStatus,
}

/// Of a daemon that can read its settings and its database.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub ok: bool,
    pub version: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PoolStatus {
    pub ready: usize,
    /// How many it is filling up to.
    pub target: usize,
    /// How many are booting or being torn down.
    pub busy: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Doctor {
    /// The backend in use, if any works.
    pub sandbox: Option<String>,
    pub backends: Vec<BackendReport>,
    /// Each interpreter's name, and its path and version or why it is missing.
    pub interpreters: Vec<(String, String)>,
    pub findings: Vec<Finding>,
    /// How limits are enforced here, and where the sandbox in use differs from the others.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BackendReport {
    pub name: String,
    pub works: bool,
    /// Why it is or is not in use.
    pub reason: String,
    pub hint: Option<String>,
}
