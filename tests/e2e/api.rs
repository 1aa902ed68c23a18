//! The OpenAPI document, held to the running daemon; health and metrics.

use std::collections::BTreeSet;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::world::*;

/// The status and the body.
fn ask(w: &World, method: &str, route: &str, body: &Value) -> (String, String) {
    let mut curl = w.unconfined("curl");
    curl.args(["-s", "-w", "%{http_code}", "-X", &method.to_uppercase(), "--unix-socket"])
        .arg(w.home.join("daemon.sock"));
    curl.arg(format!("http://blitz{route}"))
        .args((method == "post").then(|| ["-d".into(), body.to_string()]).into_iter().flatten());
    let mut answer = succeeded(curl.output().unwrap());
    (answer.split_off(answer.len() - 3), answer)
}

fn document(w: &World) -> Value {
    ask(w, "get", "/v1/openapi.json", &Value::Null).1.parse().unwrap()
}

/// Generated requests may name any path or host, so the daemon can write only in this world, and has no network.
#[test]
fn schemathesis_finds_the_daemon_true_to_its_document() {
    let mut w = World::new();
    let root = w.root.display().to_string();
    w.start_daemon(&[
        "bwrap",
        "--ro-bind",
        "/",
        "/",
        "--dev",
        "/dev",
        "--bind",
        "/proc",
        "/proc",
        "--bind",
        &root,
        &root,
        "--unshare-net",
    ]);
    w.settings("[skills.policy]\nmax_timeout_seconds = 2\nnetwork = 'none'");
    // Its shape alone does not make a request valid: a path must exist, and a run must have changes to apply.
    let options = "--checks all --exclude-checks positive_data_acceptance,ensure_resource_availability --seed 1 --max-examples 25 --no-color \
        --generation-database none --exclude-path /v1/daemon/stop --suppress-health-check all";
    let mut command = w.unconfined("bwrap");
    command.args(["--dev-bind", "/", "/", "--unshare-net"]).arg(tool("python/bin/python"));
    command.arg(repository().join("tests/fixtures/conform.py")).arg(w.home.join("daemon.sock"));
    assert_has(&succeeded(command.args(options.words()).output().unwrap()), "passed");
}

