//! The Landlock rulesets of the built-in backend.
//!
//! With namespaces, rules are fixed before the request says where its workspace lies, and can only name folders that exist. So
//! mounts decide what is visible and writable, and Landlock takes away what no script needs anywhere: making and
//! driving devices, changing mounts, and tracing, signalling or reaching abstract sockets outside the sandbox.

use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
    path_beneath_rules,
};

/// The first that lets a file move between folders.
const OLDEST: ABI = ABI::V2;
const NEWEST: ABI = ABI::V9;

/// Confines the calling thread and its future children. Fails on a kernel without Landlock.
pub fn restrict() -> Result<(), RulesetError> {
    let ordinary = AccessFs::from_all(NEWEST) & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev);
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(OLDEST))?
        // Namespaces already enforce what the later versions add.
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(["/"], ordinary))?
        .add_rules(path_beneath_rules(["/dev"], AccessFs::IoctlDev))?
        .restrict_self()
        .map(drop)
}

/// All that a script without namespaces may open.
#[derive(Default)]
pub struct Paths {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
}

impl Paths {
    /// Landlock cannot take anything out of a rule, so a folder that holds a hidden path is allowed entry by entry.
    pub fn allow_except(&mut self, path: &Path, hidden: &[&Path]) {
        let within: Vec<&Path> = hidden.iter().copied().filter(|each| each.starts_with(path)).collect();
        if within.is_empty() {
            self.readable.push(path.into());
        } else if !within.contains(&path) {
            let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
            // A rule for a link would be a rule for its target.
            for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())) {
                self.allow_except(&entry.path(), &within);
            }
        }
    }

    /// Confines the calling thread to these paths. Truncating is covered from ABI 3, so that is the oldest.
    pub fn restrict(&self, abi: u8) -> Result<(), RulesetError> {
        let abi = ABI::from(i32::from(abi)).clamp(ABI::V3, NEWEST);
        let ordinary = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev);
        let devices = ["null", "zero", "full", "random", "urandom"].map(|name| Path::new("/dev").join(name));
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(ABI::V3))?
            // The init's guard already enforces what the later versions add.
            .set_compatibility(CompatLevel::BestEffort)
            .handle_access(AccessFs::from_all(abi))?;
        if abi >= ABI::V6 {
            ruleset = ruleset.scope(Scope::from_all(abi))?;
        }
        ruleset
            .create()?
            .add_rules(path_beneath_rules(&self.readable, AccessFs::from_read(abi)))?
            .add_rules(path_beneath_rules(["/etc"], AccessFs::ReadDir))?
            .add_rules(path_beneath_rules(self.writable.iter().chain(&devices), ordinary))?
            .restrict_self()
            .map(drop)
    }
}
