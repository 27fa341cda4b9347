//! Accumulates the changes to a heap or another layer during one tick, and tracks the peak.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Change, Layer, LayerTick, Peak, Record, SincePeak, Tick, Transfer},
};

/// The thread and the stack that allocated a block.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    pub thread: ThreadId,
    pub stack: StackId,
}

impl Owner {
    /// Lets `visit` change the ids.
    pub fn update(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        let mut ids = (self.thread, self.stack);
        visit(&mut ids);
        (self.thread, self.stack) = ids;
    }
}

/// Groups the blocks that were freed by a thread other than their owner.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct TransferKey {
    owner: Owner,
    to: ThreadId,
    /// The owner had exited before the free.
    handed_off: bool,
}

#[derive(Default)]
struct Entry {
    allocated: Amount,
    freed: Amount,
    temporary: Amount,
    withdrawn: Amount,
    /// The number of the peak since which `added` and `removed` are counted. They are reset lazily,
    /// so a new peak does not have to visit every entry.
    peak: u64,
    added: Amount,
    removed: Amount,
}

#[derive(Default)]
pub struct Deltas {
    pub samples: u64,
    entries: FxHashMap<Owner, Entry>,
    transfers: FxHashMap<TransferKey, Amount>,
    live: Amount,
    /// The peak is the moment with the most bytes that are certain. The highest estimate would mostly
    /// be the one with the largest sampling error.
    highest: u64,
    peaks: u64,
    /// The time of the latest peak, if that peak is in the current tick.
    peak_time: Option<Nanos>,
}

impl Deltas {
    #[inline]
    fn entry(&mut self, owner: Owner) -> &mut Entry {
        let entry = self.entries.entry(owner).or_default();
        if entry.peak != self.peaks {
            (entry.peak, entry.added, entry.removed) =
                (self.peaks, Amount::default(), Amount::default());
        }
        entry
    }

    #[inline]
    fn remove(&mut self, owner: Owner, amount: Amount) -> &mut Entry {
        self.live -= amount;
        let entry = self.entry(owner);
        entry.removed += amount;
        entry
    }

    #[inline]
    pub fn allocated(&mut self, time: Nanos, owner: Owner, amount: Amount) {
        let entry = self.entry(owner);
        entry.allocated += amount;
        entry.added += amount;
        self.live += amount;
        if self.live.bytes > self.highest && self.live.at_least() > self.highest {
            (self.highest, self.peak_time) = (self.live.at_least(), Some(time));
            self.peaks += 1;
        }
    }

    #[inline]
    pub fn freed(&mut self, owner: Owner, amount: Amount, temporary: bool) {
        let entry = self.remove(owner, amount);
        entry.freed += amount;
        if temporary {
            entry.temporary += amount;
        }
    }

    /// For a block that was freed by its thread's next call.
    #[inline]
    pub fn temporary(&mut self, time: Nanos, owner: Owner, amount: Amount) {
        if self.live.bytes.saturating_add(amount.bytes) > self.highest {
            self.allocated(time, owner, amount);
            return self.freed(owner, amount, true);
        }
        let entry = self.entries.entry(owner).or_default();
        entry.allocated += amount;
        entry.freed += amount;
        entry.temporary += amount;
    }

    pub fn withdrawn(&mut self, owner: Owner, amount: Amount) {
        self.remove(owner, amount).withdrawn += amount;
    }

    pub fn transferred(&mut self, owner: Owner, to: ThreadId, handed_off: bool, amount: Amount) {
        *self.transfers.entry(TransferKey { owner, to, handed_off }).or_default() += amount;
    }

    /// Ends the tick. Returns `None` if nothing changed. Entries are sorted because they then
    /// compress better.
    pub fn close(&mut self, process: ProcessId, time: Nanos) -> Option<Tick> {
        if self.entries.is_empty() {
            return None;
        }
        let mut entries: Vec<_> = self.entries.drain().collect();
        self.entries.shrink_to(entries.len());
        entries.sort_unstable_by_key(|&(owner, _)| owner);
        let mut transfers: Vec<_> = self.transfers.drain().collect();
        transfers.sort_unstable_by_key(|&(key, _)| key);

        let since = entries
            .iter()
            .filter(|(_, entry)| entry.peak == self.peaks && entry.added != entry.removed);
        let since = since.map(|&(Owner { thread, stack }, Entry { added, removed, .. })| {
            SincePeak { thread, stack, added, removed }
        });
        let peak = self.peak_time.take().map(|time| Peak { time, since: since.collect() });
        let changes = entries.into_iter().map(|(Owner { thread, stack }, entry)| {
            let Entry { allocated, freed, temporary, withdrawn, .. } = entry;
            Change { thread, stack, allocated, freed, temporary, withdrawn }
        });
        let transfers =
            transfers.into_iter().map(|(TransferKey { owner, to, handed_off }, amount)| {
                let Owner { thread, stack } = owner;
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

/// The changes to each layer of one process.
#[derive(Default)]
pub struct LayerDeltas {
    layers: BTreeMap<Layer, Deltas>,
}

impl LayerDeltas {
    pub fn of(&mut self, layer: Layer) -> &mut Deltas {
        self.layers.entry(layer).or_default()
    }

    pub fn close(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        for (&layer, deltas) in &mut self.layers {
            records
                .extend(deltas.close(process, time).map(|tick| LayerTick { layer, tick }.into()));
        }
    }
}
