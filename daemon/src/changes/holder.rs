//! Carrying out the user's decision on held changes.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use blitz_policy::Digest;
use blitz_wire::{Applied, ApplyRequest, ChangesState, Context, OsText, Preview, UndoRequest};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use super::conflicts::{self, Direction};
use super::journal::{Journal, Recovery, RecoveryOutcome, describe_damage};
use super::transaction::{Operation, Transaction, with_path};
use super::{Content, Held, Pack, patch};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::files::{AncestorMatcher, Root, new_id, settle};
use crate::paths::shown;

/// A run stores its pack shortly before its database row.
const MIN_ORPHAN_AGE: Duration = Duration::from_secs(3600);
/// Unreported messages are kept in the store's cache under this key, since the daemon may exit first.
const RECOVERY_MESSAGES_KEY: &str = "recovery messages, format 1";

#[derive(Default)]
pub struct Holder {
    /// Lets one apply, undo or discard go on at a time.
    operation_lock: Mutex<()>,
    /// What recovery did in each workspace, until a command there reports it.
    recovery_messages: Mutex<Vec<(OsText, String)>>,
}

/// An apply or an undo that has passed every check.
struct CheckedOperation {
    /// As it is to be stored afterwards.
    held: Held,
    selected: HashSet<usize>,
    direction: Direction,
    root: Root,
    transaction: Transaction,
}

impl Holder {
    pub fn pack_path(daemon: &Daemon, run_id: &str) -> PathBuf {
        daemon.paths.changes.join(run_id)
    }

    /// How many more bytes may be held.
    pub fn room(daemon: &Daemon) -> Result<u64> {
        Ok(daemon.settings()?.total_disk.0.saturating_sub(daemon.store.held_bytes()?))
    }

    /// `None` for a run that changed nothing.
    pub fn load(daemon: &Daemon, run_id: &str) -> Result<Option<Held>> {
        let keep = daemon.settings()?.keep_changes_seconds;
        let gone =
            |code: Code, what: &str| code.error(format!("the changes of run {run_id} {what}"), "Run the script again.");
        match daemon.store.held(run_id, keep)? {
            Some((_, Some(mut held))) => {
                held.set.add_missing_dependency(|| Pack::open(&Self::pack_path(daemon, run_id)));
                Ok(Some(held))
            }
            Some((ChangesState::Discarded, None)) => Err(gone(Code::NotFound, "were discarded")),
            Some((ChangesState::Applied, None)) => Err(Code::Expired.error(
                format!("the changes of run {run_id} are applied, and their undo data has expired or was discarded"),
                "`keep_changes_seconds` under [daemon] sets how long it is kept.",
            )),
            Some(_) => Err(gone(Code::Expired, "have expired (`keep_changes_seconds` under [daemon])")),
            None => daemon.store.run(run_id).map(|_| None),
        }
    }

    pub fn require(daemon: &Daemon, run_id: &str) -> Result<Held> {
        Self::load(daemon, run_id)?.ok_or_else(|| {
            Code::NotFound
                .error(format!("run {run_id} changed nothing"), "`blitz runs list` shows which runs hold changes.")
        })
    }

