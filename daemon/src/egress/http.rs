//! Putting credentials into a script's HTTP/1.1 requests, on their way to the hosts that they are for, and
//! taking secrets out of the responses.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use blitz_policy::{HostPattern, canonical_host};
use blitz_sandbox::messages::Destination;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::http::uri::Authority;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use super::proxy::Proxy;
use super::redactor::Replacement;
use super::relay::Speech;
use super::response::{ResponseBody, redact_response, restrict_request};
use super::{Link, Redactor, encodings, websocket};

#[derive(Clone)]
pub struct Credential {
    pub hosts: Vec<HostPattern>,
    pub value: Vec<u8>,
    pub used: Use,
}

#[derive(Clone)]
pub enum Use {
    /// In place of this text, in any header.
    Placeholder(String),
    /// As the `Authorization` of downloads. Over plain HTTP only if the user's own address for the host is.
    /// It replaces any earlier login of a request whose path starts with `path_prefix`. An empty value removes that.
    Login { over_http: bool, path_prefix: String },
}

impl Credential {
    pub(super) fn is_for(&self, to: &Destination, speech: Speech) -> bool {
        let is_safe = speech == Speech::Tls
            || (speech == Speech::Http && matches!(self.used, Use::Login { over_http: true, .. }));
        is_safe && self.hosts.iter().any(|host| host.matches(&to.host, Some(to.port)))
    }

    /// Appends each Basic login that it encodes to `logins`, with the script's own.
    fn put_in(&self, request: &mut Request<Incoming>, logins: &mut Vec<Replacement>) -> io::Result<()> {
        let header = |bytes: &[u8]| {
            HeaderValue::from_bytes(bytes).map_err(|_| io::Error::other("a credential has a line break in it"))
        };
        let placeholder = match &self.used {
            Use::Placeholder(placeholder) => placeholder,
            Use::Login { path_prefix, .. } => {
                let is_download = [Method::GET, Method::HEAD].contains(request.method());
                if is_download && request.uri().path().starts_with(path_prefix) {
                    request.headers_mut().remove(AUTHORIZATION);
                    if !self.value.is_empty() {
                        request.headers_mut().insert(AUTHORIZATION, header(&self.value)?);
                    }
                }
                return Ok(());
            }
        };
        let fill = |text: &[u8]| crate::credentials::replace(text, placeholder.as_bytes(), &self.value);
        for (_, value) in request.headers_mut().iter_mut().filter(|(name, _)| *name != HOST) {
            // git and `curl -u` send it encoded.
            let login =
                value.as_bytes().split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "));
            *value = match login.and_then(|(_, encoded)| Some((encoded, BASE64_STANDARD.decode(encoded).ok()?))) {
                Some((encoded, pair)) => {
                    let filled = BASE64_STANDARD.encode(fill(&pair)).into_bytes();
                    logins.extend((filled != encoded).then(|| (filled.clone(), encoded.to_vec())));
                    header(&[b"Basic ", &filled[..]].concat())?
                }
                None => header(&fill(value.as_bytes()))?,
            };
        }
        Ok(())
    }
}

/// Whether the connection's host receives the value of some placeholder, and so could echo it.
pub(super) fn has_secret_for(link: &Link) -> bool {
    let mut credentials = link.rules().credentials.iter();
    credentials.any(|each| matches!(each.used, Use::Placeholder(_)) && each.is_for(&link.to, Speech::Tls))
}

/// The replacements for every secret of the run, since hosts may share what they receive.
fn list_replacements(link: &Link) -> Vec<Replacement> {
    let replacements = link.rules().credentials.iter().flat_map(|each| match &each.used {
        Use::Placeholder(placeholder) => encodings::list_replacements(&each.value, placeholder.as_bytes()),
        Use::Login { .. } => Vec::new(),
    });
    replacements.collect()
}

/// With `proxy`, `server` is that proxy.
pub(super) fn carry(
    link: &Link,
    client: &UnixStream,
    server: &UnixStream,
    speech: Speech,
    proxy: Option<&Proxy>,
) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let [client, server] = [client, server].map(|socket| {
            socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket.try_clone()?))
        });
        let (reader, writer) = tokio::io::split(client?);
        let (client, server, host) = (tokio::io::join(link.add_gate(reader), writer), server?, link.to.host.as_str());
        let Some(trust) = link.rules().trust.as_ref().filter(|_| speech == Speech::Tls) else {
            return serve(link, client, server, Speech::Http, proxy).await;
        };
        let greeting = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), client).await?;
        // A client sends no name when it was given an address.
        let name =
            if host == "localhost" && greeting.client_hello().server_name().is_none() { "127.0.0.1" } else { host };
        let verified = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let server = TlsConnector::from(trust.client()?).connect(verified, server).await?;
        serve(link, greeting.into_stream(trust.posing_as(name)?).await?, server, speech, None).await
    })
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

