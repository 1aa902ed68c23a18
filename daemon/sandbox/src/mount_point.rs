//! Places to mount on.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

/// Where the absolute path `target` lies beneath `root`.
pub(crate) fn beneath(root: &Path, target: &Path) -> PathBuf {
    root.join(target.strip_prefix("/").unwrap_or(target))
}

/// Makes `target` beneath `root` with its parents, and gives its path. A link on the way is an error.
pub(crate) fn make(root: &Path, target: &Path, folder: bool, mode: u32) -> io::Result<PathBuf> {
    let mut path = root.to_path_buf();
    let mut names = target.components().filter(|part| *part != Component::RootDir).peekable();
    while let Some(name) = names.next() {
        path.push(name);
        let wants_folder = folder || names.peek().is_some();
        let made =
            if wants_folder { DirBuilder::new().mode(mode).create(&path) } else { File::create_new(&path).map(drop) };
        if let Err(error) = made {
            let found = fs::symlink_metadata(&path).map_err(|_| error)?;
            if found.is_symlink() || found.is_dir() != wants_folder {
                return Err(io::Error::new(ErrorKind::AlreadyExists, "something else is in its place"));
            }
        }
    }
    Ok(path)
}
