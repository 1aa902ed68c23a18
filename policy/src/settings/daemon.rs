//! `[daemon]`, which the system's file caps, and `[service]`, which only that file has.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::{SettingsFile, Size};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct DaemonTable {
    idle_seconds: Option<u32>,
    pool_memory: Option<Size>,
    pool_idle_seconds: Option<u32>,
    view: Option<View>,
    keep_changes_seconds: Option<u32>,
    keep_audit_records: Option<NonZeroU32>,
    max_runs: Option<NonZeroU32>,
    max_queue: Option<u32>,
    total_memory: Option<Size>,
    total_processes: Option<NonZeroU32>,
    total_cpus: Option<NonZeroU32>,
    total_disk: Option<Size>,
    cgroups: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Daemon {
    pub idle_seconds: u32,
    pub pool_memory: Size,
    pub pool_idle_seconds: u32,
    pub view: View,
    pub keep_changes_seconds: u32,
    pub keep_audit_records: NonZeroU32,
    pub max_runs: NonZeroU32,
    pub max_queue: u32,
    /// By default, three quarters of the machine's.
    pub total_memory: Option<Size>,
    pub total_processes: NonZeroU32,
    pub total_cpus: Option<NonZeroU32>,
    /// For held changes.
    pub total_disk: Size,
    pub cgroups: bool,
}

impl Daemon {
    /// Where both have a value, the stricter holds: less of a resource, and more of a record or a protection.
    pub(super) fn merge(user: Option<DaemonTable>, system: Option<DaemonTable>) -> Self {
        let tables = || user.iter().chain(&system);
        macro_rules! the {
            ($pick:ident $key:ident) => {
                tables().filter_map(|table| table.$key).$pick()
            };
        }
        Self {
            idle_seconds: the!(min idle_seconds).unwrap_or(30 * 60),
            pool_memory: the!(min pool_memory).unwrap_or(Size(512 << 20)),
            pool_idle_seconds: the!(min pool_idle_seconds).unwrap_or(10 * 60),
            view: the!(max view).unwrap_or(View::Auto),
            keep_changes_seconds: the!(max keep_changes_seconds).unwrap_or(7 * 24 * 3600),
            keep_audit_records: the!(max keep_audit_records).unwrap_or(const { NonZeroU32::new(100_000).unwrap() }),
            max_runs: the!(min max_runs).unwrap_or(const { NonZeroU32::new(32).unwrap() }),
            max_queue: the!(min max_queue).unwrap_or(256),
            total_memory: the!(min total_memory),
            total_processes: the!(min total_processes).unwrap_or(const { NonZeroU32::new(16_384).unwrap() }),
            total_cpus: the!(min total_cpus),
            total_disk: the!(min total_disk).unwrap_or(Size(32 << 30)),
            cgroups: the!(max cgroups).unwrap_or(true),
        }
    }
}

impl Default for Daemon {
    fn default() -> Self {
        Self::merge(None, None)
    }
}

/// How a script is shown the workspace. The stricter comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum View {
    /// An overlay where that is right, else a copy.
    Auto,
    Copy,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    /// Only root and the members of this group are served.
    pub group: Option<String>,
    /// How long a stop or an upgrade waits for runs.
    pub stop_seconds: u32,
}

impl Default for Service {
    fn default() -> Self {
        Self { group: None, stop_seconds: 300 }
    }
}

impl SettingsFile {
    /// Whether it asks for a total that only a cgroup can enforce.
    pub fn sets_totals(&self) -> bool {
        self.daemon.is_some_and(|table| {
            table.total_memory.is_some() || table.total_processes.is_some() || table.total_cpus.is_some()
        })
    }
}
