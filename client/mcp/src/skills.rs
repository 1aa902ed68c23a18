//! Finding, activating and reading skills, and skills as prompts.

use std::fmt::Write;
use std::io::Cursor;

use blitz::{Code, Result, SkillRequest, SkillView};
use rmcp::model::*;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Server;
use crate::call::{Call, Outcome};
use crate::fit::{self, brief, middle_cut};

const PAGE_SKILLS: usize = 40;
/// For the instructions and resources of one activation together.
const ACTIVATION_BYTES: usize = 80_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Search {
    /// Words to look for in names and descriptions. Leave it out for all.
    #[serde(default)]
    query: String,
    /// A result's `next_offset`.
    #[serde(default)]
    offset: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Activate {
    /// A name, or NAME@VERSION.
    #[serde(alias = "name")]
    skill: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    skill: String,
    /// A path within the skill, or a resource's id.
    #[serde(alias = "file")]
    path: String,
    /// A page's `next_offset`.
    #[serde(default)]
    offset: u64,
}

pub async fn offered(server: &Server, for_model: bool) -> Result<Vec<SkillView>> {
    let mut all = server.client.list_skills(&server.build_request(None, for_model)).await?;
    all.retain(|skill| skill.shadowed_by.is_none());
    Ok(all)
}

pub async fn search(call: &Call<'_>, Search { query, offset }: Search) -> Outcome {
    let query = query.to_lowercase();
    let words = Vec::from_iter(query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()));
    let all = offered(call.server, true).await?;
    let texts =
        Vec::from_iter(all.iter().map(|skill| [&skill.name, &skill.description].map(|text| text.to_lowercase())));
    let mut scores = vec![0.0; all.len()];
    for word in &words {
        let weights = Vec::from_iter(
            texts.iter().map(|[name, about]| 2 * u8::from(name.contains(word)) + u8::from(about.contains(word))),
        );
        // A word that many skills have says little about any.
        let holders = weights.iter().filter(|weight| **weight > 0).count().max(1) as f64;
        scores.iter_mut().zip(weights).for_each(|(score, weight)| *score += f64::from(weight) / holders.sqrt());
    }
    let mut found = Vec::from_iter(scores.into_iter().zip(&all).filter(|(score, _)| words.is_empty() || *score > 0.0));
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    let row = |(_, skill): &(f64, &SkillView)| json!({"name": skill.name, "description": brief(&skill.description, 1100), "scripts": skill.scripts.len()});
    let skills = Vec::from_iter(found.iter().skip(offset).take(PAGE_SKILLS).map(row));
    let next = Some(offset.saturating_add(PAGE_SKILLS)).filter(|next| *next < found.len());
    Ok(CallToolResult::structured(json!({"skills": skills, "total": found.len(), "next_offset": next})))
}

pub async fn activate(call: &Call<'_>, Activate { skill }: Activate) -> Outcome {
    let activation = activation(call.server, &skill, true).await?;
    let mut result = CallToolResult::success(vec![ContentBlock::text(as_markdown(&activation))]);
    result.structured_content = Some(activation);
    Ok(result)
}

pub async fn read(call: &Call<'_>, Read { skill, path, offset }: Read) -> Outcome {
    let request = call.server.build_request(Some(&skill), !call.server.is_invoked_by_person(&skill));
    let content = call.server.client.read_skill(&SkillRequest { file: Some(path), ..request }).await?;
    Ok(fit::file(Cursor::new(content.0.as_encoded_bytes()), offset)?)
}

pub async fn prompts(server: &Server) -> Result<Vec<Prompt>> {
    let task = PromptArgument::new("task").with_description("What to do with it").with_required(false);
    let prompt =
        |skill: SkillView| Prompt::new(skill.name, Some(brief(&skill.description, 1100)), Some(vec![task.clone()]));
    let mut all = offered(server, false).await?;
    all.dedup_by(|a, b| a.name == b.name);
    Ok(all.into_iter().map(prompt).collect())
}

