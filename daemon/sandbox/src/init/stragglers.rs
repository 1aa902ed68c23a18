//! How long processes that outlive the script may go on. With `exec > >(tee log)`, one still has its output to pass on.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(super) const LOOK_EVERY: Duration = Duration::from_millis(3);
/// One that has been woken may show as asleep for a moment.
const IDLE_LOOKS: u32 = 10;
const MAX_WORK: Duration = Duration::from_secs(1);
/// For a client that is slow to take what they write.
const MAX_WAIT: Duration = Duration::from_secs(30);

pub(super) struct Grace {
    began: Instant,
    last_look: Instant,
    worked: Duration,
    idle_looks: u32,
}

impl Grace {
    pub fn new() -> Self {
        Self { began: Instant::now(), last_look: Instant::now(), worked: Duration::ZERO, idle_looks: 0 }
    }

    /// `outputs` are the script's stdout and stderr.
    pub fn is_over(&mut self, outputs: &[OwnedFd; 2], processes: impl FnOnce() -> Vec<i32>) -> bool {
        let since = self.last_look.elapsed();
        if since < LOOK_EVERY {
            return false;
        }
        self.last_look += since;
        let mut watched = outputs.each_ref().map(|pipe| PollFd::new(pipe, PollFlags::OUT));
        if poll(&mut watched, Some(&Timespec::default())).is_ok_and(|writable| writable < outputs.len()) {
            self.idle_looks = 0;
        } else {
            self.worked += since;
            self.idle_looks = if processes().into_iter().any(is_at_work) { 0 } else { self.idle_looks + 1 };
        }
        self.idle_looks >= IDLE_LOOKS || self.worked > MAX_WORK || self.began.elapsed() > MAX_WAIT
    }
}

/// Running, waiting for the disk, or stopped for the init.
fn is_at_work(pid: i32) -> bool {
    super::usage::status_line(pid).trim_start().starts_with(['R', 'D', 't'])
}
