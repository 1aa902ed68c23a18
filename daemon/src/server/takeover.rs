//! Taking a home over from the daemon that serves it. That one leaves when it has no runs, and serves all until then.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_wire::{Home, with_socket_address};

use super::Inbox;
use crate::api::{Refusals, Vantage};
use crate::caller::Policies;
use crate::error::{Code, Result};

const ASK_EVERY: Duration = Duration::from_millis(500);
/// How long clients wait for a daemon that neither answers nor leaves.
const PATIENCE: Duration = Duration::from_secs(60);

/// `waiting` gets the connections that are left for this daemon. False if the service has retired it meanwhile.
pub(super) fn await_lock(
    home: &Home,
    lock: &File,
    inbox: &Inbox,
    policies: &Policies,
    waiting: &mut Vec<UnixStream>,
) -> Result<bool> {
    let (holder, relays, mut refusals) = (blitz::Client::at(home.socket()), Arc::new(()), Refusals::default());
    let (mut asked, mut busy_at, mut is_busy) = (None::<Instant>, Instant::now(), false);
    // The first connection comes after the settings, which opening the home needs.
    inbox.wait(PATIENCE);
    loop {
        let is_retired = loop {
            match inbox.next(policies) {
                Ok(Some(client)) => waiting.push(client),
                end => break end.is_ok(),
            }
        };
        if is_retired && waiting.is_empty() && Arc::strong_count(&relays) == 1 {
            return Ok(false);
        }
        if lock.try_lock().is_ok() {
            return Ok(true);
        }
        if !waiting.is_empty() || asked.is_none_or(|when| when.elapsed() > ASK_EVERY) {
            is_busy = holder.stop_if_idle().is_err_and(|error| error.code == Code::VersionMismatch);
            asked = Some(Instant::now());
        }
        if is_busy {
            busy_at = Instant::now();
            *waiting = std::mem::take(waiting)
                .into_iter()
                .filter_map(|client| relay(home, client, &relays, &mut refusals))
                .collect();
        } else if busy_at.elapsed() > PATIENCE {
            return Err(Code::DaemonUnavailable.error(
                format!("another daemon holds {}, and does not answer on its socket", home.0.display()),
                "Stop it, or set BLITZ_SOCKET to its socket.",
            ));
        }
        if is_retired { std::thread::sleep(Duration::from_millis(5)) } else { inbox.wait(Duration::from_millis(5)) }
    }
}

/// Gives the client back if the holder has gone. Each relay keeps a clone of `relays` while it lasts.
fn relay(home: &Home, client: UnixStream, relays: &Arc<()>, refusals: &mut Refusals) -> Option<UnixStream> {
    // The holder would take this process for the caller, and so could not check what the caller sees.
    if !Vantage::of(&client, true).is_ours() {
        let message = "an earlier daemon is finishing its runs, and cannot serve a caller with other mounts";
        refusals.add(client, Code::Busy.error(message, "Try again when they have ended."));
        return None;
    }
    let Ok(holder) = with_socket_address(&home.socket(), |address| UnixStream::connect(address)) else {
        return Some(client);
    };
    let ends = Arc::new([client, holder]);
    for (from, then) in [(0, Shutdown::Write), (1, Shutdown::Both)] {
        let (ends, counted) = (ends.clone(), relays.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            let _counted = counted;
            let copied = io::copy(&mut &ends[from], &mut &ends[1 - from]);
            let _ = ends[1 - from].shutdown(if copied.is_ok() { then } else { Shutdown::Write });
        });
    }
    None
}
