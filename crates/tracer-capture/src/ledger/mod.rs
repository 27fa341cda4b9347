//! Matches frees to blocks and threads, and sums the outcome by tick. Addresses end here.

mod ages;
mod budget;
mod heap;
mod journal;
mod layers;
mod pools;
mod profile;
mod spaces;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_common::sampler::Random;
use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Losses, Mean, Record, Sampling},
};

use self::{budget::Budget, heap::Heap, pools::Pools};
pub use self::{
    budget::{FIRST_CREDIT, Renewal},
    profile::Profile,
    spaces::Spaces,
};
use crate::event::{HeapEvent, PoolEvent, Sample};

/// What the ledger asks of the source of events.
#[derive(Debug, PartialEq)]
pub enum Request {
    /// Draw the process's gaps with this mean from now on.
    SetMean(ProcessId, f64),
    /// Change how many samples its gate may take before it raises the mean by itself.
    Credit(ProcessId, Renewal),
    /// Stop watching these blocks, and answer with [`HeapEvent::Forget`] for each that was watched.
    Forget(ProcessId, Vec<u64>),
}

/// The probability that a block is sampled.
fn chance(size: f64, mean: f64) -> f64 {
    if mean > 0.0 { -(-size.max(1.0) / mean).exp_m1() } else { 1.0 }
}

/// Uniform in [0, 1).
fn uniform(random: &mut Random) -> f64 {
    (random.draw() >> 11) as f64 / (1u64 << 53) as f64
}

struct Account {
    heap: Heap,
    pools: Pools,
    /// Present under `--sample auto`.
    budget: Option<Budget>,
    frozen: bool,
}

impl Account {
    fn tick(&mut self, process: ProcessId, time: Nanos, records: &mut Vec<Record>) {
        records.extend(self.heap.tick(process, time).map(Record::from));
        self.pools.tick(process, time, records);
    }
}

pub struct Ledger {
    sampling: Sampling,
    /// How many blocks may be live before they are thinned.
    capacity: usize,
    accounts: FxHashMap<ProcessId, Account>,
    /// Counts allocations down to the next one that could fill the tracked set.
    room: usize,
    random: Random,
    losses: Losses,
    records: Vec<Record>,
    requests: Vec<Request>,
}

impl Ledger {
    /// `tracked` is the most blocks that the source can watch while it samples.
    pub fn new(sampling: Sampling, tracked: usize, seed: u64) -> Self {
        // The rest is for the samples that arrive while a thinning is carried out.
        let capacity =
            if sampling == Sampling::All { usize::MAX } else { (tracked / 4 * 3).max(2) };
        Self {
            sampling,
            capacity,
            accounts: FxHashMap::default(),
            room: capacity,
            random: Random::new(seed),
            losses: Losses::default(),
            records: Vec::new(),
            requests: Vec::new(),
        }
    }

    pub fn open(&mut self, process: ProcessId, time: Nanos) {
        let budget = (self.sampling == Sampling::Auto).then(|| Budget::new(time));
        self.accounts.insert(
            process,
            Account { heap: Heap::default(), pools: Pools::default(), budget, frozen: false },
        );
    }

    /// Ends a process's heap figures, but for the frees from before now that have yet to be told.
    pub fn freeze(&mut self, process: ProcessId) {
        self.accounts.entry(process).and_modify(|account| account.frozen = true);
    }

    /// Ends a process's heap figures for good.
    pub fn close(&mut self, process: ProcessId, time: Nanos) {
        let Some(mut account) = self.accounts.remove(&process) else { return };
        account.heap.commit_all();
        account.tick(process, time, &mut self.records);
        self.records
            .extend((account.heap.len() > 0).then(|| account.heap.ages(process, time).into()));
        self.forget(process, account.heap.addresses());
        if self.sampling == Sampling::Auto {
            self.requests.push(Request::SetMean(process, 0.0));
        }
    }

    pub fn close_all(&mut self, time: Nanos) {
        let mut open: Vec<_> = self.accounts.keys().copied().collect();
        open.sort();
        open.into_iter().for_each(|process| self.close(process, time));
    }

    pub fn alloc(&mut self, process: ProcessId, time: Nanos, sample: Sample, stack: StackId) {
        let Some(account) = self.accounts.get_mut(&process).filter(|it| !it.frozen) else { return };
        let weight = 1.0 / chance(sample.size as f64, sample.mean);
        let dither = self.random.draw() as u32;
        self.losses.unseen_frees +=
            u64::from(account.heap.alloc(time, sample, stack, weight, dither));
        sample.refills.into_iter().for_each(|pool| account.pools.refill(time, pool, sample, stack));
        if let Some(budget) = account.budget.as_mut().filter(|_| sample.refills.is_none()) {
            let raised =
                budget.is_surprised_by(sample).then_some(Mean { process, bytes: sample.mean });
            self.records.extend(raised.map(Record::from));
            let news = (budget.spend(time, sample, weight), budget.renew_credit(time, false));
            self.steer(process, news);
        }
        self.room -= 1;
        if self.room == 0 {
            self.make_room(time);
        }
    }

