//! An interpreter's memory after its imports, saved so that later sandboxes need not repeat them.
//!
//! It is captured in a sandbox that never gets a request. It is restored into a new process that is confined like any
//! script, by calls that this process makes itself, so an image can give it nothing that it could not take anyway.

mod capture;
mod restore;
mod tracee;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(super) use capture::capture;
pub(super) use restore::restore;
use serde::{Deserialize, Serialize};

/// It follows the saved bytes, and is followed by its own offset.
#[derive(Serialize, Deserialize)]
struct Index {
    /// The C library has it in memory.
    pid: i32,
    registers: [u64; 19],
    /// For each signal that has one, its `struct kernel_sigaction`.
    actions: Vec<(u64, [u8; 32])>,
    regions: Vec<Region>,
    /// The address of the C library's note of where its heap ends.
    heap_end_variable: u64,
}

#[derive(Serialize, Deserialize)]
struct Region {
    start: u64,
    end: u64,
    protection: i32,
    backing: Backing,
    /// The address, length and offset in the image of each run of pages that differs from the backing.
    pieces: Vec<[u64; 3]>,
}

#[derive(Serialize, Deserialize)]
enum Backing {
    Zeros,
    /// Cleared at each fork, and so in each copy. The vDSO's `getrandom` has its key in such memory.
    Wiped,
    Stack,
    /// The vDSO or its data, by name. gVisor's vDSO has none, and is copied like any memory.
    Kernel(String),
    File {
        path: PathBuf,
        offset: u64,
        shared: bool,
        stamp: Stamp,
    },
}

type Stamp = (u64, i64, i64);

/// An upgrade of a library voids what was saved of its data.
fn stamp(root: &Path, path: &Path) -> io::Result<Stamp> {
    crate::mount_point::beneath(root, path).metadata().map(|found| (found.len(), found.mtime(), found.mtime_nsec()))
}
