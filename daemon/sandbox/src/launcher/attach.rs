//! Mounting a request's files into a sandbox that is already running.

use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use blitz_bundles::layout::{layer, stage};
use blitz_bundles::{Attachment, Identity, MERGED_DIRECTORY, Source};
use blitz_sys::{MountAttributes, set_mount_attributes};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::MountFlags;

use super::stage::{Stage, clone_mount, is_folder, place};
use crate::failure::{Result, Step};
use crate::messages::{Attached, LateMount};
use crate::mount_point;

impl Stage {
    pub fn attach(&mut self, attachment: &Attachment) -> Result<Attached> {
        self.attachments += 1;
        let Attachment { source, target, writable } = attachment;
        let step = format!("mount {}", Path::new(target).display());
        let mount = match source {
            Source::Stored { path } | Source::Copy { path } => clone_mount(CWD, path, false).step(&step)?,
            Source::Scratch { name } => clone_mount(&self.scratch, name, false).step(&step)?,
            Source::File { path, identity } => {
                let file = open_same(path, identity).step(&step)?;
                match self.mapped(&file, identity)?.unwrap_or_else(|| clone_mount(&file, "", false)) {
                    Ok(mount) => mount,
                    Err(reason) => return Ok(Attached::Unsupported(reason.to_string())),
                }
            }
            Source::Overlay { path, identity, layers, sentinel } => {
                let folder = open_same(path, identity).step(&step)?;
                let lower = match self.mapped(&folder, identity)? {
                    Some(mapped) => mapped.and_then(|mount| self.park(mount)),
                    None => Ok(folder),
                };
                let merged = Path::new(stage::SCRATCH).join(layers).join(MERGED_DIRECTORY);
                if let Err(reason) = lower.and_then(|lower| overlay(&lower, layers, &merged)) {
                    return Ok(Attached::Unsupported(reason.to_string()));
                }
                // Here, because the kernel evicts per cgroup, and the launcher is in the script's.
                let _ = rustix::fs::lstat(merged.join(sentinel));
                if *writable {
                    self.writable_overlay = Some(rustix::fs::stat(&merged).step(&step)?.st_dev);
                }
                clone_mount(CWD, &merged, false).step(&step)?
            }
        };
        set_mount_attributes(mount.as_fd(), MountAttributes { read_only: !writable, owners: None }).step(&step)?;
        let (point, outcome) = self.mount_point(attachment, is_folder(&mount).step(&step)?).step(&step)?;
        place(&mount, &point).step(&step)?;
        Ok(outcome)
    }

    fn mount_point(&self, attachment: &Attachment, folder: bool) -> io::Result<(PathBuf, Attached)> {
        let Attachment { target, writable, .. } = attachment;
        if !self.late {
            let point = mount_point::make(Path::new(stage::ROOT), Path::new(target), folder, 0o755)?;
            return Ok((point, Attached::Done));
        }
        let source = Path::new("/").join(stage::late(*writable)).join(self.attachments.to_string());
        let point = mount_point::make(Path::new("."), &source, folder, 0o755)?;
        let late = LateMount { source: source.into(), target: target.clone(), folder, writable: *writable };
        Ok((point, Attached::Late(late)))
    }

    /// A mount that shows the owner's files as the stand-in's, if there is a stand-in.
    fn mapped(&mut self, source: &OwnedFd, identity: &Identity) -> Result<Option<io::Result<OwnedFd>>> {
        Ok(self.owners.namespace(identity.owner)?.map(|namespace| {
            let mount = clone_mount(source, "", false)?;
            set_mount_attributes(mount.as_fd(), MountAttributes { read_only: true, owners: Some(namespace) })?;
            Ok(mount)
        }))
    }

    /// Before Linux 6.15 a layer must be mounted somewhere. The scratch space is outside the sandbox's root.
    fn park(&self, mount: OwnedFd) -> io::Result<OwnedFd> {
        let name = format!("lower-{}", self.attachments);
        place(&mount, &mount_point::make(Path::new(stage::SCRATCH), Path::new(&name), true, 0o700)?)?;
        Ok(mount)
    }
}

fn open_same(path: &OsStr, identity: &Identity) -> io::Result<OwnedFd> {
    let fd = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let found = rustix::fs::fstat(&fd)?;
    if (found.st_dev, found.st_ino) != (identity.device, identity.inode) {
        return Err(io::Error::other("it was replaced while the run was being prepared"));
    }
    Ok(fd)
}

/// Even a read-only view is an overlay: that hides blocked files, and disconnects the folder's sockets and FIFOs.
/// It always has an upper layer, in which the daemon hides the blocked files that appear during the run.
fn overlay(lower: &OwnedFd, layers: &str, point: &Path) -> io::Result<()> {
    let [mask, upper, work] =
        [layer::MASK, layer::UPPER, layer::WORK].map(|n| format!("{}/{layers}/{n}", stage::SCRATCH));
    let lower = format!("{mask}:/proc/self/fd/{}", lower.as_raw_fd());
    let options =
        CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work},volatile,userxattr,xino=off"))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    Ok(rustix::mount::mount("overlay", point, "overlay", flags, options.as_c_str())?)
}
