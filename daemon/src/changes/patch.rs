//! Changes as a patch that `git apply` accepts.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use blitz_policy::skill::Language;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest as _, Sha1};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::text::{escape_binary, is_reviewable};
use super::{ChangeSet, Content, Entry, Node, Pack, is_folder, is_leaf};

/// A larger file goes as binary, which needs no memory to speak of.
const MAX_TEXT_BYTES: u64 = 32 << 20;
/// After this the diff of a file is still right, but no longer the shortest.
const DEADLINE: Duration = Duration::from_secs(2);
const CONTEXT_LINES: usize = 3;

/// One side of a file's diff. A link's content is its target.
pub struct Side<'a> {
    pub path: &'a Path,
    pub mode: GitMode,
    pub length: u64,
    pub open: Box<dyn Fn() -> io::Result<Box<dyn Read + 'a>> + 'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GitMode {
    File = 100_644,
    Executable = 100_755,
    Link = 120_000,
}

impl<'a> Side<'a> {
    fn of(path: &'a Path, node: &'a Option<Node>, pack: &'a Pack) -> Option<Self> {
        let node = node.as_ref()?;
        match &node.content {
            Content::Folder => None,
            Content::Link(target) => Some(Self::link(path, target.0.as_encoded_bytes())),
            Content::File(blob) => {
                let mode = if node.mode & 0o100 == 0 { GitMode::File } else { GitMode::Executable };
                Some(Self { path, mode, length: blob.length, open: Box::new(|| Ok(Box::new(pack.reader(blob)))) })
            }
        }
    }

    pub fn link(path: &'a Path, target: &'a [u8]) -> Self {
        Self { path, mode: GitMode::Link, length: target.len() as u64, open: Box::new(move || Ok(Box::new(target))) }
    }

    fn copy_to(&self, to: &mut impl Write) -> io::Result<()> {
        if io::copy(&mut (self.open)()?, to)? != self.length {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a saved copy is missing or damaged"));
        }
        Ok(())
    }

    fn git_hash(&self) -> io::Result<String> {
        struct Hashing(Sha1);
        impl Write for Hashing {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.update(bytes);
                Ok(bytes.len())
            }
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        let mut hashing = Hashing(Sha1::new_with_prefix(format!("blob {}\0", self.length)));
        self.copy_to(&mut hashing)?;
        Ok(hex::encode(hashing.0.finalize()))
    }
}

/// The content of both sides of a change. A missing side is empty.
enum Contents {
    Text([Vec<u8>; 2]),
    /// Binary for git, with its NUL bytes escaped for a reviewer.
    Escaped([Vec<u8>; 2]),
    Binary,
    TooLarge,
}

fn read_contents(sides: [Option<&Side<'_>>; 2]) -> io::Result<Contents> {
    if sides.iter().flatten().any(|side| side.length > MAX_TEXT_BYTES) {
        return Ok(Contents::TooLarge);
    }
    let mut contents = [Vec::new(), Vec::new()];
    for (side, content) in sides.into_iter().zip(&mut contents) {
        side.map(|side| side.copy_to(content)).transpose()?;
    }
    let has_script_name = |path: &Path| Language::from_file_name(&path.to_string_lossy()).is_some();
    let is_program = sides[1].is_some_and(|side| side.mode == GitMode::Executable || has_script_name(side.path));
    Ok(match &contents {
        [old, new] if !old.contains(&0) && !new.contains(&0) => Contents::Text(contents),
        [old, new] if is_reviewable(old, new, is_program) => {
            Contents::Escaped([escape_binary(old), escape_binary(new)])
        }
        _ => Contents::Binary,
    })
}

fn sides<'a>(set: &'a ChangeSet, entry: &'a Entry, pack: &'a Pack) -> [Option<Side<'a>>; 2] {
    let source = entry.renamed_from.map_or(entry, |index| &set.entries[index]);
    [Side::of(source.path(), &source.before, pack), Side::of(entry.path(), &entry.after, pack)]
}

