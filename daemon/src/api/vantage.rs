//! What a caller sees. One with other mounts may mean other files by a path than this daemon would find there.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use blitz_wire::seen::{NamesPaths, identity};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Stat, StatxFlags};
use rustix::io::Errno;

use crate::error::{Code, Result};
use crate::paths::shown;

#[derive(Clone, Copy)]
pub struct Vantage {
    pub uid: Option<u32>,
    pid: i32,
    /// Whether a caller whose mounts cannot be looked at is refused. A daemon in a container can look at nobody outside.
    is_strict: bool,
}

impl Vantage {
    pub fn of(client: &UnixStream, is_strict: bool) -> Self {
        let peer = getsockopt(client, PeerCredentials).ok();
        Self { uid: peer.map(|peer| peer.uid()), pid: peer.map_or(0, |peer| peer.pid()), is_strict }
    }

    /// Whether the caller has this process's root and mounts. A mount's id belongs to one namespace.
    pub fn is_ours(&self) -> bool {
        let root = |process: &str| {
            let found = rustix::fs::statx(
                CWD,
                format!("/proc/{process}/root"),
                AtFlags::empty(),
                StatxFlags::MNT_ID | StatxFlags::INO,
            );
            found.map(|found| (found.stx_mnt_id, found.stx_ino))
        };
        // The root of a process that has changed its ids is closed, but not its table of mounts.
        let mounts = |process: &str| std::fs::read(format!("/proc/{process}/mountinfo")).ok();
        let caller = self.pid.to_string();
        root(&caller).map_or_else(
            |_| mounts(&caller).is_some_and(|theirs| Some(theirs) == mounts("self")),
            |theirs| Ok(theirs) == root("self"),
        )
    }

    /// `seen` is the caller's own word for what it finds. A client that gives none is looked at through `/proc`.
    pub fn check(&self, request: &impl NamesPaths, seen: Option<&str>) -> Result {
        let paths = request.paths();
        if paths.is_empty() || self.is_ours() {
            return Ok(());
        }
        let hint = "Use a folder that the host has at the same path, or set BLITZ_HOME to a new folder for a daemon of your own.";
        let root =
            || rustix::fs::open(format!("/proc/{}/root", self.pid), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let theirs: Vec<String> = match seen.ok_or_else(root) {
            Ok(seen) => seen.split(',').map(Into::into).collect(),
            Err(Ok(root)) => paths.iter().map(|path| identity(stat_from(&root, path))).collect(),
            Err(Err(_)) if !self.is_strict => return Ok(()),
            Err(Err(_)) => {
                return Err(
                    Code::Conflict.error("you have other mounts than the daemon, and it may not look at them", hint)
                );
            }
        };
        let differs =
            |(index, path): &(usize, &PathBuf)| theirs.get(*index) != Some(&identity(rustix::fs::stat(*path)));
        let Some((_, path)) = paths.iter().enumerate().find(differs) else { return Ok(()) };
        let message = format!("the daemon does not find at {} what you do, for you have other mounts", shown(path));
        Err(Code::Conflict.error(message, hint))
    }
}

fn stat_from(root: &OwnedFd, path: &Path) -> rustix::io::Result<Stat> {
    let open = || rustix::fs::openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
    // A rename anywhere on the machine can make the kernel ask for another try.
    let found = std::iter::repeat_with(open).take(100).find(|found| !matches!(found, Err(Errno::AGAIN)));
    rustix::fs::fstat(found.unwrap_or(Err(Errno::AGAIN))?)
}
