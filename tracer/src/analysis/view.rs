//! The ways to weigh a stack.

use std::collections::BTreeMap;

use crate::{
    amount::Amount,
    ids::{StackId, ThreadId},
    model::{Model, Process},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Live,
    Allocated,
    Freed,
    Peak,
    Temporary,
    Outlived,
    HandedOff,
    CrossThread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Blocks,
}

impl Unit {
    pub fn of(self, amount: Amount) -> u64 {
        match self {
            Self::Bytes => amount.bytes,
            Self::Blocks => amount.blocks,
        }
    }
}

/// The blocks in a view that one thread allocated from one stack.
#[derive(Clone, Copy)]
pub struct Row {
    pub thread: ThreadId,
    pub stack: StackId,
    pub amount: Amount,
}

impl View {
    pub const ALL: [Self; 8] = [
        Self::Live,
        Self::Allocated,
        Self::Freed,
        Self::Peak,
        Self::Temporary,
        Self::Outlived,
        Self::HandedOff,
        Self::CrossThread,
    ];

    /// As it is typed after `--view`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Allocated => "allocated",
            Self::Freed => "freed",
            Self::Peak => "peak",
            Self::Temporary => "temporary",
            Self::Outlived => "outlived",
            Self::HandedOff => "handed-off",
            Self::CrossThread => "cross-thread",
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Live => "Live at the end",
            Self::Allocated => "Allocated",
            Self::Freed => "Freed",
            Self::Peak => "Live when the heap was largest",
            Self::Temporary => "Freed before the thread's next allocation",
            Self::Outlived => "Live at the end, from threads that have exited",
            Self::HandedOff => "Freed after the allocating thread had exited",
            Self::CrossThread => "Freed by another thread",
        }
    }

    /// The rows that are not empty.
    pub fn rows<'a>(
        self,
        model: &'a Model,
        process: &'a Process,
    ) -> impl Iterator<Item = Row> + 'a {
        process.cells.iter().filter_map(move |(&(thread, stack), cell)| {
            let amount = match self {
                Self::Live => cell.live(),
                Self::Allocated => cell.allocated,
                Self::Freed => cell.freed,
                Self::Peak => process.at_peak(cell),
                Self::Temporary => cell.temporary,
                Self::Outlived if model.is_outlived(process, thread) => cell.live(),
                Self::Outlived => return None,
                Self::HandedOff => cell.handed_off,
                Self::CrossThread => cell.cross_thread,
            };
            (!amount.is_empty()).then_some(Row { thread, stack, amount })
        })
    }

    pub fn total(self, model: &Model, process: &Process) -> Amount {
        self.rows(model, process).map(|row| row.amount).sum()
    }

    /// By allocating thread.
    pub fn by_thread(self, model: &Model, process: &Process) -> BTreeMap<ThreadId, Amount> {
        let mut totals = BTreeMap::new();
        for row in self.rows(model, process) {
            *totals.entry(row.thread).or_default() += row.amount;
        }
        totals
    }
}
