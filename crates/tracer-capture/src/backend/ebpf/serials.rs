//! Translates between the process table's ids and the kernel's serial numbers.
//!
//! The eBPF programs see a new process or thread before user space does, so they label it with a
//! serial number of their own. Whichever thread of ours meets the number first gives it an id.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use tracer_format::ids::{ProcessId, ThreadId};

use crate::{process_table::IdAllocator, recently_ended::RecentlyEnded};

#[derive(Default)]
pub struct Serials {
    ids: IdAllocator,
    processes: FxHashMap<u32, ProcessId>,
    serial_of_process: FxHashMap<ProcessId, u32>,
    threads: FxHashMap<u32, KnownThread>,
    ended_processes: RecentlyEnded<ProcessId>,
    ended_threads: RecentlyEnded<u32>,
}

struct KnownThread {
    id: ThreadId,
    process: ProcessId,
}

impl Serials {
    /// The serial number zero stands for no process, and so does the id zero.
    pub fn process(&mut self, serial: u32) -> ProcessId {
        match self.processes.get(&serial) {
            Some(&id) => id,
            None if serial == 0 => ProcessId(0),
            None => {
                let id = self.ids.process();
                self.bind(serial, id);
                id
            }
        }
    }

    pub fn thread(&mut self, serial: u32, process: ProcessId) -> ThreadId {
        let new = || KnownThread { id: self.ids.thread(), process };
        if serial == 0 { ThreadId(0) } else { self.threads.entry(serial).or_insert_with(new).id }
    }

    /// For a process that has an id before it has a serial number.
    pub fn bind(&mut self, serial: u32, process: ProcessId) {
        self.processes.insert(serial, process);
        self.serial_of_process.insert(process, serial);
    }

    pub fn serial_of(&self, process: ProcessId) -> Option<u32> {
        self.serial_of_process.get(&process).copied()
    }

    pub fn thread_ended(&mut self, serial: u32) {
        if let Some(oldest) = self.ended_threads.insert(serial) {
            self.threads.remove(&oldest);
        }
    }

    pub fn process_ended(&mut self, process: ProcessId) {
        let Some(oldest) = self.ended_processes.insert(process) else { return };
        if let Some(serial) = self.serial_of_process.remove(&oldest) {
            self.processes.remove(&serial);
        }
        // These are left only if the events of their ends were lost.
        self.threads.retain(|_, thread| thread.process != oldest);
    }
}

#[derive(Clone)]
pub struct SharedSerials(Arc<Mutex<Serials>>);

impl SharedSerials {
    pub fn new(ids: IdAllocator) -> Self {
        Self(Arc::new(Mutex::new(Serials { ids, ..Serials::default() })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Serials> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
