//! Changing many paths of a workspace, all or none.
//!
//! New content is first written to temporary files, so a full disk shows before anything has changed. Then it is
//! swapped in by renames, with each original kept under a temporary name. Only after the commit are those removed.
//! [`super::rollback`] reverts the first two phases.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use blitz_wire::OsText;
use rustix::fs::{AtFlags, Gid, Mode, Uid, XattrFlags};
use serde::{Deserialize, Serialize};

use super::conflicts::Direction;
use super::write_times::TimeUpdate;
use super::{Content, Node, Pack, is_folder, is_leaf};
use crate::durable::MAX_FSYNC_COUNT;
use crate::files::{Root, Stamp, Time, kind, list, permissions};
use crate::paths::shown;

#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    pub path: OsText,
    pub from: Option<Node>,
    pub to: Option<Node>,
    /// What the conflict check found there.
    pub seen: Option<Stamp>,
    /// The modification time that the new file or link gets.
    #[serde(default)]
    pub modified: Option<Time>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    Staging,
    Swapping,
    Committed,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Transaction {
    pub id: String,
    pub workspace: OsText,
    /// Parents before children.
    pub steps: Vec<Step>,
    /// Missing in a journal of release 0.4.0 or earlier.
    #[serde(default)]
    pub operation: Option<Operation>,
    #[serde(default)]
    pub time_updates: Vec<TimeUpdate>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Operation {
    pub run_id: String,
    pub direction: Direction,
    pub workspace_inode: u64,
}

/// A step, with the temporary paths of its new and its original content.
pub(super) struct StepPaths<'a> {
    pub step: &'a Step,
    pub path: &'a Path,
    pub new: PathBuf,
    pub old: PathBuf,
}

impl Step {
    pub fn creates_directory(&self) -> bool {
        is_folder(&self.to) && !is_folder(&self.from)
    }

    pub fn removes_original(&self) -> bool {
        self.from.is_some() && !(is_folder(&self.from) && is_folder(&self.to))
    }

    /// The mode of an existing directory whose owner lacks some permission.
    pub fn get_restricted_mode(&self) -> Option<u32> {
        self.from.as_ref().map(|node| node.mode).filter(|mode| is_folder(&self.from) && mode & 0o700 != 0o700)
    }
}

impl StepPaths<'_> {
    /// Whether the original, under its temporary name, is as the conflict check found it. False if it is missing.
    pub fn is_original_unchanged(&self, root: &Root) -> io::Result<bool> {
        Ok(match root.stat(&self.old)? {
            Some(stat) if kind(&stat).is_dir() => {
                is_folder(&self.step.from) && list(root.folder(&self.old)?)?.is_empty()
            }
            Some(stat) => self.step.seen.is_some_and(|seen| seen.has_content_of(&Stamp::of(&stat))),
            None => false,
        })
    }

    /// Writes `node` at the temporary path `self.new`, with the owner and extended attributes of the original.
    pub fn write_node(
        &self,
        root: &Root,
        node: &Node,
        modified: Option<Time>,
        pack: &Pack,
    ) -> io::Result<Option<File>> {
        let mut created = None;
        match &node.content {
            Content::File(blob) => pack.extract_file(blob, created.insert(root.create(&self.new, 0o600)?))?,
            Content::Link(target) => root.make_link(&self.new, target.path())?,
            Content::Folder => root.make_folder(&self.new, node.mode | 0o700)?,
        }
        take_owner(root, &self.new, self.step);
        if let Some(file) = &created {
            root.read(self.path).iter().for_each(|old| copy_xattrs(old, file));
            rustix::fs::fchmod(file, Mode::from_raw_mode(node.mode))?;
        }
        modified.map(|time| root.set_modified(&self.new, time)).transpose()?;
        Ok(created)
    }
}

pub(super) fn with_path<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", shown(path))))
}

