//! The questions that are open, and the answers that wait for their runs.

use std::sync::Weak;
use std::time::{Duration, Instant};

use blitz_policy::Digest;
use blitz_wire::{Approval, AskRequest, Question};
use parking_lot::Mutex;
use serde_json::json;

use super::Live;
use crate::daemon::Daemon;
use crate::error::{Code, Result};

/// How long a question stays open, and an answer waits for its run.
pub(super) const PATIENCE: Duration = Duration::from_secs(3600);
const MAX_OPEN: usize = 256;

struct Open {
    approval: Approval,
    /// Of all that the answer is about.
    binding: Digest,
    answer: Option<bool>,
    since: Instant,
    waiter: Weak<Live>,
    /// What a yes approves by itself, since the job that asked has been refused.
    installs: Vec<Vec<String>>,
}

/// A daemon serves one user, so each approval is that user's.
#[derive(Default)]
pub struct Approvals(Mutex<Vec<Open>>);

impl Approvals {
    fn open(&self) -> parking_lot::MutexGuard<'_, Vec<Open>> {
        let mut open = self.0.lock();
        open.retain(|each| each.since.elapsed() < PATIENCE);
        open
    }

    /// `None` once the question has expired.
    pub(super) fn answer_to(&self, id: &str) -> Option<Option<bool>> {
        self.open().iter().find(|each| each.approval.id == id).map(|each| each.answer)
    }

    pub fn list(&self) -> Vec<Approval> {
        self.open().iter().filter(|each| each.answer.is_none()).map(|each| each.approval.clone()).collect()
    }

    /// `id` is the approval's or its run's.
    pub fn answer(&self, daemon: &Daemon, id: &str, yes: bool) -> Result<Approval> {
        let mut open = self.open();
        let found = open
            .iter_mut()
            .find(|each| each.answer.is_none() && (each.approval.id == id || each.approval.run_id == id));
        let found = found.ok_or_else(|| {
            Code::NotFound.error(format!("no approval `{id}` is open"), "`blitz approvals list` shows those that are.")
        })?;
        record(daemon, &found.approval, found.binding, yes, "user")?;
        found.installs.iter().filter(|_| yes).try_for_each(|list| daemon.store.approve_install(list))?;
        found.answer = Some(yes);
        found.waiter.upgrade().iter().for_each(|live| live.wake());
        Ok(found.approval.clone())
    }

    /// Uses up a yes that was given to this run, or to an earlier one just like it that did not wait.
    pub(super) fn take_yes(&self, binding: Digest, run_id: &str) -> bool {
        let mut open = self.open();
        let fits = |each: &Open| {
            each.binding == binding
                && each.answer == Some(true)
                && (!each.approval.waiting || each.approval.run_id == run_id)
        };
        open.iter().position(fits).map(|index| open.remove(index)).is_some()
    }

    /// Uses up a yes to a client's own question, or else gives the approval that is open for it.
    pub fn ask_for_client(&self, request: AskRequest) -> Result<Option<Approval>> {
        let binding = Digest::of_json(&request);
        if self.take_yes(binding, "") {
            return Ok(None);
        }
        let AskRequest { kind, text, details } = request;
        let questions = vec![Question { kind, text }];
        let mut approval = Approval { id: String::new(), run_id: String::new(), waiting: false, questions, details };
        self.ask(&mut approval, binding, Weak::new(), Vec::new()).map(|()| Some(approval))
    }

    /// Opens `approval`, and fills in its `id` and `run_id` where they are empty.
    ///
    /// An assigned id is random, so no request can be crafted to get the id of another question, and it differs from
    /// every open one. It stays the same only while the same `binding` is unanswered.
    pub(super) fn ask(
        &self,
        approval: &mut Approval,
        binding: Digest,
        waiter: Weak<Live>,
        installs: Vec<Vec<String>>,
    ) -> Result {
        let mut open = self.open();
        let is_superseded = |each: &mut Open| match each.approval.waiting {
            true => each.approval.run_id == approval.run_id,
            false => each.binding == binding,
        };
        let superseded = Vec::from_iter(open.extract_if(.., is_superseded));
        if open.len() >= MAX_OPEN {
            let oldest = open.iter().position(|each| !each.approval.waiting);
            open.remove(oldest.ok_or_else(|| {
                Code::TooLarge.error("too many runs wait for approval", "Answer some: `blitz approvals list`.")
            })?);
        }
        if approval.id.is_empty() {
            let repeated = superseded.into_iter().find(|each| each.binding == binding && each.answer.is_none());
            approval.id = repeated.map_or_else(|| allocate_id(&open), |each| each.approval.id);
        }
        if approval.run_id.is_empty() {
            approval.run_id = approval.id.clone();
        }
        open.push(Open { approval: approval.clone(), binding, answer: None, since: Instant::now(), waiter, installs });
        Ok(())
    }

    /// Withdraws whatever a run that has ended was waiting for.
    pub(super) fn withdraw(&self, run_id: &str) {
        self.0.lock().retain(|each| !(each.approval.waiting && each.approval.run_id == run_id));
    }
}

fn allocate_id(open: &[Open]) -> String {
    loop {
        let id = crate::files::new_id();
        if !open.iter().any(|each| each.approval.id == id || each.approval.run_id == id) {
            return id;
        }
    }
}

pub(super) fn record(daemon: &Daemon, approval: &Approval, binding: Digest, yes: bool, by: &str) -> Result {
    let questions: Vec<&str> = approval.questions.iter().map(|question| question.kind.as_str()).collect();
    daemon.store.audit(
        "approval",
        Some(approval.run_id.as_str()).filter(|run_id| *run_id != approval.id),
        &json!({"approved": yes, "by": by, "questions": questions, "binding": binding}),
    )
}
