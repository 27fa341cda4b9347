//! What the loader and the tracer need to find the parts of the library.

use core::{arch::global_asm, mem::offset_of};

use tracer_common::{
    arch::MAX_PAGE_SIZE,
    shm::hook::{TRAMPOLINE_BYTES, TRAMPOLINES},
};

use super::entry_points::{allocate_entry, constructor, free_entry, hook_entry, static_entry};
use crate::{
    process::{OWN, Own},
    start,
};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = constructor;

// The table of trampolines, the alignment of `OWN`, and the `Directory`.
global_asm!(
    ".pushsection .text.trampolines, \"ax\"; .balign 4096; 3: .zero {size} * {count}; .popsection",
    ".pushsection .bss.own, \"aw\", @nobits; .balign {page}; .popsection",
    ".pushsection .tracer_gate, \"aR\"",
    "2: .quad {hook_entry} - 2b, {allocate_entry} - 2b, {free_entry} - 2b, {static_entry} - 2b",
    ".quad {attach_entry} - 2b, 3b - 2b, {own} + {pid} - 2b, _end - 2b",
    ".quad map_stub - 2b, map_stub_end - 2b, request_stub - 2b, request_stub_end - 2b",
    ".popsection",
    ".hidden _end",
    size = const TRAMPOLINE_BYTES,
    page = const MAX_PAGE_SIZE,
    count = const TRAMPOLINES,
    hook_entry = sym hook_entry,
    allocate_entry = sym allocate_entry,
    free_entry = sym free_entry,
    static_entry = sym static_entry,
    attach_entry = sym start::attached,
    own = sym OWN,
    pid = const offset_of!(Own, pid),
);
