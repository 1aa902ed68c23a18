//! The guard's part in calls on sockets. A script reaches its own listeners, and the daemon's way out.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::{Errno, Result};
use rustix::net::sockopt::{ipv6_v6only, socket_type};
use rustix::net::{SocketAddrAny, SocketAddrUnix, SocketType, connect, getsockname};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::files::through;
use super::{Call, Guard, Network, process_of};
use crate::failure::Step;
use crate::init::call::Address;
use crate::init::tables;

/// The inodes of the script's listeners. Once one is closed, anybody on the host can take its address.
#[derive(Default)]
pub(super) struct Listening {
    loopback: HashMap<u16, HashSet<u64>>,
    /// Each type of socket has abstract names of its own.
    names: HashMap<(SocketType, Vec<u8>), u64>,
}

/// A connection to one of the script's own listeners. It may have to wait for the script to accept.
pub(super) struct Dial {
    socket: OwnedFd,
    address: SocketAddrAny,
    /// What the address leads through.
    _file: Option<OwnedFd>,
}

impl Dial {
    pub fn connect(self) -> Result<()> {
        connect(&self.socket, &self.address)
    }
}

/// The very socket that the call names.
fn socket(call: &Call) -> Result<OwnedFd> {
    let process = process_of(call.thread).and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
    pidfd_getfd(pidfd_open(process, PidfdFlags::empty())?, call.int(0), PidfdGetfdFlags::empty())
}

pub(super) fn check_available() -> crate::failure::Result {
    let own = pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    let taken = own.and_then(|own| pidfd_getfd(own, 0, PidfdGetfdFlags::empty()));
    taken
        .map(drop)
        .step("open the network without namespaces, which takes pidfd_getfd (in Docker: --cap-add SYS_PTRACE)")
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn on_loopback(address: SocketAddr) -> SocketAddr {
    let loopback = if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    SocketAddr::new(if address.ip().is_unspecified() { loopback } else { address.ip() }, address.port())
}

/// The loopback address that sockets of both families can reach.
fn for_both(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), port).into()
}

/// Lets a server that binds to every address work. It is `listen` that refuses any but loopback.
pub(super) fn keep_to_loopback(call: &mut Call) {
    if let Ok(Address::Inet(address)) = call.address() {
        let serves_both = address.ip() == Ipv6Addr::UNSPECIFIED && socket(call).and_then(ipv6_v6only) == Ok(false);
        let _ = call.set_address(if serves_both { for_both(address.port()) } else { on_loopback(address) });
    }
}

impl Guard {
    pub(super) fn listen(&mut self, call: &Call) -> Result<()> {
        let socket = socket(call)?;
        let bound = getsockname(&socket)?;
        let inet = SocketAddr::try_from(bound.clone()).ok().map(canonical);
        if inet.is_some_and(|address| !address.ip().is_loopback() || address.port() == 0) {
            return Err(Errno::ACCESS);
        }
        rustix::net::listen(&socket, call.int(1))?;
        let (inode, kind) = (rustix::fs::fstat(&socket)?.st_ino, socket_type(&socket)?);
        inet.iter().for_each(|address| _ = self.listening.loopback.entry(address.port()).or_default().insert(inode));
        let unix = SocketAddrUnix::try_from(bound).ok();
        let name = unix.as_ref().and_then(SocketAddrUnix::abstract_name);
        self.listening.names.extend(name.map(|name| ((kind, name.into()), inode)));
        Ok(())
    }

    /// `None` if it is connected already.
    pub(super) fn connect(&self, call: &Call, network: &mut Network<'_>) -> Result<Option<Dial>> {
        let socket = socket(call)?;
        let (address, file) = match call.address()? {
            Address::Unix(name) if name.first() == Some(&0) => {
                let inode = self.listening.names.get(&(socket_type(&socket)?, name[1..].into()));
                inode.filter(|inode| tables::has_unix_socket(**inode)).ok_or(Errno::CONNREFUSED)?;
                (SocketAddrUnix::new_abstract_name(&name[1..])?.into(), None)
            }
            Address::Unix(name) => {
                let path = Path::new(OsStr::from_bytes(name.split(|byte| *byte == 0).next().unwrap_or_default()));
                let own = self.open_writable(call.thread, libc::AT_FDCWD, path, true)?;
                (SocketAddrUnix::new(through(&own))?.into(), Some(own))
            }
            Address::Inet(address) => {
                let address = on_loopback(address);
                let is_local = address.ip().to_canonical().is_loopback();
                let Some(own) = self.listening.loopback.get(&address.port()).filter(|_| is_local) else {
                    let outcome = connect(&socket, &network.route(address)?);
                    let from = SocketAddr::try_from(getsockname(&socket)?).map(canonical);
                    network.expected.get_or_insert_default().extend(from);
                    return outcome.map(|()| None);
                };
                let listeners = [tables::servers("tcp"), tables::servers("tcp6")].concat();
                let is_own = |address: &SocketAddr| {
                    let mut there = listeners.iter().filter(|(each, _)| *each == canonical(*address)).peekable();
                    there.peek().is_some() && there.all(|(_, inode)| own.contains(inode))
                };
                let mut choices = [address].into_iter().chain(address.is_ipv6().then(|| for_both(address.port())));
                (choices.find(is_own).ok_or(Errno::CONNREFUSED)?.into(), None)
            }
        };
        Ok(Some(Dial { socket, address, _file: file }))
    }
}
