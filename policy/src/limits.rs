//! Checks that precede the parsing of unreviewed JSON and TOML.
//!
//! The parsers bound their depth, but their trees can be hundreds of times larger than the text. These functions
//! estimate the size of the tree in one pass, without building it.

use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use toml_parser::lexer::TokenKind;

use crate::settings::Size;

/// The memory of one parsed value or key, without its text.
pub(crate) const VALUE_BYTES: usize = 64;
/// The memory of a map, which allocates a whole B-tree node for its first entry.
pub(crate) const MAP_BYTES: usize = 640;
const MAX_TREE_BYTES: usize = 256 << 20;
const MAX_TOML_BYTES: usize = 16 << 20;

fn check_tree_size(tree_bytes: usize) -> Result<(), String> {
    let describe = || format!("it has too many values: parsing it would take over {}", Size(MAX_TREE_BYTES as u64));
    (tree_bytes <= MAX_TREE_BYTES).then_some(()).ok_or_else(describe)
}

/// Fails if `text` is too long, or if its parsed tree would be too large. Syntax errors are left to the parser.
pub(crate) fn check_toml_size(text: &str) -> Result<(), String> {
    if text.len() > MAX_TOML_BYTES {
        return Err(format!("it is larger than {}", Size(MAX_TOML_BYTES as u64)));
    }
    let estimate_bytes = |kind| match kind {
        // Each can open a table, which exists twice during deserialization.
        TokenKind::Dot | TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => 3 * MAP_BYTES,
        _ => VALUE_BYTES,
    };
    check_tree_size(toml_parser::Source::new(text).lex().map(|token| estimate_bytes(token.kind())).sum())
}

/// Fails if the parsed tree of `text` could be too large.
pub(crate) fn check_json_size(text: &[u8]) -> Result<(), String> {
    check_tree_size(estimate_json_bytes(text))
}

/// Punctuation in strings and comments counts too, so the estimate is an upper bound for every dialect of JSON.
pub(crate) fn estimate_json_bytes(text: &[u8]) -> usize {
    let estimate_bytes = |byte: &u8| match byte {
        b'{' => MAP_BYTES,
        b'[' => 2 * VALUE_BYTES,
        b',' | b':' => VALUE_BYTES,
        _ => 0,
    };
    text.iter().map(estimate_bytes).sum()
}

/// Deserializes from any JSON value in which no object repeats a key, and keeps only the size of its tree.
#[derive(Clone, Copy, Debug, Default)]
pub struct JsonShape {
    tree_bytes: usize,
}

impl JsonShape {
    const SCALAR: Self = Self { tree_bytes: VALUE_BYTES };

    /// Fails if the value's tree would be too large.
    pub fn check_size(self) -> Result<(), String> {
        check_tree_size(self.tree_bytes)
    }
}

impl<'de> Deserialize<'de> for JsonShape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::SCALAR)
    }
}

impl<'de> Visitor<'de> for JsonShape {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Self>()? {
            self.tree_bytes += item.tree_bytes;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::<String>::new();
        self.tree_bytes += MAP_BYTES;
        while let Some((key, value)) = entries.next_entry::<String, Self>()? {
            if !keys.insert(key) {
                return Err(A::Error::custom("a key occurs twice"));
            }
            self.tree_bytes += value.tree_bytes;
        }
        Ok(self)
    }
}
