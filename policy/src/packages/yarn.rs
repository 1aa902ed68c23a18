//! `yarn.lock`, in the format of Yarn 1 and in the YAML of later versions.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value as Json};

use super::lock_graph::{Dependency, LockedPackage, build_tree, split_specifier};
use super::yaml::parse_yaml;
use super::{Budget, Packages};

/// `manifest` is the `package.json` beside the lock file.
pub(super) fn read_yarn_lock(text: &str, manifest: &Json, budget: &Budget) -> Result<Packages, String> {
    let is_yaml = text.lines().any(|line| line.starts_with("__metadata:"));
    let file = if is_yaml { parse_yaml(text, budget)? } else { parse_classic(text, budget)? };
    let mut by_descriptor = HashMap::new();
    for (descriptors, entry) in file.as_object().into_iter().flatten() {
        for descriptor in descriptors.split(',') {
            budget.charge(128)?;
            let (name, range) = split_specifier(descriptor.trim().trim_matches('"'));
            by_descriptor.insert(format_descriptor(name, range), entry);
        }
    }
    // Yarn 2 and later lock the range in `resolutions`, and omit the range that it replaces.
    let mut resolutions = HashMap::new();
    for (pattern, range) in manifest["resolutions"].as_object().into_iter().flatten() {
        let selector = super::npm_manifest::split_yarn_pattern(pattern).pop().unwrap_or_default();
        let name = split_specifier(&selector).0;
        resolutions.insert(name.to_owned(), format_descriptor(name, range.as_str().unwrap_or_default()));
    }
    let find_package = |descriptor: &str| {
        let find = |key: &str| by_descriptor.get_key_value(key);
        let (descriptor, entry) = find(descriptor).or_else(|| find(resolutions.get(split_specifier(descriptor).0)?))?;
        Some(convert_entry(descriptor, entry))
    };
    build_tree(list_dependencies(manifest), find_package, budget)
}

fn format_descriptor(name: &str, range: &str) -> String {
    format!("{name}@{}", range.trim_start_matches("npm:"))
}

fn list_dependencies(entry: &Json) -> Vec<Dependency> {
    let list_section = |section: &'static str| {
        entry[section].as_object().into_iter().flatten().map(move |(name, range)| Dependency {
            name: name.clone(),
            key: format_descriptor(name, range.as_str().unwrap_or_default()),
            is_optional: section != "dependencies" || entry["dependenciesMeta"][name]["optional"] == "true",
        })
    };
    list_section("dependencies").chain(list_section("optionalDependencies")).collect()
}

fn convert_entry(descriptor: &str, entry: &Json) -> LockedPackage {
    let (name, range) = split_specifier(descriptor);
    let is_alias = range.contains('@') && !range.contains(':');
    let (name, range) = if is_alias { split_specifier(range) } else { (name, range) };
    let version = if range.contains([':', '/']) { range } else { entry["version"].as_str().unwrap_or_default() };
    // Early versions of Yarn 1 have only a SHA-1 in the URL. The `checksum` of Yarn 2 is not that of the tarball.
    let read_sha1 = || hex::decode(entry["resolved"].as_str()?.split_once('#')?.1).ok().filter(|hash| hash.len() == 20);
    let integrity = entry["integrity"].as_str().map(String::from);
    LockedPackage {
        name: name.into(),
        version: version.into(),
        integrity: integrity.or_else(|| Some(format!("sha1-{}", BASE64_STANDARD.encode(read_sha1()?)))),
        dependencies: list_dependencies(entry),
    }
}

/// The format has three levels: descriptors, their fields, and the items of a field such as `dependencies`.
fn parse_classic(text: &str, budget: &Budget) -> Result<Json, String> {
    let mut entries: Vec<(String, Map<String, Json>)> = Vec::new();
    let mut section = "";
    for (index, line) in text.lines().map(str::trim_end).enumerate() {
        let content = line.trim_start();
        if content.is_empty() || content.starts_with('#') {
            continue;
        }
        budget.charge(256)?;
        let unquote = |word: &str| word.trim().trim_matches('"').to_owned();
        let field = content.split_once(' ').map(|(key, value)| (unquote(key), Json::String(unquote(value))));
        let invalid = || format!("line {} is not in the format of a Yarn lock file", index + 1);
        match (line.len() - content.len(), content.strip_suffix(':'), entries.last_mut(), field) {
            (0, Some(descriptors), ..) => entries.push((descriptors.into(), Map::new())),
            (2, Some(name), Some((_, fields)), _) => {
                section = name;
                fields.insert(name.into(), Map::new().into());
            }
            (2, None, Some((_, fields)), Some(field)) => fields.extend([field]),
            (4, None, Some((_, fields)), Some(field)) => {
                budget.charge(section.len())?;
                fields.get_mut(section).and_then(Json::as_object_mut).ok_or_else(invalid)?.extend([field]);
            }
            _ => return Err(invalid()),
        }
    }
    Ok(entries.into_iter().collect())
}
