//! Making a skill, from a template or from another.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use blitz_policy::ManifestEntry;
use blitz_policy::packages::edit;
use blitz_policy::skill::{Folder, Language, SKILL_FILE, find_file, is_usual_name, main_file};
use blitz_wire::NewSkill;

use super::{Loaded, Shelf};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result, refused};
use crate::files::{Root, copy_file, read_limited};
use crate::paths::shown;

pub fn new(daemon: &Daemon, caller: &Caller, wanted: &NewSkill) -> Result<PathBuf> {
    let name = wanted.name.as_deref().unwrap_or_default();
    let invalid = |problem: String| {
        Code::InvalidInput.error(problem, "Pass --language python, shell, javascript, typescript or powershell.")
    };
    let language = wanted.language.clone().map_or(Ok(Language::Python), Language::try_from).map_err(invalid)?;
    let code = match language {
        Language::Python => include_str!("../../templates/main.py"),
        Language::Shell => include_str!("../../templates/main.sh"),
        Language::JavaScript | Language::TypeScript => include_str!("../../templates/main.js"),
        Language::PowerShell => include_str!("../../templates/main.ps1"),
        Language::Cmd => return Err(invalid("cmd scripts run on Windows only".into())),
    };
    let script = format!("main.{}", language.extensions()[0]);
    place(daemon, caller, name, wanted.user, |folder| {
        let text = include_str!("../../templates/SKILL.md").replace("SCRIPT", &script).replace("NAME", name);
        folder.write(SKILL_FILE, 0o644, text.as_bytes())?;
        folder.write(blitz_policy::evals::EVALS_FILE, 0o644, include_bytes!("../../templates/evals.toml"))?;
        folder.make_folders("scripts", 0o755)?.write(&script, 0o644, code.as_bytes())
    })
}

/// Blocked files stay behind, since a project's folder is often shared.
pub fn copy(daemon: &Daemon, caller: &Caller, source: &Loaded, wanted: &NewSkill) -> Result<PathBuf> {
    let name = wanted.name.as_deref().unwrap_or(source.skill.name());
    let files = &source.files.manifest.files;
    let main = main_file(files.keys().map(String::as_str)).filter(|_| name != source.skill.name());
    place(daemon, caller, name, wanted.user, |folder| {
        for (key, entry) in source.shareable(&caller.policy.blocked) {
            folder.make_folders(Path::new(key).parent().unwrap_or(Path::new("")), 0o755)?;
            match entry {
                ManifestEntry::Link { link } => folder.make_link(key, Path::new(link))?,
                ManifestEntry::File { .. } if main == Some(key) => {
                    folder.write(key, 0o644, &renamed(&read_limited(source.files.open(key)?, 32 << 20)?, name))?
                }
                ManifestEntry::File { executable, .. } => {
                    copy_file(&source.files.open(key)?, &folder.create(key, super::mode(*executable))?)?
                }
            }
        }
        Ok(())
    })
}

/// Edits the manifest that the skill has, or else makes one at its root. Gives that file's path.
pub fn add_packages(caller: &Caller, loaded: &Loaded, packages: &[String], npm: bool) -> Result<String> {
    if loaded.version.is_some() {
        return Err(Code::InvalidInput
            .error("a version never changes", "Add the packages to the skill's folder, and cut it again."));
    }
    let scripts = &loaded.skill.scripts;
    let npm = npm || (!scripts.is_empty() && scripts.iter().all(|script| script.language.uses_npm()));
    let (with, with_npm) = if npm { (Vec::new(), packages.to_vec()) } else { (packages.to_vec(), Vec::new()) };
    let added = caller.policy.check_packages(&with, &with_npm).map_err(refused)?;
    let names: &[&str] = if npm { &["package.json"] } else { &["requirements.txt", "pyproject.toml"] };
    let text_of = |key: &str| {
        loaded
            .files
            .read(key)
            .and_then(|bytes| edit::decode_manifest(&bytes).ok_or("it is not UTF-8 or UTF-16 text".into()))
    };
    let is_manifest =
        |key: &&str| !key.ends_with(".toml") || text_of(key).is_ok_and(|text| edit::lists_dependencies(&text));
    let places =
        ["scripts/", ""].into_iter().flat_map(|folder| names.iter().map(move |name| format!("{folder}{name}")));
    let existing = places.filter_map(|path| find_file(&loaded.files.manifest, &path)).find(is_manifest);
    let key = existing.unwrap_or(names[0]);
    let edit = || {
        let mut text = existing.map_or(Ok(String::new()), text_of)?;
        for each in &added.python {
            text = if key.ends_with(".toml") { edit::pyproject(&text, each)? } else { edit::requirements(&text, each) };
        }
        added.npm.iter().try_fold(text, |text, each| edit::package_json(&text, each))
    };
    let text = edit()
        .map_err(|problem| Code::InvalidSkill.error(format!("cannot edit {key}: {problem}"), "Correct that file."))?;
    let path = loaded.files.path.join(loaded.files.target(key).map_or(key, |(target, _)| target));
    let mode = path.metadata().map_or(0o644, |found| std::os::unix::fs::MetadataExt::mode(&found));
    crate::files::replace(&path, text.as_bytes(), mode).doing(format_args!("write {}", shown(&path)))?;
    Ok(shown(&path))
}

/// Changes the `name:` of the front matter, and nothing else.
fn renamed(text: &[u8], name: &str) -> Vec<u8> {
    let pattern =
        regex::bytes::Regex::new(r"(?i-u)\A([^\n]*\s*\n(?:(?:[^-\n][^\n]*|-[^-\n][^\n]*)?\n)*?name:)[^\r\n]*");
    pattern.map_or_else(
        |_| text.to_vec(),
        |pattern| pattern.replace(text, format!("${{1}} {name}").as_bytes()).into_owned(),
    )
}

fn place(
    daemon: &Daemon,
    caller: &Caller,
    name: &str,
    for_user: bool,
    fill: impl FnOnce(&Root) -> io::Result<()>,
) -> Result<PathBuf> {
    if !is_usual_name(name) {
        return Err(Code::InvalidInput.error(
            format!("`{name}` cannot name a new skill"),
            "Use up to 64 lower-case letters, digits and hyphens.",
        ));
    }
    let shelf = Shelf::open(daemon, caller, for_user)?;
    let path = shelf.path.join(name);
    match shelf.make_aside(name).and_then(|folder| fill(&folder)).and_then(|()| shelf.publish(name, name)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(Code::Conflict.error(format!("{} already exists", shown(&path)), "Choose another name."))
        }
        made => made.doing(format_args!("make {}", shown(&path))).map(|()| path),
    }
}
