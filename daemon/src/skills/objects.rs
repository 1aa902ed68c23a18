//! The files of snapshots and versions. Each is stored once under its hash, which is checked as it is copied.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use blitz_policy::skill::{Folder, Language};
use blitz_policy::{Digest, ManifestEntry};
use rustix::fs::AtFlags;

use super::Loaded;
use crate::daemon::Daemon;
use crate::error::{Doing, Result};
use crate::files::{Doomed, Root, copy_hashed};

/// A file up to this size is hashed in memory, and so written only if it is new.
const SMALL_BYTES: u64 = 4 << 20;

/// Links share their mode, so a file is stored apart for each.
pub(super) fn object_name(sha256: Digest, executable: bool) -> String {
    format!("{sha256}{}", if executable { ".x" } else { "" })
}

pub fn mode(executable: bool) -> u32 {
    if executable { 0o755 } else { 0o644 }
}

/// A link has none.
pub(super) fn name_of(entry: &ManifestEntry) -> Option<String> {
    if let ManifestEntry::File { sha256, executable } = *entry { Some(object_name(sha256, executable)) } else { None }
}

pub(super) struct Objects {
    folder: Root,
    temporary: Root,
    /// Some file had to be stored again, so a tree that has it may be damaged.
    mended: AtomicBool,
}

impl Objects {
    pub(super) fn open(daemon: &Daemon) -> Result<Self> {
        let open = || {
            let store = Root::open(&daemon.paths.store)?;
            store.make_folders("trees", 0o700)?;
            io::Result::Ok(Self {
                folder: store.make_folders("objects", 0o700)?,
                temporary: Root::open(&daemon.paths.temporary)?,
                mended: false.into(),
            })
        };
        open().doing("open the store of snapshots")
    }

    /// Its length.
    pub(super) fn find(&self, sha256: Digest, executable: bool) -> Option<u64> {
        self.folder.stat(object_name(sha256, executable)).ok()?.map(|stat| stat.st_size as u64)
    }

    pub(super) fn has_mended(&self) -> bool {
        self.mended.load(Ordering::Relaxed)
    }

    /// Whether it is there, at this length. A power cut can leave a file short, since these are not flushed at once.
    fn has(&self, sha256: Digest, executable: bool, length: Option<u64>) -> bool {
        let stored = self.find(sha256, executable);
        self.mended.fetch_or(stored.is_some() && stored != length, Ordering::Relaxed);
        stored == length
    }

    pub(super) fn add(&self, content: impl Read, expected: Digest, executable: bool) -> io::Result<()> {
        let changed = || io::Error::other("it changed while it was being read");
        self.write(executable, |file| {
            Some(copy_hashed(content, file)?.0).filter(|found| *found == expected).ok_or_else(changed)
        })
        .map(drop)
    }

    /// `fill` gives the hash of what it has written.
    fn write(&self, executable: bool, fill: impl FnOnce(File) -> io::Result<Digest>) -> io::Result<Digest> {
        let name = crate::files::new_id();
        let sha256 = fill(self.temporary.create(&name, mode(executable))?);
        let sha256 = sha256.inspect_err(|_| drop(self.temporary.remove(&name, false)))?;
        let object = object_name(sha256, executable);
        // One that is there has links in trees, which a new file would not share.
        if self.has(sha256, executable, self.temporary.stat(&name)?.map(|stat| stat.st_size as u64)) {
            return self.temporary.remove(&name, false).map(|()| sha256);
        }
        Ok(rustix::fs::renameat(&self.temporary, &name, &self.folder, object).map(|()| sha256)?)
    }

