//! User namespaces, and giving up what they grant.

use std::fs::{self, File};
use std::os::fd::OwnedFd;

use blitz_bundles::Ids;
use caps::CapSet;
use nix::sched::{CloneFlags, unshare};
use rustix::process::{WaitOptions, getegid, geteuid, waitpid};

use crate::Channel;
use crate::failure::{NamespaceStep, Result, Step};

pub(crate) const ROOT: Ids = Ids { uid: 0, gid: 0 };

/// Moves into a new user namespace in which this process has the ids `inside`, and every capability.
pub(crate) fn enter_user_namespace(inside: Ids) -> Result {
    let outside = Ids { uid: geteuid().as_raw(), gid: getegid().as_raw() };
    unshare(CloneFlags::CLONE_NEWUSER).namespace_step("create a user namespace")?;
    // Linux wants this before an unprivileged gid_map, and says so there. gVisor has no such file.
    let _ = fs::write("/proc/self/setgroups", "deny");
    write_maps("self", inside, outside)
}

/// Makes a user namespace that maps `inside` to `outside`, without entering it. Only root may.
pub(crate) fn user_namespace(inside: Ids, outside: Ids) -> Result<OwnedFd> {
    let (ours, theirs) = Channel::pair().step("create a socket pair")?;
    let Some(holder) = blitz_sys::fork().step("fork")? else {
        drop(ours);
        let _ = theirs.send(&unshare(CloneFlags::CLONE_NEWUSER).namespace_step("create a user namespace"), &[]);
        let _ = theirs.receive::<()>();
        blitz_sys::exit_now(0)
    };
    drop(theirs);
    let open = || {
        ours.receive::<Result>().step("create a user namespace")??;
        write_maps(&holder.to_string(), inside, outside)?;
        File::open(format!("/proc/{holder}/ns/user")).step("open a user namespace")
    };
    let namespace = open();
    drop(ours);
    let _ = waitpid(Some(holder), WaitOptions::empty());
    namespace.map(OwnedFd::from)
}

fn write_maps(process: &str, inside: Ids, outside: Ids) -> Result {
    for (map, inside, outside) in [("uid_map", inside.uid, outside.uid), ("gid_map", inside.gid, outside.gid)] {
        fs::write(format!("/proc/{process}/{map}"), format!("{inside} {outside} 1\n"))
            .namespace_step("map ids in a user namespace")?;
    }
    Ok(())
}

/// Drops every capability for good: with an empty bounding set, not even uid 0 regains one by `exec`.
pub(crate) fn drop_capabilities() -> Result {
    rustix::thread::set_no_new_privs(true).step("set no_new_privs")?;
    // An ordinary user cannot empty that set, and no_new_privs keeps it from mattering.
    if caps::has_cap(None, CapSet::Effective, caps::Capability::CAP_SETPCAP).unwrap_or(true) {
        // A kernel that does not know a capability cannot grant it.
        let is_held = |capability| caps::has_cap(None, CapSet::Bounding, capability).unwrap_or(false);
        for capability in caps::all() {
            let dropped = caps::drop(None, CapSet::Bounding, capability);
            dropped.or_else(|error| if is_held(capability) { Err(error) } else { Ok(()) }).step("drop capabilities")?;
        }
    }
    caps::clear(None, CapSet::Inheritable).step("drop capabilities")?;
    caps::clear(None, CapSet::Permitted).step("drop capabilities")
}
