//! A run's way out: what it may reach, its secrets, and telling the user what was refused.

use std::ffi::OsString;
use std::sync::Arc;

use blitz_policy::Network;
use blitz_wire::Connection;

use super::Run;
use super::judge::Judged;
use crate::egress::{Credential, Proxies, Rules, Trust, Use, spelled};
use crate::error::Result;

const MAX_NOTES: usize = 5;

/// Also gives the variables that hold the placeholders.
pub(super) fn rules(
    run: &mut Run<'_>,
    Judged { caller, grant, .. }: &Judged,
    trust: Option<Arc<Trust>>,
) -> Result<(Rules, Vec<(OsString, OsString)>)> {
    let (mut credentials, mut placeholders) = (Vec::new(), Vec::new());
    for (name, hosts) in &grant.secrets {
        let Some(value) = caller.variable(name) else {
            run.note(format!("the secret {name} is not set, so the script does not get it"));
            continue;
        };
        let placeholder = format!("blitz_secret_{}{}", crate::files::new_id(), crate::files::new_id());
        let value = value.trim().as_bytes().to_vec();
        run.secrets.push(value.clone());
        placeholders.push((name.into(), placeholder.clone().into()));
        credentials.push(Credential { hosts: hosts.clone(), value, used: Use::Placeholder(placeholder) });
    }
    let proxies = if grant.network == Network::Off { Proxies::default() } else { Proxies::of(caller, None)? };
    Ok((
        Rules { network: grant.network.clone(), own: Vec::new(), trusts_names: false, credentials, proxies, trust },
        placeholders,
    ))
}

pub(super) fn report(run: &mut Run<'_>, mut connections: Vec<Connection>) {
    for each in connections.iter_mut().filter(|each| !each.allowed) {
        // A name that was allowed, and led to a closed address, needs that address named.
        let host = spelled(each.address.as_ref().unwrap_or(&each.host), each.port);
        let for_good =
            run.record.skill.as_ref().map(|name| {
                format!(", or add `hosts = [{host:?}]` under [skills.grants.{}]", toml_edit::Key::new(name))
            });
        each.hint = host
            .parse::<blitz_policy::HostPattern>()
            .ok()
            .map(|_| format!("Pass `--allow-host {host}`{}.", for_good.unwrap_or_default()));
    }
    for each in connections.iter().filter(|each| each.problem.is_some()).take(MAX_NOTES) {
        let [problem, hint] = [&each.problem, &each.hint].map(|text| text.as_deref().unwrap_or_default());
        let what = if each.allowed { "a connection failed to" } else { "refused" };
        run.note(format!("{what} {}: {problem}. {hint}", spelled(&each.host, each.port)).trim().into());
    }
    run.record.result.connections = connections;
}
