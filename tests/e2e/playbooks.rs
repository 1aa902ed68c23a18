//! Playbooks and releases.

use crate::versions::{cut, write_tool};
use crate::world::*;

fn write_playbook(w: &World, description: &str, expected: &str) {
    let text = format!(
        "description = '{description}'\ntrigger = 'Asked: \"how?\"'\ncontext = 'Be brief.'\nscripts = ['tool', 'other/b']\n\
        [[case]]\nscript = 'tool'\nexpect.stdout.contains = '{expected}'"
    );
    w.write("playbooks/daily.toml", text);
}

#[test]
fn only_a_playbook_that_is_promoted_as_it_stands_is_converted() {
    let w = World::new();
    write_tool(&w, "one");
    w.skill_at("skills/other", "", &[("scripts/a.sh", "echo a"), ("scripts/b.sh", "echo b")]);
    write_playbook(&w, "", "two");
    w.write("playbooks/broken.toml", "triger = 1");
    let is_refused = || w.refused("playbook convert daily", "CONFLICT", "playbook promote daily");
    is_refused();
    w.refused("playbook promote daily --yes", "GATE_FAILED", "lacks");
    is_refused();
    w.refused("playbook promote broken", "INVALID_INPUT", "trigger");

    write_playbook(&w, "", "one");
    let promoted = w.json("playbook promote daily --yes");
    expect!(promoted, "promoted": true, "evidence/cases/0/problems": []);
    // Neither the skill's folder nor the description is what was verified.
    write_tool(&w, "edited");
    write_playbook(&w, "Reworded", "one");
    let version = w.json("playbook convert daily");
    expect!(version, "name": "playbook-daily", "origin": "playbook", "status": "ELIGIBLE", "created": true);
    expect!(w.json("playbook convert playbooks/daily.toml"), "created": false, "id": (version["id"]), "evidence": (version["evidence"]));
    expect!(w.json("playbook list"), "0/promoted": false, "1/skill_version_id": (version["id"]));
    expect!(w.json("skills versions playbook-daily@1")[0]["snapshot"]["playbook"],
        "configuration_digest": (promoted["configuration_digest"]), "policy_hashes/1": (promoted["policy_hashes"]["user"]));
    expect!(w.json("skills show playbook-daily@1"), "description": "Asked: \"how?\"");
    assert_has(&w.ok("skills read playbook-daily@1"), "Be brief.");
    assert_eq!(w.ok("run playbook-daily@1 tool/a --yes") + &w.ok("run playbook-daily@1 b --yes"), "one\nb\n");
    w.refused("run playbook-daily@1 other/a --yes", "SCRIPT_NOT_FOUND", "other/b");

    write_tool(&w, "one");
    write_playbook(&w, "", "on");
    is_refused();
    write_playbook(&w, "", "one");
    w.policy("max_timeout_seconds = 9");
    assert_ne!(w.json("playbook promote daily --yes")["configuration_digest"], promoted["configuration_digest"]);
    expect!(w.json("playbook convert daily"), "version": 2);
    w.ok("skills retire tool@1");
    w.refused("run playbook-daily@2 tool --yes", "CONFLICT", "retired");
}

#[test]
fn a_release_pins_versions_of_its_own_workspace_for_good() {
    let w = World::new();
    let (one, two, retired) = (cut(&w, "one"), cut(&w, "two"), cut(&w, "three"));
    w.ok("skills retire tool@3");
    w.skill_at("skills/other", "", &[("scripts/a.sh", "echo other")]);
    w.skill_at("skills/unpinned", "", &[("scripts/a.sh", "")]);
    let other = text(&w.json("skills cut other")["id"]).to_owned();
    let foreign = text(&w.json("skills cut skills/unpinned --workspace ../user")["id"]).to_owned();
    for pin in [&"a".repeat(64), "nonsense", &foreign, &two] {
        w.refused(["release", "create", "r", "--pin", &one, pin], "INVALID_INPUT", pin);
    }
    w.refused(["release", "create", "r", "--pin", &other, &retired], "CONFLICT", &retired);
    let release = w.json(["release", "create", "r1", "--pin", &one, &other]);
    expect!(w.json("release create same --pin other@1 --pin tool@1"), "digest": (release["digest"]), "created": true);
    expect!(w.json(["release", "create", "r1", "--pin", &other, &one, &one]), "created": false);
    w.refused(["release", "create", "r1", "--pin", &two], "CONFLICT", "new name");
    assert_ne!(w.json(["release", "create", "r2", "--pin", &two, &other])["digest"], release["digest"]);
    assert_eq!(column(&w.json("release list"), "name"), ["r1", "same", "r2"]);

    w.skill("tool", "", &[("scripts/a.sh", "echo impostor")]);
    for (name, word) in [("r1", "one\n"), (text(&release["digest"]), "one\n"), ("r2", "two\n")] {
        assert_eq!(w.ok(["run", "--release", name, "tool", "--yes"]), word);
    }
    expect!(w.json("runs list"), "1/hashes/release": (release["digest"]), "1/skill_version": one);
    for skill in ["unpinned", "skills/tool", "tool@2"] {
        w.refused(["run", "--release", "r1", skill, "--yes"], "SKILL_NOT_FOUND", "other, tool");
    }
    w.refused("run --release r9 tool", "NOT_FOUND", "r9");
    w.ok("skills retire tool@1");
    w.refused("run --release r1 tool --yes", "CONFLICT", &one);
    expect!(w.json("release show r1"), "pins/1/status": "RETIRED");
}
