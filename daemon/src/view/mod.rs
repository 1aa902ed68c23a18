//! Showing a folder of the caller's to a script: with blocked files hidden, and never for real writing.
//!
//! A view is an overlay where that behaves like a normal folder, and otherwise a real copy.

mod baseline;
mod copy;
mod guard;
mod index;
mod masks;
mod overlay;
mod survey;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use blitz_bundles::layout::layer;
use blitz_bundles::{Attachment, MERGED_DIRECTORY, Source};
use blitz_policy::settings::View as Preference;
pub use guard::Guard;
use index::is_git_config;
pub use masks::Masks;
use overlay::Overlay;
pub use survey::{Indexes, Survey};

use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::files::{Doomed, Root, Stamp, kind, new_id, permissions};
use crate::paths::shown;
use crate::sandbox::Sandbox;

pub struct View {
    pub survey: Survey,
    /// Where the script's writes land: the overlay's upper layer, or the whole copy.
    pub top: Root,
    /// For a copy: each path's stamp before the script began.
    pub copied: Option<HashMap<PathBuf, Stamp>>,
    /// For an overlay, through which the host's later changes show.
    pub guard: Option<Arc<Guard>>,
    _disk: Option<Doomed>,
}

pub struct Showing<'a> {
    pub target: &'a Path,
    pub writable: bool,
    pub preference: Preference,
    /// The scratch folder for its layers.
    pub layers: String,
}

impl View {
    /// `furnish` may add to the view before the script can see it.
    pub fn attach(
        daemon: &Daemon,
        sandbox: &mut Sandbox,
        mut survey: Survey,
        showing: &Showing<'_>,
        furnish: impl Fn(&Self) -> Result,
    ) -> Result<Self> {
        let Showing { target, writable, preference, layers } = showing;
        let attachment = |source| Attachment { source, target: target.into(), writable: *writable };
        let stand_in = sandbox.blueprint.plan.stand_in;
        // An overlay cannot copy up another owner's file, and a stand-in cannot even read one.
        let owners_matter = survey.has_other_owners && (*writable || stand_in.is_some());
        let unfit = sandbox.blueprint.plan.backend.is_bare()
            || survey.has_mounts
            || owners_matter
            || (*writable && !sandbox.renames_folders);
        // Without inotify, a blocked file that appears during the run would go unnoticed in an overlay.
        let subscription = survey.subscription.take().filter(|_| !unfit && *preference != Preference::Copy);
        let survey = if let Some(subscription) = subscription {
            let step = format!("prepare a view of {}", shown(target));
            let view = Self::layers(sandbox, survey, layers).doing(&step)?;
            furnish(&view)?;
            let Survey { path, identity, .. } = &view.survey;
            view.take_mode()?;
            let sentinel = format!(".blitz-{}", new_id());
            match sandbox.attach(&attachment(Source::Overlay {
                path: path.into(),
                identity: *identity,
                layers: layers.clone(),
                sentinel: sentinel.clone(),
            }))? {
                Ok(()) => {
                    let merged = sandbox.scratch.folder(Path::new(layers).join(MERGED_DIRECTORY)).doing(&step)?;
                    let overlay = Overlay::new(merged, view.top.folder("").doing(&step)?, sentinel);
                    let guard = Guard::new(&view.survey, subscription, &daemon.notices, overlay).doing(&step)?;
                    return Ok(Self { guard: Some(Arc::new(guard)), ..view });
                }
                Err(reason) => tracing::info!(?path, reason, "no overlay here, so copying"),
            }
            view.survey
        } else {
            survey
        };

        let disk = daemon.paths.aside();
        let (top, mut copied) =
            copy::copy(&survey, &disk.0, stand_in).doing(format_args!("copy {}", shown(&survey.path)))?;
        // A git config that appeared after the scan was copied with its credentials.
        let is_file = |path: &Path| top.stat(path).is_ok_and(|stat| stat.is_some_and(|stat| kind(&stat).is_file()));
        for (path, _) in copied.extract_if(|path, _| is_git_config(path) && !survey.masks.covers(path) && is_file(path))
        {
            top.remove(&path, false).doing(format_args!("hide {}", shown(&path)))?;
        }
        let source = Source::Copy { path: disk.0.clone().into() };
        let view = Self { survey, top, copied: Some(copied), guard: None, _disk: Some(disk) };
        furnish(&view)?;
        view.take_mode()?;
        sandbox
            .attach(&attachment(source))?
            .map_err(|reason| Code::SandboxFailed.error(reason, "Run `blitz doctor`."))?;
        Ok(view)
    }

    /// Call it once no process of the script is left. Fails if the script may have read a blocked file.
    pub fn finish_guard(&mut self) -> Result {
        if let Some(guard) = self.guard.take() {
            self.survey.hidden_during_run = guard.finish()?;
        }
        Ok(())
    }

    fn layers(sandbox: &mut Sandbox, survey: Survey, name: &str) -> std::io::Result<Self> {
        if name != masks::WORKSPACE_LAYERS {
            survey.masks.write_layers(&sandbox.scratch, name)?;
        } else if sandbox.prepared_masks != Some(survey.masks.id) {
            survey.masks.prepare(sandbox)?;
        }
        Ok(Self {
            top: sandbox.scratch.folder(Path::new(name).join(layer::UPPER))?,
            survey,
            copied: None,
            guard: None,
            _disk: None,
        })
    }

    fn take_mode(&self) -> Result {
        let real = rustix::fs::fstat(&self.survey.root).doing("look at the workspace")?;
        rustix::fs::fchmod(&self.top, rustix::fs::Mode::from_raw_mode(permissions(&real))).doing("set the view's mode")
    }
}

pub use masks::WORKSPACE_LAYERS;
