//! Getting changes back from large workspaces, and diffing and applying many or large ones.

use std::path::Path;

use crate::Result;
use crate::report::{Target, compare, limit};
use crate::rig::{Rig, Samples, output, timed};
use crate::warm::HELLO;

const EDIT: &str = "for name in ('d0/e0/f1.txt', 'd2/e200/f20001.txt', 'd4/e400/f40001.txt'):\n    with open(name, 'a') as file:\n        file.write('more\\n')\n";
const EDIT_ALL: &str = "import glob\nfor name in glob.glob('*/*/*.txt'):\n    with open(name, 'a') as file:\n        file.write('more\\n')\n";

pub fn measure(rig: &Rig) -> Result {
    rig.skill("hello", "hello.py", HELLO)?;
    let edit = rig.skill("edit", "edit.py", EDIT)?;
    let large = rig.workspace("large", 50_000)?;
    let [copying] = rig.race(3, "f40001.txt", |round| {
        let script = format!("cp -r large copy{round} && cd copy{round} && \"$0\" \"$1\" && ! diff -r ../large .");
        let mut command = rig.command("sh", &rig.path(""));
        command.args(["-c", &script]).arg(&rig.python).arg(&edit);
        Ok([command])
    })?;
    for backend in &rig.backends {
        let [ours] = rig.race(rig.rounds, "f40001.txt", |_| {
            Ok([rig.blitz(&large, &["run", "edit", "--json", "--sandbox", backend])])
        })?;
        compare(
            &format!("{backend}: change 3 of 50,000 files"),
            &ours,
            "`cp -r` and `diff -r`",
            &copying,
            Target::Faster(40.0),
        );
    }

    let (empty, huge) = (rig.workspace("empty", 0)?, rig.workspace("huge", 500_000)?);
    for number in 0..500 {
        rig.write(format!("huge/d{}/e{}/.env", number / 10, number * 10), "TOKEN=1\n")?;
    }
    for backend in &rig.backends {
        let time = |workspace: &Path| {
            rig.race(rig.rounds, "hello", |_| Ok([rig.blitz(workspace, &["run", "hello", "--sandbox", backend])]))
        };
        let ([small], [big]) = (time(&empty)?, time(&huge)?);
        compare(
            &format!("{backend}: write nothing in 500,000 files, 500 blocked"),
            &big,
            "an empty workspace",
            &small,
            Target::Within(1.5),
        );
    }

    rig.skill("edit-all", "edit.py", EDIT_ALL)?;
    let ([few_diff, few_apply], [many_diff, many_apply]) = (diff_and_apply(rig, 1_000)?, diff_and_apply(rig, 10_000)?);
    compare("`blitz diff` of 10,000 changed files", &many_diff, "1,000 files", &few_diff, Target::Within(12.0));
    compare("`blitz apply` of 10,000 changed files", &many_apply, "1,000 files", &few_apply, Target::Within(12.0));

    rig.client.stop()?;
    let workspace = rig.workspace("gigabyte", 0)?;
    let run = run_id(rig, &workspace, &["exec", "--json", "--", "sh", "-c", "head -c 1G /dev/urandom > big"])?;
    output(rig.blitz(&workspace, &["diff", &run]).stdout(std::process::Stdio::null()))?;
    for step in ["apply", "undo"] {
        output(&mut rig.blitz(&workspace, &[step, &run]))?;
    }
    limit("the daemon's peak over hold, diff, apply and undo of a 1 GB file", rig.daemon_memory("VmHWM")?, "MB", 100.0);
    Ok(())
}

fn run_id(rig: &Rig, workspace: &Path, arguments: &[&str]) -> Result<String> {
    Ok(serde_json::from_str::<blitz::RunResult>(&output(&mut rig.blitz(workspace, arguments))?)?.run_id)
}

fn diff_and_apply(rig: &Rig, files: usize) -> Result<[Samples; 2]> {
    let workspace = rig.workspace(&format!("changed-{files}"), files)?;
    let mut samples = [Samples::default(), Samples::default()];
    for _ in 0..5 {
        let run = run_id(rig, &workspace, &["run", "edit-all", "--json"])?;
        output(&mut rig.command("sync", &workspace))?;
        rig.settle()?;
        for (step, samples) in ["diff", "apply"].into_iter().zip(&mut samples) {
            samples.times.push(timed(&mut rig.blitz(&workspace, &[step, &run]))?.0);
        }
    }
    Ok(samples)
}
