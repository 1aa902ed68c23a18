//! Telling the files in `.git` that may hold the only copy of some content from git's bookkeeping.
//!
//! `git add` and `git commit` store copies of what the run's changes contain anyway. `git stash` stores content that
//! they drop, and `git switch` changes the branch that they are meant for.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use blitz_policy::Digest;
use flate2::read::ZlibDecoder;

use super::{Content, Entry, Node};
use crate::files::copy_hashed;
use crate::view::View;

/// A larger file or object counts as content, and so does each one after the total.
const MAX_OBJECT_BYTES: u64 = 32 << 20;
const MAX_TOTAL_BYTES: u64 = 1 << 30;

pub(super) struct GitFileClassifier<'a> {
    view: &'a View,
    /// The hashes of the files that the changes replace, and of those that they write.
    original_hashes: HashSet<Digest>,
    new_hashes: HashSet<Digest>,
    remaining_bytes: u64,
}

impl<'a> GitFileClassifier<'a> {
    pub fn new(view: &'a View, entries: &[Entry]) -> Self {
        let get_hash = |node: &Option<Node>| match node.as_ref()?.content {
            Content::File(blob) => Some(blob.sha256),
            _ => None,
        };
        Self {
            view,
            original_hashes: entries.iter().filter_map(|entry| get_hash(&entry.before)).collect(),
            new_hashes: entries.iter().filter_map(|entry| get_hash(&entry.after)).collect(),
            remaining_bytes: MAX_TOTAL_BYTES,
        }
    }

    /// Whether the script's file at `path` is known to hold nothing on which its other changes depend.
    pub fn is_bookkeeping(&mut self, path: &Path) -> bool {
        let inner =
            path.iter().skip_while(|part| *part != ".git").skip(1).map(|part| part.to_str().unwrap_or_default());
        let is_new = || self.view.survey.root.stat(path).is_ok_and(|stat| stat.is_none());
        let has_known_name = match Vec::from_iter(inner)[..] {
            ["objects", prefix, _] if prefix.len() == 2 => return self.is_redundant_object(path).unwrap_or(false),
            ["refs" | "logs", .., "stash"] => false,
            ["refs" | "logs", _, ..] | ["COMMIT_EDITMSG" | "ORIG_HEAD" | "FETCH_HEAD"] => true,
            ["HEAD" | "config" | "description"] | ["info", "exclude"] => is_new(),
            ["hooks", name] => name.ends_with(".sample"),
            _ => false,
        };
        has_known_name && self.hash_file(path).is_ok_and(|hash| !self.original_hashes.contains(&hash))
    }

    /// A tree, a commit or a tag, or a blob whose content one of the changes writes.
    fn is_redundant_object(&mut self, path: &Path) -> io::Result<bool> {
        let limit = self.remaining_bytes.min(MAX_OBJECT_BYTES);
        let mut object = BufReader::new(ZlibDecoder::new(self.view.top.read(path)?).take(limit));
        let mut header = Vec::new();
        object.by_ref().take(32).read_until(0, &mut header)?;
        if !header.starts_with(b"blob ") {
            return Ok([&b"tree "[..], b"commit ", b"tag "].iter().any(|kind| header.starts_with(kind)));
        }
        let (hash, length) = copy_hashed(object, io::sink())?;
        self.remaining_bytes -= length;
        Ok(header == format!("blob {length}\0").as_bytes() && self.new_hashes.contains(&hash))
    }

    fn hash_file(&mut self, path: &Path) -> io::Result<Digest> {
        let limit = self.remaining_bytes.min(MAX_OBJECT_BYTES);
        let (hash, length) = copy_hashed(self.view.top.read(path)?.take(limit), io::sink())?;
        self.remaining_bytes -= length;
        if length < limit { Ok(hash) } else { Err(io::ErrorKind::FileTooLarge.into()) }
    }
}
