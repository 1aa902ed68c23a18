//! npm's and Bun's lock files. Only versions and checksums are taken from them: every package still comes from the user's own index.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json, json};

use super::NpmRequirement;

type NpmLock = BTreeMap<String, Json>;

/// `package-lock.json` and `npm-shrinkwrap.json`.
pub fn npm(text: &str) -> Result<NpmLock, String> {
    let file: Json = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let packages = file["packages"].as_object().ok_or("it is from npm 6 or earlier; `npm install` updates it")?;
    let wanted = packages.iter().filter(|(path, entry)| path.starts_with("node_modules/") && entry["dev"] != true);
    wanted.map(|(path, entry)| locked(path, entry)).collect()
}

pub(super) fn bun(text: &str) -> Result<NpmLock, String> {
    let file: Json =
        jsonc_parser::parse_to_serde_value(text, &Default::default()).map_err(|error| error.to_string())?;
    let convert = |(key, parts): (&String, &Json)| {
        let (name, version) =
            parts[0].as_str().and_then(|id| id.rsplit_once('@')).ok_or(format!("{key} has no version"))?;
        let mut entry = parts[2].as_object().cloned().unwrap_or_default();
        let optional =
            entry.remove("optionalPeers").and_then(|names| serde_json::from_value::<Vec<String>>(names).ok());
        let optional: Map<String, Json> =
            optional.into_iter().flatten().map(|name| (name, json!({"optional": true}))).collect();
        let more = [
            ("name", json!(name)),
            ("version", json!(version)),
            ("integrity", parts[3].clone()),
            ("peerDependenciesMeta", optional.into()),
        ];
        entry.extend(more.map(|(key, value)| (key.to_owned(), value)));
        // `a/@b/c` is `@b/c` within `a`.
        let steps = key
            .split('/')
            .map(|part| if part.starts_with('@') { format!("{part}/") } else { format!("{part}/node_modules/") });
        locked(format!("node_modules/{}", steps.collect::<String>()).trim_end_matches("/node_modules/"), &entry.into())
    };
    file["packages"].as_object().into_iter().flatten().map(convert).collect()
}

pub(super) fn locked(path: &str, entry: &Json) -> Result<(String, Json), String> {
    let version = entry["version"].as_str().unwrap_or_default();
    for name in path.split("node_modules/").skip(1).map(|name| name.trim_end_matches('/')).chain(entry["name"].as_str())
    {
        if !NpmRequirement::new(name, version)?.is_exact() {
            return Err(format!("{path} is not locked to a version from a registry"));
        }
    }
    let keys = [
        "name",
        "version",
        "integrity",
        "dependencies",
        "optionalDependencies",
        "peerDependencies",
        "peerDependenciesMeta",
    ];
    let keys = keys.into_iter().chain([
        "optional",
        "inBundle",
        "bundleDependencies",
        "bin",
        "os",
        "cpu",
        "libc",
        "hasInstallScript",
    ]);
    Ok((path.into(), keys.filter_map(|key| Some((key.to_owned(), entry.get(key)?.clone()))).collect()))
}
