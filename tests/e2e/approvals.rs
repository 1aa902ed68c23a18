//! Questions that the daemon holds.

use crate::world::*;

fn tier_three(w: &World) -> std::path::PathBuf {
    w.trusted("risky", "execution_hints: {requires_human_approval: true}", &[("scripts/a.sh", "echo ran $1")])
}

fn open_approval(w: &World) -> String {
    eventually("a question is open", || w.json("approvals list")[0].is_object());
    text(&w.json("approvals list")[0]["id"]).into()
}

#[test]
fn tier_three_asks_every_time_and_an_answer_fits_one_request() {
    let w = World::new();
    tier_three(&w);
    assert_eq!(w.ok("run risky --yes -- a"), "ran a\n");
    let asked = w.refused("run risky -- a", "NEEDS_APPROVAL", "every time");
    w.ok(["approvals", "approve", text(&asked["approval"]["id"])]);
    expect!(w.json("run risky -- b"), "status": "needs_approval");
    assert_eq!(w.ok("run risky -- a"), "ran a\n");
    expect!(w.json("run risky -- a"), "status": "needs_approval");
}

#[test]
fn a_run_waits_for_another_terminal_and_holds_no_sandbox() {
    let w = World::new();
    tier_three(&w);
    let run = w.spawn("run risky --wait -- a");
    let id = open_approval(&w);
    assert_eq!(w.sandbox_processes().len(), 0);
    expect!(w.json("runs list"), "0/status": "needs_approval");
    w.ok(["approvals", "approve", &id]);
    assert_eq!(succeeded(feed(run, b"")), "ran a\n");

    let run = w.spawn("run risky --wait");
    w.ok(["approvals", "deny", &open_approval(&w)]);
    let denied = feed(run, b"");
    assert_eq!((denied.status.code(), denied.stdout.len()), (Some(125), 0));
}

#[test]
fn content_that_changes_while_a_run_waits_is_asked_about_again() {
    let w = World::new();
    let folder = tier_three(&w);
    let mut run = w.spawn("run risky --wait");
    let first = open_approval(&w);
    w.write(folder.join("scripts/a.sh"), "echo swapped");
    w.ok(["approvals", "approve", &first]);
    assert_ne!(open_approval(&w), first);
    run.kill().unwrap();
    assert_eq!(run.wait_with_output().unwrap().stdout, b"");
    eventually("the question is withdrawn", || w.json("approvals list")[0].is_null());
}

#[test]
fn ids_are_distinct_not_derived_from_the_request_and_stable_while_open() {
    let mut w = World::new();
    tier_three(&w);
    let request_id = |w: &World, word: &str| text(&w.json(["run", "risky", "--", word])["approval"]["id"]).to_owned();
    let (first_id, other_id) = (request_id(&w, "a"), request_id(&w, "b"));
    assert_ne!(first_id, other_id);
    assert_eq!(request_id(&w, "a"), first_id);
    w.stop();
    assert_ne!(request_id(&w, "a"), first_id);
    w.refused(["approvals", "approve", &first_id], "NOT_FOUND", &first_id);
}

#[test]
fn an_approval_is_bound_to_values_that_its_text_abbreviates_or_omits() {
    let mut w = World::new();
    w.policy("env_passthrough = ['TARGET']");
    let hints = "execution_hints: {requires_human_approval: true, environment_variables: [TARGET]}";
    w.trusted("deploy", hints, &[("scripts/a.sh", "echo $TARGET")]);
    w.set("TARGET", "staging");
    w.ok(["approvals", "approve", text(&w.json("run deploy --memory 1G")["approval"]["id"])]);
    expect!(w.json("run deploy --memory 2G"), "status": "needs_approval");
    w.set("TARGET", "production");
    expect!(w.json("run deploy --memory 1G"), "status": "needs_approval");
    w.set("TARGET", "staging");
    assert_eq!(w.ok("run deploy --memory 1G"), "staging\n");
}
