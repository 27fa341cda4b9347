//! Samples Python's small objects for a while after pymalloc has needed a new arena.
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
    python::Interpreter,
    sampler::{Mean, Random},
    shm::{python::OBJECT_MEAN_BYTES, record::kind},
};

use crate::{
    arch::{self, Registers},
    python, sys, threads,
};

/// A round of this many samples costs about 4 ms, and the next begins no sooner than this after it.
const SAMPLES: i64 = 1024;
const INTERVAL_NANOS: u64 = 400_000_000;
/// Larger objects come from `malloc`.
const MAX_SMALL_BYTES: u64 = 512;
/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`.
const DOMAINS: [u64; 2] = [1, 2];

/// A `PyMemAllocatorEx`: a context, and then `malloc`, `calloc`, `realloc` and `free`.
type Allocator = [u64; 5];

const OFF: u8 = 0;
const SWITCHING: u8 = 1;
const ON: u8 = 2;

/// Python's lock guards all but `state`. Where interpreters have a lock each, a race costs a sample.
struct Sampling {
    countdown: AtomicI64,
    original: [AtomicU64; 5],
    state: AtomicU8,
    samples_left: AtomicI64,
    next_round: AtomicU64,
    seed: AtomicU64,
    /// A tag for each sampled object that is alive.
    watched: [AtomicU16; 4096],
}

// SAFETY: it consists of integers, for which zero is valid.
static SAMPLING: Sampling = unsafe { core::mem::zeroed() };

/// Calls `PyMem_GetAllocator` or `PyMem_SetAllocator`.
fn exchange(function: u64, domain: u64, mut allocator: Allocator) -> Allocator {
    // SAFETY: both functions only copy the struct.
    unsafe {
        transmute::<u64, extern "C" fn(u64, &mut Allocator)>(function)(domain, &mut allocator)
    };
    allocator
}

/// Begins a round if one is due, and returns whether it has.
pub fn begin(interpreter: &Interpreter) -> bool {
    let now = sys::monotonic_nanos();
    if now < SAMPLING.next_round.load(Relaxed)
        || SAMPLING.state.compare_exchange(OFF, SWITCHING, Acquire, Relaxed).is_err()
    {
        return false;
    }
    let [first, second] = DOMAINS.map(|domain| exchange(interpreter.get_allocator, domain, [0; 5]));
    // Both have no context, so a thread that reads them meanwhile can use any mix of the two.
    let [context, functions @ ..] = first;
    let is_plain =
        first == second && context == 0 && functions.iter().all(|&it| interpreter.contains(it));
    if is_plain {
        SAMPLING.original.iter().zip(first).for_each(|(kept, word)| kept.store(word, Relaxed));
        SAMPLING.watched.iter().for_each(|tag| tag.store(0, Relaxed));
        SAMPLING.samples_left.store(SAMPLES, Relaxed);
        SAMPLING.seed.store(now, Relaxed);
        SAMPLING.next_round.store(now + INTERVAL_NANOS, Relaxed);
        for domain in DOMAINS {
            exchange(interpreter.set_allocator, domain, arch::object_allocator());
        }
    }
    SAMPLING.state.store(if is_plain { ON } else { OFF }, Release);
    is_plain
}

/// If `tracemalloc` has wrapped our functions meanwhile, they stay until it has put them back.
fn end(interpreter: &Interpreter) {
    if SAMPLING.state.compare_exchange(ON, SWITCHING, Acquire, Relaxed).is_err() {
        return;
    }
    let is_ours =
        |domain| exchange(interpreter.get_allocator, domain, [0; 5]) == arch::object_allocator();
    let can_end = DOMAINS.into_iter().all(is_ours);
    for domain in DOMAINS.into_iter().filter(|_| can_end) {
        let original = SAMPLING.original.each_ref().map(|word| word.load(Relaxed));
        exchange(interpreter.set_allocator, domain, original);
    }
    SAMPLING.state.store(if can_end { OFF } else { ON }, Release);
}

#[inline(always)]
fn forward<const FUNCTION: usize>(first: u64, second: u64) -> u64 {
    type Function = extern "C" fn(u64, u64, u64) -> u64;
    // SAFETY: the function gets the arguments that ours was called with.
    unsafe {
        transmute::<u64, Function>(SAMPLING.original[FUNCTION].load(Relaxed))(0, first, second)
    }
}

#[inline(always)]
fn tag_of(address: u64) -> (&'static AtomicU16, u16) {
    let index = (address >> 4 ^ address >> 16) as usize % SAMPLING.watched.len();
    (&SAMPLING.watched[index], (address >> 16) as u16 | 1 << 15)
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
        1 => first,
        2 => first.saturating_mul(second),
        _ => second,
    };
    if FUNCTION == 3 && is_watched(first) {
        record_free(first);
    }
    if size <= MAX_SMALL_BYTES {
        let left = SAMPLING.countdown.load(Relaxed) - (size as i64 + 8);
        SAMPLING.countdown.store(left, Relaxed);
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
    let gap = Random::new(SAMPLING.seed.fetch_add(1, Relaxed))
        .whole_gap(Mean::of_bytes(OBJECT_MEAN_BYTES));
    SAMPLING.countdown.store(gap as i64, Relaxed);
    let address = forward::<FUNCTION>(first, second);
    record_sample(address, Registers { ip, sp, fp });
    address
}

#[inline(never)]
fn record_sample(address: u64, caller: Registers) {
    let is_wanted = SAMPLING.samples_left.fetch_sub(1, Relaxed) > 0;
    let (slot, tag) = tag_of(address);
    match is_wanted.then(threads::current).flatten() {
        Some(thread) if address != 0 && slot.load(Relaxed) == 0 => {
            slot.store(tag, Relaxed);
            thread.record_with_stack(kind::OBJECT, 0, &[address], caller);
        }
        Some(_) => {}
        None => python::adopted().into_iter().for_each(end),
    }
}

pub extern "C" fn free(_context: u64, address: u64) -> u64 {
    if is_watched(address) {
        return free_watched(address);
    }
    forward::<4>(address, 0)
}

#[cold]
#[inline(never)]
extern "C" fn free_watched(address: u64) -> u64 {
    record_free(address);
    forward::<4>(address, 0)
}
