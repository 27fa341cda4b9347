//! The machine-level operations of the gate on aarch64.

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
    let result;
    // SAFETY: the caller guarantees it.
    unsafe {
        asm!(
            "svc #0",
            in("x8") u64::from(number), inout("x0") argument(0) => result, in("x1") argument(1),
            in("x2") argument(2), in("x3") argument(3), in("x4") argument(4),
            in("x5") arguments.get(5).copied().unwrap_or(OWN_CALL_MARK), options(nostack),
        );
    }
    result
}

/// Waits for the events of one `pollfd`.
pub fn poll(watched: &mut [u32; 2], nanos: u64) {
    let mut timeout = [nanos / 1_000_000_000, nanos % 1_000_000_000];
    // SAFETY: the call reads and writes one `pollfd` and the timeout.
    unsafe { syscall(nr::PPOLL, [watched.as_mut_ptr() as u64, 1, &raw mut timeout as u64]) };
}

#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the instruction only reads a register.
    unsafe {
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags))
    };
    pointer
}

#[inline(always)]
fn countdown_address() -> *mut u64 {
    (thread_pointer() + u64::from(COUNTDOWN_OFFSET)) as *mut u64
}

#[inline(always)]
pub fn countdown_word() -> u64 {
    // SAFETY: the ABI gives every thread a control block of two words.
    unsafe { countdown_address().read_volatile() }
}

#[inline(always)]
pub fn set_countdown_word(word: u64) {
    // SAFETY: libc does not use this word of the control block.
    unsafe { countdown_address().write_volatile(word) }
}

/// Whether the thread has a control block.
pub fn has_thread_pointer() -> bool {
    thread_pointer() != 0
}

/// The virtual counter, read only after all earlier loads.
///
/// A tick can last 40 ns, which is long enough to hand a block to another thread. So this returns only
/// once the counter has moved on, and whatever follows from this thread's next step gets a later stamp.
#[inline(always)]
pub fn cpu_counter() -> u64 {
    let counter;
    // SAFETY: the instructions only read.
    unsafe {
        asm!(
            "dsb ishld; isb; mrs {0}, cntvct_el0",
            "2: isb; mrs {1}, cntvct_el0; cmp {0}, {1}; b.eq 2b",
            out(reg) counter, out(reg) _, options(nostack),
        );
    }
    counter
}

#[inline(always)]
pub fn stack_pointer() -> u64 {
    let sp;
    // SAFETY: the instruction only reads a register.
    unsafe { asm!("mov {}, sp", out(reg) sp, options(nomem, nostack, preserves_flags)) };
    sp
}

/// A saved return address without its pointer authentication code.
#[inline(always)]
pub fn code_address(mut saved: u64) -> u64 {
    // SAFETY: `xpaclri` changes only `lr`, and is a no-op on a CPU without pointer authentication.
    unsafe { asm!("hint #7", inout("lr") saved, options(pure, nomem, nostack, preserves_flags)) };
    saved
}

/// Where a frame's return address is saved. That is anywhere in the frame of the function that it calls.
#[derive(Clone, Copy)]
pub struct ReturnSlot(u64);

impl ReturnSlot {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        Self(address)
    }

    #[inline(always)]
    pub fn address(self, _sp: u64) -> u64 {
        self.0
    }
}

/// A hooked call's registers, as the hook's entry point has stored them on the stack.
#[repr(C)]
pub struct Call {
    arguments: [u64; 8],
    /// `x8` to `x15`.
    scratch: [u64; 8],
    pub result: u64,
    pub hook: &'static Info,
    fp: u64,
    return_address: u64,
}

impl Call {
    #[inline(always)]
    pub fn argument(&self, index: usize) -> u64 {
        self.arguments[index.min(7)]
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        self.arguments[index.min(7)] = value;
    }

    /// Leaves what [`exit_entry`] needs in `x14` and `x15`. The function never returns, so its caller
    /// cannot miss them.
    pub fn prepare_exit(&mut self, status: u64) {
        [self.scratch[6], self.scratch[7]] = [status, self.hook.original];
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
        [self.result, self.arguments[1]] = unsafe { self.forward() };
    }

    /// Calls the unpatched function with every register and a copy of its stack arguments, and keeps
    /// both registers of its result. The gate leaves vector registers alone, so those pass too.
    ///
    /// # Safety
    /// `stack_bytes` from the caller's stack pointer on must be readable, and cover the stack arguments.
    pub unsafe fn forward_everything(&mut self, stack_bytes: u64) {
        // SAFETY: the code follows the calling convention on both sides.
        #[unsafe(naked)]
        extern "C" fn forward(call: &mut Call, pairs: u64, function: u64) {
            naked_asm!(
                ".cfi_startproc",
                "stp x29, x30, [sp, #-32]!; .cfi_def_cfa_offset 32; .cfi_offset x29, -32; .cfi_offset x30, -24",
                "mov x29, sp; .cfi_def_cfa_register x29",
                "str x0, [sp, #16]; mov x17, x2",
                "add x2, x0, #{size}; add x2, x2, x1, lsl #4; cbz x1, 3f",
                "2: ldp x3, x4, [x2, #-16]!; stp x3, x4, [sp, #-16]!; subs x1, x1, #1; b.ne 2b",
                "3: ldp x2, x3, [x0, #16]; ldp x4, x5, [x0, #32]; ldp x6, x7, [x0, #48]",
                "ldr x8, [x0, #64]; ldp x0, x1, [x0]",
                "blr x17",
                "ldr x2, [x29, #16]; str x0, [x2, #{result}]; str x1, [x2, #8]",
                "mov sp, x29; ldp x29, x30, [sp], #32; .cfi_def_cfa sp, 0; .cfi_restore x29; .cfi_restore x30",
                "ret",
                ".cfi_endproc",
                size = const size_of::<Call>(),
                result = const core::mem::offset_of!(Call, result),
            )
        }
        forward(self, stack_bytes / 16, self.hook.original);
    }
}
