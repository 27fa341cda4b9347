//! Hides from a tracee the interruptions that only ptrace causes.
//!
//! The kernel queues even an ignored signal for a tracee, and that ends `epoll_wait` and its like
//! with EINTR. We restart such a call. That restarts its timeout too, so a stream of signals could
//! delay it for ever. Once the delay is as long as the timeout, we make the call return as timed
//! out.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tracer_linux::{arch::Registers, procfs, sys::ptrace};

/// When each task's current call was first started again.
#[derive(Default)]
pub struct InterruptedCalls(FxHashMap<u32, Instant>);

impl InterruptedCalls {
    /// At a stop for `signal`.
    pub fn interrupted(&mut self, task: u32, signal: i32) {
        let since = self.0.remove(&task).unwrap_or_else(Instant::now);
        let Some(registers) = ptrace::registers(task).ok().filter(Registers::was_interrupted)
        else {
            return;
        };
        // A handler would have ended the call anyway.
        if procfs::status_bits(task, "SigCgt") >> (signal - 1) & 1 != 0 {
            return;
        }
        let registers = match timeout(task, &registers) {
            Some((limit, result)) if since.elapsed() >= limit => registers.returning(result),
            Some(_) => {
                self.0.insert(task, since);
                registers.restarting()
            }
            None => registers.restarting(),
        };
        drop(ptrace::set_registers(task, registers));
    }

    /// Whether the task has to stop at system calls, for us to see its call end.
    pub fn is_watching(&self, task: u32) -> bool {
        self.0.contains_key(&task)
    }

    pub fn at_syscall(&mut self, task: u32, registers: &Registers) {
        if !registers.is_entering() && !registers.was_interrupted() {
            self.forget(task);
        }
    }

    pub fn forget(&mut self, task: u32) {
        self.0.remove(&task);
    }
}

/// The call's timeout, and what it returns when that has passed.
fn timeout(task: u32, registers: &Registers) -> Option<(Duration, i64)> {
    let timespec = |argument| {
        let field =
            |offset| ptrace::peek(task, registers.argument(argument).wrapping_add(offset)).ok();
        Duration::from_secs(field(0)?).checked_add(Duration::from_nanos(field(8)?))
    };
    let again = -i64::from(libc::EAGAIN);
    match registers.syscall() {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            Some((Duration::from_millis(u64::try_from(registers.argument(3) as i32).ok()?), 0))
        }
        libc::SYS_epoll_pwait2 => Some((timespec(3)?, 0)),
        libc::SYS_semtimedop => Some((timespec(3)?, again)),
        libc::SYS_rt_sigtimedwait => Some((timespec(2)?, again)),
        _ => None,
    }
}
