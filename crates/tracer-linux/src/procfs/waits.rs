//! What a thread waits for, whether it has run, and what a ptrace stop would do to its wait.

use std::fs;

use procfs_core::{FromRead, process::Stat};

use super::keyed_number;
use crate::arch::OLD_WAIT_SYSCALLS;

/// A thread that is neither running nor ready to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Wait {
    /// Negative outside a system call, as in a page fault or a job-control stop.
    pub syscall: i64,
    pub arguments: [u64; 6],
    pub stack_pointer: u64,
}

/// What a ptrace stop does to a waiting system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    /// The kernel resumes the call, with the time that was left.
    Harmless,
    /// The call has done nothing yet and can be repeated, but its timeout then starts again.
    RestartsTimeout,
    /// The call returns with a part of its work done.
    CutsShort,
    Unknown,
}

/// `None` if the thread is running or has ended.
pub fn wait_of(task: u32) -> Option<Wait> {
    let text = fs::read_to_string(format!("/proc/{task}/syscall")).ok()?;
    let mut fields = text.split_whitespace();
    let syscall = fields.next()?.parse().ok()?;
    let numbers = fields.map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok());
    let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
    let (arguments, &[stack_pointer, _]) = numbers.split_last_chunk()?;
    Some(Wait { syscall, arguments: arguments.try_into().unwrap_or_default(), stack_pointer })
}

/// The call that has replaced an older way to wait, or else the same call.
pub fn newer_wait(syscall: i64) -> i64 {
    OLD_WAIT_SYSCALLS.iter().find(|&&(old, _)| old == syscall).map_or(syscall, |&(_, newer)| newer)
}

impl Wait {
    pub fn interruption(&self, task: u32) -> Interruption {
        let receiving = |flags: u64| match flags & libc::MSG_WAITALL as u64 {
            0 => Interruption::RestartsTimeout,
            _ => Interruption::CutsShort,
        };
        match newer_wait(self.syscall) {
            libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg
                if !may_block(task, self.arguments[0] as u32) =>
            {
                Interruption::Harmless
            }
            ..0
            | libc::SYS_futex
            | libc::SYS_nanosleep
            | libc::SYS_clock_nanosleep
            | libc::SYS_restart_syscall
            | libc::SYS_ppoll
            | libc::SYS_pselect6
            | libc::SYS_rt_sigsuspend
            | libc::SYS_wait4
            | libc::SYS_waitid => Interruption::Harmless,
            libc::SYS_epoll_pwait
            | libc::SYS_epoll_pwait2
            | libc::SYS_accept
            | libc::SYS_accept4
            | libc::SYS_rt_sigtimedwait
            | libc::SYS_semop
            | libc::SYS_semtimedop => Interruption::RestartsTimeout,
            libc::SYS_read | libc::SYS_readv => reading(task, self.arguments[0] as u32),
            libc::SYS_recvfrom => receiving(self.arguments[3]),
            libc::SYS_recvmsg => receiving(self.arguments[2]),
            libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_pwritev2
            | libc::SYS_sendto
            | libc::SYS_sendmsg
            | libc::SYS_sendmmsg
            | libc::SYS_recvmmsg
            | libc::SYS_sendfile
            | libc::SYS_splice
            | libc::SYS_vmsplice
            | libc::SYS_connect
            | libc::SYS_io_uring_enter
            | libc::SYS_io_getevents => Interruption::CutsShort,
            _ => Interruption::Unknown,
        }
    }
}

/// A file that has a position is a regular one, and a signal does not interrupt a write to it.
fn may_block(task: u32, descriptor: u32) -> bool {
    let text = fs::read_to_string(format!("/proc/{task}/fdinfo/{descriptor}")).unwrap_or_default();
    let flags = text
        .lines()
        .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
    flags.is_none_or(|flags| flags & libc::O_NONBLOCK == 0)
        && keyed_number(&text, "pos:").unwrap_or(0) == 0
}

fn reading(task: u32, descriptor: u32) -> Interruption {
    let file = fs::read_link(format!("/proc/{task}/fd/{descriptor}")).unwrap_or_default();
    match file.to_str().unwrap_or_default() {
        "anon_inode:[eventfd]"
        | "anon_inode:[timerfd]"
        | "anon_inode:[signalfd]"
        | "anon_inode:inotify" => Interruption::Harmless,
        name if name.starts_with("pipe:") => Interruption::Harmless,
        name if name.starts_with("socket:") => Interruption::RestartsTimeout,
        _ => Interruption::Unknown,
    }
}

/// How often a thread has left a CPU. If a thread waits at two times and has the same counts, it
/// has not run in between.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Switches {
    pub voluntary: u64,
    forced: u64,
}

/// `None` if the thread has ended.
pub fn switches(task: u32) -> Option<Switches> {
    let text = fs::read(format!("/proc/{task}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    // A thread that has ended has no memory.
    keyed_number(&text, "VmSize:")?;
    Some(Switches {
        voluntary: keyed_number(&text, "voluntary_ctxt_switches:")?,
        forced: keyed_number(&text, "nonvoluntary_ctxt_switches:")?,
    })
}

/// For how many clock ticks one thread has run outside the kernel.
pub fn user_ticks(task: u32) -> Option<u64> {
    Some(Stat::from_file(format!("/proc/{task}/task/{task}/stat")).ok()?.utime)
}
