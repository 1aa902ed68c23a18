//! Writing the plan of a sandbox for a caller.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_bundles::layout::{
    BARE_ETC, BARE_SHM, BARE_TMP, BASH_START, BIN, CERTIFICATES, HOME, INIT, NODE_ENTRY, NODE_START, NODE_WARM_UP,
    PRELOAD_MODULES, PYTHON_IMAGE, PYTHON_PRELOAD, PYTHON_START,
};
use blitz_bundles::{Backend, Entry, Ids, Plan};

use super::preload;
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::egress::Trust;
use crate::envs::{self, Env};
use crate::error::{Doing, Result};
use crate::files::Stamp;
use crate::host::{Interpreter, Kind, System};

const USUAL_PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Installers' settings beside an interpreter, relative to the folder above its `bin`.
const INSTALLER_SETTINGS: [&str; 2] = ["pip.conf", "etc/npmrc"];
/// Numerical libraries count the processors here. gVisor has its own.
const CPUS: &str = "/sys/devices/system/cpu";
const GUEST_FILES: [(&str, &str); 4] = [
    (PYTHON_START, include_str!("../../guest/start.py")),
    (NODE_START, include_str!("../../guest/start.cjs")),
    (NODE_ENTRY, include_str!("../../guest/entry.mjs")),
    (NODE_WARM_UP, "export const warm: number = 1;\n"),
];

/// What a sandbox has besides the system.
#[derive(Clone, Default)]
pub struct Toolbox {
    pub python: Option<Arc<Interpreter>>,
    pub others: Vec<Arc<Interpreter>>,
    pub envs: Vec<Arc<Env>>,
    /// The interpreter to start ahead.
    pub waiting: Option<Vec<OsString>>,
    /// With this, it has the network.
    pub trust: Option<Arc<Trust>>,
    pub more: Vec<Entry>,
}

impl Toolbox {
    /// What the caller's shell would run as `python3` and `node`, so that any script may call either.
    pub fn usual(daemon: &Daemon, caller: &Caller, chosen: Option<Arc<Interpreter>>) -> Self {
        let python = chosen
            .or_else(|| caller.interpreter(daemon, Kind::Python).ok().filter(|python| python.release() >= (3, 7)));
        let node = caller.search.find(Kind::Node.program()).filter(|node| !node.starts_with("/usr"));
        let others = node.and_then(|_| caller.interpreter(daemon, Kind::Node).ok()).into_iter().collect();
        Self { python, others, ..Self::default() }
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Interpreter>> {
        self.python.iter().chain(&self.others)
    }
}

/// A plan, with the state of the host that it was made for. Equal blueprints give interchangeable sandboxes.
#[derive(Clone)]
pub struct Blueprint {
    pub plan: Plan,
    /// Keeps them in being, as `system` does its copy of `/etc`.
    pub envs: Vec<Arc<Env>>,
    /// Its sandboxes have one script's skill and variables already.
    pub is_for_script: bool,
    python_release: Option<(u32, u32)>,
    stamps: Vec<Option<Stamp>>,
    system: Arc<System>,
}

impl PartialEq for Blueprint {
    fn eq(&self, other: &Self) -> bool {
        (self.system.generation, &self.stamps, &self.plan) == (other.system.generation, &other.stamps, &other.plan)
    }
}

impl Blueprint {
    /// Whether this is for the same use as `other`, on a host that has changed since.
    pub fn outdates(&self, other: &Self) -> bool {
        self.system.generation > other.system.generation || (self.plan == other.plan && self.stamps != other.stamps)
    }

