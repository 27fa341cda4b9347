//! Unwinds copied stacks into frames, each identified by a module and a file offset, and gives
//! every distinct frame and stack an id.

mod call_cache;
mod code_index;
mod code_map;
mod python;
mod stack_tree;
mod walked;

use std::{
    collections::{BTreeMap, hash_map::Entry},
    ops::Range,
    sync::Arc,
};

use rustc_hash::FxHashMap;
use tracer_common::{arch::NEAR_TOP, python::Interpreter};
use tracer_format::{
    ids::{FrameId, ProcessId, StackId},
    recording::Stacks,
};
use tracer_linux::binary::{Binary, CodeLocation, Rule};

pub use self::walked::StackPath;
use self::{
    call_cache::CallCache,
    code_index::{CodeIndex, CodePoint},
    code_map::CodeMap,
    python::PythonProcess,
    stack_tree::StackTree,
};
use crate::{
    arch::Frame,
    event::{CodeAlias, StackCopy},
};

/// The result of unwinding one stack.
#[derive(Clone, Copy)]
pub struct Unwound {
    pub stack: StackId,
    /// The stack's root, which says whether the stack is complete, guessed, truncated or lost.
    pub root: StackId,
}

impl Unwound {
    pub const LOST: Self = Self { stack: StackId::LOST, root: StackId::LOST };
}

#[derive(Default)]
struct Process {
    code_map: CodeMap,
    /// A cache keyed by address in the process. It is cleared whenever code is mapped or unmapped.
    points: FxHashMap<u64, CodePoint>,
    /// The code in the gate's trampolines, keyed by start address.
    aliases: BTreeMap<u64, CodeAlias>,
    pid: u32,
    python: Option<Box<PythonProcess>>,
}

pub struct Unwinder {
    depth: usize,
    processes: FxHashMap<ProcessId, Process>,
    code: CodeIndex,
    tree: StackTree,
    calls: CallCache,
    /// How often the ids of frames and stacks have been reset.
    resets: u64,
    frames: Vec<FrameId>,
    /// The frames of the last copied stack.
    visited: Vec<Visited>,
}

struct Visited {
    address: u64,
    sp: u64,
}

impl Unwinder {
    pub fn new(depth: usize) -> Self {
        Self {
            depth,
            processes: FxHashMap::default(),
            code: CodeIndex::default(),
            tree: StackTree::default(),
            calls: CallCache::default(),
            resets: 0,
            frames: Vec::new(),
            visited: Vec::new(),
        }
    }

    pub fn map(&mut self, process: ProcessId, range: Range<u64>, offset: u64, binary: Arc<Binary>) {
        let process = self.processes.entry(process).or_default();
        process.code_map.map(range, offset, self.code.module(binary));
        if !process.points.is_empty() {
            process.points.clear();
            self.calls.clear();
        }
    }

    pub fn set_pid(&mut self, process: ProcessId, pid: u32) {
        self.processes.entry(process).or_default().pid = pid;
    }

    pub fn set_interpreter(&mut self, process: ProcessId, interpreter: Interpreter) {
        let python = &mut self.processes.entry(process).or_default().python;
        if python.as_ref().is_none_or(|known| known.interpreter != interpreter) {
            *python = Some(Box::new(PythonProcess::new(interpreter)));
        }
    }

    /// The number of code mappings that the process has.
    pub fn mapping_count(&self, process: ProcessId) -> usize {
        self.processes.get(&process).map_or(0, |process| process.code_map.len())
    }

    pub fn is_mapped(&self, process: ProcessId, range: &Range<u64>) -> bool {
        self.processes.get(&process).is_some_and(|process| process.code_map.overlaps(range))
    }

    pub fn unmap(&mut self, process: ProcessId, range: &Range<u64>) {
        if let Some(process) = self.processes.get_mut(&process)
            && process.code_map.unmap(range)
        {
            process.points.clear();
            self.calls.clear();
        }
    }

    pub fn add_aliases(&mut self, process: ProcessId, aliases: Vec<CodeAlias>) {
        let aliases = aliases.into_iter().map(|it| (it.range.start, it));
        self.processes.entry(process).or_default().aliases.extend(aliases);
    }

    pub fn fork(&mut self, parent: ProcessId, child: ProcessId) {
        let Some(parent) = self.processes.get(&parent) else { return };
        let (code_map, mut aliases) = (parent.code_map.clone(), parent.aliases.clone());
        if let Some(python) = &parent.python {
            self.set_interpreter(child, python.interpreter);
        }
        let child = self.processes.entry(child).or_default();
        child.code_map.overlay(&code_map);
        child.aliases.append(&mut aliases);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.processes.remove(&process);
        self.code.generated.retain(|&(owner, _), _| owner != process);
    }

