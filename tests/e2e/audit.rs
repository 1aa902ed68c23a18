//! The audit chain, the history of runs, and detached runs.

use crate::world::*;

#[test]
fn runs_refusals_approvals_and_applies_are_recorded_without_secrets() {
    let mut w = World::new();
    w.set("TOKEN", "MARKER-1");
    w.policy("env_passthrough = [\"TOKEN\"]");
    w.skill(
        "tool",
        "execution_hints: {environment_variables: [TOKEN]}",
        &[("scripts/a.sh", "echo $TOKEN; touch new $SKILL_OUTPUT/out")],
    );
    w.json("run tool -- MARKER-2");
    expect!(w.json("run tool --yes --keep -- MARKER-2"), "stdout": "MARKER-1\n");
    w.kill_daemon();

    let records = w.json("audit");
    assert_eq!(column(&records, "event"), ["ended", "approval", "started", "ended", "apply"]);
    expect!(records, "0/data/status": "needs_approval", "3/data/hashes/skill": (w.json("skills show tool")["content_hash"]), "3/data/protections/0": "landlock");
    for hash in ["policy", "arguments", "output", "changes"] {
        assert_eq!(text(&records[3]["data"]["hashes"][hash]).len(), 64);
    }
    expect!(w.json("audit verify"), "ok": true, "records": 5);
    assert_eq!(w.host_sh("grep -rlaE 'MARKER-[12]' ../blitz || true"), "");
}

#[test]
fn a_changed_or_removed_record_is_noticed() {
    for tampering in [
        "UPDATE audit SET data = replace(data, 'exited', 'failed') WHERE seq = 2",
        "DELETE FROM audit WHERE seq = 2",
        "DELETE FROM audit WHERE seq = 4",
    ] {
        let w = World::new();
        w.ok("exec -- true");
        w.ok("exec -- true");
        w.ok("audit verify");
        assert_eq!(rusqlite::Connection::open(w.home.join("state/blitz.db")).unwrap().execute(tampering, ()), Ok(1));
        w.refused("audit verify", "CORRUPT", "breaks at record");
    }
}

#[test]
fn retention_is_bounded_and_the_chain_still_verifies() {
    let mut w = World::new();
    (0..5).for_each(|_| drop(w.ok("exec -- true")));
    w.settings("[daemon]\nkeep_audit_records = 4");
    w.stop();
    eventually("old records are gone", || w.json("audit verify")["records"] == 4);
}

#[test]
fn a_detached_run_can_be_followed_and_cancelled() {
    let w = World::new();
    let run = w.ok(["exec", "--detach", "--", "sh", "-c", "echo begun; sleep 600"]).trim().to_owned();
    eventually("it has printed", || w.ok(["runs", "logs", &run]) == "begun\n");
    expect!(w.json(["runs", "show", &run]), "status": "running");
    expect!(w.json(["runs", "cancel", &run]), "status": "cancelled");
    assert_eq!(w.ok(["runs", "logs", &run]), "begun\n");
    w.refused("runs show nothing", "NOT_FOUND", "runs list");
}

#[test]
fn a_database_from_a_newer_version_is_left_alone() {
    let mut w = World::new();
    w.ok("exec -- true");
    w.stop();
    rusqlite::Connection::open(w.home.join("state/blitz.db"))
        .unwrap()
        .pragma_update(None, "user_version", 999)
        .unwrap();
    w.refused("runs list", "DAEMON_UNAVAILABLE", "newer blitzd");
}
