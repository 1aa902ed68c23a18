//! Reaching the daemon.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use blitz_wire::{Code, DaemonStatus, Error, ErrorBody, Home, STOP_ROUTE, SYSTEM_SOCKET, with_socket_address};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::de::DeserializeOwned;

use crate::http::{self, NOTHING, Request, Response, get, post};
use crate::{Result, launch, unavailable};

/// A blocking client. Each call makes its own connection, so it can be shared between threads.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    /// The home whose daemon may be started, or replaced if it is of another version.
    pub(crate) home: Option<Home>,
    /// Whether the system service is asked first.
    prefers_service: bool,
}

impl Client {
    /// For `$BLITZ_SOCKET`, else the daemon of `$BLITZ_HOME` if that is set, else the system service, else a daemon of
    /// the user's own. The first call starts a daemon if need be.
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let prefers_service = variable("BLITZ_HOME").is_none();
        if let Some(socket) = variable("BLITZ_SOCKET") {
            return Ok(Self::at(socket));
        }
        match Home::from_env() {
            Err(_) if Path::new(SYSTEM_SOCKET).exists() => Ok(Self::at(SYSTEM_SOCKET)),
            home => Ok(Self { prefers_service, ..Self::for_home(home?) }),
        }
    }

    /// For the daemon of one home, which the first call starts if need be.
    pub fn for_home(home: Home) -> Self {
        Self { socket: home.socket(), home: Some(home), prefers_service: false }
    }

    /// For a daemon that something else has started.
    pub fn at(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into(), home: None, prefers_service: false }
    }

    /// `None` if there is no service, or if `$HOME` leads to another `.blitz` than the account's.
    fn ask_service(&self, request: &Request) -> Result<Option<Response>> {
        let usable = || self.home.as_ref().and_then(|home| Home::within(home.0.parent()?));
        let attempt = || {
            let socket = self.prefers_service.then(|| connect(SYSTEM_SOCKET.as_ref()).ok()).flatten()?;
            Some(http::exchange(socket, request, usable().as_ref()))
        };
        // A reset means that nobody has read the request: the service has stopped, or the user's daemon has died.
        let is_reset =
            |error: &io::Error| matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe);
        let mut exchanged = attempt();
        for pause in [1, 10, 100, 1000] {
            if exchanged.as_ref().is_some_and(|answer| answer.as_ref().is_err_and(is_reset)) {
                std::thread::sleep(std::time::Duration::from_millis(pause));
                exchanged = attempt();
            }
        }
        match exchanged.map(checked).transpose() {
            Err(error) if error.code == Code::OtherHome => Ok(None),
            answer => answer,
        }
    }

    /// `None` if no daemon runs.
    fn ask_running(&self, request: &Request) -> Result<Option<Response>> {
        match self.ask_service(request)? {
            None => connect(&self.socket).ok().map(|socket| checked(http::exchange(socket, request, None))).transpose(),
            answer => Ok(answer),
        }
    }

    fn ask(&self, request: &Request) -> Result<Response> {
        self.ask_service(request)?.map_or_else(|| checked(http::exchange(self.connect_or_start()?, request, None)), Ok)
    }

    fn connect_or_start(&self) -> Result<UnixStream> {
        match (connect(&self.socket), &self.home) {
            (Err(error), Some(home)) if error.kind() != io::ErrorKind::PermissionDenied => {
                launch::start(home, || connect(&self.socket)).map_err(|error| {
                    let message = format!("could not start the daemon: {error}");
                    match error.downcast::<Error>() {
                        Ok(reported) if reported.code == Code::Corrupt => reported,
                        Ok(reported) => Code::DaemonUnavailable.error(message, reported.hint),
                        Err(_) => Code::DaemonUnavailable
                            .error(message, format!("Check that {} is yours to write.", home.0.display())),
                    }
                })
            }
            (connected, _) => connected.map_err(|error| {
                let message = format!("could not reach a daemon at {}: {error}", self.socket.display());
                Code::DaemonUnavailable.error(message, "Check BLITZ_SOCKET and BLITZ_HOME.")
            }),
        }
    }

    pub(crate) fn send(&self, request: &Request) -> Result<Response> {
        match self.ask(request) {
            Err(error) if error.code == Code::VersionMismatch && self.home.is_some() => {
                self.stop_if_idle()?;
                self.ask(request)
            }
            answered => answered,
        }
    }

    pub(crate) fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        json(self.send(request)?)
    }

    pub(crate) fn call_running<T: DeserializeOwned>(&self, request: &Request) -> Result<Option<T>> {
        self.ask_running(request)?.map(json).transpose()
    }

    /// `None` if no daemon runs. It starts none, though the system service may.
    pub fn status(&self) -> Result<Option<DaemonStatus>> {
        self.call_running(&get("/v1/daemon"))
    }

    /// Cancels the daemon's runs, and returns when it has gone. False if none was running.
    pub fn stop(&self) -> Result<bool> {
        self.stop_when("")
    }

    /// The same, but fails while a run is under way.
    pub fn stop_if_idle(&self) -> Result<bool> {
        self.stop_when("?if_idle=true")
    }

    fn stop_when(&self, query: &str) -> Result<bool> {
        let Some(response) = self.ask_running(&post(format!("{STOP_ROUTE}{query}"), NOTHING))? else {
            return Ok(false);
        };
        // The socket may be systemd's or the service's, and the pid that the daemon gives may be a container's.
        let listener = getsockopt(response.body.get_ref().get_ref(), PeerCredentials).map_or(0, |peer| peer.pid());
        let is_daemon = |pid: &i32| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"blitzd\n");
        let own = json::<DaemonStatus>(response).ok().map(|status| status.pid as i32).filter(|_| listener > 0);
        let pid = own.map_or(Some(listener), |own| [own, listener].into_iter().find(is_daemon)).and_then(Pid::from_raw);
        if let Some(process) = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) {
            let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
            let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)));
        }
        Ok(true)
    }
}

/// A request carries the caller's variables, so it goes to no other user's socket but root's.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = with_socket_address(path, |address| UnixStream::connect(address))?;
    // In a user namespace root has no uid, but nobody else can have made that path.
    if path == Path::new(SYSTEM_SOCKET)
        || [0, rustix::process::geteuid().as_raw()].contains(&getsockopt(&socket, PeerCredentials)?.uid())
    {
        return Ok(socket);
    }
    Err(io::Error::new(io::ErrorKind::PermissionDenied, "it belongs to another user"))
}

fn checked(exchanged: io::Result<Response>) -> Result<Response> {
    let response = exchanged.map_err(unavailable)?;
    if response.status >= 400 { Err(json::<ErrorBody>(response)?.error) } else { Ok(response) }
}

fn json<T: DeserializeOwned>(mut response: Response) -> Result<T> {
    let mut bytes = Vec::new();
    response.body.read_to_end(&mut bytes).map_err(unavailable)?;
    serde_json::from_slice(&bytes).map_err(|error| unavailable(format_args!("its answer makes no sense ({error})")))
}
