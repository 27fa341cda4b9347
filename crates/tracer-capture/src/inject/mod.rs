//! Installs the gate in a process, redirects the allocators' calls to it, and removes the
//! redirection afterwards. Nothing here depends on eBPF.
//!
//! An installation has these steps:
//!
//! - `patch_plan` works out every change in advance, with `gate_mappings` choosing the addresses.
//! - `preconditions` refuses a process that the changes could harm.
//! - `stop_threads` stops the process, unless it is held at launch or only the gate has to change.
//! - `remote_syscall` makes one of its threads map the gate's library.
//! - The plan writes the trampolines, and finally the jumps to them.
//! - `control` configures the gate while the process runs.

mod at_exec;
mod control;
mod gate_mappings;
mod patch_plan;
mod preconditions;
mod remote_syscall;
mod retry;
mod stop_threads;
mod view;

use std::{fs::File, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use tracer_linux::{
    binary::{Binary, gate::Role},
    procfs::{self, Mapping, Memory},
};

pub use self::{
    at_exec::inject_at_exec,
    control::{GateConfig, GateControl},
    gate_mappings::free_address_near,
    preconditions::check_preconditions,
    view::{MappedAllocators, ProcessView},
};
use self::{
    patch_plan::{Jump, PatchPlan},
    remote_syscall::{NewMapping, RemoteThread},
    retry::{Transient, retry},
    stop_threads::Timed,
};
use crate::{arch::MAX_PROLOGUE_BYTES, event::CodeAlias};

const NEEDS_CAPABILITIES: &str = "writing to the process's memory needs CAP_SYS_PTRACE and, for \
                                  another user's process, CAP_DAC_OVERRIDE";

/// Which changes may be made to a process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only a gate that the process already has may be written to.
    GateOnly,
    /// We are the ptracer of this stopped thread, and no other thread has run the allocators' code.
    Held(u32),
    /// The process's threads may be stopped, and its code may be patched until [`Gate::close`].
    StopThreads,
}

/// The gate that is installed in one process.
pub struct Gate {
    pid: u32,
    pub control: GateControl,
    pub library: Arc<File>,
    /// The offset in `library` of the no-op on which the uprobe goes.
    pub report_offset: u64,
    jumps: Vec<Jump>,
    /// The addresses of the functions whose calls arrive through the gate's interposers.
    interposed: Vec<u64>,
    /// Whether [`Self::close`] restores the patched code.
    restores_code: bool,
}

/// The side effects of an installation. They are filled in even if the installation fails.
#[derive(Default)]
pub struct InstallEffects {
    pub aliases: Vec<CodeAlias>,
    /// The longest time for which the process was stopped.
    pub stopped: Duration,
    /// How many bytes of writable address space were added to the process.
    pub mapped: u64,
}

/// Installs gates, and holds the state that the gates of all processes share.
pub struct GateInstaller {
    pub config: GateConfig,
    /// The memfds of the gates that we mapped, by inode. They are kept open because reopening one
    /// through `/proc` takes more privilege.
    files: FxHashMap<u64, Arc<File>>,
}

impl GateInstaller {
    pub fn new(config: GateConfig) -> Self {
        Self { config, files: FxHashMap::default() }
    }

    /// Redirects the calls of `allocators` to the process's gate, and maps a gate if there is none.
    /// A failure leaves no new call redirected.
    pub fn install(
        &mut self,
        view: &ProcessView,
        allocators: &[MappedAllocators],
        access: Access,
        effects: &mut InstallEffects,
    ) -> Result<Gate> {
        let memory = Arc::new(Memory::open(view.task).context(NEEDS_CAPABILITIES)?);
        let (mut patches, library) = retry(|timeout| {
            let patches = PatchPlan::plan(view, &memory, allocators, self.config.every_call)?;
            let known = patches.mappings.mapping.as_ref().map(|it| self.file_of(view, it));
            let mut file = known.transpose()?;
            ensure!(
                file.is_none() || !patches.control.is_taken(self.config.owner)?,
                "another tracer is using the process's gate"
            );
            let mut mapped = |new_mapping: &NewMapping, new: File| {
                effects.mapped += new_mapping.data.end - new_mapping.data.start;
                if new_mapping.role == Role::Gate {
                    let inode = new.metadata().map_or(0, |it| it.ino());
                    file = Some(self.files.entry(inode).insert_entry(Arc::new(new)).get().clone());
                }
            };
            apply_plan(view, &patches, access, timeout, &mut mapped, &mut effects.stopped)?;
            Ok((patches, file.context("the gate was not mapped")?))
        })?;
        self.files.retain(|_, file| Arc::strong_count(file) > 1);
        let mut interposed = Vec::new();
        if let Some(routes) = patches.routes {
            patches.control.route(routes)?;
            interposed.extend(patches.control.next().into_iter().flatten());
        }
        effects.aliases.append(&mut patches.aliases);
        let report_offset = patches.mappings.layout.site;
        let PatchPlan { control, jumps, .. } = patches;
        Ok(Gate {
            pid: view.pid,
            control,
            library,
            report_offset,
            jumps,
            interposed,
            restores_code: access == Access::StopThreads,
        })
    }

