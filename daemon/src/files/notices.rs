//! Change notices for folders, from the daemon's one inotify instance.
//!
//! The kernel queues a notice before the call that caused it returns. So whoever reads the queue at the start of a
//! request knows of every change made before it, with no thread to wait for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::ops::Bound;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// Filesystems that only this kernel writes: ext2 to 4, XFS, Btrfs, tmpfs, F2FS, ZFS, bcachefs and overlayfs.
const LOCAL: [u32; 8] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0xf2f5_2010, 0x2fc1_2fc1, 0xca45_1a4e, 0x794c_7630];
/// A watcher that falls this far behind starts afresh.
const MAX_PENDING: usize = 100_000;

/// What happened to a path, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    Written,
    Attributes,
    /// It was made, removed or renamed.
    Replaced,
}

#[derive(Clone)]
pub struct Notices(Arc<Mutex<State>>);

struct State {
    fd: Option<Arc<OwnedFd>>,
    /// For each of the kernel's watches, the watchers and what each calls that folder.
    listeners: HashMap<i32, Vec<(u64, PathBuf)>>,
    watchers: HashMap<u64, Watcher>,
    next: u64,
}

#[derive(Default)]
struct Watcher {
    folders: BTreeMap<PathBuf, i32>,
    /// Directories taken over from another watcher. Several may have had one name.
    adopted: BTreeMap<PathBuf, BTreeSet<i32>>,
    pending: BTreeMap<PathBuf, Notice>,
    /// Notices were dropped, or cannot be had for one of the folders.
    lost: bool,
}

impl Watcher {
    /// The watched directories at and beneath `name`.
    fn list_subtree(&self, name: &Path) -> Vec<(PathBuf, i32)> {
        let from = self.folders.range::<Path, _>((Bound::Included(name), Bound::Unbounded));
        from.take_while(|(each, _)| each.starts_with(name)).map(|(each, wd)| (each.clone(), *wd)).collect()
    }
}

impl Notices {
    pub fn new() -> Self {
        let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(Arc::new);
        Self(Arc::new(Mutex::new(State { fd, listeners: HashMap::new(), watchers: HashMap::new(), next: 0 })))
    }

    pub fn watch(&self) -> Watch {
        let mut state = self.0.lock();
        state.next += 1;
        let id = state.next;
        state.watchers.insert(id, Watcher::default());
        Watch { notices: self.clone(), id }
    }

    /// Readable while the kernel has events that no watcher has taken.
    pub fn get_descriptor(&self) -> Option<Arc<OwnedFd>> {
        self.0.lock().fd.clone()
    }

    /// Empties the kernel's queue, so that it does not overflow between requests.
    pub fn drain(&self) {
        self.0.lock().drain();
    }
}

impl State {
    fn drain(&mut self) {
        let Some(fd) = &self.fd else { return };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(fd, &mut buffer);
        while let Ok(event) = reader.next() {
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.watchers.values_mut().for_each(|watcher| watcher.lost = true);
            }
            let notice = match flags {
                _ if flags.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE) => Notice::Written,
                _ if flags.contains(ReadFlags::ATTRIB) => Notice::Attributes,
                _ => Notice::Replaced,
            };
            for (id, folder) in self.listeners.get(&event.wd()).into_iter().flatten() {
                let Some(watcher) = self.watchers.get_mut(id).filter(|watcher| !watcher.lost) else { continue };
                let path = event
                    .file_name()
                    .map_or_else(|| folder.clone(), |name| folder.join(OsStr::from_bytes(name.to_bytes())));
                let most = watcher.pending.entry(path).or_insert(notice);
                *most = notice.max(*most);
                watcher.lost = watcher.pending.len() > MAX_PENDING;
            }
        }
    }

    fn release(&mut self, id: u64, name: &Path, wd: i32) {
        let Some(listeners) = self.listeners.get_mut(&wd) else { return };
        listeners.retain(|(each, folder)| (*each, folder.as_path()) != (id, name));
        if listeners.is_empty() {
            self.listeners.remove(&wd);
            self.fd.iter().for_each(|fd| _ = inotify::remove_watch(fd, wd));
        }
    }
}

