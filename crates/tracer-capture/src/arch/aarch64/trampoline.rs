//! Assembles the code to which a hooked function jumps.
//!
//! After a trampoline's data comes the way into the gate. Then comes the code to which the function
//! jumps: it undoes the function's first instruction, and makes a [`Check`]. A call that passes the check
//! goes on in code that behaves like the unpatched function. Every jump back into the function is a direct
//! one, which needs no landing pad.

use tracer_common::{
    arch::COUNTDOWN_OFFSET,
    shm::{
        sampled::{FILTER_BYTES, FILTER_OFFSET, GRANULE_BITS},
        sites::{HASH_FACTOR, HASH_SHIFT, SLOTS, WEIGHT_BITS},
    },
    site::Cookie,
};

use super::{
    instruction::{
        self, ADR, B, B_NE, BL, CBNZ, CBZ, FAR, Instruction, Kind, LDR_LITERAL, LR, MUL, NEAR, RET,
        SP, SUB, UMULH, constant, copy, extract, load, relative, store, subtract, three,
    },
    patch_site::{JUMP_BYTES, PatchSite},
};
use crate::arch::{
    Check, Detour, Entry, Trampoline, TrampolineSpec,
    hook::{Assembler, DATA_BYTES as TO_GATE, GATE_ADDRESS, TAG},
};

/// The offset of the code to which the function jumps.
pub const ENTRY: usize = TO_GATE + 12;

/// The distance between candidate addresses for a table of trampolines.
pub const PLACEMENT_STRIDE: u64 = 1 << 20;

/// Any call may change `x16` and `x17`. A function that gets a check calls others, and so may change the
/// other two as well.
const X14: u32 = 14;
const X15: u32 = 15;
const X16: u32 = 16;
const X17: u32 = 17;

fn jump(from: u64, to: u64) -> Option<[u8; JUMP_BYTES]> {
    relative(B, FAR, from, to).map(u32::to_le_bytes)
}

/// The target of the instruction `bytes` at `address`, if it is a jump of the kind that we write.
pub fn jump_target(address: u64, bytes: &[u8]) -> Option<u64> {
    match instruction::decode(bytes, address).next()?.kind() {
        Kind::Jump(target) => Some(target),
        _ => None,
    }
}

impl Assembler {
    fn emit(&mut self, words: impl IntoIterator<Item = u32>) {
        self.bytes.extend(words.into_iter().flat_map(u32::to_le_bytes));
    }

    /// Emits an instruction that holds the distance to `target`, an address in the file.
    fn refer(&mut self, word: u32, field: (u32, u32), target: u64) -> Option<()> {
        relative(word, field, self.in_file(self.bytes.len()), target).map(|word| self.emit([word]))
    }

    fn refer_to_own(&mut self, word: u32, offset: usize) -> Option<()> {
        self.refer(word, NEAR, self.in_file(offset))
    }

    /// Emits code that does what the instruction does in its own place.
    fn relocate(&mut self, instruction: Instruction) -> Option<()> {
        match instruction.kind() {
            Kind::Jump(target) => self.refer(B, FAR, target)?,
            Kind::Branch(target) => {
                self.emit([instruction.branching_ahead(8), B | 2]);
                self.refer(B, FAR, target)?
            }
            Kind::Address(register, address) => {
                self.emit(constant(register, address.wrapping_add(self.bias)))
            }
            Kind::Literal(address) => {
                let (register, load) = instruction.load_through_own_register()?;
                self.emit(constant(register, address.wrapping_add(self.bias)).chain([load]))
            }
            _ => self.emit([instruction.word]),
        }
        self.alias(instruction.address, 0);
        Some(())
    }

    /// Emits a copy of the displaced instruction, and a jump to the one after it.
    fn resume(&mut self, site: &PatchSite) -> Option<()> {
        self.relocate(site.displaced)?;
        self.refer(B, FAR, site.displaced.next())?;
        self.alias(site.displaced.next(), 0);
        Some(())
    }

    /// Multiplies two registers into a third, or enters the gate if the product is too large.
    fn multiply(&mut self, to: u32, first: u32, second: u32) -> Option<()> {
        self.emit([three(UMULH, X16, first, second)]);
        self.refer_to_own(CBNZ | X16, TO_GATE)?;
        self.emit([three(MUL, to, first, second)]);
        Some(())
    }

    /// Leaves one less than the block's [`cost`](tracer_common::shm::sites::Weight::cost) in `x15`. For
    /// a site without a weight, that is more than any countdown.
    fn cost(&mut self, weights: u64, cookie: Cookie) -> Option<()> {
        const EOR: u32 = 0xca00_0000;
        const LDR_INDEXED: u32 = 0xf860_7800;
        self.emit(constant(X16, HASH_FACTOR.into()));
        self.emit([three(MUL, X15, LR, X16), extract(X15, X15, HASH_SHIFT, SLOTS.ilog2())]);
        self.emit([
            subtract(X16, SP, 8),
            three(EOR, X15, X15, X16),
            extract(X15, X15, 0, SLOTS.ilog2()),
        ]);
        self.emit(constant(X16, weights).chain([three(LDR_INDEXED, X15, X16, X15)]));
        match cookie.counted() {
            true => self.multiply(X17, 0, 1)?,
            false => self.emit([copy(X17, cookie.size() as u32)]),
        }
        self.emit([0xf100_023f, 0x9a9f_1631]); // cmp x17, #0; csinc x17, x17, xzr, ne
        self.multiply(X15, X15, X17)?;
        self.emit([subtract(X15, X15, 1), extract(X15, X15, WEIGHT_BITS, 64 - WEIGHT_BITS)]);
        Some(())
    }

