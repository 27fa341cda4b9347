//! The allocator calls that a cell has not let through.
//!
//! As under probes, a free is reported before it happens and an allocation after.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::{
    gate::{Entry, report},
    site::{Cookie, Op},
};

use crate::{
    MEMORY, filter,
    threads::Thread,
    x86_64::{self as arch, Call},
};

/// Returns where the call goes on, or zero if it is done.
pub extern "C" fn serve(call: &mut Call) -> u64 {
    let &Entry { cookie, original, twin, swapped } = call.entry;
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
    let function = if twin != 0 { twin } else { original };
    // SAFETY: the tracer has put in an address that takes the arguments of this call.
    call.result = countdown.inside(sp, || unsafe { call.repeat(function, swapped != 0) });
    // SAFETY: this is asked only where the allocator has just stored through the pointer.
    let stored = || unsafe { (pointer as *const u64).read() };
    let address = cookie.block(call.result, pointer, size, stored);

    let mut what = 0;
    if released {
        let lives = !cookie.has_freed(address, size) && watch(pointer, &mut what);
        what |= if lives { report::KEPT } else { report::FREED };
    }
    if address != 0 && every_call() {
        what |= report::UNDECIDED;
    } else if address != 0 && sample.is_some() && watch(address, &mut what) {
        what |= report::SAMPLED;
        countdown.rest();
    }
    if what != 0 || (address != 0 && is_first_of(cookie)) {
        let what = what | cookie.allocator() << report::ALLOCATOR_SHIFT;
        arch::report(what, address, size, sample.map_or(0, |mean| mean.0), sp, call.fp);
    }
    // Now the new-handler has to run, and the exception to be thrown.
    if twin != 0 && call.result == 0 { original } else { 0 }
}

fn every_call() -> bool {
    MEMORY.control.every_call.load(Relaxed) != 0
}

/// One call of each allocator is reported, so that a quiet program is told from an idle one.
fn is_first_of(cookie: Cookie) -> bool {
    let (reported, bit) = (&MEMORY.control.reported, 1 << cookie.allocator());
    reported.load(Relaxed) & bit == 0 && reported.fetch_or(bit, Relaxed) & bit == 0
}

fn watch(address: u64, what: &mut u64) -> bool {
    let watched = every_call() || filter::insert(&MEMORY, address);
    *what |= if watched { 0 } else { report::UNTRACKED };
    watched
}

/// Reports the end of a block if it was sampled, and returns whether it was.
#[inline(always)]
fn release(thread: Thread, call: &Call, address: u64, what: u64) -> bool {
    let sampled = address != 0 && (every_call() || filter::remove(&MEMORY, address));
    if sampled {
        let moved = if !every_call() && thread.has_moved_on() { report::MOVED_ON } else { 0 };
        arch::report(what | moved, address, 0, 0, call.sp(), call.fp);
    }
    sampled
}
