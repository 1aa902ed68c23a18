//! The allow-list. Every address here is one of the test's own listeners.

use std::io::Read;
use std::net::TcpListener;
use std::time::Duration;

use crate::servers::Server;
use crate::world::*;

on_each_backend! {
    fn every_kind_of_client_reaches_a_granted_host_and_no_other(w) {
        let (site, other) = (Server::start_tls(w, "site", &[]), Server::start(w, "other", &[]));
        w.host_sh("cd ../site; echo hello > a; git init -q r; git -C r -c user.name=T -c user.email=t@example.com commit -q --allow-empty -m one; git -C r update-server-info");
        w.own_names("a.example.test b.elsewhere.test");
        let (port, closed) = (site.port, other.port);
        let url = format!("https://a.example.test:{port}");
        let code = format!(
            "curl -sS {url}/a; node -e 'fetch(\"{url}/a\").then(r => r.text()).then(t => process.stdout.write(t))'
             python3 -c 'import urllib.request as u; print(u.urlopen(\"https://127.0.0.1:{port}/a\").read().decode(), end=\"\")'
             git ls-remote {url}/r/.git HEAD | wc -l
             for place in a.example.test:{closed} 127.0.0.1:{closed} b.elsewhere.test:{closed}; do curl -s $place || echo closed; done"
        );
        w.trusted("online", "", &[("scripts/a.sh", &code)]);
        w.settings(&format!("[skills.grants.online]\nhosts = ['*.example.test:{port}', '127.0.0.1:{port}']"));
        let result = w.json("run online");
        expect!(result, "stdout": "hello\nhello\nhello\n1\nclosed\nclosed\nclosed\n", "stderr": "");
        assert_eq!(other.requests().len(), 0);
        let refused: Vec<_> = result["connections"].as_array().unwrap().iter().filter(|each| each["allowed"] == false).collect();
        assert_has(&serde_json::json!(refused).to_string(), &format!("hosts = [\\\"localhost:{closed}\\\"]` under [skills.grants.online]"));
        assert!(column(&w.json("audit"), "event").contains(&"connection"));
    }

    fn plain_tcp_is_carried_both_ways_to_its_end(w) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        rustix::net::sockopt::set_socket_timeout(&listener, rustix::net::sockopt::Timeout::Recv, Some(Duration::from_secs(30))).unwrap();
        let server = std::thread::spawn(move || {
            let (mut stream, mut last) = (listener.accept().unwrap().0, Vec::new());
            let count = std::io::copy(&mut &stream, &mut std::io::sink()).unwrap();
            std::io::copy(&mut std::io::repeat(b'y').take(count), &mut stream).unwrap();
            drop(stream);
            listener.accept().unwrap().0.read_to_end(&mut last).unwrap();
            last
        });
        let code = format!(
            "import socket\nwith socket.create_connection(('localhost', {port})) as s:\n s.sendall(b'x' * 5_000_000); s.shutdown(1)\n\
             \x20print(len(s.makefile('rb').read()))\nsocket.create_connection(('localhost', {port})).sendall(b'last words')"
        );
        assert_eq!(w.ok(["exec", "--yes", "--allow-host", "localhost", "--", "python3", "-c", &code]), "5000000\n");
        assert_eq!(server.join().unwrap(), b"last words");
    }

    fn neither_end_of_a_connection_is_cut_short_in_silence(w) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 4096).unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = std::thread::spawn(move || {
            let mut broken = listener.accept().unwrap().0;
            broken.read_exact(&mut [0]).unwrap();
            rustix::net::sockopt::set_socket_linger(&broken, Some(Duration::ZERO)).unwrap();
            drop(broken);
            let mut slow = listener.accept().unwrap().0;
            std::thread::sleep(Duration::from_secs(4));
            std::io::copy(&mut slow, &mut std::io::sink()).unwrap()
        });
        let code = format!(
            "import socket\ns, told = socket.create_connection(('localhost', {port})), 'end'\ns.send(b'x')\n\
             try: s.recv(1)\nexcept ConnectionResetError: told = 'reset'\n\
             s, sent = socket.create_connection(('localhost', {port}), 0.5), 0\ntry:\n while sent < 1 << 26: sent += s.send(bytes(1 << 16))\n\
             except socket.timeout: pass\nprint(told, sent)"
        );
        let result = w.json(["exec", "--yes", "--allow-host", "localhost", "--", "python3", "-c", &code]);
        assert_has(text(&result["connections"][0]["problem"]), "reset");
        let told = if result["sandbox"] == "gvisor" { "end" } else { "reset" };
        expect!(result, "stdout": (format!("{told} {}\n", server.join().unwrap())));
    }

    fn a_scripts_own_servers_take_a_crowd_and_both_families(w) {
        w.write("servers.py", include_str!("../fixtures/own_servers.py"));
        expect!(w.json("exec --timeout 60 -- python3 servers.py"), "stdout": "24\n", "stderr": "");
    }

    fn ordinary_programs_still_work_with_the_network_on(w) {
        let code = "import http.server as h, os, signal, threading, urllib.request as u\ns = h.HTTPServer(('', 0), h.SimpleHTTPRequestHandler)\n\
            threading.Thread(target=s.handle_request).start()\nsignal.signal(signal.SIGRTMIN, lambda *_: print('signal'))\n\
            os.kill(os.getpid(), signal.SIGRTMIN)\nprint(u.urlopen(f'http://localhost:{s.server_port}').status, os.system('sleep 9 & kill $!; exit 3') >> 8)";
        w.trusted("own", "", &[("scripts/a.py", code), ("scripts/b.js", "console.log(require('child_process').execSync('echo js') + '')")]);
        for _ in 0..2 {
            expect!(w.json("run own a --yes --allow-host localhost:1"), "stdout": "signal\n200 3\n", "connections": []);
            expect!(w.json("run own b --yes --allow-host localhost:1"), "stdout": "js\n\n");
            w.await_pool();
        }
    }

    fn with_the_network_off_the_name_that_was_wanted_is_listed(w) {
        let result = w.sh("getent hosts api.example.test");
        expect!(result, "exit_code": 2, "connections/0/host": "api.example.test", "connections/0/allowed": false);
        assert_has(text(&result["notes"][0]), "--allow-host api.example.test");
    }
}

#[test]
fn a_name_that_resolves_to_a_closed_address_is_refused_after_resolution() {
    let mut w = World::new();
    let site = Server::start(&w, "site", &[]);
    w.own_names("inside.example.test");
    let (place, declared) =
        (format!("inside.example.test:{}", site.port), "execution_hints: {custom_hints: {network: 'true'}}");
    w.trusted("online", declared, &[("scripts/a.sh", "curl -so /dev/null $1")]);
    for settings in
        ["[skills.policy]\nnetwork_allow = ['online']", "[skills.grants.online]\nhosts = ['inside.example.test']"]
    {
        w.settings(settings);
        for target in [place.clone(), format!("localhost:{}", site.port), format!("0.0.0.0:{}", site.port)] {
            let result = w.json(["run", "online", "--", &target]);
            expect!(result, "connections/0/allowed": false);
            assert_ne!(result["exit_code"], 0);
        }
    }
    assert_eq!(site.requests().len(), 0);
    w.refused("run online --allow-host 127.0.0.1", "NEEDS_APPROVAL", "127.0.0.1");
    expect!(w.json(["run", "online", "--yes", "--allow-host", "127.0.0.1", "--", &place]), "exit_code": 0, "connections/0/address": "127.0.0.1");
}
