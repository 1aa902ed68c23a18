//! Watching a job: answering its init about the network, and holding it to its limits.

mod disk_meter;
mod tree_usage;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use blitz_bundles::INODE_BYTES;
use blitz_policy::settings::{Limits, Size};
use blitz_sandbox::messages::{Ended, Report, Usage};
use blitz_wire::Connection;

use self::disk_meter::DiskMeter;
use self::tree_usage::{TreeUsage, measure_tree};
use super::Sandbox;
use crate::daemon::Daemon;
use crate::egress::Egress;
use crate::error::{Code, Doing, Error, Result};
use crate::files::Root;

pub struct Monitor<'a> {
    daemon: &'a Daemon,
    run_id: Option<String>,
    limits: Limits,
    egress: Egress,
    disk_meter: DiskMeter,
    /// The masks and other entries that the scratch space had before the script started.
    initial_scratch_inodes: u64,
    /// By itself, as opposed to being stopped.
    has_ended: bool,
    /// Whether it left processes that had to be killed.
    pub left_running: bool,
    pub usage: blitz_wire::Usage,
}

const MAX_FILES: u64 = 2_000_000;

impl<'a> Monitor<'a> {
    pub fn new(
        daemon: &'a Daemon,
        run_id: Option<&str>,
        sandbox: &Sandbox,
        limits: Limits,
        egress: Egress,
    ) -> Result<Self> {
        let usage = blitz_wire::Usage { approximate_limits: sandbox.cgroup().is_none(), ..Default::default() };
        let run_id = run_id.map(String::from);
        let mut monitor = Self {
            daemon,
            run_id,
            limits,
            egress,
            disk_meter: DiskMeter::new(sandbox.process.child.id(), sandbox.blueprint.plan.backend.is_gvisor()),
            initial_scratch_inodes: rustix::fs::fstatvfs(&sandbox.scratch)
                .map_or(0, |space| space.f_files.saturating_sub(space.f_ffree)),
            has_ended: false,
            left_running: false,
            usage,
        };
        match sandbox.cgroup().map_or(Ok(()), |cgroup| cgroup.limit(&limits)) {
            Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => return Err(monitor.out_of_memory()),
            limited => limited.doing("set the run's limits")?,
        }
        sandbox
            .disk_folders()
            .into_iter()
            .for_each(|folder| monitor.disk_meter.add_directory(folder, TreeUsage::default()));
        Ok(monitor)
    }

    /// Counts what is added to this folder against the disk limit.
    pub fn count(&mut self, folder: &Root) -> Result {
        self.disk_meter.add_directory(folder.folder("").doing("measure the workspace")?, measure_tree(folder));
        Ok(())
    }

    /// Deals with the init's next report. Once this gives an end, nothing in the sandbox can write any more.
    pub fn step(&mut self, sandbox: &Sandbox) -> Result<Option<Ended>> {
        let (report, socket) = sandbox.report().or_else(|lost| self.check_cgroup(sandbox).and(Err(lost)))?;
        self.egress.check_gate()?;
        match report {
            Report::Lookup(name) => sandbox.answer(&self.egress.allows(&name, None), &[]),
            Report::Check(to) => sandbox.answer(&self.egress.allows(&to.host, Some(to.port)), &[]),
            Report::Open(to) => {
                let client = match socket {
                    Some(socket) => socket.into(),
                    None => {
                        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
                        [&ours, &theirs]
                            .iter()
                            .for_each(|end| _ = rustix::net::sockopt::set_socket_send_buffer_size(end, 1 << 20));
                        sandbox.answer(&(), &[theirs.as_fd()]);
                        ours
                    }
                };
                // The run's record will have the totals. This one is there even if the daemon dies.
                if let Some(first) = self.egress.open(to, client) {
                    self.daemon.store.audit("connection", self.run_id.as_deref(), &first)?;
                }
            }
            Report::Usage(usage) => self.check(sandbox, usage, false)?,
            Report::Ended(ended, usage) => {
                self.check(sandbox, usage, true)?;
                (self.has_ended, self.left_running) = (true, usage.tasks > 0);
                return ended.map(Some).map_err(|failure| sandbox.failed(failure));
            }
        }
        Ok(None)
    }

