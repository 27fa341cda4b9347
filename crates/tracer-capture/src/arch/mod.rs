//! Everything in this crate that works with machine code and registers. Each architecture's folder
//! defines the names that are taken from `native` here.

mod exits;
mod frame;
mod hook;
#[cfg_attr(target_arch = "aarch64", path = "aarch64/mod.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
mod native;

/// The tests of aarch64's instructions need no such CPU.
#[cfg(all(test, not(target_arch = "aarch64")))]
#[expect(dead_code)]
mod aarch64 {
    mod instruction;
    mod operand;
    mod patch_site;
}

#[cfg(any(test, feature = "fuzzing"))]
pub use self::native::probe_site::check_entry_site;
pub use self::{
    exits::{EntrySite, ExitSite, exit_sites, function_code, function_parts},
    frame::{Frame, SavedAt},
    hook::{Check, Detour, Entry, Needs, Trampoline, TrampolineSpec, is_same_trampoline},
    native::{
        ARGUMENT_REGISTERS, EBPF_OBJECT, HAS_TLB_TRACEPOINT, operand,
        patch_site::{JUMP_BYTES, PatchSite, has_new_jump, is_unchanged},
        probe_site::entry_site,
        trampoline::{PLACEMENT_STRIDE, jump_target},
        unwind::SIGNAL_RETURN,
    },
};

/// The end of the address range that a process gets unless it asks for higher addresses.
pub const MAX_USER_ADDRESS: u64 = 1 << tracer_common::arch::ADDRESS_BITS;
