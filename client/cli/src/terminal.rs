//! Printing and asking. Whatever is printed for a person goes through [`visible`] here.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use blitz::{Code, Error, Result, visible};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Writes all of it, unbuffered. If the reader has gone, it exits as a program killed by SIGPIPE would.
pub fn write_to(fd: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::OUT)], None)),
            Err(Errno::PIPE) => std::process::exit(141),
            Err(error) => {
                let _ = writeln!(io::stderr(), "blitz: could not write the output: {error}");
                std::process::exit(super::NOT_RUN.into())
            }
        }
    }
}

pub fn write_out(bytes: &[u8]) {
    write_to(io::stdout().as_fd(), bytes);
}

pub fn write_err(bytes: &[u8]) {
    write_to(io::stderr().as_fd(), bytes);
}

pub fn print_json(value: &impl serde::Serialize) {
    let mut line = serde_json::to_vec(value).unwrap_or_default();
    line.push(b'\n');
    write_out(&line);
}

/// One line on stderr.
pub fn note(text: impl Display) {
    write_err(format!("blitz: {}\n", visible(&text.to_string())).as_bytes());
}

pub fn report(error: &Error) {
    // Only an installer's reason and a list of failed cases have lines of their own.
    let (first, rest) = error
        .message
        .split_once('\n')
        .filter(|_| matches!(error.code, Code::InstallFailed | Code::GateFailed))
        .unwrap_or((&error.message, ""));
    Page::default().line(format_args!("blitz: {first}")).quote(rest).line(format_args!("  {}", error.hint)).print_err();
}

/// Lines of text for a person.
#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn line(&mut self, text: impl Display) -> &mut Self {
        self.0 += visible(&text.to_string()).trim_end();
        self.0.push('\n');
        self
    }

    /// Several lines of somebody else's text, set off so that none can pass for ours.
    pub fn quote(&mut self, text: &str) -> &mut Self {
        text.lines().fold(self, |page, line| page.line(format_args!("  | {}", line.replace('\t', "    "))))
    }

    /// Aligns all columns but the last.
    pub fn table<const N: usize>(&mut self, indent: &str, rows: impl IntoIterator<Item = [String; N]>) -> &mut Self {
        let rows: Vec<[String; N]> = rows.into_iter().map(|row| row.map(|cell| visible(&cell).into_owned())).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
        let widths: [usize; N] = std::array::from_fn(width);
        for row in &rows {
            let cells: Vec<String> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            self.line(format_args!("{indent}{}", cells.join("  ")));
        }
        self
    }

    pub fn pairs(&mut self, indent: &str, pairs: &[(String, String)]) -> &mut Self {
        self.table(indent, pairs.iter().map(|(label, value)| [label.clone(), value.clone()]))
    }

    pub fn write(&self, to: BorrowedFd<'_>) {
        write_to(to, self.0.as_bytes());
    }

    pub fn print(&self) {
        write_out(self.0.as_bytes());
    }

    pub fn print_err(&self) {
        write_err(self.0.as_bytes());
    }
}

/// Writes a patch for a person: escaped, and in colour on a terminal.
pub fn show_patch(patch: impl Read, to: BorrowedFd<'_>) -> io::Result<()> {
    let coloured = to.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let (mut page, mut in_header) = (String::new(), false);
    for line in BufReader::new(patch).split(b'\n') {
        let line = blitz::OsText(std::os::unix::ffi::OsStringExt::from_vec(line?)).to_string().replace('\t', "    ");
        in_header = line.starts_with("diff ") || (in_header && !line.starts_with("@@"));
        let style = match line.chars().next() {
            _ if in_header && line.starts_with("index ") => continue,
            _ if !coloured => None,
            _ if in_header => Some(1),
            Some('+') => Some(32),
            Some('-') => Some(31),
            Some('@') => Some(36),
            _ => None,
        };
        let line = visible(&line);
        page += &style.map_or_else(|| format!("{line}\n"), |style| format!("\x1b[{style}m{line}\x1b[0m\n"));
        if page.len() > 64 << 10 {
            write_to(to, std::mem::take(&mut page).as_bytes());
        }
    }
    write_to(to, page.as_bytes());
    Ok(())
}

/// The person at the terminal, who can be asked even while stdin is a pipe.
pub struct Person(File);

impl Person {
    pub fn present() -> Option<Self> {
        if !io::stderr().is_terminal() {
            return None;
        }
        let stdin = io::stdin();
        let keyboard = if stdin.is_terminal() {
            stdin.as_fd().try_clone_to_owned().map(File::from)
        } else {
            File::open("/dev/tty")
        }
        .ok()?;
        let in_background =
            rustix::termios::tcgetpgrp(&keyboard).is_ok_and(|group| group != rustix::process::getpgrp());
        (!in_background).then_some(Self(keyboard))
    }

    pub fn required(action: &str) -> Result<Self> {
        Self::present().ok_or_else(|| {
            Code::NeedsApproval
                .error(format!("there is no terminal on which to ask whether to {action}"), "Pass --yes.")
        })
    }

    /// The answer in lower case. It is empty if input has ended.
    pub fn ask(&self, question: impl Display) -> String {
        self.ask_exactly(question).to_lowercase()
    }

    /// What is typed is not shown.
    pub fn ask_secretly(&self, question: impl Display) -> String {
        use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
        let usual = tcgetattr(&self.0).ok();
        let mut quiet = usual.clone();
        quiet
            .iter_mut()
            .for_each(|modes| modes.local_modes = (modes.local_modes - LocalModes::ECHO) | LocalModes::ECHONL);
        quiet.iter().for_each(|modes| _ = tcsetattr(&self.0, OptionalActions::Now, modes));
        let answer = self.ask_exactly(question);
        usual.iter().for_each(|modes| _ = tcsetattr(&self.0, OptionalActions::Now, modes));
        answer
    }

    fn ask_exactly(&self, question: impl Display) -> String {
        write_err(format!("{} ", visible(&question.to_string())).as_bytes());
        let (mut line, mut byte) = (Vec::new(), [0]);
        while matches!((&self.0).read(&mut byte), Ok(1)) && byte != *b"\n" {
            line.push(byte[0]);
        }
        String::from_utf8_lossy(&line).trim().into()
    }

    pub fn confirms(&self, question: impl Display) -> bool {
        matches!(&*self.ask(format_args!("{question} [y/N]")), "y" | "yes")
    }
}

/// The start of a description, for one cell of a table.
pub fn brief(text: &str) -> String {
    text.split_whitespace().flat_map(|word| [" ", word]).skip(1).flat_map(str::chars).take(60).collect()
}

/// "1 change", "2 changes".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
