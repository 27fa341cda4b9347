//! Reports the start, renaming and exit of threads and processes, from raw tracepoints.

use aya_ebpf::{
    helpers::generated as helper, macros::raw_tracepoint, programs::RawTracePointContext,
};
use aya_log_ebpf::debug;
use tracer_common::{
    arch::nr,
    event::{self, flag, kind},
    state::Counter,
};

use crate::{
    arch::Syscall,
    kernel::{Task, read_name},
    maps::{EVENTS, PROCESSES, REGION_MODES, STOPPED, config, count, lookup, next_serial},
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
            register_process(child.tid(), 0);
            return;
        }
        begin_process(child, kind::FORK, parent.process);
    }
    let given = Syscall::current().child_stack();
    threads::ensure_tracked(child, if given != 0 { given } else { parent.stack_top });
}

/// After `exec` a process counts as a new process with a new serial, although it keeps its pid.
#[raw_tracepoint]
pub fn sched_process_exec(_: RawTracePointContext) {
    let task = Task::current();
    let Some(replaced) = lookup(&PROCESSES, &task.tid()) else { return report_untraced_exec(task) };
    if STOPPED.get() == 0 {
        threads::finish_thread(task);
        begin_process(task, kind::EXEC, replaced);
        threads::ensure_tracked(task, 0);
    }
}

/// Reports an `exec` by an untraced process, which may match the loader's search. A lost event is
/// not counted as a loss, since the loader also scans for processes periodically.
#[inline(always)]
fn report_untraced_exec(task: Task) {
    let pid = task.tid();
    if config!(report_execs) != 0 && pid != 0 && STOPPED.get() == 0 && has_room() {
        // SAFETY: the helper takes no arguments.
        let cgroup = unsafe { helper::bpf_get_current_cgroup_id() };
        let header = header(kind::UNTRACED_EXEC, 0, 0);
        let event = event::UntracedExec { header, pid: pid.into(), cgroup, name: task.name() };
        let _ = EVENTS.output::<event::UntracedExec>(&event, WAKE);
    }
}

#[inline(always)]
fn register_process(pid: u32, process: u32) -> bool {
    let registered = PROCESSES.insert(pid, process, 0).is_ok();
    if !registered {
        count(Counter::UntrackedTasks);
    }
    registered
}

#[inline(never)]
fn begin_process(task: Task, kind: u16, parent: u32) {
    let (pid, process) = (task.tid(), next_serial());
    if !register_process(pid, process) {
        return;
    }
    if let Some(mode) = lookup(&REGION_MODES, &parent) {
        let _ = match kind {
            kind::FORK => REGION_MODES.insert(process, mode, 0),
            _ => REGION_MODES.remove(parent),
        };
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
    let Some(thread) = threads::state_of(Task(context.arg(0))) else { return };
    // `exec` renames the thread before `sched_process_exec` fires, so the new name would be given
    // to the old program.
    if STOPPED.get() == 0 && !Syscall::current().is_exec() {
        let name = read_name(context.arg(1), 0);
        emit_lifecycle(&threads::task_event(thread, kind::THREAD_NAME, 0, name), QUIET);
    }
}

/// Before Linux 6.16, a thread wakes its joiner before `sched_process_exit` fires. So on those
/// kernels this is attached too.
#[raw_tracepoint]
pub fn sched_waking(context: RawTracePointContext) {
    let task = Task::current();
    if task.is_exiting()
        && Task(context.arg(0)).leader() == task.leader()
        && Syscall::current().number() == nr::EXIT
    {
        report_exit(task);
    }
}

/// For a thread in `exit` that takes the `mmap_lock`. That is the next thing that it does after it
/// has cleared its id, which a joiner that is not asleep sees without being woken.
#[inline(always)]
pub fn report_exit_early() {
    let task = Task::current();
    if task.is_exiting() {
        report_exit(task);
    }
}

/// Reports, only once, that a thread has called `exit` and that its process lives on.
#[inline(never)]
fn report_exit(task: Task) {
    let Some(thread) = threads::state_of(task) else { return };
    if thread.announced == 0 || thread.has_exited != 0 || STOPPED.get() != 0 {
        return;
    }
    thread.has_exited = 1;
    if task.live_threads() != 0 {
        // Probes may be attached through the main thread. The loader must then move them at once.
        let wake = if task.leader() == task { WAKE } else { QUIET };
        let mut event = threads::task_event(thread, kind::THREAD_EXIT, task.tid(), [0; 16]);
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
    // This also fires for threads that die with their process, which have not called `exit`.
    if Syscall::current().number() == nr::EXIT {
        threads::ensure_tracked_at_exit(task);
        report_exit(task);
    }
    threads::finish_thread(task);
    if task.live_threads() != 0 {
        return;
    }
    // Several exiting threads can get here. Only the thread that removes the map entry reports the
    // end of the process.
    let pid = task.leader().tid();
    if let Some(process) = lookup(&PROCESSES, &pid)
        && PROCESSES.remove(pid).is_ok()
        && process != 0
    {
        let _ = REGION_MODES.remove(process);
        let flags = if task.is_oom_victim() { flag::OUT_OF_MEMORY } else { 0 };
        let header = header(kind::PROCESS_END, flags, 0);
        emit_lifecycle(&event::ProcessEnd { header, process, status: task.process_status() }, WAKE);
    }
}
