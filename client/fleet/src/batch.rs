//! Jobs that have been submitted: how they stand, their results, and cancelling them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use blitz::{AsyncClient, Code, Contents, Context, Error, JobOrigin, ReceiveRequest, Result, RunResult, spelled};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::messages::{BATCH, Outcome, RESULT, Record, id_of};
use crate::{Broker, Spool, may_pass};

/// How many jobs are looked at or waited for at once. Workers take them in the same order.
const WINDOW: usize = 128;
/// A result is looked for this often, in case its notice was missed.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const RECEIVING: usize = 4;

pub struct Batch {
    pub id: String,
    pub jobs: Vec<String>,
    /// Whether it was submitted or named as a job, and not as a batch of one.
    pub is_one_job: bool,
    /// Only of one that this process has submitted: each job's workspace.
    pub(crate) places: Vec<Context>,
}

#[derive(Serialize)]
pub struct JobState {
    pub id: String,
    /// `queued`, `running`, `missing`, or its result's status.
    pub status: String,
    pub exit_code: Option<i32>,
    pub worker: Option<String>,
    pub attempts: u32,
    pub error: Option<Error>,
}

#[derive(Serialize)]
pub struct Summary {
    pub id: String,
    /// How many jobs have each status.
    pub counts: BTreeMap<String, usize>,
    pub jobs: Vec<JobState>,
}

impl Batch {
    pub(crate) fn of(id: String, record: &Record) -> Self {
        let job =
            |number| record.keyed.get(&number).map_or(format!("{id}.{number}"), |key| format!("{}.1", id_of(key)));
        Self {
            jobs: (1..=record.jobs.min(crate::lines::MAX_LINES)).map(job).collect(),
            id,
            is_one_job: record.is_one_job,
            places: Vec::new(),
        }
    }

    /// By a batch's id or key, or one job's id.
    pub async fn find(broker: &Broker, text: &str) -> Result<Self> {
        broker.objects().await?;
        let job = text.rsplit_once('.').and_then(|(batch, number)| Some((batch, Some(number.parse::<usize>().ok()?))));
        for (key, number) in [(text, None)].into_iter().chain(job) {
            let Some(bytes) = broker.recorded(&format!("{BATCH}{}", id_of(key))).await? else { continue };
            let batch = Self::of(id_of(key), &broker.decode(&bytes).await?);
            match number.map(|number| batch.jobs.get(number.wrapping_sub(1)).cloned()) {
                None => return Ok(batch),
                Some(Some(id)) => return Ok(Self { jobs: vec![id.clone()], id, is_one_job: true, ..batch }),
                Some(None) => {}
            }
        }
        Err(Code::NotFound
            .error(format!("the broker has no batch or job `{text}`"), "Check the id. It may have expired."))
    }

    pub async fn summary(&self, broker: &Broker) -> Result<Summary> {
        let workers = broker.workers().await?;
        let running = HashMap::<_, _>::from_iter(
            workers.iter().flat_map(|worker| worker.running.iter().map(|id| (id, &worker.name))),
        );
        let state = async |id: &String| {
            let is_queued = broker.is_queued(id).await?;
            let (status, outcome) = match broker.recorded(&format!("{RESULT}{id}")).await? {
                Some(bytes) => {
                    let outcome = broker.decode(&bytes).await.unwrap_or_else(Outcome::failed);
                    (spelled(&outcome.status), outcome)
                }
                None => match running.get(id) {
                    Some(name) => ("running".into(), Outcome { worker: Some(name.to_string()), ..Outcome::default() }),
                    None => (if is_queued { "queued" } else { "missing" }.into(), Outcome::default()),
                },
            };
            let Outcome { exit_code, worker, attempts, error, .. } = outcome;
            Ok::<_, Error>(JobState { id: id.clone(), status, exit_code, worker, attempts, error })
        };
        let jobs: Vec<JobState> = stream::iter(&self.jobs).map(state).buffered(WINDOW).try_collect().await?;
        let mut counts = BTreeMap::new();
        jobs.iter().for_each(|job| *counts.entry(job.status.clone()).or_default() += 1);
        Ok(Summary { id: self.id.clone(), counts, jobs })
    }

