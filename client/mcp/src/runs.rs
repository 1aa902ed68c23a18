//! Running scripts and commands, and reading what they leave.

use std::fs::File;
use std::io::Cursor;
use std::path::Path;

use blitz::{AskRequest, ChangesState, Code, Event, RunRequest, RunResult};
use rmcp::model::CallToolResult;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{Call, Outcome, Question, Stop, next_step};
use crate::fit;

/// How much of stdout and of stderr a result has.
const STREAM_BYTES: [usize; 2] = [16_000, 6_000];
const MAX_IMAGES: usize = 3;
const MAX_ATTACHED_BYTES: u64 = 1 << 20;

/// Declares a tool's own arguments, followed by those that every run has. Flattening would let unknown ones through.
macro_rules! run_arguments {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// The whole of its standard input.
            stdin: Option<String>,
            /// Start from the held changes of this run.
            from_run: Option<String>,
            /// More Python packages. The person is asked.
            #[serde(default)]
            packages: Vec<String>,
            /// More npm packages. The person is asked.
            #[serde(default)]
            npm_packages: Vec<String>,
            /// Hosts to reach, as HOST or HOST:PORT. The person is asked.
            #[serde(default)]
            allow_hosts: Vec<String>,
            /// Paths outside the workspace to show, read-only. The person is asked.
            #[serde(default)]
            read: Vec<String>,
            /// Take the skill from the versions that this release pins.
            release: Option<String>,
            timeout_seconds: Option<f64>,
        }

        impl $name {
            fn request(&self, call: &Call<'_>) -> RunRequest {
                RunRequest {
                    stdin: self.stdin.as_ref().map(Into::into),
                    from: self.from_run.clone(),
                    with: self.packages.clone(),
                    with_npm: self.npm_packages.clone(),
                    allow_hosts: self.allow_hosts.clone(),
                    read: self.read.iter().map(Into::into).collect(),
                    release: self.release.clone(),
                    timeout_seconds: self.timeout_seconds,
                    agent: call.server.agent.clone(),
                    for_model: Some(true),
                    capture: true,
                    ..RunRequest::in_context(call.server.context.clone())
                }
            }
        }
    };
}

run_arguments!(Script {
    /// A name, or NAME@VERSION.
    skill: String,
    /// A script's name, or its path within the skill. It may be left out where there is one.
    script: Option<String>,
    /// Paths are relative to the workspace, and {output} stands for the output folder.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    args: Vec<Value>,
    /// For a skill with an input schema.
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    input: Option<Value>,
});

run_arguments!(Command {
    #[schemars(with = "String")]
    command: Line,
    skill: Option<String>,
});

