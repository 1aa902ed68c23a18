//! Changes that the host might later run, which nobody should apply without looking.

use std::path::Path;

const KINDS: [(&str, &[&str]); 4] = [
    (
        "agent settings",
        &[
            ".blitz",
            ".agents",
            ".aiexclude",
            ".claude",
            ".claude-plugin",
            ".claude.json",
            ".codex",
            ".codex-plugin",
            ".copilot",
            ".cursor",
            ".cursor-plugin",
            ".cursorignore",
            ".cursorindexingignore",
            ".cursorrules",
            ".gemini",
            ".geminiignore",
            ".opencode",
            ".windsurf",
            ".windsurfrules",
            ".mcp.json",
            "agents.md",
            "agents.override.md",
            "claude.md",
            "claude.local.md",
            "copilot-instructions.md",
            "gemini.md",
            "gemini-extension.json",
            "opencode.json",
            "opencode.jsonc",
            "tui.json",
            "tui.jsonc",
            "skill.md",
        ],
    ),
    (
        "a shell hook",
        &[
            ".envrc",
            ".bashrc",
            ".bash_profile",
            ".bash_login",
            ".bash_logout",
            ".profile",
            ".zshrc",
            ".zshenv",
            ".zprofile",
            ".husky",
            ".githooks",
            ".pre-commit-config.yaml",
            "lefthook.yml",
            ".gitconfig",
            ".gitattributes",
            ".gitmodules",
            "mise.toml",
            ".mise.toml",
        ],
    ),
    (
        "CI settings",
        &[
            ".github",
            ".gitlab-ci.yml",
            ".gitlab",
            ".gitea",
            ".forgejo",
            ".circleci",
            ".buildkite",
            ".ci",
            ".travis.yml",
            ".drone.yml",
            "azure-pipelines.yml",
            "bitbucket-pipelines.yml",
            "jenkinsfile",
        ],
    ),
    (
        "editor settings",
        &[
            ".vscode",
            ".idea",
            ".zed",
            ".devcontainer",
            ".devcontainer.json",
            ".exrc",
            ".vimrc",
            ".nvim.lua",
            ".dir-locals.el",
        ],
    ),
];

/// VS Code's agent customization files, which a setting can load from any directory.
const AGENT_FILE_SUFFIXES: [&str; 4] = [".instructions.md", ".prompt.md", ".agent.md", ".chatmode.md"];

/// What kind of sensitive thing a path of the workspace is, if any.
pub fn flagged(path: &Path) -> Option<&'static str> {
    if path.starts_with("skills") {
        return Some("a skill");
    }
    // With this file, git takes any folder for a repository, and obeys the settings beside it.
    if path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("HEAD")) {
        return Some("part of a git repository");
    }
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("code-workspace")) {
        return Some("editor settings");
    }
    let file_name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    if AGENT_FILE_SUFFIXES.iter().any(|suffix| file_name.ends_with(suffix)) {
        return Some("agent settings");
    }
    let has = |name: &&str| path.iter().any(|part| part.eq_ignore_ascii_case(name));
    KINDS.iter().find(|(_, names)| names.iter().any(has)).map(|(kind, _)| *kind)
}

/// Whether a path is, or lies in, git's own folder under any spelling that some filesystem takes for `.git`.
pub fn is_git(path: &Path) -> bool {
    path.iter().any(|part| {
        let ignored = |c: &char| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
        let name: String = part.to_string_lossy().chars().filter(|c| !ignored(c)).collect();
        let name = name.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']);
        name.eq_ignore_ascii_case(".git") || name.eq_ignore_ascii_case("git~1")
    })
}
