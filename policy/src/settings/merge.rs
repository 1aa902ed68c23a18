//! The system's, the user's and the project's settings as one policy, in which the stricter side always wins.
//!
//! A setting starts from the user's value, else the system's, else the default. The system's and the project's
//! values then limit it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use serde::Serialize;

use super::file::{NetworkMode, PolicyTable, UndeclaredWrites};
use super::{Daemon, Sandbox, SandboxChoice, Service, SettingsFile, Size, SkillGrant};
use crate::packages::PythonRequirement;
use crate::skill::Language;
use crate::version::Signer;
use crate::{Blocked, Digest, Reason, Refusal, Tier};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Layers {
    pub system: SettingsFile,
    pub user: SettingsFile,
    pub project: SettingsFile,
}

#[derive(Debug)]
pub struct Policy {
    /// Of the settings that this was made from.
    pub hash: Digest,
    /// Of the system's, the user's and the project's alone.
    pub layer_hashes: [Digest; 3],
    pub blocked: Arc<Blocked>,
    pub daemon: Daemon,
    pub service: Service,
    pub limits: Limits,
    pub python: PackageRules,
    pub npm: PackageRules,
    pub wheels_only: bool,
    /// Settings of the project's that have no effect, because they would not tighten anything.
    pub ignored: Vec<&'static str>,
    pub(crate) preferred_sandbox: SandboxChoice,
    pub(crate) weakest_sandbox: Sandbox,
    pub(crate) min_tier: Tier,
    /// The minimum before other layers raise it. Raising it must not hand out the writes of a higher tier.
    pub(crate) own_min_tier: Tier,
    pub(crate) allow_bypass: bool,
    pub(crate) languages: Vec<Language>,
    pub(crate) network: bool,
    pub(crate) network_allow: Every,
    pub(crate) env_passthrough: Every,
    /// The limits that others put on a grant of the user's.
    pub(crate) env_caps: Every,
    pub(crate) network_caps: Every,
    pub(crate) max_timeout_seconds: u32,
    /// For each file that lists any: the only content that may run, and the signers who may vouch for more.
    pub(crate) trust_lists: Vec<(Vec<Digest>, Vec<Signer>)>,
    pub(crate) lists_waive_review: bool,
    pub(crate) deny_tools: GlobSet,
    pub(crate) deny_undeclared_writes: bool,
    pub(crate) grants: BTreeMap<String, SkillGrant>,
}

/// The most that one run may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub disk: Size,
    pub memory: Size,
    pub processes: u32,
    pub cpus: Option<u32>,
    /// Of each stream, in a result.
    pub output: Size,
}

#[derive(Debug)]
pub struct PackageRules {
    /// The index or registry, where it is not the installer's own.
    pub source: Option<String>,
    /// Whether each requirement must carry a hash (Python) or an exact version (npm).
    pub pinned: bool,
    pub(crate) allow: Every,
    deny: GlobSet,
}

impl PackageRules {
    /// `name` is normalised.
    pub fn denies(&self, name: &str) -> bool {
        self.deny.is_match(name)
    }
}

/// Lists of globs, all of which must have a name.
#[derive(Debug)]
pub(crate) struct Every(Vec<GlobSet>);

impl Every {
    fn new<L: AsRef<[String]>>(lists: impl IntoIterator<Item = L>, any_case: bool) -> Result<Self, String> {
        lists.into_iter().map(|list| globs(list.as_ref(), any_case)).collect::<Result<_, _>>().map(Self)
    }

    pub fn allows(&self, name: &str) -> bool {
        self.0.iter().all(|set| set.is_match(name))
    }
}

fn globs(patterns: &[String], any_case: bool) -> Result<GlobSet, String> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let glob = GlobBuilder::new(pattern).case_insensitive(any_case).build();
        set.add(glob.map_err(|error| format!("`{pattern}` is not a valid pattern: {}", error.kind()))?);
    }
    set.build().map_err(|error| error.to_string())
}

