//! The Agent Skills fields, and those of `castor.skills.v1.SkillDefinition`.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json};

use super::fields::{self, Fields, Read, boolean, names, seconds, text, tier};
use super::yaml::{Field, Node, Value};
use super::{InputSchema, MAX_PROBLEMS, Problem, Script, front_matter, scripts};
use crate::Tier;

/// Fields that are only shown.
const DESCRIPTIVE: [&str; 15] = [
    "license",
    "author",
    "authors",
    "version",
    "compatibility",
    "metadata",
    "references",
    "examples",
    "path",
    "category",
    "tags",
    "trigger_phrases",
    "skill_id",
    "uri",
    "source_uri",
];
/// Keys that agent hosts define and act on themselves.
const HOST_KEYS: [&str; 15] = [
    "agent",
    "always_apply",
    "argument_hint",
    "arguments",
    "background",
    "context",
    "disallowed_tools",
    "effort",
    "globs",
    "hooks",
    "model",
    "paths",
    "shell",
    "user_invocable",
    "when_to_use",
];
/// The limit on the name of a skill or a tool, which is repeated for each script or scope.
const MAX_NAME_BYTES: usize = 256;
const DISABLE_MODEL_INVOCATION: &str = "disable-model-invocation";
const GUARDED: [&str; 7] = [
    "execution_hints",
    "compiled_reference",
    "scripts",
    "tool_requirements",
    "allowed_tools",
    "agents",
    DISABLE_MODEL_INVOCATION,
];
/// Keys that would be ignored at the top, each with its place. With these, the skill would have more freedom than meant.
const MISPLACED_LIMITS: [(&str, &str); 6] = [
    ("hitl_tier", "`execution_hints`"),
    ("requires_human_approval", "`execution_hints`"),
    ("writes_workspace", "`execution_hints`"),
    ("json_schema", "`compiled_reference`"),
    ("strict_schema", "`compiled_reference`"),
    ("allowed_properties", "`compiled_reference`"),
];
/// Public skills have some of these, for other tools.
const MISPLACED: [(&str, &str); 6] = [
    ("timeout_seconds", "`execution_hints`"),
    ("environment_variables", "`execution_hints`"),
    ("network", "`execution_hints.custom_hints`"),
    ("dependencies", "an item of `scripts`"),
    ("requires_python", "an item of `scripts`"),
    ("entry_point", "an item of `scripts`"),
];

