//! Random sequences of runs, host edits, applies, undos and restarts, with crashes, failing system calls and full
//! disks. After every step, the workspace and each run's state must be what [`super::model`] gives.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use blitz::{ApplyRequest, ChangesState, Code, RunRequest, UndoRequest};
use rustix::fs::FallocateFlags;

use super::model::{FILE, Random, Tree, generate_script, has_type, list_changed_paths, merge_changes};
use super::recovery::list_temporary_files;
use crate::world::*;

const TEST_NAME: &str = "changes::sequences::random_sequences_with_faults_lose_nothing";
/// The first seed of a batch and the directory with its two filesystems. It is set for the child process.
const BATCH_VARIABLE: &str = "BLITZ_MODEL_BATCH";
const BATCH_SIZE: u64 = 10;
const FILESYSTEM_BYTES: u64 = 256 << 20;
const FREE_BYTES: u64 = 24 << 20;

/// `BLITZ_MODEL_SEEDS=FIRST..END` runs other seeds. Each batch runs in a child process with two small filesystems.
#[test]
fn random_sequences_with_faults_lose_nothing() {
    if let Ok(batch) = std::env::var(BATCH_VARIABLE) {
        let (first_seed, directory) = batch.split_once(' ').unwrap();
        return run_batch(first_seed.parse().unwrap(), directory.as_ref());
    }
    let seeds = std::env::var("BLITZ_MODEL_SEEDS").unwrap_or("0..40".into());
    let (first_seed, end_seed) = seeds.split_once("..").unwrap();
    let mut totals = [0; 4];
    for seed in (first_seed.parse::<u64>().unwrap()..end_seed.parse().unwrap()).step_by(BATCH_SIZE as usize) {
        let directory = tempfile::tempdir().unwrap();
        let mut child = Command::new("bwrap");
        child.args(["--die-with-parent", "--dev-bind", "/", "/"]);
        for name in ["work", "home"] {
            child.args(["--size", &FILESYSTEM_BYTES.to_string(), "--tmpfs"]).arg(directory.path().join(name));
        }
        child.arg(std::env::current_exe().unwrap()).args(["--exact", TEST_NAME]);
        succeeded(child.env(BATCH_VARIABLE, format!("{seed} {}", directory.path().display())).output().unwrap());
        let counts: [usize; 4] = serde_json::from_slice(&fs::read(directory.path().join("counts")).unwrap()).unwrap();
        totals = std::array::from_fn(|index| totals[index] + counts[index]);
    }
    println!("seeds {seeds}: [commits, conflicts, crashes, I/O errors] = {totals:?}");
    assert!(totals.iter().all(|count| *count > 0), "an outcome never occurred: {totals:?}");
}

fn run_batch(first_seed: u64, directory: &Path) {
    // gVisor boots slowly, and applying does not depend on the backend, so it has one batch in twenty.
    let (backend, view) = match first_seed / BATCH_SIZE {
        batch if batch % 20 == 3 => ("gvisor", "auto"),
        batch => [("landlock", "auto"), ("bubblewrap", "auto"), ("landlock", "copy")][batch as usize % 3],
    };
    let mut world = World::on(backend);
    world.home = directory.join("home/blitz");
    world.set("BLITZ_HOME", world.home.clone());
    world.settings(&format!("[daemon]\nview = \"{view}\"\npool_memory = \"1K\"\ncgroups = false"));
    world.start_daemon(&[]);
    world.ok("exec -- true");
    let ballast_files = ["work", "home"].map(|name| File::create(directory.join(name).join("ballast")).unwrap());
    let mut counts = [0; 4];
    for seed in first_seed..first_seed + BATCH_SIZE {
        println!("seed {seed}");
        world.work = directory.join(format!("work/{seed}"));
        fs::create_dir(&world.work).unwrap();
        let (world, counts, ballast_files) = (&mut world, &mut counts, &ballast_files);
        Sequence { world, counts, ballast_files, random: Random(seed), workspace: Tree::new(), runs: Vec::new() }.run();
    }
    fs::write(directory.join("counts"), format!("{counts:?}")).unwrap();
}

/// Grows or shrinks `ballast_file` until its filesystem has `free_bytes` left.
fn set_free_bytes(ballast_file: &File, free_bytes: u64) {
    let filesystem = rustix::fs::fstatvfs(ballast_file).unwrap();
    let available = ballast_file.metadata().unwrap().len() + filesystem.f_bavail * filesystem.f_frsize;
    let (old_length, length) = (ballast_file.metadata().unwrap().len(), available.saturating_sub(free_bytes));
    match length.checked_sub(old_length).filter(|growth| *growth > 0) {
        // The daemon may have taken some of the space since.
        Some(growth) => _ = rustix::fs::fallocate(ballast_file, FallocateFlags::empty(), old_length, growth),
        None => ballast_file.set_len(length).unwrap(),
    }
}

