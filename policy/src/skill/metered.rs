//! Limits on the work of loading one skill. Links and scripts can make a parser visit one file any number of times.

use std::cell::Cell;

use super::Folder;
use crate::Manifest;
use crate::settings::Size;

/// A failed read returns no length, but may have read a large part of the file.
const FAILED_READ_BYTES: usize = 1 << 20;

/// A skill's files, of which at most `max_bytes` can be read.
pub(crate) struct MeteredDirectory<'a, F> {
    inner: &'a F,
    max_bytes: usize,
    read_bytes: Cell<usize>,
}

impl<'a, F: Folder> MeteredDirectory<'a, F> {
    pub fn new(inner: &'a F, max_bytes: usize) -> Self {
        Self { inner, max_bytes, read_bytes: 0.into() }
    }

    pub fn read_bytes(&self) -> usize {
        self.read_bytes.get()
    }

    pub fn check_limit(&self) -> Result<(), String> {
        let describe = || format!("the skill's scripts and manifests exceed {}", Size(self.max_bytes as u64));
        (self.read_bytes() <= self.max_bytes).then_some(()).ok_or_else(describe)
    }
}

impl<F: Folder> Folder for MeteredDirectory<'_, F> {
    fn manifest(&self) -> &Manifest {
        self.inner.manifest()
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, String> {
        self.check_limit()?;
        let content = self.inner.read(path);
        self.read_bytes.set(self.read_bytes() + content.as_ref().map_or(FAILED_READ_BYTES, Vec::len));
        self.check_limit().and(content)
    }
}
