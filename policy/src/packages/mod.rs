//! The packages that a run asks for.

mod budget;
mod closure;
pub mod cooldown;
mod directory;
pub mod edit;
mod ini;
mod lock_graph;
mod locks;
mod manifests;
mod npm_manifest;
mod npm_settings;
mod pnpm;
mod project;
mod python_indexes;
mod python_locks;
mod requirement;
mod requirements_file;
mod restrictions;
pub mod uv_settings;
mod yaml;
mod yarn;

use std::collections::{BTreeMap, BTreeSet};

pub use budget::Budget;
pub use closure::InstalledPackages;
pub use ini::read_ini;
pub use locks::npm as read_npm_lock;
pub(crate) use manifests::Manifests;
pub use npm_settings::read_npmrc_cooldowns;
use pep508_rs::pep440_rs::{Version, VersionSpecifiers};
pub use requirement::{NpmRequirement, PythonRequirement};
pub use requirements_file::read_requirements;
pub use restrictions::{RequirementFile, Restrictions, SkillIndex};

use crate::{Reason, Refusal};

/// Each pin of a package is compared with each requirement of it, on every run.
const MAX_REQUIREMENTS_PER_PACKAGE: usize = 32;
const MAX_PINS_PER_PACKAGE: usize = 256;

/// Sorted and without repeats, so that the same needs compare equal however they were written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packages {
    pub python: BTreeSet<PythonRequirement>,
    /// The versions and hashes that lock files give to whichever of these packages get installed.
    pub python_pins: BTreeSet<PythonRequirement>,
    /// From `-c` files. Unlike a pin, a constraint is never stale.
    pub python_constraints: BTreeSet<PythonRequirement>,
    pub python_restrictions: Restrictions,
    /// A Python restriction that cannot be honoured. It refuses only the runs that would resolve Python packages.
    pub(crate) python_refusal: Option<Refusal>,
    /// The skill replaces the default Python index, which is for the user alone to choose.
    pub names_unused_index: bool,
    /// Version specifiers, all of which the interpreter must meet.
    pub requires_python: BTreeSet<String>,
    pub npm: BTreeSet<NpmRequirement>,
    /// As the `packages` of a `package-lock.json`, without any address.
    pub npm_lock: BTreeMap<String, serde_json::Value>,
    pub npm_restrictions: Restrictions,
    /// As `python_refusal`.
    pub(crate) npm_refusal: Option<Refusal>,
}

fn not_plain(problem: String) -> Refusal {
    Reason::Policy.refuse(problem, "Name the package, and its versions if they matter.")
}

impl Packages {
    pub fn is_empty(&self) -> bool {
        self.python.is_empty() && self.npm.is_empty()
    }

    /// Each requirement as a person would write it.
    pub fn list(&self) -> Vec<String> {
        let python = self.python.iter().map(|each| each.text.clone());
        python.chain(self.npm.iter().map(|each| format!("{each} (npm)"))).collect()
    }

    pub(crate) fn add_python(&mut self, text: &str) -> Result<(), Refusal> {
        self.python.insert(text.parse().map_err(not_plain)?);
        Ok(())
    }

    pub(crate) fn add_npm(&mut self, text: &str) -> Result<(), Refusal> {
        self.npm.insert(text.parse().map_err(not_plain)?);
        Ok(())
    }

    fn require_python(&mut self, text: &str) -> Result<(), Refusal> {
        let text = text.trim();
        // A bare version is no specifier, but its meaning is plain.
        let spelled = if text.starts_with(|c: char| c.is_ascii_digit()) { format!("=={text}.*") } else { text.into() };
        let specifiers: VersionSpecifiers = spelled.parse().map_err(|_| {
            Reason::InvalidSkill.refuse(format!("`{text}` is not a range of Python versions"), "Write it like >=3.11.")
        })?;
        self.requires_python.extend(specifiers.iter().map(ToString::to_string));
        Ok(())
    }

    /// All of `requires_python` as one specifier.
    pub fn python_range(&self) -> String {
        Vec::from_iter(self.requires_python.iter().cloned()).join(",")
    }

