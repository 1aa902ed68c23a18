//! What the whole machine uses, so that a daemon's pool and a sandbox's helpers count too. It must be otherwise idle.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const TICK_MS: f64 = 10.0;

pub fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn numbers(line: &str) -> Vec<f64> {
    line.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// Measures processor time as that which is not idle, since the kernel only samples the busy kinds.
pub struct Stopwatch(Instant, f64);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now(), Self::unused().0)
    }

    /// Idle, waiting and stolen time together, and how many processors that is of.
    fn unused() -> (f64, usize) {
        let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
        let total = numbers(text.lines().next().unwrap_or_default());
        let ticks: f64 = [3, 4, 7].iter().filter_map(|column| total.get(*column)).sum();
        (ticks * TICK_MS, text.lines().filter(|line| line.starts_with("cpu")).count() - 1)
    }

    /// In milliseconds.
    pub fn cpu(&self) -> f64 {
        let (unused, count) = Self::unused();
        self.0.elapsed().as_secs_f64() * 1e3 * count as f64 - (unused - self.1)
    }
}

/// Of one process, in milliseconds.
pub fn cpu_of(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    numbers(stat.rsplit(')').next().unwrap_or_default()).iter().skip(10).take(2).sum::<f64>() * TICK_MS
}

/// The megabytes that no file backs.
pub fn memory() -> f64 {
    let text = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let lines = text.lines().filter(|line| ["AnonPages:", "Shmem:"].iter().any(|name| line.starts_with(name)));
    lines.flat_map(numbers).sum::<f64>() / 1024.0
}

/// Also gives the most [`memory`] that is seen meanwhile.
pub fn watching_memory<T>(every: Duration, work: impl FnOnce() -> T) -> (T, f64) {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut most = memory();
            while !done.load(Ordering::Relaxed) {
                std::thread::sleep(every);
                most = most.max(memory());
            }
            most
        });
        let outcome = work();
        done.store(true, Ordering::Relaxed);
        (outcome, watcher.join().unwrap_or_default())
    })
}