/// Writes the selected entries. With `binary` off, the patch is for a person, and a binary file is only named.
pub fn write(
    set: &ChangeSet,
    is_selected: impl Fn(usize) -> bool,
    pack: &Pack,
    binary: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let selected = Vec::from_iter((0..set.entries.len()).filter(|index| is_selected(*index)).map(|i| &set.entries[i]));
    let parents: HashSet<&Path> = selected.iter().filter_map(|entry| entry.path().parent()).collect();
    let is_empty_directory = |entry: &Entry, node| is_folder(node) && !parents.contains(entry.path());
    if let Some(reason) = set.describe_dependency(&is_selected) {
        writeln!(out, "# {}", blitz_wire::visible(&reason))?;
    }
    // The format has no directories and one mode bit, and `git apply` skips these comments.
    for entry in &selected {
        let kind = if is_folder(&entry.after) { "directory" } else { "file" };
        let comment = match set.get_mode_change(entry) {
            Some((Some(0o644), 0o755) | (Some(0o755), 0o644) | (None, 0o755)) if kind == "file" => continue,
            Some((Some(old), new)) => format!("{kind} mode {old:04o} -> {new:04o}"),
            Some((None, new)) => format!("new {kind} with mode {new:04o}"),
            None if is_folder(&entry.before) == is_folder(&entry.after) => continue,
            None if is_empty_directory(entry, &entry.after) => "new empty directory".into(),
            None if is_empty_directory(entry, &entry.before) => "deleted empty directory".into(),
            None => continue,
        };
        writeln!(out, "# {comment}: {}", quote("", entry.path()))?;
    }
    let mut replaced: Option<&Path> = None;
    for entry in selected.iter().filter(|entry| binary && is_folder(&entry.before)) {
        if is_leaf(&entry.after) {
            replaced = Some(entry.path());
        } else if replaced.is_some_and(|path| entry.path().starts_with(path)) && !parents.contains(entry.path()) {
            // It is in the way of a file, and the only empty directory that git can remove is a submodule's.
            let [a, b] = ["a/", "b/"].map(|prefix| quote(prefix, entry.path()));
            writeln!(out, "diff --git {a} {b}\ndeleted file mode 160000")?;
        }
    }
    for (entry, _) in set.listed(is_selected) {
        let [old, new] = sides(set, entry, pack);
        write_file(old.as_ref(), new.as_ref(), binary, out)?;
    }
    Ok(())
}

/// Lines added and removed, if it is text.
pub fn count_lines(set: &ChangeSet, entry: &Entry, pack: &Pack) -> io::Result<Option<(usize, usize)>> {
    let [old, new] = sides(set, entry, pack);
    let (Contents::Text(texts) | Contents::Escaped(texts)) = read_contents([old.as_ref(), new.as_ref()])? else {
        return Ok(None);
    };
    let changed = compare(&lines(&texts[0]), &lines(&texts[1])).into_iter().filter(|op| op.tag() != DiffTag::Equal);
    let add_counts = |(added, removed), op: DiffOp| (added + op.new_range().len(), removed + op.old_range().len());
    Ok((old.is_some() || new.is_some()).then(|| changed.fold((0, 0), add_counts)))
}

pub fn write_file<'a>(
    old: Option<&Side<'a>>,
    new: Option<&Side<'a>>,
    binary: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let (Some(from), Some(to)) = (old.or(new), new.or(old)) else { return Ok(()) };
    if (from.mode == GitMode::Link) != (to.mode == GitMode::Link) {
        return write_file(old, None, binary, out).and_then(|()| write_file(None, new, binary, out));
    }
    let [old_hash, new_hash] = [old, new].map(|side| side.map_or(Ok("0".repeat(40)), Side::git_hash));
    let (old_hash, new_hash) = (old_hash?, new_hash?);
    if (&old_hash, from.mode, from.path) == (&new_hash, to.mode, to.path) {
        return Ok(());
    }
    let (a, b) = (quote("a/", from.path), quote("b/", to.path));
    writeln!(out, "diff --git {a} {b}")?;
    match (old, new) {
        (None, _) => writeln!(out, "new file mode {}", to.mode as u32)?,
        (_, None) => writeln!(out, "deleted file mode {}", from.mode as u32)?,
        _ if from.mode != to.mode => writeln!(out, "old mode {}\nnew mode {}", from.mode as u32, to.mode as u32)?,
        _ => {}
    }
    if from.path != to.path {
        writeln!(out, "similarity index 100%\nrename from {}\nrename to {}", quote("", from.path), quote("", to.path))?;
    }
    if old_hash == new_hash {
        return Ok(());
    }
    let mode = if old.is_some() && new.is_some() && from.mode == to.mode {
        format!(" {}", to.mode as u32)
    } else {
        String::new()
    };
    writeln!(out, "index {old_hash}..{new_hash}{mode}")?;
    let [a, b] = [(old, a), (new, b)].map(|(side, name)| if side.is_some() { name } else { "/dev/null".into() });
    match (read_contents([old, new])?, binary) {
        (Contents::Text([old, new]), _) if old.is_empty() && new.is_empty() => Ok(()),
        (Contents::Text([old, new]), _) | (Contents::Escaped([old, new]), false) => {
            let ending = |name: &str| if name.contains(' ') { "\t" } else { "" };
            writeln!(out, "--- {a}{}\n+++ {b}{}", ending(&a), ending(&b))?;
            write_hunks(&lines(&old), &lines(&new), out)
        }
        (contents, true) => {
            writeln!(out, "GIT binary patch")?;
            [new, old].into_iter().try_for_each(|side| write_literal(side, out))?;
            let Contents::Escaped([old, new]) = contents else { return Ok(()) };
            let mut hunks = Vec::new();
            write_hunks(&lines(&old), &lines(&new), &mut hunks)?;
            lines(&hunks).into_iter().try_for_each(|line| out.write_all(&[b"# ", line].concat()))
        }
        (Contents::Binary, false) => writeln!(out, "Binary files {a} and {b} differ"),
        (Contents::TooLarge, false) => {
            writeln!(out, "Files {a} and {b} differ, and are not shown: one is over {} MB", MAX_TEXT_BYTES >> 20)
        }
    }
}

