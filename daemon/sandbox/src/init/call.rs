//! A system call at which a traced process has stopped.

use std::ffi::OsString;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use nix::sys::ptrace;
use nix::unistd::Pid;
use rustix::io::{Errno, Result};

/// Beneath the stack pointer and its red zone, nothing is in use while the thread is in a call.
const SCRATCH_BYTES: u64 = 1024;

#[derive(Clone)]
pub(super) struct Call {
    pub thread: i32,
    registers: libc::user_regs_struct,
}

fn errno(error: nix::Error) -> Errno {
    Errno::from_raw_os_error(error as i32)
}

impl Call {
    pub fn of(thread: i32) -> Option<Self> {
        Some(Self { thread, registers: ptrace::getregs(Pid::from_raw(thread)).ok()? })
    }

    pub fn number(&self) -> libc::c_long {
        self.registers.orig_rax as libc::c_long
    }

    pub fn argument(&self, index: usize) -> u64 {
        let libc::user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. } = self.registers;
        [rdi, rsi, rdx, r10, r8, r9][index]
    }

    pub fn int(&self, index: usize) -> i32 {
        self.argument(index) as i32
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        let libc::user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. } = &mut self.registers;
        *[rdi, rsi, rdx, r10, r8, r9][index] = value;
        self.store();
    }

    /// The kernel skips the call, and it ends like this.
    pub fn answer(&mut self, outcome: Result<()>) {
        self.registers.orig_rax = u64::MAX;
        self.registers.rax = outcome.map_or_else(|error| -i64::from(error.raw_os_error()) as u64, |()| 0);
        self.store();
    }

    /// It fails only for a thread that has been killed, which makes no more calls.
    fn store(&self) {
        let _ = ptrace::setregs(Pid::from_raw(self.thread), self.registers);
    }

    /// The bytes that an argument points to. Aligned words never reach into a page that is not mapped.
    fn bytes(&self, index: usize) -> impl Iterator<Item = Result<u8>> {
        let (start, thread) = (self.argument(index), Pid::from_raw(self.thread));
        let word = move |address: u64| match ptrace::read(thread, address as _) {
            Ok(word) => word.to_ne_bytes().map(Ok),
            Err(_) => [Err(Errno::FAULT); 8],
        };
        (start & !7..=u64::MAX).step_by(8).flat_map(word).skip((start & 7) as usize)
    }

    pub fn read(&self, index: usize, length: usize) -> Result<Vec<u8>> {
        self.bytes(index).take(length).collect()
    }

    /// No more than the first `most` bytes.
    pub fn path(&self, index: usize, most: usize) -> Result<PathBuf> {
        let bytes = self.bytes(index).take(most).take_while(|byte| *byte != Ok(0)).collect::<Result<_>>()?;
        Ok(OsString::from_vec(bytes).into())
    }

    /// Points the first or second argument at other bytes. Another thread could change them, so this guards nothing.
    pub fn substitute(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        if bytes.len() as u64 > SCRATCH_BYTES / 2 {
            return Err(Errno::NAMETOOLONG);
        }
        let start = self.registers.rsp.wrapping_sub(SCRATCH_BYTES * (index as u64 + 1)) & !7;
        for (address, chunk) in (start..).step_by(8).zip([bytes, &[0]].concat().chunks(8)) {
            let word = std::array::from_fn(|at| chunk.get(at).copied().unwrap_or(0));
            ptrace::write(Pid::from_raw(self.thread), address as _, i64::from_ne_bytes(word)).map_err(errno)?;
        }
        self.set_argument(index, start);
        Ok(())
    }

    /// The address of a `connect` or a `bind`.
    pub fn address(&self) -> Result<Address> {
        let bytes = self.read(1, (self.int(2) as usize).min(128))?;
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
        let port = || rest.first_chunk().map(|port| u16::from_be_bytes(*port));
        let address = match i32::from(u16::from_ne_bytes(*family)) {
            libc::AF_UNIX => return Ok(Address::Unix(rest.to_vec())),
            libc::AF_INET => rest.get(2..).and_then(<[u8]>::first_chunk::<4>).map(|ip| Ipv4Addr::from(*ip).into()),
            libc::AF_INET6 => rest.get(6..).and_then(<[u8]>::first_chunk::<16>).map(|ip| Ipv6Addr::from(*ip).into()),
            _ => return Err(Errno::AFNOSUPPORT),
        };
        address.zip(port()).map(|(ip, port)| Address::Inet(SocketAddr::new(ip, port))).ok_or(Errno::INVAL)
    }

    /// `address` is of the same family as the one that it replaces.
    pub fn set_address(&mut self, address: SocketAddr) -> Result<()> {
        let head = |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
        self.substitute(
            1,
            &match address {
                SocketAddr::V4(v4) => [&head(libc::AF_INET)[..], &v4.ip().octets(), &[0; 8]].concat(),
                SocketAddr::V6(v6) => [&head(libc::AF_INET6)[..], &[0; 4], &v6.ip().octets(), &[0; 4]].concat(),
            },
        )
    }
}

pub(super) enum Address {
    Inet(SocketAddr),
    /// A path, or an abstract name after a NUL.
    Unix(Vec<u8>),
}
