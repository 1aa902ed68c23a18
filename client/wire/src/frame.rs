//! A streamed run. After the HTTP upgrade, both sides send frames: a kind, a big-endian 32-bit length, and bytes.
//!
//! A client cancels its run by closing the connection, or only its own half if it wants the result.

/// The value of the `Upgrade` header.
pub const PROTOCOL: &str = "blitz-stream";
pub const HEADER_BYTES: usize = 5;
/// The most that a frame of stdin, stdout or stderr carries.
pub const MAX_DATA_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// From the client. An empty one ends the input.
    Stdin = 0,
    Stdout = 1,
    Stderr = 2,
    /// The script is starting, and input may be sent. Carries the run's id.
    Started = 3,
    /// A line of text for the user.
    Note = 4,
    /// The JSON of an approval that the run waits for.
    Approval = 5,
    /// The JSON of the result. Nothing follows.
    Result = 6,
    /// A line that an installer has printed.
    Progress = 7,
}

pub fn header(kind: Kind, length: usize) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [kind as u8, a, b, c, d]
}

/// The kind, if it is a known one, and the length.
pub fn parse_header([kind, length @ ..]: [u8; HEADER_BYTES]) -> (Option<Kind>, usize) {
    use Kind::*;
    let kinds = [Stdin, Stdout, Stderr, Started, Note, Approval, Result, Progress];
    (kinds.get(usize::from(kind)).copied(), u32::from_be_bytes(length) as usize)
}

/// Memory to read a pipe or a socket into.
///
/// What it allocates starts on a page boundary. Some AMD processors copy several times slower to a few bytes past one,
/// which is where a large allocation starts.
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    /// The first `length` bytes. They hold what was put there, unless this is more than it has held before.
    pub fn first(&mut self, length: usize) -> &mut [u8] {
        const PAGE: usize = 4096;
        if self.bytes.is_empty() || self.bytes.len() < self.start + length {
            self.bytes = vec![0; length + PAGE];
            self.start = self.bytes.as_ptr().addr().wrapping_neg() % PAGE;
        }
        &mut self.bytes[self.start..][..length]
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, start: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::Buffer;

    #[test]
    fn a_buffer_starts_on_a_page_and_keeps_its_bytes() {
        let mut buffer = Buffer::default();
        for length in [0, 1, 4095, 4096, 65_536, 262_144, 7] {
            let bytes = Vec::from_iter((0..length).map(|at| (at % 251) as u8));
            buffer.first(length).copy_from_slice(&bytes);
            assert_eq!(buffer.first(length / 2), &bytes[..length / 2]);
            assert_eq!(buffer.first(length).as_ptr().addr() % 4096, 0);
        }
    }

    #[test]
    fn given_bytes_stay_where_they_are() {
        let given = b"input".to_vec();
        let (place, mut buffer) = (given.as_ptr(), Buffer::from(given));
        assert_eq!(buffer.first(5), b"input");
        assert_eq!(buffer.first(5).as_ptr(), place);
    }
}
