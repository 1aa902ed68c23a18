//! The connection to NATS, and the messages that cross it.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::connection::State;
use async_nats::jetstream::object_store::ObjectStore;
use async_nats::jetstream::stream::Stream;
use async_nats::{ConnectErrorKind, Event, jetstream};
use blitz::{Code, Error, Result};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{OnceCell, watch};

use crate::Address;
use crate::messages::{self, WORKERS, WorkerView};
use crate::streams::{JOBS, RESULTS};

/// A job whose worker has been silent for this long goes to another.
pub const SILENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(120);
const ROLL_CALL: Duration = Duration::from_millis(300);

pub struct Broker {
    pub(crate) client: async_nats::Client,
    pub(crate) context: jetstream::Context,
    pub(crate) jobs: Stream<()>,
    pub(crate) results: Stream<()>,
    /// With how long it keeps an object.
    pub(crate) objects: OnceCell<(ObjectStore, Duration)>,
    reconnections: watch::Receiver<()>,
    /// How long a lost broker is waited for, in the middle of some work.
    pub(crate) patience: Duration,
    /// The objects that are being stored. A second put of one would pull it from under its first readers.
    pub(crate) storing: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

pub fn lost(error: impl Display) -> Error {
    let hint = "Check that the server runs, with JetStream (`nats-server -js`) and room to store.";
    Code::BrokerUnavailable.error(format!("the broker failed: {error}"), hint)
}

impl Broker {
    /// `tell` hears when the connection is lost and found.
    pub async fn connect(address: &Address, tell: fn(String)) -> Result<Self> {
        let (sender, reconnections) = watch::channel(());
        let was_lost = std::sync::atomic::AtomicBool::new(false);
        let on_event = move |event| {
            let is_lost = matches!(event, Event::Disconnected);
            match event {
                Event::Connected | Event::Disconnected
                    if was_lost.swap(is_lost, std::sync::atomic::Ordering::Relaxed) == is_lost => {}
                Event::Disconnected => tell("lost the broker, and waiting for it".into()),
                Event::Connected => {
                    sender.send_replace(());
                    tell("the broker is back".into());
                }
                Event::ServerError(error) => tell(format!("the broker says: {error}")),
                _ => {}
            }
            std::future::ready(())
        };
        let delay = |attempts: usize| Duration::from_millis(50 * (attempts.saturating_sub(1) as u64).min(20));
        let options = address.options()?.name("blitz").event_callback(on_event).reconnect_delay_callback(delay);
        let client = options.ping_interval(SILENCE).connect(&address.servers[..]).await.map_err(|error| {
            let message = format!("could not reach the broker at {address}: {error}");
            let cause =
                std::error::Error::source(&error).and_then(|cause| cause.downcast_ref().map(std::io::Error::kind));
            match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    Code::InvalidSettings.error(message, "Check the login in NATS_URL, or NATS_CREDS.")
                }
                // A handshake that fails comes as invalid data.
                kind if kind == ConnectErrorKind::Tls || cause == Some(std::io::ErrorKind::InvalidData) => {
                    Code::InvalidSettings.error(message, "Check NATS_CA, NATS_CERT and NATS_KEY.")
                }
                _ => Code::BrokerUnavailable.error(message, "Check NATS_URL, and that `nats-server -js` runs there."),
            }
        })?;
        let context = jetstream::new(client.clone());
        let jobs = context.get_stream_no_info(JOBS).await.map_err(lost)?;
        let results = context.get_stream_no_info(RESULTS).await.map_err(lost)?;
        Ok(Self {
            client,
            context,
            jobs,
            results,
            objects: OnceCell::new(),
            reconnections,
            patience: PATIENCE,
            storing: Mutex::default(),
        })
    }

    /// Ends when the connection has next been lost and found. What was asked before then may never be answered.
    pub(crate) async fn reconnected(&self) {
        let mut reconnections = self.reconnections.clone();
        reconnections.mark_unchanged();
        if reconnections.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Repeats a step that does no harm twice: for as long as the broker is away, and a few times while it is there.
    pub(crate) async fn persist<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> Result<T> {
        let (mut pauses, mut since) = ([100, 500, 2000].into_iter(), None);
        loop {
            let outcome = tokio::select! {
                outcome = step() => outcome,
                () = self.reconnected() => continue,
            };
            let is_away = self.client.connection_state() != State::Connected;
            let pause = match &outcome {
                Err(error) if error.code != Code::BrokerUnavailable => None,
                Err(_) if is_away => (since.get_or_insert_with(Instant::now).elapsed() < self.patience).then_some(200),
                Err(_) => pauses.next(),
                Ok(_) => None,
            };
            let Some(pause) = pause else { return outcome };
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }

    /// The most that a message carries by itself.
    pub(crate) fn message_bytes(&self) -> usize {
        (self.client.server_info().max_payload / 2).min(512 << 10)
    }

    pub(crate) async fn encode(&self, body: &impl Serialize) -> Result<Vec<u8>> {
        let bytes = messages::encode(Some(body), None);
        if bytes.len() <= self.message_bytes() {
            return Ok(bytes);
        }
        Ok(messages::encode(None::<&()>, Some(self.put_message(&bytes).await?)))
    }

    pub(crate) async fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        match messages::decode(bytes)? {
            Ok(body) => Ok(body),
            Err(object) => messages::decode(&self.get_message(&object).await?)?.map_err(blitz::Contents::damaged),
        }
    }

    /// Those that answer in time, by name.
    pub async fn workers(&self) -> Result<Vec<WorkerView>> {
        let inbox = self.client.new_inbox();
        let mut answers = self.client.subscribe(inbox.clone()).await.map_err(lost)?;
        self.client.publish_with_reply(WORKERS, inbox, Vec::new().into()).await.map_err(lost)?;
        let mut workers = Vec::<WorkerView>::new();
        // A status means that nobody listens.
        while let Some(answer) =
            tokio::time::timeout(ROLL_CALL, answers.next()).await.ok().flatten().filter(|it| it.status.is_none())
        {
            workers.extend(serde_json::from_slice(&answer.payload).ok());
        }
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(workers)
    }
}
