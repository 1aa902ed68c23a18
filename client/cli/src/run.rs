//! `blitz run` and `blitz exec`.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use blitz::frame::Buffer;
use blitz::{Approval, Canceller, Context, Event, Input, Result, RunRequest, RunResult, Status};
use nix::sys::signal::{SigSet, Signal};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, Mode, fstat};
use rustix::io::Errno;

use super::arguments::{JobOptions, RunOptions};
use super::terminal::{Page, Person, counted, note, print_json, report, write_err, write_out};
use super::{NOT_RUN, Shell, changes, skills};

/// Whether a script may be running, so that a signal should wait for its end.
static RUNNING: AtomicBool = AtomicBool::new(false);
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// All of a request that a fleet's job can have too.
pub fn job(options: JobOptions) -> RunRequest {
    let JobOptions { release, sandbox, with, with_npm, allow_host: allow_hosts, timeout, memory, input, read_only } =
        options;
    let timeout_seconds =
        timeout.map(|seconds| if seconds.is_nan() { 0.0 } else { seconds.clamp(0.0, u32::MAX.into()) });
    RunRequest {
        release,
        sandbox,
        with,
        with_npm,
        allow_hosts,
        timeout_seconds,
        memory,
        input,
        read_only,
        ..RunRequest::default()
    }
}

pub fn request(shell: &Shell, options: RunOptions) -> RunRequest {
    let umask = rustix::process::umask(Mode::empty());
    rustix::process::umask(umask);
    let streams = !shell.json && !options.detach;
    let place = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
    let Context { workspace, cwd, env } = shell.context.clone();
    RunRequest {
        workspace,
        cwd,
        env,
        read: options.read.into_iter().map(Into::into).collect(),
        keep: options.keep,
        from: options.from,
        yes: options.yes,
        wait: options.wait,
        detach: options.detach,
        capture: shell.json,
        merge_output: streams && fstat(io::stdout()).map(place) == fstat(io::stderr()).map(place),
        line_buffered: options.detach || (streams && io::stdout().is_terminal()),
        umask: Some(umask.as_raw_mode()),
        ..job(options.job)
    }
}

pub fn run(shell: &Shell, mut request: RunRequest) -> Result<u8> {
    if request.detach {
        return detach(shell, &request);
    }
    let person = Person::present();
    let asked = person.as_ref().filter(|_| !request.wait);
    request.wait |= asked.is_some();
    let mut stream = shell.client.stream(&request)?;
    cancel_on_signal(stream.canceller()?);
    let mut notes_shown = 0;
    let result = loop {
        match stream.next_event()? {
            Event::Stdout(bytes) => write_out(bytes),
            Event::Stderr(bytes) => write_err(bytes),
            Event::Progress(line) if io::stderr().is_terminal() => note(format_args!("  {line}")),
            Event::Progress(_) => {}
            Event::Note(_) if shell.json => {}
            Event::Note(text) => {
                notes_shown += 1;
                note(text);
            }
            Event::Approval(approval) => match asked {
                Some(person) => ask(shell, person, &request, &approval)?,
                None => note(format_args!("waiting for `blitz approvals approve {}`", approval.id)),
            },
            Event::Started(_) => {
                RUNNING.store(true, Ordering::SeqCst);
                if request.input.is_none() {
                    forward_stdin(stream.input()?);
                }
            }
            Event::Result(result) => break result,
        }
    };
    drop(stream);
    RUNNING.store(false, Ordering::SeqCst);
    let status = match SIGNAL.load(Ordering::SeqCst) {
        signal if signal != 0 && result.status == Status::Cancelled => 128 + signal as u8,
        _ => result.exit_code.map_or(NOT_RUN, |code| code as u8),
    };
    if shell.json {
        print_json(&result);
        return Ok(status);
    }
    conclude(shell, person.as_ref(), &result, notes_shown).map(|()| status)
}

