//! A skill's blocked files, which are hashed but never shown, stored or sent.

use std::path::Path;

use blitz_policy::skill::{Folder, Script};
use blitz_policy::{Blocked, Manifest, ManifestEntry};

use super::Loaded;
use crate::error::{Code, Result};

/// A skill's own `.env` is as secret as a workspace's.
pub(super) fn is_blocked(blocked: &Blocked, folder: &Path, key: &str) -> bool {
    Path::new(key).ancestors().any(|each| each.parent().is_some() && blocked.hides(&folder.join(each)))
}

/// A skill's files, of which the blocked ones cannot be read.
pub struct Unblocked<'a>(pub &'a Loaded, pub &'a Blocked);

impl Folder for Unblocked<'_> {
    fn manifest(&self) -> &Manifest {
        &self.0.files.manifest
    }

    fn read(&self, path: &str) -> std::result::Result<Vec<u8>, String> {
        self.0.check_unblocked(self.1, path).map_err(|error| error.message)?;
        self.0.files.read(path)
    }
}

impl Loaded {
    pub fn is_blocked(&self, blocked: &Blocked, key: &str) -> bool {
        is_blocked(blocked, &self.files.path, key)
    }

    /// Fails if the file, or the one that it links to, is blocked.
    pub fn check_unblocked(&self, blocked: &Blocked, key: &str) -> Result {
        let target = self.files.target(key).map_or(key, |(target, _)| target);
        if [key, target].iter().any(|key| self.is_blocked(blocked, key)) {
            return Err(Code::PolicyDenied
                .error(format!("{key} is a blocked path"), "Lift it with `allowed_paths` under [skills.policy]."));
        }
        Ok(())
    }

    /// Fails unless the script's file, if it has one, is there and may be read.
    pub fn check_script(&self, blocked: &Blocked, script: &Script) -> Result {
        let Some(path) = script.file() else { return Ok(()) };
        let own = "Put the script itself in the skill's folder";
        let hint =
            script.declared_at.map_or(format!("{own}."), |line| format!("{own}, or correct line {line} of SKILL.md."));
        self.files.target(path).map_err(|problem| Code::ScriptNotFound.error(problem, hint))?;
        self.check_unblocked(blocked, path)
    }

    /// Its files without the blocked ones.
    pub fn shareable(&self, blocked: &Blocked) -> Vec<(&String, &ManifestEntry)> {
        self.files.manifest.files.iter().filter(|(key, _)| !self.is_blocked(blocked, key)).collect()
    }
}
