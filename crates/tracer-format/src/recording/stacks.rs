//! The records of modules, frames and stacks.

use serde::{Deserialize, Serialize};

use crate::ids::{FrameId, ModuleId};

/// The path of the kernel's [`Module`]. Kernel frames have no offset, because an offset would
/// reveal the kernel's address.
pub const KERNEL: &str = "[kernel]";

/// The name of the innermost frame of Python's arenas, which hold its small objects.
pub const PYTHON_OBJECTS: &str = "[Python objects]";

stored! {
    #[derive(Eq, Hash)]
    pub struct Module {
        pub path: String,
        pub build_id: Vec<u8>,
    }

    /// The load segments of the file with this build id, which a separate debug file lacks. This
    /// record precedes the frames in that file.
    pub struct Placement {
        pub build_id: Vec<u8>,
        pub segments: Vec<Segment>,
    }

    pub struct Segment {
        pub address: u64,
        pub offset: u64,
        pub len: u64,
    }

    #[derive(Eq, Hash)]
    pub struct Frame {
        /// Absent for generated code.
        pub module: Option<ModuleId>,
        /// The file offset of a byte in the calling instruction.
        pub offset: u64,
        /// The function, then those inlined into it, outermost first. Empty if unresolved.
        pub symbols: Vec<Symbol>,
    }

    /// Replaces a frame of generated code whose name has become known.
    pub struct LateFrame {
        pub id: FrameId,
        pub frame: Frame,
    }

    #[derive(Copy, Eq, Hash)]
    pub enum Language {
        Python,
        JavaScript,
        Java,
    }

    #[derive(Eq, Hash)]
    pub struct Symbol {
        pub name: String,
        /// Empty if unknown.
        pub file: String,
        /// Zero if unknown.
        pub line: u32,
    }

    /// New nodes of the tree of stacks, in the order of their ids.
    pub struct Stacks {
        /// For each node, its id minus its parent's id, and its frame.
        pub nodes: Vec<(u32, FrameId)>,
    }
}

impl Language {
    /// The path of the [`Module`] that the language's frames are in.
    pub fn module(self) -> &'static str {
        match self {
            Self::Python => "[python]",
            Self::JavaScript => "[javascript]",
            Self::Java => "[java]",
        }
    }

    pub fn of_module(path: &str) -> Option<Self> {
        [Self::Python, Self::JavaScript, Self::Java].into_iter().find(|it| it.module() == path)
    }
}

impl Symbol {
    /// A symbol without a source file or line.
    pub fn named(name: String) -> Self {
        Self { name, file: String::new(), line: 0 }
    }
}

impl Segment {
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.address.checked_add(offset.checked_sub(self.offset).filter(|&it| it < self.len)?)
    }
}
