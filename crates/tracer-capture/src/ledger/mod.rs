//! Matches each free to its block and the allocating thread, and sums the results by tick. This is
//! the last stage that sees addresses, and it shows them only to an inspection of the heap: its records contain none.

mod address_space;
mod ages;
mod block_table;
mod deltas;
mod heap;
mod live_blocks;
mod pools;
mod probability;
mod profile;
mod sampling_controller;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_common::sampler::Random;
use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Losses, Mean, Record, Sampling},
};

pub use self::{
    address_space::AddressSpaces,
    live_blocks::LiveBlocks,
    profile::Profile,
    sampling_controller::{CreditUpdate, INITIAL_CREDIT, Share},
};
use self::{
    heap::{Heap, Thinned},
    pools::Pools,
    probability::{sampling_probability, uniform},
    sampling_controller::SamplingController,
};
use crate::event::{BlockEvent, BlockOp, HeapEvent, PoolEvent, Sample};

/// What the ledger asks of the source of events.
#[derive(Debug, PartialEq)]
pub enum Request {
    /// Draw the process's gaps with this mean from now on.
    SetMean(ProcessId, f64),
    /// Change how many samples its gate may take before it raises the mean by itself.
    Credit(ProcessId, CreditUpdate),
    /// Give its gate's call sites more samples of their own.
    Share(ProcessId, Share),
    /// Stop watching these blocks, and answer with [`HeapEvent::Forget`] for each that was watched.
    Forget(ProcessId, Vec<u64>),
}

impl Request {
    pub fn process(&self) -> ProcessId {
        let (Self::SetMean(process, _)
        | Self::Credit(process, _)
        | Self::Share(process, _)
        | Self::Forget(process, _)) = self;
        *process
    }
}

/// The changes that a sampling controller asks for.
struct Adjustment {
    mean: Option<f64>,
    credit: Option<CreditUpdate>,
    share: Option<Share>,
}

struct ProcessState {
    heap: Heap,
    pools: Pools,
    /// Present under `--sample auto`.
    controller: Option<SamplingController>,
    /// If an exact trace has had to be thinned, the mean with which its new blocks are sampled.
    thinned_mean: f64,
    frozen: bool,
}

impl ProcessState {
    fn tick(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        records.extend(self.heap.tick(process, time).map(Record::from));
        self.pools.tick(process, time, records);
    }

    /// A block that is inside `realloc` stays live, since the block that replaces it will not be seen.
    fn record_end(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        self.tick(process, time, records);
        let has_blocks = self.heap.len() > 0 || self.heap.has_pending_realloc();
        records.extend(has_blocks.then(|| self.heap.ages(process, time).into()));
    }
}

pub struct Ledger {
    sampling: Sampling,
    /// How many blocks may be live before they are thinned.
    capacity: usize,
    processes: FxHashMap<ProcessId, ProcessState>,
    /// How many more allocations can be recorded before the number of live samples could reach
    /// `capacity`.
    room: usize,
    random: Random,
    losses: Losses,
    records: Vec<Record>,
    requests: Vec<Request>,
}

impl Ledger {
    /// `tracked` is the maximum number of sampled blocks whose frees the source of events can watch
    /// for.
    pub fn new(sampling: Sampling, tracked: usize, seed: u64) -> Self {
        // The last quarter is headroom for the samples that arrive while a thinning takes effect.
        let capacity =
            if sampling == Sampling::All { usize::MAX } else { (tracked / 4 * 3).max(2) };
        Self {
            sampling,
            capacity,
            processes: FxHashMap::default(),
            room: capacity,
            random: Random::new(seed),
            losses: Losses::default(),
            records: Vec::new(),
            requests: Vec::new(),
        }
    }

    /// Has an exact trace thinned once more than this many blocks are live.
    pub fn exact_up_to(self, blocks: usize) -> Self {
        // Thinning begins at seven eighths of the capacity.
        let capacity = blocks.saturating_add(blocks / 7 + 2);
        Self { capacity, room: capacity, ..self }
    }

    pub fn open(&mut self, process: ProcessId, time: Nanos) {
        let controller = (self.sampling == Sampling::Auto).then(|| SamplingController::new(time));
        self.processes.insert(
            process,
            ProcessState {
                heap: Heap::default(),
                pools: Pools::default(),
                controller,
                thinned_mean: 0.0,
                frozen: false,
            },
        );
    }

    /// Stops recording a process's heap events. Only earlier frees that are reported late still
    /// count.
    pub fn freeze(&mut self, process: ProcessId) {
        self.processes.entry(process).and_modify(|state| state.frozen = true);
    }

    /// Undoes [`Self::freeze`]. Frees were missed meanwhile, so every block counts as freed.
    pub fn resume(&mut self, process: ProcessId, time: Nanos) {
        let Some(state) = self.processes.get_mut(&process) else { return };
        state.heap.commit_all();
        let addresses = state.heap.addresses();
        state.heap.write_off(Nanos::MAX);
        state.tick(process, time, &mut self.records);
        state.frozen = false;
        self.forget(process, addresses);
    }

