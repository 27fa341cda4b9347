//! Estimates what tracing costs each process, and says when that is too much.

use rustc_hash::FxHashMap;
use tracer_format::ids::{Nanos, ProcessId, SECOND, ThreadId};

use crate::event::{Counts, TrapCosts};

/// How long a process may be over the limit. A shorter burst is what a trace is there to catch.
const MAX_TIME_OVER_LIMIT: Nanos = 3 * SECOND;

/// A process's total cost at one moment.
#[derive(Clone, Copy, Default)]
struct Reading {
    time: Nanos,
    cost: Nanos,
}

impl Reading {
    fn share_of_core_since(self, earlier: Self) -> f64 {
        (self.cost - earlier.cost) as f64 / self.time.saturating_sub(earlier.time).max(1) as f64
    }
}

#[derive(Default)]
struct Account {
    /// The latest counters of each running thread.
    threads: FxHashMap<ThreadId, Counts>,
    cost: Nanos,
    last: Reading,
    last_within_limit: Reading,
    is_reported: bool,
}

/// A process that has been over the limit for too long, and its share of a core in that time.
pub struct TooCostly {
    pub process: ProcessId,
    pub share: f64,
}

pub struct OverheadMeter {
    costs: TrapCosts,
    limit: Option<f64>,
    accounts: FxHashMap<ProcessId, Account>,
}

impl OverheadMeter {
    pub fn new(costs: TrapCosts, limit: Option<f64>) -> Self {
        Self { costs, limit, accounts: FxHashMap::default() }
    }

    pub fn open(&mut self, process: ProcessId, time: Nanos) {
        let start = Reading { time, cost: 0 };
        let account = Account { last: start, last_within_limit: start, ..Account::default() };
        self.accounts.insert(process, account);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.accounts.remove(&process);
    }

    /// Takes a thread's counters. Returns its process's cost so far, if the counters have changed.
    pub fn count(
        &mut self,
        process: ProcessId,
        thread: ThreadId,
        counts: Counts,
        ended: bool,
    ) -> Option<Nanos> {
        let account = self.accounts.get_mut(&process)?;
        let threads = &mut account.threads;
        let before = if ended { threads.remove(&thread) } else { threads.insert(thread, counts) };
        let before = before.unwrap_or_default();
        let TrapCosts { emulated, stepped, returned } = self.costs;
        let cost = |it: Counts| {
            let traps = [it.emulated_traps, it.stepped_traps, it.return_traps];
            let costs = traps.into_iter().zip([emulated, stepped, returned]);
            costs.fold(it.copying, |sum, (traps, cost)| {
                sum.saturating_add(traps.saturating_mul(cost))
            })
        };
        account.cost = account.cost.saturating_add(cost(counts).saturating_sub(cost(before)));
        (counts != before).then_some(account.cost)
    }

    /// To be called when all threads have been counted. Each process is returned at most once.
    pub fn review(&mut self, time: Nanos) -> Vec<TooCostly> {
        let Some(limit) = self.limit else { return Vec::new() };
        let watched = self.accounts.iter_mut().filter(|(_, account)| !account.is_reported);
        let over = watched.filter_map(|(&process, account)| {
            let now = Reading { time, cost: account.cost };
            if now.share_of_core_since(std::mem::replace(&mut account.last, now)) <= limit {
                account.last_within_limit = now;
            }
            let since = account.last_within_limit;
            account.is_reported = time.saturating_sub(since.time) >= MAX_TIME_OVER_LIMIT;
            account
                .is_reported
                .then(|| TooCostly { process, share: now.share_of_core_since(since) })
        });
        over.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a process is found too costly, given its share of a core in each second.
    fn too_costly_at(percents: &[u64]) -> Option<u64> {
        let mut meter = OverheadMeter::new(
            TrapCosts { emulated: SECOND / 100, ..TrapCosts::default() },
            Some(0.25),
        );
        meter.open(ProcessId(1), 0);
        let mut counts = Counts::default();
        (1..).zip(percents).find_map(|(second, percent)| {
            counts.emulated_traps += percent;
            meter.count(ProcessId(1), ThreadId(2), counts, false);
            meter.review(second * SECOND).first().map(|_| second)
        })
    }

    #[test]
    fn guard_acts_on_three_costly_seconds_in_a_row() {
        assert_eq!(too_costly_at(&[90, 90, 10, 90, 90, 25, 25, 25]), None);
        assert_eq!(too_costly_at(&[10, 30, 30, 30, 30]), Some(4));
    }
}
