//! Reviewing skills, and remembering which the user trusts.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use blitz_policy::settings::Size;
use blitz_policy::skill::{Code as ScriptCode, Folder};
use blitz_policy::version::Signer;
use blitz_policy::{Manifest, ManifestEntry, Standing};
use blitz_wire::{Review, Trusted};
use serde_json::json;

use super::listing::ListingBudget;
use super::{Audience, Found, Loaded, Snapshots, Source, describe};
use crate::caller::Caller;
use crate::changes::patch::{self, GitMode, Side};
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::paths::shown;
use crate::store::TrustRecord;
use crate::versions::good_signers;

/// The limit on the text of all the scripts in one review.
const MAX_REVIEWED_BYTES: Size = Size(128 << 20);

pub fn standing(daemon: &Daemon, caller: &Caller, loaded: &Loaded) -> Result<Standing> {
    let skill = &loaded.skill;
    let is_trusted = |hash| daemon.store.is_trusted(hash, caller.workspace.as_deref(), caller.project_settings);
    Ok(Standing {
        trusted: skill.hashes().map(is_trusted).collect::<Result<Vec<_>>>()?.contains(&true),
        owns_name: caller.policy.privileges_name(skill.name()) && owns_name(daemon, caller, loaded)?,
        signers: signers(daemon, caller, loaded)?,
    })
}

fn signers(daemon: &Daemon, caller: &Caller, loaded: &Loaded) -> Result<Vec<Signer>> {
    let Some(version) = loaded.skill.version.as_ref().filter(|_| caller.policy.lists_signers()) else {
        return Ok(Vec::new());
    };
    let stored = daemon.store.read(|db| db.signatures(version.id))?;
    Ok([&stored, &loaded.signatures].into_iter().flat_map(|each| good_signers(version.id, each)).collect())
}

/// A name in the settings means the user's own skill of that name, or else the first that was trusted under it.
fn owns_name(daemon: &Daemon, caller: &Caller, loaded: &Loaded) -> Result<bool> {
    let (name, path) = (loaded.skill.name(), &loaded.files.path);
    let users: Vec<Found> =
        daemon.catalog.named(daemon, caller, name).into_iter().filter(|found| found.source == Source::User).collect();
    let trusted = daemon.store.trusted_as(name)?;
    let first = trusted
        .iter()
        .map(|(folder, _)| folder)
        .find(|folder| users.is_empty() || users.iter().any(|user| user.path == **folder));
    let hash = loaded.skill.content_hash.to_string();
    let is_only_users = matches!(&users[..], [user] if user.path == *path);
    Ok(is_only_users
        || first.is_some_and(|owner| {
            owner == path || trusted.iter().any(|(folder, content)| folder == owner && *content == hash)
        }))
}

pub fn review(daemon: &Daemon, caller: &Caller, found: &Found, loaded: &Loaded) -> Result<Review> {
    let text = |code: &ScriptCode| match code {
        ScriptCode::File(path) if loaded.check_unblocked(&caller.policy.blocked, path).is_err() => String::new(),
        ScriptCode::File(path) => {
            loaded.files.read(path).map_or_else(|problem| problem, |bytes| String::from_utf8_lossy(&bytes).into())
        }
        ScriptCode::Inline(code) => code.clone(),
        ScriptCode::Remote { .. } => String::new(),
    };
    let (mut code, mut code_bytes) = (Vec::new(), 0);
    for script in &loaded.skill.scripts {
        let script_text = text(&script.code);
        code_bytes += script_text.len() as u64;
        if code_bytes > MAX_REVIEWED_BYTES.0 {
            let message = format!("the scripts of {} exceed {MAX_REVIEWED_BYTES}", loaded.skill.name());
            return Err(Code::TooLarge.error(message, "Move data files out of scripts/."));
        }
        code.push((script.name.clone(), script_text));
    }
    let earlier = daemon.store.last_trusted_in(&loaded.files.path)?.filter(|earlier| *earlier != loaded.files.manifest);
    daemon.snapshots.take(daemon, caller, loaded, None)?;
    Ok(Review {
        skill: describe::show(daemon, caller, found, loaded, Audience::default())?,
        code,
        diff: earlier
            .map(|earlier| diff(daemon, &earlier, &loaded.files.manifest))
            .transpose()
            .doing("compare with what was trusted")?,
    })
}

