//! `blitzd --system`: accepts every user's connections, and hands each to a daemon that runs as that user.
//!
//! This process is root. It reads nothing from a connection, opens no path of a user's, and executes only itself. It
//! keeps no capability: [`become_user`] is a fresh execution, and has them only until it has become the user.

mod become_user;
mod settings;
mod users;

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use become_user::become_user;
use caps::CapSet;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};
pub use settings::{SYSTEM_SETTINGS, Settings, SystemSettingsStatus};
use users::Users;

use crate::error::{Code, Doing, Error, Result};
use crate::files::Stamp;

const TICK: Duration = Duration::from_secs(1);
/// For a daemon to leave, once it has cancelled its runs.
const GRACE: Duration = Duration::from_secs(15);

/// What the service sends a user's daemon, each with one descriptor. Closing the channel asks the daemon to retire.
#[derive(Serialize, Deserialize)]
pub enum Delivery {
    /// The system's settings, as last found free of mistakes.
    Settings(SystemSettingsStatus),
    Connection,
}

/// Tells systemd, if that has started this process.
pub fn notify(state: NotifyState<'_>) {
    let _ = sd_notify::notify(&[state]);
}

pub fn serve(socket: Option<PathBuf>, passed: Option<UnixListener>) -> Result {
    if !rustix::process::geteuid().is_root() {
        let hint = "Start it with `systemctl start blitzd`, or leave out --system.";
        return Err(Code::InvalidInput.error("the system service must run as root", hint));
    }
    let program = std::env::current_exe().doing("find this program")?;
    let installed = Stamp::at(&program);
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD]);
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = signals.thread_block().and_then(|()| SignalFd::with_flags(&signals, flags)).doing("take signals")?;
    let listener =
        passed.map_or_else(|| listen(socket.as_deref().unwrap_or(blitz_wire::SYSTEM_SOCKET.as_ref())), Ok)?;
    let address = listener.set_nonblocking(true).and_then(|()| listener.local_addr()).doing("use the socket")?;
    // Descriptors on their way to daemons count against it too.
    crate::server::raise_open_files(u64::MAX);
    let metrics_file = address.as_pathname().map(|path| path.with_file_name("metrics.prom"));
    let users = Settings::read().map(|settings| Users::new(settings, metrics_file));
    drop_capabilities()?;
    let mut users = users.inspect_err(|error| {
        let message = format!("the service cannot start: {error}");
        reject_waiting_clients(&listener, &Error { message, ..error.clone() });
    })?;
    tracing::info!(version = blitz_wire::VERSION, socket = ?address.as_pathname().unwrap_or("".as_ref()), "listening");
    notify(NotifyState::Ready);

    let mut last_tick = Instant::now();
    loop {
        let mut watched = [PollFd::new(&listener, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        let _ = poll(&mut watched, Timespec::try_from(TICK).ok().as_ref());
        match listener.accept() {
            Ok((connection, _)) => users.admit(connection),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        match next(&signals) {
            Some(Signal::SIGCHLD) => drop(users.reap()),
            Some(Signal::SIGHUP) if users.reload() && Stamp::at(&program).is_some_and(|now| Some(now) != installed) => {
                return upgrade(&program, &listener);
            }
            Some(Signal::SIGTERM | Signal::SIGINT) => break,
            _ => {}
        }
        if last_tick.elapsed() >= TICK {
            last_tick = Instant::now();
            notify(NotifyState::Watchdog);
            users.keep_house();
        }
    }
    // Under systemd the socket stays, and whoever connects now is served by the next start.
    drop(listener);
    stop(users, &signals);
    Ok(())
}

/// systemd keeps the socket, so whoever waits on it would otherwise wait until the mistake is mended.
pub fn reject_waiting_clients(listener: &UnixListener, error: &Error) {
    let _ = listener.set_nonblocking(true);
    let (began, mut refusals) = (Instant::now(), crate::api::Refusals::default());
    while let Some(left) = TICK.checked_sub(began.elapsed()) {
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], Timespec::try_from(left).ok().as_ref());
        if let Ok((connection, _)) = listener.accept() {
            blitz_sys::close_promptly(refusals.add(connection, error.clone()));
        }
    }
    blitz_sys::close_promptly(refusals);
}

fn next(signals: &SignalFd) -> Option<Signal> {
    Signal::try_from(signals.read_signal().ok()??.ssi_signo as i32).ok()
}

fn listen(socket: &Path) -> Result<UnixListener> {
    let made = socket.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.and_then(|()| crate::server::listen(socket, 0o666)).doing(format_args!("listen on {}", socket.display()))
}

/// Under `no_new_privs` an execution would not get them back, so there they are only put out of effect.
fn drop_capabilities() -> Result {
    let last = if rustix::thread::no_new_privs().unwrap_or(true) { CapSet::Effective } else { CapSet::Permitted };
    [CapSet::Ambient, CapSet::Inheritable, last]
        .into_iter()
        .try_for_each(|set| caps::clear(None, set).map_err(std::io::Error::other))
        .doing("drop capabilities")
}

/// Becomes the new program, with the same socket. The channels close, so each daemon retires when its runs are done.
fn upgrade(program: &Path, listener: &UnixListener) -> Result {
    tracing::info!("executing the new program");
    let mut command = std::process::Command::new(program);
    command.args(std::env::args_os().skip(1)).env("LISTEN_FDS", "1").env("LISTEN_PID", std::process::id().to_string());
    let handed = listener.as_fd().try_clone_to_owned().and_then(|socket| blitz_sys::hand_down(socket, 3));
    handed.and_then(|()| Err(command.exec())).doing("execute the new program")
}

fn stop(mut users: Users, signals: &SignalFd) {
    notify(NotifyState::Stopping);
    let deadline = Instant::now() + users.retire_all() + GRACE;
    tracing::info!("stopping, once the runs have ended");
    while users.reap() && Instant::now() < deadline {
        notify(NotifyState::ExtendTimeoutUsec(GRACE.as_micros() as u32));
        notify(NotifyState::Watchdog);
        let _ = poll(&mut [PollFd::new(signals, PollFlags::IN)], Timespec::try_from(TICK).ok().as_ref());
        next(signals);
    }
    users.close();
}
