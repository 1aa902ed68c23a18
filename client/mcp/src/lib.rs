//! `blitz mcp`: skills, runs, changes and versions as MCP tools, on stdio. The daemon makes every decision.

mod call;
mod changes;
mod fit;
mod person;
mod runs;
mod skills;
mod tools;
mod versions;

use std::collections::HashSet;
use std::time::Duration;

use blitz::{AsyncClient, Code, Context, SkillRequest};
use parking_lot::Mutex;
use rmcp::model::*;
use rmcp::service::{NotificationContext, RequestContext, SubscriptionContext};
use rmcp::{RoleServer, ServerHandler, ServiceExt};
use tokio::sync::watch;

const INSTRUCTIONS: &str = "Skills are instructions, with scripts that run in a sandbox. Find one with \
    list_or_search_skills, call activate_skill, and follow what it says. A script works in a copy of the workspace: \
    what it changes is held until the person agrees to apply_changes.";
const LOOK_EVERY: Duration = Duration::from_millis(500);

struct Server {
    client: AsyncClient,
    context: Context,
    agent: Option<String>,
    unfinished: call::Unfinished,
    /// The skills with `disable-model-invocation` that the person has invoked as prompts, and those that they combine.
    invoked_skills: Mutex<HashSet<String>>,
    /// Of the list of skills.
    revision: watch::Receiver<Option<String>>,
}

/// Serves one host, until it closes stdin.
pub async fn serve(client: AsyncClient, context: Context, agent: Option<String>) -> blitz::Result<()> {
    let request = SkillRequest { context: context.clone(), ..SkillRequest::default() };
    // This starts the daemon. Whatever is wrong is for the first call to report, where the model can pass it on.
    let _ = client.health().await;
    let (revisions, revision) = watch::channel(client.skills_revision(&request).await.ok().flatten());
    tokio::spawn(watch_skills(client.clone(), request, revisions));
    let server =
        Server { client, context, agent, unfinished: Default::default(), invoked_skills: Default::default(), revision };
    let failed = |error: &dyn std::fmt::Display| {
        Code::InvalidInput.error(format!("the MCP session failed: {error}"), "An MCP host starts this command.")
    };
    let service = server.serve(rmcp::transport::io::stdio_pipes()).await.map_err(|error| failed(&error))?;
    service.waiting().await.map(drop).map_err(|error| failed(&error))
}

/// It starts no daemon, so that one can be stopped or upgraded under an idle host.
async fn watch_skills(client: AsyncClient, request: SkillRequest, revisions: watch::Sender<Option<String>>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        if let Ok(now @ Some(_)) = client.skills_revision(&request).await {
            revisions.send_if_modified(|known| std::mem::replace(known, now.clone()) != now);
        }
    }
}

impl Server {
    fn about(&self, skill: Option<&str>) -> SkillRequest {
        let (context, agent) = (self.context.clone(), self.agent.clone());
        SkillRequest { context, agent, for_model: Some(true), skill: skill.map(Into::into), ..SkillRequest::default() }
    }

    /// The request for a prompt, which the person invokes, or else for a tool, which the model calls.
    fn build_request(&self, skill: Option<&str>, for_model: bool) -> SkillRequest {
        SkillRequest { for_model: Some(for_model), ..self.about(skill) }
    }

    fn is_invoked_by_person(&self, skill: &str) -> bool {
        self.invoked_skills.lock().contains(skill)
    }
}

fn protocol_error(error: blitz::Error) -> ErrorData {
    let message = format!("{}. {}", error.message, error.hint);
    match error.code {
        Code::SkillNotFound | Code::PolicyDenied | Code::InvalidInput => ErrorData::invalid_params(message, None),
        _ => ErrorData::internal_error(message, None),
    }
}

type Answer<T> = Result<T, ErrorData>;

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let tools = ServerCapabilities::builder().enable_tools().enable_tool_list_changed();
        ServerConfig::new(tools.enable_prompts().enable_prompts_list_changed().build())
            .with_server_info(Implementation::new("blitz", blitz::VERSION))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Answer<ListToolsResult> {
        Ok(ListToolsResult::with_all_items(tools::list(&skills::offered(self, true).await.unwrap_or_default())))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        host: RequestContext<RoleServer>,
    ) -> Answer<CallToolResponse> {
        call::serve(self, request, &host).await
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Answer<ListPromptsResult> {
        skills::prompts(self).await.map(ListPromptsResult::with_all_items).map_err(protocol_error)
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Answer<GetPromptResponse> {
        skills::prompt(self, request).await.map(Into::into).map_err(protocol_error)
    }

    /// A host that begins with `initialize` is told of changes unasked.
    async fn on_initialized(&self, NotificationContext { peer, .. }: NotificationContext<RoleServer>) {
        let mut revision = self.revision.clone();
        tokio::spawn(async move {
            while revision.changed().await.is_ok() {
                let _ = (peer.notify_tool_list_changed().await, peer.notify_prompt_list_changed().await);
            }
        });
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, listener: SubscriptionContext) -> Answer<()> {
        let (mut revision, sink) = (self.revision.clone(), listener.sink());
        revision.mark_unchanged();
        loop {
            tokio::select! {
                () = listener.cancelled() => return Ok(()),
                // The sink refuses the kind that was not asked for.
                Ok(()) = revision.changed() => {
                    let _ = (sink.notify_tool_list_changed().await, sink.notify_prompt_list_changed().await);
                }
            }
        }
    }
}
