//! The two embedded libraries of the gate, and their layouts.

use std::{ops::Range, path::Path, sync::LazyLock};

use tracer_common::{
    gate::{Directory, SECTION, VERSION},
    shm,
};

use super::Elf;
use crate::procfs::GATE_PREFIX;

pub static LIBRARY: &[u8] = include_bytes!("libtracer_gate.so");
static SHM_LIBRARY: &[u8] = include_bytes!("libtracer_gate_shm.so");
pub const FILE_NAME: &str = "libtracer_gate.so";

/// Why a copy of the library is mapped into a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Gate,
    /// An extra copy, used only for its trampolines, which must be within jump range of the
    /// allocator.
    ExtraTrampolines,
    /// The gate that records into shared memory.
    SharedMemory,
}

impl Role {
    pub fn library(self) -> &'static [u8] {
        if self == Self::SharedMemory { SHM_LIBRARY } else { LIBRARY }
    }

    /// The name of the memfd. Its checksum distinguishes this build's gate from another build's.
    pub fn name(self) -> String {
        static CHECKSUMS: LazyLock<[u32; 2]> =
            LazyLock::new(|| [LIBRARY, SHM_LIBRARY].map(crc32fast::hash));
        let [sampling, shm] = *CHECKSUMS;
        match self {
            Self::Gate => format!("{GATE_PREFIX}gate-{sampling:08x}"),
            Self::ExtraTrampolines => format!("{GATE_PREFIX}annex-{sampling:08x}"),
            Self::SharedMemory => format!("{GATE_PREFIX}shm-{shm:08x}"),
        }
    }

    /// The role of the mapping with this path, if this build of tracer created it.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.to_str()?.strip_prefix("/memfd:")?;
        [Self::Gate, Self::ExtraTrampolines, Self::SharedMemory]
            .into_iter()
            .find(|role| role.name() == name)
    }
}

/// Virtual addresses in the library. For code, these equal the file offsets.
#[derive(Clone, Debug)]
pub struct Layout {
    pub memory: u64,
    pub slow_path: u64,
    pub site: u64,
    pub trampolines: u64,
    pub stub: Range<u64>,
    pub code_end: u64,
}

impl Layout {
    /// `None` for a gate that this release cannot work with.
    pub fn of(elf: &Elf) -> Option<Self> {
        let (start, bytes) = elf.section(SECTION)?;
        let directory = bytemuck::try_pod_read_unaligned::<Directory>(&bytes).ok();
        let Directory { memory, slow_path, site, trampolines, stub, .. } =
            directory.filter(|directory| directory.version == VERSION)?;
        let at = |distance| start.checked_add_signed(distance).filter(|&address| address < 1 << 30);
        Some(Self {
            memory: at(memory)?,
            slow_path: at(slow_path)?,
            site: at(site)?,
            trampolines: at(trampolines)?,
            stub: at(stub[0])?..at(stub[1])?,
            code_end: elf.end_of_segment(0)?,
        })
    }
}

/// Virtual addresses in the library of [`Role::SharedMemory`].
#[derive(Clone, Copy, Debug)]
pub struct ShmLayout {
    pub hook_entry: u64,
    pub static_entry: u64,
    pub trampolines: u64,
    pub code_end: u64,
    pub end: u64,
}

impl ShmLayout {
    pub fn of(elf: &Elf) -> Option<Self> {
        let (start, bytes) = elf.section(SECTION)?;
        let directory: shm::Directory = bytemuck::try_pod_read_unaligned(&bytes).ok()?;
        let at = |distance| start.checked_add_signed(distance);
        Some(Self {
            hook_entry: at(directory.hook_entry)?,
            static_entry: at(directory.static_entry)?,
            trampolines: at(directory.trampolines)?,
            code_end: elf.end_of_segment(0)?,
            end: at(directory.end)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, InstructionInfoFactory};
    use object::{Object, ObjectSection, ObjectSymbol};
    use tracer_common::gate::{TRAMPOLINE_BYTES, TRAMPOLINES, UNPROBED};

    use super::*;
    use crate::procfs::in_memory;

    #[test]
    fn library_runs_without_a_loader_and_leaves_vector_registers_alone() {
        let elf = Elf::new(in_memory(LIBRARY).unwrap()).unwrap();
        let layout = Layout::of(&elf).unwrap();
        assert_eq!(elf.offset_of(layout.site), Some(layout.site));
        assert_eq!(LIBRARY[layout.site as usize], UNPROBED);
        assert!(layout.trampolines + (TRAMPOLINES * TRAMPOLINE_BYTES) as u64 <= layout.code_end);

        let file = object::File::parse(LIBRARY).unwrap();
        let imports = file.dynamic_symbols().filter(|symbol| symbol.is_undefined());
        let mut imports: Vec<_> = imports.map(|symbol| symbol.name().unwrap()).collect();
        imports.sort();
        assert_eq!(imports, ["dlerror", "dlsym"]);

        let [text, slots] = [".text", ".got"].map(|name| file.section_by_name(name).unwrap());
        assert_eq!(slots.size(), 16, "only the two imports may need the loader");
        assert_uses_no_vector_register(&text);
    }

    #[test]
    fn shared_memory_library_exports_nothing_and_needs_a_loader_only_to_be_preloaded() {
        let layout = ShmLayout::of(&Elf::new(in_memory(SHM_LIBRARY).unwrap()).unwrap()).unwrap();
        assert!(layout.trampolines < layout.code_end && layout.code_end < layout.end);
        let file = object::File::parse(SHM_LIBRARY).unwrap();
        let symbols: Vec<_> =
            file.dynamic_symbols().map(|it| (it.name().unwrap(), it.is_undefined())).collect();
        assert_eq!(symbols, [("environ", true)]);
        assert_eq!(file.dynamic_relocations().unwrap().count(), 2, "`environ` and the constructor");
        assert!(file.section_by_name(".data").is_none(), "its variables must start as zero");
        assert_uses_no_vector_register(&file.section_by_name(".text").unwrap());
    }

    fn assert_uses_no_vector_register(text: &object::Section) {
        let mut analyser = InstructionInfoFactory::new();
        for instruction in Decoder::with_ip(64, text.data().unwrap(), text.address(), 0) {
            let used = analyser.info(&instruction).used_registers();
            assert!(
                !used.iter().any(|used| used.register().is_vector_register()),
                "{instruction:?}"
            );
        }
    }
}
