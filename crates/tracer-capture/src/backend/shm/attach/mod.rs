//! Puts the gate into running processes and takes it out again, without stopping any thread.
//!
//! Each function is changed by replacing a single instruction. At first these lead to a stub, where the
//! next thread to allocate maps and starts the gate for us (see [`tracer_common::shm::request page`]). Then
//! they lead to trampolines. The *installer* thread watches the request pagees.

mod cave;
mod install;
mod preconditions;
mod remote;
mod sites;
mod target;

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use rustc_hash::FxHashMap;
use tracer_common::shm::socket::option;
use tracer_format::{ids::ProcessId, recording::Limit};
use tracer_linux::{procfs::AddedMemory, sys::process::raise_priority};

use self::target::{Shared, Target};
pub use self::{preconditions::ReadFilters, target::Failure};
use super::{
    code::{Examined, Planner},
    reader::Reader,
    shared::Common,
    stamp::Stamper,
};
use crate::{
    Settings,
    backend::{Context, EventSource},
    clock::Clock,
    ledger::Request,
    process_table::Process,
    recently_ended::RecentlyEnded,
};

/// How often the request pagees are looked at: for a while after a process has been armed, and later.
const EAGER_INTERVAL: Duration = Duration::from_micros(200);
const EAGER_PERIOD: Duration = Duration::from_millis(20);
const PATIENT_INTERVAL: Duration = Duration::from_millis(5);

type Targets = Mutex<FxHashMap<ProcessId, Arc<Mutex<Target>>>>;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the gate does for a process.
#[derive(PartialEq)]
pub enum Coverage {
    /// The process has no allocator yet, or runs in its parent's memory. These are its files' limits.
    Nothing(Vec<Limit>),
    Unchanged,
    /// It covers an allocator or a pool that it did not before.
    Extended,
}

pub struct Gates {
    planner: Planner,
    shared: Arc<Shared>,
    targets: Arc<Targets>,
    released: RecentlyEnded<ProcessId>,
    installer: Thread,
}

/// Says why a running process cannot take the gate, as far as that can be known without changing it.
pub fn check(process: Process, settings: &Settings, read_filters: ReadFilters) -> Result<()> {
    let common = Arc::new(Common::new(settings, Stamper::new(Clock::start()), true)?);
    let mut planner = Planner::new(settings.clone(), Arc::default(), common)?;
    let Examined { code, .. } = planner.examine(process.live_thread, None)?;
    preconditions::check(process, &code, read_filters)
}

impl Gates {
    /// Also returns the source of the gates' events. With eBPF, that reports the mappings.
    pub fn new(
        settings: &Settings,
        has_ebpf: bool,
        context: &Context,
    ) -> Result<(Self, Box<dyn EventSource>)> {
        let stacks_only = if settings.mappings && has_ebpf { option::MAPPING_STACKS } else { 0 };
        let settings = &Settings { mappings: settings.mappings && !has_ebpf, ..settings.clone() };
        let mut common = Common::new(settings, Stamper::new(context.outbox.clock), true)?;
        common.setup.options |= stacks_only;
        common.has_ebpf = has_ebpf;
        let common = Arc::new(common);
        let (updates, update_queue) = mpsc::channel();
        let reader = Reader::new(settings, common.clone(), context, update_queue, None);
        let planner = Planner::new(settings.clone(), context.library.clone(), common.clone())?;
        let (settings, layout, outbox) = (settings.clone(), planner.layout, context.outbox.clone());
        let shared = Arc::new(Shared { settings, layout, common, outbox, updates });
        let targets = Arc::<Targets>::default();
        let watched = Arc::downgrade(&targets);
        let spawned =
            thread::Builder::new().name("installer".into()).spawn(|| install_gates(watched));
        let installer = spawned.context("cannot start a thread")?.thread().clone();
        Ok((
            Self { planner, shared, targets, released: RecentlyEnded::default(), installer },
            Box::new(reader),
        ))
    }

    fn target(&self, process: ProcessId) -> Option<Arc<Mutex<Target>>> {
        locked(&self.targets).get(&process).cloned()
    }

