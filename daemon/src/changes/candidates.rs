//! Pairing each path that a script touched with the real one, and deciding which can be applied at all.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use blitz_policy::is_git;
use blitz_policy::settings::Size;
use rustix::fs::{FileType, Stat};

use super::touched::{Touched, is_too_long, touched};
use crate::error::{Code, Error};
use crate::files::{AncestorMatcher, Root, kind};
use crate::paths::shown;
use crate::view::View;

pub(super) struct Candidate {
    pub path: PathBuf,
    pub real: Option<Stat>,
    pub new: Option<Stat>,
    /// Why it is left out.
    pub exclusion: Option<Cow<'static, str>>,
}

impl Candidate {
    /// The sizes of the original and the new file.
    fn get_sizes(&self) -> [u128; 2] {
        [self.real, self.new].map(|stat| stat.filter(|stat| kind(stat).is_file()).map_or(0, |stat| stat.st_size as _))
    }
}

/// Parents come before children.
pub(super) fn list_candidates(view: &View, output: Option<&Path>) -> io::Result<Vec<Candidate>> {
    let mut touched = touched(view, output)?;
    drop_noise(&view.top, &mut touched, output);
    if touched.is_empty() {
        return Ok(Vec::new());
    }
    view.survey.catch_up();
    let mut git_paths = AncestorMatcher::new(|path: &Path| is_git(path.file_name().unwrap_or_default().as_ref()));
    let mut blocked_paths = view.survey.create_blocked_matcher();
    let mut excluded_directories: HashMap<PathBuf, Cow<'static, str>> = HashMap::new();
    let mut candidates = Vec::new();
    for (path, new) in touched {
        let mut real = None;
        let exclusion: Option<Cow<'static, str>> = if git_paths.matches_path(&path) {
            Some("git's own files are never written".into())
        } else if is_too_long(&path) {
            Some("its path is longer than 4,095 bytes".into())
        } else if blocked_paths.matches_path(&path) {
            Some("it is a blocked path".into())
        } else if let Some(reason) = path.parent().and_then(|parent| excluded_directories.get(parent)) {
            Some(reason.clone())
        } else {
            let probe = view.survey.root.stat(&path).and_then(|stat| {
                real = stat;
                let replaces_file = is_directory(&new) && real.is_some_and(|stat| kind(&stat).is_file());
                if replaces_file { view.survey.root.read(&path).map(drop) } else { Ok(()) }
            });
            match probe {
                Err(error) => Some(format!("its original cannot be saved: {error}").into()),
                Ok(()) if real.as_ref().is_some_and(is_special) => {
                    Some("a FIFO, socket or device is in its way".into())
                }
                Ok(()) if new.as_ref().is_some_and(is_special) => {
                    Some("it is not a file, a directory or a link".into())
                }
                Ok(()) => None,
            }
        };
        match exclusion {
            // Its entries are listed in its place.
            Some(reason) if is_directory(&new) && !is_too_long(&path) => {
                excluded_directories.insert(path, reason);
            }
            None if real.is_none() && new.is_none() => {}
            exclusion => candidates.push(Candidate { path, real, new, exclusion }),
        }
    }
    Ok(candidates)
}

fn is_special(stat: &Stat) -> bool {
    !matches!(kind(stat), FileType::RegularFile | FileType::Directory | FileType::Symlink)
}

