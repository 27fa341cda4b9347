//! Chooses where to write the jump from a function to its trampoline, and finds the instructions that
//! the jump displaces.
//!
//! Where possible, the jump goes after the function's first instruction. Other tools put their
//! uprobes on the first instruction, and the kernel would then run the instruction from the file
//! instead of our jump.
//!
//! In a running process a thread may be at any instruction. There the jump replaces a single one, within
//! one fetch block, so a thread runs either that instruction or the jump and no thread has to be stopped.
//! If that instruction is shorter than the jump, the bytes after it stay as they are and become the upper
//! bytes of the jump's distance. The trampoline then has to lie where that distance leads.

use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, ensure};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use tracer_linux::binary::{Binary, Function};

use super::{
    prefix::Prefix,
    trampoline::{PADDING as BREAKPOINT, jump_target},
};
use crate::arch::{Needs, function_code};

/// The length of `jmp rel32`.
pub const JUMP_BYTES: usize = 5;
/// How many bytes at the start of a function are decoded, and how far into them the jump may begin.
const MAX_PROLOGUE_BYTES: u64 = 96;
const MAX_PREFIX_BYTES: u64 = 64;
/// A CPU fetches instructions in aligned blocks of at least this size. On AMD Zen, a jump that was
/// written across a 32-byte boundary was run half old and half new once in 300,000 writes.
const FETCH_BYTES: u64 = 16;
/// A shorter distance is likely to end in the file itself, or in its neighbours.
const MIN_FREE_DISTANCE: i64 = 64 << 20;

/// The place in a function where the jump to its trampoline goes. Addresses are those in the file.
pub struct PatchSite {
    /// The instructions that stay ahead of the jump, and the code that undoes them.
    pub prefix: Vec<Instruction>,
    pub undo: Vec<Instruction>,
    /// The address of the jump.
    pub at: u64,
    /// The instructions that the jump overwrites. The trampoline runs copies of them.
    pub displaced: Vec<Instruction>,
    /// The file's bytes where the jump goes.
    pub original: [u8; JUMP_BYTES],
    /// How many of those may change.
    changeable: usize,
}

impl PatchSite {
    pub fn plan(binary: &Binary, function: Function, needs: Needs) -> Result<Self> {
        let prologue = binary.elf.loaded(function.address, MAX_PROLOGUE_BYTES);
        let code =
            prologue.zip(function_code(binary, function)).filter(|_| function.address < 1 << 62);
        let (prologue, body) = code.context("the function's code cannot be read")?;
        Self::from_code(&prologue, &body, function.address, needs)
    }

    /// `prologue` holds the bytes from the function's address on, and may extend past its `body`.
    fn from_code(prologue: &[u8], body: &[u8], address: u64, needs: Needs) -> Result<Self> {
        let decode = |bytes| Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter();
        let (first, end) = (Vec::from_iter(decode(prologue)), address + body.len() as u64);
        let after = |prefix: &Prefix| {
            let at = prefix.instructions.last().map_or(address, Instruction::next_ip);
            let rest = &first[prefix.instructions.len()..];
            let mut displaced = displace(rest, at..at + JUMP_BYTES as u64, end, needs.throws);
            let mut jump = at..at + JUMP_BYTES as u64;
            if needs.is_running {
                if displaced.as_ref().ok().is_none_or(|all| all.len() > 1) {
                    jump.end = rest.first().map_or(at, Instruction::next_ip).min(jump.end);
                }
                jump.end = jump.end.min((at + 1).next_multiple_of(FETCH_BYTES));
                displaced = displace(rest, jump.clone(), end, needs.throws);
            }
            let displaced = displaced?;
            ensure!(
                jump.end - at > 1,
                "the function does not begin with an instruction that can be replaced while it runs"
            );
            // No branch of the function may land between its first byte and the end of the jump.
            ensure!(
                !decode(body).any(|it| (address + 1..jump.end).contains(&it.near_branch_target())),
                "the function jumps back into its first bytes"
            );
            let original = prologue.get((at - address) as usize..).and_then(|it| it.first_chunk());
            Ok(Self {
                prefix: prefix.instructions.clone(),
                undo: prefix
                    .undo()
                    .context("the function's first instructions cannot be undone")?,
                at,
                displaced,
                original: *original.context("the function is too short")?,
                changeable: (jump.end - at) as usize,
            })
        };
        let empty = Prefix::new(needs.keeps_arguments);
        let longest = if needs.is_running { MAX_PREFIX_BYTES } else { 1 };
        let candidates =
            first.iter().take_while(|it| it.ip() < address + longest && it.next_ip() < end);
        let prefixes = candidates.scan(empty.clone(), |prefix, &instruction| {
            prefix.push(instruction, needs.ignores_null).map(|()| prefix.clone())
        });
        let mut sites: Vec<_> = prefixes.filter_map(|prefix| after(&prefix).ok()).collect();
        match after(&empty) {
            Err(error) if sites.is_empty() => return Err(error),
            at_start => sites.extend(at_start),
        }
        let best = sites.into_iter().rev().max_by_key(|site| site.merit(needs.prefers_below));
        best.context("the function is too short")
    }

