//! Putting skills in the user's or the project's folder of them. Each is filled aside, and appears by one rename.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, RenameFlags};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::durable::{sync_ancestors, sync_path, sync_tree};
use crate::error::{Doing, Error, Result};
use crate::files::{Root, remove_tree};
use crate::paths::shown;

/// No skill is looked for there.
const ASIDE: &str = ".blitz/staging";

/// Only one exists for a folder at a time. What was aside goes with it, or else with the next.
pub struct Shelf {
    root: Root,
    /// Without links in it.
    pub path: PathBuf,
}

impl Shelf {
    fn place<'a>(daemon: &'a Daemon, caller: &'a Caller, for_user: bool) -> Result<(&'a Path, &'static str)> {
        let or_own = |error: Error| Error { hint: format!("{} Your own folder is --user.", error.hint), ..error };
        Ok(if for_user {
            (&daemon.paths.home, "skills")
        } else {
            (caller.require_workspace().map_err(or_own)?, ".agents/skills")
        })
    }

    /// `None` if there is no such folder, or only a repository's link.
    pub fn locate(daemon: &Daemon, caller: &Caller, for_user: bool) -> Option<PathBuf> {
        let path = Self::place(daemon, caller, for_user).map(|(base, inner)| base.join(inner)).ok()?;
        path.canonicalize().ok().filter(|real| for_user || *real == path)
    }

    pub fn open(daemon: &Daemon, caller: &Caller, for_user: bool) -> Result<Self> {
        let (base, inner) = Self::place(daemon, caller, for_user)?;
        let open = || {
            // The user's own folder may be a link. A repository's is not followed.
            let own = Root::open(&base.join(inner)).ok().filter(|_| for_user);
            let root = own.map_or_else(|| Root::open(base)?.make_folders(inner, 0o755), Ok)?;
            rustix::fs::flock(&root, FlockOperation::LockExclusive)?;
            remove_tree(&root, ASIDE)?;
            root.make_folders(ASIDE, 0o700)?;
            sync_ancestors(&base.join(inner), Path::new(inner).components().count())?;
            io::Result::Ok(Self { root, path: base.join(inner).canonicalize()? })
        };
        open().doing(format_args!("open {}", shown(base.join(inner))))
    }

    pub fn aside(&self, name: &str) -> PathBuf {
        self.path.join(ASIDE).join(name)
    }

    pub fn make_aside(&self, name: &str) -> io::Result<Root> {
        self.root.make_folders(Path::new(ASIDE).join(name), 0o755)
    }

    /// Gives what is aside as `from` its name, unless something has that. It is on disk when this returns.
    pub fn publish(&self, from: &str, name: &str) -> io::Result<()> {
        sync_tree(&self.aside(from))?;
        self.root.rename(&Path::new(ASIDE).join(from), name.as_ref())?;
        sync_path(&self.path)
    }

    pub fn put_aside(&self, name: &str, to: &str) -> io::Result<()> {
        self.root.rename(name.as_ref(), &Path::new(ASIDE).join(to))?;
        sync_path(&self.path)
    }

    /// Has what is aside as `from` change places with the skill `name`.
    pub fn exchange(&self, from: &str, name: &str) -> io::Result<()> {
        let swap = |folder: std::os::fd::BorrowedFd<'_>, from: &std::ffi::OsStr| {
            rustix::fs::renameat_with(folder, from, &self.root, name, RenameFlags::EXCHANGE)
        };
        sync_tree(&self.aside(from))?;
        match self.root.at(&Path::new(ASIDE).join(from), swap) {
            // NFS cannot, so there the skill is missing for a moment.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                self.put_aside(name, ".old")?;
                self.publish(from, name).inspect_err(|_| drop(self.publish(".old", name)))?;
                self.root.rename(&Path::new(ASIDE).join(".old"), &Path::new(ASIDE).join(from))
            }
            swapped => swapped.and_then(|()| sync_path(&self.path)),
        }
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        let _ = remove_tree(&self.root, ASIDE).and_then(|()| self.root.remove(".blitz", true));
    }
}
