//! Getting all the interpreters and environments that one set of packages takes.

use std::sync::Arc;

use blitz_policy::HostPattern;
use blitz_policy::packages::Packages;
use blitz_policy::settings::Sandbox;

use super::pythons::{self, Python};
use super::{Attendant, InUse, Kind, Mirror, Order, Recipe};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Result};
use crate::host::{self, Interpreter};

/// The user has approved of installing these.
pub struct Wanted<'a> {
    pub caller: &'a Caller,
    pub packages: &'a Packages,
    pub sandboxes: &'a [Sandbox],
    /// See [`Order::hosts`].
    pub hosts: Vec<HostPattern>,
}

pub struct Supplied {
    pub python: Option<Arc<Interpreter>>,
    pub node: Option<Arc<Interpreter>>,
    pub envs: Vec<InUse>,
}

impl Wanted<'_> {
    pub fn supply(
        &self,
        daemon: &Daemon,
        python: Option<Python>,
        uses_node: bool,
        attendant: &mut dyn Attendant,
    ) -> Result<Supplied> {
        let Self { caller, packages, .. } = *self;
        let mut provide = |kind, interpreter: Option<Arc<Interpreter>>| {
            let mirror = Mirror::of(caller, kind)?;
            let recipe = match (kind, &interpreter) {
                (Kind::Python, Some(python)) => Recipe::python(packages, python, &mirror, &caller.policy),
                (Kind::Npm, Some(node)) => Recipe::npm(packages, node, &mirror),
                _ => Recipe::interpreter(packages, &mirror),
            };
            let order = Order {
                caller,
                recipe,
                mirror,
                interpreter,
                sandboxes: self.sandboxes,
                hosts: self.hosts.clone(),
                names_unused_index: kind == Kind::Python && packages.names_unused_index,
            };
            daemon.envs.provide(daemon, &order, attendant)
        };
        let (python, mut envs) = match python {
            Some(Python::Ready(python, installed)) => (Some(python), Vec::from_iter(installed)),
            Some(Python::Absent) => {
                let installed = provide(Kind::Interpreter, None)?;
                (Some(pythons::installed_in(daemon, caller, &installed.env)?), vec![installed])
            }
            None => (None, Vec::new()),
        };
        if python.as_ref().is_some_and(|python| python.release() < (3, 7)) {
            return Err(
                Code::Unsupported.error("scripts need Python 3.7 or later", "Put a newer python3 first on PATH.")
            );
        }
        let node = (uses_node || !packages.npm.is_empty())
            .then(|| caller.interpreter(daemon, host::Kind::Node))
            .transpose()?;
        if !packages.python.is_empty() {
            envs.push(provide(Kind::Python, python.clone())?);
        }
        if !packages.npm.is_empty() {
            envs.push(provide(Kind::Npm, node.clone())?);
        }
        Ok(Supplied { python, node, envs })
    }
}
