//! Eval cases, and the playbooks that have them: what to run, on which files, and what must come of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::registry::entry_path;
use crate::skill::{Folder, find_file};
use crate::{Reason, Refusal, toml_file};

pub const EVALS_FILE: &str = "evals.toml";
const MANUAL: &str = "The manual's Versions page lists the keys";
const MAX_CASES: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Case {
    pub name: String,
    pub script: Option<String>,
    pub args: Vec<String>,
    pub stdin: Option<Content>,
    /// JSON text, as for `--input`.
    pub input: Option<String>,
    /// The workspace that it starts with.
    pub files: BTreeMap<String, Content>,
    pub expect: Expectations,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "write text, or { from = \"a file of the skill\" }")]
pub enum Content {
    Text(String),
    File { from: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "write text, { contains = \"text\" } or { from = \"a file of the skill\" }"
)]
pub enum Expected {
    Exactly(Content),
    Part { contains: String },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expectations {
    pub exit_code: u8,
    pub stdout: Option<Expected>,
    pub stderr: Option<Expected>,
    /// Files in the output folder.
    pub output: BTreeMap<String, Expected>,
    /// Files in the workspace, with the run's changes.
    pub files: BTreeMap<String, Expected>,
}

impl Content {
    pub fn bytes(&self, skill: &impl Folder) -> Result<Vec<u8>, String> {
        match self {
            Self::Text(text) => Ok(text.clone().into()),
            Self::File { from } => skill.read(from.trim_start_matches("./")),
        }
    }
}

impl Expected {
    pub fn check(&self, actual: &[u8], skill: &impl Folder) -> Result<(), String> {
        let start = |bytes: &[u8]| format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(200)]));
        match self {
            Self::Part { contains } if String::from_utf8_lossy(actual).contains(contains) => Ok(()),
            Self::Part { contains } => Err(format!("lacks {contains:?}, and begins {}", start(actual))),
            Self::Exactly(content) => {
                let expected = content.bytes(skill).map_err(|problem| format!("cannot be compared: {problem}"))?;
                let same = actual.iter().zip(&expected).take_while(|(a, b)| a == b).count();
                let line = actual[..same]
                    .iter()
                    .rposition(|byte| *byte == b'\n')
                    .map_or(0, |at| at + 1)
                    .max(same.saturating_sub(100));
                let problem =
                    || format!("has {} where {} is expected", start(&actual[line..]), start(&expected[line..]));
                (actual == expected).then_some(()).ok_or_else(problem)
            }
        }
    }
}

/// The cases in a skill's `evals.toml`, if it has one.
pub fn of_skill(skill: &impl Folder) -> Result<Vec<Case>, Refusal> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        case: Vec<Case>,
    }
    let Some(name) = find_file(skill.manifest(), EVALS_FILE) else { return Ok(Vec::new()) };
    let bytes = skill.read(name).map_err(|problem| Reason::InvalidSkill.refuse(problem, "Correct that file."))?;
    checked(toml_file::parse::<File>(&bytes, name, Reason::InvalidSkill, MANUAL)?.case, name, Reason::InvalidSkill)
}

/// Gives each a name.
fn checked(mut cases: Vec<Case>, file: &str, reason: Reason) -> Result<Vec<Case>, Refusal> {
    if cases.len() > MAX_CASES {
        return Err(
            reason.refuse(format!("{file} has more than {MAX_CASES} cases"), "Let one script check many inputs.")
        );
    }
    for (number, case) in (1..).zip(&mut cases) {
        if case.name.is_empty() {
            case.name = format!("case {number}");
        }
        let mut paths = case.files.keys().chain(case.expect.files.keys()).chain(case.expect.output.keys());
        if let Some(path) = paths.find(|path| !matches!(entry_path(path), Ok(Some(_)))) {
            let hint = "Give a relative path, without `..`, `.git` or `.blitz`.";
            return Err(reason.refuse(format!("{file}, {}: `{path}` cannot name a file", case.name), hint));
        }
    }
    Ok(cases)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Playbook {
    /// This alone is neither verified nor frozen.
    #[serde(skip_serializing)]
    pub description: String,
    pub trigger: String,
    pub context: String,
    /// Each is `SKILL`, `SKILL/SCRIPT` or `SKILL@VERSION/SCRIPT`.
    pub scripts: Vec<String>,
    #[serde(rename = "case")]
    pub cases: Vec<Case>,
}

impl Playbook {
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self, Refusal> {
        let mut playbook: Self = toml_file::parse(bytes, name, Reason::InvalidInput, MANUAL)?;
        playbook.cases = checked(playbook.cases, name, Reason::InvalidInput)?;
        let parts = [
            ("`trigger`", playbook.trigger.trim().is_empty()),
            ("`scripts`", playbook.scripts.is_empty()),
            ("[[case]]", playbook.cases.is_empty()),
        ];
        match parts.iter().find(|(_, is_missing)| *is_missing) {
            Some((part, _)) => {
                Err(Reason::InvalidInput.refuse(format!("{name} has no {part}"), format!("Add it. {MANUAL}.")))
            }
            None => Ok(playbook),
        }
    }
}
