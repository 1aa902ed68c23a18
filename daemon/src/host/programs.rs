//! Finding and running programs of the host. None ever comes from a workspace.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Access, MemfdFlags};
use rustix::process::{Pid, PidfdFlags};

const DEADLINE: Duration = Duration::from_secs(20);
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The caller's `PATH`, without what a script or a repository could have put there.
pub struct SearchPath {
    pub folders: Vec<PathBuf>,
    workspace: Option<PathBuf>,
}

impl SearchPath {
    pub fn new(path: &OsStr, workspace: Option<&Path>) -> Self {
        let mut search = Self { folders: Vec::new(), workspace: workspace.map(Path::to_path_buf) };
        for folder in std::env::split_paths(path) {
            if folder.is_absolute() && !search.in_workspace(&folder) && !search.folders.contains(&folder) {
                search.folders.push(folder);
            }
        }
        search
    }

    fn in_workspace(&self, path: &Path) -> bool {
        self.workspace.as_ref().is_some_and(|workspace| path.starts_with(workspace))
    }

    /// Whether `path` is a program that neither lies in the workspace nor leads there.
    pub fn accepts(&self, path: &Path) -> bool {
        let outside = |path: &Path| path.canonicalize().is_ok_and(|real| !self.in_workspace(&real));
        rustix::fs::access(path, Access::EXEC_OK).is_ok()
            && path.is_file()
            && outside(path)
            && path.parent().is_some_and(outside)
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        self.folders.iter().map(|folder| folder.join(name)).find(|path| self.accepts(path))
    }

    pub fn joined(&self) -> OsString {
        std::env::join_paths(&self.folders).unwrap_or_default()
    }
}

/// Runs a program in `/`, under a deadline, and gives its stdout and stderr together if it succeeds.
pub fn output_of(command: &mut Command) -> io::Result<Vec<u8>> {
    run_to(command, Stdio::null(), None, DEADLINE)
}

/// The same, with its stdout perhaps going to a file instead, up to about so many bytes.
pub fn run_to(
    command: &mut Command,
    stdin: Stdio,
    stdout: Option<(&File, u64)>,
    deadline: Duration,
) -> io::Result<Vec<u8>> {
    let mut output = File::from(rustix::fs::memfd_create("output", MemfdFlags::CLOEXEC)?);
    command
        .current_dir("/")
        .stdin(stdin)
        .stdout(stdout.map_or(&output, |(file, _)| file).try_clone()?)
        .stderr(output.try_clone()?);
    let mut child = command.process_group(0).spawn()?;
    let (began, process) = (Instant::now(), rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()));
    let is_running = |process: &OwnedFd| poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&LOOK_EVERY)) == Ok(0);
    while process.as_ref().is_ok_and(is_running) {
        let is_long = stdout.is_some_and(|(file, most)| file.metadata().is_ok_and(|found| found.len() > most));
        if is_long || began.elapsed() > deadline {
            rustix::process::kill_process_group(Pid::from_child(&child), rustix::process::Signal::KILL)?;
            child.wait()?;
            return Err(io::Error::other(if is_long { "its output is too large" } else { "it took too long" }));
        }
    }
    let status = child.wait()?;
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(1 << 20).read_to_end(&mut bytes)?;
    if !status.success() {
        let text = String::from_utf8_lossy(&bytes);
        return Err(io::Error::other(format!("{status}: {}", text.trim().lines().next().unwrap_or("no output"))));
    }
    Ok(bytes)
}
