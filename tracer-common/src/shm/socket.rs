//! The messages on the socket between a gate and the tracer, and the environment that carries the
//! socket through an `exec`.

use bytemuck::{Pod, Zeroable};

/// Its value is the descriptors of the gate's library and of the socket, as `LIBRARY,SOCKET`.
///
/// The environment of a preloaded gate ends with exactly two entries of ours, and this is the first.
/// If the program had no `LD_PRELOAD`, ours is the second. Otherwise ours takes that entry's place,
/// and the second is the program's own entry behind [`SAVED_PREFIX`].
pub const DESCRIPTORS_VARIABLE: &[u8] = b"TRACER_GATE=";
pub const PRELOAD_VARIABLE: &[u8] = b"LD_PRELOAD=";
pub const SAVED_PREFIX: u8 = b'_';
/// The library's path is this, the pid, [`PATH_INFIX`] and the descriptor. It has the pid, because
/// a debugger would open `/proc/self` in its own process. It has the dot, because the loader would
/// take a later `dlopen` of the same string for the gate.
pub const PATH_PREFIX: &[u8] = b"/proc/";
pub const PATH_INFIX: &[u8] = b"/./fd/";

/// Any local user can connect to an abstract socket, or bind its name once the tracer is gone. So
/// each side proves itself with a secret that the first process was given.
pub type Secret = [u64; 2];

/// From the gate. The path of an [`request::EXEC`] follows it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Request {
    pub secret: Secret,
    pub kind: u32,
    /// The thread that calls `exec`, in its own pid namespace.
    pub tid: u32,
    /// The descriptor that the socket has in the process.
    pub socket: i64,
    /// For `EXEC`, the descriptor that the path is relative to. For `FORKED`, the parent's
    /// [`Header::code_id`](super::Header::code_id).
    pub argument: i64,
}

/// Values of [`Request::kind`].
pub mod request {
    /// A new child asks for a process file. The answer is a [`Setup`](super::Setup).
    pub const FORKED: u32 = 1;
    /// A process is about to run a program. The answer is an [`ExecPlan`](super::ExecPlan), and a
    /// [`Setup`](super::Setup) for the new program to read.
    pub const EXEC: u32 = 2;
    pub const EXEC_FAILED: u32 = 3;
    /// The gate runs in the new program, and waits for its patches.
    pub const STARTED: u32 = 4;
}

/// How the gate gets into the program that a process is about to run.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ExecPlan {
    pub secret: Secret,
    pub method: u64,
}

/// Values of [`ExecPlan::method`].
pub mod method {
    /// The program gets no gate.
    pub const NONE: u64 = 0;
    /// Through `LD_PRELOAD`. The message carries the library's descriptor.
    pub const PRELOAD: u64 = 1;
    /// The tracer stops the new program before its first instruction, and maps the gate itself.
    pub const INJECT: u64 = 2;
}

/// Carries the descriptors of the process file and, after an `exec`, of the doorbell and the rules.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Setup {
    pub tracer_secret: Secret,
    pub gate_secret: Secret,
    /// The abstract name of the tracer's socket.
    pub address: [u8; 32],
    pub seed: u64,
    /// The size of the process file.
    pub file_bytes: u64,
    pub page_size: u64,
    /// The most frames that a stack keeps.
    pub depth: u32,
    pub options: u32,
    /// A sampled thread keeps its countdown in an unused word of its control block, with this in the
    /// upper half. It is even, below 2^31, and different for each trace.
    pub countdown_tag: u64,
}

/// Bits of [`Setup::options`].
pub mod option {
    /// Only some allocations are recorded, as [`Header::mean`](crate::shm::Header::mean) says.
    pub const SAMPLE: u32 = 1;
    /// Every free is recorded, also of a block that was not.
    pub const EVERY_FREE: u32 = 2;
    /// Records are stamped with the CPU's counter, and not with `CLOCK_MONOTONIC`.
    pub const CPU_COUNTER: u32 = 4;
    /// Changes of the address space are recorded.
    pub const MAPPINGS: u32 = 8;
    /// The process was running already. It never waits for an answer, and its children are not traced
    /// until the tracer attaches to them too.
    pub const ATTACHED: u32 = 16;
    /// A thread whose ring is full waits only for a moment, and then loses the record.
    pub const IMPATIENT: u32 = 32;
    /// Each call site gets a share of the samples.
    pub const SHARE_BY_SITE: u32 = 64;
    /// eBPF records the changes of the address space, and the gate adds the stacks of Python's.
    pub const MAPPING_STACKS: u32 = 128;
}
