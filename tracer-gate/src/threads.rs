//! Each thread's countdown to its next sample.
//!
//! The gate has no thread-local storage, so countdowns live in a hash table keyed by thread
//! pointer. A trampoline looks only at a thread's primary slot, so a thread in any other slot
//! always takes the slow path. The gate is not told when a thread exits: a slot stays occupied
//! until another thread claims it.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::{
    gate::{Memory, SLOT_FACTOR, SLOT_MASK, SLOTS, Slot},
    sampler::{Mean, Random},
};

/// A thread's slot is one of this many consecutive slots, starting at its primary slot.
const MAX_PROBES: usize = 8;
/// A slot counts as recently claimed until this many more gaps have been drawn.
const RECENT_DRAWS: u64 = 8;
/// The gap that is used while no tracer is attached.
const IDLE_GAP: i64 = 1 << 20;
/// An allocator call uses less stack than this before it makes a nested call.
const MAX_CALL_STACK: u64 = 64 << 10;

/// When the credit is used up, the mean rises to at least twice this value.
const OVERDRAWN_MEAN: Mean = Mean::of_bytes(2048);
/// Without credit, the mean doubles after each run of this many samples.
const SAMPLES_PER_DOUBLING: u64 = 32;

/// The calling thread.
#[derive(Clone, Copy)]
pub struct Thread<'a> {
    pub memory: &'a Memory,
    pub pointer: u64,
}

impl<'a> Thread<'a> {
    /// The slot that is `step` places after the thread's primary slot.
    fn slot(self, step: usize) -> &'a Slot {
        let primary = ((self.pointer >> 16) as u32).wrapping_mul(SLOT_FACTOR) & SLOT_MASK;
        &self.memory.slots[(primary as usize / size_of::<Slot>() + step) % SLOTS]
    }

    fn own_slot(self) -> Option<&'a Slot> {
        let mut slots = (0..MAX_PROBES).map(|step| self.slot(step));
        slots.find(|slot| slot.key.load(Relaxed) & !1 == self.pointer)
    }

    /// Whether the thread has allocated since its last sampled block.
    pub fn has_allocated_since_sample(self) -> bool {
        self.own_slot()
            .is_none_or(|slot| slot.gap.load(Relaxed) != slot.gap_after_sample.load(Relaxed))
    }

    /// The thread's countdown, or `None` if the call at `sp` is nested in another allocator call.
    ///
    /// `is_traced` is called only after the slot is claimed. A tracer attaches its uprobe first and
    /// then clears all slots, so no thread is left with the idle gap.
    pub fn countdown(self, sp: u64, is_traced: fn() -> bool) -> Option<Countdown<'a>> {
        let countdown = |slot| Countdown { thread: self, slot, is_traced };
        let Some(slot) = self.own_slot() else {
            let fresh = countdown(self.claim_slot());
            fresh.draw();
            fresh.slot.gap_after_sample.store(-1, Relaxed);
            return Some(fresh);
        };
        // `longjmp` can leave a call without clearing the mark. So a call counts as nested only if
        // it is a little deeper in the stack than the marked call.
        let nested = slot.key.load(Relaxed) != self.pointer
            && slot.call_sp.load(Relaxed).wrapping_sub(sp).wrapping_sub(1) < MAX_CALL_STACK;
        (!nested).then(|| countdown(slot))
    }

    /// Claims the thread's primary slot, whose previous owner has usually exited or is idle. But if
    /// that owner has just evicted another thread, it is running, so a neighbouring slot is claimed
    /// instead.
    fn claim_slot(self) -> &'a Slot {
        let (mut slot, now) = (self.slot(0), self.memory.draws.load(Relaxed));
        if slot.key.load(Relaxed) != 0
            && now.wrapping_sub(slot.claimed_at.load(Relaxed)) < RECENT_DRAWS
        {
            let free = (1..MAX_PROBES).find(|&step| self.slot(step).key.load(Relaxed) == 0);
            slot = self
                .slot(free.unwrap_or_else(|| 1 + self.random().draw() as usize % (MAX_PROBES - 1)));
        } else {
            let evicts = slot.key.load(Relaxed) != 0;
            slot.claimed_at
                .store(if evicts { now } else { now.wrapping_sub(RECENT_DRAWS) }, Relaxed);
        }
        slot.key.swap(self.pointer, Relaxed);
        slot
    }

    fn random(self) -> Random {
        let position = self.memory.draws.fetch_add(1, Relaxed);
        Random::new(self.memory.control.seed.load(Relaxed).wrapping_add(position))
    }
}

pub struct Countdown<'a> {
    thread: Thread<'a>,
    slot: &'a Slot,
    is_traced: fn() -> bool,
}

