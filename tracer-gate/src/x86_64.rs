//! The gate's machine code.

use core::{
    arch::{asm, global_asm, naked_asm},
    mem::offset_of,
};

use tracer_common::gate::{
    CELL_BYTES, CELLS, Control, Entry, Loan, MAPPING_FLAGS, Memory, UNPROBED, VERSION, fronts,
};

use crate::{MEMORY, calls, preload};

/// A call as `door` has laid it out on the stack.
#[repr(C)]
pub struct Call {
    arguments: [u64; 6],
    pub result: u64,
    scratch: [u64; 2],
    pub fp: u64,
    pub entry: &'static Entry,
    return_address: u64,
}

impl Call {
    /// No function of an allocator takes more than four.
    pub fn argument(&self, index: usize) -> u64 {
        self.arguments[index % 4]
    }

    /// As it was when the allocator was entered.
    pub fn sp(&self) -> u64 {
        &raw const self.return_address as u64
    }

    /// # Safety
    /// `function` must take the arguments of this call, or them with the first two `swapped`.
    pub unsafe fn repeat(&self, function: u64, swapped: bool) -> u64 {
        type Function = extern "C" fn(u64, u64, u64, u64) -> u64;
        let (first, argument) = (usize::from(swapped), |index| self.argument(index));
        // SAFETY: the caller vouches for it.
        let function = unsafe { core::mem::transmute::<u64, Function>(function) };
        function(argument(first), argument(1 - first), argument(2), argument(3))
    }
}

pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the psABI has this word point to itself in every thread.
    unsafe {
        asm!("mov {}, fs:[0]", out(reg) pointer, options(nostack, readonly, preserves_flags))
    };
    pointer
}

/// It keeps every register: a compiler that has seen an allocator's code may count on those that
/// the code does not use. For the same reason the gate uses no vector register.
// SAFETY: it leaves the stack as it was before the cell's push.
#[unsafe(naked)]
extern "C" fn door() {
    naked_asm!(
        ".cfi_startproc; .cfi_def_cfa_offset 16",
        "push rbp; .cfi_def_cfa_offset 24; .cfi_offset rbp, -24",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "push r11; push r10; push rax; push r9; push r8; push rcx; push rdx; push rsi; push rdi",
        "mov rdi, rsp",
        "and rsp, -16",
        "call {serve}",
        "mov [rbp + 8], rax",
        "test rax, rax",
        "lea rsp, [rbp - 72]",
        "pop rdi; pop rsi; pop rdx; pop rcx; pop r8; pop r9; pop rax; pop r10; pop r11",
        "pop rbp; .cfi_def_cfa rsp, 16; .cfi_restore rbp",
        "lea rsp, [rsp + 8]; .cfi_def_cfa_offset 8",
        "jz 2f",
        // No signal touches the red zone.
        "jmp [rsp - 8]",
        "2: ret",
        ".cfi_endproc",
        serve = sym calls::serve,
    )
}

/// Every kernel emulates the short no-op. A probe on a long one may be turned into a call, to a page
/// that a forked child does not have.
// SAFETY: it does nothing.
#[unsafe(naked)]
pub extern "C" fn report(what: u64, address: u64, size: u64, mean: u64, sp: u64, fp: u64) {
    naked_asm!(".cfi_startproc", "nop", "ret", ".cfi_endproc")
}

/// Whether a tracer listens. The kernel takes its probe out when it goes, however it goes.
pub fn is_probed() -> bool {
    let code: u8;
    // SAFETY: code is readable.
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

// The room for cells, the stub, and the `Directory`.
//
// The stub changes neither the flags nor the stack, so `not`, `lea` and `jrcxz` do its comparing.
global_asm!(
    ".pushsection .text.cells, \"ax\"; .balign 4096; 3: .zero {cell} * {cells}; .popsection",
    ".pushsection .rodata.stub, \"a\"",
    // mmap, and then madvise against huge pages.
    "4: mov eax, 9; mov rdi, [rip + 5f + {data}]; mov rsi, [rip + 5f + {data} + 8]",
    "mov edx, 3; mov r10d, {flags} | 0x22; mov r8, -1; mov r9d, 0; syscall",
    "not rax; lea rcx, [rdi + rax + 1]; jrcxz 6f; jmp 8f",
    "6: mov eax, 28; mov edx, 15; syscall",
    // memfd_create, after which the tracer fills the file, and mmap.
    "mov eax, 319; lea rdi, [rip + 5f + {name}]; mov esi, 1; syscall; mov r8, rax",
    "mov eax, 9; mov rdi, [rip + 5f + {code}]; mov rsi, [rip + 5f + {code} + 8]",
    "mov edx, 5; mov r10d, {flags} | 2; syscall",
    "not rax; lea rcx, [rdi + rax + 1]; jrcxz 7f",
    // munmap after a failure, close, and rt_sigprocmask.
    "mov eax, 11; mov rdi, [rip + 5f + {data}]; mov rsi, [rip + 5f + {data} + 8]; syscall",
    "7: mov eax, 3; mov rdi, r8; syscall",
    "8: mov eax, 14; mov edi, 2; lea rsi, [rip + 5f + {blocked}]; mov edx, 0; mov r10d, 8; syscall",
    "lea r11, [rip + 5f + {registers}]",
    "mov rax, [r11]; mov rdi, [r11 + 8]; mov rsi, [r11 + 16]; mov rdx, [r11 + 24]",
    "mov r10, [r11 + 32]; mov r8, [r11 + 40]; mov r9, [r11 + 48]; mov rcx, [r11 + 56]",
    "mov r11, [r11 + 64]; jmp [rip + 5f + {registers} + 72]",
    "5: .popsection",
    ".pushsection .tracer_gate, \"aR\"",
    "2: .quad {version}, {memory} - 2b, {door} - 2b, {report} - 2b, 3b - 2b, 4b - 2b, 5b - 2b",
    ".popsection",
    cell = const CELL_BYTES,
    cells = const CELLS,
    flags = const MAPPING_FLAGS,
    code = const offset_of!(Loan, code),
    data = const offset_of!(Loan, data),
    blocked = const offset_of!(Loan, blocked_signals),
    registers = const offset_of!(Loan, registers),
    name = const offset_of!(Loan, name),
    version = const VERSION,
    memory = sym MEMORY,
    door = sym door,
    report = sym report,
);

/// Defines `FRONTS`, in their order. One byte switches them all, since a tracer cannot be sure to
/// write a wider value at once.
macro_rules! fronts {
    ($($index:literal $name:ident)*) => {$(
        // SAFETY: it jumps on with the stack and the arguments as they came.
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
                state = const offset_of!(Control, fronts),
                dormant = const fronts::DORMANT,
                next = const offset_of!(Control, next) + 8 * $index,
                route = const offset_of!(Control, routes) + 8 * $index,
                bind = sym preload::bind,
            )
        }
    )*};
}

fronts!(0 free 1 malloc 2 calloc 3 realloc 4 posix_memalign 5 aligned_alloc 6 memalign 7 valloc 8 pvalloc);
