//! Where the kernel and our trampolines save registers on the stack.

use crate::arch::SavedAt;

/// The code that returns from a signal handler: `mov rax, 15; syscall`, in glibc and in musl.
pub const SIGNAL_RETURN: &[u8] = &[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];

/// The offset of a general register in the `ucontext_t` at the stack pointer.
const fn register(index: i32) -> u64 {
    40 + 8 * index as u64
}

pub const SIGNAL_FRAME: SavedAt = SavedAt {
    ip: register(libc::REG_RIP),
    sp: register(libc::REG_RSP),
    fp: register(libc::REG_RBP),
    link: None,
};

/// Where a trampoline that has a frame keeps the frame pointer and the link register, if it changes them.
pub const SAVED_BY_TRAMPOLINE: Option<[u64; 2]> = None;