#[derive(Clone)]
struct HeldRun {
    id: String,
    before: Tree,
    after: Tree,
    is_applied: bool,
}

enum Fault {
    None,
    FullDisk(usize),
    Tracer(Child),
}

struct Sequence<'a> {
    world: &'a mut World,
    /// Commits, conflicts, crashes and I/O errors.
    counts: &'a mut [usize; 4],
    ballast_files: &'a [File; 2],
    random: Random,
    workspace: Tree,
    runs: Vec<HeldRun>,
}

impl Sequence<'_> {
    fn run(mut self) {
        self.edit_on_host(10);
        for _ in 0..8 {
            let index = self.random.next_below(self.runs.len().max(1));
            match self.random.next_below(12) {
                _ if self.runs.is_empty() => self.run_script(),
                0 | 1 => self.run_script(),
                2 => self.edit_on_host(1),
                3 => self.restart_daemon(),
                _ => self.toggle_run(index, true),
            }
        }
        // Whatever was acknowledged is still there after a restart, and can still be applied or undone.
        self.restart_daemon();
        for index in (0..self.runs.len()).rev() {
            self.toggle_run(index, false);
            self.world.client().discard(&self.runs[index].id).unwrap();
        }
        self.assert_workspace();
        fs::remove_dir_all(&self.world.work).unwrap();
    }

    fn assert_workspace(&self) {
        let actual = tree(&self.world.work);
        let differences = list_changed_paths(&actual, &self.workspace);
        assert!(differences.is_empty(), "the workspace differs from the model at {differences:?}");
    }

    fn edit_on_host(&mut self, operation_count: usize) {
        let script = generate_script(&mut self.random, &mut self.workspace, operation_count);
        println!("host: {script}");
        self.world.host_sh(&script);
        self.assert_workspace();
    }

    fn restart_daemon(&mut self) {
        if self.random.next_below(2) == 0 {
            self.world.kill_daemon();
        }
        println!("restart");
        self.world.start_daemon(&[]);
        self.assert_workspace();
    }

    fn run_script(&mut self) {
        let base = self.random.choose(&self.runs).filter(|run| !run.is_applied);
        let base = base.and_then(|run| Some((merge_changes(&self.workspace, &run.before, &run.after, false)?, run)));
        let (mut after, from) = base.map_or((self.workspace.clone(), None), |(merged, run)| (merged, Some(run.id)));
        let operation_count = 1 + self.random.next_below(8);
        let script = generate_script(&mut self.random, &mut after, operation_count);
        println!("run from {from:?}: {script}");
        let request = RunRequest {
            command: vec!["sh".into(), "-c".into(), script.into()],
            workspace: Some((&self.world.work).into()),
            sandbox: Some(self.world.sandbox.into()),
            from,
            ..RunRequest::default()
        };
        let fault = if self.random.next_below(8) == 0 { self.fill_disk() } else { Fault::None };
        let result = self.world.client().run(&request).unwrap();
        let had_fault = self.clear_fault(fault);
        self.assert_workspace();
        assert!(had_fault || result.succeeded(), "{result:?}");
        if result.succeeded() {
            assert_eq!(result.changes_state, (after != self.workspace).then_some(ChangesState::Held), "{result:?}");
            let run = HeldRun { id: result.run_id, before: self.workspace.clone(), after, is_applied: false };
            self.runs.extend(result.changes_state.map(|_| run));
        }
    }

    fn fill_disk(&mut self) -> Fault {
        let (index, free_pages) = (self.random.next_below(2), self.random.next_below(40));
        let free_pages = if index == 0 { free_pages / 4 } else { free_pages };
        println!("filesystem {index} has {free_pages} free pages");
        set_free_bytes(&self.ballast_files[index], free_pages as u64 * 4096);
        Fault::FullDisk(index)
    }

    /// The strace options that kill the daemon at one of its system calls, or make one or all later ones fail.
    fn choose_injection(&mut self, action: &str) -> [String; 2] {
        let calls =
            [("renameat2", 8), ("renameat2", 3), ("unlinkat", 3), ("mkdirat", 2), ("fsync", 10), ("pwrite64", 24)];
        let (call, bound) = self.random.choose(&calls).unwrap();
        let (number, suffix) = (1 + self.random.next_below(bound), self.random.choose(&["", "+"]).unwrap());
        println!("inject {action} at {call} {number}{suffix}");
        [format!("-etrace={call}"), format!("-einject={call}:{action}:when={number}{suffix}")]
    }

    fn inject_fault(&mut self) -> Fault {
        let action = match self.random.next_below(8) {
            0 | 1 => return Fault::None,
            2 | 3 => return self.fill_disk(),
            4 => "error=ENOSPC",
            _ => "signal=KILL",
        };
        let mut tracer = self.world.unconfined("strace");
        tracer
            .args(["-fo", "/dev/null", "-p", &self.world.daemon_pid().to_string()])
            .args(self.choose_injection(action));
        let mut tracer = tracer.stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(tracer.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        Fault::Tracer(tracer)
    }

    fn clear_fault(&mut self, fault: Fault) -> bool {
        match fault {
            Fault::None => return false,
            Fault::FullDisk(index) => set_free_bytes(&self.ballast_files[index], FREE_BYTES),
            // On SIGTERM, strace can hang in detaching from a process that is dying.
            Fault::Tracer(mut tracer) => {
                tracer.kill().and_then(|()| tracer.wait()).unwrap();
            }
        }
        true
    }

    /// Applies the run or, if it is applied, undoes it.
    fn toggle_run(&mut self, index: usize, may_fail: bool) {
        let HeldRun { id, before, after, is_applied } = self.runs[index].clone();
        let (from, to) = if is_applied { (&after, &before) } else { (&before, &after) };
        let expected = merge_changes(&self.workspace, from, to, is_applied);
        let fault = if may_fail && expected.is_some() { self.inject_fault() } else { Fault::None };
        let (client, undo_request) = (self.world.client(), UndoRequest { run: Some(id.clone()), cwd: None });
        let outcome = if is_applied { client.undo(&undo_request) } else { client.apply(&id, &ApplyRequest::default()) };
        let (had_fault, outcome) = (self.clear_fault(fault), outcome.map(|applied| applied.notes));
        println!("{} {id}: {outcome:?}", if is_applied { "undo" } else { "apply" });
        let Some(expected) = expected else {
            assert_eq!(outcome.unwrap_err().code, Code::Conflict);
            self.counts[1] += 1;
            return self.assert_workspace();
        };
        assert!(had_fault || outcome.is_ok());
        let has_crashed = !client.status().is_ok_and(|status| status.is_some());
        let edited_path = if has_crashed { self.recover_from_crash(from, to) } else { None };
        // This repeats a rollback that failed.
        let _ = client.preview_undo(&undo_request);
        let is_now_applied = client.run_record(&id).unwrap().result.changes_state == Some(ChangesState::Applied);
        let is_committed = is_now_applied != is_applied;
        assert!(is_committed == outcome.is_ok() || (is_committed && has_crashed), "committed: {is_committed}");
        self.counts[if has_crashed {
            2
        } else if is_committed {
            0
        } else {
            3
        }] += 1;
        if is_committed {
            (self.workspace, self.runs[index].is_applied) = (expected, is_now_applied);
        }
        // A temporary file may remain only if it is reported: the original of an edited file, or a failed removal.
        if edited_path.is_some()
            || outcome.is_ok_and(|notes| notes.iter().any(|note| note.contains("could not finish")))
        {
            self.remove_temporary_files();
        }
        self.workspace.extend(edited_path.map(|path| (path, (FILE | 0o640, "edited".into()))));
        self.assert_workspace();
    }

    fn remove_temporary_files(&self) {
        for path in list_temporary_files(&self.world.work) {
            fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)).unwrap();
        }
    }

    /// Acts as a user might before the next command, and restarts the daemon. Returns the path that was edited.
    fn recover_from_crash(&mut self, from: &Tree, to: &Tree) -> Option<PathBuf> {
        self.world.stop();
        if self.random.next_below(2) == 0 {
            println!("remove temporary files");
            self.remove_temporary_files();
        }
        let paths = list_changed_paths(from, to).into_iter();
        let paths =
            Vec::from_iter(paths.filter(|path| has_type(from, path, FILE) && has_type(to, path, FILE)).cloned());
        let edited_path = self.random.choose(&paths).filter(|_| self.random.next_below(3) == 0);
        edited_path.iter().for_each(|path| chmod(self.world.write(path, "edited"), 0o640));
        println!("edit {edited_path:?}");
        if self.random.next_below(3) == 0 {
            let mut tracer = self.world.unconfined("strace");
            tracer.args(["-fo", "/dev/null"]).args(self.choose_injection("signal=KILL")).arg(built("blitzd"));
            let mut tracer = tracer.stderr(Stdio::null()).spawn().unwrap();
            eventually("the daemon is killed or stopped", || {
                let _ = self.world.client().stop();
                tracer.try_wait().unwrap().is_some()
            });
        }
        self.world.start_daemon(&[]);
        edited_path
    }
}
