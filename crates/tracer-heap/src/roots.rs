//! The roots: registers, the kernel's words, and all data that is neither the allocator's nor the
//! unused part of a stack.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tracer_format::escape;

use crate::{
    Cancelled, HolderKind,
    arch::THREAD_LOCALS_ARE_ABOVE,
    blocks::Blocks,
    graph::{Edge, Edges, Field, Root, Tier, VariableId},
    image::{Image, RegionKind, Thread, Window},
    meter::Meter,
    modules::{Modules, Symbol},
    ranges::Ranges,
    scan::{Hit, Scanner},
    walk::ThreadBlock,
};

/// The distance from the header of one of glibc's chunks to its block.
const CHUNK_HEADER: u64 = 16;
const MAX_THREAD_LOCAL_BYTES: u64 = 64 << 20;

/// The roots that point to a block. Roots of the same name are one.
#[derive(Default)]
pub struct Roots {
    pub all: Vec<Root>,
    by_name: FxHashMap<(String, Option<VariableId>), usize>,
}

impl From<Vec<Root>> for Roots {
    fn from(all: Vec<Root>) -> Self {
        let keys = all.iter().map(|root| (root.name.clone(), root.variable));
        Self { by_name: keys.zip(0..).collect(), all }
    }
}

impl Roots {
    fn named(
        &mut self,
        name: String,
        kind: HolderKind,
        tier: Tier,
        variable: Option<VariableId>,
    ) -> usize {
        *self.by_name.entry((name, variable)).or_insert_with_key(|(name, _)| {
            self.all.push(Root {
                name: name.clone(),
                kind,
                tier,
                variable,
                edges: Edges::default(),
            });
            self.all.len() - 1
        })
    }

    fn of_thread(&mut self, thread: &Thread) -> usize {
        self.named(
            format!("stack of thread {}", thread.name),
            HolderKind::Thread,
            Tier::Stacks,
            None,
        )
    }

    fn add(&mut self, root: usize, hit: Hit, start: u64) {
        self.all[root].edges.push(Edge { target: hit.target, field: Field::of(hit, start) });
    }

    pub fn add_registers(&mut self, thread: &Thread, scanner: &Scanner, blocks: &Blocks) {
        let root = self.of_thread(thread);
        for words in [&thread.registers, &thread.frames] {
            scanner.scan_words(words, |hit| self.add(root, hit, 0));
        }
        for word in thread.registers.iter().filter(|_| thread.may_be_allocating) {
            if let Some(target) = blocks.starting_at(word.wrapping_add(CHUNK_HEADER)) {
                self.all[root].edges.push(Edge { target, field: Field::WEAK });
            }
        }
    }

    pub fn add_kernel_words(&mut self, words: &[u64], scanner: &Scanner) {
        let root = self.named("the kernel".into(), HolderKind::Kernel, Tier::OtherRoots, None);
        scanner.scan_words(words, |hit| self.add(root, hit, 0));
    }
}

/// The stack that the C library or the kernel made for a thread.
struct Stack<'a> {
    range: Range<u64>,
    /// `None` if the thread runs on another stack, or it is unknown where it is.
    thread: Option<&'a Thread>,
}

/// A thread's block together with its static variables.
struct ThreadLocals {
    range: Range<u64>,
    /// The variables of the executable, which lie next to the block. Those of the libraries follow.
    of_program: Range<u64>,
}

impl ThreadLocals {
    fn of(block: &ThreadBlock, program_bytes: u64, all_bytes: u64) -> Self {
        let Range { start, end } = block.range;
        match block.locals_above {
            Some(first) => Self {
                range: start..end.max(first + all_bytes),
                of_program: first..first + program_bytes,
            },
            None if THREAD_LOCALS_ARE_ABOVE => Self { range: start..end, of_program: 0..0 },
            None => Self {
                range: start.saturating_sub(all_bytes)..end,
                of_program: start.saturating_sub(program_bytes)..start,
            },
        }
    }
}

/// Knows what each address outside the heap belongs to.
pub struct Places<'a> {
    image: &'a Image<'a>,
    modules: &'a Modules,
    thread_blocks: &'a [ThreadBlock],
    /// Sorted by address.
    stacks: Vec<Stack<'a>>,
    /// Sorted by address.
    thread_locals: Vec<ThreadLocals>,
}

/// A root, and the addresses around a pointer for which it stands.
struct Place {
    root: usize,
    range: Range<u64>,
}

