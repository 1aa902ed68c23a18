//! Building and finding environments, and scripts whose interpreter has imported ahead.

use std::ffi::OsStr;

use crate::report::{Target, compare, limit};
use crate::rig::{Rig, Samples, output, timed};
use crate::warm::HELLO;
use crate::{Result, peers};

pub const PANDAS: &str = "import pandas as pd\n\nprint('sum', pd.read_csv('data.csv')['n'].sum())\n";

pub fn measure(rig: &Rig) -> Result {
    let workspace = rig.workspace("workspace", 20)?;
    rig.write("workspace/data.csv", "n\n1\n2\n3\n")?;
    rig.write("home/skills/table/requirements.txt", "pandas\n")?;
    let script = rig.skill("table", "table.py", PANDAS)?;
    let run = |backend: &str| rig.blitz(&workspace, &["run", "table", "--yes", "--sandbox", backend]);

    // Both start from an empty cache. A first build, which is not counted, fills the index's own.
    for (backend, target) in [("bubblewrap", Target::Within(1.5)), ("gvisor", Target::None)] {
        let (mut ours, mut theirs) = (Samples::default(), Samples::default());
        for round in (0..4).filter(|_| rig.backends.iter().any(|each| each == backend)) {
            let folder = format!("peer-{backend}-{round}");
            let steps = "uv venv -q --cache-dir $1.cache -p $0 $1 && uv pip install -q --cache-dir $1.cache -p $1 --compile-bytecode pandas";
            let mut uv = rig.command("sh", &rig.path(""));
            uv.args(["-c", steps]).arg(&rig.python).arg(&folder);
            output(&mut rig.blitz(&workspace, &["envs", "prune", "--all"]))?;
            let build =
                rig.blitz(&workspace, &["exec", "--yes", "--sandbox", backend, "--with", "pandas", "--", "true"]);
            for (samples, mut command) in [(&mut theirs, uv), (&mut ours, build)] {
                output(&mut rig.command("sync", &workspace))?;
                rig.settle()?;
                samples.times.extend(Some(timed(&mut command)?.0).filter(|_| round > 0));
            }
        }
        if !ours.times.is_empty() {
            compare(
                &format!("{backend}: build an environment with pandas"),
                &ours,
                "`uv venv`, `uv pip install`",
                &theirs,
                target,
            );
        }
    }

    let backend = &rig.backends[0];
    output(&mut run(backend))?;
    let python = std::path::PathBuf::from(&rig.client.envs()?[0].path).join("bin/python3");
    let [ours, bare, uv] = rig.race(rig.rounds / 2, "sum 6", |_| {
        let mut uv = rig.command("uv", &workspace);
        uv.args(["run", "-q", "--no-project", "--compile-bytecode", "--with", "pandas", "--cache-dir"])
            .arg(rig.path("uv"));
        uv.arg("--python").arg(&rig.python).arg(&script);
        Ok([run(backend), peers::bare(rig, &workspace, &[python.as_ref(), script.as_ref()]), uv])
    })?;
    compare(
        &format!("{backend}: a repeated script that imports pandas"),
        &ours,
        "the same environment, no sandbox",
        &bare,
        Target::Faster(4.0),
    );

    compare("the same", &ours, "`uv run`, no sandbox", &uv, Target::Faster(2.0));

    // The same script and sandbox, with and without an environment to find.
    rig.skill("hello", "hello.py", HELLO)?;
    let hello = |more: &[&str]| rig.blitz(&workspace, &[&["run", "hello", "--sandbox", "landlock"], more].concat());
    let [with, without] = rig.race(rig.rounds, "hello", |_| Ok([hello(&["--with", "pandas"]), hello(&[])]))?;
    limit("what a built environment adds to a run", with.median() - without.median(), "ms", 1.0);

    let typed = rig.skill("typed", "hello.ts", "const word: string = 'hello'; console.log(word)\n")?;
    let plain = rig.write("hello.js", "const word = 'hello'; console.log(word)\n")?;
    for node in [None].into_iter().chain(rig.node.as_deref().map(Some)) {
        let argv: [&OsStr; 2] = node.map_or(["node".as_ref(), plain.as_ref()], |node| [node.as_ref(), typed.as_ref()]);
        let version = output(rig.command(argv[0], &workspace).arg("--version"))?;
        let [ours, bare] = rig.race(rig.rounds, "hello", |_| {
            let mut ours = rig.blitz(&workspace, &["run", "typed", "--yes", "--sandbox", backend]);
            ours.envs(node.and_then(|node| Some(("PATH", format!("{}:/usr/bin", node.parent()?.display())))));
            Ok([ours, peers::bare(rig, &workspace, &argv)])
        })?;
        let peer = if node.is_some() { "`node`, no sandbox" } else { "`node` on the same as JavaScript, no sandbox" };
        compare(
            &format!("{backend}: one line of TypeScript, Node {}", version.trim()),
            &ours,
            peer,
            &bare,
            Target::Faster(2.0),
        );
        let envs = rig.client.envs()?;
        let loaders = envs.iter().map(|env| std::path::Path::new(&env.path).join("node_modules/tsx/dist/loader.mjs"));
        if let Some(loader) = { loaders }.find(|path| node.is_none() && path.exists()) {
            let argv: [&OsStr; 4] = [argv[0], "--import".as_ref(), loader.as_ref(), typed.as_ref()];
            let [ours, bare] = rig.race(rig.rounds / 2, "hello", |_| {
                let ours = rig.blitz(&workspace, &["run", "typed", "--yes", "--sandbox", backend]);
                Ok([ours, peers::bare(rig, &workspace, &argv)])
            })?;
            compare("the same", &ours, "`node --import tsx`, no sandbox", &bare, Target::Faster(2.0));
        }
    }
    Ok(())
}
