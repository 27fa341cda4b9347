//! Where a function's jump to its cell goes, and which instructions make way for it. For x86-64.
//!
//! The jump goes after the first instruction where it can. Other tools put their uprobes on that one,
//! and the kernel would run the file's instruction in place of the jump.

use anyhow::{Context, Result, anyhow, ensure};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, Register,
};
use tracer_format::{allocator_names::Signature, recording::Allocator};
use tracer_linux::{binary::Binary, procfs::PAGE};

use crate::allocator::Found;

pub const JUMP_BYTES: usize = 5;
/// No more of a function's start is looked at.
pub const LONGEST_START: u64 = 128;

/// The function's first instruction, if it runs before the jump.
#[derive(Clone, Copy)]
pub struct Lead {
    pub instruction: Instruction,
    /// By how much it lowers the stack pointer. If by nothing, it can be run twice.
    pub pushed: u32,
}

pub struct Detour {
    pub lead: Option<Lead>,
    /// The address of the jump.
    pub at: u64,
    pub displaced: Vec<Instruction>,
    /// Those that follow, as far as a copy of them would work. Running it may save the jump back.
    pub sequel: Vec<Instruction>,
    /// The file's bytes from the function's start to the end of all those.
    pub bytes: Vec<u8>,
}

impl Detour {
    /// `address` is where the function is in its process.
    pub fn plan(binary: &Binary, found: &Found, address: u64) -> Result<Self> {
        let start = binary.elf.loaded(found.function.address, LONGEST_START);
        let (start, body) = start.zip(found.code(binary)).context("its code cannot be read")?;
        // tcmalloc may have restartable sequences, which the kernel knows by their addresses.
        let copies =
            matches!(found.allocator, Allocator::Glibc | Allocator::Jemalloc | Allocator::Mimalloc);
        let mut detour = Self::of(&start, &body, address, found.signature)?;
        if let Some(last) = detour.displaced.last().filter(|it| copies && goes_on(it)) {
            let rest =
                start.get(detour.bytes.len()..body.len().min(start.len())).unwrap_or_default();
            let decoder = Decoder::with_ip(64, rest, last.next_ip(), DecoderOptions::NONE);
            detour.sequel = decoder.into_iter().take_while(goes_on).collect();
            detour.bytes.extend(&rest[..detour.sequel.iter().map(Instruction::len).sum()]);
        }
        Ok(detour)
    }

    /// `start` may go on beyond the function's `body`.
    fn of(start: &[u8], body: &[u8], address: u64, signature: Signature) -> Result<Self> {
        let decode = |bytes| Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter();
        let first: Vec<_> = decode(start).collect();
        let after = |lead: Option<Lead>| {
            let rest = first.get(usize::from(lead.is_some())..).unwrap_or_default();
            let at = lead.map_or(address, |it| it.instruction.next_ip());
            let displaced = displace(rest, at, address + body.len() as u64, signature.throws)?;
            let closed = address + 1..at + JUMP_BYTES as u64;
            ensure!(
                !decode(body).any(|it| closed.contains(&it.near_branch_target())),
                "it jumps back into its first bytes"
            );
            // One write to one page cannot be left half done.
            ensure!(at / PAGE == (closed.end - 1) / PAGE, "it begins at the end of a page");
            let end = displaced.last().map_or(at, Instruction::next_ip).max(closed.end);
            let bytes = start.get(..(end - address) as usize).context("it is too short")?.to_vec();
            Ok(Self { lead, at, displaced, sequel: Vec::new(), bytes })
        };
        let lead = first.first().and_then(|it| lead(it, signature));
        lead.ok_or_else(|| anyhow!("")).and_then(|it| after(Some(it))).or_else(|_| after(None))
    }

    /// The addresses inside the jump at which an instruction began.
    pub fn inner_starts(&self) -> impl Iterator<Item = u64> {
        self.displaced.iter().skip(1).map(Instruction::ip)
    }
}

fn goes_on(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Next || instruction.is_jcc_short_or_near()
}

fn displace(code: &[Instruction], at: u64, end: u64, throws: bool) -> Result<Vec<Instruction>> {
    let (mut displaced, mut over) = (Vec::new(), false);
    for instruction in code.iter().take_while(|it| it.ip() < at + JUMP_BYTES as u64) {
        if over {
            let padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
            ensure!(padding && instruction.ip() >= end, "it is too short for a jump");
            continue;
        }
        let movable = match instruction.flow_control() {
            FlowControl::Next => instruction.ip() < end,
            FlowControl::ConditionalBranch => instruction.is_jcc_short_or_near(),
            // An exception finds no unwind entry for a cell.
            FlowControl::Call => instruction.is_call_near() && !throws,
            FlowControl::UnconditionalBranch
            | FlowControl::IndirectBranch
            | FlowControl::Return => {
                over = true;
                true
            }
            _ => false,
        };
        ensure!(movable, "one of its first instructions cannot be moved");
        displaced.push(*instruction);
    }
    ensure!(!displaced.is_empty(), "it is too short for a jump");
    Ok(displaced)
}

