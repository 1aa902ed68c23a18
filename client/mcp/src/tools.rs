//! The tools, by name.

use blitz::{Code, SkillView};
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::call::{Call, Outcome};
use crate::{changes, runs, skills, versions};

/// How many skills the description of `activate_skill` names.
const MAX_NAMED: usize = 100;

#[derive(PartialEq)]
enum Effect {
    Reads,
    /// It only adds: a held run, a version.
    Adds,
    Alters,
}

macro_rules! tools {
    ($($name:literal, $effect:ident, $work:path, $arguments:ty, $description:literal;)*) => {
        pub const NAMES: &[&str] = &[$($name),*];

        fn all() -> Vec<Tool> {
            vec![$(describe::<$arguments>($name, $description, Effect::$effect)),*]
        }

        pub async fn call(call: &Call<'_>, name: &str, arguments: JsonObject) -> Outcome {
            match name {
                $($name => $work(call, parse::<$arguments>(arguments)?).await,)*
                _ => Err(Code::NotFound.error(format!("there is no tool `{name}`"), "List the tools.").into()),
            }
        }
    };
}

tools! {
    "list_or_search_skills", Reads, skills::search, skills::Search,
        "Lists the skills with what each is for, or those that fit a query.";
    "activate_skill", Reads, skills::activate, skills::Activate,
        "Gives a skill's instructions, those of the skills that it combines, its resources, and its scripts with \
         whether each may run. Call it before using a skill.";
    "read_skill_file", Reads, skills::read, skills::Read,
        "Reads a file or a resource of a skill: text a page at a time, an image as an image.";
    "run_skill_script", Adds, runs::script, runs::Script,
        "Runs a skill's script in a fresh sandbox, in a copy of the workspace. Gives what it printed, its output \
         files, and the changes that it would make.";
    "run_command", Adds, runs::command, runs::Command,
        "Runs a bash command in the same kind of sandbox. With `skill`, that skill's files are in $SKILL_DIR and its \
         packages can be imported. Files written to $SKILL_OUTPUT are delivered.";
    "read_run_output", Reads, runs::read_printed, runs::Printed,
        "Reads a page of what a run printed, such as the part that its result left out.";
    "read_output_file", Reads, runs::read_file, runs::OutputFile,
        "Reads one of a run's output files: text a page at a time, an image as an image.";
    "show_diff", Reads, changes::diff, changes::Diff,
        "Shows a run's changes as a patch, a page at a time.";
    "apply_changes", Alters, changes::apply, changes::Apply,
        "Writes a run's changes to the workspace, all or none, if the person agrees.";
    "undo_changes", Alters, changes::undo, changes::Undo,
        "Takes back a run's applied changes, if the person agrees.";
    "list_skill_versions", Reads, versions::list, versions::List,
        "Lists the workspace's frozen versions of one skill or of all, the newest first.";
    "cut_skill_version", Adds, versions::cut, versions::Cut,
        "Freezes a skill and the versions of its packages. Unchanged content gives the version that has it.";
    "promote_skill_version", Adds, versions::promote, versions::One,
        "Runs a version's eval cases, and makes it ELIGIBLE if they pass.";
    "retire_skill_version", Alters, versions::retire, versions::One,
        "Withdraws a version for good. It then runs through no release either.";
    "convert_playbook_to_skill", Adds, versions::convert, versions::Convert,
        "Freezes a promoted playbook as a version of the skill playbook-ID.";
    "create_agent_release", Adds, versions::release, versions::Release,
        "Pins versions of skills under a name, which never comes to mean others.";
}

pub fn list(skills: &[SkillView]) -> Vec<Tool> {
    let mut tools = all();
    // A description has the standing of an instruction, so it takes no more of a skill's text than a plain name.
    let is_plain = |name: &&str| name.len() <= 64 && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    let names = Vec::from_iter(skills.iter().map(|skill| skill.name.as_str()).filter(is_plain).take(MAX_NAMED));
    for tool in tools.iter_mut().filter(|tool| tool.name == "activate_skill" && !names.is_empty()) {
        let more = if names.len() < skills.len() { ", and more" } else { "" };
        tool.description =
            tool.description.take().map(|own| format!("{own} Skills: {}{more}.", names.join(", ")).into());
    }
    tools
}

fn describe<T: JsonSchema>(name: &'static str, description: &'static str, effect: Effect) -> Tool {
    let generator = schemars::generate::SchemaSettings::draft2020_12().with(|all| all.inline_subschemas = true);
    let mut schema = std::mem::take(generator.into_generator().into_root_schema_for::<T>().ensure_object());
    schema.retain(|key, _| !["$schema", "title", "description"].contains(&key.as_str()));
    // Several models' APIs take neither a list of types nor these keywords.
    let fields =
        schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(|all| all.values_mut());
    for field in fields.filter_map(Value::as_object_mut) {
        field.retain(|key, _| key != "default" && key != "format");
        field.get_mut("type").into_iter().filter(|kind| kind.is_array()).for_each(|kind| *kind = kind[0].take());
    }
    let hints = ToolAnnotations::new().read_only(effect == Effect::Reads).destructive(effect == Effect::Alters);
    Tool::new(name, description, schema).annotate(hints.open_world(name.starts_with("run_")))
}

/// Models write `null` for what they mean to leave out.
fn parse<T: DeserializeOwned>(mut arguments: JsonObject) -> blitz::Result<T> {
    arguments.retain(|_, value| !value.is_null());
    // A folder could be anywhere, and its files would then be read with nobody asked.
    let is_path = |text: &str| text.contains('/') || text == "..";
    if ["skill", "name"].iter().filter_map(|key| arguments.get(*key)?.as_str()).any(is_path) {
        return Err(Code::InvalidInput
            .error("a name is wanted, and not a path", "Put the skill in skills/ or .agents/skills/."));
    }
    serde_json::from_value(arguments.into()).map_err(|error| {
        Code::InvalidInput.error(format!("the arguments do not fit: {error}"), "See the tool's schema.")
    })
}
