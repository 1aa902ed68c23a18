//! Skills as they are listed, shown, reviewed and trusted.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Context, OsText};

/// The body of the routes that show, trust and make skills. Each uses the fields that it needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SkillRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// A name, a folder, or `NAME@VERSION`.
    pub skill: Option<OsText>,
    /// Leaves out the skills that are not offered to this agent.
    pub agent: Option<String>,
    /// Whether a model makes the request, to which a skill with `disable-model-invocation` is not offered. The default
    /// is true if `agent` is given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub for_model: Option<bool>,
    /// The file to read, within the skill.
    pub file: Option<String>,
    /// The content hashes that the user was shown. Nothing else is trusted.
    pub reviewed: Option<Vec<String>>,
    /// The skill to make.
    #[serde(deserialize_with = "crate::object::optional")]
    pub new: Option<NewSkill>,
    /// The requirements to add.
    pub packages: Vec<String>,
    /// Whether those are npm's. They are anyway for a skill with only JavaScript and TypeScript.
    pub npm: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSkill {
    /// A copy keeps its name by default.
    pub name: Option<String>,
    /// Of the template's script.
    pub language: Option<String>,
    /// Puts it in `$BLITZ_HOME/skills` instead of the workspace's `.agents/skills`.
    pub user: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SkillView {
    pub name: String,
    pub description: String,
    pub path: String,
    /// `user`, `project`, `folder` or `version`.
    pub source: String,
    /// The registry or repository that it was installed from, and its version or commit there.
    pub installed: Option<(String, String)>,
    /// `simple`, or any of `references`, `scripts` and `combines`.
    pub kinds: Vec<String>,
    pub content_hash: String,
    pub tier: u8,
    /// Whether its scripts run without a review.
    pub trusted: bool,
    /// The path of the skill that its name stands for, if that is another.
    pub shadowed_by: Option<String>,
    pub scripts: Vec<ScriptView>,
    pub findings: Vec<Finding>,
    /// The rest, which lists leave out: `instructions`, `references`, `resources`, `skills`, `agents`,
    /// `tool_requirements`, `input_schema`, `decisions`, and the fields that only describe.
    #[serde(flatten)]
    pub more: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ScriptView {
    pub name: String,
    pub description: String,
    pub language: String,
    /// Its path within the skill, its URI, or `inline`.
    pub source: String,
    pub allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What a run of it gets, as labels and values. Lists leave it out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub decisions: Vec<(String, String)>,
}

/// Something that `skills check` or `doctor` reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub skill: String,
    /// An error keeps a script from running. Anything else is a warning.
    pub error: bool,
    pub message: String,
    pub hint: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Review {
    pub skill: SkillView,
    /// The name and text of each script. A remote one has none.
    pub code: Vec<(String, String)>,
    /// A patch from the content that was last trusted in this folder, if there was any.
    pub diff: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Trusted {
    pub name: String,
    pub content_hash: String,
    pub trusted: bool,
}
