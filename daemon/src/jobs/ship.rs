//! Packing a skill or a workspace for another machine, without its blocked files.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use blitz_policy::{Digest, ManifestEntry, is_git};
use blitz_wire::{Contents, OsText, Parcel, ShipRequest, Shipped};
use rustix::fs::Stat;

use super::{Packer, Provenance};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result, refused};
use crate::files::kind;
use crate::paths::{lexical, shown};
use crate::skills::{self, Audience, Loaded, Wanted};
use crate::view::Survey;

pub fn ship(daemon: &Daemon, caller: &Caller, request: &ShipRequest) -> Result<Shipped> {
    let packer = Packer::new(caller.absolute(request.folder.path())?);
    match (&request.skill, &caller.workspace) {
        (Some(skill), _) => {
            let skill = by_hash(daemon, caller, skill).unwrap_or(skill.clone());
            let (release, script) = (request.release.as_deref(), request.script.as_deref());
            let audience = Audience::default();
            let chosen = skills::choose(daemon, caller, &Wanted { skill: &skill, release, script, audience })?;
            let chosen = chosen.through_playbook(daemon, caller, audience)?;
            chosen.loaded.skill.check_readable().map_err(refused)?;
            let parcel = Some(pack_skill(daemon, caller, &chosen.loaded, packer)?);
            Ok(Shipped { parcel, script: chosen.script, ..Shipped::default() })
        }
        (None, None) if request.files.as_ref().is_none_or(Vec::is_empty) => Ok(Shipped::default()),
        (None, _) => pack_workspace(daemon, caller, request.files.as_deref(), packer),
    }
}

/// The version or the folder that has this hash.
fn by_hash(daemon: &Daemon, caller: &Caller, text: &OsText) -> Option<OsText> {
    let hash: Digest = text.to_string().parse().ok()?;
    let has_it = |path: &PathBuf| daemon.folders.load(path).is_ok_and(|each| each.skill.content_hash == hash);
    let folder = daemon.catalog.all(daemon, caller).into_iter().map(|found| found.path).find(has_it);
    folder.map(Into::into).or_else(|| Some(crate::versions::with_hash(daemon, caller, hash)?.to_string().into()))
}

fn pack_skill(daemon: &Daemon, caller: &Caller, loaded: &Loaded, mut packer: Packer) -> Result<Parcel> {
    let (mut withheld, mut folders) = (BTreeMap::new(), HashSet::from([Path::new("")]));
    for (key, entry) in &loaded.files.manifest.files {
        if loaded.is_blocked(&caller.policy.blocked, key) {
            withheld.insert(key.clone(), entry.clone());
            continue;
        }
        let path = Path::new(key);
        let new = Vec::from_iter(path.ancestors().skip(1).filter(|folder| folders.insert(folder)));
        new.into_iter().rev().for_each(|folder| packer.add_folder(folder, 0o755));
        match entry {
            ManifestEntry::Link { link } => packer.add_link(path, link.as_ref()),
            ManifestEntry::File { sha256, executable } => {
                let mut add = || {
                    let file = loaded.files.open(key)?;
                    let same =
                        packer.add_file(path, skills::mode(*executable), &file, file.metadata()?.len())? == *sha256;
                    same.then_some(()).ok_or_else(|| io::Error::other("it changed while it was being read"))
                };
                add().doing(format_args!("pack {key}"))?;
            }
        }
    }
    let id = loaded.skill.version.as_ref().map(|version| version.id);
    let stored = id.map(|id| daemon.store.read(|db| Ok((db.frozen(id)?, db.signatures(id)?))));
    let (version, signatures) = stored.transpose()?.unzip();
    let name = loaded.skill.name().into();
    packer.finish(Provenance { name, withheld, version, signatures: signatures.unwrap_or_default() })
}

fn pack_workspace(daemon: &Daemon, caller: &Caller, files: Option<&[OsText]>, mut packer: Packer) -> Result<Shipped> {
    let workspace = caller.require_workspace()?;
    caller.check_showable(daemon, workspace)?;
    let survey = daemon.indexes.survey(daemon, workspace, &caller.policy.blocked)?;
    let cwd = caller.cwd.as_deref().and_then(|cwd| cwd.strip_prefix(workspace).ok());
    let cwd = cwd.filter(|cwd| travels(&survey, cwd)).unwrap_or(Path::new(""));
    let mut starts = Vec::from_iter(files.is_none().then(PathBuf::new));
    for file in files.unwrap_or_default() {
        starts.extend(locate(caller, &survey, file.path())?);
    }
    let step = format!("look through {}", shown(workspace));
    let mut found = BTreeMap::<PathBuf, Stat>::new();
    for path in starts.iter().map(PathBuf::as_path).chain([cwd]).flat_map(Path::ancestors) {
        found.extend(survey.root.stat(path).doing(&step)?.map(|stat| (path.into(), stat)));
    }
    starts.retain(|start| found.get(start).is_some_and(|stat| kind(stat).is_dir()));
    found.remove(Path::new(""));
    // Everything is counted before anything is read, so that too much is refused quickly.
    for start in &starts {
        let walked = survey.root.walk(start, |_, path, stat| {
            let wanted = found.len() <= Contents::MAX_FILES && travels(&survey, path);
            found.extend(wanted.then(|| (path.into(), *stat)));
            Ok(wanted)
        });
        walked.doing(&step)?;
    }
    Contents::check_size(
        found.len(),
        found.values().filter(|stat| kind(stat).is_file()).map(|stat| stat.st_size as u64),
    )?;
    for (path, stat) in &found {
        packer.add(&survey.root, path, stat, path).doing(format_args!("pack {}", shown(workspace.join(path))))?;
    }
    Ok(Shipped { parcel: Some(packer.finish(())?), script: None, cwd: cwd.into() })
}

/// Git's folder has credentials and history, and `.blitz` the output of other runs.
fn travels(survey: &Survey, path: &Path) -> bool {
    !is_git(path) && !path.starts_with(".blitz") && !survey.is_closed(path)
}

/// An input's path within the workspace and, if there are links on its way, those and the path that they lead to.
fn locate(caller: &Caller, survey: &Survey, typed: &Path) -> Result<[PathBuf; 2]> {
    let refuse = |code: Code, why: &str, hint| code.error(format!("{} cannot be sent: {why}", shown(typed)), hint);
    let path = caller.absolute(typed)?;
    let real =
        path.canonicalize().map_err(|error| refuse(Code::InvalidInput, &error.to_string(), "Check the path."))?;
    let inner = |path: &Path| path.strip_prefix(&survey.path).map(PathBuf::from);
    let real = inner(&real).map_err(|_| refuse(Code::InvalidInput, "it is outside the workspace", "Copy it there."))?;
    let both = [inner(&lexical(&path)).unwrap_or(real.clone()), real];
    if !both.iter().all(|path| travels(survey, path)) {
        let hint = "Leave it out. `allowed_paths` under [skills.policy] lifts a blocked path.";
        return Err(refuse(Code::PolicyDenied, "it is a blocked path, or git's or blitz's own", hint));
    }
    Ok(both)
}
