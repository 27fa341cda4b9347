//! The embedded gate library and its layout.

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
    /// An extra copy, used only for its trampolines, which must be within jump range of the
    /// allocator.
    ExtraTrampolines,
}

impl Role {
    /// The name of the memfd. Its checksum distinguishes this build's gate from another build's.
    pub fn name(self) -> String {
        static CHECKSUM: LazyLock<u32> = LazyLock::new(|| crc32fast::hash(LIBRARY));
        format!(
            "{GATE_PREFIX}{}-{:08x}",
            if self == Self::Gate { "gate" } else { "annex" },
            *CHECKSUM
        )
    }

    /// The role of the mapping with this path, if this build of tracer created it.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.to_str()?.strip_prefix("/memfd:")?;
        [Self::Gate, Self::ExtraTrampolines].into_iter().find(|role| role.name() == name)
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
