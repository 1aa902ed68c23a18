//! Environments: one for each recipe, built aside, published by one rename, and from then on only read.

mod build;
mod command;
mod enforcement;
mod inventory;
pub mod manage;
mod mirrors;
mod npm_settings;
mod pinning;
mod python_settings;
pub mod pythons;
mod recipe;
mod supply;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use blitz_bundles::Entry;
use blitz_bundles::layout::{NODE_MODULES, PYTHON_ENV};
use blitz_policy::Digest;
use blitz_policy::settings::Policy;
pub use build::{Attendant, Order};
use inventory::Inventory;
pub use mirrors::Mirror;
use parking_lot::Mutex;
pub use recipe::{Kind, Recipe};
use serde::{Deserialize, Serialize};
pub use supply::{Supplied, Wanted};

use crate::daemon::Daemon;
use crate::error::{Code, Doing, Error, Result};
use crate::files::{Doomed, new_id};
use crate::skills::Loaded;

const FORMAT: u32 = 1;
const RECORD: &str = "record.json";
/// Holds the packages.
const CONTENT: &str = "env";
/// Made once all is safely on disk. Without it, a folder is good only until the machine stops.
const FLUSHED: &str = "flushed";
const NOTE_USE_EVERY: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub recipe: Recipe,
    pub inventory: Inventory,
    built: String,
    boot_id: String,
}

pub struct Env {
    pub id: String,
    recipe_digest: Digest,
    pub record: Record,
    folder: PathBuf,
    /// Each run that uses it holds a clone.
    runs: Arc<()>,
    noted: Mutex<HashMap<Option<Digest>, Instant>>,
    /// Set once it is replaced or removed, so that it goes with its last sandbox.
    retired: OnceLock<Doomed>,
}

/// Keeps an environment from being pruned.
pub struct InUse {
    pub env: Arc<Env>,
    _run: Arc<()>,
}

impl Env {
    fn new(folder: PathBuf, record: Record) -> Arc<Self> {
        let (id, recipe_digest) = (record.recipe.id(), record.recipe.compute_digest());
        Arc::new(Self {
            id,
            recipe_digest,
            record,
            folder,
            runs: Arc::default(),
            noted: Mutex::default(),
            retired: OnceLock::new(),
        })
    }

    fn content(&self) -> PathBuf {
        self.folder.join(CONTENT)
    }

    /// Where a sandbox has it.
    pub fn entry(&self) -> Option<Entry> {
        let (source, target) = match self.record.recipe.kind {
            Kind::Python => (self.content(), PYTHON_ENV),
            Kind::Npm => (self.content().join("node_modules"), NODE_MODULES),
            Kind::Interpreter => return None,
        };
        Some(Entry::Host { source: source.into(), target: target.into(), owner: None })
    }

    pub fn programs(&self) -> Option<PathBuf> {
        Some(self.entry()?.target().join(if self.record.recipe.kind == Kind::Npm { ".bin" } else { "bin" }))
    }

    pub fn variable(&self) -> Option<(&'static str, &'static str)> {
        match self.record.recipe.kind {
            Kind::Python => Some(("VIRTUAL_ENV", PYTHON_ENV)),
            // Or each `npx` would be noted as refused by the network.
            Kind::Npm => Some(("npm_config_update_notifier", "false")),
            Kind::Interpreter => None,
        }
    }

    /// Of its recipe and the versions that came of it.
    pub fn hash(&self) -> Digest {
        Digest::of_json(&(&self.id, &self.record.inventory.packages))
    }

    pub fn is_retired(&self) -> bool {
        self.retired.get().is_some()
    }

    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.runs) > 1
    }

    /// Without its record, a folder is only rubbish for the next daemon to clear away.
    fn retire(&self) {
        let _ = fs::remove_file(self.folder.join(RECORD));
        self.retired.get_or_init(|| Doomed(self.folder.clone()));
    }

    pub fn note_use(&self, daemon: &Daemon, skill: Option<&Loaded>) -> Result {
        let (mut noted, user) = (self.noted.lock(), skill.map(|loaded| loaded.skill.content_hash));
        if noted.get(&user).is_none_or(|when| when.elapsed() > NOTE_USE_EVERY) {
            daemon.store.note_env_use(&self.id, skill)?;
            noted.insert(user, Instant::now());
        }
        Ok(())
    }
}

