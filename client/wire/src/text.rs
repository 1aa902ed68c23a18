//! Text that comes from outside: how it travels, and how it is shown.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An argument or a path. In JSON it is a string or, if it is not UTF-8, `{"base64": "…"}`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OsText(pub OsString);

impl OsText {
    pub fn path(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl<T: AsRef<OsStr>> From<T> for OsText {
    fn from(text: T) -> Self {
        Self(text.as_ref().into())
    }
}

/// Bytes that are not UTF-8 appear as `\xNN`.
impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .as_bytes()
            .utf8_chunks()
            .try_for_each(|chunk| write!(f, "{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
    }
}

impl Serialize for OsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Some(text) = self.0.to_str() {
            return serializer.serialize_str(text);
        }
        let mut map = serializer.serialize_map(Some(1))?;
        map.serialize_entry("base64", &BASE64_STANDARD.encode(self.0.as_bytes()))?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for OsText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = OsText;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string, or {\"base64\": \"…\"}")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<OsText, E> {
                Ok(text.into())
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<OsText, A::Error> {
                let entry = map.next_entry::<String, String>()?.filter(|(key, _)| key == "base64");
                let (_, encoded) = entry.ok_or_else(|| de::Error::missing_field("base64"))?;
                Ok(OsText(OsString::from_vec(BASE64_STANDARD.decode(encoded).map_err(de::Error::custom)?)))
            }
        }

        deserializer.deserialize_any(Either)
    }
}

impl JsonSchema for OsText {
    fn schema_name() -> Cow<'static, str> {
        "OsText".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let encoded = json_schema!({
            "type": "object",
            "properties": {"base64": {"type": "string", "format": "byte"}},
            "required": ["base64"],
            "additionalProperties": false,
        });
        json_schema!({"description": "Text, or bytes that are not UTF-8.", "oneOf": [{"type": "string"}, encoded]})
    }
}

/// Text for one line of a terminal, with what could move the cursor, reorder text or hide in it written as escapes.
pub fn visible(text: &str) -> Cow<'_, str> {
    let hides = |c: char| {
        c.is_control()
            || matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
            || matches!(c, '\u{feff}' | '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}')
    };
    if !text.contains(hides) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        let _ = if hides(c) { write!(shown, "{}", c.escape_default()) } else { shown.write_char(c) };
    }
    shown.into()
}

/// A value as JSON spells it, such as a status. A string has no quotes, and null is empty.
pub fn spelled(value: &impl Serialize) -> String {
    match serde_json::to_value(value).unwrap_or_default() {
        serde_json::Value::String(text) => text,
        serde_json::Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// The start of a longer text, without the character that the cut has split, if any.
pub fn whole_characters(start: &[u8]) -> &[u8] {
    &start[..start.len() - start.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len())]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_survive_json(bytes: Vec<u8>) {
            let text = OsText(OsString::from_vec(bytes));
            prop_assert_eq!(serde_json::from_str::<OsText>(&serde_json::to_string(&text).unwrap()).unwrap(), text);
        }

        #[test]
        fn shown_text_has_no_control_character(chars: Vec<char>) {
            let text = String::from_iter(chars);
            let shown = visible(&text);
            let clean = !shown.contains(|c: char| c.is_control() || c == '\u{202e}');
            prop_assert!(clean);
        }
    }

    #[test]
    fn escapes_are_readable_and_other_text_is_untouched() {
        assert_eq!(visible("a\x1b[2K\r\u{202e}é"), "a\\u{1b}[2K\\r\\u{202e}é");
        assert_eq!(OsText(OsString::from_vec(b"caf\xe9".to_vec())).to_string(), "caf\\xe9");
    }
}
