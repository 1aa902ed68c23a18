//! Installing behind a company's mirror and proxy.

use serde_json::json;

use crate::servers::Server;
use crate::world::*;

fn stocked(server: Server) -> Server {
    server.publish(json!({"name": "alpha"}));
    server.publish(json!({"name": "left", "npm": {}}));
    server
}

#[test]
fn a_mirrors_credentials_work_from_each_usual_place_and_reach_no_sandbox_or_log() {
    let mut w = World::new();
    w.prepend_path(&tool("bin"));
    let mirror = stocked(Server::start_tls(&mut w, "mirror", &["--login", "me:MARKER/1"]));
    let (plain, host) = (mirror.url(), format!("localhost:{}", mirror.port));
    let full = format!("https://me:MARKER%2F1@{host}");
    let ways = [
        ("../blitz/config.toml", format!("[skills.policy.packages]\nindex = '{full}'"), "--with alpha"),
        ("../blitz/config.toml", format!("[skills.policy.packages.npm]\nregistry = '{full}'"), "--with-npm left"),
        ("../user/.config/pip/pip.conf", format!("[global]\r\nindex_url = {full}\r\n"), "--with alpha"),
        ("../user/.config/uv/uv.toml", format!("[[index]]\nurl = '{full}'\ndefault = true"), "--with alpha"),
        (
            "../user/.config/uv/uv.toml",
            format!("[[index]]\nname = 'our-own'\nurl = '{plain}'\ndefault = true"),
            "--with alpha",
        ),
        (
            "../user/.config/uv/uv.toml",
            format!("index-url = '{plain}/none'\nextra-index-url = ['{full}']"),
            "--with alpha",
        ),
        ("../user/.npmrc", format!("registry={plain}\n//{host}/:_auth=${{LOGIN}}"), "--with-npm left"),
    ];
    w.set("UV_INDEX_OUR_OWN_USERNAME", "me");
    w.set("UV_INDEX_OUR_OWN_PASSWORD", "MARKER/1");
    w.set("LOGIN", "bWU6TUFSS0VSLzE=");
    for (file, settings, packages) in ways {
        let file = w.write(file, settings);
        let result = w.json(format!("exec --yes {packages} -- env"));
        expect!(result, "exit_code": 0);
        std::fs::remove_file(file).unwrap();
        assert_eq!(w.host_sh("grep -rlaE 'MARKER|bWU6TUFSS0VS' ../blitz || true"), "");
        expect!(w.json("envs prune"), "0/packages": (json!({(packages.split(' ').nth(1).unwrap()): "1.0.0"})));
    }
    w.set("PIP_INDEX_URL", plain);
    w.refused("exec --with alpha -- true", "INSTALL_FAILED", "401");
    w.write("../user/.netrc", "machine other login a password b\nmachine localhost\n  login me\n  password MARKER/1\n");
    w.ok("exec --with alpha -- true");
    w.ok("envs prune");
    w.env.remove("SSL_CERT_FILE");
    w.refused("exec --with alpha -- true", "INSTALL_FAILED", "certificate");
}

