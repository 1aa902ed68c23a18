//! Publishing skills as a folder that any static web server can serve as a registry.

use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_policy::registry::{Index, check_name, check_version, entry_path, is_older, without_bom};
use blitz_policy::skill::{Definition, Folder, SKILL_FILE, main_file};
use blitz_wire::{PackRequest, Packed};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::archive;
use super::registries::{INDEX_FILE, MAX_INDEX_BYTES};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result, refused};
use crate::files::{Root, copy_hashed, read_limited, replace};
use crate::paths::shown;
use crate::skills::{self, Loaded, Source};

/// Nothing is published unless every skill can be. The index comes last, so it never names an archive that is not there.
pub fn pack(daemon: &Daemon, caller: &Caller, request: &PackRequest) -> Result<Vec<Packed>> {
    let skills = chosen(daemon, caller, request)?;
    let out = request.out.as_ref().map_or_else(
        || caller.require_workspace().map(|workspace| workspace.join("registry")),
        |out| caller.absolute(out.path()),
    )?;
    if let Some(loaded) = skills
        .iter()
        .find(|loaded| loaded.version.is_none() && crate::paths::lexical(&out).starts_with(&loaded.files.path))
    {
        return Err(Code::InvalidInput.error(
            format!("{} lies within the skill {}", shown(&out), loaded.skill.name()),
            "Name another folder with --out.",
        ));
    }
    let (folder, out) = open_folder(out.clone(), request.out.is_some()).doing(format_args!("make {}", shown(out)))?;
    let mut index = read_index(&folder, &out.join(INDEX_FILE))?;
    let usual = caller.workspace.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    index["name"] = request.name.as_deref().or(index["name"].as_str()).unwrap_or(&usual).into();
    let mut entries = Vec::from_iter(index["skills"].as_array().into_iter().flatten().cloned());
    let mut all: Vec<(Packed, NamedTempFile)> = Vec::new();
    for loaded in &skills {
        let (packed, file) = write_archive(caller, loaded, &out)?;
        let Packed { name, version, sha256, .. } = &packed;
        let mut entry = entries.extract_if(.., |entry| entry["name"] == *name).last().unwrap_or_default();
        let listed = entry["version"].as_str().unwrap_or_default();
        let earlier = folder.read(format!("{name}-{version}.zip")).and_then(|file| copy_hashed(file, io::sink()));
        let problem = match earlier {
            _ if all.iter().any(|(other, _)| other.name == *name) => Some("is named twice".into()),
            _ if request.force => None,
            Ok((earlier, _)) if earlier.to_string() != *sha256 => {
                Some(format!("{version} has been packed with other content"))
            }
            _ => is_older(version, listed).then(|| format!("{version} is older than the {listed} in the index")),
        };
        if let Some(problem) = problem {
            return Err(Code::Conflict
                .error(format!("{name} {problem}"), format!("Raise `version` in its {SKILL_FILE}, or pass --force.")));
        }
        let file_name = format!("{name}-{version}.zip").replace('+', "%2B");
        let fields = [
            ("name", name),
            ("description", &loaded.skill.definition.description),
            ("version", version),
            ("archive_url", &file_name),
            ("sha256", sha256),
        ];
        fields.into_iter().for_each(|(key, value)| entry[key] = value.as_str().into());
        entries.push(entry);
        all.push((packed, file));
    }
    entries.sort_by_key(|entry| entry["name"].to_string());
    index["skills"] = entries.into();
    let publish = |(packed, file): (Packed, NamedTempFile)| {
        file.persist(out.join(format!("{}-{}.zip", packed.name, packed.version))).map(|_| packed)
    };
    let packed = all.into_iter().map(publish).collect::<std::result::Result<_, _>>().doing("write an archive")?;
    replace(&out.join(INDEX_FILE), format!("{index:#}\n").as_bytes(), 0o644).doing("write the index").map(|()| packed)
}

