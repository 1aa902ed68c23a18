//! Measuring what the script's processes take.

use std::fs::{self, File};
use std::path::Path;

use blitz_bundles::gvisor::SCRIPT_ROOT;
use blitz_bundles::{INODE_BYTES, Plan};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::failure::{Result, Step};
use crate::messages::Usage;
use crate::mount_point;

const PAGE_BYTES: u64 = 4096;
const TICK_MS: u64 = 10;

pub(super) struct Meter {
    /// The private folders, if they are filesystems of their own.
    folders: Vec<File>,
    in_gvisor: bool,
}

/// Those in this process namespace, but for the init.
pub(super) fn all_processes() -> Vec<i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|pid| *pid != 1).collect()
}

/// What follows the name in `/proc/PID/stat`.
pub(super) fn status_line(pid: i32) -> String {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default()).into()
}

/// The sum of some `Name: N kB` lines.
fn total(file: &str, names: &[&str]) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let wanted = text.lines().filter(|line| names.iter().any(|name| line.starts_with(name)));
    Some(wanted.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum::<u64>() << 10)
}

impl Meter {
    pub fn new(plan: &Plan) -> Result<Self> {
        let in_gvisor = plan.backend.is_gvisor();
        let root = Path::new(if in_gvisor { SCRIPT_ROOT } else { "/" });
        let folders = plan.private_folders().filter(|_| !plan.backend.is_bare());
        let folders =
            folders.map(|folder| File::open(mount_point::beneath(root, folder)).step("open a private folder"));
        Ok(Self { folders: folders.collect::<Result<_>>()?, in_gvisor })
    }

    /// Processes that share pages are counted twice, unless that would put them over `memory_bytes`.
    pub fn sample(&self, processes: &[i32], memory_bytes: u64) -> Usage {
        let mut usage = Usage::default();
        if let Ok(reaped) = getrusage(UsageWho::RUSAGE_CHILDREN) {
            usage.cpu_ms = (reaped.user_time() + reaped.system_time()).num_milliseconds() as u64;
            usage.largest_bytes = (reaped.max_rss() as u64) << 10;
        }
        let mut resident = Vec::new();
        for pid in processes {
            let fields: Vec<u64> =
                status_line(*pid).split_whitespace().map(|field| field.parse().unwrap_or(0)).collect();
            // As numbered in proc_pid_stat(5).
            let field = |number: usize| fields.get(number - 3).copied().unwrap_or(0);
            usage.cpu_ms += (14..=17).map(field).sum::<u64>() * TICK_MS;
            usage.tasks += field(20) as u32;
            resident.push((pid, field(24) * PAGE_BYTES));
        }
        for space in self.folders.iter().filter_map(|folder| rustix::fs::fstatvfs(folder).ok()) {
            usage.disk_bytes += space.f_blocks.saturating_sub(space.f_bfree) * PAGE_BYTES;
            usage.disk_bytes += space.f_files.saturating_sub(space.f_ffree) * INODE_BYTES;
            usage.disk_full |=
                (space.f_blocks > 0 && space.f_bavail == 0) || (space.f_files > 0 && space.f_favail == 0);
        }
        usage.memory_bytes = usage.disk_bytes + resident.iter().map(|(_, bytes)| bytes).sum::<u64>();
        if usage.memory_bytes > memory_bytes && self.in_gvisor {
            usage.memory_bytes = total("/proc/meminfo", &["AnonPages:"]).unwrap_or(usage.memory_bytes);
        } else if usage.memory_bytes > memory_bytes {
            let share = |(pid, bytes): &(&i32, u64)| {
                total(&format!("/proc/{pid}/smaps_rollup"), &["Pss_Anon:", "Pss_Shmem:"]).unwrap_or(*bytes)
            };
            usage.memory_bytes = usage.disk_bytes + resident.iter().map(share).sum::<u64>();
        }
        usage
    }
}
