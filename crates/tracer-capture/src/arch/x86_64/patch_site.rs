//! Chooses where to write the jump from an allocator function to its trampoline, and finds the
//! instructions that the jump displaces.
//!
//! Where possible, the jump goes after the function's first instruction. Other tools put their
//! uprobes on the first instruction, and the kernel would then run the instruction from the file
//! instead of our jump.

use anyhow::{Context, Result, ensure};
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, Register,
};
use tracer_format::{allocator_names::Signature, recording::Allocator};
use tracer_linux::{
    arch::PAGE_SIZE,
    binary::{Binary, Function},
};

use super::probe_site::function_code;

/// The length of `jmp rel32`.
pub const JUMP_BYTES: usize = 5;
/// How many bytes at the start of a function are decoded. The jump lies within them.
pub const MAX_PROLOGUE_BYTES: u64 = 128;

/// A function's first instruction, when it stays in place and runs before the jump.
#[derive(Clone, Copy)]
pub struct LeadingInstruction {
    pub instruction: Instruction,
    /// How many bytes the instruction takes from the stack. If zero, the instruction is safe to run
    /// twice.
    pub pushed: u32,
}

/// The place in a function where the jump to its trampoline goes.
pub struct PatchSite {
    pub leading: Option<LeadingInstruction>,
    /// The address of the jump.
    pub at: u64,
    /// The instructions that the jump overwrites. The trampoline runs copies of them.
    pub displaced: Vec<Instruction>,
    /// The instructions after the displaced ones, for as long as they can be copied. Running the
    /// copies may avoid the jump back into the function.
    pub following: Vec<Instruction>,
    /// The file's bytes from the function's start to the end of all these instructions.
    pub bytes: Vec<u8>,
}

/// What the gate needs of a function's first instructions.
#[derive(Clone, Copy)]
struct Needs {
    /// The arguments that must still be in their registers at the jump.
    arguments: [bool; super::ARGUMENT_REGISTERS],
    /// An exception may unwind through the function.
    throws: bool,
}

impl Needs {
    fn of(Signature { pointer, size, count, throws, .. }: Signature) -> Self {
        Self {
            arguments: std::array::from_fn(|index| [pointer, size, count].contains(&Some(index))),
            throws,
        }
    }
}

impl PatchSite {
    /// Plans for the addresses in the file, and keeps every argument intact.
    pub fn for_hook(binary: &Binary, function: Function, throws: bool) -> Result<Self> {
        let prologue = binary.elf.loaded(function.address, MAX_PROLOGUE_BYTES);
        let code =
            prologue.zip(function_code(binary, function)).filter(|_| function.address < 1 << 62);
        let (prologue, body) = code.context("the function's code cannot be read")?;
        Self::from_code(&prologue, &body, function.address, Needs { arguments: [true; _], throws })
    }

    /// `address` is the function's address in the target process.
    pub fn plan(
        binary: &Binary,
        function: Function,
        signature: Signature,
        allocator: Allocator,
        address: u64,
    ) -> Result<Self> {
        let prologue = binary.elf.loaded(function.address, MAX_PROLOGUE_BYTES);
        let (prologue, body) = prologue
            .zip(function_code(binary, function))
            .context("the function's code cannot be read")?;
        // tcmalloc may use restartable sequences. The kernel knows those by address, so they must
        // not be copied.
        let may_copy =
            matches!(allocator, Allocator::Glibc | Allocator::Jemalloc | Allocator::Mimalloc);
        let mut patch_site = Self::from_code(&prologue, &body, address, Needs::of(signature))?;
        if let Some(last) = patch_site.displaced.last().filter(|it| may_copy && falls_through(it)) {
            let rest = prologue
                .get(patch_site.bytes.len()..body.len().min(prologue.len()))
                .unwrap_or_default();
            let decoder = Decoder::with_ip(64, rest, last.next_ip(), DecoderOptions::NONE);
            patch_site.following = decoder.into_iter().take_while(falls_through).collect();
            patch_site
                .bytes
                .extend(&rest[..patch_site.following.iter().map(Instruction::len).sum()]);
        }
        Ok(patch_site)
    }