/// A project's patterns are unreviewed, and the time to match one path grows with their length and their wildcards.
fn check_project_patterns(project: &PolicyTable) -> Result<(), String> {
    const MAX_PATTERNS: usize = 2000;
    const MAX_BYTES: usize = 64 << 10;
    const MAX_WILDCARDS: usize = 2000;
    let packages = &project.packages;
    let optional_lists = [&project.network_allow, &project.env_passthrough, &project.allowed_paths];
    let package_lists = [&packages.allow, &packages.deny, &packages.npm.allow, &packages.npm.deny];
    let lists = [&project.deny_tools, &project.blocked_paths].into_iter().chain(package_lists);
    let patterns = Vec::from_iter(lists.chain(optional_lists.into_iter().flatten()).flatten());
    let byte_count: usize = patterns.iter().map(|pattern| pattern.len()).sum();
    let wildcard_count: usize = patterns.iter().map(|pattern| pattern.matches(['*', '?', '[', ',']).count()).sum();
    if patterns.len() > MAX_PATTERNS || byte_count > MAX_BYTES || wildcard_count > MAX_WILDCARDS {
        return Err(format!(
            "the project's settings have {} patterns with {wildcard_count} wildcards in {byte_count} bytes, and the \
             limits are {MAX_PATTERNS}, {MAX_WILDCARDS} and {MAX_BYTES}",
            patterns.len()
        ));
    }
    Ok(())
}

impl Layers {
    /// In paths, `~` stands for each of `homes`.
    pub fn policy(&self, homes: &[PathBuf]) -> Result<Policy, Refusal> {
        self.merge(homes).map_err(|problem| Reason::InvalidSettings.refuse(problem, "Correct it in the settings."))
    }

    fn tables(&self) -> [&PolicyTable; 3] {
        [&self.user, &self.system, &self.project].map(|file| &file.skills.policy)
    }

    /// The value that a setting starts from.
    fn own<T>(&self, key: impl Fn(&PolicyTable) -> Option<T>) -> Option<T> {
        self.tables().into_iter().take(2).find_map(key)
    }

    /// The values that limit it.
    fn caps<T>(&self, key: impl Fn(&PolicyTable) -> Option<T>) -> Vec<T> {
        self.tables().into_iter().skip(1).filter_map(key).collect()
    }

    fn each<T>(&self, key: impl Fn(&PolicyTable) -> Option<T> + Copy, default: T) -> Vec<T> {
        let mut values = self.caps(key);
        values.push(self.own(key).unwrap_or(default));
        values
    }

    fn highest<T: Ord + Copy>(&self, key: impl Fn(&PolicyTable) -> Option<T> + Copy, default: T) -> T {
        self.each(key, default).into_iter().max().unwrap_or(default)
    }

    fn lowest<T: Ord + Copy>(&self, key: impl Fn(&PolicyTable) -> Option<T> + Copy, default: T) -> T {
        self.each(key, default).into_iter().min().unwrap_or(default)
    }

    fn merge(&self, homes: &[PathBuf]) -> Result<Policy, String> {
        let [user, system, project] = self.tables();
        if self.user.service.is_some() {
            return Err("[service] belongs in the system's settings, and not in yours".into());
        }
        check_project_patterns(project)?;
        let languages = self.each(|table| table.languages.clone(), Language::CONFIGURABLE.to_vec());
        let lifted = self.each(|table| table.allowed_paths.clone(), Vec::new());
        let imposed = [&system.blocked_paths[..], &project.blocked_paths].concat();
        let blocked =
            Blocked::new(homes, &user.blocked_paths, &imposed, &Vec::from_iter(lifted.iter().map(Vec::as_slice)))?;
        let min_tier = |table: &PolicyTable| table.min_hitl_tier.map(|tier| tier.0);
        let trust_list = |table: &PolicyTable| {
            Some((table.trusted_hashes.clone(), table.trusted_signers.clone()))
                .filter(|(hashes, signers)| hashes.len() + signers.len() > 0)
        };
        let mut grants = self.system.skills.grants.clone();
        grants.extend(self.user.skills.grants.clone());
        Ok(Policy {
            hash: Digest::of_json(self),
            layer_hashes: [&self.system, &self.user, &self.project].map(Digest::of_json),
            blocked: Arc::new(blocked),
            daemon: Daemon::merge(self.user.daemon, self.system.daemon),
            service: self.system.service.clone().unwrap_or_default(),
            limits: Limits {
                disk: self.lowest(|table| table.max_disk, Size(4 << 30)).max(Size(1 << 20)),
                memory: self.lowest(|table| table.max_memory, Size(8 << 30)),
                processes: self.lowest(|table| table.max_processes.map(u32::from), 1024),
                cpus: self.tables().iter().filter_map(|table| table.max_cpus.map(u32::from)).min(),
                output: self.lowest(|table| table.max_output, Size(8 << 20)),
            },
            python: self.package_rules(
                |table| (&table.packages.index, &table.packages.allow, &table.packages.deny),
                self.highest(|table| table.packages.require_hashes, false),
                PythonRequirement::normalise_name,
            )?,
            npm: self.package_rules(
                |table| (&table.packages.npm.registry, &table.packages.npm.allow, &table.packages.npm.deny),
                self.highest(|table| table.packages.npm.require_exact, false),
                str::to_owned,
            )?,
            wheels_only: self.highest(|table| table.packages.wheels_only, true),
            ignored: self.ignored(),
            preferred_sandbox: self.own(|table| table.sandbox).unwrap_or_default(),
            weakest_sandbox: self.highest(|table| table.sandbox.map(SandboxChoice::floor), Sandbox::Landlock),
            min_tier: self.highest(min_tier, Tier::AuditedWrite),
            own_min_tier: self.own(min_tier).unwrap_or(Tier::AuditedWrite),
            allow_bypass: self.lowest(|table| table.allow_hitl_bypass, false),
            languages: Language::CONFIGURABLE
                .into_iter()
                .filter(|l| languages.iter().all(|list| list.contains(l)))
                .collect(),
            network: self.highest(|table| table.network, NetworkMode::Allowlist) == NetworkMode::Allowlist,
            network_allow: Every::new(self.each(|table| table.network_allow.clone(), Vec::new()), false)?,
            env_passthrough: Every::new(self.each(|table| table.env_passthrough.clone(), Vec::new()), false)?,
            env_caps: Every::new(self.caps(|table| table.env_passthrough.clone()), false)?,
            network_caps: Every::new(self.caps(|table| table.network_allow.clone()), false)?,
            max_timeout_seconds: self.lowest(|table| table.max_timeout_seconds.map(u32::from), 300),
            trust_lists: self.tables().into_iter().filter_map(trust_list).collect(),
            lists_waive_review: trust_list(user).or(trust_list(system)).is_some(),
            deny_tools: globs(&self.tables().map(|table| &table.deny_tools[..]).concat(), true)?,
            deny_undeclared_writes: self.highest(|table| table.undeclared_writes, UndeclaredWrites::Review)
                == UndeclaredWrites::Deny,
            grants,
        })
    }

