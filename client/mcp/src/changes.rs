//! Showing a run's changes, and having the person decide on them.

use std::io::Cursor;

use blitz::{ApplyRequest, AskRequest, Change, Preview, UndoRequest, spelled};
use rmcp::model::CallToolResult;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::call::{Call, Outcome, Stop};
use crate::fit;

const PREVIEW_BYTES: usize = 6000;
const MAX_PLAIN: usize = 50;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    run_id: String,
    /// A page's `next_offset`.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    run_id: String,
    /// Only these files and folders, relative to the workspace.
    #[serde(default)]
    paths: Vec<String>,
    /// Apply the changes of a run that failed, and those that depend on a path which is left out.
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    run_id: String,
}

pub async fn diff(call: &Call<'_>, Diff { run_id, offset }: Diff) -> Outcome {
    let mut page = fit::page(Cursor::new(call.server.client.diff(&run_id, false).await?), offset)?;
    if offset == 0 {
        page["changes"] = json!(call.server.client.changes(&run_id).await?);
    }
    Ok(CallToolResult::structured(fit::shorten_lists(page)))
}

pub async fn apply(call: &Call<'_>, Apply { run_id, paths, force }: Apply) -> Outcome {
    let client = &call.server.client;
    let request = ApplyRequest { paths: paths.into_iter().map(Into::into).collect(), cwd: None, force };
    let preview = client.preview_apply(&run_id, &request).await?;
    let mut details = Vec::from_iter(request.paths.iter().map(|path| ("only", path.to_string())));
    if force && let Err(error) = client.preview_apply(&run_id, &ApplyRequest { force: false, ..request.clone() }).await
    {
        details.push(("forced past", error.message));
    }
    confirm(call, preview, "apply", details).await?;
    Ok(CallToolResult::structured(fit::shorten_lists(client.apply(&run_id, &request).await?)))
}

pub async fn undo(call: &Call<'_>, Undo { run_id }: Undo) -> Outcome {
    let (client, request) = (&call.server.client, UndoRequest { run: Some(run_id), cwd: None });
    confirm(call, client.preview_undo(&request).await?, "undo", Vec::new()).await?;
    Ok(CallToolResult::structured(fit::shorten_lists(client.undo(&request).await?)))
}

/// The question names every flagged change and every change of mode, however many others there are.
async fn confirm(call: &Call<'_>, preview: Preview, verb: &str, more: Vec<(&str, String)>) -> Outcome<()> {
    let Preview { run_id, workspace, changes, patch, patch_truncated } = preview;
    let (notable, plain): (Vec<&Change>, Vec<_>) =
        changes.iter().partition(|change| change.flag.is_some() || change.old_mode.is_some());
    let row = |change: &&Change| (spelled(&change.kind), change.to_string());
    let rest = plain.len().checked_sub(MAX_PLAIN + 1).map(|rest| ("and", format!("{} more", rest + 1)));
    let about = [("workspace", workspace.to_string()), ("whole patch", format!("blitz diff {run_id}"))];
    let others = rest.into_iter().chain(more).chain(about).map(|(label, value)| (label.into(), value));
    let details = notable.iter().chain(plain.iter().take(MAX_PLAIN)).map(row).chain(others).collect();
    let text = format!("the agent would {verb} the changes of run {run_id}");
    match call.confirm(AskRequest { kind: verb.into(), text, details }).await {
        Err(Stop::Ask(mut question)) => {
            let ending = if patch_truncated { "\n[… the patch continues …]" } else { "" };
            question.preview = fit::brief(&patch, PREVIEW_BYTES) + ending;
            Err(Stop::Ask(question))
        }
        outcome => outcome,
    }
}
