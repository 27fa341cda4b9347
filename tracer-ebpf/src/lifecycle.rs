//! The beginnings, names and ends of threads and processes, from raw tracepoints.

use aya_ebpf::{
    helpers::generated as helper, macros::raw_tracepoint, programs::RawTracePointContext,
};
use aya_log_ebpf::debug;
use tracer_common::{
    event::{self, flag, kind},
    state::Counter,
};

use crate::{
    arch::{SYS_EXIT, Syscall},
    kernel::{Task, read_name},
    maps::{EVENTS, PROCESSES, STOPPED, config, count, lookup, next_serial},
    regions,
    ring::{QUIET, WAKE, emit_lifecycle, has_room, header},
    threads,
};

#[raw_tracepoint]
pub fn sched_process_fork(context: RawTracePointContext) {
    let child = Task(context.arg(1));
    let Some(parent) = threads::current() else { return };
    if child.leader() == child {
        if child.memory() == Task::current().memory() {
            // A `vfork` child has no heap of its own until it calls `exec`.
            enroll(child.tid(), 0);
            return;
        }
        begin_process(child, kind::FORK, parent.process);
    }
    let given = Syscall::current().child_stack();
    threads::admit(child, if given != 0 { given } else { parent.stack_top });
}

/// A new program is a new process to us, though it keeps its pid.
#[raw_tracepoint]
pub fn sched_process_exec(_: RawTracePointContext) {
    let task = Task::current();
    let Some(replaced) = lookup(&PROCESSES, &task.tid()) else { return introduce(task) };
    if STOPPED.get() == 0 {
        threads::retire(task);
        begin_process(task, kind::EXEC, replaced);
        threads::admit(task, 0);
    }
}

/// Losing this is no loss of figures: the loader also searches by itself.
#[inline(always)]
fn introduce(task: Task) {
    let pid = task.tid();
    if config!(strangers) != 0 && pid != 0 && STOPPED.get() == 0 && has_room() {
        // SAFETY: the helper takes nothing.
        let cgroup = unsafe { helper::bpf_get_current_cgroup_id() };
        let header = header(kind::STRANGER, 0, 0);
        let event = event::Stranger { header, pid: pid.into(), cgroup, name: task.name() };
        let _ = EVENTS.output::<event::Stranger>(&event, WAKE);
    }
}

#[inline(always)]
fn enroll(pid: u32, process: u32) -> bool {
    let enrolled = PROCESSES.insert(pid, process, 0).is_ok();
    if !enrolled {
        count(Counter::UntrackedTasks);
    }
    enrolled
}

#[inline(never)]
fn begin_process(task: Task, kind: u16, parent: u32) {
    let (pid, process) = (task.tid(), next_serial());
    if !enroll(pid, process) {
        return;
    }
    let header = header(kind, if task.held() { flag::HELD } else { 0 }, 0);
    emit_lifecycle(
        &event::Task { header, process, parent, pid, tid: pid, name: task.name() },
        WAKE,
    );
    debug!(&(), "process {} has pid {}", process, pid);
}

#[raw_tracepoint]
pub fn task_rename(context: RawTracePointContext) {
    let Some(thread) = threads::known(Task(context.arg(0))) else { return };
    // `exec` renames the thread before the old program has ended for us.
    if STOPPED.get() == 0 && !Syscall::current().is_exec() {
        let name = read_name(context.arg(1), 0);
        emit_lifecycle(&threads::describe(thread, kind::THREAD_NAME, 0, name), QUIET);
    }
}

/// A thread's exit is ordered by its system call. Older kernels wake a joiner before
/// `sched_process_exit`, and that tracepoint also fires for threads that die with their process.
#[raw_tracepoint]
pub fn sys_enter(context: RawTracePointContext) {
    let number = context.arg::<u64>(1);
    if number != SYS_EXIT {
        return regions::entering(number);
    }
    let task = Task::current();
    if let Some(thread) = threads::current()
        && task.live_threads() > 1
    {
        // Probes may hang on the main thread, and then have to move.
        let wake = if task.leader() == task { WAKE } else { QUIET };
        let mut event = threads::describe(thread, kind::THREAD_EXIT, task.tid(), [0; 16]);
        event.header.flags = if task.held() { flag::HELD } else { 0 };
        emit_lifecycle(&event, wake);
    }
}

#[raw_tracepoint]
pub fn sched_process_exit(_: RawTracePointContext) {
    if STOPPED.get() != 0 {
        return;
    }
    let task = Task::current();
    threads::retire(task);
    if task.live_threads() != 0 {
        return;
    }
    // Several dying threads can get here. The one that removes the entry reports the end.
    let pid = task.leader().tid();
    if let Some(process) = lookup(&PROCESSES, &pid)
        && PROCESSES.remove(pid).is_ok()
        && process != 0
    {
        let flags = if task.is_oom_victim() { flag::OUT_OF_MEMORY } else { 0 };
        let header = header(kind::PROCESS_END, flags, 0);
        emit_lifecycle(&event::ProcessEnd { header, process, status: task.process_status() }, WAKE);
    }
}
