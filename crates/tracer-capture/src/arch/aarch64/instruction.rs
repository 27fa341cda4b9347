//! Decodes the few A64 instructions whose meaning depends on their address, and encodes those that
//! trampolines are made of. Every other instruction can be copied as it is.

pub type Register = u32;
/// The same number means the zero register where an instruction cannot take the stack pointer.
pub const SP: Register = 31;
pub const LR: Register = 30;

pub const BYTES: u64 = 4;
pub const NOP: u32 = 0xd503_201f;
pub const RET: u32 = 0xd65f_03c0;
/// The `brk` that the kernel writes for a uprobe, and the one that debuggers write.
pub const BREAKPOINTS: [u32; 2] = [0xd420_00a0, 0xd420_0000];
/// `paciasp` and `pacibsp`, each with the instruction that undoes it.
pub const SIGNINGS: [(u32, u32); 2] = [(0xd503_233f, 0xd503_23bf), (0xd503_237f, 0xd503_23ff)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `b`
    Jump(u64),
    /// `b.cond`, `cbz`, `cbnz`, `tbz` or `tbnz`
    Branch(u64),
    /// `bl` or `blr`
    Call,
    /// `br`, or a jump or return that authenticates its target
    JumpToRegister,
    Return,
    /// `adr` or `adrp`
    Address(Register, u64),
    /// A load from near the instruction
    Literal(u64),
    /// `brk`, `hlt` or `udf`
    Trap,
    /// `svc`, or an exclusive access, which must stay next to its partner
    Fixed,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: u64,
    pub word: u32,
}

pub fn decode(code: &[u8], address: u64) -> impl Iterator<Item = Instruction> + Clone {
    code.as_chunks().0.iter().enumerate().map(move |(index, &bytes)| Instruction {
        address: address.wrapping_add(BYTES * index as u64),
        word: u32::from_le_bytes(bytes),
    })
}

impl Instruction {
    pub fn next(self) -> u64 {
        self.address.wrapping_add(BYTES)
    }

    pub fn is(self, mask: u32, bits: u32) -> bool {
        self.word & mask == bits
    }

    pub fn field(self, low: u32, bits: u32) -> u32 {
        self.word >> low & ((1 << bits) - 1)
    }

    fn signed(self, low: u32, bits: u32) -> i64 {
        i64::from((self.word << (32 - low - bits)) as i32 >> (32 - bits))
    }

    fn is_bit_test(self) -> bool {
        self.is(0x7e00_0000, 0x3600_0000)
    }

    pub fn kind(self) -> Kind {
        let target = |low, bits| self.address.wrapping_add_signed(4 * self.signed(low, bits));
        let distance = self.signed(5, 19) << 2 | i64::from(self.field(29, 2));
        let address = |value| Kind::Address(self.field(0, 5), value);
        match () {
            () if self.is(0xfc00_0000, 0x1400_0000) => Kind::Jump(target(0, 26)),
            () if self.is(0xfc00_0000, 0x9400_0000) => Kind::Call,
            () if self.is(0xff00_0000, 0x5400_0000) || self.is(0x7e00_0000, 0x3400_0000) => {
                Kind::Branch(target(5, 19))
            }
            () if self.is_bit_test() => Kind::Branch(target(5, 14)),
            () if self.is(0xffff_fc1f, 0xd65f_0000) => Kind::Return,
            () if self.is(0xfee0_0000, 0xd620_0000) => Kind::Call,
            () if self.is(0xfe00_0000, 0xd600_0000) => Kind::JumpToRegister,
            () if self.is(0x9f00_0000, 0x1000_0000) => {
                address(self.address.wrapping_add_signed(distance))
            }
            () if self.is(0x9f00_0000, 0x9000_0000) => {
                address((self.address & !0xfff).wrapping_add_signed(distance << 12))
            }
            () if self.is(0x3b00_0000, 0x1800_0000) => Kind::Literal(target(5, 19)),
            () if self.is(0xffe0_001c, 0xd400_0000) || self.is(0x3f80_0000, 0x0800_0000) => {
                Kind::Fixed
            }
            () if self.is(0xff00_0000, 0xd400_0000) || self.word >> 16 == 0 => Kind::Trap,
            () => Kind::Other,
        }
    }

