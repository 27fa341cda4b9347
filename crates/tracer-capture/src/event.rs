//! The events and other inputs that a backend gives to the stages after it.

use std::{ops::Range, sync::Arc};

use tracer_common::python;
use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Backing, Fate, Record},
};
use tracer_linux::{
    procfs::{Mapping, Root},
    residency::PageScan,
};

use crate::pipeline::ListRequest;

pub struct Event {
    pub time: Nanos,
    pub process: ProcessId,
    pub kind: Kind,
}

pub enum Kind {
    Alloc(Sample),
    Heap(HeapEvent),
    PerfSample(Box<PerfSample>),
    /// The thread is back on a CPU.
    Resume(ThreadId),
    /// Frees up to this time may have been lost, in this process or in `all` processes.
    WriteOff {
        all: bool,
    },
    /// No later heap event of the process counts.
    HeapEnd,
    /// Heap events count again. Frees have been missed since [`Self::HeapEnd`].
    HeapResume,
    /// Every late or lost free of the process has been reported, so its figures can be closed.
    Settled,
    /// An inspection of the heap waits for the blocks that are live at this point.
    ListBlocks(Box<ListRequest>),
    /// Here and below, `held` means that the thread stops for its ptracer before it runs on.
    Fork {
        parent: ProcessId,
        pid: u32,
        name: String,
        held: bool,
    },
    Exec {
        replaced: Option<ProcessId>,
        pid: u32,
        name: String,
        held: bool,
    },
    /// This can be reported more than once, and the first report counts.
    ProcessEnd {
        fate: Fate,
        out_of_memory: bool,
    },
    ThreadStart {
        thread: ThreadId,
        pid: u32,
        tid: u32,
        name: String,
    },
    ThreadName(ThreadId, String),
    /// The thread called `exit`, and its process lives on.
    ThreadExit {
        thread: ThreadId,
        tid: u32,
        held: bool,
    },
    /// The counters of a thread that is taking traps, and its total wait for a CPU.
    ThreadCost {
        thread: ThreadId,
        counts: Counts,
        run_delay: Nanos,
    },
    /// The thread is gone, for whatever reason.
    ThreadEnd {
        thread: ThreadId,
        counts: Counts,
        run_time: Nanos,
    },
    Map {
        pid: u32,
        mapping: Mapping,
        held: bool,
    },
    Region(ThreadId, RegionEvent),
    Pool(PoolEvent),
}

/// The fate of a process that `wait` reports with this status.
pub fn fate_of(status: i32) -> Fate {
    if libc::WIFSIGNALED(status) {
        Fate::Killed(libc::WTERMSIG(status) as u8)
    } else {
        Fate::Exited(libc::WEXITSTATUS(status) as u8)
    }
}

/// What a system call did to the address space.
#[derive(Clone, Debug)]
pub enum RegionEvent {
    Map(Range<u64>, Backing),
    /// With the time at which the call began. What another thread has mapped there since then
    /// stays.
    Unmap(Range<u64>, Nanos),
    Move {
        from: Range<u64>,
        to: Range<u64>,
        began: Nanos,
    },
    /// The pages are given back, and the addresses kept.
    Discard(Range<u64>),
}

