//! Finds the fields of a `SKILL.md`, and keeps one that is not valid YAML from spoiling the others.

use super::Problem;
use super::fields::folded;
use super::yaml::{self, Budget, Field, Node, Value};

const MAX_BYTES: usize = 1 << 20;

pub(super) struct Document<'a> {
    pub fields: Vec<Field>,
    pub body: &'a str,
    pub problems: Vec<Problem>,
    pub budget: Budget,
}

/// `guarded` are the keys that bear on safety: text that may hold one is never guessed at.
pub(super) fn read<'a>(text: &'a str, guarded: &[&str]) -> Result<Document<'a>, Problem> {
    let blocking =
        |line, message: &str, fix: &str| Problem { line, message: message.into(), fix: fix.into(), blocks: true };
    let text = text.trim_start_matches('\u{feff}');
    let start = text.trim_start();
    let first = 1 + text[..text.len() - start.len()].matches('\n').count();
    let mut lines = start.split_inclusive('\n');
    let opening = lines.next().unwrap_or_default();
    if opening.trim_end() != "---" {
        let mut problem =
            blocking(first, "there is no front matter", "Start the file with `---`, the fields, and `---`.");
        problem.blocks = mentions(text, guarded);
        return Ok(Document { fields: Vec::new(), body: text, problems: vec![problem], budget: Budget::new(0) });
    }
    let rest = &start[opening.len()..];
    let length: usize = lines.take_while(|line| !matches!(line.trim_end(), "---" | "...")).map(str::len).sum();
    if length == rest.len() {
        return Err(blocking(first, "the front matter never ends", "Put a line with `---` after the last field."));
    }
    if length > MAX_BYTES {
        return Err(blocking(first, "the front matter is over 1 MB", "Move long scripts and text into files."));
    }
    let (header, tail) = rest.split_at(length);
    // The parser would expand its prefix at each use, outside the budget.
    if header.lines().any(|line| line.starts_with("%TAG")) {
        return Err(blocking(first, "the front matter has a `%TAG` directive", "Remove it."));
    }
    let body = tail.split_once('\n').map_or("", |(_, body)| body);
    let mut document = Document { fields: Vec::new(), body, problems: Vec::new(), budget: Budget::new(length) };
    match yaml::parse(header, first + 1, &mut document.budget).map(|node| node.value) {
        Ok(Value::Map(fields)) => document.fields = fields,
        Ok(Value::Null) => {}
        Ok(_) => {
            return Err(blocking(first + 1, "the front matter is not a set of fields", "Write each as `key: value`."));
        }
        Err(_) => {
            for (line, block) in blocks(header, first + 1) {
                if document.budget.find_exceeded_limit().is_some() {
                    break;
                }
                document.add_alone(block, line, guarded);
            }
        }
    }
    match document.budget.find_exceeded_limit() {
        Some(limit) => {
            let fix = "Use fewer aliases, and move large data into files.";
            Err(blocking(first, &format!("the front matter is refused, because {limit}"), fix))
        }
        None => Ok(document),
    }
}

/// Splits at each line that starts a top-level field.
fn blocks(header: &str, first: usize) -> impl Iterator<Item = (usize, &str)> {
    let mut starts = vec![(first, 0)];
    let mut offset = 0;
    for (index, line) in header.split_inclusive('\n').enumerate() {
        if index > 0 && line.starts_with(|c: char| c.is_alphanumeric() || "_\"'".contains(c)) && line.contains(':') {
            starts.push((first + index, offset));
        }
        offset += line.len();
    }
    let ends: Vec<usize> = starts.iter().skip(1).map(|(_, offset)| *offset).chain([header.len()]).collect();
    starts.into_iter().zip(ends).map(|((line, start), end)| (line, &header[start..end]))
}

/// Whether a line of `text` starts with one of `keys`.
pub(super) fn mentions(text: &str, keys: &[&str]) -> bool {
    let folded_keys = Vec::from_iter(keys.iter().map(|key| folded(key)));
    let min_length = folded_keys.iter().map(String::len).min().unwrap_or_default();
    let starts =
        text.lines().filter_map(|line| line.split_once(':')).map(|(key, _)| key.trim_matches(['"', '\'', ' ', '\t']));
    starts.filter(|start| start.len() >= min_length).any(|start| folded_keys.contains(&folded(start)))
}

impl Document<'_> {
    fn add_alone(&mut self, block: &str, line: usize, guarded: &[&str]) {
        let (error_line, cause) = match yaml::parse(block, line, &mut self.budget).map(|node| node.value) {
            Ok(Value::Map(fields)) => return self.fields.extend(fields),
            Ok(Value::Null) => return,
            Ok(_) => (line, "it is not `key: value`".to_owned()),
            Err(error) => (error.line.min(line + block.trim_end().lines().count().saturating_sub(1)), error.message),
        };
        self.budget.tree_bytes += crate::limits::MAP_BYTES + block.len();
        let (key, text) = block.split_once(':').unwrap_or(("", block));
        let (key, text) = (key.trim(), text.split_whitespace().collect::<Vec<_>>().join(" "));
        // Prose with a colon in it is the common slip. What opens a bracket or a quote and fails is not prose.
        let unclosed = [('[', ']'), ('{', '}'), ('"', '"'), ('\'', '\'')]
            .iter()
            .any(|(open, close)| text.strip_prefix(*open).is_some_and(|rest| !rest.contains(*close)));
        let blocks = key.is_empty() || unclosed || mentions(block, guarded);
        self.problems.push(Problem {
            line: error_line,
            message: format!("`{}` is not valid YAML: {cause}", key.lines().next().unwrap_or("the front matter")),
            fix: "Close every quote and bracket, indent with spaces, and quote text that holds `: `.".into(),
            blocks,
        });
        if !blocks {
            self.fields.push(Field {
                key: key.into(),
                line,
                node: Node { line, value: Value::Text { text, plain: false } },
            });
        }
    }
}
