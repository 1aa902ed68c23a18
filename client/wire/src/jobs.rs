//! Runs that are carried out on another machine.
//!
//! Files travel as parcels. A parcel is a set of objects: files in some folder, each named by its SHA-256. One of them
//! lists the others, and its name is the parcel's id. Daemons pack and unpack parcels, and clients only carry objects.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Code, Context, Error, OsText};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Parcel {
    pub id: String,
    /// All its objects, if it is small. Otherwise there are none here, and they are in the request's folder.
    pub objects: BTreeMap<String, OsText>,
}

/// What a carrier must know of a parcel's listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contents {
    pub format: u32,
    /// The name and length of each other object.
    pub objects: Vec<(String, u64)>,
}

impl Contents {
    pub const FORMAT: u32 = 1;
    pub const MAX_FILES: usize = 200_000;
    pub const MAX_BYTES: u64 = 4 << 30;
    pub const MAX_LISTING_BYTES: u64 = 128 << 20;

    /// Fails unless it is of this format, within the limits, and names nothing but objects.
    pub fn parse(listing: &[u8]) -> Result<Self, Error> {
        let contents: Self = serde_json::from_slice(listing).map_err(Self::damaged)?;
        if contents.format != Self::FORMAT {
            let message = format!("a parcel is of format {}, and this is {}", contents.format, Self::FORMAT);
            return Err(Code::Unsupported.error(message, "Use one release of blitz on the whole fleet."));
        }
        contents.objects.iter().try_for_each(|(name, _)| Self::check_name(name))?;
        Self::check_size(contents.objects.len(), contents.objects.iter().map(|(_, length)| *length))?;
        Ok(contents)
    }

    pub fn check_name(name: &str) -> Result<(), Error> {
        let is_hash = name.len() == 64 && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        is_hash.then_some(()).ok_or_else(|| Self::damaged(format_args!("`{name:.80}` is not a SHA-256 hash")))
    }

    pub fn check_size(files: usize, lengths: impl IntoIterator<Item = u64>) -> Result<(), Error> {
        if files > Self::MAX_FILES || lengths.into_iter().fold(0, u64::saturating_add) > Self::MAX_BYTES {
            let message = format!("a job's files are limited to {}, and {} GB", Self::MAX_FILES, Self::MAX_BYTES >> 30);
            return Err(Code::TooLarge.error(message, "Name those that it needs, with --file or `files`."));
        }
        Ok(())
    }

    pub fn damaged(problem: impl std::fmt::Display) -> Error {
        Code::Corrupt.error(format!("a parcel of the job is damaged: {problem}"), "Submit the job again.")
    }
}

/// Packs `skill` or, without one, the workspace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShipRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// Where a large parcel's objects are written. It is made if need be.
    pub folder: OsText,
    /// A name, a folder, `NAME@VERSION`, or a content hash.
    pub skill: Option<OsText>,
    pub script: Option<String>,
    pub release: Option<String>,
    /// Only these files and folders of the workspace.
    pub files: Option<Vec<OsText>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Shipped {
    /// None where there is no workspace.
    pub parcel: Option<Parcel>,
    /// The skill's script, which a playbook names otherwise.
    pub script: Option<String>,
    /// The caller's folder, within the workspace.
    pub cwd: OsText,
}

/// The parcels that a run takes its skill and workspace from. It asks nothing, and leaves nothing but a parcel.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Delivery {
    /// Where their objects are.
    pub folder: OsText,
    pub skill: String,
    pub workspace: Option<String>,
    /// Within that.
    pub cwd: OsText,
    /// Where a large result's objects are written. It is made if need be.
    pub reply: OsText,
}

/// Makes a run of this daemon's out of a job's result.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReceiveRequest {
    #[serde(deserialize_with = "crate::object::object")]
    pub context: Context,
    /// Where the objects are.
    pub folder: OsText,
    #[serde(deserialize_with = "crate::object::object")]
    pub parcel: Parcel,
    #[serde(deserialize_with = "crate::object::object")]
    pub job: JobOrigin,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobOrigin {
    pub id: String,
    /// The one whose result was recorded.
    pub worker: Option<String>,
    /// How often it was handed to a worker.
    pub attempts: u32,
}
