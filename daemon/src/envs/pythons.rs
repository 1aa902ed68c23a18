//! Finding a Python that meets a script's `requires-python`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use blitz_policy::Digest;
use blitz_policy::packages::Packages;

use super::{Env, InUse, Kind};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Result};
use crate::host::{self, Interpreter, output_of};

pub enum Python {
    /// With the environment that it lies in, if uv installed it for us.
    Ready(Arc<Interpreter>, Option<InUse>),
    /// uv would have to install one.
    Absent,
}

/// The caller's own if it fits, else one installed earlier, else one that uv finds.
pub fn choose(daemon: &Daemon, caller: &Caller, packages: &Packages) -> Result<Python> {
    let usual = caller.interpreter(daemon, host::Kind::Python);
    if packages.requires_python.is_empty()
        || usual.as_ref().is_ok_and(|python| packages.accepts_python(&python.version))
    {
        return usual.map(|python| Python::Ready(python, None));
    }
    let fits = |env: &Arc<Env>| {
        env.record.recipe.kind == Kind::Interpreter
            && env.record.inventory.packages.values().all(|version| packages.accepts_python(version))
    };
    if let Some(installed) =
        daemon.envs.all().into_iter().filter(fits).map(|env| env.id.clone()).min().and_then(|id| daemon.envs.find(&id))
    {
        return Ok(Python::Ready(installed_in(daemon, caller, &installed.env)?, Some(installed)));
    }
    let wanted = packages.python_range();
    let Some(uv) = caller.search.find("uv") else {
        let have = usual.map_or("there is no python3".into(), |python| format!("python3 is {}", python.version));
        let message = format!("the script needs Python {wanted}, but {have}, and without uv no other can be found");
        return Err(Code::ProgramNotFound.error(message, "Install uv, or put a Python that fits first on PATH."));
    };
    let key = Digest::of_json(&(&wanted, caller.variable("PATH"), caller.variable("HOME")));
    let known = daemon.envs.found_pythons.lock().get(&key).filter(|path| path.exists()).cloned();
    let found = known
        .or_else(|| ask_uv(caller, &uv, &wanted, usual.ok().as_deref()))
        .filter(|path| caller.search.accepts(path));
    let Some(path) = found else { return Ok(Python::Absent) };
    daemon.envs.found_pythons.lock().insert(key, path.clone());
    let python = caller.interpreter_at(daemon, host::Kind::Python, path)?;
    Ok(if packages.accepts_python(&python.version) { Python::Ready(python, None) } else { Python::Absent })
}

pub fn installed_in(daemon: &Daemon, caller: &Caller, env: &Env) -> Result<Arc<Interpreter>> {
    let folder = env.content().join(env.record.inventory.modules.first().cloned().unwrap_or_default());
    caller.interpreter_at(daemon, host::Kind::Python, folder.join("bin/python3"))
}

fn ask_uv(caller: &Caller, uv: &Path, wanted: &str, usual: Option<&Interpreter>) -> Option<PathBuf> {
    // Version managers keep their other Pythons beside the one in use, and off PATH.
    let shelf = usual
        .and_then(|python| python.executable.ancestors().nth(3))
        .filter(|shelf| shelf.ends_with("versions") || shelf.ends_with("python"));
    let mut beside: Vec<PathBuf> = shelf
        .into_iter()
        .flat_map(|shelf| shelf.read_dir().into_iter().flatten().flatten())
        .map(|each| each.path().join("bin"))
        .collect();
    beside.sort();
    let mut command = Command::new(uv);
    command
        .args([
            "python",
            "find",
            "--no-config",
            "--no-cache",
            "--no-project",
            "--system",
            "--no-python-downloads",
            wanted,
        ])
        .env_clear();
    command.env("PATH", std::env::join_paths(beside.iter().chain(&caller.search.folders)).ok()?);
    command.envs(
        ["HOME", "XDG_DATA_HOME", "UV_PYTHON_INSTALL_DIR"]
            .iter()
            .filter_map(|name| Some((name, caller.variable(name)?))),
    );
    String::from_utf8(output_of(&mut command).ok()?)
        .ok()?
        .lines()
        .rfind(|line| line.starts_with('/'))
        .map(PathBuf::from)
}

/// What is on `PATH` may be a version manager's shim, which would not work in a sandbox. uv names itself in `$UV`.
pub(super) fn real_uv(uv: &Path) -> PathBuf {
    let mut start = [0; 4];
    let is_program =
        std::fs::File::open(uv).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut start)).is_ok()
            && start == *b"\x7fELF";
    let real = uv.canonicalize().unwrap_or(uv.into());
    if is_program && real.ends_with("uv") {
        return real;
    }
    let asked = output_of(Command::new(uv).args([
        "run",
        "--quiet",
        "--no-config",
        "--no-cache",
        "--no-project",
        "--offline",
        "printenv",
        "UV",
    ]));
    asked
        .ok()
        .and_then(|path| Some(PathBuf::from(String::from_utf8(path).ok()?.trim())))
        .filter(|path| path.is_file())
        .unwrap_or(real)
}
