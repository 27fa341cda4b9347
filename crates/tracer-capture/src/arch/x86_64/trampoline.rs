//! Assembles the code to which a hooked function jumps.
//!
//! After a trampoline's data comes the way into the gate. Then comes the code to which the function
//! jumps: it undoes the function's first instructions, and makes a [`Check`]. A call that passes the check
//! goes on in code that behaves like the unpatched function.

use iced_x86::{Encoder, Instruction};
use tracer_common::{
    arch::COUNTDOWN_OFFSET,
    shm::{
        sampled::{FILTER_BYTES, FILTER_OFFSET, GRANULE_BITS},
        sites::{HASH_FACTOR, HASH_SHIFT, SLOTS, WEIGHT_BITS},
    },
    site::Cookie,
};

use super::patch_site::{JUMP_BYTES, PatchSite};
use crate::arch::{
    Check, Detour, Entry, Trampoline, TrampolineSpec,
    hook::{Assembler, DATA_BYTES as TO_GATE, GATE_ADDRESS, OWN_ADDRESS, TAG},
};

/// The offset of the code to which the function jumps.
pub const ENTRY: usize = 128;

/// The distance between candidate addresses for a table of trampolines. It changes each of the upper
/// bytes of a jump's displacement, so a trampoline that is refused at one may work at the next.
pub const PLACEMENT_STRIDE: u64 = 0x0602_0000;

const BREAKPOINT: u8 = 0xcc;
/// Fills the unused bytes.
pub const PADDING: u8 = BREAKPOINT;
const NOP: u8 = 0x90;
const CALL: [u8; 1] = [0xe8];
const JUMP: [u8; 1] = [0xe9];
const JO: [u8; 2] = [0x0f, 0x80];
const JB: [u8; 2] = [0x0f, 0x82];
const JZ: [u8; 2] = [0x0f, 0x84];
const JNZ: [u8; 2] = [0x0f, 0x85];

fn jump(from: u64, to: u64) -> Option<[u8; JUMP_BYTES]> {
    let distance = to.wrapping_sub(from.wrapping_add(JUMP_BYTES as u64)) as i64;
    let [a, b, c, d] = i32::try_from(distance).ok()?.to_le_bytes();
    Some([JUMP[0], a, b, c, d])
}

/// The target of the instruction `bytes` at `address`, if it is a jump of the kind that we write.
pub fn jump_target(address: u64, bytes: &[u8]) -> Option<u64> {
    let distance = i32::from_le_bytes(*bytes.strip_prefix(&JUMP)?.first_chunk()?);
    Some(address.wrapping_add(JUMP_BYTES as u64).wrapping_add_signed(distance.into()))
}

impl Assembler {
    fn emit(&mut self, opcode: &[u8], operand: impl bytemuck::Pod) {
        self.bytes.extend(opcode.iter().chain(bytemuck::bytes_of(&operand)));
    }

    /// Emits an instruction that ends with the distance to `target`, an address in the file.
    fn refer(&mut self, opcode: &[u8], target: u64) -> Option<()> {
        let end = self.in_file(self.bytes.len() + opcode.len() + 4);
        self.emit(opcode, i32::try_from(target.wrapping_sub(end) as i64).ok()?);
        Some(())
    }

    fn refer_to_own(&mut self, opcode: &[u8], offset: usize) -> Option<()> {
        self.refer(opcode, self.in_file(offset))
    }

    fn encode(&mut self, mut instruction: Instruction) -> Option<()> {
        let mut encoder = Encoder::new(64);
        instruction.as_near_branch();
        encoder.encode(&instruction, self.in_file(self.bytes.len())).ok()?;
        self.bytes.extend(encoder.take_buffer());
        Some(())
    }

