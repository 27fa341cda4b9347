//! Decides which stack a new arena of pymalloc counts for.
//!
//! The gate samples small objects after each new arena. Those that stay alive are the reason for the
//! next one, so the arenas are dealt out to their stacks in proportion.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_common::shm::python::{WATCH_SLOTS, watch_slot};
use tracer_format::ids::StackId;

use crate::unwind::Unwound;

/// A sample stays if it is alive after this many later ones, or after half of those so far. The entries
/// of a cache that turns over faster do not count.
const OLD_AGE: u64 = 16_384;
/// This many young samples that are alive stand for half a MiB, which is enough to need an arena.
const MIN_YOUNG_ALIVE: usize = 16;
/// If none of this many samples is alive, the call that needs an arena is not the one that fills it.
const MIN_CONCLUSIVE: u64 = 64;
const MAX_STACKS: usize = 1 << 16;

struct Sample {
    address: u64,
    stack: Unwound,
    number: u64,
}

#[derive(Default)]
pub struct Arenas {
    /// By their slots in the gate's table.
    alive: FxHashMap<usize, Sample>,
    /// How many samples there have been: in all, before the last arena, and before each stack's first.
    count: u64,
    before_last_arena: u64,
    first_seen: FxHashMap<StackId, u64>,
    /// The part of an arena that each stack is owed.
    owed: FxHashMap<StackId, f64>,
}

impl Arenas {
    pub fn add_sample(&mut self, address: u64, stack: Unwound) {
        self.alive.insert(watch_slot(address), Sample { address, stack, number: self.count });
        if self.first_seen.len() < MAX_STACKS {
            self.first_seen.entry(stack.stack).or_insert(self.count);
        }
        self.count += 1;
    }

    pub fn free(&mut self, address: u64) {
        if self.alive.get(&watch_slot(address)).is_some_and(|it| it.address == address) {
            self.alive.remove(&watch_slot(address));
        }
    }

    pub fn forget(&mut self, slots: Range<u64>) {
        self.alive.retain(|&slot, _| !slots.contains(&(slot as u64)));
        if slots.end.saturating_sub(slots.start) >= WATCH_SLOTS as u64 {
            self.first_seen.clear();
        }
    }

    /// The owner of an arena that the stack `trigger` needs, or `None` if the samples have missed it.
    pub fn owner(&mut self, trigger: Unwound) -> Option<Unwound> {
        // The samples count from when the same code was first seen, since a program has phases.
        let recent = std::mem::replace(&mut self.before_last_arena, self.count);
        let first = self.first_seen.get(&trigger.stack).map_or(recent, |&first| first.min(recent));
        let young_from = self.count - ((self.count - first) / 2).min(OLD_AGE);
        let [old, young] = [first..young_from, young_from..self.count].map(|numbers| {
            let samples = self.alive.values().filter(|it| numbers.contains(&it.number));
            Vec::from_iter(samples.map(|it| it.stack))
        });
        let alive = if old.is_empty() && young.len() >= MIN_YOUNG_ALIVE { young } else { old };
        if alive.is_empty() {
            return (self.count - first < MIN_CONCLUSIVE).then_some(trigger);
        }
        let mut before = std::mem::take(&mut self.owed);
        for it in &alive {
            let carried = before.remove(&it.stack).unwrap_or(0.0);
            *self.owed.entry(it.stack).or_default() += carried + 1.0 / alive.len() as f64;
        }
        let owed = |it: &Unwound| self.owed[&it.stack];
        let owner = alive.into_iter().max_by(|one, other| owed(one).total_cmp(&owed(other)))?;
        self.owed.entry(owner.stack).and_modify(|owed| *owed -= 1.0);
        Some(owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(id: u32) -> Unwound {
        Unwound { stack: StackId(id), root: StackId::WHOLE }
    }

    /// Samples 200 objects, of which `kept` gives the stacks of those that stay. Stack 10 makes the others.
    fn fill(arenas: &mut Arenas, kept: impl Fn(u64) -> Option<u32>) {
        for at in 0..200 {
            arenas.add_sample(16 * at, stack(kept(at).unwrap_or(10)));
            if kept(at).is_none() {
                arenas.free(16 * at);
            }
        }
    }

    fn owner(arenas: &mut Arenas, trigger: u32) -> Option<u32> {
        arenas.owner(stack(trigger)).map(|it| it.stack.0)
    }

    #[test]
    fn arenas_go_to_the_stacks_whose_objects_stay_in_proportion() {
        let mut arenas = Arenas::default();
        fill(&mut arenas, |at| {
            (at % 5 == 1 && at < 90).then_some(if at % 15 == 1 { 12 } else { 11 })
        });
        let owners: Vec<_> = (0..30).map(|_| owner(&mut arenas, 10)).collect();
        assert_eq!(
            [11, 12].map(|id| owners.iter().filter(|&&it| it == Some(id)).count()),
            [20, 10]
        );
    }

    #[test]
    fn code_that_was_not_sampled_keeps_its_arena() {
        let mut arenas = Arenas::default();
        assert_eq!(owner(&mut arenas, 10), Some(10));
        fill(&mut arenas, |_| Some(11));
        assert_eq!([owner(&mut arenas, 11), owner(&mut arenas, 13)], [Some(11), Some(13)]);
    }

    #[test]
    fn cache_that_turns_over_gets_no_arena_beside_a_smaller_leak() {
        let mut arenas = Arenas::default();
        for at in 0..3000u64 {
            arenas.add_sample(16 * at, stack(if at % 10 == 0 { 11 } else { 12 }));
            at.checked_sub(1000).filter(|old| old % 10 != 0).inspect(|old| arenas.free(16 * old));
        }
        assert!((0..20).all(|_| owner(&mut arenas, 12) == Some(11)));
    }

    #[test]
    fn arena_has_no_owner_if_every_sample_was_freed() {
        let mut arenas = Arenas::default();
        fill(&mut arenas, |_| None);
        assert_eq!(owner(&mut arenas, 10), None);
    }
}
