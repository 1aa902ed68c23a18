//! The start and end of one user's daemon, however it was started. One lock admits one daemon to a home.

mod connections;
mod inbox;
mod takeover;

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_wire::{Home, with_socket_address};
use connections::Sources;
pub use inbox::Inbox;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

use crate::caller::Policies;
use crate::daemon::{Daemon, Origin};
use crate::error::{Code, Doing, Result};
use crate::files::Root;
use crate::service::reject_waiting_clients;

const OPEN_FILES: u64 = 65_536;

/// `passed` is a socket from systemd.
pub fn serve(socket: Option<PathBuf>, passed: Option<UnixListener>, on_demand: bool) -> Result {
    if on_demand {
        // Leaves the terminal of the client that started it.
        let _ = rustix::process::setsid();
    }
    let home = Home::from_env()?;
    let named = passed.as_ref().and_then(|listener| Some(listener.local_addr().ok()?.as_pathname()?.into())).or(socket);
    let socket = named.map_or(Ok(home.socket()), std::path::absolute).doing("resolve the socket's path")?;
    let lock = prepare(&home)?;
    if lock.try_lock().is_err() {
        return Err(Code::Conflict
            .error(format!("a daemon already serves {}", home.0.display()), "`blitz daemon stop` ends it."));
    }
    let origin = match std::env::var_os("NOTIFY_SOCKET") {
        _ if on_demand => Origin::Client,
        None if passed.is_none() => Origin::Hand,
        _ => Origin::Unit,
    };
    let daemon = Daemon::open(&home, socket.clone(), origin, Policies::default())
        .inspect_err(|error| passed.iter().for_each(|listener| reject_waiting_clients(listener, error)))?;
    let owns_socket = passed.is_none();
    let listener =
        passed.map_or_else(|| listen(&socket, 0o600), Ok).doing(format_args!("listen on {}", socket.display()))?;
    run(&daemon, Sources { listener: Some(listener), owns_socket, inbox: None, waiting: Vec::new() }, lock)
}

/// Serves what the system service hands over, and the home's own socket.
pub fn serve_for_service() -> Result {
    let inbox = Inbox::open().doing("open the service's channel")?;
    let mut waiting = Vec::new();
    let mut open = || {
        let home = Home::from_env()?;
        let lock = prepare(&home)?;
        let log = File::options().append(true).create(true).mode(0o600).open(home.log());
        log.and_then(|log| Ok(rustix::stdio::dup2_stderr(log)?)).doing("open the log")?;
        let policies = Policies::default();
        if !takeover::await_lock(&home, &lock, &inbox, &policies, &mut waiting)? {
            return Ok(None);
        }
        Result::Ok(Some((Daemon::open(&home, home.socket(), Origin::Service, policies)?, lock)))
    };
    let opened = open().inspect_err(|error| inbox.turn_all_away(std::mem::take(&mut waiting), error));
    let Some((daemon, lock)) = opened? else { return Ok(()) };
    let listener =
        listen(&daemon.socket, 0o600).inspect_err(|error| tracing::warn!(%error, "no socket in the home")).ok();
    run(&daemon, Sources { owns_socket: listener.is_some(), listener, inbox: Some(inbox), waiting }, lock)
}

/// Readies the process and the home, and opens its lock.
pub fn prepare(home: &Home) -> Result<File> {
    home.create().doing(format_args!("make {}", home.0.display()))?;
    if fs::metadata(&home.0).doing("look at $BLITZ_HOME")?.uid() != rustix::process::geteuid().as_raw() {
        return Err(Code::InvalidSettings.error(
            format!("{} belongs to another user", home.0.display()),
            "Set BLITZ_HOME to a folder of your own.",
        ));
    }
    std::env::set_current_dir("/").doing("leave the current folder")?;
    raise_open_files(OPEN_FILES);
    umask(Mode::from_raw_mode(Root::UMASK));
    File::create(home.daemon_lock()).doing("open the daemon's lock")
}

pub fn raise_open_files(wanted: u64) {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = Some(maximum.map_or(wanted, |most| most.min(wanted)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

pub fn listen(socket: &Path, mode: u32) -> std::io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(socket).is_ok_and(|found| found.file_type().is_socket());
    if is_socket && with_socket_address(socket, |address| UnixStream::connect(address)).is_err() {
        fs::remove_file(socket)?;
    }
    let usual = umask(Mode::from_raw_mode(!mode & 0o777));
    let listener = with_socket_address(socket, |address| UnixListener::bind(address));
    umask(usual);
    listener
}

fn run(daemon: &Arc<Daemon>, sources: Sources, lock: File) -> Result {
    daemon.start_threads();
    tracing::info!(version = blitz_wire::VERSION, socket = ?daemon.socket, "listening");
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(4096).build().doing("start")?;
    let served = runtime.block_on(connections::serve(daemon, sources)).doing("accept connections");
    daemon.pool.close();
    daemon.launcher.cgroups.iter().for_each(|cgroups| cgroups.close());
    runtime.shutdown_background();
    daemon.store.close();
    tracing::info!("leaving");
    // The lock goes with the process, and so after all else.
    std::mem::forget(lock);
    served
}
