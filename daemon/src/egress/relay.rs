//! Carrying one connection: as bytes, unless a credential or a proxy needs its requests to be read.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::RecvFlags;
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, splice};

use super::{Link, Stage, dial, http};

const CHUNK_BYTES: usize = 1 << 20;
const MAX_COPY_BYTES: usize = 256 << 10;
/// How long a client gets to show that it speaks HTTP, where that decides which proxy it needs.
const FIRST_WORD: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Speech {
    Tls,
    Http,
    Other,
}

/// What the client speaks, by its first bytes. If the server speaks first, it is something else.
fn speech(client: &UnixStream, server: Option<&UnixStream>, patience: Option<&Timespec>) -> Speech {
    let mut watched: Vec<_> =
        [client].into_iter().chain(server).map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
    let _ = retry_on_intr(|| poll(&mut watched, patience));
    let mut start = [0; 8];
    let _ = rustix::net::recv(client, &mut start[..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    let methods = ["GET /", "HEAD /", "POST /", "PUT /", "PATCH /", "DELETE /", "OPTIONS "];
    match start {
        // The second byte may not have arrived yet.
        [0x16, 3 | 0, ..] => Speech::Tls,
        _ if methods.iter().any(|method| start.starts_with(method.as_bytes())) => Speech::Http,
        _ => Speech::Other,
    }
}

pub(super) fn carry(link: &Link, client: &UnixStream) -> io::Result<()> {
    let (rules, to) = (link.rules(), &link.to);
    let proxy = |is_plain_http| rules.proxies.for_host(&to.host, to.port, is_plain_http);
    let is_plain_http = to.port != 443
        && proxy(true).or(proxy(false)).is_some()
        && speech(client, None, Some(&FIRST_WORD)) == Speech::Http;
    let server = match proxy(is_plain_http) {
        Some(proxy) if is_plain_http => {
            return http::carry(link, client, &*dial::to_proxy(link, proxy)?, Speech::Http, Some(proxy));
        }
        Some(proxy) => dial::tunnel(link, proxy)?,
        None => dial::direct(link)?,
    };
    if rules.credentials.iter().any(|each| each.is_for(to, Speech::Tls)) {
        let speech = speech(client, Some(&server), None);
        // Plain HTTP gets no secret, but could return one that the host has stored.
        let may_echo = speech == Speech::Http && http::has_secret_for(link);
        if may_echo || rules.credentials.iter().any(|each| each.is_for(to, speech)) {
            return http::carry(link, client, &server, speech, None);
        }
    }
    let hang_up = || [client, &server].iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    link.reach(Stage::Sending);
    std::thread::scope(|scope| {
        let answer = std::thread::Builder::new().spawn_scoped(scope, || match pour(&server, client) {
            // Without an end of stream, so that the script does not take half an answer for a whole one.
            Err(Broken::Source(error)) => client.shutdown(Shutdown::Read).and(Err(error)),
            outcome => {
                outcome.unwrap_or_else(|_| hang_up());
                Ok(())
            }
        })?;
        if let Err(Broken::Source(_)) = copy_until_eof(link.add_gate(client), &server) {
            hang_up();
        }
        link.reach(Stage::Sent);
        answer.join().unwrap_or(Ok(()))
    })
}

enum Broken {
    Source(io::Error),
    Target,
}

/// Copies the script's bytes. Spliced pages could still be the script's own, and change after the gate has passed.
fn copy_until_eof(mut from: impl Read, mut to: &UnixStream) -> Result<(), Broken> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = match from.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result.map_err(Broken::Source)?,
        };
        if length == 0 {
            let _ = to.shutdown(Shutdown::Write);
            return Ok(());
        }
        to.write_all(&buffer[..length]).map_err(|_| Broken::Target)?;
        if length == buffer.len() {
            buffer.resize(MAX_COPY_BYTES, 0);
        }
    }
}

/// Moves bytes within the kernel until `from` ends, and passes that on.
fn pour(from: &UnixStream, to: &UnixStream) -> Result<(), Broken> {
    let source = |error: Errno| Broken::Source(error.into());
    let (out, into) = pipe_with(PipeFlags::CLOEXEC).map_err(source)?;
    loop {
        let read = retry_on_intr(|| splice(from, None, &into, None, CHUNK_BYTES, SpliceFlags::empty()));
        let mut held = read.map_err(source)?;
        if held == 0 {
            let _ = to.shutdown(Shutdown::Write);
            return Ok(());
        }
        // Large pipes count against a quota of the user's, so only a busy connection gets one.
        if held >= 32 << 10 {
            let _ = rustix::pipe::fcntl_setpipe_size(&into, CHUNK_BYTES);
        }
        while held > 0 {
            let written = retry_on_intr(|| splice(&out, None, to, None, held, SpliceFlags::empty()));
            held -= written.map_err(|_| Broken::Target)?;
        }
    }
}
