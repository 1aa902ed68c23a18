//! What a script's code says that it needs, read without running it.

mod javascript;
mod names;
mod programs;
mod python;

use std::collections::BTreeSet;

pub use names::package_of;

use crate::skill::{Folder, Language, MeteredDirectory, Script};

/// So many of a skill's own modules are followed from one script.
const MAX_FILES: usize = 500;
/// Files beyond this total are not scanned.
const MAX_SCANNED_BYTES: usize = 16 << 20;

/// The runners' packages, at exact versions so that they pass `require_exact`. A skill that names one keeps its own.
pub const TSX: (&str, &str) = ("tsx", "4.23.18");
pub const BUN: (&str, &str) = ("@oven/bun-linux-x64-baseline", "1.4.5");

#[derive(Debug, Default)]
pub struct Imports {
    /// Modules or npm packages from outside the skill that it imports whatever happens.
    pub required: BTreeSet<String>,
    /// Those that it imports in a function, a branch or a `try`.
    pub optional: BTreeSet<String>,
    /// The statements that a Python script begins with, up to the first that is not such an import.
    pub leading: Vec<String>,
    /// Whether it imports relatively, and so is meant for `python -m`.
    pub is_module: bool,
    runner: Runner,
    awaits_at_top: bool,
    /// Programs of the host that it appears to start.
    pub programs: BTreeSet<String>,
}

/// What JavaScript or TypeScript needs in order to run, from the least to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runner {
    #[default]
    Node,
    TypeStripping,
    Tsx,
    Bun,
}

impl Imports {
    /// `strips_types` says whether the Node at hand does.
    pub fn runner(&self, strips_types: bool) -> Runner {
        match self.runner {
            Runner::TypeStripping if strips_types => Runner::TypeStripping,
            // tsx takes such a file for CommonJS, which has no `await` at the top.
            Runner::TypeStripping | Runner::Tsx if self.awaits_at_top => Runner::Bun,
            Runner::TypeStripping => Runner::Tsx,
            other => other,
        }
    }

    pub fn of(script: &Script, folder: &impl Folder) -> Self {
        let (mut imports, folder) = (Self::default(), &MeteredDirectory::new(folder, MAX_SCANNED_BYTES));
        let code = script.text(folder).unwrap_or_default();
        let path = script.file().map_or_else(|| format!("scripts/-.{}", script.language.extensions()[0]), String::from);
        match script.language {
            Language::Python => python::follow(&path, code, folder, &mut imports),
            Language::JavaScript | Language::TypeScript => {
                imports.runner =
                    if script.language == Language::TypeScript { Runner::TypeStripping } else { Runner::Node };
                javascript::follow(&path, code, folder, &mut imports)
            }
            Language::Shell => imports.programs.extend(programs::in_shell(&code)),
            Language::PowerShell | Language::Cmd => {}
        }
        imports.optional.retain(|name| !imports.required.contains(name));
        imports
    }
}
