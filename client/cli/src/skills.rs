//! `blitz skills` and `blitz trust`.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use blitz::{Code, Finding, NewSkill, OsText, Result, Review, SkillRequest, SkillView, Trusted, spelled};
use serde_json::json;

use super::Shell;
use super::arguments::Skills;
use super::terminal::{Page, Person, brief, counted, show_patch, write_out};

pub fn about(shell: &Shell, skill: Option<OsText>) -> SkillRequest {
    SkillRequest { context: shell.context.clone(), skill, ..SkillRequest::default() }
}

pub fn skills(shell: &Shell, command: Skills) -> Result<u8> {
    let (client, named) = (&shell.client, |skill: &std::ffi::OsString| about(shell, Some(skill.into())));
    let made = |view: &SkillView| Page::default().line(format_args!("Made {}", view.path)).print();
    match command {
        Skills::List { agent } => {
            shell.print(client.list_skills(&SkillRequest { agent, ..about(shell, None) })?, |views| list(views))
        }
        Skills::Show { skill } => shell.print(client.show_skill(&named(&skill))?, |view| describe(view).print()),
        Skills::Read { skill, file } => {
            let content = client.read_skill(&SkillRequest { file: file.clone(), ..named(&skill) })?;
            shell.print(json!({"file": file, "content": content}), |_| match io::stdout().is_terminal() {
                true => content
                    .to_string()
                    .lines()
                    .fold(&mut Page::default(), |page, line| page.line(line.replace('\t', "    ")))
                    .print(),
                false => write_out(content.0.as_encoded_bytes()),
            })
        }
        Skills::Check { skills } => {
            let requests =
                if skills.is_empty() { vec![about(shell, None)] } else { skills.iter().map(named).collect() };
            check(
                shell,
                requests.iter().map(|request| client.check_skills(request)).collect::<Result<Vec<_>>>()?.concat(),
            )
        }
        Skills::Review { skill } => review(shell, skill.into()),
        Skills::Sharing(command) => super::registries::sharing(shell, command),
        Skills::Versioning(command) => super::versions::versioning(shell, command),
        Skills::Trust { skill, yes } => {
            let mut reviewed = None;
            if !yes {
                let review = client.review_skill(&named(&skill))?;
                let person = Person::required("trust it")?;
                show_review(&review);
                confirm(&person, "Trust these scripts?")?;
                reviewed = Some(vec![review.skill.content_hash]);
            }
            shell.print(trust(shell, skill.into(), reviewed)?, |trusted| announce(std::slice::from_ref(trusted)))
        }
        Skills::Untrust { skill } => {
            shell.print(client.untrust_skill(&named(&skill))?, |trusted| announce(std::slice::from_ref(trusted)))
        }
        Skills::New { name, language, place } => {
            let new = Some(NewSkill { name: Some(name), language, user: place.user });
            shell.print(client.new_skill(&SkillRequest { new, ..about(shell, None) })?, made)
        }
        Skills::AddPackage { skill, packages, npm } => {
            let manifest = client.add_packages(&SkillRequest { packages: packages.clone(), npm, ..named(&skill) })?;
            shell.print(json!({"manifest": manifest, "packages": packages}), |_| {
                Page::default().line(format_args!("Added {} to {manifest}", packages.join(", "))).print()
            })
        }
        Skills::Copy { skill, name, place } => {
            let new = Some(NewSkill { name, language: None, user: place.user });
            shell.print(client.copy_skill(&SkillRequest { new, ..named(&skill) })?, made)
        }
    }
}

/// The person who can be shown a review and asked about it.
pub fn reviewer(shell: &Shell) -> Option<Person> {
    Person::present().filter(|_| !shell.json && io::stdout().is_terminal())
}

pub fn review(shell: &Shell, skill: OsText) -> Result<u8> {
    let review = shell.client.review_skill(&about(shell, Some(skill.clone())))?;
    shell.print(&review, |review| write_review(review, io::stdout().as_fd()))?;
    if !review.skill.trusted && reviewer(shell).is_some_and(|person| person.confirms("Trust these scripts?")) {
        announce(&[trust(shell, skill, Some(vec![review.skill.content_hash]))?]);
    }
    Ok(0)
}

pub fn trust(shell: &Shell, skill: OsText, reviewed: Option<Vec<String>>) -> Result<Trusted> {
    shell.client.trust_skill(&SkillRequest { reviewed, ..about(shell, Some(skill)) })
}

pub fn trust_project(shell: &Shell, revoke: bool, yes: bool) -> Result<u8> {
    let mut request = about(shell, None);
    if revoke {
        return shell.print(shell.client.untrust_project(&request)?, |skills| announce(skills));
    }
    if let Some(person) = Person::present().filter(|_| !yes) {
        let mut reviewed = Vec::new();
        for listed in shell
            .client
            .list_skills(&request)?
            .iter()
            .filter(|view| view.source == "project" && !view.content_hash.is_empty())
        {
            let view = shell.client.show_skill(&about(shell, Some((&listed.path).into())))?;
            if !view.scripts.is_empty() {
                describe(&view).line("").print_err();
            }
            reviewed.push(view.content_hash);
        }
        confirm(&person, format_args!("Trust this project's settings and its {}?", counted(reviewed.len(), "skill")))?;
        request.reviewed = Some(reviewed);
    } else if !yes {
        Person::required("trust this project")?;
    }
    shell.print(shell.client.trust_project(&request)?, |skills| announce(skills))
}

