//! Finds the calling thread's state, and makes it when the thread is first seen.
//!
//! Thread-local storage would change the sizes that libc allocates for each thread, and a gate that
//! was mapped without a loader has none. So the state is found by a hash of the thread pointer.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use tracer_common::{
    arch::PAGE_SIZE,
    sampler::Random,
    shm::{
        record::{SPARE_FRAMES, kind},
        stop,
    },
};

use super::{
    connect,
    process::{self, INHERITED, OWN, THREAD_BUCKETS},
    sys,
    thread::{Mark, Thread},
    walk::Walker,
};
use crate::arch;

const EXITED: u64 = 1;

#[inline(always)]
fn chain_of(pointer: u64) -> &'static AtomicU64 {
    let hash = (pointer >> 12).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    &OWN.threads[((hash * THREAD_BUCKETS as u64) >> 32) as usize]
}

#[inline(always)]
fn follow(link: &AtomicU64) -> Option<&'static Thread> {
    // SAFETY: a link is zero or points to a thread's state, which is never unmapped.
    unsafe { (link.load(Acquire) as *const Thread).as_ref() }
}

/// This needs no lock, but without it a state that moves to another chain can make it miss.
#[inline(always)]
fn find(pointer: u64, ignored_bits: u64) -> Option<&'static Thread> {
    let mut thread = follow(chain_of(pointer))?;
    while thread.key.load(Relaxed) & !ignored_bits != pointer {
        thread = follow(&thread.next_in_chain)?;
    }
    Some(thread)
}

/// The calling thread, or `None` if the gate has stopped.
#[inline(always)]
pub fn current() -> Option<&'static Thread> {
    find(arch::thread_pointer(), 0).or_else(confirmed)
}

/// The running thread with this thread pointer, which is also its `pthread_t`.
pub fn with_pointer(pointer: u64) -> Option<&'static Thread> {
    OWN.lock.hold(|| find(pointer, 0))
}

/// As [`current`], but asks the kernel whether the state is that of an earlier thread.
#[cold]
pub fn confirmed() -> Option<&'static Thread> {
    if !INHERITED.is_on.load(Acquire) {
        return None;
    }
    let (pointer, tid) = (arch::thread_pointer(), sys::gettid());
    if let Some(thread) = find(pointer, EXITED).filter(|thread| thread.tid.load(Relaxed) == tid) {
        return Some(thread);
    }
    sys::without_signals(|| {
        let (thread, is_new) = OWN.lock.hold(|| register(pointer, tid))?;
        if is_new {
            let ([first, second], is_main) = (sys::thread_name(), tid == OWN.pid.load(Relaxed));
            thread.record(kind::THREAD_START, is_main.into(), [tid.into(), first, second]);
            // Another thread may have renamed this one just before it could be announced.
            if sys::thread_name() != [first, second] {
                record_own_name(thread);
            }
        }
        Some(thread)
    })
}

/// For a thread that is starting. One that has exited may have had both its pointer and its id.
pub fn announce_start() {
    let pointer = arch::thread_pointer();
    if let Some(earlier) = find(pointer, EXITED).filter(|it| it.key.load(Relaxed) & EXITED != 0) {
        let _ = earlier.tid.compare_exchange(sys::gettid(), 0, Relaxed, Relaxed);
    }
    confirmed();
}

pub fn record_own_name(thread: &Thread) {
    let [first, second] = sys::thread_name();
    thread.record(kind::THREAD_NAME, 0, [thread.tid.load(Relaxed).into(), first, second]);
}

/// Returns the state of the calling thread, and whether the thread is new.
fn register(pointer: u64, tid: u32) -> Option<(&'static Thread, bool)> {
    if process::header().is_none() {
        connect::as_forked_child()?;
    }
    if !INHERITED.is_on.load(Acquire) {
        return None;
    }
    let thread = match find(pointer, EXITED) {
        Some(same) if same.tid.load(Relaxed) == tid => return Some((same, false)),
        Some(earlier) => {
            if earlier.key.load(Relaxed) & EXITED == 0 {
                OWN.live_threads.fetch_sub(1, Relaxed);
            }
            earlier
        }
        None => {
            let thread = take_dead().or_else(create)?;
            thread.key.store(0, Relaxed);
            thread.next_in_chain.store(chain_of(pointer).load(Relaxed), Release);
            chain_of(pointer).store(&raw const *thread as u64, Release);
            thread
        }
    };
    reset(thread, pointer, tid);
    thread.key.store(pointer, Release);
    OWN.live_threads.fetch_add(1, Relaxed);
    Some((thread, true))
}

