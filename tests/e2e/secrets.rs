//! A secret's value goes only into requests to its hosts, over verified TLS.

use crate::servers::Server;
use crate::world::*;

fn grant(w: &mut World, code: &str, secret_port: u16) {
    w.set("TOKEN", "MARKER-1");
    w.trusted("api", "execution_hints: {environment_variables: [TOKEN]}", &[("scripts/a.sh", code)]);
    let grant = format!("hosts = ['localhost']\nsecrets = {{ TOKEN = ['localhost:{secret_port}'] }}");
    w.settings(&format!("[skills.policy]\nenv_passthrough = ['*']\n[skills.grants.api]\n{grant}"));
}

on_each_backend! {
    fn the_script_has_a_placeholder_and_the_host_gets_the_value(w) {
        let (api, other) = (Server::start_tls(w, "api", &[]), Server::start_tls(w, "other", &[]));
        let (url, elsewhere) = (api.url(), other.url());
        let code = format!(
            "cat /proc/*/environ 2>/dev/null | grep -c MARKER
             curl -sSo /dev/null -o /dev/null -H \"Authorization: Bearer $TOKEN\" {url}/?$TOKEN {url}/
             curl -sSo /dev/null -u me:$TOKEN https://127.0.0.1:{}/
             node -e 'fetch(\"{url}\", {{headers: {{authorization: process.env.TOKEN}}}}).then(r => console.log(r.status))'
             python3 -c 'import os, urllib.request as u; print(u.urlopen(u.Request(\"{url}\", None, {{\"Authorization\": os.environ[\"TOKEN\"]}})).status)'
             curl -sSo /dev/null -H \"Authorization: $TOKEN\" {elsewhere}",
            api.port
        );
        grant(w, &code, api.port);
        expect!(w.json("run api"), "stdout": "0\n200\n200\n", "stderr": "");
        let requests = serde_json::json!(api.requests());
        assert_eq!(column(&requests, "authorization"), ["Bearer MARKER-1", "Bearer MARKER-1", "Basic bWU6TUFSS0VSLTE=", "MARKER-1", "MARKER-1"]);
        assert_has(text(&requests[0]["path"]), "blitz_secret_");
        assert_has(text(&other.requests()[0]["authorization"]), "blitz_secret_");
        assert_eq!(w.host_sh("grep -rla MARKER-1 ../blitz || true"), "");
    }
}

#[test]
fn it_is_kept_from_plain_http_an_unverified_server_and_another_site_on_the_same_one() {
    let mut w = World::new();
    let (plain, secure) = (Server::start(&w, "plain", &[]), Server::start_tls(&mut w, "secure", &[]));
    let code = "curl -sko /dev/null -H \"Authorization: $TOKEN\" \"$@\"";
    grant(&mut w, code, plain.port);
    w.ok(["run", "api", "--", &plain.url()]);
    assert_has(text(&plain.requests()[0]["authorization"]), "blitz_secret_");

    grant(&mut w, code, secure.port);
    assert_has(
        text(&w.json(["run", "api", "--", &secure.url(), "-H", "Host: other.example.test"])["notes"][0]),
        "another host",
    );
    w.env.remove("SSL_CERT_FILE");
    assert_has(text(&w.json(["run", "api", "--", &secure.url()])["notes"][0]), "certificate");
    assert_eq!(secure.requests().len(), 0);
}

#[test]
fn echoed_value_becomes_the_placeholder_or_the_response_is_refused() {
    let mut w = World::new();
    let server = Server::start_tls_program(&mut w, "api", "echo_server.py", &[]);
    let client = w.write("client.py", include_str!("../fixtures/echo_client.py"));
    grant(&mut w, &format!("python3 {} {}", client.display(), server.port), server.port);
    w.set("TOKEN", "MARKER/+\"&=0123456789");
    assert_has(&w.host_sh(&format!("curl -s -H \"Authorization: $TOKEN\" {}/plain", server.url())), "MARKER");
    let result = w.json("run api");
    expect!(result, "stderr": "", "stdout": "verified\n");
    assert_has(text(&result["notes"][0]), "cannot be checked for an echoed secret");
}

#[test]
fn stored_value_becomes_the_placeholder_over_plain_http() {
    let mut w = World::new();
    let server = Server::start(&w, "api", &[]);
    w.write("../api/stored", "MARKER-1");
    grant(&mut w, &format!("test \"$(curl -s {}/stored)\" = $TOKEN", server.url()), server.port);
    expect!(w.json("run api"), "exit_code": 0);
}

#[test]
fn live_and_truncated_logs_contain_no_part_of_a_secret_or_passed_variable() {
    let mut w = World::new();
    w.set("TOKEN", "MARKER-1");
    w.set("PASSED", "MARKER-2");
    w.write("leaked", "MARKER-1");
    let script = "echo -n \"$(cat leaked) $PASSED ${PASSED:0:7}\"; read -r line; echo 2";
    w.trusted("api", "execution_hints: {environment_variables: [PASSED]}", &[("scripts/a.sh", script)]);
    let grants = "env_passthrough = ['PASSED']\n[skills.grants.api]\nsecrets = { TOKEN = ['localhost:1'] }";
    w.policy(grants);
    let mut run = w.spawn("run api");
    std::io::Read::read_exact(run.stdout.as_mut().unwrap(), &mut [0; 25]).unwrap();
    let get_logs = || w.ok(["runs", "logs", text(&w.json("runs list --limit 1")[0]["run_id"])]);
    assert_eq!(get_logs(), "[withheld] [withheld] ");
    succeeded(feed(run, b"\n"));
    assert_eq!(get_logs(), "[withheld] [withheld] [withheld]\n");
    expect!(w.json("run api"), "stdout": "[withheld] MARKER-2 MARKER-2\n");
    w.policy(&format!("max_output = '7'\n{grants}"));
    expect!(w.json("run api"), "stdout": "", "truncated": true);
}
