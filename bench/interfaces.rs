//! The same warm run through each interface.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use blitz::{AsyncClient, Context, Home, RunRequest};
use serde_json::{Value, json};

use crate::Result;
use crate::report::{Target, compare, limit};
use crate::rig::{Rig, output};

const PRINT: &str = "import sys\nprint('hello' * int(sys.argv[1]))\n";

/// The least that an MCP host can be, so that the time is the server's.
struct Host(Child, BufReader<ChildStdout>);

impl Host {
    fn start(rig: &Rig, workspace: &Path) -> Result<Self> {
        let mut child = rig.blitz(workspace, &["mcp"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().ok_or("no stdout")?);
        let mut host = Self(child, answers);
        let client = json!({"name": "bench", "version": "1"});
        host.ask("initialize", json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}))?;
        host.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).map(|()| host)
    }

    fn send(&mut self, message: Value) -> Result {
        Ok(self.0.stdin.as_ref().ok_or("no stdin")?.write_all(format!("{message}\n").as_bytes())?)
    }

    fn ask(&mut self, method: &str, params: Value) -> Result<String> {
        self.send(json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))?;
        let mut line = String::new();
        self.1.read_line(&mut line)?;
        Ok(line)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn over_http(rig: &Rig, request: &RunRequest) -> Result<String> {
    let (mut socket, body) = (UnixStream::connect(Home(rig.path("home")).socket())?, serde_json::to_string(request)?);
    let head = format!("POST /v1/runs HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {}", body.len());
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer)?;
    Ok(answer)
}

pub fn measure(rig: &Rig) -> Result {
    let (workspace, backend) = (rig.workspace("workspace", 20)?, &rig.backends[0]);
    rig.write("home/config.toml", format!("[skills.policy]\nsandbox = '{backend}'"))?;
    rig.skill("print", "print.py", PRINT)?;
    let (host, runtime) = (
        RefCell::new(Host::start(rig, &workspace)?),
        tokio::runtime::Builder::new_current_thread().enable_all().build()?,
    );
    let (client, model) = (AsyncClient::from(rig.client.clone()), rig.blitz(&workspace, &[]));
    let env = model.get_envs().filter_map(|(name, value)| Some((name.to_str()?.into(), value?.into()))).collect();
    let context = Context { workspace: None, cwd: Some((&workspace).into()), env };
    for (times, what) in [("1", "one line"), ("200000", "1 MB")] {
        let request = &RunRequest {
            skill: Some("print".into()),
            args: vec![times.into()],
            ..RunRequest::in_context(context.clone())
        };
        let call = json!({"name": "run_skill_script", "arguments": {"skill": "print", "args": [times]}});
        let ways: [&dyn Fn() -> Result<String>; 5] = [
            &|| over_http(rig, request),
            &|| Ok(rig.client.run(request)?.stdout),
            &|| Ok(runtime.block_on(client.run(request))?.stdout),
            &|| host.borrow_mut().ask("tools/call", call.clone()),
            &|| output(&mut rig.blitz(&workspace, &["run", "print", "--", times])),
        ];
        let rounds = rig.rounds * if times == "1" { 2 } else { 1 };
        let [http, others @ ..] = rig.race_calls(rounds, "hello", |_| Ok(ways.map(|way| (true, way))))?;
        for (name, samples) in ["`Client`", "`AsyncClient`", "MCP", "`blitz run`"].iter().zip(&others) {
            compare(&format!("{backend}: print {what}, through {name}"), samples, "raw HTTP", &http, Target::None);
        }
        if times == "1" {
            limit("what MCP adds to that", others[2].median() - http.median(), "ms", 1.0);
        }
    }
    Ok(())
}
