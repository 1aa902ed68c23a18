//! Paths that are never applied, and the changes that may depend on them.
//!
//! A script can move data to such a path in any form: `mv`, an archive, `git stash`. Applying only the other half of
//! that move would delete the data, so every change that drops content counts as dependent.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use blitz_wire::LeftOut;
use rustix::fs::Stat;

use super::{Blob, ChangeSet, Content, Entry, Pack};
use crate::files::kind;
use crate::paths::shown;

/// A result lists this many paths, and counts the rest.
const MAX_LISTED: usize = 100;
/// A larger file is assumed to have lost content.
const MAX_COMPARED_BYTES: u64 = 32 << 20;

/// Collects the paths that are left out of a change set or an output directory.
#[derive(Default)]
pub struct Exclusions {
    pub listed: Vec<LeftOut>,
    pub count: usize,
    /// One of the paths that holds data.
    pub dependency: Option<LeftOut>,
}

/// Whether the script may have stored something in a path with this status.
pub fn holds_data(stat: &Stat) -> bool {
    kind(stat).is_dir() || stat.st_size > 0
}

impl Exclusions {
    pub fn add(&mut self, path: &Path, reason: &str, has_data: bool) {
        let describe = || LeftOut { path: shown(path), reason: reason.into() };
        self.count += 1;
        if self.listed.len() < MAX_LISTED {
            self.listed.push(describe());
        }
        if has_data && self.dependency.is_none() {
            self.dependency = Some(describe());
        }
    }

    /// Nearly every git command refreshes the index. It is always listed, so that a client can discount it.
    pub fn add_git_index(&mut self, path: &Path, reason: &str) {
        self.count += 1;
        self.listed.insert(0, LeftOut { path: shown(path), reason: reason.into() });
        self.listed.truncate(MAX_LISTED);
    }
}

impl ChangeSet {
    /// Records `exclusions`, and marks the entries that depend on them. Renames must have been found already.
    pub fn set_exclusions(&mut self, exclusions: Exclusions, pack: &Pack) {
        (self.left_out, self.left_out_count) = (exclusions.listed, exclusions.count);
        self.left_out.sort_by(|first, second| first.path.cmp(&second.path));
        let Some(dependency) = exclusions.dependency else { return };
        let rename_sources: HashSet<usize> = self.entries.iter().filter_map(|entry| entry.renamed_from).collect();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            entry.is_dependent = !rename_sources.contains(&index) && drops_content(entry, pack);
        }
        self.dependency = self.entries.iter().any(|entry| entry.is_dependent).then_some(dependency);
    }

    /// Release 0.4.0 stored only the list of left-out paths, so each of them except git's index counts as data.
    pub(super) fn add_missing_dependency(&mut self, open_pack: impl FnOnce() -> Pack) {
        if self.left_out_count == 0 && !self.left_out.is_empty() {
            let listed = std::mem::take(&mut self.left_out);
            let dependency = listed.iter().find(|each| !each.path.ends_with(".git/index")).cloned();
            self.set_exclusions(Exclusions { count: listed.len(), listed, dependency }, &open_pack());
        }
    }

    /// Says why the selected entries cannot be applied safely, if one of them depends on a path that is left out.
    pub fn describe_dependency(&self, is_selected: impl Fn(usize) -> bool) -> Option<String> {
        let LeftOut { path, reason } = self.dependency.as_ref()?;
        let selected = self.entries.iter().enumerate().filter(|(index, _)| is_selected(*index));
        let mut dependents = selected.map(|(_, entry)| entry).filter(|entry| entry.is_dependent && !entry.applied);
        let first = &dependents.next()?.path;
        let others = match dependents.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Some(format!("content removed from {first}{others} may have moved to {path}, which is left out ({reason})"))
    }
}

fn drops_content(entry: &Entry, pack: &Pack) -> bool {
    match [&entry.before, &entry.after].map(|node| node.as_ref().map(|node| &node.content)) {
        [None | Some(Content::Folder), _] => false,
        [Some(Content::File(old)), Some(Content::File(new))] => !keeps_all_lines(old, new, pack).unwrap_or(false),
        [Some(Content::File(old)), _] => old.length > 0,
        [Some(Content::Link(_)), _] => true,
    }
}

/// Whether `new` is `old` with lines inserted at most.
fn keeps_all_lines(old: &Blob, new: &Blob, pack: &Pack) -> io::Result<bool> {
    if old.sha256 == new.sha256 || new.length > MAX_COMPARED_BYTES || old.length > new.length {
        return Ok(old.sha256 == new.sha256);
    }
    let [old_lines, mut new_lines] = [old, new].map(|blob| BufReader::new(pack.reader(blob)).split(b'\n'));
    for line in old_lines {
        let line = line?;
        if !new_lines.any(|candidate| candidate.is_ok_and(|candidate| candidate == line)) {
            return Ok(false);
        }
    }
    Ok(true)
}
