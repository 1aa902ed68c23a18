//! The caller's own settings for npm: registries, their logins, and cool-downs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use blitz_policy::packages::read_npmrc_cooldowns;
use url::Url;

use super::Mirror;
use super::mirrors::{DEFAULT, is_true, make_settings_error, read_ini_files};
use crate::caller::Caller;
use crate::error::Result;

const VARIABLE_PREFIX: &str = "npm_config_";

pub(super) fn read_npm_settings(caller: &Caller, home: &Path, mirror: &mut Mirror) -> Result {
    let settings = read_settings(caller, home)?;
    let get_setting = |key: &str| settings.get(key).filter(|value| !value.is_empty()).cloned();
    let registry = caller.policy.npm.source.clone().or(get_setting("registry"));
    registry.into_iter().try_for_each(|address| mirror.add_source(DEFAULT, &address))?;
    // A registry in the policy is the only one.
    for (key, address) in settings.iter().filter(|_| caller.policy.npm.source.is_none()) {
        let scope = key.strip_suffix(":registry").filter(|scope| scope.starts_with('@'));
        scope.into_iter().try_for_each(|scope| mirror.add_source(scope, address))?;
    }
    add_logins(&settings, mirror);
    read_npmrc_cooldowns(get_setting, &mut mirror.restrictions)
        .map_err(|problem| make_settings_error(format!("npm's settings: {problem}")))?;
    mirror.restrictions.no_index = is_true(get_setting("offline"));
    mirror.certificates.extend(get_setting("cafile").map(PathBuf::from));
    mirror.proxy = get_setting("https-proxy").or(get_setting("proxy"));
    Ok(())
}

/// Variables take precedence over the user's file, and that over the global ones.
fn read_settings(caller: &Caller, home: &Path) -> Result<BTreeMap<String, String>> {
    let parse_variable = |name: &String| {
        let (_, key) = name
            .split_at_checked(VARIABLE_PREFIX.len())
            .filter(|(prefix, _)| prefix.eq_ignore_ascii_case(VARIABLE_PREFIX))?;
        let key = if key.contains(['/', '@']) { key.into() } else { key.to_lowercase().replace('_', "-") };
        Some((key, caller.variable(name)?))
    };
    let variables = BTreeMap::from_iter(caller.env.keys().filter_map(parse_variable));
    let node_prefix = || Some(caller.search.find("node")?.parent()?.parent()?.to_owned());
    let global_file = (variables.get("globalconfig").map(PathBuf::from))
        .or_else(|| Some(variables.get("prefix").map(PathBuf::from).or_else(node_prefix)?.join("etc/npmrc")));
    let user_file = variables.get("userconfig").map_or(home.join(".npmrc"), PathBuf::from);
    let system_files = ["/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"].map(PathBuf::from);
    let mut settings = read_ini_files(system_files.into_iter().chain(global_file).chain([user_file]))?;
    for value in settings.values_mut().filter(|value| value.contains("${")) {
        *value = caller
            .env
            .iter()
            .fold(value.clone(), |text, (name, value)| text.replace(&format!("${{{name}}}"), &value.to_string()));
    }
    settings.extend(variables);
    Ok(settings)
}

/// Adds the logins of keys such as `//host/path/:_authToken`.
fn add_logins(settings: &BTreeMap<String, String>, mirror: &mut Mirror) {
    for (key, value) in settings.iter().filter(|(key, _)| key.starts_with("//")) {
        let Some((location, field)) = key.rsplit_once(':') else { continue };
        let decode_password = || BASE64_STANDARD.decode(settings.get(&format!("{location}:_password"))?).ok();
        let header = match field {
            "_authToken" => format!("Bearer {value}"),
            "_auth" => format!("Basic {value}"),
            "username" => {
                let pair = [value.as_bytes(), b":", &decode_password().unwrap_or_default()].concat();
                format!("Basic {}", BASE64_STANDARD.encode(pair))
            }
            _ => continue,
        };
        // Plain HTTP gets the login only if the user's own registry on that host uses it.
        let parse_url = |scheme: &str| Url::parse(&format!("{scheme}:{location}")).ok();
        let http_url = parse_url("http").filter(|url| mirror.urls.iter().any(|own| own.origin() == url.origin()));
        mirror.logins.extend(http_url.or_else(|| parse_url("https")).map(|url| (url, header)));
    }
}
