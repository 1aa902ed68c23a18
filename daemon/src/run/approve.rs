//! Stage two: gets a person's answer to whatever the grant leaves open. Waiting holds no sandbox.

use std::sync::{Arc, Weak};
use std::time::Duration;

use blitz_policy::{Concern, Digest};
use blitz_wire::frame::Kind;
use blitz_wire::{Approval, OsText, Question, Status};
use serde_json::json;

use super::Run;
use super::approvals::record;
use super::judge::Judged;
use crate::error::{Code, Error, Result};
use crate::paths::shown;
use crate::skills::{Loaded, describe};

/// A run that nothing holds up any more.
pub(super) struct Approved(pub Judged);

/// `None` after a wait that ended with a yes, which the next try then uses.
pub(super) fn approve(run: &mut Run<'_>, judged: Judged) -> Result<Option<Approved>> {
    let (daemon, request) = (run.daemon, &run.request);
    let mut questions: Vec<Question> =
        judged.grant.concerns.iter().map(|concern| question(*concern, &judged)).collect();
    let installs = judged.needs.installs(daemon, &judged.grant.packages)?;
    questions.extend(
        installs
            .iter()
            .map(|list| Question { kind: "install".into(), text: format!("it would install {}", list.join(", ")) }),
    );
    if questions.is_empty() {
        return Ok(Some(Approved(judged)));
    }
    if request.delivery.is_some() {
        return Err(refuse_job(run, &judged, questions, installs)?);
    }
    let mut approval = Approval {
        id: String::new(),
        run_id: run.id().into(),
        waiting: request.wait || request.detach,
        questions,
        details: details(run, &judged),
    };
    let binding = compute_binding(run, &judged, &approval);
    if request.yes {
        record(daemon, &approval, binding, true, "--yes")?;
    }
    if request.yes || daemon.approvals.take_yes(binding, run.id()) {
        installs.iter().try_for_each(|list| daemon.store.approve_install(list))?;
        return Ok(Some(Approved(judged)));
    }
    // An eval case's workspace is new each time, so no answer could fit a later one.
    if run.given.is_none() {
        daemon.approvals.ask(&mut approval, binding, Arc::downgrade(&run.live), Vec::new())?;
    }
    if !approval.waiting {
        let for_good = match (
            &version(&judged.skill).map(OsText::from).or(request.skill.clone()),
            judged.grant.concerns.contains(&Concern::Review),
        ) {
            (Some(skill), true) => format!(" `blitz skills trust {}` remembers a review.", quoted(skill)),
            _ => String::new(),
        };
        let place = if request.args.iter().any(|word| word.0 == "--yes") { " before `--`" } else { "" };
        let hint =
            format!("Pass --yes{place}, or run `blitz approvals approve {}` and try again.{for_good}", approval.id);
        let error = approval.error(hint);
        run.record.result.approval = Some(approval);
        return Err(error);
    }
    run.enter("waiting", Status::NeedsApproval)?;
    run.peer.send(Kind::Approval, &serde_json::to_vec(&approval).unwrap_or_default());
    if run.request.detach {
        run.peer.answer(&blitz_wire::RunResult { approval: Some(approval.clone()), ..run.record.result.clone() });
    }
    await_answer(run, &approval.id).map(|()| None)
}

/// The digest of what `approval` shows, and of the exact bytes of every value that it abbreviates or leaves out.
fn compute_binding(run: &Run<'_>, Judged { caller, reads, grant, .. }: &Judged, approval: &Approval) -> Digest {
    let request = &run.request;
    Digest::of_json(&json!({
        "questions": approval.questions,
        "details": approval.details,
        "command": request.command,
        "args": request.args,
        "input": request.input,
        "stdin": request.stdin,
        "cwd": request.cwd,
        "workspace": caller.workspace.as_ref().map(OsText::from),
        "reads": Vec::from_iter(reads.iter().map(|read| [&read.source, &read.target].map(OsText::from))),
        "packages": [&request.with, &request.with_npm],
        "variables": Vec::from_iter(grant.passed.iter().map(|name| caller.env.get(name))),
        "memory": grant.limits.memory,
        "sandboxes": grant.sandboxes,
    }))
}