    /// The distances that the jump can have.
    fn distances(&self) -> RangeInclusive<i64> {
        if self.changeable == JUMP_BYTES {
            return i32::MIN.into()..=i32::MAX.into();
        }
        let [_, distance @ ..] = self.original;
        let free = (1 << (8 * (self.changeable - 1))) - 1;
        let lowest = i64::from(i32::from_le_bytes(distance)) & !free;
        lowest..=lowest | free
    }

    /// How likely it is that there is room where the jump can lead. Greater is better.
    fn merit(&self, prefers_below: bool) -> impl Ord + use<> {
        let (is_free, distance) = (self.changeable == JUMP_BYTES, *self.distances().start());
        let is_far = distance.abs() >= MIN_FREE_DISTANCE;
        (is_free, is_far, (distance < 0) == prefers_below, self.changeable)
    }

    /// The addresses in the file to which the jump can lead, unless it can lead anywhere within reach.
    pub fn targets(&self) -> Option<RangeInclusive<u64>> {
        let target = |distance: &i64| (self.at + JUMP_BYTES as u64).wrapping_add_signed(*distance);
        let distances = self.distances();
        (self.changeable < JUMP_BYTES).then(|| target(distances.start())..=target(distances.end()))
    }

    /// Whether a jump leaves the bytes that may not change as they are.
    pub fn admits(&self, jump: &[u8; JUMP_BYTES]) -> bool {
        jump[self.changeable..] == self.original[self.changeable..]
    }

    /// The addresses of the displaced instructions that begin in the middle of the jump.
    pub fn inner_starts(&self) -> impl Iterator<Item = u64> {
        self.displaced.iter().skip(1).map(Instruction::ip)
    }
}

/// Whether code is the file's, apart from breakpoints.
pub fn is_unchanged(now: &[u8], before: &[u8]) -> bool {
    now.iter().zip(before).all(|(&now, &before)| now == before || now == BREAKPOINT)
}

/// Whether a jump has replaced an instruction of the file.
pub fn has_new_jump(now: &[u8], before: &[u8]) -> bool {
    let differs_at = now.iter().zip(before).position(|(now, before)| now != before);
    differs_at.is_some_and(|at| jump_target(0, &[&now[at..], &[0; 4]].concat()).is_some())
}

