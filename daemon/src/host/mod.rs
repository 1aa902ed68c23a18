//! What of the host a sandbox is built from: its system folders, a cleaned `/etc`, and interpreters.

mod etc;
mod interpreter;
mod programs;
mod system;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use blitz_bundles::Ids;
pub use interpreter::{Interpreter, Interpreters, Kind};
use parking_lot::Mutex;
pub use programs::{SearchPath, output_of, run_to};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
pub use system::System;

use crate::error::{Doing, Result};
use crate::files::Notices;

/// A uid and gid that distributions leave unassigned, and that containers with 65,536 ids still have.
const STAND_IN: u32 = 65_530;

pub struct Host {
    pub user: Ids,
    /// Who scripts really run as, if the daemon's user is root.
    pub stand_in: Option<Ids>,
    /// Where the copy of `/etc` is kept.
    folder: PathBuf,
    notices: Notices,
    mount_table: Mutex<File>,
    mount_changes: AtomicU64,
    system: Mutex<Option<Arc<System>>>,
}

impl Host {
    pub fn new(folder: PathBuf, notices: Notices) -> Result<Self> {
        let user = Ids { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() };
        let stand_in = (user.uid == 0 && can_be(STAND_IN)).then_some(Ids { uid: STAND_IN, gid: STAND_IN });
        let mount_table = Mutex::new(File::open("/proc/self/mountinfo").doing("open the mount table")?);
        Ok(Self { user, stand_in, folder, notices, mount_table, mount_changes: 0.into(), system: None.into() })
    }

    /// Rises whenever something is mounted or unmounted, which neither change notices nor waiting sandboxes see.
    pub fn mount_epoch(&self) -> u64 {
        let table = self.mount_table.lock();
        if poll(&mut [PollFd::new(&*table, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0) {
            self.mount_changes.fetch_add(1, Ordering::Relaxed);
        }
        self.mount_changes.load(Ordering::Relaxed)
    }

    /// The system as it is now.
    pub fn system(&self) -> Result<Arc<System>> {
        let epoch = self.mount_epoch();
        let mut cached = self.system.lock();
        if let Some(system) = cached.as_ref().filter(|system| system.is_current(epoch)) {
            return Ok(system.clone());
        }
        let system = System::scan(self, epoch, cached.as_deref()).doing("prepare the sandbox's /etc")?;
        Ok(cached.insert(Arc::new(system)).clone())
    }
}

/// False only for a "root" whose user namespace holds nobody else, and who so owns nothing of the system.
fn can_be(id: u32) -> bool {
    let Ok(map) = std::fs::read_to_string("/proc/self/uid_map") else { return true };
    map.lines().any(|line| {
        match line.split_whitespace().filter_map(|number| number.parse().ok()).collect::<Vec<u64>>()[..] {
            [first, outside, count] => (first, outside) == (0, 0) || (first..first + count).contains(&id.into()),
            _ => true,
        }
    })
}
