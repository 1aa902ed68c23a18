//! Each language, and each way to declare a script.

use crate::servers::Server;
use crate::world::*;

on_each_backend! {
    fn a_shell_script_goes_by_its_shebang(w) {
        let files = [("scripts/a.sh", "#!/bin/sh\necho ${BASH_VERSION:-plain} $1"), ("scripts/b", "#!/usr/bin/env bash\na=(x y); echo ${a[1]}"), ("scripts/c", "#!/usr/bin/env python3\nprint(2 ** 3)")];
        w.trusted("shells", "", &files);
        assert_eq!(w.ok("run shells a -- one") + &w.ok("run shells b") + &w.ok("run shells c"), "plain one\ny\n8\n");
    }

    fn typescript_and_powershell_run_where_their_interpreters_are(w) {
        let Some(tools) = newer_tools() else { return };
        w.prepend_path(&tools);
        let files = [("scripts/a.ts", "const n: number = 2; console.log(n, process.argv[2])"), ("scripts/b.ps1", "Write-Output \"ps $args\"; exit 4")];
        w.trusted("newer", "", &files);
        expect!(w.json("run newer a -- x"), "stdout": "2 x\n", "stderr": "");
        expect!(w.json("run newer b -- x"), "stdout": "ps x\n", "exit_code": 4);
    }
}

#[test]
fn an_entry_points_value_is_the_exit_code() {
    let w = World::new();
    let declared = "scripts:\n\
        - {name: py, language: python, entry_point: go, inline_code: \"def go(): return 5\\nif __name__ == '__main__': print('no')\"}\n\
        - {name: js, relative_path: a.mjs, entry_point: go}\n\
        - {name: sh, language: shell, entry_point: go, inline_code: 'go() { return $1; }'}\n\
        - {name: none, language: python, entry_point: absent, inline_code: pass}";
    w.trusted("entries", declared, &[("a.mjs", "export async function go() { return 6 }")]);
    expect!(w.json("run entries py"), "exit_code": 5, "stdout": "");
    expect!(w.json("run entries js"), "exit_code": 6);
    expect!(w.json("run entries sh -- 7"), "exit_code": 7);
    assert_has(text(&w.json("run entries none")["stderr"]), "no function `absent`");
}

#[test]
fn a_declared_script_has_its_own_timeout_and_variables() {
    let w = World::new();
    let declared = "scripts: [{name: a, language: shell, timeout_seconds: 1, environment_variables: {MODE: fast}, inline_code: 'echo $MODE; sleep 60'}]";
    w.trusted("declared", declared, &[]);
    expect!(w.json("run declared"), "status": "timed_out", "stdout": "fast\n");
}

#[test]
fn windows_scripts_are_refused_as_such() {
    let w = World::new();
    w.trusted("windows", "", &[("scripts/a.cmd", "echo"), ("scripts/b.BAT", "echo")]);
    w.refused("run windows a", "UNSUPPORTED", "Windows only");
    expect!(w.json("skills show windows"), "scripts/1/allowed": false);
}

#[test]
fn a_remote_script_is_pinned_and_cached() {
    let mut w = World::new();
    let server = Server::start_tls(&mut w, "site", &[]);
    w.write("../site/a.py", "print('remote')");
    let hash = &w.host_sh("sha256sum ../site/a.py")[..64];
    let skill = |pin: &str| {
        w.trusted("far", &format!("scripts: [{{storage_uri: 'https://localhost:{}/a.py', {pin}}}]", server.port), &[])
    };
    skill("");
    w.refused("run far", "INVALID_SKILL", "storage_sha256");
    skill(&format!("storage_sha256: '{}'", "0".repeat(64)));
    w.refused("run far", "INVALID_SKILL", hash);
    skill(&format!("storage_sha256: '{hash}'"));
    assert_eq!(w.ok("run far") + &w.ok("run far"), "remote\nremote\n");
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn a_node_built_without_type_stripping_gets_tsx() {
    let mut w = World::new();
    let Some(tools) = newer_tools() else { return };
    let preload = "Object.defineProperty(process, 'config', {value: {variables: {node_use_amaro: false}}})";
    let preload = w.write("../without-amaro.cjs", preload);
    let shim = format!("#!/bin/sh\nexec {}/node --require {} \"$@\"", tools.display(), preload.display());
    let shim = w.write_program("../shims/node", &shim);
    w.prepend_path(shim.parent().unwrap());
    w.trusted("typed", "", &[("scripts/a.ts", "const count: number = 2")]);
    w.refused("run typed", "NEEDS_APPROVAL", "tsx@");
}
