//! Which skills there are, and which one a name stands for.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_policy::settings::Size;
use blitz_policy::skill::{Definition, SKILL_FILE, main_file};
use blitz_policy::{Digest, did_you_mean};
use parking_lot::Mutex;

use super::fingerprints::{Detection, Fingerprints};
use super::folder::MAX_READ_BYTES;
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Error, Result};
use crate::files::{Notice, Root, Stamp, Time, Watch, kind, list, read_limited};
use crate::paths::shown;
use crate::sharing::Receipt;

const PROJECT_FOLDERS: [&str; 2] = [".agents/skills", "skills"];
const MAX_DEPTH: usize = 8;
/// The limits for one directory of skills.
const MAX_SKILLS: usize = 10_000;
const MAX_DIRECTORIES: usize = 100_000;
const MAX_DEFINITION_BYTES: Size = Size(64 << 20);
const NEVER_SKILLS: [&str; 5] = [".git", ".blitz", ".venv", "node_modules", "__pycache__"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    User,
    Project,
    /// Named by its path.
    Folder,
    Version,
}

#[derive(Clone, Debug)]
pub struct Found {
    pub name: String,
    /// Without links in it.
    pub path: PathBuf,
    pub source: Source,
}

/// The skills beneath one folder.
struct Contents {
    path: PathBuf,
    inode: u64,
    skills: Vec<(String, PathBuf)>,
    /// The names of the skills that have `disable-model-invocation`.
    model_disabled_names: HashSet<String>,
    /// Whether a limit has kept some skills out of `skills`.
    is_truncated: bool,
    /// Where each link led, which no change notice covers.
    links: Vec<(PathBuf, Option<PathBuf>)>,
    /// Of the path and the main file of each.
    revision: Digest,
    /// Covers the directories, except for mounts.
    watch: Watch,
    mount_epoch: u64,
    main_files: Fingerprints,
}

#[derive(Default)]
struct Scan {
    directory_count: usize,
    /// The size, directory and name of each skill's main file.
    main_files: Vec<(u64, PathBuf, String)>,
    skill_directories: HashSet<PathBuf>,
}

#[derive(Default)]
pub struct Catalog(Mutex<HashMap<PathBuf, Arc<Contents>>>);

impl Catalog {
    fn places(&self, daemon: &Daemon, caller: &Caller) -> Vec<(Source, Arc<Contents>)> {
        let project = caller
            .workspace
            .iter()
            .flat_map(|workspace| PROJECT_FOLDERS.map(|name| (Source::Project, workspace.join(name))));
        let all = [(Source::User, daemon.paths.skills.clone())].into_iter().chain(project);
        all.filter_map(|(source, path)| Some((source, self.contents(daemon, &path)?))).collect()
    }

    fn contents(&self, daemon: &Daemon, path: &Path) -> Option<Arc<Contents>> {
        let inode = rustix::fs::stat(path).ok()?.st_ino;
        let mount_epoch = daemon.host.mount_epoch();
        let known = self.0.lock().get(path).cloned();
        known.filter(|contents| contents.inode == inode && contents.is_current(mount_epoch)).or_else(|| {
            let mut contents = Contents {
                path: path.into(),
                inode,
                skills: Vec::new(),
                model_disabled_names: HashSet::new(),
                is_truncated: false,
                links: Vec::new(),
                revision: Digest::of(""),
                watch: daemon.notices.watch(),
                mount_epoch,
                main_files: Fingerprints::default(),
            };
            let mut scan = Scan::default();
            contents.search(&path.canonicalize().ok()?, 0, &mut scan);
            contents.read_definitions(scan.main_files);
            let contents = Arc::new(contents);
            self.0.lock().insert(path.into(), contents.clone());
            Some(contents)
        })
    }

    /// The user's come first.
    pub fn all(&self, daemon: &Daemon, caller: &Caller) -> Vec<Found> {
        self.matching(daemon, caller, |_, _| true)
    }

    pub fn revision(&self, daemon: &Daemon, caller: &Caller) -> Digest {
        Digest::of_json(&Vec::from_iter(self.places(daemon, caller).iter().map(|(_, contents)| contents.revision)))
    }

    fn matching(&self, daemon: &Daemon, caller: &Caller, wanted: impl Fn(&str, &Path) -> bool) -> Vec<Found> {
        let mut seen = HashSet::new();
        let mut found = Vec::new();
        for (source, contents) in self.places(daemon, caller) {
            for (name, path) in
                contents.skills.iter().filter(|(name, path)| wanted(name, path) && seen.insert(path.clone()))
            {
                found.push(Found { name: name.clone(), path: path.clone(), source });
            }
        }
        found
    }

