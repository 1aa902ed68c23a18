//! What must be known of a folder to show it: where its blocked files, mounts and other owners' files are.
//!
//! One scan finds them, and change notices keep the answer current. Without notices, every run scans.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use blitz_bundles::{Identity, Ids};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Stat, StatxAttributes, StatxFlags};

use super::baseline::{Journal, Listing};
use super::masks::{FileId, Mask, Masks};
use super::survey::Rules;
use crate::credentials::strip_git_config;
use crate::files::{Notice, Notices, Root, Watch, kind, permissions, read_limited};

/// One such file decides the matter. More are kept only to notice when the last has gone.
const MAX_OTHER_OWNERS: usize = 1000;
const DEFAULT_DIRECTORY_MODE: u32 = 0o755;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    /// Or a folder that cannot be listed, and so may hold anything.
    Blocked,
    GitConfig,
    Mount,
    OtherOwner,
}

pub(super) struct Index {
    pub path: PathBuf,
    pub identity: Identity,
    pub mount_epoch: u64,
    pub owner: Ids,
    pub rules: Rules,
    pub watch: Watch,
    pub marks: BTreeMap<PathBuf, Mark>,
    /// The permissions of each directory that does not have [`DEFAULT_DIRECTORY_MODE`].
    pub directory_modes: BTreeMap<PathBuf, u32>,
    /// How many are marked, and whether there were more.
    pub other_owners: (usize, bool),
    /// `None` once they are out of date.
    pub masks: Option<Arc<Masks>>,
    /// Some blocked file has a second name, so any new name may need a mask.
    pub follows_links: bool,
    pub journals: Vec<Weak<Mutex<Journal>>>,
    subscriptions: Vec<Weak<Mutex<Subscription>>>,
}

/// What the guard of one run has yet to process.
pub(super) struct Subscription {
    /// Paths that were created, removed or renamed.
    pub replaced_paths: BTreeSet<PathBuf>,
    /// An overlay still shows a moved directory under its former name, so that stays watched.
    pub moved_directories: Watch,
    /// The index is gone, and events are missing.
    pub is_lost: bool,
}

impl Drop for Index {
    fn drop(&mut self) {
        self.journals.iter().filter_map(Weak::upgrade).for_each(|journal| journal.lock().incomplete = true);
        self.subscriptions.iter().filter_map(Weak::upgrade).for_each(|each| each.lock().is_lost = true);
    }
}

impl Index {
    /// It is empty until [`Self::scan`].
    pub(super) fn new(
        path: &Path,
        identity: Identity,
        mount_epoch: u64,
        owner: Ids,
        rules: Rules,
        watch: Watch,
    ) -> Self {
        Self {
            path: path.into(),
            identity,
            mount_epoch,
            owner,
            rules,
            watch,
            marks: BTreeMap::new(),
            directory_modes: BTreeMap::new(),
            other_owners: (0, false),
            masks: None,
            follows_links: false,
            journals: Vec::new(),
            subscriptions: Vec::new(),
        }
    }

    pub(super) fn subscribe(&mut self, notices: &Notices) -> Arc<Mutex<Subscription>> {
        let subscription =
            Subscription { replaced_paths: BTreeSet::new(), moved_directories: notices.watch(), is_lost: false };
        let subscription = Arc::new(Mutex::new(subscription));
        self.subscriptions.push(Arc::downgrade(&subscription));
        subscription
    }

    fn notify_subscribers(&mut self, notices: &BTreeMap<PathBuf, Notice>) {
        self.subscriptions.retain(|subscription| subscription.strong_count() > 0);
        for subscription in self.subscriptions.iter().filter_map(Weak::upgrade) {
            let mut subscription = subscription.lock();
            for (path, _) in notices.iter().filter(|(_, notice)| **notice == Notice::Replaced) {
                subscription.moved_directories.adopt_subtree(&self.watch, path);
                subscription.replaced_paths.insert(path.clone());
            }
        }
    }

