//! `blitz skills cut` and the other commands for versions, `blitz playbook` and `blitz release`.

use std::ffi::OsString;

use blitz::{Client, Code, Result, Version, VersionRequest, spelled};
use clap::Subcommand;

use super::Shell;
use super::terminal::{Page, Person, brief, counted, note};

#[derive(Subcommand)]
pub enum Versioning {
    /// Freeze a skill and the versions of its packages, unless a version has that content
    Cut(Asking),
    /// List the versions of one skill or of all, or show NAME@VERSION
    Versions { skill: Option<OsString> },
    /// Run a version's eval cases, and make it eligible if they pass
    Promote(Asking),
    /// Withdraw a version for good
    Retire { version: OsString },
    /// Sign a version
    Sign {
        version: OsString,
        /// An Ed25519 private key, as PEM [default: your own, which is made at first use]
        #[arg(long, value_name = "FILE")]
        key: Option<OsString>,
    },
    /// Check that a version is whole and signed
    Verify {
        version: OsString,
        /// By this signer
        #[arg(long, value_name = "KEY")]
        signer: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Asking {
    name: OsString,
    /// Answer the questions of the installs and runs that this takes
    #[arg(long, short)]
    yes: bool,
}

#[derive(Subcommand)]
pub enum Playbook {
    /// List those in playbooks/ and .agents/playbooks/
    List,
    /// Cut the skills that it uses, and run its eval cases
    Promote(Asking),
    /// Freeze a promoted one as the skill playbook-NAME
    Convert { name: OsString },
}

#[derive(Subcommand)]
pub enum Release {
    /// Pin some versions
    Create {
        name: OsString,
        /// A version's id, or NAME@VERSION
        #[arg(long, required = true, num_args = 1.., value_name = "VERSION")]
        pin: Vec<String>,
    },
    /// List them
    List,
    /// Show one, by its name or digest
    Show { name: OsString },
}

fn about(shell: &Shell, name: impl Into<Option<OsString>>) -> VersionRequest {
    VersionRequest { context: shell.context.clone(), name: name.into().map(Into::into), ..VersionRequest::default() }
}

/// Puts a request's questions to the person, if there is one.
fn asking<T>(
    shell: &Shell,
    Asking { name, yes }: Asking,
    call: fn(&Client, &VersionRequest) -> Result<T>,
) -> Result<T> {
    let mut request = VersionRequest { yes, ..about(shell, name) };
    loop {
        match (call(&shell.client, &request), Person::present()) {
            (Err(error), Some(person)) if error.code == Code::NeedsApproval => {
                note(&error.message);
                if !person.confirms("Go on?") {
                    return Err(error);
                }
                request.approved.push(error.message);
            }
            (outcome, _) => return outcome,
        }
    }
}

fn tell(verb: &str, version: &Version) {
    let Version { name, version: number, status, id, .. } = version;
    Page::default().line(format_args!("{verb} {name}@{number} ({}): {id}", spelled(status))).print();
}

fn tell_cut(version: &Version) {
    tell(if version.created { "Cut" } else { "Unchanged since" }, version);
}

fn tell_signers(verb: &str, version: &Version) {
    tell(verb, version);
    let row = |each: &blitz::Signature| {
        [format!("signed by {}", each.signer), if each.trusted { "(trusted)" } else { "" }.into()]
    };
    Page::default().table("  ", version.signatures.iter().map(row)).print();
}

fn tell_cases(evidence: Option<&blitz::Evidence>) {
    let cases = evidence.map_or(&[][..], |evidence| &evidence.cases);
    let row = |case: &blitz::CaseResult| [case.name.clone(), format!("run {}", case.run_id), case.problems.join("; ")];
    let passed = cases.iter().filter(|case| case.problems.is_empty()).count();
    Page::default()
        .table("  ", cases.iter().map(row))
        .line(format_args!("{} passed.", counted(passed, "eval case")))
        .print();
}

pub fn versioning(shell: &Shell, command: Versioning) -> Result<u8> {
    let client = &shell.client;
    match command {
        Versioning::Cut(asked) => shell.print(asking(shell, asked, Client::cut)?, tell_cut),
        Versioning::Promote(asked) => shell.print(asking(shell, asked, Client::promote)?, |version| {
            tell_cases(version.evidence.last());
            tell("Promoted", version);
        }),
        Versioning::Retire { version } => {
            shell.print(client.retire(&about(shell, version))?, |version| tell("Retired", version))
        }
        Versioning::Sign { version, key } => {
            let signed = client.sign(&VersionRequest { key: key.map(Into::into), ..about(shell, version) })?;
            shell.print(signed, |version| tell_signers("Signed", version))
        }
        Versioning::Verify { version, signer } => shell
            .print(client.verify(&VersionRequest { signer, ..about(shell, version) })?, |version| {
                tell_signers("Verified", version)
            }),
        Versioning::Versions { skill } => shell.print(client.versions(&about(shell, skill))?, |versions| {
            let row = |each: &Version| {
                let marks = [
                    (each.head, "head"),
                    (!each.signatures.is_empty(), "signed"),
                    (each.origin == "playbook", "playbook"),
                ];
                let marks = Vec::from_iter(marks.iter().filter(|(is, _)| *is).map(|(_, mark)| *mark)).join(", ");
                [
                    format!("{}@{}", each.name, each.version),
                    spelled(&each.status),
                    format!("{:.12}", each.id),
                    each.created_at.clone(),
                    marks,
                ]
            };
            let heading = ["VERSION", "STATUS", "ID", "CUT", ""].map(String::from);
            Page::default().table("", [heading].into_iter().chain(versions.iter().map(row))).print();
            versions.iter().filter(|each| each.snapshot.is_some()).for_each(|each| tell_cases(each.evidence.last()));
        }),
    }
}

pub fn playbook(shell: &Shell, command: Playbook) -> Result<u8> {
    match command {
        Playbook::List => shell.print(shell.client.playbooks(&about(shell, None))?, |playbooks| {
            let row = |each: &blitz::Playbook| {
                let state = if each.problem.is_some() {
                    "broken"
                } else if each.promoted {
                    "promoted"
                } else {
                    "draft"
                };
                let version = format!("{:.12}", each.skill_version_id.as_deref().unwrap_or("-"));
                [each.id.clone(), state.into(), version, each.problem.clone().unwrap_or(brief(&each.trigger))]
            };
            let heading = ["PLAYBOOK", "STATE", "VERSION", "TRIGGER"].map(String::from);
            Page::default().table("", [heading].into_iter().chain(playbooks.iter().map(row))).print();
        }),
        Playbook::Promote(asked) => shell.print(asking(shell, asked, Client::promote_playbook)?, |playbook| {
            tell_cases(playbook.evidence.as_ref());
            Page::default()
                .line(format_args!("Promoted {}: {}", playbook.id, spelled(&playbook.configuration_digest)))
                .print();
        }),
        Playbook::Convert { name } => shell.print(shell.client.convert_playbook(&about(shell, name))?, tell_cut),
    }
}

pub fn release(shell: &Shell, command: Release) -> Result<u8> {
    let show = |release: &blitz::Release| {
        let row = |pin: &blitz::Pin| [format!("{}@{}", pin.name, pin.version), spelled(&pin.status), pin.id.clone()];
        Page::default()
            .line(format_args!("Release {}: {}", release.name, release.digest))
            .table("  ", release.pins.iter().map(row))
            .print();
    };
    match command {
        Release::Create { name, pin } => {
            shell.print(shell.client.create_release(&VersionRequest { pins: pin, ..about(shell, name) })?, show)
        }
        Release::Show { name } => shell.print(shell.client.release(&about(shell, name))?, show),
        Release::List => {
            shell.print(shell.client.releases(&about(shell, None))?, |releases| releases.iter().for_each(show))
        }
    }
}
