//! What a script changed in its view of the workspace: collected, held, shown as a patch, applied and undone.

mod candidates;
mod collect;
mod conflicts;
mod git_files;
mod held;
mod holder;
mod journal;
mod left_out;
mod pack;
pub mod patch;
mod rollback;
mod seed;
mod text;
mod touched;
mod transaction;
mod write_times;

use std::collections::HashSet;
use std::mem::discriminant;
use std::path::Path;

use blitz_bundles::Ids;
use blitz_wire::{Change, ChangeKind, LeftOut, OsText};
pub use collect::{CollectRequest, collect, find_renames};
pub use held::Held;
pub use holder::Holder;
pub use left_out::{Exclusions, holds_data};
pub use pack::{Blob, Pack};
pub use seed::seed;
use serde::{Deserialize, Serialize};
use write_times::{RewrittenFile, WriteTime};

use crate::files::Time;
use crate::paths::link_escapes;

/// Stored as JSON in the database, whose version covers it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChangeSet {
    /// Parents before children.
    pub entries: Vec<Entry>,
    pub left_out: Vec<LeftOut>,
    /// Of which `left_out` lists the first.
    #[serde(default)]
    pub left_out_count: usize,
    /// The path, left out, on which the entries with `is_dependent` depend.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dependency: Option<LeftOut>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rewritten: Vec<RewrittenFile>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entry {
    pub path: OsText,
    pub before: Option<Node>,
    pub after: Option<Node>,
    /// The deleted entry that had this content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<usize>,
    /// The host changed this path during the run, so `before` may not be what the script saw.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub applied: bool,
    /// It drops content that may have moved to a path which is left out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dependent: bool,
    /// For a file or link that the script wrote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written: Option<WriteTime>,
    /// For one whose modification time the script kept or set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_time: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub content: Content,
    pub mode: u32,
    /// Known only for an original.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<(Ids, Time)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    File(Blob),
    Link(OsText),
    Folder,
}

pub fn is_folder(node: &Option<Node>) -> bool {
    matches!(node, Some(Node { content: Content::Folder, .. }))
}

/// A file or a link.
pub fn is_leaf(node: &Option<Node>) -> bool {
    node.is_some() && !is_folder(node)
}

impl Entry {
    pub fn path(&self) -> &Path {
        self.path.path()
    }

    /// The modification time of `after`, once write times are assigned.
    fn get_applied_time(&self) -> Option<Time> {
        self.written.map_or(self.kept_time, |written| written.applied)
    }

    fn flag(&self) -> Option<&'static str> {
        match &self.after {
            Some(Node { content: Content::Link(target), .. }) if link_escapes(self.path(), target.path()) => {
                Some("a link out of the workspace")
            }
            _ => blitz_policy::flagged(self.path()),
        }
    }
}

impl ChangeSet {
    /// The old and the new mode of `entry`, unless the mode stays or is the default of a new path.
    fn get_mode_change(&self, entry: &Entry) -> Option<(Option<u32>, u32)> {
        let after = entry.after.as_ref().filter(|node| !matches!(node.content, Content::Link(_)))?;
        let before = entry.renamed_from.map_or(entry, |index| &self.entries[index]).before.as_ref();
        let before = before.filter(|before| discriminant(&before.content) == discriminant(&after.content));
        let default_mode = if is_folder(&entry.after) { 0o755 } else { 0o644 };
        let old_mode = before.map(|before| before.mode);
        (after.mode != old_mode.unwrap_or(default_mode)).then_some((old_mode, after.mode))
    }

    /// Drops the entries that are not applied.
    fn retain_applied(&mut self) {
        let kept = Vec::from_iter((0..self.entries.len()).filter(|index| self.entries[*index].applied));
        self.entries.retain(|entry| entry.applied);
        for entry in &mut self.entries {
            entry.renamed_from = entry.renamed_from.and_then(|source| kept.binary_search(&source).ok());
        }
    }

    /// The entries that a person counts as changes: a rename once, and a folder only if nothing in it is listed.
    pub fn listed(&self, wanted: impl Fn(usize) -> bool) -> Vec<(&Entry, Change)> {
        let chosen = || self.entries.iter().enumerate().filter(|(index, _)| wanted(*index));
        let sources: HashSet<usize> = chosen().filter_map(|(_, entry)| entry.renamed_from).collect();
        let parents: HashSet<&Path> = chosen().filter_map(|(_, entry)| entry.path().parent()).collect();
        let implied = |entry: &Entry| {
            is_folder(&entry.before) != is_folder(&entry.after)
                && !is_leaf(&entry.before)
                && !is_leaf(&entry.after)
                && parents.contains(entry.path())
                && entry.after.as_ref().is_none_or(|node| node.mode & 0o002 == 0)
        };
        let change = |entry: &Entry| {
            let source = entry.renamed_from.map(|index| &self.entries[index]);
            let kind = match (&entry.before, &entry.after) {
                _ if source.is_some() => ChangeKind::Renamed,
                (None, _) => ChangeKind::Added,
                (_, None) => ChangeKind::Deleted,
                _ => ChangeKind::Modified,
            };
            let flag = entry.flag().or(source.and_then(Entry::flag)).map(String::from);
            let (path, from) = (entry.path.to_string(), source.map(|source| source.path.to_string()));
            let (old_mode, mode) = self.get_mode_change(entry).unzip();
            let [old_mode, mode] = [old_mode.flatten(), mode].map(|mode| mode.map(|mode| format!("{mode:04o}")));
            Change { path, kind, from, flag, old_mode, mode }
        };
        chosen()
            .filter(|(index, entry)| !sources.contains(index) && !implied(entry))
            .map(|(_, entry)| (entry, change(entry)))
            .collect()
    }

    pub fn changes(&self, wanted: impl Fn(usize) -> bool) -> Vec<Change> {
        self.listed(wanted).into_iter().map(|(_, change)| change).collect()
    }
}
