//! `blitzd`: runs skill scripts in sandboxes, for one user or, as the system service, for all.

mod api;
mod backup;
mod caller;
mod cgroup;
mod changes;
mod credentials;
mod daemon;
mod doctor;
mod download;
mod durable;
mod egress;
mod envs;
mod error;
mod files;
mod host;
mod jobs;
mod log;
mod metrics;
mod paths;
mod run;
mod sandbox;
mod server;
mod service;
mod sharing;
mod skills;
mod store;
mod versions;
mod view;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::ExitCode;

use blitz_bundles::layout::{INIT_ARGUMENT, LAUNCH_ARGUMENT};
use clap::Parser;

use crate::error::{Code, Doing, Result};

/// Runs skill scripts in sandboxes. `blitz` starts it when needed; started by hand, it stays in the foreground.
///
/// It logs to stderr or to the journal, at the level in BLITZ_LOG (default: info).
#[derive(Parser)]
#[command(name = "blitzd", version)]
struct Arguments {
    /// Serve every user of the machine, each through a daemon of their own. It must run as root
    #[arg(long)]
    system: bool,
    /// Where to listen, unless systemd passes a socket [default: $BLITZ_HOME/daemon.sock, or /run/blitz/blitzd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Only check /etc/blitz/config.toml
    #[arg(long, requires = "system")]
    check: bool,
    /// Leave when long idle, or when the program is upgraded
    #[arg(long, conflicts_with = "system")]
    on_demand: bool,
    /// The service's two steps in starting a user's daemon.
    #[arg(long, hide = true)]
    become_user: Option<String>,
    #[arg(long, hide = true)]
    for_service: bool,
    /// Performs `blitz restore`, given its request as JSON, and prints the result as JSON.
    #[arg(long, hide = true)]
    restore: Option<String>,
}

pub fn main() -> ExitCode {
    // The launcher and the init must stay single-threaded, so the roles branch off before anything else starts.
    match std::env::args_os().nth(1) {
        Some(role) if role == LAUNCH_ARGUMENT => return blitz_sandbox::launcher::main(),
        Some(role) if role == INIT_ARGUMENT => return blitz_sandbox::init::main(),
        Some(role) if role == skills::schema::VALIDATOR_ARGUMENT => return skills::schema::run_validator_process(),
        _ => {}
    }
    let inherited = blitz_sys::close_inherited(sd_notify::listen_fds().ok().and_then(|mut passed| passed.next()));
    let arguments = Arguments::parse();
    log::start();
    let has_client = arguments.on_demand || arguments.restore.is_some();
    let reply_channel = has_client.then(take_stdout).and_then(io::Result::ok);
    let start = |arguments, passed| start(arguments, passed, reply_channel.as_ref());
    match inherited.doing("close inherited descriptors").and_then(|socket| start(arguments, socket.map(Into::into))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The log may be on a full disk.
            let _ = writeln!(io::stderr(), "blitzd: {}. {}", error.message, error.hint);
            send_reply(reply_channel.as_ref(), &error);
            if error.code == Code::Conflict { blitz_wire::EXIT_ALREADY_RUNNING.into() } else { ExitCode::FAILURE }
        }
    }
}

/// Returns stdout, on which the client that started this process waits for a result, and keeps it from subprocesses.
fn take_stdout() -> io::Result<File> {
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    Ok(stdout.into())
}

fn send_reply(channel: Option<&File>, reply: &impl serde::Serialize) {
    if let Some((mut channel, bytes)) = channel.zip(serde_json::to_vec(reply).ok()) {
        let _ = channel.write_all(&bytes);
    }
}

fn start(arguments: Arguments, passed: Option<UnixListener>, reply_channel: Option<&File>) -> Result {
    // Executed through /proc/self/exe, it would be listed as `exe`.
    let _ = rustix::thread::set_name(c"blitzd");
    match arguments {
        Arguments { check: true, .. } => service::Settings::read().map(drop),
        Arguments { system: true, socket, .. } => service::serve(socket, passed),
        Arguments { become_user: Some(order), .. } => service::become_user(&order),
        Arguments { for_service: true, .. } => server::serve_for_service(),
        Arguments { restore: Some(request), .. } => {
            let request = serde_json::from_str(&request).doing("parse the restore request")?;
            backup::restore(&request).map(|restored| send_reply(reply_channel, &restored))
        }
        Arguments { socket, on_demand, .. } => server::serve(socket, passed, on_demand),
    }
}