/// What follows the script's own output.
pub fn conclude(shell: &Shell, person: Option<&Person>, result: &RunResult, notes_shown: usize) -> Result<()> {
    result.notes.iter().skip(notes_shown).for_each(note);
    result.error.iter().for_each(report);
    if let Some(folder) = &result.output_dir {
        note(format_args!("{} in {folder}", counted(result.output_files.len(), "output file")));
    }
    changes::after_run(shell, person, result)
}

fn detach(shell: &Shell, request: &RunRequest) -> Result<u8> {
    let result = shell.client.run(request)?;
    let status = if result.error.is_some() { NOT_RUN } else { 0 };
    shell.print(result, |result| {
        result.notes.iter().for_each(note);
        result
            .approval
            .iter()
            .for_each(|approval| note(format_args!("waiting for `blitz approvals approve {}`", approval.id)));
        result.error.as_ref().map_or_else(|| Page::default().line(&result.run_id).print(), report);
    })?;
    Ok(status)
}

pub fn describe(page: &mut Page, approval: &Approval) {
    approval.questions.iter().for_each(|question| _ = page.line(format_args!("* {}", question.text)));
    page.pairs("    ", &approval.details);
}

fn ask(shell: &Shell, person: &Person, request: &RunRequest, approval: &Approval) -> Result<()> {
    let mut page = Page::default();
    describe(&mut page, approval);
    page.print_err();
    let yes = match approval.unreviewed(request.skill.as_ref()) {
        None => person.confirms("Run it?"),
        Some(skill) => loop {
            match &*person.ask("Run it? [y]es once, [N]o, [v]iew the scripts, [t]rust this content from now on:") {
                "v" | "view" => {
                    skills::show_review(&shell.client.review_skill(&skills::about(shell, Some(skill.clone())))?)
                }
                "t" | "trust" => {
                    let shown = approval.detail("content").into_iter().map(String::from).collect();
                    break skills::trust(shell, skill.clone(), Some(shown)).map(|_| true)?;
                }
                answer => break matches!(answer, "y" | "yes"),
            }
        },
    };
    match shell.client.answer(&approval.id, yes) {
        // It was answered from elsewhere meanwhile, and the run has gone by that.
        Err(error) if error.code == blitz::Code::NotFound => Ok(()),
        answered => answered.map(drop),
    }
}

/// The run is cancelled first, so that nothing of it is left when this process ends.
fn cancel_on_signal(canceller: Canceller) {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    // A read from the terminal in the background then fails, and does not stop this process.
    let _ = (signals | Signal::SIGTTIN).thread_block();
    std::thread::spawn(move || {
        let Ok(signal) = signals.wait() else { return };
        SIGNAL.store(signal as i32, Ordering::SeqCst);
        canceller.cancel();
        if RUNNING.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_secs(3));
        }
        std::process::exit(128 + signal as i32);
    });
}

/// Stops reading when the run is over, so that a later question gets the keyboard.
fn forward_stdin(mut input: Input) {
    let is_null = |stat: rustix::fs::Stat| {
        FileType::from_raw_mode(stat.st_mode).is_char_device() && stat.st_rdev == rustix::fs::makedev(1, 3)
    };
    if fstat(io::stdin()).map_or(true, is_null) {
        return;
    }
    std::thread::spawn(move || {
        let (stdin, mut buffer) = (io::stdin(), Buffer::default());
        let buffer = buffer.first(256 << 10);
        loop {
            let mut watched = [PollFd::new(&input, PollFlags::RDHUP), PollFd::new(&stdin, PollFlags::IN)];
            if rustix::io::retry_on_intr(|| poll(&mut watched, None)).is_err() || !watched[0].revents().is_empty() {
                return;
            }
            match rustix::io::read(&stdin, &mut buffer[..]) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(count) if count > 0 && input.write_all(&buffer[..count]).is_ok() => {}
                _ => return,
            }
        }
    });
}
