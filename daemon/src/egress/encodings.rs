//! The encodings in which a host may echo a secret.

use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};

use super::redactor::Replacement;

/// A shorter base64 fragment would match unrelated data.
const MIN_BASE64_BYTES: usize = 8;
/// The punctuation that common URL encoders leave unescaped.
const UNESCAPED_IN_URLS: [&[u8]; 5] = [b"-._~", b"-._~/", b"-._*", b"-._~!*'()", b"-._~!*'();/?:@&=+$,#"];

/// Pairs each encoding of `value` with the same encoding of `placeholder`, which needs no escaping.
pub(super) fn list_replacements(value: &[u8], placeholder: &[u8]) -> Vec<Replacement> {
    let mut escaped = vec![value.to_vec()];
    for unescaped in UNESCAPED_IN_URLS {
        let needs_escape = |byte: u8| !byte.is_ascii_alphanumeric() && !unescaped.contains(&byte);
        escaped.push(escape_bytes(value, |byte| needs_escape(byte).then(|| format!("%{byte:02X}"))));
        escaped.push(escape_bytes(value, |byte| needs_escape(byte).then(|| format!("%{byte:02x}"))));
        escaped.push(escape_bytes(value, |byte| match byte {
            b' ' => Some("+".into()),
            _ => needs_escape(byte).then(|| format!("%{byte:02X}")),
        }));
    }
    // JSON, as most encoders, PHP and Go write it.
    for (backslashed, unicode) in [(&b"\"\\"[..], &b""[..]), (b"\"\\/", b""), (b"\"\\", b"<>&")] {
        escaped.push(escape_bytes(value, |byte| match byte {
            _ if backslashed.contains(&byte) => Some(format!("\\{}", char::from(byte))),
            _ => unicode.contains(&byte).then(|| format!("\\u{byte:04x}")),
        }));
    }
    // JSON, as Gson and .NET write it.
    escaped.push(escape_bytes(value, |byte| match byte {
        b'"' | b'\\' => Some(format!("\\{}", char::from(byte))),
        _ => b"<>&='".contains(&byte).then(|| format!("\\u{byte:04x}")),
    }));
    escaped.push(escape_bytes(value, |byte| match byte {
        b'\\' => Some("\\\\".into()),
        _ => b"<>&'\"+`".contains(&byte).then(|| format!("\\u{byte:04X}")),
    }));
    for apostrophe in ["'", "&#39;", "&#x27;"] {
        let entities = [(b'&', "&amp;"), (b'<', "&lt;"), (b'>', "&gt;"), (b'"', "&quot;"), (b'\'', apostrophe)];
        escaped.push(escape_bytes(value, |byte| Some(entities.iter().find(|entity| entity.0 == byte)?.1.into())));
    }
    let mut replacements = Vec::from_iter(escaped.into_iter().map(|encoded| (encoded, placeholder.to_vec())));
    replacements.push((hex::encode(value).into(), hex::encode(placeholder).into()));
    for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        // The same length modulo 3 keeps the surrounding base64 aligned.
        let aligned = [placeholder, &b"__"[..(3 + value.len() % 3 - placeholder.len() % 3) % 3]].concat();
        let fragments = (0..3).map(|offset| [value, &aligned].map(|bytes| encode_fragment(&engine, bytes, offset)));
        replacements.extend(fragments.map(Replacement::from).filter(|(value, _)| value.len() >= MIN_BASE64_BYTES));
    }
    replacements.sort_by(|left, right| left.0.cmp(&right.0));
    replacements.dedup_by(|left, right| left.0 == right.0);
    replacements
}

fn escape_bytes(value: &[u8], escape: impl Fn(u8) -> Option<String>) -> Vec<u8> {
    value.iter().flat_map(|byte| escape(*byte).map_or(vec![*byte], String::into_bytes)).collect()
}

/// The base64 characters that depend on `bytes` alone, when `offset` other bytes precede them.
fn encode_fragment(engine: &impl Engine, bytes: &[u8], offset: usize) -> Vec<u8> {
    let encoded = engine.encode([&[0; 2][..offset], bytes].concat());
    encoded.as_bytes().get((offset * 8).div_ceil(6)..(offset + bytes.len()) * 8 / 6).unwrap_or_default().to_vec()
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::Redactor;
    use super::*;

    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

    #[test]
    fn unicode_escapes_of_gson_and_dotnet_become_the_placeholder() {
        let redactor = Redactor::new(list_replacements(b"a+b/c==", b"placeholder"));
        assert_eq!(redactor.redact_all(br"a+b/c\u003d\u003d a\u002Bb/c=="), b"placeholder placeholder");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn encoded_values_become_the_placeholder(value in "[!-~]{12,40}", prefix in "[a-z:]{0,5}") {
            let redactor = Redactor::new(list_replacements(value.as_bytes(), b"the_placeholder"));
            let redact = |text: String| String::from_utf8(redactor.redact_all(text.as_bytes())).unwrap();
            prop_assert_eq!(redact(utf8_percent_encode(&value, RESERVED).to_string()), "the_placeholder");
            prop_assert_eq!(redact(serde_json::to_string(&value).unwrap()), "\"the_placeholder\"");
            let decoded = BASE64_STANDARD.decode(redact(BASE64_STANDARD.encode(format!("{prefix}{value}:x")))).unwrap();
            prop_assert!(decoded.starts_with(prefix.as_bytes()) && decoded.ends_with(b":x"));
            prop_assert!(String::from_utf8_lossy(&decoded).contains("he_placeholde"));
        }
    }
}
