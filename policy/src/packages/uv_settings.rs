//! The keys of `uv.toml` and `[tool.uv]` that affect which versions are installed, other than indexes.

use toml::{Table, Value};

use super::cooldown::{Cutoff, SECONDS_PER_DAY};
use super::{Budget, PythonRequirement, RequirementFile, Restrictions};

pub const RESOLVER_OPTIONS: [&str; 3] = ["resolution", "prerelease", "index-strategy"];

/// Keys under `pip` take precedence, as they do for `uv pip install`.
pub fn get_setting<'a>(settings: &'a Table, key: &str) -> Option<&'a Value> {
    settings.get("pip").and_then(|pip| pip.get(key)).or(settings.get(key))
}

/// The items of a list at the top level, followed by those under `pip`.
pub fn list_setting<'a>(settings: &'a Table, key: &str) -> impl Iterator<Item = &'a Value> + Clone + use<'a> {
    let lists = [settings.get(key), settings.get("pip").and_then(|pip| pip.get(key))];
    lists.into_iter().flatten().flat_map(as_slice)
}

/// A value that is not a list counts as a list of one.
pub(super) fn as_slice(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn read_restrictions(settings: &Table, budget: &Budget, restrictions: &mut Restrictions) -> Result<(), String> {
    let cutoff = get_setting(settings, "exclude-newer").map(parse_cutoff).transpose()?.flatten();
    let by_package = get_setting(settings, "exclude-newer-package")
        .map(|value| value.as_table().ok_or("`exclude-newer-package` is not a table"))
        .transpose()?;
    let by_package = by_package.into_iter().flatten();
    let by_package = by_package.map(|(name, value)| Ok((budget.parse_requirement(name)?.name, parse_cutoff(value)?)));
    restrictions.add_cooldown(cutoff, by_package.collect::<Result<_, String>>()?);

    for file in RequirementFile::ALL {
        let key = format!("{}-dependencies", file.as_str());
        for item in list_setting(settings, &key) {
            let text = item.as_str().ok_or(format!("an item of `{key}` is not a string"))?;
            match text.split_once('@').filter(|(name, _)| !name.contains(';')) {
                Some((name, _)) => {
                    let reason = format!("`{key}` takes it from a URL or a path");
                    restrictions.unavailable.insert(budget.parse_requirement(name)?.name, reason);
                }
                None => restrictions.add_requirement_line(file, budget.parse_requirement(text)?.line()),
            }
        }
    }
    for name in list_setting(settings, "dependency-metadata").filter_map(|entry| entry.get("name")?.as_str()) {
        let reason = "`dependency-metadata` replaces its metadata".into();
        restrictions.unavailable.insert(PythonRequirement::normalise_name(name), reason);
    }
    for (key, value) in RESOLVER_OPTIONS.into_iter().filter_map(|key| Some((key, get_setting(settings, key)?))) {
        let word = value.as_str().filter(|word| word.chars().all(|c| c.is_ascii_lowercase() || c == '-'));
        restrictions
            .resolver_options
            .insert(key.into(), word.ok_or(format!("`{key}` has the invalid value {value}"))?.into());
    }
    // One cutoff covers every index, so the cutoff of one index can only be applied to all of them.
    for value in list_setting(settings, "index").filter_map(|index| index.get("exclude-newer")) {
        restrictions.add_cooldown(parse_cutoff(value)?, Default::default());
    }
    Ok(())
}

fn parse_cutoff(value: &Value) -> Result<Option<Cutoff>, String> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
    if text == "false" {
        return Ok(None);
    }
    Ok(Some(match Cutoff::parse("exclude-newer", &text)? {
        // uv includes the whole day of a date.
        Cutoff::UnixTime(midnight) if !text.contains(':') => Cutoff::UnixTime(midnight + SECONDS_PER_DAY),
        cutoff => cutoff,
    }))
}
