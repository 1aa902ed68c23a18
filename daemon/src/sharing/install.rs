//! Requests to install, update and remove skills. Only a folder with a receipt is ever removed.

use std::path::{Path, PathBuf};

use blitz_policy::did_you_mean;
use blitz_policy::registry::{Offer, is_older};
use blitz_wire::{InstallRequest, InstallState, Installed};

use super::git;
use super::installer::{Installer, outline};
use super::receipt::{Origin, Receipt};
use super::registries::{self, Fetched, Source};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::files::Root;
use crate::paths::shown;
use crate::skills::Shelf;

pub fn install(daemon: &Daemon, caller: &Caller, request: &InstallRequest) -> Result<Installed> {
    let installer = Installer { daemon, caller, request, for_user: !request.project };
    let source = request.source.as_deref().unwrap_or_default().trim();
    if let Some(git::Address { url, path, revision }) = git::Address::parse(caller, source)? {
        let address =
            git::Address { url, path: request.path.clone().or(path), revision: request.revision.clone().or(revision) };
        let installed = installer.take_from_git(&address, None)?;
        return daemon.store.approve_install(std::slice::from_ref(&installed.source)).map(|()| installed);
    }
    let Some((registry, name)) =
        source.split_once('/').filter(|_| request.path.is_none() && request.revision.is_none())
    else {
        let hint = "Give REGISTRY/NAME, as `blitz skills search` shows it. --path and --rev go with a git URL.";
        return Err(Code::InvalidInput.error(format!("`{source}` names neither a registry nor a git repository"), hint));
    };
    let (name, version) = name.split_once('@').map_or((name, None), |(name, version)| (name, Some(version)));
    let source = Source::new(daemon, caller, registries::named(daemon, registry)?, &request.tokens)?;
    let fetched = source.fetch()?;
    installer.take_from_registry(&source, &fetched, offer(&source, &fetched, name, version)?)
}

fn offer<'a>(
    source: &Source<'_>,
    Fetched { index, .. }: &'a Fetched,
    name: &str,
    version: Option<&str>,
) -> Result<&'a Offer> {
    let (registry, versions) = (&source.registry.name, index.skills.get(name).map_or(&[][..], Vec::as_slice));
    versions.iter().rfind(|each| version.is_none_or(|wanted| each.version == wanted)).ok_or_else(|| {
        if let Some((_, problem)) = index.broken.iter().find(|(each, _)| each == name) {
            return Code::InvalidSkill.error(
                format!("the entry in {registry} cannot be used: {problem}"),
                "Tell whoever runs that registry.",
            );
        }
        let hint = match versions {
            [] => format!(
                "{}`blitz skills search` shows what it has.",
                did_you_mean(name, index.skills.keys().map(String::as_str))
            ),
            _ => format!("It has {}.", Vec::from_iter(versions.iter().map(|each| each.version.as_str())).join(", ")),
        };
        Code::SkillNotFound.error(
            format!("{registry} has no `{name}{}`", version.map(|version| format!("@{version}")).unwrap_or_default()),
            hint,
        )
    })
}

/// The installed skills that a request names, or all of them.
fn installed<'a>(
    daemon: &'a Daemon,
    caller: &'a Caller,
    request: &'a InstallRequest,
) -> Result<Vec<(Installer<'a>, PathBuf, Receipt)>> {
    let mut all = Vec::new();
    for for_user in [true, false].into_iter().filter(|for_user| !(request.project && *for_user)) {
        let Some(shelf) = Shelf::locate(daemon, caller, for_user) else { continue };
        let names = Root::open(&shelf).and_then(crate::files::list).doing(format_args!("list {}", shown(&shelf)))?;
        let installer = Installer { daemon, caller, request, for_user };
        all.extend(
            names
                .iter()
                .map(|name| shelf.join(name))
                .filter_map(|path| Receipt::of(&path).map(|receipt| (installer, path, receipt))),
        );
    }
    // `REGISTRY/NAME` is what it was installed as.
    let names = Vec::from_iter(request.words.iter().filter_map(|word| word.rsplit('/').next()));
    if let Some(name) = names.iter().find(|name| !all.iter().any(|(.., receipt)| receipt.name == **name)) {
        let hint = "`blitz skills list` shows where each skill is from. Other folders are yours to change or remove.";
        return Err(
            Code::SkillNotFound.error(format!("no skill `{name}` was installed from a registry or a repository"), hint)
        );
    }
    all.retain(|(.., receipt)| names.is_empty() || names.contains(&receipt.name.as_str()));
    Ok(all)
}

