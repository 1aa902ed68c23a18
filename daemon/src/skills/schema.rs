//! Compiles a skill's JSON Schema, and validates input against it, in a child process with resource limits.
//!
//! No static check bounds the cost of references, combinators and regular expressions, and a thread can be neither
//! stopped nor kept from aborting the daemon.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::process::{Command, ExitCode};
use std::time::Duration;

use blitz_policy::Digest;
use blitz_policy::settings::Size;
use blitz_policy::skill::{InputSchema, SchemaError, Skill, check_input_syntax};
use rustix::fs::MemfdFlags;
use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::daemon::Daemon;
use crate::error::{Code, Doing, Error, Result, refused};
use crate::host::run_to;

/// The argument that makes `blitzd` the validator.
pub const VALIDATOR_ARGUMENT: &str = "--validate-schema";
const MAX_CPU_SECONDS: u64 = 2;
const MAX_MEMORY: Size = Size(512 << 20);
const STACK_BYTES: usize = 32 << 20;
/// Only matters on an overloaded machine, where the CPU limit is slow to be reached.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Fails if the schema of `skill` does not compile within the limits.
pub fn check_schema(daemon: &Daemon, skill: &Skill) -> Result {
    let Some(schema) = &skill.definition.input else { return Ok(()) };
    let cache_key = Digest::of(format!("schema {} {}", blitz_wire::VERSION, schema.schema));
    if daemon.store.recall::<bool>(cache_key).is_none() {
        run_validator(skill, schema, "")?;
        daemon.store.remember(cache_key, &true);
    }
    Ok(())
}

/// Fails unless `input` is JSON, and matches the schema of `skill` if there is one.
pub fn check_input(daemon: &Daemon, skill: Option<&Skill>, input: Option<&str>) -> Result {
    skill.map_or(Ok(()), |skill| check_schema(daemon, skill))?;
    let Some(input) = input else { return Ok(()) };
    check_input_syntax(input).map_err(refused)?;
    let schema = skill.and_then(|skill| Some((skill, skill.definition.input.as_ref()?)));
    schema.map_or(Ok(()), |(skill, schema)| run_validator(skill, schema, input))
}

/// With an empty `input`, it only compiles `schema`.
fn run_validator(skill: &Skill, schema: &InputSchema, input: &str) -> Result {
    let write_request = || {
        let mut file = File::from(rustix::fs::memfd_create("schema", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(schema)?)?;
        write!(file, "\n{input}")?;
        file.rewind().map(|()| file)
    };
    let request = write_request().doing("write the request for the schema validator")?;
    let mut command = Command::new("/proc/self/exe");
    let output = match run_to(command.arg(VALIDATOR_ARGUMENT).env_clear(), request.into(), None, TIMEOUT) {
        Err(error) if error.raw_os_error().is_none() => return Err(describe_limit_error(skill, input, &error)),
        output => output.doing("start the schema validator")?,
    };
    let outcome: std::result::Result<(), SchemaError> =
        serde_json::from_slice(&output).doing("read the result of the schema validator")?;
    outcome.map_err(|error| match error {
        SchemaError::InvalidSchema(problem) => Code::InvalidSkill.error(
            format!("{}: `json_schema` in SKILL.md is not a valid schema: {problem}", skill.name()),
            "For `json_schema`, write a valid schema.",
        ),
        SchemaError::InvalidInput { pointer, message } => {
            let location = if pointer.is_empty() { pointer } else { format!(" at {pointer}") };
            Code::InvalidInput.error(
                format!("the input does not fit the skill's schema{location}: {message}"),
                "`blitz skills show SKILL --json` gives the schema as `input_schema`.",
            )
        }
    })
}

fn describe_limit_error(skill: &Skill, input: &str, cause: &io::Error) -> Error {
    let (code, action, hint) = match input {
        "" => (Code::InvalidSkill, "compiling", "Simplify the schema's references and patterns."),
        _ => (Code::InvalidInput, "validating the input against", "Simplify the schema, or pass less input."),
    };
    let limits = format!("{MAX_CPU_SECONDS} s of processor time, {MAX_MEMORY} of memory, or its stack");
    code.error(format!("{}: {action} `json_schema` exceeded {limits} ({cause})", skill.name()), hint)
}

/// The validator process. Its stdin has the schema on one line and then the input, and its stdout gets the result.
pub fn run_validator_process() -> ExitCode {
    let validate_in_thread = || {
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        for (resource, limit) in [(Resource::Cpu, MAX_CPU_SECONDS), (Resource::Data, MAX_MEMORY.0)] {
            let limit = Some(limit.min(rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
            rustix::process::setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
        }
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(validate_stdin)?;
        thread.join().map_err(|_| io::Error::other("the validator panicked"))?
    };
    validate_in_thread().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn validate_stdin() -> io::Result<()> {
    let request = io::read_to_string(io::stdin())?;
    let (schema, input) = request.split_once('\n').ok_or(io::ErrorKind::InvalidInput)?;
    let input = (!input.is_empty()).then(|| serde_json::from_str(input)).transpose()?;
    let outcome = serde_json::from_str::<InputSchema>(schema)?.validate(input.as_ref());
    writeln!(io::stdout(), "{}", serde_json::to_string(&outcome)?)
}
