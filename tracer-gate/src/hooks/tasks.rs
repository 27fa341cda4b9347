//! The hooks that follow the lives of threads and processes.

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::shm::{Header, hook::kind, record, socket::option, stop};

use super::{Arguments, Next, SECCOMP, exit};
use crate::{
    arch::Call,
    environment::bytes_of,
    process::{self, INHERITED, OWN},
    seccomp, sys,
    thread::Thread,
    threads,
};

pub fn handle(call: &mut Call, kind: u32, arguments: Arguments) -> Option<Next> {
    const SET_MODE_STRICT: u64 = 0;
    const SET_MODE_FILTER: u64 = 1;
    let [first, second, third] = [0, 1, 2].map(|index| arguments.get(call, index));
    match kind {
        kind::THREAD_START => threads::announce_start(),
        kind::THREAD_EXIT => threads::announce_exit(threads::current()?),
        kind::THREAD_NAME => return rename(call),
        kind::BEGIN_EXIT | kind::EXIT if !is_vfork_child() => {
            call.prepare_exit(if kind == kind::EXIT { first & 0xff } else { exit::BEGINNING });
            return Some(Next::Exit);
        }
        kind::FORK => return fork(call),
        kind::PRCTL => return prctl(call, first as u32, second, third),
        SECCOMP if first as u32 as u64 == SET_MODE_STRICT && second as u32 == 0 => {
            process::stop(stop::SECCOMP)
        }
        SECCOMP if first as u32 as u64 == SET_MODE_FILTER && !seccomp::allows_gate(third) => {
            process::stop(stop::SECCOMP)
        }
        _ => {}
    }
    Some(Next::Continue)
}

/// Such a child runs in its parent's memory, and so with the state of the parent's thread.
fn is_vfork_child() -> bool {
    process::header().is_some() && sys::getpid() != OWN.pid.load(Relaxed)
}

fn prctl(call: &mut Call, operation: u32, second: u64, third: u64) -> Option<Next> {
    const SET_NAME: u32 = 15;
    const SET_SECCOMP: u32 = 22;
    const SET_TSC: u32 = 26;
    const MODE_STRICT: u64 = 1;
    const MODE_FILTER: u64 = 2;
    match operation {
        SET_NAME if !is_vfork_child() => {
            // SAFETY: the function gets the arguments that it was called with.
            unsafe { call.forward_and_keep_result() };
            threads::current().into_iter().for_each(threads::record_own_name);
            return Some(Next::Return);
        }
        SET_SECCOMP
            if second == MODE_STRICT || second == MODE_FILTER && !seccomp::allows_gate(third) =>
        {
            process::stop(stop::SECCOMP)
        }
        SET_TSC if process::has_option(option::CPU_COUNTER) => process::stop(stop::NO_CLOCK),
        _ => {}
    }
    Some(Next::Continue)
}

/// `pthread_setname_np`. A thread that has not started yet reads its own name when it does.
fn rename(call: &mut Call) -> Option<Next> {
    let (pthread, text) = (call.argument(0), call.argument(1));
    // SAFETY: the function gets the arguments that it was called with.
    unsafe { call.forward_and_keep_result() };
    if call.result as i32 == 0
        && let Some(thread) = threads::current()
        && let Some(renamed) = threads::with_pthread(pthread)
    {
        let mut name = [0u8; 16];
        // SAFETY: the call has succeeded, so the text is a string.
        name.iter_mut()
            .zip(unsafe { bytes_of(text as *const u8) })
            .for_each(|(to, &from)| *to = from);
        let [first, second] = bytemuck::cast(name);
        thread.record(
            record::kind::THREAD_NAME,
            0,
            [renamed.tid.load(Relaxed).into(), first, second],
        );
    }
    Some(Next::Return)
}

/// The child connects at once, so that it is known even if it never allocates. The doorbell's counters
/// keep the trace from ending before that, if the parent exits first.
fn fork(call: &mut Call) -> Option<Next> {
    let (thread, header, doorbell) = (threads::current()?, process::header()?, process::doorbell());
    if thread.writing_at.get() != 0 {
        fork_inside_record(call, thread, header);
        return Some(Next::Return);
    }
    doorbell.forks_begun.fetch_add(1, Relaxed);
    // SAFETY: the function takes no arguments.
    unsafe { call.forward_and_keep_result() };
    let pid = call.result as i32;
    if pid == 0 {
        threads::current();
    }
    if pid <= 0 {
        doorbell.forks_done.fetch_add(1, Relaxed);
    }
    Some(Next::Return)
}

/// For a signal handler that has interrupted a record. The child may return from the handler and
/// finish that record, so it gets blank memory in place of the shared files, and is not traced.
#[cold]
fn fork_inside_record(call: &mut Call, thread: &Thread, header: &Header) {
    let (state, ring) = (&raw const *thread as u64, thread.ring.mapping());
    sys::advise(state, threads::state_bytes(), sys::MADV_DOFORK);
    // SAFETY: the function takes no arguments.
    unsafe { call.forward_and_keep_result() };
    if call.result as i32 == 0 {
        INHERITED.is_on.store(false, Relaxed);
        process::doorbell().untraced_forks.fetch_add(1, Relaxed);
        for [address, len] in [ring, [&raw const *header as u64, size_of::<Header>() as u64]] {
            // SAFETY: the child has nothing at these addresses.
            unsafe {
                sys::mmap(
                    address,
                    len,
                    sys::READ_WRITE,
                    sys::MAP_PRIVATE_ANONYMOUS | sys::MAP_FIXED,
                    -1,
                )
            };
        }
    }
    sys::advise(state, threads::state_bytes(), sys::MADV_DONTFORK);
}
