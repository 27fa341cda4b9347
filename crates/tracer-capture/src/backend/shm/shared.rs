//! What the server, the reader and the control loop have in common, and their messages.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, atomic::Ordering::SeqCst};

use anyhow::{Result, ensure};
use nix::sys::{
    eventfd::{EfdFlags, EventFd},
    resource::{Resource, getrlimit},
};
use rustc_hash::FxHashMap;
use tracer_common::arch::CALLEE_SAVED_REGISTERS;
use tracer_common::shm::{
    Doorbell, MAX_FILE_BYTES, MAX_RING_BYTES, rule,
    socket::{Setup, option},
};
use tracer_format::{
    ids::ProcessId,
    recording::{Fate, Sampling},
};
use tracer_linux::{
    arch::page_size,
    binary::gate,
    sys::shared_memory::{Shared, SharedFile},
};

use super::{
    code::Code,
    process_file::ProcessFile,
    stamp::{Moment, Stamper},
};
use crate::{Settings, allocator::pool, event::Kind};

/// The smallest limit on the size of files that leaves room for a few threads.
const MIN_FILE_BYTES: u64 = 8 * MAX_RING_BYTES;

pub struct Common {
    pub library: SharedFile,
    pub doorbell_file: SharedFile,
    pub doorbell: Shared<Doorbell>,
    pub rules_file: SharedFile,
    pub rules: Shared<()>,
    /// What every gate is told, apart from its seed and the way to the socket.
    pub setup: Setup,
    pub stamper: Stamper,
    /// The targets are running processes, and not a command.
    pub is_attaching: bool,
    /// eBPF reports what code is mapped, in order with the events.
    pub has_ebpf: bool,
    /// Wakes the server.
    pub server_wakeup: EventFd,
    /// When the trace ended. The doorbell says so too, but a process can overwrite it there.
    pub stopped_at: OnceLock<Moment>,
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
    pub fn new(settings: &Settings, stamper: Stamper, is_attaching: bool) -> Result<Self> {
        // The limit applies to files in memory too.
        let file_bytes =
            getrlimit(Resource::RLIMIT_FSIZE)?.0.min(MAX_FILE_BYTES) / page_size() * page_size();
        ensure!(
            file_bytes >= MIN_FILE_BYTES,
            "`ulimit -f` is below 8 MiB; raise it, or use --engine probe"
        );
        let options = [
            (option::SAMPLE, matches!(settings.sampling, Sampling::Auto | Sampling::Every(_))),
            (option::EVERY_FREE, !settings.pools.is_empty()),
            (option::CPU_COUNTER, stamper.uses_cpu_counter),
            (option::MAPPINGS, settings.mappings),
            (option::ATTACHED, is_attaching),
            (option::IMPATIENT, is_attaching && settings.sampling == Sampling::Auto),
            (option::SHARE_BY_SITE, settings.sampling == Sampling::Auto),
        ];
        let setup = Setup {
            file_bytes,
            page_size: page_size(),
            depth: settings.depth,
            options: options.into_iter().filter_map(|(bit, is_set)| is_set.then_some(bit)).sum(),
            countdown_tag: u64::from(getrandom::u32()? >> 2 | 1) << 1,
            ..bytemuck::Zeroable::zeroed()
        };
        let library =
            SharedFile::new(gate::memfd_name(), gate::LIBRARY.len() as u64, gate::LIBRARY)?;
        let doorbell_file = SharedFile::new("tracer-doorbell", page_size(), &[])?;
        let rules_bytes = rule::SHARED_TABLE_BYTES;
        let rules_file = SharedFile::new("tracer-rules", rules_bytes, &[])?;
        let (doorbell, rules) =
            (doorbell_file.map(0, page_size())?, rules_file.map(0, rules_bytes)?);
        [&library, &rules_file].into_iter().try_for_each(SharedFile::forbid_writing)?;
        Ok(Self {
            library,
            doorbell_file,
            doorbell,
            rules_file,
            rules,
            setup,
            stamper,
            is_attaching,
            has_ebpf: false,
            server_wakeup: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            stopped_at: OnceLock::new(),
            running: Mutex::default(),
            pools: Mutex::new(pool::Search::new(settings.pools.clone())),
        })
    }

    /// Ends the trace.
    pub fn stop(&self) {
        self.stopped_at.get_or_init(|| self.stamper.now());
        self.doorbell.is_closed.store(1, SeqCst);
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped_at.get().is_some()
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

/// To the reader. It applies after the process's records up to `stamp`.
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
    /// The gate has started in a process whose life another source reports.
    Attached {
        pid: u32,
        file: Arc<ProcessFile>,
    },
    /// The control loop is to examine such a process again.
    Reexamine {
        pid: u32,
    },
    /// Such a process has ended, or is traced no longer.
    Detached,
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
    Exiting { stack_pointer: u64, registers: [u64; CALLEE_SAVED_REGISTERS], can_park_others: bool },
}
