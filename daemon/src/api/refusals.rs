//! Refusing connections without reading from them.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use blitz_wire::{Error, ErrorBody};
use rustix::net::SendFlags;

use super::plumbing::status_of;

const MAX_HELD: usize = 64;
const HOLD_FOR: Duration = Duration::from_millis(500);

/// Each stays open for a while: a client that finds it closed before it has sent its request never reads the answer.
#[derive(Default)]
pub struct Refusals(VecDeque<(Instant, UnixStream)>);

impl Refusals {
    /// Never waits. Gives the connections that may now be closed.
    pub fn add(&mut self, client: UnixStream, error: Error) -> Vec<UnixStream> {
        let (status, body) = (status_of(error.code), serde_json::to_string(&ErrorBody { error }).unwrap_or_default());
        let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-type: application/json");
        let answer = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let _ = rustix::net::send(&client, answer.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        self.0.push_back((Instant::now(), client));
        self.expired()
    }

    pub fn expired(&mut self) -> Vec<UnixStream> {
        let old = self.0.partition_point(|(since, _)| since.elapsed() > HOLD_FOR);
        self.0.drain(..old.max(self.0.len().saturating_sub(MAX_HELD))).map(|(_, client)| client).collect()
    }
}
