//! What a run needs beyond what its skill declares: a runner for its TypeScript, and perhaps another Python.

use std::sync::Arc;

use blitz_policy::imports::{BUN, Imports, Runner, TSX};
use blitz_policy::packages::Packages;
use blitz_policy::skill::{Language, Script};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::envs::pythons::{self, Python};
use crate::error::Result;
use crate::host::Kind;
use crate::skills::Loaded;

pub struct Needs {
    pub imports: Arc<Imports>,
    pub runner: Runner,
    /// Only if the script, or one of its packages, is Python.
    pub python: Option<Python>,
}

impl Needs {
    pub fn of(
        daemon: &Daemon,
        caller: &Caller,
        script: Option<(&Loaded, &Script)>,
        packages: &Packages,
    ) -> Result<Self> {
        let imports = script.map(|(loaded, script)| loaded.imports(script)).unwrap_or_default();
        let language = script.map(|(_, script)| script.language);
        let node = language
            .filter(|language| language.uses_npm())
            .map(|_| caller.interpreter(daemon, Kind::Node))
            .transpose()?;
        let is_python = language == Some(Language::Python) || !packages.python.is_empty();
        Ok(Self {
            runner: imports.runner(node.is_some_and(|node| node.strips_types)),
            python: is_python.then(|| pythons::choose(daemon, caller, packages)).transpose()?,
            imports,
        })
    }

    /// The npm package that the runner comes in, if that is still to be asked for.
    pub fn runner_package(&self, packages: &Packages) -> Option<String> {
        let (name, version) = match self.runner {
            Runner::Tsx => TSX,
            Runner::Bun => BUN,
            Runner::Node | Runner::TypeStripping => return None,
        };
        (!packages.npm.iter().any(|each| each.name == name)).then(|| format!("{name}@{version}"))
    }

    /// The lists that the user has yet to approve. Each is asked about once.
    pub fn installs(&self, daemon: &Daemon, packages: &Packages) -> Result<Vec<Vec<String>>> {
        let python =
            matches!(self.python, Some(Python::Absent)).then(|| vec![format!("Python {}", packages.python_range())]);
        let mut open = Vec::new();
        let indexes = packages.list_skill_indexes().into_iter().map(|url| format!("using the skill's index {url}"));
        for list in python
            .into_iter()
            .chain([packages.list().into_iter().chain(indexes).collect()])
            .filter(|list| !list.is_empty())
        {
            open.extend((!daemon.store.is_install_approved(&list)?).then_some(list));
        }
        Ok(open)
    }
}
