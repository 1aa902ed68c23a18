//! `blitz skills registry`, `search`, `install`, `update`, `uninstall` and `pack`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;

use blitz::{
    Code, InstallRequest, InstallState, Installed, PackRequest, Registry, RegistryRequest, Result, Tokens, spelled,
};
use clap::Subcommand;
use serde_json::json;

use super::terminal::{Page, Person, brief, counted, note, report};
use super::{Shell, skills};

const MAX_TOKEN_BYTES: u64 = 16 << 10;

#[derive(Subcommand)]
pub enum Sharing {
    /// Add, list and remove registries
    #[command(subcommand)]
    Registry(Registries),
    /// Find the skills of your registries whose name or description has every word
    Search { words: Vec<String> },
    /// Install a skill from a registry or a git repository
    Install {
        /// REGISTRY/NAME, REGISTRY/NAME@VERSION, or a git URL
        source: String,
        /// The skill's folder within the repository
        #[arg(long)]
        path: Option<String>,
        /// A branch, tag or commit
        #[arg(long, visible_alias = "revision")]
        rev: Option<String>,
        #[command(flatten)]
        how: How,
    },
    /// Bring some or all installed skills up to date
    Update {
        names: Vec<String>,
        #[command(flatten)]
        how: How,
    },
    /// Remove installed skills
    Uninstall {
        #[arg(required = true)]
        names: Vec<String>,
        #[command(flatten)]
        how: How,
    },
    /// Write skills' archives, and the index that makes their folder a registry
    Pack {
        /// [default: the project's]
        skills: Vec<OsString>,
        /// [default: registry, in the workspace]
        #[arg(long, short, value_name = "DIR")]
        out: Option<OsString>,
        /// The registry's name in the index
        #[arg(long)]
        name: Option<String>,
        /// Replace a version that was packed with other content
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct How {
    /// In the workspace's .agents/skills
    #[arg(long)]
    project: bool,
    /// Drop local edits, and replace a skill that was installed from elsewhere
    #[arg(long)]
    force: bool,
}

#[derive(Subcommand)]
pub enum Registries {
    /// Add a registry, after reading its index
    Add {
        /// https://, http://localhost, or a local file
        url: String,
        /// [default: the name in its index]
        #[arg(long)]
        name: Option<String>,
        /// Read an access token from stdin
        #[arg(long)]
        token_stdin: bool,
    },
    /// List them
    List,
    /// Forget one and its token; its skills stay
    Remove { name: String },
}

pub fn sharing(shell: &Shell, command: Sharing) -> Result<u8> {
    let client = &shell.client;
    let request = |words, How { project, force }| InstallRequest {
        context: shell.context.clone(),
        words,
        project,
        force,
        ..Default::default()
    };
    match command {
        Sharing::Registry(command) => registry(shell, command),
        Sharing::Search { words } => {
            let tokens = tokens(shell, |_| true)?;
            let found = client
                .search_skills(&InstallRequest { tokens, ..request(words, How { project: false, force: false }) })?;
            found.problems.iter().for_each(report);
            shell.print(found.skills, |skills| {
                let rows = skills.iter().map(|each| {
                    [format!("{}/{}", each.registry, each.name), each.version.clone(), brief(&each.description)]
                });
                Page::default().table("", rows).line(format_args!("Found {}.", counted(skills.len(), "skill"))).print();
            })
        }
        Sharing::Install { source, path, rev, how } => {
            let tokens =
                tokens(shell, |name| source.split_once('/').is_none_or(|(named, _)| named.eq_ignore_ascii_case(name)))?;
            let request =
                InstallRequest { source: Some(source), path, revision: rev, tokens, ..request(Vec::new(), how) };
            let installed = client.install_skill(&request)?;
            shell.print(&installed, |installed| tell(std::slice::from_ref(installed)))?;
            lead_to_review(shell, &[installed])
        }
        Sharing::Update { names, how } => {
            let updated =
                client.update_skills(&InstallRequest { tokens: tokens(shell, |_| true)?, ..request(names, how) })?;
            shell.print(&updated, |updated| tell(updated))?;
            lead_to_review(shell, &updated)
        }
        Sharing::Uninstall { names, how } => {
            shell.print(client.uninstall_skills(&request(names, how))?, |removed| tell(removed))
        }
        Sharing::Pack { skills, out, name, force } => {
            let (skills, out) = (skills.into_iter().map(Into::into).collect(), out.map(Into::into));
            shell.print(
                client.pack_skills(&PackRequest { context: shell.context.clone(), skills, out, name, force })?,
                |packed| {
                    Page::default()
                        .table(
                            "",
                            packed.iter().map(|each| [each.name.clone(), each.version.clone(), each.archive.clone()]),
                        )
                        .print();
                    for each in packed.iter().filter(|each| !each.left_out.is_empty()) {
                        note(format_args!("left out of {}, as blocked: {}", each.name, each.left_out.join(", ")));
                    }
                },
            )
        }
    }
}

/// One that cannot be read is reported, and keeps no other registry from being used.
fn tokens(shell: &Shell, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeMap<String, String>> {
    let wanted = shell.client.registries()?.into_iter().filter(|each| each.has_token && is_wanted(&each.name));
    let read = |registry: Registry| {
        Tokens::from_env().and_then(|tokens| tokens.get(&registry)).map(|token| (registry.url, token))
    };
    Ok(wanted.filter_map(|registry| read(registry).inspect_err(report).ok()).collect())
}

fn registry(shell: &Shell, command: Registries) -> Result<u8> {
    let request = |name| RegistryRequest { context: shell.context.clone(), name, ..RegistryRequest::default() };
    let described = |registry: &Registry| {
        let place =
            Tokens::from_env().ok().filter(|_| registry.has_token).map(|tokens| tokens.place(registry).to_string());
        json!({"name": registry.name, "url": registry.url, "has_token": registry.has_token, "token_kept_in": place})
    };
    let row = |each: &serde_json::Value| {
        let place = each["token_kept_in"].as_str().map(|place| format!("The token is kept in {place}."));
        [spelled(&each["name"]), spelled(&each["url"]), place.unwrap_or_default()]
    };
    match command {
        Registries::List => shell.print(Vec::from_iter(shell.client.registries()?.iter().map(described)), |all| {
            Page::default().table("", all.iter().map(row)).print();
        }),
        Registries::Add { url, name, token_stdin } => {
            let token = token_stdin.then(read_token).transpose()?;
            let added = shell.client.add_registry(&RegistryRequest {
                url: Some(url),
                token: token.clone(),
                ..request(name)
            })?;
            token.map(|token| Tokens::from_env()?.keep(&added, &token)).transpose()?;
            shell.print(described(&added), |added| {
                let [name, url, token] = row(added);
                Page::default().line(format_args!("Added {name}, at {url}. {token}")).print();
            })
        }
        Registries::Remove { name } => {
            let removed = shell.client.remove_registry(&request(Some(name)))?;
            if removed.has_token && !Tokens::from_env()?.forget(&removed) {
                note("the keychain could not be reached, so its token is still there");
            }
            shell.print(removed, |removed| {
                Page::default().line(format_args!("Removed {}. Its skills stay.", removed.name)).print()
            })
        }
    }
}

fn read_token() -> Result<String> {
    let text = match Person::present().filter(|_| std::io::IsTerminal::is_terminal(&std::io::stdin())) {
        Some(person) => Ok(person.ask_secretly("Token:")),
        None => std::io::read_to_string(std::io::stdin().take(MAX_TOKEN_BYTES + 1)),
    };
    let text = text.ok().filter(|text| text.len() as u64 <= MAX_TOKEN_BYTES);
    let token =
        text.map(|text| text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|token| !token.is_empty());
    token.ok_or_else(|| {
        Code::InvalidInput.error("stdin has no token of up to 16 KB", "Pipe it in, as one line of text.")
    })
}

fn tell(all: &[Installed]) {
    let row = |each: &Installed| {
        let earlier = each.previous.as_ref().map(|earlier| format!("{earlier:.12} -> ")).unwrap_or_default();
        [spelled(&each.state), each.name.clone(), format!("{earlier}{:.12}", each.version), each.path.clone()]
    };
    Page::default().table("", all.iter().map(row)).print();
    all.iter().filter_map(|each| each.error.as_ref()).for_each(report);
    if all.is_empty() {
        note("no skill has been installed from a registry or a repository");
    }
}

fn lead_to_review(shell: &Shell, all: &[Installed]) -> Result<u8> {
    for each in all.iter().filter(|each| each.needs_review && each.state != InstallState::Current && !shell.json) {
        match skills::reviewer(shell) {
            Some(_) => drop(skills::review(shell, (&each.path).into())?),
            None => note(format_args!(
                "{0} has scripts, which ask until they are trusted: `blitz skills review {0}`",
                each.name
            )),
        }
    }
    Ok(all.iter().any(|each| each.error.is_some()).into())
}
