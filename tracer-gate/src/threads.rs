//! Finds the calling thread's state, and makes it when the thread is first seen.
//!
//! Thread-local storage would change the sizes that libc allocates for each thread, and a gate that
//! was mapped without a loader has none. So the state is found by a hash of the thread pointer.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use tracer_common::{
    arch::{MAX_THREAD_BLOCK_DISTANCE, is_thread_of},
    shm::{Header, record::kind, socket::option, stop},
};

use super::{
    connect,
    process::{self, INHERITED, OWN, THREAD_BUCKETS, follow},
    sys,
    thread::{Mark, Thread},
    walk::Walker,
};
use crate::arch;

/// A stack pointer within this distance of the top of the main stack is on that stack. The kernel maps
/// nothing else there.
const MAIN_STACK_BYTES: u64 = 128 << 20;

#[inline(always)]
fn chain_of(pointer: u64) -> &'static AtomicU64 {
    let hash = (pointer >> 12).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
    &OWN.threads[((hash * THREAD_BUCKETS as u64) >> 32) as usize]
}

#[inline(always)]
fn search(pointer: u64, is_wanted: impl Fn(&Thread) -> bool) -> Option<&'static Thread> {
    let mut thread = follow(chain_of(pointer))?;
    while !is_wanted(thread) {
        thread = follow(&thread.next_in_chain)?;
    }
    Some(thread)
}

/// This needs no lock, but without it a state that moves to another chain can make it miss.
#[inline(always)]
fn running(pointer: u64) -> Option<&'static Thread> {
    search(pointer, |thread| thread.key.load(Relaxed) == pointer)
}

/// The state of the last thread that had this thread pointer.
fn latest(pointer: u64) -> Option<&'static Thread> {
    search(pointer, |thread| thread.pointer.load(Relaxed) == pointer)
}

/// The calling thread, or `None` if the gate has stopped.
#[inline(always)]
pub fn current() -> Option<&'static Thread> {
    running(arch::thread_pointer()).or_else(confirmed)
}

/// The running thread with this `pthread_t`. Its thread pointer is in the same 4 KiB or in the next.
pub fn with_pthread(pthread: u64) -> Option<&'static Thread> {
    let is_wanted = |thread: &Thread| is_thread_of(pthread, thread.key.load(Relaxed));
    let last = pthread.wrapping_add(MAX_THREAD_BLOCK_DISTANCE);
    OWN.lock.hold(|| search(pthread, is_wanted).or_else(|| search(last, is_wanted)))
}

fn is_caller(thread: &Thread, tid: u32) -> bool {
    thread.tid.load(Relaxed) == tid && thread.ring.is_current()
}

