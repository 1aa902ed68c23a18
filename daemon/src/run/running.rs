//! Stage five: starts the script, and carries its streams until it ends, its time is up, or nobody wants it.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use blitz_sandbox::messages::Ended;
use blitz_wire::Status;
use blitz_wire::frame::{Buffer, Kind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::Run;
use super::live::cancelled;
use super::peer::Input;
use super::stage::{Remains, Staged};
use crate::egress::{Egress, Gate};
use crate::error::{Code, Doing, Result};
use crate::sandbox::{Monitor, Sandbox};
use crate::view::View;

/// What a new pipe holds.
const NARROW_BYTES: usize = 64 << 10;
const WIDE_BYTES: usize = 256 << 10;
/// How much of each stream of a streamed run is kept for `blitz runs logs`.
const LOG_BYTES: usize = 256 << 10;

/// However it returns, nothing in the sandbox can write any more, and all output has been taken.
pub(super) fn run(run: &mut Run<'_>, staged: &mut Staged<'_>) -> Result<Ended> {
    let (Some(program), Some(rules)) = (staged.program.take(), staged.rules.take()) else { return Err(cancelled()) };
    let guards = Vec::from_iter(staged.remains.list_views().filter_map(|view| view.guard.clone()));
    let inotify = run.daemon.notices.get_descriptor().filter(|_| !guards.is_empty());
    let gate: Gate = Arc::new(move || guards.iter().try_for_each(|guard| guard.hide_new_files()));
    let Remains { sandbox, workspace, .. } = &mut staged.remains;
    run.live.check()?;
    run.live.set_withheld_values(&[&run.secrets[..], &run.confidential].concat());
    let egress = Egress::with_gate(rules, gate.clone());
    let mut monitor = Monitor::new(run.daemon, Some(run.id()), sandbox, staged.limits, egress)?;
    workspace
        .iter()
        .filter(|view| view.copied.is_some() && staged.writable)
        .try_for_each(|view| monitor.count(&view.top))?;
    run.enter("started", Status::Running)?;
    gate()?;
    sandbox.start(program.command, program.may_wait, staged.limits.memory)?;
    let deadline = Instant::now() + staged.timeout;
    run.peer.send(Kind::Started, run.live.id.clone().as_bytes());
    if run.request.detach {
        run.peer.answer(&run.record.result);
    }

    let given = run.request.input.clone().map(String::into_bytes).or(run
        .request
        .stdin
        .take()
        .map(|text| text.0.into_encoded_bytes()));
    let streamed = given.is_none() && run.peer.socket().is_some();
    let given = given.unwrap_or_default();
    let (pending, lane) = (0..given.len(), Lane { buffer: given.into(), is_wide: false });
    let stdin = Stdin { pipe: sandbox.stdin.take(), lane, pending, streamed };
    let kept = usize::try_from(staged.limits.output.0).unwrap_or(usize::MAX).min(if run.streams_output() {
        LOG_BYTES
    } else {
        usize::MAX
    });
    let mut pump = Pump { stdin, open: [true; 2], lanes: Default::default(), kept, gate, inotify };
    let ended = pump.until_done(run, sandbox, &mut monitor, deadline).and_then(|ended| match ended {
        Some(ended) => Ok(ended),
        None => Err(Code::TimedOut.error(
            format!("the script was stopped at its timeout of {} s", staged.timeout.as_secs_f64()),
            "Pass a longer --timeout, up to `max_timeout_seconds` under [skills.policy].",
        )),
    });
    if ended.is_err() {
        sandbox.kill();
    }
    let last_check = staged.remains.list_views().try_for_each(View::finish_guard);
    if let Err(error) = last_check {
        // Nothing that the script left is collected, since none of it can be dated to before the read.
        (staged.output, staged.writable) = (None, false);
        staged.remains.sandbox.kill();
        super::network::report(run, monitor.abort());
        return Err(error);
    }
    // Bounded, since the only writers are dead: at most what the pipes hold.
    for stream in [0, 1] {
        for _ in 0..1024 {
            if !pump.forward(run, &staged.remains.sandbox, stream)? {
                break;
            }
        }
    }
    if monitor.left_running {
        run.note("ended what the script left running: nothing outlives a run, so start and use a server in one".into());
    }
    let (usage, connections) = monitor.finish();
    run.record.result.usage = Some(usage);
    super::network::report(run, connections);
    ended
}

/// Where one stream's bytes are on their way through.
#[derive(Default)]
struct Lane {
    buffer: Buffer,
    is_wide: bool,
}

impl Lane {
    fn room(&mut self) -> &mut [u8] {
        self.buffer.first(if self.is_wide { WIDE_BYTES } else { NARROW_BYTES })
    }

    /// Large pipes count against a quota of the user's, so only a busy stream gets one.
    fn widen_if_full(&mut self, count: usize, pipe: impl AsFd) {
        if count == NARROW_BYTES && !std::mem::replace(&mut self.is_wide, true) {
            let _ = rustix::pipe::fcntl_setpipe_size(pipe, WIDE_BYTES);
        }
    }
}

struct Stdin {
    pipe: Option<OwnedFd>,
    lane: Lane,
    /// The part of the lane that the pipe has yet to take.
    pending: Range<usize>,
    /// Whether more may come from the client.
    streamed: bool,
}

struct Pump {
    stdin: Stdin,
    /// Whether stdout and stderr still have a writer.
    open: [bool; 2],
    lanes: [Lane; 2],
    /// How much of each stream is captured.
    kept: usize,
    gate: Gate,
    /// Wakes the loop, so that a new blocked file is hidden before the script is likely to look for it.
    inotify: Option<Arc<OwnedFd>>,
}

impl Pump {
    /// `None` if the deadline came first.
    fn until_done(
        &mut self,
        run: &mut Run<'_>,
        sandbox: &Sandbox,
        monitor: &mut Monitor<'_>,
        deadline: Instant,
    ) -> Result<Option<Ended>> {
        loop {
            // The input may tell the script of a file that the host has just created.
            if !self.stdin.pending.is_empty() {
                (self.gate)()?;
            }
            self.stdin.write();
            let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(None) };
            let flag = |wanted: bool, flag: PollFlags| if wanted { flag } else { PollFlags::empty() };
            // A slow client slows the script, and not the daemon.
            let has_room = run.peer.backlog() == 0;
            let has_input = !self.stdin.pending.is_empty();
            let client = PollFlags::RDHUP
                | flag(!has_room, PollFlags::OUT)
                | flag(self.stdin.streamed && !has_input, PollFlags::IN);
            let sources = [
                Some((sandbox.reports(), PollFlags::IN)),
                Some((run.live.wakeup(), PollFlags::IN)),
                run.peer.socket().map(|socket| (socket, client)),
                (self.open[0] && has_room).then(|| (sandbox.outputs[0].as_fd(), PollFlags::IN)),
                (self.open[1] && has_room).then(|| (sandbox.outputs[1].as_fd(), PollFlags::IN)),
                self.stdin.pipe.as_ref().filter(|_| has_input).map(|pipe| (pipe.as_fd(), PollFlags::OUT)),
                self.inotify.as_ref().map(|inotify| (inotify.as_fd(), PollFlags::IN)),
            ];
            let mut watched: Vec<PollFd<'_>> =
                sources.iter().flatten().map(|(fd, flags)| PollFd::from_borrowed_fd(*fd, *flags)).collect();
            match poll(&mut watched, Timespec::try_from(left).ok().as_ref()) {
                Err(Errno::INTR) => continue,
                polled => polled.doing("wait for the script")?,
            };
            let mut events = watched.iter().map(PollFd::revents);
            let [report, woken, client, stdout, stderr, _, host_events] =
                sources.map(|source| source.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));

            if !host_events.is_empty() {
                (self.gate)()?;
            }
            if !report.is_empty()
                && let Some(ended) = monitor.step(sandbox)?
            {
                return Ok(Some(ended));
            }
            if !woken.is_empty() {
                run.live.check()?;
            }
            if client.intersects(PollFlags::RDHUP | PollFlags::HUP | PollFlags::ERR) {
                return Err(cancelled());
            }
            run.peer.flush();
            for (stream, _) in [stdout, stderr].iter().enumerate().filter(|(_, events)| !events.is_empty()) {
                self.forward(run, sandbox, stream)?;
            }
            if client.contains(PollFlags::IN) {
                match run.peer.receive(self.stdin.lane.room()) {
                    Input::Bytes(count) => self.stdin.pending = 0..count,
                    Input::End => self.stdin.streamed = false,
                    Input::Gone => return Err(cancelled()),
                }
            }
        }
    }

    /// Says whether there was anything to pass on.
    fn forward(&mut self, run: &mut Run<'_>, sandbox: &Sandbox, stream: usize) -> Result<bool> {
        let (pipe, lane) = (&sandbox.outputs[stream], &mut self.lanes[stream]);
        let count = match rustix::io::read(pipe, lane.room()) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            read => read.unwrap_or(0),
        };
        (self.gate)()?;
        self.open[stream] = count > 0;
        lane.widen_if_full(count, pipe);
        let bytes = lane.buffer.first(count);
        let streams = run.streams_output();
        run.live.output.lock().add(stream, bytes, self.kept);
        if streams && count > 0 {
            run.peer.send([Kind::Stdout, Kind::Stderr][stream], bytes);
        }
        Ok(count > 0)
    }
}

impl Stdin {
    /// Writes what the pipe takes, and closes it at the end of the input or once the script stops reading.
    fn write(&mut self) {
        if let Some(pipe) = self.pipe.as_ref().filter(|_| !self.pending.is_empty()) {
            self.lane.widen_if_full(self.pending.len(), pipe);
            match rustix::io::write(pipe, &self.lane.buffer.first(self.pending.end)[self.pending.start..]) {
                Ok(count) => self.pending.start += count,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => (self.pending, self.streamed) = (0..0, false),
            }
        }
        if self.pending.is_empty() {
            self.pipe = self.pipe.take().filter(|_| self.streamed);
        }
    }
}

impl Run<'_> {
    /// Whether output goes to the client as it comes, rather than into the result.
    pub(super) fn streams_output(&self) -> bool {
        self.peer.socket().is_some() && !self.request.capture
    }
}
