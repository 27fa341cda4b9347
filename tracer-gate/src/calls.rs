//! The slow path: handles the allocator calls that did not pass their trampoline's inline check.
//!
//! As in the probe engine, a free is reported before it happens and an allocation after. So an
//! address is never seen reused before it is seen freed.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::{
    gate::{FunctionInfo, report},
    site::{Cookie, Op},
};

use crate::{
    MEMORY,
    arch::{self, Call},
    filter,
    threads::Thread,
};

/// Handles one call. Returns the address at which the call continues, or zero if the call is
/// complete and `call.result` holds its result.
pub extern "C" fn handle_call(call: &mut Call) -> u64 {
    let &FunctionInfo { cookie, original, nothrow, swapped } = call.function;
    let cookie = Cookie(cookie);
    let (thread, sp) = (Thread { memory: &MEMORY, pointer: arch::thread_pointer() }, call.sp());
    let pointer = call.argument(cookie.pointer());
    if cookie.is(Op::Free) {
        release(thread, call, pointer, report::FREE);
        return original;
    }
    let Some(countdown) = thread.countdown(sp, arch::is_probed) else { return original };
    let count = if cookie.counted() { call.argument(cookie.count()) } else { 1 };
    let size = call.argument(cookie.size()).saturating_mul(count);
    let released = cookie.replaces() && release(thread, call, pointer, report::RELEASE);
    let sample = if every_call() { None } else { countdown.sample(size) };
    let function = if nothrow != 0 { nothrow } else { original };
    // SAFETY: the tracer wrote the address of a function that takes this call's arguments.
    call.result = countdown.run_marked(sp, || unsafe { call.forward(function, swapped != 0) });
    // SAFETY: this closure runs only after the allocator has stored a result through the pointer.
    let stored = || unsafe { (pointer as *const u64).read() };
    let address = cookie.block(call.result, pointer, size, stored);

    let mut flags = 0;
    if released {
        let lives = !cookie.has_freed(address, size) && track(pointer, &mut flags);
        flags |= if lives { report::KEPT } else { report::FREED };
    }
    if address != 0 && every_call() {
        flags |= report::UNDECIDED;
    } else if address != 0 && sample.is_some() && track(address, &mut flags) {
        flags |= report::SAMPLED;
        countdown.note_sampled();
    }
    if flags != 0 || (address != 0 && is_first_call(cookie)) {
        let flags = flags | cookie.allocator() << report::ALLOCATOR_SHIFT;
        arch::report(flags, address, size, sample.map_or(0, |mean| mean.0), sp, call.fp);
    }
    // If the non-throwing variant failed, the original has to run the new-handler and throw.
    if nothrow != 0 && call.result == 0 { original } else { 0 }
}

fn every_call() -> bool {
    MEMORY.control.every_call.load(Relaxed) != 0
}

/// Whether this is the allocator's first call. The first call is always reported, so that the
/// tracer can tell a program that allocates little from one that does not allocate.
fn is_first_call(cookie: Cookie) -> bool {
    let (reported, bit) = (&MEMORY.control.reported, 1 << cookie.allocator());
    reported.load(Relaxed) & bit == 0 && reported.fetch_or(bit, Relaxed) & bit == 0
}

/// Adds a block to the set whose frees are reported. If the set is full, returns false and sets
/// `UNTRACKED` in `flags`.
fn track(address: u64, flags: &mut u64) -> bool {
    let tracked = every_call() || filter::insert(&MEMORY, address);
    *flags |= if tracked { 0 } else { report::UNTRACKED };
    tracked
}

/// Reports that a block is being freed or reallocated, if the block was sampled. Returns whether it
/// was.
#[inline(always)]
fn release(thread: Thread, call: &Call, address: u64, flags: u64) -> bool {
    let sampled = address != 0 && (every_call() || filter::remove(&MEMORY, address));
    if sampled {
        let moved = if !every_call() && thread.has_allocated_since_sample() {
            report::ALLOCATED_SINCE_SAMPLE
        } else {
            0
        };
        arch::report(flags | moved, address, 0, 0, call.sp(), call.fp);
    }
    sampled
}
