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
    event::{Alloc, flag, kind},
    sampler::Mean,
    site::{Cookie, Op},
    state::{BlockKey, Call, Counter, Thread},
};

use crate::{
    arch::{RETURN_ADDRESS_SIZE, Registers},
    kernel::{now, read_user},
    maps::{BLOCKS, LATE_FREES, config, count},
    pool,
    probe::{block, count_trap, subject},
    ring::{QUIET, emit_block, emit_lifecycle, has_room, unpreempted},
    stack::{self, Start},
    threads,
};

/// On a function's entry, or the first emulated instruction after it.
#[uprobe]
pub fn call_entry(context: ProbeContext) -> u32 {
    if let Some((thread, cookie)) = subject(&context) {
        enter(thread, cookie, Registers::of(&context), false);
    }
    0
}

/// As a return probe.
#[uretprobe]
pub fn call_return(context: aya_ebpf::programs::RetProbeContext) -> u32 {
    returned(&ProbeContext::new(context.as_ptr()));
    0
}

/// On an instruction that returns, where a return probe would be unsafe.
#[uprobe]
pub fn call_exit(context: ProbeContext) -> u32 {
    if let Some((thread, cookie)) = subject(&context) {
        count_trap(thread, cookie);
        let registers = Registers::of(&context);
        leave(thread, registers.sp(), registers.arguments()[cookie.pointer()], registers.fp());
    }
    0
}

/// Entry and return in one (Linux 6.13). Returning 1 from the entry spares the return trap.
/// Declared by hand, since aya's macro throws the result away.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
pub fn call_session(context: *mut core::ffi::c_void) -> u32 {
    let context = ProbeContext::new(context);
    let registers = Registers::of(&context);
    // SAFETY: the helper takes the context.
    if registers.ip() != unsafe { helper::bpf_get_func_ip(context.as_ptr()) } {
        returned(&context);
        return 0;
    }
    match subject(&context) {
        Some((thread, cookie)) => u32::from(!enter(thread, cookie, registers, true)),
        None => 1,
    }
}

/// Counts its runs, for the loader's tests of the kernel.
#[uprobe]
pub fn hit(_: ProbeContext) -> u32 {
    count(Counter::Hits);
    0
}

/// The cheapest probe there can be.
#[uprobe]
pub fn empty_entry(_: ProbeContext) -> u32 {
    0
}

#[uretprobe]
pub fn empty_return(_: aya_ebpf::programs::RetProbeContext) -> u32 {
    0
}

#[inline(always)]
fn returned(context: &ProbeContext) {
    if let Some((thread, _)) = subject(context) {
        thread.tally.returns += 1;
        let registers = Registers::of(context);
        let entry_sp = registers.sp().wrapping_sub(RETURN_ADDRESS_SIZE);
        leave(thread, entry_sp, registers.result(), registers.fp());
    }
}

/// Returns whether the call's return has to be seen.
#[inline(always)]
fn enter(thread: &mut Thread, cookie: Cookie, registers: Registers, may_skip: bool) -> bool {
    count_trap(thread, cookie);
    let arguments = registers.arguments();
    let pointer = arguments[cookie.pointer()];
    if cookie.is(Op::Free) {
        // Also inside another call, where a new-handler may be giving up its reserve. An
        // allocator's own inner free names a block that is already gone, and so does no harm.
        release(thread, pointer, kind::FREE);
        return false;
    }
    let sp = registers.sp();
    if is_nested(&thread.call, sp) {
        return false;
    }
    let mut size = arguments[cookie.size()];
    if cookie.counted() {
        size = product(size, arguments[cookie.count()]);
    }
    let (sample, backing) = decide(thread, size, sp);
    if may_skip && cookie.leaf() && sample.is_none() {
        thread.call.sp = 0;
        count_block(thread, cookie, size);
        return false;
    }
    let released = cookie.replaces() && release(thread, pointer, kind::RELEASE);
    thread.call = Call {
        sp,
        return_address: read_user(sp),
        cookie: cookie.0,
        pointer,
        size,
        mean: sample.map_or(0, |mean| mean.0),
        sampled: sample.is_some().into(),
        flags: 0,
        released: released.into(),
        backing,
    };
    true
}

/// Whether a block is sampled, and one more than the number of the pool in whose call it is made.
#[inline(always)]
pub fn decide(thread: &mut Thread, size: u64, sp: u64) -> (Option<Mean>, u16) {
    let process = thread.process;
    match if config!(pools) != 0 { pool::enclosing(thread, sp) } else { 0 } {
        0 => (thread.sampler.sample(size, || threads::mean_of(process)), 0),
        backing => (Some(Mean::EVERY_BLOCK), backing),
    }
}

/// A product too large for any allocator to grant comes out as the largest size.
#[inline(always)]
fn product(left: u64, right: u64) -> u64 {
    let (small, large) = (left.min(right), left.max(right));
    let too_large = small >> 32 != 0 || ((large >> 32) * small) >> 30 != 0;
    if too_large { u64::MAX } else { small * large }
}

