//! The client of a run. Nothing here waits for it, until the run is over.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use blitz_wire::RunResult;
use blitz_wire::frame::{self, HEADER_BYTES, Kind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::oneshot;

pub enum Peer {
    Stream(Stream),
    /// Gets one answer: the result or, for a detached run, its state when it first starts or waits.
    Plain(Option<oneshot::Sender<RunResult>>),
}

pub struct Stream {
    /// Never blocks.
    socket: UnixStream,
    unsent: Vec<u8>,
    sent: usize,
    header: Vec<u8>,
    /// How much of the current input frame is still to come.
    remaining: usize,
}

/// What came of reading a client's input.
pub(super) enum Input {
    Bytes(usize),
    End,
    /// The client has gone, or has broken the protocol.
    Gone,
}

impl Peer {
    /// `socket` is non-blocking.
    pub fn stream(socket: UnixStream) -> Self {
        Self::Stream(Stream { socket, unsent: Vec::new(), sent: 0, header: Vec::new(), remaining: 0 })
    }

    pub(super) fn socket(&self) -> Option<BorrowedFd<'_>> {
        if let Self::Stream(stream) = self { Some(stream.socket.as_fd()) } else { None }
    }

    pub(super) fn is_answered(&self) -> bool {
        matches!(self, Self::Plain(None))
    }

    /// What the client has yet to take.
    pub(super) fn backlog(&self) -> usize {
        if let Self::Stream(stream) = self { stream.unsent.len() - stream.sent } else { 0 }
    }

    pub(super) fn send(&mut self, kind: Kind, bytes: &[u8]) {
        if let Self::Stream(stream) = self {
            let header = frame::header(kind, bytes.len());
            let parts = [&header, bytes].map(IoSlice::new);
            // Only what the socket does not take at once is copied.
            let sent = if stream.unsent.is_empty() { stream.socket.write_vectored(&parts).unwrap_or(0) } else { 0 };
            stream.unsent.extend(&header[sent.min(HEADER_BYTES)..]);
            stream.unsent.extend(&bytes[sent.saturating_sub(HEADER_BYTES)..]);
            stream.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if let Self::Stream(stream) = self {
            stream.flush();
        }
    }

    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Input {
        if let Self::Stream(stream) = self { stream.receive(buffer) } else { Input::End }
    }

    pub(super) fn answer(&mut self, result: &RunResult) {
        match self {
            Self::Stream(_) => self.send(Kind::Result, &serde_json::to_vec(result).unwrap_or_default()),
            Self::Plain(sender) => sender.take().into_iter().for_each(|sender| _ = sender.send(result.clone())),
        }
    }

    /// Waits for the client to take what is left, for so long or for as long as it stays. Says whether it has.
    pub(super) fn drain(&mut self, patience: Option<Duration>) -> bool {
        let began = Instant::now();
        while let Some(socket) = self.socket().filter(|_| self.backlog() > 0) {
            let left = patience.map(|patience| patience.saturating_sub(began.elapsed()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            if left == Some(Duration::ZERO)
                || poll(&mut [PollFd::from_borrowed_fd(socket, PollFlags::OUT)], timeout.as_ref()) == Ok(0)
            {
                return false;
            }
            self.flush();
        }
        true
    }
}

impl Stream {
    /// What a departed client cannot take is dropped.
    fn flush(&mut self) {
        while self.sent < self.unsent.len() {
            match self.socket.write(&self.unsent[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
                Err(_) => break,
            }
        }
        self.unsent.clear();
        self.sent = 0;
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Input {
        let wanted =
            if self.remaining > 0 { self.remaining.min(buffer.len()) } else { HEADER_BYTES - self.header.len() };
        let count = match self.socket.read(&mut buffer[..wanted]) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                return Input::Bytes(0);
            }
            Ok(0) | Err(_) => return Input::Gone,
            Ok(count) => count,
        };
        if self.remaining > 0 {
            self.remaining -= count;
            return Input::Bytes(count);
        }
        self.header.extend(&buffer[..count]);
        let Ok(header) = self.header[..].try_into() else { return Input::Bytes(0) };
        self.header.clear();
        match frame::parse_header(header) {
            (Some(Kind::Stdin), 0) => Input::End,
            (Some(Kind::Stdin), length) => {
                self.remaining = length;
                self.receive(buffer)
            }
            _ => Input::Gone,
        }
    }
}
