//! The same command under other sandboxes, each set up as plainly as it allows.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::Result;
use crate::rig::Rig;

type Peer = fn(&Rig, &Path, &[&OsStr]) -> Result<Command>;

/// Those that are timed where they are on PATH, each with the backend of ours that works as it does.
pub const OTHERS: [(&str, &str, Peer); 2] = [("`srt`", "bubblewrap", srt), ("sandlock", "landlock", sandlock)];

fn srt(rig: &Rig, cwd: &Path, argv: &[&OsStr]) -> Result<Command> {
    let files = json!({"denyRead": [], "allowWrite": [], "denyWrite": []});
    let settings = json!({"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": files});
    let mut command = rig.command("srt", cwd);
    command.arg("--settings").arg(rig.write("srt.json", settings.to_string())?).args(argv);
    Ok(command)
}

/// Its PyPI package has no command for this, so the time includes the Python that calls it.
fn sandlock(rig: &Rig, cwd: &Path, argv: &[&OsStr]) -> Result<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folder =
        std::env::split_paths(&path).find(|folder| folder.join("sandlock-mcp").exists()).ok_or("no sandlock")?;
    let code = "import sys, sandlock; print(sandlock.Sandbox(fs_readable=['/']).run(sys.argv[1:]).stdout)";
    let mut command = rig.command(folder.join("python3"), cwd);
    command.args(["-c", code]).args(argv);
    Ok(command)
}

/// The peer that isolates as this backend does.
pub fn alike(rig: &Rig, backend: &str, cwd: &Path, argv: &[&OsStr]) -> Result<Command> {
    if backend == "gvisor" { runsc(rig, cwd, argv, "none") } else { Ok(bwrap(rig, cwd, argv, &[])) }
}

pub fn name_alike(backend: &str) -> &'static str {
    if backend == "gvisor" { "`runsc run`" } else { "`bwrap`" }
}

pub fn bare(rig: &Rig, cwd: &Path, argv: &[&OsStr]) -> Command {
    let mut command = rig.command(argv[0], cwd);
    command.args(&argv[1..]);
    command
}

pub fn bwrap(rig: &Rig, cwd: &Path, argv: &[&OsStr], options: &[&str]) -> Command {
    let mut command = rig.command("bwrap", cwd);
    command
        .args(["--ro-bind", "/", "/", "--unshare-all", "--proc", "/proc", "--dev", "/dev"])
        .args(options)
        .arg("--")
        .args(argv);
    command
}

/// With no cgroups, which only makes it quicker. The bundle is written ahead.
pub fn runsc(rig: &Rig, cwd: &Path, argv: &[&OsStr], network: &str) -> Result<Command> {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let name = format!("peer-{}", NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    let own = rig.path("");
    let interpreter = rig.python.ancestors().nth(2).filter(|prefix| !prefix.starts_with("/usr"));
    let shown =
        ["/usr", "/bin", "/lib", "/lib64", "/etc"].map(Path::new).into_iter().chain([own.as_path()]).chain(interpreter);
    let bind = |path: &Path| json!({"type": "bind", "source": path, "destination": path, "options": ["rbind", "ro"]});
    let kinds = ["pid", "ipc", "uts", "mount"].into_iter().chain((network != "host").then_some("network"));
    let namespaces = Vec::from_iter(kinds.map(|kind| json!({"type": kind})));
    let spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": true},
        "process": {"user": {"uid": 0, "gid": 0}, "cwd": cwd, "env": ["PATH=/usr/bin:/bin", "LANG=C.UTF-8"], "args": Vec::from_iter(argv.iter().map(|word| word.to_string_lossy()))},
        "mounts": Vec::from_iter(shown.filter(|path| path.exists()).map(bind)),
        "linux": {"namespaces": namespaces},
    });
    rig.write(format!("{name}/config.json"), spec.to_string())?;
    std::fs::create_dir_all(rig.path(format!("{name}/root")))?;
    let mut command = rig.command(std::env::var_os("RUNSC_PATH").unwrap_or("runsc".into()), &rig.path(&name));
    if std::os::unix::fs::MetadataExt::uid(&own.metadata()?) != 0 {
        command.arg("--rootless");
    }
    command.arg("--root").arg(rig.path("runsc-state")).args(["--network", network, "--ignore-cgroups", "run", &name]);
    Ok(command)
}