fn diff(daemon: &Daemon, old: &Manifest, new: &Manifest) -> io::Result<String> {
    // The outer `None` is for a file that is not stored, such as a blocked one.
    fn side<'a>(daemon: &Daemon, key: &'a str, manifest: &'a Manifest) -> Option<Option<Side<'a>>> {
        Some(match manifest.files.get(key) {
            None => None,
            Some(ManifestEntry::Link { link }) => Some(Side::link(Path::new(key), link.as_bytes())),
            Some(ManifestEntry::File { sha256, executable }) => {
                let (object, length) = Snapshots::object(daemon, *sha256, *executable)?;
                let mode = if *executable { GitMode::Executable } else { GitMode::File };
                let open = move || Ok(Box::new(std::fs::File::open(&object)?) as Box<dyn Read>);
                Some(Side { path: Path::new(key), mode, length, open: Box::new(open) })
            }
        })
    }
    let mut text = Vec::new();
    let keys: BTreeSet<&String> = old.files.keys().chain(new.files.keys()).collect();
    for key in keys.into_iter().filter(|key| old.files.get(*key) != new.files.get(*key)) {
        match side(daemon, key, old).zip(side(daemon, key, new)) {
            Some((old, new)) => patch::write_file(old.as_ref(), new.as_ref(), false, &mut text)?,
            None => text.extend(format!("{key:?} has changed, and its content is not shown\n").bytes()),
        }
    }
    Ok(String::from_utf8_lossy(&text).into())
}

/// Trusts skills as they stand. With `as_project`, that holds in this workspace and under its present settings.
pub fn trust(
    daemon: &Daemon,
    caller: &Caller,
    skills: &[Arc<Loaded>],
    reviewed: Option<&[String]>,
    as_project: bool,
) -> Result<Vec<Trusted>> {
    let project = as_project
        .then(|| caller.require_workspace())
        .transpose()?
        .map(|workspace| (workspace, caller.project_settings));
    for loaded in skills {
        if reviewed.is_some_and(|hashes| !hashes.contains(&loaded.skill.content_hash.to_string())) {
            return Err(Code::Conflict
                .error(format!("{} has changed since it was shown", loaded.skill.name()), "Review it again."));
        }
        // A later review shows what differs from this copy.
        daemon.snapshots.take(daemon, caller, loaded, None)?;
    }
    let trusted: Vec<Trusted> = skills.iter().map(|loaded| outcome(loaded, true)).collect();
    daemon.store.write(|db| {
        for Loaded { skill, files, .. } in skills.iter().map(Arc::as_ref) {
            db.trust(&TrustRecord {
                content_hash: skill.content_hash,
                path: &files.path,
                name: skill.name(),
                project,
                manifest: &files.manifest,
            })?;
        }
        db.audit("trust", None, &json!({"skills": trusted, "project": project.map(|(workspace, _)| shown(workspace))}))
    })?;
    Ok(trusted)
}

pub fn untrust(daemon: &Daemon, loaded: &Loaded) -> Result<Trusted> {
    let untrusted = outcome(loaded, false);
    daemon.store.write(|db| {
        db.untrust(loaded.skill.content_hash, &loaded.files.path)?;
        db.audit("untrust", None, &json!({"skills": [&untrusted]}))
    })?;
    Ok(untrusted)
}

/// Skills that were trusted one by one stay so.
pub fn untrust_project(daemon: &Daemon, caller: &Caller) -> Result<Vec<Trusted>> {
    let workspace = caller.require_workspace()?;
    daemon.store.write(|db| {
        db.untrust_project(workspace)?;
        db.audit("untrust", None, &json!({"project": shown(workspace)}))
    })?;
    project_skills(daemon, caller)
        .iter()
        .map(|loaded| Ok(outcome(loaded, standing(daemon, caller, loaded)?.trusted)))
        .collect()
}

/// Those that can be read.
pub fn project_skills(daemon: &Daemon, caller: &Caller) -> Vec<Arc<Loaded>> {
    let found = daemon.catalog.all(daemon, caller).into_iter().filter(|found| found.source == Source::Project);
    let mut budget = ListingBudget::new();
    found.filter_map(|found| budget.load_skill(daemon, &found).ok()).collect()
}

fn outcome(loaded: &Loaded, trusted: bool) -> Trusted {
    Trusted { name: loaded.skill.name().into(), content_hash: loaded.skill.content_hash.to_string(), trusted }
}
