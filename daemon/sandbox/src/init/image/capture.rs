//! Writing an image. It is refused for a process with any state that an image does not hold.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::ptrace::{self, Options};

use super::tracee::{Mapping, Tracee, general, row};
use super::{Backing, Index, Region, stamp};

const PAGE: usize = 4096;
const CHUNK: usize = 1 << 20;
const MAX_BYTES: u64 = 256 << 20;
/// Its three streams, and the socket for its instructions.
const DESCRIPTORS: usize = 4;

/// `root` is the interpreter's, as the init sees it. The process is of no use afterwards.
pub fn capture(pid: i32, mut socket: &UnixStream, root: &Path, image: &File) -> io::Result<()> {
    let mut address = [0; 8];
    socket.read_exact(&mut address).map_err(|_| io::Error::other("it has modules that are not tested for this"))?;
    ptrace::seize(nix::unistd::Pid::from_raw(pid), Options::empty())?;
    socket.write_all(b"g")?;
    let mut tracee = Tracee::stopped(pid)?;
    let count = |what: &str| fs::read_dir(format!("/proc/{pid}/{what}")).map(Iterator::count);
    if (count("task")?, count("fd")?) != (1, DESCRIPTORS) {
        return Err(io::Error::other("it has threads or open files"));
    }
    let mut out = Output { file: BufWriter::with_capacity(CHUNK, image), length: 0 };
    let wiped = tracee.wiped()?;
    let region = |mapping: &Mapping| {
        let backing = if wiped.contains(&mapping.start) { Backing::Wiped } else { backing(mapping, root)? };
        save(&tracee, mapping, backing, root, &mut out)
    };
    let regions = tracee.mappings()?.iter().map(region).collect::<io::Result<_>>()?;

    let signals = Vec::from_iter((1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(&(*signal as i32))));
    let mut actions = vec![[0; 32]; signals.len()];
    let start = tracee.place(actions.as_flattened())?;
    let ask = |(signal, address): (&u64, u64)| row(libc::SYS_rt_sigaction, [*signal, 0, address, 8]);
    tracee.call(&Vec::from_iter(signals.iter().zip((start..).step_by(32)).map(ask)))?;
    tracee.memory.read_exact_at(actions.as_flattened_mut(), start)?;
    let actions = signals.into_iter().zip(actions).filter(|(_, action)| *action != [0; 32]).collect();

    let registers = general(&mut tracee.registers).map(|register| *register);
    let index = Index { pid, registers, actions, regions, heap_end_variable: u64::from_le_bytes(address) };
    out.file.write_all(&postcard::to_stdvec(&index).map_err(io::Error::other)?)?;
    out.file.write_all(&out.length.to_le_bytes())?;
    out.file.flush()
}

struct Output<'a> {
    file: BufWriter<&'a File>,
    length: u64,
}

fn backing(Mapping { name, offset, shared, protection, .. }: &Mapping, root: &Path) -> io::Result<Backing> {
    Ok(match name.as_str() {
        "[stack]" => Backing::Stack,
        "[vdso]" | "[vvar]" | "[vvar_vclock]" => Backing::Kernel(name.clone()),
        "" | "[heap]" if !shared => Backing::Zeros,
        _ if *protection == libc::PROT_NONE => Backing::Zeros,
        _ if name.starts_with('/') && !(*shared && protection & libc::PROT_WRITE != 0) => {
            let path = Path::new("/").join(Path::new(name).strip_prefix(root).unwrap_or(name.as_ref()));
            Backing::File { stamp: stamp(root, &path)?, path, offset: *offset, shared: *shared }
        }
        _ => return Err(io::Error::other(format!("it has mapped `{name}`"))),
    })
}

fn save(tracee: &Tracee, mapping: &Mapping, backing: Backing, root: &Path, out: &mut Output<'_>) -> io::Result<Region> {
    let Mapping { start, end, protection, .. } = *mapping;
    let mut region = Region { start, end, protection, backing, pieces: Vec::new() };
    let original = match &region.backing {
        Backing::Kernel(_) | Backing::Wiped | Backing::File { shared: true, .. } => return Ok(region),
        // No library among those tested has its code relocated.
        Backing::File { .. } if protection == libc::PROT_READ | libc::PROT_EXEC => return Ok(region),
        _ if protection == libc::PROT_NONE => return Ok(region),
        Backing::File { path, offset, stamp, .. } => {
            Some((File::open(crate::mount_point::beneath(root, path))?, *offset, stamp.0))
        }
        Backing::Zeros | Backing::Stack => None,
    };
    for at in (start..end).step_by(CHUNK) {
        let length = CHUNK.min((end - at) as usize);
        let (mut now, mut before) = (vec![0; length], vec![0; length]);
        tracee.memory.read_exact_at(&mut now, at)?;
        if let Some((file, offset, size)) = &original {
            let from = offset + (at - start);
            file.read_exact_at(&mut before[..length.min(size.saturating_sub(from) as usize)], from)?;
        }
        let pages = (at..).step_by(PAGE).zip(now.chunks(PAGE).zip(before.chunks(PAGE)));
        for (address, (page, _)) in pages.filter(|(_, (page, original))| page != original) {
            match region.pieces.last_mut() {
                Some([first, length, _]) if *first + *length == address => *length += PAGE as u64,
                _ => region.pieces.push([address, PAGE as u64, out.length]),
            }
            out.file.write_all(page)?;
            out.length += PAGE as u64;
        }
        if out.length > MAX_BYTES {
            return Err(io::Error::other("it is too large"));
        }
    }
    Ok(region)
}
