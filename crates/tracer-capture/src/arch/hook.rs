//! What a hook consists of on any CPU.
//!
//! A trampoline starts with data: an [`Info`], the gate's entry point, its own address and the tag of
//! the countdown. Its code follows.

use std::ops::RangeInclusive;

use tracer_common::shm::hook::{Info, TRAMPOLINE_BYTES};

use super::{
    JUMP_BYTES, PatchSite,
    native::trampoline::{ENTRY, PADDING},
};
use crate::event::CodeAlias;

pub(super) const GATE_ADDRESS: usize = size_of::<Info>();
pub(super) const OWN_ADDRESS: usize = GATE_ADDRESS + 8;
pub(super) const TAG: usize = OWN_ADDRESS + 8;
pub(super) const DATA_BYTES: usize = TAG + 8;

/// What the gate needs of a function's first instructions.
#[derive(Clone, Copy, Default)]
#[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "its instructions are all alike"))]
pub struct Needs {
    /// Threads may be running the function while it is patched.
    pub is_running: bool,
    /// The gate may read arguments that the function itself ignores.
    pub keeps_arguments: bool,
    /// A call whose first argument is null need not reach the gate.
    pub ignores_null: bool,
    /// An exception may unwind through the function.
    pub throws: bool,
    /// The addresses below the file are more likely to be free than those above it.
    pub prefers_below: bool,
}

/// The test by which a call of a sampled process can pass without entering the gate. It clobbers the flags
/// and some scratch registers.
#[derive(Clone, Copy, Default)]
pub struct Check {
    /// The address of the process's [`Set`](tracer_common::shm::sampled::Set).
    pub set: u64,
    /// The first argument is in a granule without sampled blocks.
    pub filter: bool,
    /// The thread's countdown has this tag, and covers the block's cost. A call with both tests is a
    /// `realloc`, and does not pass with a null pointer.
    pub countdown: Option<u32>,
}

/// What a trampoline does with a call.
#[derive(Clone, Copy)]
pub enum Entry {
    /// It leads to the gate's general entry at this address, unless it passes the check.
    Gate(u64, Check),
    /// It leads to one of the gate's entries for an exact trace.
    Exact(u64),
    /// It calls the function at this address in the file, which returns null where the hooked one would
    /// throw. `swapped` exchanges the first two arguments. After a null, the hooked function runs.
    Substitute { function: u64, swapped: bool },
}

/// A function to hook, as it is in its file.
pub struct TrampolineSpec<'a> {
    /// Its `original` is ignored, and its `function` is an address in the file.
    pub info: Info,
    pub site: &'a PatchSite,
    /// Added to an address in the file, this gives the address in the process.
    pub bias: u64,
    pub entry: Entry,
}

impl TrampolineSpec<'_> {
    /// The addresses in the process at which the trampoline has to begin, if its jump restricts those.
    pub fn starts(&self) -> Option<RangeInclusive<u64>> {
        let start = |target: &u64| target.wrapping_add(self.bias).wrapping_sub(ENTRY as u64);
        self.site.targets().map(|targets| start(targets.start())..=start(targets.end()))
    }
}

pub struct Trampoline {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// To be written at the patch site.
    pub jump: [u8; JUMP_BYTES],
    pub aliases: Vec<CodeAlias>,
}

impl Trampoline {
    /// Its bytes without the padding at their end.
    pub fn code(&self) -> &[u8] {
        &self.bytes[..self.aliases.last().map_or(0, |last| last.range.end - self.address) as usize]
    }
}

/// Code that makes a function call the request stub on its way, for as long as there is no gate.
pub struct Detour {
    pub bytes: Vec<u8>,
    /// To be written at the patch site.
    pub jump: [u8; JUMP_BYTES],
}

/// Whether one trampoline can be written over the other while threads run it.
pub fn is_same_trampoline(old: &[u8], new: &[u8]) -> bool {
    old[..TAG] == new[..TAG] && old[DATA_BYTES..] == new[DATA_BYTES..]
}

/// Builds code for `address`, as if that were in the file whose instructions it copies.
pub(super) struct Assembler {
    address: u64,
    pub bias: u64,
    pub bytes: Vec<u8>,
    aliases: Vec<CodeAlias>,
}

impl Assembler {
    pub fn new(address: u64, bias: u64) -> Self {
        Self { address, bias, bytes: Vec::new(), aliases: Vec::new() }
    }

    pub fn in_file(&self, offset: usize) -> u64 {
        self.address.wrapping_sub(self.bias).wrapping_add(offset as u64)
    }

    /// Tells the unwinder that, in the code since the previous alias, the stack is as it would be at the
    /// file's address `ip`, with `pushed` more bytes on it.
    pub fn alias(&mut self, ip: u64, pushed: u64) {
        let start = self.aliases.last().map_or(self.address, |last| last.range.end);
        let range = start..self.address + self.bytes.len() as u64;
        self.aliases.push(CodeAlias { range, ip: ip.wrapping_add(self.bias), pushed });
    }

    pub fn pad_to(&mut self, offset: usize) -> Option<()> {
        (self.bytes.len() <= offset).then(|| self.bytes.resize(offset, PADDING))
    }

    /// Fills in the data. `original` is the offset of the code that behaves like the unpatched function.
    pub fn finish(
        mut self,
        spec: &TrampolineSpec,
        original: usize,
        jump: [u8; JUMP_BYTES],
    ) -> Option<Trampoline> {
        self.pad_to(TRAMPOLINE_BYTES)?;
        let Self { address, bias, mut bytes, aliases } = self;
        let (gate, tag) = match spec.entry {
            Entry::Gate(gate, check) => (gate, check.countdown),
            Entry::Exact(gate) => (gate, None),
            Entry::Substitute { .. } => (0, None),
        };
        let function = spec.info.function.wrapping_add(bias);
        let info = Info { original: address + original as u64, function, ..spec.info };
        let words = [gate, address, tag.unwrap_or(0).into()];
        bytes[..DATA_BYTES]
            .copy_from_slice(&[bytemuck::bytes_of(&info), bytemuck::bytes_of(&words)].concat());
        Some(Trampoline { address, bytes, jump, aliases })
    }
}
