//! A plan as an OCI bundle and arguments for `runsc`.
//!
//! gVisor caches what it has seen of the host, so a path cannot be added to its root from outside. The init
//! therefore builds the script's root in a tmpfs, and binds late mounts into it. Only the init holds capabilities,
//! and they mean nothing outside gVisor's own kernel.

use std::path::{Path, PathBuf};

use oci_spec::OciSpecError;
use oci_spec::runtime::{
    Capabilities, Capability, LinuxCapabilitiesBuilder, LinuxNamespaceBuilder, LinuxNamespaceType, Mount, MountBuilder,
    PosixRlimitBuilder, PosixRlimitType, RootBuilder, Spec,
};

use crate::layout::{HOSTNAME, INIT, INIT_ARGUMENT, stage};

/// The tmpfs that becomes the script's root.
pub const SCRIPT_ROOT: &str = "/.root";

/// The flags that only some builds of runsc have, and on which its arguments depend.
pub const OPTIONAL_FLAGS: [&str; 2] = ["overlay2", "directfs"];

const OPEN_FILES: u64 = 65_536;

/// The arguments of `runsc`, with only flags that are among `known`.
pub fn arguments(known: &[String]) -> Vec<String> {
    let has = |flag: &str| known.iter().any(|name| name == flag);
    let mut arguments = vec![format!("--root={}", stage::path(stage::STATE))];
    // Every sandbox is new and sees nothing of a request before it starts, so its caches cannot be stale.
    arguments.extend(["--network=none", "--ignore-cgroups", "--file-access-mounts=exclusive"].map(String::from));
    if has("overlay2") {
        arguments.push("--overlay2=none".into());
    }
    // Without directfs, runsc wants a second user id unless it is told that there is only one.
    if !has("directfs") {
        arguments.push("--rootless".into());
    }
    arguments.extend(["run".into(), format!("--bundle={}", stage::path(stage::BUNDLE)), HOSTNAME.into()]);
    arguments
}

/// The bundle's `config.json`. It starts from empty values, since the library's defaults grant more than is wanted.
pub fn spec() -> Result<Spec, OciSpecError> {
    use Capability::{
        DacOverride, Kill, NetBindService, Setfcap, Setgid, Setpcap, Setuid, SysAdmin, SysChroot, SysPtrace,
    };
    let mut spec: Spec = serde_json::from_value(serde_json::json!({
        "ociVersion": "1.0.2",
        "process": {"user": {"uid": 0, "gid": 0}, "cwd": "/", "args": [INIT, INIT_ARGUMENT], "noNewPrivileges": true},
        "linux": {"rootfsPropagation": "rslave"},
    }))?;
    spec.set_hostname(Some(HOSTNAME.into()));
    spec.set_root(Some(RootBuilder::default().path(stage::path(stage::ROOT)).readonly(true).build()?));
    spec.set_mounts(Some(mounts()?));

    let held = Capabilities::from([
        DacOverride,
        Kill,
        NetBindService,
        Setfcap,
        Setgid,
        Setpcap,
        Setuid,
        SysAdmin,
        SysChroot,
        SysPtrace,
    ]);
    let capabilities = LinuxCapabilitiesBuilder::default()
        .bounding(held.clone())
        .effective(held.clone())
        .permitted(held)
        .inheritable(Capabilities::new())
        .ambient(Capabilities::new())
        .build()?;
    let files = PosixRlimitBuilder::default().typ(PosixRlimitType::RlimitNofile).soft(OPEN_FILES).hard(OPEN_FILES);
    if let Some(process) = spec.process_mut() {
        process.set_capabilities(Some(capabilities));
        process.set_rlimits(Some(vec![files.build()?]));
    }

    use LinuxNamespaceType::{Ipc, Mount, Network, Pid, Uts};
    let namespaces = [Pid, Network, Ipc, Uts, Mount].map(|kind| LinuxNamespaceBuilder::default().typ(kind).build());
    if let Some(linux) = spec.linux_mut() {
        linux.set_namespaces(Some(namespaces.into_iter().collect::<Result<_, _>>()?));
    }
    Ok(spec)
}

fn mounts() -> Result<Vec<Mount>, OciSpecError> {
    let mount = |kind: &str, source: String, destination: PathBuf, options: &[&str]| {
        let options: Vec<String> = options.iter().map(|option| option.to_string()).collect();
        MountBuilder::default().typ(kind).source(source).destination(destination).options(options).build()
    };
    let mut mounts = vec![
        mount("proc", "proc".into(), "/proc".into(), &[])?,
        mount("tmpfs", "tmpfs".into(), SCRIPT_ROOT.into(), &["mode=0555"])?,
    ];
    for (writable, access) in [(false, "ro"), (true, "rw")] {
        let name = stage::late(writable);
        mounts.push(mount("bind", stage::path(name), Path::new("/").join(name), &["rbind", "rslave", access])?);
    }
    Ok(mounts)
}
