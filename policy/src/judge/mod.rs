//! Judges one run: the stricter of what is asked for and what the policy allows.

mod hosts;
mod needs;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

pub use hosts::{HostPattern, Network, canonical_host, is_public};

use crate::packages::Packages;
use crate::settings::{Limits, Policy, Sandbox, SandboxChoice, Size, SkillGrant};
use crate::skill::{Code, Hints, Language, Script, Skill};
use crate::version::Signer;
use crate::{Reason, Refusal, Tier};

pub struct Ask<'a> {
    pub skill: Option<&'a Skill>,
    pub subject: Subject<'a>,
    pub options: &'a Options,
    pub standing: &'a Standing,
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Script(&'a Script),
    /// `blitz exec`, by the name of its program.
    Command(&'a str),
}

/// What the caller asks for on top of the skill.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub sandbox: Option<SandboxChoice>,
    pub timeout: Option<Duration>,
    pub memory: Option<Size>,
    pub read_only: bool,
    pub with: Vec<String>,
    pub with_npm: Vec<String>,
    pub allow_hosts: Vec<HostPattern>,
}

/// What the daemon remembers of the skill.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// The user has trusted this very content.
    pub trusted: bool,
    /// This is the skill that settings mean by its name, and not another that took it.
    pub owns_name: bool,
    /// Whose signatures of this version are good.
    pub signers: Vec<Signer>,
}

/// Leave to run, once its concerns are approved. Only [`judge`] makes one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Grant {
    pub tier: Tier,
    pub writes: Writes,
    pub timeout: Duration,
    pub limits: Limits,
    /// In the order to try them.
    pub sandboxes: Vec<Sandbox>,
    /// The caller's variables that are passed on, and those that were asked for in vain.
    pub passed: Vec<String>,
    pub withheld: Vec<String>,
    pub packages: Packages,
    pub network: Network,
    pub secrets: BTreeMap<String, Vec<HostPattern>>,
    pub concerns: Vec<Concern>,
    /// Where the run gets less than it asked for.
    pub notes: Vec<String>,
}

/// What a script may write besides its private folders, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Writes {
    Nothing,
    Output,
    /// Its output folder, and a copy-on-write view of the workspace.
    Workspace,
}

/// Something that a person must approve before the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concern {
    /// The skill's content has not been reviewed.
    Review,
    /// Tier 3.
    EveryRun,
    /// The settings for the skill's name may have been meant for another skill.
    BorrowedName,
    /// A command is to get a skill's hosts, secrets or variables.
    Command,
    /// The caller asks for hosts.
    Hosts,
}

pub fn judge(policy: &Policy, ask: &Ask<'_>) -> Result<Grant, Refusal> {
    let reviewed = check_content(policy, ask)?;
    check_subject(policy, ask.subject)?;
    let silent = Hints::default();
    let hints = ask.skill.map_or(&silent, |skill| &skill.definition.hints);
    let given = &policy.given_to(ask.skill);

    let mut notes = Vec::new();
    let (passed, withheld) = needs::variables(policy, hints, given);
    let own_network = needs::network(policy, ask.skill, given, &mut notes);
    let secrets = needs::secrets(policy, given, &own_network);
    let by_name = own_network != Network::Off
        || !given.env.is_empty()
        || !(given.packages.is_empty() && given.npm_packages.is_empty());
    let privileged = own_network != Network::Off || !passed.is_empty();
    let tier = policy.tier(hints);
    let concerns = [
        (!reviewed, Concern::Review),
        (tier == Tier::MandatoryApproval, Concern::EveryRun),
        (by_name && !ask.standing.owns_name && !policy.lists_waive_review, Concern::BorrowedName),
        (privileged && matches!(ask.subject, Subject::Command(_)), Concern::Command),
        (!ask.options.allow_hosts.is_empty(), Concern::Hosts),
    ];
    Ok(Grant {
        tier,
        writes: writes(policy, hints, ask),
        timeout: timeout(policy, hints, ask, &mut notes),
        limits: limits(policy, ask.options, &mut notes),
        sandboxes: policy.sandboxes(ask.options.sandbox)?,
        passed,
        withheld,
        packages: policy.packages_for(ask)?,
        network: needs::with_asked_hosts(policy, own_network, &ask.options.allow_hosts)?,
        secrets,
        concerns: concerns.into_iter().filter_map(|(applies, concern)| applies.then_some(concern)).collect(),
        notes,
    })
}

impl Policy {
    fn given_to(&self, skill: Option<&Skill>) -> Cow<'_, SkillGrant> {
        skill.and_then(|skill| self.grants.get(skill.name())).map_or_else(Cow::default, Cow::Borrowed)
    }

    pub fn lists_signers(&self) -> bool {
        self.trust_lists.iter().any(|(_, signers)| !signers.is_empty())
    }

    pub fn tier(&self, hints: &Hints) -> Tier {
        match hints.tier.unwrap_or(self.own_min_tier) {
            Tier::Bypass if hints.allow_bypass && self.allow_bypass && self.min_tier < Tier::MandatoryApproval => {
                Tier::Bypass
            }
            Tier::Bypass => Tier::MandatoryApproval,
            tier => tier.max(self.min_tier),
        }
    }
}

