//! Whether the host changed a path while a script ran. An overlay keeps no record of how things were.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::Stat;

use crate::files::{AncestorMatcher, Root, Stamp, Time, kind, permissions};

pub enum Baseline {
    /// From change notices.
    Journal(Time, Arc<Mutex<Journal>>),
    /// From a scan just before the run.
    Listing(Listing),
}

#[derive(Default)]
pub struct Journal {
    /// Paths that were written, or made, removed or renamed with all beneath them.
    pub touched: HashSet<PathBuf>,
    /// The permissions at the start of the run, for each directory whose permissions have changed since.
    pub initial_modes: HashMap<PathBuf, u32>,
    /// Some are missing.
    pub incomplete: bool,
}

/// Hashes of paths and of their stamps, which keeps a large workspace small.
pub struct Listing {
    started_at: Time,
    stamps: HashMap<u64, u64>,
    directory_modes: HashMap<u64, u32>,
    hasher: RandomState,
    pub newest: Time,
}

impl Default for Listing {
    fn default() -> Self {
        let (stamps, directory_modes, hasher, newest) = Default::default();
        Self { started_at: Time::now(), stamps, directory_modes, hasher, newest }
    }
}

impl Listing {
    pub fn add(&mut self, path: &Path, stat: &Stat) {
        self.stamps.insert(self.hasher.hash_one(path), self.hasher.hash_one(Stamp::of(stat)));
        if kind(stat).is_dir() {
            self.directory_modes.insert(self.hasher.hash_one(path), permissions(stat));
        }
        self.newest = self.newest.max(Time::changed(stat));
    }
}

impl Baseline {
    pub fn get_start_time(&self) -> Time {
        match self {
            Self::Journal(started_at, _) | Self::Listing(Listing { started_at, .. }) => *started_at,
        }
    }

    /// The permissions that the directory `path`, whose status is `current`, had at the start of the run.
    /// `None` if they are unknown.
    pub fn get_initial_mode(&self, path: &Path, current: &Stat) -> Option<u32> {
        match self {
            Self::Listing(listing) => listing.directory_modes.get(&listing.hasher.hash_one(path)).copied(),
            Self::Journal(started_at, journal) => {
                let journal = journal.lock();
                let may_have_changed = journal.incomplete && Time::changed(current).0 >= started_at.0 - 1;
                journal.initial_modes.get(path).copied().or((!may_have_changed).then(|| permissions(current)))
            }
        }
    }

    /// Returns a test of whether the host changed a path of `real` during the run, given its current status.
    /// Where that is unknown, the test returns true.
    pub fn create_change_detector(&self, real: &Root) -> impl FnMut(&Path, Option<&Stat>) -> bool {
        let mut touched = AncestorMatcher::new(move |path: &Path| match self {
            Self::Journal(_, journal) => journal.lock().touched.contains(path),
            Self::Listing(_) => false,
        });
        move |path, current| match self {
            Self::Listing(Listing { stamps, hasher, .. }) => {
                let initial = stamps.get(&hasher.hash_one(path)).copied();
                initial != current.map(|stat| hasher.hash_one(Stamp::of(stat)))
            }
            Self::Journal(since, journal) => {
                let incomplete = journal.lock().incomplete;
                // A change time may lag the clock by a tick, which matters only without a complete journal.
                let since = if incomplete { Time(since.0 - 1, since.1) } else { *since };
                let is_newer = |stat: &Stat| Time::changed(stat) >= since;
                let above = || path.ancestors().skip(1).find_map(|parent| real.stat(parent).ok().flatten());
                touched.matches_path(path)
                    || match current {
                        Some(stat) => !kind(stat).is_dir() && is_newer(stat),
                        None => incomplete && above().as_ref().is_none_or(is_newer),
                    }
            }
        }
    }
}