impl Transaction {
    /// Temporary paths are in the nearest directory that exists before and after, and so on the same filesystem.
    pub fn list_step_paths(&self) -> Vec<StepPaths<'_>> {
        let mut lasting_ancestors: HashMap<&Path, &Path> = HashMap::new();
        let mut all = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            let path = step.path.path();
            let parent = path.parent().unwrap_or(path);
            let directory = lasting_ancestors.get(parent).copied().unwrap_or(parent);
            if is_folder(&step.from) != is_folder(&step.to) {
                lasting_ancestors.insert(path, directory);
            }
            let [new, old] = ["new", "old"].map(|side| directory.join(format!(".blitz-{}-{index}.{side}", self.id)));
            all.push(StepPaths { step, path, new, old });
        }
        all
    }

    pub fn stage(&self, root: &Root, pack: &Pack) -> io::Result<()> {
        let syncs_each_file = self.steps.len() <= MAX_FSYNC_COUNT;
        for paths @ StepPaths { step, path, .. } in &self.list_step_paths() {
            let write = || {
                step.get_restricted_mode().map(|mode| root.set_mode(path, mode | 0o700)).transpose()?;
                let Some(node) = step.to.as_ref().filter(|_| is_leaf(&step.to)) else { return Ok(()) };
                let file = paths.write_node(root, node, step.modified, pack)?;
                file.filter(|_| syncs_each_file).iter().try_for_each(File::sync_all)
            };
            with_path(path, write())?;
        }
        if syncs_each_file { Ok(()) } else { self.flush(root) }
    }

    pub fn swap(&self, root: &Root) -> io::Result<()> {
        let all = self.list_step_paths();
        let move_original = |paths: &StepPaths<'_>| {
            root.rename(paths.path, &paths.old)?;
            if paths.is_original_unchanged(root)? { Ok(()) } else { Err(io::Error::other("it was edited just now")) }
        };
        // A file that stays a file is swapped by two consecutive renames, so that it is never missing for long.
        let stays_leaf = |step: &Step| is_leaf(&step.from) && is_leaf(&step.to);
        for paths in all.iter().rev().filter(|paths| paths.step.removes_original() && !stays_leaf(paths.step)) {
            with_path(paths.path, move_original(paths))?;
        }
        for paths @ StepPaths { step, path, new, .. } in &all {
            if stays_leaf(step) {
                with_path(path, move_original(paths))?;
            }
            if is_leaf(&step.to) {
                with_path(path, root.rename(new, path))?;
            } else if step.creates_directory() {
                with_path(path, root.make_folder(path, 0o700))?;
                take_owner(root, path, step);
            }
        }
        self.flush(root)
    }

    /// Makes the directory entries of all steps durable.
    pub fn flush(&self, root: &Root) -> io::Result<()> {
        let paths = self.steps.iter().map(|step| step.path.path());
        let directories = self.steps.iter().filter(|step| is_folder(&step.to)).map(|step| step.path.path());
        let directories: HashSet<&Path> = paths.filter_map(Path::parent).chain(directories).collect();
        let mut flushed_devices = HashSet::new();
        for directory in directories.into_iter().filter_map(|path| root.folder(path).ok()) {
            if self.steps.len() <= MAX_FSYNC_COUNT {
                rustix::fs::fsync(&directory)?;
            } else if flushed_devices.insert(directory.identity()?.device) {
                rustix::fs::syncfs(&directory)?;
            }
        }
        Ok(())
    }

    /// After the commit: removes the originals, and sets the times of rewritten files and the modes of directories.
    /// It can be repeated, and overwrites no later edit. Returns a message for each path that it could not finish.
    pub fn finish(&self, root: &Root) -> Vec<String> {
        let all = self.list_step_paths();
        let remove_original = |paths @ StepPaths { step, old, .. }: &StepPaths<'_>| {
            if paths.is_original_unchanged(root)? {
                return root.remove(old, is_folder(&step.from));
            }
            let message = || format!("it was edited while being replaced, and that version is in {}", shown(old));
            root.stat(old)?.map_or(Ok(()), |_| Err(io::Error::other(message())))
        };
        let update_time = |update: &TimeUpdate| match update.is_applicable(root)? {
            true => root.set_modified(update.path.path(), update.to),
            false => Ok(()),
        };
        let set_mode = |StepPaths { step, path, .. }: &StepPaths<'_>| {
            let (Some(node), Some(stat)) = (&step.to, root.stat(path)?) else { return Ok(()) };
            let existing = step.from.as_ref().filter(|_| !step.creates_directory());
            // A new directory keeps the set-group-id bit that it has inherited.
            let (staged_mode, inherited) = existing.map_or((0, stat.st_mode & 0o2000), |node| (node.mode & 0o777, 0));
            let is_as_staged = kind(&stat).is_dir() && permissions(&stat) == staged_mode | 0o700;
            if is_as_staged { root.set_mode(path, node.mode | inherited) } else { Ok(()) }
        };
        let originals = all.iter().filter(|paths| paths.step.removes_original());
        let mut directories = all.iter().rev().filter(|paths| is_folder(&paths.step.to)).peekable();
        let needs_flush = directories.peek().is_some() || !self.time_updates.is_empty();
        let results = (originals.map(|paths| with_path(paths.path, remove_original(paths))))
            .chain(self.time_updates.iter().map(|update| with_path(update.path.path(), update_time(update))))
            .chain(directories.map(|paths| with_path(paths.path, set_mode(paths))))
            .chain(std::iter::once_with(|| if needs_flush { self.flush(root) } else { Ok(()) }));
        results.filter_map(Result::err).map(|error| format!("could not finish {error}")).collect()
    }
}

/// A file that is replaced or restored keeps its owner and group, as far as the caller may set them.
fn take_owner(root: &Root, path: &Path, step: &Step) {
    let Some((ids, _)) = [&step.to, &step.from].into_iter().flatten().find_map(|node| node.origin) else { return };
    let chown = |uid| {
        root.at(path, |parent, name| {
            rustix::fs::chownat(parent, name, uid, Some(Gid::from_raw(ids.gid)), AtFlags::SYMLINK_NOFOLLOW)
        })
    };
    let _ = chown(Some(Uid::from_raw(ids.uid))).or_else(|_| chown(None));
}

/// Such as access lists. File capabilities do not carry over to new content.
fn copy_xattrs(from: &File, to: &File) {
    let mut names = [0; 4096];
    let length = rustix::fs::flistxattr(from, &mut names[..]).unwrap_or(0);
    for name in
        names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty() && *name != b"security.capability")
    {
        let mut value = vec![0; 64 << 10];
        if let Ok(length) = rustix::fs::fgetxattr(from, name, &mut value[..]) {
            let _ = rustix::fs::fsetxattr(to, name, &value[..length], XattrFlags::empty());
        }
    }
}
