//! Collecting a run's changes: each is compared with the real workspace, and both sides are stored.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use blitz_bundles::Ids;
use blitz_policy::settings::Size;
use blitz_policy::{Digest, is_git};
use blitz_wire::LeftOut;
use rustix::fs::{FileType, Stat};

use super::candidates::{Candidate, exclude_largest, has_magic_number, list_candidates};
use super::git_files::GitFileClassifier;
use super::left_out::{Exclusions, holds_data};
use super::{ChangeSet, Content, Entry, Node, Pack, RewrittenFile, is_folder};
use crate::error::{Code, Doing, Error, Result};
use crate::files::{Root, Stamp, Time, kind, list, permissions};
use crate::paths::shown;
use crate::view::View;

const MAX_PATHS: usize = 1_000_000;
/// File times come from a clock that lags by up to one scheduler tick.
const MAX_CLOCK_LAG_MICROSECONDS: i64 = 10_000;

pub struct CollectRequest<'a> {
    pub view: &'a View,
    /// The run's output directory, if it is in the view. Neither it nor its parents count as changes.
    pub output: Option<&'a Path>,
    pub max_disk: Size,
    /// Data that was left out of the output directory, or of the run that this one continues.
    pub dependency: Option<LeftOut>,
}

/// Returns the changes, and the error of a size limit for which some files were left out.
/// `get_remaining_bytes` gives how much of `total_disk` is free.
pub fn collect(
    CollectRequest { view, output, max_disk, dependency }: CollectRequest<'_>,
    get_remaining_bytes: impl FnOnce() -> Result<u64>,
    pack: &mut Pack,
) -> Result<(ChangeSet, Option<Error>)> {
    let mut candidates = list_candidates(view, output).doing("read what the script changed")?;
    if candidates.is_empty() {
        return Ok(Default::default());
    }
    let count = candidates.iter().filter(|candidate| candidate.exclusion.is_none()).count();
    if count > MAX_PATHS {
        let message = format!("the script changed {count} paths, and the limit is {MAX_PATHS}; nothing is held");
        return Err(Code::LimitExceeded.error(message, "Split the work into several runs."));
    }
    let limit_error = exclude_largest(&mut candidates, max_disk, Size(get_remaining_bytes()?));

    let host_changed = view.survey.baseline.create_change_detector(&view.survey.root);
    let original_times = candidates.iter().filter_map(|each| each.real.as_ref().map(Time::modified)).collect();
    let mut collector = Collector { view, pack, host_changed, original_times, set: ChangeSet::default() };
    let mut deleted: HashSet<PathBuf> = HashSet::new();
    // Children come first, since a directory can be removed only if all its entries are.
    for candidate in candidates.iter_mut().rev().filter(|candidate| candidate.exclusion.is_none()) {
        match open_sides(view, candidate, &deleted) {
            Ok(sides) => {
                let action = format_args!("store the change to {}", shown(&candidate.path));
                collector.store_change(candidate, sides).doing(action)?;
                deleted.extend(candidate.new.is_none().then(|| candidate.path.clone()));
            }
            Err(error) => candidate.exclusion = Some(error.to_string().into()),
        }
    }

    let Collector { mut set, .. } = collector;
    set.entries.reverse();
    set.rewritten.reverse();
    find_renames(&mut set.entries);
    let (mut exclusions, mut git_files) = (Exclusions::default(), None);
    for Candidate { path, new, exclusion, .. } in &candidates {
        let Some(reason) = exclusion else { continue };
        if is_git(path) && path.ends_with("index") && has_magic_number(&view.top, path, 0, b"DIRC") {
            exclusions.add_git_index(path, reason);
        } else {
            let mut is_bookkeeping = || {
                is_git(path)
                    && git_files.get_or_insert_with(|| GitFileClassifier::new(view, &set.entries)).is_bookkeeping(path)
            };
            let may_be_dependency = exclusions.dependency.is_none() && new.as_ref().is_some_and(holds_data);
            exclusions.add(path, reason, may_be_dependency && !is_bookkeeping());
        }
    }
    exclusions.dependency = exclusions.dependency.or(dependency);
    set.set_exclusions(exclusions, pack);
    Ok((set, limit_error))
}

/// One side of a change, opened but not yet stored.
enum Source {
    File(File),
    Link(PathBuf),
    Directory,
}

/// Opens the original and the new side. An error is the reason to leave this one path out.
fn open_sides(view: &View, candidate: &Candidate, deleted: &HashSet<PathBuf>) -> io::Result<[Option<Source>; 2]> {
    let (path, real_root) = (&candidate.path, &view.survey.root);
    let open = |root: &Root, stat: &Stat| match kind(stat) {
        FileType::Directory => Ok(Source::Directory),
        FileType::Symlink => root.read_link(path).map(Source::Link),
        _ => root.read(path).map(Source::File),
    };
    let unreadable = |error| io::Error::other(format!("its original cannot be saved: {error}"));
    let original = candidate.real.map(|stat| open(real_root, &stat)).transpose().map_err(unreadable)?;
    let new = candidate.new.map(|stat| open(&view.top, &stat)).transpose()?;
    if matches!(original, Some(Source::Directory)) && !matches!(new, Some(Source::Directory)) {
        let names = real_root.folder(path).and_then(list).map_err(unreadable)?;
        if !names.iter().all(|name| deleted.contains(&path.join(name))) {
            return Err(io::Error::other("the directory holds files that stay"));
        }
    }
    Ok([original, new])
}

