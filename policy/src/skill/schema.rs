//! The JSON Schema that a skill's input must meet.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::limits::{JsonShape, estimate_json_bytes};
use crate::{Reason, Refusal};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MAX_REFERENCES: usize = 2000;

/// A schema that is JSON of a bounded size. Only [`InputSchema::validate`] finds out whether it is a valid one.
#[derive(Debug, Serialize, Deserialize)]
pub struct InputSchema {
    /// With `strict_schema` and `allowed_properties` worked in.
    pub schema: Json,
    /// The estimated memory of `schema`.
    pub(super) tree_bytes: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SchemaError {
    InvalidSchema(String),
    /// `pointer` is the JSON Pointer of the value that does not match.
    InvalidInput {
        pointer: String,
        message: String,
    },
}

impl InputSchema {
    pub(super) fn parse_json(text: &str) -> Result<Json, String> {
        check_length(text.len()).and_then(|()| text.parse().map_err(|error| format!("write valid JSON ({error})")))
    }

    /// A strict schema takes no property that it does not name. Another takes those in `extra`, if any are listed.
    pub(super) fn new(mut schema: Json, strict: bool, extra: &[String]) -> Result<Self, String> {
        let text = schema.to_string();
        check_length(text.len())?;
        let keywords = ["\"$ref\":", "\"$dynamicRef\":", "\"$recursiveRef\":"];
        if keywords.iter().map(|keyword| text.matches(keyword).count()).sum::<usize>() > MAX_REFERENCES {
            return Err(format!("use at most {MAX_REFERENCES} `$ref`s"));
        }
        if let Some(object) = schema.as_object_mut().filter(|_| strict || !extra.is_empty()) {
            object.insert("additionalProperties".into(), false.into());
            if let Some(named) = object.entry("properties").or_insert(json!({})).as_object_mut().filter(|_| !strict) {
                for name in extra {
                    named.entry(name).or_insert(json!({}));
                }
            }
        }
        Ok(Self { schema, tree_bytes: estimate_json_bytes(text.as_bytes()) })
    }

    /// Compiles the schema, and validates `input` if it is given.
    ///
    /// References, combinators and regular expressions make its stack, memory and time unbounded, so call it only in
    /// a process that has resource limits.
    pub fn validate(&self, input: Option<&Json>) -> Result<(), SchemaError> {
        let truncate = |text: String| format!("{text:.2000}");
        let validator = jsonschema::validator_for(&self.schema)
            .map_err(|error| SchemaError::InvalidSchema(truncate(error.to_string())))?;
        input.map_or(Ok(()), |input| validator.validate(input)).map_err(|error| SchemaError::InvalidInput {
            pointer: truncate(error.instance_path().to_string()),
            message: truncate(error.to_string()),
        })
    }
}

fn check_length(byte_count: usize) -> Result<(), String> {
    let describe = || format!("write a schema of at most {} KB", MAX_SCHEMA_BYTES >> 10);
    (byte_count <= MAX_SCHEMA_BYTES).then_some(()).ok_or_else(describe)
}

/// Refuses a key that occurs twice: the schema would judge one value, and the script might read the other.
pub fn check_input_syntax(text: &str) -> Result<(), Refusal> {
    serde_json::from_str::<JsonShape>(text).map(drop).map_err(|error| {
        Reason::InvalidInput.refuse(format!("the input is not valid JSON: {error}"), "Correct --input.")
    })
}
