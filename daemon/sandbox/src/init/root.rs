//! The script's root under gVisor: a tmpfs into which the init binds the plan's entries and, later, the request's.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use blitz_bundles::gvisor::SCRIPT_ROOT;
use blitz_bundles::layout::SKILLS;
use blitz_bundles::{Entry, Plan};
use rustix::mount::MountFlags;

use crate::failure::{Result, Step};
use crate::messages::LateMount;
use crate::mount_point;

/// gVisor's own filesystems. Its older builds cannot bind a mount together with those beneath it.
const BUILT_IN: [&str; 4] = ["/proc", "/sys", "/dev", "/dev/pts"];
const READ_ONLY: u32 = 0o555;

pub(super) fn build(plan: &Plan) -> Result {
    for path in BUILT_IN.map(Path::new) {
        bind(path, path, true).step(format_args!("bind {}", path.display()))?;
    }
    for entry in &plan.entries {
        add(entry, plan).step(format_args!("bind {}", entry.target().display()))?;
    }
    Ok(())
}

fn add(entry: &Entry, plan: &Plan) -> io::Result<()> {
    let (root, target) = (Path::new(SCRIPT_ROOT), entry.target());
    match entry {
        // Hidden on the host's side, so it comes with the entry that it lies in.
        Entry::Hidden { .. } => Ok(()),
        Entry::Link { to, .. } => {
            mount_point::make(root, target.parent().unwrap_or(target), true, READ_ONLY)?;
            symlink(to, mount_point::beneath(root, target))
        }
        Entry::Private { .. } => {
            let options = CString::new(format!("mode=1777,size={}", plan.disk_bytes))?;
            let point = mount_point::make(root, target, true, READ_ONLY)?;
            Ok(rustix::mount::mount("tmpfs", point, "tmpfs", MountFlags::empty(), options.as_c_str())?)
        }
        _ => bind(target, target, fs::metadata(target)?.is_dir()).map(drop),
    }
}

fn bind(source: &Path, target: &Path, folder: bool) -> io::Result<PathBuf> {
    let point = mount_point::make(Path::new(SCRIPT_ROOT), target, folder, READ_ONLY)?;
    rustix::mount::mount_bind(source, &point)?;
    Ok(point)
}

/// Binds the request's mounts, and opens those that can be written.
pub(super) fn attach(mounts: &[LateMount]) -> Result<Vec<File>> {
    let mut writable = Vec::new();
    for mount in mounts {
        let step = format_args!("bind {}", mount.target.display());
        let point = bind(Path::new(&mount.source), Path::new(&mount.target), mount.folder).step(step)?;
        if mount.writable {
            writable.push(File::open(point).step(step)?);
        }
    }
    Ok(writable)
}

/// The first use of a page of code is slow under gVisor, so the steps of a run are gone through beforehand.
pub(super) fn rehearse() {
    let _ = mount_point::make(Path::new(SCRIPT_ROOT), Path::new(SKILLS), true, READ_ONLY);
    let _ = rustix::mount::mount_bind("", "");
    let _ = File::open("/").map(|root| flush(&[root]));
}

/// gVisor may still hold written pages in its own cache.
pub(super) fn flush(written: &[File]) -> Result {
    written.iter().try_for_each(|mount| rustix::fs::syncfs(mount).step("flush the script's writes"))
}
