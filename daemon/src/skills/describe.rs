//! Telling the user what a skill is, and what the policy makes of it.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use blitz_policy::skill::{Code as ScriptCode, Folder, Script};
use blitz_policy::{Ask, Concern, Grant, Options, Subject, Writes, did_you_mean, judge};
use blitz_wire::{Finding, OsText, ScriptView, SkillView};
use serde_json::json;

use super::listing::ListingBudget;
use super::{Audience, Found, Loaded, Source, missing, review, schema};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Error, Result, refused};
use crate::paths::shown;

/// The limit on the names in `skills:` that one activation resolves, those of combined skills included.
const MAX_COMBINED_NAMES: usize = 1000;
/// Each name that is not found is compared with every skill's, and each cycle is spelled out.
const MAX_COMBINATION_FINDINGS: usize = 20;

pub fn list(daemon: &Daemon, caller: &Caller, audience: Audience<'_>) -> Result<Vec<SkillView>> {
    let all = daemon.catalog.all(daemon, caller);
    let users: HashMap<&str, &Path> =
        all.iter().filter(|each| each.source == Source::User).map(|each| (&*each.name, &*each.path)).collect();
    let (mut views, mut budget) = (Vec::new(), ListingBudget::new());
    views.extend(describe_skipped(daemon, caller).filter(|_| !audience.is_model));
    for found in &all {
        let loaded = budget.load_skill(daemon, found);
        let is_offered = match &loaded {
            Ok(loaded) => audience.check_offered(daemon, caller, loaded).is_ok(),
            Err(_) if audience.agent.is_some() => false,
            Err(_) => !(audience.is_model && daemon.catalog.disables_model_invocation(daemon, caller, &found.name)),
        };
        if !is_offered {
            continue;
        }
        let mut view = summary_or_failure(daemon, caller, found, loaded.as_deref())?;
        view.shadowed_by = users.get(&*found.name).filter(|_| found.source == Source::Project).map(shown);
        views.push(view);
    }
    views.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(views)
}

/// One skill, the skills beneath a folder, or all that the caller has.
pub fn check(daemon: &Daemon, caller: &Caller, wanted: Option<&Path>) -> Result<Vec<SkillView>> {
    let found = match wanted.map(|wanted| (wanted, daemon.catalog.resolve(daemon, caller, wanted))) {
        None => daemon.catalog.all(daemon, caller),
        Some((_, Ok((found, _)))) => vec![found],
        Some((wanted, Err(error))) => Some(daemon.catalog.beneath(daemon, &caller.absolute(wanted)?))
            .filter(|all| !all.is_empty())
            .ok_or(error)?,
    };
    let mut budget = ListingBudget::new();
    let checked = |found: &Found| {
        let loaded = budget.load_skill(daemon, found);
        let mut view = summary_or_failure(daemon, caller, found, loaded.as_deref())?;
        if let Ok(loaded) = loaded {
            report_invalid_schema(daemon, &loaded, &mut view);
            view.findings.extend(combined(daemon, caller, &loaded, Audience::default()).1);
            for script in &loaded.skill.scripts {
                if let Err(error) = budget.check_remaining(found) {
                    view.findings.push(convert_error(&found.name, &error));
                    break;
                }
                let (subject, options) = (Subject::Script(script), &Options::default());
                let grant = judge(
                    &caller.policy,
                    &Ask { skill: Some(&loaded.skill), subject, options, standing: &Default::default() },
                );
                view.findings.extend(
                    grant.iter().flat_map(|grant| missing::findings(daemon, caller, &loaded, script, &grant.packages)),
                );
            }
        }
        Ok(view)
    };
    let skipped = wanted.is_none().then(|| describe_skipped(daemon, caller)).into_iter().flatten();
    found.iter().map(checked).chain(skipped.map(Ok)).collect()
}

/// One entry for each directory of skills that exceeds the catalog's limits.
fn describe_skipped(daemon: &Daemon, caller: &Caller) -> impl Iterator<Item = SkillView> {
    let describe = |(found, error): (Found, Error)| SkillView {
        findings: vec![convert_error(&found.name, &error)],
        ..outline(&found)
    };
    daemon.catalog.list_exceeded_limits(daemon, caller).into_iter().map(describe)
}

