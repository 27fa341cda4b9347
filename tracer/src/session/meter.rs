//! Estimates what the probes cost each process, and says when that is too much.

use rustc_hash::FxHashMap;
use tracer_capture::event::{Counts, TrapCosts};
use tracer_format::ids::{Nanos, ProcessId, SECOND, ThreadId};

/// How long a process must be over the limit. A shorter burst is what a trace is there to catch.
const PATIENCE: Nanos = 3 * SECOND;

#[derive(Default)]
struct Account {
    /// The latest counters of each thread that runs.
    threads: FxHashMap<ThreadId, Counts>,
    cost: Nanos,
    /// The time and the cost at the last reading, and at the last one that was within the limit.
    last: (Nanos, Nanos),
    calm: (Nanos, Nanos),
    relieved: bool,
}

pub struct Meter {
    costs: TrapCosts,
    limit: Option<f64>,
    accounts: FxHashMap<ProcessId, Account>,
}

impl Meter {
    pub fn new(costs: TrapCosts, limit: Option<f64>) -> Self {
        Self { costs, limit, accounts: FxHashMap::default() }
    }

    pub fn open(&mut self, process: ProcessId, time: Nanos) {
        self.accounts
            .insert(process, Account { last: (time, 0), calm: (time, 0), ..Account::default() });
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.accounts.remove(&process);
    }

    /// Takes a thread's counters. Returns its process's cost so far if they were news.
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

    /// To be called when all threads have been counted. Returns the processes that have now been
    /// over the limit for too long, each with its share of a core in that time.
    pub fn review(&mut self, time: Nanos) -> Vec<(ProcessId, f64)> {
        let Some(limit) = self.limit else { return Vec::new() };
        let over = self.accounts.iter_mut().filter(|it| !it.1.relieved).filter_map(
            |(&process, account)| {
                let now = (time, account.cost);
                let share = |since: (Nanos, Nanos)| {
                    (now.1 - since.1) as f64 / time.saturating_sub(since.0).max(1) as f64
                };
                if share(std::mem::replace(&mut account.last, now)) <= limit {
                    account.calm = now;
                }
                account.relieved = time.saturating_sub(account.calm.0) >= PATIENCE;
                account.relieved.then(|| (process, share(account.calm)))
            },
        );
        over.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a process is relieved, given its share of a core in each second.
    fn relieved_at(percents: &[u64]) -> Option<u64> {
        let mut meter =
            Meter::new(TrapCosts { emulated: SECOND / 100, ..TrapCosts::default() }, Some(0.25));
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
        assert_eq!(relieved_at(&[90, 90, 10, 90, 90, 25, 25, 25]), None);
        assert_eq!(relieved_at(&[10, 30, 30, 30, 30]), Some(4));
    }
}
