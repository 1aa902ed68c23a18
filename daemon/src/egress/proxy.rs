//! The caller's proxy settings.

use base64::prelude::{BASE64_STANDARD, Engine};
use blitz_policy::{HostPattern, canonical_host};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::caller::Caller;
use crate::error::{Code, Result};

#[derive(Clone, Default)]
pub struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    /// `None` stands for every host.
    direct: Vec<Option<HostPattern>>,
}

#[derive(Clone)]
pub struct Proxy {
    pub url: Url,
    pub(super) host: String,
    pub(super) port: u16,
    /// The value of its `Proxy-Authorization` header.
    pub(super) login: Option<String>,
}

/// The header value for the user and password in a URL, if it has any.
pub fn basic_login(url: &Url) -> Option<String> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    (pair != ":").then(|| format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)))))
}

impl Proxies {
    /// `fallback` is a proxy from an installer's own settings.
    pub fn of(caller: &Caller, fallback: Option<&str>) -> Result<Self> {
        let setting = |name: &str| caller.variable(&name.to_lowercase()).or_else(|| caller.variable(name));
        let proxy = |name: &str| {
            let Some(text) = setting(name).or_else(|| setting("ALL_PROXY")).or(fallback.map(String::from)) else {
                return Ok(None);
            };
            let url = Url::parse(&if text.contains("://") { text } else { format!("http://{text}") }).ok();
            let proxy = url.filter(|url| url.scheme() == "http").and_then(|url| {
                Some(Proxy {
                    host: canonical_host(url.host_str()?),
                    port: url.port_or_known_default()?,
                    login: basic_login(&url),
                    url,
                })
            });
            let unusable =
                || Code::Unsupported.error(format!("{name} is not an http:// proxy"), "Set it like http://proxy:3128.");
            proxy.map(Some).ok_or_else(unusable)
        };
        let mut direct = Vec::new();
        for entry in setting("NO_PROXY").unwrap_or_default().split(',').map(str::trim) {
            let domain = entry.trim_start_matches(['*', '.']);
            direct.extend((entry == "*").then_some(None));
            direct.extend(
                [domain.to_owned(), format!("*.{domain}")].iter().filter_map(|text| text.parse().ok().map(Some)),
            );
        }
        Ok(Self { http: proxy("HTTP_PROXY")?, https: proxy("HTTPS_PROXY")?, direct })
    }

    /// `localhost` means this machine, and never the proxy's.
    pub fn for_host(&self, host: &str, port: u16, is_plain_http: bool) -> Option<&Proxy> {
        let is_direct = host == "localhost"
            || self.direct.iter().any(|each| each.as_ref().is_none_or(|pattern| pattern.matches(host, Some(port))));
        if is_plain_http { &self.http } else { &self.https }.as_ref().filter(|_| !is_direct)
    }
}
