//! Streams a command's output, and cancels it from another thread: `cargo run -p blitz --example blocking`.

use std::io::Write;

use blitz::{Client, Context, Event, RunRequest};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let command = ["sh", "-c", "read name; echo hello $name; sleep 60"].map(Into::into).into();
    let mut stream =
        Client::from_env()?.stream(&RunRequest { command, ..RunRequest::in_context(Context::current()) })?;
    loop {
        match stream.next_event()? {
            Event::Started(_) => stream.input()?.write_all(b"world\n")?,
            Event::Stdout(bytes) => {
                std::io::stdout().write_all(bytes)?;
                let canceller = stream.canceller()?;
                std::thread::spawn(move || canceller.cancel());
            }
            Event::Result(result) => {
                println!("{:?}", result.status);
                return Ok(());
            }
            _ => {}
        }
    }
}
