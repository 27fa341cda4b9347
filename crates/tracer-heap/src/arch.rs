//! What depends on x86-64.

pub use tracer_linux::arch::PAGE_SIZE;

/// A process gets higher addresses only if it asks for them. Programs keep tags in the other bits.
pub const ADDRESS_BITS: u32 = 47;
pub const ADDRESS_END: u64 = 1 << ADDRESS_BITS;
/// A function may use this many bytes below its stack pointer.
pub const RED_ZONE: u64 = 128;
/// How many registers keep their values across a call, and are not shown in `/proc/TASK/syscall`.
pub const CALLEE_SAVED_REGISTERS: u64 = 6;
/// How many pointers the general and vector registers of a running thread can plausibly hold.
pub const ALL_REGISTERS: u64 = 48;

/// The place of the thread's id in glibc's `struct pthread`.
pub const GLIBC_TID_OFFSET: u64 = 0x2d0;

/// The words of a core's `NT_PRSTATUS` note.
pub mod prstatus {
    use std::ops::Range;

    pub const TID: usize = 4;
    pub const REGISTERS: Range<usize> = 14..41;
    pub const SYSCALL: usize = 14 + 15;
    pub const STACK_POINTER: usize = 14 + 19;
}

/// The bytes of a core's `NT_PRPSINFO` note.
pub mod prpsinfo {
    use std::ops::Range;

    pub const PID: usize = 24;
    pub const NAME: Range<usize> = 40..56;
}

/// `epoll_wait`, `epoll_pwait` and `epoll_pwait2`.
pub const EPOLL_WAIT_SYSCALLS: [u64; 3] = [232, 281, 441];
