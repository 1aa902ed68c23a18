//! Reverting a transaction that was not committed.
//!
//! After a crash the user may have edited files, or removed the temporary ones. So each step is judged by what is at
//! its path now: only a file that this transaction wrote is removed, and a missing original comes from the pack.
//! Every pass can be repeated.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use super::conflicts::matches;
use super::transaction::{StepPaths, Transaction, with_path};
use super::{Pack, is_folder, is_leaf};
use crate::files::{Root, Time, kind, permissions, remove_tree};

#[derive(Default)]
pub(super) struct RollbackReport {
    /// How many originals came from the pack, because their temporary files were gone.
    pub restored_count: usize,
    /// Paths that were edited since the crash, each with the temporary file that still has its original.
    pub kept_originals: Vec<(PathBuf, PathBuf)>,
}

impl StepPaths<'_> {
    /// Whether the path holds what this step put there. A later write of the same content has a later time.
    fn is_swapped_in(&self, root: &Root) -> io::Result<bool> {
        let (step, Some(stat)) = (self.step, root.stat(self.path)?) else { return Ok(false) };
        if !is_leaf(&step.to) {
            return Ok(step.creates_directory() && kind(&stat).is_dir());
        }
        Ok(root.stat(&self.new)?.is_none()
            && step.modified.is_none_or(|time| Time::modified(&stat) <= time)
            && matches(root, self.path, step.to.as_ref(), Some(&stat))?)
    }

    /// Whether the swap moved the original to its temporary path, and it is no longer there.
    fn has_lost_original(&self, root: &Root) -> io::Result<bool> {
        let directory = self.old.parent().unwrap_or(&self.old);
        if !self.step.removes_original() || root.stat(&self.old)?.is_some() || root.stat(directory)?.is_none() {
            return Ok(false);
        }
        Ok(root.stat(self.path)?.is_none() || self.is_swapped_in(root)?)
    }
}

impl Transaction {
    pub fn has_temporary_files(&self, root: &Root) -> bool {
        let exists = |path: &PathBuf| root.stat(path).is_ok_and(|stat| stat.is_some());
        self.list_step_paths().iter().any(|paths| exists(&paths.new) || exists(&paths.old))
    }

    /// Reverts as much of [`Self::swap`] as was done. `pack` is given after a crash.
    pub fn revert_swap(&self, root: &Root, pack: Option<&Pack>) -> io::Result<RollbackReport> {
        let (all, mut report) = (self.list_step_paths(), RollbackReport::default());
        for paths @ StepPaths { step, path, old, .. } in &all {
            let Some((node, pack)) = step.from.as_ref().zip(pack) else { continue };
            let mut restore = || {
                if !paths.has_lost_original(root)? {
                    return Ok(());
                }
                let partial = StepPaths { new: old.with_extension("tmp"), old: old.clone(), ..*paths };
                remove_tree(root, &partial.new)?;
                match partial.write_node(root, node, step.seen.map(|seen| seen.modified), pack) {
                    // Without its saved copy, the path stays as it is.
                    Err(error) if error.kind() == ErrorKind::InvalidData => return remove_tree(root, &partial.new),
                    written => written?.iter().try_for_each(std::fs::File::sync_all)?,
                }
                report.restored_count += 1;
                root.rename(&partial.new, old)
            };
            with_path(path, restore())?;
        }
        for paths @ StepPaths { step, path, old, .. } in all.iter().rev() {
            let remove = || {
                let can_be_restored = !step.removes_original() || root.stat(old)?.is_some();
                match (can_be_restored && paths.is_swapped_in(root)?).then(|| root.remove(path, is_folder(&step.to))) {
                    Some(Err(error)) if error.kind() != ErrorKind::DirectoryNotEmpty => Err(error),
                    _ => Ok(()),
                }
            };
            with_path(path, remove())?;
        }
        for paths @ StepPaths { step, path, old, .. } in &all {
            let mut move_back = || {
                if root.stat(old)?.is_none() {
                    return Ok(());
                }
                let current = root.stat(path)?;
                let has_parent = root.stat(path.parent().unwrap_or(path))?.is_some_and(|stat| kind(&stat).is_dir());
                if current.is_none() && has_parent {
                    return root.rename(old, path);
                }
                if paths.is_original_unchanged(root)? && matches(root, path, step.from.as_ref(), current.as_ref())? {
                    return root.remove(old, is_folder(&step.from));
                }
                report.kept_originals.push((path.into(), old.clone()));
                Ok(())
            };
            with_path(path, move_back())?;
        }
        Ok(report)
    }

    /// Reverts as much of [`Self::stage`] as was done, and makes the whole rollback durable.
    pub fn revert_stage(&self, root: &Root) -> io::Result<()> {
        for StepPaths { step, path, new, .. } in self.list_step_paths().iter().rev() {
            let revert = || {
                root.stat(new)?.map(|_| root.remove(new, false)).transpose()?;
                let Some(mode) = step.get_restricted_mode() else { return Ok(()) };
                let is_as_staged = root.stat(path)?.is_some_and(|stat| permissions(&stat) == mode & 0o777 | 0o700);
                if is_as_staged { root.set_mode(path, mode) } else { Ok(()) }
            };
            with_path(path, revert())?;
        }
        self.flush(root)
    }
}
