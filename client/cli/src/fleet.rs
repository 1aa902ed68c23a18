//! `blitz fleet` and `blitz worker`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use blitz::{AsyncClient, Code, Context, OsText, Result, RunLogs, RunRequest, RunResult, spelled};
use blitz_fleet::{Address, Batch, Broker, JobState, Line, Storage, Summary, WorkerOptions, WorkerView};
use clap::{Args, Subcommand};
use futures_util::StreamExt;
use serde_json::json;

use super::arguments::JobOptions;
use super::terminal::{Page, Person, brief, counted, note, write_err, write_out};
use super::{NOT_RUN, Shell, run};

const MAX_BATCH_BYTES: u64 = 1 << 30;
const REDRAW: Duration = Duration::from_millis(200);
/// How often progress gets a line of its own, where there is no terminal.
const REPORT: Duration = Duration::from_secs(10);
const QUIET: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Worker {
    /// How many jobs to run at once [default: one more than there are processors]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// [default: the host's name and the process id]
    #[arg(long)]
    name: Option<String>,
    /// Have the broker keep results this long [default: as it does now, or a week]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    keep: Option<u32>,
    /// Have a cluster keep this many copies of everything [default: as it does now, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
}

#[derive(Subcommand)]
pub enum Fleet {
    /// Send a job or a batch, and wait for the results
    Submit(Box<Submit>),
    /// Show how a batch or a job stands, or the queue
    Status { id: Option<String> },
    /// Wait for the results of a batch or a job, and take them into this workspace
    Result { id: String },
    /// End the jobs of a batch, or one job
    Cancel { id: String },
    /// List the workers that are connected
    Workers,
}

#[derive(Args)]
pub struct Submit {
    /// A name, a folder, NAME@VERSION or a content hash
    #[arg(required_unless_present = "batch")]
    skill: Option<OsString>,
    /// Optional where the skill has one script
    script: Option<String>,
    /// A JSON Lines file of run requests, or - for stdin
    #[arg(long, value_name = "FILE", conflicts_with_all = ["skill", "JobOptions", "stdin", "args"])]
    pub batch: Option<PathBuf>,
    #[command(flatten)]
    options: JobOptions,
    /// Send this file or folder [default: the whole workspace]
    #[arg(long, value_name = "PATH")]
    file: Vec<OsString>,
    /// Send no files
    #[arg(long, conflicts_with = "file")]
    no_files: bool,
    /// Read all of stdin, and give it to the script
    #[arg(long)]
    stdin: bool,
    /// Run it only once under this key; a batch's id resumes that batch
    #[arg(long, visible_aliases = ["idempotency-key", "resume"])]
    key: Option<String>,
    /// Print the id and return
    #[arg(long)]
    detach: bool,
    /// The script's arguments; {output} stands for the output folder
    #[arg(last = true)]
    args: Vec<OsString>,
}

pub async fn worker(shell: &Shell, Worker { jobs, name, keep, replicas }: Worker) -> Result<u8> {
    let mut context = shell.context.clone();
    let address = Address::take_from(&mut context)?;
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let options = WorkerOptions {
        name: name.unwrap_or(format!("{host}-{}", std::process::id())),
        capacity: jobs.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from) + 1, usize::from),
        storage: Storage {
            keep: keep.map(|seconds| Duration::from_secs(seconds.into())),
            replicas: replicas.map(Into::into),
        },
        log: note,
    };
    blitz_fleet::work(&address, shell.client.clone().into(), context, options).await.map(|()| 0)
}

struct Session<'a> {
    shell: &'a Shell,
    broker: Broker,
    client: AsyncClient,
    context: Context,
}

