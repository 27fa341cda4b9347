//! Seccomp filters: what the eBPF programs read of them, and whether one is safe for the gate.

use bytemuck::{Pod, Zeroable};

use crate::arch::AUDIT_ARCH;

/// The kernel's `BPF_MAXINSNS`.
pub const MAX_INSTRUCTIONS: usize = 4096;

/// An instruction of classic BPF, which is the kernel's `struct sock_filter`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Instruction {
    pub code: u16,
    pub jt: u8,
    pub jf: u8,
    pub k: u32,
}

/// What the `seccomp_state` iterator writes for a thread.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ThreadSeccomp {
    /// One of `SECCOMP_MODE_*`.
    pub mode: u64,
    /// The kernel address of the newest filter. It is zero again once the thread is exiting.
    pub filter: u64,
}

/// The value of `FILTER_COPY`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FilterCopy {
    /// The kernel address of the filter that was installed before this one, or zero.
    pub previous: u64,
    pub instructions: [Instruction; MAX_INSTRUCTIONS],
}

/// The byte offsets of kernel fields. All are zero on a kernel that lacks any of them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SeccompOffsets {
    pub task_mode: u32,
    pub task_filter: u32,
    pub filter_previous: u32,
    pub filter_program: u32,
    pub program_original: u32,
    pub original_len: u32,
    pub original_instructions: u32,
    pub padding: u32,
}

const RETURN_ERRNO: u32 = 0x0005_0000;
const RETURN_LOG: u32 = 0x7ffc_0000;

/// What the accumulator holds, as bits, since several paths can reach one instruction.
const NUMBER: u8 = 1;
const ARCH: u8 = 2;
const UNKNOWN: u8 = 4;

/// The numbers of the system calls that some code makes.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    /// It cannot do without these.
    pub needed: &'a [u32],
    /// It handles an error from these.
    pub may_fail: &'a [u32],
}

/// The first of `calls` that a filter of `len` instructions might not let through, unless that only
/// makes a call fail that may.
pub fn first_forbidden(
    len: usize,
    instruction: impl Fn(usize) -> Instruction + Copy,
    calls: Calls,
) -> Option<u32> {
    let is_forbidden = |number, may_fail| {
        !each_verdict(len, instruction, number, |verdict| {
            (RETURN_LOG..1 << 31).contains(&verdict)
                || may_fail && verdict & !0xffff == RETURN_ERRNO && verdict != RETURN_ERRNO
        })
    };
    let needed = calls.needed.iter().find(|&&number| is_forbidden(number, false));
    needed.or_else(|| calls.may_fail.iter().find(|&&number| is_forbidden(number, true))).copied()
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
        let (Instruction { code, jt, jf, k: value }, holds) = (instruction(index), reached[index]);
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
                    go_on(jt.into(), if outcome != Some(false) { holds & bit } else { 0 });
                    go_on(jf.into(), if outcome != Some(true) { holds & bit } else { 0 });
                }
            }
            _ => go_on(0, UNKNOWN),
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALLOW: u32 = 0x7fff_0000;
    const KILL: u32 = 0x8000_0000;

    /// A filter that gives `verdict` for call 9, if its first argument is 1 or if not `by_argument`.
    fn forbidden(verdict: u32, by_argument: bool, needed: &[u32], may_fail: &[u32]) -> Option<u32> {
        let program = [
            (0x20, 0, 0, 4),
            (0x15, 1, 0, AUDIT_ARCH),
            (0x06, 0, 0, KILL),
            (0x20, 0, 0, 0),
            (0x15, 0, 3, 9),
            (0x20, 0, 0, 16),
            (0x15, 0, u8::from(by_argument), 1),
            (0x06, 0, 0, verdict),
            (0x06, 0, 0, ALLOW),
        ]
        .map(|(code, jt, jf, k)| Instruction { code, jt, jf, k });
        first_forbidden(program.len(), |index| program[index], Calls { needed, may_fail })
    }

    #[test]
    fn only_a_verdict_that_could_harm_forbids_a_call() {
        let (trap, notify, trace) = (0x0003_0000, 0x7fc0_0000, 0x7ff0_0000);
        // An error number of zero makes a call seem to have succeeded.
        for verdict in [KILL, 0, trap, notify, trace, RETURN_ERRNO] {
            for by_argument in [false, true] {
                assert_eq!(forbidden(verdict, by_argument, &[1], &[2, 9]), Some(9));
                assert_eq!(forbidden(verdict, by_argument, &[1], &[2]), None);
            }
        }
        assert_eq!(forbidden(RETURN_ERRNO | 1, false, &[1], &[9]), None);
        assert_eq!(forbidden(RETURN_ERRNO | 1, false, &[9], &[]), Some(9));
        assert_eq!(forbidden(RETURN_LOG, false, &[9], &[]), None);
    }
}
