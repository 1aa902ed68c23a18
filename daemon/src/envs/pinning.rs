//! Environments for versions. Each is a twin of one that is built, under a recipe that names all its versions, so a
//! pinned run needs no index, and refreshing the original does not touch it.

use std::io;
use std::path::Path;

use blitz_policy::packages::{Packages, read_npm_lock};
use blitz_policy::version::Resolved;
use rustix::fs::{AtFlags, FileType};

use super::manage::Unattended;
use super::{Env, Envs, InUse, Kind, Mirror, Order, Wanted};
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::files::{Root, copy_file, kind, permissions};
use crate::host;

impl Env {
    fn find_unhashed_package(&self) -> Option<&String> {
        let inventory = &self.record.inventory;
        inventory
            .packages
            .keys()
            .find(|name| self.record.recipe.kind == Kind::Python && !inventory.hashes.contains_key(*name))
    }

    pub fn add_to(&self, resolved: &mut Resolved) -> Result {
        match self.record.recipe.kind {
            Kind::Python => {
                resolved.python.clone_from(&self.record.inventory.packages);
                resolved.python_hashes.clone_from(&self.record.inventory.hashes);
            }
            Kind::Npm => {
                let text = Root::open(&self.content()).and_then(|env| super::inventory::npm_lock(&env));
                let lock =
                    text.and_then(|text| read_npm_lock(&String::from_utf8_lossy(&text)).map_err(io::Error::other));
                resolved.npm = lock.doing("read the versions that npm has chosen")?;
            }
            Kind::Interpreter => {}
        }
        Ok(())
    }
}

impl Envs {
    /// Returns `built` if its record has the hashes of its packages, and otherwise installs the same versions again.
    pub fn ensure_hashes(&self, daemon: &Daemon, request: &Wanted<'_>, built: InUse) -> Result<InUse> {
        if built.env.find_unhashed_package().is_none() {
            return Ok(built);
        }
        let (Wanted { caller, sandboxes, .. }, mut recipe) = (request, built.env.record.recipe.clone());
        let (mut resolved, mut pinned) = (Resolved::default(), request.packages.clone());
        built.env.add_to(&mut resolved)?;
        resolved.pin(&mut pinned);
        // The comment keeps the id apart from that of an existing version with the same pins.
        recipe.pins.extend(pinned.python_pins.into_iter().map(|pin| pin.text).chain(["# rebuilt for hashes".into()]));
        let interpreter = Some(caller.interpreter_at(daemon, host::Kind::Python, recipe.executable.clone())?);
        let mirror = Mirror::of(caller, recipe.kind)?;
        let order =
            Order { caller, recipe, mirror, interpreter, sandboxes, hosts: Vec::new(), names_unused_index: false };
        let rebuilt = self.build(daemon, &order, &mut Unattended, true)?;
        match rebuilt.env.find_unhashed_package() {
            Some(name) => Err(Code::InstallFailed.error(
                format!(
                    "the installer reported no SHA-256 for {name}, so a rebuild of this version could not be checked"
                ),
                "Install uv, and use an index that publishes SHA-256 hashes.",
            )),
            None => Ok(rebuilt),
        }
    }

    /// `pinned` is what a run of the version will ask for.
    pub fn twin(&self, daemon: &Daemon, env: &Env, pinned: &Packages) -> Result<InUse> {
        let recipe = env.record.recipe.clone().pinned_as(pinned);
        let turn = self.turn(&recipe.id());
        let _turn = turn.lock();
        if let Some(found) = self.find_by_digest(recipe.compute_digest()) {
            return Ok(found);
        }
        let aside = daemon.paths.aside();
        link_tree(&env.content(), &aside.0).doing("copy the environment")?;
        self.place(daemon, &aside.0, recipe, env.record.inventory.clone())
    }
}

/// Neither is ever written again, so they can share their files.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::create_dir(to)?;
    let (from, to) = (Root::open(from)?, Root::open(to)?);
    from.walk(Path::new(""), |folder, path, stat| {
        let name = path.file_name().unwrap_or_default();
        match kind(stat) {
            FileType::Directory => to.make_folder(path, 0o755)?,
            FileType::Symlink => to.make_link(path, &folder.read_link(name)?)?,
            _ => to
                .at(path, |parent, _| rustix::fs::linkat(folder, name, parent, name, AtFlags::empty()))
                .or_else(|_| copy_file(&folder.read(name)?, &to.create(path, permissions(stat))?))?,
        }
        Ok(true)
    })
}