fn confirm(person: &Person, question: impl std::fmt::Display) -> Result<()> {
    if person.confirms(question) {
        Ok(())
    } else {
        Err(Code::ApprovalDenied.error("nothing was trusted", "`--yes` on a run answers for that run alone."))
    }
}

fn announce(skills: &[Trusted]) {
    let row = |each: &Trusted| {
        [if each.trusted { "trusted" } else { "not trusted" }.into(), each.name.clone(), each.content_hash.clone()]
    };
    Page::default().table("", skills.iter().map(row)).print();
}

fn list(views: &[SkillView]) {
    if views.is_empty() {
        return super::terminal::note("no skills yet; `blitz skills new NAME` makes one");
    }
    let row = |view: &SkillView| {
        let state = match &view.scripts[..] {
            _ if view.shadowed_by.is_some() => "shadowed".into(),
            [] if view.findings.iter().any(|finding| finding.error) => "broken".into(),
            [] => "-".into(),
            scripts if scripts.iter().all(|script| !script.allowed) => format!("{} blocked", scripts.len()),
            scripts => format!("{} {}", scripts.len(), if view.trusted { "trusted" } else { "to review" }),
        };

        [
            view.name.clone(),
            view.installed
                .as_ref()
                .map_or(view.source.clone(), |(from, version)| format!("{} ({from} {version:.12})", view.source)),
            view.tier.to_string(),
            state,
            view.content_hash.chars().take(12).collect(),
            brief(&view.description),
        ]
    };
    let heading = ["NAME", "FROM", "TIER", "SCRIPTS", "CONTENT", "DESCRIPTION"].map(String::from);
    Page::default().table("", [heading].into_iter().chain(views.iter().map(row))).print();
}

pub fn add_findings<'a>(page: &mut Page, findings: impl IntoIterator<Item = &'a Finding>) {
    for Finding { skill, error, message, hint } in findings {
        page.line(format_args!("{}: {skill}: {message}", if *error { "error" } else { "warning" }))
            .line(format_args!("  {hint}"));
    }
}

fn check(shell: &Shell, views: Vec<SkillView>) -> Result<u8> {
    let findings = || views.iter().flat_map(|view| &view.findings);
    let errors = findings().filter(|finding| finding.error).count();
    shell.print(&views, |_| {
        let mut page = Page::default();
        add_findings(&mut page, findings());
        let warnings = counted(findings().count() - errors, "warning");
        page.line(format_args!("Checked {}: {}, {warnings}.", counted(views.len(), "skill"), counted(errors, "error")))
            .print();
    })?;
    Ok(u8::from(errors > 0))
}

fn describe(view: &SkillView) -> Page {
    let mut page = Page::default();
    page.line(&view.name).quote(&view.description);
    let reviewed = if view.trusted { "trusted" } else { "not reviewed" };
    let own = [
        ("folder", format!("{} ({})", view.path, view.source)),
        ("kind", view.kinds.join(", ")),
        ("content", format!("{} ({reviewed})", view.content_hash)),
    ];
    let shown = |value: &serde_json::Value| {
        value
            .as_array()
            .map_or_else(|| spelled(value), |items| items.iter().map(spelled).collect::<Vec<_>>().join(", "))
    };
    let more = view
        .more
        .iter()
        .filter(|(key, _)| *key != "instructions")
        .map(|(key, value)| [key.replace('_', " "), shown(value)]);
    page.table(
        "  ",
        own.map(|(label, value)| [label.into(), value]).into_iter().chain(more.filter(|[_, value]| !value.is_empty())),
    );
    for script in &view.scripts {
        let verdict = script.reason.as_ref().map_or("allowed".into(), |reason| format!("blocked: {reason}"));
        page.line("").line(format_args!("script {} ({}, {}): {verdict}", script.name, script.language, script.source));
        page.quote(&script.description).pairs("  ", &script.decisions);
    }
    if !view.findings.is_empty() {
        add_findings(page.line(""), &view.findings);
    }
    page
}

pub fn show_review(review: &Review) {
    write_review(review, io::stderr().as_fd());
}

/// The code comes first, so that what it would be given is still on the screen at the question.
fn write_review(review: &Review, to: std::os::fd::BorrowedFd<'_>) {
    let mut page = Page::default();
    match &review.diff {
        Some(diff) => {
            page.line("Changed since you trusted it:").write(to);
            let _ = show_patch(diff.as_bytes(), to);
        }
        None => review
            .code
            .iter()
            .fold(&mut page, |page, (name, code)| page.line(format_args!("script {name}:")).quote(code))
            .write(to),
    }
    Page::default().line("").write(to);
    describe(&review.skill).write(to);
}
