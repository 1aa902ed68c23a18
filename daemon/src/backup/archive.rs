//! The backup file: a zip archive with the layout of `$BLITZ_HOME/state`, and a manifest of every file's hash.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;

use blitz_policy::Digest;
use serde::{Deserialize, Serialize};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{CHANGES_DIRECTORY, OBJECTS_DIRECTORY};
use crate::error::{Code, Doing, Error, Result};
use crate::files::{Root, copy_hashed, read_limited};
use crate::paths::{DATABASE_NAME, shown};

pub(super) const FORMAT: u32 = 1;
const MANIFEST_NAME: &str = "manifest.json";
const MAX_MANIFEST_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    created: String,
    files: BTreeMap<String, FileEntry>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct FileEntry {
    sha256: Digest,
    size: u64,
}

/// The one field that every format has.
#[derive(Deserialize)]
struct FormatField {
    format: u32,
}

/// Archives the files `names`, which are relative to `directory`.
pub(super) fn write_archive(directory: &Path, names: Vec<String>, output: &File) -> io::Result<()> {
    let options = SimpleFileOptions::DEFAULT
        .compression_method(CompressionMethod::Deflated)
        .compression_level(Some(1))
        .unix_permissions(0o600)
        .large_file(true);
    let mut writer = ZipWriter::new(BufWriter::new(output));
    let mut manifest = Manifest { format: FORMAT, created: crate::store::timestamp(), files: BTreeMap::new() };
    for name in names {
        writer.start_file(&name, options)?;
        let (sha256, size) = copy_hashed(File::open(directory.join(&name))?, &mut writer)?;
        manifest.files.insert(name, FileEntry { sha256, size });
    }
    writer.start_file(MANIFEST_NAME, options)?;
    writer.write_all(&serde_json::to_vec(&manifest)?)?;
    writer.finish()?.flush()
}

/// Extracts the archive at `path` into `directory`, and verifies every file against the manifest.
pub(super) fn extract_archive(path: &Path, directory: &Path) -> Result {
    let file = File::open(path).doing(format_args!("open {}", shown(path)))?;
    let convert = |error: io::Error| convert_error(path, error);
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|error| convert(error.into()))?;
    let bytes =
        archive.by_name(MANIFEST_NAME).map_err(Into::into).and_then(|entry| read_limited(entry, MAX_MANIFEST_BYTES));
    let bytes = bytes.map_err(convert)?;
    let FormatField { format } = serde_json::from_slice(&bytes).map_err(|error| convert(error.into()))?;
    if format != FORMAT {
        let message = format!("{} has backup format {format}, and this blitzd reads format {FORMAT}", shown(path));
        return Err(Code::VersionMismatch.error(message, "Upgrade blitzd."));
    }
    let manifest: Manifest = serde_json::from_slice(&bytes).map_err(|error| convert(error.into()))?;
    if !manifest.files.contains_key(DATABASE_NAME) {
        return Err(convert(io::Error::other(format!("{MANIFEST_NAME} does not list {DATABASE_NAME}"))));
    }
    let root = Root::open(directory).doing(format_args!("open {}", shown(directory)))?;
    for (name, expected) in &manifest.files {
        let mut extract = || {
            let output =
                root.create(name, get_mode(name).ok_or_else(|| io::Error::other("no backup has this path"))?)?;
            let (sha256, size) = copy_hashed(archive.by_name(name)?.take(expected.size.saturating_add(1)), output)?;
            match (FileEntry { sha256, size }) == *expected {
                true => Ok(()),
                false => Err(io::Error::other(format!("its SHA-256 or size differs from {MANIFEST_NAME}"))),
            }
        };
        extract().map_err(|error| convert(io::Error::new(error.kind(), format!("{name}: {error}"))))?;
    }
    Ok(())
}

/// The mode of the extracted file, or `None` if `name` is not a path of the format.
fn get_mode(name: &str) -> Option<u32> {
    match name.rsplit_once('/') {
        None if name == DATABASE_NAME => Some(0o600),
        Some((CHANGES_DIRECTORY, _)) => Some(0o600),
        Some((OBJECTS_DIRECTORY, object)) => Some(crate::skills::mode(object.ends_with(".x"))),
        _ => None,
    }
}

fn convert_error(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::Io.error(
            format!("could not extract {}: {error}", shown(path)),
            "Nothing has been replaced. Free some disk space in $BLITZ_HOME, and try again.",
        ),
        _ => make_invalid_backup_error(path, error),
    }
}

pub(super) fn make_invalid_backup_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    let message = format!("{} is damaged, or is not a backup: {cause}", shown(path));
    Code::Corrupt.error(message, "Nothing has been replaced. Restore another backup.")
}
