//! Estimates what tracing costs each process, and says when that is too much.

use rustc_hash::FxHashMap;
use tracer_format::ids::{Nanos, ProcessId, SECOND, ThreadId};

use crate::event::{Counts, TrapCosts};

/// How much a process may pay beyond its limit before its probes come off. A shorter burst is
/// traced whole.
const MAX_EXCESS: Nanos = SECOND * 15 / 1000;

/// A process's total cost at one moment.
#[derive(Clone, Copy, Default)]
struct Reading {
    time: Nanos,
    cost: Nanos,
}

#[derive(Default)]
struct RunningThread {
    cost: Nanos,
    /// The counters that were last passed to [`OverheadMeter::count`].
    recorded: Counts,
    /// Its total wait for a CPU, when that was last reported.
    run_delay: Option<Nanos>,
    /// The part of that wait that was reported since the moment `delayed_since`.
    delayed: Nanos,
    delayed_since: Nanos,
}

#[derive(Default)]
struct Account {
    threads: FxHashMap<ThreadId, RunningThread>,
    cost: Nanos,
    /// The latest moment at which the process had paid no more than its limit allows. It is `None`
    /// from the time that the process is found too costly until its probes are back.
    within_limit: Option<Reading>,
    /// The longest that one thread has waited for a CPU since then.
    delayed: Nanos,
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
        self.accounts.insert(process, Account::default());
        self.watch(process, time);
    }

    /// Counts the cost from this time on against the limit.
    pub fn watch(&mut self, process: ProcessId, time: Nanos) {
        if let Some(account) = self.accounts.get_mut(&process) {
            (account.within_limit, account.delayed) =
                (Some(Reading { time, cost: account.cost }), 0);
        }
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.accounts.remove(&process);
    }

    /// Raises the cost of a thread to what its counters show. Counters that are read from the kernel
    /// overtake those that come as events, so these may be old.
    pub fn charge(&mut self, process: ProcessId, thread: ThreadId, counts: Counts) {
        let Some(account) = self.accounts.get_mut(&process) else { return };
        let TrapCosts { emulated, stepped, returned } = self.costs;
        let traps = [counts.emulated_traps, counts.stepped_traps, counts.return_traps];
        let cost = traps
            .into_iter()
            .zip([emulated, stepped, returned])
            .fold(counts.copying, |sum, (traps, cost)| {
                sum.saturating_add(traps.saturating_mul(cost))
            });
        let thread = account.threads.entry(thread).or_default();
        account.cost = account.cost.saturating_add(cost.saturating_sub(thread.cost));
        thread.cost = thread.cost.max(cost);
    }

    /// Like [`Self::charge`], for counters that are to be recorded. Returns the process's cost so
    /// far, if they have changed.
    pub fn count(
        &mut self,
        process: ProcessId,
        thread: ThreadId,
        counts: Counts,
        ended: bool,
    ) -> Option<Nanos> {
        self.charge(process, thread, counts);
        let account = self.accounts.get_mut(&process)?;
        let before = std::mem::replace(&mut account.threads.get_mut(&thread)?.recorded, counts);
        if ended {
            account.threads.remove(&thread);
        }
        (counts != before).then_some(account.cost)
    }

    /// On a busy machine a process gets only part of a core, and probes could take all of that part
    /// without reaching the limit. So the time for which a thread waits for a CPU does not count.
    pub fn note_delay(&mut self, process: ProcessId, thread: ThreadId, run_delay: Nanos) {
        let Some(account) = self.accounts.get_mut(&process) else { return };
        let thread = account.threads.entry(thread).or_default();
        let new =
            run_delay.saturating_sub(thread.run_delay.replace(run_delay).unwrap_or(run_delay));
        let Some(since) = account.within_limit else { return };
        if std::mem::replace(&mut thread.delayed_since, since.time) != since.time {
            thread.delayed = 0;
        }
        thread.delayed = thread.delayed.saturating_add(new);
        account.delayed = account.delayed.max(thread.delayed);
    }

    /// If the process has become too costly, returns its share of a core since it went over the
    /// limit. That happens only once, until [`Self::watch`] is called.
    pub fn review(&mut self, process: ProcessId, time: Nanos) -> Option<f64> {
        let (limit, account) = (self.limit?, self.accounts.get_mut(&process)?);
        let since = account.within_limit?;
        let cost = account.cost - since.cost;
        let span = time.saturating_sub(since.time).saturating_sub(account.delayed).max(1);
        let excess = cost.saturating_sub((span as f64 * limit) as Nanos);
        if excess == 0 {
            (account.within_limit, account.delayed) =
                (Some(Reading { time, cost: account.cost }), 0);
        }
        account.within_limit.take_if(|_| excess > MAX_EXCESS).map(|_| cost as f64 / span as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Nanos = SECOND / 1000;

    /// The milliseconds at which a process is found too costly under a limit of 25%. Each stretch
    /// gives a number of milliseconds, and the percentage of a core that they cost.
    fn too_costly_at(stretches: &[(usize, u64)]) -> Vec<u64> {
        let costs = TrapCosts { emulated: MILLI / 100, ..TrapCosts::default() };
        let (mut meter, process) = (OverheadMeter::new(costs, Some(0.25)), ProcessId(1));
        meter.open(process, 0);
        let mut counts = Counts::default();
        let percents = stretches.iter().flat_map(|&(millis, percent)| vec![percent; millis]);
        let found = (1..).zip(percents).filter_map(|(milli, percent)| {
            let overtaken = counts;
            counts.emulated_traps += percent;
            meter.count(process, ThreadId(2), counts, false);
            meter.charge(process, ThreadId(2), overtaken);
            meter.review(process, milli * MILLI).map(|_| milli)
        });
        found.collect()
    }

    #[test]
    fn guard_acts_once_within_milliseconds_however_calm_the_process_was_before() {
        assert_eq!(too_costly_at(&[(1000, 100)]), [21]);
        assert_eq!(too_costly_at(&[(5000, 0), (1000, 100)]), [5021]);
    }

    #[test]
    fn process_that_gets_a_tenth_of_a_core_and_spends_it_on_probes_is_too_costly() {
        let costs = TrapCosts { emulated: MILLI, ..TrapCosts::default() };
        let (mut meter, process) = (OverheadMeter::new(costs, Some(0.25)), ProcessId(1));
        meter.open(process, 0);
        let found = (1..100).find_map(|slice| {
            meter.charge(
                process,
                ThreadId(2),
                Counts { emulated_traps: slice, ..Counts::default() },
            );
            meter.note_delay(process, ThreadId(2), slice * 9 * MILLI);
            meter.review(process, slice * 10 * MILLI).map(|share| (slice, share))
        });
        assert_eq!(found, Some((22, 1.0)));
    }

    #[test]
    fn short_bursts_and_a_cost_at_the_limit_are_let_through() {
        assert_eq!(too_costly_at(&[(20, 100), (60, 0), (20, 100), (60, 0), (5000, 25)]), [0; 0]);
    }
}
