//! Remembers the processes or threads that ended last, since a queue can still hold events of them.

use std::{collections::VecDeque, hash::Hash};

use rustc_hash::FxHashSet;

/// By the time that this many more have ended, no queue holds an event of the first.
const CAPACITY: usize = 4096;

pub struct RecentlyEnded<Id> {
    order: VecDeque<Id>,
    all: FxHashSet<Id>,
}

impl<Id> Default for RecentlyEnded<Id> {
    fn default() -> Self {
        Self { order: VecDeque::new(), all: FxHashSet::default() }
    }
}

impl<Id: Copy + Eq + Hash> RecentlyEnded<Id> {
    pub fn contains(&self, id: Id) -> bool {
        self.all.contains(&id)
    }

    /// Returns the oldest id if it is dropped to make room.
    pub fn insert(&mut self, id: Id) -> Option<Id> {
        self.order.extend(self.all.insert(id).then_some(id));
        let oldest = self.order.pop_front_if(|_| self.all.len() > CAPACITY)?;
        self.all.take(&oldest)
    }
}
