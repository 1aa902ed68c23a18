//! All that one user's daemon holds, and its upkeep.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use blitz_policy::settings::Daemon as Settings;
use blitz_wire::Home;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::caller::Policies;
use crate::changes::Holder;
use crate::egress::Certificates;
use crate::envs::Envs;
use crate::error::{Doing, Result};
use crate::files::{Notices, Root};
use crate::host::{Host, Interpreters};
use crate::jobs::Unpacked;
use crate::metrics::Metrics;
use crate::paths::Paths;
use crate::run::{Approvals, Queue, Runs};
use crate::sandbox::{Backends, Launcher, Pool};
use crate::sharing::registries;
use crate::skills::{Catalog, Folders, Snapshots};
use crate::store::{Store, retention};
use crate::versions::Versions;
use crate::view::Indexes;

const TICK: Duration = Duration::from_millis(500);
const TICKS_PER_SWEEP: u64 = 120;

/// Who has started a daemon.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Hand,
    Client,
    /// systemd, for one user.
    Unit,
    Service,
}

pub struct Daemon {
    pub origin: Origin,
    pub paths: Paths,
    pub socket: PathBuf,
    /// The user's home folder, by `HOME` and by the password database.
    pub user_homes: Vec<PathBuf>,
    pub store: Store,
    pub notices: Notices,
    pub host: Host,
    pub launcher: Launcher,
    pub policies: Policies,
    pub interpreters: Interpreters,
    pub backends: Backends,
    pub pool: Pool,
    pub indexes: Indexes,
    pub catalog: Catalog,
    pub folders: Folders,
    pub snapshots: Snapshots,
    pub versions: Versions,
    pub unpacked: Unpacked,
    pub registries: registries::Indexes,
    pub approvals: Approvals,
    pub runs: Runs,
    pub queue: Queue,
    pub holder: Holder,
    pub envs: Envs,
    pub certificates: Certificates,
    pub metrics: Metrics,
    /// Asks the server to leave.
    pub leave: Notify,
    working: AtomicUsize,
    last_worked: Mutex<Instant>,
}

/// While one of these exists, the daemon is not idle.
pub struct Working(pub Arc<Daemon>);

