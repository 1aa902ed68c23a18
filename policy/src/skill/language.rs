//! What a script is written in, by its name or its first line.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub enum Language {
    Python,
    TypeScript,
    JavaScript,
    Shell,
    PowerShell,
    /// Recognised so that it can be refused by name.
    Cmd,
}

impl Language {
    pub(crate) const CONFIGURABLE: [Self; 5] =
        [Self::Python, Self::TypeScript, Self::JavaScript, Self::Shell, Self::PowerShell];

    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::TypeScript => "typescript",
            Self::JavaScript => "javascript",
            Self::Shell => "shell",
            Self::PowerShell => "powershell",
            Self::Cmd => "cmd",
        }
    }

    /// The usual one comes first.
    pub fn extensions(self) -> &'static [&'static str] {
        match self {
            Self::Python => &["py"],
            Self::TypeScript => &["ts", "mts", "cts"],
            Self::JavaScript => &["js", "mjs", "cjs"],
            Self::Shell => &["sh", "bash"],
            Self::PowerShell => &["ps1"],
            Self::Cmd => &["cmd", "bat"],
        }
    }

    fn all() -> impl Iterator<Item = Self> {
        Self::CONFIGURABLE.into_iter().chain([Self::Cmd])
    }

    pub fn from_file_name(path: &str) -> Option<Self> {
        let extension = path.rsplit_once('.')?.1.to_lowercase();
        Self::all().find(|language| language.extensions().contains(&extension.as_str()))
    }

    /// The language that a program such as `/usr/bin/python3.12` interprets.
    pub fn from_program(program: &str) -> Option<Self> {
        let name = program.rsplit('/').next()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        match name {
            "python" | "pypy" | "uv" => Some(Self::Python),
            "sh" | "bash" | "dash" | "zsh" | "ksh" | "ash" => Some(Self::Shell),
            "node" | "nodejs" => Some(Self::JavaScript),
            "bun" | "tsx" | "ts-node" => Some(Self::TypeScript),
            "pwsh" => Some(Self::PowerShell),
            _ => None,
        }
    }

    pub fn uses_npm(self) -> bool {
        matches!(self, Self::TypeScript | Self::JavaScript)
    }
}

impl TryFrom<String> for Language {
    type Error = String;

    /// Takes a name, its proto spelling, or a usual short form.
    fn try_from(written: String) -> Result<Self, String> {
        let lower = written.trim().to_lowercase();
        let name = lower.strip_prefix("script_language_").unwrap_or(&lower);
        Self::all()
            .find(|language| language.name() == name || language.extensions().contains(&name))
            .or_else(|| Self::from_program(name))
            .ok_or_else(|| format!("use {}, not `{written}`", Self::CONFIGURABLE.map(Self::name).join(", ")))
    }
}

/// A `#!` line, without `env` and its options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shebang {
    pub program: String,
    pub arguments: Vec<String>,
}

impl Shebang {
    pub fn parse(code: &[u8]) -> Option<Self> {
        let line = str::from_utf8(code.split(|byte| *byte == b'\n').next()?).ok()?;
        let mut words = line.trim_start_matches('\u{feff}').strip_prefix("#!")?.split_whitespace();
        let mut program = words.next()?;
        if program.rsplit('/').next() == Some("env") {
            program = words.find(|word| !word.starts_with('-') && !word.contains('='))?;
        }
        Some(Self { program: program.into(), arguments: words.map(String::from).collect() })
    }
}