/// Where only one skill is named, its failure is the request's.
pub fn update(daemon: &Daemon, caller: &Caller, request: &InstallRequest) -> Result<Vec<Installed>> {
    let (all, mut indexes) = (installed(daemon, caller, request)?, std::collections::HashMap::new());
    let mut update = |installer: Installer<'_>, folder: &Path, receipt: &Receipt| match &receipt.origin {
        Origin::Registry { url, version, sha256, .. } => {
            let gone = || {
                Code::NotFound.error(
                    format!("{} came from {url}, which is not among your registries", receipt.name),
                    "Add it with `blitz skills registry add`.",
                )
            };
            let registry = registries::list(daemon)?
                .into_iter()
                .find(|each| each.url.split('?').next() == Some(url))
                .ok_or_else(gone)?;
            let source = Source::new(daemon, caller, registry, &request.tokens)?;
            let fetched = indexes.entry(url.clone()).or_insert_with(|| source.fetch()).clone()?;
            let is_verified = installer.is_verified(folder, receipt)?;
            match offer(&source, &fetched, &receipt.name, None)? {
                offer if is_verified && (offer.sha256 == *sha256 || is_older(&offer.version, version)) => {
                    installer.outcome(folder, receipt, InstallState::Current)
                }
                offer if is_older(&offer.version, version) && !request.force => {
                    let (name, registry) = (&receipt.name, &source.registry.name);
                    let message = format!(
                        "the receipt of {name} claims version {version}, which cannot be verified: the newest in {registry} is {}",
                        offer.version
                    );
                    Err(Code::Conflict.error(message, "Pass --force to replace it with that version."))
                }
                offer => installer.take_from_registry(&source, &fetched, offer),
            }
        }
        // A project's receipt may have been written by anyone, and git would use the user's logins.
        Origin::Git { url, .. } if !daemon.store.is_install_approved(std::slice::from_ref(url))? => {
            Err(Code::NeedsApproval.error(
                format!("{} says that it came from {url}, from which you have installed nothing", receipt.name),
                "If you know that repository, run `blitz skills install` with its URL once.",
            ))
        }
        Origin::Git { url, path, revision, .. } => installer.take_from_git(
            &git::Address { url: url.clone(), path: Some(path.clone()), revision: revision.clone() },
            Some((folder, receipt)),
        ),
    };
    let outcomes = all.iter().map(|(installer, folder, receipt)| match update(*installer, folder, receipt) {
        Err(error) if all.len() > 1 || request.words.is_empty() => {
            Ok(Installed { error: Some(error), ..outline(folder, receipt, InstallState::Failed) })
        }
        outcome => outcome,
    });
    outcomes.collect()
}

/// Where the user and the project both have a skill of that name, the user's goes.
pub fn uninstall(daemon: &Daemon, caller: &Caller, request: &InstallRequest) -> Result<Vec<Installed>> {
    if request.words.is_empty() {
        return Err(Code::InvalidInput.error("the request names no skill", "Give `words`."));
    }
    let (mut all, mut seen) = (installed(daemon, caller, request)?, std::collections::HashSet::new());
    all.retain(|(.., receipt)| seen.insert(receipt.name.clone()));
    all.iter().try_for_each(|(installer, folder, receipt)| installer.check_unedited(receipt, folder, folder))?;
    let remove = |(installer, folder, receipt): &(Installer<'_>, PathBuf, Receipt)| {
        let (shelf, name) = (Shelf::open(daemon, caller, installer.for_user)?, &receipt.name);
        shelf.put_aside(name, name).doing(format_args!("remove {}", shown(folder)))?;
        installer
            .check_unedited(receipt, &shelf.aside(name), folder)
            .inspect_err(|_| drop(shelf.publish(name, name)))?;
        let removed = outline(folder, receipt, InstallState::Removed);
        daemon.store.audit("uninstall", None, &removed).map(|()| removed)
    };
    all.iter().map(remove).collect()
}
