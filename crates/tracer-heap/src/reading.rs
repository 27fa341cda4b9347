//! One reading of a process: its blocks, their types, and all pointers to them.

use anyhow::{Result, ensure};
use tracer_format::recording::Allocator;

use crate::{
    Block, Cancelled, Control, Request,
    arch::PAGE_SIZE,
    blocks::{BlockList, Blocks},
    graph::{Edge, Edges, Field, Graph, MAX_COUNT},
    image::{Image, Thread, Window},
    meter::Meter,
    modules::{Modules, Traits},
    ranges::Ranges,
    roots::{Places, Roots},
    scan::Scanner,
    types::Types,
    walk::{self, Facts, Heap},
};

/// What stays the same through all readings.
pub struct Context<'a> {
    pub request: &'a Request<'a>,
    pub control: &'a Control<'a>,
    pub modules: Modules,
    pub traits: Traits,
    pub types: Types,
}

impl<'a> Context<'a> {
    pub fn new(request: &'a Request<'a>, control: &'a Control<'a>, modules: Modules) -> Self {
        Self { request, control, traits: modules.traits(), modules, types: Types::default() }
    }
}

pub struct Reading {
    pub blocks: Blocks,
    /// The type of each block.
    pub types: Vec<u32>,
    pub graph: Graph,
    pub facts: Facts,
    /// How many vtable pointers of each type lie outside the known blocks.
    pub census: Vec<u64>,
    pub memory_bytes: u64,
}

impl Reading {
    pub fn take(context: &mut Context, image: &Image, may_change: bool) -> Result<Self> {
        let Heap { blocks: walked, mut owned, thread_blocks, facts } =
            walk::walk(image, may_change, context.control)?;
        let (blocks, walked) = match context.request.is_exact {
            true => (given_blocks(context, &walked, &mut owned), Some(walked)),
            false => (walked, None),
        };
        let meter =
            &mut Meter::new(context.control, "following pointers", image.layout.data.bytes());
        let scanner = Scanner::new(&blocks);
        let (mut graph, types) =
            scan_blocks(context, image, &blocks, walked.as_ref(), &scanner, meter)?;
        drop(walked);

        let places = Places::new(image, &context.modules, &thread_blocks);
        let outside = image.layout.data.without(&owned).without(&places.unused_stacks());
        let (outside, mut roots) =
            (without_blocks(&outside, &blocks, context.request), Roots::default());
        places.scan(&outside, &scanner, &mut roots, meter)?;
        image.threads.iter().for_each(|thread| roots.add_registers(thread, &scanner, &blocks));
        roots.add_kernel_words(image.kernel_words, &scanner);
        graph.roots = roots.all;

        let has_unknown_blocks =
            context.traits.other_allocator.is_some() || facts.allocator.is_none();
        let census = match has_unknown_blocks && !context.request.is_exact {
            true => census(context, image, &outside)?,
            false => Vec::new(),
        };
        Ok(Self { blocks, types, graph, facts, census, memory_bytes: image.layout.data.bytes() })
    }

    /// Adds the registers of threads that have not run since the reading began.
    pub fn add_registers(&mut self, threads: &[Thread]) {
        let (scanner, mut roots) =
            (Scanner::new(&self.blocks), Roots::from(std::mem::take(&mut self.graph.roots)));
        threads.iter().for_each(|thread| roots.add_registers(thread, &scanner, &self.blocks));
        self.graph.roots = roots.all;
    }
}

/// The caller's blocks, without those that the allocator shows as free. The allocator's other blocks
/// become roots, because nothing is known of them.
fn given_blocks(context: &Context, walked: &Blocks, owned: &mut Ranges) -> Blocks {
    let (mut list, mut is_given) = (BlockList::default(), vec![false; walked.len()]);
    for &block in context.request.blocks {
        match walked.find(block.address) {
            Some(index) => is_given[index as usize] = true,
            None if owned.contains(block.address) => continue,
            None => {}
        }
        list.push(block);
    }
    let others = walked.iter().zip(is_given).filter(|&(_, is_given)| !is_given);
    let others = others.map(|(block, _)| block.range()).collect();
    let foreign = context.request.allocator_memory;
    let libraries =
        context.modules.all.iter().filter(|it| it.is_allocator_library() && !foreign.is_empty());
    let all =
        owned.iter().chain(foreign.iter().cloned()).chain(libraries.map(|it| it.range.clone()));
    *owned = all.collect::<Ranges>().without(&others);
    Blocks::new(list)
}