/// Whether a call at `sp` comes from inside the pending one. A tail call has the same `sp`.
///
/// A call left by `longjmp` stays pending, so its frame must still hold its return address, or the
/// kernel's trampoline, which begins a page.
#[inline(always)]
pub fn is_nested(outer: &Call, sp: u64) -> bool {
    if sp > outer.sp || Cookie(outer.cookie).yields() {
        return false;
    }
    let word = read_user(outer.sp);
    word == outer.return_address || (word != 0 && word & 0xfff == 0)
}

#[inline(always)]
fn count_block(thread: &mut Thread, cookie: Cookie, size: u64) {
    thread.tally.calls += 1;
    thread.tally.bytes += size;
    thread.tally.allocators |= 1 << cookie.allocator();
}

#[inline(always)]
fn key(thread: &Thread, address: u64) -> BlockKey {
    BlockKey { address, process: thread.process.into() }
}

/// Reports the free of a block if it was sampled. Returns whether the report is in the ring.
#[inline(always)]
pub fn release(thread: &Thread, address: u64, kind: u16) -> bool {
    if address == 0 {
        return false;
    }
    if config!(every_block) == 0 {
        // Deleting takes a lock, and looking does not.
        if BLOCKS.get_ptr(key(thread, address)).is_some() {
            let _ = BLOCKS.remove(key(thread, address));
        } else if config!(pools) == 0 {
            return false;
        }
    }
    report_free(thread, address, kind)
}

#[inline(never)]
pub fn report_free(thread: &Thread, address: u64, kind: u16) -> bool {
    let event = block(thread, kind, 0, address);
    if unpreempted(|| emit_block(&event)) {
        return true;
    }
    let kept = LATE_FREES.insert(key(thread, address), event.header.time, 0).is_ok();
    count(if kept { Counter::LateFrees } else { Counter::LostFrees });
    false
}

/// Whether the block of the pending call has to be in `BLOCKS` for its free to be reported.
#[inline(always)]
fn needs_watching(thread: &Thread) -> bool {
    config!(every_block) == 0 && thread.call.flags & flag::GATED == 0
}

#[inline(always)]
fn watch(thread: &Thread, address: u64) -> bool {
    let watched = !needs_watching(thread) || BLOCKS.insert(key(thread, address), 0, 0).is_ok();
    if !watched {
        count(Counter::UntrackedBlocks);
    }
    watched
}

/// The loader may have had an earlier block at this address forgotten, and so this one instead, with
/// word of it ahead of this block's in the ring.
#[inline(never)]
fn confirm_watched(thread: &Thread, address: u64) {
    let unwatched = needs_watching(thread) && BLOCKS.get_ptr(key(thread, address)).is_none();
    if unwatched && !emit_lifecycle(&block(thread, kind::FORGET, 0, address), QUIET) {
        count(Counter::LostFrees);
    }
}

/// Ends the pending call, if it is the one that was entered with `entry_sp`.
#[inline(always)]
fn leave(thread: &mut Thread, entry_sp: u64, result: u64, fp: u64) {
    if entry_sp != thread.call.sp {
        return;
    }
    let cookie = Cookie(thread.call.cookie);
    let (pointer, size) = (thread.call.pointer, thread.call.size);
    let address = cookie.block(result, pointer, size, || read_user(pointer));
    if thread.call.released != 0 {
        settle(thread, cookie.has_freed(address, size));
    }
    finish(thread, address, fp);
}

/// Ends the pending call, which has made the block at `address` unless that is zero.
#[inline(always)]
pub fn finish(thread: &mut Thread, address: u64, fp: u64) {
    if address != 0 {
        count_block(thread, Cookie(thread.call.cookie), thread.call.size);
        if thread.call.sampled != 0 {
            report_alloc(thread, address, fp);
        }
    }
    if config!(pools) != 0 && thread.call.backing != 0 {
        pool::allocated(thread, address);
    }
    thread.call.sp = 0;
}

/// Says what became of the block that `realloc` released. Without this word it counts as freed.
#[inline(never)]
pub fn settle(thread: &Thread, freed: bool) {
    let address = thread.call.pointer;
    let lives = !freed && watch(thread, address);
    let event = block(thread, if lives { kind::RESTORE } else { kind::COMMIT }, 0, address);
    match unpreempted(|| emit_block(&event)) {
        true if lives => confirm_watched(thread, address),
        false if lives => count(Counter::LostAllocations),
        _ => {}
    }
}

#[inline(never)]
fn report_alloc(thread: &mut Thread, address: u64, fp: u64) {
    if !has_room() {
        return count(Counter::LostAllocations);
    }
    if !watch(thread, address) {
        return;
    }
    let (call, begun) = (&thread.call, now());
    let start = Start { ip: call.return_address, sp: call.sp + RETURN_ADDRESS_SIZE, fp, tag: 0 };
    let event = |flags| {
        let block = block(
            thread,
            kind::ALLOC,
            flags | call.flags | call.backing << flag::BACKING_SHIFT,
            address,
        );
        Alloc { block, size: call.size, mean: call.mean }
    };
    let written = unpreempted(|| stack::emit_with(thread, &start, event));
    thread.tally.copying += now() - begun;
    if written {
        confirm_watched(thread, address);
    } else {
        let _ = BLOCKS.remove(key(thread, address));
        count(Counter::LostAllocations);
    }
}
