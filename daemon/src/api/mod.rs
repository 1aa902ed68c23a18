//! The HTTP routes. Handlers only translate: the work is done elsewhere, on threads that may block.

mod changes;
mod envs;
mod openapi;
mod plumbing;
mod refusals;
mod runs;
mod skills;
mod status;
mod vantage;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
pub use refusals::Refusals;
pub use vantage::Vantage;

use self::plumbing::in_context;
use crate::daemon::Daemon;
use crate::jobs::{receive, ship};
use crate::sharing::{install, pack, registries};
use crate::versions::{self, playbooks, releases};

pub fn router(daemon: Arc<Daemon>) -> Router {
    openapi::Api::new()
        .post("/v1/runs", runs::start, "Run a script or a command. A refusal is a result too")
        .get("/v1/runs", runs::list, "List recent runs, the newest first")
        .get("/v1/runs/{id}", runs::show, "Show a run's record")
        .get("/v1/runs/{id}/logs", runs::logs, "Show what a run has printed")
        .post("/v1/runs/{id}/cancel", runs::cancel, "End a run, and wait for that")
        .get("/v1/runs/{id}/diff", changes::diff, "Show a run's changes as a patch")
        .get("/v1/runs/{id}/changes", changes::stat, "List a run's changes, with line counts")
        .post("/v1/runs/{id}/apply", changes::apply, "Write a run's changes to the workspace, all or none")
        .post("/v1/runs/{id}/apply/preview", changes::preview_apply, "Check an apply, and show what it would write")
        .post("/v1/runs/{id}/discard", changes::discard, "Drop a run's held changes, or else its undo data")
        .post("/v1/undo", changes::undo, "Take back applied changes")
        .post("/v1/undo/preview", changes::preview_undo, "Check an undo, and list what it would take back")
        .get("/v1/approvals", runs::approvals, "List the open questions")
        .post("/v1/approvals", runs::ask, "Use up a yes to a client's own question, or else open it")
        .post("/v1/approvals/{id}/approve", runs::approve, "Say yes, once, by the approval's id or its run's")
        .post("/v1/approvals/{id}/deny", runs::deny, "Say no")
        .post("/v1/skills/list", in_context(skills::list), "List the user's skills and the project's")
        .post("/v1/skills/revision", in_context(skills::revision), "Give a hash that changes with that list")
        .post("/v1/skills/show", in_context(skills::show), "Show a skill, and every decision about its scripts")
        .post("/v1/skills/read", in_context(skills::read), "Read a skill's instructions, or one of its files")
        .post(
            "/v1/skills/check",
            in_context(skills::check),
            "Find mistakes in one skill, in those beneath a folder, or in all",
        )
        .post(
            "/v1/skills/review",
            in_context(skills::review),
            "Show a skill's scripts, and what has changed since it was trusted",
        )
        .post("/v1/skills/trust", in_context(skills::trust), "Let a skill's present content run without asking")
        .post("/v1/skills/untrust", in_context(skills::untrust), "Ask again before a skill runs")
        .post("/v1/skills/new", in_context(skills::new), "Make a skill from a template")
        .post("/v1/skills/copy", in_context(skills::copy), "Copy a skill")
        .post("/v1/skills/add-package", in_context(skills::add_package), "Add packages to a skill's manifest")
        .get("/v1/registries", skills::registries, "List the registries")
        .post("/v1/registries/add", in_context(registries::add), "Add a registry, after reading its index")
        .post("/v1/registries/remove", in_context(registries::remove), "Forget a registry")
        .post("/v1/skills/search", in_context(registries::search), "Search the registries")
        .post("/v1/skills/install", in_context(install::install), "Install a skill from a registry or from git")
        .post("/v1/skills/update", in_context(install::update), "Bring installed skills up to date")
        .post("/v1/skills/uninstall", in_context(install::uninstall), "Remove installed skills")
        .post("/v1/skills/pack", in_context(pack::pack), "Write skills' archives and their index")
        .post("/v1/skills/cut", in_context(versions::cut), "Freeze a skill as a version")
        .post("/v1/skills/versions", in_context(versions::list), "List versions, or show one")
        .post("/v1/skills/promote", in_context(versions::promote), "Run a version's gates")
        .post("/v1/skills/retire", in_context(versions::retire), "Withdraw a version")
        .post("/v1/skills/sign", in_context(versions::sign), "Sign a version")
        .post("/v1/skills/verify", in_context(versions::verify), "Check that a version is whole and signed")
        .post("/v1/playbooks/list", in_context(playbooks::list), "List the workspace's playbooks")
        .post("/v1/playbooks/promote", in_context(playbooks::promote), "Run a playbook's gates")
        .post("/v1/playbooks/convert", in_context(playbooks::convert), "Freeze a promoted playbook as a version")
        .post("/v1/releases/create", in_context(releases::create), "Pin versions under a name")
        .post("/v1/releases/list", in_context(releases::list), "List the workspace's releases")
        .post("/v1/releases/show", in_context(releases::show), "Show a release")
        .post("/v1/jobs/ship", in_context(ship::ship), "Pack a skill or a workspace for another machine")
        .post("/v1/jobs/receive", in_context(receive::receive), "Take in a job's result as a run")
        .get("/v1/envs", envs::list, "List the environments")
        .post("/v1/envs/prune", envs::prune, "Remove the environments that are not needed")
        .post("/v1/envs/remove", envs::remove, "Remove some environments")
        .post("/v1/envs/refresh", in_context(envs::refresh), "Resolve some or all environments again")
        .post(
            "/v1/project/trust",
            in_context(skills::trust_project),
            "Trust a project's settings and skills as they stand",
        )
        .post("/v1/project/untrust", in_context(skills::untrust_project), "Withdraw that trust")
        .get("/v1/audit", status::audit, "Show the newest records of the audit chain")
        .get("/v1/audit/verify", status::verify, "Check that no record has been changed or removed")
        .post("/v1/backup", status::create_backup, "Write a backup of the database, held changes and versions")
        .post("/v1/doctor", status::doctor, "Test the sandboxes, interpreters and skills")
        .get("/v1/health", status::health, "Check that the daemon can read its settings and its database")
        .get("/metrics", status::metrics, "Show this daemon's metrics, for Prometheus")
        .get("/v1/daemon", status::status, "Show the daemon's state")
        .post(blitz_wire::STOP_ROUTE, status::stop, "Cancel the daemon's runs, and stop it")
        .finish()
        .fallback(plumbing::no_route)
        .method_not_allowed_fallback(plumbing::no_method)
        .layer(DefaultBodyLimit::max(blitz_wire::MAX_REQUEST_BYTES))
        .layer(from_fn_with_state(daemon.clone(), plumbing::admit))
        .with_state(daemon)
}
