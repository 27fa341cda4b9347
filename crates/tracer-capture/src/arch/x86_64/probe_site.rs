//! Disassembles a function to choose the instructions that get uprobes.
//!
//! The kernel emulates `push`, `jmp`, conditional jumps, `call` and `nop` under a uprobe. It
//! single-steps any other instruction, which in a virtual machine costs ten times as much.

use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess,
    OpKind, Register,
};
use tracer_common::site::{self, REGISTERS};

use super::ARGUMENT_REGISTERS;
use crate::arch::{
    EntrySite,
    exits::{Flow, Step},
};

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
pub const RESULT: site::Register = 6;
/// Enough for an `endbr64` and any instruction.
pub const MAX_STEP_BYTES: u64 = 19;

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

pub fn steps(code: &[u8], address: u64) -> impl Iterator<Item = Step> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter().map(|it| {
        let flow = match it.flow_control() {
            FlowControl::Return => Flow::Return,
            FlowControl::UnconditionalBranch => Flow::Jump(it.near_branch_target()),
            FlowControl::ConditionalBranch => Flow::Branch(it.near_branch_target()),
            FlowControl::IndirectBranch if it.is_ip_rel_memory_operand() => {
                Flow::JumpThrough(it.ip_rel_memory_address())
            }
            FlowControl::IndirectBranch => Flow::JumpAnywhere,
            FlowControl::Call | FlowControl::IndirectCall => Flow::Call,
            FlowControl::Exception | FlowControl::Interrupt => Flow::Halt,
            _ if it.code() == Code::Hlt => Flow::Halt,
            _ if it.code() == Code::Endbr64 => Flow::LandingPad,
            _ => Flow::Next,
        };
        Step { address: it.ip(), next: it.next_ip(), flow, is_emulated: is_emulated(&it) }
    })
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
