//! Without mounts, the workspace, the skill and the rest lie beneath the sandbox's folder. Their paths are rewritten.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use blitz_bundles::Plan;

use crate::messages::Job;

pub(super) fn job(plan: &mut Plan, job: &mut Job, root: &Path, moved: &[PathBuf]) {
    let command = &mut job.command;
    let values = plan.env.iter_mut().chain(&mut command.env).map(|(_, value)| value);
    for text in values.chain(&mut command.argv).chain([&mut command.cwd]) {
        *text = OsString::from_vec(relocated(text.as_encoded_bytes(), root, moved));
    }
    command.instructions.iter_mut().for_each(|bytes| *bytes = relocated(bytes, root, moved));
}

/// Puts `root` before each of `moved` that stands in `text` as a whole path, or as the start of one.
fn relocated(text: &[u8], root: &Path, moved: &[PathBuf]) -> Vec<u8> {
    let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte) || !byte.is_ascii();
    let mut result = Vec::new();
    for (at, byte) in text.iter().enumerate() {
        let before = &text[..at];
        // As in -I/path.
        let after_option =
            matches!(before, [b'-', letter] | [.., 0 | b' ', b'-', letter] if letter.is_ascii_alphabetic());
        // As in **/path and ${PWD}/path.
        let continues = before.last().is_some_and(|last| in_name(last) || b"*?})]~".contains(last));
        let starts = *byte == b'/' && (after_option || !continues);
        let is_here = |path: &PathBuf| {
            text[at..]
                .strip_prefix(path.as_os_str().as_encoded_bytes())
                .is_some_and(|rest| !rest.first().is_some_and(in_name))
        };
        if starts && moved.iter().any(is_here) {
            result.extend(root.as_os_str().as_encoded_bytes());
        }
        result.push(*byte);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_move() {
        let moved = relocated(
            b"/w --in=/w/a -I/w file:///w/b /work /x/w **/w/* ${A}/w ~/w '/w'",
            Path::new("/r"),
            &["/w".into()],
        );
        assert_eq!(moved, b"/r/w --in=/r/w/a -I/r/w file:///r/w/b /work /x/w **/w/* ${A}/w ~/w '/r/w'");
    }
}
