//! The `blitz` command, which uses nothing but the client library.

mod arguments;
mod backup;
mod changes;
mod envs;
mod fleet;
mod records;
mod registries;
mod run;
mod skills;
mod terminal;
mod versions;

use blitz::{Client, Code, Context, ErrorBody, Result, RunRequest, RunResult};
use clap::{CommandFactory, Parser};

use self::arguments::{Arguments, Command};
use self::terminal::{print_json, report};

/// Where blitz itself refused or failed to run something.
const NOT_RUN: u8 = 125;

/// What every command is given.
struct Shell {
    client: Client,
    context: Context,
    json: bool,
}

impl Shell {
    /// Prints a value as JSON or, by `for_people`, as text.
    fn print<T: serde::Serialize>(&self, value: T, for_people: impl FnOnce(&T)) -> Result<u8> {
        if self.json {
            print_json(&value)
        } else {
            for_people(&value)
        }
        Ok(0)
    }
}

/// Gives the exit status.
pub fn main() -> u8 {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return misused(error),
    };
    let Arguments { command, json, workspace } = arguments;
    let runs_something = match &command {
        Command::Fleet(fleet::Fleet::Submit(submit)) => submit.batch.is_none(),
        other => matches!(other, Command::Run { .. } | Command::Exec { .. }),
    };
    let context = Context { workspace: workspace.map(Into::into), ..Context::current() };
    Client::from_env().and_then(|client| dispatch(&Shell { client, context, json }, command)).unwrap_or_else(|error| {
        match json {
            true if runs_something => print_json(&RunResult::failed(error)),
            true => print_json(&ErrorBody { error }),
            false => report(&error),
        }
        if runs_something { NOT_RUN } else { 1 }
    })
}

fn dispatch(shell: &Shell, command: Command) -> Result<u8> {
    let words = |words: Vec<std::ffi::OsString>| words.into_iter().map(Into::into).collect();
    match command {
        Command::Run { skill, script, options, args } => run::run(
            shell,
            RunRequest { skill: Some(skill.into()), script, args: words(args), ..run::request(shell, options) },
        ),
        Command::Exec { skill, options, command } => run::run(
            shell,
            RunRequest { skill: skill.map(Into::into), command: words(command), ..run::request(shell, options) },
        ),
        Command::Diff { run, stat } => changes::diff(shell, &run, stat),
        Command::Apply { run, paths, force } => changes::apply(shell, &run, words(paths), force),
        Command::Discard { run } => changes::discard(shell, &run),
        Command::Undo { run } => changes::undo(shell, run),
        Command::Skills(command) => skills::skills(shell, command),
        Command::Playbook(command) => versions::playbook(shell, command),
        Command::Release(command) => versions::release(shell, command),
        Command::Trust { revoke, yes } => skills::trust_project(shell, revoke, yes),
        Command::Envs(command) => envs::envs(shell, command),
        Command::Runs(command) => records::runs(shell, command),
        Command::Approvals(command) => records::approvals(shell, command),
        Command::Audit { verify, limit } => records::audit(shell, verify.is_some(), limit),
        Command::Mcp { agent } => {
            on_runtime(blitz_mcp::serve(shell.client.clone().into(), shell.context.clone(), agent)).map(|()| 0)
        }
        Command::Worker(options) => on_runtime(fleet::worker(shell, options)),
        Command::Fleet(command) => on_runtime(fleet::fleet(shell, command)),
        Command::Backup { file } => backup::create_backup(shell, &file),
        Command::Restore(arguments) => backup::restore_backup(shell, arguments),
        Command::Doctor => records::doctor(shell),
        Command::Daemon(command) => records::daemon(shell, command),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "blitz", &mut script);
            terminal::write_out(&script);
            Ok(0)
        }
        Command::Manual { folder } => clap_mangen::generate_to(Arguments::command(), folder)
            .map(|()| 0)
            .map_err(|error| Code::Io.error(format!("could not write the pages: {error}"), "Name a folder of yours.")),
    }
}

/// Only the commands that need a runtime start one.
fn on_runtime<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Code::Io.error(format!("could not start: {error}"), "Check `ulimit -n`."))?;
    let outcome = runtime.block_on(work);
    // A thread may still be reading stdin.
    runtime.shutdown_background();
    outcome
}

/// A mistake in the options of `run` or `exec` must not look like the script's own exit status.
fn misused(error: clap::Error) -> u8 {
    let own: Vec<_> = std::env::args_os().skip(1).take_while(|word| word != "--").collect();
    let runs_something = own.iter().find(|word| *word != "--json").is_some_and(|word| word == "run" || word == "exec");
    if error.use_stderr() && own.iter().any(|word| word == "--json") {
        let text = error.to_string();
        let problem = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        let error = Code::InvalidInput.error(problem, "`blitz help COMMAND` lists the options.");
        if runs_something { print_json(&RunResult::failed(error)) } else { print_json(&ErrorBody { error }) }
    } else {
        let _ = error.print();
    }
    if error.use_stderr() && runs_something { NOT_RUN } else { error.exit_code() as u8 }
}
