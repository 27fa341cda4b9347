//! The probes on the allocator.
//!
//! A free is reported at entry and an allocation at return, so an address is never seen reused
//! before it is seen freed.

use aya_ebpf::{
    EbpfContext,
    helpers::generated as helper,
    macros::{uprobe, uretprobe},
    programs::ProbeContext,
};
use tracer_common::{
    arch::PUSHED_BY_CALL,
    event::{Alloc, flag, kind},
    sampler::Mean,
    site::{Cookie, Op},
    state::{BlockKey, Call, Counter, Thread},
};

use crate::{
    arch::{Entered, Registers, is_call_under_way},
    kernel::{now, read_user},
    maps::{BLOCKS, LATE_FREES, MAX_STRING, STRING_COPY, config, count},
    pool,
    probe::{Probe, block_event, count_trap, current_probe},
    python,
    ring::{QUIET, emit_block, emit_lifecycle, has_room, without_preemption},
    stack::{self, StackStart},
    threads,
};

/// Attached to an allocator function's entry, or to the first instruction after the entry that the
/// kernel can emulate.
#[uprobe]
pub fn call_entry(context: ProbeContext) -> u32 {
    if let Some(Probe { thread, cookie }) = current_probe(&context) {
        on_entry(thread, cookie, Registers::of(&context), false);
    }
    0
}

/// Attached to an allocator function as a return probe.
#[uretprobe]
pub fn call_return(context: aya_ebpf::programs::RetProbeContext) -> u32 {
    on_return(&ProbeContext::new(context.as_ptr()));
    0
}

/// Attached to the return instructions of a function, where a return probe would be unsafe.
#[uprobe]
pub fn call_exit(context: ProbeContext) -> u32 {
    if let Some(Probe { thread, cookie }) = current_probe(&context) {
        count_trap(thread, cookie);
        let registers = Registers::of(&context);
        if Cookie(thread.call.cookie).turn() == cookie.turn() {
            on_exit(thread, registers.sp(), registers.arguments()[cookie.pointer()]);
        }
    }
    0
}

/// Handles both entry and return, as a uprobe session (Linux 6.13). Returning 1 at entry skips the
/// return trap. Declared by hand, since aya's macro discards the return value.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
pub fn call_session(context: *mut core::ffi::c_void) -> u32 {
    let context = ProbeContext::new(context);
    let registers = Registers::of(&context);
    // SAFETY: the helper takes the context.
    if registers.ip() != unsafe { helper::bpf_get_func_ip(context.as_ptr()) } {
        on_return(&context);
        return 0;
    }
    match current_probe(&context) {
        Some(Probe { thread, cookie }) => u32::from(!on_entry(thread, cookie, registers, true)),
        None => 1,
    }
}

/// Counts how often it runs, for the loader's feature detection.
#[uprobe]
pub fn hit(_: ProbeContext) -> u32 {
    count(Counter::Hits);
    0
}

/// Does nothing, so that it costs only the trap.
#[uprobe]
pub fn empty_entry(_: ProbeContext) -> u32 {
    0
}

#[uretprobe]
pub fn empty_return(_: aya_ebpf::programs::RetProbeContext) -> u32 {
    0
}

#[inline(always)]
fn on_return(context: &ProbeContext) {
    if let Some(Probe { thread, cookie }) = current_probe(context)
        && Cookie(thread.call.cookie).turn() == cookie.turn()
    {
        thread.counters.returns += 1;
        let registers = Registers::of(context);
        let entry_sp = registers.sp().wrapping_sub(PUSHED_BY_CALL);
        on_exit(thread, entry_sp, registers.result());
    }
}

