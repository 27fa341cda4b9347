//! Registers and the calling convention. Each architecture's file defines the same names.

#[cfg_attr(feature = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(feature = "aarch64"), path = "x86_64.rs")]
mod native;

use aya_ebpf::{helpers::generated as helper, programs::ProbeContext};
use tracer_common::arch::{MIN_PAGE_SIZE, nr};

pub use self::native::{USER_REGISTERS_SIZE, is_call_under_way};
use crate::kernel::{read, read_user};

/// The reason that `tlb_flush` gives when a thread flushes its own process's entries.
pub const TLB_LOCAL_MM_SHOOTDOWN: u32 = 3;

/// The registers at the entry of a call.
#[derive(Clone, Copy)]
pub struct Entered {
    pub sp: u64,
    pub fp: u64,
    pub return_address: u64,
    pub may_have_return_probe: bool,
}

impl Entered {
    /// Whether a saved word is the call's return address, or that of the kernel's trampoline for return
    /// probes, which is page-aligned. On aarch64 the upper half may hold an authentication code.
    #[inline(always)]
    fn returns_to(self, word: u64) -> bool {
        word as u32 == self.return_address as u32
            || self.may_have_return_probe && word != 0 && word.is_multiple_of(MIN_PAGE_SIZE)
    }
}

/// The target's registers at a probe.
#[derive(Clone, Copy)]
pub struct Registers<'a>(&'a native::Saved);

impl<'a> Registers<'a> {
    #[inline(always)]
    pub fn of(context: &'a ProbeContext) -> Self {
        // SAFETY: a probe's context is its registers.
        Self(unsafe { &*context.regs.cast() })
    }

    /// The register at word `index` of `struct pt_regs`.
    #[inline(always)]
    pub fn saved(self, index: u32) -> u64 {
        read(core::ptr::from_ref(self.0) as u64, (index & 31) * 8)
    }

    /// For a probe at a function's entry.
    #[inline(always)]
    pub fn entered(self) -> Entered {
        let return_address = self.return_address();
        Entered { sp: self.sp(), fp: self.fp(), return_address, may_have_return_probe: false }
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
    pub fn is_exec(self) -> bool {
        matches!(self.number(), nr::EXECVE | nr::EXECVEAT)
    }

    /// The top of the stack that a `clone` gives its child, or zero if it gives none.
    #[inline(always)]
    pub fn child_stack(self) -> u64 {
        const STACK: u64 = 40; // in `struct clone_args`, followed by its size
        match self.number() {
            nr::CLONE => self.argument(1),
            nr::CLONE3 => {
                let field = self.argument(0).wrapping_add(STACK);
                read_user(field).wrapping_add(read_user(field.wrapping_add(8)))
            }
            _ => 0,
        }
    }
}
