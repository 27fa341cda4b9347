//! Everything in this crate that depends on the CPU: decoding and assembling instructions, register
//! numbers, the layout of stack frames and the extent of the address space.
//!
//! A port to another CPU adds a sibling of `x86_64` that provides the items exported here.

mod x86_64;

#[cfg(any(test, feature = "fuzzing"))]
pub use self::x86_64::probe_site::check_entry_site;
pub use self::x86_64::{
    ARGUMENT_REGISTERS, MAX_USER_ADDRESS, operand,
    patch_site::{JUMP_BYTES, Needs, PatchSite},
    probe_site::{ExitSite, entry_site, exit_sites, function_code, function_parts},
    trampoline::{
        BREAKPOINT, Check, Detour, Entry, PLACEMENT_STRIDE, Trampoline, TrampolineSpec,
        is_same_trampoline, jump_target,
    },
    unwind::{CfiUnwinder, Frame, SIGNAL_RETURN, caller_by_frame_pointer, interrupted_frame},
};