    fn file_of(&self, view: &ProcessView, mapping: &Mapping) -> Result<Arc<File>> {
        let made =
            self.files.get(&mapping.file.inode).filter(|_| Role::of(&mapping.path).is_some());
        let open = || view.root.open_mapped(mapping).map(Arc::new);
        made.cloned()
            .map_or_else(open, Ok)
            .context("the file of the process's gate cannot be opened")
    }
}

/// Applies the plan by the least intrusive means that `access` allows. `longest_stop` is raised to
/// the time for which the process was stopped.
fn apply_plan(
    view: &ProcessView,
    patches: &PatchPlan,
    access: Access,
    timeout: Duration,
    mapped: &mut (dyn FnMut(&NewMapping, File) + Send),
    longest_stop: &mut Duration,
) -> Result<()> {
    let memory = &*patches.control.memory;
    let needs_mapping = !patches.mappings.missing.is_empty();
    match access {
        _ if patches.changes_only_gate() => patches.write_trampolines(),
        Access::GateOnly => match &patches.first_patched_file {
            Some(file) if patches.mappings.mapping.is_some() => {
                bail!(
                    "some calls of the allocator in {file} bypass the process's gate, and only \
                     --engine gate patches code"
                )
            }
            _ => bail!(
                "the process's gate is from another release; reinstall it with \
                 `tracer gate install`"
            ),
        },
        Access::Held(task) => {
            let mut remote = RemoteThread::new(task, memory);
            if needs_mapping {
                preconditions::check_can_map(task, true)?;
                remote.leave_syscall()?;
            }
            patches.apply(&mut remote, &[], mapped)
        }
        Access::StopThreads => {
            preconditions::check_can_stop(view.pid)?;
            if needs_mapping {
                preconditions::check_can_map(view.task, false)?;
            }
            let Timed { result, stopped } =
                stop_threads::while_stopped(view.pid, timeout, |threads| {
                    // io_uring workers run no user code, and have an instruction pointer of zero.
                    let idle = threads.iter().find(|it| it.signal == 0 && it.registers.ip() != 0);
                    let Some(idle) = idle else {
                        bail!(Transient("every thread keeps receiving signals"))
                    };
                    if needs_mapping {
                        // Seccomp filters are per thread, so check the thread that will be used.
                        preconditions::check_can_map(idle.task, false)?;
                    }
                    patches.apply(&mut RemoteThread::new(idle.task, memory), threads, mapped)
                });
            *longest_stop = stopped.max(*longest_stop);
            result
        }
    }
}

impl ProcessView<'_> {
    /// Whether the process has a preloaded gate that has not yet looked up the allocator's
    /// functions.
    pub fn is_gate_starting(&self) -> bool {
        let is_preloaded = |(mapping, binary): &(Mapping, Arc<Binary>)| {
            binary.is_gate() && Role::of(&mapping.path).is_none()
        };
        let unbound = |memory| {
            let patches = PatchPlan::plan(self, &Arc::new(memory), &[], false);
            patches.is_ok_and(|it| it.control.next().is_none())
        };
        self.code.iter().any(is_preloaded) && Memory::open(self.task).is_ok_and(unbound)
    }
}

impl Gate {
    /// Whether the calls of these allocators still reach this gate. A library that was unloaded and
    /// loaded again has lost its patches.
    pub fn covers(&self, placed: &MappedAllocators) -> bool {
        placed.addresses().next().is_some_and(|first| {
            let jump = self.jumps.iter().filter(|it| it.at >= first).min_by_key(|it| it.at);
            let is_near = |it: &Jump| it.at - first < MAX_PROLOGUE_BYTES;
            self.interposed.contains(&first)
                || jump.is_some_and(|it| is_near(it) && it.is_applied(&self.control.memory))
        })
    }

    /// Merges in a later installation in the same process.
    pub fn merge(&mut self, later: Self) {
        self.jumps.retain(|known| later.jumps.iter().all(|it| it.at != known.at));
        self.jumps.extend(later.jumps);
        self.interposed.extend(later.interposed);
    }

    /// Stops redirecting calls, and returns how long the process was stopped for that. If the jumps
    /// stay in place, the gate samples nothing once its uprobe is gone.
    pub fn close(self) -> Result<Duration> {
        let (memory, mut longest_stop) = (&self.control.memory, Duration::ZERO);
        if !self.interposed.is_empty() {
            // This fails only if the process has exited.
            let _ = self.control.unroute();
        }
        let written = || self.jumps.iter().filter(|it| self.restores_code && it.is_applied(memory));
        retry(|timeout| {
            if written().next().is_none() || procfs::has_ended(self.pid) {
                return Ok(());
            }
            preconditions::check_can_stop(self.pid)?;
            let Timed { result, stopped } = stop_threads::while_stopped(self.pid, timeout, |_| {
                Ok(written().try_for_each(|it| memory.write(it.at, &it.original))?)
            });
            longest_stop = longest_stop.max(stopped);
            result.or_else(|error| if written().next().is_none() { Ok(()) } else { Err(error) })
        })?;
        Ok(longest_stop)
    }
}
