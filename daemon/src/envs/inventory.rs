//! What an installer has put in an environment. Its content is hostile, so no link in it is followed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::Path;

use blitz_policy::Digest;
use blitz_policy::imports::BUN;
use blitz_policy::packages::{Budget, InstalledPackages, PythonRequirement, RequirementFile, read_requirements};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{CONTENT, Kind, Recipe};
use crate::files::{Root, kind, list, read_limited};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// The version of each, or several with commas between.
    pub packages: BTreeMap<String, String>,
    /// What can be imported from it. For an interpreter, its folder.
    pub modules: BTreeSet<String>,
    /// Whether a `.pth` file may provide more.
    pub extends_path: bool,
    /// The npm packages that have install scripts, none of which was run.
    pub skipped_scripts: BTreeSet<String>,
    pub size_bytes: u64,
    /// The SHA-256 of the files that the index had for each installed Python package, at the time of the build.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub hashes: BTreeMap<String, BTreeSet<Digest>>,
}

fn names(folder: &Root) -> io::Result<Vec<String>> {
    Ok(list(folder)?.iter().map(|name| name.to_string_lossy().into()).collect())
}

fn from_elsewhere(name: &str) -> io::Error {
    io::Error::other(format!("a package depends on {name} by a URL, a path or a repository, which is refused"))
}

/// Fails if the index has added a package to a locked environment, by listing a dependency that no wheel has.
fn check_unhashed_packages(recipe: &Recipe, env: &Root, metadata_paths: &BTreeMap<String, String>) -> io::Result<()> {
    const MAX_HEADER_BYTES: u64 = 1 << 20;
    let hashed: BTreeSet<&str> = recipe.hashes.iter().filter_map(|line| line.split("==").next()).collect();
    let mut unhashed = metadata_paths.keys().filter(|name| !hashed.contains(name.as_str())).peekable();
    if unhashed.peek().is_none() {
        return Ok(());
    }
    let (budget, mut dependencies) = (Budget::default(), BTreeMap::new());
    for (name, path) in metadata_paths {
        let mut bytes = Vec::new();
        env.read(path)?.take(MAX_HEADER_BYTES).read_to_end(&mut bytes)?;
        let text = budget.decode_text(&bytes).map_err(io::Error::other)?;
        let headers = text.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
        let values =
            headers.filter(|(key, _)| key.eq_ignore_ascii_case("Requires-Dist")).map(|(_, value)| value.into());
        dependencies.insert(name.clone(), values.collect());
    }
    let is_pypy = metadata_paths.values().all(|path| path.starts_with("lib/pypy"));
    let installed = InstalledPackages { dependencies, python_version: &recipe.version, is_pypy };
    // An override can add extras to a dependency.
    let restrictions = recipe.merge_restrictions();
    let overrides = restrictions.requirement_files.get(&RequirementFile::Override).into_iter().flatten();
    let required = installed.list_required(recipe.requirements.iter().chain(overrides)).map_err(io::Error::other)?;
    match unhashed.find(|name| !required.contains(*name)) {
        Some(name) => Err(io::Error::other(format!(
            "the index added {name}, which is not locked and which no installed package depends on"
        ))),
        None => Ok(()),
    }
}

impl Inventory {
    pub(super) fn take(recipe: &Recipe, work: &Root) -> io::Result<Self> {
        let (env, mut inventory) = (work.folder(CONTENT)?, Self::default());
        match recipe.kind {
            Kind::Python => {
                let metadata_paths = inventory.read_python(&env)?;
                if !recipe.hashes.is_empty() {
                    check_unhashed_packages(recipe, &env, &metadata_paths)?;
                }
                inventory.read_hashes(work);
            }
            Kind::Npm => inventory.read_npm(&env)?,
            Kind::Interpreter => {
                // Such as cpython-3.12.1-linux-x86_64-gnu.
                let name = names(&env)?.into_iter().find(|name| name.contains("-linux-") && env.folder(name).is_ok());
                let name = name.ok_or(io::Error::other("uv installed no Python"))?;
                inventory.packages.insert("python".into(), name.split('-').nth(1).unwrap_or_default().into());
                inventory.modules.insert(name);
            }
        }
        env.walk(Path::new(""), |_, _, stat| {
            inventory.size_bytes += stat.st_blocks as u64 * 512;
            Ok(kind(stat).is_dir())
        })?;
        Ok(inventory)
    }

