//! A registry's index, and the paths in a skill that comes from elsewhere. Both are hostile.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::limits::check_json_size;
use crate::{Digest, is_git};

const MAX_INDEX_ENTRIES: usize = 200_000;
const MAX_PATH_BYTES: usize = 4095;
pub const MAX_PATH_DEPTH: usize = 128;

/// Neither hashed nor run. They change by themselves, and bytecode could stand in for reviewed source.
pub const NOT_CONTENT: [&str; 3] = [".git", ".blitz", "__pycache__"];

#[derive(Debug)]
pub struct Index {
    pub name: String,
    /// The versions of each skill, the newest last.
    pub skills: BTreeMap<String, Vec<Offer>>,
    /// The name of each entry that cannot be used, and why.
    pub broken: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct Offer {
    pub name: String,
    pub description: String,
    pub version: String,
    pub archive_url: String,
    pub sha256: Digest,
    pub castor_id: Option<String>,
}

impl Index {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct File {
            #[serde(default)]
            version: Value,
            name: Option<String>,
            skills: Option<Vec<Value>>,
        }
        check_json_size(bytes)?;
        let file: File =
            serde_json::from_slice(without_bom(bytes)).map_err(|error| format!("it is not an index: {error}"))?;
        if text(&file.version).and_then(|version| version.parse().ok()) != Some(1.0) {
            return Err(format!("its `version` is {:.100}, and only 1 is known", file.version.to_string()));
        }
        if file.skills.as_ref().is_some_and(|entries| entries.len() > MAX_INDEX_ENTRIES) {
            return Err(format!("it has more than {MAX_INDEX_ENTRIES} entries"));
        }
        let mut index = Self { name: file.name.unwrap_or_default(), skills: BTreeMap::new(), broken: Vec::new() };
        for entry in file.skills.ok_or("it has no `skills`")? {
            match Offer::read(&entry) {
                Ok(offer) => index.skills.entry(offer.name.clone()).or_default().push(offer),
                Err(problem) => index.broken.push((text(&entry["name"]).unwrap_or_default(), problem)),
            }
        }
        index.skills.values_mut().for_each(|offers| offers.sort_by_cached_key(|offer| release(&offer.version)));
        Ok(index)
    }
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(Into::into).or_else(|| value.as_number().map(ToString::to_string))
}

impl Offer {
    fn read(entry: &Value) -> Result<Self, String> {
        let field = |key: &str| text(&entry[key]).ok_or(format!("it has no `{key}`"));
        let (name, version) = (field("name")?, field("version")?);
        check_name(&name).and_then(|()| check_version(&version))?;
        Ok(Self {
            name,
            version,
            description: field("description").unwrap_or_default(),
            archive_url: field("archive_url")?,
            sha256: field("sha256")?.parse()?,
            castor_id: field("castor_id").ok(),
        })
    }

    /// `words` are in lower case.
    pub fn has_all(&self, words: &[String]) -> bool {
        let text = format!("{} {}", self.name, self.description).to_lowercase();
        words.iter().all(|word| text.contains(word))
    }
}

fn is_plain(text: &str, punctuation: &str) -> bool {
    text.len() <= 64
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// Such a name is harmless as a folder's.
pub fn check_name(name: &str) -> Result<(), String> {
    let problem = || format!("`{name}` is not a name of up to 64 letters, digits and `-_.`");
    (is_plain(name, "-_.") && name != "node_modules").then_some(()).ok_or_else(problem)
}

pub fn check_version(version: &str) -> Result<(), String> {
    is_plain(version, "-_.+").then_some(()).ok_or_else(|| format!("`{version}` is not a version like 1.2.0"))
}

/// `1.2` counts as `1.2.0`.
fn release(version: &str) -> Option<nodejs_semver::Version> {
    ["", ".0", ".0.0"].iter().find_map(|rest| nodejs_semver::Version::parse(format!("{version}{rest}")).ok())
}

/// Versions that are not numbers have no order.
pub fn is_older(version: &str, than: &str) -> bool {
    release(version).zip(release(than)).is_some_and(|(version, than)| version.cmp(&than) == Ordering::Less)
}

/// The path at which an entry of an archive or a repository belongs, or `None` for one that is no part of a skill.
pub fn entry_path(name: &str) -> Result<Option<String>, String> {
    let parts: Vec<&str> = name.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if name.len() > MAX_PATH_BYTES || parts.len() > MAX_PATH_DEPTH {
        return Err(format!("the path `{name:.100}` has over {MAX_PATH_BYTES} bytes or {MAX_PATH_DEPTH} components"));
    }
    let has_drive = parts.first().is_some_and(|first| first.len() == 2 && first.ends_with(':'));
    if name.starts_with('/') || has_drive || parts.contains(&"..") || name.contains('\0') {
        return Err(format!("the path `{name}` leads out of the skill"));
    }
    let is_left_out =
        |part: &&str| NOT_CONTENT.contains(part) || ["__MACOSX", ".DS_Store"].contains(part) || is_git(part.as_ref());
    Ok((!parts.is_empty() && !parts.iter().any(is_left_out)).then(|| parts.join("/")))
}
