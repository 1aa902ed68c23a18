//! Listing, removing and refreshing environments.

use axum::extract::State;
use blitz_wire::{EnvRequest, EnvView, Refreshed};

use super::plumbing::{Body, Reply, Shared, blocking};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::envs::manage;
use crate::error::Result;

pub async fn list(State(daemon): Shared) -> Reply<Vec<EnvView>> {
    blocking(daemon, manage::list).await
}

pub async fn prune(State(daemon): Shared, Body(request): Body<EnvRequest>) -> Reply<Vec<EnvView>> {
    blocking(daemon, move |daemon| manage::prune(daemon, request.all)).await
}

pub async fn remove(State(daemon): Shared, Body(request): Body<EnvRequest>) -> Reply<Vec<EnvView>> {
    blocking(daemon, move |daemon| manage::remove(daemon, &request.ids)).await
}

pub fn refresh(daemon: &Daemon, caller: &Caller, request: &EnvRequest) -> Result<Vec<Refreshed>> {
    manage::refresh(daemon, caller, &request.ids)
}
