//! What a source of events tells the stages after it. Nothing here is specific to eBPF.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;

use crate::{
    ids::{Nanos, ProcessId, ThreadId},
    procfs::{Mapping, Root},
    recording::{Losses, Record},
};

pub struct Event {
    pub time: Nanos,
    pub process: ProcessId,
    pub kind: Kind,
}

pub enum Kind {
    /// The stack is absent if its copy was given up.
    Alloc(Sample, Option<StackCopy>),
    Heap(HeapEvent),
    /// Frees up to this time may have gone unseen, in this process or in `all`.
    WriteOff {
        all: bool,
    },
    /// No later heap event of the process counts.
    HeapEnd,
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
    /// With the status that `wait` would give.
    ProcessEnd(i32),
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
        pid: u32,
        tid: u32,
    },
    /// The thread is gone, for whatever reason.
    ThreadEnd(ThreadId, Counts),
    Map {
        pid: u32,
        mapping: Mapping,
        held: bool,
    },
    Unmap(Range<u64>),
}

/// A sampled allocation.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub by: Caller,
    pub address: u64,
    pub size: u64,
    /// The mean bytes between samples that this one was drawn with. Zero takes every block.
    pub mean: f64,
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
    /// The block entered `realloc`. Unless `Restore` follows, it is freed.
    Release(Caller, u64),
    Commit(ThreadId),
    Restore(ThreadId, u64),
    /// A free that is told out of order, with its own time and without its thread.
    LateFree(u64),
    /// The source no longer watches for this block's free.
    Forget(u64),
}

/// A thread's exact counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub calls: u64,
    pub bytes: u64,
    pub emulated_traps: u64,
    pub stepped_traps: u64,
    pub return_traps: u64,
    /// A bit for each allocator that served the thread.
    pub allocators: u64,
}

/// The registers and stack bytes of one moment. The bytes are the target's secrets: they go no
/// further than the unwinder, and this type has no `Debug`.
pub struct StackCopy {
    /// A return address: the frame that called the allocator.
    pub ip: u64,
    pub sp: u64,
    pub fp: u64,
    /// Where the thread's stack begins.
    pub top: u64,
    /// The address of `bytes[0]`.
    pub base: u64,
    pub bytes: Bytes,
}

/// What the pipeline receives.
pub enum Input {
    Events(Batch),
    /// A process that was running before the window. This comes before any of its events.
    Attached {
        process: ProcessId,
        time: Nanos,
        pid: u32,
        name: String,
    },
    /// The code mappings of a process, read while it was running. Events take precedence.
    Snapshot {
        process: ProcessId,
        root: Arc<Root>,
        mappings: Vec<Mapping>,
    },
    /// The counters of the threads that are running.
    Counts(Nanos, Vec<(ProcessId, ThreadId, Counts)>),
    /// A fact about a process that needs no ordering among its events.
    Note(ProcessId, Record),
    Losses(Losses),
    /// The window ended at this time, and nothing follows.
    End(Nanos),
}

/// Events in their order.
pub struct Batch {
    pub events: Vec<Event>,
    /// The source had no more events up to this time.
    pub until: Option<Nanos>,
    pub _share: Share,
}

/// The bytes of all batches that wait for the pipeline.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

/// One batch's part of the [`Backlog`], given back when it is dropped.
pub struct Share(Backlog, usize);

impl Backlog {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn add(&self, bytes: usize) -> Share {
        self.0.fetch_add(bytes, Relaxed);
        Share(self.clone(), bytes)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Relaxed);
    }
}

/// What one trap costs a target on this machine, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrapCosts {
    pub emulated: u64,
    pub stepped: u64,
    pub returned: u64,
}
