//! Keeping blocked files hidden while a script runs on an overlay, whose lower layer is the host's live directory.
//!
//! A file that appears there cannot be hidden atomically. But its inotify event is queued before the call that made
//! it returns, so whoever holds data from the sandbox and then calls [`Guard::hide_new_files`] learns of every blocked
//! file that the data could depend on.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Survey;
use super::index::{Index, Subscription, is_git_config};
use super::masks::{FileId, Mask, Masks};
use super::overlay::{CacheEntry, Overlay};
use super::survey::Rules;
use crate::error::{Code, Error, Result};
use crate::files::{Notice, Notices, Root, Time, kind};
use crate::paths::shown;

/// How often in a row the directory is rescanned after inotify events are lost.
const MAX_RESCANS: usize = 5;

pub struct Guard(Mutex<State>);

enum State {
    Watching(Box<Watcher>),
    Finished(Result),
}

struct Watcher {
    path: PathBuf,
    root: Root,
    rules: Rules,
    notices: Notices,
    index: Arc<Mutex<Option<Index>>>,
    subscription: Arc<Mutex<Subscription>>,
    overlay: Overlay,
    /// Those in the overlay's mask layer.
    initial_masks: Arc<Masks>,
    /// The id of the masks at the last check.
    masks_id: u64,
    /// The start of the last check.
    verified_at: Time,
    hidden_paths: HashSet<PathBuf>,
    /// Each file that has had a blocked name since the run began. It stays hidden under any other name.
    masked_files: HashSet<FileId>,
    /// Files that the sandbox had looked up under a name which the host has since changed.
    visited_files: HashMap<FileId, PathBuf>,
}

/// What happened on the host since the last check.
struct HostEvents {
    masks: Arc<Masks>,
    /// Paths that were created, removed or renamed.
    replaced_paths: BTreeSet<PathBuf>,
    /// The same in moved directories, under their former names.
    displaced_paths: BTreeSet<PathBuf>,
    was_rescanned: bool,
}

impl Guard {
    pub(super) fn new(
        survey: &Survey,
        subscription: Arc<Mutex<Subscription>>,
        notices: &Notices,
        overlay: Overlay,
    ) -> io::Result<Self> {
        Ok(Self(Mutex::new(State::Watching(Box::new(Watcher {
            path: survey.path.clone(),
            root: survey.root.folder("")?,
            rules: survey.rules.clone(),
            notices: notices.clone(),
            index: survey.index.clone(),
            subscription,
            overlay,
            initial_masks: survey.masks.clone(),
            masks_id: survey.masks.id,
            verified_at: Time::coarse(),
            hidden_paths: HashSet::new(),
            masked_files: survey.masks.file_ids.iter().copied().collect(),
            visited_files: HashMap::new(),
        })))))
    }

    /// Hides the blocked files that have appeared. If the sandbox may have read one, this and every later call fail.
    pub fn hide_new_files(&self) -> Result {
        let mut state = self.0.lock();
        match &mut *state {
            State::Finished(result) => result.clone(),
            State::Watching(watcher) => {
                watcher.hide_new_files().inspect_err(|error| *state = State::Finished(Err(error.clone())))
            }
        }
    }

    /// The last check, once no process of the script is left. Returns the paths that were hidden during the run.
    pub(super) fn finish(&self) -> Result<HashSet<PathBuf>> {
        self.hide_new_files()?;
        let mut state = self.0.lock();
        let hidden_paths = match &mut *state {
            State::Finished(result) => result.clone().map(|()| HashSet::new())?,
            State::Watching(watcher) => {
                watcher.overlay.remove_whiteouts();
                std::mem::take(&mut watcher.hidden_paths)
            }
        };
        *state = State::Finished(Ok(()));
        Ok(hidden_paths)
    }
}

impl Watcher {
    fn hide_new_files(&mut self) -> Result {
        let started_at = Time::coarse();
        let events = self.read_events().map_err(|error| {
            make_error(
                format!("{} can no longer be watched for blocked files ({error})", shown(&self.path)),
                "Raise fs.inotify.max_user_watches and fs.inotify.max_queued_events",
            )
        })?;
        let has_paths = !events.replaced_paths.is_empty() || !events.displaced_paths.is_empty();
        if has_paths || events.was_rescanned || events.masks.id != self.masks_id {
            self.process_events(&events)?;
        }
        (self.masks_id, self.verified_at) = (events.masks.id, started_at);
        Ok(())
    }

