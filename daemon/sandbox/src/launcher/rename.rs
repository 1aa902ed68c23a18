//! Lets a script rename a folder of the workspace, which an unprivileged overlay refuses with EXDEV.
//!
//! Just before such a rename, the folder is rebuilt in place, so that it lies wholly in the upper layer. The kernel
//! then carries out the rename under its own checks. Rebuilding changes nothing that the script can see, so a script
//! that races it can only disturb itself. Under gVisor the caller is gVisor's own kernel, which keeps a descriptor
//! for every folder it has seen: those are pointed at the rebuilt folders, like a script's own.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use blitz_sys::{Rename, RenameListener};
use rustix::fs::{
    AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Timespec, Timestamps, Uid, fstat, mkdirat, openat,
    openat2, renameat, statat, unlinkat,
};
use rustix::io::Errno;

const SPARE: &CStr = c".blitz-renaming";
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// A path of PATH_MAX bytes has no more parts.
const MAX_DEPTH: usize = 2048;

/// Handles one waiting rename. If preparing fails, the caller gets the kernel's own answer.
pub(super) fn serve_one(listener: &RenameListener, overlay: Option<u64>) {
    let Ok(rename) = listener.receive() else { return };
    // The descriptor keeps referring to one thread if its id is reused. The check proves that this is the caller.
    if let Some(device) = overlay
        && let Ok(thread_directory) = File::open(format!("/proc/{}", rename.thread))
        && listener.check_pending(&rename).is_ok()
    {
        let proc = format!("/proc/self/fd/{}", thread_directory.as_raw_fd()).into();
        let caller = Caller { listener, rename: &rename, proc, device };
        for (folder, address) in &rename.moved {
            let _ = caller.prepare(*folder, *address);
        }
    }
    let _ = listener.resume(rename);
}

struct Caller<'a> {
    listener: &'a RenameListener,
    rename: &'a Rename,
    proc: PathBuf,
    device: u64,
}

/// The caller's descriptors for folders of the overlay, by inode.
type Held = HashMap<u64, Vec<u32>>;

