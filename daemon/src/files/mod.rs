//! Working in folders whose content is hostile.

mod ancestors;
mod notices;
mod remove;
mod root;
mod sparse;
mod stamp;

use std::io::{self, Read, Write};

pub use ancestors::AncestorMatcher;
use blitz_policy::{Digest, Hasher};
pub use notices::{Notice, Notices, Watch};
pub use remove::{Doomed, remove_tree};
pub use root::{MAX_PATH_BYTES, Root, kind, list, permissions};
pub use sparse::{SparseWriter, is_sparse};
pub use stamp::{Stamp, Time, settle};

/// Copies all of `from`, and gives its digest and length.
pub fn copy_hashed(mut from: impl Read, mut to: impl Write) -> io::Result<(Digest, u64)> {
    let (mut hasher, mut length) = (Hasher::default(), 0);
    let mut buffer = Vec::with_capacity(CHUNK_BYTES);
    while from.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut buffer)? > 0 {
        hasher.update(&buffer);
        to.write_all(&buffer)?;
        length += buffer.len() as u64;
        buffer.clear();
    }
    to.flush()?;
    Ok((hasher.finish(), length))
}

const CHUNK_BYTES: usize = 96 << 10;

/// Reads all of `from`, unless that is more than `limit`.
pub fn read_limited(from: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if from.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        let message = format!("it is larger than {}", blitz_policy::settings::Size(limit));
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}

/// A new name of twelve hexadecimal digits.
pub fn new_id() -> String {
    hex::encode(&uuid::Uuid::new_v4().as_bytes()[..6])
}

/// Copies a file's content, with its holes, and by reflink where the filesystem has them.
pub fn copy_file(mut from: &std::fs::File, mut to: &std::fs::File) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let stat = rustix::fs::fstat(from)?;
    if is_sparse(&stat) {
        sparse::copy_data_ranges(from, to, stat.st_size as u64)
    } else {
        io::copy(&mut from, &mut to).map(drop)
    }
}

/// Puts a whole new file in place of `path`, or leaves the old one.
pub fn replace(path: &std::path::Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut aside = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    aside.write_all(content)?;
    aside.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode))?;
    aside.as_file().sync_data()?;
    aside.persist(path)?;
    crate::durable::sync_path(path.parent().unwrap_or(path))
}

/// The outcome for each item, in order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> io::Result<R> + Sync) -> io::Result<Vec<R>> {
    let shares = in_shares(items, |share| share.iter().map(&work).collect::<io::Result<Vec<R>>>())?;
    Ok(shares.into_iter().flatten().collect())
}

/// The outcome for each share of the items, in order. Many are shared out among the processors.
pub fn in_shares<T: Sync, R: Send>(items: &[T], work: impl Fn(&[T]) -> io::Result<R> + Sync) -> io::Result<Vec<R>> {
    if items.len() < 32 {
        return Ok(vec![work(items)?]);
    }
    let (threads, work) = (std::thread::available_parallelism().map_or(1, usize::from).min(8), &work);
    std::thread::scope(|scope| {
        let shares =
            Vec::from_iter(items.chunks(items.len().div_ceil(threads)).map(|share| scope.spawn(move || work(share))));
        shares.into_iter().map(|share| share.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
