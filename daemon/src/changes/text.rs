//! Deciding which files a reviewer sees as text. A shell runs a script that contains NUL bytes, so they do not make a
//! file binary here, as they do for git.

use std::io::Write;

/// A longer run of NUL bytes is shown as its length.
const MAX_SHOWN_NULS: usize = 8;

/// Binary formats that start with a line of text.
const TEXT_HEADERS: [&[u8]; 2] = [b"%PDF-", b"!<arch>"];

/// Whether a change from `old` to `new`, of which at least one contains a NUL, is shown line by line.
/// `is_program` says that the file is executable or has the name of a script.
pub(super) fn is_reviewable(old: &[u8], new: &[u8], is_program: bool) -> bool {
    (is_program && !new.is_empty() && !new.starts_with(b"\x7fELF"))
        || [old, new].into_iter().any(|content| starts_with_text_line(content) || is_mostly_text(content))
}

/// A shell runs a file whose first line is text.
fn starts_with_text_line(content: &[u8]) -> bool {
    let line = content.split(|byte| *byte == b'\n').find(|line| !line.is_empty()).unwrap_or_default();
    !line.contains(&0) && is_mostly_text(line) && !TEXT_HEADERS.iter().any(|header| line.starts_with(header))
}

/// Whether at least nine tenths of the bytes other than NUL are printable UTF-8 or white space.
fn is_mostly_text(content: &[u8]) -> bool {
    let characters = content.utf8_chunks().flat_map(|chunk| chunk.valid().chars());
    let text_bytes: usize = characters.filter(|c| !c.is_control() || c.is_whitespace()).map(char::len_utf8).sum();
    text_bytes > 0 && text_bytes * 10 >= content.iter().filter(|byte| **byte != 0).count() * 9
}

/// `content` as valid UTF-8 without NUL bytes, and with the same lines.
pub(super) fn escape_binary(content: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::new();
    for run in content.chunk_by(|first, second| (*first == 0) == (*second == 0)) {
        let _ = match run {
            [0, ..] if run.len() > MAX_SHOWN_NULS => write!(escaped, "\\0{{{}}}", run.len()),
            [0, ..] => write!(escaped, "{}", "\\0".repeat(run.len())),
            _ => (run.utf8_chunks())
                .try_for_each(|chunk| write!(escaped, "{}{}", chunk.valid(), chunk.invalid().escape_ascii())),
        };
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_with_nul_bytes_are_reviewable_and_images_are_not() {
        let image = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x01\xff\x08\x06";
        let add_padding = |start: &[u8]| [start, &[0xff; 999], b"\0"].concat();
        assert!(is_reviewable(b"", b"l\0s\0\n", false) && is_reviewable(b"", &add_padding(b"\nls\n"), false));
        assert!(is_reviewable(b"echo ok\n", image, false) && is_reviewable(b"", image, true));
        assert!(!is_reviewable(b"", image, false) && !is_reviewable(b"", &[0; 99], false));
        assert!(!is_reviewable(b"", &add_padding(b"%PDF-1.7\n"), false));
        assert!(!is_reviewable(b"", &add_padding(b"\x7fELF"), true));
    }

    #[test]
    fn escaping_keeps_lines_and_shortens_runs_of_nul() {
        assert_eq!(escape_binary(&[b"a\0\xff\n", &[0; 4096][..]].concat()), b"a\\0\\xff\n\\0{4096}");
    }
}
