//! The shared constants that are specific to aarch64.

use super::FrameLayout;

/// A kernel has pages of 4, 16 or 64 KiB.
pub const MAX_PAGE_SIZE: u64 = 64 << 10;
pub const ADDRESS_BITS: u32 = 48;

/// `x19` to `x29`, and `d8` to `d15`.
pub const CALLEE_SAVED_REGISTERS: usize = 19;
/// The return address is in the link register.
pub const PUSHED_BY_CALL: u64 = 0;
/// A function may keep its frame record anywhere in its frame. GCC puts it at the bottom.
pub const FRAME_POINTER_ENDS_FRAME: bool = false;
/// This includes musl's `struct pthread`, which lies between a stack and its thread pointer.
pub const NEAR_TOP: u64 = 512;

/// The CPU ignores the top byte of a pointer to data.
#[inline(always)]
pub const fn untagged(address: u64) -> u64 {
    address & u64::MAX >> 8
}

const FRAME_BITS: u32 = 11;
const HAS_FRAME_POINTER: u64 = 1 << FRAME_BITS;
const FROM_BOTTOM: u64 = 2 << FRAME_BITS;
const SLOT_SHIFT: u32 = FRAME_BITS + 2;

/// The return address must be near either end of the frame, and any frame pointer right below it.
pub fn pack_layout(layout: FrameLayout) -> Option<u64> {
    let from_bottom =
        layout.bytes.checked_sub(layout.return_at).filter(|_| layout.return_at != 0)?;
    let (frame, slot) = (layout.bytes / 16, layout.return_at.min(from_bottom) / 8);
    let flags = if layout.frame_pointer_at != 0 { HAS_FRAME_POINTER } else { 0 }
        | if from_bottom < layout.return_at { FROM_BOTTOM } else { 0 };
    (frame >> FRAME_BITS | slot >> 7 == 0).then_some(frame | flags | slot << SLOT_SHIFT)
}

#[inline(always)]
pub fn unpack_layout(bits: u64, is_from_frame_pointer: bool) -> FrameLayout {
    let (bytes, slot) = (bits % (1 << FRAME_BITS) * 16, (bits >> SLOT_SHIFT) * 8);
    let return_at = if bits & FROM_BOTTOM != 0 { bytes.wrapping_sub(slot) } else { slot };
    let frame_pointer_at =
        if bits & HAS_FRAME_POINTER != 0 { return_at.wrapping_add(8) } else { 0 };
    FrameLayout { is_from_frame_pointer, bytes, return_at, frame_pointer_at }
}

pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.uw.tp_value";

/// `AUDIT_ARCH_AARCH64`
pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// The ABI reserves two words at the thread pointer. glibc uses only the first, and musl neither.
pub const COUNTDOWN_OFFSET: u32 = 8;

/// A `struct pthread` ends at the thread pointer, and its size differs between versions of libc.
pub const MAX_THREAD_BLOCK_DISTANCE: u64 = 4095;
pub const THREAD_ID_OFFSETS: [u32; 2] = [0xd0, 0x20];

pub mod numbers {
    pub const FCNTL: u32 = 25;
    pub const FACCESSAT: u32 = 48;
    pub const OPENAT: u32 = 56;
    pub const CLOSE: u32 = 57;
    pub const PWRITE: u32 = 68;
    pub const PPOLL: u32 = 73;
    pub const READLINKAT: u32 = 78;
    pub const EXIT: u32 = 93;
    pub const EXIT_GROUP: u32 = 94;
    pub const FUTEX: u32 = 98;
    pub const CLOCK_GETTIME: u32 = 113;
    pub const TGKILL: u32 = 131;
    pub const RT_SIGACTION: u32 = 134;
    pub const RT_SIGPROCMASK: u32 = 135;
    pub const GETRLIMIT: u32 = 163;
    pub const PRCTL: u32 = 167;
    pub const GETPID: u32 = 172;
    pub const GETTID: u32 = 178;
    pub const SOCKET: u32 = 198;
    pub const CONNECT: u32 = 203;
    pub const SENDMSG: u32 = 211;
    pub const RECVMSG: u32 = 212;
    pub const BRK: u32 = 214;
    pub const MUNMAP: u32 = 215;
    pub const MREMAP: u32 = 216;
    pub const CLONE: u32 = 220;
    pub const EXECVE: u32 = 221;
    pub const MMAP: u32 = 222;
    pub const MPROTECT: u32 = 226;
    pub const MADVISE: u32 = 233;
    pub const SECCOMP: u32 = 277;
    pub const MEMFD_CREATE: u32 = 279;
    pub const EXECVEAT: u32 = 281;
    pub const CLONE3: u32 = 435;

    pub const FOR_POLLING: u32 = PPOLL;
    /// The gate reads the register, so this is a call that it makes anyway.
    pub const FOR_THREAD_POINTER: u32 = GETTID;
}
