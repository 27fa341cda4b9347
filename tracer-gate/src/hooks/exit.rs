//! The hooks on `exit` and `_exit`, which tell the tracer where the program's roots are and let it
//! inspect the heap.

use core::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Relaxed},
};

use tracer_common::shm::{park, record};

use crate::{
    arch::{self, ExitCall},
    process::{self, OWN},
    sys, threads, wait,
};

/// Stands for the status of a call of `exit`, which only begins to end the process.
pub const BEGINNING: u64 = u64::MAX;

pub extern "C" fn handle(call: &ExitCall) {
    let (Some(thread), Some(header)) = (threads::current(), process::header()) else { return };
    let mut roots = call.roots();
    if call.status == BEGINNING {
        thread.is_ending_process.set(true);
        return thread.roots_at_exit.set(roots);
    }
    // Those frames lie where `main` had its own, and their unused slots hold its stale pointers.
    let earlier = thread.roots_at_exit.replace([0; _]);
    if earlier[0].wrapping_sub(roots[0]) <= arch::MAX_EXIT_FRAME_BYTES {
        roots = earlier;
    }
    OWN.request_lock.hold(|| {
        let (answered, waits) =
            (header.answered.load(Acquire), header.wait_at_exit.load(Relaxed) != 0);
        let can_park = waits && arch::set_signal_handler(park::SIGNAL, park_thread);
        let flags = u8::from(waits) | if can_park { record::flag::CAN_PARK } else { 0 };
        let words: [u64; 1 + size_of::<arch::Roots>() / 8] = core::array::from_fn(|index| {
            roots.get(index.wrapping_sub(1)).map_or(call.status, |&it| it)
        });
        if thread.record(record::kind::EXITING, flags, words) && waits {
            wait::wake_tracer();
            wait::for_change(&header.answered, answered);
        }
    });
}

/// Keeps a thread from running until its process ends, which is now certain.
extern "C" fn park_thread() -> ! {
    let word = AtomicU32::new(park::FUTEX_VALUE);
    loop {
        sys::futex_wait(&word, park::FUTEX_VALUE, 999_999_999);
    }
}
