//! Fetching one skill and putting it in its place. Only a folder with a receipt is ever replaced.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use blitz_policy::registry::{Offer, check_name};
use blitz_wire::{InstallRequest, InstallState, Installed};

use super::receipt::{Origin, Receipt};
use super::registries::{Fetched, Source};
use super::{archive, git};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::download::{self, Download};
use crate::error::{Code, Doing, Error, Result};
use crate::files::{Root, copy_hashed};
use crate::paths::shown;
use crate::skills::{self, Folders, Shelf, review};

const MAX_ARCHIVE_BYTES: u64 = 1 << 30;
/// The name of a staged skill that must name itself.
const UNNAMED: &str = "-";

/// One request, for the user's folder or the project's.
#[derive(Clone, Copy)]
pub(super) struct Installer<'a> {
    pub daemon: &'a Daemon,
    pub caller: &'a Caller,
    pub request: &'a InstallRequest,
    pub for_user: bool,
}

pub(super) fn outline(folder: &Path, receipt: &Receipt, state: InstallState) -> Installed {
    let (source, version) = receipt.origin.summary();
    Installed {
        name: receipt.name.clone(),
        path: shown(folder),
        state,
        source,
        version,
        previous: None,
        needs_review: false,
        error: None,
    }
}

fn not_unpacked(from: &str, error: io::Error) -> Error {
    let code = match error.kind() {
        ErrorKind::FileTooLarge => Code::TooLarge,
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            return Err::<(), _>(error).doing("unpack the skill").unwrap_err();
        }
        _ => Code::InvalidSkill,
    };
    code.error(format!("nothing was installed from {from}: {error}"), "Tell whoever publishes that skill.")
}

