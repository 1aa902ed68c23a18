//! The manifests, lock files and installer settings in one directory of a skill.

use serde_json::Value as Json;

use super::manifests::{malformed, within};
use super::npm_manifest::{OverrideReader, read_dependencies};
use super::python_locks::{read_pipfile_lock, read_toml_lock};
use super::yaml::parse_yaml;
use super::{
    Budget, Packages, PythonRequirement, cooldown, locks, npm_settings, pnpm, project, python_indexes,
    read_requirements, uv_settings, yarn,
};
use crate::skill::{Folder, find_file};
use crate::{Reason, Refusal};

pub(super) struct Directory<'a, F> {
    pub folder: &'a F,
    pub budget: &'a Budget,
    /// Empty, or ends in a slash.
    pub prefix: &'a str,
}

impl<F: Folder> Directory<'_, F> {
    fn find_path(&self, name: &str) -> Option<&str> {
        find_file(self.folder.manifest(), &format!("{}{name}", self.prefix))
    }

    fn read_text(&self, path: &str) -> Result<String, String> {
        self.budget.decode_text(&self.folder.read(path)?)
    }

    /// Parses the file at `path`, and adds `path` to any refusal.
    fn parse_path<T>(&self, path: &str, parse: impl FnOnce(&str) -> Result<T, Refusal>) -> Result<T, Refusal> {
        self.read_text(path).map_err(malformed).and_then(|text| parse(&text)).map_err(|refusal| within(path, refusal))
    }

    /// Returns `None` if the directory has no file called `name`.
    fn parse_file<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, Refusal> {
        self.find_path(name).map(|path| self.parse_path(path, |text| parse(text).map_err(malformed))).transpose()
    }

    /// The lock file that `uv lock --script` writes beside `script_path`.
    pub fn read_script_lock(&self, script_path: &str) -> Packages {
        let path = format!("{script_path}.lock");
        if !self.folder.manifest().files.contains_key(&path) {
            return Packages::default();
        }
        self.parse_path(&path, |text| read_toml_lock(text, self.budget).map_err(malformed))
            .unwrap_or_else(|refusal| Packages { python_refusal: Some(refusal), ..Packages::default() })
    }

    pub fn read_python(&self) -> Result<Packages, Refusal> {
        let mut packages = Packages::default();
        if let Some(path) = self.find_path("requirements.txt") {
            packages = read_requirements(path, &|path| self.read_text(path), self.budget)?;
        }
        if let Some(path) = self.find_path("pyproject.toml") {
            self.parse_path(path, |text| project::read_file(text, path, self.budget, &mut packages))?;
        }
        for name in ["uv.lock", "poetry.lock"] {
            packages.extend(&self.parse_file(name, |text| read_toml_lock(text, self.budget))?.unwrap_or_default());
        }
        let refusal = self.read_python_restrictions(&mut packages).err();
        Ok(Packages { python_refusal: packages.python_refusal.take().or(refusal), ..packages })
    }

    fn read_python_restrictions(&self, packages: &mut Packages) -> Result<(), Refusal> {
        for name in ["pylock.toml", "pdm.lock"] {
            packages.extend(&self.parse_file(name, |text| read_toml_lock(text, self.budget))?.unwrap_or_default());
        }
        packages
            .extend(&self.parse_file("Pipfile.lock", |text| read_pipfile_lock(text, self.budget))?.unwrap_or_default());
        self.parse_file("uv.toml", |text| {
            let settings = self.budget.parse_toml(text)?;
            packages.names_unused_index |= python_indexes::has_index_setting(&settings);
            uv_settings::read_restrictions(&settings, self.budget, &mut packages.python_restrictions)
        })?;
        self.parse_file("poetry.toml", |text| {
            let (mut solver, keys) = (
                self.budget.parse_toml::<Json>(text)?["solver"].take(),
                ["min-release-age", "min-release-age-exclude"],
            );
            for name in solver.get_mut(keys[1]).and_then(Json::as_array_mut).into_iter().flatten() {
                *name = name.as_str().map(PythonRequirement::normalise_name).into();
            }
            npm_settings::read_minimum_age(&solver, keys, cooldown::SECONDS_PER_DAY, &mut packages.python_restrictions)
        })?;
        Ok(())
    }

    fn read_package_json(&self) -> Result<Json, Refusal> {
        self.parse_file("package.json", |text| self.budget.parse_json(text)).map(Option::unwrap_or_default)
    }

    pub fn read_npm(&self) -> Result<Packages, Refusal> {
        let (mut packages, manifest) = (Packages::default(), self.read_package_json()?);
        let manifest_path = self.find_path("package.json").unwrap_or_default();
        read_dependencies(&manifest, self.budget, &mut packages).map_err(|refusal| within(manifest_path, refusal))?;
        // The last one that exists is used.
        for name in ["bun.lock", "package-lock.json", "npm-shrinkwrap.json"] {
            let read_lock = if name == "bun.lock" { locks::bun } else { locks::npm };
            if let Some(lock) =
                self.parse_file(name, |text| self.budget.check_json(text).and_then(|()| read_lock(text)))?
            {
                packages.npm_lock = lock;
            }
        }
        let mut overrides =
            OverrideReader { manifest: &manifest, budget: self.budget, restrictions: &mut packages.npm_restrictions };
        packages.npm_refusal = (overrides.read_manifest().map_err(|problem| within(manifest_path, malformed(problem))))
            .and_then(|()| self.read_npm_settings(&mut overrides))
            .and_then(|()| self.read_other_npm_locks(&manifest, &mut packages))
            .err();
        Ok(packages)
    }

    fn read_npm_settings(&self, overrides: &mut OverrideReader<'_>) -> Result<(), Refusal> {
        self.parse_file("pnpm-workspace.yaml", |text| {
            let settings = parse_yaml(text, self.budget)?;
            overrides.read_pnpm_settings(&settings)?;
            npm_settings::read_pnpm_workspace(&settings, overrides.restrictions)
        })?;
        let restrictions = &mut *overrides.restrictions;
        self.parse_file(".npmrc", |text| npm_settings::read_npmrc(text, restrictions))?;
        self.parse_file(".yarnrc.yml", |text| {
            npm_settings::read_yarnrc(&parse_yaml(text, self.budget)?, restrictions)
        })?;
        self.parse_file("bunfig.toml", |text| npm_settings::read_bunfig(&self.budget.parse_toml(text)?, restrictions))?;
        Ok(())
    }

    /// Reads the first lock file of another installer, unless one of npm's or Bun's was found.
    fn read_other_npm_locks(&self, manifest: &Json, packages: &mut Packages) -> Result<(), Refusal> {
        if !packages.npm_lock.is_empty() {
            return Ok(());
        }
        let lock = match self.parse_file("pnpm-lock.yaml", |text| pnpm::read_pnpm_lock(text, ".", self.budget))? {
            None => self.parse_file("yarn.lock", |text| yarn::read_yarn_lock(text, manifest, self.budget))?,
            lock => lock,
        };
        match (lock, ["bun.lockb", "deno.lock"].into_iter().find_map(|name| self.find_path(name))) {
            (Some(lock), _) => packages.extend(&lock),
            (None, Some(path)) if !packages.npm.is_empty() => {
                return Err(Reason::Unsupported.refuse(
                    format!("{path} pins packages in a format that is not supported"),
                    "Add a text lock file beside it, with `bun install --save-text-lockfile` or `npm install`.",
                ));
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// The part of this directory's Yarn or pnpm lock file that covers the workspace member in `member_prefix`.
    pub fn read_workspace_lock(&self, member_prefix: &str) -> Packages {
        let read_lock = || {
            let importer = member_prefix[self.prefix.len()..].trim_end_matches('/');
            match self.parse_file("pnpm-lock.yaml", |text| pnpm::read_pnpm_lock(text, importer, self.budget))? {
                None if self.find_path("yarn.lock").is_some() => {
                    let manifest = Directory { prefix: member_prefix, ..*self }.read_package_json()?;
                    self.parse_file("yarn.lock", |text| yarn::read_yarn_lock(text, &manifest, self.budget))
                }
                lock => Ok(lock),
            }
        };
        read_lock().map_or_else(
            |refusal| Packages { npm_refusal: Some(refusal), ..Packages::default() },
            Option::unwrap_or_default,
        )
    }
}
