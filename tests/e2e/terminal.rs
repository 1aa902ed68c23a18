//! Questions, on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::world::*;

/// A shell command with a controlling terminal of its own.
pub struct Terminal {
    keyboard: File,
    child: Child,
    unread: Vec<u8>,
}

impl Terminal {
    pub fn start(w: &World, command: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = openpt(flags).unwrap();
        unlockpt(&keyboard).unwrap();
        let line = || ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let mut shell = w.unconfined("setsid");
        shell.args(["--ctty", "--wait", "bash", "-c", command]).stdin(line()).stdout(line()).stderr(line());
        Self { child: shell.spawn().unwrap(), keyboard: keyboard.into(), unread: Vec::new() }
    }

    pub fn blitz(w: &World, arguments: &str) -> Self {
        Self::start(w, &format!("{} {arguments}", built("blitz").display()))
    }

    fn more(&mut self) -> bool {
        let ready = poll(&mut [PollFd::new(&self.keyboard, PollFlags::IN)], Some(&Timespec { tv_sec: 90, tv_nsec: 0 }));
        assert_eq!(ready, Ok(1), "it hangs after:\n{}", lossy(&self.unread));
        let mut buffer = [0; 4096];
        let count = self.keyboard.read(&mut buffer).unwrap_or(0);
        self.unread.extend(&buffer[..count]);
        count > 0
    }

    /// Waits for a question, types, and gives what was shown up to it.
    #[track_caller]
    pub fn answer(&mut self, question: &str, keys: &str) -> String {
        while !lossy(&self.unread).contains(question) {
            assert!(self.more(), "{question:?} was not asked:\n{}", lossy(&self.unread));
        }
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        lossy(&std::mem::take(&mut self.unread))
    }

    pub fn finish(mut self) -> String {
        while self.more() {}
        self.child.wait().unwrap();
        lossy(&self.unread)
    }
}

#[test]
fn an_unreviewed_script_asks_and_can_be_viewed_run_once_or_trusted() {
    let w = World::new();
    w.skill("new", "", &[("scripts/a.py", "print('it', 'ran')")]);
    let asked = |keys: &[&str]| {
        let mut terminal = Terminal::blitz(&w, "run new --sandbox os");
        keys.iter().map(|keys| terminal.answer("Run it?", keys)).collect::<String>() + &terminal.finish()
    };
    assert_lacks(&asked(&["\n"]), "it ran");
    let shown = asked(&["v\n", "y\n"]);
    assert_has(&shown, "print('it', 'ran')");
    assert_has(&shown, "it ran");
    assert_has(&asked(&["t\n"]), "it ran");
    assert_has(&asked(&[]), "it ran");
}

#[test]
fn the_question_leaves_piped_input_to_the_script() {
    let w = World::new();
    w.skill("new", "", &[("scripts/a.sh", "tr a-z A-Z")]);
    let mut terminal = Terminal::start(&w, &format!("echo piped | {} run new --sandbox os", built("blitz").display()));
    terminal.answer("Run it?", "y\n");
    assert_has(&terminal.finish(), "PIPED");
}

#[test]
fn changes_are_shown_in_colour_and_asked_about_every_time() {
    let w = World::new();
    for (keys, state) in [("\n", "held"), ("d\n", "discarded"), ("y\n", "applied")] {
        let mut terminal = Terminal::blitz(&w, "exec --sandbox os --yes -- sh -c 'echo new > file'");
        assert_has(&terminal.answer("Apply 1 change?", keys), "\x1b[32m+new");
        terminal.finish();
        expect!(w.json("runs list"), "0/changes_state": state);
        assert_eq!(w.has("file"), state == "applied");
    }
}

#[test]
fn control_and_bidirectional_characters_print_as_escapes() {
    let w = World::new();
    let front_matter = "scripts:\n- {name: \"x\\e[2K\\u202e\", description: \"\\e[1A\", relative_path: scripts/a.sh, environment_variables: {A: \"\\r\"}}";
    w.skill("sly", front_matter, &[("scripts/a.sh", "# \x1b[2K\u{202e}\nprintf '\\033[1A' > \"$1\"")]);
    let mut terminal = Terminal::blitz(&w, "run sly --sandbox os -- $'n\\e[2K\\u202eame'");
    let shown =
        terminal.answer("Run it?", "v\n") + &terminal.answer("Run it?", "y\n") + &terminal.answer("Apply", "\n");
    let shown = shown + &terminal.finish() + &w.ok("skills show sly") + &w.ok("runs list") + &w.ok("audit");
    assert_has(&shown, "n\\u{1b}[2K\\u{202e}ame");
    ["\x1b[2K", "\x1b[1A", "\u{202e}"].iter().for_each(|raw| assert_lacks(&shown, raw));
}

#[test]
fn ctrl_c_ends_the_script() {
    let w = World::new();
    let mut terminal = Terminal::blitz(&w, "exec --sandbox os -- sh -c 'echo be$0; sleep 600' gun");
    terminal.answer("begun", "\x03");
    terminal.finish();
    expect!(w.json("runs list"), "0/status": "cancelled");
}

#[test]
fn trusting_a_skill_or_a_project_asks_first() {
    let w = World::new();
    w.skill_at("skills/own", "", &[("scripts/a.py", "print(1)")]);
    w.refused("skills trust own", "NEEDS_APPROVAL", "--yes");
    w.refused("trust", "NEEDS_APPROVAL", "--yes");
    for (command, keys, trusted) in
        [("skills trust own", "n\n", false), ("trust", "n\n", false), ("skills review own", "y\n", true)]
    {
        let mut terminal = Terminal::blitz(&w, command);
        assert_has(&terminal.answer("[y/N]", keys), "scripts/a.py");
        terminal.finish();
        expect!(w.json("skills show own"), "trusted": trusted);
    }
}
