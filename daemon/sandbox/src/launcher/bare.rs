//! Launching where namespaces are denied. The stage is a folder on disk, and links and moves stand in for mounts.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use blitz_bundles::layout::{INIT_ARGUMENT, OWN, stage};
use blitz_bundles::{Attachment, Entry, Source};
use rustix::process::{Signal, WaitOptions};

use crate::failure::{Result, Step};
use crate::messages::{Attached, Boot, Built, LateMount};
use crate::{Channel, mount_point, privileges};

/// Returns once the daemon has hung up and every process of the sandbox is gone.
pub(super) fn launch(daemon: &Channel, boot: &Boot, init_channel: OwnedFd) -> Result {
    let scratch = lay_out(boot).step("lay out the sandbox's folder")?;
    privileges::drop_capabilities()?;
    // The init's death kills all that it traces, and those then come here to be reaped.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).step("adopt orphans")?;
    let launcher = rustix::process::getpid();
    let Some(init) = blitz_sys::fork().step("fork")? else {
        let tied = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
        if tied.is_ok() && rustix::process::getppid() == Some(launcher) {
            let mut command = Command::new("/proc/self/exe");
            eprintln!(
                "{}",
                command.arg0("blitzd").arg(INIT_ARGUMENT).stdin(init_channel).current_dir(stage::ROOT).exec()
            );
        }
        blitz_sys::exit_now(1)
    };
    drop(init_channel);
    let mut reached = daemon.send(&Result::Ok(Built { renames_folders: false }), &[scratch.as_fd()]);
    while let Ok(attachment) = reached.and_then(|()| daemon.receive::<Attachment>()) {
        reached = daemon.send(&attach(&attachment).step(format_args!("place {}", attachment.target.display())), &[]);
    }
    let _ = rustix::process::kill_process(init, Signal::KILL);
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    Ok(())
}

fn lay_out(boot: &Boot) -> io::Result<File> {
    let root = Path::new(stage::ROOT);
    fs::create_dir(&boot.disk)?;
    std::env::set_current_dir(&boot.disk)?;
    fs::create_dir(root)?;
    fs::create_dir(stage::SCRATCH)?;
    for entry in &boot.plan.entries {
        let target = entry.target();
        match entry {
            Entry::Host { source, .. } if source != target => symlink(source, vacant(target)?)?,
            Entry::Link { to, .. } if target.starts_with(OWN) => symlink(to, vacant(target)?)?,
            Entry::File { text, .. } => fs::write(vacant(target)?, text)?,
            Entry::Private { .. } => drop(mount_point::make(root, target, true, 0o700)?),
            _ => {}
        }
    }
    File::open(stage::SCRATCH)
}

/// The place for `target`, with its parents made and nothing there.
fn vacant(target: &Path) -> io::Result<std::path::PathBuf> {
    let path = mount_point::make(Path::new(stage::ROOT), target, true, 0o755)?;
    fs::remove_dir(&path).map(|()| path)
}

fn attach(Attachment { source, target, writable }: &Attachment) -> io::Result<Attached> {
    let place = || vacant(Path::new(target));
    match source {
        Source::Overlay { .. } => return Ok(Attached::Unsupported("there are no namespaces".into())),
        Source::Copy { path } => fs::rename(path, place()?)?,
        // Node looks for packages above a script's real path, so a link to a skill would not do.
        Source::Stored { path } if !writable => link_tree(Path::new(path), &place()?)?,
        Source::Stored { path } | Source::File { path, .. } => symlink(path, place()?)?,
        Source::Scratch { name } => symlink(std::path::absolute(Path::new(stage::SCRATCH).join(name))?, place()?)?,
    }
    let source = std::path::absolute(mount_point::beneath(Path::new(stage::ROOT), Path::new(target)))?;
    Ok(Attached::Late(LateMount {
        folder: source.is_dir(),
        source: source.into(),
        target: target.clone(),
        writable: *writable,
    }))
}

fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(from)?.is_dir() {
        return fs::hard_link(from, to);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?
        .try_for_each(|entry| entry.and_then(|entry| link_tree(&entry.path(), &to.join(entry.file_name()))))
}
