//! A run's output folder. The script writes a stand-in for it, and only plain files are delivered from there.

use std::io;
use std::path::{Path, PathBuf};

use blitz_policy::settings::Size;
use blitz_policy::{Digest, is_git};
use blitz_wire::RunResult;
use rustix::fs::{Access, FileType, Stat};

use crate::changes::{Exclusions, holds_data};
use crate::daemon::Daemon;
use crate::durable::{sync_ancestors, sync_tree};
use crate::error::{Code, Doing, Result};
use crate::files::{Root, SparseWriter, copy_hashed, is_sparse, kind, permissions, remove_tree};
use crate::paths::{link_escapes, shown};
use crate::view::{Survey, View};

const OUTPUTS: &str = ".blitz/skill-output";
const IGNORE_FILE: &str = ".gitignore";

pub struct Output {
    /// The same inside the sandbox and outside.
    pub path: PathBuf,
    /// Its path within a writable view. Being part of that lets a file be renamed into it.
    pub in_view: Option<PathBuf>,
    /// The workspace, if it takes the folder.
    workspace: Option<PathBuf>,
    /// `<skill>/<run>`.
    name: PathBuf,
}

#[derive(Default)]
pub(super) struct Delivered {
    pub folder: Option<PathBuf>,
    pub files: Vec<(String, Digest)>,
    pub exclusions: Exclusions,
}

impl Delivered {
    pub fn report(self, result: &mut RunResult) {
        result.output_dir = self.folder.map(shown);
        result.output_files = self.files.into_iter().map(|(path, _)| path).collect();
        result.left_out.extend(self.exclusions.listed);
        result.left_out_count += self.exclusions.count;
    }
}

impl Output {
    /// The scratch folder that stands in for one outside a writable view.
    pub const SCRATCH: &str = "output";

    pub fn choose(daemon: &Daemon, survey: Option<&Survey>, writable: bool, skill: &str, run_id: &str) -> Self {
        let name = Path::new(skill).join(run_id);
        let workspace =
            survey.filter(|survey| takes(survey, &Path::new(OUTPUTS).join(skill))).map(|survey| survey.path.clone());
        let path =
            workspace.as_ref().map_or(daemon.paths.output.clone(), |workspace| workspace.join(OUTPUTS)).join(&name);
        let in_view =
            survey.filter(|_| writable).and_then(|survey| path.strip_prefix(&survey.path).ok()).map(Into::into);
        Self { path, in_view, workspace, name }
    }

    /// For a workspace that other runs share: the script sees the folder there, but it is delivered elsewhere.
    pub fn kept_out(self) -> Self {
        Self { workspace: None, ..self }
    }

    /// Makes the folder in a view that is shown at `target`, if it lies beneath that.
    pub fn make_way(&self, view: &View, target: &Path) -> Result {
        let Ok(inner) = self.path.strip_prefix(target) else { return Ok(()) };
        let make = || {
            let outputs = view.top.make_folders(inner.ancestors().nth(2).unwrap_or(Path::new("")), 0o755)?;
            ignore_in_git(&outputs)?;
            view.top.make_folders(inner, 0o755)?;
            // A directory of the upper layer hides the mode of the real one.
            for parent in inner.ancestors().skip(1).filter(|parent| parent.parent().is_some()) {
                let real = view.survey.root.stat(parent).ok().flatten().filter(|stat| kind(stat).is_dir());
                let mode = real.as_ref().map(permissions).filter(|mode| *mode != 0o755 && mode & 0o700 == 0o700);
                mode.map(|mode| view.top.set_mode(parent, mode)).transpose()?;
            }
            io::Result::Ok(())
        };
        make().doing("make the output folder")
    }

    /// Delivers it, unless its folder is there already.
    pub fn deliver_once(
        &self,
        daemon: &Daemon,
        holder: &Root,
        inner: &Path,
        limit: Size,
        result: &mut RunResult,
    ) -> Result {
        let delivered = match Root::open(&self.path) {
            Err(_) => self.deliver(daemon, holder, inner, limit)?,
            Ok(folder) => {
                let entries =
                    sort_out(&folder, &self.path, &mut Exclusions::default()).doing("read the output folder")?;
                let files = entries.iter().filter(|(_, stat)| !kind(stat).is_dir());
                result.output_files = files.map(|(path, _)| shown(path)).collect();
                result.output_dir = Some(shown(&self.path));
                return Ok(());
            }
        };
        delivered.report(result);
        Ok(())
    }

