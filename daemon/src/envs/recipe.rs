//! All that decides what an environment holds. Equal recipes share one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use blitz_policy::Digest;
use blitz_policy::packages::{Packages, PythonRequirement, Restrictions};
use blitz_policy::settings::Policy;
use serde::{Deserialize, Serialize};

use super::Mirror;
use crate::host::Interpreter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Python,
    Npm,
    /// A Python that uv installs.
    Interpreter,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub kind: Kind,
    /// Lines of a requirements file, `name@range`s, or version specifiers.
    pub requirements: Vec<String>,
    /// Lines of a constraints file.
    pub pins: Vec<String>,
    pub lock: BTreeMap<String, serde_json::Value>,
    pub executable: PathBuf,
    pub version: String,
    /// As in [`Mirror::sources`].
    pub sources: BTreeMap<String, String>,
    pub wheels_only: bool,
    /// For indirect dependencies too.
    pub require_hashes: bool,
    // The fields from here on are skipped when empty, so that they leave the ids of older recipes unchanged.
    /// The lines of `pins` whose files have known hashes, with those hashes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hashes: Vec<String>,
    #[serde(default, skip_serializing_if = "Restrictions::is_empty")]
    pub skill_restrictions: Restrictions,
    #[serde(default, skip_serializing_if = "Restrictions::is_empty")]
    pub user_restrictions: Restrictions,
}

fn lines(all: &BTreeSet<PythonRequirement>) -> Vec<String> {
    all.iter().map(PythonRequirement::line).collect()
}

impl Recipe {
    fn new(kind: Kind, requirements: Vec<String>, interpreter: Option<&Interpreter>, mirror: &Mirror) -> Self {
        let (executable, version) =
            interpreter.map(|found| (found.executable.clone(), found.version.clone())).unwrap_or_default();
        let sources = mirror.sources.clone();
        Self {
            kind,
            requirements,
            pins: Vec::new(),
            lock: BTreeMap::new(),
            executable,
            version,
            sources,
            wheels_only: true,
            require_hashes: false,
            hashes: Vec::new(),
            skill_restrictions: Restrictions::default(),
            user_restrictions: mirror.restrictions.clone(),
        }
    }

    pub fn python(packages: &Packages, python: &Interpreter, mirror: &Mirror, policy: &Policy) -> Self {
        Self {
            wheels_only: policy.wheels_only || mirror.wheels_only,
            require_hashes: policy.python.pinned || mirror.require_hashes,
            ..Self::new(Kind::Python, lines(&packages.python), Some(python), mirror).pinned_as(packages)
        }
    }

    pub fn npm(packages: &Packages, node: &Interpreter, mirror: &Mirror) -> Self {
        let requirements = packages.npm.iter().map(ToString::to_string).collect();
        Self::new(Kind::Npm, requirements, Some(node), mirror).pinned_as(packages)
    }

    pub(super) fn pinned_as(self, packages: &Packages) -> Self {
        match self.kind {
            Kind::Python => {
                let without_hashes =
                    |pin: &PythonRequirement| PythonRequirement { hashes: BTreeSet::new(), ..pin.clone() };
                let pins =
                    packages.python_pins.iter().map(without_hashes).chain(packages.python_constraints.iter().cloned());
                let hashed = packages.python_pins.iter().filter(|pin| !pin.hashes.is_empty());
                Self {
                    pins: lines(&pins.collect()),
                    hashes: hashed.map(PythonRequirement::line).collect(),
                    skill_restrictions: packages.python_restrictions.clone(),
                    ..self
                }
            }
            Kind::Npm => {
                Self { lock: packages.npm_lock.clone(), skill_restrictions: packages.npm_restrictions.clone(), ..self }
            }
            Kind::Interpreter => self,
        }
    }

    pub fn interpreter(packages: &Packages, mirror: &Mirror) -> Self {
        Self::new(Kind::Interpreter, packages.requires_python.iter().cloned().collect(), None, mirror)
    }

    /// Where the two conflict, the user's setting is kept.
    pub(super) fn merge_restrictions(&self) -> Restrictions {
        let mut restrictions = self.user_restrictions.clone();
        restrictions.merge(&self.skill_restrictions);
        restrictions
    }

    pub(super) fn compute_digest(&self) -> Digest {
        Digest::of(serde_json::to_vec(self).unwrap_or_default())
    }

    /// The first 48 bits of the digest. Two recipes can be crafted to share them, so they only name an environment.
    pub fn id(&self) -> String {
        format!("{:.12}", self.compute_digest())
    }

    /// The requirements without their hashes.
    pub fn listed(&self) -> Vec<String> {
        self.requirements.iter().map(|line| line.split(" --hash").next().unwrap_or(line).into()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_without_restrictions_is_serialized_as_in_release_0_4() {
        let stored = r#"{"kind":"python","requirements":["alpha"],"pins":["alpha==1"],"lock":{},"executable":"/usr/bin/python3","version":"3.11.2","sources":{"default":"https://index.example"},"wheels_only":true,"require_hashes":false}"#;
        let recipe: Recipe = serde_json::from_str(stored).unwrap();
        assert_eq!(recipe.id(), Digest::of(stored).to_string()[..12]);
    }
}
