//! The contents of the maps, the settings fixed at load time, and the commands that the loader
//! runs.

use bytemuck::{Pod, Zeroable};

use crate::{
    pool::{MAX_POOLS, PoolCall},
    sampler::Sampler,
    seccomp::SeccompOffsets,
};

/// Read-only settings. The verifier treats them as constants and drops the branches not taken.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Config {
    pub seed: u64,
    /// The raw [`Mean`](crate::sampler::Mean) of a process that has none in `MEANS`.
    pub mean: u64,
    pub event_ring: u64,
    pub stack_ring: u64,
    pub page_size: u64,
    /// Every allocation and every free is reported, so no set of sampled blocks is kept.
    pub every_block: u32,
    /// The tracer is the ptracer of its targets.
    pub hold: u32,
    /// The loader fills in the [`PREEMPT_DISABLE`] and [`PREEMPT_ENABLE`] calls.
    pub preempt_calls: u32,
    /// The [`SampleConfig`](crate::sample_config::SampleConfig) for scheduler switches.
    pub off_cpu: u32,
    /// The loader is searching for more processes to trace, so every `exec` on the machine is
    /// reported.
    pub report_execs: u32,
    /// Every change of the address space is reported, with its stack.
    pub mappings: u32,
    /// Pools are traced. Every free is then reported, since any free may release memory that holds
    /// a pool's blocks.
    pub pools: u32,
    /// The `mmap_lock` tracepoints have a cgroup's path as their second argument.
    pub lock_has_cgroup: u32,
    /// The overhead guard is on, and needs to hear of traps at once.
    pub guarded: u32,
    pub offsets: Offsets,
}

/// Placeholder helper numbers. The loader replaces calls of them with calls of kernel functions.
pub const PREEMPT_DISABLE: usize = 0x7ace_0001;
pub const PREEMPT_ENABLE: usize = 0x7ace_0002;

/// The byte offsets of fields in the running kernel's structs, from its BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Offsets {
    pub task_blocked: u32,
    pub task_comm: u32,
    pub task_faults: u32,
    pub task_files: u32,
    pub task_flags: u32,
    pub task_leader: u32,
    pub task_mm: u32,
    pub task_pid: u32,
    pub task_ptrace: u32,
    /// Zero on a kernel without `CONFIG_SCHED_INFO`.
    pub task_run_delay: u32,
    pub task_run_time: u32,
    pub task_signal: u32,
    pub task_sleeps: u32,
    pub task_thread_pointer: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub signal_exit_code: u32,
    pub signal_live: u32,
    pub signal_oom_mm: u32,
    pub mm_areas: u32,
    pub mm_break: u32,
    pub mm_mapped_pages: u32,
    pub mm_start_stack: u32,
    pub node_pivots: u32,
    pub node_slots: u32,
    pub gap_node_slots: u32,
    pub area_file: u32,
    pub area_flags: u32,
    pub files_table: u32,
    pub table_files: u32,
    pub file_dentry: u32,
    pub file_inode: u32,
    pub file_mount: u32,
    pub inode_number: u32,
    pub inode_super: u32,
    pub super_device: u32,
    pub dentry_name: u32,
    pub dentry_parent: u32,
    pub mount_inner: u32,
    pub mount_parent: u32,
    pub mount_point: u32,
    pub mount_root: u32,
    pub seccomp: SeccompOffsets,
    pub padding: u32,
}

/// A thread's exact counters.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ThreadCounters {
    /// Allocations and their requested bytes, sampled or not.
    pub calls: u64,
    pub bytes: u64,
    /// Traps taken: on emulated instructions, on single-stepped ones, and through return probes.
    pub emulated: u64,
    pub stepped: u64,
    pub returns: u64,
    /// Nanoseconds spent copying stacks.
    pub copying: u64,
    /// A bit for each allocator that served the thread.
    pub allocators: u64,
}

/// A thread's outermost pending allocator call.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Call {
    /// The stack pointer at entry. Zero outside a call.
    pub sp: u64,
    pub fp: u64,
    pub return_address: u64,
    pub cookie: u64,
    pub pointer: u64,
    pub size: u64,
    pub mean: u64,
    pub sampled: u16,
    /// The flags for the call's event.
    pub flags: u16,
    /// `pointer` was reported as released.
    pub released: u16,
    /// The number plus one of the pool whose function made this call, or zero.
    pub enclosing_pool: u16,
}

/// A system call that holds its process's `mmap_lock`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct MappingCall {
    /// One of [`call`](crate::event::call), or zero outside such a call.
    pub call: u64,
    pub began: u64,
    /// The number of mapped pages when the lock was taken or, for `brk`, the program break.
    pub before: u64,
    /// The start of the room that the kernel found for the mapping, or zero if it did not search.
    pub free_range: u64,
}

/// The value of `THREADS`, whose key is the address of the kernel's task.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Thread {
    pub serial: u32,
    pub process: u32,
    pub pid: u32,
    /// Nonzero once the thread's start event has been written to the ring.
    pub announced: u32,
    pub stack_top: u64,
    /// The thread's CPU time when it was first seen, and at its latest sample.
    pub first_run_time: u64,
    pub run_time: u64,
    /// The size of the largest page allocated during the current page fault.
    pub largest_page: u64,
    pub mapping_call: MappingCall,
    /// The start and length of the last reported `madvise`, and the thread's count of page faults
    /// and sleeps at that time.
    pub last_advice: [u64; 3],
    /// Nonzero once the thread's call of `exit` has been handled.
    pub has_exited: u64,
    pub sampler: Sampler,
    pub call: Call,
    pub pool_calls: [PoolCall; MAX_POOLS],
    pub counters: ThreadCounters,
}

/// The values of `REGION_MODES`.
pub mod region_mode {
    /// [`MPROTECT`](crate::event::call::MPROTECT) is reported too.
    pub const WITH_ARENAS: u8 = 1;
}

/// The key of `BLOCKS` and `LATE_FREES`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct BlockKey {
    pub address: u64,
    pub process: u64,
}

/// Indices into `COUNTERS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Sampled blocks that found the event ring full.
    LostAllocations,
    /// Frees that found the ring full and wait in `LATE_FREES`.
    LateFrees,
    /// Frees that found `LATE_FREES` full too.
    LostFrees,
    /// Thread, process and mapping events that found the ring full.
    LostLifecycle,
    /// Sampled blocks that found `BLOCKS` full.
    UntrackedBlocks,
    /// Events of threads and processes that found their map full, or could not be announced.
    UntrackedTasks,
    /// Samples of perf events that found the ring full.
    LostSamples,
    /// Runs of the `hit` program.
    Hits,
}

impl Counter {
    pub const COUNT: u32 = Self::Hits as u32 + 1;
}

/// The first argument of the `command` program, which the loader runs by a system call.
pub mod command {
    /// Note the caller's pid namespace: all ids are given as seen from it.
    pub const INIT: u64 = 1;
    /// `(pid, serial)`: start to trace a process. Returns zero if the map is full or has the pid.
    pub const ENROLL: u64 = 2;
    /// `(process, address)`: stop watching a block, and report that in the ring. Returns zero if
    /// the ring is full.
    pub const FORGET: u64 = 4;
    /// Returns a new serial.
    pub const SERIAL: u64 = 6;
    /// End the window: every program falls silent at once.
    pub const STOP: u64 = 5;
    /// `(address)`: copy the seccomp filter at a kernel address to `FILTER_COPY`. Returns its number
    /// of instructions, or zero if it cannot be read.
    pub const COPY_FILTER: u64 = 7;
}
