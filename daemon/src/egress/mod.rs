//! The only way out of a sandbox. Each connection is judged, dialled and recorded here.

mod dial;
mod encodings;
mod gate;
mod http;
mod proxy;
mod redactor;
mod relay;
mod response;
mod tls;
mod websocket;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use blitz_policy::{HostPattern, Network, canonical_host};
use blitz_sandbox::messages::Destination;
use blitz_wire::Connection;
pub use gate::Gate;
pub use http::{Credential, Use};
use parking_lot::{Condvar, Mutex};
pub use proxy::{Proxies, basic_login};
pub use redactor::Redactor;
pub use tls::{Certificates, Trust};

const MAX_OPEN: usize = 512;
/// Past this, further refused hosts are counted together, and so are further allowed ones past ten times as many.
const MAX_LISTED: usize = 100;
/// Once a script has ended, how long a host may take to be reached, and then to read what it was sent.
const LINGER: [(Stage, Duration); 2] =
    [(Stage::Opening, Duration::from_secs(2)), (Stage::Sending, Duration::from_secs(30))];

/// What one sandbox may reach, and how.
pub struct Rules {
    pub network: Network,
    /// Hosts of the user's own, such as a mirror, whose addresses need not be public.
    pub own: Vec<HostPattern>,
    /// Whether that holds for any name on the HTTPS port, as it may for a program that checks certificates.
    pub trusts_names: bool,
    pub credentials: Vec<Credential>,
    pub proxies: Proxies,
    /// Missing only where the network is off.
    pub trust: Option<Arc<Trust>>,
}

pub struct Egress(Arc<Shared>);

struct Shared {
    rules: Rules,
    gate: Gate,
    state: Mutex<State>,
    sent: Condvar,
}

#[derive(Default)]
struct State {
    log: BTreeMap<(String, Option<u16>), Connection>,
    open: HashMap<u64, Open>,
    next: u64,
    closed: bool,
}

struct Open {
    to: Destination,
    /// The script's comes first.
    sockets: Vec<Arc<UnixStream>>,
    stage: Stage,
}

/// How far the script's bytes have got. A connection whose requests are read stays at the first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Opening,
    Sending,
    Sent,
}

impl State {
    fn entry(&mut self, host: &str, port: Option<u16>, allowed: bool) -> &mut Connection {
        let key = (canonical_host(host), port);
        let has_room =
            self.log.contains_key(&key) || self.log.len() < if allowed { 10 * MAX_LISTED } else { MAX_LISTED };
        let key = if has_room {
            key
        } else {
            (format!("(other {} hosts)", if allowed { "allowed" } else { "refused" }), None)
        };
        let (host, port) = key.clone();
        self.log.entry(key).or_insert_with(|| Connection { host, port, allowed, ..Connection::default() })
    }
}

impl Egress {
    pub fn new(rules: Rules) -> Self {
        Self::with_gate(rules, Arc::new(|| Ok(())))
    }

    /// No byte of the script's is forwarded until `gate` has passed after it was received.
    pub fn with_gate(rules: Rules, gate: Gate) -> Self {
        Self(Arc::new(Shared { rules, gate, state: Mutex::default(), sent: Condvar::new() }))
    }

    /// Call it before acting on anything else that the sandbox has sent, such as a host name.
    pub fn check_gate(&self) -> crate::error::Result {
        (self.0.gate)()
    }

    /// Without a port, whether the name may be looked up. A refusal is recorded.
    pub fn allows(&self, host: &str, port: Option<u16>) -> bool {
        let rules = &self.0.rules;
        let allowed = rules.network.allows(host, port) || rules.own.iter().any(|each| each.matches(host, port));
        // Servers look up their own address's name as they start.
        if !allowed && !host.ends_with(".arpa") {
            let mut state = self.0.state.lock();
            let entry = state.entry(host, port, false);
            entry.count += 1;
            entry.problem =
                Some(if rules.network == Network::Off { "the network is off" } else { "it is not allowed" }.into());
        }
        allowed
    }

    /// Carries a connection, on threads of its own. Any kind of stream socket works as a `UnixStream`.
    /// Gives its record if it is the first to that place.
    pub fn open(&self, to: Destination, client: UnixStream) -> Option<Connection> {
        if !self.allows(&to.host, Some(to.port)) {
            return None;
        }
        let (client, mut state) = (Arc::new(client), self.0.state.lock());
        let is_full = state.open.len() >= MAX_OPEN;
        let entry = state.entry(&to.host, Some(to.port), true);
        entry.count += 1;
        let first = (entry.count == 1).then(|| entry.clone());
        if is_full {
            entry.problem = Some(format!("a run can have {MAX_OPEN} connections open"));
            return first;
        }
        state.next += 1;
        let link =
            Link { shared: self.0.clone(), id: state.next, to: Destination { host: canonical_host(&to.host), ..to } };
        state.open.insert(link.id, Open { to: link.to.clone(), sockets: vec![client.clone()], stage: Stage::Opening });
        drop(state);
        let _ = std::thread::Builder::new().spawn(move || {
            if let Err(error) = relay::carry(&link, &client) {
                link.record(|entry| entry.problem = Some(error.to_string()));
                // A reset, so that the script does not take it for an empty answer.
                let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
            }
        });
        first
    }

    /// Call it once the sandbox has ended. With `lingers`, what the script has sent gets time to leave.
    pub fn finish(self, lingers: bool) -> Vec<Connection> {
        let mut state = self.0.state.lock();
        for (stage, patience) in LINGER.into_iter().filter(|_| lingers) {
            self.0.sent.wait_while_for(
                &mut state,
                |state| state.open.values().any(|each| each.stage == stage),
                patience,
            );
        }
        let is_cut = |each: &&Open| {
            lingers
                && match each.stage {
                    Stage::Opening => rustix::io::ioctl_fionread(&each.sockets[0]).is_ok_and(|bytes| bytes > 0),
                    stage => stage == Stage::Sending,
                }
        };
        for to in state.open.values().filter(is_cut).map(|each| each.to.clone()).collect::<Vec<_>>() {
            state.entry(&to.host, Some(to.port), true).problem =
                Some("it did not take all that the script sent".into());
        }
        std::mem::take(&mut state.log).into_values().collect()
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        state.open.values().flat_map(|each| &each.sockets).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

/// One connection.
struct Link {
    shared: Arc<Shared>,
    id: u64,
    to: Destination,
}

impl Link {
    fn rules(&self) -> &Rules {
        &self.shared.rules
    }

    fn add_gate<R>(&self, reader: R) -> gate::GatedReader<R> {
        gate::GatedReader(reader, self.shared.gate.clone())
    }

    fn record(&self, edit: impl FnOnce(&mut Connection)) {
        edit(self.shared.state.lock().entry(&self.to.host, Some(self.to.port), true));
    }

    /// Has the socket shut when the run is over.
    fn adopt(&self, socket: UnixStream) -> io::Result<Arc<UnixStream>> {
        let (socket, mut state) = (Arc::new(socket), self.shared.state.lock());
        if state.closed {
            return Err(io::Error::other("the run is over"));
        }
        state.open.entry(self.id).and_modify(|open| open.sockets.push(socket.clone()));
        Ok(socket)
    }

    fn reach(&self, stage: Stage) {
        self.shared.state.lock().open.entry(self.id).and_modify(|open| open.stage = stage);
        self.shared.sent.notify_all();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.shared.state.lock().open.remove(&self.id);
        self.shared.sent.notify_all();
    }
}

/// As `--allow-host` and a grant's `hosts` take it.
pub fn spelled(host: &str, port: Option<u16>) -> String {
    match port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host.into(),
    }
}
