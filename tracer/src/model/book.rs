//! One layer of one process: what each thread allocated from each stack, and its course over time.

use std::collections::BTreeMap;

use crate::{
    amount::Amount,
    ids::{Nanos, StackId, ThreadId},
    recording::{self, Step, Tick},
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

#[derive(Default)]
pub struct Book {
    pub cells: BTreeMap<(ThreadId, StackId), Cell>,
    /// By allocating and freeing thread.
    pub cross_thread: BTreeMap<(ThreadId, ThreadId), Amount>,
    pub live_bytes: u64,
    /// In the order of their times.
    pub history: Vec<Step>,
    pub samples: u64,
    peaks: u64,
}

impl Book {
    /// No byte was ever in it.
    pub fn is_untouched(&self) -> bool {
        self.cells.values().all(|cell| cell.allocated.bytes == 0)
    }

    /// What a cell had live when the whole layer was largest.
    pub fn at_peak(&self, cell: &Cell) -> Amount {
        if cell.peak == self.peaks { cell.at_peak } else { cell.live() }
    }

    /// The bytes that were live at the end of each tick in which they changed.
    pub fn levels(&self) -> impl Iterator<Item = (Nanos, u64)> {
        self.history.chunk_by(|one, other| one.time == other.time).scan(0u64, |live, tick| {
            *live = live.saturating_add_signed(
                tick.iter().fold(0i64, |sum, step| sum.saturating_add(step.bytes)),
            );
            Some((tick[0].time, *live))
        })
    }

    pub fn live_at(&self, time: Nanos) -> u64 {
        self.levels().take_while(|level| level.0 <= time).last().map_or(0, |level| level.1)
    }

    pub(super) fn footprint(&self) -> usize {
        let cells =
            self.cells.len() * size_of::<Cell>() + self.cross_thread.len() * size_of::<Amount>();
        size_of::<Self>() + cells + size_of_val(&self.history[..])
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
