//! Reports the system calls that change a process's address space, each with its stack.
//!
//! A program on `sys_enter` or `sys_exit` would send every system call on the machine down the
//! kernel's slow path. So a call is seen when it takes and releases the process's `mmap_lock`, with
//! its arguments in the thread's saved registers. Its result does not exist yet at that point, and
//! is read off the address space, which the lock still keeps from changing.

use core::hint::black_box;

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use tracer_common::{
    arch::{OWN_CALL_MARK, OWN_MAPPING_FLAGS, nr},
    event::{MID_FUNCTION, Region, call, flag, kind},
    state::{Counter, MappingCall, Thread, region_mode},
};

use crate::{
    arch::{Syscall, TLB_LOCAL_MM_SHOOTDOWN},
    areas, code_mappings,
    kernel::{Task, now, read},
    lifecycle,
    maps::{REGION_MODES, STOPPED, config, count, lookup},
    ring::{emit_block, header},
    stack::{self, StackStart},
    threads,
};

/// `MADV_DONTNEED`, `MADV_FREE`, `MADV_REMOVE` and `MADV_DONTNEED_LOCKED`, as bits.
const RELEASING_ADVICE: u64 = 1 << 4 | 1 << 8 | 1 << 9 | 1 << 24;
/// `PROT_READ`, `PROT_WRITE` and `PROT_EXEC`, which are also the low bits of an area's flags.
const PROTECTION: u64 = 7;
const PROT_READ_WRITE: u64 = 3;
const PROT_EXEC: u64 = 4;
const MAP_FIXED: u64 = 0x10;
const MAP_ANONYMOUS: u64 = 0x20;
const MAP_FIXED_NOREPLACE: u64 = 0x10_0000;
const MREMAP_FIXED: u64 = 2;
const MREMAP_DONTUNMAP: u64 = 4;

#[raw_tracepoint]
pub fn mmap_lock_acquire_returned(context: RawTracePointContext) {
    // The verifier allows only constant offsets into the context, so the reads must not be merged.
    let (is_write, is_taken) = match config!(lock_has_cgroup) {
        0 => (context.arg::<u64>(1) != 0, context.arg::<u64>(2) != 0),
        _ => (black_box(context.arg::<u64>(2)) != 0, black_box(context.arg::<u64>(3)) != 0),
    };
    let syscall = Syscall::current();
    let call = match syscall.number() {
        nr::EXIT => return lifecycle::report_exit_early(),
        _ if syscall.argument(5) == OWN_CALL_MARK => return,
        nr::MUNMAP if is_write => call::MUNMAP,
        nr::MMAP if is_write && is_followed_mmap(syscall) => call::MMAP,
        _ if config!(mappings) == 0 => return,
        nr::MREMAP if is_write => call::MREMAP,
        nr::MPROTECT if is_write && syscall.argument(2) == PROT_READ_WRITE => call::MPROTECT,
        nr::BRK if is_write => call::BRK,
        nr::MADVISE if is_releasing_advice(syscall) => call::MADVISE,
        _ => return,
    };
    let Some(thread) = threads::current() else { return };
    let memory = Task::current().memory();
    if !is_taken || memory != context.arg::<u64>(0) {
        return;
    }
    if call == call::MREMAP && areas::find(memory, syscall.argument(0)).area == 0 {
        return;
    }
    if call == call::MPROTECT
        && (lookup(&REGION_MODES, &thread.process) != Some(region_mode::WITH_ARENAS)
            || !is_reserved(memory, syscall.argument(0)))
    {
        return;
    }
    let before = if call == call::BRK { program_break(memory) } else { mapped_pages(memory) };
    thread.mapping_call = MappingCall { call: call.into(), began: now(), before, free_range: 0 };
}

/// The kernel has found room for a mapping. It may have asked for more than the mapping needs, to
/// align the mapping within that room.
#[raw_tracepoint]
pub fn vm_unmapped_area(context: RawTracePointContext) {
    let address = context.arg::<i64>(0);
    if address > 0
        && let Some(thread) = threads::state_of(Task::current())
    {
        thread.mapping_call.free_range = address as u64;
    }
}

/// This fires just before the lock is released.
#[raw_tracepoint]
pub fn mmap_lock_released(_: RawTracePointContext) {
    let Some(thread) = threads::state_of(Task::current()) else { return };
    let call = core::mem::take(&mut thread.mapping_call.call) as u32;
    if call == 0 {
        return;
    }
    let syscall = Syscall::current();
    let result = result_of(thread, syscall, call);
    if result == FAILED {
        return;
    }
    report(thread, syscall, call, result);
    if call == call::MMAP && maps_code(syscall) && syscall.argument(3) & MAP_ANONYMOUS == 0 {
        code_mappings::report_file(thread, syscall, result);
    }
}

/// From Linux 6.17 on, `madvise` within one area does without the `mmap_lock`. If it releases any
/// page, it has to flush the TLB.
#[raw_tracepoint]
pub fn tlb_flush(context: RawTracePointContext) {
    if context.arg::<u32>(0) != TLB_LOCAL_MM_SHOOTDOWN {
        return;
    }
    let syscall = Syscall::current();
    if syscall.number() == nr::MADVISE
        && is_releasing_advice(syscall)
        && let Some(thread) = threads::current()
        && thread.mapping_call.call == 0
        && is_new_advice(thread, syscall)
    {
        report(thread, syscall, call::MADVISE, 0);
    }
}

#[inline(always)]
fn maps_code(mmap: Syscall) -> bool {
    mmap.argument(2) & PROT_EXEC != 0
}