    fn read_events(&mut self) -> io::Result<HostEvents> {
        let (mut replaced_paths, mut last_error) = (BTreeSet::new(), None);
        for rescan_count in 0..=MAX_RESCANS {
            if rescan_count > 0 {
                // A private index, since the shared one may describe another directory at this path by now.
                let identity = self.root.identity()?;
                let mut index =
                    Index::new(&self.path, identity, 0, identity.owner, self.rules.clone(), self.notices.watch());
                if let Err(error) = index.scan(&self.root, Path::new(""), None) {
                    last_error = Some(error);
                    continue;
                }
                self.subscription = index.subscribe(&self.notices);
                self.index = Arc::new(Mutex::new(Some(index)));
            }
            let mut slot = self.index.lock();
            let is_subscribed = !self.subscription.lock().is_lost;
            let Some(index) = slot.as_mut().filter(|_| is_subscribed) else { continue };
            let is_current = index.update(&self.root).unwrap_or(false);
            let masks = is_current.then(|| index.masks(&self.root));
            if !is_current {
                *slot = None;
            }
            let mut subscription = self.subscription.lock();
            replaced_paths.append(&mut subscription.replaced_paths);
            match masks.zip(subscription.moved_directories.take()) {
                Some((Ok(masks), notices)) => {
                    let displaced = notices.into_iter().filter(|(_, notice)| *notice == Notice::Replaced);
                    let displaced_paths = displaced.map(|(path, _)| path).collect();
                    return Ok(HostEvents { masks, replaced_paths, displaced_paths, was_rescanned: rescan_count > 0 });
                }
                Some((Err(error), _)) => last_error = Some(error),
                None => {}
            }
        }
        Err(last_error.unwrap_or_else(|| io::Error::other("inotify has lost events")))
    }

    fn process_events(&mut self, events: &HostEvents) -> Result {
        self.masked_files.extend(events.masks.file_ids.iter().copied());
        let is_replaced = |path: &Path| path.ancestors().any(|each| events.replaced_paths.contains(each));
        let masked = events.masks.entries.iter().filter(|(path, mask)| {
            !matches!(mask, Mask::Folder { .. })
                && (events.was_rescanned || !self.hidden_paths.contains(*path) || is_replaced(path))
        });
        let mut blocked_paths = BTreeSet::from_iter(masked.map(|(path, _)| path));
        // These include files that have vanished again, and masked files that were renamed to an ordinary name.
        let paths = events.replaced_paths.union(&events.displaced_paths).filter(|path| path.parent().is_some());
        let (blocked, ordinary): (Vec<_>, Vec<_>) = paths.partition(|path| {
            let masked_files = &self.masked_files;
            self.rules.hides(&self.path.join(path))
                || (is_git_config(path) && !is_directory(&self.root, path))
                || (!masked_files.is_empty()
                    && FileId::read_at(&self.root, path).is_some_and(|id| masked_files.contains(&id)))
        });
        blocked_paths.extend(blocked);
        blocked_paths.retain(|path| !self.initial_masks.covers(path));
        for path in blocked_paths {
            match self.overlay.hide_path(&self.root, path, self.verified_at) {
                Ok(true) => self.hidden_paths.insert(path.clone()),
                Ok(false) => return Err(self.make_exposure_error(path, "the script may have read it")),
                Err(error) => return Err(self.make_exposure_error(path, &format!("could not be hidden ({error})"))),
            };
        }
        for path in ordinary {
            self.record_visit(path, events.displaced_paths.contains(path))?;
        }
        match self.masked_files.iter().find_map(|id| self.visited_files.get(id)) {
            Some(path) => Err(self.make_exposure_error(path, "the script may have read it under that name")),
            None => Ok(()),
        }
    }

    /// The overlay keeps serving what the sandbox has looked up at `path`, whatever the host calls it now.
    fn record_visit(&mut self, path: &Path, is_displaced: bool) -> Result {
        let is_reachable = match self.overlay.get_cache_entry(path) {
            CacheEntry::Positive(descriptor) => {
                self.visited_files.extend(FileId::read(descriptor, "".as_ref()).map(|id| (id, path.into())));
                true
            }
            CacheEntry::Uncached if is_displaced => {
                matches!(self.overlay.get_cache_entry(path.parent().unwrap_or(path)), CacheEntry::Positive(_))
            }
            _ => false,
        };
        let is_unwatched_directory = is_reachable
            && !is_directory(&self.root, path)
            && is_directory(&self.overlay.merged, path)
            && !is_directory(&self.overlay.upper, path)
            && !self.subscription.lock().moved_directories.has_adopted(path);
        if is_unwatched_directory {
            let path = shown(self.path.join(path));
            let cause = format!("the script could read {path}, which the host moved or removed before it was scanned");
            return Err(make_error(cause, "Run it again"));
        }
        Ok(())
    }

    fn make_exposure_error(&self, path: &Path, consequence: &str) -> Error {
        let path = shown(self.path.join(path));
        make_error(format!("{path} became a blocked file during the run, and {consequence}"), "Run it again")
    }
}

fn is_directory(root: &Root, path: &Path) -> bool {
    root.stat(path).is_ok_and(|stat| stat.is_some_and(|stat| kind(&stat).is_dir()))
}

fn make_error(cause: String, remedy: &str) -> Error {
    Code::BlockedFileExposed.error(
        format!("{cause}; the run was stopped, and its further output, output files and changes were discarded"),
        format!("{remedy}, or set `view = \"copy\"` under [daemon], which shows no later change on the host."),
    )
}
