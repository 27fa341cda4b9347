//! The assembly through which other code enters the gate, and the few functions that
//! the compiler expects of a libc.

use core::arch::{asm, global_asm, naked_asm};

use crate::{
    hooks::{self, exact, objects},
    start,
};

/// A trampoline jumps here after pushing the address of its `Info`.
///
/// It preserves every register, because a compiler that has seen a function's code may rely on the
/// registers that the code does not use. For the same reason the gate uses no vector registers.
// SAFETY: the code leaves the stack as it was before the trampoline's push.
#[unsafe(naked)]
pub extern "C" fn hook_entry() {
    naked_asm!(
        ".cfi_startproc; .cfi_def_cfa_offset 16",
        // The address of the `Info` moves down, so that the saved frame pointer lies right below the
        // return address. A sanitizer's walk by frame pointers then passes through.
        "push qword ptr [rsp]; .cfi_def_cfa_offset 24",
        "mov [rsp + 8], rbp; .cfi_offset rbp, -16",
        "lea rbp, [rsp + 8]; .cfi_def_cfa rbp, 16",
        "push r11; push r10; push rax; push r9; push r8; push rcx; push rdx; push rsi; push rdi",
        "mov rdi, rsp",
        "and rsp, -16",
        "call {handle}",
        "mov [rbp - 8], rax",
        "test rax, rax",
        "lea rsp, [rbp - 80]",
        "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9; pop rax; pop r10; pop r11",
        "leave; .cfi_def_cfa rsp, 8; .cfi_restore rbp",
        "jz 2f",
        // The continuation address is now in the red zone, which signal handlers leave intact.
        "jmp [rsp - 16]",
        "2: ret",
        ".cfi_endproc",
        handle = sym hooks::handle,
    )
}

/// A trampoline jumps here, and to [`free_entry`], with the address of its `Info` in `r11`.
// SAFETY: the code jumps on with the stack unchanged.
#[unsafe(naked)]
pub extern "C" fn allocate_entry() {
    naked_asm!(
        ".cfi_startproc; mov rdx, r11; mov rcx, [rsp]; lea r8, [rsp + 8]; mov r9, rbp",
        "jmp {allocate}; .cfi_endproc",
        allocate = sym exact::allocate,
    )
}

// SAFETY: the code jumps on with the stack unchanged.
#[unsafe(naked)]
pub extern "C" fn free_entry() {
    naked_asm!(".cfi_startproc; mov rcx, r11; jmp {free}; .cfi_endproc", free = sym exact::free)
}

// SAFETY: the code jumps on with the stack unchanged.
#[unsafe(naked)]
extern "C" fn object_entry<const FUNCTION: usize>() {
    naked_asm!(
        ".cfi_startproc; mov rcx, [rsp]; lea r8, [rsp + 8]; mov r9, rbp",
        "jmp {allocate}; .cfi_endproc",
        allocate = sym objects::allocate::<FUNCTION>,
    )
}

/// The `PyMemAllocatorEx` that samples. The addresses are computed, since a table would need relocations.
pub fn object_allocator() -> [u64; 5] {
    let (malloc, calloc, realloc, free);
    // SAFETY: the instructions only compute addresses.
    unsafe {
        asm!(
            "lea {}, [rip + {}]; lea {}, [rip + {}]; lea {}, [rip + {}]; lea {}, [rip + {}]",
            out(reg) malloc, sym object_entry::<{ objects::MALLOC }>,
            out(reg) calloc, sym object_entry::<{ objects::CALLOC }>,
            out(reg) realloc, sym object_entry::<{ objects::REALLOC }>,
            out(reg) free, sym objects::free,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    [0, malloc, calloc, realloc, free]
}

/// The tracer starts a static program here, with the socket in `rdi` and the program's own entry point
/// in `rsi`. The kernel starts a program with its other registers zero, and only `rdx` has a meaning.
// SAFETY: the code goes on with the stack as the kernel has made it.
#[unsafe(naked)]
pub extern "C" fn static_entry() {
    naked_asm!(
        "mov rbx, rsi; mov rsi, rsp",
        "call {injected}",
        "xor edx, edx; xor ebp, ebp; jmp rbx",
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
        "mov rsi, rdx",
        "mov rdi, [rip + environ@GOTPCREL]; test rdi, rdi; jz 2f; mov rdi, [rdi]",
        "2: lea rdx, [rip + _DYNAMIC]",
        "jmp {preloaded}",
        preloaded = sym start::preloaded,
    )
}

// These are hidden, so that the library exports nothing.
global_asm!(
    ".pushsection .text.memory, \"ax\"",
    ".globl memcpy, memset, strlen, bcmp, memcmp; .hidden memcpy, memset, strlen, bcmp, memcmp",
    "memcpy: .cfi_startproc; mov rax, rdi; mov rcx, rdx; rep movsb; ret",
    "memset: mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "strlen: mov rax, -1; 2: inc rax; cmp byte ptr [rdi + rax], 0; jne 2b; ret",
    "bcmp: memcmp: xor eax, eax; xor ecx, ecx; jmp 3f",
    "2: movzx eax, byte ptr [rdi + rcx]; movzx r8d, byte ptr [rsi + rcx]; inc rcx; sub eax, r8d; jnz 4f",
    "3: cmp rcx, rdx; jb 2b",
    "4: ret; .cfi_endproc",
    ".popsection",
);
