//! Versions, playbooks and releases.

use blitz::{AskRequest, Code, Version, VersionRequest};
use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::call::{Call, Outcome};
use crate::fit;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    skill: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cut {
    skill: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct One {
    /// Its id, or NAME@NUMBER.
    version: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Convert {
    /// Its id: the name of its file, without `.toml`.
    playbook: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Release {
    name: String,
    /// One version of each skill, by its id or as NAME@NUMBER.
    #[serde(default)]
    skill_version_ids: Vec<String>,
}

fn about(call: &Call<'_>, name: Option<&str>) -> VersionRequest {
    VersionRequest { context: call.server.context.clone(), name: name.map(Into::into), ..VersionRequest::default() }
}

/// Without its snapshot, and with only the outcome of the last attempt to promote it.
fn summary(version: Version) -> Value {
    let Version { id, name, version, status, origin, head, created, created_at, evidence, signatures, .. } = version;
    let gates = evidence.last().map(|last| json!({"passed": last.passed, "cases": last.cases.len()}));
    json!({
        "id": id, "name": name, "version": version, "status": status, "origin": origin, "head": head,
        "created": created, "created_at": created_at, "gates": gates, "signatures": signatures.len(),
    })
}

/// Fails for a skill that is kept from the model, or from this agent. Any other failure is left to the call itself.
async fn check_offered(call: &Call<'_>, skill: &str) -> blitz::Result<()> {
    let shown = call.server.client.show_skill(&call.server.about(Some(skill))).await;
    shown.err().filter(|error| error.code == Code::PolicyDenied).map_or(Ok(()), Err)
}

async fn check_version_offered(call: &Call<'_>, version: &str) -> blitz::Result<()> {
    let found = call.server.client.versions(&about(call, Some(version))).await.unwrap_or_default();
    if let Some(Version { name, version, .. }) = found.last() {
        check_offered(call, &format!("{name}@{version}")).await?;
    }
    Ok(())
}

/// Puts each question of the request to the person.
async fn asking(call: &Call<'_>, name: &str, send: impl AsyncFn(VersionRequest) -> blitz::Result<Version>) -> Outcome {
    let mut request = about(call, Some(name));
    loop {
        match send(request.clone()).await {
            Err(error) if error.code == Code::NeedsApproval => {
                let details = vec![("for".into(), name.into())];
                call.confirm(AskRequest { kind: "version".into(), text: error.message.clone(), details }).await?;
                request.approved.push(error.message);
            }
            sent => return Ok(CallToolResult::structured(summary(sent?))),
        }
    }
}

pub async fn list(call: &Call<'_>, List { skill }: List) -> Outcome {
    let mut versions = Vec::new();
    let mut all = call.server.client.versions(&about(call, skill.as_deref())).await?;
    all.sort_by(|a, b| b.created_at.cmp(&a.created_at));
    for version in all {
        if check_offered(call, &format!("{}@{}", version.name, version.version)).await.is_ok() {
            versions.push(summary(version));
        }
    }
    Ok(CallToolResult::structured(fit::shorten_lists(json!({"versions": versions}))))
}

pub async fn cut(call: &Call<'_>, Cut { skill }: Cut) -> Outcome {
    check_offered(call, &skill).await?;
    let client = call.server.client.clone();
    asking(call, &skill, async move |request| client.cut(&request).await).await
}

pub async fn promote(call: &Call<'_>, One { version }: One) -> Outcome {
    check_version_offered(call, &version).await?;
    let client = call.server.client.clone();
    asking(call, &version, async move |request| client.promote(&request).await).await
}

pub async fn retire(call: &Call<'_>, One { version }: One) -> Outcome {
    check_version_offered(call, &version).await?;
    Ok(CallToolResult::structured(summary(call.server.client.retire(&about(call, Some(&version))).await?)))
}

pub async fn convert(call: &Call<'_>, Convert { playbook }: Convert) -> Outcome {
    Ok(CallToolResult::structured(summary(call.server.client.convert_playbook(&about(call, Some(&playbook))).await?)))
}

pub async fn release(call: &Call<'_>, Release { name, skill_version_ids: pins }: Release) -> Outcome {
    for pin in &pins {
        check_version_offered(call, pin).await?;
    }
    let release = call.server.client.create_release(&VersionRequest { pins, ..about(call, Some(&name)) }).await?;
    Ok(CallToolResult::structured(fit::shorten_lists(release)))
}