    /// Takes in what has happened since last time. False if that cannot be known.
    pub(super) fn update(&mut self, root: &Root) -> io::Result<bool> {
        let Some(notices) = self.watch.take() else { return Ok(false) };
        self.journals.retain(|journal| journal.strong_count() > 0);
        self.notify_subscribers(&notices);
        let mut rescanned: Option<&Path> = None;
        for (path, notice) in &notices {
            let stat = root.stat(path).ok().flatten();
            let is_folder = stat.as_ref().is_some_and(|stat| kind(stat).is_dir());
            if *notice == Notice::Replaced || !is_folder {
                self.journals
                    .iter()
                    .filter_map(Weak::upgrade)
                    .for_each(|journal| _ = journal.lock().touched.insert(path.clone()));
            }
            if path.as_os_str().is_empty() {
                if *notice == Notice::Replaced {
                    return Ok(false);
                }
                continue;
            }
            let has_second_name = !is_folder && stat.is_some_and(|stat| stat.st_nlink > 1);
            if self.follows_links
                || has_second_name
                || self.masks.as_ref().is_some_and(|masks| masks.entries.contains_key(path))
            {
                self.masks = None;
            }
            if rescanned.is_some_and(|folder| path.starts_with(folder)) {
                continue;
            }
            let whole = *notice == Notice::Replaced || self.marks.get(path) == Some(&Mark::Blocked);
            self.unmark(path, whole);
            if whole {
                rescanned = Some(path);
            }
            if let Some(stat) = stat
                && self.mark(root, path, &stat)?
                && whole
            {
                self.scan(root, path, None)?;
            }
        }
        Ok(self.other_owners != (0, true) && !self.watch.is_lost())
    }

    fn unmark(&mut self, path: &Path, with_all_beneath: bool) {
        let from = self.marks.range::<Path, _>((Bound::Included(path), Bound::Unbounded)).map(|(each, _)| each);
        let gone: Vec<PathBuf> =
            from.take_while(|each| *each == path || (with_all_beneath && each.starts_with(path))).cloned().collect();
        for mark in gone.iter().filter_map(|each| self.marks.remove(each)) {
            match mark {
                Mark::OtherOwner => self.other_owners.0 -= 1,
                _ => self.masks = None,
            }
        }
        if with_all_beneath {
            self.watch.forget(path);
        }
    }

    /// Judges one entry. True for a folder that is to be looked through, which is watched from now on.
    fn mark(&mut self, root: &Root, path: &Path, stat: &Stat) -> io::Result<bool> {
        let mut mark = None;
        let mut enter = false;
        if self.rules.hides(&self.path.join(path)) {
            mark = Some(Mark::Blocked);
        } else if kind(stat).is_dir() {
            self.record_directory_mode(path, permissions(stat));
            match root.folder(path).and_then(|folder| folder.stat("").map(|_| folder)) {
                Ok(folder) => {
                    let is_mount = is_mount(&folder, Path::new(""));
                    mark = is_mount.then_some(Mark::Mount);
                    // The likes of /proc hold no files of the user's, and no end of others.
                    enter = !is_mount || rustix::fs::fstatfs(&folder)?.f_blocks > 0;
                    if enter {
                        self.watch.add(&folder, path);
                    }
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidFilename) => {
                    mark = Some(Mark::Blocked)
                }
                Err(error) => return Err(error),
            }
        } else if is_git_config(path) {
            mark = Some(Mark::GitConfig);
        } else if stat.st_dev != self.identity.device && is_mount(root, path) {
            mark = Some(Mark::Mount);
        }
        if mark.is_none() && (stat.st_uid, stat.st_gid) != (self.owner.uid, self.owner.gid) {
            let full = self.other_owners.0 == MAX_OTHER_OWNERS;
            self.other_owners.1 |= full;
            mark = (!full).then_some(Mark::OtherOwner);
        }
        if let Some(mark) = mark {
            let earlier = self.marks.insert(path.into(), mark);
            self.other_owners.0 += usize::from(mark == Mark::OtherOwner);
            self.other_owners.0 -= usize::from(earlier == Some(Mark::OtherOwner));
            self.masks = self.masks.take().filter(|_| mark == Mark::OtherOwner);
        }
        Ok(enter)
    }

