//! What a run learns of a folder as it begins, from the indexes of those in recent use.

use std::collections::HashSet;
use std::io::{self};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::Identity;
use blitz_policy::Blocked;
use parking_lot::Mutex;

use super::baseline::{Baseline, Listing};
use super::index::{Index, Mark, Subscription};
use super::masks::{Mask, Masks};
use crate::daemon::Daemon;
use crate::error::{Doing, Result};
use crate::files::{AncestorMatcher, Root, Time, settle};
use crate::paths::shown;

const MAX_INDEXES: usize = 32;

/// A folder as it was when a run began.
pub struct Survey {
    pub path: PathBuf,
    pub root: Root,
    pub identity: Identity,
    pub masks: Arc<Masks>,
    pub has_mounts: bool,
    pub has_other_owners: bool,
    pub baseline: Baseline,
    pub(super) rules: Rules,
    pub(super) index: Arc<Mutex<Option<Index>>>,
    /// `None` if inotify cannot report on the directory.
    pub(super) subscription: Option<Arc<Mutex<Subscription>>>,
    /// Set when the script has ended.
    pub(super) hidden_during_run: HashSet<PathBuf>,
}

impl Survey {
    /// Whether nothing may be read from or written to this path.
    pub fn is_closed(&self, path: &Path) -> bool {
        path.parent().is_some() && self.create_blocked_matcher().matches_path(path)
    }

    /// The test of [`Self::is_closed`], for many paths.
    pub fn create_blocked_matcher(&self) -> AncestorMatcher<impl Fn(&Path) -> bool> {
        AncestorMatcher::new(|path: &Path| {
            matches!(self.masks.entries.get(path), Some(Mask::Hidden | Mask::Replaced { .. }))
                || self.hidden_during_run.contains(path)
                || self.rules.hides(&self.path.join(path))
        })
    }

    /// Brings the baseline up to date.
    pub fn catch_up(&self) {
        let mut index = self.index.lock();
        if index.as_mut().is_some_and(|index| !index.update(&self.root).unwrap_or(false)) {
            *index = None;
        }
    }
}

#[derive(Clone)]
pub(super) struct Rules {
    blocked: Arc<Blocked>,
    home: PathBuf,
}

impl Rules {
    pub fn hides(&self, absolute: &Path) -> bool {
        absolute == self.home || self.blocked.hides(absolute)
    }
}

type Slot = (PathBuf, Arc<Blocked>, Instant, Arc<Mutex<Option<Index>>>);

/// The most recently used comes first.
#[derive(Default)]
pub struct Indexes(Mutex<Vec<Slot>>);

impl Indexes {
    /// `path` has no links in it.
    pub fn survey(&self, daemon: &Daemon, path: &Path, blocked: &Arc<Blocked>) -> Result<Survey> {
        let shared = {
            let mut all = self.0.lock();
            let known = all.iter().position(|(each, rules, ..)| each == path && Arc::ptr_eq(rules, blocked));
            let shared = known.map(|position| all.remove(position).3).unwrap_or_default();
            all.truncate(MAX_INDEXES - 1);
            all.insert(0, (path.into(), blocked.clone(), Instant::now(), shared.clone()));
            shared
        };
        let rules = Rules { blocked: blocked.clone(), home: daemon.paths.home.clone() };
        survey(daemon, path, rules, shared).doing(format_args!("look through {} for blocked files", shown(path)))
    }

    pub fn forget_idle(&self, idle: Duration) {
        self.0.lock().retain(|(_, _, used, _)| used.elapsed() < idle);
    }
}

fn survey(daemon: &Daemon, path: &Path, rules: Rules, shared: Arc<Mutex<Option<Index>>>) -> io::Result<Survey> {
    let root = Root::open(path)?;
    let (identity, epoch) = (root.identity()?, daemon.host.mount_epoch());
    let mut slot = shared.lock();
    let mut known = slot.take().filter(|index| (index.identity, index.mount_epoch) == (identity, epoch));
    if !known.as_mut().map_or(Ok(false), |index| index.update(&root))? {
        known = None;
    }
    let mut listing = None;
    let mut index = match known {
        Some(index) => index,
        None => {
            let owner = if daemon.host.stand_in.is_some() { identity.owner } else { daemon.host.user };
            let mut index = Index::new(path, identity, epoch, owner, rules.clone(), daemon.notices.watch());
            let mut all = Listing::default();
            index.scan(&root, Path::new(""), Some(&mut all))?;
            listing = (!index.update(&root)?).then_some(all);
            index
        }
    };
    let masks = index.masks(&root)?;
    let has_mounts = index.marks.values().any(|mark| *mark == Mark::Mount);
    let has_other_owners = index.other_owners.0 > 0;
    let subscription = listing.is_none().then(|| index.subscribe(&daemon.notices));
    let baseline = match listing {
        Some(listing) => {
            settle(listing.newest);
            Baseline::Listing(listing)
        }
        None => {
            let journal = Arc::default();
            index.journals.push(Arc::downgrade(&journal));
            *slot = Some(index);
            Baseline::Journal(Time::now(), journal)
        }
    };
    drop(slot);
    Ok(Survey {
        path: path.into(),
        root,
        identity,
        masks,
        has_mounts,
        has_other_owners,
        baseline,
        rules,
        index: shared,
        subscription,
        hidden_during_run: HashSet::new(),
    })
}
