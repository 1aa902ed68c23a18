//! A run for a fleet: its skill and workspace come in parcels, and all that it leaves goes back in one.

use std::path::{Path, PathBuf};

use blitz_wire::{Contents, Delivery, Parcel, RunLogs, Status};

use super::{Given, Run};
use crate::caller::Caller;
use crate::changes::Holder;
use crate::error::{Doing, Result};
use crate::files::{Doomed, Root};
use crate::jobs::{Packer, Reply};
use crate::paths::lexical;

pub(super) fn unpack(run: &Run<'_>, caller: &Caller, delivery: &Delivery) -> Result<Given> {
    let (daemon, objects) = (run.daemon, delivery.folder.path());
    let skill = daemon.unpacked.skill(daemon, caller, objects, &delivery.skill)?;
    let tree = delivery.workspace.as_ref().map(|id| daemon.unpacked.workspace(daemon, objects, id)).transpose()?;
    let workspace = tree.as_ref().map(|tree| tree.folder.0.clone());
    let cwd = workspace.as_ref().map(|workspace| lexical(&workspace.join(delivery.cwd.path())));
    let is_inside = |(cwd, workspace): (&PathBuf, &PathBuf)| {
        cwd.strip_prefix(workspace).is_ok_and(|inner| Root::open(workspace).and_then(|root| root.folder(inner)).is_ok())
    };
    if !cwd.as_ref().zip(workspace.as_ref()).is_none_or(is_inside) {
        return Err(Contents::damaged(format_args!("its workspace has no folder {}", delivery.cwd)));
    }
    let loaded = skill.skill.clone().ok_or_else(|| Contents::damaged("it has no skill"))?;
    Ok(Given { loaded, workspace, cwd, _trees: tree.into_iter().chain([skill]).collect() })
}

/// Moves the output files and the changes into a parcel, with the record. If that fails, so does the run.
pub(super) fn reply(run: &mut Run<'_>, logs: &RunLogs) -> Option<Parcel> {
    let output = run.delivered.take().map(Doomed);
    let pack = Doomed(Holder::pack_path(run.daemon, run.id()));
    let changes = run.held.take().map(|held| held.set).unwrap_or_default();
    let result = &mut run.record.result;
    (result.output_dir, result.changes_state, result.truncated) = (None, None, logs.truncated);
    result.changes.clear();
    // Its worker has moved on, or will hand the job back.
    if result.status == Status::Cancelled {
        return None;
    }
    let write = || {
        let mut packer = Packer::new(run.request.delivery.iter().map(|delivery| delivery.reply.path()).collect());
        add_files(&mut packer, logs, output.as_ref().map(|folder| &*folder.0), &pack.0).doing("pack the result")?;
        packer.finish(Reply { record: run.record.clone(), changes })
    };
    write().map_err(|error| run.record.result.fail(error)).ok()
}

fn add_files(packer: &mut Packer, logs: &RunLogs, output: Option<&Path>, pack: &Path) -> std::io::Result<()> {
    for (name, text) in Reply::STREAMS.iter().zip([&logs.stdout, &logs.stderr]) {
        packer.add_file(name.as_ref(), 0o600, text.0.as_encoded_bytes(), text.0.len() as u64)?;
    }
    if let Ok(file) = std::fs::File::open(pack) {
        packer.add_file(Reply::PACK.as_ref(), 0o600, &file, file.metadata()?.len())?;
    }
    let Some(root) = output.map(Root::open).transpose()? else { return Ok(()) };
    packer.add_folder(Reply::OUTPUT.as_ref(), 0o755);
    root.walk(Path::new(""), |_, path, stat| {
        packer.add(&root, path, stat, &Path::new(Reply::OUTPUT).join(path)).map(|()| true)
    })
}
