//! Inspects the heap of a traced process at the end of its trace, and joins the result to the
//! ledger's blocks.

mod join;
mod lost_ancestors;
mod park;

use std::{
    cell::Cell,
    cmp::Reverse,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashSet;
use tracer_format::{
    recording::{Gauge, GaugeKind, Inspection, NotInspected, Origin, Record},
    units::{count, size},
};
use tracer_heap::{Cancelled, Control, HeldThread, Request};
use tracer_linux::{
    procfs,
    sys::process::{thread_time, trim_own_heap},
};

pub use self::join::snapshot_record;
use crate::{
    Inspect,
    backend::Outbox,
    control::SharedController,
    event::Kind,
    pipeline::{ListRequest, Listing},
    process_table::Process,
};

/// The limits of [`Inspect::Auto`]. At an exit, the process waits about a second for this many blocks.
const MAX_BLOCKS_AT_EXIT: usize = 2_000_000;
/// The anonymous memory of a process that is read without an exact list of its blocks.
const MAX_BYTES_AT_EXIT: u64 = 1 << 30;
const MAX_RUNNING_BYTES: u64 = 256 << 20;
/// For all running processes together.
const MAX_RUNNING_CPU_TIME: Duration = Duration::from_secs(1);
const MAX_RUNNING_PROCESSES: usize = 16;
const WORK_BETWEEN_PAUSES: Duration = Duration::from_millis(2);
/// From this many blocks, the memory that the ledger had for them is worth giving back.
const MIN_BLOCKS_TO_TRIM: usize = 100_000;
/// The types of a smaller heap are not worth the time that it takes to parse debug data.
const MIN_BYTES_FOR_DEBUG_INFO: u64 = 16 << 20;

/// A thread that is about to end its process, and waits for us.
pub struct ExitingThread {
    pub tid: u32,
    pub stack_pointer: u64,
    pub registers: [u64; tracer_common::arch::CALLEE_SAVED_REGISTERS],
    /// The gate has installed the handler that [`park`] needs.
    pub can_park_others: bool,
}

#[derive(Clone)]
pub(crate) struct Inspector {
    pub controller: SharedController,
    pub outbox: Outbox,
    pub policy: Inspect,
}

impl Inspector {
    /// For a process that is held at its exit. It must not be released before this returns.
    pub fn at_exit(&self, process: Process, thread: &ExitingThread) {
        let began = self.outbox.clock.now();
        let result = self.inspect_exiting(process, thread);
        // A gate stops waiting for a tracer that was stopped, and the memory is then gone.
        let result = result.and_then(|record| {
            ensure!(procfs::usage(thread.tid).is_some(), "it ended during the inspection");
            Ok(record)
        });
        self.record(process, result.map(|record| Inspection { time: began, ..record }));
    }

    pub fn record(&self, process: Process, result: Result<Inspection>) {
        let failure = |error| NotInspected { process: process.id, reason: format!("{error:#}") };
        self.outbox
            .note(process.id, result.map_or_else(|error| failure(error).into(), Record::from));
    }

    fn inspect_exiting(&self, process: Process, thread: &ExitingThread) -> Result<Inspection> {
        let others = park::other_threads(process.pid, thread);
        let max_blocks = if self.policy == Inspect::Auto { MAX_BLOCKS_AT_EXIT } else { usize::MAX };
        let listing = self.list(process, others.are_all_parked, max_blocks)?;
        let is_complete =
            others.are_all_parked && listing.is_without_gaps && listing.live.is_complete;
        if is_complete && listing.live.blocks.is_empty() {
            return Ok(join::empty_record(process.id));
        }
        let ExitingThread { tid, stack_pointer, ref registers, .. } = *thread;
        let mut held = others.parked;
        held.push(HeldThread { tid, stack_pointer, registers });
        let allocator_memory = listing.allocator_memory.as_ref().and_then(|it| it.recv().ok());
        let request = Request {
            is_exact: is_complete,
            allocator_memory: allocator_memory.as_deref().unwrap_or_default(),
            held: &held,
            ..Request::default()
        };
        let bytes = anonymous_bytes(process);
        ensure!(
            self.policy == Inspect::Always || is_complete || bytes <= MAX_BYTES_AT_EXIT,
            "it has {}; pass --inspect always",
            size(bytes)
        );
        if listing.live.blocks.len() >= MIN_BLOCKS_TO_TRIM {
            trim_own_heap();
        }
        self.inspect(process, &listing, request, &Control::none(), others.are_all_parked)
    }

    /// The running processes that are to be read, the largest first.
    fn running(&self) -> Vec<Process> {
        let mut processes = self.controller.lock().running();
        processes.retain(|&process| self.controller.lock().is_current(process));
        processes.sort_by_cached_key(|&process| Reverse(anonymous_bytes(process)));
        if self.policy == Inspect::Auto {
            processes.truncate(MAX_RUNNING_PROCESSES);
        }
        processes
    }

    /// Measures the heaps of the running processes. It needs a new thread. Frees of blocks from before
    /// the trace are not seen, so only two such figures tell growth from turnover.
    pub fn measure_heaps(&self) {
        for process in self.running() {
            let (began, pid) = (self.outbox.clock.now(), process.pid);
            let measured =
                self.gently(process, |control| tracer_heap::measure_process(pid, control));
            let Some(Some(size)) = measured else { continue };
            let time = began.midpoint(self.outbox.clock.now());
            let gauges =
                [(GaugeKind::HeapBytes, size.bytes), (GaugeKind::ResidentHeapBytes, size.resident)];
            for (kind, value) in
                gauges.into_iter().filter(|_| self.controller.lock().is_current(process))
            {
                self.outbox.note(process.id, Gauge { process: process.id, time, kind, value });
            }
        }
    }

    /// Inspects the processes that go on running, while they are still traced. It needs a new thread.
    pub fn running_processes(&self) {
        for process in self.running() {
            let result = self.inspect_running(process);
            if self.controller.lock().is_current(process) {
                let time = self.outbox.clock.now();
                self.record(process, result.map(|record| Inspection { time, ..record }));
            }
        }
    }

    /// By default, this has `read` use half a core at most and give up soon, and passes a large process
    /// over. A low priority would not do, since reading a process's memory takes a lock that it needs.
    fn gently<T>(&self, process: Process, read: impl FnOnce(&Control) -> T) -> Option<T> {
        let is_auto = self.policy == Inspect::Auto;
        let (cancel, used) = (AtomicBool::new(false), Cell::new(thread_time()));
        let pause = |_| {
            let now = thread_time();
            if is_auto && now - used.get() >= WORK_BETWEEN_PAUSES {
                std::thread::sleep(now - used.replace(now));
            }
            cancel.store(is_auto && now > MAX_RUNNING_CPU_TIME, Relaxed);
        };
        (!is_auto || anonymous_bytes(process) <= MAX_RUNNING_BYTES)
            .then(|| read(&Control { progress: &pause, cancel: &cancel }))
    }

    fn inspect_running(&self, process: Process) -> Result<Inspection> {
        let request = Request { never_stop: self.policy == Inspect::Auto, ..Request::default() };
        let result = self.gently(process, |control| {
            let listing = self.list(process, false, usize::MAX)?;
            self.inspect(process, &listing, request, control, false)
        });
        let pid = process.pid;
        result.filter(|it| !it.as_ref().is_err_and(|error| error.is::<Cancelled>())).with_context(|| {
            format!("it would take long enough to slow the process; `tracer snapshot -p {pid}` does it")
        })?
    }

    /// `is_still` means that no thread runs.
    fn inspect(
        &self,
        process: Process,
        listing: &Listing,
        request: Request,
        control: &Control,
        is_still: bool,
    ) -> Result<Inspection> {
        let is_small = anonymous_bytes(process) < MIN_BYTES_FOR_DEBUG_INFO;
        let request = Request {
            pid: process.pid,
            blocks: &listing.live.blocks,
            skip_debug_info: self.policy == Inspect::Auto && is_small,
            ..request
        };
        let mut found = tracer_heap::inspect_process(&request, control)?;
        if !is_still {
            // A block that was freed meanwhile may have left its address to one of another stack.
            let later = self.list(process, false, usize::MAX)?.live;
            let later: FxHashSet<_> = later
                .blocks
                .iter()
                .enumerate()
                .map(|(at, it)| (it.address, later.owner(at)))
                .collect();
            for (index, fate) in found.fates.iter_mut().enumerate() {
                let key = (listing.live.blocks[index].address, listing.live.owner(index));
                *fate = fate.filter(|_| later.contains(&key));
            }
        }
        let inherited = matches!(listing.origin, Origin::Forked(_));
        Ok(join::traced_record(process.id, found, &listing.live, inherited))
    }

    /// The ledger's blocks, once it has every event up to now.
    fn list(&self, process: Process, is_final: bool, max_blocks: usize) -> Result<Listing> {
        let (reply, answer) = mpsc::channel();
        let request = Kind::ListBlocks(Box::new(ListRequest { is_final, max_blocks, reply }));
        {
            let mut controller = self.controller.lock();
            controller.flush_backend();
            self.outbox.event(process.id, request);
            controller.backend.wake();
        }
        let listing = answer.recv().ok().context("the trace ended first")?;
        listing.with_context(|| {
            let limit = count(max_blocks as u64);
            format!("it has more than {limit} live blocks; pass --inspect always")
        })
    }
}

fn anonymous_bytes(process: Process) -> u64 {
    procfs::usage(process.live_thread).map_or(0, |usage| usage.anonymous)
}