impl RegionEvent {
    /// The addresses that no longer hold what they held.
    pub fn vacated(&self) -> Option<&Range<u64>> {
        match self {
            Self::Map(range, _) | Self::Unmap(range, _) | Self::Move { from: range, .. } => {
                Some(range).filter(|it| !it.is_empty())
            }
            Self::Discard(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PoolEvent {
    pub pool: u32,
    /// True if the pool hands the block out, and false if it takes the block back.
    pub taken: bool,
    pub by: Caller,
    pub address: u64,
    /// Zero if it is not known.
    pub size: u64,
}

/// A sample of a perf event, or a thread leaving the CPU.
pub struct PerfSample {
    pub thread: ThreadId,
    /// The index of its [`Source`](tracer_format::recording::Source).
    pub source: u32,
    pub value: u64,
    /// From the innermost frame outwards.
    pub kernel: Vec<u64>,
    /// Whether a user stack was asked for.
    pub user: bool,
    pub detail: Detail,
}

impl PerfSample {
    /// A sample with a user stack only, and no detail.
    pub fn plain(thread: ThreadId, source: u32, value: u64) -> Self {
        Self { thread, source, value, kernel: Vec::new(), user: true, detail: Detail::Nothing }
    }
}

pub enum Detail {
    Nothing,
    /// A tracepoint's names and values.
    Fields(Vec<(String, String)>),
    /// The thread's totals so far of this source and of those after it.
    Group(Vec<u64>),
    /// The addresses that each taken branch went from and to, and the source that counts them.
    Branches {
        source: u32,
        branches: Vec<[u64; 2]>,
    },
}

/// A thread that was blocked before the trace began. Its stack bytes are secret, like a
/// [`StackCopy`].
pub struct BlockedThread {
    pub thread: ThreadId,
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub source: u32,
    pub ip: u64,
    pub sp: u64,
    /// These two are zero if they cannot be read.
    pub fp: u64,
    pub link: u64,
    pub stack: Vec<u8>,
}

/// A sampled allocation.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub by: Caller,
    pub address: u64,
    pub size: u64,
    /// The mean bytes between samples that this one was drawn with. Zero takes every block.
    pub mean: f64,
    /// The pool in whose call it was allocated.
    pub refills: Option<u32>,
    /// The gate sampled it, and not a probe.
    pub gated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub thread: ThreadId,
    /// How many allocations the thread has made, sampled or not.
    pub calls: u32,
}

/// What happens to a block after its allocation.
#[derive(Clone, Copy, Debug)]
pub enum HeapEvent {
    Free(Caller, u64),
    /// The block entered `realloc`. It is live until `Commit` or `Restore` tells the outcome.
    Release(Caller, u64),
    Commit(ThreadId),
    Restore(ThreadId, u64),
    /// A free that is reported out of order, with its own time and without its thread.
    LateFree(u64),
    /// The backend no longer watches for this block's free.
    Forget(u64),
}

/// Consecutive heap events of a process that is traced exactly. Such a process can make tens of
/// millions a second, so they travel in this compact form.
#[derive(Default)]
pub struct BlockEvents {
    pub events: Vec<BlockEvent>,
    /// The root of each of their stacks that is not whole.
    pub imperfect_roots: Vec<StackId>,
}

#[derive(Clone, Copy)]
pub struct BlockEvent {
    pub op: BlockOp,
    pub time: Nanos,
    pub by: Caller,
    pub address: u64,
    /// These two are set only for an allocation.
    pub size: u64,
    pub stack: StackId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockOp {
    Alloc,
    /// An allocation, and its free as the process's next event.
    Temporary,
    /// These three are as in [`HeapEvent`].
    Free,
    Release,
    Commit,
}

impl BlockEvents {
    #[inline]
    pub fn push(&mut self, event: BlockEvent) {
        match self.events.last_mut() {
            Some(last)
                if (last.op, event.op) == (BlockOp::Alloc, BlockOp::Free)
                    && (last.address, last.by) == (event.address, event.by) =>
            {
                last.op = BlockOp::Temporary
            }
            _ => self.events.push(event),
        }
    }
}

/// A thread's exact counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub calls: u64,
    pub bytes: u64,
    pub emulated_traps: u64,
    pub stepped_traps: u64,
    pub return_traps: u64,
    /// The time spent copying stacks.
    pub copying: Nanos,
    /// A bit for each allocator that served the thread.
    pub allocators: u64,
}

pub struct ThreadCounts {
    pub process: ProcessId,
    pub thread: ThreadId,
    pub counts: Counts,
}

/// A process that is not traced, as it was when it called `exec`.
pub struct UntracedExec {
    pub pid: u32,
    pub cgroup: u64,
    pub name: Vec<u8>,
}

/// Which pages of a process are resident, and the times at which reading that began and finished.
pub struct ResidentPages {
    pub process: ProcessId,
    pub began: Nanos,
    pub finished: Nanos,
    pub scan: Box<PageScan>,
}

/// The registers and stack bytes of one moment. The bytes are the target's secrets: they go no
/// further than the unwinder, and this type has no `Debug`.
#[derive(Default)]
pub struct StackCopy<'a> {
    pub ip: u64,
    /// `ip` is where the thread was stopped, and not a return address.
    pub interrupted: bool,
    pub replaced: ReplacedReturn,
    pub sp: u64,
    pub fp: u64,
    /// The link register of a thread that was interrupted, or zero.
    pub link: u64,
    /// Where the thread's stack begins.
    pub top: u64,
    /// The address of `bytes[0]`.
    pub base: u64,
    pub bytes: &'a [u8],
    /// Innermost first.
    pub python: &'a [python::Frame],
}

/// A return address that a return probe may have overwritten on the stack.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplacedReturn {
    /// The stack pointer of the frame that the call returns to.
    pub caller_sp: u64,
    /// The original return address.
    pub address: u64,
}

/// Code in a trampoline that stands for an instruction of an allocator.
#[derive(Clone, Debug)]
pub struct CodeAlias {
    pub range: Range<u64>,
    /// The stack is as it would be at `ip`, with `pushed` bytes more on it.
    pub ip: u64,
    pub pushed: u64,
}

/// What the stages are given beside events.
pub enum Input {
    /// The code mappings of a process, read while it was running. Events take precedence.
    Mappings {
        process: ProcessId,
        root: Arc<Root>,
        mappings: Vec<Mapping>,
    },
    Aliases(ProcessId, Vec<CodeAlias>),
    BlockedThread {
        process: ProcessId,
        time: Nanos,
        thread: BlockedThread,
    },
    /// Each stage is to drop what it no longer needs, and a new recording is to begin.
    Roll,
    Fact(Fact),
}

/// An input that has nothing to do with stacks.
pub enum Fact {
    /// A process that was running already. This comes before any of its events.
    Attached { process: ProcessId, time: Nanos, pid: u32, name: String },
    /// The counters of the threads that are running.
    Counts(Vec<ThreadCounts>),
    /// A record about a process that needs no ordering among its events.
    ProcessRecord(ProcessId, Record),
    /// A record about no process, such as one of losses.
    Record(Record),
    /// It is ordered among the events by the time at which it was finished.
    ResidentPages(ResidentPages),
    /// A query waits for the figures up to now.
    Query,
    /// The trace ended at this time, and nothing follows.
    End(Nanos),
}

impl From<Fact> for Input {
    fn from(fact: Fact) -> Self {
        Self::Fact(fact)
    }
}

/// What one trap costs a target on this machine, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrapCosts {
    pub emulated: u64,
    pub stepped: u64,
    pub returned: u64,
}
