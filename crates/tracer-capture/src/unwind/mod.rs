//! Turns registers and a copied stack into frames, each a module and a file offset.

mod space;
mod tree;
mod x86_64;

use std::{
    collections::{BTreeMap, hash_map::Entry},
    ops::Range,
    sync::Arc,
};

use rustc_hash::FxHashMap;
use tracer_format::{
    ids::{FrameId, ProcessId, StackId},
    recording::Stacks,
};
use tracer_linux::binary::{Binary, CodeLocation, Rule};

use self::{
    arch::{Frame, Stepper},
    space::Space,
    tree::Tree,
    x86_64 as arch,
};
use crate::event::{CodeAlias, StackCopy};

/// The loader's and musl's first frames have no unwind entry to say that they are the first. They
/// lie this close to the top of the stack.
const NEAR_TOP: u64 = 256;
/// The places in code that are told apart. A stack that leads to a further one is lost from there.
const MAX_PLACES: u32 = 1 << 21;

#[derive(Clone, Copy)]
pub struct Unwound {
    pub stack: StackId,
    /// Tells how far the stack can be trusted.
    pub root: StackId,
}

impl Unwound {
    pub const LOST: Self = Self { stack: StackId::LOST, root: StackId::LOST };
}

/// What is known of one place in code.
#[derive(Clone, Copy)]
struct Place {
    /// `None` in the gate, which is no part of the program.
    frame: Option<FrameId>,
    /// `None` where there is no unwind entry.
    rule: Option<Rule>,
    /// The module, and the address as its file numbers it.
    home: Option<(usize, u64)>,
}

#[derive(Default)]
struct Process {
    space: Space,
    /// By address. Emptied whenever code is mapped over or unmapped.
    places: FxHashMap<u64, Place>,
    /// By the start of their range.
    aliases: BTreeMap<u64, CodeAlias>,
}

struct Module {
    binary: Arc<Binary>,
    stepper: Option<Stepper>,
    /// By file offset.
    places: FxHashMap<u64, Place>,
}

/// Every place seen so far, in all processes.
#[derive(Default)]
struct Code {
    modules: Vec<Module>,
    by_binary: FxHashMap<usize, usize>,
    generated: FxHashMap<(ProcessId, u64), Place>,
    kernel: FxHashMap<u64, FrameId>,
    frames: u32,
    /// As `frames`, but with those in the gate.
    places: u32,
    fresh: Vec<CodeLocation>,
}

impl Code {
    fn module(&mut self, binary: Arc<Binary>) -> usize {
        *self.by_binary.entry(binary.number).or_insert_with(|| {
            self.modules.push(Module { binary, stepper: None, places: FxHashMap::default() });
            self.modules.len() - 1
        })
    }

    /// `None` for a new one beyond the most.
    fn place(&mut self, process: ProcessId, space: &Space, address: u64) -> Option<Place> {
        let found = space.find(address);
        let known = match found {
            Some((index, offset)) => self.modules[index].places.get(&offset),
            None => self.generated.get(&(process, address)),
        };
        if known.is_some() || self.places >= MAX_PLACES {
            return known.copied();
        }
        self.places += 1;
        let Some((index, offset)) = found else {
            let frame = Some(self.number(CodeLocation::Generated(process, address)));
            let place = Place { frame, rule: None, home: None };
            self.generated.insert((process, address), place);
            return Some(place);
        };
        let binary = self.modules[index].binary.clone();
        let address = binary.elf.address_of(offset);
        let after = address
            .and_then(|it| binary.elf.loaded(it.checked_add(1)?, arch::SIGNAL_RETURN.len() as u64));
        // A handler returns to the first byte of this code, which no call comes before.
        let signal = after.as_deref() == Some(arch::SIGNAL_RETURN);
        let rule = if signal {
            Some(Rule::Signal)
        } else {
            address.and_then(|it| Some(binary.cfi().at(it)?.1))
        };
        let frame = CodeLocation::InFile(binary.clone(), offset.wrapping_add(signal.into()));
        let frame = (!binary.is_gate()).then(|| self.number(frame));
        let place = Place { frame, rule, home: address.map(|address| (index, address)) };
        self.modules[index].places.insert(offset, place);
        Some(place)
    }

    fn number(&mut self, frame: CodeLocation) -> FrameId {
        self.fresh.push(frame);
        self.frames += 1;
        FrameId(self.frames - 1)
    }

    fn in_kernel(&mut self, address: u64) -> FrameId {
        self.kernel.get(&address).copied().unwrap_or_else(|| {
            let frame = self.number(CodeLocation::Kernel(address));
            *self.kernel.entry(address).or_insert(frame)
        })
    }

    fn caller(&mut self, place: Place, frame: &Frame, stack: &StackCopy) -> Option<Frame> {
        match (place.rule, place.home) {
            (Some(Rule::Plain { .. }), Some((module, address))) => {
                let Module { binary, stepper, .. } = &mut self.modules[module];
                stepper.get_or_insert_with(|| Stepper::new(binary)).caller(frame, address, stack)
            }
            (Some(Rule::Signal), _) => arch::interrupted(frame, stack),
            _ => arch::by_frame_pointer(frame, stack),
        }
    }
}

pub struct Unwinder {
    depth: usize,
    processes: FxHashMap<ProcessId, Process>,
    code: Code,
    tree: Tree,
    frames: Vec<FrameId>,
    /// The stack pointers of the last stack's frames.
    visited: Vec<u64>,
}

impl Unwinder {
    pub fn new(depth: usize) -> Self {
        Self {
            depth,
            processes: FxHashMap::default(),
            code: Code::default(),
            tree: Tree::default(),
            frames: Vec::new(),
            visited: Vec::new(),
        }
    }

