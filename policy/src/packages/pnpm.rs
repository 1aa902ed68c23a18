//! `pnpm-lock.yaml`, in lock file versions 5, 6 and 9.

use serde_json::Value as Json;

use super::lock_graph::{Dependency, LockedPackage, build_tree, split_specifier};
use super::yaml::parse_yaml;
use super::{Budget, Packages};

/// `importer` is the directory of the project, relative to the lock file.
pub(super) fn read_pnpm_lock(text: &str, importer: &str, budget: &Budget) -> Result<Packages, String> {
    let file = parse_yaml(text, budget)?;
    let version = file.get("lockfileVersion").and_then(Json::as_str).unwrap_or("missing");
    let major_version = match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
        Some(major @ (5 | 6 | 9)) => major,
        _ => return Err(format!("`lockfileVersion` is {version}, and the supported versions are 5, 6 and 9")),
    };
    // Version 9 keeps the dependencies apart from the rest.
    let snapshots = &file[if major_version == 9 { "snapshots" } else { "packages" }];
    let list_dependencies = |entry: &Json| {
        let mut dependencies = Vec::new();
        for (section, is_optional) in [("dependencies", false), ("optionalDependencies", true)] {
            for (name, value) in entry[section].as_object().into_iter().flatten() {
                let reference = value.get("version").unwrap_or(value).as_str().unwrap_or_default();
                let key = match major_version {
                    5 => format!("/{name}/{reference}"),
                    6 => format!("/{name}@{reference}"),
                    _ => format!("{name}@{reference}"),
                };
                // The reference of an alias is a complete key.
                let key = if snapshots.get(reference).is_some() { reference.into() } else { key };
                dependencies.push(Dependency { name: name.clone(), key, is_optional });
            }
        }
        dependencies
    };
    let find_package = |key: &str| {
        // A suffix names the peers that the package was resolved with.
        let base_key = key.split('(').next().unwrap_or(key);
        let (name, version) = match base_key.trim_start_matches('/') {
            id if major_version == 5 => {
                id.rsplit_once('/').map(|(name, rest)| (name, rest.split('_').next().unwrap_or(rest)))?
            }
            id => split_specifier(id),
        };
        let resolution = &file["packages"][if major_version == 9 { base_key } else { key }]["resolution"];
        Some(LockedPackage {
            name: name.into(),
            version: version.into(),
            integrity: resolution["integrity"].as_str().map(String::from),
            dependencies: list_dependencies(&snapshots[key]),
        })
    };
    let project = file["importers"].get(importer).unwrap_or(if importer == "." { &file } else { &Json::Null });
    build_tree(list_dependencies(project), find_package, budget)
}
