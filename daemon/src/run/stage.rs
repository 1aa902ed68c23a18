//! Stage four: takes a sandbox, and attaches the skill, the workspace and the output folder to it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use blitz_bundles::layout::{HOME, SKILLS};
use blitz_bundles::{Attachment, Identity, Ids, Source};
use blitz_policy::Writes;
use blitz_policy::settings::{Limits, View as Preference};

use super::Run;
use super::judge::Read;
use super::output::Output;
use super::program::{self, Places, Program};
use super::provision::Provisioned;
use crate::changes::{Held, Holder, Pack, seed};
use crate::egress::Rules;
use crate::envs::InUse;
use crate::error::{Code, Doing, Result};
use crate::files::{Doomed, Root, copy_file};
use crate::paths::{plain_name, shown};
use crate::sandbox::{Lease, Sandbox};
use crate::view::{Showing, Survey, View, WORKSPACE_LAYERS};

pub(super) struct Staged<'a> {
    /// Both are taken when the script starts.
    pub program: Option<Program>,
    pub rules: Option<Rules>,
    pub timeout: Duration,
    pub limits: Limits,
    pub writable: bool,
    pub output: Option<Output>,
    /// The changes of the run named by `--from`.
    pub base: Option<Held>,
    _envs: Vec<InUse>,
    pub remains: Remains<'a>,
}

/// In the order in which they must go.
pub(super) struct Remains<'a> {
    pub sandbox: Sandbox,
    pub workspace: Option<View>,
    others: Vec<View>,
    copies: Vec<Doomed>,
    _lease: Lease<'a>,
}

pub(super) fn stage<'a>(run: &mut Run<'a>, provisioned: Provisioned) -> Result<Staged<'a>> {
    let (daemon, judged) = (run.daemon, &provisioned.judged);
    let (caller, policy) = (&judged.caller, &judged.caller.policy);
    let survey =
        caller.workspace.as_ref().map(|path| daemon.indexes.survey(daemon, path, &policy.blocked)).transpose()?;
    let base = run.request.from.as_ref().map(|from| Holder::load(daemon, from)).transpose()?.flatten();
    base.iter().try_for_each(|held| held.check_usable_as_base(caller.require_workspace()?))?;

    let name = judged.skill.as_ref().map_or("exec".into(), |loaded| plain_name(loaded.skill.name()));
    let writable = judged.grant.writes == Writes::Workspace && survey.is_some();
    let output = (judged.grant.writes != Writes::Nothing)
        .then(|| Output::choose(daemon, survey.as_ref(), writable, &name, run.id()))
        .map(|output| if run.request.delivery.is_some() { output.kept_out() } else { output });
    let skill = provisioned.snapshot.as_ref().map(|_| Path::new(SKILLS).join(&name));
    let in_workspace = |cwd: &&PathBuf| {
        survey.as_ref().is_some_and(|survey| cwd.strip_prefix(&survey.path).is_ok_and(|inner| !survey.is_closed(inner)))
    };
    let cwd = caller
        .cwd
        .as_ref()
        .filter(in_workspace)
        .or(caller.workspace.as_ref())
        .map_or(Path::new(HOME), PathBuf::as_path);
    let covers_tmp = caller
        .workspace
        .iter()
        .chain(judged.reads.iter().map(|read| &read.target))
        .any(|path| path == Path::new("/tmp"));
    let places = Places {
        cwd,
        skill: skill.as_deref(),
        output: output.as_ref().map(|output| output.path.as_path()),
        covers_tmp,
    };
    let (rules, placeholders) = super::network::rules(run, judged, provisioned.trust.clone())?;
    let mut program = program::program(run, &provisioned, &places, placeholders);

    let (sandbox, lease) = daemon.pool.take(
        &daemon.launcher,
        &provisioned.blueprint,
        program.ahead.as_ref(),
        &policy.daemon,
        survey.as_ref().map(|survey| &survey.masks),
    )?;
    run.record.result.sandbox = Some(sandbox.backend().name().into());
    (run.record.result.warm, run.record.result.imported_ahead) = (lease.warm, sandbox.imported);
    run.record.result.from_image = sandbox.imaged;
    // Such a sandbox has the skill and the variables already.
    let is_ahead = sandbox.blueprint.is_for_script;
    if is_ahead {
        program.use_ahead();
    }
    let mut remains = Remains { sandbox, workspace: None, others: Vec::new(), copies: Vec::new(), _lease: lease };
    if let Some((snapshot, target)) = provisioned.snapshot.as_ref().zip(skill.as_ref()).filter(|_| !is_ahead) {
        remains.attach(Source::Stored { path: snapshot.path.clone().into() }, target, false)?;
    }
    for read in &judged.reads {
        let survey =
            read.source.is_dir().then(|| daemon.indexes.survey(daemon, &read.source, &policy.blocked)).transpose()?;
        remains.attach_read(run, read, survey, output.as_ref(), policy.daemon.view)?;
    }
    if let Some(survey) = survey {
        let target = survey.path.clone();
        let showing =
            Showing { target: &target, writable, preference: policy.daemon.view, layers: WORKSPACE_LAYERS.into() };
        let furnish = |view: &View| {
            if let Some(held) = &base {
                seed(view, &held.set, &Pack::open(&Holder::pack_path(daemon, &held.run_id)))
                    .doing(format_args!("start from run {}", held.run_id))?;
            }
            output.iter().try_for_each(|output| output.make_way(view, &target))
        };
        remains.workspace = Some(View::attach(daemon, &mut remains.sandbox, survey, &showing, furnish)?);
    }
    if let Some(output) = output.as_ref().filter(|output| output.in_view.is_none()) {
        remains.sandbox.scratch.make_folder(Output::SCRATCH, 0o755).doing("make the output folder")?;
        remains.attach(Source::Scratch { name: Output::SCRATCH.into() }, &output.path, true)?;
    }
    run.record.protections = remains.protections(writable);
    let (timeout, limits) = (judged.grant.timeout, judged.grant.limits);
    Ok(Staged {
        program: Some(program),
        rules: Some(rules),
        timeout,
        limits,
        writable,
        output,
        base,
        _envs: provisioned.envs,
        remains,
    })
}

