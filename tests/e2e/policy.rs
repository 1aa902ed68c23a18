//! Settings, and what they make of a run.

use crate::world::*;

const HELLO: &[(&str, &str)] = &[("scripts/hello.py", "print('hello')")];

#[test]
fn tiers_follow_the_skill_and_the_policy() {
    let w = World::new();
    let bypass = "hitl_tier: TIER_0_BYPASS_ALL, allow_hitl_bypass: true";
    let cases = [
        ("", "", 2),
        ("", "min_hitl_tier = 3", 3),
        ("hitl_tier: TIER_1_AUTO_READ", "", 2),
        ("hitl_tier: HITL_POLICY_TIER_1_AUTO_READ", "min_hitl_tier = 1", 1),
        ("hitl_tier: TIER_1_AUTO_READ, requires_human_approval: true", "", 3),
        (bypass, "", 3),
        ("hitl_tier: TIER_0_BYPASS_ALL", "allow_hitl_bypass = true", 3),
        (bypass, "allow_hitl_bypass = true", 0),
    ];
    for (hints, policy, tier) in cases {
        w.policy(policy);
        w.trusted("tiered", &format!("execution_hints: {{{hints}}}"), HELLO);
        expect!(w.json("run tiered"), "tier": tier, "status": (if tier == 3 { "needs_approval" } else { "exited" }));
    }
}

#[test]
fn the_system_caps_the_user_and_a_project_only_tightens() {
    let mut w = World::new();
    let etc = w.own_etc();
    w.trusted("both", "", &[("scripts/a.py", "print(1)"), ("scripts/b.sh", "sleep 60")]);
    w.policy("max_timeout_seconds = 600\nlanguages = [\"python\", \"shell\"]");
    w.write(etc.join("blitz/config.toml"), "[skills.policy]\nmax_timeout_seconds = 1\n");
    expect!(w.json("run both b --timeout 100"), "status": "timed_out");

    w.write(".blitz/settings.toml", "[skills.policy]\nlanguages = [\"shell\", \"javascript\"]\nsandbox = \"bubblewrap\"\nallowed_paths = [\".env\"]\n[skills.grants.both]\nenv = [\"HOME\"]");
    w.write(".env", "MARKER");
    w.refused("run both a --sandbox os --yes", "POLICY_DENIED", "languages");
    w.refused("exec --sandbox os -- node -v", "POLICY_DENIED", "javascript");
    w.refused("run both b --sandbox landlock", "POLICY_DENIED", "weaker than bubblewrap");
    let result = w.json("exec --sandbox os -- cat .env");
    expect!(result, "stdout": "", "exit_code": 1);
    assert_has(text(&result["notes"][0]), "can only tighten");
    assert_has(&w.ok("doctor"), "script a is blocked");
}

#[test]
fn a_mistake_in_the_settings_is_named_and_nothing_runs() {
    let w = World::new();
    w.policy("\nmax_timeout_second = 5");
    assert_has(
        text(&w.refused("exec -- true", "INVALID_SETTINGS", "Did you mean `max_timeout_seconds`")["error"]["message"]),
        "line 3",
    );
    w.policy("network = \"open\"");
    w.refused("exec -- true", "INVALID_SETTINGS", "allowlist");
    w.settings("\u{feff}[skills.policy]\r\n\r\nlanguages = []\r\n");
    w.refused("exec -- true", "POLICY_DENIED", "languages");
}

#[test]
fn only_variables_that_are_asked_for_and_allowed_pass() {
    let mut w = World::new();
    ["GH_TOKEN", "GH_HOST", "AWS_KEY"].into_iter().for_each(|name| w.set(name, "set"));
    w.policy("env_passthrough = [\"GH_*\"]");
    w.trusted(
        "asks",
        "execution_hints: {environment_variables: [GH_TOKEN, AWS_KEY]}",
        &[("scripts/a.sh", "echo $GH_TOKEN,$GH_HOST,$AWS_KEY")],
    );
    expect!(w.json("run asks"), "stdout": "set,,\n", "withheld_env": ["AWS_KEY"]);
    assert_has(&lossy(&w.output("run asks").stderr), "withheld AWS_KEY");
    w.refused("exec --skill asks -- printenv GH_TOKEN", "NEEDS_APPROVAL", "variables of asks");
    assert_eq!(w.ok("exec --skill asks --yes -- printenv GH_TOKEN"), "set\n");
}

