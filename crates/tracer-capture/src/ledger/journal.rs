//! Sums one tick's changes to a heap, and follows its peak.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Change, Peak, SincePeak, Tick, Transfer},
};

/// The thread and the stack that allocated a block.
pub type Owner = (ThreadId, StackId);

#[derive(Default)]
struct Entry {
    allocated: Amount,
    freed: Amount,
    temporary: Amount,
    withdrawn: Amount,
    /// Which peak `added` and `removed` count from. A new peak thus costs nothing per entry.
    peak: u64,
    added: Amount,
    removed: Amount,
}

#[derive(Default)]
pub struct Journal {
    pub samples: u64,
    entries: FxHashMap<Owner, Entry>,
    transfers: FxHashMap<(Owner, ThreadId, bool), Amount>,
    live: u64,
    highest: u64,
    peaks: u64,
    /// Set if the latest peak lies in this tick.
    peak_time: Option<Nanos>,
}

impl Journal {
    fn entry(&mut self, owner: Owner) -> &mut Entry {
        let entry = self.entries.entry(owner).or_default();
        if entry.peak != self.peaks {
            (entry.peak, entry.added, entry.removed) =
                (self.peaks, Amount::default(), Amount::default());
        }
        entry
    }

    fn remove(&mut self, owner: Owner, amount: Amount) -> &mut Entry {
        self.live = self.live.saturating_sub(amount.bytes);
        let entry = self.entry(owner);
        entry.removed += amount;
        entry
    }

    pub fn allocated(&mut self, time: Nanos, owner: Owner, amount: Amount) {
        let entry = self.entry(owner);
        entry.allocated += amount;
        entry.added += amount;
        self.live = self.live.saturating_add(amount.bytes);
        if self.live > self.highest {
            (self.highest, self.peak_time) = (self.live, Some(time));
            self.peaks += 1;
        }
    }

    pub fn freed(&mut self, owner: Owner, amount: Amount, temporary: bool) {
        let entry = self.remove(owner, amount);
        entry.freed += amount;
        if temporary {
            entry.temporary += amount;
        }
    }

    pub fn withdrawn(&mut self, owner: Owner, amount: Amount) {
        self.remove(owner, amount).withdrawn += amount;
    }

    pub fn transferred(&mut self, owner: Owner, to: ThreadId, handed_off: bool, amount: Amount) {
        *self.transfers.entry((owner, to, handed_off)).or_default() += amount;
    }

    /// Ends the tick, which gives no record if nothing happened. Sorted entries compress better.
    pub fn close(&mut self, process: ProcessId, time: Nanos) -> Option<Tick> {
        if self.entries.is_empty() {
            return None;
        }
        let mut entries: Vec<_> = std::mem::take(&mut self.entries).into_iter().collect();
        entries.sort_unstable_by_key(|entry| entry.0);
        let mut transfers: Vec<_> = self.transfers.drain().collect();
        transfers.sort_unstable_by_key(|transfer| transfer.0);

        let since =
            entries.iter().filter(|(_, it)| it.peak == self.peaks && it.added != it.removed);
        let since = since.map(|&((thread, stack), Entry { added, removed, .. })| SincePeak {
            thread,
            stack,
            added,
            removed,
        });
        let peak = self.peak_time.take().map(|time| Peak { time, since: since.collect() });
        let changes = entries.into_iter().map(|((thread, stack), entry)| {
            let Entry { allocated, freed, temporary, withdrawn, .. } = entry;
            Change { thread, stack, allocated, freed, temporary, withdrawn }
        });
        let transfers = transfers.into_iter().map(|(((thread, stack), to, handed_off), amount)| {
            Transfer { thread, stack, to, handed_off, amount }
        });
        let samples = std::mem::take(&mut self.samples);
        Some(Tick {
            process,
            time,
            samples,
            changes: changes.collect(),
            transfers: transfers.collect(),
            peak,
        })
    }
}