    /// Emits copies of a function's instructions, and a jump to the one after them.
    fn resume<'a>(&mut self, copied: impl Iterator<Item = &'a Instruction>) -> Option<()> {
        let mut next = None;
        for &instruction in copied {
            self.encode(instruction)?;
            self.alias(instruction.ip(), 0);
            next = Some(instruction.next_ip());
        }
        self.refer(&JUMP, next?)?;
        self.alias(next?, 0);
        Some(())
    }

    /// Leaves one less than the block's [`cost`](tracer_common::shm::sites::Weight::cost) in `r10`. For
    /// a site without a weight, that is more than any countdown.
    fn cost(&mut self, weights: u64, cookie: Cookie) -> Option<()> {
        self.emit(&[0x44, 0x69, 0x14, 0x24], HASH_FACTOR); // imul r10d, [rsp]
        self.emit(&[0x41, 0xc1, 0xea], HASH_SHIFT as u8); // shr r10d
        self.emit(&[0x41, 0x31, 0xe2, 0x41, 0x81, 0xe2], SLOTS as u32 - 1); // xor r10d, esp; and r10d
        self.emit(&[0x49, 0xbb], weights); // mov r11
        self.bytes.extend([0x4f, 0x8b, 0x14, 0xd3]); // mov r10, [r11 + 8 * r10]
        let source = if cookie.counted() || cookie.size() == 0 { 0xfb } else { 0xf3 };
        self.bytes.extend([0x49, 0x89, source]); // mov r11, rdi or rsi
        if cookie.counted() {
            self.bytes.extend([0x4c, 0x0f, 0xaf, 0xde]); // imul r11, rsi
            self.refer_to_own(&JO, TO_GATE)?;
        }
        self.bytes.extend([0x49, 0x83, 0xfb, 1, 0x49, 0x83, 0xd3, 0]); // cmp r11, 1; adc r11, 0
        self.bytes.extend([0x4d, 0x0f, 0xaf, 0xd3]); // imul r10, r11
        self.refer_to_own(&JO, TO_GATE)?;
        self.emit(&[0x49, 0xff, 0xca, 0x49, 0xc1, 0xea], WEIGHT_BITS as u8); // dec r10; shr r10
        Some(())
    }

    /// Subtracts the block's cost from the countdown, unless that runs out or has another tag. It is
    /// loaded once and stored once, since reading half of a word that was just stored is slow.
    fn count(&mut self) -> Option<()> {
        self.emit(&[0x64, 0x4c, 0x8b, 0x1c, 0x25], COUNTDOWN_OFFSET); // mov r11, fs:[countdown]
        self.bytes.extend([0xf9, 0x4d, 0x19, 0xd3]); // stc; sbb r11, r10
        self.refer_to_own(&JB, TO_GATE)?;
        self.bytes.extend([0x4d, 0x89, 0xda, 0x49, 0xc1, 0xea, 32]); // mov r10, r11; shr r10, 32
        self.refer_to_own(&[0x44, 0x3b, 0x15], TAG)?; // cmp r10d
        self.refer_to_own(&JNZ, TO_GATE)?;
        self.emit(&[0x64, 0x4c, 0x89, 0x1c, 0x25], COUNTDOWN_OFFSET); // mov fs:[countdown], r11
        Some(())
    }

    fn check(&mut self, Check { set, filter, countdown }: Check, cookie: Cookie) -> Option<()> {
        if filter && countdown.is_some() {
            self.bytes.extend([0x48, 0x85, 0xff]); // test rdi, rdi
            self.refer_to_own(&JZ, TO_GATE)?;
        }
        if filter {
            self.emit(&[0x41, 0x89, 0xfa, 0x41, 0xc1, 0xea], GRANULE_BITS as u8); // mov r10d, edi; shr
            self.emit(&[0x41, 0x81, 0xe2], FILTER_BYTES as u32 - 1); // and r10d
            self.emit(&[0x49, 0xbb], set.wrapping_add(FILTER_OFFSET)); // mov r11
            self.bytes.extend([0x43, 0x80, 0x3c, 0x13, 0x00]); // cmp byte [r11 + r10], 0
            self.refer_to_own(&JNZ, TO_GATE)?;
        }
        if countdown.is_some() {
            self.cost(set, cookie)?;
            self.count()?;
        }
        Some(())
    }

    fn substitute(&mut self, hooked: u64, function: u64, swapped: bool) -> Option<()> {
        for (count, push) in (0..).zip([0x57, 0x56, 0x52]) {
            self.bytes.push(push); // rdi, rsi, rdx
            self.alias(hooked, 8 * count);
        }
        self.bytes.extend(swapped.then_some([0x48, 0x87, 0xf7]).iter().flatten()); // xchg rdi, rsi
        self.refer(&CALL, function)?;
        for (count, pop) in (1..=3).rev().zip([0x5a, 0x5e, 0x5f]) {
            self.bytes.push(pop);
            self.alias(hooked, 8 * count);
        }
        self.bytes.extend([0x48, 0x85, 0xc0, 0x74, 0x01, 0xc3]); // test rax, rax; jz over the ret
        Some(())
    }
}

