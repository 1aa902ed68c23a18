//! Replacing secret values in a byte stream that arrives in arbitrary chunks.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use memchr::memmem;

/// A shorter value would match unrelated data.
const MIN_VALUE_BYTES: usize = 4;

/// A value, and the bytes that replace it.
pub type Replacement = (Vec<u8>, Vec<u8>);

/// Where values overlap, the leftmost is replaced, and of those the longest.
#[derive(Default)]
pub struct Redactor {
    replacements: Vec<Replacement>,
}

impl Redactor {
    /// If a value is listed twice, its first replacement applies.
    pub fn new(replacements: impl IntoIterator<Item = Replacement>) -> Self {
        let mut replacements =
            Vec::from_iter(replacements.into_iter().filter(|(value, _)| value.len() >= MIN_VALUE_BYTES));
        replacements.sort_by_key(|(value, _)| Reverse(value.len()));
        Self { replacements }
    }

    pub fn redact_all(&self, bytes: &[u8]) -> Vec<u8> {
        self.redact_chunk(&mut Vec::new(), bytes, true)
    }

    /// Returns the redacted form of `pending` followed by `chunk`. Unless `is_last`, a suffix that could be the start
    /// of a value stays in `pending` for the next call. No other byte is delayed.
    pub fn redact_chunk(&self, pending: &mut Vec<u8>, chunk: &[u8], is_last: bool) -> Vec<u8> {
        let mut joined = std::mem::take(pending);
        let input = if joined.is_empty() {
            chunk
        } else {
            joined.extend_from_slice(chunk);
            &joined
        };
        let find_end = |start| if is_last { input.len() } else { self.find_partial_value(input, start) };
        let (mut output, mut start, mut end) = (Vec::with_capacity(input.len()), 0, find_end(0));
        let find_value = |index: usize, start: usize| {
            memmem::find(&input[start..], &self.replacements[index].0).map(|offset| Reverse((start + offset, index)))
        };
        // The next occurrence of each value.
        let mut occurrences =
            BinaryHeap::from_iter((0..self.replacements.len()).filter_map(|index| find_value(index, 0)));
        while let Some(Reverse((offset, index))) = occurrences.pop().filter(|Reverse((offset, _))| *offset < end) {
            if offset >= start {
                let (value, replacement) = &self.replacements[index];
                output.extend_from_slice(&input[start..offset]);
                output.extend_from_slice(replacement);
                start = offset + value.len();
            }
            occurrences.extend(find_value(index, start));
            if start > end {
                end = find_end(start);
            }
        }
        output.extend_from_slice(&input[start..end]);
        pending.extend_from_slice(&input[end..]);
        output
    }

    /// Whether `text` contains a value in any ASCII letter case.
    pub fn matches_ignoring_case(&self, text: &[u8]) -> bool {
        let mut values = self.replacements.iter().map(|(value, _)| value);
        values.any(|value| text.windows(value.len()).any(|window| window.eq_ignore_ascii_case(value)))
    }

    /// The first index from `start` at which the rest of `input` is a proper prefix of a value, or `input.len()`.
    fn find_partial_value(&self, input: &[u8], start: usize) -> usize {
        let indexes = self.replacements.iter().filter_map(|(value, _)| {
            let first = start.max((input.len() + 1).saturating_sub(value.len()));
            let mut candidates = memchr::memchr_iter(value[0], &input[first..]).map(|offset| first + offset);
            candidates.find(|index| value.starts_with(&input[*index..]))
        });
        indexes.min().unwrap_or(input.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn redact_naively(mut input: &[u8], replacements: &[Replacement]) -> Vec<u8> {
        let mut output = Vec::new();
        while !input.is_empty() {
            let matches = replacements.iter().rev().filter(|(value, _)| input.starts_with(value));
            let longest = matches.max_by_key(|(value, _)| value.len());
            output.extend(longest.map_or(&input[..1], |(_, replacement)| replacement));
            input = &input[longest.map_or(1, |(value, _)| value.len())..];
        }
        output
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn output_is_independent_of_chunk_boundaries(
            values in vec(vec(0..2u8, 4..8), 0..4),
            chunks in vec(vec(0..2u8, 0..7), 0..16),
        ) {
            let replacements = Vec::from_iter(values.into_iter().zip((10..).map(|byte| vec![byte])));
            let (redactor, mut pending) = (Redactor::new(replacements.clone()), Vec::new());
            let mut output =
                Vec::from_iter(chunks.iter().flat_map(|chunk| redactor.redact_chunk(&mut pending, chunk, false)));
            output.extend(redactor.redact_chunk(&mut pending, &[], true));
            prop_assert_eq!(output, redact_naively(&chunks.concat(), &replacements));
        }
    }

    #[test]
    fn only_a_prefix_of_a_value_is_delayed() {
        let (redactor, mut pending) = (Redactor::new([(b"secret".into(), b"X".into())]), Vec::new());
        let outputs = [&b"data: 1\n\n"[..], b"a sec", b"ond secret"]
            .map(|chunk| redactor.redact_chunk(&mut pending, chunk, false));
        assert_eq!(outputs, [&b"data: 1\n\n"[..], b"a ", b"second X"]);
    }
}
