//! `$BLITZ_HOME`, and the files in it that a client needs.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::{Code, Error};

/// Where the system service listens.
pub const SYSTEM_SOCKET: &str = "/run/blitz/blitzd.sock";

/// The folder in which one daemon keeps its user's settings, skills and state.
#[derive(Clone, Debug)]
pub struct Home(pub PathBuf);

impl Home {
    /// `$BLITZ_HOME`, else `~/.blitz`, else the one that the system service has made.
    pub fn from_env() -> Result<Self, Error> {
        let chosen = std::env::var_os("BLITZ_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let usual = || {
            let folder = std::env::home_dir();
            let spare = || Some(Self::spare(rustix::process::geteuid().as_raw())).filter(|spare| spare.0.exists());
            let usable = folder.as_deref().and_then(Self::within).or_else(spare);
            usable.map(|home| home.0).or(folder.map(|folder| folder.join(".blitz")))
        };
        chosen.or_else(usual).and_then(|path| std::path::absolute(path).ok()).map(Self).ok_or_else(|| {
            Code::InvalidSettings.error("there is no home folder", "Set BLITZ_HOME to a folder of yours.")
        })
    }

    /// `.blitz` in a home folder, unless this user can have none there.
    pub fn within(folder: &Path) -> Option<Self> {
        use rustix::fs::{Access, AtFlags, CWD, accessat};
        use rustix::io::Errno;
        let path = folder.join(".blitz");
        // Some accounts have `/tmp` for a home, where anybody could have made that folder.
        let is_own =
            |path: &Path| rustix::fs::stat(path).map(|stat| stat.st_uid == rustix::process::geteuid().as_raw());
        let usable = match is_own(&path) {
            Err(Errno::NOENT) => accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS).map(|()| true),
            own => own,
        };
        // Any other failure may pass, and must not send the user's state elsewhere.
        let lacking = matches!(usable, Ok(false) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::ROFS));
        (!lacking).then_some(Self(path))
    }

    /// For an account with no home folder.
    pub fn spare(uid: u32) -> Self {
        Self(format!("/var/lib/blitz/{uid}").into())
    }

    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("daemon.sock")
    }

    /// Locked for as long as a daemon serves this home.
    pub fn daemon_lock(&self) -> PathBuf {
        self.0.join("daemon.lock")
    }

    /// Locked by the client that is starting a daemon.
    pub fn start_lock(&self) -> PathBuf {
        self.0.join("start.lock")
    }

    pub fn log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }
}

/// Calls `use_address` with a path for `socket` that fits in the 108 bytes of a socket address.
pub fn with_socket_address<T>(socket: &Path, use_address: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(parent), Some(name)) if socket.as_os_str().len() >= 108 => {
            let folder = File::open(parent)?;
            use_address(&Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
        }
        _ => use_address(socket),
    }
}
