//! How much a run must be approved.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Tier {
    Bypass,
    AutoRead,
    AuditedWrite,
    MandatoryApproval,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Bypass, Self::AutoRead, Self::AuditedWrite, Self::MandatoryApproval];

    pub fn number(self) -> u8 {
        self as u8
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bypass => "TIER_0_BYPASS_ALL",
            Self::AutoRead => "TIER_1_AUTO_READ",
            Self::AuditedWrite => "TIER_2_AUDITED_WRITE",
            Self::MandatoryApproval => "TIER_3_MANDATORY_APPROVAL",
        }
    }

    /// `Ok(None)` for the unspecified tier. Numbers are refused: the proto's ordinals are one above the tiers' own.
    pub(crate) fn from_name(text: &str) -> Result<Option<Self>, String> {
        let upper = text.trim().to_uppercase();
        let name = upper.strip_prefix("HITL_POLICY_").unwrap_or(&upper);
        match Self::ALL.into_iter().find(|tier| tier.name() == name) {
            None if name != "TIER_UNSPECIFIED" => {
                Err(format!("write a tier's name, never a number: {}", Self::ALL.map(Self::name).join(", ")))
            }
            tier => Ok(tier),
        }
    }
}
