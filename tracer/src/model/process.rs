//! One process: what each thread allocated from each stack, and its totals over time.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    amount::Amount,
    container::SHORT_ID,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    inert,
    recording::{self, Allocator, Caveat, Fate, Limit, Memory, Origin, Step, Tick},
};

/// The blocks that one thread allocated from one stack.
#[derive(Default)]
pub struct Cell {
    pub allocated: Amount,
    pub freed: Amount,
    pub temporary: Amount,
    pub cross_thread: Amount,
    pub handed_off: Amount,
    /// What was live at peak number `peak`. At a later peak it was what is live now.
    at_peak: Amount,
    peak: u64,
}

impl Cell {
    pub fn live(&self) -> Amount {
        self.allocated - self.freed
    }
}

pub struct Process {
    pub id: ProcessId,
    pub pid: u32,
    pub name: String,
    pub origin: Origin,
    pub started: Nanos,
    pub ended: Option<Nanos>,
    pub fate: Option<Fate>,
    /// The OOM killer chose it.
    pub out_of_memory: bool,
    pub container: Option<recording::Container>,
    pub threads: Vec<ThreadId>,
    pub cells: BTreeMap<(ThreadId, StackId), Cell>,
    /// By allocating and freeing thread.
    pub cross_thread: BTreeMap<(ThreadId, ThreadId), Amount>,
    pub live_bytes: u64,
    pub history: Vec<Step>,
    /// When the heap probes came off, if the process ran on without them.
    pub heap_cut: Option<Nanos>,
    /// By source, thread and stack.
    pub profile: BTreeMap<(u32, ThreadId, StackId), u64>,
    /// The hits of each value, by source and field.
    pub fields: BTreeMap<(u32, String), BTreeMap<Option<String>, u64>>,
    pub memory: Vec<Memory>,
    /// The largest sampling mean. Zero if every block was taken.
    pub mean: f64,
    pub samples: u64,
    pub probed: BTreeSet<Allocator>,
    pub caveats: Vec<Caveat>,
    /// The estimated CPU time that the probes cost it.
    pub overhead: Nanos,
    pub(super) used: u64,
    peaks: u64,
}

impl Process {
    pub(super) fn new(record: recording::Process, mean: f64) -> Self {
        Self {
            id: record.id,
            pid: record.pid,
            name: inert::text(record.name),
            origin: record.origin,
            started: record.time,
            ended: None,
            fate: None,
            out_of_memory: false,
            container: None,
            threads: Vec::new(),
            cells: BTreeMap::new(),
            cross_thread: BTreeMap::new(),
            live_bytes: 0,
            history: Vec::new(),
            heap_cut: None,
            profile: BTreeMap::new(),
            fields: BTreeMap::new(),
            memory: Vec::new(),
            mean,
            samples: 0,
            probed: BTreeSet::new(),
            caveats: Vec::new(),
            overhead: 0,
            used: 0,
            peaks: 0,
        }
    }

    pub fn label(&self) -> String {
        format!("{} ({})", self.name, self.pid)
    }

    /// Its container's name, or else the beginning of its id.
    pub fn container_label(&self) -> Option<String> {
        self.container.as_ref().map(|it| match it.name.is_empty() {
            true => it.id.chars().take(SHORT_ID).collect(),
            false => it.name.clone(),
        })
    }

    /// It runs, and its heap can be seen and is still traced.
    pub fn is_current(&self) -> bool {
        let hidden =
            self.probed.is_empty() || self.caveats.iter().any(|it| it.limit == Limit::GoHeap);
        self.ended.is_none() && self.heap_cut.is_none() && !hidden
    }

    pub fn is_sampled(&self) -> bool {
        self.mean > 0.0
    }

    /// The allocators that served at least one block.
    pub fn allocators(&self) -> impl Iterator<Item = Allocator> {
        self.probed.iter().copied().filter(|allocator| self.used & allocator.bit() != 0)
    }

