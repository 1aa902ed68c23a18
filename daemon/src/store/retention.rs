//! The lists of objects that versions need.
//!
//! Versions are never removed, and their objects have no other copy. The lists are stored beside the objects, so that
//! garbage collection spares them even if the database has lost the version or is older than it.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, ErrorKind};
use std::path::Path;

use blitz_policy::Digest;
use serde::{Deserialize, Serialize};

use crate::durable::sync_path;
use crate::files::{Root, list};

const DIRECTORY: &str = "retained";
/// Lists the objects that were stored before there were lists.
const INITIAL_LIST: &str = "initial.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct ObjectList {
    format: u32,
    objects: BTreeSet<String>,
}

/// Retains every existing object of a store that has no lists yet, or has lost them.
pub fn initialize(store: &Path) -> io::Result<()> {
    if store.join(DIRECTORY).join(INITIAL_LIST).exists() {
        return Ok(());
    }
    let names = list(Root::open(store)?.make_folders("objects", 0o700)?)?;
    write_list(store, INITIAL_LIST, names.iter().map(|name| name.to_string_lossy().into()).collect())
}

/// Exempts `objects` from garbage collection permanently. The list is on disk when this returns.
pub fn retain_objects(store: &Path, objects: BTreeSet<String>) -> io::Result<()> {
    write_list(store, &format!("{}.json", Digest::of_json(&objects)), objects)
}

fn write_list(store: &Path, name: &str, objects: BTreeSet<String>) -> io::Result<()> {
    Root::open(store)?.make_folders(DIRECTORY, 0o700)?;
    let (directory, content) = (store.join(DIRECTORY), serde_json::to_vec(&ObjectList { format: FORMAT, objects })?);
    crate::files::replace(&directory.join(name), &content, 0o600)?;
    sync_path(store)
}

/// Fails if any list is unreadable, because the objects that it names are then unknown.
pub fn read_retained_objects(store: &Path) -> io::Result<HashSet<String>> {
    let mut retained = HashSet::new();
    for entry in std::fs::read_dir(store.join(DIRECTORY))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            let parsed = serde_json::from_slice::<ObjectList>(&std::fs::read(&path)?).ok();
            let invalid = || io::Error::new(ErrorKind::InvalidData, format!("{} is damaged", path.display()));
            retained.extend(parsed.filter(|parsed| parsed.format == FORMAT).ok_or_else(invalid)?.objects);
        }
    }
    Ok(retained)
}
