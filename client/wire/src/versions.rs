//! Versions of skills, playbooks and releases. All of them belong to a workspace.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Context, OsText};

/// The body of the routes for versions, playbooks and releases. Each uses the fields that it needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VersionRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// The skill, playbook or release. A version is `NAME@NUMBER`, `NAME@ID`, its id, or `NAME` for the head.
    pub name: Option<OsText>,
    /// Answers the questions of the installs and runs that this takes.
    pub yes: bool,
    /// Answers only these: each is the message of an earlier `NEEDS_APPROVAL`.
    pub approved: Vec<String>,
    /// The Ed25519 key to sign with, as a PEM file. By default, the user's own.
    pub key: Option<OsText>,
    /// Verifies only if this signer is among the version's.
    pub signer: Option<String>,
    /// The versions of a new release.
    pub pins: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum VersionStatus {
    Candidate,
    Eligible,
    Retired,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Version {
    /// The SHA-256 of the RFC 8785 form of `snapshot`.
    pub id: String,
    pub name: String,
    /// Its number.
    pub version: u32,
    pub status: VersionStatus,
    /// `folder` or `playbook`.
    pub origin: String,
    /// Whether it is the skill's latest.
    pub head: bool,
    /// Whether this request has made it.
    pub created: bool,
    pub created_at: String,
    /// Of the folder that it was cut from, whose trust it has.
    pub content_hash: String,
    /// Each attempt to promote it, the latest last.
    pub evidence: Vec<Evidence>,
    pub signatures: Vec<Signature>,
    /// Only where one version is asked for.
    pub snapshot: Option<serde_json::Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub time: String,
    pub passed: bool,
    pub policy_hash: String,
    pub cases: Vec<CaseResult>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CaseResult {
    pub name: String,
    pub run_id: String,
    pub sandbox: Option<String>,
    pub exit_code: Option<i32>,
    /// The start of each. Evidence is kept for good, and the run's own record is not.
    pub stdout: String,
    pub stderr: String,
    /// As in that record.
    pub hashes: serde_json::Map<String, serde_json::Value>,
    /// Empty if it passed.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Signature {
    pub signer: String,
    /// In hexadecimal.
    pub signature: String,
    /// Whether `trusted_signers` lists it.
    pub trusted: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Playbook {
    pub id: String,
    pub path: String,
    pub description: String,
    pub trigger: String,
    /// Whether its gates have passed it as it now stands.
    pub promoted: bool,
    /// Of the `system`, `user` and `project` settings under which they did.
    pub policy_hashes: BTreeMap<String, String>,
    pub configuration_digest: Option<String>,
    pub evidence: Option<Evidence>,
    /// The version that it was last converted into.
    pub skill_version_id: Option<String>,
    /// What is wrong with the file.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Release {
    pub name: String,
    /// Of its pins alone.
    pub digest: String,
    /// Whether this request has made it.
    pub created: bool,
    pub created_at: String,
    pub pins: Vec<Pin>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Pin {
    pub name: String,
    pub version: u32,
    pub id: String,
    pub status: VersionStatus,
}
