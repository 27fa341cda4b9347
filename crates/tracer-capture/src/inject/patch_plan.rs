//! Plans and applies the changes that redirect a process's allocator calls to the gate. The whole
//! plan is worked out before the first change, so a function that cannot be redirected leaves the
//! process untouched.

use std::{collections::BTreeMap, ffi::OsStr, fs::File, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use tracer_common::{gate::INTERPOSERS, site::Op};
use tracer_format::recording::Allocator;
use tracer_linux::{procfs::Memory, sys::ptrace};

use super::{
    control::GateControl,
    gate_mappings::{GateMappings, embedded_layout},
    remote_syscall::{CodeCave, NewMapping, RemoteThread},
    retry::Transient,
    stop_threads::StoppedThread,
    view::{MappedAllocators, ProcessView},
};
use crate::{
    allocator::{AllocatorFunction, NothrowVariant},
    arch::{self, InlineCheck, JUMP_BYTES, NothrowTarget, PatchSite, Trampoline, TrampolineSpec},
    event::CodeAlias,
};

/// A jump from an allocator function to its trampoline.
#[derive(Clone)]
pub struct Jump {
    pub at: u64,
    pub bytes: [u8; JUMP_BYTES],
    /// The bytes that the file has at this address.
    pub original: [u8; JUMP_BYTES],
}

impl Jump {
    /// Whether the jump is currently present in the process.
    pub fn is_applied(&self, memory: &Memory) -> bool {
        memory.get(self.at).is_ok_and(|now: [u8; JUMP_BYTES]| now == self.bytes)
    }
}

/// A jump that has yet to be written.
struct PendingJump {
    jump: Jump,
    /// The function's address.
    function: u64,
    /// The function's first bytes when the plan was made.
    prologue: Vec<u8>,
}

/// Everything that has to be mapped and written in one process.
pub struct PatchPlan {
    pub mappings: GateMappings,
    pub control: GateControl,
    /// All jumps, including those that the process already has.
    pub jumps: Vec<Jump>,
    pub aliases: Vec<CodeAlias>,
    /// The jump targets for the interposers of a preloaded gate, if the plan uses them.
    pub routes: Option<[u64; INTERPOSERS.len()]>,
    /// The path of the first file whose code has to be patched.
    pub first_patched_file: Option<String>,
    pending: Vec<PendingJump>,
    /// Maps each instruction that begins inside a pending jump to its copy in the trampoline.
    relocated: BTreeMap<u64, u64>,
    /// Where the stub goes, if anything has to be mapped.
    code_cave: Option<CodeCave>,
}

impl PatchPlan {
    pub fn plan(
        view: &ProcessView,
        memory: &Arc<Memory>,
        allocators: &[MappedAllocators],
        every_call: bool,
    ) -> Result<Self> {
        let near = allocators.iter().flat_map(MappedAllocators::addresses).next().unwrap_or(0);
        let mappings = GateMappings::of(view, memory, near)?;
        let (address, site) =
            (mappings.base + mappings.layout.memory, mappings.base + mappings.layout.site);
        let control = GateControl { memory: memory.clone(), address, site };
        let next = control.next().filter(|_| mappings.mapping.is_some());
        let (jumps, aliases, routes, first_patched_file, pending, relocated, code_cave) =
            Default::default();
        let mut patches = Self {
            mappings,
            control,
            jumps,
            aliases,
            routes,
            first_patched_file,
            pending,
            relocated,
            code_cave,
        };
        for placed in allocators {
            // Interposers suffice if they forward to all of these functions, and none is patched
            // already.
            let interposed = next.filter(|next| placed.addresses().all(|it| next.contains(&it)));
            let interposed = interposed.filter(|_| !placed.is_redirected(view, memory));
            patches.add(view, placed, interposed, every_call)?;
        }
        if !patches.mappings.missing.is_empty() {
            patches.code_cave = Some(CodeCave::find(view, memory, embedded_layout()?)?);
        }
        Ok(patches)
    }

    /// Plans the trampolines for one file. `interposed` holds the functions that the interposers
    /// forward to, or is `None` if the file's code has to be patched.
    fn add(
        &mut self,
        view: &ProcessView,
        placed: &MappedAllocators,
        interposed: Option<[u64; INTERPOSERS.len()]>,
        every_call: bool,
    ) -> Result<()> {
        let MappedAllocators { binary, plan, .. } = placed;
        ensure!(
            !binary.elf.is_static || plan.allocators.iter().any(|&it| it != Allocator::Custom),
            "{} has no C library that tracer recognizes, so its threads cannot be told apart",
            binary.path.display()
        );
        // The trampolines of `realloc` and `operator new` refer to others, so those come first.
        let mut functions: Vec<_> = plan.functions.iter().collect();
        functions.sort_by_key(|it| (it.signature.throws, it.signature.op == Op::Realloc));
        let (mut originals, mut mallocs) = (BTreeMap::new(), BTreeMap::new());
        for found in functions {
            let function = placed.address_of(found);
            let mut add = || {
                let nothrow = found
                    .signature
                    .throws
                    .then(|| nothrow_variant_of(placed, found))
                    .transpose()?;
                let patch_site = interposed.is_none().then(|| placed.patch_site(found));
                let patch_site = patch_site.transpose()?;
                let trampoline = self.mappings.trampoline(&TrampolineSpec {
                    function,
                    site: found.site(),
                    check: if every_call {
                        InlineCheck::AlwaysSlow
                    } else {
                        choose_check(found, nothrow, mallocs.get(&found.allocator).copied())
                    },
                    patch_site: patch_site.as_ref(),
                    nothrow: nothrow.map(|NothrowVariant { found, swapped }| NothrowTarget {
                        address: originals[&found.function.address],
                        swapped,
                    }),
                    slow_path: self.mappings.base + self.mappings.layout.slow_path,
                    memory: self.control.address,
                })?;
                patch_site
                    .map_or(Ok(()), |it| self.redirect(view, placed, found, &it, &trampoline))?;
                anyhow::Ok(trampoline)
            };
            let trampoline = add().with_context(|| {
                format!("{} in {} cannot be redirected", found.name, binary.path.display())
            })?;
            if let Some(next) = interposed {
                let routes = self.routes.get_or_insert(next).iter_mut();
                routes.filter(|it| **it == function).for_each(|it| *it = trampoline.fast_path());
            }
            if found.is_leaf() && !found.site().counted {
                mallocs.insert(
                    found.allocator,
                    interposed.map_or(function, |_| trampoline.fast_path()),
                );
            }
            originals.insert(found.function.address, trampoline.original());
            self.aliases.extend(trampoline.aliases);
        }
        Ok(())
    }

    /// Plans the jump from one function to its trampoline.
    fn redirect(
        &mut self,
        view: &ProcessView,
        placed: &MappedAllocators,
        found: &AllocatorFunction,
        patch_site: &PatchSite,
        trampoline: &Trampoline,
    ) -> Result<()> {
        let (function, at) = (placed.address_of(found), patch_site.at);
        let offset = placed.binary.elf.offset_of(found.function.address).unwrap_or(0);
        let mut pools = placed.plan.pools.iter().flat_map(|pool| &pool.probes);
        let is_inside = |it: u64| it.wrapping_sub(offset) < patch_site.bytes.len() as u64;
        ensure!(!pools.any(|it| is_inside(it.offset)), "a pool's probe is on the function");
        let last = at + JUMP_BYTES as u64;
        let overlaps = |it: &Jump| it.at < last && function < it.at + JUMP_BYTES as u64;
        ensure!(!self.jumps.iter().any(overlaps), "the function overlaps another");

        let place = (at - function) as usize..(last - function) as usize;
        let now = self.control.memory.read(function, patch_site.bytes.len())?;
        let jump = Jump {
            at,
            bytes: trampoline.jump,
            original: patch_site.bytes[place.clone()].try_into()?,
        };
        // Apart from a jump that an earlier tracer left, the code must match the file.
        let mut restored = now.clone();
        if arch::jump_target(at, &now[place.clone()]).is_some_and(|it| view.is_in_gate(it)) {
            restored[place.clone()].copy_from_slice(&jump.original);
        }
        ensure!(
            restored == patch_site.bytes,
            "another tool has a probe or a patch on the function"
        );
        if now[place] != jump.bytes {
            self.first_patched_file.get_or_insert_with(|| placed.binary.path.display().to_string());
            self.relocated.extend(
                patch_site.inner_starts().filter_map(|it| Some((it, trampoline.copy_of(it)?))),
            );
            self.pending.push(PendingJump { jump: jump.clone(), function, prologue: now });
        }
        self.jumps.push(jump);
        Ok(())
    }

    /// Whether the gate is already mapped and none of the process's own code has to change.
    pub fn changes_only_gate(&self) -> bool {
        self.mappings.missing.is_empty() && self.pending.is_empty()
    }

    pub fn write_trampolines(&self) -> Result<()> {
        let write = |it: &Trampoline| self.control.memory.write(it.address, &it.bytes);
        self.mappings.unwritten.iter().try_for_each(write).context("the gate cannot be written to")
    }

    /// Makes every change, and writes the jumps last. `stopped` holds the threads that may have run
    /// the allocators' code. `mapped` is called for each new mapping.
    pub fn apply(
        &self,
        remote: &mut RemoteThread,
        stopped: &[StoppedThread],
        mapped: &mut dyn FnMut(&NewMapping, File),
    ) -> Result<()> {
        let memory = &self.control.memory;
        for PendingJump { function, prologue, .. } in &self.pending {
            if memory.read(*function, prologue.len()).ok().as_ref() != Some(prologue) {
                bail!(Transient("the allocator's code keeps changing"));
            }
        }
        // A signal handler that returned into the middle of a jump would crash the process.
        let (inner, mut buffer): (Vec<_>, _) =
            (self.relocated.keys().copied().collect(), Vec::new());
        if stopped.iter().any(|it| it.may_return_to(&inner, &mut buffer)) {
            bail!(Transient("a signal handler has interrupted the allocator and does not return"));
        }
        for (new_mapping, code_cave) in
            self.mappings.missing.iter().zip(self.code_cave.iter().cycle())
        {
            mapped(new_mapping, remote.map(new_mapping, embedded_layout()?, code_cave)?);
        }
        self.write_trampolines()?;
        // A thread that is stopped in the middle of a future jump resumes in the trampoline.
        for thread in stopped {
            if let Some(&ip) = self.relocated.get(&thread.registers.ip()) {
                ptrace::set_registers(thread.task, thread.registers.at(ip))?;
            }
        }
        let write = |it: &PendingJump| memory.write(it.jump.at, &it.jump.bytes);
        let written = self.pending.iter().take_while(|it| write(it).is_ok()).count();
        if written < self.pending.len() {
            for PendingJump { function, prologue, .. } in &self.pending[..written] {
                memory.write(*function, prologue)?;
            }
            bail!("the kernel does not allow writing to the process's code");
        }
        Ok(())
    }
}

/// The function to call in place of a throwing `operator new`. Only in these allocators' own
/// libraries is `new` known to do nothing more than its non-throwing variant.
fn nothrow_variant_of<'a>(
    placed: &'a MappedAllocators,
    found: &AllocatorFunction,
) -> Result<NothrowVariant<'a>> {
    let name = placed.binary.path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    let is_known =
        ["libjemalloc", "libtcmalloc", "libmimalloc"].iter().any(|it| name.starts_with(it));
    let nothrow = found.nothrow_variant(&placed.plan.functions).filter(|_| is_known);
    nothrow.context("an exception may pass through the function")
}

/// Chooses a function's inline check. The fast path does not mark the thread as inside an allocator
/// call, so a nested allocation would be counted twice. An allocating function therefore gets a
/// fast path only if it makes no nested allocation.
fn choose_check(
    found: &AllocatorFunction,
    nothrow: Option<NothrowVariant>,
    malloc: Option<u64>,
) -> InlineCheck {
    match nothrow {
        _ if found.allocator == Allocator::Custom => InlineCheck::AlwaysSlow,
        _ if found.signature.op == Op::Free => InlineCheck::Filter,
        _ if nothrow.map_or(found, |variant| variant.found).is_leaf() => InlineCheck::Countdown,
        _ => malloc
            .filter(|_| found.is_leaf_realloc())
            .map_or(InlineCheck::AlwaysSlow, InlineCheck::Both),
    }
}
