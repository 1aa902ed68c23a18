//! Who is asking from where: a request's context, resolved against the host, with the policy that holds there.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_policy::Digest;
use blitz_policy::settings::{Layers, Policy, Service, SettingsFile};
use blitz_wire::{Context, OsText};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result, refused};
use crate::files::{Root, read_limited};
use crate::host::{Interpreter, Kind, SearchPath};
use crate::paths::shown;
use crate::service::{SYSTEM_SETTINGS, SystemSettingsStatus};

pub const PROJECT_SETTINGS: &str = ".blitz/settings.toml";
const MAX_SETTINGS_BYTES: u64 = 1 << 20;

pub struct Caller {
    /// Without links in it.
    pub workspace: Option<PathBuf>,
    pub cwd: Option<PathBuf>,
    pub env: BTreeMap<String, OsText>,
    pub homes: Vec<PathBuf>,
    pub search: SearchPath,
    pub policy: Arc<Policy>,
    /// Of the project's settings file, or of nothing.
    pub project_settings: Digest,
    /// Why the caller's folder is not the workspace, if it is not.
    pub no_workspace: Option<&'static str>,
}

impl Caller {
    pub fn resolve(daemon: &Daemon, Context { workspace, cwd, mut env }: Context) -> Result<Self> {
        if !env.contains_key("PATH") {
            let own = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, OsText(value))));
            env.extend(own.filter(|(name, _)| ["PATH", "HOME", "RUNSC_PATH"].contains(&name.as_str())));
        }
        let mut homes = daemon.user_homes.clone();
        homes.extend(
            env.get("HOME")
                .and_then(|home| home.path().canonicalize().ok())
                .filter(|home| !daemon.user_homes.contains(home)),
        );
        let cwd = cwd.map(|cwd| folder(None, cwd.path(), "the current folder")).transpose()?;
        let no_workspace = match &cwd {
            _ if workspace.is_some() => None,
            Some(cwd) if cwd.parent().is_none() => Some("the current folder is /"),
            Some(cwd) if homes.contains(cwd) => Some("the current folder is the home folder"),
            Some(_) => None,
            None => Some("none was named"),
        };
        let workspace = match workspace {
            Some(named) => Some(folder(cwd.as_deref(), named.path(), "the workspace")?),
            None => cwd.clone().filter(|_| no_workspace.is_none()),
        };
        let (policy, project_settings) = daemon.policies.get(&daemon.paths.settings, workspace.as_deref(), &homes)?;
        let search = SearchPath::new(&env.get("PATH").cloned().unwrap_or_default().0, workspace.as_deref());
        Ok(Self { workspace, cwd, env, homes, search, policy, project_settings, no_workspace })
    }

    /// One that is empty counts as unset.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).filter(|value| !value.0.is_empty()).map(OsText::to_string)
    }

    /// A path that the caller typed, made absolute.
    pub fn absolute(&self, path: &Path) -> Result<PathBuf> {
        absolute(self.cwd.as_deref().or(self.workspace.as_deref()), path)
    }

    pub fn require_workspace(&self) -> Result<&Path> {
        let why = self.no_workspace.unwrap_or_default();
        (self.workspace.as_deref()).ok_or_else(|| {
            Code::InvalidInput
                .error(format!("there is no workspace: {why}"), "Go to a project's folder, or pass --workspace.")
        })
    }

    /// Refuses what is blocked, and what would cover or lie in a part that every sandbox needs.
    pub fn check_showable(&self, daemon: &Daemon, path: &Path) -> Result {
        let covers = ["/usr", "/etc", "/dev", "/bin", "/lib", "/lib64", blitz_bundles::layout::OWN]
            .iter()
            .any(|part| Path::new(part).starts_with(path));
        let within = ["/proc", "/sys", "/dev", blitz_bundles::layout::OWN].iter().any(|part| path.starts_with(part))
            && !path.starts_with("/dev/shm");
        if covers || within {
            return Err(Code::InvalidInput.error(
                format!("{} cannot be shown, for the sandbox has its own", shown(path)),
                "Name a folder of your own files. Other data can go to stdin.",
            ));
        }
        if daemon.paths.is_private(path) {
            return Err(Code::PolicyDenied
                .error(format!("{} is blitz's own, and is never shown", shown(path)), "Name another path."));
        }
        if self.policy.blocked.encloses(path) {
            return Err(Code::PolicyDenied.error(
                format!("{} is a blocked path", shown(path)),
                "Lift it with `allowed_paths` under [skills.policy].",
            ));
        }
        Ok(())
    }

    pub fn interpreter(&self, daemon: &Daemon, kind: Kind) -> Result<Arc<Interpreter>> {
        daemon.interpreters.find(kind, &self.search, &self.env, &daemon.store)
    }

    pub fn interpreter_at(&self, daemon: &Daemon, kind: Kind, program: PathBuf) -> Result<Arc<Interpreter>> {
        daemon.interpreters.at(kind, program, &self.search, &self.env, &daemon.store)
    }
}

