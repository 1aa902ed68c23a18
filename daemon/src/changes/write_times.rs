//! Keeping the order of modification times when changes are applied or seeded, so that `make` stays right.
//!
//! A file whose content is replaced gets the current time, since the host may have built from the old content after
//! the run. So does each file that the script wrote later, one microsecond apart and in order. What it wrote before
//! keeps its own time, so a new build output stays older than a source that the host has edited since.

use std::collections::{BTreeSet, HashSet};
use std::io;

use blitz_wire::OsText;
use serde::{Deserialize, Serialize};

use super::ChangeSet;
use crate::files::{Root, Time, kind};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WriteTime {
    /// The modification time in the sandbox.
    pub in_run: Time,
    /// The modification time in the workspace, while the change is applied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<Time>,
}

impl From<Time> for WriteTime {
    fn from(in_run: Time) -> Self {
        Self { in_run, applied: None }
    }
}

/// A file that the script rewrote with the same content, or touched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RewrittenFile {
    pub path: OsText,
    pub original_time: Time,
    pub written: WriteTime,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TimeUpdate {
    pub path: OsText,
    pub from: Time,
    pub to: Time,
}

impl TimeUpdate {
    /// False if the file is gone, or has been modified after `from`.
    pub fn is_applicable(&self, root: &Root) -> io::Result<bool> {
        Ok(root.stat(self.path.path())?.is_some_and(|stat| kind(&stat).is_file() && Time::modified(&stat) <= self.from))
    }
}

impl ChangeSet {
    /// Assigns a modification time to each selected entry. Returns the updates for the rewritten files.
    pub(super) fn assign_write_times(&mut self, selected: &HashSet<usize>) -> Vec<TimeUpdate> {
        let all_times = self.entries.iter().filter_map(|entry| entry.written);
        let all_times = all_times.chain(self.rewritten.iter().map(|file| file.written));
        let ranking = Vec::from_iter(BTreeSet::from_iter(all_times.map(|time| time.in_run)));
        let replaced = self.entries.iter().filter(|entry| entry.before.is_some());
        let first_replacement = replaced.filter_map(|entry| Some(entry.written?.in_run)).min();
        let entries = self.entries.iter_mut().enumerate();
        let entries = entries.filter(|(index, entry)| entry.applied || selected.contains(index));
        let mut times = Vec::from_iter(entries.filter_map(|(_, entry)| entry.written.as_mut()));
        let was_pending = Vec::from_iter(self.rewritten.iter().map(|file| file.written.applied.is_none()));
        times.extend(self.rewritten.iter_mut().map(|file| &mut file.written));
        let now = Time::now();
        for time in times.iter_mut().filter(|time| first_replacement.is_none_or(|first| time.in_run < first)) {
            time.applied.get_or_insert(time.in_run.min(now));
        }
        assign_in_order(&mut times, &ranking, now);
        let pending = self.rewritten.iter().zip(was_pending).filter(|(_, was_pending)| *was_pending);
        let create_update = |(file, _): (&RewrittenFile, _)| {
            Some(TimeUpdate { path: file.path.clone(), from: file.original_time, to: file.written.applied? })
        };
        pending.filter_map(create_update).collect()
    }

    /// The reverse of [`Self::assign_write_times`], for an undo.
    pub(super) fn clear_write_times(&mut self) -> Vec<TimeUpdate> {
        self.entries.iter_mut().filter_map(|entry| entry.written.as_mut()).for_each(|time| time.applied = None);
        let create_update = |file: &mut RewrittenFile| {
            Some(TimeUpdate { from: file.written.applied.take()?, path: file.path.clone(), to: file.original_time })
        };
        self.rewritten.iter_mut().filter_map(create_update).collect()
    }
}

/// Sets each missing `applied` so that the order is that of `in_run`. Times from an earlier partial apply stay.
/// `ranking` has the distinct `in_run` times of the whole change set, sorted, which leaves gaps for a later apply.
fn assign_in_order(times: &mut [&mut WriteTime], ranking: &[Time], now: Time) {
    times.sort_by_key(|time| time.in_run);
    // The time that rank 0 would get. It only ever moves back, to stay below a later file that is applied already.
    let mut base = now;
    for group in times.chunk_by_mut(|first, second| first.in_run == second.in_run).rev() {
        let rank = ranking.partition_point(|time| *time < group[0].in_run) as i64;
        if let Some(applied) = group.iter().find_map(|time| time.applied) {
            base = base.min(applied.add_microseconds(-rank));
        }
        group.iter_mut().for_each(|time| _ = time.applied.get_or_insert(base.add_microseconds(rank)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_and_ties_are_kept_across_partial_applies() {
        let ranking = [10, 20, 30, 40].map(|seconds| Time(seconds, 0));
        let mut times = [2, 0, 1, 1, 3].map(|rank| WriteTime::from(ranking[rank]));
        assign_in_order(&mut times.each_mut()[..2], &ranking, Time(100, 0));
        assign_in_order(&mut times.each_mut(), &ranking, Time(200, 0));
        let expected = [Time(100, 2000), Time(100, 0), Time(100, 1000), Time(100, 1000), Time(200, 3000)];
        assert_eq!(times.map(|time| time.applied.unwrap()), expected);
    }
}
