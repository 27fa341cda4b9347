//! The hooks on the most frequent calls of an exact trace. They do what [`heap`](super::heap) does for
//! such calls, in half the instructions.

use core::mem::transmute;

use tracer_common::{
    shm::{hook::Info, record::kind},
    site::Cookie,
};

use crate::{arch::Registers, thread::Mark, threads};

/// For `malloc` and `calloc`. The last three arguments are the caller's registers.
pub extern "C" fn allocate(first: u64, second: u64, hook: &Info, ip: u64, sp: u64, fp: u64) -> u64 {
    // SAFETY: the tracer has found the function to take at most these arguments.
    let original = unsafe { transmute::<u64, extern "C" fn(u64, u64) -> u64>(hook.original) };
    let (caller, cookie) = (Registers::of_call(ip, sp, fp), Cookie(hook.cookie.into()));
    let outermost = threads::current().filter(|it| !it.is_inside(it.allocator_call.get(), caller));
    let Some(thread) = outermost else { return original(first, second) };
    thread.allocator_call.set(Mark::of(caller));
    let address = original(first, second);
    // A signal handler may have forked, which leaves the child without this state.
    let Some(thread) = threads::current() else { return address };
    thread.allocator_call.set(Mark::NONE);
    if address != 0 {
        let size = if cookie.counted() { first.saturating_mul(second) } else { first };
        thread.count_call_of(cookie.allocator());
        thread.record_with_stack(kind::ALLOC, 0, &[address, size], caller);
    }
    address
}

/// For a function that frees its first argument, and may take a size and flags after it.
pub extern "C" fn free(address: u64, second: u64, third: u64, hook: &Info) {
    if address != 0
        && let Some(thread) = threads::current()
    {
        thread.record(kind::FREE, 0, [address]);
    }
    // SAFETY: the tracer has found the function to take at most these arguments.
    unsafe { transmute::<u64, extern "C" fn(u64, u64, u64)>(hook.original)(address, second, third) }
}
