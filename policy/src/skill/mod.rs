//! A skill: its `SKILL.md`, its scripts, and the hash of its folder.

mod definition;
mod fields;
mod front_matter;
mod language;
mod metered;
mod schema;
mod scripts;
mod yaml;

use std::fmt;
use std::sync::Arc;

pub use definition::{Definition, Hints, Resource, Tool, is_usual_name};
pub use language::{Language, Shebang};
pub(crate) use metered::MeteredDirectory;
pub use schema::{InputSchema, SchemaError, check_input_syntax};
pub use scripts::{Code, Script};

use crate::packages::{Manifests, Packages};
use crate::{Digest, Manifest, ManifestEntry, Reason, Refusal};

pub const SKILL_FILE: &str = "SKILL.md";
/// The limit on the bytes of scripts and manifests that loading one skill reads.
const MAX_LOADED_BYTES: usize = 512 << 20;
/// Further problems of one `SKILL.md` are not reported. Blocking ones take precedence.
const MAX_PROBLEMS: usize = 100;

/// The files of a skill, exactly as its manifest lists them.
pub trait Folder {
    fn manifest(&self) -> &Manifest;
    /// Follows links that stay within the folder.
    fn read(&self, path: &str) -> Result<Vec<u8>, String>;
}

#[derive(Debug)]
pub struct Skill {
    pub definition: Definition,
    /// Declared scripts first, then those found in `scripts/`.
    pub scripts: Vec<Script>,
    pub content_hash: Digest,
    /// The files under `references/`.
    pub references: Vec<String>,
    /// All that its scripts and manifests ask for.
    pub packages: Arc<Result<Packages, Refusal>>,
    pub version: Option<crate::version::Pinned>,
    /// An estimate of the bytes that loading it read and allocated.
    pub load_cost_bytes: usize,
}

/// Something wrong with a `SKILL.md`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub line: usize,
    pub message: String,
    pub fix: String,
    /// Whether it bears on safety, and so keeps every script from running.
    pub blocks: bool,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SKILL_FILE}, line {}: {}", self.line, self.message)
    }
}

/// The name of the skill's main file among `names`, in whichever letter case it was saved.
pub fn main_file<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    names.into_iter().filter(|name| name.eq_ignore_ascii_case(SKILL_FILE)).min()
}

/// The file at `path`, in whichever letter case its name was saved.
pub fn find_file<'a>(manifest: &'a Manifest, path: &str) -> Option<&'a str> {
    let capitalised = |at: usize| format!("{}{}{}", &path[..at], path[at..=at].to_uppercase(), &path[at + 1..]);
    let name = path.rfind('/').map_or(0, |at| at + 1);
    let spellings = [path.into(), capitalised(name), format!("{}{}", &path[..name], path[name..].to_uppercase())];
    spellings.iter().find_map(|each| manifest.files.get_key_value(each)).map(|(key, _)| key.as_str())
}

fn with_plain_lines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

pub(crate) fn text_of(folder: &impl Folder, path: &str) -> Result<String, String> {
    let text =
        String::from_utf8(folder.read(path)?).map_err(|_| format!("{path} is not UTF-8 text; save it as that"))?;
    Ok(with_plain_lines(text.trim_start_matches('\u{feff}')))
}

/// Where `relative` leads from the file `from`, unless that is out of the skill.
pub(crate) fn join_inner(from: &str, relative: &str) -> Option<String> {
    let mut parts: Vec<&str> = from.split('/').collect();
    parts.pop();
    for part in relative.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part == ".." { _ = parts.pop()? } else { parts.push(part) }
    }
    (!relative.starts_with('/')).then(|| parts.join("/"))
}

