//! x86-64 with the System V calling convention.

use core::mem::offset_of;

pub use aya_ebpf::bindings::pt_regs as Saved;
use tracer_common::site::REGISTERS;

use super::{Entered, Registers, Syscall};
use crate::kernel::read_user;

/// The size of the registers with which a perf event's context starts.
pub const USER_REGISTERS_SIZE: usize = size_of::<Saved>();

/// Whether the thread is still in a call that it has entered, and has not left it by `longjmp` or an
/// exception. The stack then still holds the call's return address.
#[inline(always)]
pub fn is_call_under_way(call: Entered, _now: Registers) -> bool {
    call.returns_to(read_user(call.sp))
}

impl Registers<'_> {
    /// The argument and scratch registers, indexed by [`Register`](tracer_common::site::Register).
    /// The loader uses the same order.
    #[inline(always)]
    pub fn arguments(self) -> [u64; REGISTERS] {
        let all = self.0;
        [all.rdi, all.rsi, all.rdx, all.rcx, all.r8, all.r9, all.rax, all.r10]
    }

    #[inline(always)]
    pub fn result(self) -> u64 {
        self.0.rax
    }

    #[inline(always)]
    pub fn ip(self) -> u64 {
        self.0.rip
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        self.0.rsp
    }

    #[inline(always)]
    pub fn fp(self) -> u64 {
        self.0.rbp
    }

    #[inline(always)]
    pub fn link(self) -> u64 {
        0
    }

    #[inline(always)]
    pub(super) fn return_address(self) -> u64 {
        read_user(self.sp())
    }
}

impl Syscall {
    /// In a page fault or an interrupt, this is that of no call.
    #[inline(always)]
    pub fn number(self) -> u32 {
        self.register(offset_of!(Saved, orig_rax)) as u32
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        self.register(offset_of!(Saved, rsp))
    }

    #[inline(always)]
    pub fn ip(self) -> u64 {
        self.register(offset_of!(Saved, rip))
    }

    #[inline(always)]
    pub fn fp(self) -> u64 {
        self.register(offset_of!(Saved, rbp))
    }

    #[inline(always)]
    pub fn link(self) -> u64 {
        0
    }

    #[inline(always)]
    pub fn argument(self, index: usize) -> u64 {
        self.register(match index {
            0 => offset_of!(Saved, rdi),
            1 => offset_of!(Saved, rsi),
            2 => offset_of!(Saved, rdx),
            3 => offset_of!(Saved, r10),
            4 => offset_of!(Saved, r8),
            _ => offset_of!(Saved, r9),
        })
    }
}
