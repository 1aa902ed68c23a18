//! The stricter side always wins.

use std::path::Path;

use blitz_policy::settings::{Layers, Policy, SettingsFile};
use blitz_policy::skill::Skill;
use blitz_policy::{Ask, Grant, Network, Options, Standing, Subject, Tier, judge};
use proptest::prelude::*;
use proptest::sample::{Index, select};

const KEYS: &[(&str, &[&str])] = &[
    ("sandbox", &["'auto'", "'os'", "'gvisor'", "'bubblewrap'", "'landlock'"]),
    ("min_hitl_tier", &["0", "1", "2", "3"]),
    ("allow_hitl_bypass", &["true", "false"]),
    ("languages", &["['python']", "['python', 'shell']", "['python', 'javascript']", "[]"]),
    ("network", &["'none'", "'allowlist'"]),
    ("network_allow", &["[]", "['tool']", "['*']"]),
    ("env_passthrough", &["[]", "['A*']", "['*']"]),
    ("max_timeout_seconds", &["5", "300", "900"]),
    ("max_disk", &["'10M'", "'8G'"]),
    ("max_memory", &["'100M'", "'64G'"]),
    ("deny_tools", &["[]", "['Web*']", "['Other']", "['Bash:rm*']"]),
    ("blocked_paths", &["[]", "['*.txt']"]),
    ("allowed_paths", &["[]", "['.env']", "['*']"]),
    ("undeclared_writes", &["'deny'", "'review'"]),
    ("packages.wheels_only", &["true", "false"]),
    ("packages.allow", &["[]", "['six']", "['s*']", "['other']"]),
    ("packages.deny", &["[]", "['other']", "['more']", "['Six']"]),
];
const HINTS: &[(&str, &[&str])] = &[
    ("hitl_tier", &["TIER_0_BYPASS_ALL", "TIER_1_AUTO_READ", "TIER_2_AUDITED_WRITE", "TIER_3_MANDATORY_APPROVAL"]),
    ("allow_hitl_bypass", &["true", "false"]),
    ("requires_human_approval", &["true", "false"]),
    ("writes_workspace", &["true", "false"]),
    ("timeout_seconds", &["1", "600"]),
    ("environment_variables", &["[ALPHA, BETA]"]),
    ("custom_hints", &["{network: 'true'}"]),
];

/// Some of the keys, each with one of its values.
fn lines(keys: &'static [(&str, &[&str])], between: &'static str) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::option::weighted(0.35, any::<Index>()), keys.len()).prop_map(move |picks| {
        let line = |((key, values), pick): (&(&str, &[&str]), Option<Index>)| {
            Some(format!("  {key}{between}{}\n", pick?.get(values)))
        };
        keys.iter().zip(picks).filter_map(line).collect()
    })
}

fn settings() -> impl Strategy<Value = String> {
    let grants = select(&["", "hosts = ['a.example']", "env = ['BETA']", "packages = ['six']"][..]);
    (lines(KEYS, " = "), grants)
        .prop_map(|(keys, grant)| format!("[skills.policy]\n{keys}[skills.grants.tool]\n{grant}"))
}

fn skills() -> impl Strategy<Value = Skill> {
    (lines(HINTS, ": "), select(&["Read", "WebFetch", "Bash(rm:*)"][..])).prop_map(|(hints, tool)| {
        crate::skill(&format!(
            "---\nname: tool\ndescription: A test\nallowed-tools: {tool}\nexecution_hints:\n{hints}---\n"
        ))
    })
}

fn policy(system: &str, user: &str, project: &str) -> Policy {
    let [system, user, project] = [system, user, project].map(|text| SettingsFile::parse(text.as_bytes(), "").unwrap());
    Layers { system, user, project }.policy(&[]).unwrap()
}

fn grant(policy: &Policy, skill: &Skill) -> Option<Grant> {
    let (subject, standing) =
        (Subject::Script(&skill.scripts[0]), &Standing { owns_name: true, ..Standing::default() });
    judge(policy, &Ask { skill: Some(skill), subject, options: &Options::default(), standing }).ok()
}

fn assert_no_looser(tight: &Policy, loose: &Policy, skill: &Skill) {
    assert!(
        tight.limits.disk <= loose.limits.disk
            && tight.limits.memory <= loose.limits.memory
            && tight.wheels_only >= loose.wheels_only
    );
    for path in ["/w/.env", "/w/a.txt", "/w/a.pem"].map(Path::new) {
        assert!(tight.blocked.hides(path) >= loose.blocked.hides(path), "{path:?}");
    }
    let Some(tight) = grant(tight, skill) else { return };
    let loose = grant(loose, skill).expect("a further layer lifted a refusal");
    assert!(tight.tier >= loose.tier && tight.writes <= loose.writes && tight.timeout <= loose.timeout);
    assert!(tight.sandboxes.iter().min() >= loose.sandboxes.iter().min());
    assert!(tight.passed.iter().all(|name| loose.passed.contains(name)));
    assert!(loose.concerns.iter().all(|concern| tight.concerns.contains(concern)));
    assert!(
        tight.network == Network::Off || tight.network == loose.network || matches!(loose.network, Network::Public(_))
    );
}

properties! {
    #[test]
    fn a_project_only_tightens(system in settings(), user in settings(), project in settings(), skill in skills()) {
        assert_no_looser(&policy(&system, &user, &project), &policy(&system, &user, ""), &skill);
    }

    /// Where the system is silent, the user may loosen a default.
    #[test]
    fn the_user_cannot_loosen_what_the_system_says(
        picks in prop::collection::vec(any::<Index>(), KEYS.len()), user in lines(KEYS, " = "), skill in skills()
    ) {
        let all: String = KEYS.iter().zip(picks).map(|((key, values), pick)| format!("{key} = {}\n", pick.get(values))).collect();
        // A lower minimum also lowers the tier of a skill that declares none, and tier 0 then needs consent.
        prop_assume!(skill.definition.hints.tier.is_some());
        let system = format!("[skills.policy]\n{all}");
        assert_no_looser(&policy(&system, &format!("[skills.policy]\n{user}"), ""), &policy(&system, "", ""), &skill);
    }

    #[test]
    fn a_skill_gets_no_more_than_it_asks_for(user in settings(), skill in skills()) {
        let (hints, Some(grant)) = (&skill.definition.hints, grant(&policy("", &user, ""), &skill)) else { return Ok(()) };
        prop_assert!(Some(grant.tier) >= hints.tier);
        prop_assert!(grant.tier != Tier::Bypass || (hints.allow_bypass && user.contains("allow_hitl_bypass = true")));
        prop_assert!(hints.timeout_seconds.is_none_or(|seconds| grant.timeout.as_secs() <= seconds.into()));
        prop_assert!(hints.writes_workspace != Some(false) || grant.writes < blitz_policy::Writes::Workspace);
        prop_assert!(hints.network || !matches!(grant.network, Network::Public(_)));
    }
}
