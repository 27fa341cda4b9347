//! Chooses instructions to probe, by disassembly.
//!
//! The kernel emulates `push`, `jmp`, conditional jumps, `call` and `nop` under a uprobe. It
//! single-steps any other instruction, which in a virtual machine costs ten times as much.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    OpKind, Register,
};
use tracer_common::site::{self, REGISTERS};
use tracer_linux::binary::{Binary, Rule, Slot};

use super::{Deadline, LONGEST_FUNCTION};

/// The arguments in order, then two scratch registers. The eBPF side numbers them the same way.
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
/// `rax` in that list.
const RESULT: site::Register = 6;
const LONGEST_INSTRUCTION: u64 = 15;
/// A function that leads to more instructions than this is not followed.
const MAX_INSTRUCTIONS: usize = 100_000;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub address: u64,
    /// Where each of the wanted arguments is at that point.
    pub registers: [site::Register; 3],
    pub stepped: bool,
}

/// As `branch_setup_xol_ops` and `push_setup_xol_ops` in the kernel's `arch/x86/kernel/uprobes.c`.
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

/// The first emulated instruction that every call reaches exactly once, with the stack and frame
/// pointers as at entry and the `wanted` arguments still in registers. Else the entry itself.
pub fn entry_site(code: &[u8], address: u64, wanted: [Option<usize>; 3]) -> Entry {
    let decode = || Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter();
    let slot = |register: Register| TRACKED.iter().position(|&it| it == register.full_register());
    let mut holds: [Option<usize>; REGISTERS] = std::array::from_fn(|at| (at < 6).then_some(at));
    let mut analyser = InstructionInfoFactory::new();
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
                return Entry { address: instruction.ip(), registers, stepped: false };
            }
            break;
        }
        let written = analyser.info(&instruction).used_registers().iter();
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
    Entry { address, registers: wanted.map(|it| it.unwrap_or(0) as site::Register), stepped: true }
}

/// Panics unless the site in `code` begins an instruction that every call comes straight to.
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

pub struct Exit {
    /// Holds the result.
    pub register: site::Register,
    pub stepped: bool,
}

#[derive(Default)]
pub struct Exits {
    /// By address.
    pub returns: BTreeMap<u64, Exit>,
    /// It may also leave by a jump whose target is not known, and return from there.
    pub escapes: bool,
    /// Those of such jumps that go straight to a stub for another file's function.
    pub tails: Vec<u64>,
}

/// The instructions that return from the function at `entry`, following its tail jumps.
///
/// Only addresses that control flow reaches, or that a decoding from a function's start passes,
/// are ever given: a breakpoint inside an instruction would corrupt it.
pub(super) fn exits(binary: &Binary, entry: u64, deadline: Deadline) -> Option<Exits> {
    let (mut exits, mut seen, mut pending) = (Exits::default(), BTreeSet::new(), vec![entry]);
    let mut decoded = BTreeSet::new();
    while let Some(address) = pending.pop() {
        if !seen.insert(address) {
            continue;
        }
        if seen.len() + pending.len() > MAX_INSTRUCTIONS || deadline.has_passed() {
            return None;
        }
        let instruction = decode_at(binary, address)?;
        let next = instruction.next_ip();
        match instruction.flow_control() {
            FlowControl::Return => {
                exits.returns.insert(address, Exit { register: RESULT, stepped: true });
            }
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
                if returns_first_argument(binary, &instruction) =>
            {
                exits
                    .returns
                    .insert(address, Exit { register: 0, stepped: !is_emulated(&instruction) });
            }
            FlowControl::UnconditionalBranch => {
                let foreign = slot_of(binary, &instruction).is_some_and(|it| it.function.is_none());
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
            // A `switch` stays in its function. With nothing on the stack it may be a tail call.
            FlowControl::IndirectBranch => match binary.cfi().at(address) {
                Some((function, rule)) => {
                    exits.escapes |= rule == Rule::Plain { bare: true };
                    if decoded.insert(function.start) {
                        let len = function.end.checked_sub(function.start)?;
                        let code = binary.elf.loaded(function.start, len.min(LONGEST_FUNCTION))?;
                        let all = Decoder::with_ip(64, &code, function.start, DecoderOptions::NONE);
                        pending.extend(all.into_iter().map(|it| it.ip()));
                    }
                }
                None => exits.escapes = true,
            },
            FlowControl::Exception | FlowControl::Interrupt => {}
            // A call that ends its function does not return.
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
    let bytes = binary.elf.loaded(address, LONGEST_INSTRUCTION)?;
    Some(Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode())
}

/// Whether a jump is a tail call of `memset` or its like, as at the end of a `calloc`. Their code is
/// chosen at run time and shared by all callers, but they return their first argument.
fn returns_first_argument(binary: &Binary, jump: &Instruction) -> bool {
    let names = slot_of(binary, jump).map(|it| it.names).unwrap_or_default();
    names.iter().any(|it| matches!(&it[..], b"memset" | b"memcpy" | b"memmove"))
}

/// The GOT slot that a jump goes through, itself or by a stub.
fn slot_of(binary: &Binary, jump: &Instruction) -> Option<Slot> {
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
