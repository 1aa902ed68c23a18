//! The other commands that people wait for, beside the usual tools for the same work.

use std::path::Path;
use std::process::Command;

use crate::report::{Target, compare, figure};
use crate::rig::{Rig, output};
use crate::{Result, peers, warm};

const CASES: usize = 20;

/// blitz is `$0`. Both sides of a race have this shell around them.
fn sh(rig: &Rig, cwd: &Path, code: &str) -> Command {
    let mut command = rig.command("sh", cwd);
    command.args(["-ec", &format!("{{ {code}; }} >/dev/null; echo done"), env!("CARGO_BIN_EXE_blitz")]);
    command
}

pub fn measure(rig: &Rig) -> Result {
    for files in [5, 2_000] {
        share(rig, files)?;
        review(rig, files)?;
    }
    let workspace = rig.workspace("empty", 0)?;
    let case = |number| format!("[[case]]\nname = 'c{number}'\nexpect.stdout.contains = 'hello'\n");
    rig.write("home/skills/tested/evals.toml", String::from_iter((0..CASES).map(case)))?;
    let [ours, theirs] = rig.race(3, "", |round| {
        let script = rig.skill("tested", "hello.py", &format!("{}# {round}", warm::HELLO))?;
        output(&mut rig.blitz(&workspace, &["skills", "cut", "tested"]))?;
        let peer = peers::alike(rig, &rig.backends[0], &workspace, &[rig.python.as_ref(), script.as_ref()])?;
        Ok([rig.blitz(&workspace, &["skills", "promote", "tested@head", "--yes", "--json"]), peer])
    })?;
    let name = format!("{} of one", peers::name_alike(&rig.backends[0]));
    compare(&format!("promote a version with {CASES} eval cases"), &ours, &name, &theirs, Target::None);

    let runs = (0..1_000).map(|_| rig.blitz(&workspace, &["exec", "--sandbox", "landlock", "echo", "done"]));
    rig.sustain(2, "done", runs.collect())?;
    for words in ["runs list", "audit verify", "doctor"] {
        let [time] = rig.race(5, "", |_| Ok([rig.blitz(&workspace, &Vec::from_iter(words.split(' ')))]))?;
        figure(&format!("`blitz {words}`, after 1,000 runs"), time.median(), "ms");
    }
    Ok(())
}

fn text(number: usize) -> String {
    String::from_iter((0..400).map(|line| format!("line {line} of {}\n", (number + 1) * 7919 % (line + 997))))
}

fn commit(rig: &Rig, folder: &Path) -> Result {
    let code = "git init -q; git add -A; git -c user.name=bench -c user.email=bench@localhost commit -qm all";
    output(&mut sh(rig, folder, code)).map(drop)
}

fn share(rig: &Rig, files: usize) -> Result {
    let (name, top) = (format!("shared-{files}"), rig.workspace(&format!("share-{files}"), 0)?);
    rig.write(top.join(&name).join("SKILL.md"), format!("---\nname: {name}\ndescription: For timing\n---\n"))?;
    for number in 0..files {
        rig.write(top.join(format!("{name}/assets/{}/{number}.txt", number / 50)), text(number))?;
    }
    let race = |work: &str, peer: &str, reset: &str, codes: [&str; 2]| -> Result {
        let [ours, theirs] = rig.race(5, "done", |_| {
            output(&mut sh(rig, &top, &format!("{reset}; rm -rf theirs; sync")))?;
            Ok(codes.map(|code| sh(rig, &top, code)))
        })?;
        compare(&format!("{work} a skill of {files} files"), &ours, peer, &theirs, Target::Faster(2.0));
        Ok(())
    };
    let (pack, zip) = (format!("$0 skills pack ./{name} --name {name}"), format!("zip -qr theirs/a.zip {name}"));
    race(
        "pack",
        "`zip`, `sha256sum`",
        "rm -rf registry",
        [&pack, &format!("mkdir theirs; {zip}; sha256sum theirs/a.zip")],
    )?;
    output(&mut sh(rig, &top, "$0 skills registry add ./registry"))?;
    let uninstall = format!("$0 skills uninstall {name} || true");
    let (install, unzip) =
        (format!("$0 skills install {name}/{name}"), "sha256sum registry/*.zip; unzip -q registry/*.zip -d theirs");
    race("install", "`sha256sum`, `unzip`", &uninstall, [&install, unzip])?;
    commit(rig, &top.join(&name))?;
    let (install, clone) =
        (format!("$0 skills install ./{name}"), format!("git clone -q --depth 1 file://$PWD/{name} theirs"));
    race("install from git", "`git clone --depth 1`", &uninstall, [&install, &clone])
}

fn review(rig: &Rig, files: usize) -> Result {
    let [ours, theirs] = ["ours", "theirs"].map(|side| rig.path(format!("review-{files}-{side}")));
    for folder in [&ours, &theirs] {
        (0..files).try_for_each(|number| rig.write(folder.join(format!("{number}.txt")), text(number)).map(drop))?;
        commit(rig, folder)?;
    }
    let edit = "sed -i 100s/line/LINE/ *.txt";
    let result = output(&mut rig.blitz(&ours, &["exec", "--json", "--sandbox", "landlock", "sh", "-c", edit]))?;
    let run = serde_json::from_str::<blitz::RunResult>(&result)?.run_id;
    output(&mut sh(rig, &theirs, &format!("{edit}; git diff > ../patch")))?;
    let both = |own: &str, git: &str| [sh(rig, &ours, &format!("$0 {own} {run}")), sh(rig, &theirs, git)];
    let [diff, git_diff] = rig.race(5, "done", |_| Ok(both("diff", "git diff")))?;
    compare(&format!("`diff` of {files} edited files"), &diff, "`git diff`", &git_diff, Target::Faster(2.0));
    output(&mut sh(rig, &theirs, "git checkout -q ."))?;
    // Theirs is flushed to disk too.
    let [apply, git_apply, undo, git_undo] = rig.race(5, "done", |_| {
        let ([a, b], [c, d]) =
            (both("apply", "git apply ../patch; sync -f ."), both("undo", "git apply -R ../patch; sync -f ."));
        Ok([a, b, c, d])
    })?;
    compare("`apply` of those", &apply, "`git apply`, `sync`", &git_apply, Target::Faster(2.0));
    compare("`undo` of those", &undo, "`git apply -R`, `sync`", &git_undo, Target::Faster(2.0));
    Ok(())
}