pub async fn fleet(shell: &Shell, command: Fleet) -> Result<u8> {
    let mut context = shell.context.clone();
    let broker = Broker::connect(&Address::take_from(&mut context)?, note).await?;
    let session = Session { shell, broker, client: shell.client.clone().into(), context };
    let broker = &session.broker;
    match command {
        Fleet::Submit(submit) => session.submit(*submit).await,
        Fleet::Result { id } => session.collect(&Batch::find(broker, &id).await?).await,
        Fleet::Status { id: Some(id) } => {
            shell.print(Batch::find(broker, &id).await?.summary(broker).await?, summarise)
        }
        Fleet::Status { id: None } => {
            let (workers, backlog) = (broker.workers().await?, broker.backlog().await?);
            let running = workers.iter().map(|worker| worker.running.len() as u64).sum::<u64>();
            let queued = backlog.saturating_sub(running);
            shell.print(json!({"queued": queued, "running": running, "workers": workers.len()}), |_| {
                Page::default()
                    .line(format_args!("{queued} queued, {running} running, {}.", counted(workers.len(), "worker")))
                    .print()
            })
        }
        Fleet::Cancel { id } => {
            let count = Batch::find(broker, &id).await?.cancel(broker).await?;
            shell.print(json!({"id": id, "cancelled": count}), |_| {
                Page::default().line(format_args!("Cancelled {}.", counted(count, "job"))).print()
            })
        }
        Fleet::Workers => shell.print(broker.workers().await?, |workers| {
            let row = |WorkerView { name, version, capacity, running, finished, draining }: &WorkerView| {
                let state = if *draining { "draining" } else { "working" };
                [
                    name.clone(),
                    version.clone(),
                    format!("{}/{capacity}", running.len()),
                    finished.to_string(),
                    state.into(),
                ]
            };
            let heading = ["WORKER", "VERSION", "JOBS", "FINISHED", "STATE"].map(String::from);
            Page::default().table("", [heading].into_iter().chain(workers.iter().map(row))).print();
        }),
    }
}

