//! The two pieces of code that the tracer copies into a process which has no gate yet. Neither runs
//! where it lies in the library.

use core::{arch::global_asm, mem::offset_of};

use tracer_common::{
    arch::{COUNTDOWN_OFFSET, MIN_PAGE_SIZE, OWN_MAPPING_FLAGS},
    shm::{
        MapStubArguments,
        request_page::{MAX_NAPS, MAX_WAIT_NANOS, NAP_NANOS, RequestPage, StubArguments, request},
    },
};

use super::nr;
use crate::sys::{MAP_FIXED_NOREPLACE, MAP_PRIVATE_ANONYMOUS};

// Maps the gate into a static program, whose thread the tracer follows from one system call to the
// next. It must change neither the flags nor the stack, so it compares with `not`, `lea` and `jrcxz`.
global_asm!(
    ".pushsection .rodata.stubs, \"a\"",
    ".globl map_stub, map_stub_end; .hidden map_stub, map_stub_end",
    "map_stub: mov eax, {mmap}; mov rdi, [rip + 5f + {data}]; mov rsi, [rip + 5f + {data} + 8]",
    "mov edx, 3; mov r10d, {flags} | 0x22; mov r8, -1; mov r9d, 0; syscall",
    "not rax; lea rcx, [rdi + rax + 1]; jrcxz 6f; jmp 8f",
    // The tracer fills the new file before the code is mapped from it.
    "6: mov eax, {memfd_create}; lea rdi, [rip + 5f + {name}]; mov esi, 1; syscall; mov r8, rax",
    "mov eax, {mmap}; mov rdi, [rip + 5f + {code}]; mov rsi, [rip + 5f + {code} + 8]",
    "mov edx, 5; mov r10d, {flags} | 2; syscall",
    "not rax; lea rcx, [rdi + rax + 1]; jrcxz 7f",
    "mov eax, {munmap}; mov rdi, [rip + 5f + {data}]; mov rsi, [rip + 5f + {data} + 8]; syscall",
    "7: mov eax, {close}; mov rdi, r8; syscall",
    "8: mov eax, {sigprocmask}; mov edi, 2; lea rsi, [rip + 5f + {blocked}]; mov edx, 0",
    "mov r10d, 8; syscall",
    "lea r11, [rip + 5f + {registers}]",
    "mov rax, [r11]; mov rdi, [r11 + 8]; mov rsi, [r11 + 16]; mov rdx, [r11 + 24]",
    "mov r10, [r11 + 32]; mov r8, [r11 + 40]; mov r9, [r11 + 48]; mov rcx, [r11 + 56]",
    "mov r11, [r11 + 64]; jmp [rip + 5f + {registers} + 72]",
    "5: map_stub_end: .popsection",
    flags = const OWN_MAPPING_FLAGS | MAP_FIXED_NOREPLACE,
    code = const offset_of!(MapStubArguments, code),
    data = const offset_of!(MapStubArguments, data),
    blocked = const offset_of!(MapStubArguments, blocked_signals),
    registers = const offset_of!(MapStubArguments, registers),
    name = const offset_of!(MapStubArguments, name),
    mmap = const nr::MMAP,
    munmap = const nr::MUNMAP,
    close = const nr::CLOSE,
    memfd_create = const nr::MEMFD_CREATE,
    sigprocmask = const nr::RT_SIGPROCMASK,
);