    pub fn target(self) -> Option<u64> {
        match self.kind() {
            Kind::Jump(target) | Kind::Branch(target) => Some(target),
            _ => None,
        }
    }

    pub fn is_bti(self) -> bool {
        self.is(0xffff_ff3f, 0xd503_241f)
    }

    /// For a [`Kind::Branch`]: the same test, with a target that is `distance` bytes ahead.
    pub fn branching_ahead(self, distance: u32) -> u32 {
        let bits = if self.is_bit_test() { 14 } else { 19 };
        self.word & !(((1 << bits) - 1) << 5) | (distance / 4) << 5
    }

    /// For a [`Kind::Literal`] that loads an integer: its register, and the same load from the address
    /// in that register.
    pub fn load_through_own_register(self) -> Option<(Register, u32)> {
        let register = Some(self.field(0, 5)).filter(|&it| it != SP && self.field(26, 1) == 0)?;
        let load = [0xb940_0000, 0xf940_0000, 0xb980_0000].get(self.field(30, 2) as usize)?;
        Some((register, load | register << 5 | register))
    }

    /// By how many bytes the instruction lowers the stack pointer, if it changes no other register.
    pub fn stack_taken(self) -> Option<u32> {
        let change = match () {
            // stp of two 64-bit registers, pre-indexed
            () if self.is(0xffc0_03e0, 0xa980_03e0) => 8 * self.signed(15, 7),
            // str of one, pre-indexed
            () if self.is(0xffe0_0fe0, 0xf800_0fe0) => self.signed(12, 9),
            // sub sp, sp, #immediate
            () if self.is(0xffc0_03ff, 0xd100_03ff) => -i64::from(self.field(10, 12)),
            () => return None,
        };
        u32::try_from(-change).ok()
    }
}

/// An instruction whose field of `bits` from bit `low` on holds the distance from `from` to `to`.
pub fn relative(word: u32, (low, bits): (u32, u32), from: u64, to: u64) -> Option<u32> {
    let distance = to.wrapping_sub(from) as i64;
    let fits = distance % 4 == 0 && (-(1 << (bits + 1))..1 << (bits + 1)).contains(&distance);
    fits.then_some(word | ((distance / 4) as u32 & ((1 << bits) - 1)) << low)
}

/// The distance fields of `b` and `bl`, and of most other instructions that have one.
pub const FAR: (u32, u32) = (0, 26);
pub const NEAR: (u32, u32) = (5, 19);

pub const B: u32 = 0x1400_0000;
pub const BL: u32 = 0x9400_0000;
pub const B_NE: u32 = 0x5400_0001;
pub const CBZ: u32 = 0xb400_0000;
pub const CBNZ: u32 = 0xb500_0000;
pub const ADR: u32 = 0x1000_0000;
pub const LDR_LITERAL: u32 = 0x5800_0000;

pub const MUL: u32 = 0x9b00_7c00;
pub const UMULH: u32 = 0x9bc0_7c00;
pub const SUB: u32 = 0xcb00_0000;
const ORR: u32 = 0xaa00_0000;

/// An instruction with a target and two sources.
pub const fn three(word: u32, to: Register, first: Register, second: Register) -> u32 {
    word | second << 16 | first << 5 | to
}

/// Neither register may be the stack pointer.
pub const fn copy(to: Register, from: Register) -> u32 {
    three(ORR, to, SP, from)
}

pub const fn add(to: Register, from: Register, immediate: u32) -> u32 {
    0x9100_0000 | immediate << 10 | from << 5 | to
}

pub const fn subtract(to: Register, from: Register, immediate: u32) -> u32 {
    add(to, from, immediate) | 1 << 30
}

/// `ubfx`
pub const fn extract(to: Register, from: Register, low: u32, bits: u32) -> u32 {
    0xd340_0000 | low << 16 | (low + bits - 1) << 10 | from << 5 | to
}

