//! Jobs and results, as the streams hold them.

use async_nats::Subscriber;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{DirectGetErrorKind, LastRawMessageErrorKind, Stream};
use blitz::Result;
use serde::Serialize;

use crate::Broker;
use crate::broker::lost;
use crate::messages::{DONE, JOB, RESULT};
use crate::streams::CONSUMER;

impl Broker {
    /// Stores a result or a batch's record. False if its subject has one, which then stands.
    pub(crate) async fn record(&self, subject: &str, body: &impl Serialize) -> Result<bool> {
        let message =
            PublishMessage::build().payload(self.encode(body).await?.into()).expected_last_subject_sequence(0);
        self.persist(|| async {
            match self.context.send_publish(subject.to_owned(), message.clone()).await.map_err(lost)?.await {
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(false),
                stored => stored.map(|_| true).map_err(lost),
            }
        })
        .await
    }

    /// Not yet decoded.
    pub(crate) async fn recorded(&self, subject: &str) -> Result<Option<Vec<u8>>> {
        self.persist(|| async {
            match self.results.direct_get_last_for_subject(subject).await {
                Err(error) if error.kind() == DirectGetErrorKind::NotFound => Ok(None),
                found => found.map(|message| Some(message.payload.into())).map_err(lost),
            }
        })
        .await
    }

    /// The stream takes no second message for a job that it still has.
    pub(crate) async fn enqueue(&self, id: &str, job: &impl Serialize) -> Result<()> {
        let bytes = self.encode(job).await?;
        self.persist(|| async {
            match self.context.publish(format!("{JOB}{id}"), bytes.clone().into()).await.map_err(lost)?.await {
                Err(error) if !self.is_known(id).await? => Err(lost(error)),
                _ => Ok(()),
            }
        })
        .await
    }

    async fn place_in_queue(&self, id: &str) -> Result<Option<u64>> {
        last_place(&self.jobs, &format!("{JOB}{id}")).await
    }

    /// Whether it waits or runs.
    pub(crate) async fn is_queued(&self, id: &str) -> Result<bool> {
        self.persist(|| async {
            let Some(sequence) = self.place_in_queue(id).await? else { return Ok(false) };
            // A server that crashed can keep a message that it will never deliver again, which would bar its id for good.
            let is_stranded =
                sequence <= self.jobs.consumer_info(CONSUMER).await.map_err(lost)?.ack_floor.stream_sequence;
            if is_stranded {
                let _ = self.jobs.delete_message(sequence).await;
            }
            Ok(!is_stranded)
        })
        .await
    }

    /// For a job that has its result. If this fails, a worker finds that and passes the job over.
    pub(crate) async fn dequeue(&self, id: &str) {
        if let Ok(Some(sequence)) = self.place_in_queue(id).await {
            let _ = self.jobs.delete_message(sequence).await;
        }
    }

    pub(crate) async fn last_result(&self, batch: &str) -> Result<Option<u64>> {
        self.persist(|| async { last_place(&self.results, &format!("{RESULT}{batch}.*")).await }).await
    }

    /// Those after `last` stay.
    pub(crate) async fn forget_results(&self, batch: &str, last: u64) -> Result<()> {
        self.persist(|| async {
            self.results.purge().filter(format!("{RESULT}{batch}.*")).sequence(last + 1).await.map(drop).map_err(lost)
        })
        .await
    }

    /// The queue is asked first, since a job leaves it only after its result is stored.
    pub(crate) async fn is_known(&self, id: &str) -> Result<bool> {
        Ok(self.is_queued(id).await? || self.recorded(&format!("{RESULT}{id}")).await?.is_some())
    }

    /// Gets the job's result when that is stored, unless the connection is down just then.
    pub(crate) async fn listen(&self, id: &str) -> Result<Subscriber> {
        self.client.subscribe(format!("{DONE}{id}")).await.map_err(lost)
    }

    /// How many jobs wait or run.
    pub async fn backlog(&self) -> Result<u64> {
        self.objects().await?;
        self.jobs
            .consumer_info(CONSUMER)
            .await
            .map(|queue| queue.num_pending + queue.num_ack_pending as u64)
            .map_err(lost)
    }
}

async fn last_place(stream: &Stream<()>, subject: &str) -> Result<Option<u64>> {
    match stream.get_last_raw_message_by_subject(subject).await {
        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
        found => found.map(|message| Some(message.sequence)).map_err(lost),
    }
}
