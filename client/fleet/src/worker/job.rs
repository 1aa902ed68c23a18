//! One delivery of a job. It is acknowledged only once some result is stored.

use std::time::Duration;

use async_nats::jetstream::{AckKind, Message};
use blitz::{Code, Error, Result, RunRequest};
use futures_util::StreamExt;

use super::{Phase, Worker, reached};
use crate::broker::SILENCE;
use crate::messages::{JOB, Job, Outcome, RESULT};
use crate::{Spool, may_pass};

const MAX_ATTEMPTS: u32 = 5;

/// Whether another attempt may fare better. A run that is cancelled here has had its daemon stopped.
fn is_fault(error: &Error) -> bool {
    may_pass(error)
        || matches!(error.code, Code::NoSandbox | Code::SandboxFailed | Code::DownloadFailed | Code::Cancelled)
}

pub(super) async fn handle(worker: &Worker, message: Message) {
    let id = message.subject.strip_prefix(JOB).unwrap_or_default();
    let attempts = message.info().map_or(1, |info| info.delivered as u32);
    worker.running.borrow_mut().push(id.into());
    let beat = async {
        loop {
            tokio::time::sleep(SILENCE / 4).await;
            let _ = message.ack_with(AckKind::Progress).await;
        }
    };
    let answer = tokio::select! {
        settled = settle(worker, id, &message.payload, attempts) => match settled {
            Ok(()) => AckKind::Ack,
            Err(error) => {
                (worker.options.log)(format!("job {id}: attempt {attempts} failed: {error}"));
                AckKind::Nak(Some(Duration::from_secs(attempts.min(60).into())))
            }
        },
        () = reached(&worker.phase, Phase::Leaving) => AckKind::Nak(None),
        () = beat => return,
    };
    // If this is lost, the job comes again and its result is found.
    let _ = message.ack_with(answer).await;
    let mut running = worker.running.borrow_mut();
    running.iter().position(|each| each == id).map(|at| running.remove(at));
}

/// Sees that the job has a result, unless there is a fault and an attempt is left.
async fn settle(worker: &Worker, id: &str, payload: &[u8], attempts: u32) -> Result<()> {
    let (broker, subject) = (&worker.broker, format!("{RESULT}{id}"));
    let mut notices = broker.listen(id).await?;
    if broker.recorded(&subject).await?.is_some() {
        return Ok(());
    }
    let overtaken = async {
        loop {
            tokio::select! {
                Some(_) = notices.next() => return,
                () = broker.reconnected() => if let Ok(Some(_)) = broker.recorded(&subject).await { return },
            }
        }
    };
    let outcome = tokio::select! {
        outcome = attempt(worker, payload, attempts) => outcome,
        // It was cancelled, or another worker has finished it. Dropping the attempt ends its run.
        () = overtaken => return Ok(()),
    };
    let outcome = outcome.unwrap_or_else(Outcome::failed);
    let fault = outcome.error.as_ref().filter(|error| is_fault(error));
    // A job can name an address that is dead, and must not hold up the others by that.
    let is_ours = fault.is_some_and(|fault| fault.code != Code::DownloadFailed) && attempts <= MAX_ATTEMPTS;
    worker.faults.set(if is_ours { worker.faults.get() + 1 } else { 0 });
    if let Some(fault) = fault.filter(|_| attempts < MAX_ATTEMPTS) {
        return Err(fault.clone());
    }
    let said =
        outcome.error.as_ref().map_or(format!("exit code {}", outcome.exit_code.unwrap_or_default()), Error::to_string);
    if broker.record(&subject, &Outcome { worker: Some(worker.options.name.clone()), attempts, ..outcome }).await? {
        worker.finished.set(worker.finished.get() + 1);
        (worker.options.log)(format!("job {id}: {said}"));
    }
    Ok(())
}

async fn attempt(worker: &Worker, payload: &[u8], attempts: u32) -> Result<Outcome> {
    if attempts > MAX_ATTEMPTS {
        let message = format!("the job was given up after {MAX_ATTEMPTS} attempts, for its workers were lost");
        return Err(Code::SandboxFailed.error(message, "Look at the workers' logs, and submit it under a new key."));
    }
    let (broker, cache) = (&worker.broker, &worker.cache);
    let job: Job = broker.decode(payload).await?;
    let mut parcels = Vec::new();
    for id in [&job.skill].into_iter().chain(&job.workspace) {
        parcels.push(cache.fetch(broker, id).await?);
    }
    let reply = Spool::within(cache.folder(), "reply-");
    let request = job.into_request(cache.folder().into(), (&reply.0).into());
    let names_sandbox = request.sandbox.as_ref().is_some_and(|name| name != "auto");
    let outcome = Outcome::of(worker.client.run(&RunRequest { env: worker.context.env.clone(), ..request }).await?);
    if outcome.error.as_ref().is_some_and(|error| matches!(error.code, Code::Corrupt | Code::Io)) {
        cache.clear();
    }
    match &outcome.error {
        Some(error) if error.code == Code::NoSandbox && names_sandbox => {
            Err(Error { code: Code::Unsupported, ..error.clone() })
        }
        Some(error) if is_fault(error) => Err(error.clone()),
        // A small parcel goes in the result itself.
        _ => match outcome.parcel.as_ref().filter(|parcel| parcel.objects.is_empty()) {
            Some(parcel) => broker.upload(&reply.0, parcel).await.map(|()| outcome),
            None => Ok(outcome),
        },
    }
}
