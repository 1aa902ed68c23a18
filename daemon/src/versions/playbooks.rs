//! Playbooks: workflows that are proved by their eval cases, and then frozen as skills.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use blitz_policy::evals::Playbook as Definition;
use blitz_policy::registry::check_name;
use blitz_policy::skill::SKILL_FILE;
use blitz_policy::version::{Frozen, Used, Verified};
use blitz_policy::{Digest, Manifest, ManifestEntry, did_you_mean};
use blitz_wire::{Playbook, Version, VersionRequest, VersionStatus};
use serde_json::json;

use super::gates::{Gates, check_passed};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result, refused};
use crate::files::{Root, read_limited};
use crate::paths::shown;
use crate::store::Attempt;

const FOLDERS: [&str; 2] = ["playbooks", ".agents/playbooks"];
const MAX_BYTES: u64 = 8 << 20;
const MAX_LISTED_BYTES: u64 = 64 << 20;

/// The files of each id, as paths within the workspace.
fn files(workspace: &Path) -> BTreeMap<String, Vec<PathBuf>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for folder in FOLDERS.map(Path::new) {
        let names =
            Root::open(workspace).and_then(|root| root.folder(folder)).and_then(crate::files::list).unwrap_or_default();
        for path in names
            .iter()
            .map(|name| folder.join(name))
            .filter(|path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")))
        {
            all.entry(path.file_stem().unwrap_or_default().to_string_lossy().into()).or_default().push(path);
        }
    }
    all
}

fn read(workspace: &Path, id: &str, paths: &[PathBuf]) -> Result<Definition> {
    check_name(id).map_err(|problem| Code::InvalidInput.error(problem, "Rename the playbook's file."))?;
    let [path] = paths else {
        return Err(Code::Conflict.error(format!("several files are the playbook {id}"), "Rename all but one."));
    };
    let bytes = Root::open(workspace).and_then(|root| read_limited(root.read(path)?, MAX_BYTES));
    Definition::parse(&bytes.doing(format_args!("read {}", shown(path)))?, &shown(path)).map_err(refused)
}

/// By its id, its skill's name or its file.
fn named(caller: &Caller, request: &VersionRequest) -> Result<(String, Vec<PathBuf>, Definition)> {
    let (workspace, name) = (caller.require_workspace()?, super::name_in(request)?);
    let (all, typed) = (files(workspace), caller.absolute(name.as_ref())?.canonicalize().ok());
    let by_file = || all.iter().find(|(_, paths)| paths.iter().any(|path| Some(workspace.join(path)) == typed));
    let (id, paths) = all
        .get_key_value(&name)
        .or_else(|| all.get_key_value(name.strip_prefix("playbook-")?))
        .or_else(by_file)
        .ok_or_else(|| {
            let hint = format!(
                "{}A playbook is the file playbooks/NAME.toml.",
                did_you_mean(&name, all.keys().map(String::as_str))
            );
            Code::NotFound.error(format!("there is no playbook `{name}`"), hint)
        })?;
    Ok((id.clone(), paths.clone(), read(workspace, id, paths)?))
}

fn is_promoted(attempt: &Attempt, definition: &Definition) -> bool {
    attempt.evidence.passed && attempt.definition == Digest::of_json(definition)
}

fn view(daemon: &Daemon, workspace: &Path, id: &str, paths: &[PathBuf]) -> Result<Playbook> {
    let (attempt, version) = daemon.store.read(|db| db.playbook(workspace, id))?.unzip();
    let mut view = Playbook {
        id: id.into(),
        path: shown(workspace.join(&paths[0])),
        skill_version_id: version.flatten(),
        ..Playbook::default()
    };
    match read(workspace, id, paths) {
        Err(error) => view.problem = Some(error.message),
        Ok(definition) => {
            if let Some(Attempt { verified, .. }) = attempt.as_ref().filter(|attempt| is_promoted(attempt, &definition))
            {
                let layers = ["system", "user", "project"].into_iter().zip(verified.policy_hashes);
                view.policy_hashes = layers.map(|(layer, hash)| (layer.into(), hash.to_string())).collect();
                (view.promoted, view.configuration_digest) = (true, Some(verified.configuration_digest.to_string()));
            }
            (view.description, view.trigger) = (definition.description, definition.trigger);
        }
    }
    Ok(Playbook { evidence: attempt.map(|attempt| attempt.evidence), ..view })
}

