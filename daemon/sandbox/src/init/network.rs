//! The sandbox's end of the way out. Each connection is turned to a listener here, and handed to the daemon.
//!
//! None of this confines the script, which has no other route: the daemon judges every connection that it is handed.

use std::collections::{HashSet, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::Plan;
use blitz_bundles::layout::NAME_SERVER;
use rustix::io::Errno;

use super::dns::Names;
use super::tables;
use super::workers::Workers;
use crate::Channel;
use crate::failure::{Result, Step};
use crate::messages::{Destination, Report};

const MAX_RELAYS: usize = 256;
const RELAY: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 54);

const DNS_PORT: u16 = 53;
/// How long what a script has sent may take to leave once it has ended.
const LINGER: Duration = Duration::from_secs(30);

pub(super) struct Network<'a> {
    daemon: &'a Channel,
    in_gvisor: bool,
    /// Missing without namespaces, where queries come over TCP.
    dns: Option<UdpSocket>,
    names: Names,
    /// A listener for each recent destination. `None` stands for the name server.
    relays: VecDeque<(Option<Destination>, TcpListener)>,
    /// Where the listeners are on the host's loopback: the script's connections, which alone are taken.
    pub expected: Option<HashSet<SocketAddr>>,
    /// Until the script has made a server, the kernel's tables of sockets need not be read, which is slow.
    pub may_serve: bool,
    queries: Vec<(TcpStream, Vec<u8>)>,
    workers: Workers,
    /// Each connection on which the script may still be sending holds a clone.
    sending: Arc<()>,
}

impl<'a> Network<'a> {
    pub fn new(plan: &Plan, daemon: &'a Channel) -> Result<Self> {
        let is_bare = plan.backend.is_bare();
        let dns = (!is_bare).then(|| UdpSocket::bind((NAME_SERVER, DNS_PORT))).transpose();
        // An offline script needs it only to be told why a name does not resolve.
        let dns = if plan.online { dns.step("start the name server")? } else { dns.unwrap_or_default() };
        dns.iter().try_for_each(|socket| socket.set_nonblocking(true)).step("start the name server")?;
        let (names, relays, queries, workers, sending) = Default::default();
        let (in_gvisor, expected) = (plan.backend.is_gvisor(), is_bare.then(HashSet::new));
        Ok(Self { daemon, in_gvisor, dns, names, relays, expected, may_serve: false, queries, workers, sending })
    }

    /// Whether something in this network namespace serves that address.
    pub fn is_own(&self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let is_local = ip.is_loopback() || ip.is_unspecified();
        // A call that a signal has interrupted starts again with the address that it was turned to.
        ip == RELAY
            || ip == NAME_SERVER
            || address.port() == 0
            || (is_local && self.may_serve && is_served(address.port()))
    }

    /// The listener for connections to `address`, in the same family.
    pub fn route(&mut self, address: SocketAddr) -> rustix::io::Result<SocketAddr> {
        let destination =
            Some(Destination { host: self.names.host(address.ip().to_canonical()), port: address.port() })
                .filter(|to| self.dns.is_some() || to.port != DNS_PORT);
        let known = self.relays.iter().position(|(each, _)| *each == destination);
        let relay = match known.and_then(|index| self.relays.remove(index)) {
            Some(relay) => relay,
            None if destination.clone().is_some_and(|to| !ask(self.daemon, &Report::Check(to))) => {
                return Err(Errno::CONNREFUSED);
            }
            None => (destination, listen().map_err(|_| Errno::NOBUFS)?),
        };
        let port = relay.1.local_addr().map_err(|_| Errno::NOBUFS)?.port();
        self.relays.truncate(MAX_RELAYS);
        self.relays.push_front(relay);
        let ip = if address.is_ipv4() { RELAY.into() } else { RELAY.to_ipv6_mapped().into() };
        Ok(SocketAddr::new(ip, port))
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listeners = self.relays.iter().map(|(_, listener)| listener.as_fd());
        listeners.chain(self.dns.iter().map(AsFd::as_fd)).chain(self.queries.iter().map(|(stream, _)| stream.as_fd()))
    }

    /// Serves the socket with that place in [`Self::sockets`].
    pub fn serve(&mut self, index: usize) {
        let (daemon, mut buffer) = (self.daemon, [0; 1024]);
        let mut answer = |query: &[u8]| self.names.answer(query, |name| ask(daemon, &Report::Lookup(name.into())));
        if index < self.relays.len() {
            while self.accept(index).is_ok() {}
        } else if let Some(dns) = &self.dns {
            if let Ok((length, asker)) = dns.recv_from(&mut buffer) {
                answer(&buffer[..length]).map(|reply| dns.send_to(&reply, asker));
            }
        } else {
            self.queries.retain_mut(|(stream, pending)| {
                let read = stream.read(&mut buffer).inspect(|length| pending.extend(&buffer[..*length]));
                while let Some((length, rest)) = pending.split_first_chunk()
                    && let Some(query) = rest.get(..usize::from(u16::from_be_bytes(*length)))
                {
                    let (used, reply) = (query.len() + 2, answer(query).unwrap_or_default());
                    let _ = stream.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat());
                    pending.drain(..used);
                }
                read.map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |length| length > 0)
            });
        }
    }

    fn accept(&mut self, index: usize) -> io::Result<()> {
        let (destination, listener) = &self.relays[index];
        let (stream, peer) = listener.accept()?;
        if self.expected.as_mut().is_some_and(|expected| !expected.remove(&peer)) {
            return Ok(());
        }
        stream.set_nodelay(true)?;
        let Some(to) = destination.clone() else {
            return stream.set_nonblocking(true).map(|()| self.queries.push((stream, Vec::new())));
        };
        if !self.in_gvisor {
            return self.daemon.send(&Report::Open(to), &[stream.as_fd()]);
        }
        self.daemon.send(&Report::Open(to), &[])?;
        let ((), mut fds) = self.daemon.receive_with_fds()?;
        let pair = Arc::new((stream, UnixStream::from(fds.pop().ok_or(ErrorKind::ConnectionRefused)?)));
        let (same, sending) = (pair.clone(), self.sending.clone());
        self.workers.run(move || {
            let how = if copy(&same.1, &same.0).is_ok() { Shutdown::Write } else { Shutdown::Both };
            let _ = same.0.shutdown(how);
        })?;
        self.workers.run(move || {
            let _ = (copy(&pair.0, &pair.1), pair.1.shutdown(Shutdown::Write));
            drop(sending);
        })
    }

    /// A script may send something and end at once.
    pub fn finish(&mut self) {
        (0..self.relays.len()).for_each(|index| self.serve(index));
        let deadline = Instant::now() + LINGER;
        while Arc::strong_count(&self.sending) > 1 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Whether the script has a listener or a datagram socket on this port.
fn is_served(port: u16) -> bool {
    let mut servers = ["tcp", "tcp6", "udp", "udp6"].into_iter().flat_map(tables::servers);
    servers.any(|(address, _)| address.port() == port && address.ip() != RELAY)
}

fn ask(daemon: &Channel, question: &Report) -> bool {
    daemon.send(question, &[]).and_then(|()| daemon.receive()).unwrap_or(false)
}

fn listen() -> io::Result<TcpListener> {
    let listener = TcpListener::bind((RELAY, 0))?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 4 << 10];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            length => {
                let length = length?;
                to.write_all(&buffer[..length])?;
                // Fresh memory is slow under gVisor, so only a busy connection gets much.
                if length == buffer.len() && length < 1 << 20 {
                    buffer.resize(length * 4, 0);
                }
            }
        }
    }
}
