//! Hiding a path in an overlay that is already mounted, and finding out whether the sandbox looked it up first.
//!
//! The overlay caches each lookup, and does not revalidate it. So a path that still resolves after a whiteout has been
//! written to the upper layer was looked up before. One that does not resolve was not, unless its cache entry was
//! removed. The script can only do that by deleting or renaming, which shows in the upper layer. The kernel evicts
//! the oldest entries first, and the oldest of all is the sentinel that the launcher looked up after mounting.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::files::{Root, Stamp, Time, kind, new_id, permissions};

/// A lookup that must stay in the cache also fails when it races with a mount or a rename.
const CACHED_LOOKUP_ATTEMPTS: usize = 3;

pub(super) struct Overlay {
    /// A writable mount, even if the sandbox's is read-only.
    pub merged: Root,
    pub upper: Root,
    /// A name that does not exist, and that the script does not know.
    sentinel: String,
    whiteouts: HashMap<PathBuf, Stamp>,
    /// The directories added to the upper layer to hold `whiteouts`, with their permissions.
    directories: HashMap<PathBuf, u32>,
}

pub(super) enum CacheEntry {
    Uncached,
    Negative,
    Positive(OwnedFd),
}

impl Overlay {
    pub fn new(merged: Root, upper: Root, sentinel: String) -> Self {
        Self { merged, upper, sentinel, whiteouts: HashMap::new(), directories: HashMap::new() }
    }

    /// Adds nothing to the cache.
    pub fn get_cache_entry(&self, path: &Path) -> CacheEntry {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED;
        for _ in 0..CACHED_LOOKUP_ATTEMPTS {
            match rustix::fs::openat2(&self.merged, Path::new(".").join(path), flags, Mode::empty(), resolve) {
                Ok(descriptor) => return CacheEntry::Positive(descriptor),
                Err(Errno::NOENT) => return CacheEntry::Negative,
                Err(_) => {}
            }
        }
        CacheEntry::Uncached
    }

    /// Returns whether `path` is certainly unread, given that it was not blocked, or was hidden, at `verified_at`.
    /// `lower` is the host's directory.
    pub fn hide_path(&mut self, lower: &Root, path: &Path, verified_at: Time) -> io::Result<bool> {
        let mut prefix = PathBuf::new();
        for name in path {
            prefix.push(name);
            let is_unread = match self.upper.stat(&prefix)? {
                Some(stat) if self.is_own_whiteout(&prefix, &stat) => true,
                // The script's own entry covers the path. A recent one may have replaced what it read.
                Some(stat) if !kind(&stat).is_dir() || self.is_opaque(&prefix)? => Time::changed(&stat) < verified_at,
                Some(_) if prefix == path => false,
                Some(_) => continue,
                None if prefix == path => self.add_whiteout(path)? && self.is_cache_complete(),
                None if self.add_directory(lower, &prefix)? => continue,
                None => self.is_cache_complete(),
            };
            return Ok(is_unread);
        }
        Ok(false)
    }

    fn is_cache_complete(&self) -> bool {
        matches!(self.get_cache_entry(Path::new(&self.sentinel)), CacheEntry::Negative)
    }

    fn is_own_whiteout(&self, path: &Path, stat: &Stat) -> bool {
        self.whiteouts.get(path) == Some(&Stamp::of(stat))
    }

    fn is_opaque(&self, path: &Path) -> io::Result<bool> {
        let mut value = [0];
        let length = rustix::fs::fgetxattr(self.upper.folder(path)?, "user.overlay.opaque", &mut value[..]);
        Ok(length.is_ok() && value == *b"y")
    }

    /// Adds `path` to the upper layer through the overlay, so that its cache entry includes that layer.
    /// Returns false if there is no such directory.
    fn add_directory(&mut self, lower: &Root, path: &Path) -> io::Result<bool> {
        let stat_directory = |root: &Root| root.stat(path).map(|stat| stat.filter(|stat| kind(stat).is_dir()));
        let merged = stat_directory(&self.merged);
        let is_stale = merged.as_ref().is_err_and(is_stale_error);
        let stat = if !is_stale && let Some(stat) = merged? {
            // This changes no attribute, and makes the overlay copy the directory up.
            let flags = AtFlags::SYMLINK_NOFOLLOW;
            self.merged.at(path, |parent, name| rustix::fs::chownat(parent, name, None, None, flags))?;
            stat
        } else if let Some(stat) = stat_directory(lower)? {
            if is_stale { &self.upper } else { &self.merged }.make_folder(path, permissions(&stat))?;
            stat
        } else {
            // The script may have deleted it since the caller looked.
            return self.upper.stat(path)?.map_or(Ok(false), |_| Err(ErrorKind::AlreadyExists.into()));
        };
        self.directories.insert(path.into(), permissions(&stat));
        Ok(true)
    }

    /// Returns whether `path` then fails to resolve.
    fn add_whiteout(&mut self, path: &Path) -> io::Result<bool> {
        let temporary = path.with_file_name(format!(".blitz-{}", new_id()));
        self.upper.make_whiteout(&temporary)?;
        let descriptor = self.upper.at(&temporary, |parent, name| {
            rustix::fs::openat(parent, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
        })?;
        if matches!(self.get_cache_entry(path), CacheEntry::Negative) {
            // With an outdated negative entry, the script's creating `path` would fail. Unlinking drops the entry.
            self.merged.create(path, 0)?;
            self.merged.remove(path, false)?;
            let (from, to) = (temporary.file_name().unwrap_or_default(), path.file_name().unwrap_or_default());
            self.upper.at(path, |parent, _| rustix::fs::renameat(parent, from, parent, to))?;
        } else {
            match self.upper.rename(&temporary, path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(false),
                result => result?,
            }
        }
        self.whiteouts.insert(path.into(), Stamp::of(&rustix::fs::fstat(descriptor)?));
        // In this order: if the script removes its cache entry before the lookup, it replaces the whiteout.
        let resolved =
            self.merged.stat(path).or_else(|error| if is_stale_error(&error) { Ok(None) } else { Err(error) })?;
        Ok(resolved.is_none() && self.upper.stat(path)?.is_some_and(|stat| self.is_own_whiteout(path, &stat)))
    }

    /// Once the script has ended, removes what [`Self::hide_path`] added, which is no change of the script's.
    pub fn remove_whiteouts(&self) {
        for path in self.whiteouts.keys() {
            let get_stat = |path: &Path| self.upper.stat(path).ok().flatten();
            if get_stat(path).is_some_and(|stat| self.is_own_whiteout(path, &stat)) {
                let _ = self.upper.remove(path, false);
                for directory in path.ancestors().skip(1) {
                    let mode = get_stat(directory).as_ref().map(permissions);
                    if self.directories.get(directory) != mode.as_ref() || self.upper.remove(directory, true).is_err() {
                        break;
                    }
                }
            }
        }
    }
}

/// The overlay refuses a directory that the host has moved while it is cached under its former name.
fn is_stale_error(error: &io::Error) -> bool {
    error.kind() == ErrorKind::StaleNetworkFileHandle
}
