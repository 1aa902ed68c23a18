//! `blitz runs`, `approvals`, `audit`, `doctor` and `daemon`.

use blitz::{Approval, AuditRecord, Result, RunRecord, spelled};
use serde_json::json;

use super::Shell;
use super::arguments::{Approvals, Daemon, Runs};
use super::terminal::{Page, counted, note, write_err, write_out};

pub fn runs(shell: &Shell, command: Runs) -> Result<u8> {
    match command {
        Runs::List { limit } => shell.print(shell.client.runs(limit)?, |records| {
            let heading = ["RUN", "STARTED", "STATUS", "CHANGES", "WHAT"].map(String::from);
            Page::default().table("", [heading].into_iter().chain(records.iter().map(run_row))).print();
        }),
        Runs::Show { run } => shell.print(shell.client.run_record(&run)?, |record| {
            let fields = serde_json::to_value(record).unwrap_or_default();
            let rows = fields.as_object().into_iter().flatten().map(|(key, value)| [key.clone(), spelled(value)]);
            Page::default().table("", rows.filter(|[_, value]| !matches!(value.as_str(), "" | "[]"))).print();
        }),
        Runs::Logs { run } => shell.print(shell.client.logs(&run)?, |logs| {
            write_out(logs.stdout.0.as_encoded_bytes());
            write_err(logs.stderr.0.as_encoded_bytes());
            if logs.truncated {
                note("only the start of the output was kept");
            }
        }),
        Runs::Cancel { run } => {
            shell.print(shell.client.cancel(&run)?, |record| Page::default().table("", [run_row(record)]).print())
        }
    }
}

fn run_row(RunRecord { result, started, skill, script, .. }: &RunRecord) -> [String; 5] {
    let code = result.exit_code.filter(|_| result.error.is_none()).map(|code| format!(" {code}")).unwrap_or_default();
    let what = [skill, script].into_iter().flatten().cloned().collect::<Vec<_>>().join(" ");
    [result.run_id.clone(), started.clone(), spelled(&result.status) + &code, spelled(&result.changes_state), what]
}

pub fn approvals(shell: &Shell, command: Approvals) -> Result<u8> {
    let answer = |id: &str, yes: bool| {
        shell.print(shell.client.answer(id, yes)?, |approval| {
            let mut page = Page::default();
            super::run::describe(&mut page, approval);
            page.line(match approval.waiting {
                _ if !yes => "Denied.",
                true => "Approved. The run goes on.",
                false => "Approved, for the next time that the same is asked.",
            });
            page.print();
        })
    };
    match command {
        Approvals::Approve { id } => answer(&id, true),
        Approvals::Deny { id } => answer(&id, false),
        Approvals::List => shell.print(shell.client.approvals()?, |approvals| {
            let mut page = Page::default();
            for approval @ Approval { id, run_id, waiting, .. } in approvals {
                let asker = match waiting {
                    _ if run_id == id => "an agent asks".into(),
                    true => format!("run {run_id} is waiting"),
                    false => format!("run {run_id} did not wait"),
                };
                super::run::describe(page.line(format_args!("{id}: {asker}")), approval);
            }
            page.line(format_args!("{} open.", counted(approvals.len(), "approval"))).print();
        }),
    }
}

pub fn audit(shell: &Shell, verify: bool, limit: u32) -> Result<u8> {
    if verify {
        return shell.print(shell.client.verify_audit()?, |report| {
            Page::default()
                .line(format_args!(
                    "The chain is whole: {}, head {}",
                    counted(report.records as usize, "record"),
                    report.head
                ))
                .print();
        });
    }
    let row = |AuditRecord { seq, time, event, run_id, data, .. }: &AuditRecord| {
        let run = serde_json::from_value::<RunRecord>(data.clone()).ok().filter(|run| !run.started.is_empty());
        let summary = run.map_or_else(|| data.to_string(), |run| run_row(&run)[2..].join(" "));
        [seq.to_string(), time.clone(), event.clone(), run_id.clone().unwrap_or_default(), summary]
    };
    shell.print(shell.client.audit(limit)?, |records| Page::default().table("", records.iter().map(row)).print())
}

pub fn doctor(shell: &Shell) -> Result<u8> {
    let doctor = shell.client.doctor(&shell.context)?;
    shell.print(&doctor, |doctor| {
        let mut page = Page::default();
        let rows = doctor.backends.iter().flat_map(|each| {
            [[each.name.clone(), each.reason.clone()]]
                .into_iter()
                .chain(each.hint.clone().map(|hint| [String::new(), hint]))
        });
        page.line(format_args!("Sandbox: {}", doctor.sandbox.as_deref().unwrap_or("none works, so no script runs")))
            .table("  ", rows);
        doctor.notes.iter().for_each(|note| _ = page.line(format_args!("* {note}")));
        page.line("Interpreters:").pairs("  ", &doctor.interpreters);
        page.line(format_args!("Skills: {}", counted(doctor.findings.len(), "problem")));
        super::skills::add_findings(&mut page, &doctor.findings);
        page.print();
    })?;
    Ok(u8::from(doctor.sandbox.is_none()))
}

pub fn daemon(shell: &Shell, command: Daemon) -> Result<u8> {
    let say = |text: &str| Page::default().line(text).print();
    match command {
        Daemon::Stop => {
            let stopped = shell.client.stop()?;
            shell.print(json!({"running": false, "stopped": stopped}), |_| {
                say(if stopped { "Stopped." } else { "No daemon is running." })
            })
        }
        Daemon::Status => match shell.client.status()? {
            None => {
                shell.print(json!({"running": false}), |_| say("No daemon is running. The next command starts one."))
            }
            Some(status) => shell.print(status, |status| {
                let (runs, ready) = (counted(status.active_runs, "run"), status.pool.ready);
                say(&format!(
                    "blitzd {} (pid {}) on {}: {runs} active, {ready} ready in the pool",
                    status.version, status.pid, status.socket
                ));
            }),
        },
    }
}
