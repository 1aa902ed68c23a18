//! Which imports a waiting Python may execute before its run, and whether their result is still current.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use blitz_bundles::layout::OWN;

use crate::files::{Stamp, Time};

/// `guest/preload.py` enforces the same list on all that these modules import in turn.
pub(super) const MODULE_LIST: &str = include_str!("../../guest/preload-modules.txt");
/// The Python releases on which the list is tested.
pub(super) const TESTED_RELEASES: RangeInclusive<(u32, u32)> = (3, 10)..=(3, 14);
/// Importing only these saves less than a pool of the script's own costs.
const TRIVIAL_MODULES: [&str; 6] = ["__future__", "sys", "os", "os.path", "time", "io"];

/// `statement` is `import MODULE` or `from MODULE import …`.
pub(super) fn get_module_name(statement: &str) -> &str {
    statement.split(' ').nth(1).unwrap_or_default()
}

/// The statements before the first unlisted one, whose code could affect all later imports.
pub(super) fn select_statements(statements: &[String]) -> Option<&[String]> {
    let is_listed = |statement: &&String| {
        let lines = MODULE_LIST.lines().filter(|line| !line.starts_with(['#', '[']));
        lines.flat_map(str::split_whitespace).any(|name| name == get_module_name(statement))
    };
    let selected = &statements[..statements.iter().take_while(is_listed).count()];
    selected.iter().any(|statement| !TRIVIAL_MODULES.contains(&get_module_name(statement))).then_some(selected)
}

/// The host's files from which an interpreter has preloaded modules.
#[derive(Default)]
pub struct SourceFiles {
    paths: Vec<PathBuf>,
    /// Taken before the first of them was read.
    loaded_at: Time,
}

impl SourceFiles {
    pub(super) fn new(paths: impl IntoIterator<Item = PathBuf>, loaded_at: Time) -> Self {
        // Snapshots and built environments are immutable.
        Self { paths: paths.into_iter().filter(|path| !path.starts_with(OWN)).collect(), loaded_at }
    }

    pub(super) fn are_current(&self) -> bool {
        self.paths.iter().all(|path| Stamp::at(path).is_some_and(|stamp| stamp.is_settled(self.loaded_at)))
    }
}
