//! Writing to the event ring.
//!
//! A wake-up costs the target an interrupt, so the loader polls and is woken only for what it must
//! act on at once, or when a ring fills.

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
pub fn filled(ring: &RingBuf) -> u64 {
    ring.query(BPF_RB_AVAIL_DATA.into())
}

#[inline(always)]
pub fn wake_if_filling(filled: u64, size: u64) -> u64 {
    if filled > size / 4 { WAKE } else { QUIET }
}

/// Whether there is room for an event of the frequent kinds. They leave the last eighth of the ring
/// to the others.
#[inline(always)]
pub fn has_room() -> bool {
    filled(&EVENTS) < config!(event_ring) / 8 * 7
}

#[inline(always)]
pub fn emit_block<T>(event: &T) -> bool {
    let wake = wake_if_filling(filled(&EVENTS), config!(event_ring));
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
/// The reader cannot pass a record that is reserved but not yet submitted. A thread preempted
/// between the two would hold up the ring until its next turn, which on a crowded machine is long
/// enough for the ring to fill.
#[inline(always)]
pub fn unpreempted<T>(work: impl FnOnce() -> T) -> T {
    #[inline(always)]
    fn call(stand_in: usize) {
        if config!(preempt_calls) != 0 {
            // SAFETY: this is how eBPF calls by number. The loader puts in a function of this type.
            unsafe { core::mem::transmute::<usize, extern "C" fn()>(stand_in)() }
        }
    }
    call(PREEMPT_DISABLE);
    let result = work();
    call(PREEMPT_ENABLE);
    result
}
