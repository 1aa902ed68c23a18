//! The hosts that a run may reach.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    Off,
    /// Only these.
    Hosts(BTreeSet<HostPattern>),
    /// Any public address, and these.
    Public(BTreeSet<HostPattern>),
}

/// A name, `*.name` or an address, with or without a port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct HostPattern {
    host: String,
    port: Option<u16>,
}

/// One spelling for a host. The loopback addresses go by the name `localhost`.
pub fn canonical_host(host: &str) -> String {
    let host = host.trim_start_matches('[').trim_end_matches([']', '.']);
    match host.parse::<IpAddr>().map(|address| address.to_canonical()) {
        Ok(address) if address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST || address.is_unspecified() => {
            "localhost".into()
        }
        Ok(address) => address.to_string(),
        Err(_) => host.to_lowercase(),
    }
}

/// False for loopback, private, shared, link-local, multicast and reserved addresses, also within an IPv6 one.
pub fn is_public(address: IpAddr) -> bool {
    let within = |high: u16, low: u16| is_public(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into());
    match address.to_canonical() {
        IpAddr::V4(v4) => !matches!(
            v4.octets(),
            [0 | 10 | 127 | 224..=255, ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 168, ..]
                | [192, 0, 0, _]
                | [198, 18 | 19, ..]
                // Azure's platform services.
                | [168, 63, 129, 16]
        ),
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 and 6to4.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => within(high, low),
            // Teredo.
            [0x2001, 0, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

impl HostPattern {
    /// Without a port, whether it matches the host on any.
    pub fn matches(&self, host: &str, port: Option<u16>) -> bool {
        let (own, host) = (canonical_host(&self.host), canonical_host(host));
        let is_beneath = |suffix: &str| host.ends_with(suffix) && host.parse::<IpAddr>().is_err();
        (own == host || own.strip_prefix('*').is_some_and(is_beneath))
            && self.port.zip(port).is_none_or(|(a, b)| a == b)
    }
}

impl Network {
    fn names(&self, host: &str, port: Option<u16>) -> bool {
        matches!(self, Self::Hosts(hosts) | Self::Public(hosts) if hosts.iter().any(|each| each.matches(host, port)))
    }

    /// Whether a host may be looked up or, with a port, connected to. Its addresses are judged afterwards.
    pub fn allows(&self, host: &str, port: Option<u16>) -> bool {
        let may_be_public = host.parse().map_or(canonical_host(host) != "localhost", is_public);
        self.names(host, port) || (matches!(self, Self::Public(_)) && may_be_public)
    }

    /// Whether an address that an allowed host resolves to may be dialled. Only its own entry opens a closed one.
    pub fn allows_address(&self, address: IpAddr, port: u16, is_this_machine: bool) -> bool {
        (is_public(address) && !is_this_machine) || self.names(&address.to_string(), Some(port))
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let invalid = || format!("`{written}` is not a host: write example.com, *.example.com or example.com:8080");
        let text = written.trim().to_lowercase();
        let (host, port) =
            match text.rsplit_once(':').filter(|_| text.parse::<IpAddr>().is_err() && !text.ends_with(']')) {
                Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port != 0).ok_or_else(invalid)?)),
                None => (text.as_str(), None),
            };
        if let Ok(address) = host.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            return Ok(Self { host: address.to_canonical().to_string(), port });
        }
        let host = host.strip_suffix('.').unwrap_or(host);
        let is_label = |label: &str| {
            (1..=63).contains(&label.len()) && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        if host.len() > 253 || !host.strip_prefix("*.").unwrap_or(host).split('.').all(is_label) {
            return Err(invalid());
        }
        Ok(Self { host: host.into(), port })
    }
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
            None => f.write_str(&self.host),
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (general, hosts) = match self {
            Self::Off => return f.write_str("none"),
            Self::Hosts(hosts) => (None, hosts),
            Self::Public(hosts) => (Some("any public address".to_owned()), hosts),
        };
        f.write_str(&general.into_iter().chain(hosts.iter().map(ToString::to_string)).collect::<Vec<_>>().join(", "))
    }
}
