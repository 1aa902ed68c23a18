//! Telling the user what a script lacks: before the run where that is sure, and else after it has failed.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use blitz_policy::imports::{BUN, Imports, TSX, package_of};

use super::Run;
use super::approve::quoted;
use super::judge::Judged;
use crate::envs::Kind;
use crate::error::{Code, Result};
use crate::paths::lexical;
use crate::sandbox::Toolbox;
use crate::skills::missing::{Providers, remedy};

/// A script finds something there, whatever the caller has.
const ALWAYS_THERE: [&str; 10] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/dev", "/proc", "/sys", "/run"];

/// Spares installing a runner for a script that would then be refused.
pub(super) fn check_before_runner(run: &mut Run<'_>, judged: &Judged) -> Result {
    let is_runner = |name: &str| [TSX.0, BUN.0].contains(&name);
    let required = &judged.needs.imports.required;
    let is_hopeless = judged.script.as_ref().is_some_and(|script| script.language.uses_npm())
        && judged.grant.packages.npm.iter().all(|each| is_runner(&each.name))
        && required.iter().any(|name| !is_runner(name) && name != "esbuild");
    if is_hopeless { check_imports(run, judged, &Toolbox::default()) } else { Ok(()) }
}

/// Refuses a script that is sure to fail on an import. Nothing is ever installed on a guess.
pub(super) fn check_imports(
    run: &mut Run<'_>,
    Judged { skill, script, needs, .. }: &Judged,
    tools: &Toolbox,
) -> Result {
    let (Some(loaded), Some(script)) = (skill, script) else { return Ok(()) };
    let (npm, Imports { required, optional, .. }) = (script.language.uses_npm(), &*needs.imports);
    let env = tools.envs.iter().find(|env| env.record.recipe.kind == if npm { Kind::Npm } else { Kind::Python });
    let providers = Providers { python: tools.python.as_deref().filter(|_| !npm), env: env.map(Arc::as_ref) };
    let name = run.request.skill.as_ref().map_or(loaded.skill.name().into(), quoted);
    let given = if npm { run.request.with_npm.clone() } else { run.request.with.clone() };
    let is_known = |module: &str| !npm && package_of(module).is_some();
    let lacking = providers.lacking(optional);
    // One install is to be enough, and the first hides what the host's Python has provided so far.
    let cure = |more: &[&str]| {
        let wanted = optional.iter().filter(|module| is_known(module) || more.contains(&module.as_str()));
        remedy(&name, &providers.to_add(&BTreeSet::from_iter(required.iter().chain(wanted).cloned())), &given, npm)
    };
    let needed = providers.lacking(required);
    if !needed.is_empty() && !script.variables.contains_key("PYTHONPATH") {
        let message = format!("{} imports {}, which nothing provides", script.name, needed.join(", "));
        let more = if lacking.is_empty() { String::new() } else { format!(" It may also use {}.", lacking.join(", ")) };
        return Err(
            Code::MissingPackages.error(message, remedy(&name, &providers.to_add(required), &given, npm) + &more)
        );
    }
    let note = |modules: &[&str]| {
        format!("{} may use {}, which nothing provides. {}", script.name, modules.join(", "), cure(modules))
    };
    // A script that goes on without a well-known package may give a wrong answer and call it success.
    let known = Vec::from_iter(lacking.iter().copied().filter(|module| is_known(module)));
    if !known.is_empty() {
        run.note(note(&known));
    }
    // The others are often for another system or an older Python.
    run.if_failed.extend((known.len() < lacking.len()).then(|| note(&lacking)));
    Ok(())
}

/// It goes by the words alone, so that no caller learns whether a file exists.
pub(super) fn check_arguments(run: &mut Run<'_>, Judged { caller, reads, .. }: &Judged) {
    let (Some(cwd), None) = (caller.cwd.as_ref().or(caller.workspace.as_ref()), &run.given) else { return };
    let shown = caller.workspace.iter().chain(reads.iter().map(|read| &read.target)).map(AsRef::as_ref);
    let is_hidden = |path: &Path| {
        let full = lexical(&cwd.join(path));
        (path.is_absolute() || path.starts_with(".."))
            && !shown
                .clone()
                .chain(ALWAYS_THERE.map(Path::new))
                .any(|place| full.starts_with(place) || place.starts_with(&full))
    };
    let mut words = run.request.command.iter().skip(1).chain(&run.request.args);
    // Notes are stored, and an argument may be a secret.
    let note =
        |at| format!("argument {} is outside the workspace, where files look missing: show it with --read", at + 1);
    let hidden = words.position(|word| word.0.len() < 4096 && is_hidden(word.path()));
    run.if_failed.extend(hidden.map(note));
}
