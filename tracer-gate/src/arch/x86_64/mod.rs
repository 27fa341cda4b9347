//! The machine-level operations of the gate on x86-64.

pub(super) mod entry_points;
mod exit;
mod stubs;

use core::arch::{asm, naked_asm};

pub use tracer_common::arch::nr;
use tracer_common::{
    arch::{COUNTDOWN_OFFSET, OWN_CALL_MARK},
    shm::hook::Info,
};

pub use self::{
    entry_points::object_allocator,
    exit::{ExitCall, MAX_EXIT_FRAME_BYTES, exit_entry, set_signal_handler},
};

/// # Safety
/// The call must be sound with these arguments.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(number: u32, arguments: [u64; N]) -> i64 {
    let argument = |index| arguments.get(index).copied().unwrap_or(0u64);
    let mut result = i64::from(number);
    // SAFETY: the caller guarantees it.
    unsafe {
        asm!(
            "syscall",
            inout("rax") result, in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") arguments.get(5).copied().unwrap_or(OWN_CALL_MARK),
            out("rcx") _, out("r11") _, options(nostack),
        );
    }
    result
}

/// Waits for the events of one `pollfd`.
pub fn poll(watched: &mut [u32; 2], nanos: u64) {
    // SAFETY: the call reads and writes one `pollfd`.
    unsafe { syscall(nr::POLL, [watched.as_mut_ptr() as u64, 1, nanos / 1_000_000]) };
}

#[inline(always)]
pub fn thread_pointer() -> u64 {
    thread_word::<0>()
}

#[inline(always)]
fn thread_word<const OFFSET: u32>() -> u64 {
    let word;
    // SAFETY: the psABI gives every thread a control block, which begins with the thread pointer.
    unsafe {
        asm!("mov {}, fs:[{}]", out(reg) word, const OFFSET, options(nostack, readonly, preserves_flags))
    };
    word
}

#[inline(always)]
pub fn countdown_word() -> u64 {
    thread_word::<COUNTDOWN_OFFSET>()
}

#[inline(always)]
pub fn set_countdown_word(word: u64) {
    // SAFETY: libc does not use this word of the control block.
    unsafe {
        asm!("mov fs:[{}], {}", const COUNTDOWN_OFFSET, in(reg) word, options(nostack, preserves_flags))
    };
}

/// Whether [`thread_pointer`] can be called.
pub fn has_thread_pointer() -> bool {
    const ARCH_GET_FS: u64 = 0x1003;
    let mut base = 0u64;
    // SAFETY: the call writes one word.
    unsafe { syscall(nr::ARCH_PRCTL, [ARCH_GET_FS, &raw mut base as u64]) };
    base != 0
}

/// The time stamp counter, read only after all earlier loads.
#[inline(always)]
pub fn cpu_counter() -> u64 {
    let (low, high): (u64, u64);
    // SAFETY: the instructions only read.
    unsafe { asm!("lfence; rdtsc", out("rax") low, out("rdx") high, options(nostack)) };
    high << 32 | low
}

#[inline(always)]
pub fn stack_pointer() -> u64 {
    let sp;
    // SAFETY: the instruction only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) sp, options(nomem, nostack, preserves_flags)) };
    sp
}

/// A saved return address, as an address of code.
#[inline(always)]
pub fn code_address(saved: u64) -> u64 {
    saved
}

/// Where a frame's return address is saved. That is always right below its stack pointer.
#[derive(Clone, Copy)]
pub struct ReturnSlot;

impl ReturnSlot {
    #[inline(always)]
    pub fn at(_address: u64) -> Self {
        Self
    }

    #[inline(always)]
    pub fn address(self, sp: u64) -> u64 {
        sp - 8
    }
}

/// A hooked call's registers, as the hook's entry point has pushed them on the stack.
#[repr(C)]
pub struct Call {
    arguments: [u64; 6],
    pub result: u64,
    scratch: [u64; 2],
    pub hook: &'static Info,
    fp: u64,
    return_address: u64,
}

impl Call {
    #[inline(always)]
    pub fn argument(&self, index: usize) -> u64 {
        self.arguments[index.min(5)]
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        self.arguments[index.min(5)] = value;
    }

    /// Leaves what [`exit_entry`] needs in `r10` and `r11`. The function never returns, so its caller
    /// cannot miss them.
    pub fn prepare_exit(&mut self, status: u64) {
        self.scratch = [status, self.hook.original];
    }

    /// The frame that has made the call.
    #[inline(always)]
    pub fn caller(&self) -> super::Registers {
        super::Registers::of_call(
            self.return_address,
            &raw const self.return_address as u64 + 8,
            self.fp,
        )
    }

    /// Calls the unpatched function, and keeps its result of one or two words for the caller.
    ///
    /// # Safety
    /// The function must take at most six arguments, all of them integers.
    #[inline(always)]
    pub unsafe fn forward_and_keep_result(&mut self) {
        // SAFETY: the caller guarantees the function's signature.
        [self.result, self.arguments[2]] = unsafe { self.forward() };
    }

    /// Calls the unpatched function with every register and a copy of its stack arguments, and keeps
    /// both registers of its result. The gate leaves vector registers alone, so those pass too.
    ///
    /// # Safety
    /// `stack_bytes` above the return address must be readable, and cover the stack arguments.
    pub unsafe fn forward_everything(&mut self, stack_bytes: u64) {
        // SAFETY: the code follows the calling convention on both sides.
        #[unsafe(naked)]
        extern "C" fn forward(call: &mut Call, words: u64, function: u64) {
            naked_asm!(
                ".cfi_startproc",
                "push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
                "mov rbp, rsp; .cfi_def_cfa_register rbp",
                "push rdi; push rdx",
                "test sil, 1; jz 3f; push rax; jmp 3f",
                "2: push qword ptr [rdi + {size} + 8 * rsi]",
                "3: sub rsi, 1; jae 2b",
                "mov rsi, [rdi + 8]; mov rdx, [rdi + 16]; mov rcx, [rdi + 24]; mov r8, [rdi + 32]",
                "mov r9, [rdi + 40]; mov rax, [rdi + 48]; mov r10, [rdi + 56]; mov rdi, [rdi]",
                "call [rbp - 16]",
                "mov rdi, [rbp - 8]; mov [rdi + 48], rax; mov [rdi + 16], rdx",
                "leave; .cfi_def_cfa rsp, 8",
                "ret",
                ".cfi_endproc",
                size = const size_of::<Call>(),
            )
        }
        forward(self, stack_bytes / 8, self.hook.original);
    }
}