    /// `prologue` holds the bytes from the function's address on, and may extend past its `body`.
    fn from_code(prologue: &[u8], body: &[u8], address: u64, needs: Needs) -> Result<Self> {
        let decode = |bytes| Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter();
        let first: Vec<_> = decode(prologue).collect();
        let after = |leading: Option<LeadingInstruction>| {
            let rest = first.get(usize::from(leading.is_some())..).unwrap_or_default();
            let at = leading.map_or(address, |it| it.instruction.next_ip());
            let displaced = displace(rest, at, address + body.len() as u64, needs.throws)?;
            // No branch of the function may land between its first byte and the end of the jump.
            let no_entry = address + 1..at + JUMP_BYTES as u64;
            ensure!(
                !decode(body).any(|it| no_entry.contains(&it.near_branch_target())),
                "the function jumps back into its first bytes"
            );
            // A write within one page cannot be left half done if the tracer dies.
            ensure!(
                at / PAGE_SIZE == (no_entry.end - 1) / PAGE_SIZE,
                "the function begins at the end of a page"
            );
            let end = displaced.last().map_or(at, Instruction::next_ip).max(no_entry.end);
            let bytes = prologue
                .get(..(end - address) as usize)
                .context("the function is too short")?
                .to_vec();
            Ok(Self { leading, at, displaced, following: Vec::new(), bytes })
        };
        let leading = first.first().and_then(|it| as_leading(it, needs));
        leading.and_then(|it| after(Some(it)).ok()).map_or_else(|| after(None), Ok)
    }

    /// The addresses of the displaced instructions that begin in the middle of the jump.
    pub fn inner_starts(&self) -> impl Iterator<Item = u64> {
        self.displaced.iter().skip(1).map(Instruction::ip)
    }
}

/// Whether the instruction can be copied, and execution can continue with the next instruction.
fn falls_through(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Next || instruction.is_jcc_short_or_near()
}

/// The instructions that a jump at `at` overwrites, in a function that ends at `end`. After an
/// unconditional jump or a return, only padding may be overwritten.
fn displace(code: &[Instruction], at: u64, end: u64, throws: bool) -> Result<Vec<Instruction>> {
    let (mut displaced, mut past_last) = (Vec::new(), false);
    for instruction in code.iter().take_while(|it| it.ip() < at + JUMP_BYTES as u64) {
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

/// Returns `Some` if the instruction can stay ahead of the jump: the trampoline can either undo it,
/// or run it again after the inline check.
fn as_leading(&instruction: &Instruction, needs: Needs) -> Option<LeadingInstruction> {
    let pushed = match instruction.code() {
        Code::Push_r64 => 8,
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32
            if instruction.op0_register() == Register::RSP =>
        {
            u32::try_from(instruction.immediate(1)).ok()?
        }
        _ if is_repeatable(&instruction, needs) => 0,
        _ => return None,
    };
    Some(LeadingInstruction { instruction, pushed })
}

/// Whether the instruction keeps the allocator's arguments intact, and has the same effect when it
/// is run again after the inline check has clobbered the scratch registers and the flags.
fn is_repeatable(instruction: &Instruction, needs: Needs) -> bool {
    use Register::{R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI};
    const ARGUMENTS: [Register; 6] = [RDI, RSI, RDX, RCX, R8, R9];
    const SCRATCH: [Register; 3] = [RAX, R10, R11];
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    let used = |read| {
        let all = info.used_registers().iter().filter(move |it| match it.access() {
            OpAccess::Read | OpAccess::CondRead => read,
            OpAccess::Write => !read,
            _ => true,
        });
        all.map(|it| it.register().full_register())
    };
    let is_spare = |register| match ARGUMENTS.iter().position(|&it| it == register) {
        None => SCRATCH.contains(&register),
        Some(index) => !needs.arguments[index],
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
        let patch_site =
            PatchSite::from_code(&[body, after].concat(), body, 0x1000, Needs::of(MALLOC)).ok()?;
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
            if let Ok(patch_site) = PatchSite::from_code(&code, &code, 0x1000, Needs::of(MALLOC)) {
                prop_assert!(code.starts_with(&patch_site.bytes));
                prop_assert!(patch_site.at + 5 <= 0x1000 + patch_site.bytes.len() as u64);
            }
        }
    }
}
