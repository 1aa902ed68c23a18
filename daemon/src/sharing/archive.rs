//! A skill as a zip archive.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use blitz_policy::ManifestEntry;
use blitz_policy::registry::entry_path;
use blitz_policy::skill::SKILL_FILE;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, ZipArchive, ZipWriter};

use super::unpack::{self, invalid};
use crate::files::{Root, copy_hashed, in_shares};
use crate::skills::{Loaded, MAX_FILES};

/// The limit on what is read to find and parse the central directory, all of which is kept in memory.
const MAX_CENTRAL_DIRECTORY_BYTES: u64 = 48 << 20;

/// Fails once more than `remaining_bytes` have been read, wherever they are in the file.
struct MeteredReader<'a> {
    inner: BufReader<&'a File>,
    remaining_bytes: &'a Cell<Option<u64>>,
}

impl Read for MeteredReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let remaining_bytes = self.remaining_bytes.get().ok_or(io::ErrorKind::FileTooLarge)?;
        let length = self.inner.read(buffer)?;
        self.remaining_bytes.set(remaining_bytes.checked_sub(length as u64));
        Ok(length)
    }
}

impl Seek for MeteredReader<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.inner.seek(position)
    }
}

pub(super) fn unpack(file: &File, folder: &Root) -> io::Result<()> {
    let remaining_bytes = Cell::new(Some(MAX_CENTRAL_DIRECTORY_BYTES));
    let archive = ZipArchive::new(MeteredReader { inner: BufReader::new(file), remaining_bytes: &remaining_bytes });
    if remaining_bytes.replace(Some(u64::MAX)).is_none()
        || archive.as_ref().is_ok_and(|archive| archive.len() > 2 * MAX_FILES)
    {
        let limits = format!("{} MB or {} entries", MAX_CENTRAL_DIRECTORY_BYTES >> 20, 2 * MAX_FILES);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("its central directory exceeds {limits}")));
    }
    let mut archive = archive?;
    if archive.has_overlapping_files()? || count_entries(file, archive.central_directory_start())? != archive.len() {
        return Err(invalid("it has two entries with one name, or with the same bytes"));
    }
    let mut files = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index)?;
        // Many programs write UTF-8 without saying so, and some write Windows's separator.
        let name =
            str::from_utf8(entry.name_raw()).map_err(|_| invalid("a name in it is not UTF-8"))?.replace('\\', "/");
        let (path, mode) = (entry_path(&name).map_err(invalid)?, entry.unix_mode().unwrap_or(0));
        match rustix::fs::FileType::from_raw_mode(mode) {
            kind if name.ends_with('/') || kind.is_dir() => {}
            kind if kind.is_file() || mode >> 12 == 0 => {
                files.extend(path.map(|path| (index, path, mode, entry.size())))
            }
            _ => return Err(invalid(format!("`{name}` is a link or a device, and not a file"))),
        }
    }
    unpack::check_sizes(files.iter().map(|(.., size)| *size))?;
    unpack::check_directory_count(files.iter().map(|(_, path, ..)| path.as_str()))?;
    let has_main_file = |top: &str| {
        files
            .iter()
            .any(|(_, path, ..)| path.strip_prefix(top).is_some_and(|rest| rest.eq_ignore_ascii_case(SKILL_FILE)))
    };
    let first = files.first().map_or("", |(_, path, ..)| path.split_inclusive('/').next().unwrap_or_default());
    let top = ["", first]
        .into_iter()
        .find(|top| has_main_file(top) && files.iter().all(|(_, path, ..)| path.starts_with(top)));
    let top = top.ok_or_else(|| invalid(format!("it has no {SKILL_FILE}, at its root or in its one folder")))?.len();
    let unpacked = in_shares(&files, |share| {
        // Each needs a place of its own in the file.
        let mut archive = ZipArchive::new(BufReader::new(File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?))?;
        share.iter().try_for_each(|(index, path, mode, size)| {
            unpack::file(folder, &path[top..], *mode, *size, archive.by_index(*index)?)
        })
    });
    unpacked.map(drop)
}

/// The library keeps only one entry for each name.
fn count_entries(file: &File, start: u64) -> io::Result<usize> {
    let (mut reader, mut record, mut count) = (BufReader::new(file), [0; 46], 0);
    reader.seek(SeekFrom::Start(start))?;
    while reader.read_exact(&mut record).is_ok() && record.starts_with(b"PK\x01\x02") {
        // The lengths of its name, its extra field and its comment.
        reader.seek_relative(
            record[28..34].as_chunks().0.iter().map(|length| i64::from(u16::from_le_bytes(*length))).sum(),
        )?;
        count += 1;
    }
    Ok(count)
}

/// The same files give the same bytes. A link within the skill is packed as the file that it leads to.
pub(super) fn pack(loaded: &Loaded, keys: &[(&str, &str)], aside: &Path, to: &File) -> io::Result<()> {
    let mut writer = ZipWriter::new(BufWriter::new(to));
    for part in in_shares(keys, |share| compress(loaded, share, tempfile::tempfile_in(aside)?))? {
        writer.merge_archive(ZipArchive::new(BufReader::new(part))?)?;
    }
    writer.finish()?.flush()
}

fn compress(loaded: &Loaded, keys: &[(&str, &str)], to: File) -> io::Result<File> {
    let mut writer = ZipWriter::new(BufWriter::new(to));
    let options = SimpleFileOptions::DEFAULT
        .compression_method(CompressionMethod::Deflated)
        .last_modified_time(DateTime::DEFAULT);
    for (key, target) in keys {
        let Some(ManifestEntry::File { sha256, executable }) = loaded.files.manifest.files.get(*target) else {
            continue;
        };
        writer.start_file(*key, options.unix_permissions(crate::skills::mode(*executable)))?;
        if copy_hashed(loaded.files.open(target)?, &mut writer)?.0 != *sha256 {
            return Err(io::Error::other(format!("{key} changed while it was being read")));
        }
    }
    Ok(writer.finish()?.into_inner()?)
}