    /// No pack is removed and no workspace is written while the guard exists.
    pub fn lock_operations(&self) -> MutexGuard<'_, ()> {
        self.operation_lock.lock()
    }

    pub fn apply(&self, daemon: &Daemon, run_id: &str, request: &ApplyRequest) -> Result<Applied> {
        let _guard = self.lock_operations();
        self.commit(daemon, self.check_apply(daemon, run_id, request)?)
    }

    pub fn undo(&self, daemon: &Daemon, request: &UndoRequest) -> Result<Applied> {
        let _guard = self.lock_operations();
        self.commit(daemon, self.check_undo(daemon, request)?)
    }

    /// What [`Self::apply`] would write, or the error with which it would fail.
    pub fn preview_apply(&self, daemon: &Daemon, run_id: &str, request: &ApplyRequest) -> Result<Preview> {
        let _guard = self.lock_operations();
        self.check_apply(daemon, run_id, request)?.create_preview(daemon)
    }

    pub fn preview_undo(&self, daemon: &Daemon, request: &UndoRequest) -> Result<Preview> {
        let _guard = self.lock_operations();
        self.check_undo(daemon, request)?.create_preview(daemon)
    }

    fn check_apply(&self, daemon: &Daemon, run_id: &str, request: &ApplyRequest) -> Result<CheckedOperation> {
        let held = self.load_after_recovery(daemon, run_id)?;
        if held.state() == ChangesState::Applied {
            let message = format!("the changes of run {run_id} have already been applied");
            return Err(Code::Conflict.error(message, format!("`blitz undo {run_id}` takes them back.")));
        }
        let selected = held.select(&request.paths, request.cwd.as_ref().map(OsText::path))?;
        let dependency = held.set.describe_dependency(|index| !request.force && selected.contains(&index));
        if !held.offered && !request.force {
            // `--force` overrides both reasons, so the error gives both.
            let mut error = held.refuse_failed();
            error.message.extend(dependency.map(|reason| format!(", and {reason}")));
            return Err(error);
        }
        if let Some(reason) = dependency {
            let hint = format!("Name only the other paths. `blitz apply --force {run_id}` applies them all anyway.");
            return Err(Code::Conflict.error(reason, hint));
        }
        held.open_workspace()?;
        let caller =
            Caller::resolve(daemon, Context { workspace: Some(held.workspace.clone()), ..Context::default() })?;
        let mut blocked_paths =
            AncestorMatcher::new(|path: &Path| caller.policy.blocked.hides(&held.workspace.path().join(path)));
        let mut entries = selected.iter().map(|index| &held.set.entries[*index]);
        if let Some(entry) = entries.find(|entry| blocked_paths.matches_path(entry.path())) {
            let message = format!("{} has become a blocked path since the run", entry.path);
            return Err(Code::PolicyDenied.error(message, "Name only the other paths, or change `blocked_paths`."));
        }
        CheckedOperation::new(held, selected, Direction::Apply)
    }

    fn check_undo(&self, daemon: &Daemon, request: &UndoRequest) -> Result<CheckedOperation> {
        let run_id = match &request.run {
            Some(run_id) => run_id.clone(),
            None => daemon.store.last_applied(request.cwd.as_ref().map(OsText::path))?.ok_or_else(|| {
                Code::NotFound
                    .error("no applied changes are on record for this directory", "Name the run: `blitz undo RUN`.")
            })?,
        };
        let held = self.load_after_recovery(daemon, &run_id)?;
        let selected: HashSet<usize> =
            (0..held.set.entries.len()).filter(|index| held.set.entries[*index].applied).collect();
        if selected.is_empty() {
            let message = format!("the changes of run {run_id} are not applied");
            return Err(Code::Conflict.error(message, format!("`blitz discard {run_id}` drops them.")));
        }
        CheckedOperation::new(held, selected, Direction::Undo)
    }

    fn commit(&self, daemon: &Daemon, operation: CheckedOperation) -> Result<Applied> {
        let CheckedOperation { held, selected, direction, root, transaction } = operation;
        let pack = Pack::open(&Self::pack_path(daemon, &held.run_id));
        pack.reset_age();
        let changes = held.set.changes(|index| selected.contains(&index));
        let hash = Digest::of_json(&changes);
        let record = json!({"workspace": shown(held.workspace.path()), "changes": changes.len(), "hash": hash});
        let problems = open_journal(daemon).run_transaction(&root, &transaction, &pack, |db| {
            db.update_held(&held, direction == Direction::Apply)?;
            db.audit(&direction.to_string(), Some(&held.run_id), &record)
        })?;
        // The user's next write must be later than each applied file.
        settle(transaction.steps.iter().filter_map(|step| step.modified).max().unwrap_or_default());
        Ok(Applied {
            notes: [self.take_recovery_messages(daemon, held.workspace.path()), problems].concat(),
            still_held: held.set.changes(|index| !held.set.entries[index].applied).len(),
            left_out_count: held.set.left_out_count,
            left_out: held.set.left_out,
            run_id: held.run_id,
            changes,
        })
    }

    /// Drops the changes that are not applied. If all are applied, it drops their undo data instead.
    pub fn discard(&self, daemon: &Daemon, run_id: &str) -> Result<Applied> {
        let _guard = self.lock_operations();
        let mut held = self.load_after_recovery(daemon, run_id)?;
        let mut notes = self.take_recovery_messages(daemon, held.workspace.path());
        let changes = held.set.changes(|index| !held.set.entries[index].applied);
        let frees_undo_data = held.state() == ChangesState::Applied;
        held.set.retain_applied();
        daemon.store.write(|db| {
            if frees_undo_data {
                db.drop_undo_data(run_id)?
            } else {
                db.update_held(&held, false)?
            }
            db.audit("discard", Some(run_id), &json!({"changes": changes.len()}))
        })?;
        if frees_undo_data {
            notes.push(format!("freed the undo data of run {run_id}; its changes stay applied, and cannot be undone"));
        }
        if frees_undo_data || held.set.entries.is_empty() {
            let _ = std::fs::remove_file(Self::pack_path(daemon, run_id));
        }
        Ok(Applied { run_id: run_id.into(), changes, notes, ..Applied::default() })
    }

    /// Completes or rolls back whatever a crash interrupted. Call it before any run starts.
    pub fn recover(&self, daemon: &Daemon) -> Result {
        *self.recovery_messages.lock() = daemon.store.recall(Digest::of(RECOVERY_MESSAGES_KEY)).unwrap_or_default();
        for Recovery { workspace, outcome, .. } in self.recover_transactions(daemon)? {
            if let RecoveryOutcome::Failed(error) = outcome {
                tracing::warn!(error = ?error.message, "recovery failed");
                self.recovery_messages.lock().push((workspace, error.message));
            }
        }
        Ok(())
    }

    /// Returns the transactions that are still open.
    fn recover_transactions(&self, daemon: &Daemon) -> Result<Vec<Recovery>> {
        let mut recoveries = open_journal(daemon).recover_all()?;
        recoveries.retain(|Recovery { workspace, outcome, .. }| {
            let RecoveryOutcome::Recovered(message) = outcome else { return true };
            tracing::warn!(outcome = ?message, "recovered a transaction");
            let mut messages = self.recovery_messages.lock();
            messages.push((workspace.clone(), message.clone()));
            daemon.store.remember(Digest::of(RECOVERY_MESSAGES_KEY), &*messages);
            false
        });
        Ok(recoveries)
    }

    /// Fails while the run's workspace has an open transaction, whose recovery would act on a later one's files.
    fn load_after_recovery(&self, daemon: &Daemon, run_id: &str) -> Result<Held> {
        let (recoveries, held) = (self.recover_transactions(daemon)?, Self::require(daemon, run_id)?);
        let overlaps =
            |other: &Path| other.starts_with(held.workspace.path()) || held.workspace.path().starts_with(other);
        for Recovery { workspace, outcome, .. } in recoveries {
            match outcome {
                RecoveryOutcome::Failed(error) if overlaps(workspace.path()) => return Err(error),
                _ => {}
            }
        }
        Ok(held)
    }

    pub fn take_recovery_messages(&self, daemon: &Daemon, workspace: &Path) -> Vec<String> {
        let mut messages = self.recovery_messages.lock();
        let taken = messages.extract_if(.., |(each, _)| each.path() == workspace).map(|(_, message)| message);
        let taken = Vec::from_iter(taken);
        if !taken.is_empty() {
            daemon.store.remember(Digest::of(RECOVERY_MESSAGES_KEY), &*messages);
        }
        taken
    }

    /// Drops changes and undo data after `keep_seconds`, except those that a failed rollback needs.
    pub fn expire(&self, daemon: &Daemon, keep_seconds: u32) -> Result {
        let _guard = self.lock_operations();
        let recoveries = self.recover_transactions(daemon)?;
        let failed = recoveries.iter().filter(|recovery| matches!(recovery.outcome, RecoveryOutcome::Failed(_)));
        let needed = Vec::from_iter(failed.filter_map(|recovery| recovery.run_id.as_deref()));
        let expired: HashSet<String> = daemon.store.expire_held(keep_seconds, &needed)?.into_iter().collect();
        let known = daemon.store.held_runs()?;
        // A transaction whose workspace is missing waits for it as long as the run's changes are kept.
        let abandoned =
            recoveries.iter().filter(|recovery| recovery.run_id.as_ref().is_some_and(|id| !known.contains(id)));
        abandoned.for_each(|recovery| open_journal(daemon).close(&recovery.transaction_id));
        // The database may be an older copy, so a pack that it does not name expires only by its own age.
        let max_age = Duration::from_secs(keep_seconds.into()).max(MIN_ORPHAN_AGE);
        for pack in std::fs::read_dir(&daemon.paths.changes).doing("list held changes")?.flatten() {
            let run_id = pack.file_name().to_string_lossy().into_owned();
            let age = || pack.metadata().ok()?.modified().ok()?.elapsed().ok();
            if expired.contains(&run_id) || (!known.contains(&run_id) && age().is_some_and(|age| age > max_age)) {
                let _ = std::fs::remove_file(pack.path());
            }
        }
        Ok(())
    }
}