/// Whether the content needs no review.
fn check_content(policy: &Policy, ask: &Ask<'_>) -> Result<bool, Refusal> {
    if matches!(ask.subject, Subject::Command(_)) && !policy.trust_lists.is_empty() {
        return Err(Reason::Policy.refuse(
            "`blitz exec` is refused, because `trusted_hashes` or `trusted_signers` lets only listed skills run",
            "Put the command in a skill's script, and list that skill's content hash.",
        ));
    }
    ask.skill.map_or(Ok(true), |skill| judge_content(policy, skill, ask.standing))
}

/// Judges a skill apart from any run of it, and says whether it needs no review.
pub fn judge_content(policy: &Policy, skill: &Skill, standing: &Standing) -> Result<bool, Refusal> {
    skill.check_readable()?;
    let lacking = policy.trust_lists.iter().find(|(hashes, signers)| {
        !skill.hashes().any(|hash| hashes.contains(&hash))
            && !standing.signers.iter().any(|each| signers.contains(each))
    });
    if let Some((_, signers)) = lacking {
        let hash = skill.hashes().next().unwrap_or(skill.content_hash);
        let listing = format!("After reviewing it, add \"{hash}\" to `trusted_hashes` under [skills.policy].");
        let (more, hint) = match signers[..] {
            [] => ("", listing),
            _ => (
                ", nor signed by one of `trusted_signers`",
                format!("Run a signed version, as NAME@VERSION. {listing}"),
            ),
        };
        return Err(
            Reason::Policy.refuse(format!("the content of {} is not among `trusted_hashes`{more}", skill.name()), hint)
        );
    }
    let mut labels = skill.definition.tools.iter().flat_map(|tool| tool.labels());
    if let Some(tool) = labels.find(|label| policy.deny_tools.is_match(label)) {
        return Err(Reason::Policy.refuse(
            format!("{} requires the tool `{tool}`, which `deny_tools` forbids", skill.name()),
            "Take its pattern out of `deny_tools` under [skills.policy].",
        ));
    }
    Ok(standing.trusted || policy.lists_waive_review)
}

fn check_subject(policy: &Policy, subject: Subject<'_>) -> Result<(), Refusal> {
    let language = match subject {
        // Any other command is what a shell script could do.
        Subject::Command(program) => Language::from_program(program).unwrap_or(Language::Shell),
        Subject::Script(script) => {
            check_script(script)?;
            script.language
        }
    };
    if policy.languages.contains(&language) {
        return Ok(());
    }
    Err(Reason::Policy.refuse(
        format!("the policy does not allow {} scripts", language.name()),
        format!("Add \"{}\" to `languages` under [skills.policy].", language.name()),
    ))
}

fn check_script(script: &Script) -> Result<(), Refusal> {
    let windows_file =
        matches!(&script.code, Code::File(path) if Language::from_file_name(path) == Some(Language::Cmd));
    if script.language == Language::Cmd || windows_file {
        let message = format!("{} is a cmd script, which runs on Windows only", script.name);
        return Err(Reason::Unsupported.refuse(message, "Use the skill's Python or shell version, if it has one."));
    }
    Ok(())
}

fn writes(policy: &Policy, hints: &Hints, ask: &Ask<'_>) -> Writes {
    if hints.tier.unwrap_or(policy.own_min_tier) == Tier::AutoRead {
        return Writes::Nothing;
    }
    let unless_declared =
        !policy.deny_undeclared_writes || (ask.skill.is_none() && matches!(ask.subject, Subject::Command(_)));
    if !ask.options.read_only && hints.writes_workspace.unwrap_or(unless_declared) {
        Writes::Workspace
    } else {
        Writes::Output
    }
}

fn timeout(policy: &Policy, hints: &Hints, ask: &Ask<'_>, notes: &mut Vec<String>) -> Duration {
    let own = if let Subject::Script(script) = ask.subject { script.timeout_seconds } else { None };
    let declared = own.or(hints.timeout_seconds).map(|seconds| Duration::from_secs(seconds.into()));
    let cap = Duration::from_secs(policy.max_timeout_seconds.into());
    if ask.options.timeout.is_some_and(|asked| asked > cap) {
        notes.push(format!("the timeout is {} s, the most that `max_timeout_seconds` allows", cap.as_secs()));
    }
    ask.options.timeout.or(declared).unwrap_or(cap).min(cap)
}

fn limits(policy: &Policy, options: &Options, notes: &mut Vec<String>) -> Limits {
    let cap = policy.limits.memory;
    if options.memory > Some(cap) {
        notes.push(format!("the memory limit is {cap}, the most that `max_memory` allows"));
    }
    Limits { memory: options.memory.unwrap_or(cap).min(cap), ..policy.limits }
}