    /// Writes a process's final heap records and drops its state.
    pub fn close(&mut self, process: ProcessId, time: Nanos) {
        let Some(mut state) = self.processes.remove(&process) else { return };
        state.record_end(process, time, &mut self.records);
        self.forget(process, state.heap.addresses());
        if self.sampling == Sampling::Auto {
            self.requests.push(Request::SetMean(process, 0.0));
        }
    }

    pub fn close_all(&mut self, time: Nanos) {
        let mut open: Vec<_> = self.processes.keys().copied().collect();
        open.sort();
        open.into_iter().for_each(|process| self.close(process, time));
    }

    pub fn alloc(&mut self, process: ProcessId, time: Nanos, mut sample: Sample, stack: StackId) {
        let Some(state) = self.processes.get_mut(&process).filter(|state| !state.frozen) else {
            return;
        };
        if state.thinned_mean > 0.0 && sample.refills.is_none() {
            sample.mean = state.thinned_mean;
            if uniform(&mut self.random) >= sampling_probability(sample.size as f64, sample.mean) {
                return;
            }
        }
        let weight = 1.0 / sampling_probability(sample.size as f64, sample.mean);
        let dither = self.random.draw() as u16;
        self.losses.unseen_frees +=
            u64::from(state.heap.alloc(time, sample, stack, weight, dither));
        sample.refills.into_iter().for_each(|pool| state.pools.refill(time, pool, sample, stack));
        if let Some(controller) = state.controller.as_mut().filter(|_| sample.refills.is_none()) {
            let raised =
                controller.observe_mean(sample).then_some(Mean { process, bytes: sample.mean });
            self.records.extend(raised.map(Record::from));
            let mean = controller.count_sample(time, sample, weight);
            let adjustment =
                Adjustment { mean, credit: controller.update_credit(time, false), share: None };
            self.request_adjustment(process, adjustment);
        }
        self.room -= 1;
        if self.room == 0 {
            self.make_room(time);
        }
    }

    pub fn apply(&mut self, process: ProcessId, time: Nanos, event: HeapEvent) {
        let Some(ProcessState { heap, pools, frozen, .. }) = self.processes.get_mut(&process)
        else {
            return;
        };
        match event {
            _ if pools.is_empty() => {}
            HeapEvent::Free(_, address) | HeapEvent::Release(_, address) if !*frozen => {
                pools.freed(address, heap.size_of(address), Nanos::MAX)
            }
            HeapEvent::LateFree(address) => pools.freed(address, heap.size_of(address), time),
            _ => {}
        }
        match event {
            HeapEvent::Free(..) | HeapEvent::Release(..) | HeapEvent::Commit(_) if *frozen => {}
            HeapEvent::Free(by, address) => heap.free(by, address),
            HeapEvent::Release(by, address) => heap.release(by, address),
            HeapEvent::Commit(thread) => heap.commit(thread),
            HeapEvent::Restore(thread, address) => heap.restore(thread, address),
            HeapEvent::LateFree(address) => drop(heap.free_late(address, time)),
            // Thinned blocks have already been removed. A block found here reused the address of a
            // thinned block, and the source has stopped tracking it by mistake.
            HeapEvent::Forget(address) => {
                self.losses.untracked_blocks += u64::from(heap.withdraw(address))
            }
        }
    }

    pub fn apply_exact(&mut self, process: ProcessId, events: &[BlockEvent]) {
        let Some(state) = self.processes.get_mut(&process) else { return };
        let is_plain = !state.frozen && state.thinned_mean == 0.0 && state.pools.is_empty();
        let added = events.iter().filter(|event| event.op == BlockOp::Alloc).count();
        if is_plain && added < self.room {
            self.room -= added;
            self.losses.unseen_frees += state.heap.apply_exact(events);
            return;
        }
        for &BlockEvent { op, time, by, address, size, stack } in events {
            if matches!(op, BlockOp::Alloc | BlockOp::Temporary) {
                let sample = Sample { by, address, size, mean: 0.0, refills: None, gated: false };
                self.alloc(process, time, sample, stack);
            }
            let event = match op {
                BlockOp::Alloc => continue,
                BlockOp::Temporary | BlockOp::Free => HeapEvent::Free(by, address),
                BlockOp::Release => HeapEvent::Release(by, address),
                BlockOp::Commit => HeapEvent::Commit(by.thread),
            };
            self.apply(process, time, event);
        }
    }

    pub fn apply_pool_event(
        &mut self,
        process: ProcessId,
        time: Nanos,
        event: PoolEvent,
        stack: StackId,
    ) {
        if let Some(state) = self.processes.get_mut(&process).filter(|state| !state.frozen) {
            state.pools.apply(time, event, stack);
        }
    }

