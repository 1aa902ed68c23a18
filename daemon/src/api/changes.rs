//! Looking at a run's changes, and deciding on them.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use blitz_wire::{Applied, ApplyRequest, ChangeStat, Preview, UndoRequest};
use hyper::body::{Frame, SizeHint};

use super::openapi::{Described, Schemas, answer};
use super::plumbing::{Body, Failure, Id, Query, Reply, Shared, blocking};
use crate::changes::{Holder, Pack, patch};
use crate::error::Doing;

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct DiffOptions {
    /// If false, binary files are only named.
    binary: bool,
}

impl Default for DiffOptions {
    fn default() -> Self {
        Self { binary: true }
    }
}

/// The patch goes through a file, so that its size costs no memory and a failure comes before the first byte.
pub async fn diff(State(daemon): Shared, Id(id): Id, Query(options): Query<DiffOptions>) -> Result<FileBody, Failure> {
    let written = blocking(daemon, move |daemon| {
        let set = Holder::load(daemon, &id)?.map(|held| held.set).unwrap_or_default();
        let write = || {
            let mut file = tempfile::tempfile_in(&daemon.paths.temporary)?;
            let mut out = BufWriter::with_capacity(256 << 10, &mut file);
            patch::write(&set, |_| true, &Pack::open(&Holder::pack_path(daemon, &id)), options.binary, &mut out)?;
            out.flush()?;
            drop(out);
            let length = file.stream_position()?;
            file.rewind().map(|()| FileBody(file.take(length)))
        };
        write().doing("write the patch")
    });
    Ok(written.await?.0)
}

/// Reads block, but only on the page cache: the file has just been written.
pub struct FileBody(io::Take<File>);

const PATCH: &str = "text/x-diff";

impl IntoResponse for FileBody {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, PATCH)], axum::body::Body::new(self)).into_response()
    }
}

impl Described for FileBody {
    fn describe(_: &mut Schemas, operation: &mut serde_json::Value) {
        answer(operation, PATCH, serde_json::json!({"type": "string"}));
    }
}

impl hyper::body::Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut chunk = Vec::with_capacity(256 << 10);
        let read = self.0.by_ref().take(256 << 10).read_to_end(&mut chunk);
        Poll::Ready(read.map(|count| (count > 0).then(|| Frame::data(chunk.into()))).transpose())
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.limit())
    }
}

pub async fn stat(State(daemon): Shared, Id(id): Id) -> Reply<Vec<ChangeStat>> {
    blocking(daemon, move |daemon| {
        let set = Holder::load(daemon, &id)?.map(|held| held.set).unwrap_or_default();
        let pack = Pack::open(&Holder::pack_path(daemon, &id));
        let stats = set
            .listed(|_| true)
            .into_iter()
            .map(|(entry, change)| Ok(ChangeStat { lines: patch::count_lines(&set, entry, &pack)?, change }));
        stats.collect::<io::Result<_>>().doing("count the changed lines")
    })
    .await
}

pub async fn apply(State(daemon): Shared, Id(id): Id, Body(request): Body<ApplyRequest>) -> Reply<Applied> {
    blocking(daemon, move |daemon| daemon.holder.apply(daemon, &id, &request)).await
}

pub async fn preview_apply(State(daemon): Shared, Id(id): Id, Body(request): Body<ApplyRequest>) -> Reply<Preview> {
    blocking(daemon, move |daemon| daemon.holder.preview_apply(daemon, &id, &request)).await
}

pub async fn preview_undo(State(daemon): Shared, Body(request): Body<UndoRequest>) -> Reply<Preview> {
    blocking(daemon, move |daemon| daemon.holder.preview_undo(daemon, &request)).await
}

pub async fn discard(State(daemon): Shared, Id(id): Id) -> Reply<Applied> {
    blocking(daemon, move |daemon| daemon.holder.discard(daemon, &id)).await
}

pub async fn undo(State(daemon): Shared, Body(request): Body<UndoRequest>) -> Reply<Applied> {
    blocking(daemon, move |daemon| daemon.holder.undo(daemon, &request)).await
}