/// Handles the entry of an allocator call. Returns whether the call's return must be trapped too.
#[inline(always)]
fn on_entry(thread: &mut Thread, cookie: Cookie, registers: Registers, may_skip: bool) -> bool {
    count_trap(thread, cookie);
    let arguments = registers.arguments();
    let pointer = arguments[cookie.pointer()];
    if cookie.is(Op::Free) {
        // A free is reported even inside another allocator call, where a C++ new-handler may be
        // releasing its reserve. An allocator's own nested free is harmless, since its block is
        // already gone.
        release(thread, pointer, kind::FREE);
        return false;
    }
    // A call that was pending when the probes came off has returned unseen.
    if Cookie(thread.call.cookie).turn() == cookie.turn() && is_nested(&thread.call, registers) {
        return false;
    }
    let mut size = arguments[cookie.size()];
    if cookie.counted() {
        size = saturating_product(size, arguments[cookie.count()]);
    }
    if cookie.is(Op::CopyString) {
        size = 0;
    }
    let Decision { sample, enclosing_pool } = decide_sampling(thread, size, registers);
    if may_skip && cookie.leaf() && sample.is_none() {
        thread.call.sp = 0;
        count_block(thread, cookie, size);
        return false;
    }
    let released = cookie.replaces() && release(thread, pointer, kind::RELEASE);
    let Entered { sp, fp, return_address, .. } = registers.entered();
    thread.call = Call {
        sp,
        fp,
        return_address,
        cookie: cookie.0,
        pointer,
        size,
        mean: sample.map_or(0, |mean| mean.0),
        sampled: sample.is_some().into(),
        flags: 0,
        released: released.into(),
        enclosing_pool,
    };
    true
}

struct Decision {
    /// The mean that the block was sampled with, or `None` if the block is not sampled.
    pub sample: Option<Mean>,
    /// The value for [`Call::enclosing_pool`].
    pub enclosing_pool: u16,
}

/// Decides whether to sample a block. Every block allocated inside a pool's function is sampled.
#[inline(always)]
fn decide_sampling(thread: &mut Thread, size: u64, registers: Registers) -> Decision {
    let process = thread.process;
    match if config!(pools) != 0 { pool::enclosing(thread, registers) } else { 0 } {
        0 => Decision {
            sample: thread.sampler.sample(size, || threads::mean_of(process)),
            enclosing_pool: 0,
        },
        enclosing_pool => Decision { sample: Some(Mean::EVERY_BLOCK), enclosing_pool },
    }
}

/// Multiplies a size by a count. A product too large for any allocator to grant becomes `u64::MAX`.
#[inline(always)]
fn saturating_product(left: u64, right: u64) -> u64 {
    let (small, large) = (left.min(right), left.max(right));
    let too_large = small >> 32 != 0 || ((large >> 32) * small) >> 30 != 0;
    if too_large { u64::MAX } else { small * large }
}

#[inline(always)]
fn entered(&Call { sp, fp, return_address, .. }: &Call) -> Entered {
    Entered { sp, fp, return_address, may_have_return_probe: true }
}

/// Whether a call is nested in the pending call `outer`. A tail call has the same stack pointer, and
/// a call that was left by `longjmp` stays pending.
#[inline(always)]
fn is_nested(outer: &Call, now: Registers) -> bool {
    now.sp() <= outer.sp
        && !Cookie(outer.cookie).defers_to_nested_call()
        && is_call_under_way(entered(outer), now)
}

#[inline(always)]
fn count_block(thread: &mut Thread, cookie: Cookie, size: u64) {
    thread.counters.calls += 1;
    thread.counters.bytes += size;
    thread.counters.allocators |= 1 << cookie.allocator();
}

#[inline(always)]
fn key(thread: &Thread, address: u64) -> BlockKey {
    BlockKey { address, process: thread.process.into() }
}

/// Reports the free of a block if the block was sampled. Returns whether the event was written to
/// the ring.
#[inline(always)]
pub fn release(thread: &Thread, address: u64, kind: u16) -> bool {
    if address == 0 {
        return false;
    }
    if config!(every_block) == 0 {
        // Look up first, since a delete takes a lock and a lookup does not.
        if BLOCKS.get_ptr(key(thread, address)).is_some() {
            let _ = BLOCKS.remove(key(thread, address));
        } else if config!(pools) == 0 {
            return false;
        }
    }
    report_free(thread, address, kind)
}

#[inline(never)]
fn report_free(thread: &Thread, address: u64, kind: u16) -> bool {
    let event = block_event(thread, kind, 0, address);
    if without_preemption(|| emit_block(&event)) {
        return true;
    }
    let kept = LATE_FREES.insert(key(thread, address), event.header.time, 0).is_ok();
    count(if kept { Counter::LateFrees } else { Counter::LostFrees });
    false
}

