//! Single-use sandboxes, booted before they are asked for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_policy::settings::Daemon as Settings;
use blitz_sandbox::messages::Imaging;
use blitz_wire::PoolStatus;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::shelves::{Shelf, State};
use super::{Blueprint, Launcher, Sandbox};
use crate::error::{Doing, Result};
use crate::view::Masks;

/// Booting takes the processor from a run that has just begun, so it waits this long for the run to end.
const HEAD_START: Duration = Duration::from_millis(40);

#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    changed: Condvar,
}

/// Counts a run as being under way.
pub struct Lease<'a> {
    pool: &'a Pool,
    since: Instant,
    pub warm: bool,
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.starting.retain(|since| *since != self.since);
        state.out -= 1;
        self.pool.changed.notify_all();
    }
}

impl Pool {
    /// A sandbox for one run: one that is `ahead` in some way, else one that is ready or booting, else a new one.
    pub fn take(
        &self,
        launcher: &Launcher,
        blueprint: &Arc<Blueprint>,
        ahead: Option<&Arc<Blueprint>>,
        settings: &Settings,
        masks: Option<&Arc<Masks>>,
    ) -> Result<(Sandbox, Lease<'_>)> {
        let mut state = self.state.lock();
        let mut lease = Lease { pool: self, since: Instant::now(), warm: true };
        state.out += 1;
        state.starting.push(lease.since);
        state.settings = settings.clone();
        let (plain, mut blueprint) = (blueprint, blueprint);
        if let Some(ahead) = ahead {
            state.note_demand(ahead, masks);
            // Without an image, importing ahead now would take as long as importing in the run.
            let serves = |shelf: &mut Shelf| {
                !shelf.ready.is_empty() || (shelf.uses > 1 && (ahead.plan.ahead == 0 || shelf.images.miss()))
            };
            blueprint = if state.shelf(ahead).is_some_and(serves) { ahead } else { blueprint };
        }
        let is_plain = Arc::ptr_eq(blueprint, plain);
        if is_plain {
            state.note_demand(blueprint, masks);
        }
        let found = loop {
            let Some(shelf) = state.shelf(blueprint) else { break None };
            match shelf.ready.pop_front() {
                Some(sandbox) if sandbox.is_alive() => break Some(sandbox),
                Some(dead) => state.unwanted.push(dead),
                None if shelf.booting > shelf.waiting => {
                    lease.warm = false;
                    shelf.waiting += 1;
                    self.changed.wait(&mut state);
                    state
                        .shelf(blueprint)
                        .into_iter()
                        .for_each(|shelf| shelf.waiting = shelf.waiting.saturating_sub(1));
                }
                None => break None,
            }
        };
        lease.warm &= found.is_some();
        let is_first = found.is_none() && state.shelf(blueprint).is_some_and(|shelf| shelf.uses == 1);
        state.first_boots += usize::from(is_first);
        let sandbox = found.map_or_else(|| boot(&mut state, launcher, blueprint), Ok);
        if is_first {
            state.first_boots -= 1;
            let began = std::mem::replace(&mut lease.since, Instant::now());
            state.starting.iter_mut().filter(|since| **since == began).for_each(|since| *since = lease.since);
        }
        // The lease takes the lock when it is dropped.
        drop(state);
        if sandbox.as_ref().is_ok_and(|sandbox| !sandbox.source_files.are_current()) {
            // The rest of the shelf and its image have loaded the same files.
            let mut state = self.state.lock();
            state.retire(|shelf| shelf.blueprint == *blueprint);
            state.unwanted.extend(sandbox);
            drop(state);
            return self.take(launcher, plain, None, settings, masks);
        }
        if sandbox.is_err() && !is_plain {
            return self.take(launcher, plain, None, settings, masks);
        }
        Ok((sandbox?, lease))
    }