impl Caller<'_> {
    fn prepare(&self, folder: i32, address: u64) -> io::Result<()> {
        let (parent, name) = self.resolve(folder, address)?;
        // An interrupted caller may have changed the path's bytes, its descriptors or its working directory.
        self.listener.check_pending(self.rename)?;
        let found = statat(&parent, &name, AtFlags::SYMLINK_NOFOLLOW)?;
        if fstat(&parent)?.st_dev != self.device
            || found.st_dev != self.device
            || !FileType::from_raw_mode(found.st_mode).is_dir()
            || !has_lower_part(&parent, &name)?
            || self.is_working_folder(&parent, &name)?
        {
            return Ok(());
        }
        let held = self.held()?;
        // Without a pending notification, descriptors could not be redirected to the rebuilt directories.
        self.listener.check_pending(self.rename)?;
        self.rebuild(&parent, &name, &held, 0)
    }

    /// Opens the parent of the caller's path as the caller would, and gives the last part.
    fn resolve(&self, folder: i32, address: u64) -> io::Result<(OwnedFd, CString)> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let length = File::open(self.proc.join("mem"))?.read_at(&mut bytes, address)?;
        let text = CStr::from_bytes_until_nul(&bytes[..length]).map_err(io::Error::other)?;
        let path = Path::new(OsStr::from_bytes(text.to_bytes()));
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Errno::INVAL.into()) };
        let base = self.proc.join(if folder == libc::AT_FDCWD { "cwd".into() } else { format!("fd/{folder}") });
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let parent = if parent.as_os_str().is_empty() {
            rustix::fs::open(base, flags, Mode::empty())?
        } else {
            let whole = if parent.is_absolute() { parent.into() } else { fs::read_link(base)?.join(parent) };
            let root = rustix::fs::open(self.proc.join("root"), flags, Mode::empty())?;
            openat2(root, whole, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS)?
        };
        Ok((parent, CString::new(name.as_bytes())?))
    }

    /// A working folder cannot be pointed elsewhere, and would silently turn up empty. EXDEV is the honest answer.
    fn is_working_folder(&self, parent: &OwnedFd, name: &CStr) -> io::Result<bool> {
        let folder = fs::read_link(format!("/proc/self/fd/{}", parent.as_raw_fd()))?;
        let folder = folder.join(OsStr::from_bytes(name.to_bytes()));
        let processes = fs::read_dir(self.proc.join("root/proc")).into_iter().flatten().flatten();
        Ok(processes.filter_map(|each| fs::read_link(each.path().join("cwd")).ok()).any(|cwd| cwd.starts_with(&folder)))
    }

    fn held(&self) -> io::Result<Held> {
        let mut held = Held::new();
        for entry in fs::read_dir(self.proc.join("fd"))?.flatten() {
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if let (Some(number), Ok(found)) = (number, fs::metadata(entry.path()))
                && found.is_dir()
                && found.dev() == self.device
            {
                held.entry(found.ino()).or_default().push(number);
            }
        }
        Ok(held)
    }

    /// Moves the entries of a folder into a new one, which then takes its name.
    fn rebuild(&self, parent: &OwnedFd, name: &CStr, held: &Held, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(Errno::NAMETOOLONG.into());
        }
        let old = openat(parent, name, FOLDER, Mode::empty())?;
        let before = fstat(&old)?;
        let children = names(&old)?;
        mkdirat(parent, SPARE, Mode::RWXU)?;
        let new = openat(parent, SPARE, FOLDER, Mode::empty())?;
        let swap = || {
            for child in &children {
                match renameat(&old, child, &new, child) {
                    Err(Errno::XDEV) => {
                        self.rebuild(&old, child, held, depth + 1)?;
                        renameat(&old, child, &new, child)?;
                    }
                    moved => moved?,
                }
            }
            copy_attributes(&before, &new)?;
            io::Result::Ok(renameat(parent, SPARE, parent, name)?)
        };
        if let Err(error) = swap() {
            for child in names(&new)? {
                renameat(&new, &child, &old, &child)?;
            }
            unlinkat(parent, SPARE, AtFlags::REMOVEDIR)?;
            return Err(error);
        }
        for number in held.get(&before.st_ino).into_iter().flatten() {
            let reopened = openat(&new, c".", FOLDER, Mode::empty())?;
            self.listener.replace_fd(self.rename, *number, reopened.as_fd())?;
        }
        Ok(())
    }
}

/// Asks the overlay, with a rename that cannot succeed: it reports EXDEV before it notices a target that is not empty.
fn has_lower_part(parent: &OwnedFd, name: &CStr) -> io::Result<bool> {
    mkdirat(parent, SPARE, Mode::RWXU)?;
    let answer = openat(parent, SPARE, FOLDER, Mode::empty()).and_then(|spare| {
        mkdirat(&spare, SPARE, Mode::RWXU)?;
        let answer = renameat(parent, name, parent, SPARE);
        unlinkat(&spare, SPARE, AtFlags::REMOVEDIR)?;
        answer
    });
    unlinkat(parent, SPARE, AtFlags::REMOVEDIR)?;
    Ok(answer == Err(Errno::XDEV))
}

fn names(folder: &OwnedFd) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let name = entry?.file_name().to_owned();
        if !matches!(name.to_bytes(), b"." | b"..") {
            names.push(name);
        }
    }
    Ok(names)
}

fn copy_attributes(from: &Stat, to: &OwnedFd) -> io::Result<()> {
    rustix::fs::fchown(to, Some(Uid::from_raw(from.st_uid)), Some(Gid::from_raw(from.st_gid)))?;
    rustix::fs::fchmod(to, Mode::from_raw_mode(from.st_mode))?;
    let last_access = Timespec { tv_sec: from.st_atime, tv_nsec: from.st_atime_nsec as _ };
    let last_modification = Timespec { tv_sec: from.st_mtime, tv_nsec: from.st_mtime_nsec as _ };
    Ok(rustix::fs::futimens(to, &Timestamps { last_access, last_modification })?)
}
