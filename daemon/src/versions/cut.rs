//! Freezing a skill's folder, and the versions of its packages.

use std::path::Path;

use blitz_policy::evals::EVALS_FILE;
use blitz_policy::packages::Packages;
use blitz_policy::skill::{Code as ScriptCode, Language, Script};
use blitz_policy::version::{Frozen, Resolved};
use blitz_policy::{Ask, Options, Standing, Subject};
use blitz_wire::{Version, VersionRequest};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::envs::manage::Unattended;
use crate::envs::{InUse, Wanted};
use crate::error::{Code, Result, refused};
use crate::run::Needs;
use crate::skills::Loaded;
use crate::store::{VersionRecord, Which};

const NEEDED: [&str; 5] = ["skill.md", EVALS_FILE, "requirements.txt", "pyproject.toml", "package.json"];

pub fn cut(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Version> {
    let (record, created) = cut_folder(daemon, caller, super::name_in(request)?.as_ref(), request)?;
    Ok(Version { created, ..super::view(daemon, caller, &record)? })
}

/// Also says whether the version is new.
pub(super) fn cut_folder(
    daemon: &Daemon,
    caller: &Caller,
    wanted: &Path,
    request: &VersionRequest,
) -> Result<(VersionRecord, bool)> {
    let (workspace, blocked) = (caller.require_workspace()?, &*caller.policy.blocked);
    let loaded =
        daemon.snapshots.load_to_keep(daemon, caller, &daemon.catalog.resolve(daemon, caller, wanted)?.0.path)?;
    let skill = &loaded.skill;
    skill.check_readable().map_err(refused)?;
    if skill.name().contains('/') {
        return Err(Code::InvalidSkill
            .error(format!("`{}` cannot name a version", skill.name()), "Take the `/` out of its `name`."));
    }
    let shareable = loaded.shareable(blocked);
    let files = shareable.iter().map(|&(key, entry)| (key.clone(), entry.clone()));
    let (mut frozen, mut envs) = (Frozen::new(skill.name().into(), files.collect()), Vec::new());
    // Without one of these, the version would not be the skill that its author knows.
    let is_needed = |key: &str| {
        let name = key.rsplit('/').next().unwrap_or(key).to_lowercase();
        NEEDED.contains(&name.as_str()) || skill.scripts.iter().any(|script| script.file() == Some(key))
    };
    if let Some(key) = loaded.files.manifest.files.keys().find(|key| !frozen.files.contains_key(*key) && is_needed(key))
    {
        return Err(Code::PolicyDenied.error(
            format!("{key} is a blocked path, so no version could have it"),
            "Take it out of `blocked_paths`.",
        ));
    }
    for script in &skill.scripts {
        if let ScriptCode::Remote { sha256, .. } = script.code {
            daemon.snapshots.take(daemon, caller, &loaded, Some(script))?;
            frozen.downloads.push(sha256);
        }
    }
    if super::select(daemon, caller, Which::Source(frozen.source()))?.is_empty() {
        (frozen.packages, envs) = resolve(daemon, caller, &loaded, request)?;
    }
    daemon.snapshots.keep(daemon, &loaded, &shareable, || {
        daemon.store.write(|db| {
            let (record, created) = db.add_version(workspace, &frozen, skill.content_hash, &loaded.files.path)?;
            envs.iter().filter(|_| created).try_for_each(|each| db.keep_env(&each.env.id, &record))?;
            Ok((record, created))
        })
    })
}

/// What one or more scripts have installed for them.
struct Set {
    packages: Packages,
    needs: Needs,
    scripts: Vec<String>,
}

/// The versions are those of the environments that the folder's own runs get, which are built if need be.
fn resolve(
    daemon: &Daemon,
    caller: &Caller,
    loaded: &Loaded,
    request: &VersionRequest,
) -> Result<(Vec<Resolved>, Vec<InUse>)> {
    let mut sets: Vec<Set> = Vec::new();
    for script in loaded.skill.scripts.iter().filter(|script| script.language != Language::Cmd) {
        let Some(new) = set_of(daemon, caller, loaded, Some(script))? else { continue };
        match sets.iter_mut().find(|set| set.packages == new.packages) {
            Some(same) => same.scripts.extend(new.scripts),
            None => sets.push(new),
        }
    }
    if sets.is_empty() {
        sets.extend(set_of(daemon, caller, loaded, None)?);
    }
    let installs =
        sets.iter().map(|set| set.needs.installs(daemon, &set.packages)).collect::<Result<Vec<_>>>()?.concat();
    if !installs.is_empty() {
        super::check_approved(
            request,
            format!("to record their versions, it would install {}", installs.concat().join(", ")),
        )?;
    }
    installs.iter().try_for_each(|list| daemon.store.approve_install(list))?;
    let (sandboxes, mut all, mut twins) = (caller.policy.sandboxes(None).map_err(refused)?, Vec::new(), Vec::new());
    for Set { mut packages, needs, scripts } in sets {
        let wanted = Wanted { caller, packages: &packages, sandboxes: &sandboxes, hosts: Vec::new() };
        let envs = wanted.supply(daemon, needs.python, false, &mut Unattended)?.envs;
        let envs = envs
            .into_iter()
            .map(|each| daemon.envs.ensure_hashes(daemon, &wanted, each))
            .collect::<Result<Vec<_>>>()?;
        let mut resolved = Resolved { scripts, format: Resolved::FORMAT, ..Resolved::default() };
        envs.iter().try_for_each(|each| each.env.add_to(&mut resolved))?;
        resolved.pin(&mut packages);
        twins.extend(
            envs.iter().map(|each| daemon.envs.twin(daemon, &each.env, &packages)).collect::<Result<Vec<_>>>()?,
        );
        all.push(resolved);
    }
    Ok((all, twins))
}

/// `None` if it needs no packages. With no script, it is for a command.
fn set_of(daemon: &Daemon, caller: &Caller, loaded: &Loaded, script: Option<&Script>) -> Result<Option<Set>> {
    let packages_with = |with_npm: Vec<String>| {
        let (options, standing) = (&Options { with_npm, ..Options::default() }, &Standing::default());
        let ask = Ask {
            skill: Some(&loaded.skill),
            subject: script.map_or(Subject::Command(""), Subject::Script),
            options,
            standing,
        };
        caller.policy.packages_for(&ask).map_err(refused)
    };
    let declared = packages_with(Vec::new())?;
    // Only these languages can have a runner among their packages.
    if declared.is_empty() && !script.is_some_and(|script| script.language.uses_npm()) {
        return Ok(None);
    }
    let needs = Needs::of(daemon, caller, script.map(|script| (loaded, script)), &declared)?;
    let packages = packages_with(Vec::from_iter(needs.runner_package(&declared)))?;
    Ok((!packages.is_empty()).then(|| Set {
        packages,
        needs,
        scripts: Vec::from_iter(script.map(|script| script.name.clone())),
    }))
}
