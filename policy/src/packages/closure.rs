//! Which installed packages the requirements lead to, according to the installed packages' own metadata.
//!
//! An installer takes a wheel's dependencies from the index, and the wheel's hash does not cover that copy of them.

use std::collections::{BTreeMap, BTreeSet};

use pep508_rs::{MarkerEnvironment, MarkerEnvironmentBuilder, Requirement, VerbatimUrl};

use super::Budget;

pub struct InstalledPackages<'a> {
    /// The `Requires-Dist` values of each package, by normalised name.
    pub dependencies: BTreeMap<String, Vec<String>>,
    pub python_version: &'a str,
    pub is_pypy: bool,
}

impl InstalledPackages<'_> {
    /// The names that `requirements` lead to. A dependency that is not a plain requirement leads nowhere.
    pub fn list_required<'a>(
        &self,
        requirements: impl Iterator<Item = &'a String>,
    ) -> Result<BTreeSet<String>, String> {
        let (environment, budget) = (self.make_marker_environment()?, Budget::default());
        let mut visited = BTreeSet::new();
        let mut pending = Vec::from_iter(requirements.map(|line| (line.as_str(), None)));
        while let Some((line, active_extra)) = pending.pop() {
            let Ok(plain) = budget.parse_requirement(line) else {
                budget.charge(0)?;
                continue;
            };
            let requirement = plain.text.parse::<Requirement<VerbatimUrl>>().map_err(|error| error.to_string())?;
            if !requirement.marker.evaluate(&environment, active_extra.as_slice()) {
                continue;
            }
            for extra in requirement.extras.into_iter().map(Some).chain([None]) {
                if visited.insert((plain.name.clone(), extra.clone())) {
                    let lines = self.dependencies.get(&plain.name).map_or(&[][..], Vec::as_slice);
                    budget.charge(64 * lines.len())?;
                    pending.extend(lines.iter().map(|line| (line.as_str(), extra.clone())));
                }
            }
        }
        Ok(visited.into_iter().map(|(name, _)| name).collect())
    }

    fn make_marker_environment(&self) -> Result<MarkerEnvironment, String> {
        let full_version = self.python_version.trim_end_matches('+');
        let (implementation_name, platform_python_implementation) =
            if self.is_pypy { ("pypy", "PyPy") } else { ("cpython", "CPython") };
        let builder = MarkerEnvironmentBuilder {
            implementation_name,
            implementation_version: full_version,
            os_name: "posix",
            platform_machine: std::env::consts::ARCH,
            platform_python_implementation,
            platform_release: "",
            platform_system: "Linux",
            platform_version: "",
            python_full_version: full_version,
            python_version: full_version.rsplit_once('.').map_or(full_version, |(release, _)| release),
            sys_platform: "linux",
        };
        builder.try_into().map_err(|error| format!("`{full_version}` is not a Python version: {error}"))
    }
}
