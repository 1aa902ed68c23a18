//! An in-memory model of a workspace: random operations on it, and what an apply or an undo must give.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// As [`crate::checks::tree`] reads it: each path's `st_mode`, and its content or link target.
pub type Tree = BTreeMap<PathBuf, (u32, String)>;

pub const FILE: u32 = 0o100_000;
const DIRECTORY: u32 = 0o040_000;
const LINK: u32 = 0o120_000;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn next_below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    pub fn choose<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        (!items.is_empty()).then(|| items[self.next_below(items.len())].clone())
    }
}

pub fn has_type(tree: &Tree, path: &Path, file_type: u32) -> bool {
    tree.get(path).is_some_and(|(mode, _)| mode & 0o170_000 == file_type)
}

fn remove_subtree(tree: &mut Tree, root: &Path) -> Tree {
    let (removed, kept) = std::mem::take(tree).into_iter().partition(|(path, _)| path.starts_with(root));
    *tree = kept;
    removed
}

/// Applies `count` random operations to `tree`, and returns the shell script that does the same.
pub fn generate_script(random: &mut Random, tree: &mut Tree, count: usize) -> String {
    let commands = std::iter::repeat_with(|| generate_command(random, tree)).flatten().take(count);
    format!("set -e; umask 022; {}", Vec::from_iter(commands).join("; "))
}

fn generate_command(random: &mut Random, tree: &mut Tree) -> Option<String> {
    let list = |file_type| Vec::from_iter(tree.keys().filter(|path| has_type(tree, path, file_type)).cloned());
    let (file, directory) = (random.choose(&list(FILE)), random.choose(&list(DIRECTORY)));
    let existing = random.choose(&Vec::from_iter(tree.keys().cloned()));
    let parent = directory.clone().filter(|_| random.next_below(2) == 0).unwrap_or_default();
    let target = parent.join(random.choose(&["a", "b", "c", "d", "e"])?);
    let (name, word) = (target.display().to_string(), format!("w{}", random.next_below(1_000_000)));
    let mut replace_target = |node| {
        remove_subtree(tree, &target);
        tree.insert(target.clone(), node);
    };
    Some(match random.next_below(12) {
        0..=2 => {
            // Some files take several pages, so that a nearly full disk fails in the middle of one.
            let width = random.choose(&[8, 8, 9000, 40_000])?;
            replace_target((FILE | 0o644, format!("{}{word}", " ".repeat(width - word.len()))));
            format!("rm -rf {name}; printf %{width}s {word} > {name}")
        }
        3 | 4 => {
            replace_target((DIRECTORY | 0o755, String::new()));
            format!("rm -rf {name}; mkdir {name}")
        }
        5 => {
            replace_target((LINK | 0o777, word.clone()));
            format!("rm -rf {name}; ln -s {word} {name}")
        }
        6 | 7 => {
            tree.get_mut(file.as_ref()?)?.1 += &word;
            format!("printf {word} >> {}", file?.display())
        }
        8 => {
            let path = random.choose(&[file, directory])??;
            let modes = if has_type(tree, &path, FILE) { [0o600, 0o644, 0o755] } else { [0o700, 0o750, 0o755] };
            let (mode, node) = (random.choose(&modes)?, tree.get_mut(&path)?);
            node.0 = node.0 & !0o777 | mode;
            format!("chmod {mode:o} {}", path.display())
        }
        9 => {
            remove_subtree(tree, existing.as_ref()?);
            format!("rm -r {}", existing?.display())
        }
        _ => {
            let source = existing.filter(|source| !target.starts_with(source) && !source.starts_with(&target))?;
            remove_subtree(tree, &target);
            for (path, node) in remove_subtree(tree, &source) {
                tree.insert(target.iter().chain(path.strip_prefix(&source).unwrap()).collect(), node);
            }
            format!("rm -rf {name}; mv {} {name}", source.display())
        }
    })
}

pub fn list_changed_paths<'a>(from: &'a Tree, to: &'a Tree) -> BTreeSet<&'a PathBuf> {
    from.keys().chain(to.keys()).filter(|path| from.get(*path) != to.get(*path)).collect()
}

/// `current` with the differences between `from` and `to`, or `None` for a conflict.
pub fn merge_changes(current: &Tree, from: &Tree, to: &Tree, is_undo: bool) -> Option<Tree> {
    let mut merged = current.clone();
    for path in list_changed_paths(from, to).into_iter().rev() {
        let creates_directory = !from.contains_key(path) && has_type(to, path, DIRECTORY);
        if creates_directory && has_type(current, path, DIRECTORY) {
            continue;
        }
        if current.get(path) != from.get(path) {
            return None;
        }
        match to.get(path) {
            Some(node) => drop(merged.insert(path.clone(), node.clone())),
            // An undo leaves a directory that has other entries by now.
            None if is_undo && merged.keys().any(|other| other.parent() == Some(path)) => {}
            None => drop(merged.remove(path)),
        }
    }
    let mut parents = merged.keys().filter_map(|path| path.parent()).filter(|parent| *parent != Path::new(""));
    parents.all(|parent| has_type(&merged, parent, DIRECTORY)).then(|| merged.clone())
}
