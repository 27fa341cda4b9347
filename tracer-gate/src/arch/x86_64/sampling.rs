//! The machine-level operations that the sampling gate's Rust code uses on x86-64.

use core::arch::{asm, naked_asm};

use tracer_common::gate::{FunctionInfo, Memory, UNPROBED};

/// An allocator call's registers, as the slow path's entry point has pushed them on the stack.
#[repr(C)]
pub struct Call {
    arguments: [u64; 6],
    pub result: u64,
    scratch: [u64; 2],
    pub fp: u64,
    pub function: &'static FunctionInfo,
    return_address: u64,
}

impl Call {
    /// An allocator function takes at most four arguments. The modulus avoids a bounds check.
    pub fn argument(&self, index: usize) -> u64 {
        self.arguments[index % 4]
    }

    /// The stack pointer on entry to the allocator function.
    pub fn sp(&self) -> u64 {
        &raw const self.return_address as u64
    }

    /// Calls `function` with this call's arguments.
    ///
    /// # Safety
    ///
    /// `function` must take these arguments, with the first two exchanged if `swapped`.
    pub unsafe fn forward(&self, function: u64, swapped: bool) -> u64 {
        type Function = extern "C" fn(u64, u64, u64, u64) -> u64;
        let (first, argument) = (usize::from(swapped), |index| self.argument(index));
        // SAFETY: the caller guarantees the function's signature.
        let function = unsafe { core::mem::transmute::<u64, Function>(function) };
        function(argument(first), argument(1 - first), argument(2), argument(3))
    }
}

/// Reports a call: the tracer's uprobe on the no-op reads the arguments.
///
/// The no-op is the one-byte form, which every kernel emulates. The kernel may turn a uprobe on a
/// long no-op into a call to a page that a forked child does not have.
// SAFETY: the code only returns.
#[unsafe(naked)]
pub extern "C" fn report(flags: u64, address: u64, size: u64, mean: u64, sp: u64, fp: u64) {
    naked_asm!(".cfi_startproc", "nop", "ret", ".cfi_endproc")
}

/// Whether a tracer is attached. The kernel removes the uprobe when the tracer exits, even if the
/// tracer is killed.
pub fn is_probed() -> bool {
    let code: u8;
    // SAFETY: the gate's code is mapped readable.
    unsafe {
        asm!("mov {}, [rip + {}]", out(reg_byte) code, sym report, options(nostack, preserves_flags));
    }
    code != UNPROBED
}

pub fn forbid_huge_pages(memory: &Memory) {
    const MADVISE: u64 = 28;
    const NOHUGEPAGE: u64 = 15;
    // SAFETY: the advice changes no contents.
    unsafe {
        asm!(
            "syscall",
            inout("rax") MADVISE => _, in("rdi") memory, in("rsi") size_of::<Memory>(),
            in("rdx") NOHUGEPAGE, out("rcx") _, out("r11") _, options(nostack),
        );
    }
}
