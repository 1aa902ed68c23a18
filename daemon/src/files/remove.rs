//! Removing a tree that a script has made as awkward as it can.

use std::io;
use std::path::{Path, PathBuf};

use super::{Root, kind, list};

/// Folders deeper than this are moved to the top, so neither descriptors nor the stack run out.
const MAX_DEPTH: usize = 32;

/// Removes `path` beneath `root` with all that it holds, whatever the modes. Nothing there is no error.
pub fn remove_tree(root: &Root, path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    match root.stat(path)? {
        None => return Ok(()),
        Some(stat) if !kind(&stat).is_dir() => return root.remove(path, false),
        Some(_) => root.set_mode(path, 0o700)?,
    }
    let top = root.folder(path)?;
    while empty(&top, &top, 0)? {}
    root.remove(path, true)
}

/// Says whether anything was moved to `top`.
fn empty(top: &Root, folder: &Root, depth: usize) -> io::Result<bool> {
    let mut moved = false;
    for name in list(folder)? {
        match folder.remove(&name, false) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => folder.set_mode(&name, 0o700)?,
            removed => {
                removed?;
                continue;
            }
        }
        if depth == MAX_DEPTH {
            rustix::fs::renameat(folder, &name, top, super::new_id())?;
            moved = true;
        } else {
            moved |= empty(top, &folder.folder(&name)?, depth + 1)?;
            folder.remove(&name, true)?;
        }
    }
    Ok(moved)
}

/// A path of the daemon's own, which is removed when this is dropped.
#[derive(Debug)]
pub struct Doomed(pub PathBuf);

impl Drop for Doomed {
    fn drop(&mut self) {
        if let (Some(parent), Some(name)) = (self.0.parent(), self.0.file_name())
            && let Err(error) = Root::open(parent).and_then(|parent| remove_tree(&parent, name))
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(path = ?self.0, %error, "could not clean up");
        }
    }
}
