//! A throwaway home and daemon, and the timing of commands against it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use blitz::{Client, DaemonStatus, Home};
use tempfile::TempDir;

use crate::Result;
use crate::machine::{self, Stopwatch, watching_memory};

const CALM: Duration = Duration::from_millis(30);

pub struct Rig {
    pub rounds: usize,
    pub python: PathBuf,
    pub node: Option<PathBuf>,
    pub backends: Vec<String>,
    pub client: Client,
    /// What the machine held before there was a daemon.
    pub baseline: f64,
    folder: TempDir,
}

/// Times in milliseconds.
#[derive(Clone, Default)]
pub struct Samples {
    pub times: Vec<f64>,
    /// The mean processor time in milliseconds, and the most memory in megabytes.
    pub usage: Option<(f64, f64)>,
}

impl Samples {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.times.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl Rig {
    pub fn new(rounds: usize, python: PathBuf, node: Option<PathBuf>, backends: Vec<String>) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("blitz-bench-").tempdir()?;
        let client = Client::at(Home(folder.path().join("home")).socket());
        Ok(Self { rounds, python, node, backends, client, baseline: machine::memory(), folder })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, content)?;
        Ok(path)
    }

    /// A folder of small files, a hundred to each subfolder.
    pub fn workspace(&self, name: &str, files: usize) -> Result<PathBuf> {
        fs::create_dir_all(self.path(name))?;
        for number in 0..files {
            self.write(
                format!("{name}/d{}/e{}/f{number}.txt", number / 10_000, number / 100),
                format!("line {number}\n"),
            )?;
        }
        Ok(self.path(name))
    }

    /// A trusted skill of the user's with one script, whose path this gives.
    pub fn skill(&self, name: &str, script: &str, code: &str) -> Result<PathBuf> {
        self.write(
            format!("home/skills/{name}/SKILL.md"),
            format!("---\nname: {name}\ndescription: For timing\n---\n"),
        )?;
        let path = self.write(format!("home/skills/{name}/scripts/{script}"), code)?;
        output(&mut self.blitz(Path::new("/"), &["skills", "trust", name, "--yes"]))?;
        Ok(path)
    }

    /// Every program starts with these variables and few others.
    pub fn command(&self, program: impl AsRef<Path>, cwd: &Path) -> Command {
        let mut command = Command::new(program.as_ref());
        let inherited = std::env::var("PATH").unwrap_or_default();
        command.env_clear().env("PATH", format!("{}:{inherited}", self.python.with_file_name("").display()));
        command.envs(std::env::vars_os().filter(|(name, _)| {
            ["HOME", "RUNSC_PATH", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "HTTPS_PROXY"]
                .iter()
                .any(|each| name == each)
        }));
        command.env("LANG", "C.UTF-8").env("BLITZ_HOME", self.path("home")).current_dir(cwd).stdin(Stdio::null());
        command
    }

    pub fn blitz(&self, cwd: &Path, arguments: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_blitz"), cwd);
        command.args(arguments);
        command
    }

    pub fn settle(&self) -> Result {
        settle(|| Ok(self.client.status()?))
    }

    /// Times the commands in turn. Each must print `expected`.
    pub fn race<const N: usize>(
        &self,
        rounds: usize,
        expected: &str,
        mut commands: impl FnMut(usize) -> Result<[Command; N]>,
    ) -> Result<[Samples; N]> {
        self.race_calls(rounds, expected, |round| {
            Ok(commands(round)?.map(|mut command| (is_ours(&command), move || output(&mut command))))
        })
    }

    /// The same for any work, with whether it is blitz's. The first round is not counted, and the last is for memory.
    pub fn race_calls<const N: usize, F: FnOnce() -> Result<String>>(
        &self,
        rounds: usize,
        expected: &str,
        mut calls: impl FnMut(usize) -> Result<[(bool, F); N]>,
    ) -> Result<[Samples; N]> {
        let mut all: [(Samples, f64); N] = std::array::from_fn(|_| Default::default());
        for round in 0..rounds + 2 {
            let calls = calls(round)?;
            self.settle()?;
            for ((samples, cpu), (is_ours, call)) in all.iter_mut().zip(calls) {
                let printed = if round > rounds {
                    let before = if is_ours { self.baseline } else { machine::memory() };
                    let (printed, most) = watching_memory(Duration::from_micros(500), call);
                    samples.usage = Some((*cpu / rounds as f64, most - before));
                    self.settle()?;
                    printed?
                } else {
                    let (watch, began) = (Stopwatch::start(), Instant::now());
                    let printed = call()?;
                    samples.times.extend((round > 0).then(|| began.elapsed().as_secs_f64() * 1e3));
                    self.settle()?;
                    *cpu += if round > 0 { watch.cpu() } else { 0.0 };
                    printed
                };
                if !printed.contains(expected) {
                    return Err(format!("{printed:.300?} lacks {expected:?}").into());
                }
            }
        }
        Ok(all.map(|(samples, _)| samples))
    }

    /// Runs commands, `at_once` at a time, until the pool has caught up. Gives the milliseconds for each of them.
    pub fn sustain(&self, at_once: usize, expected: &str, commands: Vec<Command>) -> Result<Samples> {
        self.settle()?;
        let (count, before) =
            (commands.len() as f64, if is_ours(&commands[0]) { self.baseline } else { machine::memory() });
        let queue = std::sync::Mutex::new(commands);
        let next = || queue.lock().ok()?.pop();
        let work = || {
            std::iter::from_fn(next).try_for_each(|mut command| match output(&mut command) {
                Ok(printed) if printed.contains(expected) => Ok(()),
                other => Err(format!("{command:?} gave {other:?}")),
            })
        };
        self.in_bulk(count, before, || {
            std::thread::scope(|scope| {
                let threads = Vec::from_iter((0..at_once).map(|_| scope.spawn(work)));
                threads.into_iter().try_for_each(|thread| Ok(thread.join().map_err(|_| "a thread panicked")??))
            })
        })
    }

    /// What each of `count` runs takes, where `work` does them all. Filling the pool again is part of it.
    pub fn in_bulk(&self, count: f64, memory_before: f64, work: impl FnOnce() -> Result) -> Result<Samples> {
        let (watch, began) = (Stopwatch::start(), Instant::now());
        let (done, most) = watching_memory(Duration::from_millis(20), || work().and_then(|()| self.settle()));
        let times = vec![began.elapsed().saturating_sub(CALM).as_secs_f64() * 1e3 / count];
        done.map(|()| Samples { times, usage: Some((watch.cpu() / count, most - memory_before)) })
    }

    /// A line of the daemon's `/proc/PID/status`, in megabytes.
    pub fn daemon_memory(&self, field: &str) -> Result<f64> {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.client.status()?.ok_or("no daemon runs")?.pid))?;
        let line = status.lines().find(|line| line.starts_with(field)).ok_or("no such field")?;
        Ok(line.split_whitespace().nth(1).unwrap_or_default().parse::<f64>()? / 1024.0)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.client.stop();
    }
}

