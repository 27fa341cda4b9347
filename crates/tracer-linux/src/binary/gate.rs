//! The embedded library of the gate, and its layout.

use std::{ops::Range, path::Path, sync::LazyLock};

use anyhow::{Context, Result};
use tracer_common::{
    arch::MAX_PAGE_SIZE,
    shm::{Directory, SECTION},
};

use super::Elf;
use crate::procfs::{GATE_PREFIX, in_memory};

pub static LIBRARY: &[u8] = crate::arch::GATE_LIBRARY;
pub const FILE_NAME: &str = "libtracer_gate.so";

/// The name of a memfd that holds the library. Its checksum tells this build's gate from another's.
pub fn memfd_name() -> &'static str {
    static NAME: LazyLock<String> =
        LazyLock::new(|| format!("{GATE_PREFIX}gate-{:08x}", crc32fast::hash(LIBRARY)));
    &NAME
}

/// Whether the mapping with this path is of a memfd that this build of tracer has filled.
pub fn is_own_memfd(path: &Path) -> bool {
    path.to_str().and_then(|path| path.strip_prefix("/memfd:")) == Some(memfd_name())
}

/// Virtual addresses in the library, as [`Directory`] describes them. For code, these equal the file
/// offsets.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub hook_entry: u64,
    pub allocate_entry: u64,
    pub free_entry: u64,
    pub static_entry: u64,
    pub attach_entry: u64,
    pub trampolines: u64,
    pub pid: u64,
    pub code_end: u64,
    pub end: u64,
    pub map_stub: &'static [u8],
    pub request_stub: &'static [u8],
}

impl Layout {
    pub fn embedded() -> Result<Self> {
        Elf::new(in_memory(LIBRARY)?)
            .as_ref()
            .and_then(Self::of)
            .context("the embedded gate is damaged")
    }

    fn of(elf: &Elf) -> Option<Self> {
        let (start, bytes) = elf.section(SECTION)?;
        let directory: Directory = bytemuck::try_pod_read_unaligned(&bytes).ok()?;
        let at = |distance| start.checked_add_signed(distance);
        let code = |[from, to]: [i64; 2]| LIBRARY.get(at(from)? as usize..at(to)? as usize);
        Some(Self {
            hook_entry: at(directory.hook_entry)?,
            allocate_entry: at(directory.allocate_entry)?,
            free_entry: at(directory.free_entry)?,
            static_entry: at(directory.static_entry)?,
            attach_entry: at(directory.attach_entry)?,
            trampolines: at(directory.trampolines)?,
            pid: at(directory.pid)?,
            code_end: elf.code_segment(0)?.end,
            end: at(directory.end)?,
            map_stub: code(directory.map_stub)?,
            request_stub: code(directory.request_stub)?,
        })
    }

    /// The pages of the code and of the variables, in a copy that is mapped at `base` without a loader.
    pub fn pages_at(&self, base: u64) -> [Range<u64>; 2] {
        let [code_end, end] =
            [self.code_end, self.end].map(|end| base + end.next_multiple_of(MAX_PAGE_SIZE));
        [base..code_end, code_end..end]
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, InstructionInfoFactory};
    use object::{Object, ObjectSection, ObjectSymbol};

    use super::*;

    const X86_64: &[u8] = include_bytes!("../arch/libtracer_gate-x86_64.so");
    const AARCH64: &[u8] = include_bytes!("../arch/libtracer_gate-aarch64.so");

    #[test]
    fn library_exports_nothing_and_needs_a_loader_only_to_be_preloaded() {
        let layout = Layout::embedded().unwrap();
        assert!(layout.trampolines < layout.code_end && layout.code_end < layout.end);
        for library in [X86_64, AARCH64] {
            let file = object::File::parse(library).unwrap();
            let symbols: Vec<_> =
                file.dynamic_symbols().map(|it| (it.name().unwrap(), it.is_undefined())).collect();
            assert_eq!(symbols, [("environ", true)]);
            assert_eq!(
                file.dynamic_relocations().unwrap().count(),
                2,
                "`environ` and the constructor"
            );
            assert!(file.section_by_name(".data").is_none(), "its variables must start as zero");
        }
    }

    fn code_of(library: &[u8]) -> &[u8] {
        object::File::parse(library).unwrap().section_by_name(".text").unwrap().data().unwrap()
    }

    #[test]
    fn library_changes_no_vector_register() {
        let mut analyser = InstructionInfoFactory::new();
        for instruction in Decoder::new(64, code_of(X86_64), 0) {
            let used = analyser.info(&instruction).used_registers();
            assert!(
                !used.iter().any(|used| used.register().is_vector_register()),
                "{instruction:?}"
            );
        }
        for word in code_of(AARCH64).as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)) {
            // Bits 25 to 28 are the class of an instruction, and bit 22 tells a load from a store.
            let (computes, accesses) =
                (word >> 25 & 7 == 7 || word >> 25 & 15 == 2, word >> 25 & 7 == 6);
            assert!(!(computes || accesses && word >> 22 & 1 != 0), "{word:#x}");
        }
    }
}
