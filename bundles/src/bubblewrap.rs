//! A plan as arguments for `bwrap`.

use std::ffi::OsString;
use std::path::Path;

use crate::Plan;
use crate::layout::{HOSTNAME, INIT, INIT_ARGUMENT, stage};

/// The network that it shares is the launcher's empty one. The root is bound as a whole, so that what the launcher mounts in it later propagates into the sandbox.
pub fn arguments(plan: &Plan) -> Vec<OsString> {
    let root = stage::path(stage::ROOT);
    let (uid, gid) = (plan.user.uid.to_string(), plan.user.gid.to_string());
    let mut arguments: Vec<OsString> = [
        &["--unshare-all", "--share-net", "--unshare-user", "--die-with-parent", "--new-session", "--as-pid-1"][..],
        &["--cap-drop", "ALL", "--uid", &uid, "--gid", &gid, "--hostname", HOSTNAME],
        &["--bind", &root, "/", "--proc", "/proc", "--dev", "/dev"],
    ]
    .concat()
    .into_iter()
    .map(OsString::from)
    .collect();
    // bwrap's own /dev covers the private folders there.
    for folder in plan.private_folders().filter(|folder| folder.starts_with("/dev")) {
        let source = Path::new(&root).join(folder.strip_prefix("/").unwrap_or(folder));
        arguments.extend(["--bind".into(), source.into(), folder.into()]);
    }
    let rest = ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "--", INIT, INIT_ARGUMENT];
    arguments.extend(rest.map(OsString::from));
    arguments
}
