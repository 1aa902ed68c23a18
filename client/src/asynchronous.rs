//! The client for tokio. Short calls borrow a blocking thread, and a run holds none while it goes on.

use std::io::Read;
use std::os::fd::AsFd;

use blitz_wire::frame::{self, HEADER_BYTES, Kind, MAX_DATA_BYTES};
use blitz_wire::{DaemonStatus, RunRequest, RunResult, SkillRequest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::stream::{cut_short, opening};
use crate::{Canceller, Client, Event, Result, unavailable};

/// A [`Client`] whose calls are `async`.
///
/// ```no_run
/// # use blitz::{AsyncClient, Context, RunRequest};
/// # async fn example() -> blitz::Result<()> {
/// let request = RunRequest { command: vec!["date".into()], ..RunRequest::in_context(Context::current()) };
/// print!("{}", AsyncClient::from_env()?.run(&request).await?.stdout);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct AsyncClient(Client);

impl From<Client> for AsyncClient {
    fn from(client: Client) -> Self {
        Self(client)
    }
}

impl AsyncClient {
    /// See [`Client::from_env`].
    pub fn from_env() -> Result<Self> {
        Client::from_env().map(Self)
    }

    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let client = self.0.clone();
        tokio::task::spawn_blocking(move || work(&client)).await.map_err(unavailable)?
    }

    /// See [`Client::run`]. Dropping the future cancels the run.
    pub async fn run(&self, request: &RunRequest) -> Result<RunResult> {
        let mut request = RunRequest { capture: true, ..request.clone() };
        if request.detach {
            return self.blocking(move |client| client.run(&request)).await;
        }
        if request.input.is_none() {
            request.stdin.get_or_insert_default();
        }
        let mut stream = self.stream(&request).await?;
        loop {
            if let Event::Result(result) = stream.next_event().await? {
                return Ok(*result);
            }
        }
    }

    /// See [`Client::stream`].
    pub async fn stream(&self, request: &RunRequest) -> Result<AsyncRunStream> {
        let request = opening(request);
        let reader = self.blocking(move |client| client.send(&request)).await?.body.into_inner();
        let received = reader.buffer().to_vec();
        Ok(AsyncRunStream { socket: register(reader.into_inner())?, received, used: 0 })
    }

    /// See [`Client::diff`]. This one holds the whole patch in memory.
    pub async fn diff(&self, run: &str, binary: bool) -> Result<Vec<u8>> {
        let (run, mut patch) = (run.to_owned(), Vec::new());
        self.blocking(move |client| {
            client.diff(&run, binary)?.read_to_end(&mut patch).map_err(unavailable).map(|_| patch)
        })
        .await
    }

    /// See [`Client::skills_revision`].
    pub async fn skills_revision(&self, request: &SkillRequest) -> Result<Option<String>> {
        let request = request.clone();
        self.blocking(move |client| client.skills_revision(&request)).await
    }

    /// See [`Client::metrics`].
    pub async fn metrics(&self) -> Result<String> {
        self.blocking(Client::metrics).await
    }

    /// See [`Client::status`].
    pub async fn status(&self) -> Result<Option<DaemonStatus>> {
        self.blocking(Client::status).await
    }

    /// See [`Client::stop`].
    pub async fn stop(&self) -> Result<bool> {
        self.blocking(Client::stop).await
    }
}

fn register(socket: std::os::unix::net::UnixStream) -> Result<UnixStream> {
    socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).map_err(unavailable)
}

/// A run that is under way. Dropping it cancels the run.
pub struct AsyncRunStream {
    socket: UnixStream,
    received: Vec<u8>,
    /// How much of that has been given out.
    used: usize,
}

impl AsyncRunStream {
    /// Waits for the next event. Nothing is lost if the future is dropped, so it can be a branch of `select!`.
    pub async fn next_event(&mut self) -> Result<Event<'_>> {
        loop {
            let (start, rest) = (self.used + HEADER_BYTES, &self.received[self.used..]);
            let header = rest.first_chunk().copied().map(frame::parse_header);
            if let Some((kind, length)) = header.filter(|(_, length)| start + length <= self.received.len()) {
                self.used = start + length;
                match kind {
                    Some(kind) => return Event::decode(kind, &self.received[start..self.used]),
                    None => continue,
                }
            }
            self.received.drain(..std::mem::take(&mut self.used));
            self.received.reserve(128 << 10);
            if !self.socket.read_buf(&mut self.received).await.is_ok_and(|count| count > 0) {
                return Err(cut_short());
            }
        }
    }

    /// The script's stdin. Take it once, after [`Event::Started`]; until it is dropped, the script waits for more.
    pub fn input(&self) -> Result<AsyncInput> {
        let runtime = tokio::runtime::Handle::current();
        Ok(AsyncInput { socket: Some(register(self.duplicate()?)?), unsent: Default::default(), runtime })
    }

    /// A handle with which another task can cancel the run.
    pub fn canceller(&self) -> Result<Canceller> {
        self.duplicate().map(Canceller)
    }

    fn duplicate(&self) -> Result<std::os::unix::net::UnixStream> {
        self.socket.as_fd().try_clone_to_owned().map(Into::into).map_err(unavailable)
    }
}

/// Other handles may still hold the connection open.
impl Drop for AsyncRunStream {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }
}

/// A script's stdin. Dropping it ends the input.
pub struct AsyncInput {
    socket: Option<UnixStream>,
    /// The rest of a frame whose sending was given up. It must still go out before any other.
    unsent: std::collections::VecDeque<u8>,
    runtime: tokio::runtime::Handle,
}

impl AsyncInput {
    /// Waits while the script is not reading. Read events meanwhile, for the script may be waiting to write.
    pub async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(MAX_DATA_BYTES) {
            self.unsent.extend(frame::header(Kind::Stdin, chunk.len()));
            self.unsent.extend(chunk);
            if let Some(socket) = &mut self.socket {
                socket.write_all_buf(&mut self.unsent).await.map_err(|_| cut_short())?;
            }
        }
        Ok(())
    }
}

impl Drop for AsyncInput {
    fn drop(&mut self) {
        let (socket, mut unsent) = (self.socket.take(), std::mem::take(&mut self.unsent));
        unsent.extend(frame::header(Kind::Stdin, 0));
        self.runtime.spawn(async move { socket?.write_all_buf(&mut unsent).await.ok() });
    }
}
