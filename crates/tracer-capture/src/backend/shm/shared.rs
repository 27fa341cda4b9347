//! What the server, the reader and the control loop have in common, and their messages.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use anyhow::{Result, ensure};
use nix::sys::{
    eventfd::{EfdFlags, EventFd},
    resource::{Resource, getrlimit},
};
use rustc_hash::FxHashMap;
use tracer_common::shm::{Doorbell, MAX_FILE_BYTES, MAX_RING_BYTES, rule};
use tracer_format::{ids::ProcessId, recording::Fate};
use tracer_linux::{
    arch::PAGE_SIZE,
    binary::gate::Role,
    sys::shared_memory::{Shared, SharedFile},
};

use super::{code::Code, process_file::ProcessFile};
use crate::{Settings, allocator::pool, event::Kind};

/// The smallest limit on the size of files that leaves room for a few threads.
const MIN_FILE_BYTES: u64 = 8 * MAX_RING_BYTES;

pub struct Common {
    pub library: SharedFile,
    pub doorbell_file: SharedFile,
    pub doorbell: Shared<Doorbell>,
    pub rules_file: SharedFile,
    pub rules: Shared<rule::Table>,
    /// The size of each process file.
    pub file_bytes: u64,
    /// Wakes the server.
    pub server_wakeup: EventFd,
    /// The doorbell has this too, but a process can overwrite it there.
    is_stopped: AtomicBool,
    running: Mutex<FxHashMap<u32, Running>>,
    pools: Mutex<pool::Search>,
}

/// The process that runs under a pid.
#[derive(Clone)]
pub struct Running {
    pub id: ProcessId,
    /// Absent if it has no gate.
    pub file: Option<Arc<ProcessFile>>,
}

impl Common {
    pub fn new(settings: &Settings) -> Result<Self> {
        // The limit applies to files in memory too.
        let file_bytes =
            getrlimit(Resource::RLIMIT_FSIZE)?.0.min(MAX_FILE_BYTES) / PAGE_SIZE * PAGE_SIZE;
        ensure!(
            file_bytes >= MIN_FILE_BYTES,
            "`ulimit -f` is below 8 MiB; raise it, or use --engine probe"
        );
        let code = Role::SharedMemory.library();
        let library = SharedFile::new(&Role::SharedMemory.name(), code.len() as u64, code)?;
        let doorbell_file = SharedFile::new("tracer-doorbell", PAGE_SIZE, &[])?;
        let rules_bytes = size_of::<rule::Table>() as u64;
        let rules_file = SharedFile::new("tracer-rules", rules_bytes, &[])?;
        let (doorbell, rules) = (doorbell_file.map(0, PAGE_SIZE)?, rules_file.map(0, rules_bytes)?);
        [&library, &rules_file].into_iter().try_for_each(SharedFile::forbid_writing)?;
        Ok(Self {
            library,
            doorbell_file,
            doorbell,
            rules_file,
            rules,
            file_bytes,
            server_wakeup: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            is_stopped: AtomicBool::new(false),
            running: Mutex::default(),
            pools: Mutex::new(pool::Search::new(settings.pools.clone())),
        })
    }

    /// Ends the trace.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.doorbell.is_closed.store(1, SeqCst);
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(SeqCst)
    }

    /// By pid.
    pub fn running(&self) -> MutexGuard<'_, FxHashMap<u32, Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn file_of(&self, process: ProcessId) -> Option<Arc<ProcessFile>> {
        self.running().values().find(|running| running.id == process)?.file.clone()
    }

    pub fn pools(&self) -> MutexGuard<'_, pool::Search> {
        self.pools.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// From the server to the reader. It applies after the process's records up to `stamp`.
pub struct Update {
    pub stamp: u64,
    pub process: ProcessId,
    pub change: Change,
}

pub enum Change {
    /// `event` is the process's `Fork` or `Exec`.
    Begun {
        event: Kind,
        file: Option<Arc<ProcessFile>>,
    },
    Code(Arc<Code>),
    /// `fate` is absent if the kernel no longer says how the process ended.
    Ended {
        fate: Option<Fate>,
        out_of_memory: bool,
    },
}

/// From the reader to the server: a thread of the process waits for an answer.
pub struct Wait {
    pub process: ProcessId,
    pub pid: u32,
    pub tid: u32,
    pub reason: WaitReason,
}

pub enum WaitReason {
    CodeChanged,
    Exiting,
}