/// The deny list covers what was pulled in indirectly, and may have grown since a build.
fn check_denied(policy: &Policy, kind: Kind, inventory: &Inventory) -> Result {
    let (rules, table) = if kind == Kind::Npm { (&policy.npm, "packages.npm") } else { (&policy.python, "packages") };
    let Some(name) = inventory.packages.keys().find(|name| kind != Kind::Interpreter && rules.denies(name)) else {
        return Ok(());
    };
    let hint = format!("Take it out of `deny` under [skills.policy.{table}], or do without what needs it.");
    Err(Code::PolicyDenied.error(format!("the package {name} is denied, and another depends on it"), hint))
}

/// Held while an environment is built, with the last failure.
type Turn = Arc<Mutex<Option<(Instant, Error)>>>;

#[derive(Default)]
pub struct Envs {
    built: Mutex<HashMap<String, Arc<Env>>>,
    turns: Mutex<HashMap<String, Turn>>,
    /// The interpreter that uv found for each search.
    found_pythons: Mutex<HashMap<Digest, PathBuf>>,
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl Envs {
    /// Reads what earlier daemons built, and removes what they left half done.
    pub fn open(folders: [&Path; 2]) -> Self {
        let envs = Self::default();
        for entry in folders.into_iter().flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten()) {
            let (folder, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            let Ok(bytes) = fs::read(folder.join(RECORD)) else {
                let is_ours = name.len() == 25 && name.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
                drop(is_ours.then(|| Doomed(folder)));
                continue;
            };
            let is_flushed = folder.join(FLUSHED).exists();
            match serde_json::from_slice::<Record>(&bytes).ok().filter(|record| record.format == FORMAT) {
                Some(record) if is_flushed || record.boot_id == boot_id() => envs.add(Env::new(folder, record)),
                // It may be a later version's.
                None if is_flushed => {}
                _ => drop(Doomed(folder)),
            }
        }
        envs
    }

    fn add(&self, env: Arc<Env>) {
        let folder = env.folder.clone();
        let replaced = self.built.lock().insert(env.id.clone(), env);
        replaced.iter().for_each(|earlier| earlier.retire());
        if !folder.join(FLUSHED).exists() {
            std::thread::spawn(move || {
                rustix::fs::syncfs(fs::File::open(&folder)?)
                    .map_err(Into::into)
                    .and_then(|()| fs::write(folder.join(FLUSHED), ""))
            });
        }
    }

    fn all(&self) -> Vec<Arc<Env>> {
        self.built.lock().values().filter(|env| env.folder.exists()).cloned().collect()
    }

    fn find(&self, id: &str) -> Option<InUse> {
        let built = self.built.lock();
        built.get(id).filter(|env| env.content().exists()).map(|env| InUse { env: env.clone(), _run: env.runs.clone() })
    }

    fn find_by_digest(&self, recipe_digest: Digest) -> Option<InUse> {
        self.find(&format!("{recipe_digest:.12}")).filter(|found| found.env.recipe_digest == recipe_digest)
    }

    /// Finds the environment, or builds it. Of many that ask at once, one builds and the others share the outcome.
    pub fn provide(&self, daemon: &Daemon, order: &Order<'_>, attendant: &mut dyn Attendant) -> Result<InUse> {
        let found = self
            .find_by_digest(order.recipe.compute_digest())
            .map_or_else(|| self.build(daemon, order, attendant, false), Ok)?;
        check_denied(&order.caller.policy, order.recipe.kind, &found.env.record.inventory).map(|()| found)
    }

    fn build(&self, daemon: &Daemon, order: &Order<'_>, attendant: &mut dyn Attendant, afresh: bool) -> Result<InUse> {
        let (id, asked) = (order.recipe.id(), Instant::now());
        let turn = self.turn(&id);
        let mut failure = loop {
            attendant.check()?;
            if let Some(turn) = turn.try_lock_for(Duration::from_millis(50)) {
                break turn;
            }
        };
        match (self.find_by_digest(order.recipe.compute_digest()), &*failure) {
            (Some(found), _) if !afresh => return Ok(found),
            (_, Some((when, error))) if *when > asked => return Err(error.clone()),
            _ => {}
        }
        let built = self.publish(daemon, order, attendant);
        daemon.metrics.count_build(built.is_ok());
        *failure = built
            .as_ref()
            .err()
            .filter(|error| error.code == Code::InstallFailed)
            .map(|error| (Instant::now(), error.clone()));
        built
    }

    fn turn(&self, id: &str) -> Turn {
        self.turns.lock().entry(id.into()).or_default().clone()
    }

    fn publish(&self, daemon: &Daemon, order: &Order<'_>, attendant: &mut dyn Attendant) -> Result<InUse> {
        let work = daemon.paths.aside();
        let inventory = build::build(daemon, order, &work.0, attendant)?;
        check_denied(&order.caller.policy, order.recipe.kind, &inventory)?;
        // An npm alias is among the modules.
        let aliases = inventory.modules.iter().filter(|_| order.recipe.kind == Kind::Npm);
        enforcement::check_package_names(order, inventory.packages.keys().chain(aliases))?;
        if !inventory.skipped_scripts.is_empty() {
            attendant.note(format!(
                "the install scripts of {} were not run",
                Vec::from_iter(inventory.skipped_scripts.clone()).join(", ")
            ));
        }
        let placed = self.place(daemon, &work.0.join(CONTENT), order.recipe.clone(), inventory)?;
        // The installer's cache is slow to remove.
        std::thread::spawn(move || drop(work));
        let env = &placed.env;
        let summary = serde_json::json!({"id": env.id, "hash": env.hash(), "packages": env.record.inventory.packages});
        daemon.store.audit("install", attendant.run_id(), &summary).map(|()| placed)
    }

    fn place(&self, daemon: &Daemon, content: &Path, recipe: Recipe, inventory: Inventory) -> Result<InUse> {
        let shelf = if recipe.kind == Kind::Npm { &daemon.paths.node_envs } else { &daemon.paths.envs };
        let (whole, folder) = (daemon.paths.aside(), shelf.join(format!("{}-{}", recipe.id(), new_id())));
        let record = Record { format: FORMAT, recipe, inventory, built: crate::store::timestamp(), boot_id: boot_id() };
        let place = || {
            fs::create_dir(&whole.0)?;
            fs::rename(content, whole.0.join(CONTENT))?;
            fs::write(whole.0.join(RECORD), serde_json::to_vec_pretty(&record)?)?;
            std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o700).create(shelf)?;
            fs::rename(&whole.0, &folder)
        };
        place().doing("publish the environment")?;
        let env = Env::new(folder, record);
        let in_use = InUse { env: env.clone(), _run: env.runs.clone() };
        self.add(env);
        daemon.pool.retire_unwanted();
        Ok(in_use)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_environment_is_not_found_by_a_digest_that_only_shares_its_id() {
        let recipe = serde_json::json!({
            "kind": "python", "requirements": ["alpha"], "pins": [], "lock": {}, "executable": "/usr/bin/python3",
            "version": "3.11.2", "sources": {}, "wheels_only": true, "require_hashes": false,
        });
        let recipe: Recipe = serde_json::from_value(recipe).unwrap();
        let (digest, colliding_digest) = (recipe.compute_digest(), format!("{:0<64}", recipe.id()).parse().unwrap());
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join(CONTENT)).unwrap();
        fs::write(directory.path().join(FLUSHED), "").unwrap();
        let (envs, inventory) = (Envs::default(), Inventory::default());
        let record = Record { format: FORMAT, recipe, inventory, built: String::new(), boot_id: String::new() };
        envs.add(Env::new(directory.path().into(), record));
        assert!(envs.find_by_digest(digest).is_some());
        assert!(envs.find_by_digest(colliding_digest).is_none());
    }
}
