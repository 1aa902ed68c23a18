//! The streams on the broker, and setting them up.

use std::time::Duration;

use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::object_store::ObjectStore;
use async_nats::jetstream::stream::{self, DiscardPolicy};
use blitz::Result;
use futures_util::TryFutureExt;

use crate::Broker;
use crate::broker::{SILENCE, lost};
use crate::messages::{BATCH, DONE, JOB, RESULT};

pub(super) const JOBS: &str = "BLITZ_JOBS";
pub(super) const RESULTS: &str = "BLITZ_RESULTS";
pub(super) const BUCKET: &str = "blitz";
pub(super) const CONSUMER: &str = "workers";

const USUAL_KEEP: Duration = Duration::from_secs(7 * 24 * 3600);

/// What is not given stays as the broker has it.
#[derive(Clone, Copy, Default)]
pub struct Storage {
    /// How long results are kept.
    pub keep: Option<Duration>,
    pub replicas: Option<usize>,
}

impl Broker {
    /// Makes what is missing, and gives the queue. The object store comes last, for it shows that all is there.
    pub(crate) async fn set_up(&self, storage: Storage) -> Result<PullConsumer> {
        let keep = storage.keep.unwrap_or(USUAL_KEEP);
        let config = |name: &str, prefixes: &[&str], max_age: Duration| stream::Config {
            name: name.into(),
            subjects: prefixes.iter().map(|prefix| format!("{prefix}>")).collect(),
            max_age,
            duplicate_window: Duration::from_millis(100),
            discard: DiscardPolicy::New,
            allow_direct: true,
            num_replicas: storage.replicas.unwrap_or(1),
            ..Default::default()
        };
        let jobs = stream::Config {
            retention: stream::RetentionPolicy::WorkQueue,
            max_messages_per_subject: 1,
            discard_new_per_subject: true,
            ..config(JOBS, &[JOB], Duration::ZERO)
        };
        let republish =
            stream::Republish { source: format!("{RESULT}>"), destination: format!("{DONE}>"), headers_only: false };
        let results = stream::Config { republish: Some(republish), ..config(RESULTS, &[RESULT, BATCH], keep) };
        // An object is reused for the first half of its time, and so outlasts whatever names it.
        let subjects = ["C", "M"].map(|kind| format!("$O.{BUCKET}.{kind}."));
        let objects = config(&format!("OBJ_{BUCKET}"), &subjects.each_ref().map(String::as_str), keep * 2);

        self.ensure(jobs, storage).await?;
        let consumer = pull::Config {
            durable_name: Some(CONSUMER.into()),
            ack_wait: SILENCE,
            max_ack_pending: -1,
            max_waiting: 1 << 20,
            ..Default::default()
        };
        let queue = self.jobs.get_or_create_consumer(CONSUMER, consumer).await.map_err(lost)?;
        self.ensure(results, storage).await?;
        self.ensure(stream::Config { allow_rollup: true, ..objects }, storage).await.map(|()| queue)
    }

    async fn ensure(&self, wanted: stream::Config, storage: Storage) -> Result<()> {
        let found = self.context.get_or_create_stream(wanted.clone()).await.map_err(lost)?.cached_info().config.clone();
        let max_age = storage.keep.map_or(found.max_age, |_| wanted.max_age);
        let config =
            stream::Config { max_age, num_replicas: storage.replicas.unwrap_or(found.num_replicas), ..found.clone() };
        if config != found {
            self.context.update_stream(config).await.map_err(lost)?;
        }
        Ok(())
    }

    /// Sets the broker up, if nobody has.
    pub(crate) async fn objects(&self) -> Result<&(ObjectStore, Duration)> {
        let open = async || {
            let stream = self.context.get_stream(format!("OBJ_{BUCKET}"));
            let (store, stream) = tokio::join!(self.context.get_object_store(BUCKET), stream);
            Ok((store.map_err(lost)?, stream.map_err(lost)?.cached_info().config.max_age))
        };
        let open_or_make = || async {
            match open().await {
                Err(_) => self.set_up(Storage::default()).and_then(|_| open()).await,
                opened => opened,
            }
        };
        self.objects.get_or_try_init(open_or_make).await
    }
}
