//! The parcels that a worker has fetched. An object stays for as long as some parcel has it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use blitz::recent::Recent;
use blitz::{Contents, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use crate::objects::{AT_ONCE, contents};
use crate::{Broker, Spool, io_failed};

const PREFIX: &str = "blitz-worker-";
const MAX_PARCELS: usize = 256;
const MAX_BYTES: u64 = 4 << 30;

pub struct Object {
    path: PathBuf,
    length: OnceCell<u64>,
}

impl Drop for Object {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

pub type Parcel = Rc<OnceCell<Vec<Rc<Object>>>>;

pub struct Cache {
    parcels: RefCell<Recent<String, Parcel>>,
    objects: RefCell<HashMap<String, Weak<Object>>>,
    folder: Spool,
    /// Shows that the folder is in use, to other workers and to systemd-tmpfiles.
    _lock: File,
}

impl Cache {
    /// Also removes what killed workers of this user have left.
    pub fn new() -> Result<Self> {
        for entry in std::fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry
                    .metadata()
                    .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw());
            // A worker makes that file once it holds the lock.
            if is_ours
                && entry.path().join("locked").exists()
                && File::open(entry.path()).is_ok_and(|lock| lock.try_lock().is_ok())
            {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        let folder = Spool::within(&std::env::temp_dir(), PREFIX);
        folder.make()?;
        let lock = || {
            let lock = File::open(&folder.0)?;
            lock.lock().and_then(|()| File::create(folder.0.join("locked"))).map(|_| lock)
        };
        Ok(Self {
            _lock: lock().map_err(io_failed("lock a folder"))?,
            parcels: RefCell::default(),
            objects: RefCell::default(),
            folder,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder.0
    }

    /// Its objects are in the folder for as long as it is held.
    pub async fn fetch(&self, broker: &Broker, id: &str) -> Result<Parcel> {
        let parcel = self.slot(id);
        let fetch = || async {
            let listing = self.object(broker, id, Contents::MAX_LISTING_BYTES).await?;
            let each = |(name, length): (String, u64)| async move { self.object(broker, &name, length).await };
            let others = stream::iter(contents(self.folder(), id)?).map(each).buffer_unordered(AT_ONCE);
            others.chain(stream::iter([Ok(listing)])).try_collect().await
        };
        parcel.get_or_try_init(fetch).await?;
        Ok(parcel)
    }

    fn slot(&self, id: &str) -> Parcel {
        let mut all = self.parcels.borrow_mut();
        let parcel = all.get(id.into());
        if !parcel.initialized() {
            let size = |parcel: &Parcel| parcel.get().into_iter().flatten().filter_map(|each| each.length.get()).sum();
            all.trim(MAX_PARCELS, MAX_BYTES, size);
            self.objects.borrow_mut().retain(|_, object| object.strong_count() > 0);
        }
        parcel
    }

    async fn object(&self, broker: &Broker, name: &str, most: u64) -> Result<Rc<Object>> {
        Contents::check_name(name)?;
        let known = self.objects.borrow().get(name).and_then(Weak::upgrade);
        let object =
            known.unwrap_or_else(|| Rc::new(Object { path: self.folder().join(name), length: OnceCell::new() }));
        self.objects.borrow_mut().insert(name.into(), Rc::downgrade(&object));
        object.length.get_or_try_init(|| broker.download(self.folder(), name, most)).await?;
        Ok(object)
    }

    /// For when something in it has turned out to be damaged or missing.
    pub fn clear(&self) {
        self.parcels.take();
    }
}
