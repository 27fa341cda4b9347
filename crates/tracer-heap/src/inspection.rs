//! The result of an inspection. It holds no address and no byte of the heap, and its text is escaped.

use std::{fmt, ops::AddAssign, time::Duration};

use tracer_format::{recording::Allocator, units};

#[derive(Clone, Debug, Default)]
pub struct Inspection {
    pub process: Process,
    /// The allocator that serves `malloc`, if it was recognized.
    pub allocator: Option<Allocator>,
    /// Blocks that are proved lost, with what hangs from them.
    pub leaked: Amount,
    /// All other blocks.
    pub reachable: Amount,
    /// The part of `reachable` to which no pointer was found, without proof that there is none.
    pub doubtful: Amount,
    /// What the allocator holds and has not handed out. `None` if its structures were not read.
    pub free: Option<Free>,
    /// Largest first.
    pub types: Vec<Type>,
    /// The dominator tree, with like blocks merged. A parent comes before its children, and every
    /// block is in exactly one node.
    pub holders: Vec<Holder>,
    /// One for each block of the request, in its order. `None` if no such block is in use.
    pub fates: Vec<Option<Fate>>,
    /// The pointers from one lost block of the request to another.
    pub lost_edges: Vec<LostEdge>,
    /// What is unknown or partial.
    pub limits: Vec<Limit>,
    /// For how long threads of the target were stopped, in all.
    pub paused: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    /// The path of the executable.
    pub program: String,
    pub threads: u32,
    /// The memory that was found to hold data: resident or swapped, and not a copy of a file.
    pub memory_bytes: u64,
}

/// Sizes are the caller's for an exact request, and else the allocator's usable sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub blocks: u64,
    pub bytes: u64,
}

impl Amount {
    pub(crate) fn block(bytes: u64) -> Self {
        Self { blocks: 1, bytes }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.blocks += other.blocks;
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Free {
    pub bytes: u64,
    /// The part of `bytes` that occupies memory.
    pub resident: u64,
}

#[derive(Clone, Debug)]
pub struct Type {
    /// For example `Session`, `char[]` or `48-byte blocks`.
    pub name: String,
    pub source: TypeSource,
    /// With the leaked blocks.
    pub all: Amount,
    pub leaked: Amount,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypeSource {
    Vtable,
    DebugInfo,
    Size,
    /// Vtable pointers were counted in memory whose blocks are unknown. Freed objects may be among
    /// them, bytes are zero unless debug data has the size, and no holder or total includes them.
    Census,
}

#[derive(Clone, Debug)]
pub struct Holder {
    /// An index into [`Inspection::holders`]. A root and a lost head have none.
    pub parent: Option<u32>,
    /// For example `open_sessions`, `stack of thread worker`, or a type's name.
    pub name: String,
    pub kind: HolderKind,
    /// The blocks of this node itself. A root has none.
    pub own: Amount,
    /// With all nodes below.
    pub retained: Amount,
    pub is_leaked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HolderKind {
    Variable,
    /// A stack or registers.
    Thread,
    ThreadLocal,
    /// A mapping that is not the allocator's.
    Mapping,
    /// The kernel's copy of a pointer, as in `epoll` data.
    Kernel,
    /// Several roots, of which one is named.
    Shared,
    /// Stands for the pointers that may exist to [`Inspection::doubtful`] blocks.
    Unknown,
    /// Blocks of the type with this index in [`Inspection::types`].
    Blocks(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fate {
    pub class: Class,
    /// The index of the block's node in [`Inspection::holders`].
    pub holder: u32,
}

/// Both ends are indices into the blocks of the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LostEdge {
    pub from: u32,
    pub to: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Reachable,
    /// No block outside its own cycle points to it.
    LostHead,
    /// Only lost blocks point to it.
    LostIndirectly,
}

/// Something that the inspection could not know. `Display` gives a sentence for a report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The blocks of this allocator cannot be listed. `None` is one that was not recognized.
    UnknownBlocks(Option<Allocator>),
    /// The process has this runtime, whose pointers cannot all be recognized.
    CollectedHeap(&'static str),
    /// So many bytes of the heap could not be divided into blocks.
    Damaged(u64),
    /// So many bytes of memory are missing from the core or could not be read.
    Unreadable(u64),
    /// A file that the process had mapped cannot be opened, or has changed.
    MissingFile(String),
    /// The process changed its memory while it was read.
    Busy,
    /// So many threads could not be stopped without harm, and their registers are unknown.
    UnreadRegisters(u32),
    /// The kernel may hold pointers for this facility, and they could not be read.
    KernelPointers(&'static str),
}

impl Limit {
    /// Whether `leaked` says nothing about the program: a leak budget cannot be checked.
    pub fn prevents_proof(&self) -> bool {
        matches!(self, Self::UnknownBlocks(_) | Self::CollectedHeap(_) | Self::Unreadable(_))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::UnknownBlocks(allocator) => {
                let name = match allocator {
                    Some(Allocator::Jemalloc) => "jemalloc",
                    Some(Allocator::Tcmalloc) => "tcmalloc",
                    Some(Allocator::Mimalloc) => "mimalloc",
                    _ => "this process's allocator",
                };
                write!(
                    f,
                    "The blocks of {name} cannot be listed, so leaks and holders are unknown. \
                     An exact `tracer run` finds both."
                )
            }
            Self::CollectedHeap(runtime) => {
                write!(
                    f,
                    "{runtime} can hold pointers in forms that cannot be recognized, so no leak is claimed."
                )
            }
            Self::Damaged(bytes) => write!(
                f,
                "{} of the heap is damaged or has an unknown layout. The figures leave it out.",
                units::size(*bytes)
            ),
            Self::Unreadable(bytes) => write!(
                f,
                "{} of memory could not be read, so the figures are partial and no leak is claimed.",
                units::size(*bytes)
            ),
            Self::MissingFile(path) => {
                write!(
                    f,
                    "{path} is missing or has changed, so its variables and types have no names."
                )
            }
            Self::Busy => f.write_str(
                "The process ran while it was read, so the figures are approximate and a few leaks \
                 of each type count as reachable.",
            ),
            Self::UnreadRegisters(threads) => write!(
                f,
                "The registers of {} could not be read without disturbing the process, so a few \
                 leaks of each type count as reachable.",
                units::counted((*threads).into(), "thread")
            ),
            Self::KernelPointers(facility) => write!(
                f,
                "The kernel may hold pointers for {facility} that cannot be read, so some leaks of \
                 each type count as reachable."
            ),
        }
    }
}

/// All blocks of a heap.
#[derive(Clone, Copy, Default)]
pub struct HeapSize {
    pub bytes: u64,
    /// The part of `bytes` that has been touched.
    pub resident: u64,
}
