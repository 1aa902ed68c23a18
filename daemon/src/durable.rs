//! Flushing files and directories, so that they survive a power loss.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::files::{Root, kind};

/// Above this many paths, one `syncfs` costs less than an `fsync` for each.
pub const MAX_FSYNC_COUNT: usize = 32;

/// Flushes a file's content, or a directory's entries.
pub fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Flushes `directory` and `paths`, which are relative to it and on its filesystem.
pub fn sync_paths(directory: &Path, paths: &[impl AsRef<Path>]) -> io::Result<()> {
    let sync_filesystem = || Ok(rustix::fs::syncfs(File::open(directory)?)?);
    if paths.len() > MAX_FSYNC_COUNT {
        return sync_filesystem();
    }
    match paths.iter().try_for_each(|path| sync_path(&directory.join(path))) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => sync_filesystem(),
        synced => synced.and_then(|()| sync_path(directory)),
    }
}

/// Flushes `directory` and everything beneath it.
pub fn sync_tree(directory: &Path) -> io::Result<()> {
    let mut paths: Vec<PathBuf> = Vec::new();
    Root::open(directory)?.walk(Path::new(""), |_, path, stat| {
        paths.extend((kind(stat).is_file() || kind(stat).is_dir()).then(|| path.into()));
        Ok(paths.len() <= MAX_FSYNC_COUNT)
    })?;
    sync_paths(directory, &paths)
}

/// Flushes `directory` and its `count` nearest ancestors, for a path whose directories may all be new.
pub fn sync_ancestors(directory: &Path, count: usize) -> io::Result<()> {
    directory.ancestors().take(count + 1).try_for_each(sync_path)
}