    /// Subtracts the block's cost from the countdown, unless that would change its tag or it has another.
    fn count(&mut self) -> Option<()> {
        self.emit([0xd53b_d040 | X14, load(X16, X14, COUNTDOWN_OFFSET)]); // mrs x14, tpidr_el0
        self.emit([three(SUB, X16, X16, X15), subtract(X16, X16, 1)]);
        self.refer_to_own(LDR_LITERAL | X17, TAG)?;
        self.emit([0xeb50_823f]); // cmp x17, x16, lsr #32
        self.refer_to_own(B_NE, TO_GATE)?;
        self.emit([store(X16, X14, COUNTDOWN_OFFSET)]);
        Some(())
    }

    fn check(&mut self, Check { set, filter, countdown }: Check, cookie: Cookie) -> Option<()> {
        const LDRB_INDEXED: u32 = 0x3860_6800;
        if filter && countdown.is_some() {
            self.refer_to_own(CBZ, TO_GATE)?;
        }
        if filter {
            self.emit([extract(X15, 0, GRANULE_BITS, FILTER_BYTES.ilog2())]);
            self.emit(constant(X16, set.wrapping_add(FILTER_OFFSET)));
            self.emit([three(LDRB_INDEXED, X15, X16, X15)]);
            self.refer_to_own(CBNZ | X15, TO_GATE)?;
        }
        if countdown.is_some() {
            self.cost(set, cookie)?;
            self.count()?;
        }
        Some(())
    }

    /// Its frame has `x29` and `x30` at the bottom, as [`super::unwind::SAVED_BY_TRAMPOLINE`] expects.
    fn substitute(&mut self, hooked: u64, function: u64, swapped: bool) -> Option<()> {
        let saved = || (0..3).map(|register| (register, 16 + 8 * register));
        self.emit([0xa9bd_7bfd]); // stp x29, x30, [sp, #-48]!
        self.alias(hooked, 0);
        self.emit(saved().map(|(register, offset)| store(register, SP, offset)));
        self.emit([instruction::add(29, SP, 0)]);
        self.emit(
            swapped.then_some([copy(X16, 0), copy(0, 1), copy(1, X16)]).into_iter().flatten(),
        );
        self.refer(BL, FAR, function)?;
        self.emit([copy(X16, 0)]);
        self.emit(saved().map(|(register, offset)| load(register, SP, offset)));
        self.emit([0xa8c3_7bfd]); // ldp x29, x30, [sp], #48
        self.alias(hooked, 48);
        self.emit([CBZ | 3 << 5 | X16, copy(0, X16), RET]); // a null skips the other two
        Some(())
    }
}

impl Trampoline {
    /// Returns `None` if the code does not fit, or if a jump to or from `address` cannot be encoded.
    pub fn assemble(spec: &TrampolineSpec, address: u64) -> Option<Self> {
        let &TrampolineSpec { info, site, bias, entry } = spec;
        let (mut code, cookie) = (Assembler::new(address, bias), Cookie(info.cookie.into()));
        let jump = jump(site.at, code.in_file(ENTRY))?;
        code.pad_to(TO_GATE)?;
        code.refer_to_own(ADR | X16, 0)?;
        code.refer_to_own(LDR_LITERAL | X17, GATE_ADDRESS)?;
        code.emit([0xd61f_0220]); // br x17
        code.alias(info.function, 0);
        code.emit(site.prefix.map(|(_, undo)| undo));
        code.alias(site.at, 0);
        match entry {
            Entry::Gate(_, Check { filter: false, countdown: None, .. }) | Entry::Exact(_) => {
                code.refer(B, FAR, code.in_file(TO_GATE))?
            }
            Entry::Gate(_, check) => code.check(check, cookie)?,
            Entry::Substitute { function, swapped } => {
                code.substitute(info.function, function, swapped)?
            }
        }
        code.alias(info.function, 0);
        let original = code.bytes.len();
        site.prefix.iter().try_for_each(|&(first, _)| code.relocate(first))?;
        code.resume(site)?;
        code.finish(spec, original, jump)
    }
}

impl Detour {
    /// Its room, which is enough for the longest relocated instruction.
    pub const BYTES: u64 = 36;
    /// The offset of the displaced instruction's copy. It can be replaced by a jump too.
    pub const RESUME: u64 = 12;

    /// `address` must be a multiple of [`Self::BYTES`].
    pub fn assemble(site: &PatchSite, bias: u64, address: u64, stub: u64) -> Option<Self> {
        let mut code = Assembler::new(address, bias);
        code.emit([copy(X17, LR)]);
        code.refer(BL, FAR, stub.wrapping_sub(bias))?;
        code.emit([copy(LR, X17)]);
        code.resume(site)?;
        code.pad_to(Self::BYTES as usize)?;
        Some(Self { jump: jump(site.at, code.in_file(0))?, bytes: code.bytes })
    }

    /// The jump that leads from the detour at `address` to wherever `site_jump` at `site` leads.
    pub fn forwarding(address: u64, site: u64, site_jump: &[u8]) -> Option<[u8; JUMP_BYTES]> {
        jump(address + Self::RESUME, jump_target(site, site_jump)?)
    }
}

/// Fills the unused bytes. Four of them are `udf #0`.
pub const PADDING: u8 = 0;
