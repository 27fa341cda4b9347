//! The state of each traced thread, made when the thread is first seen.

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

const PF_EXITING: u32 = 4;

/// The running thread, if it is traced and the loader has been told of it.
#[inline(always)]
pub fn current() -> Option<&'static mut Thread> {
    if STOPPED.get() != 0 {
        return None;
    }
    let task = Task::current();
    if let Some(thread) = known(task)
        && thread.announced != 0
    {
        return Some(thread);
    }
    if !admit(task, 0) {
        return None;
    }
    known(task)
}

#[inline(always)]
pub fn known(task: Task) -> Option<&'static mut Thread> {
    // SAFETY: an element is written by its own thread alone, or by its creator before it runs.
    THREADS.get_ptr_mut(task.0).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
pub fn mean_of(process: u32) -> Mean {
    if config!(every_block) != 0 {
        return Mean::EVERY_BLOCK;
    }
    Mean(lookup(&MEANS, &process).unwrap_or(config!(mean)))
}

/// Makes sure that a task of a traced process has state and is announced. A `stack_top` of zero is
/// worked out from the running thread.
#[inline(always)]
pub fn admit(task: Task, stack_top: u64) -> bool {
    if known(task).is_none() {
        create(task, stack_top);
    }
    announce(task)
}

/// Where new state is copied from: it is too large to build on the eBPF stack beside its callers.
#[unsafe(no_mangle)]
// SAFETY: `Thread` is plain integers.
static BLANK_THREAD: Thread = unsafe { core::mem::zeroed() };

#[inline(never)]
fn create(task: Task, stack_top: u64) {
    let pid = task.leader().tid();
    let Some(process @ 1..) = lookup(&PROCESSES, &pid) else { return };
    // It can still be sampled after its state has been dropped.
    if read::<u32>(task.0, config!(offsets.task_flags)) & PF_EXITING != 0 {
        return;
    }
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would be on the stack")]
    let made = THREADS.insert(task.0, &BLANK_THREAD, BPF_NOEXIST.into()).is_ok();
    let Some(thread) = known(task) else { return count(Counter::UntrackedTasks) };
    // A sample may have interrupted us and made it.
    if !made {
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
    // Last, since it marks the state as whole.
    core::hint::black_box(&mut *thread).serial = serial;
}

/// A main thread's stack ends where the kernel put the arguments. glibc and musl end any other
/// thread's below its control block, which the thread pointer points to.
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
fn announce(task: Task) -> bool {
    let Some(thread) = known(task) else { return false };
    if thread.announced == 0 && thread.serial != 0 {
        let event = describe(thread, kind::THREAD_START, task.tid(), task.name());
        thread.announced = EVENTS.output::<event::Task>(&event, QUIET).is_ok().into();
        if thread.announced == 0 {
            count(Counter::UntrackedTasks);
        }
    }
    thread.announced != 0
}

#[inline(always)]
pub fn describe(thread: &Thread, kind: u16, tid: u32, name: event::Name) -> event::Task {
    let header = header(kind, 0, thread.serial);
    event::Task { header, process: thread.process, parent: 0, pid: thread.pid, tid, name }
}

/// Sends a thread's last counters and drops its state.
#[inline(always)]
pub fn retire(task: Task) {
    let Some(thread) = known(task) else { return };
    let header = header(kind::THREAD_END, 0, thread.serial);
    let run_time = task.run_time().wrapping_sub(thread.first_run_time);
    emit_lifecycle(
        &event::ThreadEnd { header, process: thread.process.into(), run_time, tally: thread.tally },
        QUIET,
    );
    debug!(&(), "thread {} ended after {} allocations", thread.serial, thread.tally.calls);
    let _ = THREADS.remove(task.0);
}
