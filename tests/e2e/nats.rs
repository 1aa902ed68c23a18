//! A NATS server of the test's own, on loopback, and workers that each have a home of their own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::world::*;

pub struct Nats {
    pub port: u16,
    pub folder: PathBuf,
    program: &'static str,
    options: Vec<String>,
    child: Option<Child>,
}

impl Nats {
    /// The world is then set to use it.
    pub fn start(w: &mut World, options: &[&str]) -> Self {
        Self::start_program(w, "bin/nats-server", options)
    }

    /// `program` is relative to `target/tools`.
    pub fn start_program(w: &mut World, program: &'static str, options: &[&str]) -> Self {
        let options = options.iter().map(|word| word.to_string()).collect();
        let mut nats = Self { port: 0, folder: w.root.join("nats"), program, options, child: None };
        std::fs::create_dir_all(&nats.folder).unwrap();
        nats.resume();
        w.set("NATS_URL", format!("nats://127.0.0.1:{}", nats.port));
        nats
    }

    pub fn resume(&mut self) {
        let port = if self.port == 0 { "-1".into() } else { self.port.to_string() };
        let mut command = Command::new(tool(self.program));
        command
            .args(["-js", "-a", "127.0.0.1", "-p", &port, "-sd", ".", "--ports_file_dir", ".", "-l", "log"])
            .args(&self.options);
        let child = self.child.insert(command.current_dir(&self.folder).spawn().unwrap());
        let file = self.folder.join(format!("{}_{}.ports", self.program.trim_start_matches("bin/"), child.id()));
        let read = || std::fs::read_to_string(&file).ok()?.parse::<Value>().ok();
        eventually("the broker listens", || read().is_some());
        self.port = text(&read().unwrap()["nats"][0]).rsplit(':').next().unwrap().parse().unwrap();
    }

    pub fn stop(&mut self, signal: Signal) {
        if let Some(mut child) = self.child.take() {
            kill(child.id(), signal);
            child.wait().unwrap();
        }
    }

    /// Publishes a message, and gives the answer.
    pub fn request(&self, subject: &str, body: impl AsRef<[u8]>) -> Value {
        let (mut socket, body) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), body.as_ref());
        let head = format!("CONNECT {{\"verbose\":false}}\r\nSUB answer 1\r\nPUB {subject} answer {}\r\n", body.len());
        socket.write_all(&[head.as_bytes(), body, b"\r\n"].concat()).unwrap();
        let mut reader = BufReader::new(socket);
        let line = reader.by_ref().lines().map(Result::unwrap).find(|line| line.starts_with("MSG")).unwrap();
        serde_json::from_reader(reader.take(line.rsplit(' ').next().unwrap().parse().unwrap())).unwrap()
    }

    /// The `messages` or `bytes` of a stream.
    pub fn count(&self, stream: &str, what: &str) -> u64 {
        self.request(&format!("$JS.API.STREAM.INFO.{stream}"), "")["state"][what].as_u64().unwrap_or(0)
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        self.stop(Signal::KILL);
    }
}

pub struct Worker {
    child: Child,
    pub world: World,
}

impl Worker {
    /// Its policy trusts these of the submitter's skills.
    pub fn trusting(submitter: &World, skills: &[&str], options: &str) -> Self {
        let hashes = Vec::from_iter(
            skills.iter().map(|skill| submitter.json(["skills", "show", skill])["content_hash"].clone()),
        );
        Self::start(submitter, &format!("trusted_hashes = {}", Value::from(hashes)), options)
    }

    /// On the submitter's backend and broker. It may not have connected yet.
    pub fn start(submitter: &World, policy: &str, options: &str) -> Self {
        let mut world = World::on(if submitter.is_bare { "bare" } else { submitter.sandbox });
        let is_shared =
            |name: &str| name.starts_with("NATS_") || ["PATH", "RUNSC_PATH", "PIP_INDEX_URL"].contains(&name);
        submitter.env.iter().filter(|(name, _)| is_shared(name)).for_each(|(name, value)| world.set(name, value));
        world.set("TMPDIR", world.work.clone());
        world.policy(&format!("sandbox = '{}'\n{policy}", world.sandbox));
        let log = std::fs::File::create(world.root.join("worker.log")).unwrap();
        Self {
            child: world.blitz(format!("worker {options}")).stdout(Stdio::null()).stderr(log).spawn().unwrap(),
            world,
        }
    }

    pub fn log(&self) -> String {
        self.world.read("../worker.log")
    }

    pub fn await_log(&self, needle: &str) {
        eventually(&format!("the worker says {needle:?}"), || self.log().contains(needle));
    }

    pub fn await_run(&self) {
        eventually("its script runs", || self.world.json("runs list")[0]["status"] == "running");
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.child.id(), signal);
    }

    pub fn wait(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("worker.log:\n{}", Vec::from_iter(self.log().lines().rev().take(30)).join("\n"));
        }
    }
}
