//! The shared constants that depend on the CPU. Each architecture's file defines the same names.

#[cfg_attr(
    any(target_arch = "aarch64", all(target_arch = "bpf", feature = "bpf-for-aarch64")),
    path = "aarch64.rs"
)]
#[cfg_attr(
    any(target_arch = "x86_64", all(target_arch = "bpf", not(feature = "bpf-for-aarch64"))),
    path = "x86_64.rs"
)]
mod native;

pub use self::native::*;

/// Every page size is a multiple of this, and divides [`MAX_PAGE_SIZE`].
pub const MIN_PAGE_SIZE: u64 = 4096;

/// Whether a `pthread_t` is that of the thread with this thread pointer.
#[inline(always)]
pub const fn is_thread_of(pthread: u64, thread_pointer: u64) -> bool {
    thread_pointer.wrapping_sub(pthread) < MAX_THREAD_BLOCK_DISTANCE + 1
}

/// Where a frame ends, and where it has saved its caller's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameLayout {
    /// The caller's stack pointer is `bytes` above the frame pointer, or else above the stack pointer.
    pub is_from_frame_pointer: bool,
    pub bytes: u64,
    /// How far below the caller's stack pointer each is saved. Zero if it is still in its register.
    pub return_at: u64,
    pub frame_pointer_at: u64,
}

impl FrameLayout {
    /// What is assumed of code that has no unwind entry: its frame pointer leads to the two saved words.
    pub const GUESSED: Self =
        Self { is_from_frame_pointer: true, bytes: 16, return_at: 8, frame_pointer_at: 16 };

    /// The layout to use for the caller of a guessed frame, whose stack pointer may be unknown.
    #[inline(always)]
    pub fn after_guess(self) -> Option<Self> {
        if FRAME_POINTER_ENDS_FRAME || self.is_from_frame_pointer {
            return Some(self);
        }
        let bytes = self.frame_pointer_at;
        (bytes != 0).then_some(Self { is_from_frame_pointer: true, bytes, ..self })
    }
}

/// The flags with which the gate and the stubs map memory. The kernel ignores `MAP_EXECUTABLE`, and
/// together with `MAP_NORESERVE` it tells the eBPF programs that the mapping is not the program's.
pub const OWN_MAPPING_FLAGS: u64 = 0x1000 | 0x4000;
/// The same for the gate's other system calls, which have this as their unused sixth argument.
pub const OWN_CALL_MARK: u64 = 0x7472_6163_6572_2121;

/// System call numbers.
pub mod nr {
    pub use super::native::numbers::*;
    use crate::seccomp::Calls;

    /// The calls that the gate makes in a command that the tracer has started.
    pub const OF_COMMAND: Calls = Calls {
        needed: &[
            CLOSE,
            FOR_POLLING,
            MUNMAP,
            BRK,
            RT_SIGPROCMASK,
            GETPID,
            FOR_THREAD_POINTER,
            GETTID,
            FUTEX,
            CLOCK_GETTIME,
        ],
        may_fail: &[
            MMAP,
            PWRITE,
            MREMAP,
            MADVISE,
            SOCKET,
            CONNECT,
            SENDMSG,
            RECVMSG,
            FCNTL,
            PRCTL,
            TGKILL,
            OPENAT,
            READLINKAT,
            FACCESSAT,
            RT_SIGACTION,
            GETRLIMIT,
        ],
    };
    /// The calls that the gate and the request stub make in a process that was attached to.
    pub const OF_ATTACHED: Calls = Calls {
        needed: &[CLOSE, MUNMAP, RT_SIGPROCMASK, GETPID, GETTID, FUTEX, CLOCK_GETTIME],
        may_fail: &[
            MMAP,
            MREMAP,
            MADVISE,
            MEMFD_CREATE,
            PRCTL,
            TGKILL,
            BRK,
            RT_SIGACTION,
            GETRLIMIT,
        ],
    };
}