pub async fn prompt(server: &Server, request: GetPromptRequestParams) -> Result<GetPromptResult> {
    let activation = activation(server, &request.name, false).await?;
    let task = request.arguments.as_ref().and_then(|all| all.get("task")?.as_str()).filter(|task| !task.is_empty());
    let texts = [as_markdown(&activation)].into_iter().chain(task.map(String::from));
    let messages = texts.map(|text| PromptMessage::new_text(Role::User, text)).collect();
    Ok(GetPromptResult::new(messages).with_description(text(&activation["description"])))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A resource's fields are as they were written in YAML.
fn is_true(value: &Value) -> bool {
    *value == true || ["true", "yes", "on"].iter().any(|word| text(value).eq_ignore_ascii_case(word))
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

async fn activation(server: &Server, name: &str, for_model: bool) -> Result<Value> {
    let mut room = ACTIVATION_BYTES;
    let view = server.client.show_skill(&server.build_request(Some(name), for_model)).await?;
    let (mut own, mut combined) = (describe(server, name, &view, for_model, &mut room).await, Vec::new());
    for name in view.more.get("activates").map_or(&[][..], items).iter().map(text) {
        match server.client.show_skill(&server.build_request(Some(name), for_model)).await {
            Err(error) if error.code == Code::PolicyDenied => {}
            other => combined.push(describe(server, name, &other?, for_model, &mut room).await),
        }
    }
    own["combined_skills"] = combined.into();
    Ok(own)
}

/// Long text takes what is left of `room`, and says where the rest is.
async fn describe(server: &Server, name: &str, view: &SkillView, for_model: bool, room: &mut usize) -> Value {
    if !for_model && view.more.get("disable_model_invocation").is_some_and(is_true) {
        server.invoked_skills.lock().insert(name.into());
    }
    let field = |key: &str| view.more.get(key).unwrap_or_default();
    let mut fitted = |text: &str, path: &str| {
        let cut = middle_cut(text, (*room).max(1000), |_| format!("; read_skill_file has all of it as `{path}`"));
        *room = room.saturating_sub(cut.len());
        cut
    };
    let instructions = fitted(text(field("instructions")), "SKILL.md");
    let mut resources = Vec::new();
    for declared in items(field("resources")).iter().take(fit::MAX_LISTED) {
        let id = declared["id"].as_str().unwrap_or(text(&declared["name"]));
        let mut resource =
            json!({"id": id, "name": declared["name"], "description": brief(text(&declared["description"]), 500)});
        if ["auto_inject_context", "autoInjectContext"].iter().any(|key| is_true(&declared[key])) {
            let request = SkillRequest { file: Some(id.into()), ..server.build_request(Some(name), for_model) };
            let content = server.client.read_skill(&request).await.ok();
            resource["content"] = json!(content.map(|content| fitted(&content.to_string(), id)));
        }
        resources.push(resource);
    }
    let script = |script: &blitz::ScriptView| {
        let blitz::ScriptView { name, language, source, allowed, reason, .. } = script;
        let description = brief(&script.description, 300);
        json!({"name": name, "description": description, "language": language, "source": source, "allowed": allowed, "reason": reason})
    };
    let problems = view.findings.iter().filter(|finding| finding.error).map(|finding| brief(&finding.message, 500));
    fit::shorten_lists(json!({
        "name": name,
        "description": brief(&view.description, 1100),
        "instructions": instructions,
        "scripts": Vec::from_iter(view.scripts.iter().map(script)),
        "asks_the_person": !view.scripts.is_empty() && (!view.trusted || view.tier == 3),
        "input_schema": field("input_schema"),
        "reference_files": field("reference_files"),
        "resources": resources,
        "problems": Vec::from_iter(problems),
    }))
}

fn as_markdown(activation: &Value) -> String {
    let mut page = String::new();
    for skill in [activation].into_iter().chain(items(&activation["combined_skills"])) {
        let _ = writeln!(page, "# Skill: {}\n\n{}\n", text(&skill["name"]), text(&skill["instructions"]).trim());
        let mut section = |title: &str, key: &str, line: fn(&Value) -> String| {
            let lines = String::from_iter(items(&skill[key]).iter().map(|item| format!("- {}\n", line(item).trim())));
            page.extend((!lines.is_empty()).then(|| format!("## {title}\n\n{lines}\n")));
        };
        section("Scripts, for run_skill_script", "scripts", |script| {
            let verdict = script["reason"].as_str().map_or("may run".into(), |reason| format!("may not run: {reason}"));
            format!(
                "{} ({}) {verdict}. {}",
                text(&script["name"]),
                text(&script["source"]),
                text(&script["description"])
            )
        });
        section("Reference files, for read_skill_file", "reference_files", |path| text(path).into());
        section("Resources, for read_skill_file", "resources", |resource| {
            format!("{}: {}\n\n{}", text(&resource["id"]), text(&resource["description"]), text(&resource["content"]))
        });
        section("Problems", "problems", |problem| text(problem).into());
        page.extend(
            skill["input_schema"].is_object().then(|| format!("The schema of `input`: {}\n\n", skill["input_schema"])),
        );
    }
    page + "Run any other command of these instructions with run_command and `skill`. The skill's folder is $SKILL_DIR."
}
