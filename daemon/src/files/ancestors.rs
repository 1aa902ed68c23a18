//! Testing a predicate on the ancestors of many paths, once per directory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// Memoizes `predicate` for directories, so that the cost of a path is linear in its depth.
pub struct AncestorMatcher<F> {
    predicate: F,
    directories: HashMap<PathBuf, bool>,
}

impl<F: Fn(&Path) -> bool> AncestorMatcher<F> {
    pub fn new(predicate: F) -> Self {
        Self { predicate, directories: HashMap::new() }
    }

    /// Whether the predicate holds for the relative `path` or for one of its non-empty ancestors.
    pub fn matches_path(&mut self, path: &Path) -> bool {
        let mut uncached = Vec::new();
        let mut is_match = false;
        for directory in path.ancestors().skip(1).filter(|directory| directory.parent().is_some()) {
            match self.directories.get(directory) {
                Some(cached) => {
                    is_match = *cached;
                    break;
                }
                None => uncached.push(directory),
            }
        }
        for directory in uncached.into_iter().rev() {
            is_match = is_match || (self.predicate)(directory);
            self.directories.insert(directory.into(), is_match);
        }
        is_match || (self.predicate)(path)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn descendants_of_a_match_also_match() {
        let mut matcher = AncestorMatcher::new(|path: &Path| path.ends_with("secret"));
        let paths = ["a/secret/b/c", "a/b", "a/secret/b/d", "secret", "a"];
        assert_eq!(paths.map(|path| matcher.matches_path(Path::new(path))), [true, false, true, true, false]);
    }

    #[test]
    fn predicate_call_count_is_linear_in_depth() {
        let call_count = Cell::new(0);
        let mut matcher = AncestorMatcher::new(|_: &Path| call_count.replace(call_count.get() + 1) == usize::MAX);
        let deepest = PathBuf::from_iter(["a"; 500]);
        assert!(!deepest.ancestors().take(500).any(|path| matcher.matches_path(path)));
        assert_eq!(call_count.get(), 999);
    }
}
