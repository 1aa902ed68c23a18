//! Measuring what a script stores on the host's disk, where no size-limited filesystem bounds it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use blitz_bundles::layout::INIT_ARGUMENT;

use super::tree_usage::{TreeUsage, measure_tree};
use crate::files::Root;

/// Measuring takes a tenth of the time, unless the filesystem fills quickly.
const INTERVAL_FACTOR: u32 = 10;
/// After this many incomplete measurements in a row, all growth of the filesystem is attributed to the script.
const MAX_INCOMPLETE_MEASUREMENTS: u32 = 3;
/// The launcher starts `runsc`, which starts gVisor's kernel and gofer.
const GVISOR_DEPTH: usize = 2;
const OVERLAYFS_MAGIC: u32 = 0x794c_7630;

pub struct DiskMeter {
    launcher_pid: u32,
    /// gVisor's kernel and gofer hold all descriptors, so the script's processes and threads need no scan.
    is_gvisor: bool,
    /// Each with its usage at the start of the run.
    directories: Vec<(Root, TreeUsage)>,
    latest: Measurement,
    latest_complete: Measurement,
    incomplete_count: u32,
    next_measurement: Instant,
}

#[derive(Clone, Copy, Default)]
struct Measurement {
    usage: TreeUsage,
    filesystem_bytes: u64,
}

impl DiskMeter {
    pub fn new(launcher_pid: u32, is_gvisor: bool) -> Self {
        let (directories, latest, latest_complete) = Default::default();
        Self {
            launcher_pid,
            is_gvisor,
            directories,
            latest,
            latest_complete,
            incomplete_count: 0,
            next_measurement: Instant::now(),
        }
    }

    /// All directories must be on one filesystem.
    pub fn add_directory(&mut self, directory: Root, initial_usage: TreeUsage) {
        self.directories.push((directory, initial_usage));
        self.latest.filesystem_bytes = self.get_filesystem_bytes();
        self.latest_complete = self.latest;
    }

    /// The growth since the start of the run. A recent measurement is reused only if that, and what the filesystem has
    /// gained since, fit in `limit_bytes`.
    pub fn get_usage(&mut self, limit_bytes: u64, has_ended: bool) -> TreeUsage {
        if self.directories.is_empty() {
            return TreeUsage::default();
        }
        let (started_at, filesystem_bytes) = (Instant::now(), self.get_filesystem_bytes());
        let estimate_bytes =
            |since: &Measurement| since.usage.bytes + filesystem_bytes.saturating_sub(since.filesystem_bytes);
        if !has_ended && started_at < self.next_measurement && estimate_bytes(&self.latest) <= limit_bytes {
            return self.latest.usage;
        }
        let mut usage = self.measure_growth(has_ended);
        // A file that moved during the measurement may have been counted twice.
        if !has_ended && usage.bytes > limit_bytes {
            usage = self.measure_growth(has_ended);
        }
        self.incomplete_count = if usage.is_incomplete { self.incomplete_count + 1 } else { 0 };
        if self.incomplete_count > MAX_INCOMPLETE_MEASUREMENTS {
            usage.bytes = usage.bytes.max(estimate_bytes(&self.latest_complete));
        }
        self.latest = Measurement { usage, filesystem_bytes };
        if !usage.is_incomplete {
            self.latest_complete = self.latest;
        }
        self.next_measurement = started_at + started_at.elapsed() * INTERVAL_FACTOR;
        usage
    }

    fn measure_growth(&self, has_ended: bool) -> TreeUsage {
        let mut usage = if has_ended { TreeUsage::default() } else { self.measure_unlinked_files() };
        for (directory, initial) in &self.directories {
            let current = measure_tree(directory);
            usage.bytes += current.bytes.saturating_sub(initial.bytes);
            usage.file_count += current.file_count.saturating_sub(initial.file_count);
            usage.is_incomplete |= current.is_incomplete;
        }
        usage
    }

    fn get_filesystem_bytes(&self) -> u64 {
        let space = self.directories.first().and_then(|(directory, _)| rustix::fs::fstatvfs(directory).ok());
        space.map_or(0, |space| space.f_blocks.saturating_sub(space.f_bfree) * space.f_frsize)
    }

    /// Files that have no name, and that the sandbox's processes keep allocated.
    fn measure_unlinked_files(&self) -> TreeUsage {
        let directories = self.directories.iter().filter_map(|(directory, _)| {
            fs::File::from(std::os::fd::AsFd::as_fd(directory).try_clone_to_owned().ok()?).metadata().ok()
        });
        let Some(oldest) = directories.min_by_key(|directory| directory.created().ok()) else {
            return TreeUsage { is_incomplete: true, ..TreeUsage::default() };
        };
        let (usage, inodes) = Default::default();
        let mut files = UnlinkedFiles { device: oldest.dev(), created_after: oldest.created().ok(), usage, inodes };
        let mut processes = list_descendants(self.launcher_pid, if self.is_gvisor { GVISOR_DEPTH } else { usize::MAX });
        // The init is not dumpable, and holds no file of the script's.
        if let Some(index) = processes.iter().position(|process| is_init(process)) {
            processes.remove(index);
        }
        for process in processes {
            let result = files.add_process(&process, !self.is_gvisor);
            files.usage.is_incomplete |= result.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        }
        files.usage
    }
}

