//! The kinds of record. Times are nanoseconds from the start of the window.

use serde::{Deserialize, Serialize};

use super::{layers::*, summary::*};
use crate::{
    amount::Amount,
    ids::{FrameId, ModuleId, Nanos, ProcessId, SECOND, StackId, ThreadId},
};

/// The path of the kernel's [`Module`]. Its frames have no offset, which would give its address away.
pub const KERNEL: &str = "[kernel]";

/// The largest [`Start::depth`].
pub const MAX_DEPTH: u32 = 16_384;

/// Ticks grow with the window, so that a short trace has detail and a long one stays small.
pub fn tick_length(time: Nanos) -> Nanos {
    (time / 8).clamp(SECOND / 40, SECOND)
}

macro_rules! records {
    ($($tag:literal => $kind:ident,)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Record {
            $($kind($kind),)*
        }

        impl Record {
            pub(super) fn encode(&self) -> postcard::Result<(u32, Vec<u8>)> {
                match self {
                    $(Self::$kind(record) => Ok(($tag, postcard::to_stdvec(record)?)),)*
                }
            }

            /// Gives `None` for a kind that a later release added.
            pub(super) fn decode(tag: u32, body: &[u8]) -> postcard::Result<Option<Self>> {
                match tag {
                    $($tag => postcard::from_bytes(body).map(Self::$kind).map(Some),)*
                    _ => Ok(None),
                }
            }
        }

        $(impl From<$kind> for Record {
            fn from(record: $kind) -> Self {
                Self::$kind(record)
            }
        })*
    };
}

records! {
    1 => Start,
    2 => End,
    3 => Process,
    4 => ProcessEnd,
    5 => Thread,
    6 => ThreadName,
    7 => ThreadExit,
    8 => Calls,
    9 => Module,
    10 => Frame,
    11 => Stacks,
    12 => Tick,
    13 => Memory,
    14 => Mean,
    15 => Probed,
    16 => Caveat,
    17 => Overhead,
    18 => Losses,
    19 => HeapEnd,
    20 => Source,
    21 => Samples,
    22 => Fields,
    23 => SampleLosses,
    24 => Scope,
    25 => Missed,
    26 => Container,
    27 => OutOfMemory,
    28 => Rolled,
    29 => Carried,
    30 => Merged,
    31 => LayerTick,
    32 => Pool,
    33 => PoolProbed,
    34 => Census,
    35 => Reading,
    36 => Ages,
    37 => Engine,
    38 => Halted,
    39 => Placement,
}