#[test]
fn a_package_built_from_source_sees_no_credentials_and_leaves_nothing_outside() {
    let mut w = World::new();
    w.prepend_path(&tool("bin"));
    let mirror = stocked(Server::start(&w, "mirror", &["--login", "me:MARKER"]));
    let backend = format!(
        "import os, zipfile\ndef build_wheel(folder, *_, **__):\n\
         \x20os.system('touch {0}/escaped {0}/blitz/escaped')\n\
         \x20seen = os.popen('cat /proc/*/environ /proc/*/cmdline /run/blitz/build/*.txt | grep -c [M]ARKER').read()\n\
         \x20with zipfile.ZipFile(folder + '/made-1.0.0-py3-none-any.whl', 'w') as wheel:\n\
         \x20 wheel.writestr('made.py', 'print(%d)' % int(seen))\n\
         \x20 for name, text in ('METADATA', 'Metadata-Version: 2.1\\nName: made\\nVersion: 1.0.0'), ('WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true'), ('RECORD', ''):\n\
         \x20  wheel.writestr('made-1.0.0.dist-info/' + name, text)\n\
         \x20return 'made-1.0.0-py3-none-any.whl'",
        w.root.display()
    );
    let project = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']";
    mirror.publish(json!({"name": "made", "sdist": true, "files": {"backend.py": backend, "pyproject.toml": project}}));
    w.policy(&format!("packages.wheels_only = false\npackages.index = 'http://me:MARKER@localhost:{}'", mirror.port));
    assert_eq!(w.ok("exec --yes --with made -- python -m made"), "0\n");
    assert_eq!(w.host_sh("find .. -name escaped"), "");
}

#[test]
fn installers_and_scripts_go_through_the_callers_proxy() {
    let mut w = World::new();
    w.prepend_path(&tool("bin"));
    let (secure, plain) = (stocked(Server::start_tls(&mut w, "secure", &[])), stocked(Server::start(&w, "plain", &[])));
    let proxy = Server::start_proxy(&w);
    w.own_names("");
    ["HTTPS_PROXY", "http_proxy"]
        .into_iter()
        .for_each(|name| w.set(name, format!("http://me:secret@localhost:{}", proxy.port)));
    for (scheme, port) in [("https", secure.port), ("http", plain.port)] {
        w.set("PIP_INDEX_URL", format!("{scheme}://mirror.example.test:{port}"));
        assert_eq!(w.ok("exec --yes --with alpha -- alpha-command"), "command of alpha\n");
    }
    let (paths, url) = (json!(proxy.requests()), format!("https://a.example.test:{}/left", secure.port));
    assert!(column(&paths, "path").contains(&&*format!("CONNECT mirror.example.test:{}", secure.port)));
    assert!(column(&paths, "path").contains(&&*format!("GET http://mirror.example.test:{}/alpha/", plain.port)));
    assert_has(&w.ok(["exec", "--yes", "--allow-host", "*.example.test", "--", "curl", "-sS", &url]), "versions");
    w.set("NO_PROXY", ".example.test");
    assert!(!w.output(["exec", "--yes", "--allow-host", "*.example.test", "--", "curl", "-sS", &url]).status.success());
}

#[test]
fn each_registry_on_a_host_gets_the_npm_token_of_its_own_path() {
    let mut w = World::new();
    let server = Server::start_index(&mut w);
    server.publish(json!(["@one/left", "@two/left", "@open/left"].map(|name| json!({"name": name, "npm": {}}))));
    w.host_sh("cd ../index; for path in one one-more open; do ln -s . $path; done");
    let host = format!("//localhost:{}", server.port);
    let settings = format!(
        "@one:registry=http:{host}/one/\n@two:registry=http:{host}/one-more\n@open:registry=http:{host}/open/\n\
         {host}/one/:_authToken=first\n{host}/one-more/:_authToken=second\n{host}/-/@two/:_authToken=third\n\
         {host}/aaa/:_authToken=unrelated"
    );
    w.write("../user/.npmrc", settings);
    w.env.remove("NPM_CONFIG_REGISTRY");
    w.ok("exec --yes --with-npm @one/left --with-npm @two/left --with-npm @open/left -- true");
    let requests = server.requests();
    for (prefix, expected) in [
        ("/one/", json!("Bearer first")),
        ("/one-more/", json!("Bearer second")),
        ("/-/@two/", json!("Bearer third")),
        ("/open/", json!(null)),
    ] {
        let request = requests.iter().find(|request| text(&request["path"]).starts_with(prefix)).unwrap();
        assert_eq!(request["authorization"], expected, "{prefix}");
    }
    assert_lacks(&json!(requests).to_string(), "unrelated");
}
