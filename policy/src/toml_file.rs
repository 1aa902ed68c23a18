//! TOML that people write, with errors that name the line and the nearest known key.

use serde::de::DeserializeOwned;

use crate::{Reason, Refusal, did_you_mean};

/// `name` is what errors call the file, and `manual` says where its keys are listed.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], name: &str, reason: Reason, manual: &str) -> Result<T, Refusal> {
    let text =
        str::from_utf8(bytes).map_err(|_| reason.refuse(format!("{name} is not UTF-8 text"), "Save it as UTF-8."))?;
    crate::limits::check_toml_size(text)
        .map_err(|problem| reason.refuse(format!("{name}: {problem}"), "Move large data into files of its own."))?;
    // Otherwise the line ends of the file would be part of the text in it.
    let text = text.replace("\r\n", "\n");
    toml::from_str(&text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(start).filter(|byte| *byte == b'\n').count();
        let (message, hint) = explain(error.message().trim(), manual);
        reason.refuse(format!("{name}, line {line}: {message}"), hint)
    })
}

/// serde puts an unknown key and then the known ones in backticks.
fn explain(message: &str, manual: &str) -> (String, String) {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(key) if message.starts_with("unknown field") => {
            let known: Vec<&str> = quoted.collect();
            let best = crate::nearest(key, known.iter().copied()).into_iter().take(1);
            let hint = format!("{}The keys of this table are: {}.", did_you_mean(key, best), known.join(", "));
            (format!("unknown key `{key}`"), hint)
        }
        _ => (message.to_owned(), format!("Correct that line. {manual}.")),
    }
}
