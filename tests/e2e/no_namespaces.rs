//! What is particular to hosts that deny namespaces. The shared tests run there too, as `bare`.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use crate::world::*;

#[test]
fn auto_falls_to_landlock_and_doctor_lists_the_differences() {
    let w = World::on("bare");
    expect!(w.json("exec --sandbox auto -- true"), "sandbox": "landlock", "exit_code": 0);
    assert_has(&w.json("runs list")[0]["protections"].to_string(), "no-namespaces");
    assert_has(&w.ok("doctor"), "Without namespaces, each run copies the workspace");
}

#[test]
fn arguments_that_point_into_the_workspace_are_rewritten() {
    let w = World::on("bare");
    let file = w.write("a.txt", "old\n").display().to_string();
    w.trusted("edit", "", &[("scripts/a.py", "import sys; open(sys.argv[1][4:], 'a').write('new\\n')")]);
    expect!(w.json(["run", "edit", "--", &format!("--f={file}")]), "changes": [{"path": "a.txt", "kind": "modified"}]);
    assert_eq!(w.read("a.txt"), "old\n");
}

#[test]
fn no_outside_file_or_process_can_be_touched_at_either_abi() {
    for capped in [true, false] {
        let mut w = World::on("bare");
        if !capped {
            w.env.remove("BLITZ_LANDLOCK_ABI");
        }
        let victim = w.write("../user/victim", "as it was");
        let mut bystander = w.unconfined("sleep").arg("60").spawn().unwrap();
        w.write("target", format!("{} {}", victim.display(), bystander.id()));
        let script =
            w.trusted("touch", "", &[("scripts/a.py", include_str!("../fixtures/outside.py"))]).join("scripts/a.py");
        let before = (tree(&w.root.join("user")), victim.metadata().unwrap().modified().unwrap());
        expect!(w.json("run touch"), "stdout": "[]\n", "stderr": "");
        assert_eq!((tree(&w.root.join("user")), victim.metadata().unwrap().modified().unwrap()), before);
        assert_eq!(w.host_sh(&format!("python3 {} control", script.display())), "[]\n");
        bystander.kill().and_then(|()| bystander.wait()).unwrap();
    }
}

#[test]
fn an_address_that_the_script_once_had_does_not_lead_to_the_hosts_socket() {
    let w = World::on("bare");
    let code = "import socket as s, sys
def listen(family, kind, address):
    own = s.socket(family, kind); own.bind(address); own.listen(); return own
name = '\\0' + sys.argv[1]
with listen(s.AF_INET, s.SOCK_STREAM, ('127.0.0.1', 0)) as tcp, listen(s.AF_UNIX, s.SOCK_STREAM, name):
    port = tcp.getsockname()[1]
other_type = listen(s.AF_UNIX, s.SOCK_SEQPACKET, name)
print(port, flush=True); input()
print(s.socket().connect_ex(('127.0.0.1', port)), s.socket(s.AF_UNIX).connect_ex(name))";
    let name = format!("blitz-test-{}", std::process::id());
    let mut script = w.spawn(["exec", "--", "python3", "-c", code, &name]);
    let _tcp = TcpListener::bind(format!("127.0.0.1:{}", next_line(&mut script))).unwrap();
    let _unix = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    assert_eq!(succeeded(feed(script, b"\n")), "111 111\n");
}

#[test]
fn an_error_that_only_mentions_namespaces_does_not_select_the_fallback() {
    let mut w = World::new();
    w.home = w.root.join("namespace");
    w.set("BLITZ_HOME", w.home.clone());
    w.ok("runs list");
    std::fs::remove_dir(w.home.join("state/tmp/stage")).unwrap();
    w.refused("exec -- true", "NO_SANDBOX", "namespace/state/tmp/stage");
}
