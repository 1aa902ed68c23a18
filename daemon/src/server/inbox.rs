//! A user's daemon's end of its channel from the system service.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use blitz_sandbox::Channel;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::caller::Policies;
use crate::error::Error;
use crate::service::Delivery;

/// A daemon that cannot start stays this long, so that a client in a loop does not have the service start thousands.
const LINGER: Duration = Duration::from_secs(1);

pub struct Inbox(Channel);

impl Inbox {
    pub fn open() -> io::Result<Self> {
        let channel = Channel::from_stdin()?;
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(Self(channel))
    }

    /// The next connection, after putting in force any settings that came before it. `None` once no more will come.
    /// It never waits: [`ErrorKind::WouldBlock`] says that there is none yet.
    pub(super) fn next(&self, policies: &Policies) -> io::Result<Option<UnixStream>> {
        loop {
            match self.0.receive_with_fds().map(|(delivery, mut fds)| (delivery, fds.pop())) {
                Ok((Delivery::Connection, Some(fd))) => return Ok(Some(fd.into())),
                Ok((Delivery::Settings(status), Some(fd))) => policies.take_system(&File::from(fd), status)?,
                // This process is out of descriptors, so the kernel has dropped it.
                Ok((Delivery::Connection, None)) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                // That includes settings that were dropped. The next daemon will get them.
                _ => return Ok(None),
            }
        }
    }

    pub(super) fn handle(&self) -> io::Result<tokio::net::UnixStream> {
        UnixStream::from(self.0.as_fd().try_clone_to_owned()?).try_into()
    }

    pub(super) fn wait(&self, most: Duration) {
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Timespec::try_from(most).ok().as_ref());
    }

    /// What has been sent can still be had. For anything later, the service starts another daemon.
    pub(super) fn close(&self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Read);
    }

    /// `waiting` are those that have been taken from it already.
    pub fn turn_all_away(&self, waiting: Vec<UnixStream>, error: &Error) {
        tracing::error!(error = ?error.message, "could not start");
        let (since, mut refusals) = (Instant::now(), crate::api::Refusals::default());
        waiting.into_iter().for_each(|client| drop(refusals.add(client, error.clone())));
        loop {
            match self.next(&Policies::default()) {
                Ok(Some(client)) => drop(refusals.add(client, error.clone())),
                Ok(None) => return,
                Err(_) if since.elapsed() > LINGER => self.close(),
                Err(_) => self.wait(LINGER),
            }
        }
    }
}
