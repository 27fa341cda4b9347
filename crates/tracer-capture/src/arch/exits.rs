//! Follows the control flow of a function, to find its parts and the instructions that return from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use tracer_common::site;
use tracer_linux::binary::{Binary, Function, Slot};

use super::native::probe_site::{MAX_STEP_BYTES, RESULT, steps};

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

/// An instruction, as far as control flow is concerned.
pub struct Step {
    pub address: u64,
    pub next: u64,
    pub flow: Flow,
    /// A uprobe on it needs no single step.
    pub is_emulated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// It only marks a place that an indirect jump may lead to.
    LandingPad,
    Call,
    Return,
    Jump(u64),
    /// A conditional jump.
    Branch(u64),
    /// A jump to the address that is stored at this one.
    JumpThrough(u64),
    JumpAnywhere,
    Halt,
}

/// The addresses of a function, and of the rarely used parts that the compiler has moved elsewhere. A
/// jump leads to such a part, and not to another function, if the stack has a frame there.
pub fn function_parts(binary: &Binary, function: Function) -> Vec<Range<u64>> {
    const MAX_PARTS: usize = 16;
    let mut parts =
        Vec::from_iter(Some(function.address..function.address.saturating_add(function.size)));
    for step in steps(&function_code(binary, function).unwrap_or_default(), function.address) {
        if let Flow::Jump(target) | Flow::Branch(target) = step.flow
            && parts.len() < MAX_PARTS
            && !parts.iter().any(|part| part.contains(&target))
            && let Some((part, rule)) = binary.cfi().at(target)
            && rule.has_frame() == Some(true)
        {
            parts.push(part);
        }
    }
    parts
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
        let Step { next, flow, is_emulated, .. } =
            steps(&binary.elf.loaded(address, MAX_STEP_BYTES)?, address).next()?;
        let slot = got_slot_of(binary, flow);
        match flow {
            Flow::Return => {
                _ = exits
                    .returns
                    .insert(address, ExitSite { register: RESULT, stepped: !is_emulated })
            }
            _ if slot.as_ref().is_some_and(returns_first_argument) => {
                exits.returns.insert(address, ExitSite { register: 0, stepped: !is_emulated });
            }
            Flow::Jump(target) => {
                exits.tails.extend(slot.is_some_and(|it| it.function.is_none()).then_some(address));
                pending.push(target);
            }
            Flow::Branch(target) => pending.extend([target, next]),
            Flow::JumpThrough(_) => {
                let target = slot.and_then(|it| it.function);
                exits.escapes |= target.is_none();
                pending.extend(target);
            }
            // This is usually a `switch`, which can reach any instruction of its function. If the
            // function has nothing on the stack, it may be a tail call instead.
            Flow::JumpAnywhere => match binary.cfi().at(address) {
                Some((function, rule)) => {
                    exits.escapes |= rule.has_frame() == Some(false);
                    if decoded.insert(function.start) {
                        let len = function.end.checked_sub(function.start)?;
                        let code =
                            binary.elf.loaded(function.start, len.min(MAX_FUNCTION_BYTES))?;
                        pending.extend(steps(&code, function.start).map(|it| it.address));
                    }
                }
                None => exits.escapes = true,
            },
            Flow::Halt => {}
            // A call that is the last instruction of its function never returns.
            Flow::Call
                if binary
                    .cfi()
                    .at(address)
                    .is_some_and(|(function, _)| !function.contains(&next)) => {}
            Flow::Call | Flow::Next | Flow::LandingPad => pending.push(next),
        }
    }
    Some(exits)
}

/// Whether a tail call is one of `memset`, `memcpy` or `memmove`, as at the end of a `calloc`. Their
/// code is chosen at run time and shared by all callers, so it is not probed. They return their first
/// argument, so the result is already known at the jump.
fn returns_first_argument(slot: &Slot) -> bool {
    slot.names.iter().any(|it| matches!(&it[..], b"memset" | b"memcpy" | b"memmove"))
}

/// The GOT slot that a jump goes through, either directly or by way of a PLT stub.
fn got_slot_of(binary: &Binary, mut flow: Flow) -> Option<Slot> {
    if let Flow::Jump(stub) = flow {
        let code = binary.elf.loaded(stub, MAX_STEP_BYTES)?;
        flow = steps(&code, stub).find(|it| it.flow != Flow::LandingPad)?.flow;
    }
    if let Flow::JumpThrough(slot) = flow { binary.elf.slot(slot) } else { None }
}