/// As [`current`], but asks the kernel whether the state is that of an earlier thread.
#[cold]
pub fn confirmed() -> Option<&'static Thread> {
    if !INHERITED.is_on.load(Acquire) {
        return None;
    }
    let (pointer, tid) = (arch::thread_pointer(), sys::gettid());
    if let Some(thread) = latest(pointer).filter(|thread| is_caller(thread, tid)) {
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
    if let Some(earlier) = latest(arch::thread_pointer()).filter(|it| it.has_exited.load(Relaxed)) {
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
    let thread = match latest(pointer) {
        Some(same) if is_caller(same, tid) => return Some((same, false)),
        // A signal handler has interrupted a record of an earlier trace, which still needs its ring.
        Some(same) if same.tid.load(Relaxed) == tid && same.is_writing() => return None,
        Some(earlier) => {
            if earlier.key.load(Relaxed) != 0 {
                OWN.live_threads.fetch_sub(1, Relaxed);
            }
            earlier
        }
        None => {
            let thread = take_dead().or_else(create)?;
            thread.pointer.store(pointer, Relaxed);
            thread.next_in_chain.store(chain_of(pointer).load(Relaxed), Release);
            chain_of(pointer).store(&raw const *thread as u64, Release);
            thread
        }
    };
    thread.ring.renew()?;
    reset(thread, pointer, tid);
    thread.key.store(pointer, Release);
    OWN.live_threads.fetch_add(1, Relaxed);
    Some((thread, true))
}

/// For a gate that is started again: counts the states from earlier traces, and frees for reuse those
/// whose threads have exited since. The caller must hold the process's lock.
pub fn adopt_earlier(header: &Header) {
    for thread in process::all_threads() {
        thread.key.store(0, Relaxed);
        header.private_mapped.fetch_add(state_bytes(), Relaxed);
        header.private_resident.fetch_add(resident_bytes(), Relaxed);
        if sys::is_thread_gone(OWN.pid.load(Relaxed), thread.tid.load(Relaxed)) {
            thread.has_exited.store(true, Relaxed);
            append_exited(thread);
        }
    }
    // This stands for the threads that have not come to the gate.
    OWN.live_threads.store(1, Relaxed);
}

fn stack_top(pointer: u64, tid: u32) -> u64 {
    let main_top = INHERITED.main_stack_top.load(Relaxed);
    // The main thread of a child has the stack of the thread that forked it.
    let is_main = if process::has_option(option::ATTACHED) {
        tid == OWN.pid.load(Relaxed)
            && main_top.wrapping_sub(arch::stack_pointer()) < MAIN_STACK_BYTES
    } else {
        let _ = INHERITED.main_thread_pointer.compare_exchange(0, pointer, Relaxed, Relaxed);
        pointer == INHERITED.main_thread_pointer.load(Relaxed)
    };
    // glibc and musl put any other thread's control block just above its stack.
    if is_main { main_top } else { pointer }
}

fn reset(thread: &Thread, pointer: u64, tid: u32) {
    thread.walker.memory.reset(stack_top(pointer, tid));
    thread.has_exited.store(false, Relaxed);
    thread.walker.forget();
    thread.tid.store(tid, Relaxed);
    thread.calls.set(0);
    thread.allocators.set(0);
    thread.writing_at.set(0);
    thread.is_ending_process.set(false);
    thread.pool_calls.iter().chain([&thread.allocator_call]).for_each(|call| call.set(Mark::NONE));
    let number = OWN.threads_seen.fetch_add(1, Relaxed);
    let is_sampled = process::has_option(option::SAMPLE);
    OWN.stamps_all.store(number > 0 || is_sampled, Relaxed);
    if is_sampled {
        thread.countdown.start(OWN.seed.load(Relaxed) ^ number << 32);
    }
}

/// The size of the mapping that holds a thread's state.
pub fn state_bytes() -> u64 {
    ((size_of::<Thread>() + Walker::bytes_for(Walker::wanted_frames())) as u64)
        .next_multiple_of(process::page_size())
}

/// How much of a state is used. A walk uses the frames at both ends.
fn resident_bytes() -> u64 {
    state_bytes().min(2 * process::page_size())
}

fn create() -> Option<&'static Thread> {
    let Some(address) = process::map_private(state_bytes(), resident_bytes()) else {
        process::stop(stop::NO_MEMORY);
        return None;
    };
    sys::advise(address, state_bytes(), sys::MADV_DONTFORK);
    // SAFETY: the mapping is large enough, zeroed, and never removed.
    let thread = unsafe { &*(address as *const Thread) };
    thread
        .walker
        .set_buffer((address as usize + size_of::<Thread>()) as *mut _, Walker::wanted_frames());
    Some(thread)
}

/// Takes the state, with its ring, of the thread that announced its exit first, if that is gone.
fn take_dead() -> Option<&'static Thread> {
    let [oldest, _] = &OWN.exited;
    while let Some(thread) = follow(oldest) {
        oldest.store(thread.next_exited.load(Relaxed), Relaxed);
        thread.is_in_exited_list.store(0, Relaxed);
        if !thread.has_exited.load(Relaxed) {
            continue;
        }
        if !sys::is_thread_gone(OWN.pid.load(Relaxed), thread.tid.load(Relaxed)) {
            append_exited(thread);
            return None;
        }
        let mut link = chain_of(thread.pointer.load(Relaxed));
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
    if thread.is_ending_process.get() || thread.has_exited.swap(true, Relaxed) {
        return;
    }
    thread.key.store(0, Relaxed);
    if OWN.live_threads.fetch_sub(1, Relaxed) > 1 {
        thread.record(kind::THREAD_EXIT, 0, []);
    }
    OWN.lock.hold(|| append_exited(thread));
}
