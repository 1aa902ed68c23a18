//! Searching a large index, cutting versions, and running one.

use serde_json::json;

use crate::report::{Target, compare, limit};
use crate::rig::{Rig, output};
use crate::{Result, warm};

pub fn measure(rig: &Rig) -> Result {
    let workspace = rig.workspace("workspace", 0)?;
    let entry = |number: usize| {
        let description = format!("Topic {}. {}", number % 100, "What it is for, and when to use it. ".repeat(6));
        let (name, sha256) = (format!("skill-{number}"), "0".repeat(64));
        json!({"name": name, "description": description, "version": "1.2.0", "archive_url": "a.zip", "sha256": sha256})
    };
    let index =
        rig.write("index.json", json!({"version": 1, "skills": Vec::from_iter((0..10_000).map(entry))}).to_string())?;
    output(rig.blitz(&workspace, &["skills", "registry", "add"]).arg(index))?;
    let search = |word| rig.blitz(&workspace, &["skills", "search", word]);
    let [one, all] = rig.race(rig.rounds, "skill-9999", |_| Ok([search("9999"), search("topic")]))?;
    limit("search an index of 10,000 skills", one.median(), "ms", 100.0);
    limit("the same, where all of them match", all.median(), "ms", 100.0);

    for (files, bytes, what) in [
        (2_000, 50_000, "2,000 files, 100 MB"),
        (10_000, 2_000, "10,000 files, 20 MB"),
        (4, 50_000_000, "4 files, 200 MB"),
    ] {
        let folder = |round: usize| format!("skill-{files}-{round}");
        let write = |round: usize, number: usize, salt: &str| {
            let line = format!("{salt} {round:4} {number:8}\n");
            rig.write(format!("{}/assets/{}/{number}", folder(round), number / 50), line.repeat(bytes / line.len()))
        };
        let commands = |round: usize| {
            let (mut cut, mut hash) =
                (rig.blitz(&workspace, &["skills", "cut", "--json"]), rig.command("sh", &rig.path(folder(round))));
            cut.arg(rig.path(folder(round)));
            hash.args(["-ec", "find . -type f -exec sha256sum {} + >/dev/null; echo created"]);
            output(&mut rig.command("sync", &workspace)).map(|_| [hash, cut])
        };
        let [hashing, first] = rig.race(5, "created", |round| {
            rig.write(format!("{}/SKILL.md", folder(round)), "---\nname: large\ndescription: For timing\n---\n")?;
            (0..files).try_for_each(|number| write(round, number, "old").map(drop))?;
            commands(round)
        })?;
        compare(&format!("a first cut of {what}"), &first, "`sha256sum`", &hashing, Target::Within(1.5));
        let [hashing, later] = rig.race(5, "created", |round| write(round, 0, "new").and_then(|_| commands(round)))?;
        compare("the same after one file has changed", &later, "`sha256sum`", &hashing, Target::Within(1.5));
    }

    rig.skill("hello", "hello.py", warm::HELLO)?;
    output(&mut rig.blitz(&workspace, &["skills", "cut", "hello"]))?;
    output(&mut rig.blitz(&workspace, &["release", "create", "one", "--pin", "hello@1"]))?;
    let run = |more: &[&str]| rig.blitz(&workspace, &[&["run", "hello", "--sandbox", &rig.backends[0]], more].concat());
    let [pinned, plain] = rig.race(rig.rounds, "hello", |_| Ok([run(&["--release", "one"]), run(&[])]))?;
    compare("a warm run through a release", &pinned, "the skill's folder", &plain, Target::None);
    Ok(())
}
