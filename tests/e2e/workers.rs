//! Each job gets one result, whatever happens to workers, submitters and the broker.

use rustix::process::Signal;
use serde_json::json;

use crate::fleet::{job, sh, with_broker, write_batch};
use crate::nats::{Nats, Worker};
use crate::servers::Server;
use crate::world::*;

#[test]
fn a_thousand_jobs_get_one_right_result_each_across_a_killed_worker_and_a_restarted_broker() {
    let (w, mut nats) = with_broker();
    let workers = ["a", "b", "c"].map(|name| Worker::trusting(&w, &["sh"], &format!("--name {name} --jobs 2")));
    w.write("base", "7");
    let code = |number| format!("echo $(( {number} * $(<base) )) | tee $SKILL_OUTPUT/out > n{number}; echo {number}");
    write_batch(&w, (0..1000).map(|number| sh(&code(number))));
    let submitter = w.spawn("fleet submit --batch ../batch --json");
    let reach = |nats: &Nats, count| {
        while nats.count("BLITZ_RESULTS", "messages") < count {
            let before = nats.count("BLITZ_RESULTS", "messages");
            eventually("more results come", || nats.count("BLITZ_RESULTS", "messages") > before);
        }
    };
    reach(&nats, 150);
    workers[0].signal(Signal::KILL);
    for (count, signal) in [(300, Signal::KILL), (600, Signal::INT)] {
        reach(&nats, count);
        nats.stop(signal);
        workers[1].await_log("lost the broker");
        nats.resume();
    }
    let results = parse(submitter.wait_with_output().unwrap());
    assert_eq!(results.as_array().unwrap().len(), 1000);
    for (number, result) in results.as_array().unwrap().iter().enumerate() {
        expect!(result, "exit_code": 0, "stdout": (format!("{number}\n")), "changes/0/path": (format!("n{number}")));
        assert_eq!(w.read(format!("{}/out", text(&result["output_dir"]))), format!("{}\n", number * 7));
    }
    let by = |name: &str| results.as_array().unwrap().iter().filter(|result| result["job"]["worker"] == name).count();
    assert!(by("a") > 0 && by("b") > 0 && by("c") > 0);
    // One more is the batch's own record.
    assert_eq!(nats.count("BLITZ_RESULTS", "messages"), 1001);
    eventually("the queue is empty", || w.json("fleet status") == json!({"queued": 0, "running": 0, "workers": 2}));
}

