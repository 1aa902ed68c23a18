//! Checking that the workspace is still as a set of changes expects it.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, FileType, Stat, accessat};
use serde::{Deserialize, Serialize};

use super::transaction::Step;
use super::{Content, Entry, Node, is_folder, is_leaf};
use crate::error::{Code, Doing, Result};
use crate::files::{Root, Stamp, copy_hashed, kind, list, permissions};
use crate::paths::shown;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Direction {
    Apply,
    Undo,
}

impl std::fmt::Display for Direction {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(if *self == Self::Apply { "apply" } else { "undo" })
    }
}

/// The steps that take the workspace across `entries`, or an error that names each path in the way.
pub(super) fn plan(root: &Root, entries: &[&Entry], direction: Direction) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    let mut conflicts = Vec::new();
    let mut removed: HashSet<PathBuf> = HashSet::new();
    let sides = |entry: &Entry| match direction {
        Direction::Apply => (entry.before.clone(), entry.after.clone()),
        Direction::Undo => (entry.after.clone(), entry.before.clone()),
    };
    let made: HashSet<&Path> =
        entries.iter().filter(|entry| is_folder(&sides(entry).1)).map(|entry| entry.path()).collect();
    for entry in entries.iter().rev() {
        let (path, (from, to)) = (entry.path(), sides(entry));
        let mut check = || {
            let now = root.stat(path)?;
            let is_dir = |stat: &Option<Stat>| stat.is_some_and(|stat| kind(&stat).is_dir());
            if from.is_none() && is_folder(&to) && is_dir(&now) {
                return Ok(());
            }
            let parent = path.parent().unwrap_or(path);
            if !made.contains(parent) && !is_dir(&root.stat(parent)?) && to.is_some() {
                conflicts.push(format!("{} (no longer a folder, on the way to {})", shown(parent), shown(path)));
                return Ok(());
            }
            if (entry.stale && direction == Direction::Apply) || !matches(root, path, from.as_ref(), now.as_ref())? {
                let what = match (&from, &now) {
                    (None, Some(_)) => "made",
                    (_, None) => "deleted",
                    _ => "changed",
                };
                conflicts.push(format!("{} ({what})", shown(path)));
            } else if is_folder(&from) && !is_folder(&to) {
                let others: Vec<PathBuf> = list(root.folder(path)?)?
                    .iter()
                    .map(|name| path.join(name))
                    .filter(|child| !removed.contains(child))
                    .collect();
                // An undo leaves a folder that has since been given other files.
                if !others.is_empty() && direction == Direction::Undo && !is_leaf(&to) {
                    return Ok(());
                }
                conflicts.extend(others.iter().map(|child| format!("{} (made)", shown(child))));
            }
            if to.is_none() {
                removed.insert(path.into());
            }
            steps.push(Step {
                path: entry.path.clone(),
                from: from.clone(),
                to: to.clone(),
                seen: now.as_ref().map(Stamp::of),
                modified: match direction {
                    Direction::Apply => entry.get_applied_time(),
                    Direction::Undo => to.as_ref().and_then(|node| Some(node.origin?.1)),
                },
            });
            io::Result::Ok(())
        };
        check().doing(format_args!("check {}", shown(path)))?;
    }
    steps.reverse();
    if conflicts.is_empty() {
        return Ok(steps);
    }
    conflicts.reverse();
    let (since, hint) = match direction {
        Direction::Apply => ("the run began", "Run the script again, or name only the other paths."),
        Direction::Undo => ("the changes were applied", "Put those files back as they were, or edit them by hand."),
    };
    Err(Code::Conflict.error(
        format!("nothing was written, because the workspace has changed since {since}: {}", join_limited(&conflicts)),
        hint,
    ))
}

/// The first twenty items, and the count of the others.
pub(super) fn join_limited(items: &[String]) -> String {
    match items.split_at_checked(20) {
        Some((first, others)) if !others.is_empty() => format!("{}, and {} more", first.join(", "), others.len()),
        _ => items.join(", "),
    }
}

/// Fails if an entry cannot be renamed in its directory. For a read-only directory of the caller's own, it adds a step
/// that makes the directory writable while the transaction lasts.
pub(super) fn add_parent_steps(root: &Root, steps: &mut Vec<Step>) -> Result {
    let paths: HashSet<&Path> = steps.iter().map(|step| step.path.path()).collect();
    let renamed = steps.iter().filter(|step| !(is_folder(&step.from) && is_folder(&step.to)));
    let parents: BTreeSet<&Path> = renamed.filter_map(|step| step.path.path().parent()).collect();
    let mut added = Vec::new();
    for parent in parents.into_iter().filter(|parent| !paths.contains(parent)) {
        let mut check = || {
            let Some(stat) = root.stat(parent)? else { return Ok(()) };
            if stat.st_mode & 0o200 != 0 || stat.st_uid != rustix::process::geteuid().as_raw() {
                let check_access =
                    |fd: BorrowedFd<'_>, name: &OsStr| accessat(fd, name, Access::WRITE_OK, AtFlags::empty());
                return root.at(parent, check_access);
            }
            let node = Some(Node { content: Content::Folder, mode: stat.st_mode & 0o7777, origin: None });
            added.push(Step { path: parent.into(), from: node.clone(), to: node, seen: None, modified: None });
            Ok(())
        };
        check().doing(format_args!("write to the directory ./{}", shown(parent)))?;
    }
    if !added.is_empty() {
        steps.extend(added);
        steps.sort_by(|first, second| first.path.path().cmp(second.path.path()));
    }
    Ok(())
}

/// Whether `path`, which has the status `now`, holds what `expected` describes.
pub(super) fn matches(root: &Root, path: &Path, expected: Option<&Node>, now: Option<&Stat>) -> io::Result<bool> {
    let (Some(node), Some(stat)) = (expected, now) else { return Ok(expected.is_none() && now.is_none()) };
    let same_mode = permissions(stat) == node.mode & 0o777;
    Ok(match (&node.content, kind(stat)) {
        (Content::Folder, FileType::Directory) => same_mode,
        (Content::Link(target), FileType::Symlink) => root.read_link(path)?.as_os_str() == target.0,
        (Content::File(blob), FileType::RegularFile) if same_mode && stat.st_size as u64 == blob.length => {
            root.open_up(path, stat)?;
            let file = root.read(path);
            if node.mode & 0o400 == 0 {
                root.set_mode(path, node.mode)?;
            }
            copy_hashed(file?, io::sink())?.0 == blob.sha256
        }
        _ => false,
    })
}
