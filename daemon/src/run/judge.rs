//! Stage one: finds what a request names, checks its values, and has the policy judge it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use blitz_policy::skill::Script;
use blitz_policy::{Ask, Digest, Grant, Options, Standing, Subject, Writes};
use blitz_wire::{Context, OsText, RunRequest};
use serde_json::json;

use super::needs::Needs;
use super::{Given, Run};
use crate::caller::{Caller, PROJECT_SETTINGS};
use crate::error::{Code, Error, Result, refused};
use crate::paths::{lexical, shown};
use crate::skills::{Audience, Chosen, Loaded, Wanted, choose, review, schema};

/// Stands for the output folder in arguments.
pub(super) const OUTPUT: &str = "{output}";
/// The kernel's limits for one argument, and half of its usual one for all together.
const MAX_ARGUMENT_BYTES: usize = (128 << 10) - 1;
const MAX_ARGUMENTS_BYTES: usize = 1 << 20;
const MAX_READS: usize = 256;

pub(super) struct Judged {
    pub caller: Caller,
    pub skill: Option<Arc<Loaded>>,
    /// `None` for a command.
    pub script: Option<Script>,
    pub reads: Vec<Read>,
    pub grant: Grant,
    pub needs: Needs,
}

/// Something shown with `--read`.
pub(super) struct Read {
    /// Without links in it.
    pub source: PathBuf,
    pub target: PathBuf,
}

fn invalid(message: impl Into<String>, hint: &str) -> Error {
    Code::InvalidInput.error(message, hint)
}

pub(super) fn judge(run: &mut Run<'_>) -> Result<Judged> {
    let (daemon, request) = (run.daemon, &run.request);
    run.record.skill = request.skill.as_ref().map(OsText::to_string);
    run.record.script = request.command.first().map(OsText::to_string).or(request.script.clone());
    let mut options = options(request)?;
    let mut caller = Caller::resolve(
        daemon,
        Context { workspace: request.workspace.clone(), cwd: request.cwd.clone(), env: request.env.clone() },
    )?;
    run.record.workspace = caller.workspace.as_ref().map(shown);
    run.record.hashes.insert("policy".into(), json!(caller.policy.hash));
    run.record.hashes.insert("arguments".into(), json!(Digest::of_json(&(&request.command, &request.args))));
    caller.workspace.as_deref().map(|workspace| caller.check_showable(daemon, workspace)).transpose()?;
    let reads = reads(run, &caller)?;

    if let Some(delivery) = &request.delivery {
        run.given = Some(super::delivery::unpack(run, &caller, delivery)?);
    }
    let (skill, wanted_script, release, mut notes) = find_skill(run, &caller)?
        .map(|chosen| (Some(chosen.loaded), chosen.script, chosen.release, chosen.notes))
        .unwrap_or_default();
    run.record.hashes.extend(release.map(|digest| ("release".into(), json!(digest))));
    if let Some(loaded) = &skill {
        run.record.skill = Some(loaded.skill.name().into());
        run.record.hashes.insert("skill".into(), json!(loaded.skill.content_hash));
        run.record.result.skill_version = loaded.skill.version.as_ref().map(|version| version.id.to_string());
        loaded.skill.check_readable().map_err(refused)?;
    }
    let program = request.command.first().map(OsText::to_string);
    let script = skill
        .as_ref()
        .filter(|_| program.is_none())
        .map(|loaded| find_script(&caller, loaded, wanted_script.as_deref()))
        .transpose()?;
    let subject = script.as_ref().map_or(Subject::Command(program.as_deref().unwrap_or_default()), Subject::Script);
    let standing =
        skill.as_ref().map_or(Ok(Standing::default()), |loaded| review::standing(daemon, &caller, loaded))?;
    if let Some(Given { workspace, cwd, .. }) = &run.given {
        (caller.workspace, caller.cwd) = (workspace.clone(), cwd.clone());
        caller.no_workspace = caller.no_workspace.filter(|_| workspace.is_none());
    }
    let ask = |options: &Options| {
        let ask = Ask { skill: skill.as_ref().map(|loaded| &loaded.skill), subject, options, standing: &standing };
        blitz_policy::judge(&caller.policy, &ask).map_err(refused)
    };
    let mut grant = ask(&options)?;
    let needs = Needs::of(daemon, &caller, skill.as_deref().zip(script.as_ref()), &grant.packages)?;
    if let Some(runner) = needs.runner_package(&grant.packages) {
        options.with_npm.push(runner);
        grant = ask(&options)?;
    }
    schema::check_input(daemon, skill.as_ref().map(|loaded| &loaded.skill), request.input.as_deref())?;
    let system_status = daemon.policies.get_system_status();
    system_status.unenforceable_totals.map_or(Ok(()), Err)?;
    notes.extend(system_status.load_error);
    if let Err(why) = &daemon.launcher.cgroups
        && (grant.limits.cpus.is_some() || caller.policy.daemon.total_cpus.is_some())
    {
        return Err(Code::Unsupported.error(
            format!("a share of the processors cannot be enforced without a cgroup ({why})"),
            "Remove `max_cpus` and `total_cpus`, or use the system service or the user units.",
        ));
    }
    if grant.writes == Writes::Nothing
        && request.command.iter().chain(&request.args).any(|arg| arg.to_string().contains(OUTPUT))
    {
        return Err(invalid("a tier 1 skill has no output folder", "Leave out {output}."));
    }

    notes.extend(caller.no_workspace.map(|why| format!("running without a workspace: {why}")));
    notes.extend(
        caller
            .policy
            .ignored
            .iter()
            .map(|key| format!("{key} in {PROJECT_SETTINGS} is ignored: a project can only tighten")),
    );
    notes.extend(grant.notes.iter().cloned());
    if !grant.withheld.is_empty() {
        notes.push(format!(
            "withheld {}: add to `env_passthrough` under [skills.policy] to pass",
            grant.withheld.join(", ")
        ));
    }
    run.record.script = script.as_ref().map(|script| script.name.clone()).or(program);
    run.record.result.tier = Some(grant.tier.number());
    run.record.result.withheld_env = grant.withheld.clone();
    notes.into_iter().for_each(|note| run.note(note));
    Ok(Judged { caller, skill, script, reads, grant, needs })
}

