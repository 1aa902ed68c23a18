//! Finds `.pth` files and `sitecustomize` modules, which Python evaluates as it starts.
//!
//! A waiting interpreter would evaluate them early, without the workspace and the run's variables. So an interpreter
//! waits only if each hook is either tested or a part of the system's own Python installation.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::envs::Env;
use crate::files::{Root, Stamp, Time, list, read_limited};
use crate::host::Interpreter;

pub const HOOK_MODULES: [&str; 2] = ["sitecustomize", "usercustomize"];
/// The `.pth` files of setuptools, and of virtualenv and uv. Each only adds a finder to `sys.meta_path`.
const TESTED_HOOKS: [&str; 2] = ["distutils-precedence.pth", "_virtualenv.pth"];
const MAX_RECORD_BYTES: u64 = 16 << 20;
const MAX_CACHED_DIRECTORIES: usize = 256;

/// For each directory on an import path, its stamp and whether it had an untested hook.
#[derive(Default)]
pub struct StartupHooks(Mutex<HashMap<PathBuf, (Stamp, bool)>>);

impl StartupHooks {
    /// `environment` replaces the packages of `python`.
    pub fn has_untested_hook(&self, python: &Interpreter, environment: Option<&Arc<Env>>) -> bool {
        if let Some(blitz_bundles::Entry::Host { source, .. }) = environment.and_then(|environment| environment.entry())
        {
            let (major, minor) = python.release();
            return self.check_directory(&Path::new(&source).join(format!("lib/python{major}.{minor}/site-packages")));
        }
        python.modules.iter().any(|directory| self.check_directory(directory))
    }

    fn check_directory(&self, path: &Path) -> bool {
        let stamped_at = Time::coarse();
        let Some(stamp) = Stamp::at(path) else { return false };
        if let Some((_, has_hook)) = self.0.lock().get(path).filter(|(cached, _)| *cached == stamp) {
            return *has_hook;
        }
        let has_hook = scan_directory(path);
        let mut cache = self.0.lock();
        if cache.len() >= MAX_CACHED_DIRECTORIES {
            cache.clear();
        }
        cache.extend(stamp.is_settled(stamped_at).then(|| (path.into(), (stamp, has_hook))));
        has_hook
    }
}

fn scan_directory(path: &Path) -> bool {
    let Ok(directory) = Root::open(path) else { return false };
    let names = list(&directory).unwrap_or_default();
    let names = || names.iter().map(|name| name.to_string_lossy());
    let is_hook = |name: &str| {
        (name.ends_with(".pth") && !TESTED_HOOKS.contains(&name))
            || name.split('.').next().is_some_and(|stem| HOOK_MODULES.contains(&stem))
    };
    let hooks = Vec::from_iter(names().filter(|name| is_hook(name)));
    if hooks.is_empty() {
        return false;
    }
    let is_virtual_environment = path.ancestors().nth(3).is_some_and(|prefix| prefix.join("pyvenv.cfg").exists());
    let installs_hook = |metadata_directory: &str| {
        let record = directory.read(Path::new(metadata_directory).join("RECORD"));
        record.and_then(|file| read_limited(file, MAX_RECORD_BYTES)).is_ok_and(|record| {
            let record = String::from_utf8_lossy(&record);
            let mut installed = record.lines().filter_map(|row| row.split([',', '/']).next());
            installed.any(|name| hooks.iter().any(|hook| hook == name))
        })
    };
    is_virtual_environment
        // `setup.py develop` writes this one, and no RECORD.
        || hooks.iter().any(|hook| hook == "easy-install.pth")
        || names().any(|name| name.ends_with(".dist-info") && installs_hook(&name))
}
