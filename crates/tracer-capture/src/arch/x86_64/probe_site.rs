//! Disassembles a function to choose the instructions that get uprobes.
//!
//! The kernel emulates `push`, `jmp`, conditional jumps, `call` and `nop` under a uprobe. It
//! single-steps any other instruction, which in a virtual machine costs ten times as much.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    OpKind, Register,
};
use tracer_common::site::{self, REGISTERS};
use tracer_linux::binary::{Binary, Function, Rule, Slot};

use super::ARGUMENT_REGISTERS;

/// The registers that a probe can read: the arguments in order, then two scratch registers. The
/// eBPF programs number them the same way.
pub(super) const TRACKED: [Register; REGISTERS] = [
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
    Register::RAX,
    Register::R10,
];
/// The index of `rax` in [`TRACKED`].
const RESULT: site::Register = 6;
const MAX_INSTRUCTION_BYTES: u64 = 15;
/// No more than this is read of one function, whatever size its symbol claims.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// The search for exits gives up on a function that reaches more instructions than this.
const MAX_INSTRUCTIONS: usize = 100_000;

/// Where to probe the entry of a function.
#[derive(Debug, PartialEq, Eq)]
pub struct EntrySite {
    pub address: u64,
    /// The register that holds each of the wanted arguments at `address`.
    pub registers: [site::Register; 3],
    /// The kernel has to single-step the instruction.
    pub stepped: bool,
}

/// The machine code of a function, read from its file.
pub fn function_code(binary: &Binary, function: Function) -> Option<Vec<u8>> {
    binary.elf.loaded(function.address, function.size.min(MAX_FUNCTION_BYTES))
}

/// The addresses of a function, and of the rarely used parts that the compiler has moved elsewhere. A
/// jump leads to such a part, and not to another function, if the stack has a frame there.
pub fn function_parts(binary: &Binary, function: Function) -> Vec<Range<u64>> {
    const MAX_PARTS: usize = 16;
    let mut parts =
        Vec::from_iter(Some(function.address..function.address.saturating_add(function.size)));
    let code = function_code(binary, function).unwrap_or_default();
    for instruction in Decoder::with_ip(64, &code, function.address, DecoderOptions::NONE) {
        let target = instruction.near_branch_target();
        if (instruction.is_jmp_near() || instruction.is_jcc_near())
            && parts.len() < MAX_PARTS
            && !parts.iter().any(|part| part.contains(&target))
            && let Some((part, Rule::Plain { bare: false, .. })) = binary.cfi().at(target)
        {
            parts.push(part);
        }
    }
    parts
}

/// Mirrors `branch_setup_xol_ops` and `push_setup_xol_ops` in the kernel's
/// `arch/x86/kernel/uprobes.c`.
fn is_emulated(instruction: &Instruction) -> bool {
    match instruction.code() {
        Code::Push_r64 => {
            instruction.len() == 1 + usize::from(instruction.op0_register() >= Register::R8)
        }
        Code::Nopd => instruction.len() == 1,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Call_rel32_64 => true,
        _ => instruction.is_jcc_short_or_near(),
    }
}

/// Finds the first emulated instruction that every call reaches exactly once, with the stack and
/// frame pointers unchanged and the `wanted` arguments still in registers. If there is none,
/// returns the function's first instruction.
pub fn entry_site(code: &[u8], address: u64, wanted: [Option<usize>; 3]) -> EntrySite {
    let decode = || Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let slot = |register: Register| TRACKED.iter().position(|&it| it == register.full_register());
    // For each tracked register, the number of the argument that it holds at this point.
    let mut holds: [Option<usize>; REGISTERS] =
        std::array::from_fn(|at| (at < ARGUMENT_REGISTERS).then_some(at));
    let mut factory = InstructionInfoFactory::new();
    for instruction in decode() {
        if is_emulated(&instruction) {
            let passed = address.saturating_add(1)..=instruction.ip();
            let reentered = decode().any(|it| passed.contains(&it.near_branch_target()));
            let place = |argument: Option<usize>| match argument {
                Some(_) => holds.iter().position(|&held| held == argument),
                None => Some(0),
            };
            if let (false, [Some(first), Some(second), Some(third)]) =
                (reentered, wanted.map(place))
            {
                let registers = [first, second, third].map(|at| at as site::Register);
                return EntrySite { address: instruction.ip(), registers, stepped: false };
            }
            break;
        }
        let written = factory.info(&instruction).used_registers().iter();
        let written =
            written.filter(|it| !matches!(it.access(), OpAccess::Read | OpAccess::CondRead));
        let written: Vec<_> = written.map(|it| it.register().full_register()).collect();
        if instruction.flow_control() != FlowControl::Next
            || written.iter().any(|it| matches!(it, Register::RSP | Register::RBP))
        {
            break;
        }
        let copies = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64)
            && instruction.op1_kind() == OpKind::Register;
        let copied =
            slot(instruction.op1_register()).filter(|_| copies).and_then(|from| holds[from]);
        written.into_iter().filter_map(slot).for_each(|to| holds[to] = copied);
    }
    EntrySite {
        address,
        registers: wanted.map(|it| it.unwrap_or(0) as site::Register),
        stepped: true,
    }
}