impl<'a> Places<'a> {
    pub fn new(
        image: &'a Image<'a>,
        modules: &'a Modules,
        thread_blocks: &'a [ThreadBlock],
    ) -> Self {
        let main =
            image.layout.regions.iter().filter(|region| region.kind == RegionKind::MainStack);
        let others =
            thread_blocks.iter().filter_map(|block| Some(block.stack_start?..block.range.start));
        let mut threads: Vec<_> =
            image.threads.iter().filter(|it| it.stack_start.is_some()).collect();
        threads.sort_by_key(|thread| thread.stack_start);
        let stacks = main.map(|region| region.range.clone()).chain(others).map(|range| {
            let first = threads.partition_point(|thread| thread.stack_start < Some(range.start));
            let thread = threads.get(first).copied().filter(|it| it.stack_start < Some(range.end));
            Stack { range, thread }
        });
        let mut stacks: Vec<_> = stacks.collect();
        stacks.sort_by_key(|stack| stack.range.end);
        let bytes_of = |index: usize| {
            modules.all[index].binary.elf.thread_local_bytes.min(MAX_THREAD_LOCAL_BYTES)
        };
        let (of_program, all) =
            (modules.program.map_or(0, bytes_of), (0..modules.all.len()).map(bytes_of).sum());
        let thread_locals =
            thread_blocks.iter().map(|it| ThreadLocals::of(it, of_program, all)).collect();
        Self { image, modules, thread_blocks, stacks, thread_locals }
    }

    /// The parts of stacks that hold only the words of calls that have returned.
    pub fn unused_stacks(&self) -> Ranges {
        let below =
            self.stacks.iter().filter_map(|it| Some(it.range.start..it.thread?.stack_start?));
        let ended = self.thread_blocks.iter().filter(|block| block.has_ended);
        below.chain(ended.filter_map(|block| Some(block.stack_start?..block.range.start))).collect()
    }

    pub fn scan(
        &self,
        memory: &Ranges,
        scanner: &Scanner,
        roots: &mut Roots,
        meter: &mut Meter,
    ) -> Result<(), Cancelled> {
        let (mut window, mut last) = (Window::streaming(self.image.memory), None::<Place>);
        for range in memory.iter() {
            scanner.scan(&mut window, range, meter, |hit| {
                let known = last.take().filter(|place| place.range.contains(&hit.place));
                let place = last.insert(known.unwrap_or_else(|| self.place_of(hit.place, roots)));
                roots.add(place.root, hit, place.range.start);
            })?;
        }
        Ok(())
    }

    fn place_of(&self, address: u64, roots: &mut Roots) -> Place {
        let word = address..address + 8;
        if let Some(index) = self.modules.index_at(address) {
            let module = &self.modules.all[index];
            let symbol = module.variable_at(address);
            let is_system = module.is_system_library() || symbol.is_some_and(Symbol::is_stream);
            let tier = if is_system { Tier::OtherRoots } else { Tier::Variables };
            let name = symbol.map_or_else(|| format!("variables of {}", module.name), Symbol::name);
            let id = symbol.map(|symbol| symbol.id(index));
            let range = symbol.map_or(word, |Symbol { variable, .. }| {
                let start = variable.address.wrapping_add(module.bias);
                start..start.saturating_add(variable.size)
            });
            return Place { root: roots.named(name, HolderKind::Variable, tier, id), range };
        }
        if let Some(place) = self.thread_local_at(address, roots) {
            return place;
        }
        let stack =
            self.stacks.get(self.stacks.partition_point(|stack| stack.range.end <= address));
        if let Some(stack) = stack.filter(|stack| stack.range.contains(&address)) {
            let root = match stack.thread {
                Some(thread) => roots.of_thread(thread),
                None => {
                    roots.named("stack of a thread".into(), HolderKind::Thread, Tier::Stacks, None)
                }
            };
            return Place { root, range: word };
        }
        let region = self.image.layout.region_at(address);
        let name = match region.map(|region| &region.kind) {
            Some(RegionKind::File(file)) => format!("mapping of {}", escape::text(&file.path)),
            _ => "anonymous mappings".into(),
        };
        let root = roots.named(name, HolderKind::Mapping, Tier::OtherRoots, None);
        Place { root, range: address..(address + 1).next_multiple_of(256) }
    }

    fn thread_local_at(&self, address: u64, roots: &mut Roots) -> Option<Place> {
        let index = self.thread_locals.partition_point(|it| it.range.end <= address);
        let ThreadLocals { range, of_program } = self.thread_locals.get(index)?;
        let mut variable = || {
            let index = self.modules.program.filter(|_| of_program.contains(&address))?;
            let offset = address - of_program.start;
            let symbol = self.modules.all[index].thread_local_at(offset)?;
            let root = roots.named(
                symbol.name(),
                HolderKind::ThreadLocal,
                Tier::Variables,
                Some(symbol.id(index)),
            );
            let start = address.saturating_sub(offset - symbol.variable.address);
            Some(Place { root, range: start..start.saturating_add(symbol.variable.size) })
        };
        variable().or_else(|| {
            let name = range.contains(&address).then(|| "thread-local storage".into())?;
            Some(Place {
                root: roots.named(name, HolderKind::ThreadLocal, Tier::Stacks, None),
                range: address..address + 8,
            })
        })
    }
}
