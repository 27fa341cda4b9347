//! Waiting for the tracer, which must never hold the program up for long.

use core::sync::atomic::{
    AtomicU32,
    Ordering::{Acquire, Relaxed, SeqCst},
};

use tracer_common::shm::{socket::option, stop};

use super::{
    process::{self, INHERITED, OWN},
    sys,
};

/// The longest single sleep.
pub const SLICE_NANOS: u64 = 10_000_000;
/// A tracer whose heartbeat stands still for this long is taken to be dead or stopped.
pub const MAX_SILENCE_NANOS: u64 = 1_000_000_000;
/// A tracer that runs may need seconds for a large program's symbols, but not this long.
const MAX_WAIT_NANOS: u64 = 60_000_000_000;
/// How long an impatient thread waits. The tracer polls every 20 ms, and may have to wait for a CPU.
const BRIEF_WAIT_NANOS: u64 = 100_000_000;
/// How long an impatient gate goes on losing records to a tracer that shows no sign of life.
const MAX_ABSENCE_NANOS: u64 = 5_000_000_000;

/// Calls `sleep` until it returns true, and returns whether it did. `sleep` must block for no more
/// than [`SLICE_NANOS`]. If the tracer does not respond, the gate is stopped.
pub fn for_tracer(mut sleep: impl FnMut() -> bool) -> bool {
    let doorbell = process::doorbell();
    let (mut heartbeat, mut last) = (doorbell.heartbeat.load(Relaxed), sys::monotonic_nanos());
    let (mut silence, mut total) = (0, 0);
    while INHERITED.is_on.load(Relaxed) {
        let is_dismissed = process::header().is_some_and(|it| it.stopped.load(Relaxed) != 0);
        if is_dismissed || doorbell.is_closed.load(Relaxed) != 0 {
            process::stop(stop::BY_TRACER);
        } else if doorbell.given_up_at.load(Relaxed) == heartbeat.wrapping_add(1)
            || total > MAX_WAIT_NANOS
        {
            process::stop(stop::TRACER_UNRESPONSIVE);
        } else if sleep() {
            return true;
        }
        // Ctrl-Z stops the tracer together with us, and that time must not count against it.
        let now = sys::monotonic_nanos();
        let slept = now.wrapping_sub(core::mem::replace(&mut last, now)).min(2 * SLICE_NANOS);
        let before = core::mem::replace(&mut heartbeat, doorbell.heartbeat.load(Relaxed));
        (silence, total) = (if before == heartbeat { silence + slept } else { 0 }, total + slept);
        if silence > MAX_SILENCE_NANOS {
            doorbell.given_up_at.store(heartbeat.wrapping_add(1), Relaxed);
        }
    }
    false
}

/// Waits until the tracer has changed `word` from `value`, and returns whether it has.
pub fn for_change(word: &AtomicU32, value: u32) -> bool {
    if process::has_option(option::IMPATIENT) {
        return briefly(word, value);
    }
    for_tracer(|| {
        if word.load(Acquire) == value {
            sys::futex_wait(word, value, SLICE_NANOS);
        }
        word.load(Acquire) != value
    })
}

/// After one wait in vain, no thread waits again until the tracer has shown that it runs.
fn briefly(word: &AtomicU32, value: u32) -> bool {
    let (doorbell, start) = (process::doorbell(), sys::monotonic_nanos());
    let next_heartbeat = || doorbell.heartbeat.load(Relaxed).wrapping_add(1);
    if doorbell.is_closed.load(Relaxed) != 0 {
        process::stop(stop::BY_TRACER);
        return false;
    }
    if doorbell.given_up_at.load(Relaxed) == next_heartbeat() {
        if start.saturating_sub(OWN.given_up_at.load(Relaxed)) > MAX_ABSENCE_NANOS {
            process::stop(stop::TRACER_UNRESPONSIVE);
        }
        return false;
    }
    while word.load(Acquire) == value {
        if sys::monotonic_nanos().wrapping_sub(start) > BRIEF_WAIT_NANOS {
            OWN.given_up_at.store(start, Relaxed);
            doorbell.given_up_at.store(next_heartbeat(), SeqCst);
            return false;
        }
        sys::futex_wait(word, value, SLICE_NANOS);
    }
    true
}

/// Has the tracer read the rings now.
pub fn wake_tracer() {
    let sleeping = &process::doorbell().sleeping;
    if sleeping.swap(0, SeqCst) != 0 {
        sys::futex_wake(sleeping);
    }
}
