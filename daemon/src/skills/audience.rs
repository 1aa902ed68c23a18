//! Which skills a request may list, read or run, according to who makes it.

use super::Loaded;
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Result};
use crate::versions;

/// The default is a person, to whom every skill is offered.
#[derive(Clone, Copy, Default)]
pub struct Audience<'a> {
    pub agent: Option<&'a str>,
    pub is_model: bool,
}

impl<'a> Audience<'a> {
    /// From the `agent` and `for_model` fields of a request.
    pub fn new(agent: Option<&'a str>, for_model: Option<bool>) -> Self {
        Self { agent, is_model: for_model.unwrap_or(agent.is_some()) }
    }

    /// Returns `Code::PolicyDenied` if `agents` or `disable-model-invocation` excludes this audience.
    pub fn check_offered(self, daemon: &Daemon, caller: &Caller, loaded: &Loaded) -> Result {
        loaded.check_offered(self.agent)?;
        if self.is_model && disables_model_invocation(daemon, caller, loaded)? {
            let message =
                format!("{} is not offered to a model, because of `disable-model-invocation`", loaded.skill.name());
            return Err(
                Code::PolicyDenied.error(message, "Invoke it yourself, as a prompt of the host or with `blitz run`.")
            );
        }
        Ok(())
    }
}

/// A version also inherits the key from the skill as it is now, and a playbook from each skill that it runs.
fn disables_model_invocation(daemon: &Daemon, caller: &Caller, loaded: &Loaded) -> Result<bool> {
    let is_disabled = |loaded: &Loaded| {
        loaded.skill.definition.disables_model_invocation
            || (loaded.version.is_some()
                && daemon.catalog.disables_model_invocation(daemon, caller, loaded.skill.name()))
    };
    let playbook = loaded.version.as_ref().and_then(|version| version.playbook.as_ref());
    for used in playbook.iter().flat_map(|playbook| &playbook.scripts) {
        if is_disabled(&*daemon.versions.load(daemon, &versions::find(daemon, caller, &used.version.to_string())?)?) {
            return Ok(true);
        }
    }
    Ok(is_disabled(loaded))
}
