//! The paths in a request, and what they lead to. A caller with other mounts than its daemon may mean other files.

use std::path::{Path, PathBuf};

use crate::{
    ApplyRequest, AskRequest, Context, EnvRequest, InstallRequest, OsText, PackRequest, ReceiveRequest,
    RegistryRequest, RunRequest, ShipRequest, SkillRequest, UndoRequest, VersionRequest,
};

/// Has the [`identity`] that the caller finds for each of a request's paths, with commas between.
pub const SEEN_HEADER: &str = "blitz-seen";

/// The device and inode, or `-` for nothing.
pub fn identity(found: rustix::io::Result<rustix::fs::Stat>) -> String {
    found.map_or("-".into(), |stat| format!("{}:{}", stat.st_dev, stat.st_ino))
}

/// A request, for the paths of the caller's in it.
pub trait NamesPaths {
    fn paths(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

/// `/` is never a workspace, and a skill's name that is no path leads to nothing on either side.
fn resolved<'a>(
    workspace: &'a Option<OsText>,
    cwd: &'a Option<OsText>,
    named: impl IntoIterator<Item = &'a OsText>,
) -> Vec<PathBuf> {
    let base = cwd.as_ref().or(workspace.as_ref()).map_or(Path::new("/"), OsText::path);
    let all = workspace.as_ref().or(cwd.as_ref()).into_iter().chain(named).map(|path| base.join(path.path()));
    all.filter(|path| path.parent().is_some()).collect()
}

impl NamesPaths for RunRequest {
    fn paths(&self) -> Vec<PathBuf> {
        let delivered = self.delivery.iter().flat_map(|delivery| [&delivery.folder, &delivery.reply]);
        resolved(&self.workspace, &self.cwd, self.skill.iter().chain(&self.read).chain(delivered))
    }
}

/// A request that says where its caller stands.
pub trait InContext: NamesPaths {
    fn context(&mut self) -> &mut Context;
}

macro_rules! in_context {
    ($($request:ty: $own:ident => $named:expr;)*) => {$(
        impl NamesPaths for $request {
            fn paths(&self) -> Vec<PathBuf> {
                let $own = self;
                resolved(&self.context.workspace, &self.context.cwd, $named)
            }
        }

        impl InContext for $request {
            fn context(&mut self) -> &mut Context {
                &mut self.context
            }
        }
    )*};
}

in_context! {
    SkillRequest: own => &own.skill;
    EnvRequest: _own => [];
    RegistryRequest: own => &own.url.as_ref().map(OsText::from).filter(|url| !url.to_string().contains("://"));
    InstallRequest: own => &own.source.as_ref().map(OsText::from).filter(|source| source.to_string().starts_with(['.', '/']));
    PackRequest: own => own.skills.iter().chain(&own.out);
    VersionRequest: own => own.name.iter().chain(&own.key);
    ShipRequest: own => own.skill.iter().chain([&own.folder]);
    ReceiveRequest: own => [&own.folder];
}

impl NamesPaths for AskRequest {}

impl NamesPaths for Context {
    fn paths(&self) -> Vec<PathBuf> {
        resolved(&self.workspace, &self.cwd, [])
    }
}

impl NamesPaths for ApplyRequest {
    fn paths(&self) -> Vec<PathBuf> {
        resolved(&None, &self.cwd, [])
    }
}

impl NamesPaths for UndoRequest {
    fn paths(&self) -> Vec<PathBuf> {
        resolved(&None, &self.cwd, [])
    }
}
