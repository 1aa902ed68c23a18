//! Writing out a skill from a hostile list of files.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use blitz_policy::registry::MAX_PATH_DEPTH;

use crate::files::Root;
use crate::skills::{MAX_BYTES, MAX_FILES};

pub(super) fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}

/// Call it with the sizes that are declared, before anything is written.
pub(super) fn check_sizes(sizes: impl ExactSizeIterator<Item = u64>) -> io::Result<()> {
    if sizes.len() > MAX_FILES || sizes.fold(0, u64::saturating_add) > MAX_BYTES.0 {
        return Err(io::Error::new(
            ErrorKind::FileTooLarge,
            format!("it has more than {MAX_FILES} files or {MAX_BYTES}"),
        ));
    }
    Ok(())
}

/// Fails if the files at `paths` imply more than `MAX_FILES` parent directories.
pub(super) fn check_directory_count<'a>(paths: impl Iterator<Item = &'a str>) -> io::Result<()> {
    let mut directories = HashSet::new();
    for path in paths {
        // `entry_path` refuses a deeper path, of which hashing every prefix would take quadratic time.
        for (index, _) in path.rmatch_indices('/').take(MAX_PATH_DEPTH) {
            if !directories.insert(&path[..index]) {
                break;
            }
        }
        if directories.len() > MAX_FILES {
            return Err(io::Error::new(ErrorKind::FileTooLarge, format!("it has more than {MAX_FILES} directories")));
        }
    }
    Ok(())
}

/// Makes the folders on the way, and then whatever `make` does.
pub(super) fn at(folder: &Root, path: &str, make: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let made = folder.make_folders(Path::new(path).parent().unwrap_or(Path::new("")), 0o755).and_then(|_| make());
    made.map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists | ErrorKind::NotADirectory => invalid(format!("it has `{path}` twice")),
        kind => io::Error::new(kind, format!("{path}: {error}")),
    })
}

pub(super) fn file(folder: &Root, path: &str, mode: u32, size: u64, content: impl Read) -> io::Result<()> {
    at(folder, path, || {
        let mut file = folder.create(path, crate::skills::mode(mode & 0o100 != 0))?;
        let is_whole = io::copy(&mut content.take(size + 1), &mut file)? == size;
        is_whole.then_some(()).ok_or_else(|| invalid("it is not of the size that it declares"))
    })
}
