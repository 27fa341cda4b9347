//! All that has to change in a process for its allocators' calls to pass the gate. It is worked out
//! in full before the first change.

use std::{collections::BTreeMap, ffi::OsStr, fs::File, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use tracer_common::{gate::FRONTS, site::Op};
use tracer_format::recording::Allocator;
use tracer_linux::{procfs::Memory, sys::ptrace};

use super::{
    Again, Placed, View,
    cell::{self, Check, Recipe, Trampoline},
    controls::Controls,
    detour::{Detour, JUMP_BYTES},
    halt::Stopped,
    homes::{Homes, own_layout},
    loan::{Borrowed, Extent, Slack},
};
use crate::{allocator::Found, event::CodeAlias};

/// A change to an allocator's code.
#[derive(Clone)]
pub struct Jump {
    pub at: u64,
    pub bytes: [u8; JUMP_BYTES],
    /// The file's.
    pub original: [u8; JUMP_BYTES],
}

impl Jump {
    pub fn is_in(&self, memory: &Memory) -> bool {
        memory.get(self.at).is_ok_and(|now: [u8; JUMP_BYTES]| now == self.bytes)
    }
}

/// A jump that has yet to be written.
struct Pending {
    jump: Jump,
    /// The function's address, and the bytes that were found there.
    found: (u64, Vec<u8>),
}

pub struct Fitting {
    pub homes: Homes,
    pub controls: Controls,
    pub jumps: Vec<Jump>,
    pub aliases: Vec<CodeAlias>,
    /// For the fronts of a preloaded gate, if they are used.
    pub routes: Option<[u64; FRONTS.len()]>,
    /// The first allocator whose code has to change.
    pub unreached: Option<String>,
    pending: Vec<Pending>,
    /// From each instruction that begins inside a pending jump to its copy.
    moves: BTreeMap<u64, u64>,
    slack: Option<Slack>,
}

impl Fitting {
    pub fn plan(
        view: &View,
        memory: &Arc<Memory>,
        allocators: &[Placed],
        every_call: bool,
    ) -> Result<Self> {
        let near = allocators.iter().flat_map(Placed::addresses).next().unwrap_or(0);
        let homes = Homes::of(view, memory, near)?;
        let (address, site) = (homes.base + homes.layout.memory, homes.base + homes.layout.site);
        let controls = Controls { memory: memory.clone(), address, site };
        let next = controls.next().filter(|_| homes.mapping.is_some());
        let (jumps, aliases, routes, unreached, pending, moves, slack) = Default::default();
        let mut fitting =
            Self { homes, controls, jumps, aliases, routes, unreached, pending, moves, slack };
        for placed in allocators {
            let fronts = next.filter(|next| placed.addresses().all(|it| next.contains(&it)));
            let fronts = fronts.filter(|_| !placed.is_redirected(view, memory));
            fitting.add(view, placed, fronts, every_call)?;
        }
        if !fitting.homes.missing.is_empty() {
            fitting.slack = Some(Slack::find(view, memory, own_layout()?)?);
        }
        Ok(fitting)
    }

    fn add(
        &mut self,
        view: &View,
        placed: &Placed,
        fronts: Option<[u64; FRONTS.len()]>,
        every_call: bool,
    ) -> Result<()> {
        let Placed { binary, plan, .. } = placed;
        ensure!(
            !binary.elf.is_static || plan.allocators.iter().any(|&it| it != Allocator::Custom),
            "{} has no C library that we know, so its threads cannot be told apart",
            binary.path.display()
        );
        // A cell comes before those that lead to it.
        let mut functions: Vec<_> = plan.functions.iter().collect();
        functions.sort_by_key(|it| (it.signature.throws, it.signature.op == Op::Realloc));
        let (mut originals, mut mallocs) = (BTreeMap::new(), BTreeMap::new());
        for found in functions {
            let function = placed.address_of(found);
            let mut add = || {
                let twin = found.signature.throws.then(|| twin_of(placed, found)).transpose()?;
                let detour = fronts.is_none().then(|| Detour::plan(binary, found, function));
                let detour = detour.transpose()?;
                let cell = self.homes.cell(&Recipe {
                    function,
                    site: found.site(),
                    check: if every_call {
                        Check::Never
                    } else {
                        check(found, twin, mallocs.get(&found.allocator).copied())
                    },
                    detour: detour.as_ref(),
                    twin: twin.map(|(it, swapped)| (originals[&it.function.address], swapped)),
                    door: self.homes.base + self.homes.layout.door,
                    memory: self.controls.address,
                })?;
                detour.map_or(Ok(()), |it| self.redirect(view, placed, found, &it, &cell))?;
                anyhow::Ok(cell)
            };
            let cell = add().with_context(|| {
                format!("{} in {} cannot be redirected", found.name, binary.path.display())
            })?;
            if let Some(next) = fronts {
                let routes = self.routes.get_or_insert(next).iter_mut();
                routes.filter(|it| **it == function).for_each(|it| *it = cell.entrance());
            }
            if found.is_leaf() && !found.site().counted {
                mallocs.insert(found.allocator, fronts.map_or(function, |_| cell.entrance()));
            }
            originals.insert(found.function.address, cell.original());
            self.aliases.extend(cell.aliases);
        }
        Ok(())
    }

    fn redirect(
        &mut self,
        view: &View,
        placed: &Placed,
        found: &Found,
        detour: &Detour,
        cell: &Trampoline,
    ) -> Result<()> {
        let (function, at) = (placed.address_of(found), detour.at);
        let offset = placed.binary.elf.offset_of(found.function.address).unwrap_or(0);
        let mut pools = placed.plan.pools.iter().flat_map(|pool| &pool.probes);
        let is_inside = |it: u64| it.wrapping_sub(offset) < detour.bytes.len() as u64;
        ensure!(!pools.any(|it| is_inside(it.offset)), "a pool's probe is on it");
        let last = at + JUMP_BYTES as u64;
        let overlaps = |it: &Jump| it.at < last && function < it.at + JUMP_BYTES as u64;
        ensure!(!self.jumps.iter().any(overlaps), "it begins inside another function");

        let place = (at - function) as usize..(last - function) as usize;
        let now = self.controls.memory.read(function, detour.bytes.len())?;
        let jump = Jump { at, bytes: cell.jump, original: detour.bytes[place.clone()].try_into()? };
        let mut restored = now.clone();
        if cell::destination(at, &now[place.clone()]).is_some_and(|it| view.is_in_gate(it)) {
            restored[place.clone()].copy_from_slice(&jump.original);
        }
        ensure!(restored == detour.bytes, "another tool has a probe or a patch on it");
        if now[place] != jump.bytes {
            self.unreached.get_or_insert_with(|| placed.binary.path.display().to_string());
            self.moves.extend(detour.inner_starts().filter_map(|it| Some((it, cell.copy_of(it)?))));
            self.pending.push(Pending { jump: jump.clone(), found: (function, now) });
        }
        self.jumps.push(jump);
        Ok(())
    }

    /// Whether the gate is there, and no code of the process's own has to change.
    pub fn is_gentle(&self) -> bool {
        self.homes.missing.is_empty() && self.pending.is_empty()
    }

    pub fn write_cells(&self) -> Result<()> {
        let write = |(address, bytes): &(u64, Vec<u8>)| self.controls.memory.write(*address, bytes);
        self.homes.unwritten.iter().try_for_each(write).context("the gate cannot be written to")
    }

    /// Makes every change, the jumps last. `stopped` are the threads that may have run the
    /// allocators' code. `mapped` hears of each new mapping.
    pub fn carry_out(
        &self,
        borrowed: &mut Borrowed,
        stopped: &[Stopped],
        mapped: &mut dyn FnMut(&Extent, File),
    ) -> Result<()> {
        let memory = &self.controls.memory;
        for Pending { found: (address, bytes), .. } in &self.pending {
            if memory.read(*address, bytes.len()).ok().as_ref() != Some(bytes) {
                bail!(Again("its allocator's code keeps changing"));
            }
        }
        let (inner, mut buffer): (Vec<_>, _) = (self.moves.keys().copied().collect(), Vec::new());
        if stopped.iter().any(|it| it.may_return_to(&inner, &mut buffer)) {
            bail!(Again("a signal handler has interrupted its allocator, and does not return"));
        }
        for (extent, slack) in self.homes.missing.iter().zip(self.slack.iter().cycle()) {
            mapped(extent, borrowed.map(extent, own_layout()?, slack)?);
        }
        self.write_cells()?;
        for thread in stopped {
            if let Some(&ip) = self.moves.get(&thread.registers.ip()) {
                ptrace::set_registers(thread.task, thread.registers.at(ip))?;
            }
        }
        let write = |it: &Pending| memory.write(it.jump.at, &it.jump.bytes);
        let written = self.pending.iter().take_while(|it| write(it).is_ok()).count();
        if written < self.pending.len() {
            for Pending { found: (address, bytes), .. } in &self.pending[..written] {
                memory.write(*address, bytes)?;
            }
            bail!("the kernel does not let its code be changed");
        }
        Ok(())
    }
}

/// Only in these allocators' own libraries is `new` known to do no more than its twin.
fn twin_of<'a>(placed: &'a Placed, found: &Found) -> Result<(&'a Found, bool)> {
    let name = placed.binary.path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    let is_known =
        ["libjemalloc", "libtcmalloc", "libmimalloc"].iter().any(|it| name.starts_with(it));
    let twin = found.twin(&placed.plan.functions).filter(|_| is_known);
    twin.context("an exception may pass through it")
}

/// A call that is let through is not marked as under way, so no call inside it may count.
fn check(found: &Found, twin: Option<(&Found, bool)>, malloc: Option<u64>) -> Check {
    match twin {
        _ if found.allocator == Allocator::Custom => Check::Never,
        _ if found.signature.op == Op::Free => Check::Filter,
        _ if twin.map_or(found, |it| it.0).is_leaf() => Check::Countdown,
        _ => malloc.filter(|_| found.is_leaf_with_block()).map_or(Check::Never, Check::Both),
    }
}
