//! What the sandbox is told to execute: the command line and the variables.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Arc;

use blitz_bundles::Entry;
use blitz_bundles::layout::NODE_ENTRY;
use blitz_policy::imports::Runner;
use blitz_policy::skill::{Language, Shebang};
use blitz_sandbox::messages::Command;

use super::Run;
use super::provision::Provisioned;
use crate::sandbox::{Blueprint, HOOK_MODULES};
use crate::skills::Snapshots;

/// Variables that an interpreter or the C library reads as it starts, which is too late for one that waits.
const READ_AT_START: [&str; 15] = [
    "PYTHON", "_PYTHON", "NODE_", "TSX_", "UV_", "LANG", "LC_", "LOCPATH", "GCONV_", "LD_", "TZ", "HOME", "MALLOC_",
    "GLIBC_", "OPENSSL",
];
/// Those of them that name no file. They have the same effect before the workspace is mounted as after.
const NAME_NO_FILE: [&str; 9] = [
    "PYTHONUNBUFFERED",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHASHSEED",
    "PYTHONUTF8",
    "PYTHONIOENCODING",
    "LANG",
    "LC_",
    "NODE_ENV",
    "MALLOC_",
];
/// With one of these, bash would not read `guest/start.bash`, or would run it differently.
const BASH_READS: [&str; 7] = ["BASH", "SHELLOPTS", "POSIX", "TMOUT", "PWD", "OLDPWD", "SECONDS"];

/// Paths as the script sees them.
pub(super) struct Places<'a> {
    pub cwd: &'a Path,
    pub skill: Option<&'a Path>,
    pub output: Option<&'a Path>,
    /// Something of the caller's is mounted over the private `/tmp`.
    pub covers_tmp: bool,
}

pub(super) struct Program {
    pub command: Command,
    /// Whether the interpreter that waits in any sandbox of the run's blueprint will do.
    pub may_wait: bool,
    /// For sandboxes that have executed the script's first imports, started its bash, or made a process for it.
    pub ahead: Option<Arc<Blueprint>>,
}

impl Program {
    /// One that no interpreter waits for.
    fn plain(command: Command, provisioned: &Provisioned) -> Self {
        Self { command, may_wait: false, ahead: provisioned.blueprint.with_spare() }
    }

    /// For a sandbox that has its script already. Only a bash has no instructions yet.
    pub fn use_ahead(&mut self) {
        self.may_wait = true;
        self.command.instructions = self.command.instructions.take().or_else(|| Some(as_bash(&self.command)));
    }
}

fn has_prefix(name: &OsStr, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
}

