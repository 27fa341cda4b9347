//! The table of record tags, and the records about the trace, its processes and its threads. Times
//! are nanoseconds from the start of the trace.

use serde::{Deserialize, Serialize};

use super::{events::*, inspection::*, layers::*, losses::*, stacks::*, summary::*, ticks::*};
use crate::ids::{Nanos, ProcessId, ThreadId};

/// The largest [`Start::depth`].
pub const MAX_DEPTH: u32 = 16_384;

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

            /// Returns `None` for a kind of record that a later release added.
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
    28 => SummaryEnd,
    29 => LayerSummary,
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
    40 => Snapshot,
    41 => Inspection,
    42 => NotInspected,
    43 => Gauge,
    44 => Runtime,
    45 => LateFrame,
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

    /// The last record. A recording without it is truncated.
    pub struct End {
        pub time: Nanos,
    }

    /// A process is traced from now on. If several records have the same id, the first counts.
    pub struct Process {
        pub id: ProcessId,
        pub time: Nanos,
        pub pid: u32,
        pub name: String,
        pub origin: Origin,
    }

    #[derive(Copy)]
    pub enum Origin {
        /// The process was running before the trace began.
        Attached,
        /// The process began with an `exec` during the trace, so its whole heap is covered.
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
        /// The process called `exec`.
        Replaced,
        /// The process is gone, and the event that said how it ended was lost.
        Unknown,
    }

    /// The OOM killer chose the process. This comes before its [`ProcessEnd`].
    pub struct OutOfMemory {
        pub process: ProcessId,
    }

    /// The tracer looked for matching processes throughout the trace.
    pub struct Scope {
        /// Describes the matching processes, as a phrase that follows "processes".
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
        /// The runtime and the name are empty if unknown.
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

    /// A thread's allocations so far, sampled or not. With the gate, only the reported allocations
    /// are counted.
    pub struct Calls {
        pub thread: ThreadId,
        pub calls: u64,
        pub bytes: u64,
        /// The allocators that served the calls, as a mask of [`Allocator::bit`].
        pub allocators: u64,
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

    /// Which engine captures a process's allocator calls. The last record counts. Without a record,
    /// the engine is uprobes.
    pub struct Engine {
        pub process: ProcessId,
        pub gate: bool,
        pub reason: String,
    }

    /// A process has loaded the runtime of a language.
    pub struct Runtime {
        pub process: ProcessId,
        pub language: Language,
        /// Why the language's frames cannot be read.
        pub obstacle: Option<String>,
    }

    /// The threads of a process were stopped while its code was patched. `time` is the duration.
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
        /// The probes were missing for a moment, because the thread that they were attached to
        /// exited.
        ProbesMoved,
        /// The overhead guard removed the heap probes when they cost this share of one core.
        TooCostly(f64),
        /// The program is written in Go, which has a heap of its own.
        GoHeap,
        /// The program is static and stripped, so its allocator cannot be found.
        NoSymbols,
        /// A function or file could not be probed, with the reason.
        NotProbed(String),
        /// Some threads of the process may lack the perf events.
        EventsPartial,
        /// The probes were put back after a [`HeapEnd`]. The blocks from before count as freed.
        ProbedInTurns,
    }

    /// The heap probes were removed while the process kept running.
    pub struct HeapEnd {
        pub process: ProcessId,
        pub time: Nanos,
    }

    /// The estimated CPU time that the probes have cost a process so far.
    pub struct Overhead {
        pub process: ProcessId,
        pub cost: Nanos,
    }
}

impl Start {
    /// A placeholder for a recording that is truncated before its `Start` record.
    pub fn unknown() -> Self {
        Self { tracer_version: String::new(), unix_seconds: 0, sampling: Sampling::Auto, depth: 0 }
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
