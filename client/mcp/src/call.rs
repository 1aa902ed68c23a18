//! One call of a tool. A tool that needs the person stops with a question, and is started again after a yes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use blitz::{Approval, AskRequest, Code, Error};
use parking_lot::Mutex;
use rmcp::RoleServer;
use rmcp::model::*;
use rmcp::service::RequestContext;
use serde_json::{Value, json};

use crate::person::{self, Reach, Verdict};
use crate::{Answer, Server, tools};

const TICK: Duration = Duration::from_secs(1);
const MAX_UNFINISHED: usize = 256;

pub enum Stop {
    Failed(Error),
    Ask(Box<Question>),
}

pub struct Question {
    pub approval: Approval,
    /// More for the person to read, such as a patch.
    pub preview: String,
    /// The skill that can be trusted along with the yes.
    pub unreviewed: Option<String>,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub type Outcome<T = CallToolResult> = Result<T, Stop>;

/// What a call has been told so far.
#[derive(Default)]
struct Memory {
    granted: Vec<Value>,
    /// A skill and its content hash. Trusting it before the run would void the yes, which was to other questions.
    to_trust: Option<(String, String)>,
    open: Option<Box<Question>>,
}

/// The calls that have ended in a question, by all that their next try repeats.
#[derive(Default)]
pub struct Unfinished(Mutex<HashMap<String, Memory>>);

pub struct Call<'a> {
    pub server: &'a Server,
    host: &'a RequestContext<RoleServer>,
    memory: Mutex<Memory>,
    steps: AtomicU32,
}

pub async fn serve(
    server: &Server,
    request: CallToolRequestParams,
    host: &RequestContext<RoleServer>,
) -> Answer<CallToolResponse> {
    if !tools::NAMES.contains(&&*request.name) {
        return Err(ErrorData::invalid_params(format!("there is no tool `{}`", request.name), None));
    }
    let memory = server.unfinished.0.lock().remove(&key(&request, request.request_state.as_deref()));
    let call = Call { server, host, memory: memory.unwrap_or_default().into(), steps: 0.into() };
    let (began, mut ticks) = (Instant::now(), tokio::time::interval_at((Instant::now() + TICK).into(), TICK));
    let mut work = std::pin::pin!(call.carry_out(&request));
    loop {
        tokio::select! {
            done = &mut work => return Ok(done.unwrap_or_else(|error| refusal(&error, json!({})).into())),
            // Dropping the work cancels its run.
            () = host.ct.cancelled() => return Err(ErrorData::internal_error("the call was cancelled", None)),
            _ = ticks.tick() => call.progress(format!("{} s", began.elapsed().as_secs())).await,
        }
    }
}

fn key(request: &CallToolRequestParams, state: Option<&str>) -> String {
    json!([request.name, request.arguments, state]).to_string()
}

