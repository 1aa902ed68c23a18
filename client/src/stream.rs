//! A run whose input and output flow while it runs.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use blitz_wire::frame::{self, Buffer, HEADER_BYTES, Kind, MAX_DATA_BYTES};
use blitz_wire::{Approval, Error, RunRequest, RunResult};

use crate::http::{Request, post};
use crate::{Client, Result, unavailable};

/// A run that is under way. Dropping it cancels the run.
pub struct RunStream {
    reader: BufReader<UnixStream>,
    frame: Buffer,
}

/// What happens in a streamed run.
#[derive(Debug)]
pub enum Event<'a> {
    /// The run waits until this is answered, with [`Client::answer`].
    Approval(Approval),
    /// The script is starting, and may be sent its input. This is the run's id.
    Started(String),
    /// A line for the user.
    Note(String),
    /// A line from an installer.
    Progress(String),
    /// The next bytes of the script's stdout.
    Stdout(&'a [u8]),
    /// The next bytes of its stderr.
    Stderr(&'a [u8]),
    /// The last event.
    Result(Box<RunResult>),
}

impl<'a> Event<'a> {
    pub(crate) fn decode(kind: Kind, data: &'a [u8]) -> Result<Self> {
        let text = || String::from_utf8_lossy(data).into_owned();
        Ok(match kind {
            Kind::Stdin => return Err(unavailable("it sent a frame of input")),
            Kind::Stdout => Self::Stdout(data),
            Kind::Stderr => Self::Stderr(data),
            Kind::Started => Self::Started(text()),
            Kind::Progress => Self::Progress(text()),
            Kind::Note => Self::Note(text()),
            Kind::Approval => Self::Approval(serde_json::from_slice(data).map_err(unavailable)?),
            Kind::Result => Self::Result(serde_json::from_slice(data).map_err(unavailable)?),
        })
    }
}

pub(crate) fn cut_short() -> Error {
    unavailable("it ended during the run")
}

pub(crate) fn opening(request: &RunRequest) -> Request {
    post("/v1/runs", request).upgrading()
}

impl Client {
    /// Starts a run whose output comes as it is written.
    ///
    /// ```no_run
    /// # use blitz::{Client, Context, Event, RunRequest};
    /// let request = RunRequest { command: vec!["date".into()], ..RunRequest::in_context(Context::current()) };
    /// let mut stream = Client::from_env()?.stream(&request)?;
    /// let result = loop {
    ///     match stream.next_event()? {
    ///         Event::Started(_) => drop(stream.input()?),
    ///         Event::Stdout(bytes) => print!("{}", String::from_utf8_lossy(bytes)),
    ///         Event::Result(result) => break result,
    ///         _ => {}
    ///     }
    /// };
    /// # Ok::<(), blitz::Error>(())
    /// ```
    pub fn stream(&self, request: &RunRequest) -> Result<RunStream> {
        Ok(RunStream { reader: self.send(&opening(request))?.body.into_inner(), frame: Buffer::default() })
    }
}

impl RunStream {
    /// Waits for the next event.
    pub fn next_event(&mut self) -> Result<Event<'_>> {
        loop {
            let mut header = [0; HEADER_BYTES];
            self.reader.read_exact(&mut header).map_err(|_| cut_short())?;
            let (kind, length) = frame::parse_header(header);
            self.reader.read_exact(self.frame.first(length)).map_err(|_| cut_short())?;
            // A later version may add kinds.
            if let Some(kind) = kind {
                return Event::decode(kind, self.frame.first(length));
            }
        }
    }

    /// The script's stdin. Take it once, after [`Event::Started`]; until it is dropped, the script waits for more.
    pub fn input(&self) -> Result<Input> {
        self.reader.get_ref().try_clone().map(Input).map_err(unavailable)
    }

    /// A handle with which another thread can cancel the run.
    pub fn canceller(&self) -> Result<Canceller> {
        self.reader.get_ref().try_clone().map(Canceller).map_err(unavailable)
    }
}

/// Other handles may still hold the connection open.
impl Drop for RunStream {
    fn drop(&mut self) {
        let _ = self.reader.get_ref().shutdown(Shutdown::Both);
    }
}

/// A script's stdin. Dropping it ends the input.
pub struct Input(UnixStream);

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_DATA_BYTES)];
        if !bytes.is_empty() {
            self.0.write_all(&frame::header(Kind::Stdin, bytes.len()))?;
            self.0.write_all(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Hangs up when the run is over.
impl AsFd for Input {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        let _ = self.0.write_all(&frame::header(Kind::Stdin, 0));
    }
}

/// Cancels a run from any thread. Its stream still ends with a result.
pub struct Canceller(pub(crate) UnixStream);

impl Canceller {
    /// Returns at once.
    pub fn cancel(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
