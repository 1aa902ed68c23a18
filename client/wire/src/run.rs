//! Asking for a run, and what comes of it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Change, ChangesState, Code, Delivery, Error, JobOrigin, LeftOut, OsText, Parcel};

/// Where the caller stands. The daemon's own folder and variables may be stale, so each request brings these.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Context {
    /// By default `cwd`, unless that is `/` or the home folder.
    pub workspace: Option<OsText>,
    /// What relative paths start from.
    pub cwd: Option<OsText>,
    /// The caller's variables. A script sees only those that the policy passes, and none is stored.
    pub env: BTreeMap<String, OsText>,
}

impl Context {
    /// That of this process.
    pub fn current() -> Self {
        let named = |(name, value): (std::ffi::OsString, _)| Some((name.into_string().ok()?, OsText(value)));
        Self {
            workspace: None,
            cwd: std::env::current_dir().ok().map(OsText::from),
            env: std::env::vars_os().filter_map(named).collect(),
        }
    }
}

/// Give `skill` to run a script, `command` to run a command, or both to run a command with a skill's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunRequest {
    /// A name, a folder, or `NAME@VERSION`.
    pub skill: Option<OsText>,
    pub script: Option<String>,
    /// Takes the skill from the versions that this release pins.
    pub release: Option<String>,
    pub command: Vec<OsText>,
    /// `{output}` stands for the output folder.
    pub args: Vec<OsText>,
    /// See [`Context`].
    pub workspace: Option<OsText>,
    pub cwd: Option<OsText>,
    pub env: BTreeMap<String, OsText>,
    pub sandbox: Option<String>,
    pub with: Vec<String>,
    pub with_npm: Vec<String>,
    pub allow_hosts: Vec<String>,
    pub timeout_seconds: Option<f64>,
    /// Such as `512M`.
    pub memory: Option<String>,
    pub read: Vec<OsText>,
    /// JSON text, checked against the skill's schema and then given on stdin.
    pub input: Option<String>,
    /// The whole of stdin, in place of a stream.
    pub stdin: Option<OsText>,
    pub read_only: bool,
    pub keep: bool,
    pub from: Option<String>,
    /// Answers this run's questions.
    pub yes: bool,
    /// Waits for an approval, where the run would otherwise end as `needs_approval`.
    pub wait: bool,
    /// Answers with the run's id at once. Such a run waits for approval too.
    pub detach: bool,
    /// For a streamed run: puts the output in the result instead.
    pub capture: bool,
    /// Sends stderr down stdout, in the order in which both were written.
    pub merge_output: bool,
    /// Has Python flush each line, as it would for a terminal.
    pub line_buffered: bool,
    pub umask: Option<u32>,
    /// Refuses a skill that is not offered to this agent.
    pub agent: Option<String>,
    /// Whether a model makes the request, to which a skill with `disable-model-invocation` is not offered. The default
    /// is true if `agent` is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub for_model: Option<bool>,
    /// In place of `skill` and `workspace`.
    #[serde(deserialize_with = "crate::object::optional")]
    pub delivery: Option<Delivery>,
}