/// The allocator's own blocks lie in its memory, but the caller's may lie anywhere.
fn without_blocks(memory: &Ranges, blocks: &Blocks, request: &Request) -> Ranges {
    let given = blocks.iter().take_while(|_| request.is_exact).map(Block::range);
    memory.without(&given.filter(|range| memory.bytes_within(range.clone()) > 0).collect())
}

/// Where a block ends for a program that asks `malloc_usable_size`. Allocators that cannot be walked
/// have about four sizes for each doubling.
fn usable_end(block: Block, walked: &Blocks, allocator: Option<Allocator>) -> u64 {
    match walked.find(block.address) {
        Some(index) => walked.get(index).range().end,
        None if allocator.is_none() || block.size <= 8 => block.range().end,
        None => {
            let step = (block.size.next_power_of_two() / 8).clamp(16, 512 * PAGE_SIZE);
            block.address + block.size.next_multiple_of(step)
        }
    }
}

fn scan_blocks(
    context: &mut Context,
    image: &Image,
    blocks: &Blocks,
    walked: Option<&Blocks>,
    scanner: &Scanner,
    meter: &mut Meter,
) -> Result<(Graph, Vec<u32>)> {
    let (mut starts, mut types) =
        (Vec::with_capacity(blocks.len() + 1), Vec::with_capacity(blocks.len()));
    let (mut edges, mut window) = (Edges::default(), Window::streaming(image.memory));
    let mut following = blocks.iter().skip(1);
    starts.push(0);
    for (index, block) in (0..).zip(blocks.iter()) {
        let first_word = (block.size >= 8).then(|| window.word(block.address));
        let class =
            first_word.and_then(|word| context.types.of_vtable(word, image, &context.modules));
        types.push(class.unwrap_or_else(|| context.types.of_size(block.size)));

        let (own_end, limit) =
            (block.range().end, following.next().map_or(u64::MAX, |next| next.address));
        let end = walked.map_or(own_end, |walked| {
            usable_end(block, walked, context.traits.other_allocator).clamp(own_end, limit)
        });
        let mut previous = None;
        let mut scan = |range| {
            scanner.scan(&mut window, range, meter, |hit| {
                let field =
                    if hit.place < own_end { Field::of(hit, block.address) } else { Field::WEAK };
                if hit.target != index && (previous != Some(hit.target) || field.offset().is_some())
                {
                    edges.push(Edge { target: hit.target, field });
                    previous = Some(hit.target).filter(|_| field != Field::WEAK);
                }
            })
        };
        match end - block.address <= 4 * PAGE_SIZE {
            true => scan(block.address..end)?,
            false => image.layout.data.within(block.address..end).try_for_each(scan)?,
        }
        ensure!(
            edges.len().max(starts.len()) < MAX_COUNT / 2,
            "the heap has over a billion blocks or pointers, which is more than tracer can inspect"
        );
        starts.push(edges.len() as u32);
    }
    Ok((Graph { starts, edges, roots: Vec::new() }, types))
}

/// Counts the vtable pointers of each type in anonymous memory.
fn census(context: &mut Context, image: &Image, outside: &Ranges) -> Result<Vec<u64>, Cancelled> {
    let modules: Ranges = context.modules.all.iter().map(|module| module.range.clone()).collect();
    let anonymous = image.layout.data_of(|region| region.file().is_none()).without(&modules);
    let mut meter = Meter::new(context.control, "counting objects", outside.bytes());
    let (mut window, mut counts) = (Window::streaming(image.memory), Vec::new());
    for range in anonymous.iter().flat_map(|range| outside.within(range)) {
        window.pieces(range, |_, words| {
            for &word in words.iter().filter(|&&word| word != 0) {
                if let Some(class) = context.types.of_vtable(word, image, &context.modules) {
                    counts.resize(counts.len().max(class as usize + 1), 0);
                    counts[class as usize] += 1;
                }
            }
            meter.advance(8 * words.len() as u64)
        })?;
    }
    Ok(counts)
}
