//! One thread, or several merged threads.

use std::sync::LazyLock;

use crate::{
    amount::Amount,
    ids::{Nanos, ProcessId, ThreadId},
};

#[derive(Clone)]
pub struct Thread {
    pub id: ThreadId,
    pub process: ProcessId,
    pub tid: u32,
    /// When the thread was created, or first seen.
    pub started: Nanos,
    /// The thread's latest name.
    pub name: String,
    /// When the thread exited, if its process kept running.
    pub exit: Option<Nanos>,
    /// All of the thread's allocations, sampled or not.
    pub counted: Amount,
    /// How many threads this entry represents. A rolling recording merges exited threads.
    pub count: u64,
}

impl Thread {
    pub(super) fn unknown() -> &'static Self {
        static UNKNOWN: LazyLock<Thread> = LazyLock::new(|| Thread {
            id: ThreadId::UNKNOWN,
            process: ProcessId(0),
            tid: 0,
            started: 0,
            name: "[unknown thread]".into(),
            exit: None,
            counted: Amount::default(),
            count: 0,
        });
        &UNKNOWN
    }

    pub fn exited(&self) -> bool {
        self.exit.is_some()
    }

    pub fn label(&self) -> String {
        match self.count {
            _ if self.id == ThreadId::UNKNOWN => self.name.clone(),
            ..=1 => format!("{} ({})", self.name, self.tid),
            count => format!("{} ({count} threads)", self.name),
        }
    }
}