impl Call<'_> {
    async fn carry_out(&self, request: &CallToolRequestParams) -> blitz::Result<CallToolResponse> {
        let open = self.memory.lock().open.take();
        let mut answered = open.zip(request.input_responses.as_ref().map(person::verdict_in));
        loop {
            if let Some((question, verdict)) = answered.take()
                && !self.settle(&question, verdict).await?
            {
                return Ok(self.leave_open(request, &question, verdict));
            }
            let question = match tools::call(self, &request.name, request.arguments.clone().unwrap_or_default()).await {
                Ok(result) => return self.trust().await.map(|()| result.into()),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Ask(question)) => question,
            };
            match Reach::of(self.host) {
                Reach::None => return Ok(self.leave_open(request, &question, Verdict::Undecided)),
                Reach::ByRequest => {
                    let verdict = person::ask(self.host, &question).await;
                    answered = Some((question, verdict));
                }
                Reach::ByResult => {
                    let (state, asking) = (question.approval.id.clone(), person::as_result(&question));
                    self.memory.lock().open = Some(question);
                    self.remember(key(request, Some(&state)));
                    return Ok(InputRequiredResult::new(Some(asking), Some(state)).into());
                }
            }
        }
    }

    /// Tells the daemon. False if the person has not decided.
    async fn settle(&self, Question { approval, unreviewed, .. }: &Question, verdict: Verdict) -> blitz::Result<bool> {
        if matches!(verdict, Verdict::Undecided | Verdict::Declined) {
            return Ok(false);
        }
        match self.server.client.answer(&approval.id, verdict != Verdict::No).await {
            // It was answered from elsewhere meanwhile.
            Err(error) if error.code == Code::NotFound => {}
            answered => drop(answered?),
        }
        if verdict == Verdict::No {
            return Err(Code::ApprovalDenied.error("the person said no", "Ask them what they want instead."));
        }
        let hash = approval.detail("content").filter(|_| verdict == Verdict::Trust);
        self.memory.lock().to_trust = unreviewed.clone().zip(hash.map(String::from));
        Ok(true)
    }

    async fn trust(&self) -> blitz::Result<()> {
        let Some((skill, hash)) = self.memory.lock().to_trust.take() else { return Ok(()) };
        let request =
            blitz::SkillRequest { reviewed: Some(vec![hash]), ..self.server.build_request(Some(&skill), false) };
        // The run has happened. If the skill has changed since, the next one asks again.
        let _ = self.server.client.trust_skill(&request).await;
        Ok(())
    }

    fn remember(&self, key: String) {
        let mut all = self.server.unfinished.0.lock();
        if all.len() >= MAX_UNFINISHED {
            all.clear();
        }
        all.insert(key, std::mem::take(&mut self.memory.lock()));
    }

    fn leave_open(
        &self,
        request: &CallToolRequestParams,
        Question { approval, .. }: &Question,
        verdict: Verdict,
    ) -> CallToolResponse {
        self.remember(key(request, None));
        let cause =
            if verdict == Verdict::Declined { "The host declined the form, and may not have shown it. " } else { "" };
        let hint = format!("{cause}The person can run `blitz approvals approve {}` in a terminal.", approval.id);
        refusal(&approval.error(hint), json!({"status": "needs_approval", "approval": approval})).into()
    }

    /// Passes once the person has said yes to this very question.
    pub async fn confirm(&self, question: AskRequest) -> Outcome<()> {
        let asked = json!(question);
        if !self.memory.lock().granted.contains(&asked) {
            if let Some(approval) = self.server.client.ask_person(&question).await? {
                return Err(Stop::Ask(Box::new(Question { approval, preview: String::new(), unreviewed: None })));
            }
            self.memory.lock().granted.push(asked);
        }
        Ok(())
    }

    /// Only if the host has asked for it.
    pub async fn progress(&self, message: String) {
        if let Some(token) = self.host.meta.get_progress_token() {
            let step = self.steps.fetch_add(1, Ordering::Relaxed) + 1;
            let note = ProgressNotificationParam::new(token, step.into()).with_message(blitz::visible(&message));
            let _ = self.host.peer.notify_progress(note).await;
        }
    }
}

fn refusal(error: &Error, mut more: Value) -> CallToolResult {
    (more["error"], more["next"]) = (json!(crate::fit::error(error)), json!([next_step(error.code)]));
    CallToolResult::structured_error(more)
}

/// An error's own hint is written for a person at a terminal.
pub fn next_step(code: Code) -> &'static str {
    use Code::*;
    match code {
        NeedsApproval => "You cannot approve this. Give the person the hint, and repeat this very call once they have.",
        ApprovalDenied => "Do not try again, or by another way, unless the person asks for that.",
        SkillNotFound => "list_or_search_skills and list_skill_versions show what there is.",
        ScriptNotFound => "activate_skill lists the skill's scripts.",
        MissingPackages => "Repeat the call with those in `packages` or `npm_packages`. The person will be asked.",
        TimedOut => "Give a longer `timeout_seconds`, or do less in one run.",
        OutOfMemory | LimitExceeded | TooLarge => "Do less at a time, or give the person the hint.",
        InvalidInput | NotFound | ProgramNotFound => "Correct the call.",
        Conflict | Expired => "Look at how things stand now. For changes, run the script again.",
        GateFailed => "read_run_output shows what a case printed. Correct the skill, and cut a new version.",
        Busy | DaemonUnavailable => "Try again in a moment.",
        _ => "Only the person can change this. Give them the message and the hint.",
    }
}