#[derive(Debug, Default)]
pub struct Definition {
    pub name: String,
    pub description: String,
    pub instructions: String,
    /// The fields that only describe, under their proto names.
    pub details: Map<String, Json>,
    pub tools: Vec<Tool>,
    pub hints: Hints,
    pub input: Option<InputSchema>,
    pub resources: Vec<Resource>,
    /// The skills that this one combines.
    pub skills: Vec<String>,
    pub agents: Vec<String>,
    /// Whether only a person may invoke the skill.
    pub disables_model_invocation: bool,
    pub problems: Vec<Problem>,
    /// The estimated memory of the parsed front matter.
    pub(super) tree_bytes: usize,
    pub(super) declared: Vec<Script>,
    /// With its line.
    pub(super) compiled_hash: Option<(usize, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct Hints {
    /// The strictest that any field declares.
    pub tier: Option<Tier>,
    pub allow_bypass: bool,
    pub variables: Vec<String>,
    pub timeout_seconds: Option<u32>,
    pub network: bool,
    pub writes_workspace: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    pub scopes: Vec<String>,
    pub description: String,
}

/// A `ResourceRequirement`, with its fields as they were written.
#[derive(Clone, Debug)]
pub struct Resource(pub Json);

impl Tool {
    /// "Name", and "Name:scope" for each scope.
    pub fn labels(&self) -> impl Iterator<Item = String> {
        [self.name.clone()].into_iter().chain(self.scopes.iter().map(|scope| format!("{}:{scope}", self.name)))
    }

    /// From `Read` or `Bash(git:*, gh:*)`.
    fn from_allowed(written: &str) -> Self {
        let (name, scopes) = written.split_once('(').unwrap_or((written, ""));
        let scopes = scopes.trim_end_matches(')').split(',').map(str::trim).filter(|scope| !scope.is_empty());
        Self { name: name.trim().into(), scopes: scopes.map(String::from).collect(), description: String::new() }
    }
}

impl Definition {
    /// `file` is the content of `SKILL.md`, or why it could not be read.
    pub fn parse(folder_name: &str, file: Result<&[u8], &str>) -> Self {
        let unreadable =
            |line, message: &str, fix: &str| Problem { line, message: message.into(), fix: fix.into(), blocks: true };
        let text = file
            .map_err(|cause| unreadable(1, cause, "Make it a regular file within the skill's folder."))
            .and_then(|bytes| {
                str::from_utf8(bytes).map(super::with_plain_lines).map_err(|error| {
                    let line = 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
                    unreadable(line, "this is not UTF-8 text", "Save the file as UTF-8.")
                })
            });
        let document = text
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|text| front_matter::read(text, &[&GUARDED[..], &MISPLACED_LIMITS.map(|(key, _)| key)].concat()));
        let mut definition = Self { name: folder_name.into(), ..Self::default() };
        match document {
            Ok(mut document) => {
                definition.instructions = document.body.trim().into();
                definition.read(document.fields, &mut document.problems);
                definition.tree_bytes = document.budget.tree_bytes;
                document.problems.sort_by_key(|problem| !problem.blocks);
                let truncate = |problem: &Problem| Problem {
                    message: format!("{:.500}", problem.message),
                    fix: format!("{:.500}", problem.fix),
                    ..*problem
                };
                definition.problems = document.problems.iter().take(MAX_PROBLEMS).map(truncate).collect();
                definition.problems.sort_by_key(|problem| problem.line);
            }
            Err(problem) => definition.problems.push(problem),
        }
        // Where the key is present and the front matter is unreliable, the stricter value applies.
        definition.disables_model_invocation |= definition.problems.iter().any(|problem| problem.blocks)
            && front_matter::mentions(&String::from_utf8_lossy(file.unwrap_or_default()), &[DISABLE_MODEL_INVOCATION]);
        definition
    }

    fn read(&mut self, top: Vec<Field>, problems: &mut Vec<Problem>) {
        let mut top = Fields::new(top, problems);
        let name = top.optional("name", |node| Ok((node.line, text(node)?)));
        top.problems.extend(self.take_name(name));
        self.description = top.optional("description", text).unwrap_or_default().trim().into();
        if self.description.is_empty() {
            top.problems.push(warning(1, "there is no `description`", "Say what the skill does, and when to use it."));
        }
        if let Some(instructions) = top.optional("instructions", text) {
            self.instructions = [instructions.trim(), &self.instructions].join("\n\n").trim().into();
        }
        for key in DESCRIPTIVE {
            self.details.extend(top.optional(key, described).map(|value| (key.into(), value)));
        }
        self.skills = top.optional("skills", names).unwrap_or_default();
        self.agents = top.guarded("agents", names).unwrap_or_default();
        self.disables_model_invocation = top.guarded(DISABLE_MODEL_INVOCATION, boolean).unwrap_or_default();
        top.ignore_keys(&HOST_KEYS);
        let resources = top.optional("resources", fields::list).unwrap_or_default();
        self.resources = resources.iter().map(|node| Resource(node.to_json())).collect();

        self.tools =
            top.guarded("allowed_tools", names).unwrap_or_default().iter().map(|t| Tool::from_allowed(t)).collect();
        for tool in top.guarded("tool_requirements", maps).unwrap_or_default() {
            self.tools.extend(read_tool(tool, top.problems));
        }
        if self.tools.iter().any(|tool| tool.name.len() > MAX_NAME_BYTES && !tool.scopes.is_empty()) {
            let message = format!("the name of a tool has over {MAX_NAME_BYTES} bytes");
            top.problems.push(Problem { blocks: true, ..warning(1, &message, "Shorten it.") });
        }
        if let Some((json, hints)) = top.guarded("execution_hints", |node| Ok((node.to_json(), fields::map(node)?))) {
            self.details.insert("execution_hints".into(), json);
            self.hints = read_hints(Fields::new(hints, top.problems));
        }
        if let Some((json, compiled)) =
            top.guarded("compiled_reference", |node| Ok((node.to_json(), fields::map(node)?)))
        {
            self.details.insert("compiled_reference".into(), json);
            self.read_compiled(Fields::new(compiled, top.problems));
        }
        for (line, script) in top.guarded("scripts", scripts::entries).unwrap_or_default() {
            self.declared.extend(scripts::read(line, Fields::new(script, top.problems)));
        }
        let moved = |place: &str| Read::<()>::Err(format!("move it under {place}"));
        MISPLACED_LIMITS.into_iter().for_each(|(key, place)| _ = top.guarded(key, |_| moved(place)));
        MISPLACED.into_iter().for_each(|(key, place)| _ = top.optional(key, |_| moved(place)));
        top.finish();
    }

    fn take_name(&mut self, written: Option<(usize, String)>) -> Option<Problem> {
        let Some((line, name)) = written.filter(|(_, name)| !name.trim().is_empty()) else {
            return Some(warning(
                1,
                "there is no `name`, so the folder's is used",
                "Add `name:` with the folder's name.",
            ));
        };
        if name.len() > MAX_NAME_BYTES {
            let message = format!("the name has over {MAX_NAME_BYTES} bytes, so the directory's is used");
            return Some(warning(line, &message, "Shorten it."));
        }
        let folder = std::mem::replace(&mut self.name, name.trim().into());
        if !is_usual_name(&self.name) {
            return Some(warning(line, "the name is unusual", "Use up to 64 lower-case letters, digits and hyphens."));
        }
        (self.name != folder).then(|| warning(line, "the name differs from the folder's", "Rename one of them."))
    }

    fn read_compiled(&mut self, mut compiled: Fields<'_>) {
        for key in ["skill_id", "name", "description", "estimated_tokens"] {
            compiled.optional(key, text);
        }
        let hash = compiled.guarded("sha256_hash", |node| Ok((node.line, text(node)?)));
        self.compiled_hash = hash.filter(|(_, hash)| !hash.is_empty());
        self.hints.tier = self.hints.tier.max(compiled.guarded("hitl_tier", tier).flatten());
        let strict = compiled.guarded("strict_schema", boolean).unwrap_or_default();
        let extra = compiled.guarded("allowed_properties", names).unwrap_or_default();
        self.input = compiled.guarded("json_schema", |node| {
            let schema = match &node.value {
                Value::Text { text, .. } if text.trim().is_empty() => Json::Bool(true),
                Value::Text { text, .. } => InputSchema::parse_json(text)?,
                _ => node.to_json(),
            };
            InputSchema::new(schema, strict, &extra)
        });
        compiled.finish();
    }
}

/// As the Agent Skills format asks. Other names load too.
pub fn is_usual_name(name: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit());
    name.len() <= 64 && name.split('-').all(is_word)
}