fn absolute(base: Option<&Path>, path: &Path) -> Result<PathBuf> {
    let relative = || {
        Code::InvalidInput
            .error(format!("`{}` is relative, and the request has no `cwd`", shown(path)), "Give an absolute path.")
    };
    if path.is_absolute() { Ok(path.into()) } else { base.map(|base| base.join(path)).ok_or_else(relative) }
}

fn folder(base: Option<&Path>, path: &Path, what: &str) -> Result<PathBuf> {
    let found = absolute(base, path)?.canonicalize().map_err(|error| error.to_string());
    (found.and_then(|real| if real.is_dir() { Ok(real) } else { Err("it is not a folder".into()) })).map_err(|why| {
        Code::InvalidInput.error(format!("{} cannot be {what}: {why}", shown(path)), "Name a folder that exists.")
    })
}

/// The files are read for every request, and compiled again only if their bytes differ.
#[derive(Default)]
pub struct Policies {
    known: Mutex<Vec<(Sources, Arc<Policy>)>>,
    /// What the service has sent. It stands for the system's file, which may have been broken since.
    system: Mutex<Option<Vec<u8>>>,
    system_status: Mutex<SystemSettingsStatus>,
}

#[derive(PartialEq)]
struct Sources {
    files: [Vec<u8>; 3],
    homes: Vec<PathBuf>,
}

impl Policies {
    const KEPT: usize = 16;

    /// The service's users share that descriptor, and so its offset.
    pub fn take_system(&self, sealed: &std::fs::File, status: SystemSettingsStatus) -> std::io::Result<()> {
        *self.system_status.lock() = status;
        let mut bytes = vec![0; sealed.metadata()?.len() as usize];
        std::os::unix::fs::FileExt::read_exact_at(sealed, &mut bytes, 0).map(|()| *self.system.lock() = Some(bytes))
    }

    pub fn get_system_status(&self) -> SystemSettingsStatus {
        self.system_status.lock().clone()
    }

    fn system(&self) -> Result<Vec<u8>> {
        self.system.lock().clone().map_or_else(|| read(SYSTEM_SETTINGS.as_ref()), Ok)
    }

    /// A mistake in the user's own file has no bearing on these.
    pub fn service(&self) -> Service {
        self.get(Path::new(""), None, &[]).map(|(policy, _)| policy.service.clone()).unwrap_or_default()
    }

    pub fn get(&self, user: &Path, workspace: Option<&Path>, homes: &[PathBuf]) -> Result<(Arc<Policy>, Digest)> {
        let project = workspace.map(|workspace| workspace.join(PROJECT_SETTINGS)).unwrap_or_default();
        let paths = [Path::new(SYSTEM_SETTINGS), user, &project];
        let sources =
            Sources { files: [self.system()?, read(paths[1])?, read_project(workspace)?], homes: homes.to_vec() };
        let project_hash = Digest::of(&sources.files[2]);
        let mut known = self.known.lock();
        if let Some((_, policy)) = known.iter().find(|(each, _)| *each == sources) {
            return Ok((policy.clone(), project_hash));
        }
        let [system, user, project] =
            [0, 1, 2].map(|layer| SettingsFile::parse(&sources.files[layer], &shown(paths[layer])).map_err(refused));
        let policy =
            Arc::new(Layers { system: system?, user: user?, project: project? }.policy(homes).map_err(refused)?);
        known.truncate(Self::KEPT);
        known.insert(0, (sources, policy.clone()));
        Ok((policy, project_hash))
    }
}

/// A file that is not there says nothing. One that cannot be read is an error, since it may have tightened something.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let opened = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    match opened.map_err(std::io::Error::from).and_then(|fd| read_limited(std::fs::File::from(fd), MAX_SETTINGS_BYTES))
    {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Vec::new()),
        read => read.doing(format_args!("read {}", shown(path))),
    }
}

/// A repository's link is never followed, for an error would quote whatever file it leads to.
fn read_project(workspace: Option<&Path>) -> Result<Vec<u8>> {
    let Some(workspace) = workspace.filter(|workspace| workspace.join(PROJECT_SETTINGS).exists()) else {
        return Ok(Vec::new());
    };
    Root::open(workspace).and_then(|root| read_limited(root.read(PROJECT_SETTINGS)?, MAX_SETTINGS_BYTES)).map_err(
        |error| {
            let message = format!("could not read {}: {error}", shown(workspace.join(PROJECT_SETTINGS)));
            Code::InvalidSettings.error(message, "Make it a regular file, with no link on the way.")
        },
    )
}
