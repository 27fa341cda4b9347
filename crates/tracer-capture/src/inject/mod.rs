//! The gate engine's part in the tracer: gets the gate into a process, leads the allocators' calls to
//! it, and takes that back. It knows nothing of eBPF.

mod controls;
mod fitting;
mod halt;
mod homes;
mod loan;
mod obstacles;
mod x86_64;

use std::{fmt, fs::File, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use rustc_hash::FxHashMap;
use tracer_linux::{
    binary::{Binary, gate::Role},
    procfs::{self, Mapping, Memory, Root},
};

pub use self::{
    controls::{Controls, Setting},
    obstacles::to_putting_in as check_obstacles,
};
use self::{
    detour::{Detour, JUMP_BYTES},
    fitting::{Fitting, Jump},
    loan::{Borrowed, Extent},
    x86_64::{cell, detour},
};
use crate::{
    allocator::{Found, Plan},
    event::CodeAlias,
};

const ATTEMPTS: u32 = 18;

/// A failure that may not happen again.
#[derive(Debug)]
struct Again(&'static str);

impl fmt::Display for Again {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

impl std::error::Error for Again {}

/// `attempt` is told how long it may wait for threads to stop. That is short at first, since those
/// that have stopped wait too.
fn persist<T>(mut attempt: impl FnMut(Duration) -> Result<T>) -> Result<T> {
    let mut number = 0;
    loop {
        match attempt(Duration::from_millis(10 << (number / 3))) {
            Err(error) if error.is::<Again>() && number < ATTEMPTS => number += 1,
            result => return result,
        }
        std::thread::sleep(Duration::from_millis(number.into()));
    }
}

/// A process as it was just seen.
pub struct View<'a> {
    pub pid: u32,
    /// One of its live threads.
    pub task: u32,
    pub root: &'a Root,
    pub code: &'a [(Mapping, Arc<Binary>)],
}

impl View<'_> {
    pub fn has_gate(&self) -> bool {
        self.code.iter().any(|it| it.1.is_gate())
    }

    fn is_in_gate(&self, address: u64) -> bool {
        self.code.iter().any(|it| it.0.range.contains(&address) && it.1.is_gate())
    }

    /// Whether it has preloaded a gate that has yet to look its allocator up.
    pub fn is_binding(&self) -> bool {
        let is_preloaded =
            |it: &(Mapping, Arc<Binary>)| it.1.is_gate() && Role::of(&it.0.path).is_none();
        let unbound = |memory| {
            let fitting = Fitting::plan(self, &Arc::new(memory), &[], false);
            fitting.is_ok_and(|it| it.controls.next().is_none())
        };
        self.code.iter().any(is_preloaded) && Memory::open(self.task).is_ok_and(unbound)
    }
}

/// The allocators of one file, where they are mapped.
pub struct Placed {
    pub binary: Arc<Binary>,
    pub plan: Arc<Plan>,
    /// From the file's addresses to the process's.
    bias: u64,
}

impl Placed {
    /// `None` if the mapping holds no allocator.
    pub fn new(mapping: &Mapping, binary: &Arc<Binary>, plan: Arc<Plan>) -> Option<Self> {
        let first = plan.functions.first()?.function.address;
        let inside = binary.elf.offset_of(first)?.checked_sub(mapping.offset)?;
        let address =
            mapping.range.start.checked_add(inside).filter(|it| mapping.range.contains(it))?;
        Some(Self { binary: binary.clone(), plan, bias: address.wrapping_sub(first) })
    }

    fn address_of(&self, found: &Found) -> u64 {
        // No sum with it overflows, whatever the file says.
        found.function.address.wrapping_add(self.bias) % (1 << 62)
    }

    fn addresses(&self) -> impl Iterator<Item = u64> {
        self.plan.functions.iter().map(|it| self.address_of(it))
    }

    /// Whether any of its functions jumps to a gate. A uprobe there would break the jump.
    pub fn is_redirected(&self, view: &View, memory: &Memory) -> bool {
        let leads_to_gate = |found| {
            let at = Detour::plan(&self.binary, found, self.address_of(found)).ok()?.at;
            cell::destination(at, &memory.read(at, JUMP_BYTES).ok()?)
                .filter(|&it| view.is_in_gate(it))
        };
        view.has_gate() && self.plan.functions.iter().any(|it| leads_to_gate(it).is_some())
    }
}

/// How far a process may be changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Only inside a gate that it has.
    Gentle,
    /// We hold this thread as its ptracer, and no other has run the allocators' code.
    Held(u32),
    /// Its threads may be stopped, and its code changed until [`Gate::close`].
    Halting,
}

/// The gate of one process, in use.
pub struct Gate {
    pid: u32,
    pub controls: Controls,
    /// Its library, and the offset of its no-op in that.
    pub site: (Arc<File>, u64),
    jumps: Vec<Jump>,
    /// The functions whose calls come through its fronts.
    fronted: Vec<u64>,
    restores: bool,
}

/// What came of [`Gates::cover`] beside the gate.
#[derive(Default)]
pub struct Outcome {
    pub aliases: Vec<CodeAlias>,
    /// The longest time for which the process was stopped.
    pub stopped: Duration,
    /// The writable address space that was added to it.
    pub mapped: u64,
}

/// What the gates of all processes share.
pub struct Gates {
    pub setting: Setting,
    /// Those that we have made, by inode. Opening one through its process takes more privilege.
    files: FxHashMap<u64, Arc<File>>,
}

impl Gates {
    pub fn new(setting: Setting) -> Self {
        Self { setting, files: FxHashMap::default() }
    }

