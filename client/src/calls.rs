//! One method for each route, on both clients.

use std::io::Read;

use blitz_wire::*;

use crate::http::{NOTHING, Request, encode, get, post};
use crate::{Client, Result};

macro_rules! calls {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $answer:ty = $request:expr;)*) => {
        impl Client {$(
            $(#[$doc])*
            pub fn $name(&self, $($argument: $type),*) -> Result<$answer> {
                self.call(&$request)
            }
        )*}

        #[cfg(feature = "tokio")]
        impl crate::AsyncClient {$(
            $(#[$doc])*
            pub async fn $name(&self, $($argument: $type),*) -> Result<$answer> {
                let request = $request;
                self.blocking(move |client| client.call(&request)).await
            }
        )*}
    };
}

fn of_run(run: &str, route: &str) -> String {
    format!("/v1/runs/{}{route}", encode(run))
}

calls! {
    /// Recent runs, the newest first.
    fn runs(limit: u32) -> Vec<RunRecord> = get(format!("/v1/runs?limit={limit}"));
    /// One run, whether it has ended or not.
    fn run_record(run: &str) -> RunRecord = get(of_run(run, ""));
    /// What a run has printed so far.
    fn logs(run: &str) -> RunLogs = get(of_run(run, "/logs"));
    /// Ends a run, and returns once it has ended.
    fn cancel(run: &str) -> RunRecord = post(of_run(run, "/cancel"), NOTHING);

    /// A run's changes, with line counts.
    fn changes(run: &str) -> Vec<ChangeStat> = get(of_run(run, "/changes"));
    /// Writes a run's changes to its workspace, all or none.
    fn apply(run: &str, request: &ApplyRequest) -> Applied = post(of_run(run, "/apply"), request);
    /// What [`Self::apply`] would write, or the error with which it would fail.
    fn preview_apply(run: &str, request: &ApplyRequest) -> Preview = post(of_run(run, "/apply/preview"), request);
    /// Drops a run's held changes. If all are applied, it drops their undo data.
    fn discard(run: &str) -> Applied = post(of_run(run, "/discard"), NOTHING);
    /// Takes back applied changes.
    fn undo(request: &UndoRequest) -> Applied = post("/v1/undo", request);
    /// What [`Self::undo`] would take back, or the error with which it would fail.
    fn preview_undo(request: &UndoRequest) -> Preview = post("/v1/undo/preview", request);

    /// The questions that hold up runs.
    fn approvals() -> Vec<Approval> = get("/v1/approvals");
    /// Uses up a yes to this very question, or else opens it and gives its approval.
    fn ask_person(request: &AskRequest) -> Option<Approval> = post("/v1/approvals", request);
    /// Answers one. `id` is the approval's or its run's.
    fn answer(id: &str, approve: bool) -> Approval =
        post(format!("/v1/approvals/{}/{}", encode(id), if approve { "approve" } else { "deny" }), NOTHING);

    /// The user's skills and the project's.
    fn list_skills(request: &SkillRequest) -> Vec<SkillView> = post("/v1/skills/list", request);
    /// One skill, with every decision about its scripts.
    fn show_skill(request: &SkillRequest) -> SkillView = post("/v1/skills/show", request);
    /// A skill's instructions, or one of its files.
    fn read_skill(request: &SkillRequest) -> OsText = post("/v1/skills/read", request);
    /// Finds the mistakes in one skill, in those beneath a folder, or in all.
    fn check_skills(request: &SkillRequest) -> Vec<SkillView> = post("/v1/skills/check", request);
    /// A skill's scripts, and what has changed since it was trusted.
    fn review_skill(request: &SkillRequest) -> Review = post("/v1/skills/review", request);
    /// Lets a skill's present content run without a review.
    fn trust_skill(request: &SkillRequest) -> Trusted = post("/v1/skills/trust", request);
    /// Withdraws that.
    fn untrust_skill(request: &SkillRequest) -> Trusted = post("/v1/skills/untrust", request);
    /// Makes a skill from a template.
    fn new_skill(request: &SkillRequest) -> SkillView = post("/v1/skills/new", request);
    /// Copies a skill.
    fn copy_skill(request: &SkillRequest) -> SkillView = post("/v1/skills/copy", request);
    /// Adds packages to a skill's manifest, and gives that file's path.
    fn add_packages(request: &SkillRequest) -> String = post("/v1/skills/add-package", request);
    /// Trusts a project's settings and skills as they stand.
    fn trust_project(request: &SkillRequest) -> Vec<Trusted> = post("/v1/project/trust", request);
    /// Withdraws that.
    fn untrust_project(request: &SkillRequest) -> Vec<Trusted> = post("/v1/project/untrust", request);

    /// The user's registries.
    fn registries() -> Vec<Registry> = get("/v1/registries");
    /// Adds one, after reading its index.
    fn add_registry(request: &RegistryRequest) -> Registry = post("/v1/registries/add", request);
    /// Forgets one. Its skills stay.
    fn remove_registry(request: &RegistryRequest) -> Registry = post("/v1/registries/remove", request);
    /// Finds the skills that registries offer.
    fn search_skills(request: &InstallRequest) -> SearchResult = post("/v1/skills/search", request);
    /// Installs a skill from a registry or a git repository.
    fn install_skill(request: &InstallRequest) -> Installed = post("/v1/skills/install", request);
    /// Brings some or all installed skills up to date.
    fn update_skills(request: &InstallRequest) -> Vec<Installed> = post("/v1/skills/update", request);
    /// Removes installed skills.
    fn uninstall_skills(request: &InstallRequest) -> Vec<Installed> = post("/v1/skills/uninstall", request);
    /// Writes skills' archives, and the index that makes their folder a registry.
    fn pack_skills(request: &PackRequest) -> Vec<Packed> = post("/v1/skills/pack", request);

    /// Freezes a skill as a version, unless one has that content.
    fn cut(request: &VersionRequest) -> Version = post("/v1/skills/cut", request);
    /// The versions of one skill or of all, or one version with its snapshot.
    fn versions(request: &VersionRequest) -> Vec<Version> = post("/v1/skills/versions", request);
    /// Runs a version's gates, and makes it eligible if they pass.
    fn promote(request: &VersionRequest) -> Version = post("/v1/skills/promote", request);
    /// Withdraws a version for good.
    fn retire(request: &VersionRequest) -> Version = post("/v1/skills/retire", request);
    /// Signs a version.
    fn sign(request: &VersionRequest) -> Version = post("/v1/skills/sign", request);
    /// Fails unless a version is whole and signed.
    fn verify(request: &VersionRequest) -> Version = post("/v1/skills/verify", request);
    /// The workspace's playbooks.
    fn playbooks(request: &VersionRequest) -> Vec<Playbook> = post("/v1/playbooks/list", request);
    /// Runs a playbook's gates.
    fn promote_playbook(request: &VersionRequest) -> Playbook = post("/v1/playbooks/promote", request);
    /// Freezes a promoted playbook as a version.
    fn convert_playbook(request: &VersionRequest) -> Version = post("/v1/playbooks/convert", request);
    /// Pins versions under a name.
    fn create_release(request: &VersionRequest) -> Release = post("/v1/releases/create", request);
    /// The workspace's releases.
    fn releases(request: &VersionRequest) -> Vec<Release> = post("/v1/releases/list", request);
    /// One of them, by its name or digest.
    fn release(request: &VersionRequest) -> Release = post("/v1/releases/show", request);

    /// Packs a skill or a workspace for another machine.
    fn ship(request: &ShipRequest) -> Shipped = post("/v1/jobs/ship", request);
    /// Takes in the result of a job, as if it had run here. Doing that again changes nothing.
    fn receive(request: &ReceiveRequest) -> RunResult = post("/v1/jobs/receive", request);

    /// The environments that hold scripts' packages.
    fn envs() -> Vec<EnvView> = get("/v1/envs");
    /// Removes those that are not needed, and gives them.
    fn prune_envs(request: &EnvRequest) -> Vec<EnvView> = post("/v1/envs/prune", request);
    /// Removes some, and gives them.
    fn remove_envs(request: &EnvRequest) -> Vec<EnvView> = post("/v1/envs/remove", request);
    /// Resolves some or all again.
    fn refresh_envs(request: &EnvRequest) -> Vec<Refreshed> = post("/v1/envs/refresh", request);

    /// The newest records of the audit chain, oldest first.
    fn audit(limit: u32) -> Vec<AuditRecord> = get(format!("/v1/audit?limit={limit}"));
    /// Fails if a record has been changed or removed.
    fn verify_audit() -> AuditReport = get("/v1/audit/verify");
    /// Writes a backup of the daemon's state, while it goes on serving.
    fn create_backup(request: &BackupRequest) -> Backup = post("/v1/backup", request);
    /// Tests the sandboxes, interpreters and skills.
    fn doctor(context: &Context) -> Doctor = post("/v1/doctor", context);
    /// Fails unless the daemon can read its settings and its database.
    fn health() -> Health = get("/v1/health");
}

impl Client {
    /// Waits for the result, which holds the output. A refusal is a result too, and not an `Err`.
    pub fn run(&self, request: &RunRequest) -> Result<RunResult> {
        self.call(&post("/v1/runs", request))
    }

    /// A patch for `git apply`. Without `binary`, binary files are only named.
    pub fn diff(&self, run: &str, binary: bool) -> Result<impl Read + use<>> {
        self.download(&get(of_run(run, &format!("/diff?binary={binary}"))))
    }

    /// Differs once a skill has been added or removed, or its `SKILL.md` edited. `None` if no daemon runs.
    pub fn skills_revision(&self, request: &SkillRequest) -> Result<Option<String>> {
        self.call_running(&post("/v1/skills/revision", request))
    }

    /// The daemon's metrics, in Prometheus's text format.
    pub fn metrics(&self) -> Result<String> {
        std::io::read_to_string(self.download(&get("/metrics"))?).map_err(crate::unavailable)
    }

    fn download(&self, request: &Request) -> Result<impl Read + use<>> {
        Ok(Whole(self.send(request)?.body))
    }
}

/// A body that fails if it ends early, where a plain reader would pass half a patch for a whole one.
struct Whole<R>(std::io::Take<R>);

impl<R: Read> Read for Whole<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        match self.0.read(buffer)? {
            0 if !buffer.is_empty() && self.0.limit() > 0 => Err(std::io::ErrorKind::UnexpectedEof.into()),
            count => Ok(count),
        }
    }
}