impl Skill {
    /// Loads whatever can be loaded. What cannot is among the definition's problems.
    pub fn load(folder_name: &str, folder: &impl Folder) -> Self {
        let (manifest, folder) = (folder.manifest(), &MeteredDirectory::new(folder, MAX_LOADED_BYTES));
        let file = main_file(manifest.files.keys().map(String::as_str)).unwrap_or(SKILL_FILE);
        let bytes = folder.read(file);
        let mut definition = Definition::parse(folder_name, bytes.as_deref().map_err(String::as_str));
        if let (Some((line, claimed)), Ok(bytes)) = (definition.compiled_hash.clone(), &bytes) {
            definition.problems.extend(check_compiled_hash(manifest, file, bytes, line, &claimed));
        }
        let mut scripts = scripts::gather(&mut definition, folder);
        let mut manifests = Manifests::new(folder);
        scripts.iter_mut().for_each(|script| script.packages = manifests.for_script(script));
        let packages = manifests.for_skill(&scripts);
        if let Err(message) = folder.check_limit() {
            let fix = "Move data files out of scripts/.".into();
            definition.problems.push(Problem { line: 1, message, fix, blocks: true });
        }
        // The front matter is evaluated once for each script.
        if scripts.len().saturating_mul(definition.tree_bytes) > MAX_LOADED_BYTES {
            let message = format!("the front matter is too large for a skill with {} scripts", scripts.len());
            definition.problems.push(Problem { line: 1, message, fix: "Split the skill.".into(), blocks: true });
        }
        let schema_bytes = definition.input.as_ref().map_or(0, |input| input.tree_bytes);
        let count_packages =
            |list: &Packages| list.python.len() + list.python_pins.len() + list.npm.len() + list.npm_lock.len();
        let package_lists = scripts.iter().map(|script| &script.packages).chain([&packages]);
        let package_count: usize = package_lists.filter_map(|list| (**list).as_ref().ok()).map(count_packages).sum();
        let entry_bytes = (manifest.files.len() + scripts.len() + package_count) * crate::limits::MAP_BYTES;
        let load_cost_bytes = folder.read_bytes() + definition.tree_bytes + schema_bytes + entry_bytes;
        let references = manifest.files.keys().filter(|path| path.starts_with("references/")).cloned().collect();
        Self {
            definition,
            scripts,
            content_hash: manifest.content_hash(),
            references,
            packages,
            version: None,
            load_cost_bytes,
        }
    }

    pub fn name(&self) -> &str {
        &self.definition.name
    }

    /// Trust in any of these is trust in the skill. The first is the one to suggest.
    pub fn hashes(&self) -> impl Iterator<Item = Digest> {
        let version = self.version.as_ref();
        let files_suffice = version.is_none_or(|version| version.folder_hash.is_some() || version.packages.is_empty());
        let of_version = [version.map(|version| version.id), version.and_then(|version| version.folder_hash)];
        [files_suffice.then_some(self.content_hash)].into_iter().chain(of_version).flatten()
    }

    /// A skill can be several of these at once.
    pub fn kinds(&self) -> Vec<&'static str> {
        let kinds = [
            (!self.references.is_empty(), "references"),
            (!self.scripts.is_empty(), "scripts"),
            (!self.definition.skills.is_empty(), "combines"),
        ];
        let kinds: Vec<_> = kinds.into_iter().filter_map(|(is, kind)| is.then_some(kind)).collect();
        if kinds.is_empty() { vec!["simple"] } else { kinds }
    }

    pub fn offered_to(&self, agent: &str) -> bool {
        self.definition.agents.is_empty() || self.definition.agents.iter().any(|each| each == agent)
    }

    /// Fails if something that bears on safety could not be read.
    pub fn check_readable(&self) -> Result<(), Refusal> {
        match self.definition.problems.iter().find(|problem| problem.blocks) {
            Some(problem) => Err(Reason::InvalidSkill.refuse(format!("{}: {problem}", self.name()), &problem.fix)),
            None => Ok(()),
        }
    }
}

/// A file cannot hold its own hash, so this one covers the folder with the claimed value cut out of its line.
fn check_compiled_hash(manifest: &Manifest, file: &str, bytes: &[u8], line: usize, claimed: &str) -> Option<Problem> {
    let text = String::from_utf8_lossy(bytes);
    let cut =
        |(index, each): (usize, &str)| if index + 1 == line { each.replacen(claimed, "", 1) } else { each.into() };
    let without: String = text.split_inclusive('\n').enumerate().map(cut).collect();
    let mut manifest = manifest.clone();
    if let Some(ManifestEntry::File { sha256, .. }) = manifest.files.get_mut(file) {
        *sha256 = Digest::of(without);
    }
    let actual = manifest.content_hash();
    (claimed.parse() != Ok(actual)).then(|| Problem {
        line,
        message: "`compiled_reference.sha256_hash` does not match the skill's content".into(),
        fix: format!("If the content is as it should be, set it to {actual}."),
        blocks: true,
    })
}
