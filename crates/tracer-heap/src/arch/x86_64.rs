//! What depends on x86-64.

use crate::image::Window;

pub const NAME: &str = "x86-64";

/// A function may use this many bytes below its stack pointer.
pub const RED_ZONE: u64 = 128;
/// How many registers keep their values across a call, and are not shown in `/proc/TASK/syscall`.
pub const CALLEE_SAVED_REGISTERS: u64 = 6;
/// How many pointers the general and vector registers of a running thread can plausibly hold.
pub const ALL_REGISTERS: u64 = 48;

/// A thread's block lies no further than this below the end of its stack's mapping.
pub const MAX_ABOVE_THREAD_BLOCK: u64 = 8 << 10;
/// Whether a thread's variables lie above its block. Otherwise they end where it begins.
pub const THREAD_LOCALS_ARE_ABOVE: bool = false;

/// The start of glibc's `struct pthread`, if a word that holds its own address is part of one. The ABI
/// has the block begin with that address, and glibc stores it again.
pub fn glibc_thread_block(window: &mut Window, address: u64) -> Option<u64> {
    (window.word(address + 16) == address).then_some(address)
}

/// The words of a core's `NT_PRSTATUS` note.
pub mod prstatus {
    use std::ops::Range;

    pub const TID: usize = 4;
    pub const REGISTERS: Range<usize> = 14..41;
    pub const SYSCALL: usize = 14 + 15;
    pub const STACK_POINTER: usize = 14 + 19;
}

/// `epoll_wait`, `epoll_pwait` and `epoll_pwait2`.
pub const EPOLL_WAIT_SYSCALLS: [u64; 3] = [232, 281, 441];