    /// Returns the path of each package's `METADATA`.
    fn read_python(&mut self, env: &Root) -> io::Result<BTreeMap<String, String>> {
        let mut metadata_paths = BTreeMap::new();
        for version in names(&env.folder("lib")?)? {
            let site_path = format!("lib/{version}/site-packages");
            let Ok(site) = env.folder(&site_path) else { continue };
            for name in names(&site)? {
                if let Some((package, version)) = name.strip_suffix(".dist-info").and_then(|stem| stem.rsplit_once('-'))
                {
                    if site.stat(format!("{name}/direct_url.json"))?.is_some() {
                        return Err(from_elsewhere(package));
                    }
                    let package = PythonRequirement::normalise_name(package);
                    metadata_paths.insert(package.clone(), format!("{site_path}/{name}/METADATA"));
                    self.packages.insert(package, version.into());
                } else {
                    self.extends_path |= name.ends_with(".pth");
                    self.modules.extend(name.split('.').next().map(String::from));
                }
            }
        }
        Ok(metadata_paths)
    }

    /// `build.py` writes no `resolved.txt` if the installer cannot report hashes. Only a cut needs them.
    fn read_hashes(&mut self, work: &Root) {
        let budget = Budget::default();
        let read_text = |path: &str| {
            budget.decode_text(
                &work.read(path).and_then(|file| read_limited(file, 8 << 20)).map_err(|error| error.to_string())?,
            )
        };
        for pin in read_requirements("resolved.txt", &read_text, &budget).unwrap_or_default().python {
            if !pin.hashes.is_empty()
                && self.packages.get(&pin.name).is_some_and(|version| pin.contains_version(version))
            {
                self.hashes.insert(pin.name, pin.hashes);
            }
        }
    }

    fn read_npm(&mut self, env: &Root) -> io::Result<()> {
        env.make_folders("node_modules", 0o755)?;
        let lock: Value = serde_json::from_slice(&npm_lock(env)?)?;
        for (path, entry) in lock["packages"].as_object().into_iter().flatten() {
            let Some((within, folder)) = path.rsplit_once("node_modules/").filter(|_| env.folder(path).is_ok()) else {
                continue;
            };
            let (name, version) =
                (entry["name"].as_str().unwrap_or(folder), entry["version"].as_str().unwrap_or_default());
            let ranges = ["dependencies", "optionalDependencies"]
                .iter()
                .flat_map(|key| entry[key].as_object().into_iter().flatten());
            if let Some((other, _)) = { ranges }.find(|(_, range)| {
                range.as_str().is_some_and(|range| range.contains([':', '/']) && !range.starts_with("npm:"))
            }) {
                return Err(from_elsewhere(other));
            }
            let versions = self.packages.entry(name.into()).or_insert(version.into());
            if !versions.split(", ").any(|each| each == version) {
                *versions += &format!(", {version}");
            }
            self.modules.extend(within.is_empty().then(|| folder.into()));
            self.skipped_scripts.extend((entry["hasInstallScript"] == true).then(|| name.into()));
        }
        // That package names no program, and scripts start `bun` or `npx bun`.
        if self.modules.contains(BUN.0) && !self.modules.contains("bun") {
            let programs = env.make_folders("node_modules/.bin", 0o755)?;
            let _ = programs.make_link("bun", format!("../{}/bin/bun", BUN.0).as_ref());
        }
        Ok(())
    }
}

pub(super) fn npm_lock(env: &Root) -> io::Result<Vec<u8>> {
    read_limited(env.read("package-lock.json")?, 64 << 20)
}
