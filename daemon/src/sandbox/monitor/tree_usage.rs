//! Measuring the disk space of a directory tree that a script is writing, in time linear in its size and depth.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use blitz_bundles::INODE_BYTES;
use rustix::fs::{Access, AtFlags, Mode, OFlags, ResolveFlags, Stat, fstat};
use rustix::io::Errno;

use crate::files::{Root, kind, list};

/// ext2 to 4 and XFS, whose `st_blocks` includes extended attributes.
const COUNTS_XATTR_BLOCKS: [u32; 2] = [0xef53, 0x5846_5342];
/// Each holds a descriptor. Further nested directories stay readable.
const MAX_MODE_GUARDS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TreeUsage {
    pub bytes: u64,
    pub file_count: u64,
    /// Some entry was moved or unreadable, and may not be counted.
    pub is_incomplete: bool,
}

/// A directory on the path to the current one. Only the current one is open, so depth is unlimited.
struct Level {
    inode: (u64, u64),
    subdirectories: Vec<(OsString, u32)>,
    mode_guard: Option<ModeGuard>,
}

/// Restores the mode of a directory that was made readable, unless the script has set another since.
struct ModeGuard(OwnedFd, u32);

impl Drop for ModeGuard {
    fn drop(&mut self) {
        if fstat(&self.0).is_ok_and(|stat| stat.st_mode & 0o7777 == self.1 | 0o500) {
            let _ = rustix::fs::fchmod(&self.0, Mode::from_raw_mode(self.1));
        }
    }
}

struct Traversal {
    usage: TreeUsage,
    linked_inodes: HashSet<(u64, u64)>,
    reads_xattrs: bool,
    levels: Vec<Level>,
    mode_guard_count: usize,
}

/// Counts allocated blocks once per inode, extended attributes, and [`INODE_BYTES`] per name. Mounts are skipped.
pub fn measure_tree(root: &Root) -> TreeUsage {
    let reads_xattrs =
        !rustix::fs::fstatfs(root).is_ok_and(|found| COUNTS_XATTR_BLOCKS.contains(&(found.f_type as u32)));
    let (usage, linked_inodes, levels) = Default::default();
    let mut traversal = Traversal { usage, linked_inodes, reads_xattrs, levels, mode_guard_count: 0 };
    let is_aborted = traversal.visit_tree(root).is_err();
    TreeUsage { is_incomplete: is_aborted || traversal.usage.is_incomplete, ..traversal.usage }
}

impl Traversal {
    fn visit_tree(&mut self, root: &Root) -> io::Result<()> {
        let mut current = self.enter_directory(root, None, fstat(root)?.st_mode)?;
        while let Some(level) = self.levels.last_mut() {
            if let Some((name, mode)) = level.subdirectories.pop() {
                match self.enter_directory(&current, Some(&name), mode) {
                    Ok(directory) => current = directory,
                    Err(error) => self.usage.is_incomplete |= Errno::from_io_error(&error) != Some(Errno::XDEV),
                }
                continue;
            }
            // The mode is restored after `..` has been opened, which needs search permission.
            let mode_guard = self.levels.pop().and_then(|level| level.mode_guard);
            self.mode_guard_count -= usize::from(mode_guard.is_some());
            if let Some(parent) = self.levels.last() {
                current = open_directory(&current, "..".as_ref())?;
                if get_inode(&fstat(&current)?) != parent.inode {
                    return Err(Errno::STALE.into());
                }
            }
        }
        Ok(())
    }

