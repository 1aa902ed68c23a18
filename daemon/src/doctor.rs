//! Checking the set-up.

use blitz_policy::settings::Sandbox;
use blitz_wire::{BackendReport, Doctor};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Result, refused};
use crate::host::Kind;
use crate::service::SystemSettingsStatus;
use crate::skills::describe;

const WITHOUT_NAMESPACES: [&str; 7] = [
    "each run copies the workspace to another path, and paths in arguments are rewritten to match",
    "interpreters do not start ahead",
    "/tmp and /var/tmp are closed, so scripts must use $TMPDIR",
    "scripts can list processes and see whether a path exists, and its size and times",
    "UDP, terminals, inotify, extended attributes, System V IPC and debuggers do not work",
    "a server that a script starts is on the host's loopback",
    "sockets and the network need pidfd_getfd, which Docker allows with --cap-add SYS_PTRACE",
];

/// Every backend gets a fresh test run.
pub fn examine(daemon: &Daemon, caller: &Caller) -> Result<Doctor> {
    daemon.store.check_integrity()?;
    let allowed = caller.policy.sandboxes(None).map_err(refused)?;
    let mut sandbox: Option<String> = None;
    let mut backends = Vec::new();
    let mut notes = vec![match &daemon.launcher.cgroups {
        Ok(cgroups) => format!("Limits are enforced by cgroups (v{}).", cgroups.version()),
        Err(why) => format!(
            "Limits are approximate, and `total_memory` and `total_processes` do not apply: no cgroup is delegated ({why})."
        ),
    }];
    let SystemSettingsStatus { unenforceable_totals, load_error } = daemon.policies.get_system_status();
    notes.extend(unenforceable_totals.map(|error| format!("Every run is refused: {}. {}", error.message, error.hint)));
    notes.extend(load_error.map(|warning| format!("Warning: {warning}.")));
    for name in Sandbox::STRONGEST_FIRST {
        let proved = daemon.backends.prove(daemon, caller, name, true);
        let (reason, hint) = match (&proved, &sandbox) {
            (Err(error), _) => (error.message.clone(), Some(error.hint.clone())),
            (Ok(_), _) if !allowed.contains(&name) => {
                ("works, but `sandbox` under [skills.policy] passes it over".into(), None)
            }
            (Ok(_), Some(better)) => (format!("works, but {better} comes first"), None),
            (Ok(backend), None) => {
                notes.extend(
                    WITHOUT_NAMESPACES
                        .iter()
                        .filter(|_| backend.is_bare())
                        .map(|note| format!("Without namespaces, {note}.")),
                );
                sandbox = Some(name.name().into());
                ("in use".into(), None)
            }
        };
        backends.push(BackendReport { name: name.name().into(), works: proved.is_ok(), reason, hint });
    }
    daemon.interpreters.forget_failures();
    let interpreter = |kind: Kind| {
        let found = caller.interpreter(daemon, kind);
        (
            kind.program().into(),
            found.map_or_else(
                |error| error.message,
                |found| format!("{} ({})", found.executable.display(), found.version),
            ),
        )
    };
    let findings = describe::check(daemon, caller, None)?
        .into_iter()
        .flat_map(|skill| skill.findings)
        .filter(|finding| finding.error)
        .collect();
    Ok(Doctor {
        sandbox,
        backends,
        interpreters: [Kind::Python, Kind::Node, Kind::PowerShell].map(interpreter).into(),
        findings,
        notes,
    })
}
