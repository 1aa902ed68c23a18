//! Python lock files. Only versions and hashes are taken from them, never a URL.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value as Json;
use toml::{Table, Value};

use super::uv_settings::as_slice;
use super::{Budget, Packages, PythonRequirement};
use crate::Digest;

/// The union of the formats of uv, Poetry, PDM and PEP 751.
#[derive(Default, Deserialize)]
#[serde(default)]
struct LockFile {
    #[serde(alias = "packages")]
    package: Vec<LockedPackage>,
    /// Poetry before 1.3 lists each package's files in `metadata.files`.
    metadata: Table,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LockedPackage {
    name: String,
    version: Option<String>,
    #[serde(default)]
    source: Table,
    /// Where several versions are locked, these say when each applies.
    #[serde(default)]
    resolution_markers: Vec<String>,
    #[serde(alias = "marker")]
    markers: Option<Value>,
    #[serde(flatten)]
    other: Table,
}

const DIRECT_SOURCE_KEYS: [&str; 7] = ["git", "vcs", "url", "path", "directory", "archive", "file"];
const DIRECT_SOURCE_REASON: &str = "the lock file takes it from a URL, a path or a repository";

impl LockedPackage {
    fn has_direct_source(&self) -> bool {
        match self.source.get("type").and_then(Value::as_str) {
            Some(poetry_type) => poetry_type != "legacy",
            None => {
                DIRECT_SOURCE_KEYS.into_iter().any(|key| self.source.contains_key(key) || self.other.contains_key(key))
            }
        }
    }

    fn list_hashes(&self, metadata: &Table) -> BTreeSet<Digest> {
        let own_files = ["sdist", "wheels", "files"].into_iter().filter_map(|key| self.other.get(key));
        let files = own_files.chain(metadata.get("files").and_then(|files| files.get(&self.name))).flat_map(as_slice);
        files
            .filter_map(|file| file.get("hash").or_else(|| file.get("hashes")?.get("sha256"))?.as_str()?.parse().ok())
            .collect()
    }
}

fn parse_pin(
    exact: &str,
    marker: Option<&str>,
    hashes: &BTreeSet<Digest>,
    budget: &Budget,
) -> Result<PythonRequirement, String> {
    budget.charge(hashes.len() * size_of::<Digest>())?;
    let text = marker.map_or(exact.into(), |marker| format!("{exact}; {marker}"));
    Ok(PythonRequirement { hashes: hashes.clone(), ..budget.parse_requirement(&text)? })
}

/// `uv.lock`, `SCRIPT.lock`, `poetry.lock`, `pdm.lock` and `pylock.toml`.
pub(super) fn read_toml_lock(text: &str, budget: &Budget) -> Result<Packages, String> {
    let file: LockFile = budget.parse_toml(text)?;
    let mut locked = Packages::default();
    for package in &file.package {
        if package.has_direct_source() {
            let name = PythonRequirement::normalise_name(&package.name);
            locked.python_restrictions.unavailable.insert(name, DIRECT_SOURCE_REASON.into());
        }
        let is_project = package.source.contains_key("virtual") || package.source.contains_key("editable");
        let Some(version) = package.version.as_ref().filter(|_| !is_project) else { continue };
        let (exact, hashes) = (format!("{}=={version}", package.name), package.list_hashes(&file.metadata));
        budget.charge(hashes.len() * size_of::<Digest>())?;
        // PEP 751 markers can test which extras and groups are selected, which only a lock file may do.
        let own_marker = package.markers.as_ref().and_then(Value::as_str);
        let own_marker =
            own_marker.filter(|marker| !marker.contains(" in extras") && !marker.contains(" in dependency_groups"));
        let markers = Vec::from_iter(package.resolution_markers.iter().map(String::as_str).chain(own_marker).map(Some));
        for marker in if markers.is_empty() { vec![None] } else { markers } {
            locked.python_pins.insert(parse_pin(&exact, marker, &hashes, budget)?);
        }
    }
    Ok(locked)
}

pub(super) fn read_pipfile_lock(text: &str, budget: &Budget) -> Result<Packages, String> {
    #[derive(Deserialize)]
    struct PipfileLock {
        #[serde(default)]
        default: BTreeMap<String, Json>,
    }
    let file: PipfileLock = budget.parse_json(text)?;
    let mut locked = Packages::default();
    for (name, entry) in file.default {
        if DIRECT_SOURCE_KEYS.into_iter().any(|key| entry.get(key).is_some()) {
            locked
                .python_restrictions
                .unavailable
                .insert(PythonRequirement::normalise_name(&name), DIRECT_SOURCE_REASON.into());
        } else if let Some(version) = entry["version"].as_str() {
            let hashes =
                entry["hashes"].as_array().into_iter().flatten().filter_map(|hash| hash.as_str()?.parse().ok());
            locked.python_pins.insert(parse_pin(
                &format!("{name}{version}"),
                entry["markers"].as_str(),
                &hashes.collect(),
                budget,
            )?);
        }
    }
    Ok(locked)
}
