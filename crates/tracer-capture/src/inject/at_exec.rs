//! Maps the shared-memory gate into a static program, which has no loader to preload it.
//!
//! We are the thread's ptracer only from just before its `exec` until the new program's first
//! instruction.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use anyhow::{Context, Result, bail};
use tracer_linux::{
    arch::PAGE_SIZE,
    binary::{
        Library,
        gate::{Role, ShmLayout},
    },
    procfs::{self, Memory},
    sys::ptrace::{self, Stop},
};

use super::{
    gate_mappings::{embedded_layout, free_address_near},
    preconditions,
    remote_syscall::{CodeCave, NewMapping, RemoteThread},
    stop_threads::POLL_INTERVAL,
    view::ProcessView,
};

/// For the thread that has called [`ptrace::seize_until_exec`] on thread `tid` of `pid`. It waits for
/// the `exec`, and has the program start in the gate, which is to use the descriptor `socket`.
///
/// The calling thread must exit afterwards, which detaches it whatever has happened.
pub fn inject_at_exec(
    pid: u32,
    tid: u32,
    socket: i64,
    layout: &ShmLayout,
    library: &Library,
    is_cancelled: &AtomicBool,
) -> Result<()> {
    wait_for_exec(pid, tid, is_cancelled)?;
    preconditions::check_seccomp(pid, true)?;
    let memory = Memory::open(pid).context("its memory cannot be opened")?;
    let mut remote = RemoteThread::new(pid, &memory);
    remote.leave_syscall()?;
    let (root, mappings) = procfs::root_and_mappings(pid)?;
    let opened = mappings.into_iter().filter_map(|it| Some((library.open(&root, &it).ok()??, it)));
    let code: Vec<_> = opened.map(|(binary, mapping)| (mapping, binary)).collect();
    let cave = CodeCave::find(
        &ProcessView { pid, task: pid, root: &root, code: &code },
        &memory,
        embedded_layout()?,
    )?;

    let (entry, len) = (ptrace::registers(pid)?.ip(), layout.end.next_multiple_of(PAGE_SIZE));
    let start = free_address_near(&procfs::lines(pid)?, entry, len)
        .next()
        .context("it has no room for the gate")?;
    let code_end = start + layout.code_end.next_multiple_of(PAGE_SIZE);
    let mapping =
        NewMapping { role: Role::SharedMemory, code: start..code_end, data: code_end..start + len };
    remote.map(&mapping, embedded_layout()?, &cave)?;
    let registers =
        ptrace::registers(pid)?.calling(start + layout.static_entry, [socket as u64, entry]);
    ptrace::set_registers(pid, registers)?;
    Ok(ptrace::detach(pid, 0)?)
}

fn wait_for_exec(pid: u32, tid: u32, is_cancelled: &AtomicBool) -> Result<()> {
    loop {
        // A thread takes over the pid at its `exec`.
        if ptrace::state(pid) == Some(Stop::Exec) {
            return Ok(ptrace::poll(Some(pid)).map(drop)?);
        }
        match ptrace::state(tid) {
            Some(Stop::Signal(signal)) => ptrace::resume(tid, signal, false)?,
            Some(Stop::Group) => ptrace::listen(tid)?,
            Some(Stop::Attached) => ptrace::resume(tid, 0, false)?,
            _ if is_cancelled.load(Relaxed) => bail!("it has ended"),
            _ => thread::sleep(POLL_INTERVAL),
        }
    }
}
