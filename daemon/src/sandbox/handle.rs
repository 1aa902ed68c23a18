//! One sandbox, from when it has booted to its end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::process::Child;
use std::sync::Arc;

use blitz_bundles::layout::stage;
use blitz_bundles::{Attachment, Backend};
use blitz_policy::settings::{Sandbox as BackendName, Size};
use blitz_sandbox::messages::{self, Attached, Job, LateMount, Report};
use blitz_sandbox::{Channel, Failure, SetupErrorKind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Blueprint;
use super::cgroup::Cgroup;
use super::preload::SourceFiles;
use crate::error::{Code, Error, Result};
use crate::files::{Doomed, Root};

pub fn name(backend: &Backend) -> BackendName {
    match backend {
        Backend::Gvisor { .. } => BackendName::Gvisor,
        Backend::Bubblewrap { .. } => BackendName::Bubblewrap,
        Backend::Landlock | Backend::Bare { .. } => BackendName::Landlock,
    }
}

/// Runs one job. Dropping it destroys it, and waits for that.
pub struct Sandbox {
    pub blueprint: Arc<Blueprint>,
    /// Outlives the sandbox for as long as it is held.
    pub scratch: Root,
    pub scratch_in_memory: bool,
    pub renames_folders: bool,
    /// How many import statements its interpreter has executed.
    pub imported: usize,
    /// Whether that interpreter was restored from an image, or saved as one.
    pub imaged: bool,
    pub(super) source_files: Arc<SourceFiles>,
    /// Which masks have been written to the scratch folder ahead of the request.
    pub prepared_masks: Option<u64>,
    /// These three never block.
    pub stdin: Option<OwnedFd>,
    pub outputs: [OwnedFd; 2],
    pub(super) late: Vec<LateMount>,
    pub(super) init: Channel,
    pub(super) process: Process,
}

impl Sandbox {
    pub fn backend(&self) -> BackendName {
        self.process.backend
    }

    /// The inner error says why the source cannot be shown that way.
    pub fn attach(&mut self, attachment: &Attachment) -> Result<std::result::Result<(), String>> {
        let control = &self.process.control;
        match self.process.check(control.send(attachment, &[]).and_then(|()| control.receive()))? {
            Attached::Done => {}
            Attached::Late(mount) => self.late.push(mount),
            Attached::Unsupported(reason) => return Ok(Err(reason)),
        }
        Ok(Ok(()))
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.process.cgroup.as_ref()
    }

    /// Where the script can write to the disk, apart from a copy of the workspace.
    pub fn disk_folders(&self) -> Vec<Root> {
        let (plan, root) = (&self.blueprint.plan, self.process.disk.0.join(stage::ROOT));
        let private = plan.private_folders().filter(|_| plan.backend.is_bare());
        let private = private.filter_map(|folder| Root::open(&root.join(folder.strip_prefix("/").ok()?)).ok());
        private.chain((!self.scratch_in_memory).then(|| self.scratch.folder("").ok()).flatten()).collect()
    }

    /// With `may_wait`, an interpreter that waits is given the command's instructions.
    pub fn start(&mut self, command: messages::Command, may_wait: bool, memory: Size) -> Result {
        let job = Job { mounts: std::mem::take(&mut self.late), command, may_wait, memory_bytes: memory.0 };
        self.init.send(&job, &[]).map_err(|error| self.process.lost(error))
    }

    /// Becomes readable when the init has a report, or the sandbox has ended.
    pub fn reports(&self) -> BorrowedFd<'_> {
        self.init.as_fd()
    }

    pub(super) fn report(&self) -> Result<(Report, Option<OwnedFd>)> {
        let (report, mut fds) = self.init.receive_with_fds().map_err(|error| self.process.lost(error))?;
        Ok((report, fds.pop()))
    }

    /// If the init has gone, the next report says so.
    pub(super) fn answer(&self, answer: &impl serde::Serialize, fds: &[BorrowedFd<'_>]) {
        let _ = self.init.send(answer, fds);
    }

    pub(super) fn failed(&self, failure: Failure) -> Error {
        self.process.failed(failure)
    }

    /// Whether it is still waiting for a job.
    pub fn is_alive(&self) -> bool {
        poll(&mut [PollFd::new(&self.init, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    }

    /// Ends every process in it, and returns when they are gone.
    pub fn kill(&mut self) {
        self.process.end();
    }
}

pub(super) struct Process {
    pub child: Child,
    pub control: Channel,
    /// What the launcher and the backend have printed.
    pub log: File,
    pub backend: BackendName,
    pub cgroup: Option<Cgroup>,
    pub disk: Doomed,
}

impl Process {
    pub(super) fn check<T>(&self, reply: io::Result<std::result::Result<T, Failure>>) -> Result<T> {
        reply.map_err(|error| self.lost(error))?.map_err(|failure| match failure.kind {
            SetupErrorKind::NamespacesUnavailable => Error { code: Code::NoSandbox, ..self.failed(failure) },
            SetupErrorKind::Other => self.failed(failure),
        })
    }

    pub(super) fn lost(&self, error: io::Error) -> Error {
        let mut log = [0; 2000];
        let length = self.log.read_at(&mut log, 0).unwrap_or(0);
        let log = String::from_utf8_lossy(&log[..length]);
        match log.lines().find(|line| !line.trim().is_empty()) {
            _ if error.kind() == io::ErrorKind::WouldBlock => self.failed(format_args!("it did not answer in time")),
            Some(line) => self.failed(line),
            None => self.failed("it ended without a word"),
        }
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!("the {} sandbox failed: {cause}", self.backend.name());
        Code::SandboxFailed.error(message, "`blitz doctor` tests each sandbox, and --sandbox picks another.")
    }

    fn end(&mut self) {
        self.control.hang_up();
        // The channel ends with the launcher. One that is stuck takes its sandbox along when it is killed.
        while self.control.receive::<()>().is_ok() {}
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}
