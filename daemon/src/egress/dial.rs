//! Reaching a host. Its addresses are judged after resolution, and a judged address is the one dialled.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::proxy::Proxy;
use super::{Link, spelled};

const PATIENCE: Duration = Duration::from_secs(10);

/// The addresses that may be dialled. Having only others is an error, and is recorded as a refusal.
fn judged(link: &Link, all: Vec<SocketAddr>) -> io::Result<Vec<SocketAddr>> {
    let (rules, to) = (link.rules(), &link.to);
    let is_own = rules.own.iter().any(|each| each.matches(&to.host, Some(to.port)))
        || (rules.trusts_names && to.port == 443 && to.host.parse::<IpAddr>().is_err());
    // Only an address of this machine can be bound.
    let is_open = |address: &SocketAddr| {
        is_own || rules.network.allows_address(address.ip(), to.port, UdpSocket::bind((address.ip(), 0)).is_ok())
    };
    let (open, closed): (Vec<_>, Vec<_>) = all.into_iter().partition(is_open);
    let Some(closed) = closed.first().filter(|_| open.is_empty()) else { return Ok(open) };
    link.record(|entry| (entry.allowed, entry.address) = (false, Some(closed.ip().to_string())));
    Err(io::Error::other(format!("its address {} is private or this machine's, and is not named", closed.ip())))
}

fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    match host {
        "localhost" => Ok(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]),
        _ => (host, port).to_socket_addrs().map(Vec::from_iter),
    }
}

fn connect(link: &Link, addresses: &[SocketAddr]) -> io::Result<Arc<UnixStream>> {
    let mut failure = None;
    for address in addresses {
        match TcpStream::connect_timeout(address, PATIENCE) {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                link.record(|entry| entry.address = Some(address.ip().to_string()));
                return link.adopt(OwnedFd::from(stream).into());
            }
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or(io::Error::other("it has no address")))
}

pub(super) fn direct(link: &Link) -> io::Result<Arc<UnixStream>> {
    connect(link, &judged(link, resolve(&link.to.host, link.to.port)?)?)
}

/// A name that only the proxy can resolve is left to the proxy's own rules.
pub(super) fn to_proxy(link: &Link, proxy: &Proxy) -> io::Result<Arc<UnixStream>> {
    judged(link, resolve(&link.to.host, link.to.port).unwrap_or_default())?;
    let reached = resolve(&proxy.host, proxy.port).and_then(|addresses| connect(link, &addresses));
    reached.map_err(|error| io::Error::other(format!("could not reach the proxy: {error}")))
}

pub(super) fn tunnel(link: &Link, proxy: &Proxy) -> io::Result<Arc<UnixStream>> {
    let socket = to_proxy(link, proxy)?;
    // The name goes into a request, so it must be no more than a name.
    let target =
        spelled(&link.to.host, Some(link.to.port)).parse::<blitz_policy::HostPattern>().map_err(io::Error::other)?;
    let login = proxy.login.as_ref().map(|login| format!("Proxy-Authorization: {login}\r\n")).unwrap_or_default();
    (&*socket).write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes())?;
    let (mut head, mut byte) = (Vec::new(), [0]);
    // Byte by byte, since what follows is the host's.
    while !head.ends_with(b"\r\n\r\n") && head.len() < 16 << 10 {
        (&*socket).read_exact(&mut byte)?;
        head.extend(byte);
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut answer = httparse::Response::new(&mut headers);
    match answer.parse(&head).ok().and(answer.code) {
        Some(200..300) => Ok(socket),
        code => Err(io::Error::other(format!("the proxy answered {}", code.unwrap_or_default()))),
    }
}