    pub fn named(&self, daemon: &Daemon, caller: &Caller, name: &str) -> Vec<Found> {
        self.matching(daemon, caller, |each, _| each == name)
    }

    /// Whether a skill named `name` has `disable-model-invocation`.
    pub fn disables_model_invocation(&self, daemon: &Daemon, caller: &Caller, name: &str) -> bool {
        self.places(daemon, caller).iter().any(|(_, contents)| contents.model_disabled_names.contains(name))
    }

    /// Each directory of which some skills are not listed, with the reason.
    pub fn list_exceeded_limits(&self, daemon: &Daemon, caller: &Caller) -> Vec<(Found, Error)> {
        let describe = |(source, contents): (Source, Arc<Contents>)| {
            let message = format!(
                "some skills in {} are not listed, because it has more than {MAX_SKILLS} skills, {MAX_DIRECTORIES} \
                 directories or {MAX_DEFINITION_BYTES} of {SKILL_FILE} files",
                shown(&contents.path)
            );
            let found = Found { name: shown(&contents.path), path: contents.path.clone(), source };
            (found, Code::TooLarge.error(message, "Remove some, or name a skill by its directory."))
        };
        self.places(daemon, caller).into_iter().filter(|(_, contents)| contents.is_truncated).map(describe).collect()
    }

    /// The skills in and beneath any folder.
    pub fn beneath(&self, daemon: &Daemon, folder: &Path) -> Vec<Found> {
        let found =
            |(name, path): &(String, PathBuf)| Found { name: name.clone(), path: path.clone(), source: Source::Folder };
        self.contents(daemon, folder).map(|contents| contents.skills.iter().map(found).collect()).unwrap_or_default()
    }

    /// The skill that a name or a folder stands for, and any of the project's that it takes precedence over.
    pub fn resolve(&self, daemon: &Daemon, caller: &Caller, wanted: &Path) -> Result<(Found, Vec<Found>)> {
        let name = wanted.to_string_lossy();
        let is_path = name.contains('/') || matches!(&*name, "." | "..");
        let mut found = if is_path { Vec::new() } else { self.named(daemon, caller, &name) };
        if found.is_empty() && !is_path {
            found =
                self.matching(daemon, caller, |each, path| each.eq_ignore_ascii_case(&name) || path.ends_with(wanted));
        }
        let rivals = found.iter().filter(|each| each.source == found[0].source).count();
        if rivals > 1 {
            let paths: Vec<String> = found[..rivals].iter().map(|each| shown(&each.path)).collect();
            let message = format!("several skills are named `{name}`: {}", paths.join(", "));
            return Err(
                Code::Conflict.error(message, "Give the folder of the one that you mean, or rename the others.")
            );
        }
        if rivals == 1 {
            return Ok((found.remove(0), found));
        }
        let folder =
            caller.absolute(wanted).ok().and_then(|path| path.canonicalize().ok()).filter(|_| !name.is_empty());
        let folder =
            folder.and_then(|path| if is_main_file(&path) { path.parent().map(Into::into) } else { Some(path) });
        let has_main_file = |path: &PathBuf| {
            path.join(SKILL_FILE).exists()
                || Root::open(path).and_then(list).is_ok_and(|names| main_of(&names).is_some())
        };
        match folder {
            Some(path) if has_main_file(&path) => {
                Ok((Found { name: name.into(), path, source: Source::Folder }, Vec::new()))
            }
            Some(path) if is_path => Err(Code::SkillNotFound
                .error(format!("{} has no {SKILL_FILE}", shown(path)), "Name the folder that holds it.")),
            _ => {
                // A model may read this error.
                let places = self.places(daemon, caller);
                let names = places.iter().flat_map(|(_, contents)| {
                    let names = contents.skills.iter().map(|(name, _)| name.as_str());
                    names.filter(|name| !contents.model_disabled_names.contains(*name))
                });
                let suggestion = did_you_mean(&name, names);
                Err(Code::SkillNotFound.error(
                    format!("there is no skill `{name}`"),
                    match crate::versions::find(daemon, caller, &format!("{name}@head")) {
                        Ok(_) => format!("It has versions: name one, as in `{name}@head`."),
                        _ => format!("{suggestion}`blitz skills list` shows what there is."),
                    },
                ))
            }
        }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

fn is_main_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(SKILL_FILE))
}

