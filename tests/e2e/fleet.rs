//! Jobs: what goes to a worker, what it may do there, and what comes back.

use serde_json::{Value, json};

use crate::nats::{Nats, Worker};
use crate::servers::Server;
use crate::world::*;

/// A world with a broker, and the skill `sh`, which runs its first argument.
pub fn with_broker() -> (World, Nats) {
    let mut w = World::new();
    let nats = add_broker(&mut w);
    (w, nats)
}

fn add_broker(w: &mut World) -> Nats {
    w.skill("sh", "", &[("scripts/sh.sh", "eval \"$1\"")]);
    Nats::start(w, &[])
}

pub fn job(w: &World, options: &str, code: &str) -> Value {
    let mut command = w.blitz(format!("--json fleet submit sh {options} --"));
    parse(command.arg(code).output().unwrap())
}

/// Writes the batch `../batch`.
pub fn write_batch(w: &World, lines: impl IntoIterator<Item = Value>) {
    w.write("../batch", String::from_iter(lines.into_iter().map(|line| format!("{line}\n"))));
}

pub fn sh(code: &str) -> Value {
    json!({"skill": "sh", "args": [code]})
}

on_each_backend! {
    fn a_jobs_output_and_changes_are_those_of_a_local_run(w) {
        let _nats = add_broker(w);
        let _worker = Worker::trusting(w, &["sh"], "");
        w.host_sh("mkdir -p old/deep shut; seq 9 > old/deep/a; echo x > edit; chmod 640 edit; echo y > gone; ln -s edit link
                   echo z > $'odd\\xff'; head -c 300000 /dev/urandom > large; chmod 750 shut");
        let code = "cat link odd*; mv old new; echo more >> edit; rm gone odd*; ln -sfn large link; echo . >> large; chmod 700 shut
                    mkdir $SKILL_OUTPUT/in; cp large $SKILL_OUTPUT/in; echo warned >&2; ls -A .blitz/skill-output/* | wc -l";
        let (before, local) = (tree(&w.work), w.json(["run", "sh", "--yes", "--", code]));
        w.host_sh("rm -r .blitz");
        job(w, "", code);
        let remote = job(w, "", code);
        for field in ["status", "exit_code", "stdout", "stderr", "sandbox", "output_files", "changes", "changes_state"] {
            assert_eq!(remote[field], local[field], "{field} of {remote}");
        }
        let [local, remote] = [&local, &remote].map(|result| text(&result["run_id"]));
        assert_eq!(w.ok(["diff", remote]), w.ok(["diff", local]));
        w.host_sh(&format!("echo . | cat large - | cmp - .blitz/skill-output/sh/{remote}/in/large; rm -r .blitz"));
        let [there, here] = [remote, local].map(|run| {
            w.ok(["apply", run]);
            let applied = tree(&w.work);
            w.ok("undo");
            assert_eq!(tree(&w.work), before);
            applied
        });
        assert_eq!(there, here);
        w.write("edit", "mine");
        w.refused(["apply", remote], "CONFLICT", "edit");
    }
}

#[test]
fn a_single_job_prints_and_exits_as_its_script_does() {
    let (w, _nats) = with_broker();
    let _worker = Worker::trusting(&w, &["sh"], "");
    w.write("inner/here", "found ");
    let mut command =
        w.blitz(["fleet", "submit", "sh", "--stdin", "--workspace", "..", "--", "cat here -; touch made; exit 7"]);
    let piped = || std::process::Stdio::piped();
    let input = Vec::from_iter((0..2_000_000u32).map(|number| (number % 251) as u8));
    let output = feed(
        command.current_dir(w.work.join("inner")).stdin(piped()).stdout(piped()).stderr(piped()).spawn().unwrap(),
        &input,
    );
    assert!(
        output.status.code() == Some(7) && output.stdout == [b"found ", &input[..]].concat(),
        "{}",
        lossy(&output.stderr)
    );
    expect!(w.json("runs list"), "0/changes_state": "not_offered", "0/changes/0/path": "inner/made", "0/job/attempts": 1);
    expect!(job(&w, "--timeout 0.2", "sleep 9"), "status": "timed_out", "job/attempts": 1);
}

#[test]
fn files_travel_once_and_blocked_ones_never() {
    let (w, nats) = with_broker();
    w.write(w.home.join("skills/sh/.env"), "MARKER");
    let worker = Worker::trusting(&w, &["sh"], "");
    w.host_sh("mkdir -p .git deep .blitz; for f in .env deep/a.pem .git/config .blitz/old; do echo MARKER > $f; done
               ln .env twin; ln -s .env link; head -c 2000000 /dev/urandom > large; for n in 1 2 3; do echo $n > $n; done");
    expect!(job(&w, "", "cat link; ls -A . deep $SKILL_DIR | xargs"), "stdout": ".: .blitz 1 2 3 deep large link /run/blitz/skills/sh: SKILL.md scripts deep:\n");
    write_batch(
        &w,
        (1..4).map(|number| json!({"skill": "sh", "args": ["ls | xargs"], "files": ["large", number.to_string()]})),
    );
    assert_eq!(column(&w.json("fleet submit --batch ../batch"), "stdout"), ["1 large\n", "2 large\n", "3 large\n"]);
    expect!(job(&w, "--no-files", "ls"), "stdout": "");
    assert!(nats.count("OBJ_blitz", "bytes") < 2_100_000);
    for (path, code) in [
        (".env", "POLICY_DENIED"),
        ("link", "POLICY_DENIED"),
        ("twin", "POLICY_DENIED"),
        ("..", "INVALID_INPUT"),
        ("absent", "INVALID_INPUT"),
    ] {
        assert_refused(&job(&w, &format!("--file {path}"), "true"), code, path);
    }
    assert_eq!(w.host_sh(&format!("grep -rla MARKER ../nats {} || true", worker.world.root.display())), "");
}

#[test]
fn a_worker_runs_only_what_its_own_policy_lets_it_without_asking() {
    let (mut w, _nats) = with_broker();
    let index = Server::start_index(&mut w);
    index.publish(json!({"name": "alpha"}));
    w.trusted("grave", "execution_hints: {hitl_tier: TIER_3_MANDATORY_APPROVAL}", &[("scripts/a.sh", "true")]);
    w.trusted("needy", "", &[("scripts/a.py", "import alpha; print('ran')"), ("requirements.txt", "alpha")]);
    w.ok("skills trust sh --yes");
    let hash = w.json("skills show sh")["content_hash"].clone();
    let worker = Worker::start(&w, "", "");
    write_batch(&w, [json!({"skill": "sh", "yes": true})]);
    let refused = &w.json("fleet submit --batch ../batch")[0];
    expect!(refused, "status": "refused", "job/attempts": 1);
    assert_refused(refused, "POLICY_DENIED", text(&hash));
    drop(worker);

    let worker = Worker::trusting(&w, &["sh", "grave", "needy"], "");
    expect!(w.json(["fleet", "submit", text(&hash), "--", "echo ran"]), "stdout": "ran\n");
    w.refused("fleet submit grave", "POLICY_DENIED", "tier 3");
    w.refused("fleet submit sh --allow-host a.example.test", "POLICY_DENIED", "network");
    let refused = w.refused("fleet submit needy", "POLICY_DENIED", "install alpha");
    assert!(index.requests().is_empty());
    let approval = worker.world.json("approvals list")[0]["id"].clone();
    assert_has(text(&refused["error"]["hint"]), text(&approval));
    worker.world.ok(["approvals", "approve", text(&approval)]);
    expect!(w.json("fleet submit needy"), "stdout": "ran\n");
    w.write(w.home.join("skills/sh/note"), "");
    w.refused("fleet submit sh", "POLICY_DENIED", "trusted_hashes");
}

#[test]
fn a_folders_name_gives_a_job_no_rights_of_the_workers() {
    let (w, _nats) = with_broker();
    w.write("skills/favoured/SKILL.md", "---\ndescription: Nameless\n---\n");
    w.write("skills/favoured/scripts/a.sh", "true");
    let hash = w.json("skills show favoured")["content_hash"].clone();
    let _worker = Worker::start(
        &w,
        &format!("trusted_hashes = [{hash}]\n[skills.grants.favoured]\nhosts = ['a.example.test']"),
        "",
    );
    w.refused("fleet submit favoured", "POLICY_DENIED", "only its folder");
    w.host_sh("mv skills/favoured skills/plain");
    expect!(w.json("fleet submit plain"), "exit_code": 0);
}

#[test]
fn a_signed_version_runs_with_its_pins_and_an_unsigned_one_does_not() {
    let (mut w, _nats) = with_broker();
    let index = Server::start_index(&mut w);
    index.publish(json!({"name": "alpha", "version": "1.0"}));
    let code = "import importlib.metadata as m; print(m.version('alpha'))";
    w.skill_at("skills/tool", "", &[("scripts/a.py", code), ("requirements.txt", "alpha")]);
    let id = w.json("skills cut tool --yes")["id"].clone();
    index.publish(json!({"name": "alpha", "version": "2.0"}));
    let signer = w.json("skills sign tool@1")["signatures"][0]["signer"].clone();
    w.write("skills/tool/more", "");
    w.ok("skills cut tool --yes");
    w.ok("release create r --pin tool@1");
    let worker = Worker::start(&w, &format!("trusted_signers = [{signer}]"), "");
    w.refused("fleet submit tool@1", "POLICY_DENIED", "install");
    worker.world.ok(["approvals", "approve", text(&worker.world.json("approvals list")[0]["id"])]);
    for skill in ["tool@1", "tool --release r", text(&id)] {
        expect!(w.json(format!("fleet submit {skill}")), "stdout": "1.0\n", "skill_version": id);
    }
    ["tool", "tool@2"]
        .iter()
        .for_each(|skill| drop(w.refused(format!("fleet submit {skill}"), "POLICY_DENIED", "signed")));
    // Trust in the files says nothing of the pins that a sender puts beside them.
    drop(worker);
    let _worker = Worker::trusting(&w, &["tool@1"], "");
    w.refused("fleet submit tool@1", "POLICY_DENIED", text(&id));
    w.ok("skills retire tool@1");
    w.refused("fleet submit tool@1", "CONFLICT", "retired");
}

#[test]
fn each_bad_line_fails_alone_with_its_reason() {
    let (w, _nats) = with_broker();
    let _worker = Worker::trusting(&w, &["sh"], "");
    w.host_sh("mkdir ../huge; truncate -s 5G ../huge/file");
    let lines = [
        ("{\"skill\": ", "INVALID_INPUT", "line 3"),
        ("[1]", "INVALID_INPUT", "line 5"),
        (r#"{"skil": "sh"}"#, "INVALID_INPUT", "skil"),
        ("{}", "INVALID_INPUT", "no skill"),
        (r#"{"skill": "absent"}"#, "SKILL_NOT_FOUND", "absent"),
        (r#"{"skill": "sh", "script": "absent"}"#, "SCRIPT_NOT_FOUND", "absent"),
        (r#"{"command": ["true"]}"#, "UNSUPPORTED", "command"),
        (r#"{"skill": "sh", "env": {"PATH": "."}}"#, "UNSUPPORTED", "env"),
        (r#"{"skill": "sh", "memory": "much"}"#, "INVALID_INPUT", "memory"),
        (r#"{"skill": "sh", "workspace": "../huge"}"#, "TOO_LARGE", "4 GB"),
    ];
    let all = [sh("echo first").to_string()]
        .into_iter()
        .chain(lines.map(|line| line.0.into()))
        .chain([sh("echo last").to_string()]);
    w.write("../batch", format!("\u{feff}{}", Vec::from_iter(all).join("\r\n\r\n")));
    let output = w.output("fleet submit --batch ../batch --json");
    assert_eq!(output.status.code(), Some(1));
    let results = parse(output);
    expect!(results, "0/stdout": "first\n", "11/stdout": "last\n");
    lines.iter().enumerate().for_each(|(index, (_, code, needle))| assert_refused(&results[index + 1], code, needle));
}

#[test]
fn a_forged_or_damaged_job_fails_once_and_the_worker_goes_on() {
    let (w, nats) = with_broker();
    w.ok("fleet submit sh --key model --detach -- true");
    let stored = nats.request("$JS.API.STREAM.MSG.GET.BLITZ_JOBS", r#"{"seq": 1}"#);
    let good: Value = w.host_sh(&format!("echo {} | base64 -d", stored["message"]["data"])).parse().unwrap();
    let with = |field: &str, value: Value| {
        let mut job = good.clone();
        job["body"][field] = value;
        job.to_string()
    };
    // An object whose record claims a hash that its content lacks.
    let (name, forged) = ("00".repeat(32), |command: &str| w.host_sh(&format!("{command} | base64 -w0 | tr +/ -_")));
    let digest = format!("SHA-256={}", forged("head -c 32 /dev/zero"));
    nats.request("$O.blitz.C.forged", "{}");
    let record = json!({"name": name, "bucket": "blitz", "nuid": "forged", "size": 2, "chunks": 1, "digest": digest});
    nats.request(&format!("$O.blitz.M.{}", forged(&format!("printf {name}"))), record.to_string());
    let jobs = [
        ("\u{0}junk".into(), "INVALID_INPUT"),
        (r#"{"format": 2}"#.into(), "UNSUPPORTED"),
        (r#"{"format": 1, "object": "../x"}"#.into(), "CORRUPT"),
        (with("yes", json!(true)), "INVALID_INPUT"),
        (with("env", json!({"RUNSC_PATH": "/bin/true"})), "INVALID_INPUT"),
        (with("skill", json!("../../etc/passwd")), "CORRUPT"),
        (with("skill", json!("1".repeat(64))), "EXPIRED"),
        (with("skill", json!(name)), "CORRUPT"),
        (with("skill", good["body"]["workspace"].clone()), "CORRUPT"),
        (with("cwd", json!("../..")), "CORRUPT"),
    ];
    let batch = json!({"format": 1, "body": {"fingerprint": "", "jobs": jobs.len(), "is_one_job": false, "keyed": {}}});
    nats.request("blitz.batches.bad", batch.to_string());
    jobs.iter()
        .enumerate()
        .for_each(|(index, (job, _))| drop(nats.request(&format!("blitz.jobs.bad.{}", index + 1), job)));
    let _worker = Worker::trusting(&w, &["sh"], "");
    let results = w.json("fleet result bad");
    for (index, (_, code)) in jobs.iter().enumerate() {
        expect!(results[index], "error/code": code, "job/attempts": 1);
    }
    expect!(w.json("fleet result model"), "exit_code": 0);
    eventually("the queue is empty", || nats.count("BLITZ_JOBS", "messages") == 0);
}

#[test]
fn a_forged_parcel_reaches_nothing_on_either_side() {
    let w = World::new();
    w.skill_at("../tool", "", &[("scripts/a.sh", "echo ran"), ("guard", "")]);
    w.policy(&format!("trusted_hashes = [{}]", w.json("skills show ../tool")["content_hash"]));
    w.write("mine", "old\n");
    let folder = w.root.join("objects");
    let store = |content: &str| {
        w.write(folder.join("new"), content);
        w.host_sh("cd ../objects; h=$(sha256sum < new | cut -c-64); mv new $h; printf $h")
    };
    let (client, context) = (w.client(), blitz::Context { workspace: Some((&w.work).into()), ..Default::default() });
    let listing = |parcel: Value| {
        parcel["objects"].as_object().unwrap().values().for_each(|object| drop(store(text(object))));
        text(&parcel["objects"][text(&parcel["id"])]).parse::<Value>().unwrap()
    };
    let (new, skill) = (store("new\n"), Some("../tool".into()));
    let shipped = client.ship(&blitz::ShipRequest {
        context: context.clone(),
        folder: (&folder).into(),
        skill,
        ..Default::default()
    });
    let honest = listing(json!(shipped.unwrap().parcel));
    let run = |edit: &dyn Fn(&mut Value)| {
        let mut parcel = honest.clone();
        edit(&mut parcel);
        let (folder, skill) = (blitz::OsText::from(&folder), store(&parcel.to_string()));
        let delivery = Some(blitz::Delivery { reply: folder.clone(), folder, skill, ..Default::default() });
        json!(
            client
                .run(&blitz::RunRequest { delivery, sandbox: Some("landlock".into()), ..Default::default() })
                .unwrap()
        )
    };
    let reply = listing(run(&|_| {})["parcel"].take());
    for path in ["../escaped", "/tmp/escaped", "link/escaped", "scripts/../escaped", ""] {
        let items = [json!(["link", {"link": w.root}]), json!([path, {"folder": {"mode": 0o755}}])];
        assert_refused(
            &run(&|parcel| parcel["items"].as_array_mut().unwrap().extend(items.clone())),
            "CORRUPT",
            "damaged",
        );
    }
    assert_refused(&run(&|parcel| parcel["items"][0][1]["file"]["length"] = json!(1u64 << 40)), "TOO_LARGE", "4 GB");
    assert_refused(&run(&|parcel| parcel["items"][0][1]["file"]["offset"] = json!(9999)), "CORRUPT", "damaged");
    let without_guard = |parcel: &mut Value| {
        parcel["items"].as_array_mut().unwrap().retain(|item| item[0] != "guard");
        parcel["about"]["withheld"] = json!({"guard": {"sha256": store(""), "executable": false}});
    };
    assert_refused(&run(&without_guard), "POLICY_DENIED", "trusted_hashes");
    let version = json!({"format": 1, "name": "tool", "files": {}, "downloads": [], "packages": [], "playbook": null});
    assert_refused(&run(&|parcel| parcel["about"]["version"] = version.clone()), "CORRUPT", "version");

    let receive = |paths: &[&str], sha256: &str| {
        let mut parcel = reply.clone();
        let file = json!({"file": {"mode": 0o644, "object": new, "offset": 0, "length": 4 * paths.len()}});
        let pack = store(&"new\n".repeat(paths.len()));
        parcel["objects"].as_array_mut().unwrap().push(json!([pack, 4 * paths.len()]));
        parcel["items"].as_array_mut().unwrap().push(json!(["changes", file]));
        parcel["items"][2][1]["file"]["object"] = json!(pack);
        let after = json!({"content": {"file": {"offset": 0, "length": 4, "sha256": sha256}}, "mode": 0o4755});
        parcel["about"]["changes"]["entries"] = paths
            .iter()
            .map(|path| json!({"path": path, "before": null, "after": after, "renamed_from": 99}))
            .collect();
        let (folder, parcel) =
            ((&folder).into(), blitz::Parcel { id: store(&parcel.to_string()), ..Default::default() });
        client.receive(&blitz::ReceiveRequest { context: context.clone(), folder, parcel, job: Default::default() })
    };
    for (paths, sha256) in
        [(&["../escaped"][..], &new), (&["/tmp/escaped"], &new), (&["b", "a"], &new), (&["a"], &"0".repeat(64))]
    {
        assert_eq!(receive(paths, sha256).unwrap_err().code, blitz::Code::Corrupt);
    }
    let result = json!(receive(&[".GIT/config", ".env", ".envrc", "plain"], &new).unwrap());
    assert_eq!(column(&result["changes"], "path"), [".envrc", "plain"]);
    assert!(result["changes"][0]["flag"].is_string());
    w.ok(["apply", text(&result["run_id"])]);
    assert_eq!(w.host_sh("ls -A | xargs; stat -c %a plain; find .. -name escaped"), ".envrc mine plain\n755\n");
}

#[test]
fn submit_warns_unless_the_broker_flushes_before_it_acknowledges() {
    let manual = std::fs::read_to_string(repository().join("docs/fleet.md")).unwrap();
    let documented = manual.split("```nats\n").nth(1).unwrap().split("```").next().unwrap();
    for (program, configuration, expected_reason) in [
        ("bin/nats-server-2.10", documented.into(), None),
        ("bin/nats-server-2.10", documented.replace("always", "1s"), Some("does not have `sync_interval: always`")),
        ("bin/nats-server-2.10", documented.replace("blitz.varz", "other"), Some("does not report")),
        ("bin/nats-server", documented.replace("sync_interval: always", ""), Some("older than 2.10.23")),
    ] {
        let mut w = World::new();
        w.skill("sh", "", &[("scripts/sh.sh", "true")]);
        w.write("../nats.conf", configuration);
        let _nats = Nats::start_program(&mut w, program, &["-c", "../nats.conf"]);
        w.set("NATS_USER", "fleet");
        w.set("NATS_PASSWORD", "change-me");
        let output = w.output("--json fleet submit sh --detach");
        let stderr = lossy(&output.stderr);
        expect!(parse(output), "durable": (expected_reason.is_none()));
        match expected_reason {
            Some(reason) => ["cannot promise", reason].iter().for_each(|part| assert_has(&stderr, part)),
            None => assert_eq!(stderr, ""),
        }
    }
}
