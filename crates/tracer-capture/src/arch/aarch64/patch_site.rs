//! Chooses the instruction of a function that a jump to its trampoline replaces.
//!
//! Where possible, that is the second one. Other tools put their uprobes on the first, and the kernel
//! would then run the instruction from the file instead of our jump. With branch target identification
//! the first must stay in any case, since an indirect call may land only on it.
//!
//! An instruction is one aligned word, so a running thread fetches either it or the jump.

use anyhow::{Context, Result, ensure};
use tracer_linux::binary::{Binary, Function};

use super::instruction::{self, BREAKPOINTS, CBZ, Instruction, Kind, NOP, SIGNINGS, SP};
use crate::arch::{Needs, function_code};

pub const JUMP_BYTES: usize = instruction::BYTES as usize;

/// The place in a function where the jump to its trampoline goes. Addresses are those in the file.
pub struct PatchSite {
    /// The instruction that stays ahead of the jump, and the one that undoes it.
    pub(super) prefix: Option<(Instruction, u32)>,
    /// The address of the jump.
    pub at: u64,
    /// The trampoline runs a copy of this.
    pub(super) displaced: Instruction,
    /// The file's bytes where the jump goes.
    pub original: [u8; JUMP_BYTES],
}

impl PatchSite {
    pub fn plan(binary: &Binary, function: Function, needs: Needs) -> Result<Self> {
        let body = function_code(binary, function).filter(|_| function.address < 1 << 62);
        Self::from_code(
            &body.context("the function's code cannot be read")?,
            function.address,
            needs,
        )
    }

    pub(super) fn from_code(body: &[u8], address: u64, needs: Needs) -> Result<Self> {
        ensure!(address.is_multiple_of(instruction::BYTES), "the function is not aligned");
        let all = instruction::decode(body, address);
        let first = all.clone().next().context("the function is too short for a jump")?;
        let site = |prefix, displaced: Instruction| {
            ensure!(
                can_move(displaced),
                "one of the function's first instructions cannot be moved"
            );
            Ok(Self {
                prefix,
                at: displaced.address,
                displaced,
                original: displaced.word.to_le_bytes(),
            })
        };
        let after_first = undo(first, needs).zip(all.clone().nth(1)).map(|(undo, second)| {
            ensure!(
                all.clone().all(|it| it.target() != Some(second.address)),
                "the function jumps back into its first bytes"
            );
            site(Some((first, undo)), second)
        });
        let is_landing_pad = first.is_bti() || SIGNINGS.iter().any(|&(sign, _)| sign == first.word);
        match after_first {
            Some(Ok(site)) => Ok(site),
            failed if is_landing_pad => failed.context("the function is too short for a jump")?,
            _ => site(None, first),
        }
    }

    /// The jump can lead anywhere within its reach.
    pub fn targets(&self) -> Option<std::ops::RangeInclusive<u64>> {
        None
    }
}

/// The instruction that restores the state of the function's entry after its first one.
fn undo(first: Instruction, needs: Needs) -> Option<u32> {
    let returns_for_null = needs.ignores_null && first.is(0xff00_001f, CBZ);
    if first.word == NOP || first.is_bti() || returns_for_null {
        return Some(NOP);
    }
    let signing = SIGNINGS.iter().find(|&&(sign, _)| sign == first.word);
    signing
        .map(|&(_, check)| check)
        .or_else(|| Some(instruction::add(SP, SP, first.stack_taken()?)))
}

/// A call would return into the trampoline, which has no unwind entry.
fn can_move(instruction: Instruction) -> bool {
    match instruction.kind() {
        Kind::Call | Kind::Trap | Kind::Fixed => false,
        Kind::Literal(_) => instruction.load_through_own_register().is_some(),
        _ => true,
    }
}

/// Whether code is the file's, apart from breakpoints.
pub fn is_unchanged(now: &[u8], before: &[u8]) -> bool {
    let mut pairs = instruction::decode(now, 0).zip(instruction::decode(before, 0));
    pairs.all(|(now, before)| now.word == before.word || BREAKPOINTS.contains(&now.word))
}

/// Whether a jump has replaced an instruction of the file.
pub fn has_new_jump(now: &[u8], before: &[u8]) -> bool {
    let mut pairs = instruction::decode(now, 0).zip(instruction::decode(before, 0));
    pairs.any(|(now, before)| now.word != before.word && matches!(now.kind(), Kind::Jump(_)))
}

#[cfg(test)]
mod tests {
    use super::{instruction::RET, *};

    const BTI_C: u32 = 0xd503_245f;
    const MOVE: u32 = 0xaa00_03f3; // mov x19, x0

    /// Where the jump goes, and the instruction that undoes what is ahead of it.
    fn plan(code: &[u32]) -> Option<(u64, Option<u32>)> {
        let needs = Needs { ignores_null: true, ..Needs::default() };
        let site = PatchSite::from_code(bytemuck::cast_slice(code), 0x1000, needs).ok()?;
        Some((site.at - 0x1000, site.prefix.map(|(_, undo)| undo)))
    }

    #[test]
    fn jump_follows_a_first_instruction_that_can_be_undone() {
        let (push, pop) = (0xa9bd_7bfd, 0x9100_c3ff); // stp x29, x30, [sp, #-48]!; add sp, sp, #48
        let if_null = 0xb400_0040; // cbz x0, .+8
        for (first, undo) in [(BTI_C, NOP), SIGNINGS[0], SIGNINGS[1], (push, pop), (if_null, NOP)] {
            assert_eq!(plan(&[first, MOVE, RET]), Some((4, Some(undo))), "{first:#x}");
        }
        assert_eq!([plan(&[MOVE, RET]), plan(&[RET])], [Some((0, None)); 2]);
    }

    #[test]
    fn landing_pad_is_never_replaced() {
        let (looped, call) = (0xb5ff_ffe0, 0x9400_0010); // cbnz x0, .-4; bl
        assert_eq!(plan(&[NOP, MOVE, looped, RET]), Some((0, None)));
        for code in
            [&[BTI_C, MOVE, looped, RET][..], &[SIGNINGS[0].0, call], &[BTI_C], &[call], &[]]
        {
            assert_eq!(plan(code), None, "{code:x?}");
        }
    }
}
