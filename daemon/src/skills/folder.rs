//! A skill's folder, hashed. It is hashed again only where something has changed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_policy::imports::Imports;
use blitz_policy::settings::{Policy, Size};
use blitz_policy::skill::{Folder, Script, Skill};
use blitz_policy::{Digest, Manifest, ManifestEntry};
use parking_lot::Mutex;
use rustix::fs::FileType;

use super::blocked::is_blocked;
use super::fingerprints::{Detection, Fingerprints};
use super::objects::name_of;
use super::snapshot::naming;
use super::{Snapshot, Snapshots};
use crate::daemon::Daemon;
use crate::error::{Code, Result};
use crate::files::{Root, Stamp, Time, copy_hashed, in_parallel, kind, read_limited};
use crate::jobs::Provenance;
use crate::paths::{lexical, link_escapes, shown};
use crate::sharing::Receipt;
use crate::store::VersionRecord;
use blitz_policy::registry::NOT_CONTENT;
use blitz_policy::version::{Frozen, Pinned, Verified};

pub const MAX_FILES: usize = 200_000;
pub const MAX_BYTES: Size = Size(4 << 30);
/// For a file that is read whole.
pub(super) const MAX_READ_BYTES: u64 = 32 << 20;

pub struct Loaded {
    pub skill: Skill,
    pub files: Files,
    pub installed: Option<Receipt>,
    pub version: Option<Versioned>,
    /// Those that came with it from another machine.
    pub(super) signatures: Vec<(String, String)>,
    /// The copies made of it so far.
    pub(super) snapshots: Mutex<Vec<Arc<Snapshot>>>,
    imports: Mutex<HashMap<String, Arc<Imports>>>,
}

pub struct Versioned {
    pub record: VersionRecord,
    pub playbook: Option<Verified>,
}

impl Loaded {
    /// Reads every stored file of a version, and fails if one is not as it was cut.
    pub fn of_version(daemon: &Daemon, record: &VersionRecord, frozen: Frozen) -> Result<Self> {
        let objects = daemon.paths.store.join("objects");
        let own = frozen.files.iter().filter_map(|(key, entry)| Some((key.as_str(), name_of(entry)?)));
        let downloads = frozen.downloads.iter().map(|sha256| ("a script from its `storage_uri`", sha256.to_string()));
        let stored = Vec::from_iter(own.chain(downloads));
        let stamps = in_parallel(&stored, |(key, name)| {
            let (path, named) = (objects.join(name), |error| io::Error::other(format!("{key}: {error}")));
            if !name.starts_with(
                &File::open(&path).and_then(|file| copy_hashed(file, io::sink())).map_err(named)?.0.to_string(),
            ) {
                Snapshots::discard(daemon, &path);
                return Err(named(io::Error::other("its content has changed")));
            }
            Ok((key.to_string(), Stamp::of(&rustix::fs::stat(path)?)))
        });
        let stamps = stamps.map(HashMap::from_iter).map_err(|error| {
            Code::Corrupt.error(
                format!("the stored copy of {record} is damaged: {error}"),
                "Cut the same content again, which mends it.",
            )
        })?;
        let manifest = Manifest { files: frozen.files };
        let (fingerprints, stamp_validated_keys) = Default::default();
        let files = Files {
            path: record.folder.clone(),
            manifest,
            stamps,
            fingerprints,
            stamp_validated_keys,
            objects: Some(objects),
        };
        let version = Some(Pinned { id: record.id, folder_hash: Some(record.content_hash), packages: frozen.packages });
        let skill = Skill { version, ..Skill::load(&record.name, &files) };
        let version = Some(Versioned { record: record.clone(), playbook: frozen.playbook });
        Ok(Self { version, ..Self::new(skill, files) })
    }

    /// The skill in an unpacked parcel. Only a file that the policy hides anyway counts without being there.
    pub fn delivered(path: &Path, from: Provenance, policy: &Policy) -> Result<Self> {
        let mut files = Files::hash(path, None, &hash_only).map_err(crate::jobs::unusable)?;
        let hidden = from.withheld.into_iter().filter(|(key, _)| is_blocked(&policy.blocked, path, key));
        hidden.for_each(|(key, entry)| _ = files.manifest.files.entry(key).or_insert(entry));
        let mut skill = Skill::load(&from.name, &files);
        // A name that is not in its files is not in its hash, and could be chosen for the rights that it has here.
        if policy.privileges_name(skill.name())
            && Skill::load(&format!("{}-", from.name), &files).name() != skill.name()
        {
            let message =
                format!("the worker's settings give `{}` more rights, and only its folder has that name", skill.name());
            return Err(Code::PolicyDenied.error(message, "Put the `name` in its SKILL.md."));
        }
        if let Some(frozen) = from.version {
            if frozen.files != files.manifest.files || frozen.name != skill.name() || frozen.format != Frozen::FORMAT {
                return Err(blitz_wire::Contents::damaged("its files are not those of its version"));
            }
            let id = Digest::of(frozen.canonical());
            skill.version = Some(Pinned { id, folder_hash: None, packages: frozen.packages });
        }
        Ok(Self { signatures: from.signatures, ..Self::new(skill, files) })
    }

