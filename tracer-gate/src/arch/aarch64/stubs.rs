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

const MAP_PRIVATE: u64 = 2;

// Maps the gate into a static program, whose thread the tracer follows from one system call to the
// next. The program has not run yet, so it has nothing in the flags, `x16` or `x17`.
global_asm!(
    ".pushsection .rodata.stubs, \"a\"; .balign 8",
    ".globl map_stub, map_stub_end; .hidden map_stub, map_stub_end",
    "map_stub: adr x16, 5f; ldp x0, x1, [x16, #{data}]; mov x2, #3",
    "mov x3, #({anonymous} & 0xffff); movk x3, #({anonymous} >> 16), lsl #16",
    "mov x4, #-1; mov x5, #0; mov x8, #{mmap}; mov x17, x0; svc #0; cmp x0, x17; b.ne 8f",
    // The tracer fills the new file before the code is mapped from it.
    "add x0, x16, #{name}; mov x1, #1; mov x8, #{memfd_create}; svc #0; mov x4, x0",
    "ldp x0, x1, [x16, #{code}]; mov x2, #5; movk x3, #({private} & 0xffff)",
    "mov x8, #{mmap}; mov x17, x0; svc #0; cmp x0, x17; b.eq 7f",
    "ldp x0, x1, [x16, #{data}]; mov x8, #{munmap}; svc #0",
    "7: mov x0, x4; mov x8, #{close}; svc #0",
    "8: mov x0, #2; add x1, x16, #{blocked}; mov x2, #0; mov x3, #8; mov x8, #{sigprocmask}; svc #0",
    "add x16, x16, #{registers}; ldp x0, x1, [x16]; ldp x2, x3, [x16, #16]; ldp x4, x5, [x16, #32]",
    "ldp x6, x7, [x16, #48]; ldp x8, x17, [x16, #64]; br x17",
    ".balign 8; 5: map_stub_end: .popsection",
    anonymous = const OWN_MAPPING_FLAGS | MAP_FIXED_NOREPLACE | MAP_PRIVATE_ANONYMOUS,
    private = const OWN_MAPPING_FLAGS | MAP_FIXED_NOREPLACE | MAP_PRIVATE,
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

// Serves a request page. It is called from the first instructions of a function, so it preserves every
// register but the flags and `x16`. `x19` holds the page, `x20` the descriptor to close, and `x21` the
// naps that are left. The bottom of its frame holds a timeout.
global_asm!(
    ".pushsection .rodata.stubs, \"a\"; .balign 8",
    ".globl request_stub, request_stub_end; .hidden request_stub, request_stub_end",
    "request_stub: sub sp, sp, #192; stp x0, x1, [sp, #16]",
    "mrs x16, tpidr_el0; ldr w0, 9f + {mark}; ldr x1, [x16, #{countdown}]; cmp x0, x1; b.eq 20f",
    "str x0, [x16, #{countdown}]",
    "stp x2, x3, [sp, #32]; stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]; stp x8, x9, [sp, #80]",
    "stp x10, x11, [sp, #96]; stp x12, x13, [sp, #112]; stp x14, x15, [sp, #128]",
    "stp x17, x19, [sp, #144]; stp x20, x21, [sp, #160]; str x30, [sp, #176]",
    "mov x8, #{getpid}; svc #0; ldr w1, 9f + {pid}; cmp w0, w1; b.ne 8f",
    "ldr x19, 9f + {request_page}; ldr x0, 9f + {is_mapped}; cbnz x0, 3f",
    // A thread that has not mapped the page does not touch it, since it may be the program's.
    "mov x0, x19; mov x1, #{page}; mov x2, #3; mov x3, #({flags} & 0xffff); movk x3, #({flags} >> 16), lsl #16",
    "mov x4, #-1; mov x5, #0; mov x8, #{mmap}; svc #0; cmp x0, x19; b.ne 21f",
    "3: add x2, x19, #{is_claimed}; mov w1, #1",
    "28: ldaxrb w0, [x2]; cbnz w0, 21f; stxrb w0, w1, [x2]; cbnz w0, 28b",
    "str x19, [x19, #{own_address}]; mov x20, #-1",
    // Waits for a request, which is the page's first word.
    "5: mov x21, #{max_naps}",
    "22: ldarb w0, [x19]; cbnz w0, 23f",
    "mov x0, x19; mov x1, #{nap}; bl 7f; subs x21, x21, #1; b.ne 22b; b 6f",
    "23: mov w21, w0; cmp w21, #{open}; b.ne 24f; bl 27f",
    "24: ldp x8, x0, [x19, #{target}]; ldp x1, x2, [x19, #{arguments} + 8]",
    "ldp x3, x4, [x19, #{arguments} + 24]; ldr x5, [x19, #{arguments} + 40]",
    "cmp w21, #{call}; b.hi 6f; b.lo 25f; blr x8; b 26f",
    "25: svc #0; cmp w21, #{open}; csel x20, x0, x20, eq",
    "26: str x0, [x19, #{result}]; stlrb wzr, [x19]; b 5b",
    "27: mov x0, x20; mov x8, #{close}; svc #0; ret",
    // Sleeps for `x1` nanoseconds while the word at `x0` is zero.
    "7: stp xzr, x1, [sp]; mov x1, #128; mov x2, #0; mov x3, sp",
    "29: mov x8, #{futex}; svc #0; ret",
    "21: add x0, x19, #{is_done}; mov x1, #({max_wait} & 0xffff); movk x1, #({max_wait} >> 16), lsl #16",
    "bl 7b; b 8f",
    "6: bl 27b; add x0, x19, #{is_done}; mov x1, #129; stlrb w1, [x0]; mov x2, #0x7fffffff; bl 29b",
    // The tracer may have changed the instruction that this returns to.
    "8: isb; ldp x2, x3, [sp, #32]; ldp x4, x5, [sp, #48]; ldp x6, x7, [sp, #64]; ldp x8, x9, [sp, #80]",
    "ldp x10, x11, [sp, #96]; ldp x12, x13, [sp, #112]; ldp x14, x15, [sp, #128]",
    "ldp x17, x19, [sp, #144]; ldp x20, x21, [sp, #160]; ldr x30, [sp, #176]",
    "20: ldp x0, x1, [sp, #16]; add sp, sp, #192; ret",
    ".balign 8; 9: request_stub_end: .popsection",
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

const _: () = assert!(offset_of!(RequestPage, arguments) == offset_of!(RequestPage, target) + 8);
