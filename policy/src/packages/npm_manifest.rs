//! `package.json`: its dependencies, and its overrides in the spellings of npm, Yarn, pnpm and Bun.

use serde_json::{Map, Value as Json, json};

use super::lock_graph::split_specifier;
use super::manifests::malformed;
use super::{Budget, NpmRequirement, Packages, Restrictions, not_plain};
use crate::Refusal;

const MAX_OVERRIDE_DEPTH: usize = 16;

pub(super) fn read_dependencies(manifest: &Json, budget: &Budget, packages: &mut Packages) -> Result<(), Refusal> {
    for (name, range) in manifest["dependencies"].as_object().into_iter().flatten() {
        budget.charge(1024).map_err(malformed)?;
        let range = range.as_str().ok_or_else(|| malformed(format!("the version of {name} is not text")))?;
        packages.npm.insert(NpmRequirement::new(name, range).map_err(not_plain)?);
    }
    Ok(())
}

/// Collects overrides in npm's nested form. Of two for the same selector, the first is kept.
pub(super) struct OverrideReader<'a> {
    /// Defines the ranges that `$name` refers to.
    pub manifest: &'a Json,
    pub budget: &'a Budget,
    pub restrictions: &'a mut Restrictions,
}

impl OverrideReader<'_> {
    pub fn read_manifest(&mut self) -> Result<(), String> {
        let manifest = self.manifest;
        self.read_nested(&manifest["overrides"], &[])?;
        self.read_pnpm_settings(&manifest["pnpm"])?;
        self.read_patches(manifest);
        let mut resolutions = manifest["resolutions"].as_object().into_iter().flatten();
        resolutions.try_for_each(|(pattern, value)| self.add_override(&split_yarn_pattern(pattern), value))
    }

    /// `settings` is the `pnpm` key of a `package.json`, or a `pnpm-workspace.yaml`.
    pub fn read_pnpm_settings(&mut self, settings: &Json) -> Result<(), String> {
        self.read_patches(settings);
        for selector in settings["packageExtensions"].as_object().into_iter().flat_map(Map::keys) {
            self.mark_unavailable(selector, "`packageExtensions` changes its dependencies");
        }
        let mut overrides = settings["overrides"].as_object().into_iter().flatten();
        overrides.try_for_each(|(pattern, value)| self.add_override(&split_pnpm_pattern(pattern), value))
    }

    fn read_patches(&mut self, settings: &Json) {
        for selector in settings["patchedDependencies"].as_object().into_iter().flat_map(Map::keys) {
            self.mark_unavailable(selector, "`patchedDependencies` changes its files");
        }
    }

    fn read_nested(&mut self, overrides: &Json, parents: &[String]) -> Result<(), String> {
        for (key, value) in overrides.as_object().into_iter().flatten() {
            // Bun and pnpm projects also have pnpm's patterns here.
            let selectors = if key == "." { parents.to_vec() } else { [parents, &split_pnpm_pattern(key)].concat() };
            self.check_selectors(&selectors)?;
            if value.is_object() { self.read_nested(value, &selectors) } else { self.add_override(&selectors, value) }?;
        }
        Ok(())
    }

    fn mark_unavailable(&mut self, selector: &str, reason: &str) {
        self.restrictions.unavailable.insert(split_specifier(selector).0.into(), reason.into());
    }

    fn check_selectors(&self, selectors: &[String]) -> Result<(), String> {
        if selectors.len() > MAX_OVERRIDE_DEPTH {
            return Err(format!("an override is nested more than {MAX_OVERRIDE_DEPTH} levels deep"));
        }
        self.budget.charge(selectors.iter().map(|selector| 1024 + selector.len()).sum())
    }

    fn add_override(&mut self, selectors: &[String], value: &Json) -> Result<(), String> {
        self.check_selectors(selectors)?;
        let Some((outermost, nested)) = selectors.split_first() else {
            return Err("an override names no package".into());
        };
        let target = nested.last().unwrap_or(outermost);
        // `//` is the usual key for a comment in a `package.json`.
        if outermost.starts_with("//") {
            return Ok(());
        }
        selectors.iter().try_for_each(|selector| selector.parse::<NpmRequirement>().map(drop))?;
        let mut range = value.as_str().ok_or(format!("the override of `{target}` is not a string"))?;
        if let Some(name) = range.strip_prefix('$') {
            let sections = ["dependencies", "devDependencies", "optionalDependencies", "peerDependencies"];
            let referenced = sections.into_iter().find_map(|section| self.manifest[section][name].as_str());
            range = referenced
                .ok_or(format!("the override of `{target}` refers to `{name}`, which is not a dependency"))?;
        }
        self.budget.charge(range.len())?;
        let parse_range = |range: &str| NpmRequirement::new(split_specifier(target).0, range).map(|each| each.range);
        let parsed = match range.strip_prefix("npm:") {
            // Yarn writes the protocol before a plain range too.
            Some(rest) => {
                parse_range(rest).or_else(|_| rest.parse::<NpmRequirement>().map(|alias| format!("npm:{alias}")))
            }
            None => parse_range(range),
        };
        let Some(range) = parsed.ok().filter(|_| range != "-") else {
            self.mark_unavailable(target, "an override removes it, or takes it from a URL, a path or a patch");
            return Ok(());
        };
        let outermost_entry = self.restrictions.npm_overrides.entry(outermost.clone()).or_insert(json!({}));
        let entry = nested.iter().fold(outermost_entry, |entry, selector| &mut entry[selector]);
        if entry["."].is_null() {
            entry["."] = if range == "latest" { "*".into() } else { range.into() };
        }
        Ok(())
    }
}

/// `a/**/@b/c@npm:^1` gives `a` and `@b/c@^1`.
pub(super) fn split_yarn_pattern(pattern: &str) -> Vec<String> {
    if pattern.starts_with("//") {
        return vec![pattern.into()];
    }
    let mut parts = pattern.split('/').filter(|part| *part != "**");
    let next_selector = || {
        let part = parts.next()?;
        let selector = if part.starts_with('@') { format!("{part}/{}", parts.next()?) } else { part.into() };
        Some(selector.replace("@npm:", "@"))
    };
    std::iter::from_fn(next_selector).take(MAX_OVERRIDE_DEPTH + 1).collect()
}

/// `a@>1>b@<2` gives `a@>1` and `b@<2`.
fn split_pnpm_pattern(pattern: &str) -> Vec<String> {
    let is_separator = |index: &usize| *index > 0 && !pattern[..*index].ends_with([' ', '|', '@']);
    match pattern.match_indices('>').map(|(index, _)| index).find(is_separator) {
        Some(index) => vec![pattern[..index].into(), pattern[index + 1..].into()],
        None => vec![pattern.into()],
    }
}