impl Trampoline {
    /// Returns `None` if the code does not fit, or if a jump to or from `address` cannot be encoded.
    pub fn assemble(spec: &TrampolineSpec, address: u64) -> Option<Self> {
        let &TrampolineSpec { info, site, bias, entry } = spec;
        let (mut code, cookie) = (Assembler::new(address, bias), Cookie(info.cookie.into()));
        // When any tool removes a uprobe from a file, the kernel restores the probed instruction in
        // every process that has an `int3` byte there. So the jump must not contain that byte where an
        // instruction began. A no-op before the entry gives it a second encoding.
        let is_safe = |jump: &[u8; JUMP_BYTES]| {
            site.admits(jump)
                && site.inner_starts().all(|it| jump[(it - site.at) as usize] != BREAKPOINT)
        };
        let jumps = [ENTRY, ENTRY - 1].map(|to| jump(site.at, code.in_file(to)));
        let jump = jumps.into_iter().flatten().find(is_safe)?;

        code.pad_to(TO_GATE)?;
        code.refer_to_own(&[0xff, 0x35], OWN_ADDRESS)?; // push
        code.alias(info.function, 0);
        code.refer_to_own(&[0xff, 0x25], GATE_ADDRESS)?; // jmp
        code.alias(info.function, 8);
        code.pad_to(ENTRY - 1)?;
        code.bytes.push(NOP);
        site.undo.iter().try_for_each(|&instruction| code.encode(instruction))?;
        code.alias(site.at, 0);
        match entry {
            Entry::Gate(_, Check { filter: false, countdown: None, .. }) => {
                code.refer_to_own(&JUMP, TO_GATE)?
            }
            Entry::Gate(_, check) => code.check(check, cookie)?,
            Entry::Exact(_) => {
                code.refer_to_own(&[0x4c, 0x8d, 0x1d], 0)?; // lea r11
                code.refer_to_own(&[0xff, 0x25], GATE_ADDRESS)? // jmp
            }
            Entry::Substitute { function, swapped } => {
                code.substitute(info.function, function, swapped)?
            }
        }
        code.alias(info.function, 0);
        let original = code.bytes.len();
        code.resume(site.prefix.iter().chain(&site.displaced))?;
        code.finish(spec, original, jump)
    }
}

impl Detour {
    /// Its room. A thread that returns from the stub finds the next instruction in one fetch block.
    pub const BYTES: u64 = 32;
    /// The offset of that instruction, which is the displaced one. It can be replaced by a jump too.
    pub const RESUME: u64 = JUMP_BYTES as u64;

    /// `address` must be a multiple of [`Self::BYTES`].
    pub fn assemble(site: &PatchSite, bias: u64, address: u64, stub: u64) -> Option<Self> {
        let mut code = Assembler::new(address, bias);
        code.refer(&CALL, stub.wrapping_sub(bias))?;
        code.resume(site.displaced.iter())?;
        code.pad_to(Self::BYTES as usize)?;
        let jump = jump(site.at, code.in_file(0)).filter(|jump| site.admits(jump))?;
        Some(Self { jump, bytes: code.bytes })
    }

    /// The jump that leads from the detour at `address` to wherever `site_jump` at `site` leads.
    pub fn forwarding(address: u64, site: u64, site_jump: &[u8]) -> Option<[u8; JUMP_BYTES]> {
        jump(address + Self::RESUME, jump_target(site, site_jump)?)
    }
}
