//! What is stored on the broker, and under which subjects.

use std::collections::BTreeMap;

use blitz::{Code, Delivery, Error, OsText, Parcel, Result, RunRequest, RunResult, Status};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const FORMAT: u32 = 1;

/// Each is followed by a job's id, or a batch's.
pub const JOB: &str = "blitz.jobs.";
pub const RESULT: &str = "blitz.results.";
pub const BATCH: &str = "blitz.batches.";
/// The server repeats each result here, once it has stored it.
pub const DONE: &str = "blitz.done.";
/// Every worker answers a request here.
pub const WORKERS: &str = "blitz.workers";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope<T> {
    format: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<T>,
    /// The object that holds the message, if that is too large to be one.
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<String>,
}

pub fn encode(body: Option<&impl Serialize>, object: Option<String>) -> Vec<u8> {
    serde_json::to_vec(&Envelope { format: FORMAT, body, object }).expect("it is JSON data")
}

/// The inner error is the name of the object that holds it.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<std::result::Result<T, String>> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let malformed = |problem: &dyn std::fmt::Display| {
        Code::InvalidInput
            .error(format!("the message is malformed: {:.300}", problem.to_string()), "Use `blitz fleet submit`.")
    };
    let Versioned { format } = serde_json::from_slice(bytes).map_err(|error| malformed(&error))?;
    if format != FORMAT {
        let message = format!("the message is of format {format}, and this is {FORMAT}");
        return Err(Code::Unsupported.error(message, "Use one release of blitz on the whole fleet."));
    }
    let Envelope { body, object, .. } = serde_json::from_slice(bytes).map_err(|error| malformed(&error))?;
    body.map(Ok).or(object.map(Err)).ok_or_else(|| malformed(&"it has no body"))
}

pub fn hash(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A key as a batch's id, which is one part of a subject.
pub fn id_of(key: &str) -> String {
    let is_plain =
        (1..=64).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_plain { key.into() } else { hash(key) }
}

/// All that a submitter may say of a run. The rest, such as PATH or a yes, would be authority over the worker.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    /// Parcels.
    pub skill: String,
    pub workspace: Option<String>,
    pub cwd: OsText,
    pub script: Option<String>,
    args: Vec<OsText>,
    input: Option<String>,
    stdin: Option<OsText>,
    sandbox: Option<String>,
    with: Vec<String>,
    with_npm: Vec<String>,
    allow_hosts: Vec<String>,
    timeout_seconds: Option<f64>,
    memory: Option<String>,
    read_only: bool,
    merge_output: bool,
    umask: Option<u32>,
}

/// Moves the fields that a job and a request share.
macro_rules! shared {
    ($from:expr => $to:ident) => {
        shared!($from => $to: script args input stdin sandbox with with_npm allow_hosts timeout_seconds memory read_only merge_output umask)
    };
    ($from:expr => $to:ident: $($field:ident)*) => {
        $to { $($field: $from.$field,)* ..Default::default() }
    };
}

impl Job {
    /// With no parcels yet.
    pub fn of(request: RunRequest) -> Self {
        shared!(request => Job)
    }

    pub fn into_request(self, folder: OsText, reply: OsText) -> RunRequest {
        let delivery = Some(Delivery { folder, reply, skill: self.skill, workspace: self.workspace, cwd: self.cwd });
        RunRequest { delivery, ..shared!(self => RunRequest) }
    }
}

/// A job's one result.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub status: Status,
    pub exit_code: Option<i32>,
    pub error: Option<Error>,
    pub worker: Option<String>,
    pub attempts: u32,
    /// None if no daemon has seen the job.
    pub parcel: Option<Parcel>,
}

impl Outcome {
    pub fn of(RunResult { status, exit_code, error, parcel, .. }: RunResult) -> Self {
        let error = error.map(|error| Error { message: format!("{:.8000}", error.message), ..error });
        Self { status, exit_code, error, parcel, ..Self::default() }
    }

    pub fn failed(error: Error) -> Self {
        Self::of(RunResult::failed(error))
    }
}

/// What was submitted under one key. Job N of the batch B is `B.N`, unless it has a key of its own.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// Of the requests as they were written, and not of the files that they name.
    pub fingerprint: String,
    pub jobs: usize,
    pub is_one_job: bool,
    pub keyed: BTreeMap<usize, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerView {
    pub name: String,
    pub version: String,
    /// How many jobs it takes at once.
    pub capacity: usize,
    pub running: Vec<String>,
    pub finished: u64,
    pub draining: bool,
}
