//! Samples Python's small objects after pymalloc has needed a new arena, and watches for their frees.
//!
//! The call that needs the arena is often that of a temporary object, so its stack does not tell who
//! fills the arenas. The samples that stay alive do. To see them, the gate wraps Python's allocator
//! through `PyMem_SetAllocator`, and puts the original back by itself, whether or not a tracer is left.

use core::{
    mem::transmute,
    sync::atomic::{
        AtomicI64, AtomicU8, AtomicU16, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use tracer_common::{
    sampler::{Mean, Random},
    shm::{
        python::{WATCH_PARTS, WATCH_SLOTS, watch_slot},
        record::kind,
    },
};

use crate::{
    arch::{self, Registers},
    process::{self, INHERITED, OWN},
    python, sys,
    thread::Thread,
    threads,
};

/// A round of this many samples costs about 4 ms.
const SAMPLES: i64 = 1024;
const MEAN: Mean = Mean::of_bytes(32 << 10);
const MILLISECOND: u64 = 1_000_000;
/// The time between rounds, and for how long frees are watched after an arena. A process that only goes
/// up and down below its peak is mostly left alone.
const WHILE_GROWING: [u64; 2] = [400 * MILLISECOND, 30_000 * MILLISECOND];
const BELOW_PEAK: [u64; 2] = [10_000 * MILLISECOND, 1000 * MILLISECOND];
const FREES_BETWEEN_CHECKS: i64 = 1 << 16;
/// Larger objects come from `malloc`.
const MAX_SMALL_BYTES: u64 = 512;
/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
const DOMAINS: [u64; 2] = [1, 2];

/// A `PyMemAllocatorEx`: a context, and then `malloc`, `calloc`, `realloc` and `free`.
type Allocator = [u64; 5];
pub const MALLOC: usize = 1;
pub const CALLOC: usize = 2;
pub const REALLOC: usize = 3;
const FREE: usize = 4;

const OFF: u8 = 0;
const SWITCHING: u8 = 1;
/// Only `realloc` and `free` are wrapped.
const WATCHING: u8 = 2;
const SAMPLING: u8 = 3;

/// Python's lock guards all but `state`. Where interpreters have a lock each, a race costs a sample.
struct Objects {
    countdown: AtomicI64,
    frees_until_check: AtomicI64,
    original: [AtomicU64; 5],
    state: AtomicU8,
    samples_left: AtomicI64,
    rounds: AtomicU64,
    last_round: AtomicU64,
    watch_until: AtomicU64,
    /// The [`Own::generation`](process::Own::generation) and the pid whose tracer knows the samples.
    trace: AtomicU64,
    seed: AtomicU64,
    /// A tag for each sampled object that is alive.
    watched: [AtomicU16; WATCH_SLOTS],
}

// SAFETY: it consists of integers, for which zero is valid.
static OBJECTS: Objects = unsafe { core::mem::zeroed() };

/// Calls `PyMem_GetAllocator` or `PyMem_SetAllocator`.
fn exchange(function: u64, domain: u64, mut allocator: Allocator) -> Allocator {
    // SAFETY: both functions only copy the struct.
    unsafe {
        transmute::<u64, extern "C" fn(u64, &mut Allocator)>(function)(domain, &mut allocator)
    };
    allocator
}

fn allocator_in(state: u8) -> Allocator {
    let (original, ours) =
        (OBJECTS.original.each_ref().map(|word| word.load(Relaxed)), arch::object_allocator());
    match state {
        OFF => original,
        WATCHING => [0, original[MALLOC], original[CALLOC], ours[REALLOC], ours[FREE]],
        _ => ours,
    }
}

/// Returns the state before. It fails while something else wraps the allocator, as `tracemalloc` does.
#[cold]
fn switch_to(state: u8) -> Option<u8> {
    let interpreter = python::adopted()?;
    let before = Some(OBJECTS.state.swap(SWITCHING, Acquire)).filter(|&it| it != SWITCHING)?;
    let [first, second] = DOMAINS.map(|domain| exchange(interpreter.get_allocator, domain, [0; 5]));
    // No allocator here has a context, so a thread that reads one meanwhile can use any mix of them.
    let [context, functions @ ..] = first;
    if before == OFF && context == 0 && functions.iter().all(|&it| interpreter.contains(it)) {
        OBJECTS.original.iter().zip(first).for_each(|(kept, word)| kept.store(word, Relaxed));
    }
    let is_known = first == second && first == allocator_in(before);
    for domain in DOMAINS.into_iter().filter(|_| is_known) {
        exchange(interpreter.set_allocator, domain, allocator_in(state));
    }
    OBJECTS.state.store(if is_known { state } else { before }, Release);
    is_known.then_some(before)
}

/// Begins a round of samples if one is due.
pub fn after_arena(thread: &Thread, is_growing: bool) -> Option<()> {
    let ([interval, watch], now) =
        (if is_growing { WHILE_GROWING } else { BELOW_PEAK }, sys::monotonic_nanos());
    OBJECTS.watch_until.fetch_max(now + watch, Relaxed);
    let is_due = now.saturating_sub(OBJECTS.last_round.load(Relaxed)) >= interval;
    (is_due && OBJECTS.state.load(Relaxed) != SAMPLING).then_some(())?;
    let before = switch_to(SAMPLING)?;
    OBJECTS.samples_left.store(SAMPLES, Relaxed);
    OBJECTS.last_round.store(now, Relaxed);
    OBJECTS.seed.store(now, Relaxed);
    let trace = OWN.generation.load(Relaxed) << 32 | u64::from(OWN.pid.load(Relaxed));
    let is_same_trace = OBJECTS.trace.swap(trace, Relaxed) == trace;
    let len =
        if before == WATCHING && is_same_trace { WATCH_SLOTS / WATCH_PARTS } else { WATCH_SLOTS };
    let start = (OBJECTS.rounds.fetch_add(1, Relaxed) as usize).wrapping_mul(len) % WATCH_SLOTS;
    OBJECTS.watched.iter().skip(start).take(len).for_each(|tag| tag.store(0, Relaxed));
    thread.record(kind::OBJECTS_FORGOTTEN, 0, [start as u64, (start + len) as u64]);
    Some(())
}

/// Puts the original allocator back once the time is up, or the trace has ended.
#[cold]
fn check_time() {
    OBJECTS.frees_until_check.store(FREES_BETWEEN_CHECKS, Relaxed);
    // A gate that is off may be under a seccomp filter that forbids its system calls.
    let is_over = !INHERITED.is_on.load(Relaxed)
        || process::header().is_some_and(|header| header.stopped.load(Relaxed) != 0)
        || sys::monotonic_nanos() > OBJECTS.watch_until.load(Relaxed);
    if is_over {
        switch_to(OFF);
    }
}

#[inline(always)]
fn forward<const FUNCTION: usize>(first: u64, second: u64) -> u64 {
    type Function = extern "C" fn(u64, u64, u64) -> u64;
    // SAFETY: the function gets the arguments that ours was called with.
    unsafe {
        transmute::<u64, Function>(OBJECTS.original[FUNCTION].load(Relaxed))(0, first, second)
    }
}

#[inline(always)]
fn tag_of(address: u64) -> (&'static AtomicU16, u16) {
    (&OBJECTS.watched[watch_slot(address)], (address >> 16) as u16 | 1 << 15)
}

#[inline(always)]
fn is_watched(address: u64) -> bool {
    let (slot, tag) = tag_of(address);
    slot.load(Relaxed) == tag
}

#[cold]
fn record_free(address: u64) {
    tag_of(address).0.store(0, Relaxed);
    if let Some(thread) = threads::current() {
        thread.record(kind::OBJECT_FREE, 0, [address]);
    }
}

/// Stands for the allocator's `malloc`, `calloc` or `realloc`. The last three arguments are the caller's
/// registers.
pub extern "C" fn allocate<const FUNCTION: usize>(
    _context: u64,
    first: u64,
    second: u64,
    ip: u64,
    sp: u64,
    fp: u64,
) -> u64 {
    let size = match FUNCTION {
        MALLOC => first,
        CALLOC => first.saturating_mul(second),
        _ => second,
    };
    if FUNCTION == REALLOC && is_watched(first) {
        record_free(first);
    }
    if size <= MAX_SMALL_BYTES {
        let left = OBJECTS.countdown.load(Relaxed) - (size as i64 + 8);
        OBJECTS.countdown.store(left, Relaxed);
        if left < 0 {
            return sample::<FUNCTION>(first, second, ip, sp, fp);
        }
    }
    forward::<FUNCTION>(first, second)
}

#[cold]
#[inline(never)]
extern "C" fn sample<const FUNCTION: usize>(
    first: u64,
    second: u64,
    ip: u64,
    sp: u64,
    fp: u64,
) -> u64 {
    let gap = Random::new(OBJECTS.seed.fetch_add(1, Relaxed)).whole_gap(MEAN);
    OBJECTS.countdown.store(gap as i64, Relaxed);
    let address = forward::<FUNCTION>(first, second);
    record_sample(address, Registers::of_call(ip, sp, fp));
    address
}

#[inline(never)]
fn record_sample(address: u64, caller: Registers) {
    let is_wanted = OBJECTS.samples_left.fetch_sub(1, Relaxed) > 0;
    let (slot, tag) = tag_of(address);
    match is_wanted.then(threads::current).flatten() {
        Some(thread) if address != 0 && slot.load(Relaxed) == 0 => {
            slot.store(tag, Relaxed);
            thread.record_with_stack(kind::OBJECT, 0, &[address], caller);
        }
        Some(_) => {}
        None if OBJECTS.state.load(Relaxed) == SAMPLING => _ = switch_to(WATCHING),
        None => {}
    }
}

pub extern "C" fn free(_context: u64, address: u64) -> u64 {
    let left = OBJECTS.frees_until_check.load(Relaxed) - 1;
    OBJECTS.frees_until_check.store(left, Relaxed);
    if is_watched(address) | (left < 0) {
        return free_slowly(address);
    }
    forward::<FREE>(address, 0)
}

#[cold]
#[inline(never)]
extern "C" fn free_slowly(address: u64) -> u64 {
    if is_watched(address) {
        record_free(address);
    } else {
        check_time();
    }
    forward::<FREE>(address, 0)
}