impl Remains<'_> {
    /// The workspace, and the directories given with `--read`.
    pub fn list_views(&mut self) -> impl Iterator<Item = &mut View> {
        self.workspace.iter_mut().chain(&mut self.others)
    }

    fn attach(&mut self, source: Source, target: &Path, writable: bool) -> Result {
        let attached = self.sandbox.attach(&Attachment { source, target: target.into(), writable })?;
        attached.map_err(|reason| {
            Code::SandboxFailed.error(format!("could not mount {}: {reason}", shown(target)), "Run `blitz doctor`.")
        })
    }

    /// `survey` is that of a folder.
    fn attach_read(
        &mut self,
        run: &Run<'_>,
        read: &Read,
        survey: Option<Survey>,
        output: Option<&Output>,
        preference: Preference,
    ) -> Result {
        let (daemon, target) = (run.daemon, &read.target);
        if let Some(survey) = survey {
            let showing =
                Showing { target, writable: false, preference, layers: format!("read-{}", self.others.len()) };
            let furnish = |view: &View| output.iter().try_for_each(|output| output.make_way(view, target));
            return View::attach(daemon, &mut self.sandbox, survey, &showing, furnish)
                .map(|view| self.others.push(view));
        }
        let step = format!("read {}", shown(&read.source));
        let file = std::fs::File::open(&read.source).doing(&step)?;
        let stat = rustix::fs::fstat(&file).doing(&step)?;
        let identity =
            Identity { device: stat.st_dev, inode: stat.st_ino, owner: Ids { uid: stat.st_uid, gid: stat.st_gid } };
        let source = Source::File { path: read.source.clone().into(), identity };
        if self.sandbox.attach(&Attachment { source, target: target.into(), writable: false })?.is_ok() {
            return Ok(());
        }
        let copy = daemon.paths.aside();
        let made = Root::open(&daemon.paths.temporary)
            .and_then(|folder| folder.create(copy.0.file_name().unwrap_or_default(), 0o444 | (stat.st_mode & 0o111)));
        made.and_then(|made| copy_file(&file, &made)).doing(&step)?;
        let source = Source::Stored { path: copy.0.clone().into() };
        self.copies.push(copy);
        self.attach(source, target, false)
    }

    /// What was really applied, for the audit.
    fn protections(&self, writable: bool) -> Vec<String> {
        let plan = &self.sandbox.blueprint.plan;
        let on_host_kernel = !plan.backend.is_gvisor();
        let view = self
            .workspace
            .as_ref()
            .map(|view| if view.copied.is_some() { "workspace-copy" } else { "workspace-overlay" });
        let protections = [
            Some(self.sandbox.backend().name()),
            Some(if plan.backend.is_bare() { "no-namespaces" } else { "namespaces" }),
            Some(if self.sandbox.cgroup().is_some() { "cgroup" } else { "sampled-limits" }),
            Some("no-capabilities"),
            on_host_kernel.then_some("seccomp"),
            plan.stand_in.map(|_| "not-root"),
            Some(if plan.online { "network-through-daemon" } else { "no-network" }),
            view,
            view.filter(|_| !writable).map(|_| "workspace-read-only"),
            view.map(|_| "blocked-paths-hidden"),
        ];
        protections.into_iter().flatten().map(String::from).collect()
    }
}