// Serves a request page. It is called from the middle of a function, so it preserves every register and the
// flags. `rbx` holds the request page, and `r12` the descriptor to close.
global_asm!(
    ".pushsection .rodata.stubs, \"a\"",
    ".globl request_stub, request_stub_end; .hidden request_stub, request_stub_end",
    "request_stub: pushfq; push rax",
    "mov eax, [rip + 9f + {mark}]; cmp fs:[{countdown}], rax; jne 2f; pop rax; popfq; ret",
    "2: mov fs:[{countdown}], rax",
    "push rbx; push rbp; push rcx; push rdx; push rsi; push rdi",
    "push r8; push r9; push r10; push r11; push r12; push r13",
    "mov r13, rsp; and rsp, -16",
    "push {getpid}; pop rax; syscall; cmp eax, [rip + 9f + {pid}]; jne 20f",
    "mov rbx, [rip + 9f + {request_page}]; cmp byte ptr [rip + 9f + {is_mapped}], 0; jne 3f",
    // A thread that has not mapped the page does not touch it, since it may be the program's.
    "mov rdi, rbx; mov esi, {page}; push 3; pop rdx; mov r10d, {flags}; or r8, -1; xor r9d, r9d",
    "push {mmap}; pop rax; syscall; cmp rax, rbx; jne 21f",
    "3: mov al, 1; xchg [rbx + {is_claimed}], al; test al, al; jz 4f",
    "21: lea rdi, [rbx + {is_done}]; mov eax, {max_wait}; call 7f",
    "20: jmp 8f",
    "4: mov [rbx + {own_address}], rbx; or r12, -1",
    // Waits for a request, which is the request page's first word.
    "5: mov ebp, {max_naps}",
    "22: cmp byte ptr [rbx], 0; jne 23f",
    "mov rdi, rbx; mov eax, {nap}; call 7f; dec ebp; jnz 22b; jmp 6f",
    "23: cmp byte ptr [rbx], {open}; jne 24f; call 27f",
    "24: lea rax, [rbx + {arguments}]; mov rdi, [rax]; mov rsi, [rax + 8]; mov rdx, [rax + 16]",
    "mov r10, [rax + 24]; mov r8, [rax + 32]; mov r9, [rax + 40]; mov rax, [rbx + {target}]",
    "cmp byte ptr [rbx], {call}; ja 6f; jb 25f; call rax; jmp 26f",
    "25: syscall; cmp byte ptr [rbx], {open}; cmove r12, rax",
    "26: mov [rbx + {result}], rax; mov byte ptr [rbx], 0; jmp 5b",
    "27: mov rdi, r12; push {close}; pop rax; syscall; ret",
    // Sleeps for `rax` nanoseconds while the word at `rdi` is zero.
    "7: push rax; xor edx, edx; push rdx; mov r10, rsp; mov esi, 128",
    "mov eax, {futex}; syscall; pop rax; pop rax; ret",
    "6: call 27b; lea rdi, [rbx + {is_done}]; mov byte ptr [rdi], 1",
    "mov esi, 129; mov edx, 0x7fffffff; mov eax, {futex}; syscall",
    "8: mov rsp, r13; pop r13; pop r12; pop r11; pop r10; pop r9; pop r8",
    "pop rdi; pop rsi; pop rdx; pop rcx; pop rbp; pop rbx; pop rax; popfq; ret",
    "9: request_stub_end: .popsection",
    countdown = const COUNTDOWN_OFFSET,
    page = const MIN_PAGE_SIZE,
    flags = const OWN_MAPPING_FLAGS | MAP_FIXED_NOREPLACE | MAP_PRIVATE_ANONYMOUS,
    nap = const NAP_NANOS,
    max_naps = const MAX_NAPS,
    max_wait = const MAX_WAIT_NANOS,
    open = const request::OPEN,
    call = const request::CALL,
    request_page = const offset_of!(StubArguments, request_page),
    mark = const offset_of!(StubArguments, mark),
    pid = const offset_of!(StubArguments, pid),
    is_mapped = const offset_of!(StubArguments, is_mapped),
    is_done = const offset_of!(RequestPage, is_done),
    is_claimed = const offset_of!(RequestPage, is_claimed),
    own_address = const offset_of!(RequestPage, own_address),
    result = const offset_of!(RequestPage, result),
    target = const offset_of!(RequestPage, target),
    arguments = const offset_of!(RequestPage, arguments),
    getpid = const nr::GETPID,
    mmap = const nr::MMAP,
    close = const nr::CLOSE,
    futex = const nr::FUTEX,
);
