//! The hooks on the functions that change the address space, and on the loader.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tracer_common::{
    event::call as region,
    python::Interpreter,
    shm::{
        Header,
        hook::kind,
        record::{self, flag},
        socket::option,
    },
};

use super::{Arguments, Next, objects};
use crate::{
    arch::Call,
    patch,
    process::{self, OWN},
    python, ring, sys, threads, wait,
};

/// `MADV_DONTNEED`, `MADV_FREE`, `MADV_REMOVE` and `MADV_DONTNEED_LOCKED`, as bits.
const RELEASING_ADVICE: u64 = 1 << 4 | 1 << 8 | 1 << 9 | 1 << 24;
const MAP_ANONYMOUS: u64 = 0x20;
/// A process that has given back more arenas than this may grow for long before it is at its peak again.
const MAX_BELOW_PEAK: u64 = 64;

pub fn change(call: &mut Call, kind: u32, arguments: Arguments) -> Option<Next> {
    let mut words: [u64; 7] = core::array::from_fn(|index| arguments.get(call, index % 4));
    let [address, len, third, flags, ..] = words;
    let maps_code = kind == kind::MMAP && third & sys::EXECUTE != 0 && flags & MAP_ANONYMOUS == 0;
    let what = match kind {
        kind::MMAP => region::MMAP,
        kind::MUNMAP => region::MUNMAP,
        kind::MREMAP => region::MREMAP,
        kind::BRK if address != 0 => region::BRK,
        kind::MADVISE if RELEASING_ADVICE.unbounded_shr(third as u32) & 1 != 0 => region::MADVISE,
        _ => return Some(Next::Continue),
    };
    if let Some(header) = process::header()
        && let Some(interpreter) = python::interpreter(header)
    {
        before_change_in_python(call, kind, [address, len, third, flags], interpreter, header);
    }
    let is_recorded = process::has_option(option::MAPPINGS);
    if !is_recorded && !maps_code {
        return Some(Next::Continue);
    }
    threads::current()?;
    if kind == kind::BRK {
        words[0] = sys::program_break();
    }
    words[5] = ring::ordered_stamp();
    // SAFETY: the function gets the arguments that it was called with. `syscall` has one on the stack.
    unsafe { call.forward_everything(8) };
    words[4] = if kind == kind::BRK { sys::program_break() } else { call.result };
    words[6] = call.hook.function;
    // The functions that return an `int` leave the upper half of the register undefined.
    let has_failed = if matches!(kind, kind::MMAP | kind::MREMAP) {
        call.result == u64::MAX
    } else {
        kind != kind::BRK && call.result as i32 != 0
    };
    if !has_failed && let Some(thread) = threads::current() {
        if is_recorded {
            thread.record_with_stack(record::kind::REGION, what as u8, &words, call.caller());
        }
        if maps_code {
            code_changed();
        }
    }
    Some(Next::Return)
}

#[inline(never)]
fn before_change_in_python(
    call: &Call,
    kind: u32,
    [address, len, third, flags]: [u64; 4],
    interpreter: &Interpreter,
    header: &Header,
) -> Option<()> {
    match kind {
        kind::BRK => {
            python::forget_pages(header, address, sys::program_break().saturating_sub(address))
        }
        kind::MMAP..=kind::MREMAP if address != 0 => python::forget_pages(header, address, len),
        _ => {}
    }
    let has_arena_size = len == interpreter.arena_bytes() && interpreter.contains(call.caller().ip);
    let below_peak = &header.python.arenas_below_peak;
    if kind == kind::MUNMAP && has_arena_size {
        below_peak.store(below_peak.load(Relaxed).min(MAX_BELOW_PEAK) + 1, Relaxed);
    }
    let is_arena =
        kind == kind::MMAP && has_arena_size && flags as u32 == sys::MAP_PRIVATE_ANONYMOUS as u32;
    let is_wanted = process::has_option(option::MAPPING_STACKS)
        || is_arena && process::has_option(option::MAPPINGS);
    let thread =
        (matches!(kind, kind::MMAP | kind::MREMAP) && is_wanted).then(threads::current)??;
    let flags = if is_arena { flag::IS_ARENA } else { 0 };
    let words = [if kind == kind::MMAP { len } else { third }, call.hook.function];
    thread.record_with_stack(record::kind::MAPPING_STACK, flags, &words, call.caller());
    let missing = is_arena.then(|| below_peak.load(Relaxed))?;
    below_peak.store(missing.saturating_sub(1), Relaxed);
    objects::after_arena(thread, missing == 0)
}

/// Waits for the tracer to read the process's mappings, and patches any new allocator. The loader
/// comes here before a new library's code has run.
pub fn code_changed() -> Option<Next> {
    let (thread, header) = (threads::current()?, process::header()?);
    // The loader unmaps without libc's functions.
    if python::interpreter(header).is_some() {
        python::forget_pages(header, 0, u64::MAX);
    }
    if process::has_option(option::ATTACHED) {
        // Stacks are copied until the tracer has described the code anew.
        header.code_version.fetch_or(1, Release);
        thread.record(record::kind::CODE_CHANGED, 0, []);
        return Some(Next::Continue);
    }
    OWN.request_lock.hold(|| {
        let answered = header.answered.load(Acquire);
        if thread.record(record::kind::CODE_CHANGED, 0, []) {
            wait::wake_tracer();
            wait::for_change(&header.answered, answered).then(|| patch::apply(header));
            thread.ring.read_clock();
        }
    });
    Some(Next::Continue)
}