async fn serve(
    link: &Link,
    client: impl Stream,
    server: impl Stream,
    speech: Speech,
    proxy: Option<&Proxy>,
) -> io::Result<()> {
    let handshake =
        hyper::client::conn::http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(server));
    let (sender, upstream) = handshake.await.map_err(io::Error::other)?;
    let (sender, upgrading, tunnel) =
        (tokio::sync::Mutex::new(sender), AtomicBool::new(false), parking_lot::Mutex::new(None));
    let replacements = has_secret_for(link).then(|| list_replacements(link));
    let record_problem = |error: &io::Error| link.record(|entry| entry.problem = Some(error.to_string()));
    let forward = async |mut request: Request<Incoming>| {
        let logins = prepare(link, &mut request, speech, proxy).inspect_err(record_problem)?;
        let redactor = replacements.clone().map(|others| Arc::new(Redactor::new(logins.into_iter().chain(others))));
        if redactor.is_some() {
            restrict_request(request.headers_mut());
        }
        upgrading.store(request.headers().contains_key(UPGRADE), Ordering::Relaxed);
        let (near, mut sender) = (hyper::upgrade::on(&mut request), sender.lock().await);
        sender.ready().await.map_err(io::Error::other)?;
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        let far = (response.status() == StatusCode::SWITCHING_PROTOCOLS).then(|| hyper::upgrade::on(&mut response));
        let response = match &redactor {
            Some(redactor) => redact_response(response, redactor.clone()).await.inspect_err(record_problem)?,
            None => response.map(ResponseBody::Unchanged),
        };
        *tunnel.lock() = far.map(|far| (near, far, redactor));
        io::Result::Ok(response)
    };
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false).header_read_timeout(None).half_close(true);
    let service = hyper::service::service_fn(forward);
    let mut downstream = std::pin::pin!(builder.serve_connection(TokioIo::new(client), service).with_upgrades());
    let upstream = tokio::spawn(upstream.with_upgrades());
    tokio::select! {
        _ = &mut downstream => {}
        _ = upstream => {
            // The client must see the connection end, as it would without us.
            if !upgrading.load(Ordering::Relaxed) {
                downstream.as_mut().graceful_shutdown();
            }
            let _ = downstream.await;
        }
    }
    let upgraded = tunnel.lock().take();
    let Some((near, far, redactor)) = upgraded else { return Ok(()) };
    let (near, far) = tokio::try_join!(near, far).map_err(io::Error::other)?;
    let (mut near, mut far) = (TokioIo::new(near), TokioIo::new(far));
    let Some(redactor) = redactor else {
        let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
        return Ok(());
    };
    let ((mut near_reader, near_writer), (far_reader, mut far_writer)) =
        (tokio::io::split(near), tokio::io::split(far));
    let send_frames = async {
        tokio::io::copy(&mut near_reader, &mut far_writer).await?;
        far_writer.shutdown().await
    };
    // Only a refused frame is reported. Peers often close the socket without ending TLS first.
    match tokio::try_join!(send_frames, websocket::redact_frames(far_reader, near_writer, &redactor)) {
        Err(error) if error.kind() == io::ErrorKind::Other => Err(error),
        _ => Ok(()),
    }
}

/// Returns the Basic logins that it encoded, each with the script's own.
fn prepare(
    link: &Link,
    request: &mut Request<Incoming>,
    speech: Speech,
    proxy: Option<&Proxy>,
) -> io::Result<Vec<Replacement>> {
    // A server that hosts several sites goes by these, and not by the name that was verified.
    let is_same = |host: &HeaderValue| {
        Authority::try_from(host.as_bytes()).is_ok_and(|named| canonical_host(named.host()) == link.to.host)
    };
    if request.uri().authority().is_some() || !request.headers().get_all(HOST).iter().all(is_same) {
        return Err(io::Error::other("a request named another host than the one connected to"));
    }
    let names_host = request.headers().contains_key(HOST);
    let mut credentials = link.rules().credentials.iter().filter(|each| names_host && each.is_for(&link.to, speech));
    let mut logins = Vec::new();
    credentials.try_for_each(|each| each.put_in(request, &mut logins))?;
    if let Some(proxy) = proxy {
        let origin =
            super::spelled(&link.to.host, Some(link.to.port)).parse::<HostPattern>().map_err(io::Error::other)?;
        *request.uri_mut() = format!("http://{origin}{}", request.uri()).parse().map_err(io::Error::other)?;
        let login = proxy.login.as_ref().and_then(|login| HeaderValue::from_str(login).ok());
        request.headers_mut().extend(login.map(|login| (PROXY_AUTHORIZATION, login)));
    }
    Ok(logins)
}
