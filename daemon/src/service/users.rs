//! The users' daemons: who is served, by which, and in what cgroup.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use blitz_sandbox::Channel;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::process::WaitOptions;

use super::become_user::{Account, Order};
use super::{Delivery, SYSTEM_SETTINGS, Settings, SystemSettingsStatus};
use crate::api::Refusals;
use crate::cgroup::Group;
use crate::error::{Code, Doing, Error, Result};
use crate::files::Stamp;
use crate::log;
use crate::metrics::Figures;

/// A user has more than one only while a daemon takes over from one with other groups.
const MAX_DAEMONS_PER_USER: usize = 4;
/// The bytes and tasks that a daemon may take beyond the totals of its runs.
const DAEMON_ROOM: (u64, u32) = (256 << 20, 1024);

struct Child {
    account: Account,
    /// `None` once it takes no more.
    channel: Option<Channel>,
    /// The daemon's end. Whoever else has come to hold it, what is left on it goes when the daemon does.
    far_end: Channel,
    has_settings: bool,
    /// Sent with the settings.
    status: SystemSettingsStatus,
    /// Where it keeps its metrics.
    figures: File,
}

pub(super) struct Users {
    settings: Settings,
    /// Of the file when it was last read, whether that went well or not.
    stamp: Option<Stamp>,
    /// Set while the file has a mistake.
    load_error: Option<String>,
    children: HashMap<u32, Child>,
    /// Holds one group for each user. They all have the same weight, so the kernel shares the processors evenly.
    cgroup: io::Result<Group>,
    refusals: Refusals,
    metrics_file: Option<PathBuf>,
    /// Of the daemons that have gone.
    past: BTreeMap<u32, Figures>,
    published: Option<BTreeMap<u32, Figures>>,
}

impl Users {
    pub fn new(settings: Settings, metrics_file: Option<PathBuf>) -> Self {
        let cgroup = match settings.policy.daemon.cgroups {
            true => Group::own().and_then(|own| own.branch("blitz-users")),
            false => Err(io::Error::other("`cgroups` under [daemon] is false")),
        };
        if let Err(why) = &cgroup {
            tracing::warn!(%why, "without a cgroup, users have no share or cap");
        }
        let (stamp, load_error, children, refusals, past) = Default::default();
        Self { settings, stamp, load_error, children, cgroup, refusals, metrics_file, past, published: None }
    }

    /// Never waits for a user or their daemon.
    pub fn admit(&mut self, connection: UnixStream) {
        self.follow_settings();
        match self.identify(&connection).and_then(|account| self.hand_on(account, connection.as_fd())) {
            Ok(()) => blitz_sys::close_promptly(connection),
            Err(error) => blitz_sys::close_promptly(self.refusals.add(connection, error)),
        }
    }

    fn identify(&self, connection: &UnixStream) -> Result<Account> {
        let peer = getsockopt(connection, PeerCredentials).doing("tell who is calling")?;
        let groups = blitz_sys::peer_groups(connection.as_fd()).doing("tell who is calling")?;
        let is_member = |gid| peer.uid() == 0 || peer.gid() == gid || groups.contains(&gid);
        if !self.settings.group.is_none_or(is_member) {
            let name = self.settings.policy.service.group.as_deref().unwrap_or_default();
            let hint = "Ask to be added to it, and log in again.";
            return Err(Code::PolicyDenied.error(format!("the service is for the group `{name}`"), hint));
        }
        Ok(Account { uid: peer.uid(), gid: peer.gid(), groups })
    }

