//! What a view hides or replaces, and the overlay layer that does it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use blitz_bundles::MERGED_DIRECTORY;
use blitz_bundles::layout::layer;
use rustix::fs::{AtFlags, FileType, StatxFlags};

use crate::files::{Root, remove_tree};
use crate::sandbox::Sandbox;

/// The scratch folder for the workspace's layers.
pub const WORKSPACE_LAYERS: &str = "workspace";

#[derive(Debug, Default)]
pub struct Masks {
    /// Equal ids mean equal entries. No masks have id 0.
    pub id: u64,
    /// With every folder above a mask.
    pub entries: BTreeMap<PathBuf, Mask>,
    /// The regular files that are hidden or replaced.
    pub(super) file_ids: HashSet<FileId>,
}

/// Identifies a regular file under any name, also through an overlay. The birth time tells a reused inode apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FileId {
    inode: u64,
    created_at: (i64, u32),
}

impl FileId {
    /// An empty `name` stands for `parent` itself.
    pub fn read(parent: impl AsFd, name: &OsStr) -> Option<Self> {
        let fields = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::BTIME;
        let stat = rustix::fs::statx(parent, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, fields).ok()?;
        let id = Self { inode: stat.stx_ino, created_at: (stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec) };
        FileType::from_raw_mode(stat.stx_mode.into()).is_file().then_some(id)
    }

    pub fn read_at(root: &Root, path: &Path) -> Option<Self> {
        root.at(path, |parent, name| Ok(Self::read(parent, name))).ok()?
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Mask {
    /// A merged folder shows the topmost layer's mode, so this repeats the real one.
    Folder {
        mode: u32,
    },
    Hidden,
    Replaced {
        mode: u32,
        bytes: Vec<u8>,
    },
}

impl Masks {
    /// Whether the script saw something other than the real thing at `path`.
    pub fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|each| matches!(self.entries.get(each), Some(Mask::Hidden | Mask::Replaced { .. })))
    }

    /// Writes the workspace's layers, which can be done while the sandbox is still waiting.
    pub fn prepare(&self, sandbox: &mut Sandbox) -> io::Result<()> {
        if sandbox.prepared_masks.take().is_some() {
            remove_tree(&sandbox.scratch, WORKSPACE_LAYERS)?;
        }
        self.write_layers(&sandbox.scratch, WORKSPACE_LAYERS)?;
        sandbox.prepared_masks = Some(self.id);
        Ok(())
    }

    pub(super) fn write_layers(&self, scratch: &Root, name: &str) -> io::Result<()> {
        let layers = scratch.make_folders(name, 0o700)?;
        for name in [layer::MASK, layer::UPPER, layer::WORK, MERGED_DIRECTORY] {
            layers.make_folder(name, 0o755)?;
        }
        let layer = layers.folder(layer::MASK)?;
        for (path, mask) in &self.entries {
            match mask {
                Mask::Folder { mode } => layer.make_folder(path, mode | 0o700)?,
                Mask::Hidden => layer.make_whiteout(path)?,
                Mask::Replaced { mode, bytes } => layer.write(path, *mode, bytes)?,
            }
        }
        for (path, mask) in self.entries.iter().rev() {
            if let Mask::Folder { mode } = mask
                && mode & 0o700 != 0o700
            {
                layer.set_mode(path, *mode)?;
            }
        }
        Ok(())
    }
}
