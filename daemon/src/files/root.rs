//! A folder held by descriptor. No path given to it follows a link or leaves it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use blitz_bundles::{Identity, Ids};
use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Uid, fstat, statat};
use rustix::io::Errno;

/// The longest path that a system call takes.
pub const MAX_PATH_BYTES: usize = 4095;

#[derive(Debug)]
pub struct Root {
    fd: OwnedFd,
    /// Who is to own what is made here, if not the daemon's user.
    owner: Option<Ids>,
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Without set-id bits, which nothing from a sandbox keeps.
pub fn permissions(stat: &Stat) -> u32 {
    stat.st_mode & 0o777
}

/// The names in a folder, sorted.
pub fn list(folder: impl AsFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            names.push(OsStr::from_bytes(entry.file_name().to_bytes()).to_owned());
        }
    }
    names.sort_unstable();
    Ok(names)
}

impl Root {
    /// `path` is the user's own choice, so links in it are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self::from_fd(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn from_fd(fd: OwnedFd) -> Self {
        Self { fd, owner: None }
    }

    pub fn owned_by(self, owner: Option<Ids>) -> Self {
        Self { owner, ..self }
    }

    pub fn identity(&self) -> io::Result<Identity> {
        let stat = fstat(&self.fd)?;
        Ok(Identity { device: stat.st_dev, inode: stat.st_ino, owner: Ids { uid: stat.st_uid, gid: stat.st_gid } })
    }

    pub fn has_inode(&self, inode: u64) -> bool {
        self.identity().is_ok_and(|identity| identity.inode == inode)
    }

    /// A file can be opened in any directory whose own path has [`MAX_PATH_BYTES`] at most.
    fn open_with(&self, path: &Path, flags: OFlags, mode: u32) -> rustix::io::Result<OwnedFd> {
        if path.as_os_str().len() > MAX_PATH_BYTES
            && !flags.contains(OFlags::DIRECTORY)
            && let Some((parent, name)) = path.parent().zip(path.file_name())
            && name.len() <= MAX_PATH_BYTES
        {
            let parent = Self::from_fd(self.open_with(parent, OFlags::PATH | OFlags::DIRECTORY, 0)?);
            return parent.open_with(name.as_ref(), flags, mode);
        }
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.fd, path, flags | OFlags::CLOEXEC, Mode::from_raw_mode(mode), resolve)
    }

    pub fn folder(&self, path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self { fd: self.open_with(path.as_ref(), OFlags::DIRECTORY, 0)?, owner: self.owner })
    }

    /// Calls `act` with the folder that holds `path`, and the last part of it.
    pub fn at<T>(
        &self,
        path: &Path,
        act: impl FnOnce(BorrowedFd<'_>, &OsStr) -> rustix::io::Result<T>,
    ) -> io::Result<T> {
        let name = if path.as_os_str().is_empty() { OsStr::new(".") } else { path.file_name().ok_or(Errno::INVAL)? };
        match path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => Ok(act(self.open_with(parent, OFlags::PATH | OFlags::DIRECTORY, 0)?.as_fd(), name)?),
            None => Ok(act(self.fd.as_fd(), name)?),
        }
    }

    /// `None` if nothing is there, or a link or a file is in the way.
    pub fn stat(&self, path: impl AsRef<Path>) -> io::Result<Option<Stat>> {
        match self.at(path.as_ref(), |parent, name| statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)) {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)) => {
                Ok(None)
            }
            found => found.map(Some),
        }
    }

    /// Opens a regular file. A FIFO in its place fails, and does not block.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let fd = self.open_with(path.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY, 0)?;
        if !kind(&fstat(&fd)?).is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(fd.into())
    }

    pub fn read_link(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let target = self.at(path.as_ref(), |parent, name| rustix::fs::readlinkat(parent, name, Vec::new()))?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    /// Makes a new file with exactly this mode.
    pub fn create(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<File> {
        let fd = self.open_with(path.as_ref(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode)?;
        if let Some(Ids { uid, gid }) = self.owner {
            std::os::unix::fs::fchown(&fd, Some(uid), Some(gid))?;
        }
        if mode & UMASK != 0 {
            rustix::fs::fchmod(&fd, Mode::from_raw_mode(mode))?;
        }
        Ok(fd.into())
    }

    pub fn write(&self, path: impl AsRef<Path>, mode: u32, bytes: &[u8]) -> io::Result<()> {
        self.create(path, mode)?.write_all(bytes)
    }

    pub fn make_folder(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        self.make(path.as_ref(), |parent, name| rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(mode)))?;
        if mode & UMASK != 0 { self.set_mode(path, mode) } else { Ok(()) }
    }

    /// Makes whichever folders of `path` are missing, and opens the last.
    pub fn make_folders(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<Self> {
        let mut folder = None;
        for name in path.as_ref() {
            let parent: &Self = folder.as_ref().unwrap_or(self);
            match parent.make_folder(name, mode) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => folder = Some(parent.folder(name)?),
            }
        }
        folder.map_or_else(|| self.folder(""), Ok)
    }

    pub fn make_link(&self, path: impl AsRef<Path>, target: &Path) -> io::Result<()> {
        self.make(path.as_ref(), |parent, name| rustix::fs::symlinkat(target, parent, name))
    }

    /// In an overlay's layer, this hides what lies at the same path in the layers below.
    pub fn make_whiteout(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.at(path.as_ref(), |parent, name| {
            rustix::fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)
        })
    }

    fn make(&self, path: &Path, make: impl FnOnce(BorrowedFd<'_>, &OsStr) -> rustix::io::Result<()>) -> io::Result<()> {
        self.at(path, |parent, name| {
            make(parent, name)?;
            let Some(Ids { uid, gid }) = self.owner else { return Ok(()) };
            rustix::fs::chownat(
                parent,
                name,
                Some(Uid::from_raw(uid)),
                Some(Gid::from_raw(gid)),
                AtFlags::SYMLINK_NOFOLLOW,
            )
        })
    }

    /// chmod has no flag to refuse a link on older kernels, so it goes through a descriptor.
    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        let fd = self.open_with(path.as_ref(), OFlags::PATH, 0)?;
        let through = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&fd));
        Ok(rustix::fs::chmod(through, Mode::from_raw_mode(mode))?)
    }

    /// Sets both times, and does not follow a link.
    pub fn set_modified(&self, path: &Path, time: super::Time) -> io::Result<()> {
        self.at(path, |parent, name| rustix::fs::utimensat(parent, name, &time.as_times(), AtFlags::SYMLINK_NOFOLLOW))
    }

    /// Lets the owner read something that a script has closed to everyone.
    pub fn open_up(&self, path: impl AsRef<Path>, stat: &Stat) -> io::Result<()> {
        match kind(stat) {
            FileType::Directory if stat.st_mode & 0o500 != 0o500 => self.set_mode(path, 0o700),
            FileType::RegularFile if stat.st_mode & 0o400 == 0 => self.set_mode(path, 0o600),
            _ => Ok(()),
        }
    }

    pub fn remove(&self, path: impl AsRef<Path>, folder: bool) -> io::Result<()> {
        let flags = if folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.at(path.as_ref(), |parent, name| rustix::fs::unlinkat(parent, name, flags))
    }

    /// Never replaces anything.
    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        use rustix::fs::{RenameFlags, renameat, renameat_with};
        let rename = |old: BorrowedFd<'_>, old_name: &OsStr, new: BorrowedFd<'_>, new_name: &OsStr| {
            match renameat_with(old, old_name, new, new_name, RenameFlags::NOREPLACE) {
                // NFS and some FUSE filesystems lack the flag.
                Err(Errno::INVAL) if statat(new, new_name, AtFlags::SYMLINK_NOFOLLOW).is_err() => {
                    renameat(old, old_name, new, new_name)
                }
                done => done,
            }
        };
        self.at(from, |old, old_name| Ok(self.at(to, |new, new_name| rename(old, old_name, new, new_name))))?
    }

    /// Visits all that lies beneath `start`, parents first. `visit` gets the folder that holds each entry, its path
    /// and its status, and says whether to enter it. What vanishes meanwhile is passed over.
    pub fn walk(&self, start: &Path, mut visit: impl FnMut(&Root, &Path, &Stat) -> io::Result<bool>) -> io::Result<()> {
        let mut pending = vec![start.to_path_buf()];
        while let Some(path) = pending.pop() {
            let folder = match self.folder(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            for name in list(&folder)? {
                let Some(stat) = folder.stat(&name)? else { continue };
                let child = path.join(name);
                if visit(&folder, &child, &stat)? && kind(&stat).is_dir() {
                    pending.push(child);
                }
            }
        }
        Ok(())
    }

    /// The daemon's. A mode that it does not touch needs no second call.
    pub const UMASK: u32 = UMASK;
}

const UMASK: u32 = 0o022;

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
