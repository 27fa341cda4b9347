//! Decides which stack a new arena of pymalloc counts for.
//!
//! The gate samples small objects after each new arena. Those that stay alive are the reason for the
//! next one, so the arenas are dealt out to their stacks in proportion.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tracer_format::ids::StackId;

use crate::unwind::Unwound;

const MAX_SAMPLES: usize = 4096;
/// Of the newest quarter of the samples, up to this many are too young to tell whether they will stay.
const MAX_YOUNG: usize = 256;
/// This many young samples that are alive stand for half a MiB, which is enough to need an arena.
const MIN_YOUNG_ALIVE: usize = 16;
/// If none of this many samples is alive, the call that needs an arena is not the one that fills it.
const MIN_CONCLUSIVE: usize = 64;

struct Sample {
    address: u64,
    stack: Unwound,
    is_alive: bool,
}

#[derive(Default)]
pub struct Arenas {
    /// The oldest first.
    samples: VecDeque<Sample>,
    since_last_arena: usize,
    /// The part of an arena that each stack is owed.
    owed: FxHashMap<StackId, f64>,
}

impl Arenas {
    pub fn add_sample(&mut self, address: u64, stack: Unwound) {
        if self.samples.len() >= MAX_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample { address, stack, is_alive: true });
        self.since_last_arena += 1;
    }

    pub fn free(&mut self, address: u64) {
        let sample = self.samples.iter_mut().rev().find(|it| it.address == address);
        sample.into_iter().for_each(|sample| sample.is_alive = false);
    }

    /// The frees of the last round's samples are no longer seen, so its young ones are dropped.
    pub fn begin_round(&mut self) {
        self.samples.truncate(self.samples.len() - young(self.samples.len()));
    }

    /// The owner of an arena that the stack `trigger` needs, or `None` if the samples have missed it.
    pub fn owner(&mut self, trigger: Unwound) -> Option<Unwound> {
        // The samples count from when the same code was first seen, since a program has phases.
        let samples = &*self.samples.make_contiguous();
        let recent = samples.len().saturating_sub(std::mem::take(&mut self.since_last_arena));
        let first = samples[..recent].iter().position(|it| it.stack.stack == trigger.stack);
        let samples = &samples[first.unwrap_or(recent)..];
        let (old, young) = samples.split_at(samples.len() - young(samples.len()));
        let [old, young] = [old, young]
            .map(|all| Vec::from_iter(all.iter().filter(|it| it.is_alive).map(|it| it.stack)));
        let alive = if old.is_empty() && young.len() >= MIN_YOUNG_ALIVE { young } else { old };
        if alive.is_empty() {
            return (samples.len() < MIN_CONCLUSIVE).then_some(trigger);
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

fn young(samples: usize) -> usize {
    (samples / 4).min(MAX_YOUNG)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(id: u32) -> Unwound {
        Unwound { stack: StackId(id), root: StackId::WHOLE }
    }

    /// Samples 200 objects, of which `kept` gives the stacks of those that stay. Stack 10 makes the others.
    fn fill(arenas: &mut Arenas, kept: impl Fn(u64) -> Option<u32>) {
        for address in 0..200 {
            arenas.add_sample(address, stack(kept(address).unwrap_or(10)));
            if kept(address).is_none() {
                arenas.free(address);
            }
        }
    }

    fn owner(arenas: &mut Arenas, trigger: u32) -> Option<u32> {
        arenas.owner(stack(trigger)).map(|it| it.stack.0)
    }

    #[test]
    fn arenas_go_to_the_stacks_whose_objects_stay_in_proportion() {
        let mut arenas = Arenas::default();
        fill(&mut arenas, |at| (at % 5 == 1).then_some(if at % 15 == 1 { 12 } else { 11 }));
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
    fn arena_has_no_owner_if_every_sample_was_freed() {
        let mut arenas = Arenas::default();
        fill(&mut arenas, |_| None);
        assert_eq!(owner(&mut arenas, 10), None);
    }
}