fn convert_error(skill: &str, error: &Error) -> Finding {
    Finding { skill: skill.into(), error: true, message: error.message.clone(), hint: error.hint.clone() }
}

/// Lists leave this out, because compiling a schema takes a process.
fn report_invalid_schema(daemon: &Daemon, loaded: &Loaded, view: &mut SkillView) {
    let Err(error) = schema::check_schema(daemon, &loaded.skill) else { return };
    for script in view.scripts.iter_mut().filter(|script| script.allowed) {
        (script.allowed, script.reason) = (false, Some(error.message.clone()));
    }
    view.findings.push(convert_error(&view.name, &error));
}

pub fn show(
    daemon: &Daemon,
    caller: &Caller,
    found: &Found,
    loaded: &Loaded,
    audience: Audience<'_>,
) -> Result<SkillView> {
    let mut view = summary(daemon, caller, found, loaded, true)?;
    report_invalid_schema(daemon, loaded, &mut view);
    let definition = &loaded.skill.definition;
    let (activates, findings) = combined(daemon, caller, loaded, audience);
    view.findings.extend(findings);
    view.more = definition.details.clone();
    // `path` is where the skill really lies.
    view.more.remove("path").map(|declared| view.more.insert("declared_path".into(), declared));
    let tool = |tool: &blitz_policy::skill::Tool| json!({"name": tool.name, "scopes": tool.scopes, "description": tool.description});
    let more = [
        ("instructions", json!(definition.instructions)),
        ("reference_files", json!(loaded.skill.references)),
        ("resources", definition.resources.iter().map(|resource| resource.0.clone()).collect()),
        ("skills", json!(definition.skills)),
        ("activates", activates.iter().map(|each| each.skill.name()).collect()),
        ("agents", json!(definition.agents)),
        ("disable_model_invocation", json!(definition.disables_model_invocation)),
        ("tool_requirements", definition.tools.iter().map(tool).collect()),
        ("input_schema", json!(definition.input.as_ref().map(|input| &input.schema))),
    ];
    view.more.extend(more.map(|(key, value)| (key.to_owned(), value)));
    Ok(view)
}

/// A file or a resource of a skill. By default, its instructions and those of the skills that it combines.
pub fn read(
    daemon: &Daemon,
    caller: &Caller,
    loaded: &Loaded,
    file: Option<&str>,
    audience: Audience<'_>,
) -> Result<OsText> {
    let Some(file) = file else {
        let others = combined(daemon, caller, loaded, audience).0;
        let others = others
            .iter()
            .map(|each| format!("\n# Skill: {}\n\n{}\n", each.skill.name(), each.skill.definition.instructions));
        return Ok([format!("{}\n", loaded.skill.definition.instructions)]
            .into_iter()
            .chain(others)
            .collect::<String>()
            .into());
    };
    let files = &loaded.files.manifest.files;
    let file = file.trim_start_matches("./");
    let Some(key) = [file.to_owned(), format!("references/{file}")].into_iter().find(|key| files.contains_key(key))
    else {
        let definition = &loaded.skill.definition;
        let resource =
            definition.resources.iter().find(|resource| ["id", "name"].iter().any(|key| resource.0[key] == file));
        let inline = resource.and_then(|found| {
            found.0["inline_content"].as_str().or(found.0["interpretation"]["interpreted_text"].as_str())
        });
        let mapped = || ["references", "examples"].iter().find_map(|key| definition.details.get(*key)?[file].as_str());
        return inline.or_else(mapped).map(OsText::from).ok_or_else(|| {
            let hint = format!(
                "{}`blitz skills show` lists its references.",
                did_you_mean(file, files.keys().map(String::as_str))
            );
            Code::NotFound.error(format!("{} has no file `{file}`", loaded.skill.name()), hint)
        });
    };
    let unreadable =
        |problem: String| Code::InvalidSkill.error(problem, "Only files within the skill's folder can be read.");
    loaded.check_unblocked(&caller.policy.blocked, &key)?;
    Ok(OsText(std::os::unix::ffi::OsStringExt::from_vec(loaded.files.read(&key).map_err(unreadable)?)))
}