/// One user's set of folders.
pub struct Watch {
    notices: Notices,
    id: u64,
}

impl Watch {
    /// Reports on the entries of `folder` as beneath `name`. Add a folder before listing it, and nothing is missed.
    pub fn add(&self, folder: impl AsFd, name: &Path) {
        let local = rustix::fs::fstatfs(&folder).is_ok_and(|found| LOCAL.contains(&(found.f_type as u32)));
        let mut guard = self.notices.0.lock();
        let state = &mut *guard;
        let Some(watcher) = state.watchers.get_mut(&self.id).filter(|watcher| !watcher.lost) else { return };
        let flags =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        let flags = flags | WatchFlags::ATTRIB | WatchFlags::EXCL_UNLINK;
        let through = format!("/proc/self/fd/{}", folder.as_fd().as_raw_fd());
        let Some(wd) = state.fd.as_ref().filter(|_| local).and_then(|fd| inotify::add_watch(fd, through, flags).ok())
        else {
            // Watches that are of no use any more would only starve the user's other programs.
            watcher.lost = true;
            return std::mem::take(&mut watcher.folders)
                .into_iter()
                .for_each(|(name, wd)| state.release(self.id, &name, wd));
        };
        match watcher.folders.insert(name.into(), wd) {
            Some(earlier) if earlier == wd => return,
            Some(earlier) => state.release(self.id, name, earlier),
            None => {}
        }
        state.listeners.entry(wd).or_default().push((self.id, name.into()));
    }

    /// Stops watching `name` and all beneath it.
    pub fn forget(&self, name: &Path) {
        let mut state = self.notices.0.lock();
        let Some(watcher) = state.watchers.get_mut(&self.id) else { return };
        let gone = watcher.list_subtree(name);
        gone.iter().for_each(|(each, _)| _ = watcher.folders.remove(each));
        gone.iter().for_each(|(each, wd)| state.release(self.id, each, *wd));
    }

    /// Also reports on the directories that `other` watches at and beneath `name`, wherever they are moved.
    pub fn adopt_subtree(&self, other: &Self, name: &Path) {
        let state = &mut *self.notices.0.lock();
        let subtree = state.watchers.get(&other.id).map(|watcher| watcher.list_subtree(name));
        let Some(watcher) = state.watchers.get_mut(&self.id) else { return };
        for (name, wd) in subtree.unwrap_or_default() {
            if watcher.adopted.entry(name.clone()).or_default().insert(wd) {
                state.listeners.entry(wd).or_default().push((self.id, name));
            }
        }
    }

    pub fn has_adopted(&self, name: &Path) -> bool {
        self.notices.0.lock().watchers.get(&self.id).is_some_and(|watcher| watcher.adopted.contains_key(name))
    }

    fn with<T>(&self, act: impl FnOnce(&mut Watcher) -> T) -> Option<T> {
        let mut state = self.notices.0.lock();
        state.drain();
        state.watchers.get_mut(&self.id).filter(|watcher| !watcher.lost).map(act)
    }

    /// The paths touched since the last call. `None`, now and from now on, if some may be missing.
    pub fn take(&self) -> Option<BTreeMap<PathBuf, Notice>> {
        self.with(|watcher| std::mem::take(&mut watcher.pending))
    }

    /// Whether some change may go, or has gone, unreported.
    pub fn is_lost(&self) -> bool {
        self.notices.0.lock().watchers.get(&self.id).is_none_or(|watcher| watcher.lost)
    }

    /// Whether it is certain that nothing has happened which `matters`.
    pub fn is_quiet(&self, matters: impl Fn(&Path, Notice) -> bool) -> bool {
        let quiet = self.with(|watcher| {
            watcher.pending.retain(|path, notice| matters(path, *notice));
            watcher.pending.is_empty()
        });
        quiet.unwrap_or(false)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut state = self.notices.0.lock();
        let Some(Watcher { folders, adopted, .. }) = state.watchers.remove(&self.id) else { return };
        folders.iter().for_each(|(name, wd)| state.release(self.id, name, *wd));
        adopted.iter().for_each(|(name, wds)| wds.iter().for_each(|wd| state.release(self.id, name, *wd)));
    }
}
