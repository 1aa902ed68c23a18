//! A one-line script, with the daemon up and the pool filled.

use crate::report::{Target, compare, figure, limit};
use crate::rig::{Rig, output};
use crate::{Result, peers};

pub const HELLO: &str = "print('hello')\n";

pub fn measure(rig: &Rig) -> Result {
    let script = rig.skill("hello", "hello.py", HELLO)?;
    against_peers(rig, "one line of Python", "hello", &script)?;
    if rig.backends.iter().any(|backend| backend == "gvisor") {
        let [ours, runsc] = rig.race(rig.rounds, "hello", |round| {
            let workspace = rig.workspace(&format!("unseen-{round}"), 20)?;
            rig.write(format!("skill-{round}/SKILL.md"), "---\nname: unseen\ndescription: New\n---\n")?;
            let script = rig.write(format!("skill-{round}/scripts/main.py"), format!("print('hello', {round})\n"))?;
            let ours = rig.blitz(&workspace, &["run", &format!("../skill-{round}"), "--yes", "--sandbox", "gvisor"]);
            Ok([ours, peers::runsc(rig, &workspace, &[rig.python.as_ref(), script.as_ref()], "none")?])
        })?;
        compare("gvisor: a script and workspace never seen before", &ours, "`runsc run`", &runsc, Target::Faster(8.0));
    }
    let workspace = rig.workspace("workspace", 20)?;
    for shell in ["bash", "sh"].into_iter().filter(|_| rig.backends.iter().any(|backend| backend == "gvisor")) {
        let script = rig.skill(shell, "hello.sh", &format!("#!/bin/{shell}\necho hello\n"))?;
        let [ours, runsc] = rig.race(rig.rounds, "hello", |_| {
            let peer = peers::runsc(rig, &workspace, &[shell.as_ref(), script.as_ref()], "none")?;
            Ok([rig.blitz(&workspace, &["run", shell, "--sandbox", "gvisor"]), peer])
        })?;
        compare(&format!("gvisor: one line of {shell}"), &ours, "`runsc run`", &runsc, Target::Faster(10.0));
    }
    for backend in &rig.backends {
        let [ours, theirs] = rig.race(rig.rounds, "hello", |_| {
            let peer = peers::alike(rig, backend, &workspace, &["echo".as_ref(), "hello".as_ref()])?;
            Ok([rig.blitz(&workspace, &["exec", "--sandbox", backend, "echo", "hello"]), peer])
        })?;
        compare(&format!("{backend}: `exec echo`"), &ours, peers::name_alike(backend), &theirs, Target::Faster(2.0));
    }
    let run = |backend: &str| rig.blitz(&workspace, &["run", "hello", "--sandbox", backend]);
    let [spaced] = rig.race(rig.rounds * 5, "hello", |_| Ok([run(&rig.backends[0])]))?;
    let work = format!("{}: p99 of {} spaced runs, over their median", rig.backends[0], spaced.times.len());
    limit(&work, spaced.quantile(0.99) / spaced.median(), "×", 3.0);
    let argv = [rig.python.as_ref(), script.as_ref()];
    for (name, backend, peer) in peers::OTHERS {
        if peer(rig, &workspace, &argv).and_then(|mut command| output(&mut command)).is_err() {
            eprintln!("{name} is not installed, or does not work.");
            continue;
        }
        let [ours, theirs] = rig.race(10, "hello", |_| Ok([run(backend), peer(rig, &workspace, &argv)?]))?;
        compare(&format!("{backend}: one line of Python"), &ours, name, &theirs, Target::Faster(2.0));
    }
    rig.settle()?;
    limit("the idle daemon after all this, without its pool", rig.daemon_memory("VmRSS")?, "MB", 20.0);
    figure("of that, what is not pages of program files", rig.daemon_memory("RssAnon")?, "MB");
    Ok(())
}

/// The targets for a warm run, for a skill whose one script prints "hello".
pub fn against_peers(rig: &Rig, work: &str, skill: &str, script: &std::path::Path) -> Result {
    let workspace = rig.workspace("workspace", 20)?;
    let argv = [rig.python.as_ref(), script.as_ref()];
    for backend in &rig.backends {
        let ours = || rig.blitz(&workspace, &["run", skill, "--sandbox", backend]);
        let work = format!("{backend}: {work}");
        if backend == "gvisor" {
            let [ours, bare, runsc] = rig.race(rig.rounds, "hello", |_| {
                Ok([ours(), peers::bare(rig, &workspace, &argv), peers::runsc(rig, &workspace, &argv, "none")?])
            })?;
            compare(&work, &ours, "`runsc run`", &runsc, Target::Faster(20.0));
            compare(&work, &ours, "`python3`, no sandbox", &bare, Target::Faster(1.0));
        } else {
            let [ours, bwrap] =
                rig.race(rig.rounds, "hello", |_| Ok([ours(), peers::bwrap(rig, &workspace, &argv, &[])]))?;
            compare(&work, &ours, "`bwrap python3`", &bwrap, Target::Faster(2.0));
        }
    }
    Ok(())
}