/// The instructions that `jump` overwrites, in a function that ends at `end`. After an
/// unconditional jump or a return, only padding may be overwritten.
fn displace(
    code: &[Instruction],
    jump: Range<u64>,
    end: u64,
    throws: bool,
) -> Result<Vec<Instruction>> {
    let (mut displaced, mut past_last) = (Vec::new(), false);
    for instruction in code.iter().take_while(|it| it.ip() < jump.end) {
        if past_last {
            let padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
            ensure!(padding && instruction.ip() >= end, "the function is too short for a jump");
            continue;
        }
        let movable = match instruction.flow_control() {
            FlowControl::Next => instruction.ip() < end,
            FlowControl::ConditionalBranch => instruction.is_jcc_short_or_near(),
            // An exception could not unwind through the trampoline, which has no unwind entry.
            FlowControl::Call => instruction.is_call_near() && !throws,
            // Code that is built with `-fno-plt` calls other files' functions this way.
            FlowControl::IndirectCall => instruction.is_ip_rel_memory_operand() && !throws,
            FlowControl::UnconditionalBranch
            | FlowControl::IndirectBranch
            | FlowControl::Return => {
                past_last = true;
                true
            }
            _ => false,
        };
        ensure!(movable, "one of the function's first instructions cannot be moved");
        displaced.push(*instruction);
    }
    ensure!(!displaced.is_empty(), "the function is too short for a jump");
    Ok(displaced)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Where the jump goes and how many instructions it displaces, in a function that is followed
    /// by `after`.
    fn plan(body: &[u8], after: &[u8]) -> Option<(u64, usize)> {
        let patch_site =
            PatchSite::from_code(&[body, after].concat(), body, 0x1000, Needs::default()).ok()?;
        Some((patch_site.at - 0x1000, patch_site.displaced.len()))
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
            assert_eq!(
                plan(&[first, &rest].concat(), &[]).map(|(offset, _)| offset),
                Some(0),
                "{first:x?}"
            );
        }
    }

    /// Where the jump goes in a running function at `address`, and the code that undoes the rest.
    fn plan_running(body: &[u8], address: u64) -> Option<(u64, Vec<u8>)> {
        let needs = Needs { is_running: true, ignores_null: true, ..Needs::default() };
        let site = PatchSite::from_code(body, body, address, needs).ok()?;
        let mut encoder = iced_x86::Encoder::new(64);
        site.undo.iter().for_each(|instruction| _ = encoder.encode(instruction, 0).unwrap());
        Some((site.at - address, encoder.take_buffer()))
    }

    const LONG: [u8; 6] = [0xb8, 9, 0, 0, 0, 0xc3]; // mov eax, 9; ret

    #[test]
    fn jump_in_a_running_function_replaces_one_instruction_after_others_that_are_undone() {
        // push rbp; mov rbp, rdi; mov rdi, rsi; sub rsp, 16
        let prefix = [0x55, 0x48, 0x89, 0xfd, 0x48, 0x89, 0xf7, 0x48, 0x83, 0xec, 0x10];
        // mov rdi, rbp; mov rbp, [rsp + 16]; lea rsp, [rsp + 24]
        let undo = [0x48, 0x8b, 0xfd, 0x48, 0x8b, 0x6c, 0x24, 0x10, 0x48, 0x8d, 0x64, 0x24, 0x18];
        assert_eq!(plan_running(&[&prefix[..], &LONG].concat(), 0x1000), Some((11, undo.into())));
        let if_null = [0x48, 0x85, 0xff, 0x74, 0x05]; // test rdi, rdi; jz ret
        assert_eq!(plan_running(&[&if_null[..], &LONG].concat(), 0x1000), Some((5, vec![])));
    }

    #[test]
    fn jump_over_a_short_instruction_keeps_the_bytes_after_it() {
        let loses_argument = [0x48, 0x83, 0xc7, 0x01]; // add rdi, 1
        let stores = [0x89, 0x3e]; // mov [rsi], edi
        let uses_red_zone = [0x89, 0x7c, 0x24, 0xf8]; // mov [rsp - 8], edi
        for first in [&loses_argument[..], &stores, &uses_red_zone] {
            let (code, needs) =
                ([first, &LONG].concat(), Needs { is_running: true, ..Needs::default() });
            let site = PatchSite::from_code(&code, &code, 0x1000, needs).unwrap();
            assert_eq!((site.at, site.displaced.len()), (0x1000, 1), "{first:x?}");
            let jump_to = |target: u64| {
                let [a, b, c, d] = (target.wrapping_sub(0x1005) as u32).to_le_bytes();
                [0xe9, a, b, c, d]
            };
            let (lowest, highest) = site.targets().unwrap().into_inner();
            let admitted =
                [lowest - 1, lowest, highest, highest + 1].map(|it| site.admits(&jump_to(it)));
            assert_eq!(admitted, [false, true, true, false]);
            assert_eq!(jump_to(lowest)[first.len()..], code[first.len()..JUMP_BYTES]);
        }
    }

    #[test]
    fn jump_in_a_running_function_changes_only_one_fetch_block() {
        let needs = Needs { is_running: true, ..Needs::default() };
        let changeable = |at| Some(PatchSite::from_code(&LONG, &LONG, at, needs).ok()?.changeable);
        assert_eq!(
            [0x100b, 0x100c, 0x100e, 0x100f].map(changeable),
            [Some(5), Some(4), Some(2), None]
        );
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
        fn any_bytes_give_a_refusal_or_room_for_the_jump(code in vec(any::<u8>(), 0..24), is_running: bool) {
            let needs = Needs { is_running, ..Needs::default() };
            if let Ok(site) = PatchSite::from_code(&code, &code, 0x1000, needs) {
                prop_assert!(code[site.at as usize - 0x1000..].starts_with(&site.original));
            }
        }
    }
}