    pub fn apply(&mut self, process: ProcessId, time: Nanos, event: HeapEvent) {
        let Some(Account { heap, pools, frozen, .. }) = self.accounts.get_mut(&process) else {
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
            HeapEvent::Free(..) | HeapEvent::Release(..) if *frozen => {}
            HeapEvent::Free(by, address) => heap.free(by, address),
            HeapEvent::Release(by, address) => heap.release(by, address),
            HeapEvent::Commit(thread) => heap.commit(thread),
            HeapEvent::Restore(thread, address) => heap.restore(thread, address),
            HeapEvent::LateFree(address) => drop(heap.free_unseen(address, time)),
            // Thinned blocks are gone already, so this one took the address of one in the meantime.
            HeapEvent::Forget(address) => {
                self.losses.untracked_blocks += u64::from(heap.withdraw(address))
            }
        }
    }

    pub fn in_pool(&mut self, process: ProcessId, time: Nanos, event: PoolEvent, stack: StackId) {
        if let Some(account) = self.accounts.get_mut(&process).filter(|it| !it.frozen) {
            account.pools.apply(time, event, stack);
        }
    }

    /// A pool may have its blocks in memory that it mapped itself.
    pub fn unmapped(&mut self, process: ProcessId, range: Range<u64>, time: Nanos) {
        if let Some(account) = self.accounts.get_mut(&process).filter(|it| !it.frozen) {
            account.pools.give_back(range, time);
        }
    }

    pub fn thread_exit(&mut self, process: ProcessId, thread: ThreadId, time: Nanos) {
        let Some(account) = self.accounts.get_mut(&process) else { return };
        account.heap.thread_exit(thread);
        account.pools.thread_exit(thread);
        // What the pools hold at each exit is what shows whether blocks are stranded.
        if !account.pools.is_empty() {
            account.tick(process, time, &mut self.records);
        }
    }

    pub fn tell_ages(&mut self, time: Nanos) {
        let holding = self.accounts.iter().filter(|it| it.1.heap.len() > 0);
        self.records.extend(holding.map(|(&process, it)| it.heap.ages(process, time).into()));
    }

    /// Counts the blocks allocated up to `time` as freed: their frees may have been lost, and a lost
    /// free must not show as a leak.
    pub fn write_off(&mut self, only: Option<ProcessId>, time: Nanos) {
        for (&process, account) in &mut self.accounts {
            if only.is_none_or(|only| only == process) {
                self.losses.written_off +=
                    account.heap.write_off(time) + account.pools.give_back(0..u64::MAX, time);
            }
        }
    }

    /// Closes the tick of every process.
    pub fn tick(&mut self, time: Nanos) {
        for (&process, account) in &mut self.accounts {
            account.tick(process, time, &mut self.records);
        }
    }

    /// Closes the tick of one.
    pub fn tick_of(&mut self, process: ProcessId, time: Nanos) {
        if let Some(account) = self.accounts.get_mut(&process) {
            account.tick(process, time, &mut self.records);
        }
    }

    /// Lets each sampling mean follow its program.
    pub fn review(&mut self, time: Nanos) {
        let news = self.accounts.iter_mut().filter_map(|(&process, account)| {
            let budget = account.budget.as_mut()?;
            let mean = budget.review(time, account.heap.len());
            Some((process, (mean, budget.renew_credit(time, true))))
        });
        for (process, news) in news.collect::<Vec<_>>() {
            self.steer(process, news);
        }
    }

    /// Lets `visit` change the stack of each live block. The tick must have been closed.
    pub fn each_owner(&mut self, visit: &mut dyn FnMut(&mut (ThreadId, StackId))) {
        for account in self.accounts.values_mut() {
            account.heap.each_owner(visit);
            account.pools.each_owner(visit);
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

    fn steer(&mut self, process: ProcessId, (mean, credit): (Option<f64>, Option<Renewal>)) {
        if let Some(bytes) = mean {
            self.records.push(Mean { process, bytes }.into());
            self.requests.push(Request::SetMean(process, bytes));
        }
        self.requests.extend(credit.map(|renewal| Request::Credit(process, renewal)));
    }

    fn forget(&mut self, process: ProcessId, addresses: Vec<u64>) {
        if self.sampling != Sampling::All && !addresses.is_empty() {
            self.requests.push(Request::Forget(process, addresses));
        }
    }

    fn live_samples(&self) -> usize {
        self.accounts.values().map(|account| account.heap.len()).sum()
    }

    /// Halves the largest heap's samples for as long as the tracked set is nearly full.
    fn make_room(&mut self, time: Nanos) {
        while self.live_samples() >= self.capacity - self.capacity / 8 {
            let largest = self.accounts.iter_mut().max_by_key(|(_, account)| account.heap.len());
            let Some((&process, account)) = largest else { break };
            let (bytes, dropped) = account.heap.thin(time, &mut self.random);
            account.budget.iter_mut().for_each(|it| it.note_thinning(bytes, account.heap.len()));
            self.records.push(Mean { process, bytes }.into());
            self.forget(process, dropped);
        }
        self.room = self.capacity - self.live_samples();
    }
}
