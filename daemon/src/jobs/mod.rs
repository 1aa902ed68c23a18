//! The daemon's part in a fleet: packing a job, unpacking it for a run, and taking in what comes of it.

mod parcel;
pub mod receive;
pub mod ship;
mod unpacked;

use std::collections::BTreeMap;

use blitz_policy::ManifestEntry;
use blitz_policy::version::Frozen;
use blitz_wire::RunRecord;
pub use parcel::{Packer, unusable};
use serde::{Deserialize, Serialize};
pub use unpacked::{Tree, Unpacked};

use crate::changes::ChangeSet;

/// What a skill's parcel says of it. All of it is checked, or harmless.
#[derive(Serialize, Deserialize)]
pub struct Provenance {
    /// Its folder's, which a skill with no `name` goes by.
    pub name: String,
    /// The blocked files, which stayed behind and are part of its content hash.
    pub withheld: BTreeMap<String, ManifestEntry>,
    pub version: Option<Frozen>,
    pub signatures: Vec<(String, String)>,
}

/// What a result's parcel says, beside the files that are named here.
#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub record: RunRecord,
    pub changes: ChangeSet,
}

impl Reply {
    pub const STREAMS: [&str; 2] = ["stdout", "stderr"];
    pub const OUTPUT: &str = "output";
    pub const PACK: &str = "changes";
}
