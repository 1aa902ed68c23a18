//! The runs that have not ended, as other requests see them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use blitz_wire::{OsText, RunLogs, RunRecord, RunResult, Status};
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, eventfd};

use crate::egress::Redactor;
use crate::error::{Code, Doing, Error, Result};

pub struct Live {
    pub id: String,
    pub began: Instant,
    record: Mutex<RunRecord>,
    pub(super) output: Mutex<Captured>,
    /// For the values that no log may contain.
    redactor: OnceLock<Redactor>,
    cancelled: AtomicBool,
    wakeup: OwnedFd,
}

/// The start of stdout and of stderr.
#[derive(Clone, Default)]
pub(super) struct Captured {
    pub streams: [Vec<u8>; 2],
    pub truncated: [bool; 2],
}

impl Captured {
    pub fn add(&mut self, stream: usize, bytes: &[u8], limit: usize) {
        let room = limit.saturating_sub(self.streams[stream].len());
        self.streams[stream].extend(&bytes[..room.min(bytes.len())]);
        self.truncated[stream] |= bytes.len() > room;
    }
}

pub(super) fn create_log_redactor(values: &[Vec<u8>]) -> Redactor {
    Redactor::new(values.iter().map(|value| (value.clone(), b"[withheld]".into())))
}

impl Live {
    pub fn record(&self) -> RunRecord {
        self.record.lock().clone()
    }

    pub(super) fn publish(&self, record: &RunRecord) {
        *self.record.lock() = record.clone();
    }

    /// Call it before the script starts.
    pub(super) fn set_withheld_values(&self, values: &[Vec<u8>]) {
        self.redactor.get_or_init(|| create_log_redactor(values));
    }

    /// The output so far, redacted as the stored logs will be.
    pub fn get_redacted_logs(&self) -> RunLogs {
        self.map_streams(|redactor, bytes, _| redactor.redact_chunk(&mut Vec::new(), &bytes, false))
    }

    /// The whole output, not redacted. A truncated stream loses the start of a withheld value at its end.
    pub(super) fn logs(&self) -> RunLogs {
        self.map_streams(|redactor, mut bytes, is_truncated| {
            let mut partial_value = Vec::new();
            if is_truncated {
                redactor.redact_chunk(&mut partial_value, &bytes, false);
            }
            bytes.truncate(bytes.len() - partial_value.len());
            bytes
        })
    }

    /// `convert` gets each stream, and whether it is truncated.
    fn map_streams(&self, convert: impl Fn(&Redactor, Vec<u8>, bool) -> Vec<u8>) -> RunLogs {
        let Captured { mut streams, truncated } = self.output.lock().clone();
        let [stdout, stderr] = [0, 1].map(|index| {
            let bytes = std::mem::take(&mut streams[index]);
            OsText(OsString::from_vec(convert(
                self.redactor.get().unwrap_or(&Redactor::default()),
                bytes,
                truncated[index],
            )))
        });
        RunLogs { stdout, stderr, truncated: truncated.contains(&true) }
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub(super) fn wake(&self) {
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    /// Readable after [`Self::wake`], until [`Self::check`].
    pub(super) fn wakeup(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    /// Fails once the run is cancelled.
    pub(super) fn check(&self) -> Result {
        let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        if self.cancelled.load(Ordering::SeqCst) { Err(cancelled()) } else { Ok(()) }
    }
}

pub(super) fn cancelled() -> Error {
    Code::Cancelled.error("the run was cancelled", "Run it again if you still want it.")
}

#[derive(Default)]
pub struct Runs {
    live: Mutex<HashMap<String, Arc<Live>>>,
    ended: Condvar,
}

impl Runs {
    pub fn begin(&self) -> Result<Arc<Live>> {
        let id = crate::files::new_id();
        let result = RunResult { run_id: id.clone(), status: Status::Running, ..RunResult::default() };
        let record = RunRecord { result, started: crate::store::timestamp(), ..RunRecord::default() }.into();
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).doing("begin a run")?;
        let live = Arc::new(Live {
            id: id.clone(),
            began: Instant::now(),
            record,
            output: Mutex::default(),
            redactor: OnceLock::new(),
            cancelled: false.into(),
            wakeup,
        });
        self.live.lock().insert(id, live.clone());
        Ok(live)
    }

    /// Only once its record is stored, so that the run is always to be found in one place or the other.
    pub fn remove(&self, live: &Live) {
        self.live.lock().remove(&live.id);
        self.ended.notify_all();
    }

    pub fn get(&self, id: &str) -> Option<Arc<Live>> {
        self.live.lock().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Live>> {
        self.live.lock().values().cloned().collect()
    }

    pub fn await_end(&self, id: &str, patience: Duration) {
        self.ended.wait_while_until(&mut self.live.lock(), |live| live.contains_key(id), Instant::now() + patience);
    }
}