/// Waits until the pool is full and nothing boots or is torn down, so that nobody is timed beside that.
pub fn settle(status: impl Fn() -> Result<Option<DaemonStatus>>) -> Result {
    let deadline = Instant::now() + Duration::from_secs(120);
    while status()?.is_some_and(|status| status.pool.busy > 0 || status.pool.ready < status.pool.target) {
        if Instant::now() > deadline {
            return Err("the pool did not fill".into());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    std::thread::sleep(CALM);
    Ok(())
}

fn is_ours(command: &Command) -> bool {
    let program = env!("CARGO_BIN_EXE_blitz");
    command.get_program() == program || command.get_args().any(|word| word == program)
}

/// From before the process is created until it has been waited for. A failure is an error, and never a time.
pub fn timed(command: &mut Command) -> Result<(f64, String)> {
    let began = Instant::now();
    let done = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let time = began.elapsed().as_secs_f64() * 1e3;
    if !done.status.success() {
        return Err(format!(
            "{command:?}: {}: {}{}",
            done.status,
            String::from_utf8_lossy(&done.stdout),
            String::from_utf8_lossy(&done.stderr)
        )
        .into());
    }
    Ok((time, String::from_utf8_lossy(&done.stdout).into()))
}

pub fn output(command: &mut Command) -> Result<String> {
    timed(command).map(|(_, printed)| printed)
}
