//! A very large skill, and very many skills.

use crate::report::limit;
use crate::rig::Rig;
use crate::{Result, warm};

pub fn measure(rig: &Rig) -> Result {
    for number in 0..2_000 {
        rig.write(
            format!("home/skills/large/assets/{}/{number}.txt", number / 50),
            format!("{number:9}\n").repeat(5_243),
        )?;
        let front_matter =
            format!("---\nname: skill-{number}\ndescription: {}\n---\nInstructions.\n", "What it is for. ".repeat(12));
        rig.write(format!("home/skills/skill-{number}/SKILL.md"), front_matter)?;
        rig.write(format!("home/skills/skill-{number}/scripts/main.py"), format!("print({number})\n"))?;
    }
    let script = rig.skill("large", "hello.py", warm::HELLO)?;
    warm::against_peers(rig, "a skill of 2,000 files and 100 MB, among 2,000 skills", "large", &script)?;
    let workspace = rig.workspace("workspace", 0)?;
    let [text, json] = rig.race(rig.rounds, "skill-1999", |_| {
        Ok([&["skills", "list"][..], &["skills", "list", "--json"]].map(|words| rig.blitz(&workspace, words)))
    })?;
    limit("`blitz skills list` of 2,000 skills", text.median(), "ms", 50.0);
    limit("the same with `--json`", json.median(), "ms", 50.0);
    Ok(())
}
