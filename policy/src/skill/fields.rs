//! Reads typed values out of YAML maps, and collects what is wrong with them.

use std::collections::BTreeMap;

use super::yaml::{Field, Node, Value};
use super::{MAX_PROBLEMS, Problem};
use crate::{Tier, did_you_mean};

const MAX_NAMES: usize = 1000;

/// The error completes "`key` cannot be read: …".
pub(super) type Read<T> = Result<T, String>;

/// `hitl_tier`, `hitl-tier`, `hitlTier` and `HITL_TIER` are one key.
pub(super) fn folded(key: &str) -> String {
    key.chars().filter(|c| !matches!(c, '_' | '-')).flat_map(char::to_lowercase).collect()
}

/// The fields of one map that have not been taken yet.
pub(super) struct Fields<'a> {
    left: Vec<(String, Field)>,
    /// Each key asked for, and whether it bears on safety.
    known: Vec<(&'static str, bool)>,
    pub problems: &'a mut Vec<Problem>,
}

impl<'a> Fields<'a> {
    pub fn new(fields: Vec<Field>, problems: &'a mut Vec<Problem>) -> Self {
        Self {
            left: fields.into_iter().map(|field| (folded(&field.key), field)).collect(),
            known: Vec::new(),
            problems,
        }
    }

    /// A field that bears on safety: if it cannot be read, no script runs.
    pub fn guarded<T>(&mut self, key: &'static str, read: impl FnOnce(Node) -> Read<T>) -> Option<T> {
        self.take(key, true, read)
    }

    /// A field that only describes: if it cannot be read, it is left out with a warning.
    pub fn optional<T>(&mut self, key: &'static str, read: impl FnOnce(Node) -> Read<T>) -> Option<T> {
        self.take(key, false, read)
    }

    fn take<T>(&mut self, key: &'static str, blocks: bool, read: impl FnOnce(Node) -> Read<T>) -> Option<T> {
        self.known.push((key, blocks));
        let wanted = folded(key);
        let mut found: Vec<Field> =
            self.left.extract_if(.., |(key, _)| *key == wanted).map(|(_, field)| field).collect();
        let field = found.pop()?;
        let mut report =
            |message: String, fix: String| self.problems.push(Problem { line: field.line, message, fix, blocks });
        if let Some(earlier) = found.pop() {
            report(format!("`{key}` is also given on line {}", earlier.line), "Keep one of them.".into());
        }
        if let Value::Null = field.node.value {
            return None;
        }
        read(field.node).map_err(|fix| report(format!("`{key}` cannot be read"), format!("For `{key}`, {fix}."))).ok()
    }

    /// Drops the fields that have one of `keys`, without a warning.
    pub fn ignore_keys(&mut self, keys: &[&str]) {
        let folded_keys = Vec::from_iter(keys.iter().map(|key| folded(key)));
        self.left.retain(|(key, _)| !folded_keys.contains(key));
    }

    /// Reports the keys that nothing took. One that looks like a slip for a guarded key blocks the scripts.
    pub fn finish(self) {
        for (written, field) in self.left {
            let close = |(key, guarded): &&(&str, bool)| {
                *guarded
                    && written.chars().count().abs_diff(folded(key).len()) <= 2
                    && strsim::damerau_levenshtein(&written, &folded(key)) <= (key.len() / 9).min(2)
                    && key.len() >= 9
            };
            let slip = written.len() < 40 && self.known.iter().any(|known| close(&known));
            if self.problems.len() >= MAX_PROBLEMS && !slip {
                continue;
            }
            self.problems.push(Problem {
                line: field.line,
                message: format!("unknown key `{}`", field.key),
                fix: format!(
                    "{}Other data belongs under `metadata`.",
                    did_you_mean(&field.key, self.known.iter().map(|k| k.0))
                ),
                blocks: slip,
            });
            if self.problems.len() > MAX_PROBLEMS {
                break;
            }
        }
    }
}

pub(super) fn text(node: Node) -> Read<String> {
    match node.value {
        Value::Text { text, .. } => Ok(text),
        Value::Null => Ok(String::new()),
        _ => Err("write text".into()),
    }
}

pub(super) fn boolean(node: Node) -> Read<bool> {
    match text(node).unwrap_or_default().trim().to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

/// Zero means "not set", as in the proto.
pub(super) fn seconds(node: Node) -> Read<Option<u32>> {
    let number: u32 = text(node)?.trim().parse().map_err(|_| "write a whole number of seconds")?;
    Ok(Some(number).filter(|number| *number > 0))
}

pub(super) fn tier(node: Node) -> Read<Option<Tier>> {
    Tier::from_name(&text(node).unwrap_or_default())
}

pub(super) fn list(node: Node) -> Read<Vec<Node>> {
    match node.value {
        Value::List(items) => Ok(items),
        _ => Err("write a list, with `- ` before each item".into()),
    }
}

pub(super) fn map(node: Node) -> Read<Vec<Field>> {
    match node.value {
        Value::Map(fields) => Ok(fields),
        _ => Err("write indented `key: value` lines".into()),
    }
}

/// A list of texts, or one text as a list of one.
pub(super) fn texts(node: Node) -> Read<Vec<String>> {
    match node.value {
        Value::List(items) => {
            items.into_iter().map(text).collect::<Read<_>>().map_err(|_| "write a list of texts".into())
        }
        _ => text(node).map(|one| vec![one]),
    }
}

/// A list, or names that commas or spaces separate. Neither separates inside round brackets.
pub(super) fn names(node: Node) -> Read<Vec<String>> {
    let is_list = matches!(node.value, Value::List(_));
    let mut depth = 0usize;
    let mut separates = |c: char| {
        depth = (depth + usize::from(c == '(')).saturating_sub(usize::from(c == ')'));
        depth == 0 && (c == ',' || (c.is_whitespace() && !is_list))
    };
    let mut names = Vec::new();
    for each in texts(node)? {
        names.extend(
            each.split(&mut separates)
                .map(str::trim)
                .filter(|name| !name.is_empty())
                .take(MAX_NAMES + 1)
                .map(String::from),
        );
        if names.len() > MAX_NAMES {
            return Err(format!("list at most {MAX_NAMES} names"));
        }
    }
    if depth == 0 { Ok(names) } else { Err("close every bracket".into()) }
}

pub(super) fn text_map(node: Node) -> Read<BTreeMap<String, String>> {
    map(node)?.into_iter().map(|field| Ok((field.key, text(field.node)?))).collect()
}
