//! Logging: to stderr or, under systemd, to the journal.

use std::io::{self, Write};
use std::os::unix::net::UnixDatagram;

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// systemd sets it for a unit whose output goes to the journal.
pub const JOURNAL_VARIABLE: &str = "JOURNAL_STREAM";
/// The value that the service gives its users' daemons, whose stderr is not the journal.
pub const ALWAYS: &str = "always";
const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

pub fn start() {
    let level = std::env::var("BLITZ_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let format = tracing_subscriber::fmt().with_max_level(level).with_target(false).log_internal_errors(false);
    match UnixDatagram::unbound().ok().filter(|_| is_for_journal()) {
        Some(socket) => format.without_time().with_level(false).with_writer(Journal(socket)).init(),
        None => format.with_writer(io::stderr).init(),
    }
}

/// A shell may have inherited the variable from the unit that started its terminal.
pub fn is_for_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    std::env::var(JOURNAL_VARIABLE).is_ok_and(|named| named == ALWAYS || Ok(named) == stream)
}

/// Each entry is a datagram, so the journal knows which user it is from, and no text can pass for another entry.
struct Journal(UnixDatagram);

struct Entry<'a> {
    socket: &'a UnixDatagram,
    priority: u8,
}

impl<'a> MakeWriter<'a> for Journal {
    type Writer = Entry<'a>;

    fn make_writer(&'a self) -> Entry<'a> {
        Entry { socket: &self.0, priority: 6 }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Entry<'a> {
        let priority = match *event.level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        Entry { socket: &self.0, priority }
    }
}

impl Write for Entry<'_> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let (head, message) =
            (format!("PRIORITY={}\nSYSLOG_IDENTIFIER=blitzd\nMESSAGE\n", self.priority), line.trim_ascii());
        let entry = [head.as_bytes(), &(message.len() as u64).to_le_bytes(), message, b"\n"].concat();
        self.socket.send_to(&entry, JOURNAL_SOCKET).map(|_| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
