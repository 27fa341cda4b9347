//! Divides memory into blocks by reading the allocator's own structures, without symbols.

mod glibc;
mod musl;
mod survey;

use std::ops::Range;

use tracer_format::recording::Allocator;

pub use self::{glibc::CacheMarks, survey::ThreadBlock};
use crate::{
    Cancelled, Control, Free,
    blocks::{BlockList, Blocks},
    image::{Image, Layout},
    meter::Meter,
    ranges::Ranges,
};

pub struct Heap {
    pub blocks: Blocks,
    /// The memory that holds no roots: blocks, free memory, and the state of the allocator and of
    /// the tracer's gate.
    pub owned: Ranges,
    pub thread_blocks: Vec<ThreadBlock>,
    pub facts: Facts,
}

#[derive(Default)]
pub struct Facts {
    /// `None` if the structures of neither glibc nor musl were found.
    pub allocator: Option<Allocator>,
    pub free: Free,
    /// The bytes of the heap that could not be divided into blocks. They are scanned as roots.
    pub damaged: u64,
    pub cache_marks: CacheMarks,
    /// The addresses of blocks that may be other data with the look of a header.
    pub uncertain: Vec<u64>,
}

/// What the walkers have found so far.
struct Found<'a> {
    layout: &'a Layout,
    blocks: BlockList,
    owned: Vec<Range<u64>>,
    facts: Facts,
}

impl Facts {
    fn add_free(&mut self, layout: &Layout, range: Range<u64>) {
        self.free.bytes = self.free.bytes.saturating_add(range.end - range.start);
        self.free.resident = self.free.resident.saturating_add(layout.data.bytes_within(range));
    }
}

/// With `may_change`, threads run meanwhile or were stopped at any instruction, so a bad header is
/// expected now and then, and the walk looks for the next good one.
pub fn walk(image: &Image, may_change: bool, control: &Control) -> Result<Heap, Cancelled> {
    let layout = image.layout;
    let meter = &mut Meter::new(control, "finding the blocks", layout.data.bytes());
    let mut found =
        Found { layout, blocks: BlockList::default(), owned: Vec::new(), facts: Facts::default() };
    let glibc = glibc::walk_arenas(image, may_change, &mut found, meter)?;
    let rest = layout.data_of(|region| region.file().is_none()).without(&glibc.extent);
    let survey = survey::survey(image, &rest, glibc.may_have_mapped_chunks(), meter)?;
    glibc.add_mapped_chunks(&survey.mapped_chunks, &mut found);
    musl::walk(image, &survey.meta_areas, &mut found, meter)?;
    let Found { blocks, owned, mut facts, .. } = found;
    let blocks = glibc.remove_cached(image, Blocks::new(blocks), &mut facts, meter)?;
    Ok(Heap { blocks, owned: Ranges::from_iter(owned), thread_blocks: survey.thread_blocks, facts })
}
