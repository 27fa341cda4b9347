//! One layer of one process: what each thread allocated from each stack, and the history of the
//! live bytes.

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
    /// What of the live blocks the recording shows to be freed after `--until`.
    pub(super) freed_later: Amount,
    /// What was live at peak number `peak`. If the layer has peaked since, the site has not changed
    /// since that peak, so its live amount applies.
    at_peak: Amount,
    peak: u64,
}

impl SiteTotals {
    pub fn live(&self) -> Amount {
        self.allocated - self.freed
    }

    /// For a thread that has exited: what no other thread has freed by the end of the recording.
    pub fn left_behind(&self) -> Amount {
        self.live() - self.freed_later
    }
}

/// Blocks that another thread freed in one tick.
#[derive(Clone, Copy)]
pub struct CrossThreadFree {
    pub time: Nanos,
    /// Frees that come from a summary have no stack, and their time is zero.
    pub owner: Owner,
    pub to: ThreadId,
    pub amount: Amount,
}

/// An allocation site: the thread and the stack that allocated.
pub type Owner = (ThreadId, StackId);

#[derive(Clone, Default)]
pub struct LayerTotals {
    pub sites: BTreeMap<(ThreadId, StackId), SiteTotals>,
    /// By allocating and freeing thread.
    pub cross_thread: BTreeMap<(ThreadId, ThreadId), Amount>,
    pub cross_thread_frees: Vec<CrossThreadFree>,
    pub live_bytes: u64,
    /// Sorted by time.
    pub history: Vec<Step>,
    pub samples: u64,
    peaks: u64,
    /// The live bytes at the last of those peaks.
    peak_bytes: Option<u64>,
}

impl LayerTotals {
    /// Whether no bytes were ever allocated in this layer.
    pub fn is_untouched(&self) -> bool {
        self.sites.values().all(|site| site.allocated.bytes == 0)
    }

    /// What a site had live when the whole layer was largest.
    pub fn at_peak(&self, site: &SiteTotals) -> Amount {
        // A sampled peak is chosen by its lower bound, so the last estimate can lie above it.
        let is_surpassed = self.peak_bytes.is_some_and(|bytes| bytes < self.live_bytes);
        if site.peak == self.peaks && !is_surpassed { site.at_peak } else { site.live() }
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
        self.levels().take_while(|&(at, _)| at <= time).last().map_or(0, |(_, bytes)| bytes)
    }

    pub(super) fn footprint(&self) -> usize {
        let sites = self.sites.len() * size_of::<SiteTotals>()
            + self.cross_thread.len() * size_of::<Amount>();
        size_of::<Self>()
            + sites
            + size_of_val(&self.history[..])
            + size_of_val(&self.cross_thread_frees[..])
    }

    fn add_cross_thread_free(&mut self, free: CrossThreadFree) {
        let (from, _) = free.owner;
        *self.cross_thread.entry((from, free.to)).or_default() += free.amount;
        self.cross_thread_frees.push(free);
    }

    /// The time and the live bytes of the first tick that ended with the most live bytes.
    pub fn highest(&self) -> Option<(Nanos, u64)> {
        let ticks = self.history.chunk_by(|one, other| one.time == other.time);
        let levels = ticks.scan(0u64, |live, steps| {
            *live = steps.iter().fold(*live, |sum, it| sum.saturating_add_signed(it.bytes));
            Some((steps[0].time, *live))
        });
        levels.min_by_key(|&(_, bytes)| std::cmp::Reverse(bytes))
    }

    /// The part of the layer whose owners are `kept`, with each thread replaced by its `group`.
    pub(super) fn filtered(
        &self,
        kept: &mut dyn FnMut(Owner) -> bool,
        group: &dyn Fn(ThreadId) -> ThreadId,
    ) -> Self {
        let mut part = Self { samples: self.samples, ..Self::default() };
        let mut regroup =
            |(thread, stack): Owner| kept((thread, stack)).then(|| (group(thread), stack));
        for (owner, site) in
            self.sites.iter().filter_map(|(&owner, site)| Some((regroup(owner)?, site)))
        {
            let sum = part.sites.entry(owner).or_default();
            sum.allocated += site.allocated;
            sum.freed += site.freed;
            sum.temporary += site.temporary;
            sum.cross_thread += site.cross_thread;
            sum.handed_off += site.handed_off;
            sum.freed_later += site.freed_later.at_most(site.live());
            sum.at_peak += self.at_peak(site);
            part.live_bytes = part.live_bytes.saturating_add(site.live().bytes);
        }
        part.history.extend(
            self.history.iter().filter_map(|it| Some(Step { owner: regroup(it.owner)?, ..*it })),
        );
        for (owner, free) in
            self.cross_thread_frees.iter().filter_map(|it| Some((regroup(it.owner)?, it)))
        {
            part.add_cross_thread_free(CrossThreadFree { owner, to: group(free.to), ..*free });
        }
        part
    }

    pub(super) fn add_summary(&mut self, summary: recording::LayerSummary) {
        self.samples = self.samples.saturating_add(summary.samples);
        for it in summary.sites {
            let site = self.sites.entry((it.thread, it.stack)).or_default();
            site.allocated += it.allocated;
            site.freed += it.freed;
            site.temporary += it.temporary;
            site.cross_thread += it.cross_thread;
            site.handed_off += it.handed_off;
            (site.peak, site.at_peak) = (self.peaks, site.at_peak + it.at_peak);
            self.live_bytes = self.live_bytes.saturating_add((it.allocated - it.freed).bytes);
        }
        for recording::ThreadPair { from, to, amount } in summary.pairs {
            self.add_cross_thread_free(CrossThreadFree {
                time: 0,
                owner: (from, StackId::LOST),
                to,
                amount,
            });
        }
        self.history.extend(summary.steps);
    }

    pub(super) fn apply(&mut self, tick: Tick) {
        self.samples = self.samples.saturating_add(tick.samples);
        for change in tick.changes {
            let owner = (change.thread, change.stack);
            let site = self.sites.entry(owner).or_default();
            let before = site.live();
            if site.peak != self.peaks {
                (site.peak, site.at_peak) = (self.peaks, before);
            }
            site.allocated = site.allocated + change.allocated - change.withdrawn;
            site.freed += change.freed;
            site.temporary += change.temporary;
            let bytes = site.live().bytes.wrapping_sub(before.bytes) as i64;
            self.live_bytes = self.live_bytes.saturating_add_signed(bytes);
            self.history.extend((bytes != 0).then_some(Step { time: tick.time, owner, bytes }));
        }
        for transfer in tick.transfers {
            let owner = (transfer.thread, transfer.stack);
            self.add_cross_thread_free(CrossThreadFree {
                time: tick.time,
                owner,
                to: transfer.to,
                amount: transfer.amount,
            });
            let site = self.sites.entry(owner).or_default();
            site.cross_thread += transfer.amount;
            if transfer.handed_off {
                site.handed_off += transfer.amount;
            }
        }
        let Some(peak) = tick.peak else { return };
        self.peaks += 1;
        let mut bytes = i128::from(self.live_bytes);
        for since in peak.since {
            bytes += i128::from(since.removed.bytes) - i128::from(since.added.bytes);
            if let Some(site) = self.sites.get_mut(&(since.thread, since.stack)) {
                (site.peak, site.at_peak) = (self.peaks, site.live() + since.removed - since.added);
            }
        }
        self.peak_bytes = bytes.try_into().ok();
    }
}
