//! Writing to the event ring.
//!
//! A wake-up costs the traced process an interrupt. The loader therefore polls, and is woken only
//! for urgent events or when a ring is filling up.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    maps::RingBuf,
};
use tracer_common::{
    event::Header,
    state::{Counter, PREEMPT_DISABLE, PREEMPT_ENABLE},
};

use crate::{
    kernel::now,
    maps::{EVENTS, config, count},
};

pub const WAKE: u64 = BPF_RB_FORCE_WAKEUP as u64;
pub const QUIET: u64 = BPF_RB_NO_WAKEUP as u64;

#[inline(always)]
pub fn header(kind: u16, flags: u16, thread: u32) -> Header {
    Header { kind, flags, thread, time: now() }
}

#[inline(always)]
pub fn used_bytes(ring: &RingBuf) -> u64 {
    ring.query(BPF_RB_AVAIL_DATA.into())
}

#[inline(always)]
pub fn wake_if_filling(used_bytes: u64, size: u64) -> u64 {
    if used_bytes > size / 4 { WAKE } else { QUIET }
}

/// Whether there is room for a high-volume event, such as an allocation or a sample. The last
/// eighth of the ring is reserved for the rarer lifecycle events.
#[inline(always)]
pub fn has_room() -> bool {
    used_bytes(&EVENTS) < config!(event_ring) / 8 * 7
}

#[inline(always)]
pub fn emit_block<T>(event: &T) -> bool {
    let wake = wake_if_filling(used_bytes(&EVENTS), config!(event_ring));
    has_room() && EVENTS.output::<T>(event, wake).is_ok()
}

#[inline(always)]
pub fn emit_lifecycle<T>(event: &T, wake: u64) -> bool {
    let written = EVENTS.output::<T>(event, wake).is_ok();
    if !written {
        count(Counter::LostLifecycle);
    }
    written
}

/// Runs `work` with preemption off, where the kernel allows that (Linux 6.10).
///
/// The reader cannot get past a record that is reserved but not yet submitted. A thread that is
/// preempted between those two steps blocks the ring until it runs again, which on a busy machine
/// is long enough for the ring to fill.
#[inline(always)]
pub fn without_preemption<T>(work: impl FnOnce() -> T) -> T {
    #[inline(always)]
    fn call(placeholder: usize) {
        if config!(preempt_calls) != 0 {
            // SAFETY: eBPF calls a helper by casting its number to a function. The loader replaces
            // the placeholder with a kernel function of this type.
            unsafe { core::mem::transmute::<usize, extern "C" fn()>(placeholder)() }
        }
    }
    call(PREEMPT_DISABLE);
    let result = work();
    call(PREEMPT_ENABLE);
    result
}
