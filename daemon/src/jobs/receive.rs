//! Taking in a job's result as a run of this daemon's. The worker that made it is not trusted.

use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use blitz_bundles::Ids;
use blitz_policy::settings::Size;
use blitz_policy::{Digest, is_git};
use blitz_wire::{Contents, OsText, ReceiveRequest, RunLogs, RunRecord, RunResult, Status};
use parking_lot::Mutex;

use super::{Reply, parcel, unusable};
use crate::caller::Caller;
use crate::changes::{ChangeSet, Content, Exclusions, Held, Holder, Pack, find_renames, is_leaf};
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::files::{Root, Time};
use crate::paths::{plain_name, shown};
use crate::run::{Output, as_text};
use crate::view::Survey;

const RESULT_DIGEST_KEY: &str = "job_result";

/// Two clients may bring the same result at once.
static RECEIVING: Mutex<()> = Mutex::new(());

pub fn receive(daemon: &Daemon, caller: &Caller, request: &ReceiveRequest) -> Result<RunResult> {
    let tree = daemon.paths.aside();
    let (Reply { mut record, changes }, _) =
        parcel::unpack(&caller.absolute(request.folder.path())?, &request.parcel, &tree.0)?;
    let root = Root::open(&tree.0).doing("open the result")?;
    let (most, mut truncated) = (caller.policy.limits.output.0, record.result.truncated);
    let [stdout, stderr] = Reply::STREAMS.map(|name| {
        let (mut file, mut bytes) = (root.read(name)?, Vec::new());
        file.by_ref().take(most).read_to_end(&mut bytes)?;
        truncated |= file.metadata()?.len() > most;
        Ok(OsText(OsStringExt::from_vec(bytes)))
    });
    let logs = RunLogs { stdout: stdout.map_err(unusable)?, stderr: stderr.map_err(unusable)?, truncated };
    record.result.truncated = truncated;
    if !changes.entries.is_empty() {
        caller.require_workspace()?;
    }
    if matches!(record.result.status, Status::Running | Status::NeedsApproval) {
        return Err(Contents::damaged("its run has not ended"));
    }

    record.workspace = caller.workspace.as_ref().map(shown);
    let result_digest = Digest::of_json(&(&request.parcel.id, &request.job.id, &record.workspace)).to_string();
    let run_id = format!("{result_digest:.12}");
    record.hashes.insert(RESULT_DIGEST_KEY.into(), result_digest.into());
    let job = Some(request.job.clone());
    let (output_dir, output_files, approval, parcel, changes_state) = Default::default();
    record.result =
        RunResult { run_id, job, output_dir, output_files, approval, parcel, changes_state, ..record.result };
    let has_files = !changes.entries.is_empty() || root.stat(Reply::OUTPUT).is_ok_and(|stat| stat.is_some());
    let survey = caller.workspace.as_ref().filter(|_| has_files).map(|path| {
        caller.check_showable(daemon, path)?;
        daemon.indexes.survey(daemon, path, &caller.policy.blocked)
    });
    let survey = survey.transpose()?;

    let _alone = RECEIVING.lock();
    let earlier = daemon.store.run(&record.result.run_id).ok();
    if earlier.as_ref().is_some_and(|earlier| !is_same_result(earlier, &record)) {
        return Err(Contents::damaged(format_args!("its run id {} belongs to another run", record.result.run_id)));
    }
    let name = plain_name(record.skill.as_deref().unwrap_or_default());
    let output = Output::choose(daemon, survey.as_ref(), false, &name, &record.result.run_id);
    output.deliver_once(daemon, &root, Path::new(Reply::OUTPUT), Size(Contents::MAX_BYTES), &mut record.result)?;
    let held = survey.as_ref().map(|survey| adopt(survey, changes, &tree.0, &mut record.result)).transpose()?.flatten();
    record.result.changes = held.iter().flat_map(|held| held.set.changes(|_| true)).collect();
    record.result.changes_state =
        earlier.as_ref().map_or(held.as_ref().map(Held::state), |run| run.result.changes_state);
    let [stdout, stderr] = as_text(&logs);
    let result = RunResult { stdout, stderr, ..record.result.clone() };
    if earlier.is_none() {
        store(daemon, record, &logs, held, &tree.0)?;
    }
    Ok(result)
}

/// A worker can craft a result whose 48-bit run id is that of another run. Release 0.4.0 stored no digest.
fn is_same_result(earlier: &RunRecord, received: &RunRecord) -> bool {
    let [earlier_job, received_job] = [earlier, received].map(|record| record.result.job.as_ref().map(|job| &job.id));
    let received_digest = received.hashes.get(RESULT_DIGEST_KEY);
    earlier_job == received_job
        && earlier.hashes.get(RESULT_DIGEST_KEY).is_none_or(|digest| Some(digest) == received_digest)
}