impl Countdown<'_> {
    /// Stored as the mean of a gap that was drawn while no tracer was attached.
    const UNTRACED: u64 = u64::MAX;

    /// Subtracts a block from the countdown, unless the trampoline has already made it negative. If
    /// the block is sampled, returns the mean by which to weight the sample.
    pub fn sample(&self, size: u64) -> Option<Mean> {
        let gap = u64::try_from(self.slot.gap.load(Relaxed)).ok();
        if let Some(left) = gap.and_then(|gap| gap.checked_sub(size.max(1))) {
            self.slot.gap.store(left as i64, Relaxed);
            return None;
        }
        let used = self.slot.mean.load(Relaxed);
        self.slot.gap_after_sample.store(-1, Relaxed);
        self.thread.memory.control.credit.fetch_sub(1, Relaxed);
        self.draw();
        (used != Self::UNTRACED).then_some(Mean(used))
    }

    /// Starts a new countdown with a random gap.
    #[inline(never)]
    fn draw(&self) {
        let control = &self.thread.memory.control;
        let mut mean = Mean(control.mean.load(Relaxed));
        if let debt @ ..0 = control.credit.load(Relaxed) {
            let factor = 2 << (debt.unsigned_abs() / SAMPLES_PER_DOUBLING).min(32);
            // Do not multiply the tracer's mean: the tracer may already have raised it for the same
            // debt.
            let raised = OVERDRAWN_MEAN.0.saturating_mul(factor).max(mean.0);
            mean = Mean(raised.min(Mean::of_bytes(Mean::MAX_BYTES).0));
        }
        let (mean, gap) = match (self.is_traced)() {
            true => (mean.0, self.thread.random().whole_gap(mean) as i64),
            false => (Self::UNTRACED, IDLE_GAP),
        };
        self.slot.mean.store(mean, Relaxed);
        self.slot.gap.store(gap, Relaxed);
    }

    /// Notes that the thread's last allocation was sampled.
    pub fn note_sampled(&self) {
        self.slot.gap_after_sample.store(self.slot.gap.load(Relaxed), Relaxed);
    }

    /// Runs an allocator call with the thread marked, so that nested calls are not counted.
    pub fn run_marked<T>(&self, sp: u64, call: impl FnOnce() -> T) -> T {
        let (key, pointer) = (&self.slot.key, self.thread.pointer);
        // The slot may have been claimed by another thread or cleared by the tracer.
        let mark = |to| (key.load(Relaxed) & !1 == pointer).then(|| key.store(to, Relaxed));
        self.slot.call_sp.store(sp, Relaxed);
        mark(pointer | 1);
        let result = call();
        mark(pointer);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fresh_memory;

    const STACK: u64 = (8 << 20) + 4096;
    const SP: u64 = 1 << 30;

    #[test]
    fn threads_that_take_each_others_slots_sample_without_bias() {
        for (threads, spacing) in [(1, STACK), (7, 64), (5000, STACK)] {
            let memory = &*fresh_memory();
            memory.control.mean.store(Mean::of_bytes(10_000).0, Relaxed);
            memory.control.credit.store(i64::MAX, Relaxed);
            let sampled = (0..1_000_000).filter(|round| {
                let thread = Thread { memory, pointer: (1 << 46) + round % threads * spacing };
                thread.countdown(SP, || true).unwrap().sample(100).is_some()
            });
            let sampled = sampled.count();
            assert!(sampled.abs_diff(9950) < 570, "{threads} threads: {sampled}");
            let draws = memory.draws.load(Relaxed) as usize;
            assert!(threads > 7 || draws < sampled + 1000, "they never settle: {draws}");
        }
    }

    #[test]
    fn samples_beyond_the_credit_grow_rare_and_still_weigh_right() {
        let memory = &*fresh_memory();
        memory.control.credit.store(1000, Relaxed);
        let thread = Thread { memory, pointer: 1 << 46 };
        let samples = (0..5_000_000).filter_map(|_| thread.countdown(SP, || true)?.sample(100));
        let weights: Vec<_> = samples.map(|mean| -1.0 / (-100.0 / mean.bytes()).exp_m1()).collect();
        assert!(weights[..1000].iter().all(|&it| it == 1.0) && weights.len() < 1500);
        assert!((3.5e6..6.5e6).contains(&weights.iter().sum::<f64>()));
    }

    #[test]
    fn debt_does_not_raise_a_mean_that_is_high_already() {
        let (memory, mean) = (&*fresh_memory(), Mean::of_bytes(1 << 30));
        memory.control.credit.store(-400, Relaxed);
        memory.control.mean.store(mean.0, Relaxed);
        let countdown = Thread { memory, pointer: 1 << 46 }.countdown(SP, || true).unwrap();
        assert_eq!(countdown.sample(1 << 40), Some(mean));
    }

    #[test]
    fn new_thread_takes_its_primary_slot_from_an_idle_thread() {
        let memory = &*fresh_memory();
        let [first, second] = [0, 64].map(|it| Thread { memory, pointer: (1 << 46) + it });
        assert!([first, second].iter().all(|it| it.countdown(SP, || true).is_some()));
        assert_eq!(second.slot(0).key.load(Relaxed), second.pointer);
    }

    #[test]
    fn neighbouring_stacks_have_different_primary_slots() {
        let memory = &*fresh_memory();
        for spacing in [128 << 10, 2 << 20, 8 << 20, STACK] {
            let primary = |it| Thread { memory, pointer: 0x7f12_3456_76c0 - it * spacing }.slot(0);
            let primaries: std::collections::BTreeSet<_> =
                (0..64).map(|it| std::ptr::from_ref(primary(it))).collect();
            assert!(primaries.len() >= 62, "{spacing}: {}", primaries.len());
        }
    }

    #[test]
    fn nested_call_is_not_counted_but_a_call_higher_in_the_stack_is() {
        let thread = Thread { memory: &fresh_memory(), pointer: 1 << 46 };
        let counts = |sp| thread.countdown(sp, || true).is_some();
        let outer = thread.countdown(SP, || true).unwrap();
        assert_eq!(
            outer.run_marked(SP, || [SP - 200, SP, SP + 8].map(counts)),
            [false, true, true]
        );
        assert!(counts(SP - 200));
    }

    #[test]
    fn nothing_is_sampled_while_no_tracer_listens() {
        let thread = Thread { memory: &fresh_memory(), pointer: 1 << 46 };
        let sample = |size| thread.countdown(SP, || false).unwrap().sample(size);
        assert_eq!([0, 1, 1 << 30, u64::MAX].map(sample), [None; 4]);
    }
}
