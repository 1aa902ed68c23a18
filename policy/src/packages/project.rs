//! `pyproject.toml`, and the PEP 723 header, which shares its keys.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::{Table, Value};

use super::cooldown::Cutoff;
use super::manifests::{malformed, within};
use super::python_indexes::{read_poetry_indexes, read_uv_indexes};
use super::uv_settings::{as_slice, read_restrictions};
use super::{Budget, Packages, PythonRequirement, not_plain};
use crate::Refusal;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Project {
    dependencies: Vec<String>,
    requires_python: Option<String>,
    tool: BTreeMap<String, Value>,
}

pub(super) fn read_header(text: &str, location: &str, budget: &Budget, packages: &mut Packages) -> Result<(), Refusal> {
    budget.parse_toml::<Project>(text).map_err(malformed)?.add_to(location, budget, packages)
}

pub(super) fn read_file(text: &str, location: &str, budget: &Budget, packages: &mut Packages) -> Result<(), Refusal> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct File {
        project: Project,
        tool: BTreeMap<String, Value>,
    }
    let File { project, tool } = budget.parse_toml(text).map_err(malformed)?;
    Project { tool, ..project }.add_to(location, budget, packages)
}

impl Project {
    /// `location` names the file in a deferred refusal.
    fn add_to(&self, location: &str, budget: &Budget, packages: &mut Packages) -> Result<(), Refusal> {
        let add_requirement = |text: &str, packages: &mut Packages| {
            budget.parse_requirement(text).map(|requirement| _ = packages.python.insert(requirement)).map_err(not_plain)
        };
        self.dependencies.iter().try_for_each(|text| add_requirement(text, packages))?;
        self.requires_python.iter().try_for_each(|text| packages.require_python(text))?;
        let table = |tool: &str, key: &str| self.tool.get(tool).and_then(|tool| tool.get(key)?.as_table());
        let poetry = table("poetry", "dependencies");
        // Beside `dependencies`, Poetry's table only says where they come from.
        for (name, entry) in poetry.into_iter().flatten().filter(|_| self.dependencies.is_empty()) {
            match name.as_str() {
                "python" => packages.require_python(&versions(entry.as_str().unwrap_or("*")))?,
                _ => as_slice(entry)
                    .iter()
                    .filter_map(|each| requirement(name, each))
                    .try_for_each(|text| add_requirement(&text, packages))?,
            }
        }
        [table("uv", "sources"), poetry]
            .into_iter()
            .flatten()
            .try_for_each(|sources| check_sources(sources, packages))?;
        let problem = self.read_tool_restrictions(budget, packages).err();
        packages.python_refusal = problem.map(|problem| within(location, malformed(problem)));
        Ok(())
    }

    fn read_tool_restrictions(&self, budget: &Budget, packages: &mut Packages) -> Result<(), String> {
        if let Some(settings) = self.tool.get("uv").and_then(Value::as_table) {
            read_restrictions(settings, budget, &mut packages.python_restrictions)?;
            read_uv_indexes(settings, budget, packages)?;
        }
        let pdm_resolution = self.tool.get("pdm").and_then(|pdm| pdm.get("resolution"));
        for (name, version) in pdm_resolution.and_then(|table| table.get("overrides")?.as_table()).into_iter().flatten()
        {
            let version = version.as_str().unwrap_or_default();
            let operator = if version.starts_with(|c: char| c.is_ascii_digit()) { "==" } else { " " };
            let line = budget.parse_requirement(&format!("{name}{operator}{version}"))?.line();
            packages.python_restrictions.add_requirement_line(super::RequirementFile::Override, line);
        }
        let cutoff = pdm_resolution.and_then(|table| table.get("exclude-newer")?.as_str());
        let cutoff = cutoff.map(|text| Cutoff::parse("exclude-newer", text)).transpose()?;
        packages.python_restrictions.add_cooldown(cutoff, BTreeMap::new());
        self.tool.get("poetry").map_or(Ok(()), |poetry| read_poetry_indexes(poetry, budget, packages))
    }
}

/// The index may have an unrelated package of the same name.
fn check_sources(sources: &Table, packages: &Packages) -> Result<(), Refusal> {
    let required = packages.list_python_names();
    for (name, entry) in sources {
        let is_required = required.contains(&PythonRequirement::normalise_name(name));
        let has = |key: &&str| as_slice(entry).iter().any(|each| each.get(key).is_some());
        if let Some(key) = ["git", "url", "path", "workspace"].into_iter().find(has).filter(|_| is_required) {
            return Err(not_plain(format!("`{name}` is not a plain package requirement: its source is a `{key}`")));
        }
    }
    Ok(())
}

/// One of Poetry's, unless it is optional.
fn requirement(name: &str, entry: &Value) -> Option<String> {
    let text = |key: &str| entry.get(key).and_then(Value::as_str);
    let extras = entry.get("extras").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let pythons = text("python").map(versions).unwrap_or_default();
    let python = |bound: &str| {
        let (relation, version) = bound.split_at(bound.find(|c: char| c.is_ascii_digit())?);
        Some(format!("python_full_version {relation} '{version}'"))
    };
    let markers = pythons.split(',').filter_map(python);
    let markers = markers.chain(text("platform").map(|platform| format!("sys_platform == '{platform}'")));
    let markers =
        markers.chain(text("markers").map(|markers| format!("({markers})"))).collect::<Vec<_>>().join(" and ");
    let versions = versions(entry.as_str().or(text("version")).unwrap_or("*"));
    let whole = format!("{name}[{}]{versions};{markers}", extras.collect::<Vec<_>>().join(","));
    (entry.get("optional") != Some(&true.into())).then(|| whole.trim_end_matches(';').into())
}

/// Poetry's `^1.2`, `~1.2`, `1.2` and `*`, as PEP 440 writes them.
fn versions(constraint: &str) -> String {
    let translated = |part: &str| {
        let version = part.trim_start_matches(['^', '~', ' ']);
        let release: Vec<u64> = version.split('.').map_while(|number| number.parse().ok()).collect();
        let kept = match part.chars().next()? {
            '*' => return None,
            '0'..='9' => return Some(format!("=={part}")),
            '^' => release.iter().take_while(|number| **number == 0).count() + 1,
            '~' if !part.starts_with("~=") => 2,
            _ => 0,
        };
        let Some((last, before)) = release[..kept.min(release.len())].split_last() else { return Some(part.into()) };
        let next: Vec<String> = before.iter().copied().chain([last.saturating_add(1)]).map(|n| n.to_string()).collect();
        Some(format!(">={version},<{}", next.join(".")))
    };
    constraint.split(',').map(str::trim).filter_map(translated).collect::<Vec<_>>().join(",")
}
