//! Running a transaction under a journal, and recovering the transactions that a crash interrupted.
//!
//! The steps and the phase are in the database, so that the commit is atomic with the run's new state. A row cannot be
//! deleted on a full disk, and it can come back with a restored database. So a transaction is open only while its
//! marker file exists too, and recovery never acts on one that has ended.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use blitz_wire::OsText;
use serde_json::json;

use super::Pack;
use super::conflicts::{join_limited, matches};
use super::rollback::RollbackReport;
use super::transaction::{Phase, Transaction};
use crate::error::{Code, Doing, Error, Result};
use crate::files::Root;
use crate::paths::shown;
use crate::store::{Db, Store};

pub(super) struct Journal<'a> {
    pub store: &'a Store,
    pub marker_directory: PathBuf,
    pub pack_directory: &'a Path,
}

/// The outcome of recovering one interrupted transaction.
pub(super) struct Recovery {
    pub transaction_id: String,
    pub workspace: OsText,
    pub run_id: Option<String>,
    pub outcome: RecoveryOutcome,
}

pub(super) enum RecoveryOutcome {
    /// With the message for the user.
    Recovered(String),
    /// The transaction stays open in both of these cases.
    WorkspaceMissing,
    Failed(Error),
}

impl Journal<'_> {
    /// Changes the workspace and calls `commit` in the same database transaction, or does neither.
    /// Returns the messages about clean-up that failed after the commit.
    pub fn run_transaction(
        &self,
        root: &Root,
        transaction: &Transaction,
        pack: &Pack,
        commit: impl FnOnce(&Db<'_>) -> Result,
    ) -> Result<Vec<String>> {
        let (id, mut phase) = (&transaction.id, Phase::Staging);
        let attempt = || {
            // The originals must be on disk before they are removed from the workspace.
            pack.sync().doing("save the originals")?;
            self.store.write(|db| db.begin_journal(id, transaction, &phase))?;
            self.create_marker(transaction).doing(format_args!("write to {}", shown(&self.marker_directory)))?;
            match transaction.stage(root, pack) {
                Err(error) if error.kind() == ErrorKind::InvalidData => return Err(describe_damage(&error)),
                staged => staged.doing("write")?,
            }
            self.store.write(|db| db.set_phase(id, &Phase::Swapping))?;
            phase = Phase::Swapping;
            transaction.swap(root).doing("replace")?;
            let committed = self.store.write(|db| commit(db).and_then(|()| db.set_phase(id, &Phase::Committed)));
            // A commit whose fsync failed is still in the WAL, and would take effect after a crash. This overwrites it.
            committed.inspect_err(|_| _ = self.store.write(|db| db.set_phase(id, &Phase::Swapping)))
        };
        let Err(error) = attempt() else {
            let problems = transaction.finish(root);
            self.close(id);
            return Ok(problems);
        };
        let state = match roll_back(root, transaction, phase, None) {
            Ok(RollbackReport { kept_originals, .. }) => {
                self.close(id);
                format!("the workspace is as it was{}", describe_kept_originals(&kept_originals))
            }
            Err(failure) => format!("the rollback failed too, and the next apply or undo repeats it: {failure}"),
        };
        Err(Error { message: format!("{}; {state}", error.message), ..error })
    }

    /// Completes or rolls back each open transaction. None may be running.
    pub fn recover_all(&self) -> Result<Vec<Recovery>> {
        let markers = std::fs::read_dir(&self.marker_directory).into_iter().flatten().flatten();
        let mut markers: HashSet<String> = markers.map(|entry| entry.file_name().to_string_lossy().into()).collect();
        let mut recoveries = Vec::new();
        for (transaction, phase) in self.store.journals::<Transaction, Phase>()? {
            let expected_inode = transaction.operation.as_ref().map(|operation| operation.workspace_inode);
            let root = Root::open(transaction.workspace.path()).ok();
            let root = root.filter(|root| expected_inode.is_none_or(|inode| root.has_inode(inode)));
            let is_open = match expected_inode {
                Some(_) => markers.remove(&transaction.id),
                None => {
                    root.as_ref().is_some_and(|root| phase == Phase::Committed || transaction.has_temporary_files(root))
                }
            };
            if !is_open {
                self.close(&transaction.id);
                continue;
            }
            let outcome = match root.map(|root| self.recover(&root, &transaction, phase)) {
                Some(Ok(message)) => RecoveryOutcome::Recovered(message),
                Some(Err(error)) => RecoveryOutcome::Failed(error),
                None => RecoveryOutcome::WorkspaceMissing,
            };
            let Transaction { id, workspace, operation, .. } = transaction;
            let run_id = operation.map(|operation| operation.run_id);
            recoveries.push(Recovery { transaction_id: id, workspace, run_id, outcome });
        }
        for id in markers {
            let workspace = OsText::from(self.marker_directory.join(&id).read_link().unwrap_or_default());
            let outcome = RecoveryOutcome::Recovered(format!(
                "an interrupted apply or undo in {workspace} cannot be rolled back, because the restored database lacks \
                 its journal; the files that it replaced are there as .blitz-{id}-*.old"
            ));
            self.close(&id);
            recoveries.push(Recovery { transaction_id: id, workspace, run_id: None, outcome });
        }
        Ok(recoveries)
    }

    fn recover(&self, root: &Root, transaction: &Transaction, phase: Phase) -> Result<String> {
        let operation = transaction.operation.as_ref();
        let name =
            operation.map_or("apply or undo".into(), |each| format!("{} of run {}", each.direction, each.run_id));
        let mut message = format!("the interrupted {name} in {} was ", transaction.workspace);
        if phase == Phase::Committed {
            message += "completed";
            message.extend(transaction.finish(root).iter().take(20).map(|problem| format!("; {problem}")));
        } else {
            let pack = operation.map(|operation| Pack::open(&self.pack_directory.join(&operation.run_id)));
            let report = roll_back(root, transaction, phase, pack.as_ref());
            let report = report.doing(format_args!("roll back the interrupted {name}"))?;
            message += "rolled back";
            if report.restored_count > 0 {
                message += &format!("; originals restored from their saved copies: {}", report.restored_count);
            }
            let is_reverted = |path: &Path, node| matches(root, path, node, root.stat(path)?.as_ref());
            let edited = transaction.steps.iter();
            let edited = edited.filter(|step| !is_reverted(step.path.path(), step.from.as_ref()).unwrap_or(false));
            let edited = Vec::from_iter(edited.map(|step| step.path.to_string()));
            if !edited.is_empty() {
                message += &format!("; edited since then, and left as they are: {}", join_limited(&edited));
            }
            message += &describe_kept_originals(&report.kept_originals);
        }
        self.close(&transaction.id);
        // The caller also logs and reports the message, so a full disk does not lose it.
        let _ = self.store.audit("recovered", operation.map(|each| &*each.run_id), &json!({"message": message}));
        Ok(message)
    }

    /// The marker is a symbolic link to the workspace.
    fn create_marker(&self, transaction: &Transaction) -> io::Result<()> {
        std::fs::create_dir_all(&self.marker_directory)?;
        let directory = Root::open(&self.marker_directory)?;
        directory.make_link(&transaction.id, transaction.workspace.path())?;
        Ok(rustix::fs::fsync(&directory)?)
    }

    /// Ends a transaction. A row that cannot be deleted now has no effect, and the next recovery deletes it.
    pub fn close(&self, id: &str) {
        let _ = std::fs::remove_file(self.marker_directory.join(id));
        if self.store.end_journal(id).is_err() {
            let _ = std::fs::File::open(&self.marker_directory).and_then(|directory| directory.sync_all());
        }
    }
}

pub(super) fn describe_damage(error: &io::Error) -> Error {
    Code::Corrupt.error(error.to_string(), "Run the script again.")
}

fn roll_back(root: &Root, transaction: &Transaction, phase: Phase, pack: Option<&Pack>) -> io::Result<RollbackReport> {
    let report = if phase == Phase::Swapping { transaction.revert_swap(root, pack)? } else { Default::default() };
    transaction.revert_stage(root).map(|()| report)
}

fn describe_kept_originals(kept: &[(PathBuf, PathBuf)]) -> String {
    let describe = |(path, original): &(PathBuf, PathBuf)| format!("{} in {}", shown(path), shown(original));
    match &Vec::from_iter(kept.iter().map(describe))[..] {
        [] => String::new(),
        kept => format!("; originals kept: {}", join_limited(kept)),
    }
}
