//! Every figure that is kept by thread and stack: the heap and pools, mappings, and perf samples.

use tracer_format::{
    ids::{Nanos, ProcessId, StackId, ThreadId},
    recording::{Losses, Record},
};

use super::IdsInUse;
use crate::{
    Settings,
    backend::PerfSources,
    event::RegionEvent,
    ledger::{AddressSpaces, Ledger, Profile},
};

pub struct Accounts {
    pub ledger: Ledger,
    pub profile: Profile,
    /// Absent if mappings are not followed.
    pub spaces: Option<AddressSpaces>,
    losses: Losses,
}

impl Accounts {
    pub fn new(settings: &Settings, PerfSources { sources, whole_cpu }: PerfSources) -> Self {
        let tracked = settings.max_tracked as usize;
        let ledger = Ledger::new(settings.sampling, tracked, settings.seed);
        Self {
            ledger: if settings.thins_exact_trace { ledger.exact_up_to(tracked) } else { ledger },
            profile: Profile::new(sources, whole_cpu),
            spaces: settings.mappings.then(AddressSpaces::default),
            losses: Losses::default(),
        }
    }

    pub fn open(&mut self, process: ProcessId, time: Nanos) {
        self.ledger.open(process, time);
        self.spaces.iter_mut().for_each(|spaces| spaces.open(process));
    }

    /// For a process that has ended. Frees that are reported late still count.
    pub fn freeze(&mut self, process: ProcessId, time: Nanos) {
        self.ledger.freeze(process);
        self.spaces.iter_mut().for_each(|spaces| spaces.close(process, time));
    }

    /// Counts a stack that is lost, cut short or guessed, as its outermost frame shows.
    pub fn count_stack_quality(&mut self, root: StackId) {
        self.losses.stacks += u64::from(root == StackId::LOST);
        self.losses.truncated_stacks += u64::from(root == StackId::TRUNCATED);
        self.losses.guessed_stacks += u64::from(root == StackId::GUESSED);
    }

    pub fn region(
        &mut self,
        process: ProcessId,
        time: Nanos,
        event: RegionEvent,
        thread: ThreadId,
        stack: StackId,
    ) {
        if let RegionEvent::Unmap(range, began) = &event {
            self.ledger.unmapped(process, range.clone(), *began);
        }
        if let Some(spaces) = &mut self.spaces {
            self.losses.stacks += u64::from(stack == StackId::LOST);
            self.losses.lifecycle += u64::from(spaces.apply(process, time, event, (thread, stack)));
        }
    }

    /// Closes the tick that ends at `end`.
    pub fn tick(&mut self, end: Nanos, records: &mut Vec<Record>) {
        self.ledger.tick(end);
        records.extend(self.profile.tick(end));
        records.extend(self.spaces.iter_mut().flat_map(|spaces| spaces.tick(end)));
        if self.losses != Losses::default() {
            records.push(std::mem::take(&mut self.losses).into());
        }
        records.extend(self.ledger.take_records());
    }

    /// Renumbers the stacks for a new recording. The tick must have been closed.
    pub fn roll(&mut self, in_use: &mut IdsInUse) {
        self.ledger.for_each_owner(&mut |owner| in_use.keep(owner));
        self.profile.for_each_owner(&mut |owner| in_use.keep(owner));
        self.spaces.iter_mut().for_each(|it| it.for_each_owner(&mut |owner| in_use.keep(owner)));
    }
}
