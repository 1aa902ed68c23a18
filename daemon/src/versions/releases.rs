//! Releases: one version for each of some skills, under a name that never comes to mean others.

use std::collections::BTreeMap;

use blitz_policy::Digest;
use blitz_policy::registry::check_version;
use blitz_wire::{Pin, Release, VersionRequest};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Error, Result};
use crate::store::{ReleaseRecord, Which, timestamp};

pub fn create(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Release> {
    let (workspace, name) = (caller.require_workspace()?, super::name_in(request)?);
    let invalid = |message: String, hint: &str| Code::InvalidInput.error(message, hint);
    if check_version(&name).is_err() || name.parse::<Digest>().is_ok() {
        return Err(invalid(format!("`{name}` cannot name a release"), "Use up to 64 letters, digits and `-_.+`."));
    }
    let mut pins = BTreeMap::new();
    for written in &request.pins {
        let record = super::find(daemon, caller, written).map_err(|error| match error.code {
            Code::SkillNotFound => Error { code: Code::InvalidInput, ..error },
            _ => error,
        })?;
        if let Some(other) = pins.insert(record.name.clone(), record.id).filter(|other| *other != record.id) {
            return Err(invalid(
                format!("{other} and {} are both versions of {}", record.id, record.name),
                "Pin one of them.",
            ));
        }
    }
    if pins.is_empty() {
        return Err(invalid("the release pins nothing".into(), "Pass --pin."));
    }
    let digest = Digest::of_json(&serde_json::json!({"format": 1, "pins": pins})).to_string();
    let new = ReleaseRecord { name, digest, created: timestamp(), pins };
    let (record, created) = daemon.store.write(|db| {
        for id in new.pins.values() {
            db.versions(workspace, Which::Starting(&id.to_string()))?
                .into_iter()
                .try_for_each(|each| super::unless_retired(each).map(drop))?;
        }
        match db.releases(workspace, Some(&new.name))?.pop() {
            Some(earlier) if earlier.digest == new.digest => Ok((earlier, false)),
            Some(_) => {
                Err(Code::Conflict.error(format!("the release {} pins other versions", new.name), "Choose a new name."))
            }
            None => db.add_release(workspace, &new).map(|()| (new, true)),
        }
    })?;
    Ok(Release { created, ..view(daemon, caller, record)? })
}

fn view(
    daemon: &Daemon,
    caller: &Caller,
    ReleaseRecord { name, digest, created, pins }: ReleaseRecord,
) -> Result<Release> {
    let pin = |id: &Digest| {
        super::find(daemon, caller, &id.to_string()).map(|each| Pin {
            name: each.name,
            version: each.number,
            id: id.to_string(),
            status: each.status,
        })
    };
    Ok(Release {
        name,
        digest,
        created: false,
        created_at: created,
        pins: pins.values().map(pin).collect::<Result<_>>()?,
    })
}

/// By its name or its digest.
pub fn find(daemon: &Daemon, caller: &Caller, wanted: &str) -> Result<ReleaseRecord> {
    let workspace = caller.require_workspace()?;
    let missing = || {
        Code::NotFound.error(format!("this workspace has no release `{wanted}`"), "`blitz release list` shows them.")
    };
    daemon.store.read(|db| db.releases(workspace, Some(wanted)))?.into_iter().next().ok_or_else(missing)
}

pub fn show(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Release> {
    view(daemon, caller, find(daemon, caller, &super::name_in(request)?)?)
}

pub fn list(daemon: &Daemon, caller: &Caller, _: &VersionRequest) -> Result<Vec<Release>> {
    let workspace = caller.require_workspace()?;
    daemon
        .store
        .read(|db| db.releases(workspace, None))?
        .into_iter()
        .map(|record| view(daemon, caller, record))
        .collect()
}

impl ReleaseRecord {
    /// A skill that the release does not pin is never looked for elsewhere.
    pub fn pin(&self, skill: &str) -> Result<Digest> {
        self.pins.get(skill).copied().ok_or_else(|| {
            let names = Vec::from_iter(self.pins.keys().cloned()).join(", ");
            let hint = format!("Give the name alone, of one of these: {names}.");
            Code::SkillNotFound.error(format!("the release {} pins no skill `{skill}`", self.name), hint)
        })
    }
}
