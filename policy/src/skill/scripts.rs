//! A skill's scripts: those it declares, those in `scripts/`, and finding the one that a request names.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::fields::{self, Fields, Read, seconds, text};
use super::yaml::{Field, Node, Value};
use super::{Definition, Folder, Language, MAX_LOADED_BYTES, MeteredDirectory, Problem, Shebang, Skill};
use crate::packages::{Manifests, Packages};
use crate::{Digest, Reason, Refusal, did_you_mean};

#[derive(Clone, Debug)]
pub struct Script {
    pub name: String,
    pub description: String,
    pub language: Language,
    pub code: Code,
    pub entry_point: Option<String>,
    pub dependencies: Vec<String>,
    pub requires_python: Option<String>,
    pub timeout_seconds: Option<u32>,
    pub variables: BTreeMap<String, String>,
    /// The line of its declaration, if it has one.
    pub declared_at: Option<usize>,
    /// What its declaration, its header and the manifests above it ask for.
    pub packages: Arc<Result<Packages, Refusal>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Code {
    /// A path within the skill.
    File(String),
    Inline(String),
    /// An https or gs URI, and the hash that what it serves must have.
    Remote {
        uri: String,
        sha256: Digest,
    },
}

impl Script {
    fn found(name: &str, path: &str, language: Language) -> Self {
        Self {
            name: name.into(),
            description: String::new(),
            language,
            code: Code::File(path.into()),
            entry_point: None,
            dependencies: Vec::new(),
            requires_python: None,
            timeout_seconds: None,
            variables: BTreeMap::new(),
            declared_at: None,
            packages: Arc::new(Ok(Packages::default())),
        }
    }

    /// `None` for a remote script, or one that cannot be read.
    pub fn text(&self, folder: &impl Folder) -> Option<String> {
        match &self.code {
            Code::File(path) => {
                Some(String::from_utf8_lossy(&folder.read(path).ok()?).trim_start_matches('\u{feff}').into())
            }
            Code::Inline(code) => Some(code.clone()),
            Code::Remote { .. } => None,
        }
    }