/// Mappings of code are always followed, and so is `munmap`, since the unwinder needs both.
#[inline(always)]
fn is_followed_mmap(mmap: Syscall) -> bool {
    (config!(mappings) != 0 || maps_code(mmap))
        && mmap.argument(3) & OWN_MAPPING_FLAGS != OWN_MAPPING_FLAGS
}

#[inline(always)]
fn is_releasing_advice(madvise: Syscall) -> bool {
    RELEASING_ADVICE.unbounded_shr(madvise.argument(2) as u32) & 1 != 0
}

/// One `madvise` can take the lock or flush the TLB many times. The same range counts again only
/// once the thread has had a page fault or has slept, as it would before there is more to release.
#[inline(always)]
fn is_new_advice(thread: &mut Thread, madvise: Syscall) -> bool {
    let task = Task::current();
    let faults: u64 = read(task.0, config!(offsets.task_faults));
    let sleeps: u64 = read(task.0, config!(offsets.task_sleeps));
    let advice = [madvise.argument(0), madvise.argument(1), faults.wrapping_add(sleeps)];
    let last = core::mem::replace(&mut thread.last_advice, advice);
    (last[0] ^ advice[0]) | (last[1] ^ advice[1]) | (last[2] ^ advice[2]) != 0
}

#[inline(always)]
fn mapped_pages(memory: u64) -> u64 {
    read(memory, config!(offsets.mm_mapped_pages))
}

#[inline(always)]
fn program_break(memory: u64) -> u64 {
    read(memory, config!(offsets.mm_break))
}

/// Whether an address is in anonymous memory that may not be accessed.
#[inline(always)]
fn is_reserved(memory: u64, address: u64) -> bool {
    let area = areas::find(memory, address).area;
    area != 0
        && read::<u64>(area, config!(offsets.area_file)) == 0
        && read::<u64>(area, config!(offsets.area_flags)) & PROTECTION == 0
}

/// eBPF functions return one word, so there is no `Option` here.
const FAILED: u64 = u64::MAX;

/// What the call is going to return, or [`FAILED`] if it has failed or has changed nothing.
#[inline(never)]
fn result_of(thread: &mut Thread, syscall: Syscall, call: u32) -> u64 {
    let (memory, start) = (Task::current().memory(), syscall.argument(0));
    let MappingCall { before, free_range, .. } = thread.mapping_call;
    let is_mapped = |address| areas::find(memory, address).area != 0;
    let is_aligned = start & (config!(page_size) - 1) == 0;
    // The kernel searches for room only if it cannot use the address that it was given.
    let placed = |hint: u64| {
        let from = if free_range != 0 { free_range } else { hint & !(config!(page_size) - 1) };
        areas::first_mapped(memory, from)
    };
    let only_if = |succeeded: bool, result| if succeeded { result } else { FAILED };
    let flags = syscall.argument(3);
    match call {
        call::BRK => only_if(program_break(memory) != before, program_break(memory)),
        call::MADVISE => only_if(is_mapped(start) && is_new_advice(thread, syscall), 0),
        call::MPROTECT => only_if(!is_reserved(memory, start), 0),
        call::MUNMAP => only_if(is_aligned && mapped_pages(memory) != before, 0),
        call::MMAP if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == MAP_FIXED => {
            only_if(is_aligned && is_mapped_as_asked(memory, syscall), start)
        }
        call::MREMAP if flags & MREMAP_FIXED != 0 => {
            let to = syscall.argument(4);
            only_if(is_mapped(to) && (flags & MREMAP_DONTUNMAP != 0 || !is_mapped(start)), to)
        }
        _ if mapped_pages(memory) == before => FAILED,
        call::MMAP => placed(start),
        _ if free_range != 0 || flags & MREMAP_DONTUNMAP != 0 => placed(syscall.argument(4)),
        _ => start,
    }
}

/// `MAP_FIXED` can succeed without changing the size of the address space. A failure passes for a
/// success only if the whole range was mapped in the same way before.
#[inline(always)]
fn is_mapped_as_asked(memory: u64, mmap: Syscall) -> bool {
    let (start, len, protection) = (mmap.argument(0), mmap.argument(1), mmap.argument(2));
    let areas::Extent { area, last } = areas::find(memory, start);
    let has_file = read::<u64>(area, config!(offsets.area_file)) != 0;
    let granted: u64 = read(area, config!(offsets.area_flags));
    area != 0
        && len.wrapping_sub(1) <= last.wrapping_sub(start)
        && (has_file || mmap.argument(3) & MAP_ANONYMOUS != 0)
        && protection & PROTECTION & !granted == 0
}

#[inline(never)]
fn report(thread: &mut Thread, syscall: Syscall, call: u32, result: u64) {
    if STOPPED.get() != 0 {
        return;
    }
    let (started, mut arguments) = (now(), core::array::from_fn(|index| syscall.argument(index)));
    if call == call::BRK {
        arguments[0] = thread.mapping_call.before;
    }
    let event = |flags| {
        let header = header(kind::REGION, flags | flag::MID_FUNCTION, thread.serial);
        let began = thread.mapping_call.began;
        Region { header, process: thread.process, call, arguments, result, began }
    };
    let written = if config!(mappings) != 0 {
        let start = StackStart::in_kernel(syscall, MID_FUNCTION);
        stack::emit_with(thread, &start, event)
    } else {
        emit_block(&event(0))
    };
    thread.counters.copying += now() - started;
    if !written {
        count(Counter::LostLifecycle);
    }
}
