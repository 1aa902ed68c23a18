//! Limits on the time and memory that one skill's manifests can take. They are read before anyone has reviewed them.

use std::cell::Cell;

use serde::de::DeserializeOwned;

use super::PythonRequirement;
use super::requirement::estimate_marker_cost;
use crate::limits::{check_json_size, check_toml_size};

const MAX_FILE_BYTES: usize = 8 << 20;
/// One unit is about a byte of input or of retained data.
const MAX_TOTAL_COST: usize = 64 << 20;
const REQUIREMENT_COST: usize = 1024;
const TABLE_COST: usize = 64;
const MARKER_PATH_COST: usize = 64;

#[derive(Default)]
pub struct Budget {
    total_cost: Cell<usize>,
}

impl Budget {
    pub(super) fn charge(&self, cost: usize) -> Result<(), String> {
        self.total_cost.set(self.total_cost.get().saturating_add(cost));
        if self.total_cost.get() > MAX_TOTAL_COST {
            return Err("the manifests and lock files are too large in total".into());
        }
        Ok(())
    }

    /// Decodes a manifest: UTF-8, or UTF-16 with a byte order mark.
    pub fn decode_text(&self, bytes: &[u8]) -> Result<String, String> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20));
        }
        self.charge(bytes.len())?;
        Ok(encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// Charges for each character that can open a table or a list, since those dominate the time of parsing.
    fn charge_tables(&self, text: &str) -> Result<(), String> {
        self.charge(TABLE_COST * text.matches(['{', '[', '.']).count())
    }

    pub(super) fn parse_toml<T: DeserializeOwned>(&self, text: &str) -> Result<T, String> {
        self.charge_tables(text).and_then(|()| check_toml_size(text))?;
        toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            format!("line {}: {}", 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count(), error.message())
        })
    }

    pub(super) fn check_json(&self, text: &str) -> Result<(), String> {
        self.charge_tables(text).and_then(|()| check_json_size(text.as_bytes()))
    }

    pub(super) fn parse_json<T: DeserializeOwned>(&self, text: &str) -> Result<T, String> {
        self.check_json(text)?;
        serde_json::from_str(text).map_err(|error| error.to_string())
    }

    pub(super) fn parse_requirement(&self, text: &str) -> Result<PythonRequirement, String> {
        self.charge(REQUIREMENT_COST + text.len())?;
        let requirement = text.parse()?;
        self.charge(MARKER_PATH_COST.saturating_mul(estimate_marker_cost(text))).map(|()| requirement)
    }
}
