//! What a script would change in the workspace.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::OsText;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Change {
    /// Relative to the workspace. Bytes that are not UTF-8 appear as `\xNN`.
    pub path: String,
    pub kind: ChangeKind,
    /// The earlier path of a renamed file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// Why `--keep` does not apply it unseen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flag: Option<String>,
    /// The earlier permissions in octal, if they change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub old_mode: Option<String>,
    /// The permissions in octal, if they change, or if a new file's are not 0644 or a new directory's 0755.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
}

/// Its path, with the earlier one, the mode and the flag.
impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.from.iter().try_for_each(|from| write!(f, "{from} -> "))?;
        f.write_str(&self.path)?;
        match (&self.old_mode, &self.mode) {
            (Some(old_mode), Some(mode)) => write!(f, "  (mode {old_mode} -> {mode})")?,
            (_, mode) => mode.iter().try_for_each(|mode| write!(f, "  (mode {mode})"))?,
        }
        self.flag.iter().try_for_each(|flag| write!(f, "  (flagged: {flag})"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
    Renamed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangesState {
    Held,
    /// Held, but the run failed.
    NotOffered,
    Applied,
    Discarded,
    Expired,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LeftOut {
    pub path: String,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChangeStat {
    #[serde(flatten)]
    pub change: Change,
    /// Lines added and removed, or nothing for a binary file or a folder.
    pub lines: Option<(usize, usize)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApplyRequest {
    /// Files or folders, relative to the workspace or to `cwd`. By default, all.
    pub paths: Vec<OsText>,
    pub cwd: Option<OsText>,
    /// Applies the changes of a run that failed, and those that depend on a path which is left out.
    pub force: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UndoRequest {
    /// By default, the run last applied to the workspace that holds `cwd`.
    pub run: Option<String>,
    pub cwd: Option<OsText>,
}

/// What an apply, an undo or a discard did.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    pub run_id: String,
    pub changes: Vec<Change>,
    pub left_out: Vec<LeftOut>,
    /// How many changes are held afterwards.
    pub still_held: usize,
    /// How many paths are left out. `left_out` lists 100 at most.
    #[serde(default)]
    pub left_out_count: usize,
    /// What else the user should know, such as the recovery of an interrupted apply.
    #[serde(default)]
    pub notes: Vec<String>,
}

/// What an apply or an undo would do.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    pub run_id: String,
    pub workspace: OsText,
    pub changes: Vec<Change>,
    /// For an apply: the start of the patch of exactly these changes, with binary files only named.
    pub patch: String,
    pub patch_truncated: bool,
}

impl Preview {
    pub const MAX_PATCH_BYTES: usize = 256 << 10;
}
