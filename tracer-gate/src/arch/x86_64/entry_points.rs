//! The assembly through which other code enters the gate: the slow path, the stub and the
//! interposers.
//!
//! No Rust code calls these. They sit above the rest of the crate, and call into it.

use core::{
    arch::{global_asm, naked_asm},
    mem::offset_of,
};

use tracer_common::gate::{
    Control, MAPPING_FLAGS, StubArguments, TRAMPOLINE_BYTES, TRAMPOLINES, VERSION, interposer_state,
};

use super::report;
use crate::{MEMORY, calls, preload};

/// The entry point of the slow path, to which a trampoline jumps after pushing its `FunctionInfo`.
///
/// It preserves every register, because a compiler that has seen an allocator's code may rely on
/// the registers that the code does not use. For the same reason the gate uses no vector registers.
// SAFETY: the code leaves the stack as it was before the trampoline's push.
#[unsafe(naked)]
extern "C" fn slow_path() {
    naked_asm!(
        ".cfi_startproc; .cfi_def_cfa_offset 16",
        "push rbp; .cfi_def_cfa_offset 24; .cfi_offset rbp, -24",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "push r11; push r10; push rax; push r9; push r8; push rcx; push rdx; push rsi; push rdi",
        "mov rdi, rsp",
        "and rsp, -16",
        "call {handle_call}",
        "mov [rbp + 8], rax",
        "test rax, rax",
        "lea rsp, [rbp - 72]",
        "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9; pop rax; pop r10; pop r11",
        "pop rbp; .cfi_def_cfa rsp, 16; .cfi_restore rbp",
        "lea rsp, [rsp + 8]; .cfi_def_cfa_offset 8",
        "jz 2f",
        // The continuation address is now in the red zone, which signal handlers leave intact.
        "jmp [rsp - 8]",
        "2: ret",
        ".cfi_endproc",
        handle_call = sym calls::handle_call,
    )
}

// The table of trampolines, the stub that maps a gate into a process, and the `Directory`.
//
// The stub must change neither the flags nor the stack of the thread that runs it, so it compares
// with `not`, `lea` and `jrcxz`.
global_asm!(
    ".pushsection .text.trampolines, \"ax\"; .balign 4096; 3: .zero {size} * {count}; .popsection",
    ".pushsection .rodata.stub, \"a\"",
    // mmap the data, and madvise against huge pages.
    "4: mov eax, 9; mov rdi, [rip + 5f + {data}]; mov rsi, [rip + 5f + {data} + 8]",
    "mov edx, 3; mov r10d, {flags} | 0x22; mov r8, -1; mov r9d, 0; syscall",
    "not rax; lea rcx, [rdi + rax + 1]; jrcxz 6f; jmp 8f",
    "6: mov eax, 28; mov edx, 15; syscall",
    // memfd_create, after which the tracer fills the file. Then mmap the code from that file.
    "mov eax, 319; lea rdi, [rip + 5f + {name}]; mov esi, 1; syscall; mov r8, rax",
    "mov eax, 9; mov rdi, [rip + 5f + {code}]; mov rsi, [rip + 5f + {code} + 8]",
    "mov edx, 5; mov r10d, {flags} | 2; syscall",
    "not rax; lea rcx, [rdi + rax + 1]; jrcxz 7f",
    // munmap the data if that failed. Then close the file, and restore the signal mask and the
    // registers.
    "mov eax, 11; mov rdi, [rip + 5f + {data}]; mov rsi, [rip + 5f + {data} + 8]; syscall",
    "7: mov eax, 3; mov rdi, r8; syscall",
    "8: mov eax, 14; mov edi, 2; lea rsi, [rip + 5f + {blocked}]; mov edx, 0; mov r10d, 8; syscall",
    "lea r11, [rip + 5f + {registers}]",
    "mov rax, [r11]; mov rdi, [r11 + 8]; mov rsi, [r11 + 16]; mov rdx, [r11 + 24]",
    "mov r10, [r11 + 32]; mov r8, [r11 + 40]; mov r9, [r11 + 48]; mov rcx, [r11 + 56]",
    "mov r11, [r11 + 64]; jmp [rip + 5f + {registers} + 72]",
    "5: .popsection",
    ".pushsection .tracer_gate, \"aR\"",
    "2: .quad {version}, {memory} - 2b, {slow_path} - 2b, {report} - 2b, 3b - 2b, 4b - 2b, 5b - 2b",
    ".popsection",
    size = const TRAMPOLINE_BYTES,
    count = const TRAMPOLINES,
    flags = const MAPPING_FLAGS,
    code = const offset_of!(StubArguments, code),
    data = const offset_of!(StubArguments, data),
    blocked = const offset_of!(StubArguments, blocked_signals),
    registers = const offset_of!(StubArguments, registers),
    name = const offset_of!(StubArguments, name),
    version = const VERSION,
    memory = sym MEMORY,
    slow_path = sym slow_path,
    report = sym report,
);

/// Defines the functions in `INTERPOSERS`, in that order. A single byte switches all of them
/// between forwarding and routing, because a tracer cannot write a wider value atomically.
macro_rules! interposers {
    ($($index:literal $name:ident)*) => {$(
        // SAFETY: the code jumps on with the stack and the arguments unchanged.
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            naked_asm!(
                ".cfi_startproc; .balign 32",
                "2: cmp byte ptr [rip + {memory} + {state}], {dormant}",
                "jne 3f",
                "jmp [rip + {memory} + {next}]",
                "3: jb 4f",
                "jmp [rip + {memory} + {route}]",
                "4: push rdi; push rsi; push rdx; .cfi_def_cfa_offset 32",
                "call {bind}",
                "pop rdx; pop rsi; pop rdi; .cfi_def_cfa_offset 8",
                "jmp 2b",
                ".cfi_endproc",
                memory = sym MEMORY,
                state = const offset_of!(Control, interposers),
                dormant = const interposer_state::DORMANT,
                next = const offset_of!(Control, next) + 8 * $index,
                route = const offset_of!(Control, routes) + 8 * $index,
                bind = sym preload::bind,
            )
        }
    )*};
}

interposers!(0 free 1 malloc 2 calloc 3 realloc 4 posix_memalign 5 aligned_alloc 6 memalign 7 valloc 8 pvalloc);
