//! Everything that is specific to x86-64: registers, system call numbers and the calling
//! convention.

use core::mem::offset_of;

use aya_ebpf::{bindings::pt_regs, helpers::generated as helper, programs::ProbeContext};
pub use tracer_common::arch::PAGE_SIZE;
use tracer_common::site::REGISTERS;

use crate::kernel::{read, read_user};

pub const SYS_MMAP: u64 = 9;
pub const SYS_MPROTECT: u64 = 10;
pub const SYS_MUNMAP: u64 = 11;
pub const SYS_BRK: u64 = 12;
pub const SYS_MREMAP: u64 = 25;
pub const SYS_MADVISE: u64 = 28;
pub const SYS_EXIT: u64 = 60;
const SYS_CLONE: u64 = 56;
const SYS_EXECVE: u64 = 59;
const SYS_EXECVEAT: u64 = 322;
const SYS_CLONE3: u64 = 435;

/// The reason that `tlb_flush` gives when a thread flushes its own process's entries.
pub const TLB_LOCAL_MM_SHOOTDOWN: u32 = 3;

/// The number of bytes that a `call` instruction pushes.
pub const RETURN_ADDRESS_SIZE: u64 = 8;

/// The target's registers at a probe.
#[derive(Clone, Copy)]
pub struct Registers<'a>(&'a pt_regs);

impl<'a> Registers<'a> {
    #[inline(always)]
    pub fn of(context: &'a ProbeContext) -> Self {
        // SAFETY: a probe's context is its registers.
        Self(unsafe { &*context.regs })
    }

    /// The argument and scratch registers, indexed by [`Register`](tracer_common::site::Register).
    /// The loader uses the same order.
    #[inline(always)]
    pub fn arguments(self) -> [u64; REGISTERS] {
        let all = self.0;
        [all.rdi, all.rsi, all.rdx, all.rcx, all.r8, all.r9, all.rax, all.r10]
    }

    /// The register at word `index` of `struct pt_regs`.
    #[inline(always)]
    pub fn saved(self, index: u32) -> u64 {
        read(core::ptr::from_ref(self.0) as u64, (index & 31) * 8)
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
}

/// The address of the `pt_regs` that were saved when a thread entered the kernel.
#[derive(Clone, Copy)]
pub struct Syscall(pub u64);

impl Syscall {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: `bpf_task_pt_regs` is given the task pointer that the kernel just returned.
        Self(unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) } as u64)
    }

    #[inline(always)]
    fn register(self, offset: usize) -> u64 {
        read(self.0, offset as u32)
    }

    #[inline(always)]
    pub fn number(self) -> u64 {
        self.register(offset_of!(pt_regs, orig_rax))
    }

    #[inline(always)]
    pub fn sp(self) -> u64 {
        self.register(offset_of!(pt_regs, rsp))
    }

    #[inline(always)]
    pub fn ip(self) -> u64 {
        self.register(offset_of!(pt_regs, rip))
    }

    #[inline(always)]
    pub fn fp(self) -> u64 {
        self.register(offset_of!(pt_regs, rbp))
    }

    #[inline(always)]
    pub fn argument(self, index: usize) -> u64 {
        self.register(match index {
            0 => offset_of!(pt_regs, rdi),
            1 => offset_of!(pt_regs, rsi),
            2 => offset_of!(pt_regs, rdx),
            3 => offset_of!(pt_regs, r10),
            4 => offset_of!(pt_regs, r8),
            _ => offset_of!(pt_regs, r9),
        })
    }

    #[inline(always)]
    pub fn is_exec(self) -> bool {
        matches!(self.number(), SYS_EXECVE | SYS_EXECVEAT)
    }

    /// The top of the stack that a `clone` gives its child, or zero if it gives none.
    #[inline(always)]
    pub fn child_stack(self) -> u64 {
        const STACK: u64 = 40; // in `struct clone_args`, followed by its size
        match self.number() {
            SYS_CLONE => self.argument(1),
            SYS_CLONE3 => {
                let field = self.argument(0).wrapping_add(STACK);
                read_user(field).wrapping_add(read_user(field.wrapping_add(8)))
            }
            _ => 0,
        }
    }
}