    fn hand_on(&mut self, account: Account, connection: BorrowedFd<'_>) -> Result {
        let serves = |child: &&mut Child| child.account == account && child.channel.is_some();
        let known = self.children.values_mut().find(serves).map(|child| child.deliver(&self.settings, connection));
        let delivered = match known {
            Some(delivered) if delivered.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::WouldBlock) => {
                delivered
            }
            _ => {
                let (pid, child) = self.start(account)?;
                self.children.entry(pid).or_insert(child).deliver(&self.settings, connection)
            }
        };
        delivered
            .map_err(|_| Code::Busy.error("your daemon is not taking connections", "Try again with fewer at once."))
    }

    fn start(&mut self, account: Account) -> Result<(u32, Child)> {
        self.reap();
        if self.children.values().filter(|child| child.account.uid == account.uid).count() >= MAX_DAEMONS_PER_USER {
            return Err(
                Code::Busy.error("your earlier daemons have not left yet", "Try again when their runs have ended.")
            );
        }
        if is_subordinate(&std::fs::read_to_string("/etc/subuid").unwrap_or_default(), account.uid) {
            let message = format!("uid {} is a subordinate id, and no account", account.uid);
            return Err(
                Code::PolicyDenied.error(message, "Call as yourself, or set BLITZ_HOME for a daemon of your own.")
            );
        }
        let cgroup = self.create_user_cgroup(account.uid).doing("make your cgroup")?;
        let status = self.apply_totals(account.uid);
        log_unenforceable_totals(account.uid, &status);
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            ours.shutdown(std::net::Shutdown::Read)?;
            rustix::net::sockopt::set_socket_send_buffer_size(&ours, 400 << 10)?;
            let figures =
                File::from(rustix::fs::memfd_create("metrics", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
            figures.set_len(Figures::BYTES as u64)?;
            rustix::fs::fcntl_add_seals(&figures, SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
            let mut command = Command::new("/proc/self/exe");
            command.arg0("blitzd").arg("--become-user").arg(serde_json::to_string(&Order::new(&account, cgroup))?);
            command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "BLITZ_LOG"));
            command.envs(log::is_for_journal().then_some((log::JOURNAL_VARIABLE, log::ALWAYS)));
            let child = command
                .stdin(OwnedFd::from(theirs.try_clone()?))
                .stdout(figures.try_clone()?)
                .stderr(Stdio::null())
                .spawn()?;
            let channel = Some(OwnedFd::from(ours).into());
            io::Result::Ok((
                child.id(),
                Child { account, channel, far_end: OwnedFd::from(theirs).into(), has_settings: false, status, figures },
            ))
        };
        spawn().doing("start your daemon")
    }

    /// A user's group, which stays root's. `None` if the service has no cgroup.
    fn create_user_cgroup(&self, uid: u32) -> io::Result<Option<Group>> {
        self.cgroup.as_ref().ok().map(|all| all.branch(&uid.to_string())).transpose()
    }

    /// Writes the totals to a user's cgroup, and returns what their daemon must report.
    fn apply_totals(&self, uid: u32) -> SystemSettingsStatus {
        let set_totals = |group: Group| group.set_totals(&self.settings.policy.daemon, DAEMON_ROOM);
        let unenforceable_totals = match &self.cgroup {
            Err(why) => self.settings.sets_totals.then(|| {
                let hint =
                    "Ask the administrator to remove them, or to restart the service from its unit with cgroups on.";
                make_totals_error(format_args!("the service has no cgroup ({why})"), hint)
            }),
            Ok(_) => self.create_user_cgroup(uid).and_then(|group| group.map_or(Ok(()), set_totals)).err().map(|why| {
                let hint = "End your other runs if they exceed a total, or ask the administrator to change it.";
                make_totals_error(why, hint)
            }),
        };
        SystemSettingsStatus { unenforceable_totals, load_error: self.load_error.clone() }
    }

    /// Applies the totals again for each daemon that `filter` selects.
    fn refresh_statuses(&mut self, filter: impl Fn(&Child) -> bool) {
        let selected = self.children.iter().filter(|(_, child)| filter(child));
        let statuses = Vec::from_iter(selected.map(|(pid, child)| (*pid, self.apply_totals(child.account.uid))));
        for (pid, status) in statuses {
            if let Some(child) = self.children.get_mut(&pid).filter(|child| child.status != status) {
                log_unenforceable_totals(child.account.uid, &status);
                (child.status, child.has_settings) = (status, false);
            }
        }
    }

    /// Collects the daemons that have ended, and says whether any is left. That includes those from before an upgrade.
    pub fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                outcome => return outcome.is_ok(),
            };
            if let Some(child) = self.children.remove(&(pid.as_raw_pid() as u32)) {
                let past = self.past.entry(child.account.uid).or_default();
                *past = past.plus(child.figures().without_gauges());
                child.drain();
                if status.exit_status() != Some(0) {
                    let (code, signal) = (status.exit_status(), status.terminating_signal());
                    tracing::warn!(uid = child.account.uid, code, signal, "a user's daemon failed");
                }
            }
        }
    }

    fn follow_settings(&mut self) {
        if Stamp::at(SYSTEM_SETTINGS) != self.stamp {
            self.reload();
        }
    }

    /// Says whether the file is now in force. One with a mistake in it changes nothing.
    pub fn reload(&mut self) -> bool {
        self.stamp = Stamp::at(SYSTEM_SETTINGS);
        match Settings::read() {
            Ok(new) => (self.settings, self.load_error) = (new, None),
            Err(error) => {
                tracing::error!(error = ?error.message, "the earlier settings stay in force");
                // The message may quote the file, which users need not be able to read.
                self.load_error = Some(format!(
                    "{SYSTEM_SETTINGS} has a mistake, so its earlier content applies; `blitzd --system --check` shows it"
                ));
            }
        }
        self.children.values_mut().for_each(|child| child.has_settings = false);
        self.refresh_statuses(|_| true);
        self.load_error.is_none()
    }

    pub fn keep_house(&mut self) {
        blitz_sys::close_promptly(self.refusals.expired());
        self.follow_settings();
        // cgroup v1 refuses a memory limit below the current usage, which may have dropped since.
        self.refresh_statuses(|child| child.status.unenforceable_totals.is_some());
        self.children.values_mut().for_each(|child| _ = child.update(&self.settings));
        let mut figures = self.past.clone();
        for child in self.children.values() {
            let sum = figures.entry(child.account.uid).or_default();
            *sum = sum.plus(child.figures());
        }
        if let Some(file) = self.metrics_file.as_ref().filter(|_| self.published.as_ref() != Some(&figures)) {
            let users = Vec::from_iter(figures.iter().map(|(uid, figures)| (*uid, *figures)));
            self.published = Some(figures);
            if let Err(error) = crate::files::replace(file, crate::metrics::text(&users).as_bytes(), 0o644) {
                tracing::warn!(%error, "could not write the metrics");
            }
        }
    }

    /// Gives the time that their runs have.
    pub fn retire_all(&mut self) -> Duration {
        blitz_sys::close_promptly(std::mem::take(&mut self.refusals));
        self.children.values_mut().for_each(|child| child.channel = None);
        Duration::from_secs(self.settings.policy.service.stop_seconds.into())
    }

    pub fn close(self) {
        self.cgroup.iter().for_each(Group::remove);
        self.metrics_file.iter().for_each(|file| _ = std::fs::remove_file(file));
    }
}

