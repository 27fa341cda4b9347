//! What the rules can conclude, as typed values.

use tracer_format::{amount::Amount, ids::Nanos, recording::Allocator};

use super::evidence::Level;
use crate::{
    coverage::{BlindSpot, DataGap},
    languages::RuntimeMemory,
    view::{Row, View, total},
};

/// The class of a finding, as reports and metrics name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    NoGrowth,
    Outlived,
    Stranded,
    HeapGrowth,
    AllocatorRetention,
    MappedGrowth,
    ThreadStacks,
    OutsideProcess,
    CopyOnWrite,
    Leak,
    Retained,
    Unknown,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoGrowth => "no-growth",
            Self::Outlived => "outlived",
            Self::Stranded => "stranded",
            Self::HeapGrowth => "heap-growth",
            Self::AllocatorRetention => "allocator-retention",
            Self::MappedGrowth => "mapped-growth",
            Self::ThreadStacks => "thread-stacks",
            Self::OutsideProcess => "outside-process",
            Self::CopyOnWrite => "copy-on-write",
            Self::Leak => "leak",
            Self::Retained => "retained",
            Self::Unknown => "unknown",
        }
    }

    /// Whether a problem was found.
    pub fn is_alarm(self) -> bool {
        !matches!(self, Self::NoGrowth | Self::Retained | Self::Unknown)
    }
}

pub struct Conclusion {
    pub diagnosis: Diagnosis,
    /// The bytes that it explains, by which conclusions are ranked.
    pub bytes: u64,
    /// The blocks or mappings that are responsible. Empty if no stack is.
    pub rows: Vec<Row>,
    /// The rows are of a pool to which no block was seen to return, so `--pool` may be wrong.
    pub pool_saw_no_release: bool,
}

impl Conclusion {
    /// A conclusion that names no stack.
    pub fn new(diagnosis: Diagnosis, bytes: u64) -> Self {
        Self { diagnosis, bytes, rows: Vec::new(), pool_saw_no_release: false }
    }

