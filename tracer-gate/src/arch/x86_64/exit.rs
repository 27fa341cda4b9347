//! The machine-level operations for the end of a process.

use core::arch::naked_asm;

use tracer_common::arch::CALLEE_SAVED_REGISTERS;

use super::{nr, syscall};
use crate::hooks::exit;

/// libc's frames between `exit` and `_exit` take less than this.
pub const MAX_EXIT_FRAME_BYTES: u64 = 160;

/// The registers of a call that ends the process, as [`exit_entry`] has pushed them.
#[repr(C)]
pub struct ExitCall {
    arguments_and_function: [u64; 3],
    pub status: u64,
    pub callee_saved: [u64; CALLEE_SAVED_REGISTERS],
    return_address: u64,
}

/// Is entered in place of the function, with the status in `r10` and the function in `r11`.
// SAFETY: the code jumps on with the stack and the function's two arguments unchanged.
#[unsafe(naked)]
pub extern "C" fn exit_entry() {
    naked_asm!(
        ".cfi_startproc",
        "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "push rbx; push r12; push r13; push r14; push r15; push r10; push r11; push rsi; push rdi",
        "mov rdi, rsp",
        "and rsp, -16",
        "call {handle}",
        "lea rsp, [rbp - 72]",
        "pop rdi; pop rsi; pop r11",
        "leave; .cfi_def_cfa rsp, 8; .cfi_restore rbp",
        "jmp r11",
        ".cfi_endproc",
        handle = sym exit::handle,
    )
}

/// The handler runs with all signals blocked. Returns whether it was installed.
pub fn set_signal_handler(signal: i32, handler: extern "C" fn() -> !) -> bool {
    // The kernel demands a restorer on x86-64, though this handler never returns to it.
    const SA_RESTORER: u64 = 0x0400_0000;
    let action = [handler as usize as u64, SA_RESTORER, 0, u64::MAX];
    // SAFETY: the call reads the action.
    unsafe { syscall(nr::RT_SIGACTION, [signal as u64, &raw const action as u64, 0, 8]) == 0 }
}