    pub fn map(&mut self, process: ProcessId, range: Range<u64>, offset: u64, binary: Arc<Binary>) {
        let process = self.processes.entry(process).or_default();
        process.space.map(range, offset, self.code.module(binary));
        process.places.clear();
    }

    /// How many pieces of binaries it has.
    pub fn mapped(&self, process: ProcessId) -> usize {
        self.processes.get(&process).map_or(0, |process| process.space.len())
    }

    pub fn is_mapped(&self, process: ProcessId, range: &Range<u64>) -> bool {
        self.processes.get(&process).is_some_and(|process| process.space.overlaps(range))
    }

    pub fn unmap(&mut self, process: ProcessId, range: &Range<u64>) {
        if let Some(process) = self.processes.get_mut(&process)
            && process.space.unmap(range)
        {
            process.places.clear();
        }
    }

    pub fn alias(&mut self, process: ProcessId, aliases: Vec<CodeAlias>) {
        let aliases = aliases.into_iter().map(|it| (it.range.start, it));
        self.processes.entry(process).or_default().aliases.extend(aliases);
    }

    pub fn fork(&mut self, parent: ProcessId, child: ProcessId) {
        let Some(parent) = self.processes.get(&parent) else { return };
        let (space, mut aliases) = (parent.space.clone(), parent.aliases.clone());
        let child = self.processes.entry(child).or_default();
        child.space.cover_with(&space);
        child.aliases.append(&mut aliases);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.processes.remove(&process);
        self.code.generated.retain(|key, _| key.0 != process);
    }

    /// Forgets every frame and stack, so that both are numbered from the start again, and the files
    /// that are no longer mapped.
    pub fn renew(&mut self) {
        let old = std::mem::take(&mut self.code).modules;
        self.tree = Tree::default();
        for process in self.processes.values_mut() {
            process.places = FxHashMap::default();
            process.space.renumber(|module| self.code.module(old[module].binary.clone()));
        }
    }

    /// `kernel` has the frames on top of the user's, from the innermost outwards.
    pub fn unwind(&mut self, id: ProcessId, stack: Option<&StackCopy>, kernel: &[u64]) -> Unwound {
        self.frames.clear();
        for (depth, address) in kernel.iter().enumerate() {
            self.frames.push(self.code.in_kernel(address.wrapping_sub(u64::from(depth > 0))));
        }
        let root = stack.map_or(StackId::WHOLE, |stack| self.walk(id, stack));
        self.intern(root)
    }

    /// A taken branch as a stack of two frames.
    pub fn branch(&mut self, id: ProcessId, [from, to]: [u64; 2]) -> Unwound {
        let space = &self.processes.entry(id).or_default().space;
        let places = [to, from].map(|address| self.code.place(id, space, address));
        self.frames.clear();
        self.frames.extend(places.iter().flatten().filter_map(|it| it.frame));
        self.intern(if places.iter().all(Option::is_some) { StackId::WHOLE } else { StackId::LOST })
    }

    fn intern(&mut self, root: StackId) -> Unwound {
        self.tree.intern(root, &self.frames).map_or(Unwound::LOST, |stack| Unwound { stack, root })
    }

    /// Appends the user's frames, and returns their root.
    fn walk(&mut self, id: ProcessId, stack: &StackCopy) -> StackId {
        let Process { space, places, aliases } = self.processes.entry(id).or_default();
        let mut frame =
            Frame { ip: stack.ip, sp: stack.sp, fp: stack.fp, interrupted: stack.interrupted };
        let mut whole = StackId::WHOLE;
        // The copy is in another CPU's cache, and each step waits for the one before. Its frames
        // are mostly where the last stack's were, so all of those are fetched at once.
        let last = self
            .visited
            .drain(..)
            .filter_map(|sp| stack.bytes.get(sp.wrapping_sub(stack.base).wrapping_sub(1) as usize));
        std::hint::black_box(last.fold(0, |all, byte| all | byte));
        loop {
            let address = frame.address();
            let place = match places.entry(address) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => match self.code.place(id, space, address) {
                    Some(place) => *new.insert(place),
                    None => break StackId::LOST,
                },
            };
            // The gate's frames count for nothing, but a stack can be made to hold any number.
            if self.frames.len() >= self.depth || self.visited.len() > 4 * self.depth + 16 {
                break StackId::TRUNCATED;
            }
            self.frames.extend(place.frame);
            self.visited.push(frame.sp);
            if place.frame.is_none()
                && let Some((_, alias)) = aliases.range(..=address).next_back()
                && alias.range.contains(&address)
            {
                let sp = frame.sp.wrapping_add(alias.pushed);
                frame = Frame { ip: alias.ip, sp, interrupted: true, ..frame };
                continue;
            }
            if place.rule == Some(Rule::Root) {
                break whole;
            }
            let guess = matches!(place.rule, None | Some(Rule::Exotic));
            let caller = self.code.caller(place, &frame, stack).filter(|caller| {
                // Only generated code is trusted to lead to more generated code.
                let plausible =
                    !guess || place.home.is_none() || space.find(caller.address()).is_some();
                plausible && caller.ip != 0 && (caller.sp > frame.sp || caller.interrupted)
            });
            match caller {
                Some(caller) => frame = caller,
                None if guess
                    && stack.top.wrapping_sub(frame.sp) <= NEAR_TOP
                    && place.home.is_some() =>
                {
                    break whole;
                }
                None => break StackId::TRUNCATED,
            }
            if guess {
                whole = StackId::GUESSED;
            }
        }
    }

    /// The frames and then the stacks that are new since the last call.
    pub fn take_fresh(&mut self) -> (Vec<CodeLocation>, Vec<Stacks>) {
        (std::mem::take(&mut self.code.fresh), self.tree.take_fresh())
    }
}