    fn new(skill: Skill, files: Files) -> Self {
        let (installed, version, signatures, snapshots, imports) = Default::default();
        Self { skill, files, installed, version, signatures, snapshots, imports }
    }

    pub fn check_offered(&self, agent: Option<&str>) -> Result {
        agent.filter(|agent| !self.skill.offered_to(agent)).map_or(Ok(()), |agent| {
            let message = format!("{} is not offered to the agent `{agent}`", self.skill.name());
            Err(Code::PolicyDenied.error(message, "Add that name to `agents` in its SKILL.md."))
        })
    }

    pub fn imports(&self, script: &Script) -> Arc<Imports> {
        self.imports
            .lock()
            .entry(script.name.clone())
            .or_insert_with(|| Arc::new(Imports::of(script, &self.files)))
            .clone()
    }
}

pub struct Files {
    pub path: PathBuf,
    pub manifest: Manifest,
    pub(super) stamps: HashMap<String, Stamp>,
    /// Of every file and directory.
    fingerprints: Fingerprints,
    /// The files whose stamp is certain to change at the next write.
    stamp_validated_keys: HashSet<String>,
    /// Where a version's files are read from. Its `path` is only where they once were.
    objects: Option<PathBuf>,
}

/// Reads a file of a skill, and gives its hash.
pub(super) type Hashing<'a> = &'a (dyn Fn(&str, File, &Stamp) -> io::Result<Digest> + Sync);

fn hash_only(_: &str, file: File, _: &Stamp) -> io::Result<Digest> {
    Ok(copy_hashed(file, io::sink())?.0)
}

#[derive(Default)]
pub struct Folders(Mutex<HashMap<PathBuf, Arc<Loaded>>>);

impl Folders {
    /// `path` has no links in it.
    pub fn load(&self, path: &Path) -> Result<Arc<Loaded>> {
        self.load_with(path, &hash_only)
    }

    /// Reads every file again, and remembers nothing.
    pub fn load_afresh(path: &Path) -> Result<Arc<Loaded>> {
        Self::default().load(path)
    }

    pub(super) fn load_with(&self, path: &Path, hash: Hashing<'_>) -> Result<Arc<Loaded>> {
        let earlier = self.0.lock().get(path).cloned();
        let installed = Receipt::of(path);
        let is_current = |loaded: &&Arc<Loaded>| {
            Digest::of_json(&loaded.installed) == Digest::of_json(&installed)
                && loaded.files.fingerprints.are_current(path)
        };
        if let Some(loaded) = earlier.as_ref().filter(is_current) {
            return Ok(loaded.clone());
        }
        let files = Files::hash(path, earlier.as_ref().map(|loaded| &loaded.files), hash).map_err(|error| {
            let code = if error.kind() == ErrorKind::FileTooLarge { Code::TooLarge } else { Code::InvalidSkill };
            code.error(
                format!("could not read the skill in {}: {error}", shown(path)),
                "A skill's folder holds only its own, readable files.",
            )
        })?;
        let skill = Skill::load(&path.file_name().unwrap_or_default().to_string_lossy(), &files);
        let same = earlier.filter(|earlier| earlier.skill.content_hash == skill.content_hash);
        let snapshots = same.map(|earlier| earlier.snapshots.lock().clone()).unwrap_or_default().into();
        let loaded = Arc::new(Loaded { installed, snapshots, ..Loaded::new(skill, files) });
        self.0.lock().insert(path.into(), loaded.clone());
        Ok(loaded)
    }

