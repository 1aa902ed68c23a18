//! What a pool cannot hide: sustained load, bursts and the first command.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::environments::PANDAS;
use crate::machine::processors;
use crate::report::{Target, compare, figure, limit};
use crate::rig::{Rig, output};
use crate::warm::HELLO;
use crate::{Result, peers};

const BURST: usize = 8;
const WARM_UP: usize = 24;

pub fn measure(rig: &Rig) -> Result {
    let workspace = rig.workspace("workspace", 20)?;
    let hello = rig.skill("hello", "hello.py", HELLO)?;
    let run =
        |skill: &str, backend: &str| rig.blitz(&workspace, &["run", skill, "--yes", "--json", "--sandbox", backend]);
    let backend = &rig.backends[0];

    let mut cold = 0;
    for round in 0..=5 {
        rig.settle()?;
        let burst: Vec<_> =
            (0..BURST).map(|_| run("hello", backend).stdout(Stdio::piped()).spawn()).collect::<std::io::Result<_>>()?;
        for child in burst {
            let result: blitz::RunResult = serde_json::from_slice(&child.wait_with_output()?.stdout)?;
            cold += usize::from(round > 1 && !(result.warm && result.succeeded()));
        }
    }
    limit(&format!("{backend}: runs that were not warm, in 4 bursts of {BURST} after 2"), cold as f64, "runs", 0.0);

    rig.write("workspace/data.csv", "n\n1\n2\n3\n")?;
    rig.write("home/skills/table/requirements.txt", "pandas\n")?;
    let table = rig.skill("table", "table.py", PANDAS)?;
    output(&mut run("table", "landlock"))?;
    let python = Path::new(&rig.client.envs()?[0].path).join("bin/python3");
    for backend in rig.backends.iter().filter(|backend| *backend != "bubblewrap") {
        let is_gvisor = backend == "gvisor";
        // Enough runs to take in the renewal of an image.
        let (hello_case, table_case) = if is_gvisor { ((1.2, 4), (2.5, 8)) } else { ((1.0, 20), (2.0, 8)) };
        let cases: [(_, _, _, [&OsStr; 2], _); 2] = [
            ("one line of Python", "hello", "hello", [rig.python.as_ref(), hello.as_ref()], hello_case),
            ("a pandas script", "table", "sum 6", [python.as_ref(), table.as_ref()], table_case),
        ];
        for (work, skill, expected, argv, (times, length)) in cases {
            // Nothing that an earlier case has left may be at work.
            rig.client.stop()?;
            let peer = || peers::alike(rig, backend, &workspace, &argv);
            let sustain = |count: usize, make: &dyn Fn() -> Result<Command>| {
                rig.sustain(2 * processors(), expected, (0..count).map(|_| make()).collect::<Result<_>>()?)
            };
            let theirs = sustain(rig.rounds * if skill == "table" { 1 } else { length / 2 }, &peer)?;
            let first = sustain(WARM_UP, &|| Ok(run(skill, backend)))?;
            let ours = sustain(rig.rounds * length, &|| Ok(run(skill, backend)))?;
            let name = peers::name_alike(backend);
            compare(
                &format!("{backend}: each of sustained runs of {work}"),
                &ours,
                name,
                &theirs,
                Target::Faster(times),
            );
            compare(
                &format!("each of the {WARM_UP} before those, on a new daemon"),
                &first,
                name,
                &theirs,
                Target::None,
            );
        }
    }

    if backend == "gvisor" {
        let idle = (0..rig.rounds * 2).map(|_| peers::runsc(rig, &workspace, &["true".as_ref()], "none"));
        let floor = rig.sustain(2 * processors(), "", idle.collect::<Result<_>>()?)?;
        figure("processor time for each of sustained `runsc run` of `true`", floor.usage.unwrap_or_default().0, "ms");
        let argv = [rig.python.as_ref(), hello.as_ref()];
        let [first, runsc] = rig.race(10, "hello", |_| {
            rig.client.stop()?;
            Ok([run("hello", backend), peers::runsc(rig, &workspace, &argv, "none")?])
        })?;
        compare(
            "gvisor: the first command, with no daemon running",
            &first,
            "`runsc run`",
            &runsc,
            Target::Within(1.5),
        );
    }
    Ok(())
}
