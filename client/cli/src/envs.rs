//! `blitz envs`.

use blitz::{EnvRequest, EnvView, Refreshed, Result};

use super::Shell;
use super::arguments::Envs;
use super::terminal::{Page, counted};

pub fn envs(shell: &Shell, command: Envs) -> Result<u8> {
    let request = |ids, all| EnvRequest { context: shell.context.clone(), ids, all };
    let removed = |envs: &Vec<EnvView>| {
        let freed = megabytes(envs.iter().map(|env| env.size_bytes).sum());
        let summary = format!("Removed {}, {freed}.", counted(envs.len(), "environment"));
        Page::default().table("  ", envs.iter().map(row)).line(summary).print();
    };
    match command {
        Envs::List => shell.print(shell.client.envs()?, |envs| {
            let heading = ["ID", "FOR", "SIZE", "LAST USED", "USERS", "PACKAGES"].map(String::from);
            Page::default().table("", [heading].into_iter().chain(envs.iter().map(row))).print();
        }),
        Envs::Prune { all } => shell.print(shell.client.prune_envs(&request(Vec::new(), all))?, removed),
        Envs::Remove { ids } => shell.print(shell.client.remove_envs(&request(ids, false))?, removed),
        Envs::Refresh { ids } => shell.print(shell.client.refresh_envs(&request(ids, false))?, |all| {
            let mut page = Page::default();
            for Refreshed { id, changes } in all {
                let or_none = |version: &Option<String>| version.clone().unwrap_or("none".into());
                page.line(format_args!("{id}: {} changed", counted(changes.len(), "package")));
                page.table(
                    "  ",
                    changes
                        .iter()
                        .map(|(name, old, new)| [name.clone(), format!("{} -> {}", or_none(old), or_none(new))]),
                );
            }
            page.print();
        }),
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / f64::from(1 << 20))
}

fn row(env: &EnvView) -> [String; 6] {
    let packages = format!("{} ({} in all)", env.requirements.join(", "), env.packages.len());
    let last_used = if env.in_use { "now".into() } else { env.last_used.clone() };
    [
        env.id.clone(),
        format!("{} {}", env.kind, env.interpreter),
        megabytes(env.size_bytes),
        last_used,
        env.users.join(", "),
        packages,
    ]
}
