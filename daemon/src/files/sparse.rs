//! Writing files so that their holes stay holes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, Stat, seek};
use rustix::io::Errno;

const BLOCK_BYTES: usize = 4096;

/// Whether the file has at least one block less on disk than its size needs.
pub fn is_sparse(stat: &Stat) -> bool {
    (stat.st_blocks as u64).saturating_mul(512).saturating_add(BLOCK_BYTES as u64) <= stat.st_size as u64
}

/// Copies `from`, which has `length` bytes, to the empty file `to` without reading its holes.
pub(super) fn copy_data_ranges(from: &File, mut to: &File, length: u64) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return to.set_len(length),
            start => start?,
        };
        end = seek(from, SeekFrom::Hole(start))?;
        [from, to].into_iter().try_for_each(|file| seek(file, SeekFrom::Start(start)).map(drop))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
}

/// Appends to a file at `offset`. With `skips_zeros`, a block of zeros is not written, and `flush` sets the length.
pub struct SparseWriter<'a> {
    file: &'a File,
    offset: u64,
    skips_zeros: bool,
}

impl<'a> SparseWriter<'a> {
    pub fn new(file: &'a File, offset: u64, skips_zeros: bool) -> Self {
        Self { file, offset, skips_zeros }
    }
}

impl Write for SparseWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let is_hole = |block: &[u8]| self.skips_zeros && *block == [0; BLOCK_BYTES][..block.len()];
        let mut blocks = bytes.chunks(BLOCK_BYTES).peekable();
        let starts_with_hole = blocks.peek().is_some_and(|block| is_hole(block));
        let length = blocks.take_while(|block| is_hole(block) == starts_with_hole).map(<[u8]>::len).sum();
        if !starts_with_hole {
            self.file.write_all_at(&bytes[..length], self.offset)?;
        }
        self.offset += length as u64;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.skips_zeros { self.file.set_len(self.offset) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_blocks_become_holes_only_on_request() {
        let content = [&[0; 1 << 20][..], b"data", &[0; 1 << 20]].concat();
        for skips_zeros in [false, true] {
            let file = tempfile::NamedTempFile::new().unwrap();
            crate::files::copy_hashed(&content[..], SparseWriter::new(file.as_file(), 0, skips_zeros)).unwrap();
            assert!(std::fs::read(&file).unwrap() == content);
            assert_eq!(is_sparse(&rustix::fs::fstat(&file).unwrap()), skips_zeros);
        }
    }
}
