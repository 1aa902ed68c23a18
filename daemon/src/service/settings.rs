//! The system's settings, as the service holds them.

use std::fs::File;
use std::io::Write;

use blitz_policy::settings::{Layers, Policy, SettingsFile};
use rustix::fs::{MemfdFlags, SealFlags};
use serde::{Deserialize, Serialize};

use crate::error::{Code, Doing, Error, Result, refused};

pub const SYSTEM_SETTINGS: &str = "/etc/blitz/config.toml";

/// Where the system's settings file is not in force for one user. Their daemon reports it to them.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SystemSettingsStatus {
    /// The error with which every run is refused, while a total cannot be enforced. All other settings apply.
    pub unenforceable_totals: Option<Error>,
    /// Says that the file has a mistake, and that its earlier content applies.
    pub load_error: Option<String>,
}

pub struct Settings {
    pub(super) policy: Policy,
    pub(super) sets_totals: bool,
    pub(super) group: Option<u32>,
    /// The file's bytes, which nobody can change.
    pub(super) sealed: File,
}

impl Settings {
    pub fn read() -> Result<Self> {
        let bytes = crate::caller::read(SYSTEM_SETTINGS.as_ref())?;
        let layers =
            Layers { system: SettingsFile::parse(&bytes, SYSTEM_SETTINGS).map_err(refused)?, ..Layers::default() };
        let policy = layers.policy(&["/home".into()]).map_err(refused)?;
        let gid = |name: &str| {
            nix::unistd::Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw()).ok_or_else(|| {
                let hint = format!("Make it with `groupadd`, or correct `group` in {SYSTEM_SETTINGS}.");
                Code::InvalidSettings.error(format!("there is no group `{name}`"), hint)
            })
        };
        let seal = || {
            let mut file =
                File::from(rustix::fs::memfd_create("settings", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
            file.write_all(&bytes)?;
            rustix::fs::fcntl_add_seals(
                &file,
                SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
            )?;
            std::io::Result::Ok(file)
        };
        Ok(Self {
            group: policy.service.group.as_deref().map(gid).transpose()?,
            sets_totals: layers.system.sets_totals(),
            sealed: seal().doing("keep the settings")?,
            policy,
        })
    }
}
