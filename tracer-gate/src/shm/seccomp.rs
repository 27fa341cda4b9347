//! Decides whether the gate may go on under a seccomp filter that the program is installing.

use super::sys;
use crate::arch::{AUDIT_ARCH, nr};

const MAX_INSTRUCTIONS: usize = 4096;
const RETURN_ERRNO: u32 = 0x0005_0000;
const RETURN_LOG: u32 = 0x7ffc_0000;

/// The kernel's `sock_filter`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    value: u32,
}

/// What the accumulator holds, as bits, since several paths can reach one instruction.
const NUMBER: u8 = 1;
const ARCH: u8 = 2;
const UNKNOWN: u8 = 4;

/// Whether the `sock_fprog` at `address` lets all of the gate's system calls through. One that cannot
/// be read will be refused by the kernel.
pub fn allows_gate(address: u64) -> bool {
    if !sys::is_readable(address) || !sys::is_readable(address.wrapping_add(8)) {
        return true;
    }
    // SAFETY: both words can be read.
    let [len, start] = unsafe { (address as *const [u64; 2]).read_unaligned() };
    let len = usize::from(len as u16).min(MAX_INSTRUCTIONS);
    if !(0..len as u64)
        .step_by(256)
        .chain((len as u64).checked_sub(1))
        .all(|index| sys::is_readable(start.wrapping_add(8 * index)))
    {
        return true;
    }
    // SAFETY: every page of the program can be read.
    let instruction =
        |index: usize| unsafe { (start as *const Instruction).add(index).read_unaligned() };
    let passes = |number, may_fail| {
        each_verdict(len, instruction, number, |verdict| {
            (RETURN_LOG..1 << 31).contains(&verdict)
                || may_fail && verdict & !0xffff == RETURN_ERRNO
        })
    };
    nr::NEEDED.iter().all(|&number| passes(number, false))
        && nr::MAY_FAIL.iter().all(|&number| passes(number, true))
}

/// Whether every verdict that the filter can give for a system call `is_fine`, whatever the arguments.
/// Jumps only go forward, so one pass follows all paths.
fn each_verdict(
    len: usize,
    instruction: impl Fn(usize) -> Instruction,
    number: u32,
    is_fine: impl Fn(u32) -> bool,
) -> bool {
    let mut reached = [0u8; MAX_INSTRUCTIONS];
    reached[0] = UNKNOWN;
    for index in 0..len.min(MAX_INSTRUCTIONS) {
        let (Instruction { code, if_true, if_false, value }, holds) =
            (instruction(index), reached[index]);
        let mut go_on = |skipped: usize, holds| {
            reached.get_mut(index + 1 + skipped).into_iter().for_each(|next| *next |= holds)
        };
        match code {
            _ if holds == 0 => {}
            0x06 if is_fine(value) => {}
            0x06 | 0x16 => return false,
            0x20 => go_on(0, [NUMBER, ARCH].get(value as usize / 4).copied().unwrap_or(UNKNOWN)),
            0x05 => go_on(value as usize, holds),
            _ if code & 7 == 5 => {
                for (bit, held) in
                    [(NUMBER, Some(number)), (ARCH, Some(AUDIT_ARCH)), (UNKNOWN, None)]
                {
                    let outcome = held.and_then(|held| match code {
                        0x15 => Some(held == value),
                        0x25 => Some(held > value),
                        0x35 => Some(held >= value),
                        0x45 => Some(held & value != 0),
                        _ => None,
                    });
                    go_on(if_true.into(), if outcome != Some(false) { holds & bit } else { 0 });
                    go_on(if_false.into(), if outcome != Some(true) { holds & bit } else { 0 });
                }
            }
            _ => go_on(0, UNKNOWN),
        }
    }
    true
}