#[test]
fn a_key_runs_a_job_once_and_resumes_a_batch() {
    let (w, nats) = with_broker();
    let random = "head -c 9 /dev/urandom | base64 | tee made $SKILL_OUTPUT/out";
    let keyed = json!({"skill": "sh", "args": [random], "key": "a key.*"});
    write_batch(&w, [sh(random), keyed.clone(), keyed, sh(random)]);
    let mut interrupted = w.spawn("fleet submit --batch ../batch --key nightly");
    eventually("it is queued", || nats.count("BLITZ_JOBS", "messages") == 3);
    interrupted.kill().and_then(|()| interrupted.wait()).unwrap();
    let last = nats.request("$JS.API.STREAM.MSG.GET.BLITZ_JOBS", r#"{"last_by_subj": "blitz.jobs.nightly.4"}"#);
    nats.request("$JS.API.STREAM.MSG.DELETE.BLITZ_JOBS", json!({"seq": last["message"]["seq"]}).to_string());
    expect!(w.json("fleet status nightly"), "counts": {"queued": 3, "missing": 1});

    let worker = Worker::trusting(&w, &["sh"], "");
    let first = w.json("fleet submit --batch ../batch --resume nightly");
    let printed = column(&first, "stdout");
    assert!(
        printed[1] == printed[2] && printed[0] != printed[1] && printed[0] != printed[3] && printed[3].len() == 13,
        "{first}"
    );
    w.write("since", "");
    for words in ["fleet submit --batch ../batch --key nightly", "fleet result nightly"] {
        assert_eq!(w.json(words), first);
    }
    assert_eq!(w.json("fleet result nightly.4"), first[3]);
    expect!(w.json(["fleet", "submit", "sh", "--key", "a key.*", "--", random]), "stdout": (printed[1]));
    assert_eq!(worker.world.json("runs list").as_array().unwrap().len(), 3);
    w.ok(["apply", text(&first[0]["run_id"])]);
    expect!(w.json("fleet result nightly.1"), "changes_state": "applied");
    w.refused("fleet submit sh --key nightly -- other", "CONFLICT", "other requests");
    write_batch(&w, [json!({"skill": "sh", "key": "a key.*"})]);
    w.ok("fleet submit --batch ../batch --key later --detach");
    assert_refused(&w.json("fleet result later")[0], "CONFLICT", "other requests");
    // Once its record has expired, a key is new, whatever else is left of it.
    nats.request("$JS.API.STREAM.PURGE.BLITZ_RESULTS", r#"{"filter": "blitz.batches.nightly"}"#);
    expect!(job(&w, "--key nightly", "echo new"), "stdout": "new\n");
    let from_root = w.blitz(["fleet", "result", "a key.*", "--json"]).current_dir("/").output().unwrap();
    assert_refused(&parse(from_root), "INVALID_INPUT", "no workspace");
    w.refused("fleet status nightly.5", "NOT_FOUND", "nightly.5");
}

#[test]
fn a_long_job_stays_with_its_worker_which_takes_no_more_than_fits() {
    let (w, _nats) = with_broker();
    let mut first = Worker::trusting(&w, &["sh"], "--name first --jobs 1");
    write_batch(&w, [sh("sleep 14; echo long"), sh("echo short")]);
    w.ok("fleet submit --batch ../batch --key b --detach");
    first.await_run();
    eventually("it answers in time", || w.json("fleet status b")["counts"] == json!({"running": 1, "queued": 1}));
    first.signal(Signal::TERM);
    eventually("it drains", || w.json("fleet workers")[0]["draining"] == true);
    let _second = Worker::trusting(&w, &["sh"], "--name second");
    expect!(w.json("fleet result b"), "0/stdout": "long\n", "0/job/worker": "first", "0/job/attempts": 1, "1/job/worker": "second");
    assert_eq!(first.wait(), Some(0));
    assert_eq!(
        first
            .world
            .host_sh("ls -A; ls -A ../blitz/skill-output/*/ ../blitz/state/changes 2>/dev/null | grep -v : | xargs"),
        "\n"
    );
}

#[test]
fn a_job_is_cancelled_where_it_runs_or_handed_back_at_a_second_signal() {
    let (w, nats) = with_broker();
    let mut worker = Worker::trusting(&w, &["sh"], "--jobs 1");
    write_batch(&w, [sh("sleep 600"), sh("sleep 600")]);
    w.ok("fleet submit --batch ../batch --key b --detach");
    worker.await_run();
    expect!(w.json("fleet cancel b"), "cancelled": 2);
    assert_eq!(column(&w.json("fleet result b"), "status"), ["cancelled"; 2]);
    eventually("the queue is empty", || nats.count("BLITZ_JOBS", "messages") == 0);
    eventually("its run has ended", || worker.world.json("runs list")[0]["status"] == "cancelled");
    assert_eq!(column(&worker.world.json("runs list"), "status"), ["cancelled"]);

    w.ok(["fleet", "submit", "sh", "--key", "c", "--detach", "--", "sleep 600"]);
    worker.await_run();
    worker.signal(Signal::TERM);
    worker.await_log("draining");
    worker.signal(Signal::TERM);
    assert_eq!(worker.wait(), Some(0));
    Worker::trusting(&w, &["sh"], "").await_run();
}

#[test]
fn only_a_fault_of_the_machine_is_tried_again_and_not_for_ever() {
    let (w, nats) = with_broker();
    let worker = Worker::trusting(&w, &["sh"], "--jobs 1");
    expect!(job(&w, "", "exit 3"), "exit_code": 3, "job/attempts": 1);
    w.ok(["fleet", "submit", "sh", "--key", "k", "--detach", "--", "sleep 2; echo done"]);
    worker.await_run();
    kill(worker.world.daemon_pid(), Signal::KILL);
    expect!(w.json("fleet result k"), "stdout": "done\n", "job/attempts": 2);
    drop(worker);

    let mut broken = w;
    broken.sandbox = "gvisor";
    broken.set("RUNSC_PATH", "/bin/false");
    let _worker = Worker::trusting(&broken, &["sh"], "--jobs 5");
    expect!(job(&broken, "--sandbox gvisor", "true"), "error/code": "UNSUPPORTED", "job/attempts": 1);
    expect!(job(&broken, "", "true"), "error/code": "NO_SANDBOX", "job/attempts": 5);
    eventually("the queue is empty", || nats.count("BLITZ_JOBS", "messages") == 0);
}

#[test]
fn with_the_broker_down_a_submitter_says_so_and_a_worker_waits() {
    let (mut w, mut nats) = with_broker();
    nats.stop(Signal::INT);
    w.refused("fleet submit sh", "BROKER_UNAVAILABLE", &nats.port.to_string());
    let worker = Worker::trusting(&w, &["sh"], "--keep 2");
    worker.await_log("trying again");
    nats.resume();
    worker.await_log("jobs at once");
    expect!(job(&w, "--key brief", "echo 1"), "stdout": "1\n");
    eventually("all has expired", || {
        ["BLITZ_RESULTS", "OBJ_blitz"].map(|stream| nats.count(stream, "messages")) == [0, 0]
    });
    w.refused("fleet result brief", "NOT_FOUND", "expired");

    nats.stop(Signal::KILL);
    std::fs::remove_dir_all(nats.folder.join("jetstream")).unwrap();
    nats.resume();
    expect!(job(&w, "--key brief", "echo 2"), "stdout": "2\n");
    w.env.remove("NATS_URL");
    w.refused("fleet workers", "INVALID_INPUT", "NATS_URL");
}

#[test]
fn tls_and_logins_work_and_no_password_is_shown() {
    let mut w = World::new();
    w.skill("sh", "execution_hints: {environment_variables: [NATS_URL]}", &[("scripts/sh.sh", "eval \"$1\"")]);
    drop(Server::start_tls(&mut w, "certificates", &[]));
    let options =
        "--tlsverify --tlscert ../tls.crt --tlskey ../tls.key --tlscacert ../ca.crt --user me --pass MARKER@1";
    let nats = Nats::start(&mut w, &Vec::from_iter(options.split(' ')));
    let url = |password: &str| format!("tls://me:{password}@localhost:{}", nats.port);
    w.env.remove("SSL_CERT_FILE");
    w.set("NATS_URL", url("MARKER%401"));
    w.refused("fleet workers", "INVALID_SETTINGS", "NATS_CA");
    [("NATS_CA", "ca.crt"), ("NATS_CERT", "tls.crt"), ("NATS_KEY", "tls.key")]
        .into_iter()
        .for_each(|(name, file)| w.set(name, w.root.join(file)));
    let hash = w.json("skills show sh")["content_hash"].clone();
    let worker = Worker::start(&w, &format!("trusted_hashes = [{hash}]\nenv_passthrough = ['*']"), "");
    expect!(job(&w, "", "echo [$NATS_URL]"), "stdout": "[]\n");
    w.set("NATS_URL", url("MARKER2"));
    let refusal = w.refused("fleet workers", "INVALID_SETTINGS", "login");
    assert_lacks(&format!("{refusal}{}", worker.log()), "MARKER");
    assert_eq!(Worker::start(&w, "", "").wait(), Some(1));
}