/// Nobody is there to answer for a fleet's job. Only an install can be approved, for the jobs that come later.
fn refuse_job(run: &Run<'_>, judged: &Judged, questions: Vec<Question>, installs: Vec<Vec<String>>) -> Result<Error> {
    let asked = Question::joined(&questions);
    let hash = judged
        .skill
        .as_ref()
        .and_then(|loaded| loaded.skill.hashes().next())
        .map(|hash| hash.to_string())
        .unwrap_or_default();
    let hint = match judged.grant.concerns.first() {
        Some(Concern::Review | Concern::BorrowedName) => {
            format!("On the workers, add \"{hash}\" to `trusted_hashes`, or its signer to `trusted_signers`.")
        }
        Some(Concern::Hosts) => "On the workers, give the skill its hosts under [skills.grants].".into(),
        Some(Concern::EveryRun | Concern::Command) => "Run it here, with `blitz run`.".into(),
        None => {
            // The whole digest is an id that every worker shares, and that no other list of packages has.
            let binding = Digest::of_json(&installs);
            let (id, details) = (binding.to_string(), details(run, judged));
            let mut approval = Approval { id, run_id: run.id().into(), waiting: false, questions, details };
            run.daemon.approvals.ask(&mut approval, binding, Weak::new(), installs)?;
            format!("On the worker, run `blitz approvals approve {}`, and submit the job again.", approval.id)
        }
    };
    Ok(Code::PolicyDenied.error(format!("a worker runs nothing that needs approval: {asked}"), hint))
}

fn await_answer(run: &mut Run<'_>, id: &str) -> Result {
    loop {
        match run.daemon.approvals.answer_to(id) {
            Some(Some(true)) => return Ok(()),
            Some(Some(false)) => {
                return Err(Code::ApprovalDenied.error("the run was not approved", "Run it again to be asked again."));
            }
            None => return Err(Code::NeedsApproval.error("nobody answered within an hour", "Run it again.")),
            Some(None) => {}
        }
        run.pause(Duration::from_secs(60))?;
    }
}

fn question(concern: Concern, judged: &Judged) -> Question {
    let name = judged.skill.as_ref().map_or("this command", |loaded| loaded.skill.name());
    let (kind, text) = match concern {
        Concern::Review => ("review", format!("{name} is new or has changed, and has not been reviewed")),
        Concern::EveryRun => ("tier3", format!("{name} is tier 3, which is asked about every time")),
        Concern::BorrowedName => {
            ("name", format!("your settings give a skill named {name} more rights, and may mean another one"))
        }
        Concern::Command => ("command", format!("the command would get the hosts, secrets or variables of {name}")),
        Concern::Hosts => ("hosts", format!("it asks for the network: {}", judged.grant.network)),
    };
    Question { kind: kind.into(), text }
}

fn version(skill: &Option<Arc<Loaded>>) -> Option<String> {
    Some(skill.as_ref()?.version.as_ref()?.record.to_string())
}

fn details(run: &Run<'_>, Judged { caller, skill, script, reads, grant, .. }: &Judged) -> Vec<(String, String)> {
    let words =
        |words: &[OsText]| Some(words.iter().map(quoted).collect::<Vec<_>>().join(" ")).filter(|text| !text.is_empty());
    let request = &run.request;
    let lines = [
        ("skill", skill.as_ref().map(|loaded| format!("{} in {}", loaded.skill.name(), shown(&loaded.files.path)))),
        ("version", version(skill)),
        ("content", skill.as_ref().map(|loaded| loaded.skill.content_hash.to_string())),
        ("script", script.as_ref().map(|script| format!("{} ({})", script.name, describe::source(script)))),
        ("command", words(&request.command)),
        ("arguments", words(&request.args)),
        ("input", request.input.clone()),
        ("stdin", request.stdin.as_ref().filter(|text| !text.0.is_empty()).map(start_of)),
        ("starts from", request.from.as_ref().map(|run| format!("the changes of run {run}"))),
        ("workspace", caller.workspace.as_ref().map(shown)),
        ("also reads", words(&reads.iter().map(|read| OsText::from(&read.source)).collect::<Vec<_>>())),
        ("changes", request.keep.then(|| "applied at once (--keep)".into())),
    ];
    let own = lines.into_iter().filter_map(|(label, value)| Some((label.to_owned(), value?)));
    own.chain(describe::decisions(grant, skill.as_deref(), script.as_ref())).collect()
}

fn start_of(text: &OsText) -> String {
    format!("{} bytes: {:.2000}", text.0.len(), text.to_string())
}

/// As a shell would need it, so that where one word ends is plain to see.
pub fn quoted(word: &OsText) -> String {
    let text = word.to_string();
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_./=:,@%+".contains(c));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
