//! Putting a question to the person, through the host. The model sees neither the question's form nor its answer.

use blitz::visible;
use rmcp::RoleServer;
use rmcp::model::*;
use rmcp::service::RequestContext;
use serde_json::json;

use crate::call::Question;

const ANSWER: &str = "approval";

pub enum Reach {
    None,
    /// Up to the protocol's 2025 revisions, the server sends a request of its own.
    ByRequest,
    /// Since then the call's result asks, and the host repeats the call with the answer.
    ByResult,
}

impl Reach {
    pub fn of(host: &RequestContext<RoleServer>) -> Self {
        let elicits = host.client_capabilities().and_then(|all| all.elicitation).is_some_and(|it| it.supports_form());
        match host.protocol_version() {
            _ if !elicits => Self::None,
            Some(version) if !version.has_initialize() => Self::ByResult,
            _ => Self::ByRequest,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Yes,
    /// Yes, and for this content from now on.
    Trust,
    /// The form was submitted with `approve` set to false.
    No,
    /// The host declined the form, which some hosts do without showing it.
    Declined,
    Undecided,
}

fn form(Question { approval, preview, unreviewed }: &Question) -> ElicitRequestParams {
    let questions = approval.questions.iter().map(|question| format!("* {}", question.text));
    let details = approval.details.iter().map(|(label, value)| format!("{label}: {value}"));
    let review = unreviewed.iter().map(|skill| format!("`blitz skills review {skill}` shows its scripts."));
    let quoted = preview.lines().map(|line| format!("| {}", line.replace('\t', "    ")));
    let lines = ["blitz needs your approval:".into()].into_iter().chain(questions).chain([String::new()]);
    let lines = lines.chain(details).chain(review).chain(quoted).map(|line| visible(&line).into_owned());
    // Some hosts accept a form without fields by themselves, and some fill in defaults, so `approve` has none.
    let mut fields = json!({"approve": {"type": "boolean", "title": "Allow this, once"}});
    if unreviewed.is_some() {
        fields["remember"] =
            json!({"type": "boolean", "title": "Trust this skill's present content from now on", "default": false});
    }
    let schema = json!({"type": "object", "properties": fields, "required": ["approve"]});
    ElicitRequestParams::FormElicitationParams {
        meta: None,
        message: Vec::from_iter(lines).join("\n"),
        requested_schema: serde_json::from_value(schema).expect("it is a flat schema"),
    }
}

fn verdict(answer: Option<ElicitResult>) -> Verdict {
    let Some(ElicitResult { action, content, .. }) = answer else { return Verdict::Undecided };
    let content = content.unwrap_or_default();
    match action {
        ElicitationAction::Accept => match content["approve"].as_bool() {
            Some(true) if content["remember"] == true => Verdict::Trust,
            Some(true) => Verdict::Yes,
            Some(false) => Verdict::No,
            None => Verdict::Undecided,
        },
        ElicitationAction::Decline => Verdict::Declined,
        _ => Verdict::Undecided,
    }
}

pub async fn ask(host: &RequestContext<RoleServer>, question: &Question) -> Verdict {
    verdict(host.peer.create_elicitation(form(question)).await.ok())
}

pub fn as_result(question: &Question) -> InputRequests {
    [(ANSWER.into(), InputRequest::Elicitation(ElicitRequest::new(form(question))))].into()
}

pub fn verdict_in(responses: &InputResponses) -> Verdict {
    verdict(responses.get(ANSWER).and_then(|answer| serde_json::from_value(answer.clone()).ok()))
}
