//! Trust is remembered by content.

use crate::world::*;

const HELLO: &[(&str, &str)] = &[("scripts/hello.py", "print('hello')"), ("data/table", "1")];

#[test]
fn yes_answers_once_and_trust_for_good() {
    let mut w = World::new();
    w.skill("new", "", HELLO);
    expect!(w.refused("run new", "NEEDS_APPROVAL", "blitz skills trust new"), "status": "needs_approval", "exit_code": 125, "stdout": "");
    assert_eq!(w.ok("run new --yes"), "hello\n");
    expect!(w.json("run new"), "status": "needs_approval");
    w.ok("skills trust new --yes");
    w.kill_daemon();
    assert_eq!(w.ok("run new"), "hello\n");
    w.ok("skills untrust new");
    expect!(w.json("run new"), "status": "needs_approval");
}

#[test]
fn any_change_to_a_file_a_link_or_a_mode_asks_again() {
    let w = World::new();
    let folder = w.skill_at("skills/tool", "", HELLO);
    let changes = [
        "cp -p data/table ../time; echo -n 2 > data/table; touch -r ../time data/table",
        "chmod +x scripts/hello.py",
        "ln -s table data/link",
        "ln -sfn other data/link",
        "touch data/new",
        "rm data/new",
    ];
    for change in changes {
        w.ok("skills untrust tool");
        w.ok("skills trust tool --yes");
        assert_eq!(w.ok("run tool"), "hello\n");
        w.host_sh(&format!("cd {}; {change}", folder.display()));
        expect!(w.json("run tool"), "status": "needs_approval");
    }
}

#[test]
fn the_reviewed_bytes_run_even_if_the_folder_changes_meanwhile() {
    let w = World::new();
    let folder = w.trusted(
        "slow",
        "",
        &[("scripts/a.sh", "echo begun; read -r line; cat $SKILL_DIR/data"), ("data", "reviewed")],
    );
    let mut run = w.spawn("run slow");
    next_line(&mut run);
    w.write(folder.join("data"), "changed!");
    assert_eq!(succeeded(feed(run, b"\n")), "reviewed");
}

#[test]
fn a_review_shows_what_a_script_gets_and_then_what_has_changed() {
    let w = World::new();
    w.policy("network_allow = [\"tool\"]");
    let declared = "execution_hints: {environment_variables: [TOKEN], custom_hints: {network: 'true'}}\n\
                    scripts: [{relative_path: scripts/hello.py, dependencies: ['requests>=2']}]";
    let folder = w.trusted("tool", declared, HELLO);
    let review = w.ok("skills review tool");
    ["print('hello')", "requests>=2", "any public address", "TOKEN (withheld"]
        .iter()
        .for_each(|part| assert_has(&review, part));
    w.write(folder.join("scripts/hello.py"), "print('goodbye')");
    let review = w.ok("skills review tool");
    ["-print('hello')", "+print('goodbye')"].iter().for_each(|part| assert_has(&review, part));
}

#[test]
fn trusting_a_project_trusts_its_skills_as_they_stand() {
    let w = World::new();
    w.skill_at("skills/one", "", HELLO);
    w.skill_at(".agents/skills/two", "", HELLO);
    let status = |name: &str| text(&w.json(["run", name])["status"]).to_owned();
    assert_eq!(status("one"), "needs_approval");
    w.ok("trust --yes");
    w.write(".agents/skills/two/data/table", "2");
    assert_eq!(["one", "two"].map(status), ["exited", "needs_approval"]);
    w.write(".blitz/settings.toml", "# changed");
    assert_eq!(status("one"), "needs_approval");
    w.ok("trust --yes");
    assert_eq!(status("one"), "exited");
    w.ok("trust --revoke");
    assert_eq!(status("one"), "needs_approval");
}