    /// What a cell had live when the whole heap was largest.
    pub fn at_peak(&self, cell: &Cell) -> Amount {
        if cell.peak == self.peaks { cell.at_peak } else { cell.live() }
    }

    pub(super) fn footprint(&self) -> usize {
        // A tree's nodes and a vector's room are about half used.
        2 * (size_of::<Self>()
            + self.cells.len() * size_of::<Cell>()
            + (self.cross_thread.len() + self.profile.len()) * size_of::<Amount>()
            + size_of_val(&self.history[..])
            + size_of_val(&self.memory[..]))
    }

    pub(super) fn place_in(&mut self, container: recording::Container) {
        let [id, runtime, name] =
            [&container.id, &container.runtime, &container.name].map(inert::text);
        self.container = Some(recording::Container { id, runtime, name, ..container });
    }

    pub(super) fn carry(&mut self, carried: recording::Carried) {
        self.samples = self.samples.saturating_add(carried.samples);
        for it in carried.cells {
            let cell = self.cells.entry((it.thread, it.stack)).or_default();
            cell.allocated += it.allocated;
            cell.freed += it.freed;
            cell.temporary += it.temporary;
            cell.cross_thread += it.cross_thread;
            cell.handed_off += it.handed_off;
            (cell.peak, cell.at_peak) = (self.peaks, cell.at_peak + it.at_peak);
            self.live_bytes = self.live_bytes.saturating_add((it.allocated - it.freed).bytes);
        }
        for (from, to, amount) in carried.pairs {
            *self.cross_thread.entry((from, to)).or_default() += amount;
        }
        self.history.extend(carried.steps);
    }

    pub(super) fn add_caveat(&mut self, mut caveat: Caveat) {
        if let Limit::NotProbed(reason) = &mut caveat.limit {
            *reason = inert::text(&reason);
        }
        if self.caveats.iter().all(|known| known.limit != caveat.limit) {
            self.caveats.push(caveat);
        }
    }

    pub(super) fn add_samples(&mut self, samples: recording::Samples) {
        for weight in samples.weights {
            let sum =
                self.profile.entry((samples.source, weight.thread, weight.stack)).or_default();
            *sum = sum.saturating_add(weight.value);
        }
    }

    pub(super) fn add_fields(&mut self, fields: recording::Fields) {
        let values = self.fields.entry((fields.source, inert::text(fields.field))).or_default();
        for new in fields.values {
            let hits = values.entry(new.value.map(inert::text)).or_default();
            *hits = hits.saturating_add(new.hits);
        }
    }

    pub(super) fn apply(&mut self, tick: Tick) {
        self.samples = self.samples.saturating_add(tick.samples);
        for change in tick.changes {
            let owner = (change.thread, change.stack);
            let cell = self.cells.entry(owner).or_default();
            let before = cell.live();
            if cell.peak != self.peaks {
                (cell.peak, cell.at_peak) = (self.peaks, before);
            }
            cell.allocated = cell.allocated + change.allocated - change.withdrawn;
            cell.freed += change.freed;
            cell.temporary += change.temporary;
            let bytes = cell.live().bytes.wrapping_sub(before.bytes) as i64;
            self.live_bytes = self.live_bytes.saturating_add_signed(bytes);
            self.history.extend((bytes != 0).then_some(Step { time: tick.time, owner, bytes }));
        }
        for transfer in tick.transfers {
            *self.cross_thread.entry((transfer.thread, transfer.to)).or_default() +=
                transfer.amount;
            let cell = self.cells.entry((transfer.thread, transfer.stack)).or_default();
            cell.cross_thread += transfer.amount;
            if transfer.handed_off {
                cell.handed_off += transfer.amount;
            }
        }
        let Some(peak) = tick.peak else { return };
        self.peaks += 1;
        for since in peak.since {
            if let Some(cell) = self.cells.get_mut(&(since.thread, since.stack)) {
                (cell.peak, cell.at_peak) = (self.peaks, cell.live() + since.removed - since.added);
            }
        }
    }
}
