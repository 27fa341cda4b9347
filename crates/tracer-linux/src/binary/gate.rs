//! The gate's library, which is embedded, and where things are in it.

use std::{ops::Range, path::Path, sync::LazyLock};

use tracer_common::gate::{Directory, SECTION, VERSION};

use super::Elf;
use crate::procfs::GATE_PREFIX;

pub const LIBRARY: &[u8] = include_bytes!("libtracer_gate.so");
pub const FILE_NAME: &str = "libtracer_gate.so";

/// Why a copy of the library is mapped into a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Gate,
    /// Only for its cells, which have to be near the allocator.
    Annex,
}

impl Role {
    /// Of the file in memory. It tells this build's from another's.
    pub fn name(self) -> String {
        static CHECKSUM: LazyLock<u32> = LazyLock::new(|| crc32fast::hash(LIBRARY));
        format!(
            "{GATE_PREFIX}{}-{:08x}",
            if self == Self::Gate { "gate" } else { "annex" },
            *CHECKSUM
        )
    }

    /// Of a mapping with this path, if this build has made it.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.to_str()?.strip_prefix("/memfd:")?;
        [Self::Gate, Self::Annex].into_iter().find(|role| role.name() == name)
    }
}

/// Addresses as the file numbers them, which for code are its offsets too.
#[derive(Clone, Debug)]
pub struct Layout {
    pub memory: u64,
    pub door: u64,
    pub site: u64,
    pub cells: u64,
    pub stub: Range<u64>,
    pub code_end: u64,
}

impl Layout {
    /// `None` for a gate that this release cannot work with.
    pub fn of(elf: &Elf) -> Option<Self> {
        let (start, bytes) = elf.section(SECTION)?;
        let directory = bytemuck::try_pod_read_unaligned::<Directory>(&bytes).ok();
        let Directory { memory, door, site, cells, stub, .. } =
            directory.filter(|it| it.version == VERSION)?;
        let at = |distance| start.checked_add_signed(distance).filter(|&it| it < 1 << 30);
        Some(Self {
            memory: at(memory)?,
            door: at(door)?,
            site: at(site)?,
            cells: at(cells)?,
            stub: at(stub[0])?..at(stub[1])?,
            code_end: elf.end_of_segment(0)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, InstructionInfoFactory};
    use object::{Object, ObjectSection, ObjectSymbol};
    use tracer_common::gate::{CELL_BYTES, CELLS, UNPROBED};

    use super::*;
    use crate::procfs::in_memory;

    #[test]
    fn library_runs_without_a_loader_and_leaves_vector_registers_alone() {
        let elf = Elf::new(in_memory(LIBRARY).unwrap()).unwrap();
        let layout = Layout::of(&elf).unwrap();
        assert_eq!(elf.offset_of(layout.site), Some(layout.site));
        assert_eq!(LIBRARY[layout.site as usize], UNPROBED);
        assert!(layout.cells + (CELLS * CELL_BYTES) as u64 <= layout.code_end);

        let file = object::File::parse(LIBRARY).unwrap();
        let imports = file.dynamic_symbols().filter(|it| it.is_undefined());
        let mut imports: Vec<_> = imports.map(|it| it.name().unwrap()).collect();
        imports.sort();
        assert_eq!(imports, ["dlerror", "dlsym"]);

        let [text, slots] = [".text", ".got"].map(|name| file.section_by_name(name).unwrap());
        assert_eq!(slots.size(), 16, "only the two imports may need the loader");
        let mut analyser = InstructionInfoFactory::new();
        for instruction in Decoder::with_ip(64, text.data().unwrap(), text.address(), 0) {
            let used = analyser.info(&instruction).used_registers();
            assert!(!used.iter().any(|it| it.register().is_vector_register()), "{instruction:?}");
        }
    }
}
