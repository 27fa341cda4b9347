//! The hooks on allocators and on pools.

use core::ffi::CStr;

use tracer_common::{
    sampler::Mean,
    shm::{
        hook::SIZE_IS_ARGUMENT,
        record::{flag, kind},
        socket::option,
    },
    site::{Cookie, Op},
};

use super::Next;
use crate::{
    arch::Call,
    countdown,
    process::{self, has_option},
    thread::{Mark, Thread},
    threads,
};

/// The calling thread, with any allocations counted that trampolines have let pass.
#[inline(always)]
fn calling_thread(call: &Call) -> Option<&'static Thread> {
    let thread = threads::current();
    match thread {
        _ if !has_option(option::SAMPLE) => {}
        None => countdown::idle(call.caller()),
        Some(thread) if thread.allocator_call.get().sp == 0 && thread.countdown.has_moved() => {
            thread.count_call()
        }
        Some(_) => {}
    }
    thread
}

/// Whether the free of a block is to be recorded. The calling thread must have been found.
#[inline(always)]
fn is_watched(address: u64) -> bool {
    address != 0
        && (!has_option(option::SAMPLE)
            || process::sampled().remove(address)
            || has_option(option::EVERY_FREE))
}

/// A free is also recorded inside another call, where a new-handler may be giving up its reserve. An
/// allocator's own inner free names a block that is already gone, and so does no harm.
#[inline(always)]
pub fn free(call: &Call) -> Option<Next> {
    let (thread, address) =
        (calling_thread(call)?, call.argument(Cookie(call.hook.cookie.into()).pointer()));
    if is_watched(address) {
        thread.record(kind::FREE, 0, [address]);
    }
    Some(Next::Continue)
}

#[inline(always)]
pub fn allocate(call: &mut Call) -> Option<Next> {
    let (thread, cookie) = (calling_thread(call)?, Cookie(call.hook.cookie.into()));
    if thread.is_inside(thread.allocator_call.get(), call.caller()) {
        return Some(Next::Continue);
    }
    let count = if cookie.counted() { call.argument(cookie.count()) } else { 1 };
    let size = call.argument(cookie.size()).saturating_mul(count);
    // A block that is not sampled needs nothing more, if its function calls no other hooked one.
    if cookie.leaf()
        && has_option(option::SAMPLE)
        && thread.has_used(cookie.allocator())
        && !has_option(option::EVERY_FREE)
        && thread.countdown.skips(size, call.caller())
    {
        thread.count_call();
        return Some(Next::Continue);
    }
    call_allocator(call, thread, cookie, size);
    Some(Next::Return)
}

#[inline(never)]
fn call_allocator(call: &mut Call, thread: &Thread, cookie: Cookie, size: u64) {
    let (pointer, caller) = (call.argument(cookie.pointer()), call.caller());
    let is_released =
        cookie.replaces() && is_watched(pointer) && thread.record(kind::RELEASE, 0, [pointer]);
    // `operator new` may run a new-handler and throw, so a call inside it is recorded in its place.
    let (defers, calls_before) = (cookie.defers_to_nested_call(), thread.calls.get());
    thread.countdown.has_moved();
    thread.allocator_call.set(if defers { Mark::NONE } else { Mark::of(caller) });
    // SAFETY: the tracer has found this to be an allocator function, which takes these arguments.
    unsafe { call.forward_and_keep_result() };
    // A signal handler or a new-handler may have forked, which leaves the child without this state.
    let Some(thread) = threads::current() else { return };
    thread.allocator_call.set(Mark::NONE);
    match defers {
        _ if !has_option(option::SAMPLE) => {}
        true if thread.countdown.has_moved() => thread.count_call(),
        true => {}
        // The trampoline of a nested call has counted the same block.
        false => thread.countdown.rewind(),
    }
    // SAFETY: this runs only after the allocator has stored a result through the pointer.
    let address = cookie.block(call.result, pointer, size, || unsafe { *(pointer as *const u64) });
    let size = match cookie.is(Op::CopyString) && address != 0 {
        // SAFETY: the allocator has just written the string, and nobody else has its address.
        true => unsafe { CStr::from_ptr(address as *const _) }.count_bytes() as u64 + 1,
        false => size,
    };
    let is_freed = is_released && cookie.has_freed(address, size);
    if is_released && !is_freed {
        watch(pointer);
        thread.record(kind::RESTORE, 0, [pointer]);
    }
    let is_counted = address != 0 && !(defers && thread.calls.get() != calls_before);
    match is_counted.then(|| count_block(thread, call, cookie, size)).flatten() {
        Some(Sample { mean, pool }) => {
            watch(address);
            let flags = if is_freed { flag::COMMITS } else { 0 } | pool << flag::POOL_SHIFT;
            let words = [address, size, mean.0];
            let len = if has_option(option::SAMPLE) { 3 } else { 2 };
            if !thread.record_with_stack(kind::ALLOC, flags, &words[..len], caller) {
                unwatch(address);
            }
        }
        None if is_freed => _ = thread.record(kind::COMMIT, 0, []),
        None => {}
    }
}