    fn check(&mut self, sandbox: &Sandbox, usage: Usage, has_ended: bool) -> Result {
        self.usage.cpu_ms = self.usage.cpu_ms.max(usage.cpu_ms);
        self.usage.peak_memory_bytes = self.usage.peak_memory_bytes.max(usage.memory_bytes).max(usage.largest_bytes);
        let space = rustix::fs::fstatvfs(&sandbox.scratch).ok().filter(|_| sandbox.scratch_in_memory);
        let scratch = space.as_ref().map_or(0, |space| {
            let inode_count = space.f_files.saturating_sub(space.f_ffree + self.initial_scratch_inodes);
            space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize + inode_count * INODE_BYTES
        });
        // A script may not notice a write that failed, so a full folder fails the run.
        let is_full = usage.disk_full || space.is_some_and(|space| space.f_bavail == 0 || space.f_favail == 0);
        let in_memory_bytes = usage.disk_bytes + scratch;
        let on_disk = self.disk_meter.get_usage(self.limits.disk.0.saturating_sub(in_memory_bytes), has_ended);
        if is_full || in_memory_bytes + on_disk.bytes > self.limits.disk.0 || on_disk.file_count > MAX_FILES {
            let message =
                format!("the script's files passed the disk limit of {}, or {MAX_FILES} files", self.limits.disk);
            return Err(self.hit("disk", Code::LimitExceeded, message, "Raise `max_disk` under [skills.policy]."));
        }
        self.check_cgroup(sandbox)?;
        if usage.tasks > self.limits.processes {
            return Err(self.out_of_processes());
        }
        // Without a cgroup, a peak between two samples shows only afterwards.
        let missed_peak =
            sandbox.cgroup().is_none() && usage.largest_bytes > self.limits.memory.0.saturating_add(64 << 20);
        if usage.memory_bytes + scratch > self.limits.memory.0 || missed_peak {
            return Err(self.out_of_memory());
        }
        Ok(())
    }

    fn check_cgroup(&mut self, sandbox: &Sandbox) -> Result {
        match sandbox.cgroup() {
            Some(cgroup) if cgroup.ran_out_of_memory() => Err(self.out_of_memory()),
            Some(cgroup) if cgroup.ran_out_of_processes() => Err(self.out_of_processes()),
            _ => Ok(()),
        }
    }

    fn out_of_memory(&mut self) -> Error {
        let message = format!(
            "the script ran out of memory (limit {}, most seen {}); the files that it writes count too",
            self.limits.memory,
            Size(self.usage.peak_memory_bytes)
        );
        let hint =
            "Raise --memory, and `max_memory` under [skills.policy]. All runs share `total_memory` under [daemon].";
        self.hit("memory", Code::OutOfMemory, message, hint)
    }

    fn out_of_processes(&mut self) -> Error {
        let message = format!("the script passed the limit of {} processes and threads", self.limits.processes);
        let hint = "Raise `max_processes` under [skills.policy]. All runs share `total_processes` under [daemon].";
        self.hit("processes", Code::LimitExceeded, message, hint)
    }

    fn hit(&mut self, limit: &str, code: Code, message: String, hint: &str) -> Error {
        self.usage.limit_hit = Some(limit.into());
        code.error(message, hint)
    }

    /// Closes the connections at once, without forwarding what the script has sent.
    pub fn abort(self) -> Vec<Connection> {
        self.egress.finish(false)
    }

    /// Call it once the sandbox has ended.
    pub fn finish(self) -> (blitz_wire::Usage, Vec<Connection>) {
        (self.usage, self.egress.finish(self.has_ended))
    }
}