fn main_of(names: &[OsString]) -> Option<&str> {
    main_file(names.iter().filter_map(|name| name.to_str()))
}

impl Contents {
    fn is_current(&self, mount_epoch: u64) -> bool {
        let is_noise = |path: &Path| NEVER_SKILLS.iter().any(|name| path.ends_with(name));
        self.watch.is_quiet(|path, notice| is_main_file(path) || (notice != Notice::Written && !is_noise(path)))
            && self.links.iter().all(|(link, target)| link.canonicalize().ok() == *target)
            && self.mount_epoch == mount_epoch
            && self.main_files.are_current(&self.path)
    }

    /// Admits the smallest files first, so that large ones cannot displace the ordinary ones.
    fn read_definitions(&mut self, main_files: Vec<(u64, PathBuf, String)>) {
        let mut indexes = Vec::from_iter(0..main_files.len());
        indexes.sort_by_key(|index| main_files[*index].0);
        let mut remaining_bytes = MAX_DEFINITION_BYTES.0;
        let fits = |index: &usize| {
            remaining_bytes.checked_sub(main_files[*index].0).map(|rest| remaining_bytes = rest).is_some()
        };
        let mut admitted = Vec::from_iter(indexes.into_iter().take(MAX_SKILLS).take_while(fits));
        admitted.sort();
        self.is_truncated |= admitted.len() < main_files.len();
        let base = self.path.canonicalize().ok();
        for (_, path, file) in admitted.into_iter().map(|index| &main_files[index]) {
            let bytes = self.read_main_file(path, file, base.as_deref());
            let directory_name = path.file_name().unwrap_or_default().to_string_lossy();
            let definition = Definition::parse(&directory_name, bytes.as_deref().map_err(|_| ""));
            self.model_disabled_names.extend(definition.disables_model_invocation.then(|| definition.name.clone()));
            self.skills.push((definition.name, path.clone()));
            let parts = [self.revision.to_string().into_bytes(), shown(path).into_bytes(), bytes.unwrap_or_default()];
            self.revision = Digest::of(parts.concat());
        }
    }

    /// Its fingerprint has a path relative to `base` where possible, which is quicker to resolve.
    fn read_main_file(&mut self, directory: &Path, name: &str, base: Option<&Path>) -> std::io::Result<Vec<u8>> {
        let (stamped_at, file) = (Time::coarse(), Root::open(directory)?.read(name)?);
        let stamp = Stamp::of(&rustix::fs::fstat(&file)?);
        let detection = Detection::prepare_file(&file, &stamp, stamped_at);
        let bytes = read_limited(file, MAX_READ_BYTES)?;
        let path = base.and_then(|base| directory.strip_prefix(base).ok()).unwrap_or(directory).join(name);
        self.main_files.add_file(path, stamp, Digest::of(&bytes), detection);
        Ok(bytes)
    }

    /// What cannot be read is passed over, so that it hides no other skill.
    fn search(&mut self, path: &Path, depth: usize, scan: &mut Scan) {
        scan.directory_count += 1;
        if scan.directory_count > MAX_DIRECTORIES {
            self.is_truncated = true;
            return;
        }
        let Ok(folder) = Root::open(path) else { return };
        self.watch.add(&folder, path);
        let names = list(&folder).unwrap_or_default();
        let main_file = main_of(&names);
        if let Some(file) = main_file {
            if scan.skill_directories.insert(path.into()) {
                let size = folder.read(file).and_then(|file| file.metadata()).map_or(0, |metadata| metadata.len());
                scan.main_files.push((size.min(MAX_READ_BYTES), path.into(), file.into()));
            }
            // Installing one skill must not bring others, under names that nobody was told of.
            if names.iter().any(|name| name == ".blitz") && Receipt::of(path).is_some() {
                return;
            }
        }
        for name in names.iter().filter(|name| depth < MAX_DEPTH && !NEVER_SKILLS.iter().any(|never| name == never)) {
            match folder.stat(name).ok().flatten().as_ref().map(kind) {
                Some(found) if found.is_dir() => self.search(&path.join(name), depth + 1, scan),
                // A link is followed to one skill and no further, for it might lead anywhere.
                Some(found) if found.is_symlink() && main_file.is_none() => {
                    let target = path.join(name).canonicalize().ok();
                    target.iter().for_each(|target| self.search(target, MAX_DEPTH, scan));
                    self.links.push((path.join(name), target));
                }
                _ => {}
            }
        }
    }
}
