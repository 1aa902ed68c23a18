//! The run pipeline. Each stage consumes the one before:
//!
//! request → [`judge`] → [`approve`] → [`provision`] → [`stage`] → [`running`] → [`outcome`]

mod advice;
mod approvals;
mod approve;
mod delivery;
mod judge;
mod live;
mod needs;
mod network;
mod outcome;
mod output;
mod peer;
mod program;
mod provision;
mod queue;
mod running;
mod stage;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use approvals::Approvals;
pub use approve::quoted;
use blitz_wire::frame::Kind;
use blitz_wire::{RunRecord, RunRequest, RunResult, Status};
pub use live::{Live, Runs};
pub use needs::Needs;
pub use outcome::as_text;
pub use output::Output;
pub use peer::Peer;
pub use queue::Queue;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::changes::Held;
use crate::daemon::Daemon;
use crate::error::Result;
use crate::jobs::Tree;
use crate::skills::Loaded;

/// Tearing down waits this long, so that the client has the processor to finish with.
const COURTESY: Duration = Duration::from_millis(4);
/// And up to this long, for the client to take a large result.
const HANDOVER: Duration = Duration::from_millis(100);

/// One run, from its request to its record.
pub struct Run<'a> {
    daemon: &'a Daemon,
    request: RunRequest,
    live: Arc<Live>,
    peer: Peer,
    given: Option<Given>,
    record: RunRecord,
    /// Values that must not be stored with the output.
    confidential: Vec<Vec<u8>>,
    /// Values that must not be in the result either.
    secrets: Vec<Vec<u8>>,
    /// Notes that are worth giving only if the script fails.
    if_failed: Vec<String>,
    /// Where its output files went.
    delivered: Option<PathBuf>,
    held: Option<Held>,
    /// Torn down after the reply.
    remains: Option<stage::Remains<'a>>,
}

/// The skill and the files of an eval case or a fleet's job. Policy and trust are those of the request's context.
pub struct Given {
    pub loaded: Arc<Loaded>,
    /// Both without links in them.
    pub workspace: Option<PathBuf>,
    pub cwd: Option<PathBuf>,
    pub _trees: Vec<Arc<Tree>>,
}

/// Takes a run off the list of live ones, even after a panic.
struct Listed<'a>(&'a Daemon, Arc<Live>);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.runs.remove(&self.1);
    }
}

/// Carries a run through, and answers its client. It blocks until the sandbox is gone.
pub fn execute(daemon: &Daemon, request: RunRequest, live: Arc<Live>, peer: Peer, given: Option<Given>) -> RunResult {
    let listed = Listed(daemon, live.clone());
    let mut run = Run {
        daemon,
        request,
        record: live.record(),
        live,
        peer,
        given,
        delivered: None,
        confidential: Vec::new(),
        secrets: Vec::new(),
        if_failed: Vec::new(),
        held: None,
        remains: None,
    };
    if let Err(error) = pipeline(&mut run) {
        run.record.result.fail(error);
    }
    run.record.result.duration_ms = (run.live.began.elapsed().as_secs_f64() * 1e5).round() / 100.0;
    let result = outcome::conclude(&mut run);
    daemon.metrics.count_run(&result);
    drop(listed);
    run.peer.answer(&result);
    if run.peer.drain(Some(HANDOVER)) {
        std::thread::sleep(COURTESY);
    }
    tracing::info!(run = result.run_id, status = ?result.status, exit_code = result.exit_code, warm = result.warm, ms = result.duration_ms, "ended");
    // A client that has stopped reading keeps its output, but no sandbox.
    drop(run.remains);
    run.peer.drain(None);
    result
}

fn pipeline(run: &mut Run<'_>) -> Result {
    let approved = loop {
        let judged = judge::judge(run)?;
        // After a wait, anything may have changed.
        if let Some(approved) = approve::approve(run, judged)? {
            break approved;
        }
    };
    let _ticket = queue::admit(run, &approved.0.caller.policy.daemon)?;
    let provisioned = provision::provision(run, approved)?;
    let mut staged = stage::stage(run, provisioned)?;
    let ended = running::run(run, &mut staged);
    let sealed = outcome::seal(run, &staged, ended);
    run.remains = Some(staged.remains);
    sealed
}

impl Run<'_> {
    fn id(&self) -> &str {
        &self.live.id
    }

    /// Tells the user something, once.
    fn note(&mut self, note: String) {
        if !self.record.result.notes.contains(&note) {
            self.peer.send(Kind::Note, note.as_bytes());
            self.record.result.notes.push(note);
        }
    }

    /// Waits until the run is woken, for so long at most. Fails once nobody wants it any more.
    fn pause(&mut self, most: Duration) -> Result {
        if self.request.detach && !self.peer.is_answered() {
            self.enter("waiting", Status::Running)?;
            self.peer.answer(&self.record.result);
        }
        self.peer.flush();
        let unsent = if self.peer.backlog() > 0 { PollFlags::OUT } else { PollFlags::empty() };
        let mut watched = vec![PollFd::from_borrowed_fd(self.live.wakeup(), PollFlags::IN)];
        watched.extend(self.peer.socket().map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::RDHUP | unsent)));
        let _ = poll(&mut watched, Timespec::try_from(most).ok().as_ref());
        if watched.get(1).is_some_and(|socket| !(socket.revents() - PollFlags::OUT).is_empty()) {
            return Err(live::cancelled());
        }
        self.live.check()
    }

    /// Records that the run has reached a state in which it may stay for a while.
    fn enter(&mut self, event: &str, status: Status) -> Result {
        self.record.result.status = status;
        self.live.publish(&self.record);
        self.daemon.store.audit(event, Some(self.id()), &self.record)
    }
}
