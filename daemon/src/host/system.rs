//! The host's programs and libraries, as entries of a plan.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use blitz_bundles::Entry;

use super::Host;
use super::etc::Etc;
use crate::files::{Root, Watch};

/// Shown whole, as folders or as the links that they are.
const FOLDERS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/gnu/store",
    // Parts of programs that their packages generate.
    "/var/cache/fontconfig",
    "/var/lib/texmf",
    "/var/lib/ghostscript",
    "/var/lib/libreoffice",
    "/var/spool/libreoffice",
];
/// A folder of `/opt` is a program, and is shown, if one of these links into it.
const LINK_FOLDERS: [&str; 3] = ["/usr/bin", "/usr/local/bin", "/etc/alternatives"];

pub struct System {
    pub entries: Vec<Entry>,
    /// Rises with each scan.
    pub generation: u64,
    etc: Arc<Etc>,
    in_place: OnceLock<Vec<Entry>>,
    watch: Watch,
    mount_epoch: u64,
}

impl System {
    pub(super) fn scan(host: &Host, mount_epoch: u64, earlier: Option<&Self>) -> io::Result<Self> {
        let watch = host.notices.watch();
        let etc = Etc::current(&host.folder, host.user, &watch, earlier.map(|system| &system.etc))?;
        let mut programs = BTreeSet::new();
        for folder in LINK_FOLDERS.map(Path::new) {
            Root::open(folder).iter().for_each(|opened| watch.add(opened, folder));
            let links = fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .filter(|e| e.file_type().is_ok_and(|t| t.is_symlink()));
            programs.extend(links.filter_map(|link| Self::opt_folder(&fs::read_link(link.path()).ok()?)));
        }
        let mut entries = vec![Entry::Host { source: etc.path.clone().into(), target: "/etc".into(), owner: None }];
        for path in FOLDERS.iter().map(PathBuf::from).chain(programs).filter(|path| path.is_dir()) {
            entries.push(match fs::read_link(&path) {
                Ok(to) if path.parent() == Some(Path::new("/")) => Entry::Link { target: path.into(), to: to.into() },
                _ => Entry::Host { source: path.clone().into(), target: path.into(), owner: None },
            });
        }
        // Without notices this is scanned for every run, and must not count as new each time.
        let generation = earlier.map_or(0, |earlier| {
            earlier.generation
                + u64::from(
                    earlier.entries != entries || earlier.mount_epoch != mount_epoch || !earlier.watch.is_lost(),
                )
        });
        Ok(Self { entries, generation, etc, in_place: OnceLock::new(), watch, mount_epoch })
    }

    pub(super) fn is_current(&self, mount_epoch: u64) -> bool {
        self.mount_epoch == mount_epoch && self.watch.is_quiet(|_, _| true) && self.etc.has_current_link_targets()
    }

    /// The entries for a sandbox without namespaces.
    pub fn in_place(&self) -> io::Result<Vec<Entry>> {
        let etc = self.in_place.get().cloned().map_or_else(|| self.etc.in_place(), Ok)?;
        Ok([&self.in_place.get_or_init(|| etc)[..], &self.entries[1..]].concat())
    }

    /// `/opt/name`, for a path beneath that.
    pub fn opt_folder(path: &Path) -> Option<PathBuf> {
        Some(Path::new("/opt").join(path.strip_prefix("/opt").ok()?.iter().next().filter(|name| *name != "..")?))
    }

    /// Whether every sandbox has this path of the host.
    pub fn shows(&self, path: &Path) -> bool {
        self.entries.iter().any(|entry| path.starts_with(entry.target()))
    }
}
