//! What all routes share: reading requests, and giving every failure the same shape.

use std::pin::Pin;
use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use blitz_wire::seen::{InContext, NamesPaths, SEEN_HEADER};
use blitz_wire::{ErrorBody, HOME_HEADER, MAX_REQUEST_BYTES, Object, STOP_ROUTE, VERSION, VERSION_HEADER};
use serde::de::DeserializeOwned;

use super::vantage::Vantage;
use crate::caller::Caller;
use crate::daemon::{Daemon, Origin};
use crate::error::{Code, Error, Result};

pub type Shared = State<Arc<Daemon>>;
pub type Reply<T> = std::result::Result<Json<T>, Failure>;

pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

pub fn status_of(code: Code) -> StatusCode {
    use Code::*;
    match code {
        InvalidInput | InvalidSkill | InvalidSettings | Unsupported => StatusCode::BAD_REQUEST,
        PolicyDenied | NeedsApproval | ApprovalDenied => StatusCode::FORBIDDEN,
        NotFound | SkillNotFound | ScriptNotFound => StatusCode::NOT_FOUND,
        Conflict | VersionMismatch | GateFailed | BadSignature => StatusCode::CONFLICT,
        Expired => StatusCode::GONE,
        TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        OtherHome => StatusCode::MISDIRECTED_REQUEST,
        Busy => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (status_of(self.0.code), Json(ErrorBody { error: self.0 })).into_response()
    }
}

fn malformed(problem: impl std::fmt::Display) -> Failure {
    Code::InvalidInput
        .error(format!("the request is malformed: {problem}"), "/v1/openapi.json describes each request.")
        .into()
}

/// A JSON body, whatever its declared type. An empty one stands for `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned + NamesPaths, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> std::result::Result<Self, Failure> {
        let vantage = request.extensions().get::<Vantage>().copied().ok_or_else(crashed)?;
        let seen = request.headers().get(SEEN_HEADER).cloned();
        let bytes = Bytes::from_request(request, state).await.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                let message = format!("a request is limited to {} MB", MAX_REQUEST_BYTES >> 20);
                Code::TooLarge.error(message, "Stream large input, or pass it as a file.").into()
            }
            _ => malformed(rejection),
        })?;
        let Object(body) = serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(malformed)?;
        vantage.check(&body, seen.as_ref().and_then(|seen| seen.to_str().ok()))?;
        Ok(Self(body))
    }
}

/// The `{id}` of a route.
pub struct Id(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> std::result::Result<Self, Failure> {
        axum::extract::Path::from_request_parts(parts, state).await.map(|path| Self(path.0)).map_err(malformed)
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> std::result::Result<Self, Failure> {
        axum::extract::Query::try_from_uri(&parts.uri).map(|query| Self(query.0)).map_err(malformed)
    }
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
pub struct Limit<const USUAL: u32> {
    /// How many to give at most.
    #[serde(default = "usual::<USUAL>")]
    #[schemars(range(max = u32::MAX))]
    pub limit: u32,
}

fn usual<const USUAL: u32>() -> u32 {
    USUAL
}

/// Does `work` on a thread of its own. It goes on to its end even if the client leaves.
pub async fn blocking<T: Send + 'static>(
    daemon: Arc<Daemon>,
    work: impl FnOnce(&Daemon) -> Result<T> + Send + 'static,
) -> Reply<T> {
    let working = daemon.work();
    Ok(Json(tokio::task::spawn_blocking(move || work(&working.0)).await.map_err(|_| crashed())??))
}

/// The handler of a route whose work needs the caller's context.
pub fn in_context<R, T>(
    work: fn(&Daemon, &Caller, &R) -> Result<T>,
) -> impl Fn(Shared, Body<R>) -> Pin<Box<dyn Future<Output = Reply<T>> + Send>> + Clone
where
    R: InContext + Send + 'static,
    T: Send + 'static,
{
    move |State(daemon), Body(mut request)| {
        Box::pin(blocking(daemon, move |daemon| {
            work(daemon, &Caller::resolve(daemon, std::mem::take(request.context()))?, &request)
        }))
    }
}

pub fn crashed() -> Error {
    Code::Io.error("the daemon hit a bug while serving this", "Please report it, with $BLITZ_HOME/daemon.log.")
}

pub async fn admit(State(daemon): Shared, request: Request, next: Next) -> Response {
    let _working = daemon.work();
    if let Some(named) = request.headers().get(HOME_HEADER) {
        let named: std::ffi::OsString =
            std::os::unix::ffi::OsStringExt::from_vec(percent_encoding::percent_decode(named.as_bytes()).collect());
        if std::fs::canonicalize(named).ok().as_ref() != Some(&daemon.paths.home) {
            let message = format!("this daemon serves {}", crate::paths::shown(&daemon.paths.home));
            return Failure(Code::OtherHome.error(message, "Ask the daemon of the home that you mean."))
                .into_response();
        }
    }
    match request.headers().get(VERSION_HEADER) {
        Some(theirs) if theirs != VERSION && request.uri().path() != STOP_ROUTE => {
            let message =
                format!("the daemon is version {VERSION}, and the client is {}", theirs.to_str().unwrap_or("another"));
            let hint = match daemon.origin {
                Origin::Service => "Use the system's blitz, or set BLITZ_HOME for a daemon of your own.",
                _ => "Run `blitz daemon stop`, and install both from one release.",
            };
            Failure(Code::VersionMismatch.error(message, hint)).into_response()
        }
        _ => next.run(request).await,
    }
}

pub async fn no_route(method: Method, uri: Uri) -> Failure {
    Code::NotFound
        .error(format!("there is no route {method} {}", uri.path()), "/v1/openapi.json lists the routes.")
        .into()
}

pub async fn no_method(method: Method, uri: Uri) -> impl IntoResponse {
    (StatusCode::METHOD_NOT_ALLOWED, no_route(method, uri).await)
}
