//! Starting runs, looking at them, and answering their questions.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use blitz_wire::frame::PROTOCOL;
use blitz_wire::{Approval, AskRequest, RunLogs, RunRecord, RunRequest, RunResult};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::openapi::{Described, Schemas};
use super::plumbing::{Body, Failure, Id, Limit, Query, Reply, Shared, blocking, crashed};
use crate::daemon::{Daemon, Working};
use crate::error::{Code, Result};
use crate::run::{self, Live, Peer};

/// A run request, and the connection if the client asks to stream.
pub struct Asked(RunRequest, Option<OnUpgrade>);

impl<S: Send + Sync> FromRequest<S> for Asked {
    type Rejection = Failure;

    async fn from_request(mut http: Request, state: &S) -> std::result::Result<Self, Failure> {
        let streams = http.headers().get(header::UPGRADE).is_some_and(|protocol| protocol == PROTOCOL);
        let upgrade = streams.then(|| hyper::upgrade::on(&mut http));
        Body::from_request(http, state).await.map(|Body(request)| Self(request, upgrade))
    }
}

impl Described for Asked {
    fn describe(schemas: &mut Schemas, operation: &mut Value) {
        Body::<RunRequest>::describe(schemas, operation);
    }
}

/// A result, or nothing where the run is streamed.
pub struct Answer(Option<RunResult>);

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        let switching =
            (StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)]);
        self.0.map(Json).ok_or(switching).into_response()
    }
}

impl Described for Answer {
    fn describe(schemas: &mut Schemas, operation: &mut Value) {
        Json::<RunResult>::describe(schemas, operation);
        let frames =
            "frames of a kind (one byte), a big-endian 32-bit length and data follow. docs/api.md lists the kinds";
        operation["responses"]["101"] = json!({"description": format!("With `Upgrade: {PROTOCOL}`, {frames}")});
    }
}

pub async fn start(State(daemon): Shared, Asked(request, upgrade): Asked) -> std::result::Result<Answer, Failure> {
    let working = daemon.work();
    if let Some(upgrade) = upgrade {
        if request.detach {
            return Err(Code::InvalidInput
                .error("a detached run cannot be streamed", "Leave out the Upgrade header.")
                .into());
        }
        // From here on the daemon is not idle.
        let live = daemon.runs.begin()?;
        tokio::spawn(async move {
            let parts = upgrade.await.ok().and_then(|upgraded| upgraded.downcast::<TokioIo<UnixStream>>().ok());
            match parts.and_then(|parts| parts.io.into_inner().into_std().ok()) {
                Some(socket) => spawn(working, live, request, Peer::stream(socket)),
                None => daemon.runs.remove(&live),
            }
        });
        return Ok(Answer(None));
    }
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let live = daemon.runs.begin()?;
    let mut attended = CancelOnDrop(Some(live.clone()));
    spawn(working, live, request, Peer::Plain(Some(sender)));
    let result = receiver.await.map_err(|_| crashed())?;
    attended.0 = None;
    Ok(Answer(Some(result)))
}

/// A handler is dropped when its client leaves.
struct CancelOnDrop(Option<Arc<Live>>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|live| live.cancel());
    }
}

fn spawn(working: Working, live: Arc<Live>, request: RunRequest, peer: Peer) {
    tokio::task::spawn_blocking(move || drop(run::execute(&working.0, request, live, peer, None)));
}

fn record(daemon: &Daemon, id: &str) -> Result<RunRecord> {
    daemon.runs.get(id).map_or_else(|| daemon.store.run(id), |live| Ok(live.record()))
}

pub async fn list(State(daemon): Shared, Query(Limit { limit }): Query<Limit<50>>) -> Reply<Vec<RunRecord>> {
    blocking(daemon, move |daemon| {
        let live = daemon.runs.all();
        let mut records = daemon.store.runs(limit)?;
        let unfinished: Vec<RunRecord> = live
            .iter()
            .filter(|live| !records.iter().any(|each| each.result.run_id == live.id))
            .map(|live| live.record())
            .collect();
        records.extend(unfinished);
        records.sort_by(|a, b| b.started.cmp(&a.started));
        Ok(records)
    })
    .await
}

pub async fn show(State(daemon): Shared, Id(id): Id) -> Reply<RunRecord> {
    blocking(daemon, move |daemon| record(daemon, &id)).await
}

pub async fn logs(State(daemon): Shared, Id(id): Id) -> Reply<RunLogs> {
    blocking(daemon, move |daemon| {
        daemon.runs.get(&id).map_or_else(|| daemon.store.logs(&id), |live| Ok(live.get_redacted_logs()))
    })
    .await
}

/// Answers once the run has ended.
pub async fn cancel(State(daemon): Shared, Id(id): Id) -> Reply<RunRecord> {
    blocking(daemon, move |daemon| {
        daemon.runs.get(&id).iter().for_each(|live| live.cancel());
        daemon.runs.await_end(&id, Duration::from_secs(60));
        record(daemon, &id)
    })
    .await
}

pub async fn approvals(State(daemon): Shared) -> Json<Vec<Approval>> {
    Json(daemon.approvals.list())
}

pub async fn ask(State(daemon): Shared, Body(request): Body<AskRequest>) -> Reply<Option<Approval>> {
    Ok(Json(daemon.approvals.ask_for_client(request)?))
}

pub async fn approve(State(daemon): Shared, Id(id): Id) -> Reply<Approval> {
    blocking(daemon, move |daemon| daemon.approvals.answer(daemon, &id, true)).await
}

pub async fn deny(State(daemon): Shared, Id(id): Id) -> Reply<Approval> {
    blocking(daemon, move |daemon| daemon.approvals.answer(daemon, &id, false)).await
}