    /// Ends the pool blocks in an unmapped range, since a pool may keep blocks in memory that it
    /// mapped itself.
    pub fn unmapped(&mut self, process: ProcessId, range: Range<u64>, time: Nanos) {
        if let Some(state) = self.processes.get_mut(&process).filter(|state| !state.frozen) {
            state.pools.release_range(range, time);
        }
    }

    pub fn thread_exit(&mut self, process: ProcessId, thread: ThreadId, time: Nanos) {
        let Some(state) = self.processes.get_mut(&process) else { return };
        state.heap.thread_exit(thread);
        state.pools.thread_exit(thread);
        // Stranded blocks are detected from what the pools hold at each thread exit, so close a
        // tick here.
        if !state.pools.is_empty() {
            state.tick(process, time, &mut self.records);
        }
    }

    pub fn record_ages(&mut self, time: Nanos) {
        let nonempty = self.processes.iter().filter(|(_, state)| state.heap.len() > 0);
        self.records
            .extend(nonempty.map(|(&process, state)| state.heap.ages(process, time).into()));
    }

    /// Counts the blocks allocated up to `time` as freed: their frees may have been lost, and a
    /// lost free must not show as a leak.
    pub fn write_off(&mut self, only: Option<ProcessId>, time: Nanos) {
        for (&process, state) in &mut self.processes {
            if only.is_none_or(|only| only == process) {
                self.losses.written_off +=
                    state.heap.write_off(time) + state.pools.release_range(0..u64::MAX, time);
            }
        }
    }

    /// Closes the tick of every process.
    pub fn tick(&mut self, time: Nanos) {
        for (&process, state) in &mut self.processes {
            state.tick(process, time, &mut self.records);
        }
    }

    /// Closes the tick of one process.
    pub fn tick_process(&mut self, process: ProcessId, time: Nanos) {
        if let Some(state) = self.processes.get_mut(&process) {
            state.tick(process, time, &mut self.records);
        }
    }

    /// Adjusts each process's sampling mean to its recent allocation rate.
    pub fn adjust_sampling(&mut self, time: Nanos) {
        let adjustment = self.processes.iter_mut().filter_map(|(&process, state)| {
            let controller = state.controller.as_mut().filter(|_| !state.frozen)?;
            let mean = controller.adjust(time, state.heap.len());
            let (credit, share) = (controller.update_credit(time, true), controller.share(time));
            Some((process, Adjustment { mean, credit, share }))
        });
        for (process, adjustment) in adjustment.collect::<Vec<_>>() {
            self.request_adjustment(process, adjustment);
        }
    }

    /// Lets `visit` change the stack id of each live block. The current tick must have been closed.
    pub fn for_each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        for state in self.processes.values_mut() {
            state.heap.for_each_owner(visit);
            state.pools.for_each_owner(visit);
        }
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        if self.losses != Losses::default() {
            self.records.push(std::mem::take(&mut self.losses).into());
        }
        std::mem::take(&mut self.records)
    }

    pub fn take_requests(&mut self) -> Vec<Request> {
        std::mem::take(&mut self.requests)
    }

    fn request_adjustment(&mut self, process: ProcessId, adjustment: Adjustment) {
        let Adjustment { mean, credit, share } = adjustment;
        if let Some(bytes) = mean {
            self.records.push(Mean { process, bytes }.into());
            self.requests.push(Request::SetMean(process, bytes));
        }
        self.requests.extend(credit.map(|update| Request::Credit(process, update)));
        self.requests.extend(share.map(|share| Request::Share(process, share)));
    }

    fn forget(&mut self, process: ProcessId, addresses: Vec<u64>) {
        if self.sampling != Sampling::All && !addresses.is_empty() {
            self.requests.push(Request::Forget(process, addresses));
        }
    }

    fn live_samples(&self) -> usize {
        self.processes.values().map(|state| state.heap.len()).sum()
    }

    /// Halves the samples of the largest heap until the number of live samples is well below
    /// `capacity`.
    fn make_room(&mut self, time: Nanos) {
        while self.live_samples() >= self.capacity - self.capacity / 8 {
            let largest = self.processes.iter_mut().max_by_key(|(_, state)| state.heap.len());
            let Some((&process, state)) = largest else { break };
            let Thinned { mean: bytes, dropped_addresses } =
                state.heap.thin(time, &mut self.random);
            state
                .controller
                .iter_mut()
                .for_each(|controller| controller.note_thinning(bytes, state.heap.len()));
            if self.sampling == Sampling::All {
                state.thinned_mean = state.thinned_mean.max(bytes);
            }
            self.records.push(Mean { process, bytes }.into());
            self.forget(process, dropped_addresses);
        }
        self.room = self.capacity - self.live_samples();
    }
}
