//! One settings file as it is written. `None` means that the file does not say.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::daemon::DaemonTable;
use super::{SandboxChoice, Service, Size};
use crate::skill::Language;
use crate::version::Signer;
use crate::{Digest, HostPattern, Reason, Refusal, Tier};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SettingsFile {
    pub(super) skills: Skills,
    pub(super) daemon: Option<DaemonTable>,
    pub(super) service: Option<Service>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Skills {
    pub policy: PolicyTable,
    pub grants: BTreeMap<String, SkillGrant>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PolicyTable {
    pub sandbox: Option<SandboxChoice>,
    pub min_hitl_tier: Option<MinimumTier>,
    pub allow_hitl_bypass: Option<bool>,
    pub languages: Option<Vec<Language>>,
    pub network: Option<NetworkMode>,
    pub network_allow: Option<Vec<String>>,
    pub env_passthrough: Option<Vec<String>>,
    pub max_timeout_seconds: Option<NonZeroU32>,
    pub max_disk: Option<Size>,
    pub max_memory: Option<Size>,
    pub max_processes: Option<NonZeroU32>,
    pub max_cpus: Option<NonZeroU32>,
    pub max_output: Option<Size>,
    pub trusted_hashes: Vec<Digest>,
    pub trusted_signers: Vec<Signer>,
    pub deny_tools: Vec<String>,
    pub blocked_paths: Vec<String>,
    pub allowed_paths: Option<Vec<String>>,
    pub undeclared_writes: Option<UndeclaredWrites>,
    pub packages: PackagesTable,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PackagesTable {
    pub index: Option<String>,
    pub wheels_only: Option<bool>,
    pub require_hashes: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub npm: NpmTable,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct NpmTable {
    pub registry: Option<String>,
    pub require_exact: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

/// What the user gives a skill that declares nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SkillGrant {
    pub packages: Vec<String>,
    pub npm_packages: Vec<String>,
    pub hosts: Vec<HostPattern>,
    /// Each variable, with the hosts that may receive its value.
    pub secrets: BTreeMap<String, Vec<HostPattern>>,
    /// Variables of the caller's to pass as they are.
    pub env: Vec<String>,
}

/// The stricter comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum NetworkMode {
    Allowlist,
    None,
}

/// The stricter comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum UndeclaredWrites {
    Review,
    Deny,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct MinimumTier(pub Tier);

impl TryFrom<toml::Value> for MinimumTier {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let by_number = Tier::ALL.into_iter().find(|tier| value.as_integer() == Some(tier.number().into()));
        let by_name = || Tier::from_name(value.as_str()?).ok()?;
        by_number.or_else(by_name).map(Self).ok_or("the minimum tier is 0, 1, 2 or 3")
    }
}

impl SettingsFile {
    /// `name` is what errors call the file.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self, Refusal> {
        crate::toml_file::parse(bytes, name, Reason::InvalidSettings, "The manual's Policy page lists the settings")
    }
}
