//! The caller's own settings for uv and pip: indexes, cool-downs and constraints.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blitz_policy::packages::cooldown::Cutoff;
use blitz_policy::packages::uv_settings::{RESOLVER_OPTIONS, get_setting, list_setting, read_restrictions};
use blitz_policy::packages::{Budget, RequirementFile, read_requirements};
use toml::{Table, Value};
use url::Url;

use super::Mirror;
use super::mirrors::{DEFAULT, EXTRA_PREFIX, LINKS_PREFIX, is_true, make_settings_error, read_ini_files, read_text};
use crate::caller::{Caller, read};
use crate::error::Result;
use crate::paths::shown;

/// The `index-strategy` under which uv, like pip, takes the best version of all indexes.
pub(super) const BEST_MATCH: &str = "unsafe-best-match";

struct PythonSettings<'a> {
    caller: &'a Caller,
    home: &'a Path,
    uv: Table,
    pip: BTreeMap<String, String>,
}

pub(super) fn read_python_settings(caller: &Caller, home: &Path, mirror: &mut Mirror) -> Result {
    let config_directory = caller.variable("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
    let system_directories = caller.variable("XDG_CONFIG_DIRS").unwrap_or("/etc/xdg".into());
    let system_directories = Vec::from_iter(system_directories.split(':').map(PathBuf::from).chain(["/etc".into()]));
    let settings = PythonSettings {
        caller,
        home,
        uv: read_uv_files(caller, &config_directory, &system_directories)?,
        pip: read_pip_files(caller, home, &config_directory, &system_directories)?,
    };
    match &caller.policy.python.source {
        // An index in the policy is the only one.
        Some(index) => mirror.add_source(DEFAULT, index)?,
        None => settings.add_indexes(mirror)?,
    }
    settings.add_restrictions(mirror)?;
    mirror.certificates.extend(settings.get_pip_value("cert").map(PathBuf::from));
    mirror.proxy = settings.get_pip_value("proxy");
    Ok(())
}

fn read_pip_files(caller: &Caller, home: &Path, config: &Path, system: &[PathBuf]) -> Result<BTreeMap<String, String>> {
    let explicit_file = caller.variable("PIP_CONFIG_FILE").map(PathBuf::from);
    if explicit_file.as_deref() == Some(Path::new("/dev/null")) {
        return Ok(BTreeMap::new());
    }
    let system_files = system.iter().map(|directory| directory.join("pip/pip.conf"));
    let files = system_files.chain(["/etc/pip.conf".into(), home.join(".pip/pip.conf"), config.join("pip/pip.conf")]);
    read_ini_files(files.chain(explicit_file))
}

fn read_uv_files(caller: &Caller, config: &Path, system: &[PathBuf]) -> Result<Table> {
    let files = match caller.variable("UV_CONFIG_FILE") {
        Some(file) => vec![find_named_file(caller, "UV_CONFIG_FILE", &file)?],
        None if is_true(caller.variable("UV_NO_CONFIG")) => Vec::new(),
        None => {
            let system_file = system.iter().map(|directory| directory.join("uv/uv.toml")).find(|file| file.exists());
            [config.join("uv/uv.toml")].into_iter().chain(system_file).collect()
        }
    };
    let mut settings = Table::new();
    for file in files {
        let table = read_text(&file)?.parse::<Table>();
        merge_table(
            &mut settings,
            table.map_err(|error| make_settings_error(format!("{}: {}", shown(&file), error.message())))?,
        );
    }
    Ok(settings)
}

/// As uv combines its files: a value in `settings` is kept, and lists are concatenated.
fn merge_table(settings: &mut Table, fallback: Table) {
    for (key, value) in fallback {
        match (settings.get_mut(&key), value) {
            (Some(Value::Array(list)), Value::Array(more)) => list.extend(more),
            (Some(Value::Table(table)), Value::Table(more)) => merge_table(table, more),
            (Some(_), _) => {}
            (None, value) => drop(settings.insert(key, value)),
        }
    }
}

/// A missing file is an error, because its restrictions would otherwise be dropped.
fn find_named_file(caller: &Caller, setting: &str, path: &str) -> Result<PathBuf> {
    let file = caller.absolute(path.as_ref())?;
    if !file.exists() {
        // A URL may contain a password.
        let value = if path.contains("://") { "a URL".into() } else { shown(&file) };
        return Err(make_settings_error(format!("`{setting}` names {value}, which is not an existing file")));
    }
    Ok(file)
}

fn format_variable_name(prefix: &str, key: &str) -> String {
    format!("{prefix}_{key}").to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

fn split_words(list: Option<String>) -> Vec<String> {
    list.iter().flat_map(|list| list.split_whitespace()).map(String::from).collect()
}

impl PythonSettings<'_> {
    fn get_pip_value(&self, key: &str) -> Option<String> {
        let from_file = || self.pip.get(key).filter(|value| !value.is_empty()).cloned();
        self.caller.variable(&format_variable_name("PIP", key)).or_else(from_file)
    }

    fn get_uv_variable(&self, key: &str) -> Option<String> {
        self.caller.variable(&format_variable_name("UV", key))
    }

    fn get_uv_value(&self, key: &str) -> Option<String> {
        let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        self.get_uv_variable(key).or_else(|| get_setting(&self.uv, key).map(format_value))
    }

    fn list_uv_strings(&self, key: &str) -> Vec<String> {
        list_setting(&self.uv, key).filter_map(Value::as_str).map(String::from).collect()
    }

    /// uv has a pair of variables for each index that has a name.
    fn add_named_login(&self, name: Option<&str>, address: &str) -> String {
        let (Some(name), Ok(mut url)) = (name, Url::parse(address)) else { return address.into() };
        let get_part = |part: &str| Some(self.get_uv_variable(&format!("index-{name}-{part}"))?.replace('%', "%25"));
        let _ = (
            get_part("username").map(|username| url.set_username(&username)),
            get_part("password").map(|password| url.set_password(Some(&password))),
        );
        url.into()
    }

    /// `text` is `URL` or `NAME=URL`.
    fn parse_index(&self, text: &str) -> String {
        match text.split_once('=').filter(|(name, _)| !name.contains([':', '/'])) {
            Some((name, address)) => self.add_named_login(Some(name), address),
            None => text.into(),
        }
    }

    fn add_indexes(&self, mirror: &mut Mirror) -> Result {
        let [mut defaults, mut extras, mut links] = [const { Vec::new() }; 3];
        let mut replaces_default = false;
        for index in list_setting(&self.uv, "index") {
            let get_text = |key: &str| index.get(key).and_then(Value::as_str);
            let has_flag = |key: &str| index.get(key).and_then(Value::as_bool) == Some(true);
            let address = self.add_named_login(get_text("name"), get_text("url").unwrap_or_default());
            let is_flat = get_text("format") == Some("flat");
            replaces_default |= has_flag("default");
            match (has_flag("explicit"), is_flat, has_flag("default")) {
                // It serves only a dependency that a skill binds to it, and so is no source of the recipe.
                (true, ..) => drop(mirror.add_host(&address)),
                (_, true, _) => links.push(address),
                (_, _, true) => defaults.push(address),
                _ => extras.push(address),
            }
        }
        let from_variable = ["UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"]
            .into_iter()
            .find_map(|name| self.caller.variable(name));
        let default =
            (from_variable.map(|text| self.parse_index(&text))).or(defaults.into_iter().next()).or_else(|| {
                self.get_uv_value("index-url").or(self.get_pip_value("index-url")).filter(|_| !replaces_default)
            });

        let mut leading =
            [split_words(self.get_uv_variable("index")), split_words(self.get_uv_variable("extra-index-url"))].concat();
        extras.extend(self.list_uv_strings("extra-index-url"));
        let has_uv_extras = !leading.is_empty() || !extras.is_empty();
        if leading.is_empty() {
            leading = split_words(self.get_pip_value("extra-index-url"));
        }
        let mut indexes = Vec::from_iter(leading.iter().chain(&extras).map(|text| self.parse_index(text)));
        if !has_uv_extras && !indexes.is_empty() {
            mirror.restrictions.resolver_options.insert("index-strategy".into(), BEST_MATCH.into());
        }
        let default = match default {
            // The default index is flat or explicit, so the installer's built-in one must not be used.
            None if replaces_default => indexes.pop(),
            default => default,
        };
        let is_offline = ["no-index", "offline"].into_iter().any(|key| is_true(self.get_uv_value(key)));
        mirror.restrictions.no_index =
            is_offline || is_true(self.get_pip_value("no-index")) || (replaces_default && default.is_none());
        if !mirror.restrictions.no_index {
            default.into_iter().try_for_each(|address| mirror.add_source(DEFAULT, &address))?;
            for (number, address) in indexes.iter().enumerate() {
                mirror.add_source(&format!("{EXTRA_PREFIX}{number:02}"), address)?;
            }
        }

        links.extend(self.get_uv_variable("find-links").iter().flat_map(|list| list.split(',')).map(String::from));
        links.extend(
            self.list_uv_strings("find-links").into_iter().chain(split_words(self.get_pip_value("find-links"))),
        );
        links
            .iter()
            .enumerate()
            .try_for_each(|(number, link)| self.add_links(&format!("{LINKS_PREFIX}{number:02}"), link.trim(), mirror))
    }

    fn add_links(&self, role: &str, location: &str, mirror: &mut Mirror) -> Result {
        let path = match Url::parse(location).map(|url| url.to_file_path().ok().filter(|_| url.scheme() == "file")) {
            Ok(Some(path)) => path,
            Ok(None) => return mirror.add_source(role, location),
            Err(_) => location.strip_prefix("~/").map_or(location.into(), |relative| self.home.join(relative)),
        };
        if path.is_relative() || path.is_file() {
            return Err(make_settings_error(format!(
                "`find-links` has `{location}`, which is neither a URL nor the absolute path of a directory"
            )));
        }
        // Like pip, this skips a directory that does not exist.
        mirror.sources.extend(path.canonicalize().ok().map(|path| (role.into(), path.to_string_lossy().into())));
        Ok(())
    }

    fn add_restrictions(&self, mirror: &mut Mirror) -> Result {
        let (budget, restrictions) = (Budget::default(), &mut mirror.restrictions);
        let keys = RESOLVER_OPTIONS.into_iter().chain(["exclude-newer"]);
        let variables = Table::from_iter(keys.filter_map(|key| Some((key.into(), self.get_uv_variable(key)?.into()))));
        // Keys under `pip` have the highest precedence, which is that of a variable.
        let mut uv = Table::from_iter([("pip".into(), variables.into())]);
        merge_table(&mut uv, self.uv.clone());
        read_restrictions(&uv, &budget, restrictions)
            .map_err(|problem| make_settings_error(format!("uv's settings: {problem}")))?;
        if let Some(backend) = self.get_uv_value("torch-backend").filter(|_| self.caller.policy.python.source.is_none())
        {
            restrictions.resolver_options.insert("torch-backend".into(), backend);
        }
        let cutoff = self.get_pip_value("uploaded-prior-to").map(|text| Cutoff::parse("uploaded-prior-to", &text));
        restrictions.add_cooldown(cutoff.transpose().map_err(make_settings_error)?, BTreeMap::new());

        let read_text = |path: &str| {
            let file = find_named_file(self.caller, "-r", path);
            budget.decode_text(&file.and_then(|file| read(&file)).map_err(|error| error.message)?)
        };
        for kind in RequirementFile::ALL {
            let key = kind.as_str();
            for path in [self.get_uv_variable(key), self.get_pip_value(key)].into_iter().flat_map(split_words) {
                let file = find_named_file(self.caller, key, &path)?;
                let listed = read_requirements(&file.to_string_lossy(), &read_text, &budget)
                    .map_err(|refusal| make_settings_error(refusal.message))?;
                listed.python.iter().for_each(|each| restrictions.add_requirement_line(kind, each.line()));
                let constraints = listed.python_constraints.iter();
                constraints
                    .for_each(|each| restrictions.add_requirement_line(RequirementFile::Constraint, each.line()));
            }
        }
        mirror.require_hashes =
            is_true(self.get_uv_value("require-hashes")) || is_true(self.get_pip_value("require-hashes"));
        let only_binary = [self.get_uv_value("only-binary"), self.get_pip_value("only-binary")];
        mirror.wheels_only =
            is_true(self.get_uv_value("no-build")) || only_binary.iter().flatten().any(|names| names.contains(":all:"));
        Ok(())
    }
}
