//! The content-addressed copies of skills that are mounted and run. Each is a tree of hard links to stored files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use blitz_policy::skill::{Code as ScriptCode, Script};
use blitz_policy::{Blocked, Digest, ManifestEntry};
use parking_lot::RwLock;
use rustix::fs::{AtFlags, CWD};

use super::blocked::is_blocked;
use super::objects::{Objects, name_of, object_name};
use super::{Loaded, remote};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::durable::sync_paths;
use crate::error::{Code, Doing, Error, Result};
use crate::files::{Doomed, Root, Time, copy_hashed, in_parallel};
use crate::paths::{plain_name, shown};
use crate::store::retention;

const KEEP_UNUSED: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Snapshot {
    pub path: PathBuf,
    blocked: Arc<Blocked>,
    /// The script that was added to the skill's files, if any.
    added: Option<(String, Digest)>,
}

/// Collecting garbage shuts out the making of snapshots.
#[derive(Default)]
pub struct Snapshots(RwLock<()>);

impl Snapshots {
    /// Where a script is within its snapshot. One with no file of its own is put beside the others.
    pub fn script_path(loaded: &Loaded, script: &Script) -> String {
        script.file().map(String::from).unwrap_or_else(|| {
            let name =
                |suffix: &str| format!("{}{suffix}.{}", plain_name(&script.name), script.language.extensions()[0]);
            let files = &loaded.files.manifest.files;
            let folder = if files.contains_key("scripts") { "" } else { "scripts/" };
            let candidates = (0..).map(|number| {
                format!("{folder}{}", name(&if number == 0 { String::new() } else { format!("-{number}") }))
            });
            candidates.into_iter().find(|path| !files.contains_key(path)).unwrap_or_default()
        })
    }

    /// The skill's files without the blocked ones, and with `script` if that is inline or remote.
    pub fn take(
        &self,
        daemon: &Daemon,
        caller: &Caller,
        loaded: &Loaded,
        script: Option<&Script>,
    ) -> Result<Arc<Snapshot>> {
        let added = script.and_then(|script| match &script.code {
            ScriptCode::File(_) => None,
            ScriptCode::Inline(code) => Some((Self::script_path(loaded, script), Digest::of(code))),
            ScriptCode::Remote { sha256, .. } => Some((Self::script_path(loaded, script), *sha256)),
        });
        let blocked = &caller.policy.blocked;
        let _making = self.0.read();
        let mut made = loaded.snapshots.lock();
        // Marking it as used also shows that it is still there.
        let touch = |path: &Path| rustix::fs::utimensat(CWD, path, &Time::now().as_times(), AtFlags::empty()).is_ok();
        if let Some(known) =
            made.iter().find(|each| Arc::ptr_eq(&each.blocked, blocked) && each.added == added && touch(&each.path))
        {
            return Ok(known.clone());
        }

        let objects = Objects::open(daemon)?;
        let stored = in_parallel(&loaded.shareable(blocked), |(key, entry)| {
            objects.store_file(loaded, key, entry).map(|entry| (key.to_string(), entry)).map_err(naming(key))
        });
        let mut entries = BTreeMap::from_iter(stored.map_err(|error| loaded.not_copied(daemon, error))?);
        if let (Some(script), Some((path, sha256))) = (script, &added) {
            if objects.find(*sha256, false).is_none() {
                let code = match &script.code {
                    ScriptCode::Remote { uri, sha256 } => remote::fetch(daemon, caller, uri, *sha256)?,
                    ScriptCode::Inline(code) => code.clone().into_bytes(),
                    ScriptCode::File(_) => Vec::new(),
                };
                objects.add(&code[..], *sha256, false).doing("store the script")?;
            }
            entries.insert(path.clone(), ManifestEntry::File { sha256: *sha256, executable: false });
        }
        let path = daemon.paths.store.join("trees").join(Digest::of_json(&entries).to_string());
        if !touch(&path) || objects.has_mended() {
            objects.link_tree(daemon, &entries, &path).doing("make a snapshot of the skill")?;
        }
        let snapshot = Arc::new(Snapshot { path, blocked: blocked.clone(), added });
        made.truncate(15);
        made.insert(0, snapshot.clone());
        Ok(snapshot)
    }

    /// Loads a folder that is about to be kept. What has to be hashed is stored in the same pass.
    pub fn load_to_keep(&self, daemon: &Daemon, caller: &Caller, path: &Path) -> Result<Arc<Loaded>> {
        let objects = Objects::open(daemon)?;
        daemon.folders.load_with(path, &|key, file, stamp| match is_blocked(&caller.policy.blocked, path, key) {
            true => Ok(copy_hashed(file, io::sink())?.0),
            false => objects.take_in(file, stamp.size, stamp.is_executable()),
        })
    }

