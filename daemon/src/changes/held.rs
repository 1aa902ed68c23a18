//! Changes that wait for the user's decision.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use blitz_wire::{ChangesState, LeftOut, OsText};
use serde::{Deserialize, Serialize};

use super::conflicts::{self, Direction};
use super::{ChangeSet, Entry, is_folder};
use crate::error::{Code, Error, Result};
use crate::files::Root;
use crate::paths::lexical;
use crate::view::Survey;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub run_id: String,
    pub workspace: OsText,
    /// The workspace's. Device numbers do not survive a restart of the machine.
    pub inode: u64,
    /// Whether the run succeeded.
    pub offered: bool,
    pub set: ChangeSet,
}

impl Held {
    pub fn of(run_id: &str, survey: &Survey, offered: bool, set: ChangeSet) -> Self {
        Self { run_id: run_id.into(), workspace: (&survey.path).into(), inode: survey.identity.inode, offered, set }
    }

    pub fn state(&self) -> ChangesState {
        match self.offered {
            _ if self.set.entries.iter().all(|entry| entry.applied) => ChangesState::Applied,
            true => ChangesState::Held,
            false => ChangesState::NotOffered,
        }
    }

    pub(super) fn open_workspace(&self) -> Result<Root> {
        let root = Root::open(self.workspace.path()).ok().filter(|root| root.has_inode(self.inode));
        root.ok_or_else(|| {
            let message = format!(
                "the workspace {} has been moved, replaced or removed since run {}",
                self.workspace, self.run_id
            );
            Code::Conflict
                .error(message, format!("Move it back, or take the changes as a patch: `blitz diff {}`.", self.run_id))
        })
    }

    /// The path that was left out, if a change that is still held depends on it.
    pub fn get_dependency(&self) -> Option<LeftOut> {
        self.set
            .dependency
            .clone()
            .filter(|_| self.set.entries.iter().any(|entry| entry.is_dependent && !entry.applied))
    }

    pub(super) fn refuse_failed(&self) -> Error {
        let id = &self.run_id;
        Code::Conflict.error(
            format!("run {id} failed, so its changes may be half done"),
            format!("See them with `blitz diff {id}`. `blitz apply --force {id}` applies them anyway."),
        )
    }

    /// Fails unless another run in `workspace` can start from these changes.
    pub fn check_usable_as_base(&self, workspace: &Path) -> Result {
        if workspace != self.workspace.path() {
            let message = format!("run {} was in another workspace, {}", self.run_id, self.workspace);
            return Err(Code::InvalidInput.error(message, "Pass that folder as --workspace."));
        }
        if self.state() == ChangesState::NotOffered {
            return Err(self.refuse_failed());
        }
        let entries: Vec<&Entry> = self.set.entries.iter().filter(|entry| !entry.applied).collect();
        conflicts::plan(&self.open_workspace()?, &entries, Direction::Apply).map(drop)
    }

    /// The entries at or beneath `paths`, with the other half of each rename and the folders that they need.
    pub(super) fn select(&self, paths: &[OsText], cwd: Option<&Path>) -> Result<HashSet<usize>> {
        let entries = &self.set.entries;
        let held = || entries.iter().enumerate().filter(|(_, entry)| !entry.applied);
        let mut chosen: HashSet<usize> = held().map(|(index, _)| index).filter(|_| paths.is_empty()).collect();
        for typed in paths {
            let workspace = self.workspace.path();
            let inner = |base: &Path| lexical(&base.join(typed.path())).strip_prefix(workspace).map(PathBuf::from).ok();
            // The second spelling is how a name that is not UTF-8 is listed.
            let beneath = |path: PathBuf| -> Vec<usize> {
                let from = entries.partition_point(|entry| entry.path() < path.as_path());
                let found = (from..entries.len()).take_while(|index| entries[*index].path().starts_with(&path));
                let mut found: Vec<usize> = found.filter(|index| !entries[*index].applied).collect();
                if found.is_empty() {
                    found.extend(
                        held().filter(|(_, entry)| Path::new(&entry.path.to_string()) == path).map(|(index, _)| index),
                    );
                }
                found
            };
            let found =
                cwd.into_iter().chain([workspace]).filter_map(inner).map(beneath).find(|found| !found.is_empty());
            let hint = format!("`blitz diff {} --stat` lists them.", self.run_id);
            chosen.extend(found.ok_or_else(|| {
                Code::NotFound.error(format!("run {} holds no change to {typed}", self.run_id), hint)
            })?);
        }
        for (index, entry) in held() {
            if let Some(source) = entry.renamed_from.filter(|source| chosen.contains(source) || chosen.contains(&index))
            {
                chosen.extend([source, index]);
            }
        }
        let mut above: HashSet<&Path> = HashSet::new();
        for index in &chosen {
            entries[*index].path().ancestors().skip(1).take_while(|parent| above.insert(parent)).for_each(drop);
        }
        chosen.extend(
            held().filter(|(_, entry)| is_folder(&entry.after) && above.contains(entry.path())).map(|(index, _)| index),
        );
        Ok(chosen)
    }
}
