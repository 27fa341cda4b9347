//! One layer of one process: what each thread allocated from each stack, and its course over time.

use std::collections::BTreeMap;

use crate::{
    amount::Amount,
    ids::{Nanos, StackId, ThreadId},
    recording::{self, Step, Tick},
};

/// The blocks that one thread allocated from one stack.
#[derive(Clone, Default)]
pub struct SiteTotals {
    pub allocated: Amount,
    pub freed: Amount,
    pub temporary: Amount,
    pub cross_thread: Amount,
    pub handed_off: Amount,
    /// What was live at peak number `peak`. At a later peak it was what is live now.
    at_peak: Amount,
    peak: u64,
}

impl SiteTotals {
    pub fn live(&self) -> Amount {
        self.allocated - self.freed
    }
}

/// Blocks that another thread freed in one tick.
#[derive(Clone, Copy)]
pub struct Crossing {
    pub time: Nanos,
    /// What a summary carries has no stack, and the time zero.
    pub owner: Owner,
    pub to: ThreadId,
    pub amount: Amount,
}

pub type Owner = (ThreadId, StackId);

#[derive(Clone, Default)]
pub struct LayerTotals {
    pub cells: BTreeMap<(ThreadId, StackId), SiteTotals>,
    /// By allocating and freeing thread.
    pub cross_thread: BTreeMap<(ThreadId, ThreadId), Amount>,
    pub crossings: Vec<Crossing>,
    pub live_bytes: u64,
    /// In the order of their times.
    pub history: Vec<Step>,
    pub samples: u64,
    peaks: u64,
}

impl LayerTotals {
    /// No byte was ever in it.
    pub fn is_untouched(&self) -> bool {
        self.cells.values().all(|cell| cell.allocated.bytes == 0)
    }

    /// What a cell had live when the whole layer was largest.
    pub fn at_peak(&self, cell: &SiteTotals) -> Amount {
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
        let cells = self.cells.len() * size_of::<SiteTotals>()
            + self.cross_thread.len() * size_of::<Amount>();
        size_of::<Self>()
            + cells
            + size_of_val(&self.history[..])
            + size_of_val(&self.crossings[..])
    }

    fn cross(&mut self, crossing: Crossing) {
        *self.cross_thread.entry((crossing.owner.0, crossing.to)).or_default() += crossing.amount;
        self.crossings.push(crossing);
    }

    /// The part whose owners are `kept`, with each thread put under the one that stands for it.
    /// The first tick that ended with the most live bytes, and those.
    pub fn highest(&self) -> Option<(Nanos, u64)> {
        let ticks = self.history.chunk_by(|one, other| one.time == other.time);
        let course = ticks.scan(0u64, |live, steps| {
            *live = steps.iter().fold(*live, |sum, it| sum.saturating_add_signed(it.bytes));
            Some((steps[0].time, *live))
        });
        course.min_by_key(|it| std::cmp::Reverse(it.1))
    }

    pub(super) fn narrowed(
        &self,
        kept: &mut dyn FnMut(Owner) -> bool,
        group: &dyn Fn(ThreadId) -> ThreadId,
    ) -> Self {
        let mut part = Self { samples: self.samples, ..Self::default() };
        let mut place = |owner: Owner| kept(owner).then(|| (group(owner.0), owner.1));
        for (owner, cell) in self.cells.iter().filter_map(|it| Some((place(*it.0)?, it.1))) {
            let sum = part.cells.entry(owner).or_default();
            sum.allocated += cell.allocated;
            sum.freed += cell.freed;
            sum.temporary += cell.temporary;
            sum.cross_thread += cell.cross_thread;
            sum.handed_off += cell.handed_off;
            sum.at_peak += self.at_peak(cell);
            part.live_bytes = part.live_bytes.saturating_add(cell.live().bytes);
        }
        part.history.extend(
            self.history.iter().filter_map(|it| Some(Step { owner: place(it.owner)?, ..*it })),
        );
        for (owner, crossing) in self.crossings.iter().filter_map(|it| Some((place(it.owner)?, it)))
        {
            part.cross(Crossing { owner, to: group(crossing.to), ..*crossing });
        }
        part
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
            self.cross(Crossing { time: 0, owner: (from, StackId::LOST), to, amount });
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
            let owner = (transfer.thread, transfer.stack);
            self.cross(Crossing {
                time: tick.time,
                owner,
                to: transfer.to,
                amount: transfer.amount,
            });
            let cell = self.cells.entry(owner).or_default();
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
