//! The indexes that a `pyproject.toml` or a PEP 723 header names, for uv and for Poetry.

use toml::{Table, Value};

use super::uv_settings::{as_slice, get_setting, list_setting};
use super::{Budget, Packages, PythonRequirement, SkillIndex};

const MAX_INDEX_COUNT: usize = 100;

fn get_text<'a>(entry: &'a Value, key: &str) -> Option<&'a str> {
    entry.get(key)?.as_str()
}

fn is_enabled(value: Option<&Value>) -> bool {
    value.and_then(Value::as_bool) == Some(true)
}

fn parse_index(entry: &Value) -> Result<SkillIndex, String> {
    let url = entry.as_str().or(get_text(entry, "url")).unwrap_or_default();
    SkillIndex::new(url, get_text(entry, "format") == Some("flat"))
}

fn add_index(index: SkillIndex, packages: &mut Packages) -> Result<(), String> {
    let indexes = &mut packages.python_restrictions.indexes;
    indexes.push(index);
    if indexes.len() > MAX_INDEX_COUNT { Err(format!("more than {MAX_INDEX_COUNT} indexes are named")) } else { Ok(()) }
}

/// Whether uv's `settings` name any index.
pub(super) fn has_index_setting(settings: &Table) -> bool {
    let keys = ["index", "index-url", "extra-index-url", "find-links", "no-index", "torch-backend"];
    keys.into_iter().any(|key| get_setting(settings, key).is_some())
}

/// Binds each required package in `sources` to the item of `indexes` that its `index_key` names.
fn bind_dependencies(
    sources: Option<&Value>,
    [index_key, marker_key]: [&str; 2],
    indexes: &[Value],
    budget: &Budget,
    packages: &mut Packages,
) -> Result<(), String> {
    let required = packages.list_python_names();
    for (name, entry) in sources.and_then(Value::as_table).into_iter().flatten() {
        let name = PythonRequirement::normalise_name(name);
        for choice in as_slice(entry).iter().filter(|_| required.contains(&name)) {
            // No extra or group of the project is installed.
            let is_inactive = ["extra", "group"].into_iter().any(|key| choice.get(key).is_some());
            let Some(index_name) = get_text(choice, index_key).filter(|_| !is_inactive) else { continue };
            budget.charge(indexes.len())?;
            let has_name =
                |index: &&Value| get_text(index, "name").is_some_and(|own| own.eq_ignore_ascii_case(index_name));
            let index = match indexes.iter().find(has_name).filter(|index| index.get("url").is_some()) {
                Some(index) => parse_index(index)?,
                // Poetry's name for the default index.
                None if index_name.eq_ignore_ascii_case("pypi") => continue,
                None => {
                    return Err(format!(
                        "`{name}` comes from the index `{index_name}`, which this file does not define"
                    ));
                }
            };
            let marker = get_text(choice, marker_key);
            marker.map(|marker| budget.parse_requirement(&format!("{name}; {marker}"))).transpose()?;
            add_index(SkillIndex { package: Some(name.clone()), marker: marker.map(String::from), ..index }, packages)?;
        }
    }
    Ok(())
}

pub(super) fn read_uv_indexes(settings: &Table, budget: &Budget, packages: &mut Packages) -> Result<(), String> {
    if is_enabled(get_setting(settings, "no-index")) {
        return Err("`no-index` forbids the index, and a skill's packages can come from nowhere else".into());
    }
    let indexes = settings.get("index").map_or(&[][..], as_slice);
    let sources = settings.get("sources").filter(|_| !is_enabled(get_setting(settings, "no-sources")));
    bind_dependencies(sources, ["index", "marker"], indexes, budget, packages)?;
    packages.names_unused_index |=
        ["index-url", "torch-backend"].into_iter().any(|key| get_setting(settings, key).is_some());
    for entry in indexes.iter().chain(list_setting(settings, "extra-index-url")) {
        if is_enabled(entry.get("default")) {
            packages.names_unused_index = true;
        } else if !is_enabled(entry.get("explicit")) {
            add_index(parse_index(entry)?, packages)?;
        }
    }
    list_setting(settings, "find-links")
        .try_for_each(|entry| add_index(SkillIndex { is_flat: true, ..parse_index(entry)? }, packages))
}

pub(super) fn read_poetry_indexes(poetry: &Value, budget: &Budget, packages: &mut Packages) -> Result<(), String> {
    let indexes = poetry.get("source").map_or(&[][..], as_slice);
    bind_dependencies(poetry.get("dependencies"), ["source", "markers"], indexes, budget, packages)?;
    for entry in indexes.iter().filter(|entry| entry.get("url").is_some()) {
        let is_legacy_priority = is_enabled(entry.get("default")) || is_enabled(entry.get("secondary"));
        match get_text(entry, "priority") {
            Some("explicit") => {}
            None | Some("primary") if !is_legacy_priority => add_index(parse_index(entry)?, packages)?,
            _ => packages.names_unused_index = true,
        }
    }
    Ok(())
}