struct UnlinkedFiles {
    device: u64,
    /// An older file is the host's.
    created_after: Option<SystemTime>,
    usage: TreeUsage,
    inodes: HashSet<(u64, u64)>,
}

impl UnlinkedFiles {
    fn add_process(&mut self, process: &Path, scans_threads: bool) -> io::Result<()> {
        let threads = if scans_threads { list_paths(&process.join("task"))? } else { vec![process.into()] };
        let mut mappings = Vec::new();
        for thread in threads {
            for descriptor in skip_exited(list_paths(&thread.join("fd")))?.unwrap_or_default() {
                skip_exited(self.add_file(&descriptor))?;
            }
            // The main thread has none once it has exited.
            if mappings.is_empty() {
                mappings = skip_exited(fs::read(thread.join("maps")))?.unwrap_or_default();
            }
        }
        let device = format!("{:02x}:{:02x}", rustix::fs::major(self.device), rustix::fs::minor(self.device));
        for line in String::from_utf8_lossy(&mappings).lines().filter(|line| line.ends_with(" (deleted)")) {
            if let [range, _, _, mapped_device, inode, ..] = Vec::from_iter(line.split_whitespace())[..]
                && mapped_device == device
                && !inode.parse().is_ok_and(|inode| self.inodes.contains(&(self.device, inode)))
            {
                // Only a privileged daemon may follow this link.
                let range = range.split('-').map(|address| address.trim_start_matches('0'));
                let link = process.join("map_files").join(Vec::from_iter(range).join("-"));
                self.usage.is_incomplete |= self.add_file(&link).is_err();
            }
        }
        Ok(())
    }

    fn add_file(&mut self, link: &Path) -> io::Result<()> {
        let file = fs::metadata(link)?;
        if rustix::fs::FileType::from_raw_mode(file.mode()) == rustix::fs::FileType::Socket {
            // A descriptor that is queued in a socket keeps its file allocated, and cannot be inspected.
            let table = link.parent().unwrap_or(link).with_file_name("fdinfo");
            let status = fs::read_to_string(table.join(link.file_name().unwrap_or_default()))?;
            self.usage.is_incomplete |= status.contains("scm_fds:") && !status.contains("scm_fds: 0\n");
        } else if file.nlink() == 0
            && self.inodes.insert((file.dev(), file.ino()))
            && (file.dev() == self.device || rustix::fs::statfs(link)?.f_type as u32 == OVERLAYFS_MAGIC)
            && file.created().ok() >= self.created_after
        {
            self.usage.bytes += file.blocks() * 512;
            self.usage.file_count += 1;
        }
        Ok(())
    }
}

/// `None` if the thread or descriptor no longer exists.
fn skip_exited<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() != ErrorKind::PermissionDenied => Ok(None),
        result => result.map(Some),
    }
}

fn list_paths(directory: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

fn is_init(process: &Path) -> bool {
    let command_line = fs::read(process.join("cmdline")).unwrap_or_default();
    command_line.split(|byte| *byte == 0).nth(1) == Some(INIT_ARGUMENT.as_bytes())
}

/// The `/proc` directories of the live processes up to `max_depth` levels beneath `ancestor_pid`, parents first.
fn list_descendants(ancestor_pid: u32, max_depth: usize) -> Vec<PathBuf> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for path in list_paths(Path::new("/proc")).unwrap_or_default() {
        let read_entry = || {
            let pid = path.file_name()?.to_str()?.parse().ok()?;
            let stat = fs::read(path.join("stat")).ok()?;
            let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
            // The state, the parent and the thread count, as in proc_pid_stat(5).
            let fields = Vec::from_iter(fields.split_whitespace());
            let is_zombie = *fields.first()? == "Z" && *fields.get(17)? == "1";
            Some((fields.get(1)?.parse().ok()?, pid)).filter(|_| !is_zombie)
        };
        read_entry().into_iter().for_each(|(parent, pid)| children.entry(parent).or_default().push(pid));
    }
    let (mut level, mut descendants) = (vec![ancestor_pid], Vec::new());
    for _ in 0..max_depth {
        level = level.iter().filter_map(|pid| children.remove(pid)).flatten().collect();
        if level.is_empty() {
            break;
        }
        descendants.extend(level.iter().map(|pid| Path::new("/proc").join(pid.to_string())));
    }
    descendants
}
