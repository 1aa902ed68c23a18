//! Interpreters, wherever they are installed. What is on `PATH` may be a shim, so each is asked where it lives.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use blitz_policy::Digest;
use blitz_wire::OsText;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{SearchPath, output_of};
use crate::error::{Code, Error, Result};
use crate::files::Stamp;
use crate::paths::lexical;
use crate::store::Store;

/// Variables by which version managers choose.
const SELECTORS: [&str; 7] = ["HOME", "PYENV_", "ASDF_", "MISE_", "NODENV_", "VOLTA_", "DOTNET_ROOT"];
/// Files by which they choose, relative to the folder of the shims.
const SELECTOR_FILES: [&str; 4] =
    ["../version", "../../.tool-versions", "../../../../.config/mise/config.toml", "../tools/user/platform.json"];
/// What an installation needs of its prefix, which may be a folder as private as `~/.local`.
const PREFIX_PARTS: [&str; 8] =
    ["bin", "lib", "lib64", "libexec", "pyvenv.cfg", "ssl", "share/zoneinfo", "share/terminfo"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Kind {
    Python,
    Node,
    PowerShell,
}

impl Kind {
    pub fn program(self) -> &'static str {
        match self {
            Self::Python => "python3",
            Self::Node => "node",
            Self::PowerShell => "pwsh",
        }
    }

    fn missing(self, why: String) -> Error {
        Code::ProgramNotFound
            .error(why, format!("Install {}, and put it on PATH outside the workspace.", self.program()))
    }

    /// Arguments that make it print its [`Interpreter`] as one line of JSON.
    fn question(self) -> &'static [&'static str] {
        match self {
            Self::Python => &[
                "-Ic",
                "import json, os, sys; own = os.path.dirname(os.__file__); \
                 names = os.listdir(own) + [n for d in sys.path if d.endswith('lib-dynload') and os.path.isdir(d) for n in os.listdir(d)]; \
                 names += list(sys.builtin_module_names) + list(getattr(sys, 'stdlib_module_names', ())); \
                 print(json.dumps(dict(executable=sys.executable, version=sys.version.split()[0], \
                 prefixes=[sys.prefix, sys.base_prefix, sys.base_exec_prefix], modules=sys.path, \
                 standard=[name.split('.')[0] for name in names])))",
            ],
            Self::Node => &[
                "-p",
                "JSON.stringify({executable: process.execPath, version: process.versions.node, \
                 strips_types: Boolean(process.config.variables.node_use_amaro)})",
            ],
            Self::PowerShell => &[
                "-NoProfile",
                "-Command",
                "@{executable = \"$PSHOME/pwsh\"; version = \"$($PSVersionTable.PSVersion)\"; folders = @($PSHOME, \
                 [Runtime.InteropServices.RuntimeEnvironment]::GetRuntimeDirectory() -replace '/shared/.*')} \
                 | ConvertTo-Json -Compress",
            ],
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Interpreter {
    pub executable: PathBuf,
    pub version: String,
    prefixes: Vec<PathBuf>,
    /// What a sandbox must show for it to work.
    pub folders: Vec<PathBuf>,
    /// Where it finds modules.
    pub modules: Vec<PathBuf>,
    /// The modules of its standard library.
    pub standard: HashSet<String>,
    /// Whether this Node can strip TypeScript's types. A distribution may build any version without that.
    pub strips_types: bool,
    stamp: Option<Stamp>,
}

impl Interpreter {
    /// Changes when a package is installed or removed, which an interpreter that already waits would miss.
    pub fn module_stamps(&self) -> Vec<Option<Stamp>> {
        self.modules.iter().map(Stamp::at).chain([self.stamp]).collect()
    }

    /// The first two numbers of the version.
    pub fn release(&self) -> (u32, u32) {
        let mut numbers = self.version.split('.').map(|number| number.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }

    fn complete(mut self) -> Self {
        // Each link on the way to the program must resolve inside the sandbox too.
        let hops = std::iter::successors(Some(self.executable.clone()), |link| {
            Some(link.parent()?.join(link.read_link().ok()?))
        });
        let by_hop = hops.take(16).filter_map(|hop| Some(lexical(&hop).parent()?.parent()?.to_path_buf()));
        let prefixes: BTreeSet<PathBuf> = by_hop.chain(self.prefixes.iter().cloned()).collect();
        let parts = prefixes.iter().flat_map(|prefix| PREFIX_PARTS.map(|part| prefix.join(part)));
        self.folders.extend(parts.chain([self.executable.clone()]).filter(|path| path.exists()));
        self.stamp = Stamp::at(&self.executable);
        self
    }
}

#[derive(Default)]
pub struct Interpreters(Mutex<HashMap<Digest, Result<Arc<Interpreter>>>>);

impl Interpreters {
    /// The one that the caller would get by typing its name.
    pub fn find(
        &self,
        kind: Kind,
        search: &SearchPath,
        env: &BTreeMap<String, OsText>,
        store: &Store,
    ) -> Result<Arc<Interpreter>> {
        let program =
            search.find(kind.program()).ok_or_else(|| kind.missing(format!("{} is not on PATH", kind.program())))?;
        self.at(kind, program, search, env, store)
    }

    pub fn at(
        &self,
        kind: Kind,
        program: PathBuf,
        search: &SearchPath,
        env: &BTreeMap<String, OsText>,
        store: &Store,
    ) -> Result<Arc<Interpreter>> {
        let selectors: Vec<_> =
            env.iter().filter(|(name, _)| SELECTORS.iter().any(|start| name.starts_with(start))).collect();
        let stamps: Vec<_> = SELECTOR_FILES.iter().map(|file| Stamp::at(program.with_file_name(file))).collect();
        let key = Digest::of(
            serde_json::to_vec(&(
                blitz_wire::VERSION,
                kind.question(),
                OsText::from(&program),
                Stamp::at(&program),
                stamps,
                &selectors,
            ))
            .unwrap_or_default(),
        );

        let is_current = |found: &Interpreter| found.stamp == Stamp::at(&found.executable);
        let mut known = self.0.lock();
        if !known.get(&key).is_some_and(|found| found.as_deref().map_or(true, is_current)) {
            let ask = || {
                let mut command = Command::new(&program);
                command.args(kind.question()).env_clear().env("PATH", search.joined());
                let output = output_of(command.envs(selectors.iter().map(|(name, value)| (name, &value.0))))?;
                let line = output.split(|byte| *byte == b'\n').rfind(|line| line.starts_with(b"{")).unwrap_or_default();
                let found = serde_json::from_slice::<Interpreter>(line)?.complete();
                store.remember(key, &found);
                std::io::Result::Ok(found)
            };
            let found = store.recall(key).filter(is_current).map_or_else(ask, Ok);
            known.insert(
                key,
                found
                    .map(Arc::new)
                    .map_err(|error| kind.missing(format!("{} does not work: {error}", program.display()))),
            );
        }
        known[&key].clone()
    }

    /// Makes the next search ask again.
    pub fn forget_failures(&self) {
        self.0.lock().retain(|_, found| found.is_ok());
    }
}