    /// Leads the calls of these allocators to the process's gate. After a failure, no call goes there
    /// that did not before.
    pub fn cover(
        &mut self,
        view: &View,
        allocators: &[Placed],
        access: Access,
        outcome: &mut Outcome,
    ) -> Result<Gate> {
        let memory = Arc::new(Memory::open(view.task).context("its memory cannot be written without CAP_SYS_PTRACE and, for another user's, CAP_DAC_OVERRIDE")?);
        let (mut fitting, site) = persist(|patience| {
            let fitting = Fitting::plan(view, &memory, allocators, self.setting.every_call)?;
            let known = fitting.homes.mapping.as_ref().map(|it| self.file_of(view, it));
            let mut file = known.transpose()?;
            ensure!(
                file.is_none() || !fitting.controls.is_taken(self.setting.owner)?,
                "another tracer is using its gate"
            );
            let mut mapped = |extent: &Extent, new: File| {
                outcome.mapped += extent.data.end - extent.data.start;
                if extent.role == Role::Gate {
                    let inode = new.metadata().map_or(0, |it| it.ino());
                    file = Some(self.files.entry(inode).insert_entry(Arc::new(new)).get().clone());
                }
            };
            change(view, &fitting, access, patience, &mut mapped, &mut outcome.stopped)?;
            let site = (file.context("the gate was not mapped")?, fitting.homes.layout.site);
            Ok((fitting, site))
        })?;
        self.files.retain(|_, file| Arc::strong_count(file) > 1);
        let mut fronted = Vec::new();
        if let Some(routes) = fitting.routes {
            fitting.controls.route(routes)?;
            fronted.extend(fitting.controls.next().into_iter().flatten());
        }
        outcome.aliases.append(&mut fitting.aliases);
        let Fitting { controls, jumps, .. } = fitting;
        Ok(Gate {
            pid: view.pid,
            controls,
            site,
            jumps,
            fronted,
            restores: access == Access::Halting,
        })
    }

    fn file_of(&self, view: &View, mapping: &Mapping) -> Result<Arc<File>> {
        let made =
            self.files.get(&mapping.file.inode).filter(|_| Role::of(&mapping.path).is_some());
        let open = || view.root.open_mapped(mapping).map(Arc::new);
        made.cloned().map_or_else(open, Ok).context("the file of its gate cannot be opened")
    }
}

fn change(
    view: &View,
    fitting: &Fitting,
    access: Access,
    patience: Duration,
    mapped: &mut (dyn FnMut(&Extent, File) + Send),
    longest: &mut Duration,
) -> Result<()> {
    let memory = &*fitting.controls.memory;
    let maps = !fitting.homes.missing.is_empty();
    match access {
        _ if fitting.is_gentle() => fitting.write_cells(),
        Access::Gentle => match &fitting.unreached {
            Some(file) if fitting.homes.mapping.is_some() => {
                bail!(
                    "not every call of the allocator in {file} passes the gate that it has, and only --engine gate changes code"
                )
            }
            _ => bail!("its gate is of another release; write it anew with `tracer gate install`"),
        },
        Access::Held(task) => {
            let mut borrowed = Borrowed::new(task, memory);
            if maps {
                obstacles::to_mapping(task, true)?;
                borrowed.leave_syscall()?;
            }
            fitting.carry_out(&mut borrowed, &[], mapped)
        }
        Access::Halting => {
            obstacles::to_stopping(view.pid)?;
            if maps {
                obstacles::to_mapping(view.task, false)?;
            }
            let (result, stopped) = halt::while_stopped(view.pid, patience, |threads| {
                // io_uring's workers have no code of their own.
                let idle = threads.iter().find(|it| it.signal == 0 && it.registers.ip() != 0);
                let Some(idle) = idle else { bail!(Again("it gets one signal after another")) };
                if maps {
                    // Each thread has a filter of its own.
                    obstacles::to_mapping(idle.task, false)?;
                }
                fitting.carry_out(&mut Borrowed::new(idle.task, memory), threads, mapped)
            });
            *longest = stopped.max(*longest);
            result
        }
    }
}

impl Gate {
    /// Whether the allocators' calls come here. A file that is loaded again has its own code back.
    pub fn covers(&self, placed: &Placed) -> bool {
        placed.addresses().next().is_some_and(|first| {
            let jump = self.jumps.iter().filter(|it| it.at >= first).min_by_key(|it| it.at);
            let is_near = |it: &Jump| it.at - first < detour::LONGEST_START;
            self.fronted.contains(&first)
                || jump.is_some_and(|it| is_near(it) && it.is_in(&self.controls.memory))
        })
    }

    /// Takes over what was done later in the same process.
    pub fn absorb(&mut self, later: Self) {
        self.jumps.retain(|known| later.jumps.iter().all(|it| it.at != known.at));
        self.jumps.extend(later.jumps);
        self.fronted.extend(later.fronted);
    }

    /// Lets calls go their own way again, and returns for how long the process was stopped for that.
    /// Where the jumps stay, the gate samples nothing once its probe is gone.
    pub fn close(self) -> Result<Duration> {
        let (memory, mut longest) = (&self.controls.memory, Duration::ZERO);
        if !self.fronted.is_empty() {
            // It fails only where the program has ended.
            let _ = self.controls.unroute();
        }
        let written = || self.jumps.iter().filter(|it| self.restores && it.is_in(memory));
        persist(|patience| {
            if written().next().is_none() || procfs::has_ended(self.pid) {
                return Ok(());
            }
            obstacles::to_stopping(self.pid)?;
            let (result, stopped) = halt::while_stopped(self.pid, patience, |_| {
                Ok(written().try_for_each(|it| memory.write(it.at, &it.original))?)
            });
            longest = longest.max(stopped);
            result.or_else(|error| if written().next().is_none() { Ok(()) } else { Err(error) })
        })?;
        Ok(longest)
    }
}
