//! `blitz diff`, `apply`, `discard` and `undo`, and the question after a run.

use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;

use blitz::{
    Applied, ApplyRequest, Change, ChangeKind, ChangesState, Code, Error, LeftOut, OsText, Result, RunResult,
    UndoRequest, spelled,
};
use serde_json::json;

use super::Shell;
use super::terminal::{Page, Person, counted, note, report, show_patch, write_err, write_out};

fn cut_short(error: io::Error) -> Error {
    Code::DaemonUnavailable.error(format!("the patch was cut short: {error}"), "Try again.")
}

fn row(change: &Change) -> [String; 2] {
    [spelled(&change.kind), change.to_string()]
}

pub fn diff(shell: &Shell, run: &str, stat: bool) -> Result<u8> {
    if stat {
        return shell.print(shell.client.changes(run)?, |stats| {
            let rows = stats.iter().map(|stat| {
                let [kind, path] = row(&stat.change);
                [kind, path, stat.lines.map(|(added, removed)| format!("+{added} -{removed}")).unwrap_or_default()]
            });
            Page::default().table("", rows).line(counted(stats.len(), "change")).print();
        });
    }
    let for_a_person = io::stdout().is_terminal() && !shell.json;
    let mut patch = shell.client.diff(run, !for_a_person)?;
    if for_a_person {
        return show_patch(patch, io::stdout().as_fd()).map(|()| 0).map_err(cut_short);
    }
    let mut bytes = Vec::new();
    if shell.json {
        patch.read_to_end(&mut bytes).map_err(cut_short)?;
        let patch = OsText(std::os::unix::ffi::OsStringExt::from_vec(bytes));
        return shell.print(json!({"run_id": run, "changes": shell.client.changes(run)?, "patch": patch}), |_| {});
    }
    while patch.by_ref().take(256 << 10).read_to_end(&mut bytes).map_err(cut_short)? > 0 {
        write_out(&std::mem::take(&mut bytes));
    }
    Ok(0)
}

fn summarise(verb: &str, done: &Applied) {
    let mut page = Page::default();
    let undone = |change: &Change| {
        [if change.kind == ChangeKind::Added { "removed" } else { "restored" }.into(), change.to_string()]
    };
    page.table(
        "  ",
        done.changes.iter().take(50).map(|change| if verb == "Undid" { undone(change) } else { row(change) }),
    );
    done.notes.iter().for_each(note);
    if verb == "Discarded" && done.changes.is_empty() {
        return;
    }
    page.line(format_args!("{verb} {} of run {}.", counted(done.changes.len(), "change"), done.run_id));
    if verb == "Applied" {
        page.table("", done.left_out.iter().map(|each| [format!("Left out {}:", each.path), each.reason.clone()]));
        if done.left_out_count > done.left_out.len() {
            page.line(format_args!("Left out {} more.", done.left_out_count - done.left_out.len()));
        }
        if done.still_held > 0 {
            page.line(format_args!("{} still held.", counted(done.still_held, "change")));
        }
    }
    page.print();
}

pub fn apply(shell: &Shell, run: &str, paths: Vec<OsText>, force: bool) -> Result<u8> {
    let applied = shell.client.apply(run, &ApplyRequest { paths, cwd: shell.context.cwd.clone(), force })?;
    shell.print(applied, |done| summarise("Applied", done))
}

pub fn discard(shell: &Shell, run: &str) -> Result<u8> {
    shell.print(shell.client.discard(run)?, |done| summarise("Discarded", done))
}

pub fn undo(shell: &Shell, run: Option<String>) -> Result<u8> {
    let named =
        shell.context.workspace.as_ref().and_then(|workspace| workspace.path().canonicalize().ok()).map(OsText::from);
    shell.print(shell.client.undo(&UndoRequest { run, cwd: named.or(shell.context.cwd.clone()) })?, |done| {
        summarise("Undid", done)
    })
}

/// Shows the changes and asks about them or, with nobody to ask, says in one line where they are.
pub fn after_run(shell: &Shell, person: Option<&Person>, result: &RunResult) -> Result<()> {
    // Nearly every git command refreshes the index.
    let left_out: Vec<&LeftOut> = result.left_out.iter().filter(|each| !each.path.ends_with(".git/index")).collect();
    if let Some(LeftOut { path, reason }) = left_out.first() {
        let other_count = left_out.len() - 1 + result.left_out_count.saturating_sub(result.left_out.len());
        let more = if other_count > 0 { format!(" and {other_count} more") } else { String::new() };
        note(format_args!("left out {path} ({reason}){more}"));
    }
    let (run, count) = (&result.run_id, counted(result.changes.len(), "change"));
    let held = || note(format_args!("{count} held: `blitz diff {run}` to see, `blitz apply {run}` to keep"));
    match (result.changes_state, person.filter(|_| result.error.is_none())) {
        (Some(ChangesState::Applied), _) => note(format_args!("{count} applied: `blitz undo {run}` to take back")),
        (Some(ChangesState::NotOffered), _) => {
            note(format_args!("the run failed after {count}: `blitz diff {run}` to see"))
        }
        (Some(ChangesState::Held), None) => held(),
        (Some(ChangesState::Held), Some(person)) => {
            // The person's yes covers a change that depends on a left-out path, since the run's notes precede the question.
            let request = ApplyRequest { force: true, ..ApplyRequest::default() };
            if let Err(error) = shell.client.preview_apply(run, &request) {
                report(&error);
                held();
                return Ok(());
            }
            // Undoes any colour, concealment or character set that the script's output has left on.
            write_err(b"\x1b[0m\x1b(B\x0f\n");
            show_patch(shell.client.diff(run, false)?, io::stderr().as_fd()).map_err(cut_short)?;
            let (flagged, plain): (Vec<&Change>, Vec<&Change>) =
                result.changes.iter().partition(|change| change.flag.is_some());
            Page::default().line("").table("  ", plain.into_iter().take(50).chain(flagged).map(row)).print_err();
            result.notes.iter().for_each(note);
            match &*person.ask(format_args!("Apply {count}? [y]es, [N]ot now, [d]iscard:")) {
                "y" | "yes" => shell
                    .client
                    .apply(run, &request)
                    .map(|_| note(format_args!("applied: `blitz undo {run}` to take back")))?,
                "d" | "discard" => shell.client.discard(run).map(|_| note("discarded"))?,
                _ => held(),
            }
        }
        _ => {}
    }
    Ok(())
}