/// Panics unless the site chosen in `code` is the start of an instruction that every call reaches
/// without a branch.
#[cfg(any(test, feature = "fuzzing"))]
pub fn check_entry_site(code: &[u8]) {
    const START: u64 = 0x1000;
    for wanted in [[Some(0), None, None], [Some(0), Some(1), Some(2)], [None, Some(5), None]] {
        let entry = entry_site(code, START, wanted);
        let mut all = Decoder::with_ip(64, code, START, DecoderOptions::NONE).into_iter();
        let site =
            all.find(|it| it.ip() >= entry.address || it.flow_control() != FlowControl::Next);
        let is_right = site.is_some_and(|it| it.ip() == entry.address && is_emulated(&it));
        assert!(if entry.stepped { entry.address == START } else { is_right }, "{entry:?}");
    }
}

/// An instruction at which a function returns.
pub struct ExitSite {
    /// The register that holds the function's result.
    pub register: site::Register,
    pub stepped: bool,
}

#[derive(Default)]
pub struct ExitSites {
    /// The instructions that return, by address.
    pub returns: BTreeMap<u64, ExitSite>,
    /// The function may also leave by a jump to an unknown target, and return from there
    /// unobserved.
    pub escapes: bool,
    /// The addresses of those jumps that go directly to the PLT stub of a function in another file.
    pub tails: Vec<u64>,
}

/// Finds the instructions that return from the function at `entry`, following its tail calls.
/// Returns `None` if the code cannot be read, is too large, or `out_of_time` returns true.
///
/// A breakpoint inside an instruction would corrupt it. So every address returned is either reached
/// by control flow, or by decoding sequentially from the start of a function.
pub fn exit_sites(
    binary: &Binary,
    entry: u64,
    out_of_time: impl Fn() -> bool,
) -> Option<ExitSites> {
    let (mut exits, mut seen, mut pending) = (ExitSites::default(), BTreeSet::new(), vec![entry]);
    let mut decoded = BTreeSet::new();
    while let Some(address) = pending.pop() {
        if !seen.insert(address) {
            continue;
        }
        if seen.len() + pending.len() > MAX_INSTRUCTIONS || out_of_time() {
            return None;
        }
        let instruction = decode_at(binary, address)?;
        let next = instruction.next_ip();
        match instruction.flow_control() {
            FlowControl::Return => {
                exits.returns.insert(address, ExitSite { register: RESULT, stepped: true });
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
                if returns_first_argument(binary, &instruction) =>
            {
                exits
                    .returns
                    .insert(address, ExitSite { register: 0, stepped: !is_emulated(&instruction) });
            }
            FlowControl::UnconditionalBranch => {
                let foreign =
                    got_slot_of(binary, &instruction).is_some_and(|it| it.function.is_none());
                exits.tails.extend(foreign.then_some(address));
                pending.push(instruction.near_branch_target());
            }
            FlowControl::ConditionalBranch => {
                pending.extend([instruction.near_branch_target(), next])
            }
            FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                let target =
                    binary.elf.slot(instruction.ip_rel_memory_address()).and_then(|it| it.function);
                exits.escapes |= target.is_none();
                pending.extend(target);
            }
            // This is usually a `switch`, which can reach any instruction of its function. If the
            // function has nothing on the stack, it may be a tail call instead.
            FlowControl::IndirectBranch => match binary.cfi().at(address) {
                Some((function, rule)) => {
                    exits.escapes |= matches!(rule, Rule::Plain { bare: true, .. });
                    if decoded.insert(function.start) {
                        let len = function.end.checked_sub(function.start)?;
                        let code =
                            binary.elf.loaded(function.start, len.min(MAX_FUNCTION_BYTES))?;
                        let all = Decoder::with_ip(64, &code, function.start, DecoderOptions::NONE);
                        pending.extend(all.into_iter().map(|it| it.ip()));
                    }
                }
                None => exits.escapes = true,
            },
            FlowControl::Exception | FlowControl::Interrupt => {}
            // A call that is the last instruction of its function never returns.
            FlowControl::Call | FlowControl::IndirectCall
                if binary
                    .cfi()
                    .at(address)
                    .is_some_and(|(function, _)| !function.contains(&next)) => {}
            _ if instruction.code() == Code::Hlt => {}
            _ => pending.push(next),
        }
    }
    Some(exits)
}

