//! Reads the stacks of threads that are already blocked when we attach. The scheduler reports nothing
//! about such a thread until it wakes.

use std::{fs, os::unix::fs::FileExt};

use tracer_common::event::MAX_COPY;
use tracer_format::ids::ThreadId;
use tracer_linux::{procfs, sys::saved_registers::SavedRegisters};

use crate::event::BlockedThread;

/// `None` if the thread is running.
pub fn read(thread: ThreadId, pid: u32, tid: u32, source: u32) -> Option<BlockedThread> {
    // The call's number and arguments, then the stack pointer and the instruction pointer.
    let call = fs::read_to_string(format!("/proc/{tid}/syscall")).ok()?;
    let mut fields = call
        .split_whitespace()
        .rev()
        .map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok());
    let (ip, sp) = (fields.next()??, fields.next()??);
    let mut stack = vec![0; MAX_COPY as usize];
    let len = fs::File::open(format!("/proc/{tid}/mem")).ok()?.read_at(&mut stack, sp).ok()?;
    stack.truncate(len);
    let saved = SavedRegisters::of_thread(tid).filter(|saved| saved.stack_pointer() == sp);
    let [fp, link] = saved.map(|it| it.frame_pointer_and_link()).unwrap_or_default();
    Some(BlockedThread {
        thread,
        pid,
        tid,
        name: procfs::thread_name(pid, tid),
        source,
        ip,
        sp,
        fp,
        link,
        stack,
    })
}
