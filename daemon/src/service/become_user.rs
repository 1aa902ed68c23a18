//! The step from the service to a user's daemon: the host's namespaces, a cgroup, the user's ids, and a home.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;

use blitz_wire::Home;
use nix::sched::{CloneFlags, setns};
use nix::unistd::{Gid, Uid, User, seteuid, setgroups, setresgid, setresuid};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::cgroup::{self, Group};
use crate::error::{Doing, Result};
use crate::server::Inbox;

/// As the kernel gives them for a connection.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    account: Account,
    cgroup: Option<Group>,
    /// Whether a unit may have given the service namespaces of its own.
    under_systemd: bool,
}

impl Order {
    pub fn new(account: &Account, cgroup: Option<Group>) -> Self {
        Self { account: account.clone(), cgroup, under_systemd: std::env::var_os("INVOCATION_ID").is_some() }
    }
}

/// Returns only if a step fails, after telling the clients that wait.
pub fn become_user(order: &str) -> Result {
    let failure = serde_json::from_str(order).doing("read the order").and_then(execute_daemon);
    failure.inspect_err(|error| Inbox::open().iter().for_each(|inbox| inbox.turn_all_away(Vec::new(), error)))
}

fn execute_daemon(Order { account, cgroup, under_systemd }: Order) -> Result {
    let uid = Uid::from_raw(account.uid);
    blitz_sys::reset_signals().and_then(|()| Ok(rustix::process::setsid()?)).doing("leave the service's session")?;
    if under_systemd {
        join_host().doing("join the host's namespaces, for which the unit must allow CAP_SYS_ADMIN")?;
    }
    cgroup.iter().try_for_each(|own| enter(own, account.uid)).doing("enter your cgroup")?;
    let (gid, groups) = (Gid::from_raw(account.gid), Vec::from_iter(account.groups.into_iter().map(Gid::from_raw)));
    setgroups(&groups).and_then(|()| setresgid(gid, gid, gid)).doing("take your groups")?;
    let (name, folder) = User::from_uid(uid).doing("look up your account")?.map(|user| (user.name, user.dir)).unzip();
    let home = find_home(uid, &name.unwrap_or_default(), folder.as_deref()).doing("find your home folder")?;
    setresuid(uid, uid, uid).and_then(|()| nix::sys::prctl::set_no_new_privs()).doing("take your user id")?;
    // Until it is executed again, a process that has changed its ids is closed to its own user.
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("blitzd").arg("--for-service").env("BLITZ_HOME", home.0).envs(folder.map(|folder| ("HOME", folder)));
    Err(command.exec()).doing("execute your daemon")
}

/// Only those that differ, so that a unit without such hardening needs no capability for this.
fn join_host() -> io::Result<()> {
    let kinds = [
        ("mnt", CloneFlags::CLONE_NEWNS),
        ("net", CloneFlags::CLONE_NEWNET),
        ("ipc", CloneFlags::CLONE_NEWIPC),
        ("uts", CloneFlags::CLONE_NEWUTS),
    ];
    let mut wanted = CloneFlags::empty();
    for (name, flag) in kinds {
        wanted
            .set(flag, fs::read_link(format!("/proc/1/ns/{name}"))? != fs::read_link(format!("/proc/self/ns/{name}"))?);
    }
    if wanted.is_empty() { Ok(()) } else { Ok(setns(pidfd_open(Pid::INIT, PidfdFlags::empty())?, wanted)?) }
}

/// The daemon gets a group of its own within the user's, so the user's limits stay out of their reach.
fn enter(users_own: &Group, uid: u32) -> io::Result<()> {
    let is_dead = |group: &std::path::PathBuf| !Path::new("/proc").join(group.file_name().unwrap_or_default()).exists();
    users_own.children().filter(is_dead).for_each(|earlier| cgroup::remove(&earlier));
    let group = users_own.child(&std::process::id().to_string())?;
    group.delegate(uid).and_then(|()| group.enter(std::process::id()))
}

/// The account's folder is looked at with the user's rights alone.
fn find_home(uid: Uid, name: &str, folder: Option<&Path>) -> io::Result<Home> {
    seteuid(uid)?;
    let own = folder.and_then(Home::within);
    seteuid(Uid::from_raw(0))?;
    if let Some(home) = own {
        return Ok(home);
    }
    // Only root can write its parent, so no user can have put a link there.
    let spare = Home::spare(uid.as_raw());
    spare.0.parent().map_or(Ok(()), |parent| DirBuilder::new().recursive(true).mode(0o755).create(parent))?;
    // A uid can pass to another account, which must not get what the earlier one left.
    let label = spare.0.with_extension("name");
    if fs::read_to_string(&label).is_ok_and(|earlier| earlier != name) && spare.0.exists() {
        std::os::unix::fs::lchown(&spare.0, Some(0), Some(0))?;
        fs::set_permissions(&spare.0, fs::Permissions::from_mode(0o700))?;
        fs::rename(&spare.0, spare.0.with_extension(crate::files::new_id()))?;
    }
    crate::files::replace(&label, name.as_bytes(), 0o600)?;
    spare.create().and_then(|()| std::os::unix::fs::lchown(&spare.0, Some(uid.as_raw()), None)).map(|()| spare)
}
