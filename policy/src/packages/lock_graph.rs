//! Converts the dependency graph of a Yarn or pnpm lock file into the `node_modules` tree that npm's lock describes.

use std::collections::{BTreeMap, VecDeque};

use serde_json::json;

use super::locks::locked;
use super::{Budget, NpmRequirement, Packages};

const MAX_DEPTH: usize = 32;
const ENTRY_COST: usize = 1024;

pub(super) struct LockedPackage {
    /// Its name in the registry, which an alias differs from.
    pub name: String,
    /// Not a version if the package comes from a URL, a path or a patch.
    pub version: String,
    pub integrity: Option<String>,
    pub dependencies: Vec<Dependency>,
}

#[derive(Clone)]
pub(super) struct Dependency {
    pub name: String,
    /// Identifies the package within the lock file.
    pub key: String,
    pub is_optional: bool,
}

/// Splits `name@rest`, where a scoped name starts with `@` too.
pub(super) fn split_specifier(specifier: &str) -> (&str, &str) {
    let separator = specifier.char_indices().skip(1).find(|(_, c)| *c == '@');
    separator.map_or((specifier, ""), |(index, _)| (&specifier[..index], &specifier[index + 1..]))
}

/// Hoists each package to the root, or nests it under its dependent where another version is visible from there.
/// A dependency that `find_package` does not know is left for npm to resolve.
pub(super) fn build_tree(
    root_dependencies: Vec<Dependency>,
    find_package: impl Fn(&str) -> Option<LockedPackage>,
    budget: &Budget,
) -> Result<Packages, String> {
    let mut tree = Packages::default();
    let mut installed = BTreeMap::<Vec<String>, (String, String)>::new();
    // Breadth first: a directory's own `node_modules` is complete before any of its descendants searches it.
    let mut queue = VecDeque::from([(Vec::new(), root_dependencies)]);
    while let Some((parent, dependencies)) = queue.pop_front() {
        for dependency in dependencies {
            let Some(package) = find_package(&dependency.key) else { continue };
            let edge_bytes: usize = package.dependencies.iter().map(|each| 64 + each.name.len() + each.key.len()).sum();
            let text_bytes =
                package.name.len() + package.version.len() + package.integrity.as_ref().map_or(0, String::len);
            budget.charge(edge_bytes + text_bytes + 64 * (parent.len() + 1))?;
            NpmRequirement::new(&dependency.name, "")?;
            if !NpmRequirement::new(&package.name, &package.version).is_ok_and(|each| each.is_exact()) {
                let reason = "the lock file takes it from a URL, a path, a repository or a patch".into();
                tree.npm_restrictions.unavailable.insert(dependency.name, reason);
                continue;
            }
            let get_path = |depth: usize| [&parent[..depth], std::slice::from_ref(&dependency.name)].concat();
            let identity = (package.name.clone(), package.version.clone());
            let path = match (0..=parent.len()).rev().find_map(|depth| installed.get(&get_path(depth))) {
                Some(visible) if *visible == identity => continue,
                Some(_) => get_path(parent.len()),
                None => get_path(0),
            };
            if path.len() > MAX_DEPTH {
                return Err(format!("`{}` would be nested more than {MAX_DEPTH} levels deep", dependency.name));
            }
            let location = format!("node_modules/{}", path.join("/node_modules/"));
            budget.charge(ENTRY_COST + 2 * location.len())?;
            let mut entry = json!({"name": package.name, "version": package.version});
            if let Some(integrity) = package.integrity {
                entry["integrity"] = integrity.into();
            }
            // npm replaces these with the registry's ranges. If it cannot, they keep it from pruning the subtree.
            for each in &package.dependencies {
                entry[if each.is_optional { "optionalDependencies" } else { "dependencies" }][&each.name] = "*".into();
            }
            tree.npm_lock.extend([locked(&location, &entry)?]);
            installed.insert(path.clone(), identity);
            queue.push_back((path, package.dependencies));
        }
    }
    tree.npm_restrictions.lock_lacks_metadata = !tree.npm_lock.is_empty();
    Ok(tree)
}
