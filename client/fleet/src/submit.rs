//! Sending jobs. Sending them again under the same key sends only those that are missing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use blitz::{AsyncClient, Code, Context, Result, ShipRequest, Shipped};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::messages::{BATCH, Job, Outcome, RESULT, Record, hash, id_of};
use crate::{Batch, Broker, Line, Spool, may_pass};

const AT_ONCE: usize = 16;

pub struct Submission<'a> {
    pub key: Option<&'a str>,
    pub lines: &'a [Result<Line>],
    /// Whether it was asked for as a job, and not as a batch of one.
    pub is_one_job: bool,
}

/// Gives the batch once the broker has all of it. `claimed` hears its id before any job is sent.
pub async fn submit(
    broker: &Broker,
    client: &AsyncClient,
    caller: &Context,
    Submission { key, lines, is_one_job }: Submission<'_>,
    claimed: impl FnOnce(&str),
) -> Result<Batch> {
    let id = key.map_or_else(|| format!("{:.16}", hash(uuid::Uuid::new_v4())), id_of);
    let written = |line: &Line| json!([line.fingerprint(), line.key]).to_string();
    let fingerprint = match lines {
        [Ok(only)] if is_one_job => only.fingerprint(),
        _ => hash(Vec::from_iter(lines.iter().map(|line| line.as_ref().map(written).unwrap_or_default())).join("\n")),
    };
    let sender = Sender { broker, client, caller, parcels: RefCell::default() };
    let claims = async {
        broker.objects().await?;
        // A line whose key is another request's keeps its place in this batch, and fails there.
        let claiming = stream::iter(lines).map(|line| claim_line(broker, line));
        let lines: Vec<Result<&Line>> = claiming.buffered(AT_ONCE).try_collect().await?;
        let key_of =
            |(index, line): (usize, &Result<&Line>)| Some((index + 1, id_of(line.as_ref().ok()?.key.as_ref()?)));
        let keyed = lines.iter().enumerate().filter_map(key_of).collect();
        let record = Record { fingerprint, jobs: lines.len(), keyed, is_one_job };
        claim(broker, &id, &record, key.is_some()).await.map(|earlier| (lines, record, earlier))
    };
    // A job that is sure to be new is packed meanwhile.
    let packing = async {
        if let ([Ok(only @ Line { key: None, .. })], None) = (lines, key) {
            let _ = sender.job(only).await;
        }
    };
    let (lines, record, earlier) = tokio::join!(packing, claims).1?;
    claimed(&id);

    let mut batch = Batch { is_one_job, ..Batch::of(id, earlier.as_ref().unwrap_or(&record)) };
    let sent = stream::iter(lines.iter().zip(&batch.jobs)).map(|(line, id)| sender.send(id, line, earlier.is_none()));
    sent.buffered(AT_ONCE).try_collect::<()>().await?;
    let place = Context { env: Default::default(), ..caller.clone() };
    batch.places = lines.iter().map(|line| line.as_ref().map_or(place.clone(), |line| line.context(&place))).collect();
    Ok(batch)
}

async fn claim_line<'a>(broker: &Broker, line: &'a Result<Line>) -> Result<Result<&'a Line>> {
    let Ok(line @ Line { key: Some(key), .. }) = line else { return Ok(line.as_ref().map_err(Clone::clone)) };
    let record = Record { fingerprint: line.fingerprint(), jobs: 1, is_one_job: true, ..Record::default() };
    match claim(broker, &id_of(key), &record, true).await {
        Err(error) if error.code != Code::Conflict => Err(error),
        claimed => Ok(claimed.map(|_| line)),
    }
}

/// Gives the earlier record, if the key has been used for the same requests.
async fn claim(broker: &Broker, id: &str, record: &Record, may_be_used: bool) -> Result<Option<Record>> {
    let subject = format!("{BATCH}{id}");
    let used = || Code::Conflict.error(format!("the key {id} has been used for other requests"), "Choose a new key.");
    // A record expires before the jobs and results that came after it, which must not pass for the new ones.
    if may_be_used && broker.recorded(&subject).await?.is_none() {
        // A job leaves the queue only after its result is stored, and the record may have come meanwhile.
        let (is_queued, last) = (broker.is_queued(&format!("{id}.*")).await?, broker.last_result(id).await?);
        match (broker.recorded(&subject).await?, last) {
            (None, _) if is_queued => return Err(used()),
            (None, Some(last)) => broker.forget_results(id, last).await?,
            _ => {}
        }
    }
    if broker.record(&subject, record).await? {
        return Ok(None);
    }
    let earlier: Record = broker.decode(&broker.recorded(&subject).await?.unwrap_or_default()).await?;
    if earlier.fingerprint == record.fingerprint { Ok(Some(earlier)) } else { Err(used()) }
}

struct Sender<'a> {
    broker: &'a Broker,
    client: &'a AsyncClient,
    caller: &'a Context,
    /// Jobs that ask for the same files get them as they were at one moment, packed once.
    parcels: RefCell<HashMap<String, Rc<OnceCell<Result<Shipped>>>>>,
}

impl Sender<'_> {
    /// A job that cannot be sent gets that as its result, unless the fault may pass.
    async fn send(&self, id: &str, line: &Result<&Line>, batch_is_new: bool) -> Result<()> {
        let is_new = batch_is_new && !line.as_ref().is_ok_and(|line| line.key.is_some());
        if !is_new && self.broker.is_known(id).await? {
            return Ok(());
        }
        match async { self.broker.enqueue(id, &self.job(line.clone()?).await?).await }.await {
            Err(error) if !may_pass(&error) => {
                self.broker.record(&format!("{RESULT}{id}"), &Outcome::failed(error)).await.map(drop)
            }
            sent => sent,
        }
    }

    async fn job(&self, line: &Line) -> Result<Job> {
        line.check()?;
        let (request, context) = (line.request.clone(), line.context(self.caller));
        let place = ShipRequest { context, ..ShipRequest::default() };
        let skill = ShipRequest {
            skill: request.skill.clone(),
            script: request.script.clone(),
            release: request.release.clone(),
            ..place.clone()
        };
        let (skill, workspace) =
            tokio::join!(self.ship(skill), self.ship(ShipRequest { files: line.files.clone(), ..place }));
        let (skill, workspace, mut job) = (skill?, workspace?, Job::of(request));
        (job.skill, job.script) = (skill.parcel.unwrap_or_default().id, skill.script);
        (job.workspace, job.cwd) = (workspace.parcel.map(|parcel| parcel.id), workspace.cwd);
        Ok(job)
    }

    async fn ship(&self, request: ShipRequest) -> Result<Shipped> {
        let ShipRequest { context: Context { workspace, cwd, .. }, skill, script, release, files, .. } = &request;
        let key = json!([workspace, cwd, skill, script, release, files]).to_string();
        let cell = self.parcels.borrow_mut().entry(key).or_default().clone();
        let ship = || async {
            let spool = Spool::new();
            let mut shipped = self.client.ship(&ShipRequest { folder: (&spool.0).into(), ..request.clone() }).await?;
            if let Some(parcel) = &mut shipped.parcel {
                self.broker.upload(&spool.0, parcel).await?;
                parcel.objects.clear();
            }
            Ok(shipped)
        };
        cell.get_or_init(ship).await.clone()
    }
}
