//! Starting a view from the changes that an earlier run left.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::Path;

use super::{ChangeSet, Content, Pack, is_folder};
use crate::files::{Time, copy_file, kind, permissions, remove_tree, settle};
use crate::view::View;

/// Leaves the view as if its own script had made the held changes of `set`, so that the run's changes include them.
pub fn seed(view: &View, set: &ChangeSet, pack: &Pack) -> io::Result<()> {
    let (mut set, top) = (set.clone(), &view.top);
    let held: HashSet<usize> = (0..set.entries.len()).filter(|index| !set.entries[*index].applied).collect();
    let time_updates = set.assign_write_times(&held);
    let mut directories = Directories { view, modes: BTreeMap::new() };
    let mut blocked_paths = view.survey.create_blocked_matcher();
    let mut last_replaced: Option<&Path> = None;
    for entry in set.entries.iter().filter(|entry| !entry.applied) {
        let path = entry.path();
        // Seeding only the other paths could turn a move into a deletion.
        if blocked_paths.matches_path(path) {
            let message = format!("{} has become a blocked path since that run", entry.path);
            return Err(io::Error::new(ErrorKind::PermissionDenied, message));
        }
        if last_replaced.is_some_and(|directory| path.starts_with(directory)) {
            continue;
        }
        // As in an apply, a directory that the host has created too keeps its entries and its mode.
        let is_new_directory = entry.before.is_none() && is_folder(&entry.after);
        if is_new_directory && view.survey.root.stat(path)?.is_some_and(|stat| kind(&stat).is_dir()) {
            continue;
        }
        directories.create_all(path.parent().filter(|_| !is_folder(&entry.before)).unwrap_or(path))?;
        if !(is_folder(&entry.before) && is_folder(&entry.after)) {
            directories.modes.remove(path);
            remove_tree(top, path)?;
        }
        match entry.after.as_ref().map(|node| (&node.content, node.mode & 0o777)) {
            Some((Content::Folder, mode)) => {
                directories.create(path)?;
                directories.modes.insert(path, mode);
                continue;
            }
            Some((Content::File(blob), mode)) => pack.extract_file(blob, &top.create(path, mode)?)?,
            Some((Content::Link(target), _)) => top.make_link(path, target.path())?,
            None if view.copied.is_none() => top.make_whiteout(path)?,
            None => {}
        }
        entry.get_applied_time().map(|time| top.set_modified(path, time)).transpose()?;
        last_replaced = Some(path);
    }
    for update in &time_updates {
        let (path, real) = (update.path.path(), &view.survey.root);
        if blocked_paths.matches_path(path) || !update.is_applicable(real)? {
            continue;
        }
        directories.create_all(path.parent().unwrap_or(path))?;
        if top.stat(path)?.is_none() {
            let original = real.read(path)?;
            copy_file(&original, &top.create(path, permissions(&rustix::fs::fstat(&original)?))?)?;
        }
        top.set_modified(path, update.to)?;
    }
    directories.modes.into_iter().rev().try_for_each(|(directory, mode)| top.set_mode(directory, mode))?;
    // The script's first write must be later than all of these.
    settle(Time::now());
    Ok(())
}

/// The directories of the view that are writable for seeding, and the mode that each gets at the end.
struct Directories<'a> {
    view: &'a View,
    modes: BTreeMap<&'a Path, u32>,
}

impl<'a> Directories<'a> {
    fn create(&self, path: &Path) -> io::Result<()> {
        let top = &self.view.top;
        if top.stat(path)?.is_some() { top.set_mode(path, 0o700) } else { top.make_folder(path, 0o700) }
    }

    /// Creates `path` and its ancestors, which are to get the modes of the real directories.
    fn create_all(&mut self, path: &'a Path) -> io::Result<()> {
        let missing = path.ancestors().take_while(|each| each.parent().is_some() && !self.modes.contains_key(each));
        for directory in Vec::from_iter(missing).into_iter().rev() {
            self.modes.insert(directory, self.view.survey.root.stat(directory)?.as_ref().map_or(0o755, permissions));
            self.create(directory)?;
        }
        Ok(())
    }
}
