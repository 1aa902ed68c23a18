//! The kernel's tables of the sockets in this network namespace. Reading one takes milliseconds.

use std::net::{IpAddr, SocketAddr};

const LISTENING: &str = "0A";

fn read(table: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/net/{table}")).unwrap_or_default()).into()
}

/// Each group of eight digits is a word in this machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// The address and inode of each listener or datagram socket in a table such as `tcp6`.
pub(super) fn servers(table: &str) -> Vec<(SocketAddr, u64)> {
    let server = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let serves = table.starts_with("udp") || *fields.get(3)? == LISTENING;
        Some((address(fields.get(1)?)?, fields.get(9)?.parse().ok()?)).filter(|_| serves)
    };
    read(table).lines().filter_map(server).collect()
}

pub(super) fn has_unix_socket(inode: u64) -> bool {
    read("unix").lines().any(|line| line.split_whitespace().nth(6).and_then(|field| field.parse().ok()) == Some(inode))
}