/// The instruction as a lead, if a cell can undo it, or run it again after its own check.
fn lead(&instruction: &Instruction, signature: Signature) -> Option<Lead> {
    let pushed = match instruction.code() {
        Code::Push_r64 => 8,
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32
            if instruction.op0_register() == Register::RSP =>
        {
            u32::try_from(instruction.immediate(1)).ok()?
        }
        _ if is_repeatable(&instruction, signature) => 0,
        _ => return None,
    };
    Some(Lead { instruction, pushed })
}

fn is_repeatable(instruction: &Instruction, signature: Signature) -> bool {
    use Register::{R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI};
    const ARGUMENTS: [Register; 6] = [RDI, RSI, RDX, RCX, R8, R9];
    const SCRATCH: [Register; 3] = [RAX, R10, R11];
    let mut analyser = InstructionInfoFactory::new();
    let info = analyser.info(instruction);
    let used = |read| {
        let all = info.used_registers().iter().filter(move |it| match it.access() {
            OpAccess::Read | OpAccess::CondRead => read,
            OpAccess::Write => !read,
            _ => true,
        });
        all.map(|it| it.register().full_register())
    };
    let needed = [signature.pointer, signature.size, signature.count];
    let is_spare = |register| match ARGUMENTS.iter().position(|&it| it == register) {
        None => SCRATCH.contains(&register),
        index => !needed.contains(&index),
    };
    instruction.flow_control() == FlowControl::Next
        && instruction.rflags_read() == 0
        && info.used_memory().iter().all(|it| it.access() == OpAccess::Read)
        && used(false).all(|it| is_spare(it) && used(true).all(|read| read != it))
        && used(true).all(|it| !SCRATCH.contains(&it))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use tracer_common::site::Op;

    use super::*;

    const MALLOC: Signature =
        Signature { op: Op::Alloc, pointer: None, size: Some(0), count: None, throws: false };

    /// Where the jump goes and how many instructions it displaces, in a function that is followed
    /// by `after`.
    fn plan(body: &[u8], after: &[u8]) -> Option<(u64, usize)> {
        let detour = Detour::of(&[body, after].concat(), body, 0x1000, MALLOC).ok()?;
        Some((detour.at - 0x1000, detour.displaced.len()))
    }

    #[test]
    fn jump_follows_a_first_instruction_that_can_be_undone_or_repeated() {
        let rest = [0x55, 0x53, 0x48, 0x89, 0xfb, 0xc3]; // push rbp; push rbx; mov rbx, rdi; ret
        let push = [0x41, 0x54];
        let (sub, test) = ([0x48, 0x83, 0xec, 0x18], [0x48, 0x85, 0xff]);
        let (endbr, copy) = ([0xf3, 0x0f, 0x1e, 0xfa], [0x48, 0x89, 0xfe]);
        for first in [&push[..], &sub, &test, &endbr, &copy] {
            assert_eq!(plan(&[first, &rest].concat(), &[]), Some((first.len() as u64, 3)));
        }
        // add rdi, 1; mov rbx, rdi; mov [rsi], edi
        for first in [&[0x48, 0x83, 0xc7, 0x01][..], &[0x48, 0x89, 0xfb], &[0x89, 0x3e]] {
            assert_eq!(plan(&[first, &rest].concat(), &[]).map(|it| it.0), Some(0), "{first:x?}");
        }
    }

    #[test]
    fn short_function_needs_padding() {
        assert_eq!(plan(&[0xeb, 0x20], &[0xcc, 0xcc, 0xcc]), Some((0, 1)));
        assert_eq!(plan(&[0xeb, 0x20], &[0x90, 0x55, 0x55]), None);
    }

    #[test]
    fn code_that_cannot_be_moved_is_refused() {
        let looped = [0x53, 0x48, 0xff, 0xcf, 0x75, 0xfb, 0x5b, 0xc3]; // push; dec rdi; jnz dec
        let indirect_call = [0x53, 0xff, 0xd6, 0x5b, 0x90, 0x90, 0xc3];
        let trap = [0xcc, 0x55, 0x53, 0x90, 0x90, 0xc3];
        for code in [&looped[..], &indirect_call, &trap] {
            assert_eq!(plan(code, &[]), None, "{code:x?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_bytes_give_a_refusal_or_room_for_the_jump(code in vec(any::<u8>(), 0..24)) {
            if let Ok(detour) = Detour::of(&code, &code, 0x1000, MALLOC) {
                prop_assert!(code.starts_with(&detour.bytes));
                prop_assert!(detour.at + 5 <= 0x1000 + detour.bytes.len() as u64);
            }
        }
    }
}
