//! The YAML that pnpm and Yarn write, as JSON whose scalars are all strings.
//!
//! Neither tool writes aliases, so they are refused, and memory stays linear in the size of the text.

use granit_parser::{Event, Parser};
use serde_json::Value as Json;

use super::Budget;

const MAX_DEPTH: usize = 32;
const NODE_COST: usize = 64;
/// A map allocates a whole B-tree node for its first entry.
const MAP_COST: usize = 256;

/// Returns the last document, which in a `pnpm-lock.yaml` is the project's.
pub(super) fn parse_yaml(text: &str, budget: &Budget) -> Result<Json, String> {
    // A tag directive is expanded at each use.
    if text.lines().any(|line| line.starts_with("%TAG")) {
        return Err("YAML tag directives are not supported".into());
    }
    let mut stack: Vec<Vec<Json>> = vec![Vec::new()];
    for event in Parser::new_from_str(text) {
        budget.charge(NODE_COST)?;
        let node = match event.map_err(|error| format!("line {}: {}", error.marker().line(), error.info()))?.0 {
            Event::Scalar { value, .. } => Json::String(value.into()),
            Event::Alias { .. } => return Err("YAML aliases are not supported".into()),
            Event::SequenceStart { .. } | Event::MappingStart { .. } if stack.len() > MAX_DEPTH => {
                return Err(format!("the YAML is nested more than {MAX_DEPTH} levels deep"));
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                stack.push(Vec::new());
                continue;
            }
            Event::SequenceEnd { .. } => Json::Array(stack.pop().unwrap_or_default()),
            Event::MappingEnd { .. } => {
                budget.charge(MAP_COST)?;
                let mut children = stack.pop().unwrap_or_default().into_iter();
                let pairs = std::iter::from_fn(|| children.next().zip(children.next()));
                pairs.map(|(key, value)| (key.as_str().unwrap_or_default().to_owned(), value)).collect()
            }
            _ => continue,
        };
        stack.last_mut().ok_or("the YAML is unbalanced")?.push(node);
    }
    Ok(stack.pop().and_then(|mut documents| documents.pop()).unwrap_or_default())
}