impl RunRequest {
    pub fn in_context(Context { workspace, cwd, env }: Context) -> Self {
        Self { workspace, cwd, env, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Exited,
    Signaled,
    TimedOut,
    OutOfMemory,
    LimitExceeded,
    Cancelled,
    NeedsApproval,
    Refused,
    #[default]
    Failed,
    /// Only of a run that has not ended.
    Running,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RunResult {
    pub run_id: String,
    pub status: Status,
    /// The script's; 124 for a timeout; 125 where blitz refused or failed; 128+N for a signal or a limit.
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// Whether `stdout` or `stderr` lacks the end of what was written.
    pub truncated: bool,
    pub sandbox: Option<String>,
    pub tier: Option<u8>,
    /// The id of the version that ran, if it was one.
    pub skill_version: Option<String>,
    /// Whether a booted sandbox was waiting.
    pub warm: bool,
    /// How many of the script's import statements it had executed.
    pub imported_ahead: usize,
    /// Whether its interpreter was a copy of one that had done so.
    pub from_image: bool,
    pub duration_ms: f64,
    pub usage: Option<Usage>,
    /// The ids of the environments that it was given.
    pub environments: Vec<String>,
    pub connections: Vec<Connection>,
    pub output_dir: Option<String>,
    pub output_files: Vec<String>,
    pub changes: Vec<Change>,
    pub changes_state: Option<ChangesState>,
    /// What the script wrote that is never applied or delivered.
    pub left_out: Vec<LeftOut>,
    /// How many such paths there are. `left_out` lists up to 100 of the workspace, and 100 of the output directory.
    pub left_out_count: usize,
    /// Variables that the skill asked for and the policy kept back.
    pub withheld_env: Vec<String>,
    pub notes: Vec<String>,
    pub approval: Option<Approval>,
    /// Where it ran, if a fleet ran it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobOrigin>,
    /// For a delivery: the parcel that has its record, what it printed, its output files and its changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parcel: Option<Parcel>,
    pub error: Option<Error>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Usage {
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
    /// The limit that ended the run: `memory`, `processes` or `disk`.
    pub limit_hit: Option<String>,
    /// Whether no cgroup was to be had, so that only sampling enforced the limits.
    pub approximate_limits: bool,
}

/// All that a script did, or tried, with one host and port.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Connection {
    pub host: String,
    /// Missing where even its name was refused.
    pub port: Option<u16>,
    pub allowed: bool,
    pub count: u64,
    /// The one last dialled.
    pub address: Option<String>,
    /// Why it was refused, or last failed.
    pub problem: Option<String>,
    /// The setting that would allow it.
    pub hint: Option<String>,
}

impl RunResult {
    /// Of a run that never began.
    pub fn failed(error: Error) -> Self {
        let mut result = Self::default();
        result.fail(error);
        result
    }

    /// Ends the run with an error, and the status and exit code that go with it.
    pub fn fail(&mut self, error: Error) {
        use Code::*;
        let (status, exit_code) = match error.code {
            TimedOut => (Status::TimedOut, 124),
            Cancelled => (Status::Cancelled, 130),
            OutOfMemory => (Status::OutOfMemory, 137),
            LimitExceeded => (Status::LimitExceeded, 137),
            NeedsApproval => (Status::NeedsApproval, 125),
            InvalidInput | InvalidSkill | InvalidSettings | TooLarge | NotFound | SkillNotFound | ScriptNotFound
            | PolicyDenied | ApprovalDenied | Unsupported | Conflict | Expired | MissingPackages | Busy => {
                (Status::Refused, 125)
            }
            _ => (Status::Failed, 125),
        };
        (self.status, self.exit_code, self.error) = (status, Some(exit_code), Some(error));
    }

    pub fn succeeded(&self) -> bool {
        self.status == Status::Exited && self.exit_code == Some(0)
    }
}

/// Questions that hold up a run. An answer counts for that content, command and workspace alone, and once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub id: String,
    /// A client's own question has no run, and repeats its `id` here.
    pub run_id: String,
    /// Whether the run is still there to go on. If not, an approval lets the same request through next time.
    pub waiting: bool,
    pub questions: Vec<Question>,
    /// What would run, and with what, as labels and values.
    pub details: Vec<(String, String)>,
}

impl Approval {
    /// For a caller that cannot wait for the answer.
    pub fn error(&self, hint: String) -> Error {
        crate::Code::NeedsApproval.error(format!("approval is needed: {}", Question::joined(&self.questions)), hint)
    }

    pub fn detail(&self, label: &str) -> Option<&str> {
        self.details.iter().find(|(each, _)| each == label).map(|(_, value)| value.as_str())
    }

    /// The skill whose review is asked for. A release or a playbook may have led to another than `named` alone would.
    pub fn unreviewed(&self, named: Option<&OsText>) -> Option<OsText> {
        let skill = self.detail("version").map(OsText::from).or(named.cloned());
        skill.filter(|_| self.questions.iter().any(|question| question.kind == "review"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Question {
    /// `review`, `tier3`, `name`, `command`, `hosts`, `install`, or a kind that a client has asked.
    pub kind: String,
    pub text: String,
}

/// A client's own question for the person, about something that it would do for a model.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AskRequest {
    pub kind: String,
    pub text: String,
    /// All that a yes would allow, as labels and values.
    pub details: Vec<(String, String)>,
}

impl Question {
    /// Their texts, as one line.
    pub fn joined(questions: &[Self]) -> String {
        Vec::from_iter(questions.iter().map(|question| question.text.as_str())).join("; ")
    }
}
