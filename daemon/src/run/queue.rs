//! Letting only so many runs go on at once. The others wait in order, up to a bound.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_policy::settings::Daemon as Settings;
use parking_lot::Mutex;

use super::{Live, Run};
use crate::error::{Code, Result};

const PATIENCE: Duration = Duration::from_secs(3600);

/// The runs that go on, followed by those that wait.
#[derive(Default)]
pub struct Queue(Mutex<VecDeque<Arc<Live>>>);

impl Queue {
    /// How many runs wait for a place among `capacity`.
    pub fn waiting(&self, capacity: usize) -> usize {
        self.0.lock().len().saturating_sub(capacity)
    }
}

/// A place in the queue.
pub(super) struct Ticket<'a> {
    queue: &'a Queue,
    live: Arc<Live>,
    capacity: usize,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut queue = self.queue.0.lock();
        queue.retain(|each| !Arc::ptr_eq(each, &self.live));
        queue.get(self.capacity - 1).iter().for_each(|next| next.wake());
    }
}

pub(super) fn admit<'a>(run: &mut Run<'a>, settings: &Settings) -> Result<Ticket<'a>> {
    let (queue, capacity, began) = (&run.daemon.queue, settings.max_runs.get() as usize, Instant::now());
    let busy = || {
        let message = format!(
            "the daemon is busy: {capacity} runs are going on, and up to {} more are waiting",
            settings.max_queue
        );
        Code::Busy.error(message, "Try again later, or raise `max_runs` or `max_queue` under [daemon].")
    };
    let mut all = queue.0.lock();
    if all.len() >= capacity + settings.max_queue as usize {
        return Err(busy());
    }
    all.push_back(run.live.clone());
    drop(all);
    let ticket = Ticket { queue, live: run.live.clone(), capacity };
    while !queue.0.lock().iter().take(capacity).any(|each| Arc::ptr_eq(each, &ticket.live)) {
        if began.elapsed() > PATIENCE {
            return Err(busy());
        }
        run.pause(Duration::from_secs(1))?;
    }
    Ok(ticket)
}
