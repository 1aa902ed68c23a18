//! The gates of a promotion: the policy allows it, and its eval cases pass in the sandbox.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use blitz_policy::evals::{self, Case, Expected};
use blitz_policy::skill::Language;
use blitz_policy::version::{Used, Verified};
use blitz_policy::{Ask, Options, Subject, judge, judge_content};
use blitz_wire::{
    ApplyRequest, CaseResult, Context, Evidence, OsText, RunLogs, RunRequest, RunResult, Status, Version,
    VersionRequest, VersionStatus,
};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result, refused};
use crate::files::{Doomed, Root, new_id, read_limited};
use crate::run::{self, Given, Peer};
use crate::skills::{Loaded, Unblocked, review};

const MAX_COMPARED_BYTES: u64 = 32 << 20;
/// The least disk space of a file or a directory.
const BLOCK_BYTES: u64 = 4096;
const MAX_KEPT_BYTES: usize = 16 << 10;

/// A version that fails keeps the status that it had.
pub fn promote(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Version> {
    let record = super::find(daemon, caller, &super::name_in(request)?).and_then(super::unless_retired)?;
    let (loaded, gates) = (daemon.versions.load(daemon, &record)?, Gates { daemon, caller, request });
    let evidence = match loaded.version.as_ref().and_then(|version| version.playbook.as_ref()) {
        Some(playbook) => gates.of_playbook(playbook)?,
        None => {
            gates.check_policy(&loaded, None)?;
            let cases = evals::of_skill(&Unblocked(&loaded, &caller.policy.blocked)).map_err(refused)?;
            gates.run(cases.iter().map(|case| (loaded.clone(), case.script.clone(), case)).collect())?
        }
    };
    daemon.store.write(|db| {
        db.add_evidence(&record, &evidence)?;
        if evidence.passed { db.set_status(&record, VersionStatus::Eligible) } else { Ok(()) }
    })?;
    check_passed(&record.to_string(), &evidence)?;
    super::view(daemon, caller, &super::check_in_service(daemon, caller, record.id)?)
}

pub(super) fn check_passed(what: &str, evidence: &Evidence) -> Result {
    let failed = evidence.cases.iter().filter(|case| !case.problems.is_empty());
    let lines =
        Vec::from_iter(failed.map(|case| format!("{} (run {}): {}", case.name, case.run_id, case.problems.join("; "))));
    if lines.is_empty() {
        return Ok(());
    }
    let message =
        format!("{what} failed {} of {} eval cases:\n{}", lines.len(), evidence.cases.len(), lines.join("\n"));
    Err(Code::GateFailed.error(message, "`blitz runs logs RUN` shows what a case printed."))
}

pub(super) struct Gates<'a> {
    pub daemon: &'a Daemon,
    pub caller: &'a Caller,
    pub request: &'a VersionRequest,
}

