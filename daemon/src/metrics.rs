//! Counters and gauges, and their Prometheus text.
//!
//! They are one flat array, so that the system service can add up its users' without parsing anything of theirs.

use std::fmt::Write;

use blitz_wire::{RunResult, Status};
use parking_lot::Mutex;

use crate::daemon::Daemon;

/// In the order of [`Status`].
const OUTCOMES: [&str; 9] = [
    "exited",
    "signaled",
    "timed_out",
    "out_of_memory",
    "limit_exceeded",
    "cancelled",
    "needs_approval",
    "refused",
    "failed",
];
/// The upper ends of the buckets of durations, in seconds.
const BOUNDS: [f64; 14] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0, 300.0, f64::INFINITY];

const RUNS: usize = 0;
const BUCKETS: usize = RUNS + OUTCOMES.len();
const MICROSECONDS: usize = BUCKETS + BOUNDS.len();
const POOL: usize = MICROSECONDS + 1;
const BUILDS: usize = POOL + 2;
/// All from here on are gauges.
const GAUGES: usize = BUILDS + 2;
const GAUGE_NAMES: [(&str, &str); 4] = [
    ("daemons", "Daemons that are counted here."),
    ("runs_active", "Runs that have not ended."),
    ("runs_queued", "Runs that wait for a place."),
    ("pool_ready", "Sandboxes that are booted and waiting."),
];
const LENGTH: usize = GAUGES + GAUGE_NAMES.len();

#[derive(Clone, Copy, PartialEq)]
pub struct Figures([u64; LENGTH]);

impl Default for Figures {
    fn default() -> Self {
        Self([0; LENGTH])
    }
}

#[derive(Default)]
pub struct Metrics(Mutex<Figures>);

impl Metrics {
    pub fn count_run(&self, result: &RunResult) {
        let Figures(counts) = &mut *self.0.lock();
        counts[RUNS + (result.status as usize).min(Status::Failed as usize)] += 1;
        if result.sandbox.is_some() {
            counts[POOL + usize::from(!result.warm)] += 1;
            counts[MICROSECONDS] += (result.duration_ms * 1e3) as u64;
            let first = BOUNDS.partition_point(|bound| *bound < result.duration_ms / 1e3);
            counts[BUCKETS + first..MICROSECONDS].iter_mut().for_each(|count| *count += 1);
        }
    }

    pub fn count_build(&self, succeeded: bool) {
        self.0.lock().0[BUILDS + usize::from(!succeeded)] += 1;
    }

    pub fn read(&self, daemon: &Daemon) -> Figures {
        let mut figures = *self.0.lock();
        let queued = daemon.queue.waiting(daemon.settings().unwrap_or_default().max_runs.get() as usize);
        let gauges = [1, daemon.runs.all().len(), queued, daemon.pool.status().ready];
        figures.0[GAUGES..].copy_from_slice(&gauges.map(|value| value as u64));
        figures
    }
}

impl Figures {
    pub const BYTES: usize = LENGTH * 8;

    pub fn to_bytes(self) -> Vec<u8> {
        self.0.iter().flat_map(|value| value.to_le_bytes()).collect()
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_add(other.0[index])))
    }

    /// What still counts once the daemon has gone.
    pub fn without_gauges(mut self) -> Self {
        self.0[GAUGES..].fill(0);
        self
    }
}

/// Each user's figures are series of their own, so none can spoil another's.
pub fn text(users: &[(u32, Figures)]) -> String {
    let mut text = String::new();
    // Each sample has the end of its name, a label or nothing, and its place.
    let mut family = |name: &str, kind: &str, help: &str, samples: &[(&str, String, usize)]| {
        let _ = writeln!(text, "# HELP blitz_{name} {help}\n# TYPE blitz_{name} {kind}");
        for (uid, Figures(values)) in users {
            for (end, label, place) in samples {
                let value = values[*place] as f64 / if *place == MICROSECONDS { 1e6 } else { 1.0 };
                let _ = writeln!(text, "blitz_{name}{end}{{uid=\"{uid}\"{label}}} {value}");
            }
        }
    };
    let labelled = |end, start: usize, label: &str, values: &[&str]| {
        Vec::from_iter(values.iter().zip(start..).map(|(value, place)| (end, format!(",{label}={value:?}"), place)))
    };
    family("runs_total", "counter", "Runs that have ended.", &labelled("", RUNS, "status", &OUTCOMES));
    let bounds = BOUNDS.map(|bound| if bound.is_finite() { bound.to_string() } else { "+Inf".into() });
    let mut durations = labelled("_bucket", BUCKETS, "le", &bounds.each_ref().map(String::as_str));
    durations.extend([("_sum", String::new(), MICROSECONDS), ("_count", String::new(), MICROSECONDS - 1)]);
    family("run_duration_seconds", "histogram", "From request to result, of runs that got a sandbox.", &durations);
    let takes = labelled("", POOL, "result", &["hit", "miss"]);
    family("pool_requests_total", "counter", "Sandboxes taken, by whether one was waiting.", &takes);
    family("builds_total", "counter", "Builds of environments.", &labelled("", BUILDS, "result", &["ok", "failed"]));
    for ((name, help), place) in GAUGE_NAMES.iter().zip(GAUGES..) {
        family(name, "gauge", help, &[("", String::new(), place)]);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_outcome_is_counted_under_its_own_name() {
        for name in OUTCOMES {
            let metrics = Metrics::default();
            metrics
                .count_run(&RunResult { status: serde_json::from_value(name.into()).unwrap(), ..Default::default() });
            assert!(
                text(&[(7, *metrics.0.lock())])
                    .contains(&format!("blitz_runs_total{{uid=\"7\",status=\"{name}\"}} 1\n"))
            );
        }
    }
}