fn reset(thread: &Thread, pointer: u64, tid: u32) {
    let _ = INHERITED.main_thread_pointer.compare_exchange(0, pointer, Relaxed, Relaxed);
    // glibc and musl put any other thread's control block just above its stack.
    let is_main = pointer == INHERITED.main_thread_pointer.load(Relaxed);
    thread.walker.memory.reset(if is_main {
        INHERITED.main_stack_top.load(Relaxed)
    } else {
        pointer
    });
    thread.walker.forget();
    thread.tid.store(tid, Relaxed);
    thread.calls.set(0);
    thread.allocators.set(0);
    thread.writing_at.set(0);
    thread.is_ending_process.set(false);
    thread.pool_calls.iter().chain([&thread.allocator_call]).for_each(|call| call.set(Mark::NONE));
    let number = OWN.threads_seen.fetch_add(1, Relaxed);
    OWN.is_threaded.store(number > 0, Relaxed);
    thread.random.set(Random::new(OWN.seed.load(Relaxed) ^ number << 32));
    thread.draw_gap();
}

fn max_frames() -> usize {
    process::setup().depth as usize + SPARE_FRAMES
}

/// The size of the mapping that holds a thread's state.
pub fn state_bytes() -> u64 {
    ((size_of::<Thread>() + Walker::bytes_for(max_frames())) as u64).next_multiple_of(PAGE_SIZE)
}

fn create() -> Option<&'static Thread> {
    // A walk uses the frames at both ends.
    let Some(address) = process::map_private(state_bytes(), 2 * PAGE_SIZE) else {
        process::stop(stop::NO_MEMORY);
        return None;
    };
    sys::advise(address, state_bytes(), sys::MADV_DONTFORK);
    // SAFETY: the mapping is large enough, zeroed, and never removed.
    let thread = unsafe { &*(address as *const Thread) };
    thread.walker.set_buffer((address as usize + size_of::<Thread>()) as *mut _, max_frames());
    thread.ring.open_first().map(|()| thread)
}

/// Takes the state, with its ring, of the thread that announced its exit first, if that is gone.
fn take_dead() -> Option<&'static Thread> {
    let [oldest, _] = &OWN.exited;
    while let Some(thread) = follow(oldest) {
        oldest.store(thread.next_exited.load(Relaxed), Relaxed);
        thread.is_in_exited_list.store(0, Relaxed);
        let key = thread.key.load(Relaxed);
        if key & EXITED == 0 {
            continue;
        }
        if !sys::is_thread_gone(OWN.pid.load(Relaxed), thread.tid.load(Relaxed)) {
            append_exited(thread);
            return None;
        }
        let mut link = chain_of(key & !EXITED);
        while let Some(other) = follow(link).filter(|&other| !core::ptr::eq(other, thread)) {
            link = &other.next_in_chain;
        }
        link.store(thread.next_in_chain.load(Relaxed), Release);
        return Some(thread);
    }
    None
}

fn append_exited(thread: &Thread) {
    if thread.is_in_exited_list.swap(1, Relaxed) == 0 {
        let ([oldest, newest], address) = (&OWN.exited, &raw const *thread as u64);
        thread.next_exited.store(0, Relaxed);
        let last = follow(oldest).and(follow(newest));
        last.map_or(oldest, |last| &last.next_exited).store(address, Relaxed);
        newest.store(address, Relaxed);
    }
}

/// Records that the calling thread is ending, unless the process ends with it.
pub fn announce_exit(thread: &Thread) {
    if thread.is_ending_process.get() || thread.key.fetch_or(EXITED, Relaxed) & EXITED != 0 {
        return;
    }
    if OWN.live_threads.fetch_sub(1, Relaxed) > 1 {
        thread.record(kind::THREAD_EXIT, 0, []);
    }
    OWN.lock.hold(|| append_exited(thread));
}