/// Only a line feed ends a line, as in git.
fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

fn compare(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DEADLINE))
}

fn write_hunks(old: &[&[u8]], new: &[&[u8]], out: &mut impl Write) -> io::Result<()> {
    let mut shift = 0isize;
    for hunk in group_diff_ops(compare(old, new), CONTEXT_LINES) {
        let (old_length, new_length) =
            hunk.iter().fold((0, 0), |(a, b), op| (a + op.old_range().len(), b + op.new_range().len()));
        let start = hunk.iter().map(DiffOp::old_range).find(|range| !range.is_empty()).map_or(0, |range| range.start);
        let range = |start: usize, length: usize| format!("{},{length}", start + usize::from(length > 0));
        writeln!(
            out,
            "@@ -{} +{} @@",
            range(start, old_length),
            range(start.saturating_add_signed(shift), new_length)
        )?;
        shift += new_length as isize - old_length as isize;
        for op in hunk {
            let (removed, added) = (&old[op.old_range()], &new[op.new_range()]);
            let parts = if op.tag() == DiffTag::Equal {
                [(b' ', removed), (b' ', &[])]
            } else {
                [(b'-', removed), (b'+', added)]
            };
            for (sign, line) in parts.into_iter().flat_map(|(sign, lines)| lines.iter().map(move |line| (sign, line))) {
                out.write_all(&[sign])?;
                out.write_all(line)?;
                if !line.ends_with(b"\n") {
                    out.write_all(b"\n\\ No newline at end of file\n")?;
                }
            }
        }
    }
    Ok(())
}

fn write_literal(side: Option<&Side<'_>>, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "literal {}", side.map_or(0, |side| side.length))?;
    let mut encoder = ZlibEncoder::new(Base85 { out, pending: Vec::new() }, Compression::fast());
    side.map(|side| side.copy_to(&mut encoder)).transpose()?;
    let Base85 { out, pending } = encoder.finish()?;
    if !pending.is_empty() {
        base85_line(&pending, out)?;
    }
    writeln!(out)
}

const LINE_BYTES: usize = 52;

struct Base85<'a, W> {
    out: &'a mut W,
    pending: Vec<u8>,
}

impl<W: Write> Write for Base85<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pending.extend(bytes);
        self.pending.chunks_exact(LINE_BYTES).try_for_each(|line| base85_line(line, self.out))?;
        self.pending.drain(..self.pending.len() / LINE_BYTES * LINE_BYTES);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A letter for the length, then five digits for each four bytes.
fn base85_line(bytes: &[u8], out: &mut impl Write) -> io::Result<()> {
    const DIGITS: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let mut line = [b'\n'; LINE_BYTES / 4 * 5 + 2];
    line[0] = DIGITS[9 + bytes.len()];
    for (group, digits) in bytes.chunks(4).zip(line[1..].chunks_mut(5)) {
        let mut number =
            group.iter().fold(0u32, |number, byte| number << 8 | u32::from(*byte)) << (8 * (4 - group.len()));
        for digit in digits.iter_mut().rev() {
            *digit = DIGITS[(number % 85) as usize];
            number /= 85;
        }
    }
    out.write_all(&line[..bytes.len().div_ceil(4) * 5 + 2])
}

/// As git writes a name: in quotes, with octal escapes, unless it is plain ASCII.
fn quote(prefix: &str, path: &Path) -> String {
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", *byte as char),
        b' '..=b'~' => (*byte as char).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let name: String = path.as_os_str().as_encoded_bytes().iter().map(escape).collect();
    if name.contains('\\') { format!("\"{prefix}{name}\"") } else { format!("{prefix}{name}") }
}
