//! The layout of `$BLITZ_HOME`, and paths as text.

use std::path::{Component, Path, PathBuf};

use blitz_wire::Home;

use crate::error::{Doing, Result};
use crate::files::{Doomed, Root};

pub const DATABASE_NAME: &str = "blitz.db";

pub struct Paths {
    /// Without links in it.
    pub home: PathBuf,
    pub settings: PathBuf,
    pub skills: PathBuf,
    pub bin: PathBuf,
    pub envs: PathBuf,
    pub node_envs: PathBuf,
    pub state: PathBuf,
    pub database: PathBuf,
    /// Snapshots of skills.
    pub store: PathBuf,
    /// The content of held changes.
    pub changes: PathBuf,
    /// Output folders that no workspace can take.
    pub output: PathBuf,
    /// What can be made again: the copies of `/etc` and of this program.
    pub cache: PathBuf,
    /// Emptied at each start.
    pub temporary: PathBuf,
}

impl Paths {
    /// Also empties the temporary directory, so the caller must hold the home's lock.
    pub fn create(home: &Home) -> Result<Self> {
        drop(Doomed(home.0.join("state/tmp")));
        Self::create_directories(home)
    }

    pub fn create_directories(home: &Home) -> Result<Self> {
        let home = home.0.canonicalize().doing(format_args!("open {}", home.0.display()))?;
        let root = Root::open(&home).doing(format_args!("open {}", home.display()))?;
        let private = |name: &str| {
            root.make_folders(name, 0o700)
                .map(|_| home.join(name))
                .doing(format_args!("make {name} in {}", home.display()))
        };
        Ok(Self {
            settings: home.join("config.toml"),
            skills: home.join("skills"),
            bin: home.join("bin"),
            envs: home.join("envs"),
            node_envs: home.join("node-envs"),
            output: home.join("skill-output"),
            state: private("state")?,
            database: home.join("state").join(DATABASE_NAME),
            store: private("state/store")?,
            changes: private("state/changes")?,
            cache: private("state/cache")?,
            temporary: private("state/tmp")?,
            home,
        })
    }

    /// A new name in the temporary folder, with nothing there yet.
    pub fn aside(&self) -> Doomed {
        Doomed(self.temporary.join(crate::files::new_id()))
    }

    /// Whether a path is the daemon's own business. A skill or an output folder in its home may be shown if asked for.
    pub fn is_private(&self, path: &Path) -> bool {
        let own = ["state", "bin", "envs", "node-envs", "config.toml", "daemon.log"];
        path.strip_prefix(&self.home)
            .is_ok_and(|inner| inner.parent().is_none() || own.iter().any(|name| inner.starts_with(name)))
    }
}

/// Resolves `.` and `..` without looking at the filesystem.
pub fn lexical(path: &Path) -> PathBuf {
    let mut result = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(result.pop()),
            Component::CurDir => {}
            other => result.push(other),
        }
    }
    result
}

/// Whether a link at `path`, which is relative to some folder, may lead out of that folder.
pub fn link_escapes(path: &Path, target: &Path) -> bool {
    let ups = target.components().filter(|part| *part == Component::ParentDir).count();
    let leading = target
        .components()
        .skip_while(|part| *part == Component::CurDir)
        .take_while(|part| *part == Component::ParentDir)
        .count();
    // A `..` after a name depends on what that name is, and it may be another link.
    target.is_absolute() || ups != leading || ups >= path.components().count()
}

/// A name from a skill as one harmless part of a path.
pub fn plain_name(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' };
    let name: String = name.trim_start_matches('.').chars().take(64).map(plain).collect();
    if name.is_empty() || name == "node_modules" { format!("{name}-skill") } else { name }
}

/// A path as it appears in results.
pub fn shown(path: impl AsRef<Path>) -> String {
    blitz_wire::OsText::from(path.as_ref()).to_string()
}
