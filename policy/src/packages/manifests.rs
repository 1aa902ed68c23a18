//! What a skill's own files say that it needs: declarations, PEP 723 headers, and manifests.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::directory::Directory;
use super::{Budget, Packages, not_plain, project};
use crate::skill::{Folder, Language, Script};
use crate::{Reason, Refusal};

type Found = Result<Packages, Refusal>;

/// Reads each folder's manifests once, however many scripts lie beneath it.
pub(crate) struct Manifests<'a, F> {
    folder: &'a F,
    budget: Budget,
    /// By folder, and whether they are npm's.
    known: HashMap<(String, bool), Arc<Found>>,
    /// The result that all scripts without declarations of their own share, by directory and ecosystems.
    shared: HashMap<(String, [bool; 2]), Arc<Found>>,
}

pub(super) fn malformed(problem: impl std::fmt::Display) -> Refusal {
    Reason::InvalidSkill.refuse(problem.to_string().trim().replace('\n', " "), "Correct that file.")
}

/// Prefixes `location`, and removes the middle of a long message: it can quote a whole file, and each script has a copy.
pub(super) fn within(location: &str, refusal: Refusal) -> Refusal {
    const KEPT_CHARACTER_COUNT: usize = 600;
    let mut message = format!("{location}: {}", refusal.message);
    let mut offsets = message.char_indices().map(|(offset, _)| offset);
    if let Some((start, end)) = offsets.nth(KEPT_CHARACTER_COUNT).zip(offsets.nth_back(KEPT_CHARACTER_COUNT)) {
        message = format!("{} ... {}", &message[..start], &message[end..]);
    }
    Refusal { message, ..refusal }
}

/// The directories that contain `path`, innermost first. Each is empty or ends in a slash.
fn list_parents(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(index, _)| &path[..=index]).chain([""])
}

impl<'a, F: Folder> Manifests<'a, F> {
    pub fn new(folder: &'a F) -> Self {
        Self { folder, budget: Budget::default(), known: HashMap::new(), shared: HashMap::new() }
    }

    /// A shell script may call either kind of interpreter, so it gets both kinds of package.
    pub fn for_script(&mut self, script: &Script) -> Arc<Found> {
        let declared = match self.read_declarations(script) {
            Ok(declared) => declared,
            refused => return Arc::new(refused),
        };
        let path = script.file().unwrap_or("scripts/");
        let (uses_python, uses_npm) = (!script.language.uses_npm(), script.language != Language::Python);
        let key = (declared == Packages::default())
            .then(|| (list_parents(path).next().unwrap_or_default().to_owned(), [uses_python, uses_npm]));
        if let Some(shared) = key.as_ref().and_then(|key| self.shared.get(key)) {
            return shared.clone();
        }
        let read = || {
            let mut packages = declared;
            for prefix in list_parents(path) {
                for (is_npm, _) in [(false, uses_python), (true, uses_npm)].into_iter().filter(|(_, is_used)| *is_used)
                {
                    let found = self.read_directory(prefix, is_npm);
                    self.merge_packages(&mut packages, &found)?;
                }
            }
            if uses_npm && packages.python.is_empty() {
                packages.requires_python.clear();
            }
            Ok(packages)
        };
        let found = Arc::new(read());
        self.shared.extend(key.map(|key| (key, found.clone())));
        found
    }

    /// What `blitz exec --skill` gets: all that any of its scripts would.
    pub fn for_skill(&mut self, scripts: &[Script]) -> Arc<Found> {
        let directories = [("scripts/", false), ("scripts/", true), ("", false), ("", true)];
        let directories = directories.map(|(prefix, is_npm)| self.read_directory(prefix, is_npm));
        let (mut packages, mut visited) = (Packages::default(), HashSet::new());
        let all = directories.iter().chain(scripts.iter().map(|script| &script.packages));
        let merged = all
            .filter(|found| visited.insert(Arc::as_ptr(found)))
            .try_for_each(|found| self.merge_packages(&mut packages, found));
        Arc::new(merged.map(|()| packages))
    }

    fn merge_packages(&self, packages: &mut Packages, found: &Found) -> Result<(), Refusal> {
        let found = found.as_ref().map_err(Clone::clone)?;
        // Fails before measuring once the budget is spent, since measuring is linear in the size too.
        self.budget
            .charge(0)
            .and_then(|()| self.budget.charge(found.estimate_size() + packages.count_entries()))
            .map_err(malformed)?;
        packages.extend(found);
        packages.check_requirement_count()
    }

    fn read_declarations(&self, script: &Script) -> Found {
        let mut packages = Packages::default();
        for text in &script.dependencies {
            if script.language.uses_npm() {
                packages.add_npm(text)?;
            } else {
                packages.python.insert(self.budget.parse_requirement(text).map_err(not_plain)?);
            }
        }
        script.requires_python.iter().try_for_each(|text| packages.require_python(text))?;
        if script.language == Language::Python {
            let location = format!("the header of {}", script.name);
            if let Some(header) = find_header(&script.text(self.folder).unwrap_or_default()) {
                (self.budget.charge(header.len()).map_err(malformed))
                    .and_then(|()| project::read_header(&header, &location, &self.budget, &mut packages))
                    .map_err(|refusal| within(&location, refusal))?;
            }
            script.file().into_iter().for_each(|path| packages.extend(&self.open_directory("").read_script_lock(path)));
        }
        Ok(packages)
    }

    fn open_directory<'b>(&'b self, prefix: &'b str) -> Directory<'b, F> {
        Directory { folder: self.folder, budget: &self.budget, prefix }
    }

    fn read_directory(&mut self, prefix: &str, is_npm: bool) -> Arc<Found> {
        let key = (prefix.to_owned(), is_npm);
        if let Some(found) = self.known.get(&key) {
            return found.clone();
        }
        let read = || {
            // Covers the look-ups of the file names.
            self.budget.charge(1024 + 16 * prefix.len()).map_err(malformed)?;
            if !is_npm {
                return self.open_directory(prefix).read_python();
            }
            let mut packages = self.open_directory(prefix).read_npm()?;
            for parent in list_parents(prefix).skip(1) {
                if !packages.npm.is_empty() && packages.npm_lock.is_empty() {
                    self.budget.charge(1024).map_err(malformed)?;
                    packages.extend(&self.open_directory(parent).read_workspace_lock(prefix));
                }
            }
            Ok(packages)
        };
        let found = Arc::new(read());
        self.known.insert(key, found.clone());
        found
    }
}

/// The TOML of a script's PEP 723 block.
fn find_header(code: &str) -> Option<String> {
    let mut lines = code.lines().map(str::trim_end).skip_while(|line| *line != "# /// script");
    lines.next()?;
    let comments: Vec<&str> = lines.map_while(|line| line.strip_prefix('#')).collect();
    // As PEP 723 asks, a block that never ends is no block.
    let end = comments.iter().position(|line| *line == " ///")?;
    Some(comments[..end].join("\n"))
}