#[inline(always)]
fn track_block(thread: &Thread, address: u64) -> bool {
    let tracked = config!(every_block) != 0 || BLOCKS.insert(key(thread, address), 0, 0).is_ok();
    if !tracked {
        count(Counter::UntrackedBlocks);
    }
    tracked
}

/// Checks that a block is still in `BLOCKS` after its event was written. A `FORGET` command for an
/// earlier block at this address may have removed this block instead, with the `FORGET` event ahead
/// of this block's event in the ring. In that case a second `FORGET` event is written.
#[inline(never)]
fn confirm_tracked(thread: &Thread, address: u64) {
    let untracked = config!(every_block) == 0 && BLOCKS.get_ptr(key(thread, address)).is_none();
    if untracked && !emit_lifecycle(&block_event(thread, kind::FORGET, 0, address), QUIET) {
        count(Counter::LostFrees);
    }
}

/// Handles a return. It is ignored unless the pending call was entered with `entry_sp`.
#[inline(always)]
fn on_exit(thread: &mut Thread, entry_sp: u64, result: u64) {
    if entry_sp != thread.call.sp {
        return;
    }
    let cookie = Cookie(thread.call.cookie);
    let (pointer, size) = (thread.call.pointer, thread.call.size);
    let address = cookie.block(result, pointer, size, || read_user(pointer));
    if cookie.is(Op::CopyString) && address != 0 {
        measure_string(thread, address);
    }
    if thread.call.released != 0 {
        report_realloc_outcome(thread, cookie.has_freed(address, size));
    }
    finish(thread, address);
}

/// Gives the pending call the size of the string that it has made, and decides anew whether to sample it.
#[inline(never)]
fn measure_string(thread: &mut Thread, address: u64) {
    let Some(room) = STRING_COPY.get_ptr_mut(0) else { return };
    // SAFETY: the helper checks the source, and writes at most the size that it is given.
    let size =
        unsafe { helper::bpf_probe_read_user_str(room.cast(), MAX_STRING as u32, address as _) };
    thread.call.size = size.max(1) as u64;
    if thread.call.enclosing_pool == 0 {
        let process = thread.process;
        let sample = thread.sampler.sample(thread.call.size, || threads::mean_of(process));
        (thread.call.sampled, thread.call.mean) =
            (sample.is_some().into(), sample.map_or(0, |it| it.0));
    }
}

/// Completes the pending call. `address` is the block that the call allocated, or zero.
#[inline(always)]
fn finish(thread: &mut Thread, address: u64) {
    if address != 0 {
        count_block(thread, Cookie(thread.call.cookie), thread.call.size);
        if thread.call.sampled != 0 {
            report_alloc(thread, address);
        }
    }
    if config!(pools) != 0 && thread.call.enclosing_pool != 0 {
        pool::allocated(thread, address);
    }
    thread.call.sp = 0;
}

/// Reports whether `realloc` freed the block that was passed to it. If this event is lost, the
/// block counts as freed.
#[inline(never)]
fn report_realloc_outcome(thread: &Thread, freed: bool) {
    let address = thread.call.pointer;
    let lives = !freed && track_block(thread, address);
    let event = block_event(thread, if lives { kind::RESTORE } else { kind::COMMIT }, 0, address);
    match without_preemption(|| emit_block(&event)) {
        true if lives => confirm_tracked(thread, address),
        false if lives => count(Counter::LostAllocations),
        _ => {}
    }
}

#[inline(never)]
fn report_alloc(thread: &mut Thread, address: u64) {
    if !has_room() {
        return count(Counter::LostAllocations);
    }
    if !track_block(thread, address) {
        return;
    }
    let (call, started) = (&thread.call, now());
    let start = StackStart::caller_of(entered(call));
    let python = without_preemption(|| python::record(thread, 0));
    let event = |flags| {
        let block = block_event(
            thread,
            kind::ALLOC,
            flags | python | call.flags | call.enclosing_pool << flag::POOL_SHIFT,
            address,
        );
        Alloc { block, size: call.size, mean: call.mean }
    };
    let written = without_preemption(|| stack::emit_with(thread, &start, event));
    thread.counters.copying += now() - started;
    if written {
        confirm_tracked(thread, address);
    } else {
        let _ = BLOCKS.remove(key(thread, address));
        count(Counter::LostAllocations);
    }
}
