//! The assembly through which other code enters the gate, and the few functions that
//! the compiler expects of a libc.
//!
//! Each entry saves the return address right below the caller's stack pointer, where the rest of the
//! gate expects it. The gate's pages are not guarded, so its entries need no `bti`.

use core::{
    arch::{asm, global_asm, naked_asm},
    mem::offset_of,
};

use super::Call;
use crate::{
    hooks::{self, exact, objects},
    start,
};

/// A trampoline jumps here with the address of its `Info` in `x16`.
///
/// It preserves every register but `x16` and `x17`, which a linker's veneer may change in any call. A
/// compiler that has seen a function's code may rely on the other registers that the code does not use.
/// For the same reason the gate uses no vector registers, and not `x18`.
// SAFETY: the code leaves the stack as it was.
#[unsafe(naked)]
pub extern "C" fn hook_entry() {
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8",
        "mov x29, sp; .cfi_def_cfa_register x29",
        "stp x0, x1, [sp, #-{fp}]!; stp x2, x3, [sp, #16]; stp x4, x5, [sp, #32]; stp x6, x7, [sp, #48]",
        "stp x8, x9, [sp, #64]; stp x10, x11, [sp, #80]; stp x12, x13, [sp, #96]; stp x14, x15, [sp, #112]",
        "stp x0, x16, [sp, #{result}]",
        "mov x0, sp; bl {handle}; mov x17, x0",
        "ldp x0, x1, [sp]; ldp x2, x3, [sp, #16]; ldp x4, x5, [sp, #32]; ldp x6, x7, [sp, #48]",
        "ldp x8, x9, [sp, #64]; ldp x10, x11, [sp, #80]; ldp x12, x13, [sp, #96]; ldp x14, x15, [sp, #112]",
        "ldr x16, [sp, #{result}]",
        "mov sp, x29; ldp x29, x30, [sp], #16; .cfi_def_cfa sp, 0; .cfi_restore x29; .cfi_restore x30",
        "cbz x17, 2f; br x17",
        "2: mov x0, x16; ret",
        ".cfi_endproc",
        fp = const offset_of!(Call, fp),
        result = const offset_of!(Call, result),
        handle = sym hooks::handle,
    )
}

/// The body of an entry that passes its caller's `ip`, `sp` and `fp` as the last three of six arguments.
macro_rules! call_with_caller {
    ($first:literal, $function:path) => {
        naked_asm!(
            ".cfi_startproc",
            $first,
            "mov x3, x30; mov x4, sp; mov x5, x29",
            "stp x29, x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8",
            "mov x29, sp; bl {}",
            "ldp x29, x30, [sp], #16; .cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
            "ret; .cfi_endproc",
            sym $function,
        )
    };
}

/// A trampoline jumps here, and to [`free_entry`], with the address of its `Info` in `x16`.
// SAFETY: the code follows the calling convention on both sides.
#[unsafe(naked)]
pub extern "C" fn allocate_entry() {
    call_with_caller!("mov x2, x16", exact::allocate)
}

// SAFETY: the code jumps on with the stack unchanged.
#[unsafe(naked)]
pub extern "C" fn free_entry() {
    naked_asm!(".cfi_startproc; mov x3, x16; b {free}; .cfi_endproc", free = sym exact::free)
}

// SAFETY: the code follows the calling convention on both sides.
#[unsafe(naked)]
extern "C" fn object_entry<const FUNCTION: usize>() {
    call_with_caller!("", objects::allocate::<FUNCTION>)
}

/// The `PyMemAllocatorEx` that samples. The addresses are computed, since a table would need relocations.
pub fn object_allocator() -> [u64; 5] {
    let (malloc, calloc, realloc, free);
    // SAFETY: the instructions only compute addresses.
    unsafe {
        asm!(
            "adr {}, {}; adr {}, {}; adr {}, {}; adr {}, {}",
            out(reg) malloc, sym object_entry::<{ objects::MALLOC }>,
            out(reg) calloc, sym object_entry::<{ objects::CALLOC }>,
            out(reg) realloc, sym object_entry::<{ objects::REALLOC }>,
            out(reg) free, sym objects::free,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    [0, malloc, calloc, realloc, free]
}

/// The tracer starts a static program here, with the socket in `x0` and the program's own entry point
/// in `x1`. The kernel starts a program with its other registers zero, and only `x0` has a meaning.
// SAFETY: the code goes on with the stack as the kernel has made it.
#[unsafe(naked)]
pub extern "C" fn static_entry() {
    naked_asm!(
        "mov x19, x1; mov x1, sp; bl {injected}",
        "mov x16, x19; mov x0, #0; mov x19, #0; mov x30, #0; br x16",
        injected = sym start::injected,
    )
}

/// Passes `environ` and our dynamic section to the constructor, along with the loader's third argument.
/// Only this code needs a relocation, so the rest runs without a loader.
// SAFETY: the code jumps on with the stack unchanged.
#[unsafe(naked)]
pub extern "C" fn constructor() {
    naked_asm!(
        ".weak environ",
        "mov x1, x2",
        "adrp x0, :got:environ; ldr x0, [x0, :got_lo12:environ]; cbz x0, 2f; ldr x0, [x0]",
        "2: adrp x2, _DYNAMIC; add x2, x2, :lo12:_DYNAMIC",
        "b {preloaded}",
        preloaded = sym start::preloaded,
    )
}

// These are hidden, so that the library exports nothing.
global_asm!(
    ".pushsection .text.memory, \"ax\"; .balign 4",
    ".globl memcpy, memset, strlen, bcmp, memcmp; .hidden memcpy, memset, strlen, bcmp, memcmp",
    "memcpy: .cfi_startproc; mov x3, x0; b 3f",
    "2: ldp x4, x5, [x1], #16; stp x4, x5, [x3], #16",
    "3: subs x2, x2, #16; b.hs 2b; add x2, x2, #16; b 5f",
    "4: ldrb w4, [x1], #1; strb w4, [x3], #1",
    "5: subs x2, x2, #1; b.hs 4b; ret",
    "memset: b 3f",
    "2: strb w1, [x0, x2]",
    "3: subs x2, x2, #1; b.hs 2b; ret",
    "strlen: mov x1, x0; 2: ldrb w2, [x1], #1; cbnz w2, 2b; sub x0, x1, x0; sub x0, x0, #1; ret",
    "bcmp: memcmp: mov x3, x0; mov w0, #0; b 3f",
    "2: ldrb w0, [x3], #1; ldrb w4, [x1], #1; subs w0, w0, w4; b.ne 4f",
    "3: subs x2, x2, #1; b.hs 2b",
    "4: ret; .cfi_endproc",
    ".popsection",
);