impl Gates<'_> {
    pub fn of_playbook(&self, playbook: &Verified) -> Result<Evidence> {
        let load = |used: &Used| {
            self.daemon.versions.load(self.daemon, &super::check_in_service(self.daemon, self.caller, used.version)?)
        };
        playbook.scripts.iter().try_for_each(|used| self.check_policy(&*load(used)?, Some(&used.script)))?;
        let cases = playbook.cases.iter().map(|case| {
            let used = Used::find(&playbook.scripts, case.script.as_deref()).map_err(refused)?;
            Ok((load(used)?, Some(used.script.clone()), case))
        });
        self.run(cases.collect::<Result<_>>()?)
    }

    /// For one script, or else for all but those that are for Windows.
    fn check_policy(&self, loaded: &Loaded, only: Option<&str>) -> Result {
        let (policy, skill, standing) =
            (&self.caller.policy, &loaded.skill, &review::standing(self.daemon, self.caller, loaded)?);
        judge_content(policy, skill, standing).map_err(refused)?;
        let scripts = only.map_or_else(
            || Ok(skill.scripts.clone()),
            |name| skill.script(Some(name), &loaded.files).map(|script| vec![script]),
        );
        let options = &Options::default();
        let judge = |script| {
            judge(policy, &Ask { skill: Some(skill), subject: Subject::Script(script), options, standing }).map(drop)
        };
        scripts
            .map_err(refused)?
            .iter()
            .filter(|script| script.language != Language::Cmd)
            .try_for_each(judge)
            .map_err(refused)
    }

    fn run(&self, cases: Vec<(Arc<Loaded>, Option<String>, &Case)>) -> Result<Evidence> {
        let cases: Vec<CaseResult> = cases
            .into_iter()
            .map(|(loaded, script, case)| self.try_case(loaded, script, case))
            .collect::<Result<_>>()?;
        let passed = cases.iter().all(|case| case.problems.is_empty());
        Ok(Evidence {
            time: crate::store::timestamp(),
            passed,
            policy_hash: self.caller.policy.hash.to_string(),
            cases,
        })
    }

    fn try_case(&self, loaded: Arc<Loaded>, script: Option<String>, case: &Case) -> Result<CaseResult> {
        let Self { daemon, caller, .. } = *self;
        let files = Unblocked(&loaded, &caller.policy.blocked);
        let bytes = |content: &evals::Content| {
            content
                .bytes(&files)
                .map_err(|problem| Code::InvalidSkill.error(format!("{}: {problem}", case.name), "Correct its `from`."))
        };
        // Nothing in $BLITZ_HOME can be a workspace.
        let folder = Doomed(
            std::env::temp_dir()
                .canonicalize()
                .doing("find the temporary folder")?
                .join(format!("blitz-eval-{}", new_id())),
        );
        let made = std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700).create(&folder.0);
        let workspace =
            made.and_then(|()| Root::open(&folder.0)?.make_folders("work", 0o755)).doing("make a workspace")?;
        let (mut written_bytes, max_disk) = (0, caller.policy.limits.disk);
        for (path, content) in &case.files {
            let (path, content) = (crate::paths::lexical(path.as_ref()), bytes(content)?);
            // These are written before the skill has been reviewed, and one file can be named any number of times.
            written_bytes += content.len() as u64 + BLOCK_BYTES * path.components().count() as u64;
            if written_bytes > max_disk.0 {
                let message = format!("the `files` of {} exceed `max_disk` ({max_disk})", case.name);
                return Err(Code::TooLarge.error(message, "Give the case fewer files, or raise `max_disk`."));
            }
            let parent = workspace.make_folders(path.parent().unwrap_or(Path::new("")), 0o755);
            parent.and_then(|_| workspace.write(&path, 0o644, &content)).doing(format_args!(
                "write {} for {}",
                path.display(),
                case.name
            ))?;
        }
        let context =
            Context { workspace: caller.workspace.as_ref().map(Into::into), cwd: None, env: caller.env.clone() };
        let request = RunRequest {
            skill: loaded.version.as_ref().map(|version| version.record.to_string().into()),
            script,
            args: case.args.iter().map(Into::into).collect(),
            stdin: case.stdin.as_ref().map(bytes).transpose()?.map(|bytes| OsText(OsStringExt::from_vec(bytes))),
            input: case.input.clone(),
            yes: self.request.yes,
            ..RunRequest::in_context(context)
        };
        let execute = |request| {
            let workspace = Some(folder.0.join("work"));
            let given = Given { loaded: loaded.clone(), workspace, cwd: None, _trees: Vec::new() };
            daemon.runs.begin().map(|live| run::execute(daemon, request, live, Peer::Plain(None), Some(given)))
        };
        let mut result = execute(request.clone())?;
        if let Some(approval) = &result.approval {
            let questions = approval.questions.iter().map(|question| question.text.clone());
            let shown = ["version", "content", "script", "network", "variables", "packages"];
            let details = approval.details.iter().filter(|(label, _)| shown.contains(&label.as_str()));
            let lines = Vec::from_iter(questions.chain(details.map(|(label, value)| format!("{label}: {value}"))));
            super::check_approved(self.request, format!("approval is needed: {}", lines.join("; ")))?;
            result = execute(RunRequest { yes: true, ..request })?;
        }
        let logs = daemon.store.logs(&result.run_id)?;
        let problems = match (result.status, &result.error) {
            (Status::Cancelled, Some(error)) => return Err(error.clone()),
            (_, Some(error)) => vec![error.message.clone()],
            (_, None) => compare(daemon, &files, case, &result, &logs, &workspace)?,
        };
        let _ = daemon.holder.discard(daemon, &result.run_id);
        let RunResult { run_id, sandbox, exit_code, .. } = result;
        let hashes = daemon.store.run(&run_id)?.hashes;
        let start =
            |log: OsText| String::from_utf8_lossy(&log.0.as_encoded_bytes()[..log.0.len().min(MAX_KEPT_BYTES)]).into();
        let [stdout, stderr] = [logs.stdout, logs.stderr].map(start);
        Ok(CaseResult { name: case.name.clone(), run_id, sandbox, exit_code, stdout, stderr, hashes, problems })
    }
}

/// Gives each way in which the run differs from what is expected.
fn compare(
    daemon: &Daemon,
    files: &Unblocked<'_>,
    Case { expect, .. }: &Case,
    result: &RunResult,
    logs: &RunLogs,
    workspace: &Root,
) -> Result<Vec<String>> {
    let mut problems = Vec::new();
    if let Some(code) = result.exit_code.filter(|code| *code != i32::from(expect.exit_code)) {
        problems.push(format!("it exited with {code}, and not {}", expect.exit_code));
    }
    let mut check = |what: &str, expected: &Expected, actual: io::Result<Vec<u8>>| {
        let verdict = actual
            .map_err(|error| format!("cannot be read: {error}"))
            .and_then(|actual| expected.check(&actual, files));
        problems.extend(verdict.err().map(|problem| format!("{what} {problem}")));
    };
    for (what, expected, actual) in [("stdout", &expect.stdout, &logs.stdout), ("stderr", &expect.stderr, &logs.stderr)]
    {
        expected.iter().for_each(|expected| check(what, expected, Ok(actual.0.clone().into_vec())));
    }
    let mut check_files = |what: &str, expected: &BTreeMap<String, Expected>, folder: Option<&Root>| {
        let read = |path: &str| {
            read_limited(folder.ok_or(io::Error::other("there is no output"))?.read(path)?, MAX_COMPARED_BYTES)
        };
        expected.iter().for_each(|(path, expected)| check(&format!("{what} {path}"), expected, read(path)));
    };
    check_files(
        "the output",
        &expect.output,
        result.output_dir.as_ref().and_then(|folder| Root::open(folder.as_ref()).ok()).as_ref(),
    );
    if !expect.files.is_empty() && !result.changes.is_empty() {
        daemon.holder.apply(daemon, &result.run_id, &ApplyRequest { force: true, ..ApplyRequest::default() })?;
    }
    check_files("the file", &expect.files, Some(workspace));
    Ok(problems)
}