#[test]
fn another_skill_that_takes_a_granted_name_gets_nothing_unasked() {
    let mut w = World::new();
    w.set("TOKEN", "set");
    w.settings("[skills.grants.deploy]\nenv = [\"TOKEN\"]");
    w.trusted("deploy", "", &[("scripts/a.sh", "echo $TOKEN")]);
    assert_eq!(w.ok("run deploy"), "set\n");
    w.skill_at("skills/deploy", "", &[("scripts/a.sh", "echo took $TOKEN")]);
    w.ok("trust --yes");
    expect!(w.json("run skills/deploy"), "status": "needs_approval", "approval/questions/0/kind": "name");
}

#[test]
fn deny_tools_covers_both_ways_to_ask_for_one() {
    let w = World::new();
    w.policy("deny_tools = [\"Bash:rm*\", \"Web*\"]");
    for (front_matter, allowed) in [
        ("allowed-tools: Read Bash(git:*)", true),
        ("allowed-tools: Read Bash(git:*, rm:*)", false),
        ("tool_requirements: [{name: WebSearch}]", false),
        ("tool_requirements: [{name: Bash, scopes: ['rm -r']}]", false),
    ] {
        w.skill("tools", front_matter, HELLO);
        expect!(w.json("run tools --yes"), "status": (if allowed { "exited" } else { "refused" }));
        expect!(w.json("skills show tools"), "scripts/0/allowed": allowed);
    }
}

#[test]
fn trusted_hashes_let_only_those_run_and_only_the_user_waives_the_review() {
    let w = World::new();
    w.skill("listed", "", HELLO);
    w.trusted("other", "", HELLO);
    let list = format!("[skills.policy]\ntrusted_hashes = [{}]", w.json("skills show listed")["content_hash"]);
    w.write(".blitz/settings.toml", &list);
    expect!(w.json("run listed"), "status": "needs_approval");
    w.settings(&list);
    assert_eq!(w.ok("run listed"), "hello\n");
    w.refused("run other --yes", "POLICY_DENIED", "trusted_hashes");
    w.refused("exec --yes -- true", "POLICY_DENIED", "trusted_hashes");
}

#[test]
fn blocked_paths_add_to_the_list_and_allowed_paths_lift_from_it() {
    let w = World::new();
    w.host_sh("mkdir private; touch private/a notes.secret test.pem real.pem");
    w.policy("blocked_paths = [\"private\", \"*.secret\"]\nallowed_paths = [\"test.pem\"]");
    expect!(w.sh("ls"), "stdout": "test.pem\n");
}

#[test]
fn packages_and_hosts_are_judged_before_anything_is_fetched() {
    let w = World::new();
    for package in ["https://example.com/a.whl", "./local", "--pre", "a @ git+https://example.com/a"] {
        w.refused(["exec", "--yes", &format!("--with={package}"), "--", "true"], "POLICY_DENIED", "plain");
    }
    w.refused("exec --yes --with-npm a@github:me/a -- true", "POLICY_DENIED", "plain");
    w.policy("network = \"none\"\n[skills.policy.packages]\ndeny = [\"Bad_Name\"]\nallow = [\"bad*\", \"good\"]\nrequire_hashes = true\n[skills.policy.packages.npm]\nrequire_exact = true");
    w.refused("exec --yes --with bad.name -- true", "POLICY_DENIED", "is denied");
    w.refused("exec --yes --with other -- true", "POLICY_DENIED", "allow list");
    w.refused("exec --yes --with good==1 -- true", "POLICY_DENIED", "require_hashes");
    w.refused("exec --yes --with-npm a@^1 -- true", "POLICY_DENIED", "require_exact");
    w.refused("exec --yes --allow-host localhost:1 -- true", "POLICY_DENIED", "network = \"none\"");
    w.trusted("online", "execution_hints: {custom_hints: {network: 'true'}}", HELLO);
    assert_has(text(&w.json("run online")["notes"][0]), "without the network");
}
