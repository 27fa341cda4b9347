//! The shared constants that are specific to x86-64.

pub const PAGE_SIZE: u64 = 4096;

/// The path of the kernel struct field that holds a task's thread pointer.
pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.fsbase";

/// `AUDIT_ARCH_X86_64`, as a seccomp filter sees it.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// The offset from the thread pointer of the word that holds a sampled thread's countdown. Both glibc
/// and musl have their `sysinfo` field there, which only their 32-bit x86 ports use.
pub const COUNTDOWN_OFFSET: u32 = 0x20;

/// The offsets from the thread pointer at which glibc and musl keep the thread's id.
pub const THREAD_ID_OFFSETS: [u32; 2] = [0x2d0, 0x30];

/// The flags with which the gate and the stubs map memory. The kernel ignores `MAP_EXECUTABLE`, and
/// together with `MAP_NORESERVE` it tells the eBPF programs that the mapping is not the program's.
pub const OWN_MAPPING_FLAGS: u64 = 0x1000 | 0x4000;
/// The same for the gate's other system calls, which have this as their unused sixth argument.
pub const OWN_CALL_MARK: u64 = 0x7472_6163_6572_2121;

/// System call numbers.
pub mod nr {
    use crate::seccomp::Calls;

    pub const CLOSE: u32 = 3;
    pub const POLL: u32 = 7;
    pub const MMAP: u32 = 9;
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

    /// The calls that the gate makes in a command that the tracer has started.
    pub const OF_COMMAND: Calls = Calls {
        needed: &[
            CLOSE,
            POLL,
            MUNMAP,
            BRK,
            RT_SIGPROCMASK,
            GETPID,
            ARCH_PRCTL,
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
