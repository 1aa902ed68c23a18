//! The client library of blitzd. [`Client`] blocks, and [`AsyncClient`] has the same calls for tokio.
//!
//! ```no_run
//! use blitz::{Client, Context, RunRequest};
//!
//! let request = RunRequest { skill: Some("csv-summary".into()), ..RunRequest::in_context(Context::current()) };
//! let result = Client::from_env()?.run(&request)?;
//! print!("{}", result.stdout);
//! # Ok::<(), blitz::Error>(())
//! ```
//!
//! # Errors
//!
//! Every failure is an [`Error`]: a stable [`Code`], a message, and a hint that says what to do. A run that was
//! refused or stopped is still a [`RunResult`], with the error inside.
//!
//! ```
//! use blitz::{Client, Code};
//!
//! let error = Client::at("/nonexistent/daemon.sock").runs(10).unwrap_err();
//! assert_eq!(error.code, Code::DaemonUnavailable);
//! ```
//!
//! # Streaming and cancelling
//!
//! [`Client::stream`] gives a run's output as it comes. Dropping the stream cancels the run, and so does a
//! [`Canceller`], from any thread. `examples/` has a whole program for each kind of client.

#![warn(missing_docs)]

#[cfg(feature = "tokio")]
mod asynchronous;
mod calls;
mod client;
mod http;
mod launch;
mod restore;
mod stream;
#[cfg(feature = "tokens")]
mod tokens;

#[cfg(feature = "tokio")]
pub use asynchronous::{AsyncClient, AsyncInput, AsyncRunStream};
pub use blitz_wire::*;
pub use client::Client;
pub use stream::{Canceller, Event, Input, RunStream};
#[cfg(feature = "tokens")]
pub use tokens::{Place, Tokens};

/// What every call gives.
pub type Result<T> = std::result::Result<T, Error>;

fn unavailable(cause: impl std::fmt::Display) -> Error {
    let hint = "Try again. It logs to $BLITZ_HOME/daemon.log or, under systemd, to the journal.";
    Code::DaemonUnavailable.error(format!("lost the daemon: {cause}"), hint)
}