    /// Forgets all frames and stacks, so that their ids start from the beginning again. Also drops
    /// the files that are no longer mapped.
    pub fn reset(&mut self) {
        let old = std::mem::take(&mut self.code).modules;
        self.tree = StackTree::default();
        self.calls.clear();
        self.resets += 1;
        for process in self.processes.values_mut() {
            process.points = FxHashMap::default();
            process.python.iter_mut().for_each(|python| python.ids = Default::default());
            process.code_map.renumber(|module| self.code.module(old[module].binary.clone()));
        }
    }

    /// Unwinds one sample. `kernel` holds the addresses of the kernel's frames, innermost first,
    /// which go on top of the user stack.
    pub fn unwind(&mut self, id: ProcessId, stack: Option<&StackCopy>, kernel: &[u64]) -> Unwound {
        self.frames.clear();
        for (depth, address) in kernel.iter().enumerate() {
            self.frames.push(self.code.kernel_frame(address.wrapping_sub(u64::from(depth > 0))));
        }
        let root = stack.map_or(StackId::WHOLE, |stack| self.walk(id, stack));
        let native = self.intern(root);
        self.with_python(id, native, stack.map_or(&[], |stack| stack.python))
    }

    /// Represents a taken branch as a stack of two frames.
    pub fn branch(&mut self, id: ProcessId, [from, to]: [u64; 2]) -> Unwound {
        let code_map = &self.processes.entry(id).or_default().code_map;
        let points = [to, from].map(|address| self.code.point(id, code_map, address));
        self.frames.clear();
        self.frames.extend(points.iter().flatten().filter_map(|it| it.frame));
        self.intern(if points.iter().all(Option::is_some) { StackId::WHOLE } else { StackId::LOST })
    }

    #[inline]
    fn point_at(&mut self, id: ProcessId, address: u64) -> Option<CodePoint> {
        let Process { code_map, points, .. } = self.processes.entry(id).or_default();
        if let Some(&known) = points.get(&address) {
            return Some(known);
        }
        self.code.point(id, code_map, address).inspect(|&point| _ = points.insert(address, point))
    }

    fn intern(&mut self, root: StackId) -> Unwound {
        self.tree.intern(root, &self.frames).map_or(Unwound::LOST, |stack| Unwound { stack, root })
    }

    /// Appends the user-space frames to `self.frames`, and returns the root that describes how the
    /// walk ended.
    fn walk(&mut self, id: ProcessId, stack: &StackCopy) -> StackId {
        let Process { code_map, points, aliases, .. } = self.processes.entry(id).or_default();
        let mut frame = Frame::innermost(stack);
        let mut root = StackId::WHOLE;
        // Prefetch. The stack copy is in another CPU's cache, and each step depends on the previous
        // one, so the cache misses would come one at a time. The frames are usually where the last
        // stack's were, so touch all of those addresses at once.
        let last = self.visited.drain(..).filter_map(|Visited { sp, .. }| {
            stack.bytes.get(sp.wrapping_sub(stack.base).wrapping_sub(1) as usize)
        });
        std::hint::black_box(last.fold(0, |all, byte| all | byte));
        loop {
            let address = frame.address();
            let point = match points.entry(address) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => match self.code.point(id, code_map, address) {
                    Some(point) => *new.insert(point),
                    None => break StackId::LOST,
                },
            };
            // The gate's frames do not count towards the depth. A hostile stack can hold any number
            // of them, so the steps are bounded too.
            if self.frames.len() >= self.depth || self.visited.len() > 4 * self.depth + 16 {
                break StackId::TRUNCATED;
            }
            self.visited.push(Visited { address, sp: frame.sp });
            // A trampoline has no unwind entry. Continue from the instruction that it stands in
            // for.
            if (point.frame.is_none() || !point.is_in_file)
                && let Some((_, alias)) = aliases.range(..=address).next_back()
                && alias.range.contains(&address)
            {
                frame = frame.behind(alias, stack);
                continue;
            }
            self.frames.extend(point.frame);
            if point.rule == Some(Rule::Root) {
                break root;
            }
            let guess = matches!(point.rule, None | Some(Rule::Unsupported));
            let caller = point.caller(&frame, stack).filter(|caller| {
                // A guess may lead to an address outside all files only if it starts in generated
                // code.
                let plausible =
                    !guess || point.is_generated || code_map.find(caller.address()).is_some();
                plausible && caller.ip != 0
            });
            match caller {
                Some(caller) => frame = caller,
                None if guess
                    && stack.top.wrapping_sub(frame.sp) <= NEAR_TOP
                    && !point.is_generated =>
                {
                    break root;
                }
                None => break StackId::TRUNCATED,
            }
            if guess {
                root = StackId::GUESSED;
            }
        }
    }

    /// Returns the frames and the stacks that were first seen since the previous call.
    pub fn take_new(&mut self) -> NewlyInterned {
        NewlyInterned {
            frames: std::mem::take(&mut self.code.new_frames),
            stacks: self.tree.take_new(),
        }
    }
}

/// The result of [`Unwinder::take_new`].
pub struct NewlyInterned {
    pub frames: Vec<CodeLocation>,
    pub stacks: Vec<Stacks>,
}