    /// Counts the entries of `name` in `parent`, or of `parent` itself, and pushes its level.
    fn enter_directory(&mut self, parent: &Root, name: Option<&OsStr>, mode: u32) -> io::Result<Root> {
        let (name, mode) = (name.unwrap_or(".".as_ref()), mode & 0o7777);
        let is_unreadable = mode & 0o500 != 0o500
            && rustix::fs::accessat(parent, name, Access::READ_OK | Access::EXEC_OK, AtFlags::EACCESS).is_err();
        if is_unreadable && name == "." {
            rustix::fs::fchmod(parent, Mode::from_raw_mode(mode | 0o500))?;
        } else if is_unreadable {
            parent.set_mode(name, mode | 0o500)?;
        }
        let directory = open_directory(parent, name)?;
        let mut mode_guard = None;
        if is_unreadable && self.mode_guard_count < MAX_MODE_GUARDS {
            mode_guard = Some(ModeGuard(directory.as_fd().try_clone_to_owned()?, mode));
        }
        let mut level = Level { inode: get_inode(&fstat(&directory)?), subdirectories: Vec::new(), mode_guard };
        for name in list(&directory)? {
            let Ok(Some(stat)) = directory.stat(&name) else {
                self.usage.is_incomplete = true;
                continue;
            };
            self.count_entry(&directory, &name, &stat);
            if kind(&stat).is_dir() {
                level.subdirectories.push((name, stat.st_mode));
            }
        }
        self.mode_guard_count += usize::from(level.mode_guard.is_some());
        self.levels.push(level);
        Ok(directory)
    }

    fn count_entry(&mut self, directory: &Root, name: &OsStr, stat: &Stat) {
        self.usage.file_count += 1;
        self.usage.bytes += INODE_BYTES;
        if stat.st_nlink > 1 && !kind(stat).is_dir() && !self.linked_inodes.insert(get_inode(stat)) {
            return;
        }
        self.usage.bytes += stat.st_blocks as u64 * 512;
        if self.reads_xattrs {
            let path = Path::new("/proc/self/fd").join(directory.as_fd().as_raw_fd().to_string()).join(name);
            match measure_xattrs(&path) {
                Ok(bytes) => self.usage.bytes += bytes,
                Err(error) => self.usage.is_incomplete |= error != Errno::NOTSUP,
            }
        }
    }
}

fn get_inode(stat: &Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

fn open_directory(parent: &Root, name: &OsStr) -> io::Result<Root> {
    let (flags, resolve) = (OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV);
    Ok(Root::from_fd(rustix::fs::openat2(parent, name, flags, Mode::empty(), resolve)?))
}

fn measure_xattrs(path: &Path) -> rustix::io::Result<u64> {
    let mut names = vec![0u8; rustix::fs::llistxattr(path, &mut [0u8; 0][..])?];
    let names_length = if names.is_empty() { 0 } else { rustix::fs::llistxattr(path, &mut names[..])? };
    let names = names[..names_length].split(|byte| *byte == 0).filter(|name| !name.is_empty());
    names.map(|name| Ok((name.len() + rustix::fs::lgetxattr(path, name, &mut [0u8; 0][..])?) as u64)).sum()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        /// Each step descends from an earlier directory, usually past `PATH_MAX`, and writes a file with two names.
        #[test]
        fn every_inode_is_counted_once_and_modes_are_kept(steps in vec((0..100usize, 1..30usize, 0..9usize), 1..8)) {
            let temporary = tempfile::tempdir().unwrap();
            let mut directories = vec![Root::open(temporary.path()).unwrap()];
            let (mut expected_bytes, mut expected_count) = (0, 0);
            for (index, (parent_index, depth, page_count)) in steps.into_iter().enumerate() {
                let path = vec![index.to_string().repeat(250); depth].join("/");
                let directory = directories[parent_index % directories.len()].make_folders(path, 0o700).unwrap();
                directory.write("file", 0o600, &vec![1; page_count << 16]).unwrap();
                rustix::fs::linkat(&directory, "file", &directory, "link", AtFlags::empty()).unwrap();
                expected_bytes += (page_count << 16) as u64;
                expected_count += depth as u64 + 2;
                directories.push(directory);
            }
            let set_modes = |mode| directories.iter().try_for_each(|each| rustix::fs::fchmod(each, mode)).unwrap();
            let readable = measure_tree(&directories[0]);
            set_modes(Mode::empty());
            let usage = measure_tree(&directories[0]);
            let modes_are_kept = directories.iter().all(|each| fstat(each).unwrap().st_mode & 0o777 == 0);
            set_modes(Mode::RWXU);
            prop_assert!(modes_are_kept && !usage.is_incomplete);
            prop_assert_eq!((usage, usage.file_count), (readable, expected_count));
            prop_assert!((expected_bytes..=expected_bytes + expected_count * (4096 + INODE_BYTES)).contains(&usage.bytes));
        }
    }
}
