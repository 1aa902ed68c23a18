//! Serving connections until it is time to leave, and then those that have begun.

use std::fs;
use std::future::pending;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sd_notify::NotifyState;
use tokio::io::Interest;
use tokio::signal::unix::{SignalKind, signal};

use super::Inbox;
use crate::api::Vantage;
use crate::daemon::{Daemon, Origin};
use crate::service::notify;

/// How long a leaving daemon waits for the requests that it has begun.
const FAREWELL: Duration = Duration::from_secs(20);
const TICK: Duration = Duration::from_secs(1);

pub(super) struct Sources {
    pub listener: Option<UnixListener>,
    /// Otherwise the socket is systemd's, and outlives this daemon.
    pub owns_socket: bool,
    pub inbox: Option<Inbox>,
    pub waiting: Vec<UnixStream>,
}

struct Server<'a> {
    daemon: &'a Arc<Daemon>,
    router: Router,
    listener: Option<tokio::net::UnixListener>,
    /// With a second handle, on which the runtime waits.
    inbox: Option<(Inbox, tokio::net::UnixStream)>,
    /// Since when, and how long each run may go on from then or from its own start.
    retiring: Option<(Instant, Duration)>,
}

pub(super) async fn serve(daemon: &Arc<Daemon>, sources: Sources) -> io::Result<()> {
    let inode = || fs::metadata(&daemon.socket).ok().map(|found| found.ino());
    let own_socket = inode().filter(|_| sources.owns_socket);
    let register = |listener: UnixListener| listener.set_nonblocking(true).and_then(|()| listener.try_into());
    let mut server = Server {
        daemon,
        router: crate::api::router(daemon.clone()),
        listener: sources.listener.map(register).transpose()?,
        inbox: sources.inbox.map(|inbox| inbox.handle().map(|handle| (inbox, handle))).transpose()?,
        retiring: None,
    };
    sources.waiting.into_iter().for_each(|client| server.admit(client));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let cancel_all = || daemon.runs.all().iter().for_each(|live| live.cancel());
    let mut tick = tokio::time::interval(TICK);
    notify(NotifyState::Ready);
    while !server.is_retired() {
        tokio::select! {
            () = server.take_next() => {}
            _ = tick.tick() => server.report(),
            () = daemon.leave.notified() => break,
            _ = terminate.recv() => if daemon.origin == Origin::Unit { server.retire() } else {
                cancel_all();
                break;
            },
            _ = interrupt.recv() => {
                cancel_all();
                break;
            }
        }
    }
    match own_socket {
        None => server.listener = None,
        Some(own) if inode() == Some(own) => fs::remove_file(&daemon.socket)?,
        Some(_) => {}
    }
    server.inbox.iter().for_each(|(inbox, _)| inbox.close());
    // Whoever connected just before that is still served.
    let since = Instant::now();
    loop {
        tokio::select! {
            () = server.take_next() => {}
            () = tokio::time::sleep(Duration::from_millis(20)) => {
                server.report();
                if daemon.idle_for().is_some() || (since.elapsed() > FAREWELL && daemon.runs.all().is_empty()) {
                    return Ok(());
                }
            }
            _ = terminate.recv() => cancel_all(),
            _ = interrupt.recv() => cancel_all(),
        }
    }
}

impl Server<'_> {
    async fn take_next(&mut self) {
        let accepted = async {
            let Some(listener) = &self.listener else { return pending().await };
            listener.accept().await?.0.into_std().map(Some)
        };
        let delivered = async {
            let Some((inbox, handle)) = &self.inbox else { return pending().await };
            handle.async_io(Interest::READABLE, || inbox.next(&self.daemon.policies)).await.or(Ok(None))
        };
        match tokio::select! { next = accepted => next, next = delivered => next } {
            Ok(Some(client)) => self.admit(client),
            Ok(None) => {
                self.inbox.take().iter().for_each(|(inbox, _)| inbox.close());
                self.retire();
            }
            Err(error) => {
                // Most likely out of descriptors, which only time can mend.
                tracing::warn!(%error, "could not accept a connection");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }

    fn admit(&self, client: UnixStream) {
        let vantage = Vantage::of(&client, self.daemon.origin == Origin::Service);
        if vantage.uid != Some(self.daemon.host.user.uid) {
            return tracing::warn!("turned away another user");
        }
        let Ok(client) = client.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(client)) else {
            return;
        };
        let routes = TowerToHyperService::new(self.router.clone());
        let service = hyper::service::service_fn(move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(vantage);
            routes.call(request)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).auto_date_header(false);
        tokio::spawn(http.serve_connection(TokioIo::new(client), service).with_upgrades());
    }

    /// It goes on serving, so that its runs can be approved or cancelled, and leaves when it has none.
    fn retire(&mut self) {
        notify(NotifyState::Stopping);
        let seconds = self.daemon.policies.service().stop_seconds;
        self.retiring.get_or_insert_with(|| (Instant::now(), Duration::from_secs(seconds.into())));
    }

    fn is_retired(&self) -> bool {
        let Some((since, patience)) = self.retiring else { return false };
        let runs = self.daemon.runs.all();
        runs.iter().filter(|live| live.began.max(since).elapsed() >= patience).for_each(|live| live.cancel());
        runs.is_empty()
    }

    /// To whoever has started this daemon.
    fn report(&self) {
        match self.daemon.origin {
            Origin::Service => {
                let _ = rustix::io::pwrite(io::stdout(), &self.daemon.metrics.read(self.daemon).to_bytes(), 0);
            }
            Origin::Unit => {
                notify(NotifyState::Watchdog);
                if self.retiring.is_some_and(|(since, patience)| since.elapsed() < patience) {
                    notify(NotifyState::ExtendTimeoutUsec(FAREWELL.as_micros() as u32));
                }
            }
            Origin::Hand | Origin::Client => {}
        }
    }
}