    /// Makes that the result of each job that has none, and says of how many. Their workers hear of it, and stop.
    pub async fn cancel(&self, broker: &Broker) -> Result<usize> {
        let outcome =
            &Outcome::failed(Code::Cancelled.error("the job was cancelled", "Submit it again, under a new key."));
        let cancel = async |id: &String| {
            let was_open = broker.record(&format!("{RESULT}{id}"), outcome).await?;
            broker.dequeue(id).await;
            Ok(was_open)
        };
        // The last go first, so that a worker that is set free finds none of them left to start.
        let cancelled = stream::iter(self.jobs.iter().rev()).map(cancel).buffered(WINDOW);
        cancelled.try_fold(0, async |count, was_open| Ok(count + usize::from(was_open))).await
    }

    /// Waits for each result, and gives it with its job's place. The daemon then has it as a run of its own.
    pub fn results<'a>(
        &'a self,
        broker: &'a Broker,
        client: &'a AsyncClient,
        caller: &'a Context,
    ) -> impl Stream<Item = Result<(usize, RunResult)>> + 'a {
        let turns = std::rc::Rc::new(Semaphore::new(RECEIVING));
        let each = move |(index, id): (usize, &'a String)| {
            let turns = turns.clone();
            async move {
                let outcome = wait(broker, id).await?;
                let job = JobOrigin { id: id.clone(), worker: outcome.worker.clone(), attempts: outcome.attempts };
                // The broker is never asked where a workspace is.
                let context = Context { env: caller.env.clone(), ..self.places.get(index).unwrap_or(caller).clone() };
                let _turn = turns.acquire().await;
                let result = match receive(broker, client, context, &job, outcome).await {
                    Err(error) if may_pass(&error) => return Err(error),
                    received => received.unwrap_or_else(RunResult::failed),
                };
                Ok((index, RunResult { job: Some(job), ..result }))
            }
        };
        stream::iter(self.jobs.iter().enumerate()).map(each).buffer_unordered(WINDOW)
    }
}

async fn wait(broker: &Broker, id: &str) -> Result<Outcome> {
    let (mut notices, mut is_queued) = (broker.listen(id).await?, true);
    let bytes = loop {
        if let Some(bytes) = broker.recorded(&format!("{RESULT}{id}")).await? {
            break bytes;
        }
        if !is_queued {
            let message = format!("the job {id} was never sent, or its result has expired");
            return Ok(Outcome::failed(
                Code::Expired.error(message, "Submit the same again, with --key and the batch's id."),
            ));
        }
        tokio::select! {
            Some(notice) = notices.next() => break notice.payload.into(),
            () = broker.reconnected() => {}
            () = tokio::time::sleep(LOOK_EVERY) => is_queued = broker.is_queued(id).await?,
        }
    };
    match broker.decode(&bytes).await {
        Err(error) if error.code != Code::BrokerUnavailable => Ok(Outcome::failed(error)),
        decoded => decoded,
    }
}

async fn receive(
    broker: &Broker,
    client: &AsyncClient,
    context: Context,
    job: &JobOrigin,
    outcome: Outcome,
) -> Result<RunResult> {
    let missing = || outcome.error.unwrap_or_else(|| Contents::damaged("its result has none"));
    let (parcel, spool) = (outcome.parcel.ok_or_else(missing)?, Spool::new());
    if parcel.objects.is_empty() {
        spool.make()?;
        broker.download_parcel(&spool.0, &parcel.id).await?;
    }
    client.receive(&ReceiveRequest { context, folder: (&spool.0).into(), parcel, job: job.clone() }).await
}
