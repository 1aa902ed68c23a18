//! The variables, network, secrets and packages that a run gets.

use std::collections::{BTreeMap, BTreeSet};

use super::{Ask, HostPattern, Network, Subject};
use crate::packages::{NpmRequirement, Packages};
use crate::settings::{PackageRules, Policy, SkillGrant};
use crate::skill::{Hints, Skill};
use crate::version::Resolved;
use crate::{Reason, Refusal};

/// The names that are passed, and those that are withheld. A secret is neither: its value never enters a sandbox.
pub(super) fn variables(policy: &Policy, hints: &Hints, given: &SkillGrant) -> (Vec<String>, Vec<String>) {
    let asked: BTreeSet<&String> = hints.variables.iter().chain(&given.env).collect();
    let passes = |name: &String| {
        policy.env_passthrough.allows(name) || (given.env.contains(name) && policy.env_caps.allows(name))
    };
    asked.into_iter().filter(|name| !given.secrets.contains_key(*name)).cloned().partition(passes)
}

/// What the skill gets by its name.
pub(super) fn network(policy: &Policy, skill: Option<&Skill>, given: &SkillGrant, notes: &mut Vec<String>) -> Network {
    let Some(skill) = skill else { return Network::Off };
    let (name, declared) = (skill.name(), skill.definition.hints.network);
    let hosts: BTreeSet<HostPattern> = given.hosts.iter().chain(given.secrets.values().flatten()).cloned().collect();
    if !declared && hosts.is_empty() {
        return Network::Off;
    }
    let why_not = if !policy.network {
        "the policy has `network = \"none\"`".to_owned()
    } else if !given.hosts.is_empty() && policy.network_caps.allows(name) {
        return Network::Hosts(hosts);
    } else if declared && policy.network_allow.allows(name) {
        return Network::Public(hosts);
    } else if !hosts.is_empty() && policy.network_caps.allows(name) {
        return Network::Hosts(hosts);
    } else {
        format!("\"{name}\" is not in `network_allow` under [skills.policy]")
    };
    notes.push(format!("{name} runs without the network: {why_not}"));
    Network::Off
}

pub(super) fn secrets(policy: &Policy, given: &SkillGrant, network: &Network) -> BTreeMap<String, Vec<HostPattern>> {
    let usable = |name: &String| *network != Network::Off && policy.env_caps.allows(name);
    given.secrets.clone().into_iter().filter(|(name, _)| usable(name)).collect()
}

pub(super) fn with_asked_hosts(policy: &Policy, network: Network, asked: &[HostPattern]) -> Result<Network, Refusal> {
    if asked.is_empty() {
        return Ok(network);
    }
    if !policy.network {
        return Err(Reason::Policy.refuse(
            "--allow-host is refused, because the policy has `network = \"none\"`",
            "Set `network = \"allowlist\"` under [skills.policy].",
        ));
    }
    let with = |hosts: BTreeSet<HostPattern>| hosts.into_iter().chain(asked.iter().cloned()).collect();
    Ok(match network {
        Network::Off => Network::Hosts(with(BTreeSet::new())),
        Network::Hosts(hosts) => Network::Hosts(with(hosts)),
        Network::Public(hosts) => Network::Public(with(hosts)),
    })
}

impl Policy {
    /// All that a run would have installed.
    pub fn packages_for(&self, ask: &Ask<'_>) -> Result<Packages, Refusal> {
        let (declared, script) = match ask.subject {
            Subject::Script(script) => (Some(&script.packages), Some(script.name.as_str())),
            Subject::Command(_) => (ask.skill.map(|skill| &skill.packages), None),
        };
        let given = self.given_to(ask.skill);
        let mut packages = declared.map_or_else(|| Ok(Packages::default()), |declared| (**declared).clone())?;
        ask.options.with.iter().chain(&given.packages).try_for_each(|text| packages.add_python(text))?;
        ask.options.with_npm.iter().chain(&given.npm_packages).try_for_each(|text| packages.add_npm(text))?;
        packages.drop_stale_pins();
        if let Some(version) = ask.skill.and_then(|skill| skill.version.as_ref()) {
            Resolved::pin_for(&version.packages, script, &mut packages);
        }
        check_all(self, packages)
    }

    /// For requirements that are about to be written into a manifest.
    pub fn check_packages(&self, python: &[String], npm: &[String]) -> Result<Packages, Refusal> {
        let mut packages = Packages::default();
        python.iter().try_for_each(|text| packages.add_python(text))?;
        npm.iter().try_for_each(|text| packages.add_npm(text))?;
        check_all(self, packages)
    }
}

fn check_all(policy: &Policy, packages: Packages) -> Result<Packages, Refusal> {
    let python_refusal = packages.python_refusal.as_ref().filter(|_| !packages.python.is_empty());
    if let Some(refusal) = python_refusal.or(packages.npm_refusal.as_ref().filter(|_| !packages.npm.is_empty())) {
        return Err(refusal.clone());
    }
    // Only a list that allows every name matches the empty one.
    if let Some(url) = packages.list_skill_indexes().first().filter(|_| !policy.python.allow.allows("")) {
        return Err(Reason::Policy.refuse(
            format!("the skill takes packages from {url}, and `allow` lists packages of your own index"),
            "Remove that index from the skill, or `allow` from [skills.policy.packages].",
        ));
    }
    for each in &packages.python {
        check(&policy.python, "[skills.policy.packages]", &each.name, !each.hashes.is_empty(), "require_hashes")?;
    }
    for each in &packages.npm {
        let is_locked = packages.npm_lock.contains_key(&format!("node_modules/{}", each.name));
        // An override replaces the range, and with an alias the package too.
        let effective = match packages.npm_restrictions.find_npm_override(&each.name, &each.range) {
            Some(range) => {
                range.strip_prefix("npm:").map_or_else(|| NpmRequirement::new(&each.name, range), str::parse)
            }
            None => Ok(each.clone()),
        };
        let effective = effective.map_err(|problem| Reason::InvalidSkill.refuse(problem, "Correct that override."))?;
        let is_pinned = effective.is_exact() || is_locked;
        check(&policy.npm, "[skills.policy.packages.npm]", &effective.name, is_pinned, "require_exact")?;
    }
    Ok(packages)
}

fn check(rules: &PackageRules, table: &str, name: &str, pinned: bool, pin_key: &str) -> Result<(), Refusal> {
    let (problem, hint) = if rules.denies(name) {
        ("is denied", format!("Take it out of `deny` under {table}."))
    } else if !rules.allow.allows(name) {
        ("is not on the allow list", format!("Add it to `allow` under {table}."))
    } else if rules.pinned && !pinned {
        ("is not pinned", format!("Pin it as `{pin_key}` under {table} demands."))
    } else {
        return Ok(());
    };
    Err(Reason::Policy.refuse(format!("the package {name} {problem}"), hint))
}
