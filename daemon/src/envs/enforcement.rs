//! Refuses a build that could not honour one of its restrictions.

use std::path::Path;

use blitz_bundles::Entry;
use blitz_policy::packages::{NpmRequirement, PythonRequirement, RequirementFile, Restrictions};

use super::command::get_links_target;
use super::mirrors::{EXTRA_PREFIX, LINKS_PREFIX};
use super::python_settings::BEST_MATCH;
use super::{Kind, Order};
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::paths::shown;

const DISTRIBUTION_SUFFIXES: [&str; 5] = [".whl", ".tar.gz", ".zip", ".tar.bz2", ".metadata"];

pub(super) fn check_before_build(order: &Order<'_>, has_uv: bool) -> Result {
    let (recipe, restrictions) = (&order.recipe, order.recipe.merge_restrictions());
    if restrictions.no_index && !recipe.sources.keys().any(|role| role.starts_with(LINKS_PREFIX)) {
        return Err(Code::InstallFailed.error(
            "your installer's settings have `no-index` or `offline`, so there is nowhere to install from",
            "Unset that, or for Python name a directory of wheels in `find-links`.",
        ));
    }
    check_skill_indexes(order, &restrictions)?;
    if let Some(setting) = find_uv_only_setting(order, &restrictions).filter(|_| recipe.kind == Kind::Python && !has_uv)
    {
        return Err(
            Code::ProgramNotFound.error(format!("pip cannot honour {setting}"), "Install uv, and put it on PATH.")
        );
    }
    let parse_name = |line: &String| match recipe.kind {
        Kind::Npm => line.parse::<NpmRequirement>().ok().map(|each| each.name),
        // A requirement under a marker may not be installed at all.
        _ => line.parse::<PythonRequirement>().ok().filter(|each| !each.text.contains(';')).map(|each| each.name),
    };
    check_package_names(order, &Vec::from_iter(recipe.requirements.iter().filter_map(parse_name)))
}

/// Refuses any of `names` that the index would supply in place of the package that is meant.
pub(super) fn check_package_names<'a>(order: &Order<'_>, names: impl IntoIterator<Item = &'a String>) -> Result {
    let restrictions = order.recipe.merge_restrictions();
    for name in names {
        if let Some(reason) = restrictions.unavailable.get(name) {
            return Err(Code::PolicyDenied.error(
                format!("{name} cannot be installed from the index: {reason}"),
                "Depend on a published version of it, without local changes.",
            ));
        }
        let scope = name.split('/').next().filter(|scope| restrictions.private_scopes.contains(*scope));
        if let Some(scope) =
            scope.filter(|scope| order.caller.policy.npm.source.is_none() && !order.recipe.sources.contains_key(*scope))
        {
            return Err(Code::PolicyDenied.error(
                format!("the skill takes {name} from a registry for {scope}, and your npm settings have none"),
                format!("Add `{scope}:registry=URL` to your own .npmrc."),
            ));
        }
    }
    Ok(())
}

fn check_skill_indexes(order: &Order<'_>, restrictions: &Restrictions) -> Result {
    let overrides = restrictions.requirement_files.get(&RequirementFile::Override).into_iter().flatten();
    let overridden = Vec::from_iter(overrides.filter_map(|line| Some(line.parse::<PythonRequirement>().ok()?.name)));
    for index in &restrictions.indexes {
        let is_exclusive = order.caller.policy.python.source.is_some() && !order.mirror.has_url(&index.url);
        if is_exclusive || restrictions.no_index {
            let (packages, setting) = (
                index.package.as_deref().unwrap_or("packages"),
                if is_exclusive { "`index` under [skills.policy.packages]" } else { "your installer's `no-index`" },
            );
            return Err(Code::PolicyDenied.error(
                format!("the skill takes {packages} from {}, which {setting} rules out", index.url),
                "Remove that index from the skill, or change that setting.",
            ));
        }
        // An override would replace the binding to the index along with the requirement.
        if let Some(name) = index.package.as_ref().filter(|name| overridden.contains(name)) {
            return Err(Code::Unsupported.error(
                format!("{name} has both an index of its own and an override"),
                "Put its version in the requirement, and remove the override.",
            ));
        }
    }
    Ok(())
}

fn find_uv_only_setting(order: &Order<'_>, restrictions: &Restrictions) -> Option<String> {
    let has_extra_index = order.recipe.sources.keys().any(|role| role.starts_with(EXTRA_PREFIX))
        || restrictions.indexes.iter().any(|index| !index.is_flat);
    let is_best_match = restrictions.resolver_options.get("index-strategy").is_some_and(|value| value == BEST_MATCH);
    let files = [RequirementFile::Override, RequirementFile::Exclude];
    let file = files.into_iter().find(|file| restrictions.requirement_files.contains_key(file));
    let option = restrictions.resolver_options.keys().find(|key| *key != "index-strategy");
    let others = [
        (restrictions.indexes.iter().any(|index| index.package.is_some()), "a dependency's own index"),
        (has_extra_index && !is_best_match, "the order of several indexes"),
        (restrictions.cooldowns.iter().any(|each| !each.packages.is_empty()), "a cool-down for one package"),
    ];
    (file.map(|file| format!("`{}-dependencies`", file.as_str())))
        .or(option.map(|key| format!("`{key}`")))
        .or(others.into_iter().find(|(is_set, _)| *is_set).map(|(_, setting)| setting.into()))
}

/// The read-only mounts of the user's `find-links` directories.
pub(super) fn list_links_mounts(daemon: &Daemon, order: &Order<'_>) -> Result<Vec<Entry>> {
    let mut mounts = Vec::new();
    for (role, address) in order.recipe.sources.iter().filter(|(_, address)| address.starts_with('/')) {
        let directory = Path::new(address);
        order.caller.check_showable(daemon, directory)?;
        // A source distribution's code runs in the build, and could send out whatever else the directory has.
        let entries = directory.read_dir().doing(format_args!("list {}", shown(directory)))?;
        let is_distribution = |name: &str| DISTRIBUTION_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        let mut names = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        if !order.recipe.wheels_only
            && let Some(name) = names.find(|name| !is_distribution(name))
        {
            return Err(Code::PolicyDenied.error(
                format!("the `find-links` directory {} has {name}, which a source build could read", shown(directory)),
                "Keep only distributions there, or set `wheels_only = true` under [skills.policy.packages].",
            ));
        }
        mounts.push(Entry::Host { source: directory.into(), target: get_links_target(role).into(), owner: None });
    }
    Ok(mounts)
}
