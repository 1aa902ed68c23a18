//! The cool-downs and scopes in the settings files of npm, pnpm, Yarn and Bun. No URL or token is taken from them.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json};

use super::Restrictions;
use super::cooldown::{Cutoff, SECONDS_PER_DAY};

/// `get_setting` returns the value of a key of `.npmrc`.
pub fn read_npmrc_cooldowns(
    get_setting: impl Fn(&str) -> Option<String>,
    restrictions: &mut Restrictions,
) -> Result<(), String> {
    let get_value = |key: &str| get_setting(key).filter(|value| !matches!(value.as_str(), "" | "null" | "false"));
    let list_exemptions = |key: &str| {
        let names = get_value(key).unwrap_or_default();
        BTreeMap::from_iter(names.split([' ', ',']).filter(|name| !name.is_empty()).map(|name| (name.into(), None)))
    };
    let before = get_value("before").map(|text| Cutoff::parse("before", &text)).transpose()?;
    restrictions.add_cooldown(before, list_exemptions("min-release-age-exclude"));
    // The second is pnpm's.
    for (key, unit_seconds) in [("min-release-age", SECONDS_PER_DAY), ("minimum-release-age", 60)] {
        let cutoff = get_value(key).map(|text| Cutoff::parse_age(key, &text, unit_seconds)).transpose()?;
        restrictions.add_cooldown(cutoff.flatten(), list_exemptions(&format!("{key}-exclude")));
    }
    Ok(())
}

pub(super) fn read_npmrc(text: &str, restrictions: &mut Restrictions) -> Result<(), String> {
    let mut settings = BTreeMap::new();
    super::read_ini(text, &mut settings);
    let scopes = settings.keys().filter_map(|key| key.strip_suffix(":registry")).filter(|key| key.starts_with('@'));
    restrictions.private_scopes.extend(scopes.map(String::from));
    read_npmrc_cooldowns(|key| settings.get(key).cloned(), restrictions)
}

pub(super) fn read_pnpm_workspace(settings: &Json, restrictions: &mut Restrictions) -> Result<(), String> {
    add_scopes(
        settings["registries"].as_object().into_iter().flat_map(Map::keys).filter(|key| key.starts_with('@')),
        restrictions,
    );
    read_minimum_age(settings, ["minimumReleaseAge", "minimumReleaseAgeExclude"], 60, restrictions)
}

pub(super) fn read_yarnrc(settings: &Json, restrictions: &mut Restrictions) -> Result<(), String> {
    let scopes = settings["npmScopes"].as_object().into_iter().flatten();
    add_scopes(
        scopes.filter(|(_, scope)| scope.get("npmRegistryServer").is_some()).map(|(name, _)| name),
        restrictions,
    );
    read_minimum_age(settings, ["npmMinimalAgeGate", "npmPreapprovedPackages"], 60, restrictions)
}

pub(super) fn read_bunfig(settings: &Json, restrictions: &mut Restrictions) -> Result<(), String> {
    add_scopes(settings["install"]["scopes"].as_object().into_iter().flat_map(Map::keys), restrictions);
    read_minimum_age(&settings["install"], ["minimumReleaseAge", "minimumReleaseAgeExcludes"], 1, restrictions)
}

fn add_scopes<'a>(scopes: impl Iterator<Item = &'a String>, restrictions: &mut Restrictions) {
    restrictions.private_scopes.extend(scopes.map(|scope| format!("@{}", scope.trim_start_matches('@'))));
}

/// A number under `age_key` is in units of `unit_seconds`.
pub(super) fn read_minimum_age(
    settings: &Json,
    [age_key, exemption_key]: [&str; 2],
    unit_seconds: i64,
    restrictions: &mut Restrictions,
) -> Result<(), String> {
    let Some(age) = settings.get(age_key) else { return Ok(()) };
    let cutoff = Cutoff::parse_age(age_key, &age.as_str().map_or_else(|| age.to_string(), String::from), unit_seconds)?;
    let exemptions = settings[exemption_key].as_array().into_iter().flatten().filter_map(Json::as_str);
    restrictions.add_cooldown(cutoff, exemptions.map(|name| (name.into(), None)).collect());
    Ok(())
}
