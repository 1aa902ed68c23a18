//! The front matter keys and the configuration files of agent hosts.

use blitz_policy::flagged;
use proptest::prelude::*;
use proptest::sample::select;

use crate::skill;

const CONFIGURATION_FILES: &[&str] = &[
    ".claude/settings.local.json",
    ".claude-plugin/plugin.json",
    ".claude.json",
    "CLAUDE.md",
    "CLAUDE.local.md",
    ".mcp.json",
    ".codex/config.toml",
    ".agents/skills/a/run.sh",
    "AGENTS.md",
    "AGENTS.override.md",
    ".gemini/settings.json",
    ".geminiignore",
    "GEMINI.md",
    "gemini-extension.json",
    ".opencode/plugins/a.ts",
    "opencode.json",
    "opencode.jsonc",
    "tui.json",
    ".cursor/hooks.json",
    ".cursorrules",
    ".cursorignore",
    ".vscode/mcp.json",
    ".github/hooks/a.json",
    "a.code-workspace",
    "a.instructions.md",
    "a.prompt.md",
    "a.agent.md",
];

properties! {
    #[test]
    fn host_configuration_is_flagged_at_any_depth_and_in_any_case(directory in "(src/|a b/){0,3}", is_uppercase: bool) {
        for file in CONFIGURATION_FILES {
            let path = format!("{directory}{}", if is_uppercase { file.to_uppercase() } else { file.to_string() });
            prop_assert!(flagged(path.as_ref()).is_some(), "{path}");
        }
        for file in ["main.py", "prompt.md", "opencode.rs", "package.json"] {
            prop_assert_eq!(flagged(format!("{directory}{file}").as_ref()), None);
        }
    }

    #[test]
    fn only_a_readable_false_enables_model_invocation(
        key in select(&["disable-model-invocation", "disable_model_invocation", "disableModelInvocation"][..]),
        value in select(&["true", "True", "'true'", "yes", "maybe", "[true", "1", "false"][..]),
        other_line in select(&["", "note: a: b", "unknown: 1"][..])
    ) {
        let definition = skill(&format!("---\n{other_line}\n{key}: {value}\n---\n")).definition;
        prop_assert_eq!(definition.disables_model_invocation, value != "false");
    }
}

#[test]
fn host_keys_cause_no_warning() {
    let keys = "argument-hint: '[file]'\nuser-invocable: false\ndisable-model-invocation: false\nmodel: small\neffort: low\n\
                context: fork\nagent: Explore\nwhen_to_use: Always\npaths: ['*.rs']\nhooks: {Stop: []}\nshell: bash";
    let parse = |keys: &str| skill(&format!("---\nname: tool\ndescription: A test\n{keys}\n---\n")).definition;
    assert_eq!(parse(keys).problems, []);
    assert_eq!(parse("colour: red").problems.len(), 1);
    assert!(parse("disable-model-invocaton: true").problems[0].blocks);
}
