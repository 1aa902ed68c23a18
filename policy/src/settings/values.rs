//! Values that settings and options share.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// From the weakest isolation to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Sandbox {
    Landlock,
    Bubblewrap,
    Gvisor,
}

impl Sandbox {
    pub const STRONGEST_FIRST: [Self; 3] = [Self::Gvisor, Self::Bubblewrap, Self::Landlock];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gvisor => "gvisor",
            Self::Bubblewrap => "bubblewrap",
            Self::Landlock => "landlock",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub enum SandboxChoice {
    #[default]
    Auto,
    Os,
    Only(Sandbox),
}

impl SandboxChoice {
    /// The backends to try, in order.
    pub fn candidates(self) -> Vec<Sandbox> {
        match self {
            Self::Auto => Sandbox::STRONGEST_FIRST.to_vec(),
            Self::Os => vec![Sandbox::Bubblewrap, Sandbox::Landlock],
            Self::Only(sandbox) => vec![sandbox],
        }
    }

    /// The weakest backend that this choice accepts.
    pub(crate) fn floor(self) -> Sandbox {
        match self {
            Self::Auto | Self::Os => Sandbox::Landlock,
            Self::Only(sandbox) => sandbox,
        }
    }
}

impl FromStr for SandboxChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "os" => Ok(Self::Os),
            name => (Sandbox::STRONGEST_FIRST.into_iter().find(|each| each.name() == name).map(Self::Only))
                .ok_or_else(|| format!("`{text}` is not a sandbox: use auto, gvisor, os, bubblewrap or landlock")),
        }
    }
}

impl TryFrom<String> for SandboxChoice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A number of bytes, written like `512M` or `2GiB`. Units are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_uppercase();
        let (number, unit) = upper.split_at(upper.find(|c: char| c.is_alphabetic()).unwrap_or(upper.len()));
        let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit);
        match (number.trim().parse::<f64>(), UNITS.iter().position(|each| *each == unit)) {
            (Ok(number), Some(power)) if number >= 0.0 => Ok(Self((number * 1024f64.powi(power as i32)) as u64)),
            _ => Err(format!("`{text}` is not a size: write it like 512M or 2G")),
        }
    }
}

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let number = (self.0 as f64 / 1024f64.powi(power as i32) * 10.0).round() / 10.0;
        write!(f, "{number} {}B", UNITS[power])
    }
}