    pub fn new(daemon: &Daemon, caller: &Caller, backend: Backend, tools: &Toolbox) -> Result<Arc<Self>> {
        let system = daemon.host.system()?;
        let is_bare = backend.is_bare();
        let stand_in = daemon.host.stand_in.filter(|_| !is_bare);
        let mut entries = if is_bare { system.in_place().doing("look through /etc")? } else { system.entries.clone() };
        let host = |path: &Path, owner| Entry::Host { source: path.into(), target: path.into(), owner };
        let private: &[&str] =
            if is_bare { &[BARE_TMP, BARE_SHM, HOME] } else { &["/tmp", "/var/tmp", "/dev/shm", HOME] };
        entries.extend(private.iter().map(|folder| Entry::Private { target: folder.into() }));
        if !backend.is_gvisor() && Path::new(CPUS).exists() {
            entries.push(host(Path::new(CPUS), None));
        }

        let extra = extra_folders(&system, caller, tools);
        // An interpreter that root installed for itself may be closed to others. Programs in /opt are not.
        let owner = |path: &Path| (stand_in.is_some() && !path.starts_with("/opt")).then_some(Ids { uid: 0, gid: 0 });
        entries.extend(extra.iter().map(|path| host(path, owner(path))));
        let is_shown = |path: &Path| system.shows(path) || extra.iter().any(|folder| path.starts_with(folder));
        entries.extend(
            private_paths(daemon, caller, tools, is_shown)
                .into_iter()
                .map(|path| Entry::Hidden { target: path.into() }),
        );

        entries.push(Entry::Host { source: daemon.launcher.program.clone().into(), target: INIT.into(), owner: None });
        entries.extend(GUEST_FILES.map(|(target, text)| Entry::File { target: target.into(), text: text.into() }));
        // Skills say `python`, which some distributions lack.
        let python = |python: &Arc<Interpreter>| Entry::Link {
            target: Path::new(BIN).join("python").into(),
            to: python.executable.clone().into(),
        };
        entries.extend(tools.python.as_ref().map(python));
        entries.extend(tools.envs.iter().filter_map(|env| env.entry()).chain(tools.more.iter().cloned()));

        let own = tools
            .all()
            .filter_map(|tool| tool.executable.parent())
            .filter(|bin| !USUAL_PATH.iter().any(|usual| bin == usual));
        let callers = caller.search.folders.iter().map(PathBuf::as_path).filter(|folder| is_shown(folder));
        let mut path: Vec<PathBuf> = tools.envs.iter().filter_map(|env| env.programs()).collect();
        for folder in own.chain(callers).chain(USUAL_PATH.map(Path::new)).chain([Path::new(BIN)]) {
            if !path.iter().any(|each| each == folder) {
                path.push(folder.into());
            }
        }
        let mut env = vec![("HOME", HOME), ("TMPDIR", private[0]), ("LANG", "C.UTF-8")];
        // Without namespaces there is no UDP, so names are looked up over TCP.
        env.extend(is_bare.then_some(("RES_OPTIONS", "use-vc")));
        // git gives up if it may not read the real one.
        let git_config = format!("{BARE_ETC}/gitconfig");
        env.extend(is_bare.then_some(("GIT_CONFIG_SYSTEM", git_config.as_str())));
        env.extend(tools.envs.iter().filter_map(|env| env.variable()));
        if let Some(trust) = &tools.trust {
            entries.push(Entry::File { target: CERTIFICATES.into(), text: trust.bundle.clone() });
            env.extend(Trust::VARIABLES.map(|name| (name, CERTIFICATES)));
        }
        let path = ("PATH".into(), std::env::join_paths(path).unwrap_or_default());

        let environment = tools.envs.iter().find(|env| env.record.recipe.kind == envs::Kind::Python);
        let has_untested_hook = |argv: &[OsString]| {
            let python = tools.python.as_ref().filter(|_| argv.iter().any(|word| word == PYTHON_START));
            python.is_some_and(|python| daemon.launcher.startup_hooks.has_untested_hook(python, environment))
        };
        let plan = Plan {
            backend,
            entries,
            user: daemon.host.user,
            stand_in,
            env: env.into_iter().map(|(name, value)| (name.into(), value.into())).chain([path]).collect(),
            // Its Landlock rules are not known before the request.
            waiting: tools.waiting.clone().filter(|argv| !is_bare && !has_untested_hook(argv)),
            ahead: 0,
            online: tools.trust.is_some(),
            disk_bytes: caller.policy.limits.disk.0,
            processes: caller.policy.limits.processes,
        };
        let stamps = tools.all().flat_map(|tool| tool.module_stamps()).collect();
        let python_release = tools.python.as_ref().map(|python| python.release());
        Ok(Arc::new(Self { plan, envs: tools.envs.clone(), is_for_script: false, python_release, stamps, system }))
    }