fn chosen(daemon: &Daemon, caller: &Caller, request: &PackRequest) -> Result<Vec<Arc<Loaded>>> {
    let named =
        request.skills.iter().map(|wanted| skills::open(daemon, caller, wanted.path()).map(|(_, loaded, _)| loaded));
    let own = daemon
        .catalog
        .all(daemon, caller)
        .into_iter()
        .filter(|found| found.source == Source::Project && request.skills.is_empty());
    // What the project has installed is somebody else's to publish.
    let own = own
        .map(|found| daemon.folders.load(&found.path))
        .filter(|loaded| !loaded.as_ref().is_ok_and(|loaded| loaded.installed.is_some()));
    let all: Vec<_> = named.chain(own).collect::<Result<_>>()?;
    if all.is_empty() {
        Err(Code::SkillNotFound.error("this project has no skills of its own", "Name those to pack."))
    } else {
        Ok(all)
    }
}

/// Also locks it. A link is followed only if the user has named it.
fn open_folder(path: PathBuf, is_named: bool) -> io::Result<(Root, PathBuf)> {
    let root = match path.parent().zip(path.file_name()).filter(|_| !is_named) {
        Some((workspace, name)) => Root::open(workspace)?.make_folders(name, 0o755)?,
        None => std::fs::create_dir_all(&path).and_then(|()| Root::open(&path))?,
    };
    rustix::fs::flock(&root, rustix::fs::FlockOperation::LockExclusive)?;
    Ok((root, path.canonicalize()?))
}

/// Whatever else it has in it is kept.
fn read_index(folder: &Root, path: &Path) -> Result<Value> {
    let bytes = match folder.read(INDEX_FILE).and_then(|file| read_limited(file, MAX_INDEX_BYTES)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(json!({"version": 1})),
        read => read.doing(format_args!("read {}", shown(path)))?,
    };
    let index = Index::parse(&bytes)
        .and_then(|_| serde_json::from_slice::<Value>(without_bom(&bytes)).map_err(|error| error.to_string()));
    let index = index.and_then(|index| if index.is_object() { Ok(index) } else { Err("it is not an index".into()) });
    index.map_err(|problem| {
        Code::InvalidInput.error(
            format!("cannot add to {}: {problem}", shown(path)),
            "Correct it, or name another folder with --out.",
        )
    })
}

fn write_archive(caller: &Caller, loaded: &Loaded, out: &Path) -> Result<(Packed, NamedTempFile)> {
    let (skill, files, blocked) = (&loaded.skill, &loaded.files, &caller.policy.blocked);
    let invalid = |problem: String| {
        Code::InvalidSkill.error(format!("cannot pack {}: {problem}", skill.name()), "Correct that in the skill.")
    };
    skill.check_readable().map_err(refused)?;
    let main = files
        .read(main_file(files.manifest.files.keys().map(String::as_str)).unwrap_or(SKILL_FILE))
        .map_err(invalid)?;
    if Definition::parse("", Ok(&main)).name.is_empty() {
        return Err(invalid(format!("its {SKILL_FILE} has no `name`")));
    }
    let details = &skill.definition.details;
    let declared = details.get("version").or(details.get("metadata").and_then(|metadata| metadata.get("version")));
    let mut keys = Vec::new();
    let mut left_out = Vec::new();
    for key in files.manifest.files.keys().filter(|key| entry_path(key) != Ok(None)) {
        match if loaded.is_blocked(blocked, key) { key } else { files.target(key).map_err(invalid)?.0 } {
            target if loaded.is_blocked(blocked, target) => left_out.push(key.clone()),
            _ if key.contains('\\') || entry_path(key).is_err() => {
                return Err(invalid(format!("`{key}` cannot be a path in an archive")));
            }
            target => keys.push((key.as_str(), target)),
        }
    }
    let write = || {
        let mut file = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))
            .tempfile_in(out)?;
        archive::pack(loaded, &keys, out, file.as_file())?;
        file.as_file().sync_data().and_then(|()| file.rewind())?;
        copy_hashed(file.as_file(), io::sink()).map(|(sha256, _)| (file, sha256))
    };
    let (file, sha256) = write().doing(format_args!("pack {}", skill.name()))?;
    let version = declared
        .map_or(format!("0.0.0+{sha256:.8}"), |version| version.as_str().map_or(version.to_string(), Into::into));
    check_name(skill.name()).and_then(|()| check_version(&version)).map_err(invalid)?;
    let archive = shown(out.join(format!("{}-{version}.zip", skill.name())));
    Ok((Packed { name: skill.name().into(), version, archive, sha256: sha256.to_string(), left_out }, file))
}