/// A folder that cannot be read is listed with the reason.
fn summary_or_failure(
    daemon: &Daemon,
    caller: &Caller,
    found: &Found,
    loaded: std::result::Result<&Loaded, &crate::error::Error>,
) -> Result<SkillView> {
    match loaded {
        Ok(loaded) => summary(daemon, caller, found, loaded, false),
        Err(error) => Ok(SkillView { findings: vec![convert_error(&found.name, error)], ..outline(found) }),
    }
}

fn outline(found: &Found) -> SkillView {
    let source = match found.source {
        Source::User => "user",
        Source::Project => "project",
        Source::Folder => "folder",
        Source::Version => "version",
    };
    SkillView { name: found.name.clone(), path: shown(&found.path), source: source.into(), ..SkillView::default() }
}

fn summary(
    daemon: &Daemon,
    caller: &Caller,
    found: &Found,
    loaded: &Loaded,
    with_decisions: bool,
) -> Result<SkillView> {
    let skill = &loaded.skill;
    let standing = review::standing(daemon, caller, loaded)?;
    let finding = |error, message, hint| Finding { skill: skill.name().into(), error, message, hint };
    let mut view = SkillView {
        name: skill.name().into(),
        description: skill.definition.description.clone(),
        kinds: skill.kinds().into_iter().map(String::from).collect(),
        content_hash: skill.content_hash.to_string(),
        tier: caller.policy.tier(&skill.definition.hints).number(),
        trusted: standing.trusted,
        findings: skill
            .definition
            .problems
            .iter()
            .map(|problem| finding(problem.blocks, problem.to_string(), problem.fix.clone()))
            .collect(),
        ..outline(found)
    };
    if let Some(receipt) = &loaded.installed {
        if receipt.is_verified_for(daemon, loaded)? {
            view.installed = Some(receipt.origin.summary());
        } else {
            let message = "its .blitz/install.json is unverified: you have not installed this content from that source";
            let hint = format!("`blitz skills update {}` replaces it with what the source has.", receipt.name);
            view.findings.push(finding(false, message.into(), hint));
        }
    }
    for script in &skill.scripts {
        let ask = Ask {
            skill: Some(skill),
            subject: Subject::Script(script),
            options: &Options::default(),
            standing: &standing,
        };
        let verdict = judge(&caller.policy, &ask).map_err(refused);
        let verdict = verdict.and_then(|grant| loaded.check_script(&caller.policy.blocked, script).map(|()| grant));
        match &verdict {
            Ok(grant) => view.trusted |= !grant.concerns.contains(&Concern::Review),
            Err(refusal) if skill.check_readable().is_ok() => {
                view.findings.push(finding(
                    true,
                    format!("script {} is blocked: {refusal}", script.name),
                    refusal.hint.clone(),
                ));
            }
            Err(_) => {}
        }
        view.scripts.push(ScriptView {
            name: script.name.clone(),
            description: script.description.clone(),
            language: script.language.name().into(),
            source: source(script),
            allowed: verdict.is_ok(),
            decisions: verdict
                .as_ref()
                .ok()
                .filter(|_| with_decisions)
                .map(|grant| decisions(grant, Some(loaded), Some(script)))
                .unwrap_or_default(),
            reason: verdict.err().map(|refusal| refusal.message),
        });
    }
    Ok(view)
}

pub fn source(script: &Script) -> String {
    match &script.code {
        ScriptCode::File(path) => path.clone(),
        ScriptCode::Inline(_) => "inline".into(),
        ScriptCode::Remote { uri, sha256 } => format!("{uri} (sha256 {sha256})"),
    }
}

