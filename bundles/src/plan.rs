//! A sandbox in two parts: the [`Plan`] that is fixed at boot, and the [`Attachment`]s that a request adds.
//!
//! Paths are `OsString`s because serde refuses a `PathBuf` that is not UTF-8.

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// All that cannot change once a sandbox has booted. Sandboxes with equal plans are interchangeable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Plan {
    pub backend: Backend,
    /// The root filesystem, parents before children.
    pub entries: Vec<Entry>,
    /// Who the script appears to be.
    pub user: Ids,
    /// The real ids to run under when the caller is root, so that root's files stay closed.
    pub stand_in: Option<Ids>,
    /// The variables that are the same for every run.
    pub env: Vec<(OsString, OsString)>,
    /// The interpreter to start ahead of the request. With no words, it is a process that will execute any command.
    pub waiting: Option<Vec<OsString>>,
    /// How many of its last arguments are import statements to execute while it waits.
    pub ahead: usize,
    /// Whether the init hands the script's connections to the daemon.
    pub online: bool,
    /// The size of the scratch space, and of each private folder.
    pub disk_bytes: u64,
    /// How many processes and threads the script may have.
    pub processes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Backend {
    /// `flags` names those that this build of runsc has.
    Gvisor {
        runsc: OsString,
        flags: Vec<String>,
    },
    Bubblewrap {
        bwrap: OsString,
    },
    Landlock,
    /// Landlock with no namespaces, using its features up to this ABI.
    Bare {
        abi: u8,
    },
}

impl Backend {
    pub fn is_gvisor(&self) -> bool {
        matches!(self, Self::Gvisor { .. })
    }

    pub fn is_bare(&self) -> bool {
        matches!(self, Self::Bare { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
}

/// One part of the root filesystem.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Entry {
    /// A file or folder of the host, read-only. `owner`'s files appear as the script's own to a stand-in.
    Host {
        source: OsString,
        target: OsString,
        owner: Option<Ids>,
    },
    /// An empty, closed file or folder over part of an earlier entry.
    Hidden {
        target: OsString,
    },
    Link {
        target: OsString,
        to: OsString,
    },
    File {
        target: OsString,
        text: String,
    },
    /// An empty, writable folder in memory.
    Private {
        target: OsString,
    },
}

impl Entry {
    pub fn target(&self) -> &Path {
        match self {
            Self::Host { target, .. }
            | Self::Hidden { target }
            | Self::Link { target, .. }
            | Self::File { target, .. }
            | Self::Private { target } => Path::new(target),
        }
    }
}

impl Plan {
    pub fn private_folders(&self) -> impl Iterator<Item = &Path> {
        self.entries.iter().filter(|entry| matches!(entry, Entry::Private { .. })).map(Entry::target)
    }
}

/// A file or folder mounted into a sandbox that has already booted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub source: Source,
    pub target: OsString,
    pub writable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    /// Something of the daemon's that the script's real user may read as it is.
    Stored { path: OsString },
    /// A copy that was made for this sandbox alone, and may be moved.
    Copy { path: OsString },
    /// A folder in the scratch space.
    Scratch { name: String },
    /// A file of the caller's.
    File { path: OsString, identity: Identity },
    /// A folder of the caller's, beneath the layers in the scratch folder `layers`.
    /// The launcher looks up the name `sentinel` in it, which makes that the oldest entry of the overlay's cache.
    Overlay { path: OsString, identity: Identity, layers: String, sentinel: String },
}

/// An overlay is also mounted, writable, on this directory beside its layers. Only the daemon can reach it there.
pub const MERGED_DIRECTORY: &str = "merged";

/// What each name counts against the disk limit. tmpfs charges one inode for each name, and for each 1,024 bytes of
/// extended attributes.
pub const INODE_BYTES: u64 = 1024;

/// What the daemon found at a path. The launcher refuses to mount anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
    pub owner: Ids,
}