    /// Stores `mode`, and gives the previous one to the journals of the runs in progress.
    fn record_directory_mode(&mut self, path: &Path, mode: u32) {
        let previous = match mode {
            DEFAULT_DIRECTORY_MODE => self.directory_modes.remove(path),
            _ => self.directory_modes.insert(path.into(), mode),
        };
        let previous = previous.unwrap_or(DEFAULT_DIRECTORY_MODE);
        for journal in self.journals.iter().filter(|_| previous != mode).filter_map(Weak::upgrade) {
            journal.lock().initial_modes.entry(path.into()).or_insert(previous);
        }
    }

    pub(super) fn scan(&mut self, root: &Root, start: &Path, mut listing: Option<&mut Listing>) -> io::Result<()> {
        if start.as_os_str().is_empty() {
            self.watch.add(root, start);
        }
        root.walk(start, |_, path, stat| {
            listing.iter_mut().for_each(|listing| listing.add(path, stat));
            self.mark(root, path, stat)
        })
    }

    pub(super) fn masks(&mut self, root: &Root) -> io::Result<Arc<Masks>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        if let Some(masks) = &self.masks {
            return Ok(masks.clone());
        }
        let mut found = BTreeMap::new();
        let mut inodes = HashSet::new();
        self.follows_links = false;
        for (path, mark) in self.marks.iter().filter(|(_, mark)| matches!(mark, Mark::Blocked | Mark::GitConfig)) {
            let Some(stat) = root.stat(path)? else { continue };
            let config = (*mark == Mark::GitConfig)
                .then(|| root.read(path).and_then(|file| read_limited(file, 16 << 20)).ok())
                .flatten();
            found.insert(
                path.clone(),
                config.map_or(Mask::Hidden, |config| Mask::Replaced {
                    mode: permissions(&stat),
                    bytes: strip_git_config(&config),
                }),
            );
            match kind(&stat) {
                FileType::Symlink => {
                    self.follows_links = true;
                    let target = self.path.join(path).canonicalize().unwrap_or_default();
                    let inner = target.strip_prefix(&self.path).ok().filter(|inner| !path.starts_with(inner));
                    found.extend(inner.map(|inner| (inner.into(), Mask::Hidden)));
                }
                FileType::RegularFile if stat.st_nlink > 1 => drop(inodes.insert((stat.st_dev, stat.st_ino))),
                _ => {}
            }
        }
        if !inodes.is_empty() {
            root.walk(Path::new(""), |_, path, stat| {
                if inodes.contains(&(stat.st_dev, stat.st_ino)) {
                    found.entry(path.into()).or_insert(Mask::Hidden);
                }
                Ok(self.marks.get(path) != Some(&Mark::Blocked))
            })?;
        }
        let mut masks = Masks { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), ..Masks::default() };
        for (path, mask) in found {
            if masks.covers(&path) {
                continue;
            }
            for folder in path.ancestors().skip(1).filter(|folder| folder.parent().is_some()) {
                if !masks.entries.contains_key(folder) {
                    let mode = root.stat(folder)?.as_ref().map_or(0o755, permissions);
                    masks.entries.insert(folder.into(), Mask::Folder { mode });
                }
            }
            masks.file_ids.extend(FileId::read_at(root, &path));
            masks.entries.insert(path, mask);
        }
        if masks.entries.is_empty() {
            masks.id = 0;
        }
        Ok(self.masks.insert(Arc::new(masks)).clone())
    }
}

fn is_mount(root: &Root, path: &Path) -> bool {
    let found =
        root.at(path, |parent, name| rustix::fs::statx(parent, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()));
    found.is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Those of submodules, worktrees and bare repositories too, but not a branch that is named `config`.
/// git writes the new content to a `.lock` file first.
pub(super) fn is_git_config(path: &Path) -> bool {
    let names = ["config", "config.lock", "config.worktree", "config.worktree.lock"];
    path.file_name().is_some_and(|name| names.iter().any(|each| name == *each))
        && path.iter().any(|part| part.as_encoded_bytes().ends_with(b".git"))
        && !path.iter().rev().take_while(|part| !part.as_encoded_bytes().ends_with(b".git")).any(|part| part == "refs")
}