fn read(path: &Path, most: u64) -> Result<Vec<u8>> {
    let (mut bytes, name) = (Vec::new(), path.display());
    let source: io::Result<Box<dyn Read>> =
        if path == "-" { Ok(Box::new(io::stdin())) } else { std::fs::File::open(path).map(|file| Box::new(file) as _) };
    match source.and_then(|source| source.take(most + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(Code::InvalidInput.error(format!("could not read {name}: {error}"), "Check the path.")),
        Ok(count) if count as u64 > most => Err(Code::TooLarge
            .error(format!("{name} has more than {} MB", most >> 20), "Pass data as files of the workspace.")),
        Ok(_) => Ok(bytes),
    }
}

impl Session<'_> {
    async fn submit(&self, submit: Submit) -> Result<u8> {
        let Submit { skill, script, batch: file_name, options, file, no_files, stdin, key, detach, args } = submit;
        let is_single = file_name.is_none();
        let mut lines = match file_name {
            Some(path) => blitz_fleet::parse_lines(&read(&path, MAX_BATCH_BYTES)?)?,
            None => {
                let stdin = stdin.then(|| read("-".as_ref(), blitz::MAX_REQUEST_BYTES as u64)).transpose()?;
                let stdin = stdin.map(|bytes| OsText(std::os::unix::ffi::OsStringExt::from_vec(bytes)));
                let (skill, args) = (skill.map(Into::into), args.into_iter().map(Into::into).collect());
                vec![Ok(Line {
                    request: RunRequest { skill, script, args, stdin, ..run::job(options) },
                    ..Line::default()
                })]
            }
        };
        let files = (no_files || !file.is_empty()).then(|| Vec::from_iter(file.into_iter().map(OsText::from)));
        lines.iter_mut().flatten().filter(|line| line.files.is_none()).for_each(|line| line.files.clone_from(&files));
        let announce = |id: &str| {
            if !is_single && !detach {
                note(format_args!("batch {id} has {}; `--key {id}` resumes it", counted(lines.len(), "job")));
            }
        };
        let submission = blitz_fleet::Submission { key: key.as_deref(), lines: &lines, is_one_job: is_single };
        let batch = blitz_fleet::submit(&self.broker, &self.client, &self.context, submission, announce).await?;
        let durability = self.broker.check_durability().await;
        if let Err(reason) = &durability {
            note(format_args!(
                "this broker cannot promise that the job survives a power loss: {reason}. See Durability on the manual's Fleet page"
            ));
        }
        if detach {
            let submitted = json!({"id": batch.id, "jobs": batch.jobs, "durable": durability.is_ok()});
            return self.shell.print(submitted, |_| Page::default().line(&batch.id).print());
        }
        self.collect(&batch).await
    }

    async fn collect(&self, batch: &Batch) -> Result<u8> {
        let mut results = self.await_results(batch).await?;
        let shell = self.shell;
        if let Some(result) = results.pop_if(|_| batch.is_one_job) {
            let status = result.exit_code.map_or(NOT_RUN, |code| code as u8);
            if shell.json {
                return shell.print(result, |_| {}).map(|_| status);
            }
            // Where its text has lost bytes, the daemon has them.
            let logs =
                match [&result.stdout, &result.stderr].iter().any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
                    true => shell.client.logs(&result.run_id)?,
                    false => RunLogs {
                        stdout: (&result.stdout).into(),
                        stderr: (&result.stderr).into(),
                        truncated: result.truncated,
                    },
                };
            write_out(logs.stdout.0.as_encoded_bytes());
            write_err(logs.stderr.0.as_encoded_bytes());
            if logs.truncated {
                note("only the start of the output was kept");
            }
            return run::conclude(shell, Person::present().as_ref(), &result, 0).map(|()| status);
        }
        let failed = results.iter().filter(|result| !result.succeeded()).count();
        shell.print(&results, |results| {
            let row = |result: &RunResult| {
                let said = result
                    .error
                    .as_ref()
                    .map_or_else(|| result.stdout.clone(), |error| format!("{error}. {}", error.hint));
                let id = result.job.as_ref().map(|job| job.id.clone()).unwrap_or_default();
                [
                    id,
                    outcome(spelled(&result.status), result.exit_code),
                    result.run_id.clone(),
                    spelled(&result.changes_state),
                    said,
                ]
            };
            let heading = ["JOB", "STATUS", "RUN", "CHANGES", "OUTPUT"].map(String::from);
            let total = format_args!("{} succeeded, {failed} did not.", results.len() - failed).to_string();
            Page::default().table("", [heading].into_iter().chain(results.iter().map(row))).line(total).print();
        })?;
        Ok(u8::from(failed > 0))
    }

    /// In the order of the jobs.
    async fn await_results(&self, batch: &Batch) -> Result<Vec<RunResult>> {
        let is_single = batch.is_one_job;
        let (id, total, on_terminal) = (&batch.id, batch.jobs.len(), io::stderr().is_terminal());
        let mut arriving = std::pin::pin!(batch.results(&self.broker, &self.client, &self.context));
        let mut slow = std::pin::pin!(async {
            tokio::time::sleep(QUIET).await;
            let nobody = if self.broker.workers().await.is_ok_and(|all| all.is_empty()) {
                "no worker is connected; "
            } else {
                ""
            };
            if is_single || !nobody.is_empty() {
                note(format_args!(
                    "{nobody}waiting. It goes on without this command: see `blitz fleet result|cancel {id}`"
                ));
            }
            std::future::pending::<()>().await
        });
        let (mut results, mut failed, mut shown) = (Vec::new(), 0, Instant::now());
        loop {
            let next = tokio::select! {
                next = arriving.next() => next,
                () = &mut slow => None,
            };
            let Some(next) = next else { break };
            let again = format!("The same command goes on from here; a `submit` needs `--key {id}`.");
            let (index, mut result) =
                next.map_err(|error| error.code.error(error.message, format!("{} {again}", error.hint)))?;
            if !is_single && !self.shell.json {
                (result.stdout, result.stderr) = (brief(&result.stdout), String::new());
            }
            failed += usize::from(!result.succeeded());
            results.push((index, result));
            if !is_single && (results.len() == total || shown.elapsed() > if on_terminal { REDRAW } else { REPORT }) {
                let end = if on_terminal && results.len() < total { '\r' } else { '\n' };
                write_err(format!("blitz: {} of {total} done, {failed} failed{end}", results.len()).as_bytes());
                shown = Instant::now();
            }
        }
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}

fn outcome(status: String, exit_code: Option<i32>) -> String {
    exit_code.filter(|_| status == "exited").map_or(status, |code| format!("exited {code}"))
}

/// A long batch shows only the jobs that have not ended well.
fn summarise(Summary { id, counts, jobs }: &Summary) {
    let is_notable = |job: &&JobState| jobs.len() <= 20 || (job.exit_code != Some(0) && job.status != "queued");
    let row = |job: &JobState| {
        let error = job.error.as_ref().map(ToString::to_string).unwrap_or_default();
        [job.id.clone(), outcome(job.status.clone(), job.exit_code), job.worker.clone().unwrap_or_default(), error]
    };
    let counts = Vec::from_iter(counts.iter().map(|(status, count)| format!("{count} {status}"))).join(", ");
    Page::default()
        .table("", jobs.iter().filter(is_notable).take(100).map(row))
        .line(format_args!("{id}: {counts}."))
        .print();
}
