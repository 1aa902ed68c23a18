//! Release cool-downs: settings that exclude every release uploaded after a cutoff.

use std::collections::BTreeMap;

use jiff::tz::Offset;
use jiff::{Span, SpanRelativeTo, Timestamp, Unit, civil};
use serde::{Deserialize, Serialize};

pub const SECONDS_PER_DAY: i64 = 86_400;

/// An age stays relative here, so that the id of an environment does not change with the clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cutoff {
    UnixTime(i64),
    AgeSeconds(i64),
}

impl Cutoff {
    /// Parses a timestamp, a date or a duration. A time without an offset is in UTC, and a date is its midnight.
    pub fn parse(key: &str, text: &str) -> Result<Self, String> {
        let text = text.trim();
        let parse_civil = || Offset::UTC.to_timestamp(text.parse::<civil::DateTime>()?);
        let parse_age = || text.parse::<Span>()?.total((Unit::Second, SpanRelativeTo::days_are_24_hours()));
        (text.parse::<Timestamp>().or_else(|_| parse_civil()).map(|time| Self::UnixTime(time.as_second())))
            .or_else(|_| parse_age().map(|seconds| Self::AgeSeconds(seconds.abs() as i64)))
            .map_err(|_| {
                format!("`{key}` is `{text}`, which is not a date, a timestamp or a duration such as `7 days`")
            })
    }

    /// Parses a duration, or a number in units of `unit_seconds`. Zero means no cutoff.
    pub fn parse_age(key: &str, text: &str, unit_seconds: i64) -> Result<Option<Self>, String> {
        match text.trim().parse::<f64>() {
            Ok(count) if count.is_finite() && count >= 0.0 => {
                Ok((count > 0.0).then_some(Self::AgeSeconds((count * unit_seconds as f64) as i64)))
            }
            _ => Self::parse(key, text).map(Some),
        }
    }

    fn to_timestamp(self, now: Timestamp) -> Timestamp {
        let seconds = match self {
            Self::UnixTime(seconds) => seconds,
            Self::AgeSeconds(age) => now.as_second().saturating_sub(age),
        };
        Timestamp::from_second(seconds.max(0)).unwrap_or(Timestamp::MAX)
    }
}

/// The cool-down that one settings file declares.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cooldown {
    pub cutoff: Option<Cutoff>,
    /// Replaces `cutoff` for these packages. `None` exempts the package.
    pub packages: BTreeMap<String, Option<Cutoff>>,
}

/// The earliest cutoff of several cool-downs, so that none of them can relax another.
#[derive(Debug, PartialEq, Eq)]
pub struct EffectiveCutoffs {
    pub default: Option<Timestamp>,
    /// Only the packages whose cutoff differs from `default`.
    pub packages: BTreeMap<String, Option<Timestamp>>,
}

impl EffectiveCutoffs {
    pub fn new<'a>(cooldowns: impl Iterator<Item = &'a Cooldown> + Clone, now: Timestamp) -> Self {
        let find_earliest = |name: Option<&String>| {
            let get_cutoff = |each: &Cooldown| *name.and_then(|name| each.packages.get(name)).unwrap_or(&each.cutoff);
            cooldowns.clone().filter_map(get_cutoff).map(|cutoff| cutoff.to_timestamp(now)).min()
        };
        let default = find_earliest(None);
        let names = cooldowns.clone().flat_map(|each| each.packages.keys());
        let packages = names.map(|name| (name.clone(), find_earliest(Some(name))));
        Self { default, packages: packages.filter(|(_, cutoff)| *cutoff != default).collect() }
    }
}