    /// Stores a folder's files, and has `record` note that they are needed before any could be collected.
    pub fn keep<T>(
        &self,
        daemon: &Daemon,
        loaded: &Loaded,
        entries: &[(&String, &ManifestEntry)],
        record: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (_making, objects) = (self.0.read(), Objects::open(daemon)?);
        let stored = in_parallel(entries, |(key, entry)| objects.ensure(loaded, key, entry).map_err(naming(key)));
        stored.map_err(|error| loaded.not_copied(daemon, error))?;
        let downloads = loaded.skill.scripts.iter().filter_map(|script| match script.code {
            ScriptCode::Remote { sha256, .. } => Some(sha256),
            _ => None,
        });
        Self::persist_objects(daemon, Self::list_object_names(entries.iter().map(|(_, entry)| *entry), downloads))?;
        record()
    }

    /// The same for a version that is one text.
    pub fn keep_text<T>(&self, daemon: &Daemon, text: &str, record: impl FnOnce() -> Result<T>) -> Result<T> {
        let (_making, objects) = (self.0.read(), Objects::open(daemon)?);
        objects.add(text.as_bytes(), Digest::of(text), false).doing("store the version")?;
        Self::persist_objects(daemon, [object_name(Digest::of(text), false)].into())?;
        record()
    }

    /// The names of the objects that hold `files` and the remote scripts `downloads`.
    pub fn list_object_names<'a>(
        files: impl IntoIterator<Item = &'a ManifestEntry>,
        downloads: impl IntoIterator<Item = Digest>,
    ) -> BTreeSet<String> {
        let downloads = downloads.into_iter().map(|sha256| object_name(sha256, false));
        files.into_iter().filter_map(name_of).chain(downloads).collect()
    }

    /// Flushes a version's objects and exempts them from garbage collection, before the database refers to them.
    fn persist_objects(daemon: &Daemon, names: BTreeSet<String>) -> Result {
        let store = &daemon.paths.store;
        sync_paths(&store.join("objects"), &Vec::from_iter(&names))
            .and_then(|()| retention::retain_objects(store, names))
            .doing(format_args!("flush the version's files in {}", shown(store)))
    }

    /// Removes a damaged file, with the trees that have it, so that it can be stored again.
    pub(super) fn discard(daemon: &Daemon, object: &Path) {
        let inode = fs::metadata(object).ok().map(|found| found.ino());
        for tree in fs::read_dir(daemon.paths.store.join("trees")).into_iter().flatten().flatten() {
            let mut has_it = false;
            let _ = Root::open(&tree.path()).and_then(|root| {
                root.walk(Path::new(""), |_, _, stat| {
                    has_it |= Some(stat.st_ino) == inode;
                    Ok(!has_it)
                })
            });
            drop(has_it.then(|| fs::rename(tree.path(), &daemon.paths.aside().0)));
        }
        drop(Doomed(object.into()));
    }

    /// A file as it was when some snapshot was made, if it is still stored.
    pub fn object(daemon: &Daemon, sha256: Digest, executable: bool) -> Option<(PathBuf, u64)> {
        let path = daemon.paths.store.join("objects").join(object_name(sha256, executable));
        fs::metadata(&path).ok().map(|found| (path, found.len()))
    }

    /// Removes the snapshots that have long been unused, and the files that no snapshot, review or version needs.
    pub fn collect_garbage(&self, daemon: &Daemon) -> Result {
        let _alone = self.0.write();
        let entries = |name: &str| fs::read_dir(daemon.paths.store.join(name)).into_iter().flatten().flatten();
        let is_old = |tree: &fs::DirEntry| {
            tree.metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|used| used.elapsed().is_ok_and(|age| age > KEEP_UNUSED))
        };
        let mut removed = false;
        for tree in entries("trees").filter(is_old) {
            let aside = daemon.paths.aside();
            removed |= fs::rename(tree.path(), &aside.0).is_ok();
        }
        if removed {
            let mut needed =
                retention::read_retained_objects(&daemon.paths.store).doing("read the lists of retained objects")?;
            for manifest in daemon.store.trusted_manifests()? {
                needed.extend(Self::list_object_names(manifest.files.values(), []));
            }
            daemon.store.read(|db| {
                db.each_frozen(|frozen| needed.extend(Self::list_object_names(frozen.files.values(), frozen.downloads)))
            })?;
            let unused = entries("objects").filter(|object| object.metadata().is_ok_and(|found| found.nlink() == 1));
            unused
                .filter(|object| !needed.contains(&*object.file_name().to_string_lossy()))
                .for_each(|object| drop(Doomed(object.path())));
        }
        Ok(())
    }
}

impl Loaded {
    fn not_copied(&self, daemon: &Daemon, error: io::Error) -> Error {
        daemon.folders.forget(&self.files.path);
        let message = format!("could not copy from {}: {error}", shown(&self.files.path));
        Code::Io.error(message, "Try again, and check the free space in $BLITZ_HOME.")
    }
}

pub(super) fn naming(key: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{key}: {error}"))
}
