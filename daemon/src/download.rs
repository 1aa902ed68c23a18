//! The daemon's own downloads, with the caller's proxy and CA settings.

use std::fmt::Display;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use url::{Host, Origin, Url};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::egress::Proxies;
use crate::error::{Code, Error, Result};

const MAX_REDIRECTS: usize = 10;

pub struct Download<'a> {
    pub daemon: &'a Daemon,
    pub caller: &'a Caller,
    /// With the only origin that it is sent to.
    pub token: Option<(Origin, &'a str)>,
    pub patience: Duration,
}

pub struct Opened {
    /// After any redirects.
    pub url: Url,
    pub is_unchanged: bool,
    pub headers: HeaderMap,
    pub body: Box<dyn Read>,
}

pub fn failed(what: impl Display, why: impl Display) -> Error {
    Code::DownloadFailed
        .error(format!("could not download {what}: {why}"), "Check the address, and HTTPS_PROXY and SSL_CERT_FILE.")
}

/// From the address that anything may lead to, to the one that only the user may name. `None` is never allowed.
pub fn closeness(url: &Url) -> Option<u8> {
    let is_local = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    match url.scheme() {
        "https" => Some(0),
        "http" if is_local => Some(1),
        "file" => Some(2),
        _ => None,
    }
}

/// Where `reference` leads from `base`, if that may send us there.
pub fn follow(base: &Url, reference: &str) -> Result<Url> {
    let is_allowed = |next: &Url| closeness(next).is_some() && closeness(next) <= closeness(base);
    base.join(reference).ok().filter(is_allowed).ok_or_else(|| {
        let message = format!("{} points to `{reference}`, which is not an https:// address", bare(base));
        Code::DownloadFailed.error(message, "Ask whoever runs that server to correct it.")
    })
}

/// A signed address has a secret in its query.
pub fn bare(url: &Url) -> &str {
    &url[..url::Position::AfterPath]
}

impl Download<'_> {
    pub fn open(&self, start: &Url, conditions: &[(HeaderName, HeaderValue)]) -> Result<Opened> {
        let mut url = start.clone();
        if url.scheme() == "file" {
            let path = url
                .to_file_path()
                .ok()
                .filter(|path| path.is_file())
                .ok_or_else(|| failed(start, "there is no such file"))?;
            let body = Box::new(std::fs::File::open(path).map_err(|error| failed(start, error))?);
            return Ok(Opened { url, is_unchanged: false, headers: HeaderMap::new(), body });
        }
        for _ in 0..=MAX_REDIRECTS {
            let token = self.token.as_ref().filter(|(origin, _)| *origin == url.origin());
            let mut request = self.agent(&url)?.get(url.as_str());
            for (name, value) in conditions {
                request = request.header(name, value);
            }
            if let Some((_, token)) = token {
                request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
            }
            let (head, body) = request.call().map_err(|error| failed(bare(&url), error))?.into_parts();
            let is_unchanged = head.status == StatusCode::NOT_MODIFIED && !conditions.is_empty();
            match head.headers.get(header::LOCATION).and_then(|value| value.to_str().ok()) {
                Some(next) if head.status.is_redirection() => url = follow(&url, next)?,
                _ if head.status == StatusCode::OK || is_unchanged => {
                    return Ok(Opened { url, is_unchanged, headers: head.headers, body: Box::new(body.into_reader()) });
                }
                _ => {
                    let mut error = failed(bare(&url), format_args!("the server answered {}", head.status));
                    if matches!(head.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
                        error.hint =
                            "A registry takes a token with `blitz skills registry add URL --token-stdin`.".into();
                    }
                    return Err(error);
                }
            }
        }
        Err(failed(bare(start), "it redirects too often"))
    }

    fn agent(&self, url: &Url) -> Result<ureq::Agent> {
        let trust = self.daemon.certificates.trusted_by(self.caller, &[])?;
        let roots = RootCerts::from(trust.roots.iter().map(|root| Certificate::from_der(root).to_owned()));
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let proxies = Proxies::of(self.caller, None)?;
        // Plain HTTP is only ever to this machine.
        let target = url.host_str().zip(url.port_or_known_default()).filter(|_| url.scheme() == "https");
        let proxy = target.and_then(|(host, port)| proxies.for_host(host, port, false));
        let proxy = proxy
            .map(|proxy| ureq::Proxy::new(proxy.url.as_str()))
            .transpose()
            .map_err(|error| failed(bare(url), error))?;
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(proxy)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_global(Some(self.patience));
        Ok(config.build().new_agent())
    }
}
