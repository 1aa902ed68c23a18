//! Listing, showing, trusting and making skills.

use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::State;
use blitz_wire::{OsText, Registry, Review, SkillRequest, SkillView, Trusted};

use super::plumbing::{Reply, Shared, blocking};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Result};
use crate::skills::{self, Audience, Found, Loaded, Source, author, describe, review as reviews};

fn get_audience(request: &SkillRequest) -> Audience<'_> {
    Audience::new(request.agent.as_deref(), request.for_model)
}

fn skill(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<(Found, Arc<Loaded>)> {
    let wanted = request
        .skill
        .as_ref()
        .ok_or_else(|| Code::InvalidInput.error("the request names no skill", "Give `skill`."))?;
    let (found, loaded, _) = skills::open(daemon, caller, wanted.path())?;
    get_audience(request).check_offered(daemon, caller, &loaded).map(|()| (found, loaded))
}

fn made(daemon: &Daemon, caller: &Caller, request: &SkillRequest, path: PathBuf) -> Result<SkillView> {
    let loaded = daemon.folders.load(&path)?;
    let source = if request.new.as_ref().is_some_and(|new| new.user) { Source::User } else { Source::Project };
    describe::show(
        daemon,
        caller,
        &Found { name: loaded.skill.name().into(), path, source },
        &loaded,
        get_audience(request),
    )
}

pub fn list(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<Vec<SkillView>> {
    describe::list(daemon, caller, get_audience(request))
}

pub fn revision(daemon: &Daemon, caller: &Caller, _: &SkillRequest) -> Result<String> {
    Ok(daemon.catalog.revision(daemon, caller).to_string())
}

pub fn show(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<SkillView> {
    skill(daemon, caller, request)
        .and_then(|(found, loaded)| describe::show(daemon, caller, &found, &loaded, get_audience(request)))
}

pub fn read(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<OsText> {
    describe::read(daemon, caller, &skill(daemon, caller, request)?.1, request.file.as_deref(), get_audience(request))
}

pub fn check(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<Vec<SkillView>> {
    describe::check(daemon, caller, request.skill.as_ref().map(OsText::path))
}

pub fn review(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<Review> {
    skill(daemon, caller, request).and_then(|(found, loaded)| reviews::review(daemon, caller, &found, &loaded))
}

pub fn trust(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<Trusted> {
    Ok(reviews::trust(daemon, caller, &[skill(daemon, caller, request)?.1], request.reviewed.as_deref(), false)?
        .remove(0))
}

pub fn untrust(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<Trusted> {
    reviews::untrust(daemon, &skill(daemon, caller, request)?.1)
}

pub fn trust_project(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<Vec<Trusted>> {
    reviews::trust(daemon, caller, &reviews::project_skills(daemon, caller), request.reviewed.as_deref(), true)
}

pub fn untrust_project(daemon: &Daemon, caller: &Caller, _: &SkillRequest) -> Result<Vec<Trusted>> {
    reviews::untrust_project(daemon, caller)
}

pub fn new(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<SkillView> {
    made(daemon, caller, request, author::new(daemon, caller, &request.new.clone().unwrap_or_default())?)
}

pub fn copy(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<SkillView> {
    let (_, source) = skill(daemon, caller, request)?;
    made(daemon, caller, request, author::copy(daemon, caller, &source, &request.new.clone().unwrap_or_default())?)
}

pub fn add_package(daemon: &Daemon, caller: &Caller, request: &SkillRequest) -> Result<String> {
    author::add_packages(caller, &skill(daemon, caller, request)?.1, &request.packages, request.npm)
}

pub async fn registries(State(daemon): Shared) -> Reply<Vec<Registry>> {
    blocking(daemon, crate::sharing::registries::list).await
}