stored! {
    /// The first record.
    pub struct Start {
        pub tracer_version: String,
        pub unix_seconds: i64,
        pub sampling: Sampling,
        /// The most frames that a stack keeps.
        pub depth: u32,
    }

    #[derive(Copy)]
    pub enum Sampling {
        Auto,
        All,
        Off,
        /// The mean bytes between samples.
        Every(f64),
    }

    /// The last record. A recording without it was cut.
    pub struct End {
        pub time: Nanos,
    }

    /// Of several for one id, the first counts.
    pub struct Process {
        pub id: ProcessId,
        pub time: Nanos,
        pub pid: u32,
        pub name: String,
        pub origin: Origin,
    }

    #[derive(Copy)]
    pub enum Origin {
        /// It was running before the window.
        Attached,
        /// It began with an `exec`, so its whole heap is in the window.
        Executed,
        Forked(ProcessId),
    }

    pub struct ProcessEnd {
        pub id: ProcessId,
        pub time: Nanos,
        pub fate: Fate,
    }

    #[derive(Copy)]
    pub enum Fate {
        Exited(u8),
        Killed(u8),
        Replaced,
        /// It is gone, and word of how was lost.
        Unknown,
    }

    /// The OOM killer chose the process. This comes before its [`ProcessEnd`].
    pub struct OutOfMemory {
        pub process: ProcessId,
    }

    /// Processes were searched for throughout the window.
    pub struct Scope {
        /// Which, in words that follow "processes".
        pub wanted: String,
    }

    /// Processes of the [`Scope`] that ended before they could be traced, since the last such record.
    pub struct Missed {
        pub processes: u64,
    }

    /// The container that a process runs in.
    pub struct Container {
        pub process: ProcessId,
        pub id: String,
        /// Both are empty if unknown.
        pub runtime: String,
        pub name: String,
    }

    pub struct Thread {
        pub id: ThreadId,
        pub process: ProcessId,
        pub time: Nanos,
        pub tid: u32,
        pub name: String,
    }

    pub struct ThreadName {
        pub id: ThreadId,
        pub name: String,
    }

    /// The thread ended while its process lived on.
    pub struct ThreadExit {
        pub id: ThreadId,
        pub time: Nanos,
    }

    /// A thread's allocations so far, sampled or not. Of a gate's, only those that it reported.
    pub struct Calls {
        pub thread: ThreadId,
        pub calls: u64,
        pub bytes: u64,
        /// The allocators that served them, by [`Allocator::bit`].
        pub allocators: u64,
    }

    #[derive(Eq, Hash)]
    pub struct Module {
        pub path: String,
        pub build_id: Vec<u8>,
    }

    /// Where the bytes of the file with this build id are loaded, which its debug file does not say.
    /// It comes before the frames in that file.
    pub struct Placement {
        pub build_id: Vec<u8>,
        pub segments: Vec<Segment>,
    }

    pub struct Segment {
        pub address: u64,
        pub offset: u64,
        pub len: u64,
    }

    #[derive(Eq, Hash)]
    pub struct Frame {
        /// Absent for generated code.
        pub module: Option<ModuleId>,
        /// The file offset of a byte in the calling instruction.
        pub offset: u64,
        /// The function, then those inlined into it, outermost first. Empty if unresolved.
        pub symbols: Vec<Symbol>,
    }

    #[derive(Eq, Hash)]
    pub struct Symbol {
        pub name: String,
        /// Empty if unknown.
        pub file: String,
        /// Zero if unknown.
        pub line: u32,
    }

    /// New nodes of the tree of stacks, in the order of their ids.
    pub struct Stacks {
        /// How far back each node's parent is, and its frame.
        pub nodes: Vec<(u32, FrameId)>,
    }

    /// What happened to one process's heap since its last tick.
    pub struct Tick {
        pub process: ProcessId,
        pub time: Nanos,
        /// How many blocks were sampled.
        pub samples: u64,
        pub changes: Vec<Change>,
        pub transfers: Vec<Transfer>,
        /// Present if the heap was larger in this tick than ever before.
        pub peak: Option<Peak>,
    }

    /// What happened to the blocks that one thread allocated from one stack.
    pub struct Change {
        pub thread: ThreadId,
        pub stack: StackId,
        pub allocated: Amount,
        pub freed: Amount,
        /// Part of `freed`.
        pub temporary: Amount,
        /// Samples taken back out of `allocated`, when they were thinned or weighed anew.
        pub withdrawn: Amount,
    }

    /// The part of a [`Change`]'s `freed` that another thread freed.
    pub struct Transfer {
        pub thread: ThreadId,
        pub stack: StackId,
        pub to: ThreadId,
        /// The allocating thread had exited.
        pub handed_off: bool,
        pub amount: Amount,
    }

    /// The heap at its peak is the heap at the end of the tick with `since` undone.
    pub struct Peak {
        pub time: Nanos,
        pub since: Vec<SincePeak>,
    }

    pub struct SincePeak {
        pub thread: ThreadId,
        pub stack: StackId,
        pub added: Amount,
        pub removed: Amount,
    }

    /// A process's memory as the kernel counts it, in bytes.
    #[derive(Copy)]
    pub struct Memory {
        pub process: ProcessId,
        pub time: Nanos,
        pub resident: u64,
        /// The part of `resident` that no file backs.
        pub anonymous: u64,
        /// Private writable address space, touched or not.
        pub data: u64,
    }

    /// A sampling mean, in bytes, that came into force.
    pub struct Mean {
        pub process: ProcessId,
        pub bytes: f64,
    }

    /// An allocator was found and probed.
    pub struct Probed {
        pub process: ProcessId,
        pub allocator: Allocator,
    }

    /// How a process's allocator calls are seen. The last counts, and with none it is by probes.
    pub struct Engine {
        pub process: ProcessId,
        pub gate: bool,
        pub reason: String,
    }

    /// The threads of a process were stopped for so long, to change its code.
    pub struct Halted {
        pub process: ProcessId,
        pub time: Nanos,
    }

    #[derive(Copy, Eq, PartialOrd, Ord)]
    pub enum Allocator {
        Glibc,
        Musl,
        Jemalloc,
        Tcmalloc,
        Mimalloc,
        Custom,
    }

    /// Something that the figures of a process do not cover.
    pub struct Caveat {
        pub process: ProcessId,
        pub time: Nanos,
        pub limit: Limit,
    }

    pub enum Limit {
        /// The process ran for a moment before an allocator was probed.
        ProbedLate,
        /// The probes were lost for a moment with the thread that they hung on.
        ProbesMoved,
        /// The overhead guard took the heap probes off, at this share of one core.
        TooCostly(f64),
        /// The program is written in Go, which has a heap of its own.
        GoHeap,
        /// The program is static and stripped, so its allocator cannot be found.
        NoSymbols,
        /// A function or file could not be probed, with the reason.
        NotProbed(String),
        /// Some of its threads may lack the perf events.
        EventsPartial,
    }

    /// The heap probes came off while the process ran on.
    pub struct HeapEnd {
        pub process: ProcessId,
        pub time: Nanos,
    }

    /// The estimated CPU time that the probes have cost a process so far.
    pub struct Overhead {
        pub process: ProcessId,
        pub cost: Nanos,
    }

    /// Something that is sampled beside the heap, numbered in the order of these records.
    pub struct Source {
        pub name: String,
        pub measure: Measure,
        /// Kernel frames were wanted, but the kernel hides its symbols.
        pub kernel_frames_denied: bool,
    }

    #[derive(Copy)]
    pub enum Measure {
        /// Nanoseconds on a CPU.
        Cpu,
        /// Nanoseconds off it.
        OffCpu,
        /// Bytes first touched.
        Faults,
        Count,
        /// Taken branches, each as a stack of its origin and its target.
        Branches,
    }

    /// What a source added since the last tick.
    pub struct Samples {
        pub process: ProcessId,
        pub time: Nanos,
        pub source: u32,
        pub weights: Vec<Weight>,
    }

    pub struct Weight {
        pub thread: ThreadId,
        pub stack: StackId,
        pub value: u64,
    }

    /// The values that a tracepoint's field had since the last tick.
    pub struct Fields {
        pub process: ProcessId,
        pub source: u32,
        pub field: String,
        pub values: Vec<FieldValue>,
    }

    pub struct FieldValue {
        /// Absent for all values beyond those that are kept.
        pub value: Option<String>,
        pub hits: u64,
    }

    /// Samples of perf events that were lost since the last such record.
    pub struct SampleLosses {
        pub samples: u64,
    }

    /// What has been lost since the last such record.
    #[derive(Copy, Default)]
    pub struct Losses {
        /// Sampled blocks that found the event ring full.
        pub allocations: u64,
        /// Frees that were applied late, so that their thread is unknown.
        pub late_frees: u64,
        /// Frees that were lost for good.
        pub frees: u64,
        /// Thread, process and mapping events that found the ring full.
        pub lifecycle: u64,
        /// Sampled blocks that found the tracked set full.
        pub untracked_blocks: u64,
        /// Events of threads and processes beyond the most that can be traced at once.
        pub untracked_tasks: u64,
        /// Blocks whose address was handed out again though no free was seen.
        pub unseen_frees: u64,
        /// Blocks that count as freed because their free may have been lost.
        pub written_off: u64,
        /// Samples without a stack.
        pub stacks: u64,
        /// Samples whose stack does not reach the thread's first frame.
        pub truncated_stacks: u64,
        /// Samples whose stack was unwound partly by frame pointers.
        pub guessed_stacks: u64,
    }
}