/// What a run gets and why, as labels and values.
pub fn decisions(grant: &Grant, loaded: Option<&Loaded>, script: Option<&Script>) -> Vec<(String, String)> {
    let hints = loaded.map(|loaded| loaded.skill.definition.hints.clone()).unwrap_or_default();
    let why_tier = match hints.tier {
        None => "none is declared, so `min_hitl_tier` applies".into(),
        Some(declared) if declared == grant.tier => "as declared".into(),
        Some(declared) if declared.number() == 0 => {
            "tier 0 needs `allow_hitl_bypass` in both the skill and the policy".into()
        }
        Some(declared) => format!("`min_hitl_tier` raises it from {}", declared.number()),
    };
    let writes = match grant.writes {
        Writes::Nothing => "only its private /tmp",
        Writes::Output => "its output folder; the workspace is read-only",
        Writes::Workspace => "its output folder, and a copy of the workspace for you to review",
    };
    let or_none = |items: Vec<String>| if items.is_empty() { "none".into() } else { items.join(", ") };
    let declared =
        script.into_iter().flat_map(|script| &script.variables).map(|(name, value)| format!("{name}={value}"));
    let withheld = grant.withheld.iter().map(|name| format!("{name} (withheld: not in `env_passthrough`)"));
    let secret = |(name, hosts): (&String, &Vec<_>)| {
        format!("{name} (secret, for {})", or_none(hosts.iter().map(blitz_policy::HostPattern::to_string).collect()))
    };
    let variables = declared
        .chain(grant.passed.iter().map(|name| format!("{name} (yours)")))
        .chain(withheld)
        .chain(grant.secrets.iter().map(secret));
    let lines = [
        ("tier", format!("{} ({why_tier})", grant.tier.number())),
        ("writes", writes.into()),
        ("network", grant.network.to_string()),
        ("packages", or_none(grant.packages.list())),
        ("variables", or_none(variables.collect())),
        ("timeout", format!("{} s", grant.timeout.as_secs_f64())),
    ];
    lines
        .into_iter()
        .chain(grant.notes.iter().map(|note| ("note", note.clone())))
        .map(|(label, value)| (label.into(), value))
        .collect()
}

/// The skills that activating this one activates, each once, and what is wrong with their names.
fn combined(
    daemon: &Daemon,
    caller: &Caller,
    first: &Loaded,
    audience: Audience<'_>,
) -> (Vec<std::sync::Arc<Loaded>>, Vec<Finding>) {
    let (mut reached, mut findings) = (Vec::<std::sync::Arc<Loaded>>::new(), Vec::new());
    // Each skill on the way down, with the names that it has left.
    let level = |loaded: &Loaded| (loaded.skill.name().to_owned(), loaded.skill.definition.skills.clone().into_iter());
    let mut trail = vec![level(first)];
    let (mut name_count, mut failed_names, mut budget) = (0, HashSet::new(), ListingBudget::new());
    while let Some((_, names)) = trail.last_mut().filter(|_| findings.len() < MAX_COMBINATION_FINDINGS) {
        let mut report = |message, hint: &str| {
            findings.push(Finding { skill: first.skill.name().into(), error: true, message, hint: hint.into() })
        };
        let Some(name) = names.next() else {
            trail.pop();
            continue;
        };
        name_count += 1;
        if name_count > MAX_COMBINED_NAMES {
            report(format!("it combines more than {MAX_COMBINED_NAMES} skills"), "Shorten the `skills:` lists.");
            break;
        }
        if failed_names.contains(&name) {
            continue;
        }
        let named = |name: &str| {
            if name.contains('/') {
                Err(Code::SkillNotFound.error(format!("`{name}` is not a name"), "List skills by name."))
            } else {
                Ok(())
            }
        };
        let found = named(&name).and_then(|()| daemon.catalog.resolve(daemon, caller, Path::new(&name)));
        match found.and_then(|(found, _)| budget.load_skill(daemon, &found)) {
            Err(error) => {
                report(format!("it combines `{name}`, but {error}"), &error.hint);
                failed_names.insert(name);
            }
            Ok(next) if audience.check_offered(daemon, caller, &next).is_err() => {}
            Ok(next) if trail.iter().any(|(each, _)| each == next.skill.name()) => {
                let cycle: Vec<&str> = trail.iter().map(|(each, _)| each.as_str()).chain([next.skill.name()]).collect();
                report(
                    format!("its `skills` form a cycle: {}", cycle.join(" -> ")),
                    "Take one of them out of `skills:`.",
                );
            }
            Ok(next) if reached.iter().any(|each| each.files.path == next.files.path) => {}
            Ok(next) => {
                trail.push(level(&next));
                reached.push(next);
            }
        }
    }
    (reached, findings)
}
