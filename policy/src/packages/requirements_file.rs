//! pip's requirements format. `-r` and `-c` are followed, and any other option is refused.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::manifests::{malformed, within};
use super::{Budget, Packages, not_plain};
use crate::Refusal;
use crate::skill::join_inner;

const MAX_FILE_COUNT: usize = 100;

/// Reads `path` and the files that it includes. `read_text` returns the text of a path.
pub fn read_requirements(
    path: &str,
    read_text: &dyn Fn(&str) -> Result<String, String>,
    budget: &Budget,
) -> Result<Packages, Refusal> {
    let mut reader = Reader { read_text, budget, visited: HashSet::new(), packages: Packages::default() };
    reader.read_file(path, false).map(|()| reader.packages)
}

struct Reader<'a> {
    read_text: &'a dyn Fn(&str) -> Result<String, String>,
    budget: &'a Budget,
    /// A file can be included both as requirements and as constraints.
    visited: HashSet<(String, bool)>,
    packages: Packages,
}

impl Reader<'_> {
    fn read_file(&mut self, path: &str, is_constraint: bool) -> Result<(), Refusal> {
        static COMMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(^|\s)#.*").unwrap());
        if !self.visited.insert((path.into(), is_constraint)) {
            return Ok(());
        }
        if self.visited.len() > MAX_FILE_COUNT {
            return Err(malformed(format!("more than {MAX_FILE_COUNT} requirements files are included")));
        }
        let text = (self.read_text)(path).map_err(|problem| within(path, malformed(problem)))?;
        let mut pending = String::new();
        for (index, line) in text.lines().chain([""]).enumerate() {
            let line = COMMENT.replace(line, "");
            if let Some(start) = line.trim_end().strip_suffix('\\') {
                pending += start;
                continue;
            }
            let logical_line = std::mem::take(&mut pending) + &line;
            self.read_line(path, logical_line.trim(), is_constraint)
                .map_err(|refusal| within(&format!("{path}, line {}", index + 1), refusal))?;
        }
        Ok(())
    }

    fn read_line(&mut self, path: &str, line: &str, is_constraint: bool) -> Result<(), Refusal> {
        static INCLUDE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^(?:--(r)equirement|--(c)onstraint|-([rc]))[\s=]*(.+)").unwrap());
        if line.is_empty() {
            return Ok(());
        }
        if let Some([kind, target]) = INCLUDE.captures(line).map(|found| found.extract().1) {
            let included = join_inner(path, target.trim_matches(['"', '\'']))
                .ok_or_else(|| not_plain(format!("`{target}` lies outside the skill")))?;
            return self.read_file(&included, is_constraint || kind == "c");
        }
        let requirement = self.budget.parse_requirement(line).map_err(not_plain)?;
        if is_constraint { &mut self.packages.python_constraints } else { &mut self.packages.python }
            .insert(requirement);
        Ok(())
    }
}
