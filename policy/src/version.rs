//! A version of a skill: all that decides what it does, and nothing else. Its id is the hash of this.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::evals::Case;
use crate::packages::{Packages, PythonRequirement, Restrictions};
use crate::{Digest, ManifestEntry};

/// The format is fixed: changing how it is written would void every stored id and signature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frozen {
    pub format: u32,
    pub name: String,
    pub files: BTreeMap<String, ManifestEntry>,
    /// The scripts that came from a `storage_uri`.
    pub downloads: Vec<Digest>,
    pub packages: Vec<Resolved>,
    pub playbook: Option<Verified>,
}

impl Frozen {
    pub const FORMAT: u32 = 1;

    pub fn new(name: String, files: BTreeMap<String, ManifestEntry>) -> Self {
        Self { format: Self::FORMAT, name, files, downloads: Vec::new(), packages: Vec::new(), playbook: None }
    }

    /// In RFC 8785's form.
    pub fn canonical(&self) -> String {
        serde_json_canonicalizer::to_string(self).expect("it is JSON data")
    }

    /// Of what the author wrote. A cut that finds this again resolves nothing, whatever the index now has.
    pub fn source(&self) -> Digest {
        Digest::of(serde_json::to_vec(&(&self.name, &self.files, &self.playbook)).expect("it is JSON data"))
    }
}

/// What makes a skill a version.
#[derive(Debug)]
pub struct Pinned {
    pub id: Digest,
    /// Of the folder that it was cut from. That had its blocked files too, so trust in it covers the version.
    /// `None` for one from another machine, whose pins are its sender's word, so that only its id vouches for them.
    pub folder_hash: Option<Digest>,
    pub packages: Vec<Resolved>,
}

/// What the requirements of some scripts came to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resolved {
    pub scripts: Vec<String>,
    /// The version of each package.
    pub python: BTreeMap<String, String>,
    /// As in [`Packages::npm_lock`].
    pub npm: BTreeMap<String, serde_json::Value>,
    /// Absent in format 0, which has no `python_hashes` and was resolved without the skill's [`Restrictions`].
    #[serde(default, skip_serializing_if = "is_zero")]
    pub format: u32,
    /// The SHA-256 of each file that may be installed, for each package in `python`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub python_hashes: BTreeMap<String, BTreeSet<Digest>>,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Resolved {
    pub const FORMAT: u32 = 1;

    /// What was resolved for `script`. Anything else gets all of it, and the first script's where they differ.
    pub(crate) fn pin_for(all: &[Self], script: Option<&str>, packages: &mut Packages) {
        let own = all.iter().find(|each| each.scripts.iter().any(|name| Some(name.as_str()) == script));
        let mut merged = Self::default();
        for each in own.map_or(all, std::slice::from_ref).iter().rev() {
            merged.format = each.format;
            merged.python.extend(each.python.clone());
            merged.python_hashes.extend(each.python_hashes.clone());
            merged.npm = if each.npm.is_empty() { merged.npm } else { each.npm.clone() };
        }
        merged.pin(packages);
    }

    pub fn pin(&self, packages: &mut Packages) {
        if !self.python.is_empty() {
            // A requirement with a hash is exact already, and pip takes no constraint beside it.
            let is_hashed =
                |name: &String| packages.python.iter().any(|each| each.name == *name && !each.hashes.is_empty());
            let open = self.python.iter().filter(|(name, _)| !is_hashed(name));
            let parse_pin = |(name, version): (&String, &String)| {
                let hashes = self.python_hashes.get(name).cloned().unwrap_or_default();
                Some(PythonRequirement { hashes, ..format!("{name}=={version}").parse().ok()? })
            };
            packages.python_pins = open.filter_map(parse_pin).collect();
            if self.format == 0 {
                packages.python_constraints.clear();
                (packages.python_restrictions, packages.python_refusal) = (Restrictions::default(), None);
            }
        }
        if !self.npm.is_empty() {
            packages.npm_lock.clone_from(&self.npm);
            // The lock is complete, and needs only the overrides to be valid. The other restrictions can come from
            // `.npmrc`, which is a blocked file and so not part of a version.
            let overrides = std::mem::take(&mut packages.npm_restrictions).npm_overrides;
            packages.npm_restrictions.npm_overrides = if self.format == 0 { BTreeMap::new() } else { overrides };
            packages.npm_refusal = None;
        }
    }
}

/// A playbook, as its gates passed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verified {
    pub trigger: String,
    pub context: String,
    pub scripts: Vec<Used>,
    pub cases: Vec<Case>,
    /// Of the system's, the user's and the project's settings.
    pub policy_hashes: [Digest; 3],
    /// Of the five fields above.
    pub configuration_digest: Digest,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Used {
    pub skill: String,
    pub script: String,
    pub version: Digest,
}

impl Used {
    /// `wanted` is `SCRIPT` or `SKILL/SCRIPT`, and may be left out where there is one.
    pub fn find<'a>(all: &'a [Self], wanted: Option<&str>) -> Result<&'a Self, crate::Refusal> {
        let fits = |each: &&Self| {
            wanted.is_none_or(|name| [&each.script, &each.skill, &each.to_string()].iter().any(|own| *own == name))
        };
        match Vec::from_iter(all.iter().filter(fits))[..] {
            [only] => Ok(only),
            _ => Err(crate::Reason::ScriptNotFound.refuse(
                wanted.map_or("the playbook has several scripts".into(), |name| {
                    format!("`{name}` is not one script of the playbook")
                }),
                format!("Name one of: {}.", Vec::from_iter(all.iter().map(ToString::to_string)).join(", ")),
            )),
        }
    }
}

impl fmt::Display for Used {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.skill, self.script)
    }
}

/// An Ed25519 public key, written as `ed25519:` and 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Signer(pub [u8; 32]);

impl FromStr for Signer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut key, lower) = ([0; 32], text.trim().to_lowercase());
        hex::decode_to_slice(lower.strip_prefix("ed25519:").unwrap_or(&lower), &mut key)
            .map(|()| Self(key))
            .map_err(|_| format!("`{text}` is not a signer: write `ed25519:` and 64 hexadecimal digits"))
    }
}

impl TryFrom<String> for Signer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Signer> for String {
    fn from(signer: Signer) -> Self {
        format!("ed25519:{}", hex::encode(signer.0))
    }
}
