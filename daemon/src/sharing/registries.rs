//! Adding registries, and reading and searching their indexes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use blitz_policy::registry::{Index, check_name};
use blitz_policy::{Digest, did_you_mean};
use blitz_wire::{InstallRequest, Offered, Registry, RegistryRequest, SearchResult};
use parking_lot::Mutex;
use serde_json::json;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, header};
use url::Url;

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::download::{self, Download};
use crate::error::{Code, Error, Result};
use crate::files::read_limited;

pub(super) const MAX_INDEX_BYTES: u64 = 64 << 20;
const INDEX_PATIENCE: Duration = Duration::from_secs(30);
pub(super) const INDEX_FILE: &str = "index.json";

pub(super) struct Fetched {
    pub index: Arc<Index>,
    /// What its relative addresses start from.
    pub base: Url,
    digest: Digest,
    /// Asks the server whether it has changed.
    conditions: Vec<(HeaderName, HeaderValue)>,
}

/// By URL. The server is always asked, so these only save downloading and parsing.
#[derive(Default)]
pub struct Indexes(Mutex<HashMap<String, Arc<Fetched>>>);

impl Indexes {
    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

/// A registry, as one request reaches it.
pub(super) struct Source<'a> {
    pub registry: Registry,
    url: Url,
    pub download: Download<'a>,
}

impl<'a> Source<'a> {
    pub fn new(
        daemon: &'a Daemon,
        caller: &'a Caller,
        registry: Registry,
        tokens: &'a BTreeMap<String, String>,
    ) -> Result<Self> {
        let url = Url::parse(&registry.url).map_err(|error| download::failed(&registry.url, error))?;
        let token = tokens.get(&registry.url).map(|token| (url.origin(), token.as_str()));
        if token.as_ref().is_some_and(|(_, token)| !token.chars().all(|c| c.is_ascii_graphic())) {
            return Err(Code::InvalidInput
                .error("the token has a space, a line break or a letter outside ASCII", "Give the token alone."));
        }
        Ok(Self { registry, url, download: Download { daemon, caller, token, patience: INDEX_PATIENCE } })
    }

    /// Its query may hold a secret.
    pub fn public_url(&self) -> &str {
        download::bare(&self.url)
    }

    pub fn fetch(&self) -> Result<Arc<Fetched>> {
        let (known, url) = (&self.download.daemon.registries.0, &self.url);
        let earlier = known.lock().get(url.as_str()).cloned();
        let opened = self.download.open(url, earlier.as_ref().map_or(&[], |earlier| &earlier.conditions))?;
        if let Some(earlier) = earlier.clone().filter(|_| opened.is_unchanged) {
            return Ok(earlier);
        }
        let bytes =
            read_limited(opened.body, MAX_INDEX_BYTES).map_err(|error| download::failed(self.public_url(), error))?;
        let digest = Digest::of(&bytes);
        let same = earlier.filter(|earlier| earlier.digest == digest).map(|earlier| earlier.index.clone());
        let index = same.map_or_else(|| Index::parse(&bytes).map(Arc::new), Ok).map_err(|problem| {
            Code::InvalidInput.error(
                format!("could not read {}: {problem}", self.public_url()),
                "Give the address of a registry's index.json, or of its folder with a final `/`.",
            )
        })?;
        // Another origin is a mere store, whose addresses the registry makes one by one.
        let base = if opened.url.origin() == url.origin() { opened.url } else { url.clone() };
        let fetched = Arc::new(Fetched { index, base, digest, conditions: conditions(&opened.headers) });
        known.lock().insert(url.as_str().into(), fetched.clone());
        Ok(fetched)
    }
}

/// Static servers make both marks from a time in seconds, so those of a file that has just changed prove nothing.
fn conditions(headers: &HeaderMap) -> Vec<(HeaderName, HeaderValue)> {
    let time = |name| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(headers.get(name)?.as_bytes()).ok();
    let age =
        time(header::DATE).zip(time(header::LAST_MODIFIED)).map(|(now, changed)| now.as_second() - changed.as_second());
    let marks = [
        (header::IF_NONE_MATCH, header::ETAG, age.is_none_or(|age| age > 1)),
        (header::IF_MODIFIED_SINCE, header::LAST_MODIFIED, age > Some(1)),
    ];
    marks
        .into_iter()
        .filter_map(|(condition, mark, holds)| Some((condition, headers.get(mark).filter(|_| holds)?.clone())))
        .collect()
}

pub fn list(daemon: &Daemon) -> Result<Vec<Registry>> {
    daemon.store.read(|db| db.registries())
}

pub(super) fn named(daemon: &Daemon, name: &str) -> Result<Registry> {
    let all = list(daemon)?;
    all.iter().find(|each| each.name.eq_ignore_ascii_case(name)).cloned().ok_or_else(|| {
        let hint = format!(
            "{}`blitz skills registry list` shows yours.",
            did_you_mean(name, all.iter().map(|each| each.name.as_str()))
        );
        Code::NotFound.error(format!("there is no registry `{name}`"), hint)
    })
}