    /// Boots and destroys sandboxes until the pool is closed. Several threads may.
    pub fn keep_stocked(&self, launcher: &Launcher) {
        let mut state = self.state.lock();
        state.stocking += 1;
        while !state.closed {
            state.plan_stock();
            let held_until = state.starting.iter().copied().chain((state.first_boots > 0).then(Instant::now)).max();
            let held_until = held_until.map(|since| since + HEAD_START).filter(|until| *until > Instant::now());
            let needs_image = |shelf: &mut Shelf| shelf.harmless > 0 && shelf.target > 0 && shelf.images.begin();
            if let Some(at) = state.shelves.iter_mut().position(needs_image) {
                let (blueprint, harmless) = (state.shelves[at].blueprint.clone(), state.shelves[at].harmless);
                state.out += 1;
                let image = MutexGuard::unlocked(&mut state, || launcher.capture(&blueprint, harmless));
                state.out -= 1;
                if let Some(shelf) = state.shelf(&blueprint) {
                    shelf.images.made(image.filter(|_| shelf.harmless == harmless));
                }
            } else if let Some(until) = held_until {
                self.changed.wait_until(&mut state, until);
            } else if let Some(sandbox) = state.unwanted.pop() {
                state.out += 1;
                MutexGuard::unlocked(&mut state, || drop(sandbox));
                state.out -= 1;
            } else if let Some(shelf) =
                state.shelves.iter_mut().filter(|shelf| shelf.is_short()).min_by_key(|shelf| shelf.ready.len())
            {
                shelf.booting += 1;
                let blueprint = shelf.blueprint.clone();
                let booted = boot(&mut state, launcher, &blueprint);
                let booted =
                    booted.inspect_err(|error| tracing::warn!(error = ?error.message, "could not fill the pool"));
                state.shelve(&blueprint, booted.ok());
                self.changed.notify_all();
            } else {
                // A request does not wake this thread, which would cost it time. Its end does, or this timeout.
                let pause = if state.shelves.is_empty() { 1000 } else { 100 };
                self.changed.wait_for(&mut state, Duration::from_millis(pause));
            }
        }
        state.unwanted.clear();
        state.stocking -= 1;
        self.changed.notify_all();
    }

    /// Destroys the stock that has one of the environments that have been removed.
    pub fn retire_unwanted(&self) {
        let mut state = self.state.lock();
        state.retire(|shelf| shelf.blueprint.envs.iter().any(|env| env.is_retired()));
        let unwanted = std::mem::take(&mut state.unwanted);
        drop(state);
        drop(unwanted);
    }

    /// Destroys all stock, and makes no more.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        let stock = (std::mem::take(&mut state.shelves), std::mem::take(&mut state.unwanted));
        self.changed.notify_all();
        drop(state);
        drop(stock);
        // Whatever is booting or being destroyed has a cgroup to remove.
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.stocking > 0, Duration::from_secs(5));
    }

    pub fn status(&self) -> PoolStatus {
        let state = self.state.lock();
        let total = |count: fn(&Shelf) -> usize| state.shelves.iter().map(count).sum();
        let busy = state.out + state.unwanted.len() + total(|shelf| shelf.booting);
        PoolStatus {
            ready: total(|shelf| shelf.ready.len()),
            target: total(|shelf| if shelf.broken { 0 } else { shelf.target }),
            busy,
        }
    }
}

/// Boots one as its shelf would have it, and notes how that went. The lock is released meanwhile.
fn boot(state: &mut MutexGuard<'_, State>, launcher: &Launcher, blueprint: &Arc<Blueprint>) -> Result<Sandbox> {
    let recipe = state.shelf(blueprint).map(|shelf| (shelf.harmless, shelf.masks.clone(), shelf.images.take()));
    let (harmless, masks, image) = recipe.unwrap_or_default();
    let booted = MutexGuard::unlocked(state, || {
        let mut sandbox =
            launcher.boot_ahead(blueprint, harmless, image.as_deref().map(|image| (Imaging::Restore, &image.file)))?;
        if let Some(image) = image.as_ref().filter(|_| sandbox.imaged) {
            sandbox.source_files = image.source_files.clone();
        }
        masks.iter().try_for_each(|masks| masks.prepare(&mut sandbox)).doing("hide the blocked files").map(|()| sandbox)
    });
    if let Some(shelf) = state.shelf(blueprint) {
        // Another try takes the image again or, once that is dropped, does without.
        shelf.broken = booted.is_err() && image.is_none();
        shelf.harmless = booted.as_ref().map_or(shelf.harmless, |sandbox| sandbox.imported.min(shelf.harmless));
        image.iter().for_each(|image| shelf.images.used(image, booted.as_ref().is_ok_and(|sandbox| sandbox.imaged)));
        if booted.is_err() && image.is_some() && shelf.images.has_one() {
            return boot(state, launcher, blueprint);
        }
    }
    booted
}
