//! Stage three: gets ready all that the script needs from the host: its interpreter, its packages and its snapshot.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use blitz_bundles::layout::{NODE_MODULES, NODE_START, NODE_WARM_UP, PYTHON_ENV, PYTHON_START};
use blitz_policy::Network;
use blitz_policy::imports::{BUN, Runner};
use blitz_policy::skill::Language;
use blitz_wire::frame;
use serde_json::json;

use super::Run;
use super::advice;
use super::approve::Approved;
use super::judge::Judged;
use crate::egress::Trust;
use crate::envs::{Attendant, InUse, Supplied, Wanted};
use crate::error::Result;
use crate::host::{Interpreter, Kind};
use crate::sandbox::{Blueprint, Toolbox};
use crate::skills::Snapshot;

pub(super) struct Provisioned {
    pub judged: Judged,
    pub snapshot: Option<Arc<Snapshot>>,
    /// How the script's interpreter is started. A shell script and a command name theirs themselves.
    pub interpreter: Vec<OsString>,
    pub blueprint: Arc<Blueprint>,
    pub trust: Option<Arc<Trust>>,
    pub envs: Vec<InUse>,
}

impl Attendant for Run<'_> {
    fn run_id(&self) -> Option<&str> {
        Some(self.id())
    }

    fn check(&mut self) -> Result {
        self.pause(Duration::ZERO)
    }

    fn note(&mut self, note: String) {
        Run::note(self, note);
    }

    fn progress(&mut self, line: &str) {
        if self.peer.backlog() == 0 {
            self.peer.send(frame::Kind::Progress, line.as_bytes());
        }
    }
}

pub(super) fn provision(run: &mut Run<'_>, Approved(mut judged): Approved) -> Result<Provisioned> {
    let (daemon, wanted_python) = (run.daemon, judged.needs.python.take());
    let Judged { caller, skill, script, grant, needs, .. } = &judged;
    let language = script.as_ref().map(|script| script.language);
    let backend = daemon.backends.choose(daemon, caller, &grant.sandboxes)?;
    daemon.launcher.set_totals(&caller.policy.daemon)?;
    let hosts = match &grant.network {
        Network::Hosts(hosts) | Network::Public(hosts) => hosts.iter().cloned().collect(),
        Network::Off => Vec::new(),
    };
    advice::check_before_runner(run, &judged)?;
    let wanted = Wanted { caller, packages: &grant.packages, sandboxes: &grant.sandboxes, hosts };
    let Supplied { python, node, envs } =
        wanted.supply(daemon, wanted_python, language.is_some_and(Language::uses_npm), run)?;
    let mut tools = Toolbox::usual(daemon, caller, python);
    envs.iter().try_for_each(|each| each.env.note_use(daemon, skill.as_deref()))?;
    tools.envs = envs.iter().map(|each| each.env.clone()).collect();
    run.record.result.environments = tools.envs.iter().map(|env| env.id.clone()).collect();
    run.record.hashes.insert(
        "environment".into(),
        json!(blitz_policy::Digest::of_json(&Vec::from_iter(tools.envs.iter().map(|env| env.hash())))),
    );
    advice::check_imports(run, &judged, &tools)?;
    advice::check_arguments(run, &judged);

    let python = tools.python.as_ref().map(|python| match grant.packages.python.is_empty() {
        true => vec![python.executable.clone().into(), PYTHON_START.into()],
        false => vec![format!("{PYTHON_ENV}/bin/python3").into(), PYTHON_START.into()],
    });
    let interpreter = match (language, node) {
        (Some(Language::Python), _) => python.clone().unwrap_or_default(),
        (Some(Language::JavaScript | Language::TypeScript), Some(node)) => start_node(&node, needs.runner),
        (Some(Language::PowerShell), _) => {
            let pwsh = caller.interpreter(daemon, Kind::PowerShell)?;
            tools.others.push(pwsh.clone());
            vec![pwsh.executable.clone().into()]
        }
        _ => Vec::new(),
    };
    // Other runs share Python's sandboxes, so that one pool serves them all.
    tools.waiting = if interpreter.iter().any(|word| word == NODE_START) { Some(interpreter.clone()) } else { python };
    tools.trust = (grant.network != Network::Off).then(|| daemon.certificates.trusted_by(caller, &[])).transpose()?;
    let snapshot =
        skill.as_ref().map(|loaded| daemon.snapshots.take(daemon, caller, loaded, script.as_ref())).transpose()?;
    let blueprint = Blueprint::new(daemon, caller, backend, &tools)?;
    Ok(Provisioned { judged, snapshot, interpreter, blueprint, trust: tools.trust, envs })
}

fn start_node(node: &Interpreter, runner: Runner) -> Vec<OsString> {
    let tsx = format!("{NODE_MODULES}/tsx/dist/loader.mjs");
    let arguments: &[&str] = match runner {
        Runner::Node => &[NODE_START],
        Runner::TypeStripping => &[
            "--experimental-strip-types",
            "--disable-warning=ExperimentalWarning",
            "--disable-warning=MODULE_TYPELESS_PACKAGE_JSON",
            NODE_START,
            NODE_WARM_UP,
        ],
        Runner::Tsx => &["--import", &tsx, NODE_START, NODE_WARM_UP],
        Runner::Bun => {
            return vec![
                format!("{NODE_MODULES}/{}/bin/bun", BUN.0).into(),
                "--no-install".into(),
                "--no-env-file".into(),
            ];
        }
    };
    [node.executable.clone().into()].into_iter().chain(arguments.iter().map(Into::into)).collect()
}
