//! A real copy of a folder, for where an overlay would not be right.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use blitz_bundles::Ids;
use rustix::fs::FileType;

use super::Survey;
use super::masks::Mask;
use crate::files::{Root, Stamp, Time, copy_file, kind, permissions, settle};

/// Leaves out what is blocked, what the caller cannot read, and sockets, FIFOs and devices.
pub(super) fn copy(survey: &Survey, to: &Path, owner: Option<Ids>) -> io::Result<(Root, HashMap<PathBuf, Stamp>)> {
    let (parent, name) = to.parent().zip(to.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let top = Root::open(parent)?.owned_by(owner).make_folders(name, 0o700)?;
    let mut stamps = HashMap::new();
    let mut folders = Vec::new();
    survey.root.walk(Path::new(""), |folder, path, stat| {
        let name = path.file_name().unwrap_or_default();
        let mask = survey.masks.entries.get(path);
        if mask == Some(&Mask::Hidden) || survey.rules.hides(&survey.path.join(path)) {
            return Ok(false);
        }
        match (kind(stat), mask) {
            (FileType::Directory, _) => {
                top.make_folder(path, 0o700)?;
                folders.push((path.to_path_buf(), *stat));
                return Ok(
                    stat.st_dev == survey.identity.device || rustix::fs::fstatfs(folder.folder(name)?)?.f_blocks > 0
                );
            }
            (FileType::Symlink, _) => {
                top.make_link(path, &folder.read_link(name)?)?;
                top.set_modified(path, Time::modified(stat))?;
            }
            (FileType::RegularFile, Some(Mask::Replaced { mode, bytes })) => top.write(path, *mode, bytes)?,
            (FileType::RegularFile, _) => match folder.read(name) {
                Ok(source) => {
                    let target: File = top.create(path, permissions(stat))?;
                    copy_file(&source, &target)?;
                    rustix::fs::futimens(&target, &Time::modified(stat).as_times())?;
                }
                Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) => {
                    return Ok(false);
                }
                Err(error) => return Err(error),
            },
            _ => return Ok(false),
        }
        stamps.extend(top.stat(path)?.map(|made| (path.to_path_buf(), Stamp::of(&made))));
        Ok(false)
    })?;
    for (path, stat) in folders.into_iter().rev() {
        let folder = top.folder(&path)?;
        rustix::fs::futimens(&folder, &Time::modified(&stat).as_times())?;
        rustix::fs::fchmod(&folder, rustix::fs::Mode::from_raw_mode(permissions(&stat)))?;
        stamps.insert(path, Stamp::of(&rustix::fs::fstat(&folder)?));
    }
    // Otherwise a write within the same tick would leave a file's stamp as it is.
    settle(stamps.values().map(|stamp| stamp.changed).max().unwrap_or_default());
    Ok((top, stamps))
}