    /// A conclusion that explains the bytes of `rows`, or `None` if there are no rows.
    pub fn blaming(diagnosis: Diagnosis, rows: Vec<Row>) -> Option<Self> {
        let bytes = total(&rows).bytes;
        (!rows.is_empty()).then(|| Self { rows, ..Self::new(diagnosis, bytes) })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Diagnosis {
    /// The recording ends abruptly at `time`, with `live` bytes in the heap.
    RecordingCut {
        time: Nanos,
        live: u64,
    },
    HeapNotSeen(BlindSpot),
    /// No growth was seen, but some allocations were missed.
    Incomplete(DataGap),
    NoGrowth(NoGrowth),

    /// Live blocks accumulate steadily.
    BlocksGrowing,
    /// Ever more of a few large blocks is resident: `rise` bytes more in the second half.
    BlocksFilling {
        rise: u64,
    },
    /// The same for blocks from before the trace. `holder` is the root that holds the most.
    OlderBlocksFilling {
        holder: Option<String>,
    },
    /// Live blocks accumulated for this long, and were then freed as the process ended.
    GrewUntilExit {
        life: Nanos,
        per_second: u64,
    },
    /// The probes were off, and the memory that the allocator has mapped grows steadily.
    AllocatorGrowing,
    /// Blocks are still live after the threads that allocated them have exited.
    Outlived {
        accumulates: bool,
    },
    /// The process exited with much of its peak still live.
    UnfreedAtExit,
    /// As `UnfreedAtExit`, but within the sampling error.
    TooFewSamples,
    /// The process exited with a little still live, and was not inspected as others were.
    ExitedUninspected,
    /// Blocks appeared near the end of the window, in one or two steps.
    LateStep,
    WindowTooShort,
    /// Live blocks accumulate, but the process grew far less, so they may replace untraced blocks.
    PossibleTurnover {
        process_growth: u64,
    },

    /// Blocks of the trace cannot be reached from any root.
    Leaked,
    /// The same for blocks that have no allocation stack.
    LeakedUntraced,
    /// Most of a snapshot's heap is reachable, and the root `holder` retains the most of it.
    Retained {
        in_use: u64,
        holder: String,
        held: u64,
    },
    /// A snapshot has nothing but lost blocks that are suppressed.
    AllLeaksSuppressed,
    /// A snapshot found no blocks.
    NotInspected {
        reason: String,
    },

    /// `--pool` reads the size from the wrong argument.
    PoolSizesAreAddresses {
        pool: String,
    },
    /// Threads released blocks into their own caches of a pool, and exited.
    Stranded,
    /// A running thread releases blocks into a pool, and nothing reuses them.
    PoolCacheGrowing,

    /// `resident` is known only if the process's pages were counted.
    MappingsGrowing {
        resident: Option<u64>,
        /// Present if they are a language runtime's.
        purpose: Option<RuntimeMemory>,
    },
    /// They accumulated for this long, and were unmapped as the process ended.
    MappedUntilExit {
        life: Nanos,
        per_second: u64,
        purpose: Option<RuntimeMemory>,
    },
    /// A collected heap grows, but no longer or further than that of a healthy program does.
    MayBeGarbage,
    UnjoinedThreads {
        threads: u64,
        resident: u64,
    },
    /// Ever more threads are running.
    ThreadsAccumulating {
        resident: u64,
    },

    AllocatorRetention(Retention),
    /// The cgroup's tmpfs files and shared memory grow outside the process's resident memory.
    SharedMemoryGrowing {
        per_second: u64,
    },
    /// So does the memory that the kernel uses for the cgroup.
    KernelMemoryGrowing {
        used_for: KernelUse,
        per_second: u64,
    },
    /// The process writes to pages that it shared with another, `inherited` bytes at first.
    CopyOnWrite {
        inherited: u64,
    },
    /// Resident memory grows by pages that were given up with `MADV_FREE`.
    LazilyFreed,
    /// The accounting leaves part of the resident growth unexplained.
    UnexplainedGrowth {
        resident_growth: u64,
    },
    /// There is no accounting, and resident memory grew by far more than the heap holds.
    GrowthBeyondHeap {
        resident_growth: u64,
        heap: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelUse {
    NegativeDentries,
    Sockets,
    Other,
}

impl Diagnosis {
    /// The view that shows the stacks of such a finding, if that is not `live`.
    pub fn view(&self) -> Option<View> {
        match (self, self.kind()) {
            (Self::GrewUntilExit { .. } | Self::AllocatorRetention(_), _) => Some(View::Peak),
            (Self::OlderBlocksFilling { holder: Some(_) }, _) => Some(View::Retained),
            (_, Kind::Stranded) => Some(View::Stranded),
            (_, Kind::MappedGrowth | Kind::ThreadStacks) => Some(View::Mapped),
            (_, Kind::Leak) => Some(View::Leaked),
            (_, Kind::Retained) => Some(View::Retained),
            _ => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::NoGrowth(_) | Self::AllLeaksSuppressed => Kind::NoGrowth,
            Self::Leaked | Self::LeakedUntraced => Kind::Leak,
            Self::Retained { .. } => Kind::Retained,
            Self::BlocksFilling { .. }
            | Self::OlderBlocksFilling { .. }
            | Self::GrewUntilExit { .. }
            | Self::BlocksGrowing
            | Self::AllocatorGrowing
            | Self::UnfreedAtExit
            | Self::PoolCacheGrowing => Kind::HeapGrowth,
            Self::Outlived { .. } => Kind::Outlived,
            Self::Stranded => Kind::Stranded,
            Self::MappingsGrowing { .. } | Self::MappedUntilExit { .. } => Kind::MappedGrowth,
            Self::UnjoinedThreads { .. } | Self::ThreadsAccumulating { .. } => Kind::ThreadStacks,
            Self::AllocatorRetention(_) | Self::LazilyFreed => Kind::AllocatorRetention,
            Self::SharedMemoryGrowing { .. } | Self::KernelMemoryGrowing { .. } => {
                Kind::OutsideProcess
            }
            Self::CopyOnWrite { .. } => Kind::CopyOnWrite,
            Self::RecordingCut { .. }
            | Self::HeapNotSeen(_)
            | Self::NotInspected { .. }
            | Self::Incomplete(_)
            | Self::TooFewSamples
            | Self::ExitedUninspected
            | Self::LateStep
            | Self::MayBeGarbage
            | Self::WindowTooShort
            | Self::PossibleTurnover { .. }
            | Self::PoolSizesAreAddresses { .. }
            | Self::UnexplainedGrowth { .. }
            | Self::GrowthBeyondHeap { .. } => Kind::Unknown,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NoGrowth {
    pub reason: NoGrowthReason,
    /// The live heap blocks, without the excluded ones.
    pub live: Amount,
    /// The bytes that exited threads left in the heap and in pools, which did not accumulate.
    pub outlived: u64,
    pub stranded: u64,
    /// A large peak shortly before the exit. The heap may have been growing until then.
    pub late_peak: Option<Level>,
    pub sensitivity: Sensitivity,
}

/// The smallest leak that would have been seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sensitivity {
    AnyBlock,
    Bytes(u64),
    PerSecond(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoGrowthReason {
    AllSuppressed,
    AllSamplesFreed {
        upper_bound: u64,
    },
    AllFreed,
    ReleasedByExec,
    /// The live blocks replaced blocks from before the window.
    Turnover {
        process_growth: u64,
    },
    LevelAtExit,
    /// An inspection at the exit found none of the live blocks lost.
    ReachableAtExit,
    LevelledOff,
    /// Its blocks were not seen, but it was at work and its resident memory did not grow.
    ResidentLevel {
        has_own_heap: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retention {
    pub allocator: Option<Allocator>,
    pub live: u64,
    /// The number of heaps in glibc's per-thread arenas, if there are several.
    pub arena_heaps: Option<u64>,
    /// The bytes in huge pages, if they are enough to matter.
    pub huge_pages: Option<u64>,
}
