//! The layouts of the records in the event ring and the stack ring.

use bytemuck::{Pod, Zeroable};

use crate::{python, state::ThreadCounters};

/// Values of [`Header::kind`], each with the layout that it announces.
pub mod kind {
    /// [`Alloc`](super::Alloc): a sampled block.
    pub const ALLOC: u16 = 1;
    /// [`Block`](super::Block): a block is about to be freed.
    pub const FREE: u16 = 2;
    /// [`Block`](super::Block): a block entered `realloc`. `COMMIT` or `RESTORE` follows.
    pub const RELEASE: u16 = 3;
    /// [`Block`](super::Block): the `realloc` freed the released block.
    pub const COMMIT: u16 = 4;
    /// [`Block`](super::Block): the `realloc` failed, and the released block lives on.
    pub const RESTORE: u16 = 5;
    /// [`Block`](super::Block): the kernel no longer watches for this block's free.
    pub const FORGET: u16 = 7;
    /// [`Task`](super::Task): a thread was created, or seen for the first time.
    pub const THREAD_START: u16 = 11;
    /// [`Task`](super::Task): a thread has a new name.
    pub const THREAD_NAME: u16 = 12;
    /// [`Task`](super::Task): a thread called `exit` while its process lives on.
    pub const THREAD_EXIT: u16 = 13;
    /// [`ThreadEnd`](super::ThreadEnd): a thread is gone, for whatever reason.
    pub const THREAD_END: u16 = 14;
    /// [`Task`](super::Task): a process was forked from `parent`.
    pub const FORK: u16 = 15;
    /// [`Task`](super::Task): a new program replaced `parent`.
    pub const EXEC: u16 = 16;
    /// [`ProcessEnd`](super::ProcessEnd).
    pub const PROCESS_END: u16 = 17;
    /// [`FileMap`](super::FileMap): part of a file was mapped as code.
    pub const MAP: u16 = 18;
    /// [`Region`](super::Region): a system call has changed the address space.
    pub const REGION: u16 = 19;
    /// [`Profile`](super::Profile): a sample of a perf event, or a thread leaving the CPU.
    pub const PROFILE: u16 = 20;
    /// [`Block`](super::Block): a thread is back on a CPU.
    pub const RESUME: u16 = 21;
    /// [`UntracedExec`](super::UntracedExec): a process that is not traced has a new program.
    pub const UNTRACED_EXEC: u16 = 22;
    /// [`ThreadCost`](super::ThreadCost): a running thread has taken more traps.
    pub const THREAD_COST: u16 = 23;
    /// [`PoolBlock`](super::PoolBlock): a pool has handed a block out.
    pub const TAKE: u16 = 24;
    /// [`PoolBlock`](super::PoolBlock): a block is about to be released into a pool.
    pub const GIVE: u16 = 25;
    /// [`PythonStack`](super::PythonStack): the Python frames of the thread's next stack.
    pub const PYTHON_STACK: u16 = 26;
}

/// Bits of [`Header::flags`].
pub mod flag {
    /// A [`Stack`](super::Stack) for this event is in the stack ring.
    pub const HAS_STACK: u16 = 1;
    /// The thread enters a ptrace stop and waits for the tracer before it continues.
    pub const HELD: u16 = 2;
    /// No user stack was requested, so the missing stack does not count as lost.
    pub const NEEDS_NO_STACK: u16 = 4;
    /// The OOM killer chose the process.
    pub const OUT_OF_MEMORY: u16 = 8;
    /// The stack was captured in the middle of a function, and has the tag
    /// [`MID_FUNCTION`](super::MID_FUNCTION).
    pub const MID_FUNCTION: u16 = 16;
    /// A [`PythonStack`](super::PythonStack) has come before this event.
    pub const HAS_PYTHON: u16 = 32;
    /// The bits from this position up hold the number plus one of the pool that allocated the
    /// block, or zero.
    pub const POOL_SHIFT: u16 = 8;
}

/// Values of [`Region::call`].
pub mod call {
    pub const MMAP: u32 = 1;
    pub const MUNMAP: u32 = 2;
    pub const MREMAP: u32 = 3;
    pub const BRK: u32 = 4;
    /// Reported only for advice that releases pages.
    pub const MADVISE: u32 = 5;
    /// Reported only where it makes reserved anonymous memory usable, as glibc grows an arena.
    pub const MPROTECT: u32 = 6;
}