fn decode_at(binary: &Binary, address: u64) -> Option<Instruction> {
    let bytes = binary.elf.loaded(address, MAX_INSTRUCTION_BYTES)?;
    Some(Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode())
}

/// Whether a jump is a tail call of `memset`, `memcpy` or `memmove`, as at the end of a `calloc`.
/// Their code is chosen at run time and shared by all callers, so it is not probed. They return
/// their first argument, so the result is already known at the jump.
fn returns_first_argument(binary: &Binary, jump: &Instruction) -> bool {
    let names = got_slot_of(binary, jump).map(|it| it.names).unwrap_or_default();
    names.iter().any(|it| matches!(&it[..], b"memset" | b"memcpy" | b"memmove"))
}

/// The GOT slot that a jump goes through, either directly or by way of a PLT stub.
fn got_slot_of(binary: &Binary, jump: &Instruction) -> Option<Slot> {
    let stub = || {
        let first = decode_at(binary, jump.near_branch_target())?;
        if first.code() == Code::Endbr64 { decode_at(binary, first.next_ip()) } else { Some(first) }
    };
    let through = if jump.is_jmp_near_indirect() { Some(*jump) } else { stub() };
    let slot = through.filter(|it| it.is_jmp_near_indirect() && it.is_ip_rel_memory_operand());
    binary.elf.slot(slot?.ip_rel_memory_address())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(code: &[u8]) -> (u64, site::Register, bool) {
        let entry = entry_site(code, 0x1000, [Some(0), None, None]);
        (entry.address - 0x1000, entry.registers[0], entry.stepped)
    }

    #[test]
    fn push_at_the_entry_is_probed_there() {
        assert_eq!(site(&[0x41, 0x54, 0x55]), (0, 0, false)); // push r12; push rbp
    }

    #[test]
    fn probe_moves_past_stepped_instructions() {
        // endbr64; test rdi, rdi; je +1; ret; ret
        assert_eq!(
            site(&[0xf3, 0x0f, 0x1e, 0xfa, 0x48, 0x85, 0xff, 0x74, 0x01, 0xc3, 0xc3]),
            (7, 0, false)
        );
    }

    #[test]
    fn argument_is_followed_into_another_register() {
        // mov rsi, rdi; xor edi, edi; jmp +0
        assert_eq!(site(&[0x48, 0x89, 0xfe, 0x31, 0xff, 0xeb, 0x00]), (5, 1, false));
    }

    #[test]
    fn entry_is_kept_where_a_later_site_would_be_wrong() {
        let clobbered = [0x48, 0x83, 0xc7, 0x01, 0x55]; // add rdi, 1; push rbp
        let moved_stack = [0x48, 0x83, 0xec, 0x08, 0x55]; // sub rsp, 8; push rbp
        let looped = [0x48, 0x85, 0xff, 0x74, 0x02, 0xeb, 0xfc, 0xc3]; // test; je out; jmp je; ret
        for code in [&clobbered[..], &moved_stack, &looped, &[0xc3], &[0x0f], &[]] {
            assert_eq!(site(code), (0, 0, true), "{code:x?}");
        }
    }
}