fn find_skill(run: &Run<'_>, caller: &Caller) -> Result<Option<Chosen>> {
    let (daemon, request) = (run.daemon, &run.request);
    let [release, script, agent] = [&request.release, &request.script, &request.agent].map(Option::as_deref);
    let audience = Audience::new(agent, request.for_model);
    match (&run.given, &request.skill) {
        (Some(Given { loaded, .. }), _) => Ok(Some(Chosen {
            loaded: loaded.clone(),
            script: request.script.clone(),
            release: None,
            notes: Vec::new(),
        })),
        (_, None) if release.is_some() => {
            Err(invalid("a release pins skills, and the request names none", "Pass --skill."))
        }
        (_, None) => Ok(None),
        (_, Some(skill)) => {
            let chosen = choose(daemon, caller, &Wanted { skill, release, script, audience })?;
            if request.command.is_empty() { chosen.through_playbook(daemon, caller, audience) } else { Ok(chosen) }
                .map(Some)
        }
    }
}

fn options(request: &RunRequest) -> Result<Options> {
    if request.command.is_empty() && request.skill.is_none() && request.delivery.is_none() {
        return Err(invalid("the request names nothing to run", "Give `skill`, or `command`."));
    }
    if !request.command.is_empty() && request.script.is_some() {
        return Err(invalid("the request has both a script and a command", "Give one of them."));
    }
    if request.input.is_some() && request.stdin.is_some() {
        return Err(invalid("`input` and `stdin` both go to stdin", "Give one of them."));
    }
    let words = || request.command.iter().chain(&request.args).map(|word| word.0.as_encoded_bytes());
    if words().chain(request.env.values().map(|value| value.0.as_encoded_bytes())).any(|word| word.contains(&0)) {
        return Err(invalid("an argument or a variable holds a NUL byte", "Pass such data on stdin."));
    }
    if words().any(|word| word.len() > MAX_ARGUMENT_BYTES)
        || words().map(|word| word.len() + 9).sum::<usize>() > MAX_ARGUMENTS_BYTES
    {
        return Err(Code::TooLarge
            .error("arguments are limited to 128 KB each and 1 MB together", "Pass the data on stdin, or in a file."));
    }
    let seconds = |seconds: f64| Duration::try_from_secs_f64(seconds).ok().filter(|timeout| !timeout.is_zero());
    let bad_timeout = || invalid("the timeout must be more than zero seconds", "Pass --timeout 30, for example.");
    Ok(Options {
        sandbox: request.sandbox.as_deref().map(|text| parsed(text, "--sandbox")).transpose()?,
        timeout: request.timeout_seconds.map(|value| seconds(value).ok_or_else(bad_timeout)).transpose()?,
        memory: request.memory.as_deref().map(|text| parsed(text, "--memory")).transpose()?,
        read_only: request.read_only,
        with: request.with.clone(),
        with_npm: request.with_npm.clone(),
        allow_hosts: request.allow_hosts.iter().map(|host| parsed(host, "--allow-host")).collect::<Result<_>>()?,
    })
}

fn parsed<T: std::str::FromStr<Err = String>>(text: &str, option: &str) -> Result<T> {
    text.parse().map_err(|problem| invalid(problem, &format!("Correct {option}.")))
}

fn find_script(caller: &Caller, loaded: &Loaded, wanted: Option<&str>) -> Result<Script> {
    let script = loaded.skill.script(wanted, &loaded.files).map_err(refused)?;
    loaded.check_script(&caller.policy.blocked, &script).map(|()| script)
}

/// Each appears at its real path, and at the path that was typed if that is another. Parents come first.
fn reads(run: &Run<'_>, caller: &Caller) -> Result<Vec<Read>> {
    if run.request.read.len() > MAX_READS {
        return Err(Code::TooLarge
            .error(format!("a run can have {MAX_READS} --read paths"), "Name the folder that holds them."));
    }
    let mut reads = Vec::new();
    for typed in &run.request.read {
        let typed = caller.absolute(typed.path())?;
        caller.check_showable(run.daemon, &lexical(&typed))?;
        let source = typed.canonicalize().map_err(|error| {
            invalid(format!("cannot show {}: {error}", shown(&typed)), "Check the path given to --read.")
        })?;
        if !source.is_file() && !source.is_dir() {
            return Err(invalid(
                format!("{} is neither a file nor a folder", shown(&typed)),
                "Send its data to stdin.",
            ));
        }
        caller.check_showable(run.daemon, &source)?;
        reads.extend([lexical(&typed), source.clone()].map(|target| Read { source: source.clone(), target }));
    }
    reads.sort_by(|a, b| a.target.cmp(&b.target));
    let mut covered: Vec<PathBuf> = caller.workspace.iter().cloned().collect();
    reads.retain(|read| {
        let needed = !covered.iter().any(|folder| read.target.starts_with(folder));
        covered.push(read.target.clone());
        needed
    });
    Ok(reads)
}
