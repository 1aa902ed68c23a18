//! What the pool keeps, and how much of it.
//!
//! There is a shelf for each blueprint in recent use. It is filled to the largest burst that it has lately seen, as
//! far as the memory budget allows, and the most recently used shelf is served first.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::layout::NODE_START;
use blitz_policy::settings::Daemon as Settings;

use super::images::Images;
use super::{Blueprint, Sandbox};
use crate::view::Masks;

const MIN_STOCK: usize = 2;
const MAX_SHELVES: usize = 16;
/// Requests this close together count as one burst.
const BURST: Duration = Duration::from_millis(500);
const BURST_MEMORY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct State {
    /// The most recently used comes first.
    pub shelves: Vec<Shelf>,
    pub settings: Settings,
    /// When each run that has a head start began.
    pub starting: Vec<Instant>,
    /// How many runs are booting the first sandbox of a shelf. Their head start begins when they have it.
    pub first_boots: usize,
    /// Sandboxes that are in use or being destroyed.
    pub out: usize,
    pub unwanted: Vec<Sandbox>,
    pub closed: bool,
    /// How many threads are in [`Pool::keep_stocked`].
    pub stocking: usize,
}

pub(super) struct Shelf {
    pub blueprint: Arc<Blueprint>,
    pub ready: VecDeque<Sandbox>,
    pub booting: usize,
    /// Requests that wait for one of those.
    pub waiting: usize,
    pub target: usize,
    pub recent: VecDeque<Instant>,
    pub peak: (usize, Instant),
    /// The masks that the next request is likely to need.
    pub masks: Option<Arc<Masks>>,
    /// A boot has failed. Only a request tries again, since it can report why.
    pub broken: bool,
    /// How many of its import statements load only listed modules.
    pub harmless: usize,
    pub uses: usize,
    pub images: Images,
}

/// What a waiting sandbox holds, rounded up from measurements.
fn cost(blueprint: &Blueprint) -> u64 {
    let plan = &blueprint.plan;
    let is_node = plan.waiting.iter().flatten().any(|word| word == NODE_START);
    let interpreter = if is_node || (plan.ahead > 0 && !blueprint.envs.is_empty()) { 64 << 20 } else { 12 << 20 };
    interpreter + if plan.backend.is_gvisor() { 36 << 20 } else { 0 }
}

impl Shelf {
    pub(super) fn is_short(&self) -> bool {
        !self.broken && !self.images.is_awaited() && self.ready.len() + self.booting < self.target + self.waiting
    }
}

impl State {
    pub(super) fn shelf(&mut self, blueprint: &Blueprint) -> Option<&mut Shelf> {
        self.shelves.iter_mut().find(|shelf| *shelf.blueprint == *blueprint)
    }

    pub(super) fn note_demand(&mut self, blueprint: &Arc<Blueprint>, masks: Option<&Arc<Masks>>) {
        let now = Instant::now();
        let known = self.shelves.iter().position(|shelf| shelf.blueprint == *blueprint);
        let mut shelf = known.map(|index| self.shelves.remove(index)).unwrap_or_else(|| {
            self.retire(|shelf| blueprint.outdates(&shelf.blueprint));
            let (ready, recent) = Default::default();
            Shelf {
                blueprint: blueprint.clone(),
                ready,
                booting: 0,
                waiting: 0,
                target: 0,
                recent,
                peak: (0, now),
                masks: None,
                broken: false,
                harmless: blueprint.plan.ahead,
                uses: 0,
                images: Images::new(&blueprint.plan),
            }
        });
        shelf.masks = masks.cloned();
        shelf.uses += 1;
        shelf.recent.retain(|when| now - *when < BURST);
        shelf.recent.push_back(now);
        if shelf.recent.len() >= shelf.peak.0 || now - shelf.peak.1 > BURST_MEMORY {
            shelf.peak = (shelf.recent.len(), now);
        }
        self.shelves.insert(0, shelf);
        self.plan_stock();
    }

    pub(super) fn retire(&mut self, gone: impl FnMut(&mut Shelf) -> bool) {
        self.unwanted.extend(self.shelves.extract_if(.., gone).flat_map(|shelf| shelf.ready));
    }

    /// Shares out the budget: first the least stock for each shelf, then more for those that see bursts.
    pub(super) fn plan_stock(&mut self) {
        let idle = Duration::from_secs(self.settings.pool_idle_seconds.into());
        let mut position = 0;
        self.retire(|shelf| {
            position += 1;
            position > MAX_SHELVES || shelf.recent.back().is_none_or(|last| last.elapsed() > idle)
        });
        let mut budget = self.settings.pool_memory.0;
        for shelf in &mut self.shelves {
            shelf.target = 0;
            shelf.images.expire();
        }
        for for_bursts in [false, true] {
            for shelf in &mut self.shelves {
                let wanted = match shelf.blueprint.plan.ahead {
                    1.. if shelf.harmless == 0 => 0,
                    _ if for_bursts => shelf.peak.0.saturating_sub(MIN_STOCK),
                    // Many scripts are run only once.
                    _ if shelf.blueprint.is_for_script => MIN_STOCK.min(shelf.uses),
                    _ => MIN_STOCK,
                };
                let granted = (wanted as u64).min(budget / cost(&shelf.blueprint));
                budget -= granted * cost(&shelf.blueprint);
                shelf.target += granted as usize;
            }
        }
        for shelf in &mut self.shelves {
            self.unwanted.extend(shelf.ready.drain((shelf.target + shelf.waiting).min(shelf.ready.len())..));
        }
    }

    pub(super) fn shelve(&mut self, blueprint: &Blueprint, booted: Option<Sandbox>) {
        let Some(shelf) = self.shelf(blueprint) else { return self.unwanted.extend(booted) };
        shelf.booting = shelf.booting.saturating_sub(1);
        shelf.ready.extend(booted);
    }
}
