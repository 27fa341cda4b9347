//! aarch64 with the standard calling convention.

use core::mem::offset_of;

use tracer_common::site::REGISTERS;

use super::{Entered, Registers, Syscall};
use crate::kernel::read_user;

/// The start of the kernel's `pt_regs`.
#[repr(C)]
pub struct Saved {
    x: [u64; 31],
    sp: u64,
    pc: u64,
    state: u64,
    first_argument: u64,
    syscall: u32,
}

/// The size of `user_pt_regs`, with which a perf event's context starts.
pub const USER_REGISTERS_SIZE: usize = offset_of!(Saved, first_argument);

const FP: usize = 29;
const LR: usize = 30;
/// How many frames an allocator has, at most, between its entry and a nested call.
const MAX_NESTED_FRAMES: usize = 8;

/// Whether the thread is still in a call that it has entered, and has not left it by `longjmp` or an
/// exception. The chain of frame records then leads through that call. Where the chain tells nothing,
/// as in code without frame pointers, the call is taken to be under way.
#[inline(always)]
pub fn is_call_under_way(call: Entered, now: Registers) -> bool {
    if now.sp() == call.sp {
        return call.returns_to(now.link());
    }
    let mut record = now.fp();
    for _ in 0..MAX_NESTED_FRAMES {
        if record < now.sp() || record >= call.sp {
            break;
        }
        let outer = read_user(record);
        if outer == call.fp {
            return call.returns_to(read_user(record + 8));
        }
        record = outer;
    }
    record < call.sp || record == call.fp
}

impl Registers<'_> {
    /// `x0` to `x7`, indexed by [`Register`](tracer_common::site::Register).
    #[inline(always)]
    pub fn arguments(self) -> [u64; REGISTERS] {
        let x = &self.0.x;
        [x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]]
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        self.0.x[0]
    }

    /// The verifier allows only constant offsets into the context, so this read must not be merged with
    /// that of the link register.
    #[inline(always)]
    pub fn ip(self) -> u64 {
        core::hint::black_box(self.0.pc)
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        self.0.sp
    }

    #[inline(always)]
    pub fn fp(self) -> u64 {
        self.0.x[FP]
    }

    #[inline(always)]
    pub fn link(self) -> u64 {
        self.0.x[LR]
    }

    #[inline(always)]
    pub(super) fn return_address(self) -> u64 {
        self.link()
    }
}

impl Syscall {
    /// In a page fault or an interrupt, this is that of no call.
    #[inline(always)]
    pub fn number(self) -> u32 {
        self.register(offset_of!(Saved, syscall)) as u32
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        self.register(offset_of!(Saved, sp))
    }

    #[inline(always)]
    pub fn ip(self) -> u64 {
        self.register(offset_of!(Saved, pc))
    }

    #[inline(always)]
    pub fn fp(self) -> u64 {
        self.register(8 * FP)
    }

    #[inline(always)]
    pub fn link(self) -> u64 {
        self.register(8 * LR)
    }

    /// The kernel ignores the tag of an address in the first argument.
    #[inline(always)]
    pub fn argument(self, index: usize) -> u64 {
        match index {
            0 => tracer_common::arch::untagged(self.register(offset_of!(Saved, first_argument))),
            _ => self.register(8 * index),
        }
    }
}
