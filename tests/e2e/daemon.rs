//! The daemon's life, its socket, and the choice of a backend.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};

use serde_json::{Value, json};

use crate::world::*;

/// What `curl` gets for a request with this body.
pub fn curl(w: &World, route: &str, body: &str, options: &[&str]) -> Value {
    let file = w.write("../request.json", body);
    let mut command = w.unconfined("curl");
    command.args(["-s", "--unix-socket"]).arg(w.home.join("daemon.sock")).args(options);
    parse(
        command
            .args(["--data-binary", &format!("@{}", file.display()), &format!("http://blitz{route}")])
            .output()
            .unwrap(),
    )
}

#[test]
fn twenty_racing_clients_get_one_daemon() {
    let w = World::new();
    let clients: Vec<_> = (0..20).map(|_| w.spawn("exec -- echo hi")).collect();
    clients.into_iter().for_each(|client| assert_eq!(succeeded(feed(client, b"")), "hi\n"));
    assert_eq!(w.read(w.home.join("daemon.log")).matches("listening").count(), 1);
    assert_eq!(w.home.join("daemon.sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn it_leaves_when_idle_and_comes_back() {
    let w = World::new();
    w.settings("[daemon]\nidle_seconds = 1");
    w.ok("exec -- true");
    eventually("it has left", || !w.home.join("daemon.sock").exists());
    expect!(w.json("daemon status"), "running": false);
    w.ok("exec -- true");
    expect!(w.json("daemon stop"), "stopped": true);
}

#[test]
fn a_long_home_with_spaces_works() {
    let mut w = World::new();
    w.home = w.root.join("a long name ".repeat(15)).join("blitz");
    w.set("BLITZ_HOME", w.home.clone());
    assert_eq!(w.ok("exec -- echo hi"), "hi\n");
}

#[test]
fn a_client_of_another_version_is_told_so() {
    let w = World::new();
    w.ok("skills list");
    assert_refused(
        &curl(&w, "/v1/runs", "{}", &["-H", "blitz-version: 0.0.1"]),
        "VERSION_MISMATCH",
        "blitz daemon stop",
    );
}

#[test]
fn a_daemon_of_another_version_is_replaced() {
    let w = World::new();
    let old = "import os, socket\nlistener = socket.socket(socket.AF_UNIX)\nlistener.bind('../blitz/daemon.sock')\n\
        listener.listen()\nprint(flush=True)\n\
        for status, body in (409, '{\"error\": {\"code\": \"VERSION_MISMATCH\", \"message\": \"\", \"hint\": \"\"}}'), (200, '{}'):\n\
        \x20with listener.accept()[0] as client:\n  print(client.recv(99999).split()[1].decode(), flush=True)\n\
        \x20 client.sendall(f'HTTP/1.1 {status} -\\r\\ncontent-length: {len(body)}\\r\\n\\r\\n{body}'.encode())";
    let mut old = w.unconfined("python3").args(["-c", old]).stdout(std::process::Stdio::piped()).spawn().unwrap();
    next_line(&mut old);
    assert_eq!(w.ok("exec -- echo hi"), "hi\n");
    assert_has(&succeeded(old.wait_with_output().unwrap()), "/v1/daemon/stop?if_idle=true");
}

#[test]
fn curl_is_a_whole_client_and_bad_requests_do_no_harm() {
    let w = World::new();
    w.trusted("echo", "", &[("scripts/echo.sh", "echo \"$1 $PWD\"")]);
    let pid = w.daemon_pid();
    assert_refused(&curl(&w, "/v1/runs", "{not json", &[]), "INVALID_INPUT", "malformed");
    assert_refused(&curl(&w, "/v1/runs", r#"{"skil": "echo"}"#, &[]), "INVALID_INPUT", "skil");
    assert_refused(&curl(&w, "/v1/runs", "{}", &[]), "INVALID_INPUT", "nothing to run");
    assert_refused(&curl(&w, "/v1/runs", r#"{"command": ["a\u0000"]}"#, &[]), "INVALID_INPUT", "NUL");
    assert_refused(&curl(&w, "/v1/runs", &" ".repeat(17 << 20), &[]), "TOO_LARGE", "16 MB");
    assert_refused(&curl(&w, "/v1/nothing", "{}", &[]), "NOT_FOUND", "/v1/nothing");
    for garbage in [&b"\x00\xff\r\n\r\n"[..], b"POST /v1/runs HTTP/1.1\r\ncontent-length: 99\r\n\r\n{"] {
        let mut socket = UnixStream::connect(w.home.join("daemon.sock")).unwrap();
        socket.write_all(garbage).unwrap();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    }
    let request = json!({"skill": "echo", "script": "echo", "args": ["hi"], "workspace": w.work});
    expect!(curl(&w, "/v1/runs", &request.to_string(), &[]), "status": "exited", "stdout": (format!("hi {}\n", w.work.display())));
    assert_eq!(w.daemon_pid(), pid);
}

#[test]
fn a_socket_that_nobody_serves_is_named() {
    let mut w = World::new();
    drop(UnixListener::bind(w.root.join("stale.sock")).unwrap());
    w.set("BLITZ_SOCKET", w.root.join("stale.sock"));
    w.refused("exec -- true", "DAEMON_UNAVAILABLE", "stale.sock");
}

#[test]
fn auto_takes_the_first_backend_whose_test_run_works() {
    let mut w = World::new();
    expect!(w.json("exec --sandbox auto -- true"), "sandbox": "gvisor");
    expect!(w.json("exec --sandbox os -- true"), "sandbox": "bubblewrap");
    expect!(w.json("doctor"), "sandbox": "gvisor", "backends/2/works": true);

    w.set("RUNSC_PATH", w.write_program("../bin/broken-runsc", "#!/bin/sh\nexit 0\n"));
    expect!(w.json("exec --sandbox auto -- true"), "sandbox": "bubblewrap", "exit_code": 0);
    w.write_program("../bin/bwrap", "#!/bin/sh\necho 'no namespaces here' >&2; exit 1\n");
    w.prepend_path(&w.root.join("bin"));
    expect!(w.json("exec --sandbox auto -- true"), "sandbox": "landlock", "exit_code": 0);
    w.refused("exec --sandbox bubblewrap -- true", "NO_SANDBOX", "no namespaces here");

    w.env.remove("RUNSC_PATH");
    let doctor = w.ok("doctor");
    for needle in ["Sandbox: landlock", "runsc is not installed", "apt install runsc", "no namespaces here"] {
        assert_has(&doctor, needle);
    }
    std::fs::create_dir(w.home.join("bin")).unwrap();
    std::os::unix::fs::symlink(tool("bin/runsc-2024"), w.home.join("bin/runsc")).unwrap();
    expect!(w.json("exec --sandbox auto -- true"), "sandbox": "gvisor");
}

#[test]
fn a_daemon_with_other_mounts_serves_no_other_files() {
    let mut w = World::new();
    let [ours, theirs] =
        ["file", "../other/file"].map(|path| w.write(path, path).with_file_name("").display().to_string());
    w.start_daemon_with_mounts(&["--unshare-user", "--bind", &theirs, &ours]);
    w.refused("exec -- cat file", "CONFLICT", "other mounts");
    assert_eq!(w.ok("skills list --json --workspace ../other"), "[]\n");
}
