//! A worker: it pulls a job whenever it has room, and has its own daemon run it.

mod cache;
mod job;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use async_nats::jetstream::Message;
use async_nats::jetstream::consumer::PullConsumer;
use blitz::{AsyncClient, Code, Context, Result};
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::sleep;

use self::cache::Cache;
use crate::broker::lost;
use crate::messages::{WORKERS, WorkerView};
use crate::{Address, Broker, Storage, io_failed};

const PULL: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(1);

pub struct WorkerOptions {
    pub name: String,
    /// How many jobs it runs at once.
    pub capacity: usize,
    pub storage: Storage,
    pub log: fn(String),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Working,
    /// It finishes its jobs, and takes no more.
    Draining,
    /// It hands its jobs back.
    Leaving,
}

struct Worker {
    options: WorkerOptions,
    broker: Broker,
    client: AsyncClient,
    /// Only its variables count.
    context: Context,
    cache: Cache,
    phase: watch::Receiver<Phase>,
    running: RefCell<Vec<String>>,
    finished: Cell<u64>,
    /// How many jobs in a row have met a fault of this machine's.
    faults: Cell<u32>,
}

async fn reached(phase: &watch::Receiver<Phase>, wanted: Phase) {
    let _ = phase.clone().wait_for(|now| *now >= wanted).await;
}

/// Works until SIGTERM or SIGINT, and then until its jobs have ended or a second one comes.
pub async fn work(address: &Address, client: AsyncClient, context: Context, options: WorkerOptions) -> Result<()> {
    let (phase, log) = (follow_signals(options.log).map_err(io_failed("catch signals"))?, options.log);
    client.health().await?;
    let cache = Cache::new()?;
    let (broker, queue) = tokio::select! {
        joined = join(address, &options) => joined?,
        () = reached(&phase, Phase::Draining) => return Ok(()),
    };
    let mut calls = broker.client.subscribe(WORKERS).await.map_err(lost)?;
    log(format!("worker {} takes {} jobs at once from {address}", options.name, options.capacity));
    let (running, finished, faults) = Default::default();
    let worker = Worker { options, broker, client, context, cache, phase, running, finished, faults };
    let mut slots = std::pin::pin!(join_all((0..worker.options.capacity).map(|_| worker.keep_busy(&queue))));
    loop {
        tokio::select! {
            _ = &mut slots => break,
            Some(call) = calls.next() => worker.answer(call).await,
        }
    }
    // The last acknowledgements are still in the client's buffer.
    let _ = tokio::time::timeout(RETRY, worker.broker.client.flush()).await;
    log(format!("worker {} has left, after {} jobs", worker.options.name, worker.finished.get()));
    Ok(())
}

fn follow_signals(log: fn(String)) -> std::io::Result<watch::Receiver<Phase>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (sender, phase) = watch::channel(Phase::Working);
    tokio::spawn(async move {
        for (next, said) in
            [(Phase::Draining, "draining; a second signal hands the running jobs back"), (Phase::Leaving, "leaving")]
        {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            log(said.into());
            sender.send_replace(next);
        }
    });
    Ok(phase)
}

/// Waits for a broker that is down, but not for one that refuses the login.
async fn join(address: &Address, options: &WorkerOptions) -> Result<(Broker, PullConsumer)> {
    let mut said = None;
    loop {
        let attempt = async {
            let mut broker = Broker::connect(address, options.log).await?;
            // A result is worth holding for as long as it takes.
            broker.patience = Duration::MAX;
            broker.set_up(options.storage).await.map(|queue| (broker, queue))
        };
        match attempt.await {
            Err(error) if error.code == Code::BrokerUnavailable => {
                if said.replace(error.clone()).as_ref() != Some(&error) {
                    (options.log)(format!("{error}; trying again. {}", error.hint));
                }
            }
            joined => return joined,
        }
        sleep(RETRY).await;
    }
}

impl Worker {
    async fn keep_busy(&self, queue: &PullConsumer) {
        while *self.phase.borrow() == Phase::Working {
            let pulled = tokio::select! {
                biased;
                pulled = self.pull(queue) => pulled,
                () = self.broker.reconnected() => {
                    // It may have come back with an empty store.
                    self.broker.set_up(self.options.storage).await.map(|_| None)
                }
                () = reached(&self.phase, Phase::Draining) => return,
            };
            match pulled {
                Ok(Some(message)) => job::handle(self, message).await,
                Ok(None) => {}
                Err(_) => tokio::select! {
                    _ = async { (sleep(RETRY).await, self.broker.set_up(self.options.storage).await) } => {}
                    () = reached(&self.phase, Phase::Draining) => return,
                },
            }
        }
    }

    /// A worker in trouble holds back, so that it does not use up the attempts of every job.
    async fn pull(&self, queue: &PullConsumer) -> Result<Option<Message>> {
        if let Some(doublings) = self.faults.get().checked_sub(1) {
            sleep(RETRY * (1 << doublings.min(3))).await;
            while self.client.health().await.is_err() {
                sleep(RETRY).await;
            }
        }
        queue
            .batch()
            .max_messages(1)
            .expires(PULL)
            .messages()
            .await
            .map_err(lost)?
            .next()
            .await
            .transpose()
            .map_err(lost)
    }

    async fn answer(&self, call: async_nats::Message) {
        let view = WorkerView {
            name: self.options.name.clone(),
            version: blitz::VERSION.into(),
            capacity: self.options.capacity,
            running: self.running.borrow().clone(),
            finished: self.finished.get(),
            draining: *self.phase.borrow() > Phase::Working,
        };
        if let Some(inbox) = call.reply {
            let _ = self.broker.client.publish(inbox, serde_json::to_vec(&view).unwrap_or_default().into()).await;
        }
    }
}