pub fn list(daemon: &Daemon, caller: &Caller, _: &VersionRequest) -> Result<Vec<Playbook>> {
    let workspace = caller.require_workspace()?;
    let files = files(workspace);
    let sizes = files.values().filter_map(|paths| workspace.join(paths.first()?).symlink_metadata().ok());
    if sizes.map(|metadata| metadata.len().min(MAX_BYTES)).sum::<u64>() > MAX_LISTED_BYTES {
        let message = format!("the workspace's playbooks exceed {} MB together", MAX_LISTED_BYTES >> 20);
        return Err(Code::TooLarge.error(message, "Remove some, or shorten their cases."));
    }
    files.iter().map(|(id, paths)| view(daemon, workspace, id, paths)).collect()
}

/// A skill that is named without a version is cut, so that the cases run the very bytes that are frozen.
fn pin(daemon: &Daemon, caller: &Caller, written: &str, request: &VersionRequest) -> Result<Used> {
    let (skill, script) = written.split_once('/').map_or((written, None), |(skill, script)| (skill, Some(script)));
    let record = super::meant_by(daemon, caller, skill)?
        .map_or_else(|| super::cut::cut_folder(daemon, caller, skill.as_ref(), request).map(|cut| cut.0), Ok)?;
    let loaded = daemon.versions.load(daemon, &record)?;
    Ok(Used {
        script: loaded.skill.script(script, &loaded.files).map_err(refused)?.name,
        skill: record.name,
        version: record.id,
    })
}

pub fn promote(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Playbook> {
    let ((id, paths, definition), workspace) = (named(caller, request)?, caller.require_workspace()?);
    let scripts: Vec<Used> =
        definition.scripts.iter().map(|written| pin(daemon, caller, written, request)).collect::<Result<_>>()?;
    let Definition { trigger, context, mut cases, .. } = definition.clone();
    // A case may name its script just as the list does.
    for script in cases.iter_mut().filter_map(|case| case.script.as_mut()) {
        definition
            .scripts
            .iter()
            .position(|written| written == script)
            .inspect(|index| *script = scripts[*index].to_string());
    }
    let policy_hashes = caller.policy.layer_hashes;
    let configuration_digest = Digest::of_json(
        &json!({"trigger": trigger, "context": context, "scripts": scripts, "cases": cases, "policy_hashes": policy_hashes}),
    );
    let verified = Verified { trigger, context, scripts, cases, policy_hashes, configuration_digest };
    let evidence = Gates { daemon, caller, request }.of_playbook(&verified)?;
    let attempt = Attempt { definition: Digest::of_json(&definition), verified, evidence };
    daemon.store.write(|db| db.add_attempt(workspace, &id, &attempt))?;
    check_passed(&format!("the playbook {id}"), &attempt.evidence)?;
    view(daemon, workspace, &id, &paths)
}

/// Its gates have passed, so the version is eligible from the start.
pub fn convert(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Version> {
    let ((id, paths, definition), workspace) = (named(caller, request)?, caller.require_workspace()?);
    let attempt = daemon.store.read(|db| db.playbook(workspace, &id))?.map(|(attempt, _)| attempt);
    let Attempt { verified, evidence, .. } =
        attempt.filter(|attempt| is_promoted(attempt, &definition)).ok_or_else(|| {
            Code::Conflict.error(
                format!("the playbook {id} has not been promoted as it now stands"),
                format!("Run `blitz playbook promote {id}`."),
            )
        })?;
    verified.scripts.iter().try_for_each(|used| super::check_in_service(daemon, caller, used.version).map(drop))?;
    let name = format!("playbook-{id}");
    let text = instructions(&name, &verified);
    let manifest = Manifest {
        files: [(SKILL_FILE.into(), ManifestEntry::File { sha256: Digest::of(&text), executable: false })].into(),
    };
    let (content_hash, frozen) =
        (manifest.content_hash(), Frozen { playbook: Some(verified), ..Frozen::new(name, manifest.files) });
    let (record, created) = daemon.snapshots.keep_text(daemon, &text, || {
        daemon.store.write(|db| {
            let (record, created) = db.add_version(workspace, &frozen, content_hash, &workspace.join(&paths[0]))?;
            if created {
                db.add_evidence(&record, &evidence).and_then(|()| db.set_status(&record, VersionStatus::Eligible))?;
            }
            db.pin_playbook(workspace, &id, record.id).map(|()| (record, created))
        })
    })?;
    Ok(Version { created, ..super::view_again(daemon, caller, &record)? })
}

/// The `SKILL.md` by which an agent reads it. It is part of the version's id, so its wording is fixed.
fn instructions(name: &str, Verified { trigger, context, scripts, .. }: &Verified) -> String {
    let description = json!(trigger.split_whitespace().collect::<Vec<_>>().join(" "));
    let scripts = String::from_iter(scripts.iter().map(|used| format!("- {used}\n")));
    format!("---\nname: {name}\ndescription: {description}\n---\n{}\n\nScripts:\n\n{scripts}", context.trim())
}
