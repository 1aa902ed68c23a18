//! The tests' own servers, on loopback.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::world::*;

/// Serves the files in `folder`, and records each request. See `fixtures/server.py` for its options.
pub struct Server {
    pub port: u16,
    pub folder: PathBuf,
    scheme: &'static str,
    child: Child,
}

impl Server {
    pub fn start(world: &World, name: &str, options: &[&str]) -> Self {
        Self::start_program(world, name, "server.py", options)
    }

    pub fn start_proxy(world: &World) -> Self {
        Self::start_program(world, "proxy", "proxy.py", &[])
    }

    /// A package index and an npm registry in one, which the world's installers are set to use. It also gets uv.
    pub fn start_index(world: &mut World) -> Self {
        let server = Self::start(world, "index", &[]);
        world.prepend_path(&tool("bin"));
        ["PIP_INDEX_URL", "NPM_CONFIG_REGISTRY"].into_iter().for_each(|name| world.set(name, server.url()));
        server
    }

    pub fn url(&self) -> String {
        format!("{}://localhost:{}", self.scheme, self.port)
    }

    /// See `fixtures/publish.py`.
    pub fn publish(&self, package: Value) {
        let mut command = std::process::Command::new("/usr/bin/python3");
        command.arg(repository().join("tests/fixtures/publish.py")).args([self.url(), package.to_string()]);
        succeeded(command.current_dir(&self.folder).output().unwrap());
    }

    fn start_program(world: &World, name: &str, program: &str, options: &[&str]) -> Self {
        let folder = world.root.join(name);
        fs::create_dir_all(&folder).unwrap();
        let mut command = world.unconfined("/usr/bin/python3");
        command.arg(repository().join("tests/fixtures").join(program)).args(options).current_dir(&folder);
        let scheme = if options.contains(&"--tls") { "https" } else { "http" };
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { port: next_line(&mut child).parse().unwrap(), folder, scheme, child }
    }

    pub fn start_tls(world: &mut World, name: &str, options: &[&str]) -> Self {
        Self::start_tls_program(world, name, "server.py", options)
    }

    /// With a certificate for `localhost` and `*.example.test`, from an authority that the world then trusts.
    pub fn start_tls_program(world: &mut World, name: &str, program: &str, options: &[&str]) -> Self {
        let key = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        world.host_sh(&format!(
            "cd ..; test -e ca.crt || {{ {key} -subj /CN=ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt
             {key} -subj /CN=localhost -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
               -addext subjectAltName=DNS:localhost,DNS:*.example.test,IP:127.0.0.1 -addext basicConstraints=CA:FALSE; }}"
        ));
        world.set("SSL_CERT_FILE", world.root.join("ca.crt"));
        Self::start_program(world, name, program, &[options, &["--tls", "../tls"]].concat())
    }

    /// While it is paused, connections are made and get no answer.
    pub fn pause(&self, paused: bool) {
        kill(self.child.id(), if paused { rustix::process::Signal::STOP } else { rustix::process::Signal::CONT });
    }

    /// The path and headers of each request so far.
    pub fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.with_extension("log")).unwrap_or_default();
        log.lines().map(|line| line.parse().unwrap()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
