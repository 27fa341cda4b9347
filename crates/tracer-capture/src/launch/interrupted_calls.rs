//! Hides from a tracee the interruptions that only ptrace causes.
//!
//! The kernel queues even an ignored signal for a tracee, and that ends `epoll_wait` and its like
//! with EINTR. We restart such a call. That restarts its timeout too, so a stream of signals could
//! delay it for ever. Once the delay is as long as the timeout, we make the call return as timed
//! out.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_linux::{
    arch::Registers,
    procfs::{self, newer_wait},
    sys::{
        interrupted_call::{InterruptedCall, has_failed_with_eintr},
        ptrace,
    },
};

#[derive(Default)]
pub struct InterruptedCalls {
    /// When each task's current call was first started again.
    since: FxHashMap<u32, Instant>,
    /// The tasks whose last stop was for a signal handler that has ended a call. On aarch64 a signal that
    /// comes as the handler returns looks like another interruption.
    handled: FxHashSet<u32>,
}

impl InterruptedCalls {
    /// At a stop for `signal`.
    pub fn interrupted(&mut self, task: u32, signal: i32) {
        let since = self.since.remove(&task).unwrap_or_else(Instant::now);
        let follows_handler = self.handled.remove(&task);
        let Some(call) = InterruptedCall::of(task) else { return };
        // A handler would have ended the call anyway.
        if procfs::status_bits(task, "SigCgt") >> (signal - 1) & 1 != 0 {
            self.handled.extend((!call.is_certain).then_some(task));
            return;
        }
        match timeout(task, &call) {
            _ if follows_handler => {}
            Some((limit, result)) if since.elapsed() >= limit => call.finish(result),
            Some(_) => {
                self.since.insert(task, since);
                call.repeat()
            }
            None => call.repeat(),
        }
    }

    /// Whether the task has to stop at system calls, for us to see its call end.
    pub fn is_watching(&self, task: u32) -> bool {
        self.since.contains_key(&task)
    }

    pub fn at_syscall(&mut self, task: u32, registers: &Registers) {
        if !registers.is_entering() && !has_failed_with_eintr(registers) {
            self.forget(task);
        }
    }

    pub fn forget(&mut self, task: u32) {
        self.since.remove(&task);
        self.handled.remove(&task);
    }
}

/// The call's timeout, and what it returns when that has passed.
fn timeout(task: u32, call: &InterruptedCall) -> Option<(Duration, i64)> {
    let timespec = |argument: usize| {
        let field = |offset| ptrace::peek(task, call.arguments[argument].wrapping_add(offset)).ok();
        Duration::from_secs(field(0)?).checked_add(Duration::from_nanos(field(8)?))
    };
    let again = -i64::from(libc::EAGAIN);
    match newer_wait(call.syscall) {
        libc::SYS_epoll_pwait => {
            Some((Duration::from_millis(u64::try_from(call.arguments[3] as i32).ok()?), 0))
        }
        libc::SYS_epoll_pwait2 => Some((timespec(3)?, 0)),
        libc::SYS_semtimedop => Some((timespec(3)?, again)),
        libc::SYS_rt_sigtimedwait => Some((timespec(2)?, again)),
        _ => None,
    }
}
