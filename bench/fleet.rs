//! One worker and its broker, on this machine, beside the worker's daemon alone.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use blitz::RunRequest;
use serde_json::{Value, json};

use crate::Result;
use crate::machine::{cpu_of, processors};
use crate::report::{Target, compare, figure, limit};
use crate::rig::{Rig, output};
use crate::warm::HELLO;

/// Killed when it is dropped.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Also gives its address.
fn start_broker(rig: &Rig) -> Result<(Server, String)> {
    let mut command = rig.command("nats-server", &rig.path(""));
    command.args("-js -a 127.0.0.1 -p -1 -sd . --ports_file_dir .".split(' ')).stderr(Stdio::null());
    let (broker, began) = (Server(command.spawn().map_err(|error| format!("nats-server: {error}"))?), Instant::now());
    while began.elapsed() < Duration::from_secs(10) {
        let ports =
            std::fs::read_to_string(rig.path(format!("nats-server_{}.ports", broker.0.id()))).unwrap_or_default();
        if let Some(url) = ports.parse::<Value>().unwrap_or_default()["nats"][0].as_str() {
            return Ok((broker, url.into()));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err("nats-server did not start".into())
}

pub fn measure(rig: &Rig) -> Result {
    let (broker, url) = start_broker(rig)?;
    let blitz = |cwd: &Path, words: &[&str]| -> Command {
        let mut command = rig.blitz(cwd, words);
        command.env("NATS_URL", &url);
        command
    };
    rig.skill("hello", "hello.py", HELLO)?;
    let workspace = rig.workspace("workspace", 20)?;
    let worker = Server(blitz(&workspace, &["worker"]).stderr(Stdio::null()).spawn()?);
    let model = blitz(&workspace, &[]);
    let env = model.get_envs().filter_map(|(name, value)| Some((name.to_str()?.into(), value?.into()))).collect();
    let alone =
        RunRequest { skill: Some("hello".into()), workspace: Some((&workspace).into()), env, ..RunRequest::default() };

    for backend in rig.backends.iter().filter(|backend| *backend != "bubblewrap") {
        let pair = |cwd: &Path| {
            [&["fleet", "submit"][..], &["run"]]
                .map(|how| blitz(cwd, &[how, &["hello", "--sandbox", backend]].concat()))
        };
        let [job, run] = rig.race(rig.rounds, "hello", |_| Ok(pair(&workspace)))?;
        compare(&format!("{backend}: one job"), &job, "`blitz run`", &run, Target::None);
        limit("what the fleet adds to that", job.median() - run.median(), "ms", 10.0);

        // The submitter and the broker share the worker's processors, and count against it.
        let count = rig.rounds * if backend == "gvisor" { 4 } else { 30 };
        let batch = rig.write("batch", format!("{}\n", json!({"skill": "hello", "sandbox": backend})).repeat(count))?;
        let (brokers, workers) = (cpu_of(broker.0.id()), cpu_of(worker.0.id()));
        let through = rig.in_bulk(count as f64, rig.baseline, || {
            let printed = output(blitz(&workspace, &["fleet", "submit", "--json", "--batch"]).arg(&batch))?;
            (printed.matches("\"hello\\n\"").count() == count).then_some(()).ok_or("a result is wrong".into())
        })?;
        let [brokers, workers] =
            [cpu_of(broker.0.id()) - brokers, cpu_of(worker.0.id()) - workers].map(|cpu| cpu / count as f64);
        let (request, at_once) = (&RunRequest { sandbox: Some(backend.clone()), ..alone.clone() }, processors() + 1);
        let share =
            || (0..count / at_once).all(|_| rig.client.run(request).is_ok_and(|result| result.stdout == "hello\n"));
        let direct = rig.in_bulk((count / at_once * at_once) as f64, rig.baseline, || {
            let all = std::thread::scope(|scope| {
                Vec::from_iter((0..at_once).map(|_| scope.spawn(share)))
                    .into_iter()
                    .all(|thread| thread.join().is_ok_and(|ok| ok))
            });
            all.then_some(()).ok_or("a run failed".into())
        })?;
        compare(
            &format!("{backend}: each of a batch of {count}"),
            &through,
            "the daemon alone",
            &direct,
            Target::Faster(0.8),
        );
        figure("the broker's processor time for each", brokers, "ms");
        figure("the worker's own", workers, "ms");
    }

    let large = rig.workspace("large", 10_000)?;
    output(rig.command("sh", &large).args(["-c", "head -c 100M /dev/urandom > data"]))?;
    let run = |how: &[&str]| blitz(&large, &[how, &["hello", "--sandbox", &rig.backends[0]]].concat());
    let [job, local] = rig.race(5, "hello", |_| Ok([run(&["fleet", "submit"]), run(&["run"])]))?;
    compare("one job with 10,000 files and 100 MB that the worker has", &job, "`blitz run`", &local, Target::None);
    Ok(())
}
