//! Which skill and script a request to run means.

use std::sync::Arc;

use blitz_policy::version::Used;
use blitz_wire::OsText;

use super::{Audience, Loaded};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Result, refused};
use crate::paths::shown;
use crate::versions::{self, releases};

pub struct Wanted<'a> {
    pub skill: &'a OsText,
    pub release: Option<&'a str>,
    pub script: Option<&'a str>,
    pub audience: Audience<'a>,
}

pub struct Chosen {
    pub loaded: Arc<Loaded>,
    pub script: Option<String>,
    /// Its digest.
    pub release: Option<String>,
    pub notes: Vec<String>,
}

pub fn choose(daemon: &Daemon, caller: &Caller, wanted: &Wanted<'_>) -> Result<Chosen> {
    let script = wanted.script.map(String::from);
    let chosen = match wanted.release {
        Some(release) => {
            let release = releases::find(daemon, caller, release)?;
            let record = versions::check_in_service(daemon, caller, release.pin(&wanted.skill.to_string())?)?;
            Chosen {
                loaded: daemon.versions.load(daemon, &record)?,
                script,
                release: Some(release.digest),
                notes: Vec::new(),
            }
        }
        None => {
            let (_, loaded, others) = super::open(daemon, caller, wanted.skill.path())?;
            loaded
                .version
                .iter()
                .try_for_each(|own| versions::check_in_service(daemon, caller, own.record.id).map(drop))?;
            let note = |other: &super::Found| {
                format!(
                    "using your own `{}`; to run the project's, name its folder: {}",
                    other.name,
                    shown(&other.path)
                )
            };
            Chosen { loaded, script, release: None, notes: others.iter().map(note).collect() }
        }
    };
    wanted.audience.check_offered(daemon, caller, &chosen.loaded).map(|()| chosen)
}

impl Chosen {
    /// A playbook's version stands for those of the scripts that it uses.
    pub fn through_playbook(self, daemon: &Daemon, caller: &Caller, audience: Audience<'_>) -> Result<Self> {
        let Some(playbook) = self.loaded.version.as_ref().and_then(|version| version.playbook.as_ref()) else {
            return Ok(self);
        };
        let used = Used::find(&playbook.scripts, self.script.as_deref()).map_err(refused)?;
        let loaded = daemon.versions.load(daemon, &versions::check_in_service(daemon, caller, used.version)?)?;
        audience.check_offered(daemon, caller, &loaded)?;
        Ok(Self { loaded, script: Some(used.script.clone()), ..self })
    }
}
