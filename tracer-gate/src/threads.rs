//! Each thread's countdown to its next sample, found by its thread pointer.
//!
//! Nothing tells the gate of a thread's exit. A slot stays until another thread takes it.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::{
    gate::{Memory, SLOT_FACTOR, SLOT_MASK, SLOTS, Slot},
    sampler::{Mean, Random},
};

/// How many slots from its home on a thread may have.
const NEIGHBOURS: usize = 8;
/// In draws.
const JUST_NOW: u64 = 8;
/// The gap while no tracer listens.
const IDLE_GAP: i64 = 1 << 20;
/// No allocator call uses more stack before it makes another.
const DEEPEST_CALL: u64 = 64 << 10;

/// Without credit, the mean is at least this, and doubles after so many samples.
const OVERDRAWN_MEAN: Mean = Mean::of_bytes(2048);
const DOUBLING: u64 = 32;

/// The calling thread.
#[derive(Clone, Copy)]
pub struct Thread<'a> {
    pub memory: &'a Memory,
    pub pointer: u64,
}

impl<'a> Thread<'a> {
    fn slot(self, step: usize) -> &'a Slot {
        let home = ((self.pointer >> 16) as u32).wrapping_mul(SLOT_FACTOR) & SLOT_MASK;
        &self.memory.slots[(home as usize / size_of::<Slot>() + step) % SLOTS]
    }

    fn own_slot(self) -> Option<&'a Slot> {
        let mut slots = (0..NEIGHBOURS).map(|step| self.slot(step));
        slots.find(|slot| slot.key.load(Relaxed) & !1 == self.pointer)
    }

    /// Whether it has allocated since its last sampled block.
    pub fn has_moved_on(self) -> bool {
        self.own_slot().is_none_or(|slot| slot.gap.load(Relaxed) != slot.rested.load(Relaxed))
    }

    /// Its countdown, or `None` if the call at `sp` is made from inside another.
    ///
    /// `is_heard` is asked only after the slot is taken. A tracer probes first and then frees all
    /// slots, so no thread stays idle.
    pub fn countdown(self, sp: u64, is_heard: fn() -> bool) -> Option<Countdown<'a>> {
        let countdown = |slot| Countdown { thread: self, slot, is_heard };
        let Some(slot) = self.own_slot() else {
            let fresh = countdown(self.take_slot());
            fresh.draw();
            fresh.slot.rested.store(-1, Relaxed);
            return Some(fresh);
        };
        // A call that `longjmp` has left is over as soon as one is made from further out.
        let nested = slot.key.load(Relaxed) != self.pointer
            && slot.outer.load(Relaxed).wrapping_sub(sp).wrapping_sub(1) < DEEPEST_CALL;
        (!nested).then(|| countdown(slot))
    }

    /// Its home, whose thread has mostly exited or rests. One that has just taken it from another runs.
    fn take_slot(self) -> &'a Slot {
        let (mut slot, now) = (self.slot(0), self.memory.draws.load(Relaxed));
        if slot.key.load(Relaxed) != 0 && now.wrapping_sub(slot.taken.load(Relaxed)) < JUST_NOW {
            let free = (1..NEIGHBOURS).find(|&step| self.slot(step).key.load(Relaxed) == 0);
            slot = self
                .slot(free.unwrap_or_else(|| 1 + self.random().draw() as usize % (NEIGHBOURS - 1)));
        } else {
            let evicts = slot.key.load(Relaxed) != 0;
            slot.taken.store(if evicts { now } else { now.wrapping_sub(JUST_NOW) }, Relaxed);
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
    is_heard: fn() -> bool,
}

impl Countdown<'_> {
    /// Stands for the mean of a gap that was drawn while no tracer listened.
    const UNHEARD: u64 = u64::MAX;

    /// Counts a block down, unless its cell has. If it is sampled, returns the mean to weigh it by.
    pub fn sample(&self, size: u64) -> Option<Mean> {
        let gap = u64::try_from(self.slot.gap.load(Relaxed)).ok();
        if let Some(left) = gap.and_then(|gap| gap.checked_sub(size.max(1))) {
            self.slot.gap.store(left as i64, Relaxed);
            return None;
        }
        let used = self.slot.mean.load(Relaxed);
        self.slot.rested.store(-1, Relaxed);
        self.thread.memory.control.credit.fetch_sub(1, Relaxed);
        self.draw();
        (used != Self::UNHEARD).then_some(Mean(used))
    }

    #[inline(never)]
    fn draw(&self) {
        let control = &self.thread.memory.control;
        let mut mean = Mean(control.mean.load(Relaxed));
        if let debt @ ..0 = control.credit.load(Relaxed) {
            let factor = 2 << (debt.unsigned_abs() / DOUBLING).min(32);
            // Not a multiple of the tracer's mean, which may be its answer to this very debt.
            let raised = OVERDRAWN_MEAN.0.saturating_mul(factor).max(mean.0);
            mean = Mean(raised.min(Mean::of_bytes(Mean::MAX_BYTES).0));
        }
        let (mean, gap) = match (self.is_heard)() {
            true => (mean.0, self.thread.random().whole_gap(mean) as i64),
            false => (Self::UNHEARD, IDLE_GAP),
        };
        self.slot.mean.store(mean, Relaxed);
        self.slot.gap.store(gap, Relaxed);
    }

    /// Notes that the thread's last allocation was sampled.
    pub fn rest(&self) {
        self.slot.rested.store(self.slot.gap.load(Relaxed), Relaxed);
    }

    /// Runs an allocator call, in which no other counts.
    pub fn inside<T>(&self, sp: u64, call: impl FnOnce() -> T) -> T {
        let (key, pointer) = (&self.slot.key, self.thread.pointer);
        // Unless the slot has been taken away.
        let mark = |to| (key.load(Relaxed) & !1 == pointer).then(|| key.store(to, Relaxed));
        self.slot.outer.store(sp, Relaxed);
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
    fn new_thread_gets_its_home_from_one_that_rests() {
        let memory = &*fresh_memory();
        let [first, second] = [0, 64].map(|it| Thread { memory, pointer: (1 << 46) + it });
        assert!([first, second].iter().all(|it| it.countdown(SP, || true).is_some()));
        assert_eq!(second.slot(0).key.load(Relaxed), second.pointer);
    }

    #[test]
    fn neighbouring_stacks_have_different_homes() {
        let memory = &*fresh_memory();
        for spacing in [128 << 10, 2 << 20, 8 << 20, STACK] {
            let home = |it| Thread { memory, pointer: 0x7f12_3456_76c0 - it * spacing }.slot(0);
            let homes: std::collections::BTreeSet<_> =
                (0..64).map(|it| std::ptr::from_ref(home(it))).collect();
            assert!(homes.len() >= 62, "{spacing}: {}", homes.len());
        }
    }

    #[test]
    fn inner_call_does_not_count_and_one_from_further_out_does() {
        let thread = Thread { memory: &fresh_memory(), pointer: 1 << 46 };
        let counts = |sp| thread.countdown(sp, || true).is_some();
        let outer = thread.countdown(SP, || true).unwrap();
        assert_eq!(outer.inside(SP, || [SP - 200, SP, SP + 8].map(counts)), [false, true, true]);
        assert!(counts(SP - 200));
    }

    #[test]
    fn nothing_is_sampled_while_no_tracer_listens() {
        let thread = Thread { memory: &fresh_memory(), pointer: 1 << 46 };
        let sample = |size| thread.countdown(SP, || false).unwrap().sample(size);
        assert_eq!([0, 1, 1 << 30, u64::MAX].map(sample), [None; 4]);
    }
}
