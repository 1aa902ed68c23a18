//! What an installed skill says of where it came from. It lies within the skill, and so is swapped in with it.
//!
//! Anyone can write such a file in a project, so it counts only where the store has a record of the same install.

use std::io;
use std::path::Path;

use blitz_policy::{Digest, is_git};
use serde::{Deserialize, Serialize};

use crate::daemon::Daemon;
use crate::error::Result;
use crate::files::{Root, read_limited};
use crate::skills::{Folders, Loaded};

const FILE: &str = ".blitz/install.json";
const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 32 << 10;
/// Starts the key of each record among the approved installs. It is neither a requirement nor a URL.
const RECORD_TAG: &str = "receipt format 1";

#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
    format: u32,
    /// Of its folder. A copy under another name is the user's own.
    pub name: String,
    pub origin: Origin,
    pub(super) content_hash: Digest,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Origin {
    Registry { registry: String, url: String, version: String, sha256: Digest, castor_id: Option<String> },
    Git { url: String, path: String, revision: Option<String>, commit: String },
}

impl Origin {
    /// The registry or repository, and the version or commit.
    pub fn summary(&self) -> (String, String) {
        match self {
            Self::Registry { registry, version, .. } => (registry.clone(), version.clone()),
            Self::Git { url, commit, .. } => (url.clone(), commit.clone()),
        }
    }

    pub fn url(&self) -> &str {
        let (Self::Registry { url, .. } | Self::Git { url, .. }) = self;
        url
    }
}

impl Receipt {
    pub(super) fn new(name: &str, origin: Origin, content_hash: Digest) -> Self {
        Self { format: FORMAT, name: name.into(), origin, content_hash }
    }

    /// `None` for a directory without a well-formed receipt. The result is unverified.
    pub fn of(folder: &Path) -> Option<Self> {
        let root =
            Root::open(folder.parent()?).and_then(|shelf| shelf.folder(folder.file_name().unwrap_or_default())).ok()?;
        let bytes = root.read(FILE).and_then(|file| read_limited(file, MAX_BYTES)).ok()?;
        let receipt: Self = serde_json::from_slice(blitz_policy::registry::without_bom(&bytes)).ok()?;
        (receipt.format == FORMAT && folder.file_name()? == receipt.name.as_str()).then_some(receipt)
    }

    fn to_record_key(&self) -> [String; 2] {
        [RECORD_TAG.into(), Digest::of_json(self).to_string()]
    }

    /// Records that this daemon has fetched `content_hash` from `origin`.
    pub(super) fn record_install(&self, daemon: &Daemon) -> Result {
        daemon.store.approve_install(&self.to_record_key())
    }

    /// Whether `loaded` is known to come from `origin`. A project's copy must be unchanged, for anyone may have edited it.
    pub fn is_verified_for(&self, daemon: &Daemon, loaded: &Loaded) -> Result<bool> {
        if daemon.paths.skills.canonicalize().is_ok_and(|skills| loaded.files.path.parent() == Some(&skills)) {
            return Ok(true);
        }
        Self::import_audited_installs(daemon)?;
        Ok(loaded.skill.content_hash == self.content_hash && daemon.store.is_install_approved(&self.to_record_key())?)
    }

    /// Release 0.4.0 recorded its installs only in the audit chain. This copies them once.
    fn import_audited_installs(daemon: &Daemon) -> Result {
        let marker = [RECORD_TAG.into(), "imported".into()];
        if daemon.store.is_install_approved(&marker)? {
            return Ok(());
        }
        let audited = daemon.store.read(|db| db.list_audited_installs())?;
        let mut receipts = audited.iter().filter_map(|data| serde_json::from_str::<Self>(data).ok());
        receipts.try_for_each(|receipt| receipt.record_install(daemon))?;
        daemon.store.approve_install(&marker)
    }

    pub(super) fn write(&self, folder: &Root) -> io::Result<()> {
        folder.make_folder(".blitz", 0o755)?;
        folder.write(FILE, 0o644, (serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    /// That includes what the content hash leaves out, such as a repository that the user has made there.
    pub(super) fn is_edited(&self, folder: &Path) -> bool {
        let mut has_more = false;
        let walked = Root::open(folder).and_then(|root| {
            root.walk(Path::new(""), |_, path, _| {
                has_more |= is_git(path)
                    || (path.parent().is_some_and(|parent| parent.ends_with(".blitz")) && path != Path::new(FILE));
                Ok(!has_more)
            })
        });
        has_more
            || walked.is_err()
            || !Folders::load_afresh(folder).is_ok_and(|loaded| loaded.skill.content_hash == self.content_hash)
    }
}