    /// Covers the process's allocators that are not covered yet. If the first call fails, the process is
    /// as it was.
    pub fn cover(&mut self, process: Process, read_filters: ReadFilters) -> Result<Coverage> {
        let known = self.target(process.id);
        let (is_first, code) = (known.is_none(), known.as_ref().map(|it| locked(it).code.clone()));
        // Planning can take long, and a thread may be waiting in the request page meanwhile.
        let Examined { code, new, unreadable, lines } =
            self.planner.examine(process.live_thread, code.as_ref())?;
        let target = match known {
            Some(target) => target,
            None => {
                let has_heap = new.iter().any(|file| file.hooks.has_heap());
                if !has_heap || preconditions::shares_memory(process.pid) {
                    let limits = new.iter().flat_map(|file| file.hooks.limits.iter().cloned());
                    return Ok(Coverage::Nothing(limits.chain(unreadable).collect()));
                }
                preconditions::check(process, &code, read_filters)?;
                Arc::new(Mutex::new(Target::new(
                    process,
                    code.clone(),
                    &lines,
                    self.shared.clone(),
                )?))
            }
        };
        let updated = locked(&target).update(process, code, &lines);
        if updated.is_err() && is_first {
            locked(&target).restore();
        }
        let added = updated?;
        locked(&self.targets).insert(process.id, target);
        self.installer.unpark();
        new.iter().for_each(|file| file.announce(process.id, &self.shared.outbox));
        unreadable.into_iter().for_each(|limit| self.shared.outbox.caveat(process.id, limit));
        Ok(if added { Coverage::Extended } else { Coverage::Unchanged })
    }

    /// If the process was armed but could not take the gate, lets go of it and says why.
    pub fn take_failure(&mut self, process: ProcessId) -> Option<Failure> {
        let failure = locked(&*self.target(process)?).failure.take()?;
        locked(&self.targets).remove(&process);
        Some(failure)
    }

    /// Makes a process's allocators fit for probes, by restoring what a killed tracer has left in them.
    pub fn clear_leftovers(&mut self, process: Process) -> Result<()> {
        let Examined { code, lines, .. } = self.planner.examine(process.live_thread, None)?;
        if !sites::is_any_patched(process.live_thread, &code, &lines) {
            return Ok(());
        }
        let mut target = Target::new(process, code, &lines, self.shared.clone())?;
        target
            .adopt_sites(&lines)
            .context("its allocator has been patched, so probes cannot go there")?;
        target.restore();
        Ok(())
    }

    /// Restores the code of a process, unless it has ended, and lets go of it.
    pub fn release(&mut self, process: ProcessId) {
        let removed = locked(&self.targets).remove(&process);
        if let Some(target) = removed {
            locked(&target).restore();
            self.released.insert(process);
        }
    }

    /// Whether the process has the gate, and has exited or called `exec`.
    pub fn has_ended(&self, process: ProcessId) -> bool {
        self.target(process).is_some_and(|target| locked(&target).has_ended())
    }

    pub fn has_released(&self, process: ProcessId) -> bool {
        self.released.contains(process)
    }

    /// No later record counts.
    pub fn stop_all(&self) {
        self.shared.common.stop();
    }

    pub fn release_all(&mut self) {
        let targets = std::mem::take(&mut *locked(&self.targets));
        targets.values().for_each(|target| locked(target).restore());
    }

    pub fn steer(&self, request: &Request) {
        let file = self.target(request.process()).and_then(|target| locked(&target).file());
        file.inspect(|file| file.steer(request));
    }

    pub fn added_memory(&self, process: ProcessId) -> Option<AddedMemory> {
        Some(locked(&*self.target(process)?).added_memory())
    }

    pub fn missing_pool(&self) -> Option<String> {
        self.shared.common.pools().error_message()
    }
}

impl Drop for Gates {
    fn drop(&mut self) {
        self.release_all();
        self.installer.unpark();
    }
}

fn install_gates(targets: Weak<Targets>) {
    raise_priority();
    let (mut count, mut eager_until) = (0, Instant::now());
    while let Some(all) =
        targets.upgrade().map(|all| Vec::from_iter(locked(&all).values().cloned()))
    {
        let mut armed = 0;
        for target in all {
            let mut target = locked(&target);
            if let Err(error) = target.serve() {
                target.fail(error);
            }
            armed += u32::from(target.is_armed());
        }
        if armed > std::mem::replace(&mut count, armed) {
            eager_until = Instant::now() + EAGER_PERIOD;
        }
        thread::park_timeout(match armed {
            0 => Duration::from_secs(1),
            _ if Instant::now() < eager_until => EAGER_INTERVAL,
            _ => PATIENT_INTERVAL + armed * Duration::from_micros(20),
        });
    }
}
