//! A cgroup for each sandbox, in one for the daemon.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use blitz_bundles::Plan;
use blitz_policy::settings::{Daemon as Settings, Limits};
use parking_lot::Mutex;

use crate::cgroup::{self, Group};

const PREFIX: &str = "blitzd-";

/// Removed when it is dropped.
struct Owned(Group);

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.remove();
    }
}

/// The daemon's group. It is locked for as long as the daemon lives, which tells it from what a dead one left.
pub struct Cgroups {
    group: Owned,
    totals: Mutex<Option<Settings>>,
    _locks: Vec<File>,
}

impl Cgroups {
    /// Fails where no cgroup is delegated to this process.
    pub fn open() -> io::Result<Self> {
        let parent = Group::own()?;
        // Held so that no other daemon takes the new group for a dead one's before it is locked.
        let turn = File::open(parent.file(""))?;
        turn.lock()?;
        let is_dead = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX))
                && File::open(path).is_ok_and(|folder| folder.try_lock().is_ok())
        };
        parent.children().filter(is_dead).for_each(|earlier| cgroup::remove(&earlier));
        let group = Owned(parent.branch(&format!("{PREFIX}{}", crate::files::new_id()))?);
        let locks = group.0.distinct().map(|folder| File::open(folder).and_then(|file| file.lock().map(|()| file)));
        let locks = locks.collect::<io::Result<_>>()?;
        Ok(Self { group, totals: Mutex::default(), _locks: locks })
    }

    pub fn version(&self) -> u8 {
        1 + u8::from(self.group.0.is_v2)
    }

    pub fn set_totals(&self, settings: &Settings) -> io::Result<()> {
        let mut totals = self.totals.lock();
        if totals.as_ref() != Some(settings) {
            self.group.0.set_totals(settings, (0, 0))?;
            *totals = Some(settings.clone());
        }
        Ok(())
    }

    /// Moves a launcher, and so all that it starts, into a new group.
    pub fn enclose(&self, launcher: u32, plan: &Plan) -> io::Result<Cgroup> {
        let owned = Owned(self.group.0.child(&crate::files::new_id())?);
        let group = &owned.0;
        // gVisor takes some of the host's threads for each of its own, and dies if one is refused.
        let processes = u64::from(plan.processes);
        group.set(
            "pids.max",
            if plan.backend.is_gvisor() { 4 * processes + 1024 } else { processes + 4 }.min(1 << 22),
        )?;
        let counters = [if group.is_v2 { "memory.events" } else { "memory.oom_control" }, "pids.events"];
        let [kills, refusals] = counters.map(|name| File::open(group.file(name)));
        group.enter(launcher)?;
        let overhead = if plan.backend.is_gvisor() { 96 << 20 } else { 12 << 20 };
        Ok(Cgroup { kills: kills?, refusals: refusals?, overhead, group: owned })
    }

    /// For a daemon that is about to exit.
    pub fn close(&self) {
        self.group.0.remove();
    }
}

/// One sandbox's.
pub struct Cgroup {
    kills: File,
    refusals: File,
    /// What the launcher, the backend and the init take.
    overhead: u64,
    group: Owned,
}

impl Cgroup {
    pub fn limit(&self, limits: &Limits) -> io::Result<()> {
        self.group.0.set_memory(limits.memory.0.saturating_add(self.overhead))?;
        match limits.cpus.map_or(Ok(()), |cpus| self.group.0.set_cpus(Some(cpus))) {
            // v1 refuses more than the daemon's total, which then is the limit.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            outcome => outcome,
        }
    }

    pub fn ran_out_of_memory(&self) -> bool {
        has_counted(&self.kills, "oom_kill ")
    }

    pub fn ran_out_of_processes(&self) -> bool {
        has_counted(&self.refusals, "max ")
    }
}

fn has_counted(file: &File, name: &str) -> bool {
    let mut text = [0; 256];
    let length = file.read_at(&mut text, 0).unwrap_or(0);
    String::from_utf8_lossy(&text[..length])
        .lines()
        .any(|line| line.strip_prefix(name).is_some_and(|count| count != "0"))
}
