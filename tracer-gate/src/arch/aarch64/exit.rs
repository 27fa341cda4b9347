//! The machine-level operations for the end of a process.

use core::arch::naked_asm;

use tracer_common::arch::CALLEE_SAVED_REGISTERS;

use super::{nr, syscall};
use crate::hooks::exit;

/// libc's frames between `exit` and `_exit` take less than this.
pub const MAX_EXIT_FRAME_BYTES: u64 = 192;

/// The registers of a call that ends the process, as [`exit_entry`] has stored them.
#[repr(C)]
pub struct ExitCall {
    arguments: [u64; 2],
    pub status: u64,
    function: u64,
    /// `d8` to `d15`, in which a compiler may keep integers too, and `x19` to `x29`.
    pub callee_saved: [u64; CALLEE_SAVED_REGISTERS],
    return_address: u64,
}

/// Is entered in place of the function, with the status in `x14` and the function in `x15`.
// SAFETY: the code jumps on with the stack and the function's two arguments unchanged.
#[unsafe(naked)]
pub extern "C" fn exit_entry() {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8",
        "mov x29, sp; .cfi_def_cfa_register x29",
        "stp x0, x1, [sp, #-176]!; stp x14, x15, [sp, #16]",
        ".arch_extension fp",
        "stp d8, d9, [sp, #32]; stp d10, d11, [sp, #48]; stp d12, d13, [sp, #64]; stp d14, d15, [sp, #80]",
        "stp x19, x20, [sp, #96]; stp x21, x22, [sp, #112]; stp x23, x24, [sp, #128]",
        "stp x25, x26, [sp, #144]; stp x27, x28, [sp, #160]",
        "mov x0, sp; bl {handle}",
        "ldp x0, x1, [sp]; ldr x17, [sp, #24]",
        "mov sp, x29; ldp x29, x30, [sp], #16; .cfi_def_cfa sp, 0; .cfi_restore x29; .cfi_restore x30",
        "br x17",
        ".cfi_endproc",
        handle = sym exit::handle,
    )
}

/// The handler runs with all signals blocked. Returns whether it was installed.
pub fn set_signal_handler(signal: i32, handler: extern "C" fn() -> !) -> bool {
    let action = [handler as usize as u64, 0, 0, u64::MAX];
    // SAFETY: the call reads the action.
    unsafe { syscall(nr::RT_SIGACTION, [signal as u64, &raw const action as u64, 0, 8]) == 0 }
}
