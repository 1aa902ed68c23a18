//! Validates a cache of file contents by `stat`.
//!
//! inotify is not sufficient for that: a directory's watch reports no write made through another hard link, a bind
//! mount of a file, a memory mapping or another machine.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use blitz_policy::Digest;
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};

use crate::files::{Root, Stamp, Time, copy_hashed, in_shares};

/// ext2 to 4, XFS, Btrfs and F2FS, where `sync_file_range` reaches the pages that programs map.
const PAGE_CACHE_FILESYSTEMS: [u32; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010];
/// ZFS, bcachefs and overlayfs, which get an `fdatasync`.
const SYNCED_FILESYSTEMS: [u32; 3] = [0x2fc1_2fc1, 0xca45_1a4e, 0x794c_7630];
/// SquashFS and EROFS.
const IMMUTABLE_FILESYSTEMS: [u32; 2] = [0x7371_7368, 0xe0f5_e1e2];
const TMPFS: u32 = 0x0102_1994;
/// With fewer entries, starting threads costs more than it saves.
const MIN_PARALLEL_ENTRIES: usize = 1024;

/// How a later change to a file or directory can be detected.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detection {
    /// Every change gives it another [`Stamp`].
    Stamp,
    /// The file has to be hashed again.
    Content,
    /// It cannot, so the cached value has to be rebuilt.
    Unavailable,
}

impl Detection {
    /// Call this after taking `stamp` and before reading `file`.
    ///
    /// A write through a mapping updates the times only if it faults, so dirty pages are cleaned here. Pages of tmpfs
    /// never fault again, and network and FUSE filesystems cache attributes.
    pub fn prepare_file(file: &File, stamp: &Stamp, stamped_at: Time) -> Self {
        let is_clean = match get_filesystem_type(file) {
            found if PAGE_CACHE_FILESYSTEMS.contains(&found) => blitz_sys::start_writeback(file.as_fd()).is_ok(),
            found if SYNCED_FILESYSTEMS.contains(&found) => file.sync_data().is_ok(),
            found => IMMUTABLE_FILESYSTEMS.contains(&found),
        };
        match (is_clean, stamp.is_settled(stamped_at)) {
            (false, _) => Self::Content,
            (true, true) => Self::Stamp,
            (true, false) => Self::Unavailable,
        }
    }
}

fn get_filesystem_type(file: impl AsFd) -> u32 {
    rustix::fs::fstatfs(file).map_or(0, |statistics| statistics.f_type as u32)
}

/// The state of all paths that a cached value was read from. Relative paths are resolved from a base directory.
#[derive(Default)]
pub(super) struct Fingerprints {
    /// With a digest for [`Detection::Content`].
    entries: Vec<(PathBuf, Stamp, Option<Digest>)>,
    is_incomplete: bool,
}

impl Fingerprints {
    pub fn add_file(&mut self, path: impl Into<PathBuf>, stamp: Stamp, digest: Digest, detection: Detection) {
        self.entries.push((path.into(), stamp, (detection == Detection::Content).then_some(digest)));
        self.is_incomplete |= detection == Detection::Unavailable;
    }

    /// Call this before listing `directory`.
    pub fn add_directory(&mut self, path: &Path, directory: &Root, stamped_at: Time) -> io::Result<()> {
        let stamp = Stamp::of(&rustix::fs::fstat(directory)?);
        let local = [&PAGE_CACHE_FILESYSTEMS[..], &SYNCED_FILESYSTEMS, &IMMUTABLE_FILESYSTEMS, &[TMPFS]];
        let filesystem = get_filesystem_type(directory);
        self.is_incomplete |= !stamp.is_settled(stamped_at) || !local.iter().any(|types| types.contains(&filesystem));
        self.entries.push((path.into(), stamp, None));
        Ok(())
    }

    pub fn are_current(&self, base: &Path) -> bool {
        let Some(base) = Root::open(base).ok().filter(|_| !self.is_incomplete) else { return false };
        let hash_file = |path: &Path| {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let file = File::from(openat(&base, path, flags, Mode::empty())?);
            let length = file.metadata()?.len();
            copy_hashed(file.take(length), io::sink()).map(|(digest, _)| digest)
        };
        let is_current = |(path, stamp, digest): &(PathBuf, Stamp, Option<Digest>)| {
            let stat = statat(&base, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH);
            stat.is_ok_and(|stat| Stamp::of(&stat) == *stamp)
                && digest.is_none_or(|digest| hash_file(path).is_ok_and(|found| found == digest))
        };
        if self.entries.len() < MIN_PARALLEL_ENTRIES {
            return self.entries.iter().all(is_current);
        }
        in_shares(&self.entries, |share| Ok(share.iter().all(is_current))).is_ok_and(|shares| !shares.contains(&false))
    }
}
