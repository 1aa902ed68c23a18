//! What a script imports or starts, and nothing provides.

use std::collections::{BTreeSet, HashSet};

use blitz_policy::imports::{Imports, package_of};
use blitz_policy::packages::{Packages, PythonRequirement};
use blitz_policy::skill::Script;
use blitz_wire::Finding;

use super::Loaded;
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::envs::Env;
use crate::host::{Interpreter, Kind};

/// Where a script's imports can come from.
pub struct Providers<'a> {
    /// `None` for JavaScript.
    pub python: Option<&'a Interpreter>,
    pub env: Option<&'a Env>,
}

impl Providers<'_> {
    /// A first package hides those of the host's Python, so all that the script takes from there must be added too.
    pub fn to_add<'a>(&self, modules: &'a BTreeSet<String>) -> Vec<&'a str> {
        if self.env.is_some() { self.lacking(modules) } else { self.not_standard(modules) }
    }

    fn not_standard<'a>(&self, modules: &'a BTreeSet<String>) -> Vec<&'a str> {
        let is_standard =
            |name: &str| self.python.is_some_and(|python| python.standard.contains(name) || name.starts_with("__"));
        modules.iter().map(String::as_str).filter(|name| !is_standard(name)).collect()
    }

    pub fn lacking<'a>(&self, modules: &'a BTreeSet<String>) -> Vec<&'a str> {
        let mut lacking = self.not_standard(modules);
        if let Some(inventory) = self.env.map(|env| &env.record.inventory) {
            // What a `.pth` file adds cannot be told without running it.
            lacking.retain(|name| {
                !inventory.modules.contains(*name) && (!inventory.extends_path || package_of(name).is_some())
            });
        } else if let Some(python) = self.python.filter(|_| !lacking.is_empty()) {
            let entries = python.modules.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
            let installed: HashSet<String> =
                entries.filter_map(|entry| Some(entry.file_name().to_str()?.split('.').next()?.into())).collect();
            lacking.retain(|name| {
                !(installed.contains(*name) || (*name == "distutils" && installed.contains("setuptools")))
            });
        }
        lacking
    }
}

/// The commands that would provide these modules, beside the packages that were `given` for the run.
pub fn remedy(skill: &str, modules: &[&str], given: &[String], npm: bool) -> String {
    let packages = modules.iter().map(|name| if npm { name } else { package_of(name).unwrap_or(name) }.to_owned());
    let (option, flag) = if npm { ("--with-npm", " --npm") } else { ("--with", "") };
    let guessed: Vec<&str> = modules.iter().copied().filter(|name| !npm && package_of(name).is_none()).collect();
    let caution = if guessed.is_empty() {
        String::new()
    } else {
        format!(" Check first that {} is the package's name too.", guessed.join(", "))
    };
    let packages = Vec::from_iter(given.iter().map(|each| crate::run::quoted(&each.into())).chain(packages));
    let once: Vec<String> = packages.iter().map(|package| format!("{option} {package}")).collect();
    format!(
        "Pass `{}`, or run `blitz skills add-package {skill}{flag} {}`.{caution}",
        once.join(" "),
        packages.join(" ")
    )
}

/// For `skills check`, which installs nothing, and so goes by the names of the packages.
pub fn findings(
    daemon: &Daemon,
    caller: &Caller,
    loaded: &Loaded,
    script: &Script,
    packages: &Packages,
) -> Vec<Finding> {
    let (name, npm) = (loaded.skill.name(), script.language.uses_npm());
    let Imports { required, programs, .. } = &*loaded.imports(script);
    let python = (!npm && !required.is_empty()).then(|| caller.interpreter(daemon, Kind::Python).ok()).flatten();
    let mut lacking = Providers { python: python.as_deref(), env: None }.lacking(required);
    lacking.retain(|module| match package_of(module) {
        _ if npm => !packages.npm.iter().any(|each| each.name == *module),
        Some(package) => {
            python.is_some()
                && !packages.python.iter().any(|each| each.name == PythonRequirement::normalise_name(package))
        }
        None => python.is_some() && packages.python.is_empty(),
    });
    let warning = |message, hint| Finding { skill: name.into(), error: false, message, hint };
    let undeclared = (!lacking.is_empty()).then(|| {
        warning(
            format!("script {} imports {}, which the skill does not declare", script.name, lacking.join(", ")),
            remedy(name, &lacking, &[], npm),
        )
    });
    let is_provided = |program: &&String| {
        ["python", "python3", "bun", "tsx"].contains(&program.as_str()) || caller.search.find(program).is_some()
    };
    let absent = programs.iter().filter(|program| !is_provided(program)).map(|program| {
        warning(
            format!("script {} starts `{program}`, which is not installed", script.name),
            format!("Install {program} under /usr or /opt."),
        )
    });
    undeclared.into_iter().chain(absent).collect()
}