/// Leaves out the entries of a new directory that cannot replace what is at its path.
fn exclude_descendants(candidates: &mut [Candidate]) {
    let mut excluded: Option<(PathBuf, Cow<'static, str>)> = None;
    for candidate in candidates {
        match &excluded {
            Some((directory, reason)) if candidate.path.starts_with(directory) => {
                candidate.exclusion.get_or_insert_with(|| reason.clone());
            }
            _ if !is_directory(&candidate.new) => {}
            _ => excluded = candidate.exclusion.clone().map(|reason| (candidate.path.clone(), reason)),
        }
    }
}

fn is_directory(stat: &Option<Stat>) -> bool {
    stat.is_some_and(|stat| kind(&stat).is_dir())
}

/// Whether the regular file at `path` has `magic` at `offset`.
pub(super) fn has_magic_number(root: &Root, path: &Path, offset: u64, magic: &[u8]) -> bool {
    let mut found = vec![0; magic.len()];
    root.read(path).and_then(|file| file.read_exact_at(&mut found, offset)).is_ok() && found == magic
}

/// Leaves out the largest files until the rest fit both limits. Returns the error for the limit that was exceeded.
pub(super) fn exclude_largest(candidates: &mut [Candidate], max_disk: Size, remaining: Size) -> Option<Error> {
    let mut included = Vec::from_iter(candidates.iter_mut().filter(|candidate| candidate.exclusion.is_none()));
    let mut totals = [0, 1].map(|side| included.iter().map(|each| each.get_sizes()[side]).sum::<u128>());
    let find_exceeded_limit = |[original, new]: [u128; 2]| match original.max(new) > max_disk.0.into() {
        true => Some("max_disk"),
        false => (original + new > remaining.0.into()).then_some("total_disk"),
    };
    let first_limit = find_exceeded_limit(totals)?;
    let size = Size(totals[0].max(totals[1]).try_into().unwrap_or(u64::MAX));
    included.sort_by_key(|candidate| std::cmp::Reverse(candidate.get_sizes().into_iter().max()));
    let largest = shown(&included.first()?.path);
    let mut excluded_sizes = HashSet::new();
    for candidate in included {
        // A file of the same size may be the other half of a rename.
        let [original_size, new_size] = candidate.get_sizes();
        let is_renamed = excluded_sizes.contains(&[new_size, original_size]) && original_size.min(new_size) == 0;
        let Some(limit) = find_exceeded_limit(totals).or(is_renamed.then_some(first_limit)) else { continue };
        excluded_sizes.insert([original_size, new_size]);
        candidate.exclusion = Some(format!("it does not fit in `{limit}`").into());
        totals = [0, 1].map(|side| totals[side] - candidate.get_sizes()[side]);
    }
    exclude_descendants(candidates);
    let (limit, hint) = match first_limit {
        "max_disk" => (format!("`max_disk` is {max_disk}"), "Raise `max_disk` under [skills.policy]."),
        _ => (
            format!("{remaining} of `total_disk` is free for them and their originals"),
            "`blitz discard RUN` frees a run's held changes or undo data. Or raise `total_disk` under [daemon].",
        ),
    };
    let message = format!("the changed files take {size}, and {limit}; the largest, such as {largest}, are left out");
    Some(Code::LimitExceeded.error(message, hint))
}

/// Drops what blitz itself put in the view and Python's bytecode, with the directories that are there only for those.
fn drop_noise(top: &Root, touched: &mut Touched, output: Option<&Path>) {
    let ignore_file = output.and_then(|output| output.ancestors().nth(2)).map(|outputs| outputs.join(".gitignore"));
    let is_cache = |directory: &Path| directory.ends_with("__pycache__");
    let is_bytecode = |path: &Path| {
        path.parent().is_some_and(is_cache)
            && path.extension().is_some_and(|end| end == "pyc")
            && has_magic_number(top, path, 2, b"\r\n")
    };
    touched.retain(|path, stat| Some(path) != ignore_file.as_ref() && !(stat.is_some() && is_bytecode(path)));
    let mut needed = HashSet::new();
    let mut unneeded = Vec::new();
    for (path, stat) in touched.iter().rev() {
        let incidental = output.is_some_and(|output| output.starts_with(path)) || is_cache(path);
        if incidental && stat.is_some_and(|stat| kind(&stat).is_dir()) && !needed.contains(path.as_path()) {
            unneeded.push(path.clone());
        } else {
            needed.extend(path.parent());
        }
    }
    unneeded.iter().for_each(|path| _ = touched.remove(path));
}
