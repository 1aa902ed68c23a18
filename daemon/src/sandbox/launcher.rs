//! Booting a sandbox.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use blitz_bundles::Plan;
use blitz_bundles::layout::LAUNCH_ARGUMENT;
use blitz_policy::settings::Daemon as Settings;
use blitz_sandbox::Channel;
use blitz_sandbox::messages::{Boot, Built, Imaging, Prepared};
use rustix::fs::{MemfdFlags, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use super::Blueprint;
use super::cgroup::Cgroups;
use super::handle::{Process, Sandbox, name};
use super::images::Image;
use super::preload::SourceFiles;
use super::startup_hooks::StartupHooks;
use crate::error::{Doing, Result};
use crate::files::{Doomed, Root, Stamp, Time};
use crate::paths::Paths;

/// For each step of booting and attaching. Some runsc platforms hang where they do not work.
const DEADLINE: Duration = Duration::from_secs(30);

/// Starts sandboxes.
pub struct Launcher {
    /// This very program, under a name that an upgrade does not replace.
    pub program: PathBuf,
    stage: PathBuf,
    temporary: PathBuf,
    /// Or why there are none.
    pub cgroups: io::Result<Cgroups>,
    pub(super) startup_hooks: StartupHooks,
}

impl Launcher {
    pub fn new(paths: &Paths, use_cgroups: bool) -> Result<Self> {
        let (own, program) = (Path::new("/proc/self/exe"), paths.cache.join("blitzd"));
        let stage = paths.temporary.join("stage");
        let keep = || {
            let _ = fs::remove_file(&program);
            let found = fs::metadata(own)?;
            let can_link = found.mode() & 0o005 == 0o005;
            let link = || {
                rustix::fs::linkat(rustix::fs::CWD, own, rustix::fs::CWD, &program, rustix::fs::AtFlags::SYMLINK_FOLLOW)
            };
            if !can_link || link().is_err() {
                fs::copy(own, &program)?;
                fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
            }
            fs::create_dir(&stage)
        };
        keep().doing("keep a copy of blitzd")?;
        let cgroups =
            if use_cgroups { Cgroups::open() } else { Err(io::Error::other("`cgroups` under [daemon] is false")) };
        Ok(Self { program, stage, temporary: paths.temporary.clone(), cgroups, startup_hooks: StartupHooks::default() })
    }

    pub fn set_totals(&self, settings: &Settings) -> Result {
        self.cgroups.iter().try_for_each(|cgroups| cgroups.set_totals(settings)).doing("set the daemon's limits")
    }

    /// Differs between builds.
    pub fn build(&self) -> Option<(u64, i64)> {
        let modified = fs::metadata("/proc/self/exe").ok()?.mtime();
        Some((Stamp::at(&self.program)?.size, modified))
    }

    /// Returns once the sandbox is ready for a job.
    pub fn boot(&self, blueprint: &Arc<Blueprint>) -> Result<Sandbox> {
        self.boot_ahead(blueprint, 0, None)
    }

    /// With only the first `imports` of its import statements, which are those in the image if there is one.
    pub(super) fn boot_ahead(
        &self,
        blueprint: &Arc<Blueprint>,
        imports: usize,
        image: Option<(Imaging, &File)>,
    ) -> Result<Sandbox> {
        let (began, mut plan) = (Instant::now(), blueprint.plan.clone());
        plan.waiting.iter_mut().for_each(|argv| argv.truncate(argv.len() - (plan.ahead - imports)));
        plan.ahead = imports;
        match self.boot_plan(blueprint, &plan, image) {
            // On a busy machine gVisor stalls now and then as it starts. Nothing of a request has reached it yet.
            Err(stalled) if began.elapsed() >= DEADLINE => {
                tracing::warn!(error = ?stalled.message, "booting another sandbox");
                self.boot_plan(blueprint, &plan, None)
            }
            booted => booted,
        }
    }

    /// An image of the interpreter after those imports, open only for reading. It has no name, so it goes when closed.
    pub(super) fn capture(&self, blueprint: &Arc<Blueprint>, imports: usize) -> Option<Image> {
        let file = tempfile::tempfile_in(&self.temporary).ok()?;
        let sandbox = self.boot_ahead(blueprint, imports, Some((Imaging::Capture, &file))).ok()?;
        let file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok().filter(|_| sandbox.imaged)?;
        Some(Image { file, source_files: sandbox.source_files.clone() })
    }

    fn boot_plan(&self, blueprint: &Arc<Blueprint>, plan: &Plan, image: Option<(Imaging, &File)>) -> Result<Sandbox> {
        let booted_at = Time::coarse();
        let (control, launcher_end) = Channel::pair().doing("create a socket pair")?;
        let (init, init_end) = Channel::pair().doing("create a socket pair")?;
        let log = File::from(rustix::fs::memfd_create("sandbox", MemfdFlags::CLOEXEC).doing("create a log")?);
        let spawn = || {
            control.set_timeout(DEADLINE)?;
            // Packages without cached bytecode are compiled as they are preloaded.
            init.set_timeout(if plan.ahead > 0 { DEADLINE * 4 } else { DEADLINE })?;
            let mut command = Command::new(&self.program);
            command.arg0("blitzd").arg(LAUNCH_ARGUMENT).env_clear().process_group(0);
            command.stdin(OwnedFd::from(launcher_end)).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()
        };
        let child = spawn().doing("start a launcher")?;
        let disk = Doomed(self.temporary.join(crate::files::new_id()));
        let boot = Boot { plan: plan.clone(), stage: self.stage.clone().into(), disk: disk.0.clone().into() };
        let mut process = Process { child, control, log, backend: name(&plan.backend), cgroup: None, disk };
        let enclosed = self.cgroups.as_ref().ok().map(|cgroups| cgroups.enclose(process.child.id(), plan));
        process.cgroup = enclosed.transpose().doing("make a cgroup for the sandbox")?;

        let pipe = |ours_reads: bool| -> io::Result<(OwnedFd, OwnedFd)> {
            let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
            let (ours, theirs) = if ours_reads { (read, write) } else { (write, read) };
            rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK)?;
            // The script may have another uid, and must be able to open it again as /dev/stdout. No path leads to it.
            rustix::fs::fchmod(&theirs, rustix::fs::Mode::from_raw_mode(0o666))?;
            Ok((ours, theirs))
        };
        let [stdin, stdout, stderr] = [false, true, true].map(|ours_reads| pipe(ours_reads).doing("create a pipe"));
        let (stdin, stdout, stderr) = (stdin?, stdout?, stderr?);

        let sent = process.control.send(&boot, &[init_end.as_fd()]);
        drop(init_end);
        let (built, mut fds) =
            sent.and_then(|()| process.control.receive_with_fds()).map_err(|error| process.lost(error))?;
        let Built { renames_folders } = process.check(Ok(built))?;
        let scratch = Root::from_fd(fds.pop().ok_or(io::ErrorKind::InvalidData).doing("receive the scratch folder")?);
        let (imaging, image) = image.map(|(imaging, file)| (imaging, file.as_fd())).unzip();
        let fds = Vec::from_iter([stdin.1.as_fd(), stdout.1.as_fd(), stderr.1.as_fd()].into_iter().chain(image));
        let Prepared { imported, imaged, source_files } =
            process.check(init.send(&(plan, imaging), &fds).and_then(|()| init.receive()))?;
        if let Some(Err(reason)) = &imaged {
            tracing::info!(reason, "no image of the interpreter");
        }
        Ok(Sandbox {
            blueprint: blueprint.clone(),
            scratch_in_memory: !process.disk.0.exists(),
            imported,
            source_files: Arc::new(SourceFiles::new(source_files.into_iter().map(PathBuf::from), booted_at)),
            imaged: imaged == Some(Ok(())),
            scratch: scratch.owned_by(plan.stand_in),
            renames_folders,
            prepared_masks: None,
            stdin: Some(stdin.0),
            outputs: [stdout.0, stderr.0],
            late: Vec::new(),
            init,
            process,
        })
    }
}
