//! A process that has stopped for its tracer: its memory, its mappings, and calls made in its name.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;

use blitz_sys::{Resume, call_loop, resume, wait_any};
use libc::user_regs_struct as Registers;
use nix::sys::ptrace;
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;

/// Beneath the stack pointer, where even a new process has this much: first for what calls point to, then for them.
const DATA_BYTES: u64 = 32 << 10;
const ROWS: usize = 500;
const ROW_BYTES: usize = 64;

/// A call's number and arguments.
pub type Row = [u64; 7];

pub fn row<const N: usize>(number: libc::c_long, arguments: [u64; N]) -> Row {
    std::array::from_fn(|at| if at == 0 { number as u64 } else { arguments.get(at - 1).copied().unwrap_or(0) })
}

/// A line of `/proc/PID/maps`.
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub protection: i32,
    pub shared: bool,
    pub offset: u64,
    pub name: String,
}

pub struct Tracee {
    pub pid: i32,
    pub memory: File,
    /// As they were at its stop.
    pub registers: Registers,
    data_used: u64,
}

/// Those that differ between two processes at the end of a system call.
pub fn general(registers: &mut Registers) -> [&mut u64; 19] {
    let Registers {
        rax,
        rbx,
        rcx,
        rdx,
        rsi,
        rdi,
        rbp,
        rsp,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rip,
        eflags,
        fs_base,
        ..
    } = registers;
    [rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip, eflags, fs_base]
}

fn await_trap(pid: i32) -> io::Result<()> {
    loop {
        match wait_any(true)?.filter(|change| change.thread == pid).map(|change| change.status.stopped_signal()) {
            Some(Some(libc::SIGTRAP)) => return Ok(()),
            Some(other) => return Err(io::Error::other(format!("it ended, or stopped for {other:?}"))),
            None => {}
        }
    }
}

impl Tracee {
    /// Waits for its next SIGTRAP.
    pub fn stopped(pid: i32) -> io::Result<Self> {
        await_trap(pid)?;
        let memory = File::open(format!("/proc/{pid}/mem"))?;
        Ok(Self { pid, memory, registers: ptrace::getregs(Pid::from_raw(pid))?, data_used: 0 })
    }

    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        let parse = |line: &str| {
            let [range, access, offset, _, _, name] =
                <[&str; 6]>::try_from(Vec::from_iter(line.splitn(6, ' ').chain([""]).take(6))).ok()?;
            let (number, (start, end)) = (|text| u64::from_str_radix(text, 16).ok(), range.split_once('-')?);
            let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
            let protection = rights.iter().filter(|(letter, _)| access.contains(*letter)).map(|(_, bit)| bit).sum();
            let (shared, name) = (access.ends_with('s'), name.trim_start().into());
            Some(Mapping {
                start: number(start)?,
                end: number(end)?,
                protection,
                shared,
                offset: number(offset)?,
                name,
            })
        };
        let text = std::fs::read_to_string(format!("/proc/{}/maps", self.pid))?;
        // The second serves the code that gVisor has patched, and a copy starts with none.
        let lines = text.lines().filter(|line| !line.ends_with("[vsyscall]") && !line.ends_with("[usertrap]"));
        lines.map(|line| parse(line).ok_or_else(|| io::Error::other(format!("`{line}` is no mapping")))).collect()
    }

    /// Where each mapping starts that a fork clears.
    pub fn wiped(&self) -> io::Result<Vec<u64>> {
        let (text, mut start, mut starts) =
            (std::fs::read_to_string(format!("/proc/{}/smaps", self.pid))?, 0, Vec::new());
        for line in text.lines() {
            match line.strip_prefix("VmFlags:") {
                Some(flags) => starts.extend(flags.split(' ').any(|flag| flag == "wf").then_some(start)),
                None => {
                    start =
                        line.split_once('-').and_then(|(first, _)| u64::from_str_radix(first, 16).ok()).unwrap_or(start)
                }
            }
        }
        Ok(starts)
    }

    fn scratch(&self) -> u64 {
        (self.registers.rsp - 4096 - DATA_BYTES) & !63
    }

    /// gVisor's `/proc/PID/mem` can only be read.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let there = RemoteIoVec { base: address as usize, len: bytes.len() };
        let count = process_vm_writev(Pid::from_raw(self.pid), &[io::IoSlice::new(bytes)], &[there])?;
        if count == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
    }

    /// Gives the address at which it has put them.
    pub fn place(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let address = self.scratch() + self.data_used;
        self.data_used += (bytes.len() as u64).next_multiple_of(8);
        if self.data_used > DATA_BYTES {
            return Err(io::Error::other("it has too many files"));
        }
        self.write(address, bytes).map(|()| address)
    }

    /// Gives each call's result. The code at which the process stopped is overwritten for this.
    pub fn call(&self, rows: &[Row]) -> io::Result<Vec<u64>> {
        let (table, mut results) = (self.scratch() - ((ROWS + 1) * ROW_BYTES) as u64, Vec::new());
        for (address, chunk) in (self.registers.rip..).step_by(8).zip(call_loop().chunks(8)) {
            let word = std::array::from_fn(|at| chunk.get(at).copied().unwrap_or(0));
            ptrace::write(Pid::from_raw(self.pid), address as _, i64::from_ne_bytes(word))?;
        }
        for chunk in rows.chunks(ROWS) {
            // A row that is not reached keeps this result, which reads as a failure.
            let words = chunk.iter().flat_map(|row| row.iter().copied().chain([u64::MAX])).chain([u64::MAX]);
            let mut bytes = Vec::from_iter(words.flat_map(u64::to_ne_bytes));
            self.write(table, &bytes)?;
            ptrace::setregs(Pid::from_raw(self.pid), Registers { rbx: table, orig_rax: u64::MAX, ..self.registers })?;
            resume(self.pid, Resume::Run, 0)?;
            await_trap(self.pid)?;
            self.memory.read_exact_at(&mut bytes, table)?;
            for (row, result) in chunk.iter().zip(bytes.as_chunks().0.iter().skip(7).step_by(8)) {
                match i64::from_ne_bytes(*result) {
                    errno @ -4095..0 => {
                        return Err(io::Error::other(format!(
                            "call {}: {}",
                            row[0],
                            io::Error::from_raw_os_error(-errno as i32)
                        )));
                    }
                    result => results.push(result as u64),
                }
            }
        }
        Ok(results)
    }

    /// Lets it go on from elsewhere, untraced.
    pub fn release(mut self, saved: [u64; 19]) -> io::Result<()> {
        general(&mut self.registers).into_iter().zip(saved).for_each(|(register, value)| *register = value);
        ptrace::setregs(Pid::from_raw(self.pid), Registers { orig_rax: u64::MAX, ..self.registers })?;
        resume(self.pid, Resume::Detach, 0)
    }
}