/// Generated requests seldom get past a look-up, so each route is also made to succeed.
#[test]
fn every_route_succeeds_with_an_answer_that_fits_the_document() {
    let mut w = World::new();
    let index = crate::servers::Server::start_index(&mut w);
    index.publish(json!({"name": "alpha"}));
    w.skill_at("skills/edit", "", &[("scripts/a.sh", "echo $RANDOM > file; echo out > $SKILL_OUTPUT/file")]);
    let env = w.json("exec --yes --with alpha -- true")["environments"][0].clone();
    let (run, other) = (w.change("echo 1 > one"), w.change("echo 2 > two"));
    let [yes, no] = ["a", "b"].map(|word| text(&w.json(["run", "edit", "--", word])["approval"]["id"]).to_owned());
    let variables = Value::from_iter(w.env.iter().map(|(name, value)| (*name, value.to_str().unwrap())));
    let context = json!({"workspace": w.work, "env": variables});
    let skill = json!({"context": context, "skill": "edit"});
    let with =
        |more: Value| Value::from_iter([&skill, &more].into_iter().flat_map(|each| each.as_object().unwrap().clone()));
    w.write("playbooks/book.toml", "trigger = 'Always'\nscripts = ['fresh']\n[[case]]");
    let named = |name: &str| json!({"context": context, "name": name, "yes": true});
    let folder = w.write("../objects/.keep", "").with_file_name("");
    w.ok("skills trust edit --yes");
    let shipping = with(json!({"folder": folder}));
    let parcel = ask(&w, "post", "/v1/jobs/ship", &shipping).1.parse::<Value>().unwrap()["parcel"].take();
    parcel["objects"]
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(name, object)| drop(w.write(folder.join(name), text(object))));
    let delivery = json!({"delivery": {"folder": folder, "reply": folder, "skill": parcel["id"]}});
    let reply = ask(&w, "post", "/v1/runs", &delivery).1.parse::<Value>().unwrap()["parcel"].take();
    let mut calls = vec![
        ("post /v1/jobs/ship", "", shipping),
        ("post /v1/jobs/receive", "", json!({"context": context, "folder": folder, "parcel": reply})),
        ("get /v1/approvals", "", json!({})),
        ("post /v1/approvals/{id}/approve", &yes, json!({})),
        ("post /v1/approvals/{id}/deny", &no, json!({})),
        ("post /v1/runs", "", json!({"skill": "edit", "workspace": w.work, "yes": true})),
        ("post /v1/runs/{id}/discard", &other, json!({})),
        ("post /v1/skills/new", "", with(json!({"new": {"name": "fresh"}}))),
        ("post /v1/skills/copy", "", with(json!({"new": {"name": "twin"}}))),
        ("post /v1/skills/add-package", "", with(json!({"packages": ["alpha"]}))),
        ("post /v1/skills/pack", "", json!({"context": context, "skills": ["fresh"], "name": "ours"})),
        ("post /v1/registries/add", "", json!({"context": context, "url": "registry"})),
        ("post /v1/skills/search", "", json!({})),
        ("post /v1/skills/install", "", json!({"source": "ours/fresh"})),
        ("post /v1/skills/update", "", json!({})),
        ("post /v1/skills/uninstall", "", json!({"words": ["fresh"]})),
        ("post /v1/registries/remove", "", json!({"name": "ours"})),
        ("post /v1/skills/cut", "", named("fresh")),
        ("post /v1/skills/promote", "", named("fresh")),
        ("post /v1/skills/sign", "", named("fresh")),
        ("post /v1/skills/verify", "", named("fresh")),
        ("post /v1/skills/versions", "", named("fresh@1")),
        ("post /v1/playbooks/promote", "", named("book")),
        ("post /v1/playbooks/convert", "", named("book")),
        ("post /v1/playbooks/list", "", named("book")),
        ("post /v1/releases/create", "", json!({"context": context, "name": "r", "pins": ["fresh"]})),
        ("post /v1/releases/show", "", named("r")),
        ("post /v1/releases/list", "", named("")),
        ("post /v1/skills/retire", "", named("fresh@1")),
        ("post /v1/backup", "", json!({"path": w.root.join("backup.zip")})),
        ("post /v1/doctor", "", context.clone()),
        ("get /v1/envs", "", json!({})),
        ("post /v1/envs/refresh", "", json!({"context": context})),
        ("post /v1/envs/remove", "", json!({"ids": [env]})),
        ("post /v1/runs/{id}/apply/preview", &run, json!({})),
        ("post /v1/runs/{id}/apply", &run, json!({})),
        ("post /v1/undo/preview", "", json!({"run": run})),
        ("post /v1/undo", "", json!({"run": run})),
    ];
    let document = document(&w);
    let routes = document["paths"].as_object().unwrap().iter();
    let all =
        routes.flat_map(|(path, item)| item.as_object().unwrap().keys().map(move |method| format!("{method} {path}")));
    let mut rest = Vec::from_iter(all.filter(|route| !calls.iter().any(|(each, ..)| each == route)));
    rest.sort_by_key(|route| route.ends_with("/stop"));
    let body =
        |route: &str| if route.contains("/skills/") || route.contains("/project/") { skill.clone() } else { json!({}) };
    calls.extend(rest.iter().map(|route| (route.as_str(), run.as_str(), body(route))));

    let mut answers = Vec::new();
    for (route, id, body) in calls {
        let (method, path) = route.split_once(' ').unwrap();
        let (status, answer) = ask(&w, method, &path.replace("{id}", id), &body);
        assert_eq!(status, "200", "{route}: {answer}");
        if document["paths"][path][method]["responses"]["200"]["content"]["application/json"].is_object() {
            answers.push(json!([method, path, status, answer.parse::<Value>().unwrap()]));
        }
    }
    let mut validate = w.unconfined(tool("python/bin/python"));
    validate.arg(repository().join("tests/fixtures/validate.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let checked = succeeded(feed(validate.spawn().unwrap(), json!([document, answers]).to_string().as_bytes()));
    assert_eq!(checked.trim(), answers.len().to_string());
}

#[test]
fn the_document_and_the_manual_list_the_same_error_codes() {
    let w = World::new();
    w.ok("skills list");
    let document = document(&w);
    let pointer = "/content/application~1json/schema/allOf/1/properties/error/properties/code/enum";
    let responses = document["components"]["responses"].as_object().unwrap().values();
    let codes = BTreeSet::from_iter(
        responses.flat_map(|response| response.pointer(pointer).unwrap().as_array().unwrap()).map(text),
    );
    let manual = w.read(repository().join("docs/api.md"));
    let table = manual.split("## Errors").nth(1).unwrap().lines().filter(|line| line.starts_with('|'));
    assert_eq!(codes, BTreeSet::from_iter(table.flat_map(|line| line.split('`').skip(1).step_by(2))));
}

#[test]
fn metrics_count_runs_builds_and_the_pool_and_health_follows_the_settings() {
    let mut w = World::new();
    crate::servers::Server::start_index(&mut w).publish(json!({"name": "alpha"}));
    w.refused("exec --yes --with alpha -- true", "INSTALL_FAILED", "alpha");
    w.ok("exec -- true");
    w.await_pool();
    expect!(w.json("exec --timeout 0.3 -- sleep 9"), "status": "timed_out", "warm": true);
    let own = format!("uid=\"{}\"", rustix::process::geteuid().as_raw());
    let metrics = w.client().metrics().unwrap().replace(&format!("{own},"), "").replace(&format!("{{{own}}}"), "");
    for sample in [
        r#"runs_total{status="exited"} 1"#,
        r#"runs_total{status="timed_out"} 1"#,
        r#"runs_total{status="failed"} 1"#,
        r#"builds_total{result="failed"} 1"#,
        r#"pool_requests_total{result="hit"} 1"#,
        r#"pool_requests_total{result="miss"} 1"#,
        r#"run_duration_seconds_bucket{le="+Inf"} 2"#,
        "run_duration_seconds_count 2",
        "runs_active 0",
    ] {
        assert_has(&metrics, &format!("\nblitz_{sample}\n"));
    }
    assert!(w.client().health().unwrap().ok);
    w.settings("[broken");
    assert_eq!(w.client().health().unwrap_err().code, blitz::Code::InvalidSettings);
}