    pub fn accepts_python(&self, version: &str) -> bool {
        let release = version.split(|c: char| !c.is_ascii_digit() && c != '.').next().unwrap_or_default();
        let meets =
            |text: &String| Some(text.parse::<VersionSpecifiers>().ok()?.contains(&release.parse::<Version>().ok()?));
        self.requires_python.iter().all(|text| meets(text) == Some(true))
    }

    fn list_python_names(&self) -> BTreeSet<String> {
        self.python.iter().map(|each| each.name.clone()).collect()
    }

    /// The URLs of the indexes that the skill adds, without repeats.
    pub fn list_skill_indexes(&self) -> BTreeSet<&str> {
        let indexes = self.python_restrictions.indexes.iter().filter(|_| !self.python.is_empty());
        indexes.map(|index| index.url.as_str()).collect()
    }

    /// Where both lock a package, the lock in `self` is kept.
    fn extend(&mut self, other: &Self) {
        self.python.extend(other.python.iter().cloned());
        let pinned: BTreeSet<String> = self.python_pins.iter().map(|pin| pin.name.clone()).collect();
        self.python_pins.extend(other.python_pins.iter().filter(|pin| !pinned.contains(&pin.name)).cloned());
        self.python_constraints.extend(other.python_constraints.iter().cloned());
        self.python_restrictions.merge(&other.python_restrictions);
        self.python_refusal = self.python_refusal.take().or_else(|| other.python_refusal.clone());
        self.names_unused_index |= other.names_unused_index;
        self.requires_python.extend(other.requires_python.iter().cloned());
        self.npm.extend(other.npm.iter().cloned());
        // A top-level package is taken together with all that is nested in it, or not at all.
        let is_locked = |path: &str| self.npm_lock.contains_key(path.split("/node_modules/").next().unwrap_or(path));
        let added = Vec::from_iter(other.npm_lock.iter().filter(|(path, _)| !is_locked(path)));
        self.npm_lock.extend(added.into_iter().map(|(path, entry)| (path.clone(), entry.clone())));
        self.npm_restrictions.merge(&other.npm_restrictions);
        self.npm_refusal = self.npm_refusal.take().or_else(|| other.npm_refusal.clone());
    }

    fn count_entries(&self) -> usize {
        self.python.len() + self.python_pins.len() + self.python_restrictions.indexes.len()
    }

    /// About the bytes that a copy takes.
    fn estimate_size(&self) -> usize {
        let python = self.python.iter().chain(&self.python_pins).chain(&self.python_constraints);
        let python_bytes: usize =
            python.map(|each| 128 + each.text.len() + size_of::<crate::Digest>() * each.hashes.len()).sum();
        let others =
            (&self.requires_python, &self.npm, &self.npm_lock, &self.python_restrictions, &self.npm_restrictions);
        python_bytes + 4 * serde_json::to_vec(&others).map_or(0, |json| json.len())
    }

    fn check_requirement_count(&self) -> Result<(), Refusal> {
        for (all, limit) in [(&self.python, MAX_REQUIREMENTS_PER_PACKAGE), (&self.python_pins, MAX_PINS_PER_PACKAGE)] {
            let names = || all.iter().map(|each| &each.name);
            if let Some((name, _)) = names().zip(names().skip(limit)).find(|(first, last)| first == last) {
                return Err(manifests::malformed(format!("{name} has more than {limit} requirements or pins")));
            }
        }
        Ok(())
    }

    /// A requirement that rules out its locked version wins, as it would when the lock is next updated.
    /// An overridden requirement rules out nothing.
    pub(crate) fn drop_stale_pins(&mut self) {
        let overrides =
            self.python_restrictions.requirement_files.get(&RequirementFile::Override).into_iter().flatten();
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '-';
        let overridden: BTreeSet<&str> = overrides.filter_map(|line| line.split(|c| !is_in_name(c)).next()).collect();
        let mut by_name = BTreeMap::<&str, Vec<&PythonRequirement>>::new();
        for each in self.python.iter().filter(|each| !overridden.contains(each.name.as_str())) {
            by_name.entry(&each.name).or_default().push(each);
        }
        let is_current =
            |pin: &PythonRequirement| by_name.get(pin.name.as_str()).into_iter().flatten().all(|each| each.admits(pin));
        self.python_pins.retain(|pin| !self.python.is_empty() && is_current(pin));
    }
}
