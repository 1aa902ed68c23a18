//! The paths that a script may have changed, read from an overlay's upper layer or from a copy.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Stat};

use crate::files::{MAX_PATH_BYTES, Root, Stamp, kind, list};
use crate::view::View;

/// What is at each path in the view now, or `None` where something was removed.
pub(super) type Touched = BTreeMap<PathBuf, Option<Stat>>;

/// No system call takes such a path, so it is listed but not entered.
pub(super) fn is_too_long(path: &Path) -> bool {
    path.as_os_str().len() > MAX_PATH_BYTES
}

/// Passes over `skipped` and all in it. Whatever is listed can be read afterwards.
pub(super) fn touched(view: &View, skipped: Option<&Path>) -> io::Result<Touched> {
    rustix::fs::fchmod(&view.top, rustix::fs::Mode::RWXU)?;
    match &view.copied {
        Some(stamps) => in_copy(&view.top, stamps, skipped),
        None => in_upper_layer(view, skipped),
    }
}

fn walk(top: &Root, skipped: Option<&Path>, mut visit: impl FnMut(&Path, &Stat) -> io::Result<()>) -> io::Result<()> {
    top.walk(Path::new(""), |folder, path, stat| {
        if Some(path) == skipped {
            return Ok(false);
        }
        folder.open_up(path.file_name().unwrap_or_default(), stat)?;
        visit(path, stat).map(|()| !is_too_long(path))
    })
}

fn in_copy(top: &Root, stamps: &HashMap<PathBuf, Stamp>, skipped: Option<&Path>) -> io::Result<Touched> {
    let mut touched = Touched::new();
    let mut missing: HashSet<&PathBuf> = stamps.keys().collect();
    walk(top, skipped, |path, stat| {
        let known = stamps.get_key_value(path);
        known.iter().for_each(|(path, _)| _ = missing.remove(path));
        if known.is_none_or(|(_, stamp)| *stamp != Stamp::of(stat)) {
            touched.insert(path.into(), Some(*stat));
        }
        Ok(())
    })?;
    touched.extend(missing.into_iter().map(|path| (path.clone(), None)));
    Ok(touched)
}

fn in_upper_layer(view: &View, skipped: Option<&Path>) -> io::Result<Touched> {
    let (upper, real) = (&view.top, &view.survey.root);
    let mut touched = Touched::new();
    // Folders that were removed and made again: nothing below shows through them.
    let mut opaque = HashSet::new();
    // Real folders of which the script's view keeps nothing but what the upper layer has.
    let mut emptied = Vec::new();
    walk(upper, skipped, |path, stat| {
        let is_whiteout = kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0;
        touched.insert(path.into(), (!is_whiteout).then_some(*stat));
        if is_too_long(path) {
            return Ok(());
        }
        let shows_through = kind(stat).is_dir()
            && !path.parent().is_some_and(|parent| opaque.contains(parent))
            && !is_opaque(&upper.folder(path)?);
        if !shows_through && kind(stat).is_dir() {
            opaque.insert(path.to_path_buf());
        }
        if !shows_through && real.stat(path).ok().flatten().is_some_and(|found| kind(&found).is_dir()) {
            emptied.push(path.to_path_buf());
        }
        Ok(())
    })?;
    let mut blocked_paths = view.survey.create_blocked_matcher();
    while let Some(path) = emptied.pop() {
        // The host may have removed the directory since. One that cannot be read is left out later.
        let Some(folder) = real.folder(&path).ok().filter(|_| !blocked_paths.matches_path(&path)) else { continue };
        for name in list(&folder)? {
            let child = path.join(&name);
            let Some(stat) =
                folder.stat(&name)?.filter(|_| !touched.contains_key(&child) && !blocked_paths.matches_path(&child))
            else {
                continue;
            };
            if kind(&stat).is_dir() {
                emptied.push(child.clone());
            }
            touched.insert(child, None);
        }
    }
    Ok(touched)
}

fn is_opaque(folder: &Root) -> bool {
    let mut value = [0; 1];
    rustix::fs::fgetxattr(folder, "user.overlay.opaque", &mut value[..]) == Ok(1) && value == *b"y"
}
