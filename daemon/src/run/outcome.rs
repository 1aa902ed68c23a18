//! Stage six: seals what the script left, records the run, and makes its result.

use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use blitz_policy::Digest;
use blitz_sandbox::messages::Ended;
use blitz_wire::{ApplyRequest, ChangesState, LeftOut, RunLogs, RunResult, Status, whole_characters};
use serde_json::json;

use super::Run;
use super::live::create_log_redactor;
use super::output::Output;
use super::stage::Staged;
use crate::changes::{CollectRequest, Held, Holder, Pack, collect};
use crate::error::{Code, Doing, Error, Result};

/// Output and changes are kept however the script ended.
pub(super) fn seal(run: &mut Run<'_>, staged: &Staged<'_>, ended: Result<Ended>) -> Result {
    let status = ended.and_then(|ended| status(run, ended));
    if let Some(view) = &staged.remains.workspace {
        run.daemon
            .holder
            .take_recovery_messages(run.daemon, &view.survey.path)
            .into_iter()
            .for_each(|message| run.note(message));
    }
    let delivered = deliver(run, staged);
    let dependency = delivered.clone().ok().flatten().or_else(|| staged.base.as_ref()?.get_dependency());
    let held = hold(run, staged, status.is_ok() && delivered.is_ok(), dependency);
    status.and(delivered).and(held)
}

fn status(run: &mut Run<'_>, ended: Ended) -> Result {
    let (status, code) = match ended {
        Ended::Exited(code) => (Status::Exited, code),
        Ended::Signaled(signal) => (Status::Signaled, 128 + signal),
        Ended::NotStarted(errno) => {
            let program =
                run.request.command.first().map_or("the script's interpreter".into(), |program| format!("`{program}`"));
            let message =
                format!("could not execute {program} in the sandbox: {}", std::io::Error::from_raw_os_error(errno));
            let hint = match &run.request.command[..] {
                [line] if line.to_string().contains(' ') => "For a shell's command line, put `sh -c` before it.",
                _ => "Install it under /usr or /opt. Programs in home folders are not shown.",
            };
            return Err(Code::ProgramNotFound.error(message, hint));
        }
    };
    (run.record.result.status, run.record.result.exit_code) = (status, Some(code));
    if code != 0 {
        std::mem::take(&mut run.if_failed).into_iter().for_each(|note| run.note(note));
    }
    Ok(())
}

/// Returns a path with data that was left out of the output directory, if there is one.
fn deliver(run: &mut Run<'_>, Staged { output, remains, limits, .. }: &Staged<'_>) -> Result<Option<LeftOut>> {
    let Some(output) = output else { return Ok(None) };
    let in_view = remains.workspace.as_ref().map(|view| &view.top).zip(output.in_view.as_deref());
    let (holder, inner) = in_view.unwrap_or((&remains.sandbox.scratch, Path::new(Output::SCRATCH)));
    let delivered = output.deliver(run.daemon, holder, inner, limits.disk)?;
    run.record.hashes.insert("output".into(), json!(Digest::of_json(&delivered.files)));
    run.delivered.clone_from(&delivered.folder);
    let dependency = delivered.exclusions.dependency.clone();
    delivered.report(&mut run.record.result);
    Ok(dependency)
}

