//! Immutable versions of skills, and what builds on them: gates, signatures, playbooks and releases.

mod cut;
mod gates;
pub mod playbooks;
pub mod releases;
mod signing;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use blitz_policy::Digest;
use blitz_wire::{OsText, Signature, Version, VersionRequest, VersionStatus};
pub use cut::cut;
pub use gates::promote;
use parking_lot::Mutex;
pub use signing::{good_signers, sign, verify};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Result};
use crate::skills::Loaded;
use crate::store::{VersionRecord, Which};

/// Fewer digits are a number, or a name.
const MIN_ID_DIGITS: usize = 8;

/// The versions whose stored files this daemon has checked.
#[derive(Default)]
pub struct Versions(Mutex<HashMap<(PathBuf, Digest), Arc<Loaded>>>);

impl Versions {
    pub fn load(&self, daemon: &Daemon, record: &VersionRecord) -> Result<Arc<Loaded>> {
        let known = self.0.lock().get(&(record.workspace.clone(), record.id)).cloned();
        known.map_or_else(|| self.load_afresh(daemon, record), Ok)
    }

    fn load_afresh(&self, daemon: &Daemon, record: &VersionRecord) -> Result<Arc<Loaded>> {
        let key = (record.workspace.clone(), record.id);
        self.0.lock().remove(&key);
        let loaded = Arc::new(Loaded::of_version(daemon, record, daemon.store.read(|db| db.frozen(record.id))?)?);
        self.0.lock().insert(key, loaded.clone());
        Ok(loaded)
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

fn select(daemon: &Daemon, caller: &Caller, which: Which<'_>) -> Result<Vec<VersionRecord>> {
    let workspace = caller.require_workspace()?;
    daemon.store.read(|db| db.versions(workspace, which))
}

fn digits_of(text: &str) -> Option<String> {
    let digits = text.to_lowercase().trim_start_matches("sha256:").to_owned();
    (digits.len() >= MIN_ID_DIGITS && digits.chars().all(|c| c.is_ascii_hexdigit())).then_some(digits)
}

/// The version that `NAME@NUMBER`, `NAME@ID`, `NAME@head`, `NAME` or an id stands for in the caller's workspace.
pub fn find(daemon: &Daemon, caller: &Caller, text: &str) -> Result<VersionRecord> {
    let select = |which: Which<'_>| select(daemon, caller, which);
    let by_id = |text: &str| digits_of(text).map_or(Ok(Vec::new()), |digits| select(Which::Starting(&digits)));
    let head = |name: &str| select(Which::Named(name)).map(|mut all| Vec::from_iter(all.pop()));
    let mut found = match text.rsplit_once('@') {
        Some((name, "head")) => head(name)?,
        Some((name, rest)) if rest.len() < MIN_ID_DIGITS => select(Which::Numbered(name, rest.parse().unwrap_or(0)))?,
        Some((name, rest)) => by_id(rest)?.into_iter().filter(|each| each.name == name).collect(),
        None => Some(by_id(text)?).filter(|found| !found.is_empty()).map_or_else(|| head(text), Ok)?,
    };
    match found.len() {
        1 => Ok(found.remove(0)),
        0 => Err(Code::SkillNotFound.error(
            format!("this workspace has no version `{text}`"),
            "`blitz skills versions` lists them, and `blitz skills cut` makes one.",
        )),
        _ => Err(Code::InvalidInput.error(format!("`{text}` is the start of several ids"), "Give more of it.")),
    }
}

/// `None` if the text is rather a skill's name or folder. No skill can take the place of a version by its name.
pub fn meant_by(daemon: &Daemon, caller: &Caller, text: &str) -> Result<Option<VersionRecord>> {
    let Some((name, _)) = text.rsplit_once('@').filter(|_| !text.contains('/')) else { return Ok(None) };
    match find(daemon, caller, text) {
        Err(_)
            if select(daemon, caller, Which::Named(name)).unwrap_or_default().is_empty()
                && daemon.catalog.resolve(daemon, caller, text.as_ref()).is_ok() =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// The version that has this id or, failing that, the latest that was cut from this content.
pub fn with_hash(daemon: &Daemon, caller: &Caller, hash: Digest) -> Option<VersionRecord> {
    let all = select(daemon, caller, Which::All).ok()?.into_iter();
    all.filter(|each| [each.id, each.content_hash].contains(&hash)).max_by_key(|each| each.id == hash)
}

/// Gives its record as it is now.
pub fn check_in_service(daemon: &Daemon, caller: &Caller, id: Digest) -> Result<VersionRecord> {
    find(daemon, caller, &id.to_string()).and_then(unless_retired)
}

fn unless_retired(record: VersionRecord) -> Result<VersionRecord> {
    match record.status {
        VersionStatus::Retired => Err(Code::Conflict
            .error(format!("{record} ({}) is retired", record.id), "`blitz skills versions` shows the others.")),
        _ => Ok(record),
    }
}

/// `question` must say all that a yes would allow.
fn check_approved(request: &VersionRequest, question: String) -> Result {
    let is_approved = request.yes || request.approved.contains(&question);
    is_approved.then_some(()).ok_or_else(|| Code::NeedsApproval.error(question, "Pass --yes."))
}

fn name_in(request: &VersionRequest) -> Result<String> {
    let missing = || Code::InvalidInput.error("the request names nothing", "Give `name`.");
    request.name.as_ref().map(OsText::to_string).ok_or_else(missing)
}

fn view(daemon: &Daemon, caller: &Caller, record: &VersionRecord) -> Result<Version> {
    let signature = |(signer, signature): (String, String)| Signature {
        trusted: signer.parse().is_ok_and(|key| caller.policy.trusts_signer(key)),
        signer,
        signature,
    };
    daemon.store.read(|db| {
        Ok(Version {
            id: record.id.to_string(),
            name: record.name.clone(),
            version: record.number,
            status: record.status,
            origin: if record.is_playbook { "playbook" } else { "folder" }.into(),
            head: record.is_head,
            created: false,
            created_at: record.created.clone(),
            content_hash: record.content_hash.to_string(),
            evidence: db.evidence(record)?,
            signatures: db.signatures(record.id)?.into_iter().map(signature).collect(),
            snapshot: None,
        })
    })
}

/// As it is after a change.
fn view_again(daemon: &Daemon, caller: &Caller, record: &VersionRecord) -> Result<Version> {
    view(daemon, caller, &find(daemon, caller, &record.id.to_string())?)
}

pub fn list(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Vec<Version>> {
    let name = request.name.as_ref().map(OsText::to_string);
    let records = select(daemon, caller, name.as_deref().map_or(Which::All, Which::Named))?;
    match name.filter(|_| records.is_empty()) {
        Some(name) if name.contains('@') || digits_of(&name).is_some() => {
            let record = find(daemon, caller, &name)?;
            let snapshot = serde_json::to_value(daemon.store.read(|db| db.frozen(record.id))?).ok();
            Ok(vec![Version { snapshot, ..view(daemon, caller, &record)? }])
        }
        Some(name) => {
            let (_, loaded, _) = crate::skills::open(daemon, caller, name.as_ref())?;
            select(daemon, caller, Which::Named(loaded.skill.name()))?
                .iter()
                .map(|record| view(daemon, caller, record))
                .collect()
        }
        None => records.iter().map(|record| view(daemon, caller, record)).collect(),
    }
}

pub fn retire(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Version> {
    let name = name_in(request)?;
    let record = find(daemon, caller, &name)?;
    if record.name == name {
        return Err(Code::InvalidInput
            .error("retiring cannot be undone, so the version must be named", format!("The head is {record}.")));
    }
    daemon.store.write(|db| db.set_status(&record, VersionStatus::Retired))?;
    view_again(daemon, caller, &record)
}
