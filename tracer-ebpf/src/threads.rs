//! The state of each traced thread, which is created when the thread is first seen.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_log_ebpf::debug;
use tracer_common::{
    event::{self, kind},
    sampler::{Mean, Sampler},
    state::{Counter, Thread},
};

use crate::{
    arch::Syscall,
    kernel::{Task, read},
    maps::{
        EVENTS, MEANS, PRESETS, PROCESSES, STOPPED, THREADS, config, count, lookup, next_serial,
    },
    ring::{QUIET, emit_lifecycle, header},
};

/// The state of the current thread, if the thread is traced and its start has been reported.
#[inline(always)]
pub fn current() -> Option<&'static mut Thread> {
    if STOPPED.get() != 0 {
        return None;
    }
    let task = Task::current();
    if let Some(thread) = state_of(task)
        && thread.announced != 0
    {
        return Some(thread);
    }
    if !ensure_tracked(task, 0) {
        return None;
    }
    state_of(task)
}

#[inline(always)]
pub fn state_of(task: Task) -> Option<&'static mut Thread> {
    // SAFETY: an element is written only by its own thread, or by the parent before the thread
    // first runs.
    THREADS.get_ptr_mut(task.0).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
pub fn mean_of(process: u32) -> Mean {
    if config!(every_block) != 0 {
        return Mean::EVERY_BLOCK;
    }
    Mean(lookup(&MEANS, &process).unwrap_or(config!(mean)))
}

/// Creates the state of a task in a traced process and reports the task's start, unless both are
/// already done. Returns whether the start has been reported. If `stack_top` is zero, the top is
/// derived from the current thread.
#[inline(always)]
pub fn ensure_tracked(task: Task, stack_top: u64) -> bool {
    if state_of(task).is_none() {
        create(task, stack_top, false);
    }
    report_start(task)
}

/// Like [`ensure_tracked`], for a caller that goes on to [`finish_thread`].
#[inline(always)]
pub fn ensure_tracked_at_exit(task: Task) {
    if state_of(task).is_none() {
        create(task, 0, true);
    }
    report_start(task);
}

/// The template for a new thread's state. A `Thread` is too large to build on the eBPF stack, next
/// to the frames of the callers.
#[unsafe(no_mangle)]
// SAFETY: `Thread` is plain integers.
static BLANK_THREAD: Thread = unsafe { core::mem::zeroed() };

#[inline(never)]
fn create(task: Task, stack_top: u64, is_last_event: bool) {
    let pid = task.leader().tid();
    let Some(process @ 1..) = lookup(&PROCESSES, &pid) else { return };
    // An exiting task can still be sampled after its state was removed, and must not get new state.
    if !is_last_event && task.is_exiting() {
        return;
    }
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would be on the stack")]
    let inserted = THREADS.insert(task.0, &BLANK_THREAD, BPF_NOEXIST.into()).is_ok();
    let Some(thread) = state_of(task) else { return count(Counter::UntrackedTasks) };
    // A perf sample may have interrupted this program and created the state first.
    if !inserted {
        return;
    }
    let tid = task.tid();
    let preset = lookup(&PRESETS, &tid).filter(|preset| (preset >> 32) as u32 == process);
    let _ = PRESETS.remove(tid);
    let serial = preset.map_or_else(next_serial, |preset| preset as u32);
    thread.run_time = task.run_time();
    thread.first_run_time = thread.run_time;
    thread.process = process;
    thread.pid = pid;
    thread.stack_top = if stack_top != 0 { stack_top } else { find_stack_top() };
    let seed = config!(seed) ^ u64::from(serial) << 32;
    thread.sampler = Sampler::new(seed, mean_of(process));
    // The serial is written last, because a nonzero serial marks the state as complete.
    core::hint::black_box(&mut *thread).serial = serial;
}

/// The main thread's stack ends where the kernel put the program's arguments. With glibc and musl,
/// any other thread's stack ends just below the thread control block, to which the thread pointer
/// points.
#[inline(always)]
fn find_stack_top() -> u64 {
    let task = Task::current();
    let sp = Syscall::current().sp();
    let main: u64 = read(task.memory(), config!(offsets.mm_start_stack));
    let other: u64 = read(task.0, config!(offsets.task_thread_pointer));
    let near = other.wrapping_sub(sp) < main.wrapping_sub(sp).min(1 << 30);
    if near { other } else { main }
}

#[inline(never)]
fn report_start(task: Task) -> bool {
    let Some(thread) = state_of(task) else { return false };
    if thread.announced == 0 && thread.serial != 0 {
        let event = task_event(thread, kind::THREAD_START, task.tid(), task.name());
        thread.announced = EVENTS.output::<event::Task>(&event, QUIET).is_ok().into();
        if thread.announced == 0 {
            count(Counter::UntrackedTasks);
        }
    }
    thread.announced != 0
}

#[inline(always)]
pub fn task_event(thread: &Thread, kind: u16, tid: u32, name: event::Name) -> event::Task {
    let header = header(kind, 0, thread.serial);
    event::Task { header, process: thread.process, parent: 0, pid: thread.pid, tid, name }
}

/// Reports a thread's final counters and removes its state.
#[inline(always)]
pub fn finish_thread(task: Task) {
    let Some(thread) = state_of(task) else { return };
    let header = header(kind::THREAD_END, 0, thread.serial);
    let run_time = task.run_time().wrapping_sub(thread.first_run_time);
    emit_lifecycle(
        &event::ThreadEnd {
            header,
            process: thread.process.into(),
            run_time,
            counters: thread.counters,
        },
        QUIET,
    );
    debug!(&(), "thread {} ended after {} allocations", thread.serial, thread.counters.calls);
    let _ = THREADS.remove(task.0);
}
