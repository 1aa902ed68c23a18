//! Starting a user's daemon when none runs.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use blitz_wire::{EXIT_ALREADY_RUNNING, Error, Home};
use nix::sys::signal::{SigSet, SigmaskHow};

const PATIENCE: Duration = Duration::from_secs(30);
/// The daemon outlives this caller, so it keeps no other variable of the caller's.
const INHERITED: [&str; 4] = ["HOME", "PATH", "RUNSC_PATH", "BLITZ_LOG"];

/// Gives a connection to the home's daemon. Of many clients that race, one starts it and the others wait.
/// If the daemon reports why it cannot start, the returned error wraps that [`Error`].
pub(crate) fn start(home: &Home, connect: impl Fn() -> io::Result<UnixStream>) -> io::Result<UnixStream> {
    home.create()?;
    let turn = File::create(home.start_lock())?;
    turn.lock()?;
    let deadline = Instant::now() + PATIENCE;
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(home.log())?;
    let mut reply_channel = None;
    let mut child: Option<std::process::Child> = None;
    while Instant::now() < deadline {
        if let Ok(socket) = connect() {
            return child.map_or(Ok(()), reap_later).map(|()| socket);
        }
        match child.as_mut().map(|child| child.try_wait()).transpose()? {
            // A daemon that is leaving holds its lock for a moment after its socket has gone.
            None if is_served(home) => {}
            None => {
                let (reader, writer) = UnixStream::pair()?;
                reader.set_nonblocking(true)?;
                reply_channel = Some(reader);
                let mut command = build_command(home)?;
                child =
                    Some(command.arg("--on-demand").stdout(OwnedFd::from(writer)).stderr(log.try_clone()?).spawn()?);
            }
            Some(Some(status)) if status.code() == Some(EXIT_ALREADY_RUNNING.into()) => child = None,
            Some(Some(status)) => {
                let mut reply = Vec::new();
                reply_channel.iter_mut().for_each(|channel| _ = channel.read_to_end(&mut reply));
                return Err(match serde_json::from_slice::<Error>(&reply) {
                    Ok(error) => io::Error::other(error),
                    Err(_) => io::Error::other(format!("blitzd ended with {status}; see {}", home.log().display())),
                });
            }
            Some(None) => {}
        }
        std::thread::sleep(Duration::from_micros(500));
    }
    Err(io::Error::other(
        "a daemon holds this home but does not answer on its socket; if it has another, set BLITZ_SOCKET",
    ))
}

/// The `blitzd` command for `home`, with no arguments yet.
pub(crate) fn build_command(home: &Home) -> io::Result<Command> {
    let mut command = Command::new(program()?);
    command.env_clear().env("BLITZ_HOME", &home.0).stdin(Stdio::null());
    command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    Ok(command)
}

/// Collects the daemon's exit status, should this process outlive it. That thread takes none of the program's signals.
fn reap_later(mut child: std::process::Child) -> io::Result<()> {
    let usual = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = std::thread::Builder::new().spawn(move || child.wait());
    usual.thread_set_mask()?;
    spawned.map(drop)
}

pub(crate) fn is_served(home: &Home) -> bool {
    File::open(home.daemon_lock()).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// Beside this program, or else on PATH but not beneath the current folder, which may be a hostile workspace.
fn program() -> io::Result<PathBuf> {
    let beside = std::env::current_exe()?.with_file_name("blitzd");
    let workspace =
        std::env::current_dir().ok().filter(|cwd| cwd.parent().is_some() && Some(cwd) != std::env::home_dir().as_ref());
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path)
        .filter(|folder| folder.is_absolute())
        .filter_map(|folder| folder.join("blitzd").canonicalize().ok());
    let outside = on_path.filter(|program| !workspace.as_ref().is_some_and(|workspace| program.starts_with(workspace)));
    let found = [beside].into_iter().chain(outside).find(|program| program.is_file());
    found.ok_or_else(|| io::Error::other("blitzd is neither beside this program nor on PATH"))
}