impl Drop for Working {
    fn drop(&mut self) {
        *self.0.last_worked.lock() = Instant::now();
        self.0.working.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Daemon {
    /// The caller holds the home's lock. Whatever an earlier daemon left half done is settled before this returns.
    pub fn open(home: &Home, socket: PathBuf, origin: Origin, policies: Policies) -> Result<Arc<Self>> {
        let paths = Paths::create(home)?;
        let store = Store::open(&paths)?;
        retention::initialize(&paths.store).doing(format_args!("list the objects in {}", paths.store.display()))?;
        let notices = Notices::new();
        let account = nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.dir);
        let mut user_homes: Vec<PathBuf> =
            std::env::home_dir().into_iter().chain(account).filter_map(|home| home.canonicalize().ok()).collect();
        user_homes.dedup();
        // A mistake in the settings is for the first request to report.
        let use_cgroups =
            policies.get(&paths.settings, None, &user_homes).map_or(true, |(policy, _)| policy.daemon.cgroups);
        let daemon = Self {
            origin,
            socket,
            metrics: Metrics::default(),
            user_homes,
            store,
            host: Host::new(paths.cache.clone(), notices.clone())?,
            launcher: Launcher::new(&paths, use_cgroups)?,
            envs: Envs::open([&paths.envs, &paths.node_envs]),
            certificates: Certificates::default(),
            queue: Queue::default(),
            paths,
            notices,
            policies,
            interpreters: Interpreters::default(),
            backends: Backends::default(),
            pool: Pool::default(),
            indexes: Indexes::default(),
            catalog: Catalog::default(),
            folders: Folders::default(),
            snapshots: Snapshots::default(),
            versions: Versions::default(),
            unpacked: Unpacked::default(),
            registries: registries::Indexes::default(),
            approvals: Approvals::default(),
            runs: Runs::default(),
            holder: Holder::default(),
            leave: Notify::new(),
            working: 0.into(),
            last_worked: Instant::now().into(),
        };
        // On a full disk the daemon must still start, so that space can be freed. The next start closes those runs.
        if let Err(error) = daemon.store.close_interrupted_runs() {
            tracing::warn!(error = ?error.message, "could not record the end of interrupted runs");
        }
        daemon.holder.recover(&daemon)?;
        Ok(Arc::new(daemon))
    }

    pub fn settings(&self) -> Result<Settings> {
        Ok(self.policies.get(&self.paths.settings, None, &self.user_homes)?.0.daemon.clone())
    }

    pub fn work(self: &Arc<Self>) -> Working {
        self.working.fetch_add(1, Ordering::SeqCst);
        Working(self.clone())
    }

    /// `None` while it is working.
    pub fn idle_for(&self) -> Option<Duration> {
        (self.working.load(Ordering::SeqCst) == 0).then(|| self.last_worked.lock().elapsed())
    }

    /// Starts the threads that stock the pool and do the upkeep.
    pub fn start_threads(self: &Arc<Self>) {
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..(processors / 2).clamp(2, 8) {
            let daemon = self.clone();
            std::thread::spawn(move || daemon.pool.keep_stocked(&daemon.launcher));
        }
        let daemon = self.clone();
        std::thread::spawn(move || daemon.keep_house());
    }

    fn keep_house(&self) {
        let program = std::env::current_exe().unwrap_or_default();
        let inode = |path: &PathBuf| rustix::fs::stat(path).ok().map(|stat| stat.st_ino);
        let (socket, installed) = (inode(&self.socket), inode(&program));
        let mut settings = Settings::default();
        for tick in 1.. {
            std::thread::sleep(TICK);
            self.notices.drain();
            self.store.checkpoint();
            // A file with a mistake in it leaves the last good settings in force here.
            let readable = self.settings().map(|current| settings = current).is_ok();
            let seconds = |seconds: u32| Duration::from_secs(seconds.into());
            self.indexes.forget_idle(seconds(settings.pool_idle_seconds));
            if let Some(idle) = self.idle_for() {
                let upgraded = inode(&program).is_some_and(|now| Some(now) != installed);
                let is_unwanted = match self.origin {
                    Origin::Client => upgraded || idle > seconds(settings.idle_seconds),
                    Origin::Service => idle > seconds(settings.idle_seconds),
                    Origin::Hand | Origin::Unit => false,
                };
                if is_unwanted || inode(&self.socket) != socket {
                    self.leave.notify_one();
                }
                if idle > seconds(settings.pool_idle_seconds) {
                    self.catalog.clear();
                    self.folders.clear();
                    self.versions.clear();
                    self.unpacked.clear();
                    self.registries.clear();
                }
            }
            if readable && tick % TICKS_PER_SWEEP == 2 {
                self.sweep(&settings).unwrap_or_else(|error| tracing::warn!(error = ?error.message, "upkeep failed"));
            }
        }
    }

    /// Keeps all that is stored within its bounds.
    fn sweep(&self, settings: &Settings) -> Result {
        self.interpreters.forget_failures();
        self.holder.expire(self, settings.keep_changes_seconds)?;
        self.store.prune_audit(settings.keep_audit_records.get())?;
        self.store.prune_logs()?;
        let log = Root::open(&self.paths.home).and_then(|home| home.stat("daemon.log")).ok().flatten();
        if log
            .zip(rustix::fs::fstat(std::io::stderr()).ok())
            .is_some_and(|(log, own)| log.st_ino == own.st_ino && log.st_size > 16 << 20)
        {
            let _ = rustix::fs::ftruncate(std::io::stderr(), 0);
        }
        self.snapshots.collect_garbage(self)
    }
}