impl Child {
    fn deliver(&mut self, settings: &Settings, connection: BorrowedFd<'_>) -> io::Result<()> {
        self.update(settings).and_then(|()| self.send(Delivery::Connection, connection))
    }

    fn update(&mut self, settings: &Settings) -> io::Result<()> {
        if !self.has_settings {
            self.send(Delivery::Settings(self.status.clone()), settings.sealed.as_fd())?;
            self.has_settings = true;
        }
        Ok(())
    }

    fn send(&mut self, delivery: Delivery, fd: BorrowedFd<'_>) -> io::Result<()> {
        let sent = self.channel.as_ref().ok_or(ErrorKind::BrokenPipe)?.send(&delivery, &[fd]);
        self.channel.take_if(|_| sent.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock));
        sent
    }

    /// Descriptors in flight count against this process. Their clients find the connection reset, and try again.
    fn drain(&self) {
        let _ = rustix::net::shutdown(&self.far_end, rustix::net::Shutdown::Read);
        while let Ok(left) = self.far_end.receive_with_fds::<Delivery>() {
            blitz_sys::close_promptly(left);
        }
    }

    fn figures(&self) -> Figures {
        let mut bytes = [0; Figures::BYTES];
        let _ = self.figures.read_exact_at(&mut bytes, 0);
        Figures::from_bytes(&bytes)
    }
}

fn make_totals_error(cause: impl std::fmt::Display, hint: &str) -> Error {
    Code::Unsupported.error(format!("the totals in {SYSTEM_SETTINGS} cannot be enforced: {cause}"), hint)
}

fn log_unenforceable_totals(uid: u32, status: &SystemSettingsStatus) {
    if let Some(error) = &status.unenforceable_totals {
        tracing::error!(uid, error = ?error.message, "this user's runs are refused");
    }
}

/// One user can act as thousands of these, and would get a share for each.
fn is_subordinate(table: &str, uid: u32) -> bool {
    table.lines().any(|line| match Vec::from_iter(line.split(':').skip(1).map(|field| field.trim().parse::<u64>()))[..]
    {
        [Ok(first), Ok(count)] => (first..first.saturating_add(count)).contains(&uid.into()),
        _ => false,
    })
}
