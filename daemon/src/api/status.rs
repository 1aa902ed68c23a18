//! The daemon's own state and history.

use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use blitz_wire::{AuditRecord, AuditReport, Backup, BackupRequest, Context, DaemonStatus, Doctor, Health};

use super::openapi::{Described, Schemas, answer};
use super::plumbing::{Body, Limit, Query, Reply, Shared, blocking};
use crate::caller::Caller;
use crate::daemon::Origin;
use crate::error::Code;

pub async fn status(State(daemon): Shared) -> Json<DaemonStatus> {
    Json(DaemonStatus {
        running: true,
        pid: std::process::id(),
        version: blitz_wire::VERSION.into(),
        socket: crate::paths::shown(&daemon.socket),
        managed: matches!(daemon.origin, Origin::Unit | Origin::Service),
        active_runs: daemon.runs.all().len(),
        pool: daemon.pool.status(),
    })
}

pub async fn health(State(daemon): Shared) -> Reply<Health> {
    blocking(daemon, |daemon| {
        daemon.settings()?;
        daemon.store.audit_records(1).map(|_| Health { ok: true, version: blitz_wire::VERSION.into() })
    })
    .await
}

pub struct Exposition(String);

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], self.0).into_response()
    }
}

impl Described for Exposition {
    fn describe(_: &mut Schemas, operation: &mut serde_json::Value) {
        answer(operation, "text/plain", serde_json::json!({"type": "string"}));
    }
}

pub async fn metrics(State(daemon): Shared) -> Exposition {
    Exposition(crate::metrics::text(&[(daemon.host.user.uid, daemon.metrics.read(&daemon))]))
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct StopOptions {
    /// Fails while a run is under way.
    #[serde(default)]
    if_idle: bool,
}

/// Cancels the runs that are under way, unless asked to stop only if there are none.
pub async fn stop(State(daemon): Shared, Query(options): Query<StopOptions>) -> Reply<DaemonStatus> {
    let runs = daemon.runs.all();
    if options.if_idle && !runs.is_empty() {
        let message = format!("the daemon, version {}, is still busy with {} runs", blitz_wire::VERSION, runs.len());
        return Err(Code::VersionMismatch
            .error(message, "Wait for them, or end them with `blitz daemon stop`.")
            .into());
    }
    runs.iter().for_each(|live| live.cancel());
    daemon.leave.notify_one();
    Ok(Json(DaemonStatus { running: false, ..status(State(daemon)).await.0 }))
}

pub async fn doctor(State(daemon): Shared, Body(context): Body<Context>) -> Reply<Doctor> {
    blocking(daemon, move |daemon| crate::doctor::examine(daemon, &Caller::resolve(daemon, context)?)).await
}

pub async fn audit(State(daemon): Shared, Query(Limit { limit }): Query<Limit<100>>) -> Reply<Vec<AuditRecord>> {
    blocking(daemon, move |daemon| daemon.store.audit_records(limit)).await
}

pub async fn create_backup(State(daemon): Shared, Body(request): Body<BackupRequest>) -> Reply<Backup> {
    blocking(daemon, move |daemon| crate::backup::create_backup(&daemon.store, &daemon.paths, &request)).await
}

pub async fn verify(State(daemon): Shared) -> Reply<AuditReport> {
    blocking(daemon, |daemon| daemon.store.verify_audit()).await
}
