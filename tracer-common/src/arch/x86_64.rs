//! The shared constants that are specific to x86-64.

use super::FrameLayout;

pub const MAX_PAGE_SIZE: u64 = 4096;
/// A process gets higher addresses only if it asks for them.
pub const ADDRESS_BITS: u32 = 47;

/// How many registers that can hold a pointer keep their values across a call.
pub const CALLEE_SAVED_REGISTERS: usize = 6;
/// How many bytes a call puts on the stack.
pub const PUSHED_BY_CALL: u64 = 8;
/// Whether a frame pointer tells the caller's stack pointer.
pub const FRAME_POINTER_ENDS_FRAME: bool = true;
/// The outermost frames of the loader and of musl have no unwind entry that marks them as
/// outermost. They lie within this many bytes of the top of the stack.
pub const NEAR_TOP: u64 = 256;

/// An address without the tag that the CPU ignores.
#[inline(always)]
pub const fn untagged(address: u64) -> u64 {
    address
}

const FRAME_BITS: u32 = 13;

/// A layout in the 20 bits that a [`Rule`](crate::shm::rule::Rule) has for it, if it fits.
pub fn pack_layout(layout: FrameLayout) -> Option<u64> {
    let (frame, saved) = (layout.bytes / 8, layout.frame_pointer_at / 8);
    (frame >> FRAME_BITS | saved >> 7 == 0).then_some(frame | saved << FRAME_BITS)
}

#[inline(always)]
pub fn unpack_layout(bits: u64, is_from_frame_pointer: bool) -> FrameLayout {
    let (bytes, frame_pointer_at) = (bits % (1 << FRAME_BITS) * 8, (bits >> FRAME_BITS) * 8);
    FrameLayout { is_from_frame_pointer, bytes, return_at: 8, frame_pointer_at }
}

/// The path of the kernel struct field that holds a task's thread pointer.
pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.fsbase";

/// `AUDIT_ARCH_X86_64`, as a seccomp filter sees it.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// The offset from the thread pointer of the word that holds a sampled thread's countdown. Both glibc
/// and musl have their `sysinfo` field there, which only their 32-bit x86 ports use.
pub const COUNTDOWN_OFFSET: u32 = 0x20;

/// How far below its thread pointer a thread's `pthread_t` can point.
pub const MAX_THREAD_BLOCK_DISTANCE: u64 = 0;
/// The offsets from a `pthread_t` at which glibc and musl keep the thread's id.
pub const THREAD_ID_OFFSETS: [u32; 2] = [0x2d0, 0x30];

/// System call numbers.
pub mod numbers {
    pub const CLOSE: u32 = 3;
    pub const POLL: u32 = 7;
    pub const MMAP: u32 = 9;
    pub const MPROTECT: u32 = 10;
    pub const MUNMAP: u32 = 11;
    pub const BRK: u32 = 12;
    pub const RT_SIGACTION: u32 = 13;
    pub const RT_SIGPROCMASK: u32 = 14;
    pub const PWRITE: u32 = 18;
    pub const MREMAP: u32 = 25;
    pub const MADVISE: u32 = 28;
    pub const GETPID: u32 = 39;
    pub const SOCKET: u32 = 41;
    pub const CONNECT: u32 = 42;
    pub const SENDMSG: u32 = 46;
    pub const RECVMSG: u32 = 47;
    pub const CLONE: u32 = 56;
    pub const EXECVE: u32 = 59;
    pub const EXIT: u32 = 60;
    pub const FCNTL: u32 = 72;
    pub const GETRLIMIT: u32 = 97;
    pub const PRCTL: u32 = 157;
    pub const ARCH_PRCTL: u32 = 158;
    pub const GETTID: u32 = 186;
    pub const FUTEX: u32 = 202;
    pub const CLOCK_GETTIME: u32 = 228;
    pub const EXIT_GROUP: u32 = 231;
    pub const TGKILL: u32 = 234;
    pub const OPENAT: u32 = 257;
    pub const READLINKAT: u32 = 267;
    pub const FACCESSAT: u32 = 269;
    pub const SECCOMP: u32 = 317;
    pub const MEMFD_CREATE: u32 = 319;
    pub const EXECVEAT: u32 = 322;
    pub const CLONE3: u32 = 435;

    /// The gate waits for its socket with this.
    pub const FOR_POLLING: u32 = POLL;
    /// The gate asks with this whether a thread has a control block.
    pub const FOR_THREAD_POINTER: u32 = ARCH_PRCTL;
}