fn warning(line: usize, message: &str, fix: &str) -> Problem {
    Problem { line, message: message.into(), fix: fix.into(), blocks: false }
}

/// The proto's scalars here are all text, so `version: 2` is "2".
fn described(node: Node) -> Read<Json> {
    Ok(match node.value {
        Value::Text { text, .. } => text.into(),
        _ => node.to_json(),
    })
}

fn maps(node: Node) -> Read<Vec<(usize, Vec<Field>)>> {
    fields::list(node)?.into_iter().map(|item| Ok((item.line, fields::map(item)?))).collect()
}

fn read_tool((line, tool): (usize, Vec<Field>), problems: &mut Vec<Problem>) -> Option<Tool> {
    let mut tool = Fields::new(tool, problems);
    let name = tool.guarded("name", text);
    let scopes = tool.guarded("scopes", fields::texts).unwrap_or_default();
    let description = tool.optional("description", text).unwrap_or_default();
    if name.is_none() {
        tool.problems.push(Problem { blocks: true, ..warning(line, "a tool has no `name`", "Name the tool.") });
    }
    tool.finish();
    Some(Tool { name: name?, scopes, description })
}

fn read_hints(mut hints: Fields<'_>) -> Hints {
    hints.optional("preferred_model", text);
    let must_ask = hints.guarded("requires_human_approval", boolean).unwrap_or_default();
    let custom = |node| -> Read<BTreeMap<_, _>> {
        Ok(fields::map(node)?.into_iter().map(|f| (f.key.to_lowercase(), f.node)).collect())
    };
    let network =
        |node| custom(node)?.remove("network").map(boolean).transpose().map_err(|fix| format!("{fix} for `network`"));
    let read = Hints {
        tier: hints.guarded("hitl_tier", tier).flatten().max(must_ask.then_some(Tier::MandatoryApproval)),
        allow_bypass: hints.guarded("allow_hitl_bypass", boolean).unwrap_or_default(),
        variables: hints.guarded("environment_variables", names).unwrap_or_default(),
        timeout_seconds: hints.guarded("timeout_seconds", seconds).flatten(),
        network: hints.guarded("custom_hints", network).flatten().unwrap_or_default(),
        writes_workspace: hints.guarded("writes_workspace", boolean),
    };
    hints.finish();
    read
}
