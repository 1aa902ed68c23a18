//! Telling that a file is unchanged without reading it.

use std::path::Path;
use std::time::Duration;

use rustix::fs::Stat;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub i64, pub u32);

impl Time {
    fn read(clock: ClockId) -> Self {
        let time = clock_gettime(clock);
        Self(time.tv_sec, time.tv_nsec as u32)
    }

    pub fn now() -> Self {
        Self::read(ClockId::Realtime)
    }

    /// The clock that file times are taken from, which moves in ticks of a few milliseconds.
    pub fn coarse() -> Self {
        Self::read(ClockId::RealtimeCoarse)
    }

    pub fn changed(stat: &Stat) -> Self {
        Self(stat.st_ctime, stat.st_ctime_nsec as u32)
    }

    pub fn modified(stat: &Stat) -> Self {
        Self(stat.st_mtime, stat.st_mtime_nsec as u32)
    }

    pub fn add_microseconds(self, microseconds: i64) -> Self {
        let nanoseconds = i64::from(self.1) + microseconds * 1000;
        Self(self.0.saturating_add(nanoseconds.div_euclid(1_000_000_000)), nanoseconds.rem_euclid(1_000_000_000) as u32)
    }

    pub fn as_times(self) -> rustix::fs::Timestamps {
        let time = rustix::fs::Timespec { tv_sec: self.0, tv_nsec: self.1.into() };
        rustix::fs::Timestamps { last_access: time, last_modification: time }
    }
}

/// Includes the change time, which no program can put back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    pub size: u64,
    mode: u32,
    pub modified: Time,
    pub changed: Time,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        let (modified, changed) = (Time::modified(stat), Time::changed(stat));
        Self { inode: stat.st_ino, size: stat.st_size as u64, mode: stat.st_mode, modified, changed }
    }

    /// Follows links.
    pub fn at(path: impl AsRef<Path>) -> Option<Self> {
        rustix::fs::stat(path.as_ref()).ok().as_ref().map(Self::of)
    }

    pub fn get_permissions(&self) -> u32 {
        self.mode & 0o777
    }

    pub fn is_executable(&self) -> bool {
        self.mode & 0o100 != 0
    }

    /// Ignores the change time, which a rename sets.
    pub fn has_content_of(&self, other: &Self) -> bool {
        (self.size, self.modified) == (other.size, other.modified)
    }

    /// Whether any later write is sure to give another stamp. Some filesystems count in steps of two seconds.
    pub fn is_settled(&self, taken: Time) -> bool {
        if self.changed.1 == 0 { self.changed.0 + 2 < taken.0 } else { self.changed < taken }
    }
}

/// Waits until a write would get a later change time than `newest`, which takes one tick at most.
pub fn settle(newest: Time) {
    let until = newest.min(Time::now());
    while Time::coarse() <= until {
        std::thread::sleep(Duration::from_micros(500));
    }
}