    /// Copies out what the script put in `source`. If the workspace cannot take it after all, `$BLITZ_HOME` does.
    pub(super) fn deliver(&self, daemon: &Daemon, holder: &Root, inner: &Path, limit: Size) -> Result<Delivered> {
        let mut delivered = Delivered::default();
        let Some(source) = open_source(holder, inner).doing("read the output folder")? else { return Ok(delivered) };
        let entries = sort_out(&source, &self.path, &mut delivered.exclusions).doing("read the output folder")?;
        if entries.iter().all(|(_, stat)| kind(stat).is_dir()) {
            return Ok(delivered);
        }
        let size = Size(
            entries
                .iter()
                .filter(|(_, stat)| kind(stat).is_file())
                .fold(0, |sum, (_, stat)| sum.saturating_add(stat.st_size as u64)),
        );
        if size > limit {
            return Err(Code::LimitExceeded.error(
                format!("the output is {size}, and the limit is {limit}"),
                "Raise `max_disk` under [skills.policy].",
            ));
        }
        let mut copy_to = |base: &Path, outputs: &str| {
            let folder = Root::open(base)?.make_folders(outputs, 0o755)?;
            ignore_in_git(&folder)?;
            let copied = folder.make_folders(&self.name, 0o755).and_then(|target| copy(&source, &entries, &target));
            let directory = base.join(outputs).join(&self.name);
            let depth = Path::new(outputs).join(&self.name).iter().count();
            let flush = |files| sync_tree(&directory).and_then(|()| sync_ancestors(&directory, depth)).map(|()| files);
            delivered.files = copied.and_then(flush).inspect_err(|_| drop(remove_tree(&folder, &self.name)))?;
            delivered.folder = Some(directory);
            io::Result::Ok(())
        };
        if self.workspace.as_ref().is_none_or(|workspace| copy_to(workspace, OUTPUTS).is_err()) {
            copy_to(&daemon.paths.home, "skill-output").doing("deliver the output")?;
        }
        Ok(delivered)
    }
}

/// Whether `path` is or can be made a folder, with no link on the way.
fn takes(survey: &Survey, path: &Path) -> bool {
    let nearest = path.ancestors().find_map(|each| Some((each, survey.root.stat(each).ok()??)));
    !survey.is_closed(path)
        && nearest.is_some_and(|(each, stat)| {
            kind(&stat).is_dir() && rustix::fs::access(survey.path.join(each), Access::WRITE_OK).is_ok()
        })
}

fn ignore_in_git(outputs: &Root) -> io::Result<()> {
    match outputs.write(IGNORE_FILE, 0o644, b"*\n") {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        written => written,
    }
}

/// `None` if the script has removed the folder, or put something else in its place.
fn open_source(holder: &Root, inner: &Path) -> io::Result<Option<Root>> {
    if let Ok(folder) = holder.folder(inner).and_then(|folder| folder.stat("").map(|_| folder)) {
        return Ok(Some(folder));
    }
    rustix::fs::fchmod(holder, rustix::fs::Mode::RWXU)?;
    for each in inner.ancestors().collect::<Vec<_>>().into_iter().rev() {
        match holder.stat(each)? {
            Some(stat) if kind(&stat).is_dir() => holder.open_up(each, &stat)?,
            _ => return Ok(None),
        }
    }
    holder.folder(inner).map(Some)
}

/// What may be delivered, parents first.
fn sort_out(source: &Root, final_path: &Path, exclusions: &mut Exclusions) -> io::Result<Vec<(PathBuf, Stat)>> {
    let mut entries = Vec::new();
    source.walk(Path::new(""), |folder, path, stat| {
        let name = path.file_name().unwrap_or_default();
        let reason = match kind(stat) {
            _ if is_git(path) => "git would obey the settings in it",
            _ if final_path.as_os_str().len() + path.as_os_str().len() >= 4095 => "its path is too long",
            FileType::Symlink if link_escapes(path, &folder.read_link(name)?) => {
                "it is a link out of the output folder"
            }
            FileType::Directory | FileType::RegularFile | FileType::Symlink => {
                folder.open_up(name, stat)?;
                entries.push((path.to_path_buf(), *stat));
                return Ok(true);
            }
            _ => "it is not a file, a folder or a link",
        };
        exclusions.add(&final_path.join(path), reason, holds_data(stat));
        Ok(false)
    })?;
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(entries)
}

/// The caller can read and remove all of it, and nobody else can write it.
fn copy(source: &Root, entries: &[(PathBuf, Stat)], target: &Root) -> io::Result<Vec<(String, Digest)>> {
    let mut files = Vec::new();
    for (path, stat) in entries {
        let mode = permissions(stat) & 0o755;
        match kind(stat) {
            FileType::Directory => target.make_folder(path, mode | 0o700)?,
            FileType::Symlink => {
                let link = source.read_link(path)?;
                if !link_escapes(path, &link) {
                    target.make_link(path, &link)?;
                    files.push((shown(path), Digest::of(link.as_os_str().as_encoded_bytes())));
                }
            }
            _ => {
                let content = io::Read::take(source.read(path)?, stat.st_size as u64);
                let file = target.create(path, mode | 0o600)?;
                files.push((shown(path), copy_hashed(content, SparseWriter::new(&file, 0, is_sparse(stat)))?.0));
            }
        }
    }
    Ok(files)
}
