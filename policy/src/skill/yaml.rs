//! YAML as a tree that keeps each value's line, and each scalar as it was written: `1.10` is not `1.1`.

use std::collections::HashMap;

use granit_parser::{Event, Parser, ScalarStyle};
use serde_json::Value as Json;

use crate::limits::{MAP_BYTES, VALUE_BYTES};

const MAX_DEPTH: usize = 32;
const MAX_TREE_BYTES: usize = 8 << 20;
/// Aliases may add this many bytes of tree for each byte of text, so that many small files cannot add up either.
const ALIAS_BYTES_PER_TEXT_BYTE: usize = 32;
const MIN_ALIAS_BYTES: usize = 16 << 10;

/// The estimated memory of the trees of one front matter. All calls of [`parse`] on parts of it share one budget.
pub(super) struct Budget {
    pub tree_bytes: usize,
    alias_bytes: usize,
    max_alias_bytes: usize,
}

impl Budget {
    pub fn new(text_bytes: usize) -> Self {
        let max_alias_bytes = MIN_ALIAS_BYTES + ALIAS_BYTES_PER_TEXT_BYTE * text_bytes;
        Self { tree_bytes: 0, alias_bytes: 0, max_alias_bytes }
    }

    /// Describes the limit that has been exceeded, if any.
    pub fn find_exceeded_limit(&self) -> Option<&'static str> {
        if self.alias_bytes > self.max_alias_bytes {
            return Some("its aliases expand to more than 32 times its size");
        }
        (self.tree_bytes > MAX_TREE_BYTES).then_some("it has too many values: parsing it takes over 8 MB")
    }

    fn charge(&mut self, bytes: usize, line: usize) -> Result<(), SyntaxError> {
        self.tree_bytes += bytes;
        self.find_exceeded_limit().map_or(Ok(()), |limit| Err(SyntaxError { line, message: limit.into() }))
    }
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
    Null,
    /// `plain` is false for quoted and block text, which is never a number or a boolean.
    Text {
        text: String,
        plain: bool,
    },
    List(Vec<Node>),
    Map(Vec<Field>),
}

#[derive(Clone, Debug)]
pub(super) struct Field {
    pub key: String,
    pub line: usize,
    pub node: Node,
}

pub(super) struct SyntaxError {
    pub line: usize,
    pub message: String,
}

/// Parses one document, whose first line is line `first` of its file.
pub(super) fn parse(text: &str, first: usize, budget: &mut Budget) -> Result<Node, SyntaxError> {
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, (Node, usize)> = HashMap::new();
    let mut root = None;
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| SyntaxError {
            line: first + error.marker().line().saturating_sub(1),
            message: error.info(),
        })?;
        let line = first + span.start.line().saturating_sub(1);
        let fail = |message: &str| SyntaxError { line, message: message.into() };
        let before = budget.tree_bytes;
        let (node, anchor, before) = match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                budget.charge(VALUE_BYTES + value.len(), line)?;
                (Node { line, value: scalar(&value, matches!(style, ScalarStyle::Plain { .. })) }, anchor_id, before)
            }
            Event::Alias { anchor_id, .. } => {
                let (node, size) = anchors.get(&anchor_id).ok_or_else(|| fail("an alias names no finished anchor"))?;
                budget.alias_bytes += size;
                budget.charge(*size, line)?;
                (node.clone(), 0, before)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                if open.len() == MAX_DEPTH {
                    return Err(fail("it is nested too deeply"));
                }
                budget
                    .charge(if matches!(event, Event::MappingStart { .. }) { MAP_BYTES } else { VALUE_BYTES }, line)?;
                open.push(Open { line, anchor: anchor_id, weight: before, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Open { line, anchor, weight, children } = open.pop().ok_or_else(|| fail("nothing ends here"))?;
                let value =
                    if matches!(event, Event::MappingEnd { .. }) { map(children)? } else { Value::List(children) };
                (Node { line, value }, anchor, weight)
            }
            _ => continue,
        };
        if anchor != 0 {
            if node.depth() > MAX_DEPTH {
                return Err(fail("it is nested too deeply"));
            }
            let size = budget.tree_bytes - before;
            budget.charge(size, line)?;
            anchors.insert(anchor, (node.clone(), size));
        }
        match open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if root.is_some() => return Err(fail("a second document starts here")),
            None => root = Some(node),
        }
    }
    Ok(root.unwrap_or(Node { line: first, value: Value::Null }))
}

struct Open {
    line: usize,
    anchor: usize,
    weight: usize,
    children: Vec<Node>,
}

fn scalar(text: &str, plain: bool) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" if plain => Value::Null,
        _ => Value::Text { text: text.into(), plain },
    }
}

fn map(children: Vec<Node>) -> Result<Value, SyntaxError> {
    let mut fields = Vec::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(node)) = (children.next(), children.next()) {
        let line = key.line;
        match key.value {
            Value::Text { text, .. } if text != "<<" => fields.push(Field { key: text, line, node }),
            _ => return Err(SyntaxError { line, message: "a key must be plain text, and not a merge key".into() }),
        }
    }
    Ok(Value::Map(fields))
}

impl Node {
    fn depth(&self) -> usize {
        1 + match &self.value {
            Value::List(items) => items.iter().map(Self::depth).max().unwrap_or(0),
            Value::Map(fields) => fields.iter().map(|field| field.node.depth()).max().unwrap_or(0),
            _ => 0,
        }
    }

    /// Plain text becomes a number or a boolean only where JSON would write that value the same way.
    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Text { text, plain } => match text.parse::<Json>() {
                Ok(json @ (Json::Number(_) | Json::Bool(_))) if *plain && text.eq(&json.to_string()) => json,
                _ => text.as_str().into(),
            },
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(fields) => fields.iter().map(|field| (field.key.clone(), field.node.to_json())).collect(),
        }
    }
}
