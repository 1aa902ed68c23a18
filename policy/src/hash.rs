//! SHA-256 digests, and the content hash of a folder.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest as _, Sha256};

/// Written as 64 hexadecimal digits, and read with or without `sha256:` in front.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest([u8; 32]);

#[derive(Default)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// The digest of a value's RFC 8785 canonical JSON.
    ///
    /// # Panics
    /// If the value is not JSON data, such as a map whose keys are not text.
    pub fn of_json(value: &impl Serialize) -> Self {
        Self::of(serde_json_canonicalizer::to_vec(value).expect("the value is JSON data"))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 32];
        let digits = text.trim().to_lowercase();
        hex::decode_to_slice(digits.strip_prefix("sha256:").unwrap_or(&digits), &mut bytes)
            .map_err(|_| format!("`{text}` is not a SHA-256 hash of 64 hexadecimal digits"))?;
        Ok(Self(bytes))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Every file and link of a folder, by its path within it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub files: BTreeMap<String, ManifestEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum ManifestEntry {
    File { sha256: Digest, executable: bool },
    Link { link: String },
}

impl Manifest {
    /// What trust is remembered by. The format is fixed: changing it would void every stored hash.
    pub fn content_hash(&self) -> Digest {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            files: &'a BTreeMap<String, ManifestEntry>,
        }
        Digest::of_json(&Versioned { version: 1, files: &self.files })
    }
}