#[derive(Deserialize)]
#[serde(untagged, expecting = "`command` is a string")]
enum Line {
    Shell(String),
    Words(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Printed {
    run_id: String,
    #[serde(default)]
    stream: Stream,
    /// In bytes.
    #[serde(default)]
    offset: u64,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Stream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OutputFile {
    run_id: String,
    /// As in the run's `output_files`.
    path: String,
    /// A page's `next_offset`.
    #[serde(default)]
    offset: u64,
}

/// A string as it is, and anything else as JSON.
fn spelled(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub async fn script(call: &Call<'_>, arguments: Script) -> Outcome {
    let (request, Script { skill, script, args, input, .. }) = (arguments.request(call), arguments);
    let args = args.iter().map(|word| spelled(word).into()).collect();
    run(call, RunRequest { skill: Some(skill.into()), script, args, input: input.as_ref().map(spelled), ..request })
        .await
}

pub async fn command(call: &Call<'_>, arguments: Command) -> Outcome {
    let request = arguments.request(call);
    let words = match arguments.command {
        Line::Shell(line) => vec!["bash".into(), "-c".into(), line],
        Line::Words(words) => words,
    };
    let command = words.into_iter().map(Into::into).collect();
    run(call, RunRequest { skill: arguments.skill.map(Into::into), command, ..request }).await
}

/// Every field of `request` that the model can set, so that an answer applies to no other request.
fn describe_request(request: &RunRequest) -> Vec<(String, String)> {
    let (fields, defaults) = (json!(request), json!(RunRequest::default()));
    let is_relevant = |(name, value): &(&String, &Value)| {
        **value != defaults[name] && !["env", "capture", "for_model"].contains(&name.as_str())
    };
    fields
        .as_object()
        .into_iter()
        .flatten()
        .filter(is_relevant)
        .map(|(name, value)| (name.clone(), spelled(value)))
        .collect()
}

async fn run(call: &Call<'_>, mut request: RunRequest) -> Outcome {
    if !request.read.is_empty() {
        let (kind, text) = ("read".into(), "a script, and so the agent, would read outside the workspace".into());
        let real = |path: &blitz::OsText| path.path().canonicalize().map_or(path.clone(), Into::into);
        request.read = request.read.iter().flat_map(|path| [path.clone(), real(path)]).collect();
        request.read.dedup();
        call.confirm(AskRequest { kind, text, details: describe_request(&request) }).await?;
    }
    if let Some(skill) = request.skill.as_ref().filter(|skill| call.server.is_invoked_by_person(&skill.to_string())) {
        // A session outlasts the task for which the person invoked the skill, so each run is confirmed.
        let text = format!("the agent would run {skill}, which has `disable-model-invocation`");
        call.confirm(AskRequest { kind: "invocation".into(), text, details: describe_request(&request) }).await?;
        request.for_model = Some(false);
    }
    if request.input.is_none() {
        request.stdin.get_or_insert_default();
    }
    let mut stream = call.server.client.stream(&request).await?;
    let result = loop {
        match stream.next_event().await? {
            Event::Note(line) | Event::Progress(line) => call.progress(line).await,
            Event::Started(id) => call.progress(format!("run {id} has started")).await,
            Event::Result(result) => break *result,
            _ => {}
        }
    };
    if let Some(approval) = result.approval {
        let unreviewed = approval.unreviewed(request.skill.as_ref()).map(|skill| skill.to_string());
        return Err(Stop::Ask(Box::new(Question { approval, preview: String::new(), unreviewed })));
    }
    Ok(present(result))
}

fn present(mut result: RunResult) -> CallToolResult {
    let mut next = Vec::from_iter(result.error.as_ref().map(|error| next_step(error.code)));
    if result.changes_state == Some(ChangesState::Held) {
        next.push("The workspace has not changed yet: use show_diff and apply_changes, or go on with `from_run`.");
    }
    if result.connections.iter().any(|connection| !connection.allowed) {
        next.push("A host was refused. If it is needed, repeat the call with it in `allow_hosts`.");
    }
    if result.truncated {
        next.push("It printed more than is kept, and the end is lost. Have it write to $SKILL_OUTPUT instead.");
    }
    for ((name, text), most) in
        [("stdout", &mut result.stdout), ("stderr", &mut result.stderr)].into_iter().zip(STREAM_BYTES)
    {
        result.truncated |= text.len() > most;
        *text = fit::middle_cut(text, most, |at| format!("; read_run_output has them, in `{name}` from offset {at}"));
    }
    let files = result.output_files.iter().take(fit::MAX_LISTED).filter_map(|path| open(&result, path).ok());
    let images =
        Vec::from_iter(files.filter_map(|mut file| fit::image(&mut file, MAX_ATTACHED_BYTES)).take(MAX_IMAGES));
    result.error = result.error.as_ref().map(fit::error);
    let mut value = fit::shorten_lists(&result);
    value["next"] = json!(next);
    if let Some(fields) = value.as_object_mut() {
        let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
        let always = ["exit_code", "output_dir", "output_files", "changes", "error"];
        let never = ["usage", "imported_ahead", "from_image", "environments"];
        fields.retain(|name, value| always.contains(&&**name) || !(is_empty(value) || never.contains(&&**name)));
    }
    let succeeded = result.succeeded() && result.error.is_none();
    let mut answer =
        if succeeded { CallToolResult::structured(value) } else { CallToolResult::structured_error(value) };
    answer.content.extend(images);
    answer
}

/// Nothing outside the output folder, whatever has been put in its place since.
fn open(run: &RunResult, path: &str) -> blitz::Result<File> {
    let missing = |why: &dyn std::fmt::Display| {
        Code::NotFound
            .error(format!("run {} has no output file `{path}`: {why}", run.run_id), "See its `output_files`.")
    };
    let folder = run.output_dir.as_deref().ok_or_else(|| missing(&"it has left none"))?;
    let inner = Path::new(path).strip_prefix(folder).unwrap_or(path.as_ref());
    let opened = openat2(CWD, folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .and_then(|folder| {
            openat2(folder, inner, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::BENEATH)
        });
    let file = File::from(opened.map_err(|error| missing(&error))?);
    if file.metadata().is_ok_and(|found| found.is_file()) { Ok(file) } else { Err(missing(&"it is not a file")) }
}

pub async fn read_file(call: &Call<'_>, OutputFile { run_id, path, offset }: OutputFile) -> Outcome {
    Ok(fit::file(open(&call.server.client.run_record(&run_id).await?.result, &path)?, offset)?)
}

pub async fn read_printed(call: &Call<'_>, Printed { run_id, stream, offset }: Printed) -> Outcome {
    let logs = call.server.client.logs(&run_id).await?;
    let bytes = if matches!(stream, Stream::Stdout) { logs.stdout } else { logs.stderr };
    // The offsets in a result count its text.
    Ok(CallToolResult::structured(fit::page(Cursor::new(bytes.0.to_string_lossy().as_bytes()), offset)?))
}