pub const fn load(to: Register, base: Register, offset: u32) -> u32 {
    0xf940_0000 | (offset / 8) << 10 | base << 5 | to
}

pub const fn store(from: Register, base: Register, offset: u32) -> u32 {
    load(from, base, offset) & !(1 << 22)
}

/// `movz`, and a `movk` for each further quarter of the value that is not zero.
pub fn constant(to: Register, value: u64) -> impl Iterator<Item = u32> {
    (0..4).filter_map(move |quarter| {
        let (word, part) =
            (if quarter == 0 { 0xd280_0000 } else { 0xf280_0000 }, value >> (16 * quarter));
        (quarter == 0 || part as u16 != 0)
            .then_some(word | quarter << 21 | u32::from(part as u16) << 5 | to)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    // The words in these tests are those that GNU as gives for the instructions in the comments.

    #[test]
    fn instructions_are_told_apart() {
        let at = |word| Instruction { address: 0x1_1008, word };
        for (word, kind) in [
            (0x17ff_fffe, Kind::Jump(0x1_1000)),   // b .-8
            (0x5400_0040, Kind::Branch(0x1_1010)), // b.eq .+8
            (0xb4ff_ffc0, Kind::Branch(0x1_1000)), // cbz x0, .-8
            (0xb7ff_ffc0, Kind::Branch(0x1_1000)), // tbnz x0, #63, .-8
            (0x9400_0002, Kind::Call),             // bl .+8
            (0xd63f_0020, Kind::Call),             // blr x1
            (0xd73f_0822, Kind::Call),             // blraa x1, x2
            (0xd61f_0220, Kind::JumpToRegister),   // br x17
            (0xd65f_0bff, Kind::JumpToRegister),   // retaa
            (RET, Kind::Return),
            (0x3000_0001, Kind::Address(1, 0x1_1009)), // adr x1, .+1
            (0xf0ff_ffe2, Kind::Address(2, 0x1_0000)), // adrp x2, one page back
            (0x5800_0043, Kind::Literal(0x1_1010)),    // ldr x3, .+8
            (0xd400_0001, Kind::Fixed),                // svc #0
            (0xc85f_fc20, Kind::Fixed),                // ldaxr x0, [x1]
            (0xc8df_fc20, Kind::Other),                // ldar x0, [x1]
            (0xd53b_d041, Kind::Other),                // mrs x1, tpidr_el0
            (BREAKPOINTS[0], Kind::Trap),
            (0, Kind::Trap),
        ] {
            assert_eq!(at(word).kind(), kind, "{word:#x}");
        }
        // stp x29, x30, [sp, #-48]!; str x19, [sp, #-32]!; sub sp, sp, #80; stp x0, x1, [sp, #16]!
        let taken =
            [0xa9bd_7bfd, 0xf81e_0ff3, 0xd101_43ff, 0xa981_07e0].map(|it| at(it).stack_taken());
        assert_eq!(taken, [Some(48), Some(32), Some(80), None]);
    }

    #[test]
    fn jump_reaches_128_mib_each_way() {
        let jump =
            |distance: i64| relative(B, FAR, 1 << 40, (1u64 << 40).wrapping_add_signed(distance));
        assert_eq!([jump(-1 << 27), jump((1 << 27) - 4)], [Some(0x1600_0000), Some(0x15ff_ffff)]);
        assert_eq!([jump((-1 << 27) - 4), jump(1 << 27), jump(2)], [None; 3]);
    }

    #[test]
    fn encodings_are_those_of_the_assembler() {
        assert_eq!(
            [
                copy(17, 30),
                add(SP, SP, 48),
                subtract(16, SP, 8),
                extract(15, 0, 6, 19),
                store(16, 14, 8)
            ],
            [0xaa1e_03f1, 0x9100_c3ff, 0xd100_23f0, 0xd346_600f, 0xf900_05d0]
        );
        // mov x16, #0x1234; movk x16, #0xffff, lsl #32
        assert_eq!(Vec::from_iter(constant(16, 0xffff_0000_1234)), [0xd282_4690, 0xf2df_fff0]);
    }
}
