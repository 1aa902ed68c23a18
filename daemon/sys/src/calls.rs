//! Machine code with which a traced process makes many system calls between two stops.

std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl blitz_call_loop, blitz_call_loop_end",
    ".hidden blitz_call_loop, blitz_call_loop_end",
    "blitz_call_loop:",
    "2:",
    "mov rax, [rbx]",
    "test rax, rax",
    "js 3f",
    "mov rdi, [rbx + 8]",
    "mov rsi, [rbx + 16]",
    "mov rdx, [rbx + 24]",
    "mov r10, [rbx + 32]",
    "mov r8, [rbx + 40]",
    "mov r9, [rbx + 48]",
    "syscall",
    "mov [rbx + 56], rax",
    "add rbx, 64",
    "cmp rax, -4095",
    "jb 2b",
    "3:",
    "int3",
    "blitz_call_loop_end:",
    ".popsection",
);

unsafe extern "C" {
    static blitz_call_loop: u8;
    static blitz_call_loop_end: u8;
}

/// It works at any address. `rbx` points to rows of eight words: a call's number, six arguments, and room for the
/// result. It traps after a call that fails, or at a negative number.
pub fn call_loop() -> &'static [u8] {
    let (start, end) = (&raw const blitz_call_loop, &raw const blitz_call_loop_end);
    // SAFETY: the two labels enclose the read-only bytes above.
    unsafe { std::slice::from_raw_parts(start, end as usize - start as usize) }
}
