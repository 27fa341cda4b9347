//! Where the pointers are in a program's types, and what they point to, from its DWARF.
//!
//! Only the symbolizer process runs `index` and `describe`.

mod describe;
mod index;

use serde::{Deserialize, Serialize};
use tracer_format::escape;
use tracer_linux::binary::Binary;

pub(crate) use self::describe::describe;
use crate::{process::SymbolizerProcess, protocol::Query};

/// The types to start from. All types that their pointers lead to are described too.
#[derive(Default, Serialize, Deserialize)]
pub struct Wanted {
    pub variables: Vec<Location>,
    /// Qualified names.
    pub classes: Vec<String>,
}

/// Where a variable is in its file, or in the file's block of thread-local variables.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Location {
    pub address: u64,
    pub is_thread_local: bool,
}

/// Each number is an index into `all`.
#[derive(Default, Serialize, Deserialize)]
pub struct Layouts {
    pub all: Vec<Layout>,
    pub variables: Vec<Option<u32>>,
    pub classes: Vec<Option<u32>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    pub name: String,
    /// Zero if the file only declares the type.
    pub size: u64,
    /// A pointer to a number or to a pointer usually leads to many of them.
    pub is_scalar: bool,
    pub pointers: Vec<Pointer>,
}

/// `count` pointers, `stride` bytes apart.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pointer {
    pub offset: u64,
    pub stride: u64,
    pub count: u64,
    pub target: u32,
    /// The pointer is known to lead to an array, as in a vector.
    pub is_array: bool,
}

impl Layout {
    pub fn pointer_at(&self, offset: u64) -> Option<&Pointer> {
        self.pointers.iter().find(|pointer| {
            let (distance, stride) = (offset.checked_sub(pointer.offset), pointer.stride.max(1));
            distance.is_some_and(|it| it.is_multiple_of(stride) && it / stride < pointer.count)
        })
    }
}

#[derive(Default)]
pub struct LayoutReader {
    process: SymbolizerProcess,
    requests: u64,
}

impl LayoutReader {
    /// `None` if the binary has no DWARF, or if that cannot be read. Every index in the result is
    /// valid, and its names are escaped.
    pub fn read(&mut self, binary: &Binary, wanted: Wanted) -> Option<Layouts> {
        let mut files = binary.debug.iter().chain([&binary.elf]);
        let elf = files.find(|elf| elf.has_section(".debug_info") && elf.is_unchanged())?;
        let files: Vec<_> = [elf].into_iter().chain(&binary.supplement).collect();
        let counts = (wanted.variables.len(), wanted.classes.len());
        let is_valid = |layouts: &Layouts| {
            let targets = layouts.all.iter().flat_map(|it| &it.pointers).map(|it| &it.target);
            let mut indices =
                layouts.variables.iter().chain(&layouts.classes).flatten().chain(targets);
            (layouts.variables.len(), layouts.classes.len()) == counts
                && indices.all(|&index| (index as usize) < layouts.all.len())
        };
        self.requests += 1;
        let result = self.process.request(&files, self.requests, &Query::Layouts(wanted), is_valid);
        let warn =
            |reason: &String| log::debug!("no types from {}: {reason}", escape::text(&binary.path));
        let mut layouts = result.inspect_err(warn).ok()?;
        layouts.all.iter_mut().for_each(|layout| layout.name = escape::text(&layout.name));
        Some(layouts)
    }
}
