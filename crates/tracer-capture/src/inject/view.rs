//! The inputs of an installation: a process's code, and the allocators in that code.

use std::sync::Arc;

use anyhow::Result;
use tracer_linux::{
    binary::Binary,
    procfs::{Mapping, Memory, Root},
};

use crate::{
    allocator::{AllocatorFunction, Plan},
    arch::{self, JUMP_BYTES, PatchSite},
};

/// A recent snapshot of a process and its executable mappings.
pub struct ProcessView<'a> {
    pub pid: u32,
    /// The id of any live thread of the process.
    pub task: u32,
    pub root: &'a Root,
    pub code: &'a [(Mapping, Arc<Binary>)],
}

impl ProcessView<'_> {
    pub fn has_gate(&self) -> bool {
        self.code.iter().any(|(_, binary)| binary.is_gate())
    }

    pub(super) fn is_in_gate(&self, address: u64) -> bool {
        self.code
            .iter()
            .any(|(mapping, binary)| mapping.range.contains(&address) && binary.is_gate())
    }
}

/// The allocator functions of one file, at the addresses where a process has mapped them.
pub struct MappedAllocators {
    pub binary: Arc<Binary>,
    pub plan: Arc<Plan>,
    /// Added to an address in the file, this gives the address in the process.
    bias: u64,
}

impl MappedAllocators {
    /// Returns `None` if the mapping contains no allocator.
    pub fn new(mapping: &Mapping, binary: &Arc<Binary>, plan: Arc<Plan>) -> Option<Self> {
        let first = plan.functions.first()?.function.address;
        let inside = binary.elf.offset_of(first)?.checked_sub(mapping.offset)?;
        let address =
            mapping.range.start.checked_add(inside).filter(|it| mapping.range.contains(it))?;
        Some(Self { binary: binary.clone(), plan, bias: address.wrapping_sub(first) })
    }

    pub(super) fn patch_site(&self, found: &AllocatorFunction) -> Result<PatchSite> {
        let AllocatorFunction { function, signature, allocator, .. } = *found;
        PatchSite::plan(&self.binary, function, signature, allocator, self.address_of(found))
    }

    pub(super) fn address_of(&self, found: &AllocatorFunction) -> u64 {
        // The file is untrusted. Bounding the address keeps later additions from overflowing.
        found.function.address.wrapping_add(self.bias) % (1 << 62)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = u64> {
        self.plan.functions.iter().map(|it| self.address_of(it))
    }

    /// Whether any of the functions already jumps to a gate. A uprobe on such a function would
    /// corrupt the jump.
    pub fn is_redirected(&self, view: &ProcessView, memory: &Memory) -> bool {
        let leads_to_gate = |found| {
            let at = self.patch_site(found).ok()?.at;
            arch::jump_target(at, &memory.read(at, JUMP_BYTES).ok()?)
                .filter(|&it| view.is_in_gate(it))
        };
        view.has_gate() && self.plan.functions.iter().any(|it| leads_to_gate(it).is_some())
    }
}
