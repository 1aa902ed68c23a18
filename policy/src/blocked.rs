//! The files that no script sees.

use std::path::{Path, PathBuf};

use globset::{Candidate, GlobBuilder, GlobSet, GlobSetBuilder};

const BUILT_IN: &[&str] = &[
    ".env",
    ".env.*",
    ".env~",
    "#.env#",
    "#.env.*#",
    "*.pem",
    "*.key",
    "*.p12",
    "id_{rsa,dsa,ecdsa,ed25519}",
    "id_{rsa,dsa,ecdsa,ed25519}[._-]*",
    "ssh_host_*_key",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".git-credentials",
    "~/{.ssh,.aws,.gnupg,.azure,.kube,.docker}",
    "~/.config/{gcloud,gh}",
];

/// These match the list above, but hold no secret.
const HARMLESS: &[&str] =
    &[".env.{example,sample,template}", ".env.*.{example,sample,template}", "id_*.pub", "cacert.pem"];

/// Decides on absolute paths, one at a time: what lies in a blocked folder is for the caller to leave out.
#[derive(Debug)]
pub struct Blocked {
    built_in: GlobSet,
    harmless: GlobSet,
    /// The user's own additions, which the user can also lift.
    added: GlobSet,
    /// The system's and the project's additions.
    imposed: GlobSet,
    /// A path is lifted if every set has it, and there is at least one.
    lifted: Vec<GlobSet>,
}

impl Blocked {
    pub(crate) fn new(
        homes: &[PathBuf],
        added: &[String],
        imposed: &[String],
        lifted: &[&[String]],
    ) -> Result<Self, String> {
        Ok(Self {
            built_in: compile(BUILT_IN, homes, true)?,
            harmless: compile(HARMLESS, homes, false)?,
            added: compile(added, homes, true)?,
            imposed: compile(imposed, homes, true)?,
            lifted: lifted.iter().map(|patterns| compile(patterns, homes, false)).collect::<Result<_, _>>()?,
        })
    }

    pub fn hides(&self, path: &Path) -> bool {
        let path = Candidate::new(path);
        let built_in = || self.built_in.is_match_candidate(&path) && !self.harmless.is_match_candidate(&path);
        self.imposed.is_match_candidate(&path)
            || ((self.added.is_match_candidate(&path) || built_in()) && !self.lifts(&path))
    }

    /// Whether `path` or a folder above it is blocked. A path that is lifted by name is open wherever it lies.
    pub fn encloses(&self, path: &Path) -> bool {
        if self.lifts(&Candidate::new(path)) {
            return path.ancestors().any(|each| self.imposed.is_match(each));
        }
        path.ancestors().any(|each| self.hides(each))
    }

    fn lifts(&self, path: &Candidate<'_>) -> bool {
        !self.lifted.is_empty() && self.lifted.iter().all(|set| set.is_match_candidate(path))
    }
}

/// A pattern that starts with neither `/` nor `~/` matches at any depth.
fn compile(patterns: &[impl AsRef<str>], homes: &[PathBuf], any_case: bool) -> Result<GlobSet, String> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let written = pattern.as_ref();
        let pattern = written.trim_end_matches("/**").trim_end_matches('/').trim_start_matches("./");
        let in_home =
            |home: &PathBuf| pattern.replacen('~', &globset::escape(home.to_string_lossy().trim_end_matches('/')), 1);
        let spellings = match pattern {
            _ if pattern.starts_with("~/") => homes.iter().map(in_home).collect(),
            _ if pattern.starts_with('/') => vec![pattern.to_owned()],
            _ => vec![format!("**/{pattern}")],
        };
        for whole in spellings {
            let glob = GlobBuilder::new(&whole).literal_separator(true).case_insensitive(any_case).build();
            set.add(glob.map_err(|error| format!("`{written}` is not a valid pattern: {}", error.kind()))?);
        }
    }
    set.build().map_err(|error| error.to_string())
}
