//! Where packages come from: the policy's index or registry, else what the caller's own installer would use.
//!
//! Credentials are taken out here. A build is given bare addresses, and the daemon adds the login on the way out.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use blitz_policy::HostPattern;
use blitz_policy::packages::{Budget, Restrictions, read_ini};
use url::Url;

use super::Kind;
use super::npm_settings::read_npm_settings;
use super::python_settings::read_python_settings;
use crate::caller::{Caller, read};
use crate::egress::{Credential, Use, basic_login};
use crate::error::{Code, Error, Result};

pub const DEFAULT: &str = "default";
pub(super) const EXTRA_PREFIX: &str = "extra-";
/// The address of such a role is a URL, or the absolute path of a directory.
pub(super) const LINKS_PREFIX: &str = "links-";
/// For uv's own builds of Python.
pub const PYTHON_SOURCES: [&str; 2] = ["UV_PYTHON_INSTALL_MIRROR", "UV_PYTHON_DOWNLOADS_JSON_URL"];

#[derive(Default)]
pub struct Mirror {
    /// Addresses by role: [`DEFAULT`], `extra-N`, `links-N`, an npm `@scope`, or one of [`PYTHON_SOURCES`].
    pub sources: BTreeMap<String, String>,
    pub restrictions: Restrictions,
    pub(super) wheels_only: bool,
    pub(super) require_hashes: bool,
    /// Every URL that the user has configured, without credentials.
    pub(super) urls: Vec<Url>,
    /// The `Authorization` header for all that lies under a URL. The first for a URL is used.
    pub(super) logins: Vec<(Url, String)>,
    pub(super) certificates: Vec<PathBuf>,
    pub(super) proxy: Option<String>,
}

pub(super) fn make_settings_error(message: impl Into<String>) -> Error {
    Code::InvalidSettings.error(message.into(), "Correct that setting of your installer.")
}

/// A missing file is empty.
pub(super) fn read_text(path: &Path) -> Result<String> {
    Budget::default().decode_text(&read(path)?).map_err(make_settings_error)
}

/// Later files take precedence.
pub(super) fn read_ini_files(files: impl IntoIterator<Item = PathBuf>) -> Result<BTreeMap<String, String>> {
    let mut settings = BTreeMap::new();
    for file in files {
        read_ini(&read_text(&file)?, &mut settings);
    }
    Ok(settings)
}

pub(super) fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| matches!(value.trim().to_lowercase().as_str(), "1" | "true" | "t" | "yes" | "y" | "on"))
}

fn get_host(url: &Url) -> Option<HostPattern> {
    format!("{}:{}", url.host_str()?, url.port_or_known_default()?).parse().ok()
}

fn get_path_prefix(url: &Url) -> String {
    format!("{}/", url.path().trim_end_matches('/'))
}

impl Mirror {
    /// No file of the workspace's or a skill's is read, unless one of the caller's settings names it.
    pub fn of(caller: &Caller, kind: Kind) -> Result<Self> {
        let home = PathBuf::from(caller.variable("HOME").unwrap_or("/nonexistent".into()));
        let mut mirror = Self::default();
        match kind {
            Kind::Python => read_python_settings(caller, &home, &mut mirror)?,
            Kind::Npm => read_npm_settings(caller, &home, &mut mirror)?,
            Kind::Interpreter => PYTHON_SOURCES
                .iter()
                .try_for_each(|name| caller.variable(name).map_or(Ok(()), |url| mirror.add_source(name, &url)))?,
        }
        if !mirror.urls.is_empty() {
            mirror.read_netrc(&read_text(&caller.variable("NETRC").map_or(home.join(".netrc"), PathBuf::from))?);
        }
        Ok(mirror)
    }

    /// Lets a build reach `address` with its login. Returns it without the login, or `None` unless it is HTTP(S).
    pub(super) fn add_host(&mut self, address: &str) -> Option<Url> {
        let is_http = |url: &Url| matches!(url.scheme(), "http" | "https") && get_host(url).is_some();
        let mut url = Url::parse(address.trim()).ok().filter(is_http)?;
        let login = basic_login(&url);
        let _ = (url.set_username(""), url.set_password(None));
        self.logins.extend(login.map(|header| (url.clone(), header)));
        self.urls.push(url.clone());
        Some(url)
    }

    pub(super) fn add_source(&mut self, role: &str, address: &str) -> Result {
        let url = self.add_host(address).ok_or_else(|| {
            Code::InvalidSettings.error(
                format!("the {role} package source is not an http or https address"),
                "Correct `index` or `registry` under [skills.policy.packages], or your installer's own settings.",
            )
        })?;
        // Relative links on a page are resolved against its exact URL.
        let address = if role.starts_with(LINKS_PREFIX) { url.as_str() } else { url.as_str().trim_end_matches('/') };
        self.sources.insert(role.into(), address.into());
        Ok(())
    }

    pub(super) fn has_url(&self, address: &str) -> bool {
        let is_same =
            |own: &Url, other: &Url| own.origin() == other.origin() && get_path_prefix(own) == get_path_prefix(other);
        Url::parse(address).is_ok_and(|url| self.urls.iter().any(|own| is_same(own, &url)))
    }

    pub(super) fn list_hosts(&self) -> Vec<HostPattern> {
        self.urls.iter().filter_map(get_host).collect()
    }

    /// Ordered so that the last one that matches a request has the longest path.
    pub(super) fn list_credentials(&self, kind: Kind) -> Vec<Credential> {
        let mut by_prefix =
            Vec::from_iter(self.logins.iter().map(|(url, header)| (url, get_path_prefix(url), header.as_str())));
        for url in &self.urls {
            let covers_url = |(scope, _): &&(Url, String)| {
                scope.origin() == url.origin() && get_path_prefix(url).starts_with(&get_path_prefix(scope))
            };
            match self
                .logins
                .iter()
                .filter(covers_url)
                .min_by_key(|(scope, _)| std::cmp::Reverse(get_path_prefix(scope).len()))
            {
                // An index may serve its files from any path of its host.
                Some((_, header)) => by_prefix.push((url, String::new(), header)),
                // npm sends no login to a registry that has none, where uv and pip send that of the host.
                None if kind == Kind::Npm => by_prefix.push((url, get_path_prefix(url), "")),
                None => {}
            }
        }
        by_prefix.reverse();
        by_prefix.sort_by_key(|(_, path_prefix, _)| path_prefix.len());
        let make_credential = |(url, path_prefix, header): (&Url, String, &str)| {
            let used = Use::Login { over_http: url.scheme() == "http", path_prefix };
            Some(Credential { hosts: vec![get_host(url)?], value: header.into(), used })
        };
        by_prefix.into_iter().filter_map(make_credential).collect()
    }

    fn read_netrc(&mut self, text: &str) {
        let words: Vec<&str> = text.split_whitespace().collect();
        for machine in words.split(|word| matches!(*word, "machine" | "default")).filter(|words| !words.is_empty()) {
            let field =
                |name: &str| machine[1..].chunks(2).find(|pair| pair[0] == name).and_then(|pair| pair.get(1).copied());
            let pair = format!("{}:{}", field("login").unwrap_or_default(), field("password").unwrap_or_default());
            // Any other login for the host takes precedence.
            let roots =
                self.urls.iter().filter(|url| url.host_str() == Some(machine[0])).filter_map(|url| url.join("/").ok());
            for root in roots {
                if !self.logins.iter().any(|(scope, _)| scope.origin() == root.origin()) {
                    self.logins.push((root, format!("Basic {}", BASE64_STANDARD.encode(&pair))));
                }
            }
        }
    }
}
