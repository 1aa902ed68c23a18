//! One plain requirement: a name and versions, never a URL, a path or an installer's option.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use pep508_rs::pep440_rs::VersionSpecifiers;
use pep508_rs::{MarkerTree, PackageName, Requirement, VerbatimUrl, VersionOrUrl};
use regex::Regex;
use serde::Serialize;

use crate::Digest;

const MAX_BYTES: usize = 1000;
const MAX_MARKER_COST: usize = 4096;

/// An upper estimate of the paths in the decision diagram of the marker in `requirement`. Printing a marker visits
/// each path, and a mix of `and` and `or` over many variables has exponentially many.
pub(super) fn estimate_marker_cost(requirement: &str) -> usize {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"'[^']*'|"[^"]*"|[a-z_.]+|[<>=!~]+"#).unwrap());
    let marker = requirement.split_once(';').map_or("", |(_, marker)| marker);
    let tokens = Vec::from_iter(TOKEN.find_iter(marker).map(|token| token.as_str()));
    if !tokens.contains(&"and") || !tokens.contains(&"or") {
        return tokens.len();
    }
    let mut comparisons = BTreeMap::<&[&str], BTreeSet<&[&str]>>::new();
    for comparison in tokens.split(|token| matches!(*token, "and" | "or")) {
        // Each test of `extra`, and each substring test, is a variable of its own.
        let is_boolean = comparison.contains(&"extra") || comparison.contains(&"in");
        let name = comparison.iter().find(|token| token.starts_with(|c: char| c.is_ascii_lowercase()));
        let variable = name.filter(|_| !is_boolean).map_or(comparison, std::slice::from_ref);
        comparisons.entry(variable).or_default().insert(comparison);
    }
    comparisons.values().fold(1, |cost, distinct| cost.saturating_mul(distinct.len() + 1))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PythonRequirement {
    /// Normalised as in PEP 503.
    pub name: String,
    /// The whole requirement in one spelling, without hashes.
    pub text: String,
    pub hashes: BTreeSet<Digest>,
}

impl PythonRequirement {
    /// As a line of a requirements file.
    pub fn line(&self) -> String {
        self.hashes.iter().fold(self.text.clone(), |line, hash| format!("{line} --hash=sha256:{hash}"))
    }

    /// Returns `None` if it names no versions.
    fn parse_versions(&self) -> Option<(VersionSpecifiers, MarkerTree)> {
        let parsed = Requirement::<VerbatimUrl>::from_str(&self.text).ok()?;
        match parsed.version_or_url? {
            VersionOrUrl::VersionSpecifier(versions) => Some((versions, parsed.marker)),
            VersionOrUrl::Url(_) => None,
        }
    }

    /// False only if `pin` is an exact version that this rules out, under a marker that they can both meet.
    pub(super) fn admits(&self, pin: &Self) -> bool {
        self.parse_versions().zip(pin.parse_versions()).is_none_or(|((own, own_marker), (pinned, pin_marker))| {
            own_marker.is_disjoint(&pin_marker) || pinned.iter().all(|exact| own.contains(exact.version()))
        })
    }

    pub fn contains_version(&self, version: &str) -> bool {
        version.parse().is_ok_and(|version| self.parse_versions().is_none_or(|(own, _)| own.contains(&version)))
    }

    pub fn normalise_name(name: &str) -> String {
        PackageName::from_str(name).map_or_else(|_| name.to_lowercase().replace(['_', '.'], "-"), |n| n.to_string())
    }
}

impl FromStr for PythonRequirement {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let not_plain = |why: &str| format!("`{}` is not a plain package requirement: {why}", written.trim());
        let mut parts = written.split("--hash");
        let head = parts.next().unwrap_or_default().trim();
        let hashes = parts.map(|part| part.trim_start_matches(['=', ' ']).parse()).collect::<Result<_, _>>()?;
        if head.len() > MAX_BYTES || head.matches('(').count() > 20 || head.contains(['\n', '\r']) {
            return Err(not_plain("it is too long"));
        }
        if estimate_marker_cost(head) > MAX_MARKER_COST {
            return Err(not_plain("its marker has too many different comparisons"));
        }
        let target = head.split(';').next().unwrap_or_default().trim_end();
        let is_archive = [".whl", ".zip", ".gz", ".tgz", ".bz2", ".xz", ".tar"].iter().any(|end| target.ends_with(end));
        if head.starts_with(['-', '.']) || target.contains(['/', '@', '\\']) || is_archive {
            return Err(not_plain("URLs, paths and installer options are refused"));
        }
        // The parser panics on a name or an extra that ends in punctuation.
        static NAMES: LazyLock<Regex> = LazyLock::new(|| {
            let name = r"\s*[[:alnum:]]([[:alnum:]._-]*[[:alnum:]])?\s*";
            Regex::new(&format!(r"^{name}(\[({name}(,{name})*)?\]\s*)?($|[<>=!~(;])")).unwrap()
        });
        if !NAMES.is_match(head) {
            return Err(not_plain("write it like name, name[extra] or name>=1.2"));
        }
        let mut parsed =
            Requirement::<VerbatimUrl>::from_str(head).map_err(|error| not_plain(&error.message.to_string()))?;
        if let Some(VersionOrUrl::Url(_)) = parsed.version_or_url {
            return Err(not_plain("URLs are refused"));
        }
        if let Some(VersionOrUrl::VersionSpecifier(versions)) = &mut parsed.version_or_url {
            let sorted: BTreeMap<String, _> = versions.iter().map(|each| (each.to_string(), each.clone())).collect();
            *versions = sorted.into_values().collect();
        }
        parsed.extras.sort();
        parsed.extras.dedup();
        Ok(Self { name: parsed.name.to_string(), text: parsed.to_string(), hashes })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct NpmRequirement {
    pub name: String,
    /// A semver range, or `latest`.
    pub range: String,
}

impl NpmRequirement {
    pub fn new(name: &str, range: &str) -> Result<Self, String> {
        let not_plain = |why: &str| format!("`{name}@{range}` is not a plain npm requirement: {why}");
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        };
        let named = match name.strip_prefix('@').and_then(|scoped| scoped.split_once('/')) {
            Some((scope, package)) => is_part(scope) && is_part(package),
            None => is_part(name),
        };
        let range = range.split_whitespace().collect::<Vec<_>>().join(" ");
        let is_archive =
            [name, &range].iter().any(|text| [".tgz", ".tar.gz", ".tar"].iter().any(|end| text.ends_with(end)));
        if !named
            || is_archive
            || name.len() > 214
            || range.starts_with('.')
            || range.contains([':', '/', '#', '@', '\\'])
        {
            return Err(not_plain("URLs, paths, aliases and git sources are refused"));
        }
        let range = if matches!(range.as_str(), "" | "*") { "latest".to_owned() } else { range };
        if range != "latest" && (range.len() > MAX_BYTES || nodejs_semver::Range::parse(&range).is_err()) {
            return Err(not_plain("the version is not a semver range"));
        }
        Ok(Self { name: name.to_owned(), range })
    }

    pub fn is_exact(&self) -> bool {
        let version = self.range.trim_start_matches('=');
        !version.contains(' ') && version.split('.').count() >= 3 && nodejs_semver::Version::parse(version).is_ok()
    }
}

impl FromStr for NpmRequirement {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let written = written.trim();
        match written.char_indices().skip(1).find(|(_, c)| *c == '@') {
            Some((at, _)) => Self::new(&written[..at], &written[at + 1..]),
            None => Self::new(written, ""),
        }
    }
}

impl fmt::Display for NpmRequirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.range)
    }
}
