//! Turning an interpreter that has only just been executed into the one in an image.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_GROWSDOWN, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};

use super::tracee::{Mapping, Row, Tracee, row};
use super::{Backing, Index, Region, stamp};

/// The lowest descriptor that the process has free.
const OPENED: u64 = 4;

/// The process has `image` open under the same number. After a failure it must be killed.
pub fn restore(pid: i32, root: &Path, image: &File) -> io::Result<()> {
    let (mut tracee, index) = (Tracee::stopped(pid)?, read_index(image)?);
    if index.pid != pid {
        return Err(io::Error::other("it was made under another process id"));
    }
    let (own, descriptor) = (tracee.mappings()?, image.as_raw_fd() as u64);
    check_room(&tracee, &own, &index)?;
    let (mut rows, mut open) = (Vec::new(), None);
    for region in &index.regions {
        match &region.backing {
            Backing::Kernel(name) => {
                let length = region.end - region.start;
                let now = own.iter().find(|each| each.name == *name && each.end - each.start == length);
                let from = now.ok_or_else(|| io::Error::other(format!("{name} differs")))?.start;
                rows.push(row(
                    libc::SYS_mremap,
                    [from, length, length, (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64, region.start],
                ));
                continue;
            }
            Backing::File { path, stamp: then, .. } if open != Some(path) => {
                if stamp(root, path)? != *then {
                    return Err(io::Error::other(format!("{} has changed", path.display())));
                }
                rows.extend(open.replace(path).map(|_| row(libc::SYS_close, [OPENED])));
                rows.push(row(libc::SYS_open, [tracee.place(&[path.as_os_str().as_encoded_bytes(), &[0]].concat())?]));
            }
            _ => {}
        }
        map(region, descriptor, &mut rows);
    }
    rows.extend([OPENED, descriptor].map(|each| row(libc::SYS_close, [each])));
    for (signal, action) in &index.actions {
        rows.push(row(libc::SYS_rt_sigaction, [*signal, tracee.place(action)?, 0, 8]));
    }
    rows.push(row(libc::SYS_brk, []));
    let results = tracee.call(&rows)?;
    let is_as_asked = |(row, result): (&Row, &u64)| match row[0] as libc::c_long {
        libc::SYS_pread64 => *result == row[3],
        libc::SYS_open => *result == OPENED,
        _ => true,
    };
    if !rows.iter().zip(&results).all(is_as_asked) {
        return Err(io::Error::other("it was not read whole"));
    }
    // The old heap is plain memory now, and the kernel's own lies elsewhere.
    tracee.write(index.heap_end_variable, &results[results.len() - 1].to_ne_bytes())?;
    tracee.release(index.registers)
}

fn read_index(image: &File) -> io::Result<Index> {
    let (end, mut offset) = (image.metadata()?.len().saturating_sub(8), [0; 8]);
    image.read_exact_at(&mut offset, end)?;
    let mut bytes = vec![0; end.saturating_sub(u64::from_le_bytes(offset)) as usize];
    image.read_exact_at(&mut bytes, u64::from_le_bytes(offset))?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

/// Both layouts are random, so now and then something that is still needed lies in the way.
fn check_room(tracee: &Tracee, own: &[Mapping], index: &Index) -> io::Result<()> {
    let is_needed = |each: &&Mapping| {
        each.name.starts_with("[v") || each.name == "[stack]" || (each.start..each.end).contains(&tracee.registers.rip)
    };
    // The old stack must be able to grow, too.
    let reach = |region: &Region| {
        region.start.saturating_sub(if matches!(region.backing, Backing::Stack) { 16 << 20 } else { 0 })
    };
    let overlaps =
        |each: &Mapping| index.regions.iter().any(|region| reach(region) < each.end && each.start < region.end);
    if own.iter().filter(is_needed).any(overlaps) { Err(io::Error::other("its addresses are taken")) } else { Ok(()) }
}

/// Saved pages are copied and not mapped, for programs rely on how anonymous memory grows and is cleared.
fn map(Region { start, end, protection, backing, pieces }: &Region, image: u64, rows: &mut Vec<Row>) {
    let (flags, file, offset) = match backing {
        Backing::File { offset, shared, .. } => (if *shared { MAP_SHARED } else { MAP_PRIVATE }, OPENED, *offset),
        Backing::Stack => (MAP_PRIVATE | MAP_ANONYMOUS | MAP_GROWSDOWN, u64::MAX, 0),
        _ => (MAP_PRIVATE | MAP_ANONYMOUS, u64::MAX, 0),
    };
    let at_first = if pieces.is_empty() { *protection } else { protection | PROT_READ | PROT_WRITE };
    rows.push(row(libc::SYS_mmap, [*start, end - start, at_first as u64, (flags | MAP_FIXED) as u64, file, offset]));
    rows.extend(
        pieces.iter().map(|[address, length, offset]| row(libc::SYS_pread64, [image, *address, *length, *offset])),
    );
    let wipe = row(libc::SYS_madvise, [*start, end - start, libc::MADV_WIPEONFORK as u64]);
    rows.extend(matches!(backing, Backing::Wiped).then_some(wipe));
    rows.extend((at_first != *protection).then(|| row(libc::SYS_mprotect, [*start, end - start, *protection as u64])));
}
