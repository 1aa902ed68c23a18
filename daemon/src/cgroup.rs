//! Control groups, v1 or v2, always beneath this process's own.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use blitz_policy::settings::Daemon as Settings;
use serde::{Deserialize, Serialize};

const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
const PERIOD: u32 = 100_000;
/// Where a process moves in order to hand down its v2 group's controllers.
const LEAF: &str = "blitzd.main";

/// One folder for each of [`CONTROLLERS`]. Under v2 they are the same. Without a v1 `cpu` hierarchy, the third
/// repeats the second, and only a limit on processors fails.
#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    folders: [PathBuf; 3],
    pub is_v2: bool,
}

impl Group {
    /// This process's group, ready to have children.
    pub fn own() -> io::Result<Self> {
        let (own, mounts) = (read_file("/proc/self/cgroup".as_ref())?, read_file("/proc/self/mountinfo".as_ref())?);
        let v1 = CONTROLLERS.map(|controller| own_folder(&own, &mounts, controller));
        match (v1, own_folder(&own, &mounts, "")) {
            ([Some(memory), Some(pids), cpu], _) => {
                let cpu = cpu.unwrap_or_else(|| pids.clone());
                Ok(Self { folders: [memory, pids, cpu], is_v2: false })
            }
            (_, Some(unified)) => Self::take_over(unified),
            _ => {
                Err(io::Error::other("/proc/self/mountinfo has neither cgroup2 nor the v1 `memory` and `pids` mounts"))
            }
        }
    }

    /// A v2 group can hand controllers down only if it holds no process. One that holds others is not ours to change.
    fn take_over(mut folder: PathBuf) -> io::Result<Self> {
        // An upgraded service has moved there before.
        let has_moved = folder.ends_with(LEAF) && folder.pop();
        let group = Self { folders: [(); 3].map(|()| folder.clone()), is_v2: true };
        let controllers = read_file(&folder.join("cgroup.controllers"))?;
        let is_missing = |name: &&str| !controllers.split_whitespace().any(|available| available == *name);
        if let Some(name) = ["memory", "pids"].into_iter().find(is_missing) {
            let path = folder.display();
            return Err(io::Error::other(format!(
                "{path} has no `{name}` controller, and `memory` and `pids` are not both mounted as v1"
            )));
        }
        if !has_moved {
            if read_file(&folder.join("cgroup.procs"))?.trim() != std::process::id().to_string() {
                return Err(io::Error::other(format!("the daemon shares {} with other processes", folder.display())));
            }
            group.child(LEAF)?.enter(std::process::id())?;
        }
        group.hand_down().map(|()| group)
    }

    /// Makes it, unless it is there.
    pub fn child(&self, name: &str) -> io::Result<Self> {
        let child = Self { folders: self.folders.clone().map(|parent| parent.join(name)), is_v2: self.is_v2 };
        let made = child.distinct().try_for_each(|path| fs::create_dir_all(path).map_err(add_path(path)));
        made.inspect_err(|_| child.remove()).map(|()| child)
    }

    /// A child that is to hold groups, all under its limits.
    pub fn branch(&self, name: &str) -> io::Result<Self> {
        let branch = self.child(name)?;
        branch.hand_down().and_then(|()| branch.forbid_swap()).inspect_err(|_| branch.remove()).map(|()| branch)
    }

    fn hand_down(&self) -> io::Result<()> {
        match self.is_v2 {
            true => {
                // Before version 252, systemd gave users no `cpu`. Only a limit on that then fails.
                let _ = self.set("cgroup.subtree_control", "+cpu");
                self.set("cgroup.subtree_control", "+memory +pids")
            }
            // Current kernels know no other way.
            false => self.set("memory.use_hierarchy", 1).or(Ok(())),
        }
    }