/// The [`Stack::tag`] of a stack captured in the middle of a function: at a system call or at a
/// pool's marker.
pub const MID_FUNCTION: u32 = u32::MAX;

/// A thread name as the kernel keeps it, padded with NULs.
pub type Name = [u8; 16];

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    pub kind: u16,
    pub flags: u16,
    pub thread: u32,
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Block {
    pub header: Header,
    pub address: u64,
    pub process: u32,
    /// How many allocations the thread has made, sampled or not.
    pub calls: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Alloc {
    pub block: Block,
    pub size: u64,
    /// The raw [`Mean`](crate::sampler::Mean) that was in effect for this sample.
    pub mean: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PoolBlock {
    pub block: Block,
    /// Zero if the size is unknown.
    pub size: u64,
    pub pool: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Region {
    pub header: Header,
    pub process: u32,
    pub call: u32,
    /// The first four arguments. For `brk`, the first is replaced by the previous program break.
    pub arguments: [u64; 4],
    pub result: u64,
    /// When the call took the `mmap_lock`.
    pub began: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Task {
    pub header: Header,
    pub process: u32,
    pub parent: u32,
    pub pid: u32,
    pub tid: u32,
    pub name: Name,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct UntracedExec {
    pub header: Header,
    pub pid: u64,
    /// The inode number of the process's directory in the cgroup v2 hierarchy.
    pub cgroup: u64,
    pub name: Name,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ThreadEnd {
    pub header: Header,
    pub process: u64,
    /// The thread's CPU time since it was first seen, in nanoseconds.
    pub run_time: u64,
    pub counters: ThreadCounters,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ThreadCost {
    pub header: Header,
    pub process: u64,
    /// For how many nanoseconds the thread has waited for a CPU in its life.
    pub run_delay: u64,
    pub counters: ThreadCounters,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ProcessEnd {
    pub header: Header,
    pub process: u32,
    /// The exit status, encoded as by `wait`.
    pub status: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Range {
    pub header: Header,
    pub process: u32,
    pub pid: u32,
    pub start: u64,
    pub len: u64,
}

/// A path component may start anywhere below this offset in [`FileMap::path`].
pub const PATH_STARTS: usize = 768;
/// The longest path component, with its NUL.
pub const PATH_COMPONENT: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FileMap {
    pub range: Range,
    pub offset: u64,
    pub inode: u64,
    /// In the kernel's encoding: the major number above 20 bits of minor.
    pub device: u32,
    pub path_len: u32,
    /// The components from the file's name up to the root, each ended by a NUL.
    pub path: [u8; PATH_STARTS + PATH_COMPONENT],
}

/// The number of bytes in a [`Profile`] for a tracepoint's record, a group's counts or branch
/// records.
pub const EXTRA: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Profile {
    pub header: Header,
    pub process: u32,
    pub source: u32,
    pub value: u64,
    /// The used lengths of `extra` and `kernel`, both in bytes.
    pub extra_len: u32,
    pub kernel_len: u32,
    pub extra: [u8; EXTRA],
    /// The kernel stack, innermost frame first.
    pub kernel: [u64; 48],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonStack {
    pub header: Header,
    /// The [`Stack::tag`] of the native stack.
    pub tag: u32,
    pub count: u32,
    /// Innermost first.
    pub frames: [python::Frame; 64],
}

/// The maximum number of stack bytes that are copied. Frames beyond that are lost.
pub const MAX_COPY: u64 = 128 << 10;

/// The header of each record in the stack ring. It is followed by `len` bytes of stack, copied from
/// address `base`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Stack {
    pub thread: u32,
    pub len: u32,
    pub base: u64,
    /// The top of the thread's stack, as far as the eBPF programs know.
    pub top: u64,
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    /// The link register, where the CPU has one.
    pub link: u64,
    /// Zero for an allocation, the source index plus one for a perf sample, or [`MID_FUNCTION`].
    /// The tag tells copies apart when a sample interrupts the copy for another event.
    pub tag: u64,
    /// The caller's stack pointer and the original return address of a call, in which a return probe may
    /// have replaced that address.
    pub caller_sp: u64,
    pub return_address: u64,
}
