//! The installer's command line and input files, from a recipe.

use std::collections::BTreeMap;
use std::io;

use blitz_bundles::layout::{BIN, BUILD, CERTIFICATES, OWN};
use blitz_policy::packages::cooldown::EffectiveCutoffs;
use blitz_policy::packages::{NpmRequirement, PythonRequirement, Restrictions};
use blitz_sandbox::messages::Command;
use serde_json::{Value, json};

use super::mirrors::{DEFAULT, LINKS_PREFIX};
use super::{CONTENT, Kind, Recipe};
use crate::files::Root;

/// Where a build sees the `find-links` directory of `role`.
pub(super) fn get_links_target(role: &str) -> String {
    format!("{OWN}/{role}")
}

/// Writes the installer's input in `work`.
pub(super) fn prepare_command(recipe: &Recipe, has_uv: bool, work: &Root) -> io::Result<Command> {
    let uv = if has_uv { format!("{BIN}/uv") } else { String::new() };
    let mut env = vec![("NO_COLOR".to_owned(), "1".to_owned()), ("PIP_CONFIG_FILE".into(), "/dev/null".into())];
    let restrictions = recipe.merge_restrictions();
    let cutoffs = EffectiveCutoffs::new(restrictions.cooldowns.iter(), jiff::Timestamp::now());
    let argv = match recipe.kind {
        Kind::Python => {
            let program =
                [&*recipe.executable.to_string_lossy(), "-I", &format!("{BIN}/build.py"), &uv].map(String::from);
            let file_options = write_python_input(recipe, &restrictions, work)?;
            [program.into(), file_options, list_python_options(recipe, &restrictions, &cutoffs, has_uv)].concat()
        }
        Kind::Npm => {
            write_npm_project(recipe, &restrictions, &work.make_folders(CONTENT, 0o755)?)?;
            list_npm_arguments(recipe, &restrictions, &cutoffs)
        }
        Kind::Interpreter => {
            env.extend(recipe.sources.clone());
            let range = recipe.requirements.join(",");
            [&uv, "python", "install", "--no-config", "--cache-dir", "cache", "--install-dir", CONTENT, &range]
                .map(String::from)
                .into()
        }
    };
    let (argv, env) = (
        argv.into_iter().map(Into::into).collect(),
        env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
    );
    Ok(Command { argv, env, cwd: BUILD.into(), umask: 0o022, merge_output: true, instructions: None })
}

/// Returns the options that name the files. `build.py` looks for the other files by name.
fn write_python_input(recipe: &Recipe, restrictions: &Restrictions, work: &Root) -> io::Result<Vec<String>> {
    let write_lines = |name: &str, lines: &[String]| work.write(name, 0o644, lines.join("\n").as_bytes());
    let mut options = Vec::new();
    write_lines("requirements.txt", &recipe.requirements)?;
    if !recipe.hashes.is_empty() {
        write_lines("hashes.txt", &recipe.hashes)?;
    }
    if !recipe.pins.is_empty() {
        write_lines("pins.txt", &recipe.pins)?;
        options.push("--constraint=pins.txt".into());
    }
    for (file, lines) in &restrictions.requirement_files {
        let name = file.as_str();
        write_lines(&format!("{name}.txt"), &Vec::from_iter(lines.iter().cloned()))?;
        options.push(format!("--{name}={name}.txt"));
    }
    // uv binds a dependency to an index only in a project file.
    let (mut sources, mut indexes) = (BTreeMap::<&str, Vec<Value>>::new(), BTreeMap::new());
    for index in &restrictions.indexes {
        let Some(package) = &index.package else { continue };
        let (name, format) = (format!("index-{}", indexes.len()), if index.is_flat { "flat" } else { "simple" });
        let entry = indexes
            .entry(&index.url)
            .or_insert(json!({"name": name, "url": index.url, "format": format, "explicit": true}));
        let mut source = json!({"index": entry["name"]});
        index.marker.iter().for_each(|marker| source["marker"] = marker.as_str().into());
        sources.entry(package).or_default().push(source);
    }
    if !sources.is_empty() {
        let requirements = recipe.requirements.iter().filter_map(|line| line.parse::<PythonRequirement>().ok());
        let dependencies =
            Vec::from_iter(requirements.filter(|each| sources.contains_key(each.name.as_str())).map(|each| each.text));
        let project = json!({
            "project": {"name": "blitz-environment", "version": "0", "dependencies": dependencies},
            "tool": {"uv": {"sources": sources, "index": Vec::from_iter(indexes.into_values())}},
        });
        write_lines("pyproject.toml", &[toml::to_string(&project).map_err(io::Error::other)?])?;
    }
    Ok(options)
}

