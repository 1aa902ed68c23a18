//! One file per run that holds the bytes of its changes, originals included, one after another.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use blitz_policy::Digest;
use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use crate::files::{Doomed, SparseWriter, copy_hashed, is_sparse};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Blob {
    pub offset: u64,
    pub length: u64,
    pub sha256: Digest,
    /// The file had holes. They are holes in the pack too, and count towards `length`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sparse: bool,
}

pub struct Pack {
    path: PathBuf,
    /// Made at the first blob, since most runs change nothing.
    file: Option<File>,
    length: u64,
    /// Removes a new pack unless it is persisted.
    cleanup: Option<Doomed>,
}

impl Pack {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None, length: 0, cleanup: None }
    }

    /// A pack that is gone opens too, and fails each read.
    pub fn open(path: &Path) -> Self {
        Self { path: path.into(), file: File::open(path).ok(), length: 0, cleanup: None }
    }

    /// Moves a new pack to `path`. With `is_durable`, it is on disk when this returns.
    pub fn persist(self, path: &Path, is_durable: bool) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        if !is_durable {
            return std::fs::rename(&self.path, path);
        }
        file.sync_all()?;
        std::fs::rename(&self.path, path)?;
        File::open(path.parent().unwrap_or(path))?.sync_all()
    }

    /// A pack that the database does not name expires by its modification time.
    pub fn reset_age(&self) {
        self.file.iter().for_each(|file| _ = file.set_modified(std::time::SystemTime::now()));
    }

    /// The hash is of the very bytes that were written, whatever happens to the source meanwhile.
    pub fn add_file(&mut self, source: File, stat: &Stat) -> io::Result<Blob> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                self.cleanup = Some(Doomed(self.path.clone()));
                none.insert(OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&self.path)?)
            }
        };
        let (offset, sparse) = (self.length, is_sparse(stat));
        let (sha256, length) = copy_hashed(source.take(stat.st_size as u64), SparseWriter::new(file, offset, sparse))?;
        self.length += length;
        Ok(Blob { offset, length, sha256, sparse })
    }

    /// Takes back `blob` and all that was added after it.
    pub fn cut_from(&mut self, blob: &Blob) -> io::Result<()> {
        self.length = blob.offset;
        self.file.iter().try_for_each(|file| file.set_len(blob.offset))
    }

    pub fn reader(&self, blob: &Blob) -> impl Read + use<'_> {
        Slice { file: self.file.as_ref(), offset: blob.offset }.take(blob.length)
    }

    /// Fails, at the end, if those are not the bytes that were stored.
    pub fn copy_to(&self, blob: &Blob, to: impl Write) -> io::Result<()> {
        match copy_hashed(self.reader(blob), to)? {
            found if found == (blob.sha256, blob.length) => Ok(()),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "its saved copy is missing or damaged")),
        }
    }

    /// Writes `blob` to an empty file, with its holes.
    pub fn extract_file(&self, blob: &Blob, file: &File) -> io::Result<()> {
        self.copy_to(blob, SparseWriter::new(file, 0, blob.sparse))
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.iter().try_for_each(File::sync_all)
    }
}

struct Slice<'a> {
    file: Option<&'a File>,
    offset: u64,
}

impl Read for Slice<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.map_or(Ok(0), |file| file.read_at(buffer, self.offset))?;
        self.offset += count as u64;
        Ok(count)
    }
}
