//! The stage: a tmpfs that holds the sandbox's root filesystem, the same for every backend.
//!
//! It is the launcher's working folder, and a shared mount, so later mounts in it reach the running sandbox.

use std::collections::HashMap;
use std::ffi::{CString, OsStr};
use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, chown, symlink};
use std::path::Path;

use blitz_bundles::layout::stage;
use blitz_bundles::{Entry, Ids};
use blitz_sys::{MountAttributes, set_mount_attributes};
use rustix::fs::{CWD, FileType, Mode, OFlags, XattrFlags, fstat};
use rustix::mount::{MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount_change};

use crate::failure::{NamespaceStep, Result, Step};
use crate::messages::Boot;
use crate::{mount_point, privileges};

const CLOSED_FILE: &str = "closed-file";
const CLOSED_FOLDER: &str = "closed-folder";
/// How many files and folders fit in the scratch space, or in a private folder.
const INODES: u32 = 2_000_000;

pub(super) struct Stage {
    pub scratch: OwnedFd,
    /// Whether the init has to put attachments in their places.
    pub late: bool,
    pub attachments: usize,
    /// The device of the overlay that the script may write to.
    pub writable_overlay: Option<u64>,
    pub owners: Owners,
}

/// User namespaces that show an owner's files as the stand-in's.
pub(super) struct Owners {
    stand_in: Option<Ids>,
    namespaces: HashMap<Ids, OwnedFd>,
}

impl Owners {
    /// `None` where the script runs as the caller, and nothing needs mapping.
    pub fn namespace(&mut self, owner: Ids) -> Result<Option<BorrowedFd<'_>>> {
        let Some(stand_in) = self.stand_in else { return Ok(None) };
        if let std::collections::hash_map::Entry::Vacant(place) = self.namespaces.entry(owner) {
            place.insert(privileges::user_namespace(owner, stand_in)?);
        }
        Ok(self.namespaces.get(&owner).map(AsFd::as_fd))
    }

    /// Hands a file to the user that the sandbox really runs as.
    pub fn give(&self, path: &str) -> Result {
        let Some(Ids { uid, gid }) = self.stand_in else { return Ok(()) };
        chown(path, Some(uid), Some(gid)).step(format_args!("hand {path} to the sandbox's user"))
    }
}

impl Stage {
    pub fn build(boot: &Boot) -> Result<Self> {
        let plan = &boot.plan;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            .namespace_step("take over the mount namespace")?;
        tmpfs(Path::new(&boot.stage), "mode=755")?;
        mount_change(boot.stage.as_os_str(), MountPropagationFlags::SHARED).step("share the stage")?;
        std::env::set_current_dir(&boot.stage).step("enter the stage")?;

        let late = plan.backend.is_gvisor();
        let own = [stage::ROOT, stage::PROGRAM, stage::BUNDLE, stage::STATE, stage::SCRATCH];
        for folder in own.into_iter().chain([stage::late(false), stage::late(true)]) {
            fs::create_dir(folder).step("lay out the stage")?;
        }
        fs::DirBuilder::new().mode(0o000).create(CLOSED_FOLDER).step("lay out the stage")?;
        rustix::fs::mknodat(CWD, CLOSED_FILE, FileType::RegularFile, Mode::empty(), 0).step("lay out the stage")?;

        let size = format!("size={},nr_inodes={INODES}", plan.disk_bytes);
        let scratch = scratch(&size, &boot.disk)?;
        let owners = Owners { stand_in: plan.stand_in, namespaces: HashMap::new() };
        let mut stage = Self { scratch, late, attachments: 0, writable_overlay: None, owners };
        stage.owners.give(stage::STATE)?;
        stage.owners.give(stage::SCRATCH)?;

        // With no flags, which older builds of runsc cannot keep as they make it read-only. It holds only our files.
        rustix::mount::mount("tmpfs", stage::ROOT, "tmpfs", MountFlags::empty(), c"mode=755").step("mount the root")?;
        let backend_mounts = if late { &["proc", "dev", stage::late(false), stage::late(true)][..] } else { &["proc"] };
        for folder in backend_mounts {
            mount_point::make(Path::new(stage::ROOT), Path::new(folder), true, 0o755).step("lay out the root")?;
        }
        for entry in &plan.entries {
            stage.add(entry, &size).step(format_args!("set up {}", entry.target().display()))?;
        }
        Ok(stage)
    }

    fn add(&mut self, entry: &Entry, size: &str) -> io::Result<()> {
        let (root, target) = (Path::new(stage::ROOT), entry.target());
        let path = mount_point::beneath(root, target);
        let make = |target: &Path, folder: bool| mount_point::make(root, target, folder, 0o755);
        match entry {
            Entry::Host { source, owner, .. } => {
                let mount = clone_mount(CWD, source, true)?;
                if let Some(owner) = owner
                    && let Some(namespace) = self.owners.namespace(*owner).map_err(io::Error::other)?
                {
                    // Where owners cannot be mapped, the script reads only what everyone may.
                    let mapped = MountAttributes { read_only: true, owners: Some(namespace) };
                    let _ = set_mount_attributes(mount.as_fd(), mapped);
                }
                place_read_only(&mount, &make(target, is_folder(&mount)?)?)
            }
            Entry::Hidden { .. } => {
                let cover = if fs::symlink_metadata(&path)?.is_dir() { CLOSED_FOLDER } else { CLOSED_FILE };
                place_read_only(&clone_mount(CWD, cover, false)?, &path)
            }
            Entry::Link { to, .. } => make(target.parent().unwrap_or(target), true).and_then(|_| symlink(to, path)),
            Entry::File { text, .. } => fs::write(make(target, false)?, text),
            // gVisor keeps these in its own memory.
            Entry::Private { .. } if self.late => make(target, true).map(drop),
            Entry::Private { .. } => {
                tmpfs(&make(target, true)?, &format!("mode=1777,{size}")).map_err(io::Error::other)
            }
        }
    }
}

fn scratch(size: &str, on_disk: &OsStr) -> Result<OwnedFd> {
    tmpfs(Path::new(stage::SCRATCH), &format!("mode=700,{size}"))?;
    if rustix::fs::setxattr(stage::SCRATCH, "user.blitz", b"", XattrFlags::empty()).is_err() {
        fs::create_dir(on_disk).step("make scratch space on disk")?;
        rustix::mount::mount_bind(on_disk, stage::SCRATCH).step("mount scratch space")?;
    }
    rustix::fs::open(stage::SCRATCH, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).step("open scratch space")
}

pub(super) fn tmpfs(path: &Path, options: &str) -> Result {
    let options = CString::new(options).step("mount a tmpfs")?;
    rustix::mount::mount("tmpfs", path, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, options.as_c_str())
        .step(format_args!("mount a tmpfs on {}", path.display()))
}

/// A new mount of `path`, attached nowhere yet. An empty path stands for `base` itself.
pub(super) fn clone_mount(base: impl AsFd, path: impl AsRef<OsStr>, with_submounts: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, with_submounts);
    Ok(rustix::mount::open_tree(base, path.as_ref(), flags)?)
}

pub(super) fn is_folder(fd: &OwnedFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode).is_dir())
}

pub(super) fn place(mount: &OwnedFd, path: &Path) -> io::Result<()> {
    Ok(rustix::mount::move_mount(mount, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// The flag is set first, because copies that propagate keep the flags that a mount arrived with.
pub(super) fn place_read_only(mount: &OwnedFd, path: &Path) -> io::Result<()> {
    set_mount_attributes(mount.as_fd(), MountAttributes { read_only: true, owners: None })?;
    place(mount, path)
}