fn list_python_options(
    recipe: &Recipe,
    restrictions: &Restrictions,
    cutoffs: &EffectiveCutoffs,
    has_uv: bool,
) -> Vec<String> {
    let flags = [
        (recipe.wheels_only, "--only-binary=:all:"),
        (recipe.require_hashes, "--require-hashes"),
        (restrictions.no_index, "--no-index"),
    ];
    let mut options = Vec::from_iter(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.to_owned()));
    for (role, address) in &recipe.sources {
        options.push(match role.as_str() {
            DEFAULT => format!("--index-url={address}"),
            _ if address.starts_with('/') => format!("--find-links={}", get_links_target(role)),
            _ if role.starts_with(LINKS_PREFIX) => format!("--find-links={address}"),
            _ => format!("--extra-index-url={address}"),
        });
    }
    // The user's extra indexes come first, and so take precedence.
    for index in restrictions.indexes.iter().filter(|index| index.package.is_none()) {
        options.push(format!("--{}={}", if index.is_flat { "find-links" } else { "extra-index-url" }, index.url));
    }
    let cutoff_option = if has_uv { "exclude-newer" } else { "uploaded-prior-to" };
    options.extend(cutoffs.default.map(|cutoff| format!("--{cutoff_option}={cutoff}")));
    if has_uv {
        for (name, cutoff) in &cutoffs.packages {
            options.push(format!(
                "--exclude-newer-package={name}={}",
                cutoff.map_or("false".into(), |cutoff| cutoff.to_string())
            ));
        }
        options.extend(restrictions.resolver_options.iter().map(|(key, value)| format!("--{key}={value}")));
    } else {
        options.extend(["--cert".into(), CERTIFICATES.into()]);
    }
    options
}

fn write_npm_project(recipe: &Recipe, restrictions: &Restrictions, project: &Root) -> io::Result<()> {
    // Ranges that are written side by side must all be met.
    let mut ranges = BTreeMap::<String, String>::new();
    for NpmRequirement { name, range } in recipe.requirements.iter().filter_map(|text| text.parse().ok()) {
        let all = ranges.entry(name).or_insert("*".into());
        if range != "latest" {
            *all = if all == "*" { range } else { format!("{all} {range}") };
        }
    }
    // npm refuses an override that differs from a direct dependency, where Yarn, pnpm and Bun apply it.
    for (name, range) in &mut ranges {
        *range = restrictions.find_npm_override(name, range).unwrap_or(range).to_owned();
    }
    let manifest = json!({"dependencies": ranges, "overrides": restrictions.npm_overrides});
    project.write("package.json", 0o644, manifest.to_string().as_bytes())?;
    if recipe.lock.is_empty() {
        return Ok(());
    }
    let mut packages = recipe.lock.clone();
    // For a lock of version 1, npm fetches the manifest of each entry. That version has an alias in `version`.
    for (path, entry) in packages.iter_mut().filter(|_| restrictions.lock_lacks_metadata) {
        if let Some(name) = entry["name"].as_str().filter(|name| !path.ends_with(&format!("node_modules/{name}"))) {
            entry["version"] = format!("npm:{name}@{}", entry["version"].as_str().unwrap_or_default()).into();
        }
    }
    packages.insert(String::new(), json!({"dependencies": ranges}));
    let lock = json!({"lockfileVersion": if restrictions.lock_lacks_metadata { 1 } else { 3 }, "packages": packages});
    project.write("package-lock.json", 0o644, lock.to_string().as_bytes())
}

fn list_npm_arguments(recipe: &Recipe, restrictions: &Restrictions, cutoffs: &EffectiveCutoffs) -> Vec<String> {
    let fixed = "npm install --ignore-scripts --git=/bin/false --no-audit --no-fund --no-update-notifier \
                 --fetch-retries=1 --fetch-retry-mintimeout=500 --logs-max=0 --cache cache --prefix";
    let mut arguments = Vec::from_iter(fixed.split(' ').chain([CONTENT]).map(String::from));
    if restrictions.lock_lacks_metadata {
        arguments.extend(["--lockfile-version=3", "--loglevel=error"].map(String::from));
    }
    arguments.extend(cutoffs.default.map(|cutoff| format!("--before={cutoff}")));
    let exempt = cutoffs.packages.iter().filter(|(_, cutoff)| cutoff.is_none());
    arguments.extend(exempt.map(|(pattern, _)| format!("--min-release-age-exclude={pattern}")));
    for (role, address) in &recipe.sources {
        arguments.push(if role == DEFAULT {
            format!("--registry={address}/")
        } else {
            format!("--{role}:registry={address}/")
        });
    }
    arguments
}