pub(super) fn program(
    run: &mut Run<'_>,
    provisioned: &Provisioned,
    places: &Places<'_>,
    placeholders: Vec<(OsString, OsString)>,
) -> Program {
    let (env, may_wait) = variables(run, provisioned, places, placeholders);
    let (judged, request) = (&provisioned.judged, &run.request);
    let output = places.output.unwrap_or(Path::new("")).as_os_str().as_bytes();
    let word = |word: &blitz_wire::OsText| {
        OsString::from_vec(crate::credentials::replace(word.0.as_bytes(), super::judge::OUTPUT.as_bytes(), output))
    };
    let mut command = Command {
        argv: request.command.iter().chain(&request.args).map(word).collect(),
        env,
        cwd: places.cwd.into(),
        umask: request.umask.unwrap_or(0o022) & 0o777,
        merge_output: request.merge_output,
        instructions: None,
    };
    let (Some(loaded), Some(script), Some(skill)) = (&judged.skill, &judged.script, places.skill) else {
        return Program::plain(command, provisioned);
    };

    let inner = Snapshots::script_path(loaded, script);
    command.argv.insert(0, skill.join(&inner).into());
    let entry_point = script.entry_point.as_deref();
    let mut before = provisioned.interpreter.clone();
    match script.language {
        Language::Python => {
            let is_link = loaded.files.target(&inner).is_ok_and(|(target, _)| target != inner);
            // A script that imports relatively gets the package that it would have under `python -m`.
            let package = inner
                .rsplit_once('/')
                .filter(|_| judged.needs.imports.is_module)
                .map(|(folder, _)| folder.replace('/', "."));
            let flags = [(request.line_buffered, 'l'), (is_link, 'k')]
                .into_iter()
                .filter_map(|(set, letter)| set.then_some(letter));
            let own = [
                flags.collect(),
                skill.to_string_lossy().into(),
                package.unwrap_or_default(),
                entry_point.unwrap_or_default().replace('\0', ""),
            ];
            // The skill's root is on the import path of an interpreter that the run starts, and of no other.
            let has_hook = HOOK_MODULES.iter().any(|name| {
                let mut paths = loaded.files.manifest.files.range(name.to_string()..).map(|(path, _)| path);
                paths.next().is_some_and(|path| path.starts_with(name))
            });
            let ahead = if has_hook { None } else { ahead(provisioned, &command, skill) };
            let may_wait = may_wait && !has_hook;
            return Program { command: instructed(command, before, own), may_wait, ahead };
        }
        Language::JavaScript | Language::TypeScript => {
            command.argv.splice(..0, entry_point.into_iter().flat_map(|name| [NODE_ENTRY.into(), name.into()]));
            if judged.needs.runner != Runner::Bun {
                return Program { command: instructed(command, before, Default::default()), may_wait, ahead: None };
            }
        }
        Language::PowerShell => {
            let call = "$name, $file, $rest = $args; . $file; $value = @(& $name @rest); \
                        if ($value -and $value[-1] -is [int]) { $value | Select-Object -SkipLast 1; exit $value[-1] }; $value";
            let how = entry_point.map_or(vec!["-File"], |name| vec!["-CommandWithArgs", call, name]);
            before.extend(["-NoProfile", "-NonInteractive"].into_iter().chain(how).map(Into::into));
        }
        Language::Shell | Language::Cmd => {
            let shebang = script.text(&loaded.files).and_then(|code| Shebang::parse(code.as_bytes()));
            let Shebang { program, arguments } =
                shebang.unwrap_or(Shebang { program: "bash".into(), arguments: Vec::new() });
            // A shebang written on another system may name a path that this one lacks.
            let is_here =
                ["/bin/", "/usr/"].iter().any(|start| program.starts_with(start)) && Path::new(&program).exists();
            let program = if is_here { &program } else { program.rsplit('/').next().unwrap_or(&program) };
            let is_plain_bash =
                program.rsplit('/').next() == Some("bash") && arguments.is_empty() && entry_point.is_none();
            // The kernel may refuse other arguments, which a bash that has started would get all the same.
            let are_ordinary = command.argv.iter().map(|word| word.len() + 1).sum::<usize>() <= 64 << 10
                && !command.argv.iter().any(|word| word.as_bytes().contains(&0));
            if is_plain_bash && are_ordinary && !command.env.iter().any(|(name, _)| has_prefix(name, &BASH_READS)) {
                command.argv.insert(0, program.into());
                let start = |(skill, env)| provisioned.blueprint.with_bash(skill, command.argv[..2].to_vec(), env);
                return match fixed_ahead(provisioned, &command, skill).and_then(start) {
                    None => Program::plain(command, provisioned),
                    ahead => Program { command, may_wait: false, ahead },
                };
            }
            let call = entry_point
                .into_iter()
                .flat_map(|name| ["-c", r#"blitz_file=$1; shift; . "$blitz_file" && "$0" "$@""#, name]);
            before
                .extend([program].into_iter().chain(arguments.iter().map(String::as_str)).chain(call).map(Into::into));
        }
    }
    command.argv.splice(..0, before);
    Program::plain(command, provisioned)
}

/// Also says whether an interpreter that has already started can still take them.
fn variables(
    run: &mut Run<'_>,
    provisioned: &Provisioned,
    places: &Places<'_>,
    placeholders: Vec<(OsString, OsString)>,
) -> (Vec<(OsString, OsString)>, bool) {
    let judged = &provisioned.judged;
    let passed =
        judged.grant.passed.iter().filter_map(|name| Some((name.into(), judged.caller.env.get(name)?.0.clone())));
    let passed: Vec<(OsString, OsString)> = passed.collect();
    run.confidential.extend(passed.iter().map(|(_, value)| value.as_bytes().to_vec()));
    let declared =
        judged.script.iter().flat_map(|script| &script.variables).map(|(name, value)| (name.into(), value.into()));
    let mut env: BTreeMap<OsString, OsString> = declared.chain(passed).chain(placeholders).collect();
    let may_wait = !env.keys().any(|name| has_prefix(name, &READ_AT_START));
    env.remove(OsStr::new("SKILL_OUTPUT"));
    env.extend(places.output.map(|output| ("SKILL_OUTPUT".into(), output.into())));
    env.extend(places.covers_tmp.then(|| ("TMPDIR".into(), "/var/tmp".into())));
    if let Some(skill) = places.skill {
        env.insert("SKILL_DIR".into(), skill.into());
        let own = env.remove(OsStr::new("PYTHONPATH"));
        env.insert(
            "PYTHONPATH".into(),
            own.into_iter().fold(OsString::from(skill), |all, more| [all, more].join(OsStr::new(":"))),
        );
    }
    (env.into_iter().collect(), may_wait)
}

/// The skill and the variables, for a script that runs with no question asked, and with no network or secrets.
fn fixed_ahead(
    Provisioned { judged, snapshot, blueprint, .. }: &Provisioned,
    command: &Command,
    skill: &Path,
) -> Option<(Entry, Vec<(OsString, OsString)>)> {
    let snapshot = snapshot.as_ref().filter(|_| judged.grant.concerns.is_empty() && !blueprint.plan.online)?;
    let may_name_file = |(name, value): &(OsString, OsString)| {
        has_prefix(name, &READ_AT_START) && !has_prefix(name, &NAME_NO_FILE) && (name != "PYTHONPATH" || value != skill)
    };
    if command.env.iter().any(may_name_file) {
        return None;
    }
    let entry = Entry::Host { source: snapshot.path.clone().into(), target: skill.into(), owner: None };
    Some((entry, command.env.iter().filter(|(name, _)| name != "SKILL_OUTPUT").cloned().collect()))
}

fn ahead(provisioned: &Provisioned, command: &Command, skill: &Path) -> Option<Arc<Blueprint>> {
    let statements = &provisioned.judged.needs.imports.leading;
    let (entry, mut env) = fixed_ahead(provisioned, command, skill)?;
    // As in any waiting interpreter, `guest/start.py` adds the skill's root after Python's own start-up.
    env.retain(|(name, _)| name != "PYTHONPATH");
    provisioned.blueprint.importing(entry, command.argv[0].clone(), env, statements)
}

/// What `guest/start.bash` executes. Every byte that is not a letter or a digit is written as an escape.
fn as_bash(command: &Command) -> Vec<u8> {
    let quoted = |word: &OsString| {
        let escaped =
            |byte: &u8| if byte.is_ascii_alphanumeric() { char::from(*byte).into() } else { format!("\\x{byte:02x}") };
        format!("$'{}'", String::from_iter(word.as_bytes().iter().map(escaped)))
    };
    let mut code = format!("cd -P -- {} || exit 125\numask {:o}\n", quoted(&command.cwd), command.umask);
    let output = command.env.iter().find(|(name, _)| name == "SKILL_OUTPUT");
    code.extend(output.map(|(_, path)| format!("export SKILL_OUTPUT={}\n", quoted(path))));
    code.extend(command.merge_output.then_some("exec 2>&1\n"));
    format!("{code}set -- {}", Vec::from_iter(command.argv[2..].iter().map(quoted)).join(" ")).into()
}

/// Has `interpreter` run the command, given in the form that `guest/start.py` describes.
/// `own` is its flags, import root, package and entry point.
fn instructed(command: Command, interpreter: Vec<OsString>, mut own: [String; 4]) -> Command {
    own[0].extend(command.merge_output.then_some('m'));
    let head =
        [command.umask.to_string()].into_iter().chain(own).chain([command.env.len().to_string()]).map(OsString::from);
    let variables = command.env.iter().map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("=")));
    let fields: Vec<OsString> = [command.cwd].into_iter().chain(head).chain(variables).chain(command.argv).collect();
    // It starts in `/` whether it has waited or not, so that no file of the workspace's affects its start.
    let instructions = Some(fields.join(OsStr::new("\0")).into_vec());
    Command { argv: interpreter, cwd: "/".into(), merge_output: false, instructions, ..command }
}