    pub fn file(&self) -> Option<&str> {
        if let Code::File(path) = &self.code { Some(path) } else { None }
    }
}

/// The items of `scripts:`. A bare path stands for a script with that `relative_path`.
pub(super) fn entries(node: Node) -> Read<Vec<(usize, Vec<Field>)>> {
    let entry = |node: Node| match node.value {
        Value::Text { .. } => Ok((node.line, vec![Field { key: "relative_path".into(), line: node.line, node }])),
        _ => Ok((node.line, fields::map(node)?)),
    };
    fields::list(node)?.into_iter().map(entry).collect()
}

pub(super) fn read(line: usize, mut fields: Fields<'_>) -> Option<Script> {
    let filled = |value: Option<String>| value.filter(|text| !text.trim().is_empty());
    let language = |node| match text(node)? {
        name if name.to_uppercase().ends_with("UNSPECIFIED") => Ok(None),
        name => Language::try_from(name).map(Some),
    };
    let name = filled(fields.optional("name", text));
    let language = fields.guarded("language", language).flatten();
    let inline = filled(fields.guarded("inline_code", text));
    let path = fields.guarded("relative_path", |node| inner_path(&text(node)?));
    let uri = filled(fields.guarded("storage_uri", text));
    let sha256 = fields.guarded("storage_sha256", |node| text(node)?.parse());
    let mut script = Script {
        description: fields.optional("description", text).unwrap_or_default(),
        entry_point: filled(fields.guarded("entry_point", text)),
        dependencies: fields.guarded("dependencies", fields::texts).unwrap_or_default(),
        requires_python: filled(fields.guarded("requires_python", text)),
        timeout_seconds: fields.guarded("timeout_seconds", seconds).flatten(),
        variables: fields.guarded("environment_variables", variables).unwrap_or_default(),
        declared_at: Some(line),
        ..Script::found("", "", Language::Python)
    };
    let mut complete = || {
        script.code = match (inline.clone(), path.clone(), uri.clone()) {
            (Some(code), None, None) => Code::Inline(code),
            (None, Some(path), None) => Code::File(path),
            (None, None, Some(uri)) if !uri.starts_with("https://") && !uri.starts_with("gs://") => {
                return Err(("`storage_uri` has another scheme", "Use an https:// or a public gs:// address."));
            }
            (None, None, Some(uri)) => {
                let unpinned = ("`storage_uri` is not pinned", "Add `storage_sha256` with the file's SHA-256.");
                Code::Remote { uri, sha256: sha256.ok_or(unpinned)? }
            }
            _ => {
                return Err((
                    "a script needs exactly one source",
                    "Give `relative_path`, `inline_code` or `storage_uri`.",
                ));
            }
        };
        let location = path.as_deref().or(uri.as_deref());
        script.name = (name.clone().or(location.map(|path| stem(path).into())))
            .ok_or(("a script has no `name`", "Name the script."))?;
        let by_shebang = || Language::from_program(&Shebang::parse(inline.as_ref()?.as_bytes())?.program);
        // A file with no extension is settled by its first line, once the folder is at hand.
        let unsettled = path.as_deref().filter(|path| !file_name(path).contains('.')).map(|_| Language::Shell);
        script.language = (language.or(location.and_then(Language::from_file_name)).or_else(by_shebang).or(unsettled))
            .ok_or(("a script's language is not known", "Add `language`."))?;
        Ok(())
    };
    let outcome = complete();
    if let Err((message, fix)) = outcome {
        fields.problems.push(Problem { line, message: message.into(), fix: fix.into(), blocks: true });
    }
    fields.finish();
    outcome.ok().map(|()| script)
}

fn variables(node: Node) -> Read<BTreeMap<String, String>> {
    let variables = fields::text_map(node)?;
    let unusable =
        |(name, value): (&String, &String)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0');
    if variables.iter().any(unusable) { Err("use names without `=`, and no NUL".into()) } else { Ok(variables) }
}

/// A path that cannot leave the skill, in the form that manifests use.
fn inner_path(written: &str) -> Read<String> {
    let parts: Vec<&str> = written.trim().split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
    if written.starts_with('/') || parts.is_empty() || parts.contains(&"..") {
        return Err("write a path within the skill's folder".into());
    }
    Ok(parts.join("/"))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn without_extension(path: &str) -> &str {
    path.rsplit_once('.').filter(|_| file_name(path).contains('.')).map_or(path, |(rest, _)| rest)
}

fn stem(path: &str) -> &str {
    without_extension(file_name(path))
}

/// The extension decides, except that a shell script or a file without one goes by its `#!` line.
fn language_of(path: &str, folder: &impl Folder) -> Option<Language> {
    let by_name = Language::from_file_name(path);
    if by_name != Some(Language::Shell) && file_name(path).contains('.') {
        return by_name;
    }
    let shebang = folder.read(path).ok().and_then(|code| Shebang::parse(&code));
    shebang.and_then(|shebang| Language::from_program(&shebang.program)).or(by_name)
}

fn is_helper(path: &str) -> bool {
    let helps = |part: &str| part.starts_with('.') || matches!(part, "node_modules" | "__init__.py");
    path.split('/').any(helps) || path.ends_with(".d.ts")
}

pub(super) fn gather(definition: &mut Definition, folder: &impl Folder) -> Vec<Script> {
    let files = &folder.manifest().files;
    let mut scripts = std::mem::take(&mut definition.declared);
    let mut names = HashSet::new();
    for script in &mut scripts {
        if !names.insert(script.name.clone()) {
            let (line, message) = (script.declared_at.unwrap_or(1), format!("two scripts are named `{}`", script.name));
            definition.problems.push(Problem { line, message, fix: "Rename one of them.".into(), blocks: true });
        }
        if let Some(path) = script.file().filter(|_| script.language == Language::Shell) {
            script.language = language_of(path, folder).unwrap_or(Language::Shell)
        }
    }
    let declared: HashSet<String> = scripts.iter().filter_map(Script::file).map(String::from).collect();
    let found: Vec<(&str, &str, Language)> = files
        .keys()
        .filter(|path| !declared.contains(*path) && !is_helper(path))
        .filter_map(|path| {
            Some((path.as_str(), path.split_once('/').filter(|(top, _)| top.eq_ignore_ascii_case("scripts"))?.1))
        })
        .filter_map(|(path, inner)| Some((path, inner, language_of(path, folder)?)))
        .collect();
    let mut uses: HashMap<&str, usize> = HashMap::new();
    found.iter().for_each(|(path, ..)| *uses.entry(stem(path)).or_default() += 1);
    for (path, inner, language) in found {
        let unique = uses[stem(path)] == 1 && !names.contains(stem(path));
        scripts.push(Script::found(if unique { stem(path) } else { inner }, path, language));
    }
    scripts
}

impl Skill {
    /// Finds a script by its declared name, its file name with or without the extension, or its path.
    pub fn script(&self, wanted: Option<&str>, folder: &impl Folder) -> Result<Script, Refusal> {
        let names = || self.scripts.iter().map(|script| script.name.as_str());
        let others = || folder.manifest().files.keys().filter(|path| !is_helper(path));
        let refuse = |message: String, suggestion: String| {
            let elsewhere = others().filter(|path| Language::from_file_name(path).is_some()).map(String::as_str);
            let listed =
                if self.scripts.is_empty() { Vec::from_iter(elsewhere.take(20)) } else { names().take(20).collect() };
            let hint = match (self.scripts.len(), listed.join(", ")) {
                (0, none) if none.is_empty() => "`blitz exec --skill` runs a command with its files.".into(),
                (0, files) => format!("{suggestion}Name one of its files: {files}."),
                (_, names) => format!("{suggestion}Its scripts: {names}."),
            };
            Reason::ScriptNotFound.refuse(message, hint)
        };
        let outside = |path: &str| {
            let script = Script::found(path, path, language_of(path, folder)?);
            let folder = &MeteredDirectory::new(folder, MAX_LOADED_BYTES);
            Some(Script { packages: Manifests::new(folder).for_script(&script), ..script })
        };
        let Some(wanted) = wanted else {
            let declared = self.scripts.iter().filter(|script| script.declared_at.is_some()).count();
            return match self.scripts.len() {
                0 => Err(refuse(format!("{} has nothing in scripts/", self.name()), String::new())),
                count if count == 1 || declared == 1 => Ok(self.scripts[0].clone()),
                _ => Err(refuse(format!("{} has several scripts: name one", self.name()), String::new())),
            };
        };
        let path = inner_path(wanted).unwrap_or_default();
        let by = |test: &dyn Fn(&str) -> bool| -> Vec<&Script> {
            self.scripts.iter().filter(|s| s.file().is_some_and(test)).collect()
        };
        let is = |file: &str| file == path || without_extension(file) == path;
        if let Some(script) = self.scripts.iter().find(|script| script.name == wanted) {
            return Ok(script.clone());
        }
        if let Some(script) = by(&|file| file == path).first() {
            return Ok((*script).clone());
        }
        if let Some(script) = folder.manifest().files.get_key_value(&path).and_then(|(path, _)| outside(path)) {
            return Ok(script);
        }
        let in_scripts = by(&|file| is(file) || file.split_once('/').is_some_and(|(_, inner)| is(inner)));
        let mut found = Vec::from_iter(
            if in_scripts.is_empty() { by(&|file| is(file_name(file))) } else { in_scripts }.into_iter().cloned(),
        );
        if found.is_empty() {
            found.extend(
                others().filter(|file| is(file) || is(file_name(file))).filter_map(|file| outside(file)).take(20),
            );
        }
        match &found[..] {
            [script] => Ok(script.clone()),
            [] => {
                let near = Some(did_you_mean(wanted, names())).filter(|text| !text.is_empty());
                let suggestion = near.unwrap_or("A script's arguments go after `--`. ".into());
                Err(refuse(format!("{} has no script `{wanted}`", self.name()), suggestion))
            }
            several => {
                let paths: Vec<&str> = several.iter().filter_map(|script| script.file()).collect();
                Err(refuse(format!("`{wanted}` could be {}", paths.join(" or ")), "Give the path. ".into()))
            }
        }
    }
}
