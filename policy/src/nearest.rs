//! Suggestions for a mistyped name.

const MOST: usize = 3;
/// Comparing two names takes time proportional to the product of their lengths.
const MAX_NAME_BYTES: usize = 256;

/// The known names that resemble `name`, best first.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    if name.len() > MAX_NAME_BYTES {
        return Vec::new();
    }
    let wanted = name.to_lowercase();
    let known = known.into_iter().filter(|each| each.len() <= MAX_NAME_BYTES);
    let mut scored: Vec<(f64, &str)> =
        known.map(|each| (strsim::jaro_winkler(&wanted, &each.to_lowercase()), each)).collect();
    scored.retain(|(score, _)| *score > 0.75);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().take(MOST).map(|(_, each)| each).collect()
}

/// "Did you mean …? ", or nothing where no name is close.
pub fn did_you_mean<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    match &nearest(name, known)[..] {
        [] => String::new(),
        names => format!("Did you mean `{}`? ", names.join("` or `")),
    }
}