fn store(daemon: &Daemon, mut record: RunRecord, logs: &RunLogs, held: Option<Held>, tree: &Path) -> Result {
    if let Some(held) = &held {
        let pack = tree.join(Reply::PACK);
        if let Ok(found) = pack.symlink_metadata() {
            if found.len() > Holder::room(daemon)? {
                let hint = "Drop some with `blitz discard`, and fetch the result again.";
                return Err(Code::LimitExceeded.error("other runs' changes take up all the room there is", hint));
            }
            Pack::open(&pack).persist(&Holder::pack_path(daemon, &held.run_id), true).doing("hold the changes")?;
        }
    }
    daemon.store.end_run(&mut record, logs, held.as_ref())
}

/// Makes changes to the worker's copy into changes to this workspace. Whether they still fit is for `apply` to check.
fn adopt(
    survey: &Survey,
    ChangeSet { entries, dependency, rewritten, .. }: ChangeSet,
    tree: &Path,
    result: &mut RunResult,
) -> Result<Option<Held>> {
    if !entries.iter().all(|entry| parcel::is_plain(entry.path())) || !entries.is_sorted_by(|a, b| a.path() < b.path())
    {
        return Err(Contents::damaged("its changes have paths that no run gives"));
    }
    let stored = Root::open(tree).and_then(|root| root.stat(Reply::PACK)).doing("open the result")?;
    if stored.is_some_and(|stat| !crate::files::kind(&stat).is_file()) {
        return Err(Contents::damaged("its changes are not a file"));
    }
    let (pack, mut unread) = (Pack::open(&tree.join(Reply::PACK)), stored.map_or(0, |stat| stat.st_size as u64));
    let (mut set, mut exclusions) = (ChangeSet::default(), Exclusions { dependency, ..Exclusions::default() });
    let mut blocked_paths = survey.create_blocked_matcher();
    let mut is_excluded = |path: &Path| is_git(path) || blocked_paths.matches_path(path);
    for mut file in
        rewritten.into_iter().filter(|file| parcel::is_plain(file.path.path()) && !is_excluded(file.path.path()))
    {
        let Some(stat) = survey.root.stat(file.path.path()).ok().flatten() else { continue };
        (file.original_time, file.written.applied) = (Time::modified(&stat), None);
        set.rewritten.push(file);
    }
    for mut entry in entries {
        if is_excluded(entry.path()) {
            exclusions.add(entry.path(), "it is a blocked path", is_leaf(&entry.after));
            continue;
        }
        for node in [&mut entry.before, &mut entry.after].into_iter().flatten() {
            (node.mode, node.origin) = (node.mode & 0o777, None);
            if let Content::File(blob) = &node.content {
                unread =
                    unread.checked_sub(blob.length).ok_or_else(|| Contents::damaged("its changes are cut short"))?;
                pack.copy_to(blob, io::sink()).map_err(Contents::damaged)?;
            }
        }
        // An undo puts back what this machine had.
        if let Some((before, stat)) = entry.before.as_mut().zip(survey.root.stat(entry.path.path()).ok().flatten()) {
            before.mode |= stat.st_mode & 0o7000;
            before.origin = Some((Ids { uid: stat.st_uid, gid: stat.st_gid }, Time::modified(&stat)));
        }
        (entry.renamed_from, entry.applied, entry.is_dependent) = (None, false, false);
        // A parcel has no file times, so of the worker's times only the order has a meaning.
        entry.written = entry.written.map(|written| written.in_run).or(entry.kept_time.take()).map(Into::into);
        set.entries.push(entry);
    }
    find_renames(&mut set.entries);
    set.set_exclusions(exclusions, &pack);
    result.left_out.extend(set.left_out.iter().cloned());
    result.left_out_count = result.left_out_count.saturating_add(set.left_out_count);
    result
        .notes
        .extend(set.describe_dependency(|_| true).map(|reason| format!("{reason}; applying that needs --force")));
    let offered = result.succeeded() && result.error.is_none();
    Ok((!set.entries.is_empty()).then(|| Held::of(&result.run_id, survey, offered, set)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_with_the_same_id_must_have_the_same_job_and_digest() {
        let build_record = |job_id: Option<&str>, digest: Option<&str>| {
            let mut record = RunRecord::default();
            record.result.job = job_id.map(|id| blitz_wire::JobOrigin { id: id.into(), ..Default::default() });
            record.hashes.extend(digest.map(|digest| (RESULT_DIGEST_KEY.into(), digest.into())));
            record
        };
        let received = build_record(Some("job"), Some("ab"));
        let earlier_runs = [(Some("job"), Some("ab")), (Some("job"), None), (Some("job"), Some("ac")), (None, None)];
        let matches = earlier_runs.map(|(job_id, digest)| is_same_result(&build_record(job_id, digest), &received));
        assert_eq!(matches, [true, true, false, false]);
    }
}