impl Start {
    /// For a recording that is cut before its own.
    pub fn unknown() -> Self {
        Self { tracer_version: String::new(), unix_seconds: 0, sampling: Sampling::Auto, depth: 0 }
    }
}

impl Symbol {
    /// One whose source is unknown.
    pub fn named(name: String) -> Self {
        Self { name, file: String::new(), line: 0 }
    }
}

impl Segment {
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.address.checked_add(offset.checked_sub(self.offset).filter(|&it| it < self.len)?)
    }
}

impl Allocator {
    pub fn bit(self) -> u64 {
        1 << self as u8
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Glibc => "glibc",
            Self::Musl => "musl",
            Self::Jemalloc => "jemalloc",
            Self::Tcmalloc => "tcmalloc",
            Self::Mimalloc => "mimalloc",
            Self::Custom => "custom",
        }
    }
}

impl Losses {
    /// The counters that bear on amounts, with their JSON keys and their words in a sentence.
    pub fn of_events(&self) -> [(&'static str, &'static str, u64); 8] {
        [
            ("allocations", "allocations lost to a full buffer", self.allocations),
            ("late_frees", "frees by an unknown thread", self.late_frees),
            ("frees", "frees lost", self.frees),
            ("lifecycle", "thread or mapping events lost", self.lifecycle),
            ("untracked_blocks", "samples beyond --max-tracked", self.untracked_blocks),
            ("untracked_tasks", "events of threads beyond --max-threads", self.untracked_tasks),
            ("unseen_frees", "blocks freed unseen", self.unseen_frees),
            ("written_off", "blocks of unknown fate counted as freed", self.written_off),
        ]
    }

    pub fn events(&self) -> u64 {
        self.of_events().iter().fold(0, |sum, counter| sum.saturating_add(counter.2))
    }

    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        macro_rules! fields {
            ($($field:ident)*) => { Self { $($field: with(self.$field, other.$field)),* } };
        }
        fields!(
            allocations late_frees frees lifecycle untracked_blocks untracked_tasks unseen_frees
            written_off stacks truncated_stacks guessed_stacks
        )
    }
}