    fn package_rules(
        &self,
        keys: impl Fn(&PolicyTable) -> (&Option<String>, &Vec<String>, &Vec<String>),
        pinned: bool,
        normalise: fn(&str) -> String,
    ) -> Result<PackageRules, String> {
        let [user, system, project] = self.tables().map(keys);
        let normalised = |list: &Vec<String>| list.iter().map(|name| normalise(name)).collect::<Vec<_>>();
        let allow = [user.1, system.1, project.1].into_iter().filter(|list| !list.is_empty()).map(normalised);
        Ok(PackageRules {
            source: system.0.clone().or(user.0.clone()),
            pinned,
            allow: Every::new(allow, true)?,
            deny: globs(&[user.2, system.2, project.2].map(normalised).concat(), true)?,
        })
    }

    fn ignored(&self) -> Vec<&'static str> {
        let packages = &self.project.skills.policy.packages;
        let found = [
            (!self.project.skills.grants.is_empty(), "[skills.grants]"),
            (self.project.daemon.is_some(), "[daemon]"),
            (self.project.service.is_some(), "[service]"),
            (packages.index.is_some(), "index"),
            (packages.npm.registry.is_some(), "registry"),
        ];
        found.into_iter().filter_map(|(present, name)| present.then_some(name)).collect()
    }
}

impl Policy {
    /// The backends that a run may use, in the order to try them.
    pub fn sandboxes(&self, asked: Option<SandboxChoice>) -> Result<Vec<Sandbox>, Refusal> {
        let strong_enough = |choice: SandboxChoice| -> Vec<Sandbox> {
            choice.candidates().into_iter().filter(|each| *each >= self.weakest_sandbox).collect()
        };
        let allowed = strong_enough(asked.unwrap_or(self.preferred_sandbox));
        match asked {
            _ if !allowed.is_empty() => Ok(allowed),
            None => Ok(strong_enough(SandboxChoice::Auto)),
            Some(_) => Err(Reason::Policy.refuse(
                format!("the policy allows no sandbox weaker than {}", self.weakest_sandbox.name()),
                "Leave out --sandbox, or change `sandbox` under [skills.policy].",
            )),
        }
    }

    pub fn trusts_signer(&self, signer: Signer) -> bool {
        self.trust_lists.iter().any(|(_, signers)| signers.contains(&signer))
    }

    /// Whether settings give this name something that another skill could gain by taking it.
    pub fn privileges_name(&self, name: &str) -> bool {
        self.grants.contains_key(name) || self.network_allow.allows(name)
    }
}
