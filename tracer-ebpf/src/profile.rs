//! Samples from perf events, tracepoints and scheduler switches.
//!
//! An inherited perf event has no cookie. The loader therefore loads one copy of the program for
//! each event, and patches that event's [`SampleConfig`] into the code.

use core::ffi::c_void;

use aya_ebpf::{
    EbpfContext, bindings::bpf_perf_event_data, helpers::generated as helper,
    macros::raw_tracepoint, programs::RawTracePointContext,
};
use tracer_common::{
    event::{Block, EXTRA, Profile, flag, kind},
    sample_config::{GROUP_SIZE, SAMPLE_CONFIG_PLACEHOLDER, SampleConfig},
    state::{Counter, Thread},
};

use crate::{
    arch::{Syscall, USER_REGISTERS_SIZE},
    kernel::Task,
    maps::{EVENTS, GROUP_EVENTS, GROUP_SLOTS, PRESETS, STOPPED, config, count, lookup},
    python,
    ring::{emit_block, has_room, header, used_bytes, wake_if_filling},
    stack::{self, StackStart},
    threads,
};

const GFP_MOVABLE: u64 = 8;

#[inline(always)]
fn sample_config() -> SampleConfig {
    SampleConfig(core::hint::black_box(SAMPLE_CONFIG_PLACEHOLDER))
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
pub fn perf_sample(context: *mut bpf_perf_event_data) -> u32 {
    let sample_config = sample_config();
    let Some(thread) = threads::current() else { return 0 };
    if sample_config.has(SampleConfig::FAULT_BEGINS) {
        thread.largest_page = 0;
        return 0;
    }
    // SAFETY: the pointer is the program's context, in which the period follows the registers.
    let mut value = unsafe { *context.byte_add(USER_REGISTERS_SIZE).cast::<u64>() };
    if sample_config.has(SampleConfig::FAULT_ENDS) {
        value = core::mem::take(&mut thread.largest_page);
        // The fault allocated nothing: it mapped the zero page or a page that was already in
        // memory.
        if value == 0 {
            return 0;
        }
    } else if sample_config.has(SampleConfig::RUN_TIME) {
        let total = Task::current().run_time();
        value = total.wrapping_sub(core::mem::replace(&mut thread.run_time, total));
    }
    sample(context.cast(), thread, sample_config, value, |extra| {
        if sample_config.has(SampleConfig::GROUP) {
            read_group(extra)
        } else if sample_config.has(SampleConfig::BRANCHES) {
            // SAFETY: the helper takes the context, and writes at most the size that it is given.
            unsafe {
                helper::bpf_read_branch_records(context, extra.as_mut_ptr().cast(), EXTRA as u32, 0)
            }
        } else {
            0
        }
    });
    0
}

/// Returns 1, because 0 would hide the event from every other perf user of this tracepoint.
#[unsafe(no_mangle)]
#[unsafe(link_section = "tracepoint")]
pub fn tracepoint_sample(context: *mut c_void) -> u32 {
    if let Some(thread) = threads::current() {
        sample(context, thread, sample_config(), 1, |extra| {
            // SAFETY: the helper checks the source, and the target has this size.
            let failed = unsafe {
                helper::bpf_probe_read_kernel(extra.as_mut_ptr().cast(), EXTRA as u32, context)
            };
            if failed == 0 { EXTRA as i64 } else { 0 }
        });
    }
    1
}

#[raw_tracepoint]
pub fn sched_switch(context: RawTracePointContext) {
    if let Some(thread) = threads::current() {
        sample(context.as_ptr(), thread, SampleConfig(config!(off_cpu)), 0, |_| 0);
    }
    let next = Task(context.arg(2));
    let serial = match threads::state_of(next) {
        Some(thread) => thread.serial,
        None if config!(hold) != 0 => return,
        None => lookup(&PRESETS, &next.tid()).map_or(0, |preset| preset as u32),
    };
    if serial != 0 && STOPPED.get() == 0 {
        let event =
            Block { header: header(kind::RESUME, 0, serial), address: 0, process: 0, calls: 0 };
        if !emit_block(&event) {
            count(Counter::LostSamples);
        }
    }
}

/// Records the size of the page allocated for a fault. Only movable pages count, since user memory
/// is movable and page tables are not.
#[raw_tracepoint]
pub fn mm_page_alloc(context: RawTracePointContext) {
    let (order, flags) = (context.arg::<u32>(1), context.arg::<u64>(2));
    if flags & GFP_MOVABLE != 0
        && context.arg::<u64>(0) != 0
        && let Some(thread) = threads::state_of(Task::current())
    {
        thread.largest_page = thread.largest_page.max(config!(page_size) << (order & 31));
    }
}

/// Writes the count of each event in the thread's group since the thread began. Returns the number
/// of bytes written.
#[inline(always)]
fn read_group(extra: &mut [u8; EXTRA]) -> i64 {
    let Some(slot) = lookup(&GROUP_SLOTS, &Task::current().tid()) else { return 0 };
    let events = core::ptr::from_ref(&GROUP_EVENTS).cast_mut().cast();
    for member in 0..GROUP_SIZE {
        let index = u64::from(slot) * GROUP_SIZE as u64 + member as u64;
        // Debian's 6.12 refuses the newer `bpf_perf_event_read_value` here. An error is negative.
        // SAFETY: the map is a transparent wrapper of its definition.
        let count = (unsafe { helper::bpf_perf_event_read(events, index) } as i64).max(0);
        // SAFETY: a word for each member fits, and the field is aligned.
        unsafe { extra.as_mut_ptr().cast::<i64>().add(member).write(count) };
    }
    GROUP_SIZE as i64 * 8
}

/// Emits one sample. `fill` writes the event's extra data and returns the length of that data.
#[inline(always)]
fn sample(
    context: *mut c_void,
    thread: &Thread,
    sample_config: SampleConfig,
    value: u64,
    fill: impl FnOnce(&mut [u8; EXTRA]) -> i64,
) {
    let has_user_frames = sample_config.has(SampleConfig::USER_FRAMES);
    let python =
        if has_user_frames { python::record(thread, sample_config.source() + 1) } else { 0 };
    let Some(mut entry) = has_room().then(|| EVENTS.reserve::<Profile>(0)).flatten() else {
        return count(Counter::LostSamples);
    };
    // SAFETY: the record is plain integers, and ring memory is never uninitialised.
    let event = unsafe { entry.assume_init_mut() };
    (event.process, event.source, event.value) = (thread.process, sample_config.source(), value);
    event.extra_len = fill(&mut event.extra).max(0) as u32;
    event.kernel_len = 0;
    if sample_config.has(SampleConfig::KERNEL_FRAMES) {
        let size = size_of_val(&event.kernel) as u32;
        // SAFETY: the helper takes the context, and writes at most the size that it is given.
        event.kernel_len =
            unsafe { helper::bpf_get_stack(context, event.kernel.as_mut_ptr().cast(), size, 0) }
                .max(0) as u32;
    }
    let flags = if !has_user_frames {
        flag::NEEDS_NO_STACK
    } else if copy_stack(thread, sample_config.source()) {
        flag::HAS_STACK
    } else {
        0
    };
    event.header = header(kind::PROFILE, flags | python, thread.serial);
    entry.submit(wake_if_filling(used_bytes(&EVENTS), config!(event_ring)));
}

#[inline(never)]
fn copy_stack(thread: &Thread, source: u32) -> bool {
    let start = StackStart::in_kernel(Syscall::current(), source + 1);
    stack::copy(thread, &start).map(|stack| stack.submit_if(true)).is_some()
}