    fn forbid_swap(&self) -> io::Result<()> {
        match self.set(if self.is_v2 { "memory.swap.max" } else { "memory.swappiness" }, 0) {
            // A kernel without swap may lack the file.
            Err(error) if self.is_v2 || error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    pub fn distinct(&self) -> impl Iterator<Item = &PathBuf> {
        let all = self.folders.iter().enumerate();
        all.filter(|(index, folder)| !self.folders[..*index].contains(folder)).map(|(_, folder)| folder)
    }

    pub fn children(&self) -> impl Iterator<Item = PathBuf> {
        self.distinct().flat_map(|folder| children(folder))
    }

    /// A file goes by its controller's name.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folders[CONTROLLERS.iter().position(|controller| name.starts_with(controller)).unwrap_or(0)].join(name)
    }

    pub fn enter(&self, pid: u32) -> io::Result<()> {
        self.distinct().try_for_each(|folder| write_file(&folder.join("cgroup.procs"), pid))
    }

    /// Lets a user make groups in this one, and move their processes among those.
    pub fn delegate(&self, uid: u32) -> io::Result<()> {
        let own: &[&str] = if self.is_v2 { &["cgroup.subtree_control", "cgroup.threads"] } else { &["tasks"] };
        let paths = |folder| ["", "cgroup.procs"].iter().chain(own).map(move |name| Path::join(folder, name));
        self.distinct()
            .flat_map(|folder| paths(folder.as_path()))
            .try_for_each(|path| std::os::unix::fs::chown(&path, Some(uid), None).map_err(add_path(&path)))
    }

    pub fn set(&self, name: &str, value: impl ToString) -> io::Result<()> {
        write_file(&self.file(name), value)
    }

    pub fn set_memory(&self, bytes: u64) -> io::Result<()> {
        self.set(if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, bytes)
    }

    pub fn set_cpus(&self, cpus: Option<u32>) -> io::Result<()> {
        let quota = cpus.map(|cpus| (u64::from(cpus.min(10_000)) * u64::from(PERIOD)).to_string());
        let name = if self.is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" };
        match self.is_v2 {
            _ if quota.is_none() && !self.file(name).exists() => Ok(()),
            true => self.set(name, format!("{} {PERIOD}", quota.unwrap_or("max".into()))),
            false => self.set(name, quota.unwrap_or("-1".into())),
        }
    }

    /// Sets the totals, with room for so many more bytes and tasks.
    pub fn set_totals(&self, settings: &Settings, (bytes, tasks): (u64, u32)) -> io::Result<()> {
        let machine = rustix::system::sysinfo();
        let usual = machine.totalram * u64::from(machine.mem_unit) / 4 * 3;
        let memory = self.set_memory(settings.total_memory.map_or(usual, |size| size.0).saturating_add(bytes));
        let processes = self.set("pids.max", settings.total_processes.get().saturating_add(tasks).min(1 << 22));
        memory.and(processes).and(self.set_cpus(settings.total_cpus.map(u32::from)))
    }

    pub fn remove(&self) {
        self.distinct().for_each(|folder| remove(folder));
    }
}

/// Adds `path` to an error's message, and keeps its kind.
fn add_path(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

fn read_file(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).map_err(add_path(path))
}

fn write_file(path: &Path, value: impl ToString) -> io::Result<()> {
    let opened = File::options().write(true).open(path);
    opened.and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes())).map_err(add_path(path))
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// Only a group with no processes in it can be removed.
pub fn remove(folder: &Path) {
    if fs::remove_dir(folder).is_err() {
        children(folder).for_each(|child| remove(&child));
        let _ = fs::remove_dir(folder);
    }
}

/// Where this process's group is mounted, for a v1 controller or, with no name, for v2.
fn own_folder(own: &str, mounts: &str, controller: &str) -> Option<PathBuf> {
    let has = |list: &str| list.split(',').any(|each| each == controller);
    let path = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).find(|(list, _)| has(list))?.1;
    mounts.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let (mount, filesystem): (Vec<&str>, Vec<&str>) = (mount.split(' ').collect(), filesystem.split(' ').collect());
        let fits = if controller.is_empty() {
            filesystem[0] == "cgroup2"
        } else {
            filesystem[0] == "cgroup" && has(filesystem.get(2)?)
        };
        Some(Path::new(mount.get(4).filter(|_| fits)?).join(Path::new(path).strip_prefix(mount[3]).ok()?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_own_group_is_found_under_either_version_and_in_a_container() {
        let mounts = "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                      2 0 0:2 /box /sys/fs/cgroup/cpu,cpuacct rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n";
        let own = "2:cpu,cpuacct:/box/a\n0::/user.slice/b\n";
        assert_eq!(own_folder(own, mounts, "cpu"), Some("/sys/fs/cgroup/cpu,cpuacct/a".into()));
        assert_eq!(own_folder(own, mounts, ""), Some("/sys/fs/cgroup/unified/user.slice/b".into()));
        assert_eq!(own_folder(own, mounts, "memory"), None);
    }
}