fn hold(run: &mut Run<'_>, staged: &Staged<'_>, without_error: bool, dependency: Option<LeftOut>) -> Result {
    let Some(view) = staged.remains.workspace.as_ref().filter(|_| staged.writable) else { return Ok(()) };
    let output = staged.output.as_ref().and_then(|output| output.in_view.as_deref());
    let request = CollectRequest { view, output, max_disk: staged.limits.disk, dependency };
    let mut pack = Pack::new(run.daemon.paths.temporary.join(format!("pack-{}", run.id())));
    let (set, limit_error) = collect(request, || Holder::room(run.daemon), &mut pack)?;
    run.record.result.left_out.extend(set.left_out.iter().cloned());
    run.record.result.left_out_count += set.left_out_count;
    if !set.entries.is_empty() {
        // A job's pack goes back to its submitter, and is not kept here.
        let is_durable = run.request.delivery.is_none();
        pack.persist(&Holder::pack_path(run.daemon, run.id()), is_durable).doing("store the changes")?;
        let hash = Digest::of(serde_json::to_vec(&set.entries).unwrap_or_default());
        run.record.hashes.insert("changes".into(), json!(hash));
        let offered = without_error && limit_error.is_none() && run.record.result.succeeded();
        if let Some(reason) = set.describe_dependency(|_| !(run.request.keep && offered) && is_durable) {
            run.note(format!("{reason}; applying that needs --force"));
        }
        let held = Held::of(run.id(), &view.survey, offered, set);
        let result = &mut run.record.result;
        (result.changes, result.changes_state) = (held.set.changes(|_| true), Some(held.state()));
        run.held = Some(held);
    }
    limit_error.map_or(Ok(()), Err)
}

/// Stores the run, applies its changes if asked to, and gives the result.
pub(super) fn conclude(run: &mut Run<'_>) -> RunResult {
    run.daemon.approvals.withdraw(run.id());
    let mut logs = run.live.logs();
    let is_job = run.request.delivery.is_some();
    // The caller passed the confidential values, so its result may have them. No stored log does.
    let text = (!is_job && !run.streams_output()).then(|| {
        let mut logs = logs.clone();
        redact_logs(&mut logs, &run.secrets);
        as_text(&logs)
    });
    redact_logs(&mut logs, &[&run.secrets[..], &run.confidential].concat());
    let parcel = is_job.then(|| super::delivery::reply(run, &logs)).flatten();
    let mut result = RunResult { parcel, ..run.record.result.clone() };
    if let Some(text) = text {
        ([result.stdout, result.stderr], result.truncated) = (text, logs.truncated);
    }
    let stored = run.daemon.store.end_run(&mut run.record, &logs, run.held.as_ref());
    if stored.is_err() && run.held.is_some() {
        let _ = std::fs::remove_file(Holder::pack_path(run.daemon, run.id()));
        (result.changes, result.changes_state) = Default::default();
    }
    if let Err(error) = stored.and_then(|()| keep(run, &mut result)) {
        result.fail(error);
    }
    result
}

fn redact_logs(logs: &mut RunLogs, values: &[Vec<u8>]) {
    let redactor = create_log_redactor(values);
    for log in [&mut logs.stdout, &mut logs.stderr].into_iter().filter(|_| !values.is_empty()) {
        log.0 = OsStringExt::from_vec(redactor.redact_all(log.0.as_encoded_bytes()));
    }
}

fn keep(run: &mut Run<'_>, result: &mut RunResult) -> Result {
    if !run.request.keep || result.changes_state != Some(ChangesState::Held) {
        return Ok(());
    }
    let flagged = result.changes.iter().find_map(|change| Some((&change.path, change.flag.as_ref()?)));
    let flagged = flagged.map(|(path, flag)| format!("{path} is flagged: {flag}"));
    let dependency = run.held.as_ref().and_then(|held| held.set.describe_dependency(|_| true));
    let reasons = Vec::from_iter(flagged.into_iter().chain(dependency));
    if !reasons.is_empty() {
        run.note(format!("--keep applied nothing, because {}", reasons.join(", and ")));
        result.notes.clone_from(&run.record.result.notes);
        return Ok(());
    }
    let applied = run.daemon.holder.apply(run.daemon, run.id(), &ApplyRequest::default());
    let applied = applied.map_err(|error| Error { message: format!("the script succeeded, but {error}"), ..error })?;
    result.notes.extend(applied.notes);
    result.changes_state = Some(ChangesState::Applied);
    Ok(())
}

/// A character that the limit has cut in two is dropped.
pub fn as_text(logs: &RunLogs) -> [String; 2] {
    [&logs.stdout, &logs.stderr].map(|text| {
        let bytes = text.0.as_encoded_bytes();
        String::from_utf8_lossy(if logs.truncated { whole_characters(bytes) } else { bytes }).into()
    })
}
