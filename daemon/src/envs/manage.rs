//! `blitz envs`: listing, removing and refreshing environments.

use std::collections::BTreeSet;
use std::sync::Arc;

use blitz_wire::{EnvView, Refreshed};

use super::{Attendant, Env, Kind, Mirror, Order};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Result, refused};
use crate::host;
use crate::paths::shown;
use crate::store::EnvUse;

const KEEP_UNUSED: jiff::SignedDuration = jiff::SignedDuration::from_hours(30 * 24);

fn view(daemon: &Daemon, env: &Env) -> Result<EnvView> {
    let (uses, recipe) = (daemon.store.env_uses(&env.id)?, &env.record.recipe);
    Ok(EnvView {
        id: env.id.clone(),
        kind: format!("{:?}", recipe.kind).to_lowercase(),
        path: shown(env.content()),
        requirements: recipe.listed(),
        packages: env.record.inventory.packages.clone(),
        interpreter: recipe.version.clone(),
        users: Vec::from_iter(uses.iter().map(|each| each.name.clone()).collect::<BTreeSet<_>>()),
        size_bytes: env.record.inventory.size_bytes,
        last_used: uses.into_iter().map(|each| each.time).max().unwrap_or(env.record.built.clone()),
        in_use: env.is_in_use(),
    })
}

/// The most recently used comes first.
pub fn list(daemon: &Daemon) -> Result<Vec<EnvView>> {
    let mut views = daemon.envs.all().iter().map(|env| view(daemon, env)).collect::<Result<Vec<_>>>()?;
    views.sort_by(|a, b| b.last_used.cmp(&a.last_used));
    Ok(views)
}

/// Whether a version has it, or a skill that used it lately is still as it was, or still asks for these packages.
fn is_needed(daemon: &Daemon, env: &Env) -> Result<bool> {
    let since = format!("{:.3}", jiff::Timestamp::now() - KEEP_UNUSED);
    let still_needs = |EnvUse { folder, content_hash, time, .. }: &EnvUse| {
        *time > since
            && folder.is_absolute()
            && daemon.folders.load(folder).is_ok_and(|loaded| {
                let listed = |script: &blitz_policy::skill::Script| {
                    (*script.packages).as_ref().map(|packages| packages.list()).unwrap_or_default()
                };
                let asks = |list: Vec<String>| {
                    list.iter().map(|each| each.trim_end_matches(" (npm)")).eq(env.record.recipe.listed())
                };
                loaded.skill.content_hash.to_string() == *content_hash
                    || loaded.skill.scripts.iter().map(listed).any(asks)
            })
    };
    let is_pinned = |each: &EnvUse| {
        each.is_by_version() && daemon.store.read(|db| db.is_in_service(&each.content_hash)).unwrap_or(true)
    };
    Ok(daemon.store.env_uses(&env.id)?.iter().any(|each| is_pinned(each) || still_needs(each)))
}

pub fn prune(daemon: &Daemon, all: bool) -> Result<Vec<EnvView>> {
    let (mut unneeded, mut kept) = (Vec::new(), Vec::new());
    for env in daemon.envs.all() {
        if env.is_in_use() || (!all && is_needed(daemon, &env)?) { &mut kept } else { &mut unneeded }.push(env);
    }
    unneeded.retain(|python| !kept.iter().any(|env| env.record.recipe.executable.starts_with(&python.folder)));
    take_away(daemon, unneeded)
}

fn named(daemon: &Daemon, ids: &[String]) -> Result<Vec<Arc<Env>>> {
    let all = daemon.envs.all();
    let unknown = |id| {
        Code::NotFound.error(format!("there is no environment `{id}`"), "`blitz envs list` shows those that there are.")
    };
    ids.iter().map(|id| all.iter().find(|env| env.id == *id).cloned().ok_or_else(|| unknown(id))).collect()
}

pub fn remove(daemon: &Daemon, ids: &[String]) -> Result<Vec<EnvView>> {
    let envs = named(daemon, ids)?;
    match envs.iter().find(|env| env.is_in_use()) {
        Some(env) => Err(Code::Conflict
            .error(format!("a run is using {}", env.id), "Wait for it, or end it with `blitz runs cancel`.")),
        None => take_away(daemon, envs),
    }
}

/// Spares any that a run has begun to use meanwhile.
fn take_away(daemon: &Daemon, envs: Vec<Arc<Env>>) -> Result<Vec<EnvView>> {
    let mut views = Vec::new();
    for env in envs {
        let (view, mut built) = (view(daemon, &env)?, daemon.envs.built.lock());
        if !env.is_in_use() && !env.is_retired() {
            built.remove(&env.id);
            env.retire();
            drop(built);
            daemon.pool.retire_unwanted();
            daemon.store.forget_env(&env.id)?;
            views.push(view);
        }
    }
    Ok(views)
}

pub struct Unattended;

impl Attendant for Unattended {
    fn run_id(&self) -> Option<&str> {
        None
    }

    fn check(&mut self) -> Result {
        Ok(())
    }

    fn note(&mut self, _: String) {}

    fn progress(&mut self, _: &str) {}
}

/// Runs that are under way keep the environment that they began with.
pub fn refresh(daemon: &Daemon, caller: &Caller, ids: &[String]) -> Result<Vec<Refreshed>> {
    let sandboxes = caller.policy.sandboxes(None).map_err(refused)?;
    let refresh = |old: Arc<Env>| {
        let recipe = old.record.recipe.clone();
        let mirror = Mirror::of(caller, recipe.kind)?;
        let kind = if recipe.kind == Kind::Npm { host::Kind::Node } else { host::Kind::Python };
        let interpreter = caller.interpreter_at(daemon, kind, recipe.executable.clone())?;
        if (&mirror.sources, &interpreter.version) != (&recipe.sources, &recipe.version)
            || mirror.restrictions != recipe.user_restrictions
            || ((caller.policy.wheels_only || mirror.wheels_only) && !recipe.wheels_only)
            || (mirror.require_hashes && !recipe.require_hashes)
        {
            let message = format!("{} was built for another index, interpreter or policy than you have now", old.id);
            return Err(Code::Conflict
                .error(message, format!("`blitz envs remove {}` drops it. A run then builds what it needs.", old.id)));
        }
        let order = Order {
            caller,
            recipe,
            mirror,
            interpreter: Some(interpreter),
            sandboxes: &sandboxes,
            hosts: Vec::new(),
            names_unused_index: false,
        };
        let new = daemon.envs.build(daemon, &order, &mut Unattended, true)?;
        let (before, after) = (&old.record.inventory.packages, &new.env.record.inventory.packages);
        let names: BTreeSet<&String> =
            before.keys().chain(after.keys()).filter(|name| before.get(*name) != after.get(*name)).collect();
        let changes =
            names.into_iter().map(|name| (name.clone(), before.get(name).cloned(), after.get(name).cloned())).collect();
        Ok(Refreshed { id: old.id.clone(), changes })
    };
    // A version's would come out the same, or fail for a package that has left the index.
    let is_a_versions = |env: &Arc<Env>| {
        daemon.store.env_uses(&env.id).is_ok_and(|uses| !uses.is_empty() && uses.iter().all(EnvUse::is_by_version))
    };
    let envs = if ids.is_empty() {
        daemon.envs.all().into_iter().filter(|env| !is_a_versions(env)).collect()
    } else {
        named(daemon, ids)?
    };
    envs.into_iter().filter(|env| env.record.recipe.kind != Kind::Interpreter).map(refresh).collect()
}