    /// For a folder that turned out to have changed since it was loaded.
    pub fn forget(&self, path: &Path) {
        self.0.lock().remove(path);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

fn is_not_content(path: &Path) -> bool {
    NOT_CONTENT.iter().any(|name| path.ends_with(name))
}

impl Files {
    fn hash(path: &Path, earlier: Option<&Self>, hash: Hashing<'_>) -> io::Result<Self> {
        let root = Root::open(path)?;
        let hashed_at = Time::coarse();
        let (mut files, mut stamps, mut bytes) = (BTreeMap::new(), HashMap::new(), 0u64);
        let mut fingerprints = Fingerprints::default();
        fingerprints.add_directory(Path::new(""), &root, hashed_at)?;
        // Everything is counted before anything is read, so that a folder which is too large is refused quickly.
        root.walk(Path::new(""), |folder, inner, stat| {
            let named = |error| naming(&shown(inner))(error);
            let key = inner.to_str().ok_or_else(|| named(io::Error::other("its name is not UTF-8")))?.to_owned();
            let name = inner.file_name().unwrap_or_default();
            match kind(stat) {
                _ if is_not_content(inner) => return Ok(false),
                FileType::Directory => {
                    fingerprints.add_directory(inner, &folder.folder(name).map_err(named)?, hashed_at)?
                }
                FileType::Symlink => {
                    let link = folder.read_link(name)?.into_os_string().into_string();
                    files.insert(
                        key,
                        ManifestEntry::Link {
                            link: link.map_err(|_| named(io::Error::other("its target is not UTF-8")))?,
                        },
                    );
                }
                FileType::RegularFile => {
                    bytes = bytes.saturating_add(stat.st_size as u64);
                    stamps.insert(key, Stamp::of(stat));
                }
                _ => {}
            }
            if files.len() + stamps.len() > MAX_FILES || bytes > MAX_BYTES.0 {
                return Err(io::Error::new(
                    ErrorKind::FileTooLarge,
                    format!("it has more than {MAX_FILES} files or {MAX_BYTES}"),
                ));
            }
            Ok(true)
        })?;
        let entries = in_parallel(&Vec::from_iter(&stamps), |&(key, stamp)| {
            let unchanged = earlier
                .filter(|earlier| earlier.stamps.get(key) == Some(stamp) && earlier.stamp_validated_keys.contains(key));
            if let Some(ManifestEntry::File { sha256, .. }) =
                unchanged.and_then(|earlier| earlier.manifest.files.get(key))
            {
                return Ok((key, stamp, *sha256, Detection::Stamp));
            }
            let file = root.read(key).map_err(naming(key))?;
            let detection = Detection::prepare_file(&file, stamp, hashed_at);
            Ok((key, stamp, hash(key, file, stamp).map_err(naming(key))?, detection))
        });
        let mut stamp_validated_keys = HashSet::new();
        for (key, stamp, sha256, detection) in entries? {
            fingerprints.add_file(key, *stamp, sha256, detection);
            stamp_validated_keys.extend((detection == Detection::Stamp).then(|| key.clone()));
            files.insert(key.clone(), ManifestEntry::File { sha256, executable: stamp.is_executable() });
        }
        Ok(Self {
            path: path.into(),
            manifest: Manifest { files },
            stamps,
            fingerprints,
            stamp_validated_keys,
            objects: None,
        })
    }

    /// The file that `path` is or links to, within the folder.
    pub fn target<'a>(&'a self, path: &str) -> std::result::Result<(&'a str, Digest), String> {
        let mut path = PathBuf::from(path);
        for _ in 0..16 {
            match self.manifest.files.get_key_value(&*path.to_string_lossy()) {
                Some((key, ManifestEntry::File { sha256, .. })) => return Ok((key, *sha256)),
                Some((_, ManifestEntry::Link { link })) if !link_escapes(&path, Path::new(link)) => {
                    path = lexical(&path.with_file_name(link))
                }
                Some(_) => return Err(format!("{} is a link that leads out of the skill", shown(path))),
                None => break,
            }
        }
        Err(format!("{} does not exist", shown(path)))
    }

    /// Whoever reads it must check it against the manifest.
    pub fn open(&self, key: &str) -> io::Result<File> {
        match &self.objects {
            Some(objects) => {
                File::open(objects.join(self.manifest.files.get(key).and_then(name_of).ok_or(ErrorKind::NotFound)?))
            }
            None => Root::open(&self.path)?.read(key),
        }
    }
}

impl Folder for Files {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn read(&self, path: &str) -> std::result::Result<Vec<u8>, String> {
        let (key, sha256) = self.target(path)?;
        let bytes = self
            .open(key)
            .and_then(|file| read_limited(file, MAX_READ_BYTES))
            .map_err(|error| format!("{key}: {error}"))?;
        if Digest::of(&bytes) == sha256 { Ok(bytes) } else { Err(format!("{key} changed while it was being read")) }
    }
}