    /// With a confined process that awaits any command, in place of an interpreter. Only gVisor is slow to make one.
    pub fn with_spare(&self) -> Option<Arc<Self>> {
        let plan = || Plan { waiting: Some(Vec::new()), ..self.plan.clone() };
        self.plan.backend.is_gvisor().then(|| Arc::new(Self { plan: plan(), ..self.clone() }))
    }

    /// The same for one script, with its skill and its variables.
    fn for_script(&self, skill: Entry, env: Vec<(OsString, OsString)>) -> Option<Self> {
        let mut own = Self { is_for_script: true, ..self.clone() };
        own.plan.entries.push(skill);
        own.plan.env.extend(env);
        Some(own).filter(|own| !own.plan.backend.is_bare())
    }

    /// With a Python that executes as many of these leading import statements as are on the tested list.
    pub fn importing(
        &self,
        skill: Entry,
        script: OsString,
        env: Vec<(OsString, OsString)>,
        statements: &[String],
    ) -> Option<Arc<Self>> {
        self.python_release.filter(|release| preload::TESTED_RELEASES.contains(release))?;
        let statements = preload::select_statements(statements)?;
        let mut own = self.for_script(skill, env)?;
        let files = [(PYTHON_PRELOAD, include_str!("../../guest/preload.py")), (PRELOAD_MODULES, preload::MODULE_LIST)];
        own.plan.entries.extend(files.map(|(target, text)| Entry::File { target: target.into(), text: text.into() }));
        own.plan.waiting.as_mut()?.extend([script].into_iter().chain(statements.iter().map(Into::into)));
        own.plan.ahead = statements.len();
        let image = Entry::File { target: PYTHON_IMAGE.into(), text: include_str!("../../guest/image.py").into() };
        own.plan.entries.extend(super::images::may_have(statements).then_some(image));
        Some(Arc::new(own))
    }

    /// With a bash that has been started as `argv`, and has yet to open its script.
    pub fn with_bash(&self, skill: Entry, argv: Vec<OsString>, env: Vec<(OsString, OsString)>) -> Option<Arc<Self>> {
        let mut own = self.for_script(skill, env)?;
        own.plan.waiting = Some(argv);
        own.plan.env.push(("BASH_ENV".into(), BASH_START.into()));
        own.plan
            .entries
            .push(Entry::File { target: BASH_START.into(), text: include_str!("../../guest/start.bash").into() });
        Some(Arc::new(own))
    }
}

/// Sorted, without any that lies in another.
fn outermost(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(BTreeSet::from_iter(paths));
    paths.dedup_by(|path, earlier| path.starts_with(earlier));
    paths
}

/// What the interpreters and the caller's `PATH` need besides the system's folders.
fn extra_folders(system: &System, caller: &Caller, tools: &Toolbox) -> Vec<PathBuf> {
    let in_opt =
        caller.search.folders.iter().filter_map(|folder| System::opt_folder(folder).filter(|_| folder.exists()));
    let wanted = tools.all().flat_map(|tool| tool.folders.iter().cloned()).chain(in_opt);
    outermost(wanted.filter(|path| !system.shows(path) && !caller.homes.iter().any(|home| home.starts_with(path))))
}

/// Installers' settings and home folders that lie among what is shown.
fn private_paths(daemon: &Daemon, caller: &Caller, tools: &Toolbox, is_shown: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let prefixes =
        tools.all().filter_map(|tool| tool.executable.ancestors().nth(2)).chain(["/usr", "/usr/local"].map(Path::new));
    let settings = prefixes.flat_map(|prefix| INSTALLER_SETTINGS.map(|name| prefix.join(name)));
    let private = settings.chain(caller.homes.iter().cloned()).chain([daemon.paths.home.clone()]);
    let programs =
        || USUAL_PATH.iter().map(Path::new).chain(tools.all().flat_map(|tool| &tool.folders).map(PathBuf::as_path));
    outermost(private.filter(|path| is_shown(path) && path.exists() && !programs().any(|each| each.starts_with(path))))
}