fn open_journal(daemon: &Daemon) -> Journal<'_> {
    let Daemon { store, paths, .. } = daemon;
    Journal { store, marker_directory: paths.state.join("transactions"), pack_directory: &paths.changes }
}

impl CheckedOperation {
    fn new(mut held: Held, selected: HashSet<usize>, direction: Direction) -> Result<Self> {
        let root = held.open_workspace()?;
        let time_updates = match direction {
            Direction::Apply => held.set.assign_write_times(&selected),
            Direction::Undo => held.set.clear_write_times(),
        };
        let entries = held.set.entries.iter().enumerate().filter(|(index, _)| selected.contains(index));
        let mut steps = conflicts::plan(&root, &Vec::from_iter(entries.map(|(_, entry)| entry)), direction)?;
        conflicts::add_parent_steps(&root, &mut steps)?;
        let operation = Some(Operation { run_id: held.run_id.clone(), direction, workspace_inode: held.inode });
        let transaction =
            Transaction { id: new_id(), workspace: held.workspace.clone(), steps, operation, time_updates };
        selected.iter().for_each(|index| held.set.entries[*index].applied = direction == Direction::Apply);
        Ok(Self { held, selected, direction, root, transaction })
    }

    fn create_preview(self, daemon: &Daemon) -> Result<Preview> {
        let Self { held: Held { run_id, workspace, set, .. }, selected, direction, transaction, .. } = self;
        let pack = Pack::open(&Holder::pack_path(daemon, &run_id));
        for step in &transaction.steps {
            if let Some(Content::File(blob)) = step.to.as_ref().map(|node| &node.content) {
                with_path(step.path.path(), pack.copy_to(blob, io::sink())).map_err(|error| describe_damage(&error))?;
            }
        }
        let is_selected = |index| selected.contains(&index);
        let mut buffer = io::Cursor::new(vec![0; Preview::MAX_PATCH_BYTES].into_boxed_slice());
        let patch_truncated = match (direction, &mut buffer) {
            (Direction::Undo, _) => false,
            (Direction::Apply, buffer) => match patch::write(&set, is_selected, &pack, false, buffer) {
                Err(error) if error.kind() == io::ErrorKind::WriteZero => true,
                written => written.map(|()| false).doing("write the patch")?,
            },
        };
        let patch = std::os::unix::ffi::OsStrExt::from_bytes(&buffer.get_ref()[..buffer.position() as usize]);
        let patch = OsText::from(patch as &std::ffi::OsStr).to_string();
        Ok(Preview { changes: set.changes(is_selected), run_id, workspace, patch, patch_truncated })
    }
}