struct Collector<'a, F> {
    view: &'a View,
    pack: &'a mut Pack,
    host_changed: F,
    /// The modification times of the originals, which `mv` and `chmod` keep.
    original_times: HashSet<Time>,
    set: ChangeSet,
}

impl<F: FnMut(&Path, Option<&Stat>) -> bool> Collector<'_, F> {
    /// Adds an entry, unless the script left the content and the mode as they were.
    fn store_change(&mut self, candidate: &Candidate, [original, new]: [Option<Source>; 2]) -> io::Result<()> {
        let path = candidate.path.as_path();
        let mut after = new.zip(candidate.new).map(|(source, stat)| self.store_node(source, &stat)).transpose()?;
        let mut before = None;
        if let Some((source, stat)) = original.zip(candidate.real) {
            let origin = Some((Ids { uid: stat.st_uid, gid: stat.st_gid }, Time::modified(&stat)));
            before = Some(Node { mode: stat.st_mode & 0o7777, origin, ..self.store_node(source, &stat)? });
        }
        let modified = candidate.new.filter(|stat| !kind(stat).is_dir()).as_ref().map(Time::modified);
        let written = modified.filter(|time| self.is_during_run(*time)).map(Into::into);
        let mut stale = None;
        if let (Some(before), Some(after), Some(real)) = (&before, &mut after, &candidate.real) {
            let same_mode = before.mode & 0o777 == after.mode;
            match (&before.content, &after.content) {
                (Content::File(old), Content::File(new)) if old.sha256 == new.sha256 && same_mode => {
                    let original_time = Time::modified(real);
                    let rewritten = written.map(|written| RewrittenFile { path: path.into(), original_time, written });
                    self.set.rewritten.extend(rewritten);
                    return self.pack.cut_from(new);
                }
                (Content::Link(old), Content::Link(new)) if old == new => return Ok(()),
                (Content::Folder, Content::Folder) => {
                    let initial_mode = self.get_initial_mode(path, real);
                    if same_mode || initial_mode == Some(after.mode) {
                        return Ok(());
                    }
                    after.mode |= before.mode & 0o7000;
                    stale = Some(initial_mode != Some(permissions(real)));
                }
                _ => {}
            }
        }
        // The status is read again, in case the host wrote the original while it was being stored.
        let current = self.view.survey.root.stat(path)?;
        let removes_directory = is_folder(&before) && after.is_none();
        let stale = stale.unwrap_or_else(|| !removes_directory && (self.host_changed)(path, current.as_ref()));
        let kept_time = modified.filter(|_| written.is_none());
        self.set.entries.push(Entry {
            path: path.into(),
            before,
            after,
            stale,
            written,
            kept_time,
            ..Entry::default()
        });
        Ok(())
    }

    fn store_node(&mut self, source: Source, stat: &Stat) -> io::Result<Node> {
        let content = match source {
            Source::Directory => Content::Folder,
            Source::Link(target) => Content::Link(target.into()),
            Source::File(file) => Content::File(self.pack.add_file(file, stat)?),
        };
        Ok(Node { content, mode: permissions(stat), origin: None })
    }

    /// Whether a modification time comes from a write, as opposed to `mv`, `cp -p`, `tar x` or `touch -d`.
    fn is_during_run(&self, time: Time) -> bool {
        let started_at = self.view.survey.baseline.get_start_time();
        let earliest = started_at.add_microseconds(-MAX_CLOCK_LAG_MICROSECONDS);
        (earliest..=Time::now().add_microseconds(MAX_CLOCK_LAG_MICROSECONDS)).contains(&time)
            && (time >= started_at || !self.original_times.contains(&time))
    }

    fn get_initial_mode(&self, path: &Path, real: &Stat) -> Option<u32> {
        match &self.view.copied {
            Some(stamps) => stamps.get(path).map(Stamp::get_permissions),
            None => self.view.survey.baseline.get_initial_mode(path, real),
        }
    }
}

/// Pairs each new file with a deleted one of the same content, and by preference the same name.
pub fn find_renames(entries: &mut [Entry]) {
    let lone_file = |present: &Option<Node>, absent: &Option<Node>| match (present, absent) {
        (Some(Node { content: Content::File(blob), .. }), None) => Some(*blob),
        _ => None,
    };
    let mut taken = HashSet::new();
    for by_name in [true, false] {
        let key = |entry: &Entry, sha256| (sha256, entry.path().file_name().filter(|_| by_name).map(ToOwned::to_owned));
        let mut deleted: HashMap<(Digest, _), Vec<usize>> = HashMap::new();
        for (index, entry) in entries.iter().enumerate().rev().filter(|(index, _)| !taken.contains(index)) {
            // All empty files are alike, which says nothing.
            if let Some(blob) = lone_file(&entry.before, &entry.after).filter(|blob| by_name || blob.length > 0) {
                deleted.entry(key(entry, blob.sha256)).or_default().push(index);
            }
        }
        for entry in entries.iter_mut().filter(|entry| entry.renamed_from.is_none()) {
            entry.renamed_from = lone_file(&entry.after, &entry.before)
                .and_then(|blob| deleted.get_mut(&key(entry, blob.sha256))?.pop());
            taken.extend(entry.renamed_from);
        }
    }
}