struct Sample {
    mean: Mean,
    /// One more than the number of the pool in whose call the block was allocated, or zero.
    pool: u8,
}

/// Returns `None` if the block is not sampled.
#[inline(always)]
fn count_block(thread: &Thread, call: &Call, cookie: Cookie, size: u64) -> Option<Sample> {
    thread.count_call_of(cookie.allocator());
    if has_option(option::EVERY_FREE) {
        let mut marks = thread.pool_calls.iter();
        if let Some(pool) = marks.position(|mark| thread.is_inside(mark.get(), call.caller())) {
            return Some(Sample { mean: Mean::EVERY_BLOCK, pool: pool as u8 + 1 });
        }
    }
    let mean = if has_option(option::SAMPLE) {
        thread.countdown.sample(size, call.caller())?
    } else {
        Mean::EVERY_BLOCK
    };
    Some(Sample { mean, pool: 0 })
}

#[inline(always)]
fn watch(address: u64) {
    if has_option(option::SAMPLE) {
        process::sampled().insert(address);
    }
}

#[cold]
fn unwatch(address: u64) {
    if has_option(option::SAMPLE) {
        process::sampled().remove(address);
    }
}

fn pool_block_size(call: &Call, cookie: Cookie) -> u64 {
    if call.hook.size == SIZE_IS_ARGUMENT { call.argument(cookie.size()) } else { call.hook.size }
}

pub fn pool_take(call: &mut Call) -> Option<Next> {
    let (thread, cookie, caller) =
        (threads::current()?, Cookie(call.hook.cookie.into()), call.caller());
    let pool = cookie.allocator() as usize;
    if thread.is_inside(thread.pool_calls.get(pool)?.get(), caller) {
        return Some(Next::Continue);
    }
    let (size, out) = (pool_block_size(call, cookie), call.argument(cookie.pointer()));
    thread.pool_calls.get(pool)?.set(Mark::of(caller));
    thread.walker.memory.begin(caller.sp);
    let stack_bytes = thread.walker.memory.readable_from(caller.sp, Call::MAX_STACK_ARGUMENT_BYTES);
    // SAFETY: the function gets the registers and the stack arguments that it was called with.
    unsafe { call.forward_everything(stack_bytes) };
    if let Some(thread) = threads::current() {
        thread.pool_calls.get(pool).into_iter().for_each(|mark| mark.set(Mark::NONE));
        thread.walker.memory.begin(caller.sp);
        let address = match cookie.is(Op::AllocInto) {
            true => thread.walker.memory.read(out).unwrap_or(0),
            false => call.result,
        };
        if address != 0 {
            thread.record_with_stack(kind::POOL_TAKE, pool as u8, &[address, size], caller);
        }
    }
    Some(Next::Return)
}

pub fn pool_give(call: &Call) -> Option<Next> {
    let cookie = Cookie(call.hook.cookie.into());
    let words = [call.argument(cookie.pointer()), pool_block_size(call, cookie)];
    if words[0] != 0 {
        threads::current()?.record_with_stack(
            kind::POOL_GIVE,
            cookie.allocator() as u8,
            &words,
            call.caller(),
        );
    }
    Some(Next::Continue)
}
