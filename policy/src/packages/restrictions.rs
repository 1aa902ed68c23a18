//! Settings that restrict or redirect the resolution of requirements.

use std::collections::{BTreeMap, BTreeSet};

use nodejs_semver::Range;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::cooldown::{Cooldown, Cutoff};

/// For one ecosystem, from either a skill or the user. It is stored in environment records and is part of their ids:
/// every field is skipped when empty, so that a new field leaves existing ids unchanged.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restrictions {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub cooldowns: BTreeSet<Cooldown>,
    /// Packages that must not be installed from an index, each with the reason.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub unavailable: BTreeMap<String, String>,
    /// Requirement lines, by the uv option that takes them as a file.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requirement_files: BTreeMap<RequirementFile, BTreeSet<String>>,
    /// uv options that take one word, such as `resolution`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub resolver_options: BTreeMap<String, String>,
    /// In order of priority.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<SkillIndex>,
    /// No index or registry may be contacted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_index: bool,
    /// As the `overrides` of a `package.json`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub npm_overrides: BTreeMap<String, Json>,
    /// npm scopes that have a registry of their own.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub private_scopes: BTreeSet<String>,
    /// The npm lock was converted from a format that omits `bin`, `os` and peers, so npm has to fetch them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lock_lacks_metadata: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RequirementFile {
    Constraint,
    Override,
    Exclude,
    BuildConstraint,
}

impl RequirementFile {
    pub const ALL: [Self; 4] = [Self::Constraint, Self::Override, Self::Exclude, Self::BuildConstraint];

    /// The stem of the corresponding names in uv's and pip's settings.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Constraint => "constraint",
            Self::Override => "override",
            Self::Exclude => "exclude",
            Self::BuildConstraint => "build-constraint",
        }
    }
}

/// A Python index that a skill's manifest names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkillIndex {
    /// `http` or `https`, without credentials or a trailing slash.
    pub url: String,
    /// A page of links, as `find-links` takes.
    pub is_flat: bool,
    /// The dependency that comes from this index alone. With `None`, any package may come from it.
    pub package: Option<String>,
    pub marker: Option<String>,
}

impl Restrictions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn add_cooldown(&mut self, cutoff: Option<Cutoff>, packages: BTreeMap<String, Option<Cutoff>>) {
        if cutoff.is_some() || packages.values().any(Option::is_some) {
            self.cooldowns.insert(Cooldown { cutoff, packages });
        }
    }

    pub fn add_requirement_line(&mut self, file: RequirementFile, line: String) {
        self.requirement_files.entry(file).or_default().insert(line);
    }

    /// Where a key can have only one value, the value in `self` is kept.
    pub fn merge(&mut self, other: &Self) {
        fn merge_map<V: Clone>(own: &mut BTreeMap<String, V>, other: &BTreeMap<String, V>) {
            for (key, value) in other {
                own.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        self.cooldowns.extend(other.cooldowns.iter().cloned());
        merge_map(&mut self.unavailable, &other.unavailable);
        merge_map(&mut self.resolver_options, &other.resolver_options);
        merge_map(&mut self.npm_overrides, &other.npm_overrides);
        for (file, lines) in &other.requirement_files {
            self.requirement_files.entry(*file).or_default().extend(lines.iter().cloned());
        }
        let known: BTreeSet<_> = self.indexes.iter().map(SkillIndex::get_key).collect();
        self.indexes.extend(other.indexes.iter().filter(|index| !known.contains(&index.get_key())).cloned());
        self.private_scopes.extend(other.private_scopes.iter().cloned());
        self.no_index |= other.no_index;
        self.lock_lacks_metadata |= other.lock_lacks_metadata;
    }

    /// The range that `npm_overrides` puts in place of `range`, for the direct dependency `name`.
    pub fn find_npm_override(&self, name: &str, range: &str) -> Option<&str> {
        let parse_range = |text: &str| Range::parse(if text == "latest" { "*" } else { text }).ok();
        let overlaps =
            |other: &str| parse_range(range).zip(parse_range(other)).is_some_and(|(own, other)| own.allows_any(&other));
        // `name@RANGE` sorts between these two.
        let mut ranged = self.npm_overrides.range(format!("{name}@")..format!("{name}A"));
        let ranged = ranged.find(|(selector, _)| overlaps(&selector[name.len() + 1..])).map(|(_, value)| value);
        [self.npm_overrides.get(name), ranged].into_iter().flatten().find_map(|value| value["."].as_str())
    }
}

impl SkillIndex {
    pub(super) fn new(url: &str, is_flat: bool) -> Result<Self, String> {
        let remainder = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or_default();
        let authority = remainder.split('/').next().unwrap_or_default();
        let is_plain = url.len() <= 1000 && url.chars().all(|c| c.is_ascii_graphic() && c != '\\');
        // The message omits the URL, which may contain a password.
        if authority.is_empty() || authority.contains('@') || !is_plain {
            return Err("an index must be an http or https URL without credentials".into());
        }
        Ok(Self { url: url.trim_end_matches('/').into(), is_flat, package: None, marker: None })
    }

    fn get_key(&self) -> (String, Option<String>) {
        (self.package.as_ref().unwrap_or(&self.url).clone(), self.marker.clone())
    }
}
