//! The check that must pass between receiving data from a sandbox and forwarding it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

use crate::error::Result;

/// Succeeds if all that the sandbox produced before the call may leave it.
pub type Gate = Arc<dyn Fn() -> Result + Send + Sync>;

/// Checks the gate after each read, and at the end of the stream.
pub(super) struct GatedReader<R>(pub R, pub Gate);

impl<R: io::Read> io::Read for GatedReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1().map(|()| length).map_err(io::Error::other)
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for GatedReader<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let filled_length = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        Poll::Ready(self.1().map_err(io::Error::other).inspect_err(|_| buffer.set_filled(filled_length)))
    }
}
