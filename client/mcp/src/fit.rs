//! Making results fit a model's context.

use std::io::{self, Read, Seek, SeekFrom};

use base64::prelude::{BASE64_STANDARD, Engine};
use blitz::{Code, Error};
use rmcp::model::{CallToolResult, ContentBlock};
use serde::Serialize;
use serde_json::{Value, json};

pub const PAGE_BYTES: usize = 24_000;
/// Once encoded, this is the 5 MB that models commonly take.
pub const MAX_IMAGE_BYTES: u64 = 3_750_000;
pub const MAX_LISTED: usize = 100;

/// The start and the end of a long text. `rest` says how to read what lies from an offset on.
pub fn middle_cut(text: &str, most: usize, rest: impl FnOnce(usize) -> String) -> String {
    if text.len() <= most {
        return text.into();
    }
    let boundary = |at: usize| (0..=at).rev().find(|at| text.is_char_boundary(*at)).unwrap_or(0);
    let (head, tail) = (boundary(most / 2), boundary(text.len() - most / 2));
    format!("{}\n[… {} bytes left out{} …]\n{}", &text[..head], tail - head, rest(head), &text[tail..])
}

pub fn brief(text: &str, most: usize) -> String {
    middle_cut(text, most, |_| String::new())
}

pub fn error(error: &Error) -> Error {
    error.code.error(brief(&error.message, 4000), brief(&error.hint, 2000))
}

/// Keeps the start of each long list among an object's fields, and adds `NAME_total`.
pub fn shorten_lists(value: impl Serialize) -> Value {
    let mut value = json!(value);
    let Some(fields) = value.as_object_mut() else { return value };
    let mut totals = Vec::new();
    for (name, items) in fields.iter_mut().filter_map(|(name, field)| Some((name, field.as_array_mut()?))) {
        totals.extend((items.len() > MAX_LISTED).then(|| (format!("{name}_total"), json!(items.len()))));
        items.truncate(MAX_LISTED);
    }
    fields.extend(totals);
    value
}

fn unreadable(error: io::Error) -> Error {
    Code::NotFound.error(format!("the file cannot be read: {error}"), "Check its path.")
}

/// One page of text. It ends at a whole character, and `next_offset` is where the next one starts.
pub fn page(mut source: impl Read + Seek, offset: u64) -> blitz::Result<Value> {
    let (total, mut bytes) = (source.seek(SeekFrom::End(0)).map_err(unreadable)?, Vec::new());
    if offset > total {
        return Err(Code::InvalidInput.error(format!("there are only {total} bytes"), "Give a smaller `offset`."));
    }
    source.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
    source.take(PAGE_BYTES as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    let has_more = offset + (bytes.len() as u64) < total;
    let bytes = if has_more { blitz::whole_characters(&bytes) } else { &bytes };
    let next = has_more.then_some(offset + bytes.len() as u64);
    Ok(json!({"text": String::from_utf8_lossy(bytes), "offset": offset, "next_offset": next, "total_bytes": total}))
}

/// `None` unless it is of a kind that models take, and no larger than `most`.
pub fn image(source: &mut (impl Read + Seek), most: u64) -> Option<ContentBlock> {
    let mut bytes = Vec::new();
    source.rewind().and_then(|()| source.take(12).read_to_end(&mut bytes)).ok()?;
    let kind = match bytes[..] {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P'] => "image/webp",
        _ => return None,
    };
    source.take(most).read_to_end(&mut bytes).ok()?;
    (bytes.len() as u64 <= most).then(|| ContentBlock::image(BASE64_STANDARD.encode(bytes), kind))
}

/// An image, a page of text, or only the size of anything else.
pub fn file(mut source: impl Read + Seek, offset: u64) -> blitz::Result<CallToolResult> {
    if let Some(image) = image(&mut source, MAX_IMAGE_BYTES) {
        return Ok(CallToolResult::success(vec![image]));
    }
    let page = page(source, offset)?;
    let next = ["It is not text, nor an image of under 3.75 MB. Convert or scale it with run_command."];
    Ok(CallToolResult::structured(match page["text"].as_str().is_some_and(|text| text.contains('\0')) {
        true => json!({"binary": true, "total_bytes": page["total_bytes"], "next": next}),
        false => page,
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn the_pages_from_where_a_text_was_cut_give_the_rest_of_it(piece in ".{1,9}", times in 1usize..20_000) {
            let (text, mut offset) = (piece.repeat(times), None);
            let cut = middle_cut(&text, 1000, |at| { offset = Some(at as u64); String::new() });
            prop_assert!(cut.len() < 1100);
            let mut whole = cut[..offset.map_or(cut.len(), |at| at as usize)].to_owned();
            while let Some(at) = offset {
                let page = page(io::Cursor::new(&text), at).unwrap();
                whole += page["text"].as_str().unwrap();
                offset = page["next_offset"].as_u64();
            }
            prop_assert_eq!(whole, text);
        }
    }
}