    /// Hashes a file and stores it, reading it once.
    pub(super) fn take_in(&self, file: File, length: u64, executable: bool) -> io::Result<Digest> {
        if length > SMALL_BYTES {
            return self.write(executable, |copy| Ok(copy_hashed(file, copy)?.0));
        }
        let mut bytes = Vec::with_capacity(length as usize + 1);
        if (&file).take(length + 1).read_to_end(&mut bytes)? as u64 > length {
            return Err(io::Error::other("it changed while it was being read"));
        }
        let sha256 = Digest::of(&bytes);
        if self.has(sha256, executable, Some(bytes.len() as u64)) {
            return Ok(sha256);
        }
        // Whoever finds it half written takes it for damaged, by its length.
        let direct = self.folder.write(object_name(sha256, executable), mode(executable), &bytes);
        direct.or_else(|_| self.add(&bytes[..], sha256, executable)).map(|()| sha256)
    }

    pub(super) fn ensure(&self, loaded: &Loaded, key: &str, entry: &ManifestEntry) -> io::Result<()> {
        match *entry {
            ManifestEntry::File { sha256, executable }
                if !self.has(sha256, executable, loaded.files.stamps.get(key).map(|stamp| stamp.size)) =>
            {
                self.add(loaded.files.open(key)?, sha256, executable)
            }
            _ => Ok(()),
        }
    }

    /// Gives the entry as it is to run: a shell script without the CRLF or BOM that its shell would trip over.
    pub(super) fn store_file(&self, loaded: &Loaded, key: &str, entry: &ManifestEntry) -> io::Result<ManifestEntry> {
        let ManifestEntry::File { executable, .. } = *entry else { return Ok(entry.clone()) };
        self.ensure(loaded, key, entry)?;
        let is_shell = Language::from_file_name(key) == Some(Language::Shell)
            || (!key.rsplit('/').next().unwrap_or(key).contains('.')
                && loaded.skill.scripts.iter().any(|s| s.language == Language::Shell && s.file() == Some(key)));
        let Some(tidy) = is_shell.then(|| loaded.files.read(key).ok()).flatten().and_then(|code| tidy_shell(&code))
        else {
            return Ok(entry.clone());
        };
        let sha256 = Digest::of(&tidy);
        self.add(&tidy[..], sha256, executable).map(|()| ManifestEntry::File { sha256, executable })
    }

    pub(super) fn link_tree(
        &self,
        daemon: &Daemon,
        entries: &BTreeMap<String, ManifestEntry>,
        path: &Path,
    ) -> io::Result<()> {
        let aside = daemon.paths.aside();
        let tree = self.temporary.make_folders(aside.0.file_name().unwrap_or_default(), 0o755)?;
        let mut parent = (Path::new(""), tree.folder("")?);
        for (key, entry) in entries {
            let (folder, name) =
                Path::new(key).parent().zip(Path::new(key).file_name()).ok_or(ErrorKind::InvalidInput)?;
            if folder != parent.0 {
                parent = (folder, tree.make_folders(folder, 0o755)?);
            }
            match entry {
                ManifestEntry::Link { link } => parent.1.make_link(name, Path::new(link))?,
                ManifestEntry::File { sha256, executable } => {
                    let object = object_name(*sha256, *executable);
                    // A file can have only so many links, and some filesystems have none.
                    if rustix::fs::linkat(&self.folder, &object, &parent.1, name, AtFlags::empty()).is_err() {
                        crate::files::copy_file(
                            &self.folder.read(&object)?,
                            &parent.1.create(name, mode(*executable))?,
                        )?;
                    }
                }
            }
        }
        if self.has_mended() {
            drop(Doomed(path.into()));
        }
        // Another run may have made the same tree meanwhile.
        fs::rename(&aside.0, path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })
    }
}

/// `None` if it is fine as it is.
fn tidy_shell(code: &[u8]) -> Option<Vec<u8>> {
    let text = blitz_policy::registry::without_bom(code);
    let lines = || text.split_inclusive(|byte| *byte == b'\n');
    if !lines().next()?.ends_with(b"\r\n") {
        return (text.len() < code.len()).then(|| text.to_vec());
    }
    Some(
        lines()
            .flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |line| [line, b"\n"]))
            .flatten()
            .copied()
            .collect(),
    )
}
