//! Describes a function's instructions for the choice of those that get uprobes.
//!
//! The kernel emulates branches and instructions that refer to their own address, and single-steps the
//! others.

use tracer_common::site;

use super::instruction::{self, Instruction, Kind};
use crate::arch::{
    EntrySite,
    exits::{Flow, Step},
};

/// The register that holds a function's result.
pub const RESULT: site::Register = 0;
/// Enough for a PLT stub.
pub const MAX_STEP_BYTES: u64 = 24;

fn is_emulated(instruction: Instruction) -> bool {
    !matches!(instruction.kind(), Kind::Other | Kind::Fixed | Kind::Trap)
}

/// The entry is always probed at the first instruction. A return probe replaces the address in the link
/// register, so it has to come before the function saves or signs that.
pub fn entry_site(code: &[u8], address: u64, wanted: [Option<usize>; 3]) -> EntrySite {
    EntrySite {
        address,
        registers: wanted.map(|it| it.unwrap_or(0) as site::Register),
        stepped: !instruction::decode(code, address).next().is_some_and(is_emulated),
    }
}

/// Panics unless the site chosen in `code` is its first instruction.
#[cfg(any(test, feature = "fuzzing"))]
pub fn check_entry_site(code: &[u8]) {
    assert_eq!(entry_site(code, 0x1000, [Some(0), None, None]).address, 0x1000);
}

/// The GOT slot of a PLT stub, which begins with `adrp x16` and `ldr x17, [x16, #offset]`.
fn got_slot(first: Instruction, second: Option<Instruction>) -> Option<u64> {
    let load = second.filter(|it| it.is(0xffc0_03ff, instruction::load(17, 16, 0)))?;
    match first.kind() {
        Kind::Address(16, page) => Some(page.wrapping_add(8 * u64::from(load.field(10, 12)))),
        _ => None,
    }
}

pub fn steps(code: &[u8], address: u64) -> impl Iterator<Item = Step> {
    let mut all = instruction::decode(code, address).peekable();
    std::iter::from_fn(move || {
        let it = all.next()?;
        let flow = match it.kind() {
            _ if it.is_bti() => Flow::LandingPad,
            _ if let Some(slot) = got_slot(it, all.peek().copied()) => Flow::JumpThrough(slot),
            Kind::Jump(target) => Flow::Jump(target),
            Kind::Branch(target) => Flow::Branch(target),
            Kind::Call => Flow::Call,
            // This includes `retaa`, which the kernel refuses to probe.
            Kind::JumpToRegister => Flow::JumpAnywhere,
            Kind::Return => Flow::Return,
            Kind::Trap => Flow::Halt,
            Kind::Address(..) | Kind::Literal(_) | Kind::Fixed | Kind::Other => Flow::Next,
        };
        Some(Step { address: it.address, next: it.next(), flow, is_emulated: is_emulated(it) })
    })
}