fn address(caller: &Caller, typed: &str) -> Result<Url> {
    let url = match typed.contains("://") {
        true => Url::parse(typed).ok(),
        false => Url::from_file_path(crate::paths::lexical(&caller.absolute(typed.as_ref())?)).ok(),
    };
    let is_plain =
        |url: &Url| download::closeness(url).is_some() && url.username().is_empty() && url.password().is_none();
    let mut url = url.filter(is_plain).ok_or_else(|| {
        let message = "a registry is at https://, at http://localhost or in a local file, with no login in its address";
        Code::InvalidInput.error(message, "Correct the address. A token goes in with --token-stdin.")
    })?;
    url.set_fragment(None);
    if url.path().ends_with('/') || (url.scheme() == "file" && url.to_file_path().is_ok_and(|path| path.is_dir())) {
        url.set_path(&format!("{}/{INDEX_FILE}", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

/// Adding one again changes its token.
pub fn add(daemon: &Daemon, caller: &Caller, request: &RegistryRequest) -> Result<Registry> {
    let url = address(caller, request.url.as_deref().unwrap_or_default().trim())?;
    let tokens = BTreeMap::from_iter(request.token.clone().map(|token| (url.to_string(), token)));
    let mut registry = Registry { name: String::new(), url: url.to_string(), has_token: request.token.is_some() };
    let own = Source::new(daemon, caller, registry.clone(), &tokens)?.fetch()?.index.name.to_lowercase();
    let words = own.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let usual = Some(Vec::from_iter(words).join("-"))
        .filter(|name| !name.is_empty())
        .unwrap_or(url.host_str().unwrap_or("local").into());
    daemon.store.write(|db| {
        let all = db.registries()?;
        let earlier = all.iter().find(|each| each.url == registry.url);
        registry.name = request.name.clone().or(earlier.map(|each| each.name.clone())).unwrap_or(usual);
        registry.has_token |= earlier.is_some_and(|each| each.has_token);
        check_name(&registry.name).map_err(|problem| Code::InvalidInput.error(problem, "Choose one with --name."))?;
        if let Some(other) =
            all.iter().find(|each| each.name.eq_ignore_ascii_case(&registry.name) != (each.url == registry.url))
        {
            let hint = format!("Choose another --name, or first run `blitz skills registry remove {}`.", other.name);
            return Err(Code::Conflict.error(format!("you have a registry {}, at {}", other.name, other.url), hint));
        }
        db.put_registry(&registry)?;
        db.audit("registry", None, &json!({"added": registry.name})).map(|()| registry)
    })
}

pub fn remove(daemon: &Daemon, _: &Caller, request: &RegistryRequest) -> Result<Registry> {
    let name = request.name.as_deref().unwrap_or_default();
    let registry = named(daemon, name)?;
    daemon
        .store
        .write(|db| db.remove_registry(name).and_then(|()| db.audit("registry", None, &json!({"removed": name}))))?;
    Ok(registry)
}

/// It fails only if no registry can be read.
pub fn search(daemon: &Daemon, caller: &Caller, request: &InstallRequest) -> Result<SearchResult> {
    let (all, mut result) = (list(daemon)?, SearchResult::default());
    let words = Vec::from_iter(request.words.iter().flat_map(|words| words.split_whitespace()).map(str::to_lowercase));
    let fetched = std::thread::scope(|scope| {
        let fetch = |registry: &Registry| Source::new(daemon, caller, registry.clone(), &request.tokens)?.fetch();
        let threads = Vec::from_iter(all.iter().map(|registry| scope.spawn(move || fetch(registry))));
        Vec::from_iter(
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        )
    });
    for (Registry { name, .. }, fetched) in all.iter().zip(&fetched) {
        let index = match fetched {
            Ok(fetched) => &fetched.index,
            Err(error) => {
                result.problems.push(Error { message: format!("registry {name}: {error}"), ..error.clone() });
                continue;
            }
        };
        result.problems.extend(index.broken.first().map(|(entry, problem)| {
            let message = format!(
                "registry {name}: passed over {} of its entries, such as `{entry}`: {problem}",
                index.broken.len()
            );
            Code::InvalidSkill.error(message, "Tell whoever runs that registry.")
        }));
        let newest = index.skills.values().filter_map(|versions| versions.last());
        result.skills.extend(newest.filter(|offer| offer.has_all(&words)).map(|offer| Offered {
            registry: name.clone(),
            name: offer.name.clone(),
            version: offer.version.clone(),
            description: offer.description.clone(),
            sha256: offer.sha256.to_string(),
            castor_id: offer.castor_id.clone(),
        }));
    }
    if fetched.iter().any(Result::is_ok) {
        return Ok(result);
    }
    let none = || Code::NotFound.error("you have no registry", "Add one with `blitz skills registry add URL`.");
    Err(result.problems.into_iter().next().unwrap_or_else(none))
}
