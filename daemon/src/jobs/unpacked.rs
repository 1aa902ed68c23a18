//! The parcels that this daemon has unpacked for runs. No run writes to one, so they are shared.

use std::path::Path;
use std::sync::Arc;

use blitz_wire::Parcel;
use blitz_wire::recent::Recent;
use parking_lot::Mutex;

use super::{Provenance, parcel};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::Result;
use crate::files::Doomed;
use crate::skills::Loaded;

const MAX_TREES: usize = 32;
const MAX_BYTES: u64 = 4 << 30;

/// It stays on disk for as long as it is held.
pub struct Tree {
    pub folder: Doomed,
    pub skill: Option<Arc<Loaded>>,
    bytes: u64,
}

/// A skill is unpacked apart for each policy, which decides what may be missing from it.
type Key = (String, Option<blitz_policy::Digest>);
type Slot = Arc<Mutex<Option<Arc<Tree>>>>;

#[derive(Default)]
pub struct Unpacked(Mutex<Recent<Key, Slot>>);

impl Unpacked {
    pub fn workspace(&self, daemon: &Daemon, objects: &Path, id: &str) -> Result<Arc<Tree>> {
        self.get((id.into(), None), || {
            let folder = daemon.paths.aside();
            parcel::unpack(objects, &Parcel { id: id.into(), ..Parcel::default() }, &folder.0).map(|((), bytes)| Tree {
                folder,
                skill: None,
                bytes,
            })
        })
    }

    pub fn skill(&self, daemon: &Daemon, caller: &Caller, objects: &Path, id: &str) -> Result<Arc<Tree>> {
        self.get((id.into(), Some(caller.policy.hash)), || {
            let folder = daemon.paths.aside();
            let (provenance, bytes): (Provenance, _) =
                parcel::unpack(objects, &Parcel { id: id.into(), ..Parcel::default() }, &folder.0)?;
            let loaded = Loaded::delivered(&folder.0, provenance, &caller.policy)?;
            Ok(Tree { skill: Some(Arc::new(loaded)), folder, bytes })
        })
    }

    fn get(&self, key: Key, unpack: impl FnOnce() -> Result<Tree>) -> Result<Arc<Tree>> {
        let mut all = self.0.lock();
        let slot = all.get(key);
        let size = |slot: &Slot| slot.try_lock().and_then(|tree| Some(tree.as_ref()?.bytes)).unwrap_or(0);
        let evicted = all.trim(MAX_TREES, MAX_BYTES, size);
        drop(all);
        drop(evicted);
        let mut tree = slot.lock();
        Ok(match &*tree {
            Some(known) => known.clone(),
            None => tree.insert(Arc::new(unpack()?)).clone(),
        })
    }

    pub fn clear(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        drop(all);
    }
}