impl Installer<'_> {
    pub(super) fn take_from_registry(
        &self,
        source: &Source<'_>,
        fetched: &Fetched,
        offer: &Offer,
    ) -> Result<Installed> {
        let Offer { name, version, sha256, castor_id, .. } = offer.clone();
        let url = download::follow(&fetched.base, &offer.archive_url)?;
        let opened =
            Download { token: source.download.token.clone(), patience: Duration::from_secs(3600), ..source.download }
                .open(&url, &[])?;
        let (file, label) = (
            tempfile::tempfile_in(&self.daemon.paths.temporary).doing("keep the archive")?,
            format!("{}/{name}", source.registry.name),
        );
        let declared = opened.headers.get("content-length").and_then(|length| length.to_str().ok()?.parse().ok());
        let copied = (declared <= Some(MAX_ARCHIVE_BYTES))
            .then(|| copy_hashed(io::Read::take(opened.body, MAX_ARCHIVE_BYTES + 1), &file));
        match copied
            .transpose()
            .map_err(|error| download::failed(&label, error))?
            .filter(|(_, length)| *length <= MAX_ARCHIVE_BYTES)
        {
            None => {
                return Err(Code::TooLarge.error(
                    format!("the archive of {label} is larger than 1 GB"),
                    "Tell whoever publishes that skill.",
                ));
            }
            Some((actual, _)) if actual != sha256 => {
                let message = format!("the archive of {label} has the SHA-256 {actual}, and the index says {sha256}");
                return Err(
                    Code::InvalidSkill.error(message, "Try again. If it stays so, tell whoever runs that registry.")
                );
            }
            Some(_) => {}
        }
        let origin = Origin::Registry {
            registry: source.registry.name.clone(),
            url: source.public_url().into(),
            version,
            sha256,
            castor_id,
        };
        self.put(
            origin,
            |folder| archive::unpack(&file, folder),
            |own| match own == name {
                true => Ok(name.clone()),
                false => Err(format!("its SKILL.md does not have `name: {name}`")),
            },
        )
    }

    pub(super) fn take_from_git(
        &self,
        address: &git::Address,
        earlier: Option<(&Path, &Receipt)>,
    ) -> Result<Installed> {
        let fetched = git::Fetched::new(self.daemon, self.caller, address)?;
        let (url, path, commit) = (git::shown(&address.url), fetched.path.clone(), fetched.commit.clone());
        let folder_name = Path::new(&url)
            .join(&path)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .trim_end_matches(".git")
            .to_owned();
        let origin = Origin::Git { url, path, revision: address.revision.clone(), commit };
        if let Some((folder, receipt)) = earlier
            && receipt.origin == origin
            && self.is_verified(folder, receipt)?
        {
            return self.outcome(folder, receipt, InstallState::Current);
        }
        self.put(
            origin,
            |folder| fetched.unpack(folder),
            |own| {
                let name = earlier
                    .map_or(if check_name(own).is_ok() { own } else { &folder_name }, |(_, receipt)| &receipt.name);
                check_name(name).map(|()| name.into())
            },
        )
    }

    /// `name` is given the one in `SKILL.md`, and gives the folder's.
    fn put(
        &self,
        origin: Origin,
        fill: impl FnOnce(&Root) -> io::Result<()>,
        name: impl FnOnce(&str) -> std::result::Result<String, String>,
    ) -> Result<Installed> {
        let (daemon, from) = (self.daemon, origin.summary().0);
        let shelf = Shelf::open(daemon, self.caller, self.for_user)?;
        let staged = shelf.make_aside(UNNAMED).doing("make a folder for the skill")?;
        fill(&staged).map_err(|error| not_unpacked(&from, error))?;
        let skill = &Folders::load_afresh(&shelf.aside(UNNAMED))?.skill;
        let name = name(skill.name()).map_err(|problem| not_unpacked(&from, io::Error::other(problem)))?;
        let (folder, receipt) = (shelf.path.join(&name), Receipt::new(&name, origin, skill.content_hash));
        receipt.write(&staged).doing("record where the skill came from")?;
        receipt.record_install(daemon)?;

        let source = if self.for_user { skills::Source::User } else { skills::Source::Project };
        let namesakes =
            daemon.catalog.named(daemon, self.caller, skill.name()).into_iter().filter(|found| found.source == source);
        let (earlier, is_taken) = (Receipt::of(&folder), folder.symlink_metadata().is_ok());
        let foreign = (is_taken && earlier.is_none()).then(|| folder.clone());
        if let Some(other) = foreign.or(namesakes.map(|found| found.path).find(|path| *path != folder)) {
            let message = format!("{} has that name, and was not installed by blitz", shown(other));
            return Err(Code::Conflict.error(message, "Rename or move that skill first."));
        }
        let placing = format!("put the skill in {}", shown(&folder));
        let state = match &earlier {
            None => shelf.publish(UNNAMED, &name).doing(placing).map(|()| InstallState::Installed)?,
            Some(earlier) if earlier.origin.url() != receipt.origin.url() && !self.request.force => {
                let message = format!("{} was installed from {}", shown(&folder), earlier.origin.url());
                return Err(Code::Conflict.error(message, "Pass --force to replace it."));
            }
            Some(earlier) => {
                let was = daemon.folders.load(&folder).ok().filter(|was| was.skill.name() != skill.name());
                if let Some(was) = was.filter(|_| !self.request.force && !earlier.is_edited(&folder)) {
                    let message = format!("{} now calls itself {}", was.skill.name(), skill.name());
                    return Err(Code::Conflict.error(message, "Uninstall it, and install it again under that name."));
                }
                self.check_unedited(earlier, &folder, &folder)?;
                shelf.exchange(UNNAMED, &name).doing(placing)?;
                // An edit may have come between the look and the swap.
                self.check_unedited(earlier, &shelf.aside(UNNAMED), &folder)
                    .inspect_err(|_| drop(shelf.exchange(UNNAMED, &name)))?;
                if earlier.origin == receipt.origin && earlier.content_hash == receipt.content_hash {
                    InstallState::Current
                } else {
                    InstallState::Updated
                }
            }
        };
        let previous = earlier.filter(|_| state == InstallState::Updated).map(|earlier| earlier.origin.summary().1);
        daemon.store.audit("skill-install", None, &receipt)?;
        Ok(Installed { previous, ..self.outcome(&folder, &receipt, state)? })
    }

    /// Whether the skill in `directory` is known to come from where `receipt` says.
    pub(super) fn is_verified(&self, directory: &Path, receipt: &Receipt) -> Result<bool> {
        let loaded = self.daemon.folders.load(directory);
        loaded.map_or(Ok(false), |loaded| receipt.is_verified_for(self.daemon, &loaded))
    }

    /// `now_at` is where the skill of `folder` lies at this moment.
    pub(super) fn check_unedited(&self, receipt: &Receipt, now_at: &Path, folder: &Path) -> Result {
        if self.request.force || !receipt.is_edited(now_at) {
            return Ok(());
        }
        let hint = "To keep the edits, move that folder elsewhere. --force drops them.";
        Err(Code::Conflict.error(format!("{} has been edited since it was installed", shown(folder)), hint))
    }

    pub(super) fn outcome(&self, folder: &Path, receipt: &Receipt, state: InstallState) -> Result<Installed> {
        let loaded = self.daemon.folders.load(folder)?;
        let standing = review::standing(self.daemon, self.caller, &loaded)?;
        let is_reviewed = blitz_policy::judge_content(&self.caller.policy, &loaded.skill, &standing).unwrap_or(false);
        Ok(Installed {
            needs_review: !is_reviewed && !loaded.skill.scripts.is_empty(),
            ..outline(folder, receipt, state)
        })
    }
}
