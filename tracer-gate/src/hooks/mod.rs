//! Handles the calls that a trampoline leads to the gate.

pub mod exact;
mod exec;
pub mod exit;
mod heap;
mod mappings;
pub mod objects;
mod tasks;

use core::sync::atomic::Ordering::Relaxed;

use tracer_common::shm::{hook::kind, socket::option};

use super::process::{self, INHERITED};
use crate::arch::{self, Call, nr};

/// What becomes of a hooked call when the gate returns.
#[derive(PartialEq, Eq)]
enum Next {
    /// It goes on in the function, as if it had not been hooked.
    Continue,
    /// The gate has called the function, and `Call::result` is its result.
    Return,
    /// It goes on in the function after [`exit::handle`], which needs registers that a [`Call`] lacks.
    Exit,
}

/// Returns the address at which the call continues, or zero if it is complete.
pub extern "C" fn handle(call: &mut Call) -> u64 {
    let next = match call.hook.kind {
        kind::FREE => heap::free(call),
        kind::ALLOCATE => heap::allocate(call),
        _ => handle_rare(call),
    };
    match next {
        Some(Next::Return) => 0,
        Some(Next::Exit) => arch::exit_entry as *const () as u64,
        _ => call.hook.original,
    }
}

/// Here and in the hooks, `None` stands for [`Next::Continue`] because the gate is not recording.
#[inline(never)]
fn handle_rare(call: &mut Call) -> Option<Next> {
    // libc maps memory before it has set the thread pointer of a static program.
    if !INHERITED.is_on.load(Relaxed)
        || !INHERITED.has_thread_pointer.load(Relaxed) && !arch::has_thread_pointer()
    {
        return None;
    }
    INHERITED.has_thread_pointer.store(true, Relaxed);
    // From here on, libc's `syscall` is handled as the function that it stands for.
    let (kind, first) = match call.hook.kind {
        kind::SYSCALL => (kind_of_syscall(call.argument(0))?, 1),
        kind => (kind, 0),
    };
    let arguments = Arguments { first };
    // The tracer finds the children and the new programs of such a process by itself.
    if process::has_option(option::ATTACHED) && matches!(kind, kind::FORK..=kind::FEXECVE) {
        return None;
    }
    match kind {
        kind::POOL_TAKE => heap::pool_take(call),
        kind::POOL_GIVE => heap::pool_give(call),
        kind::MMAP..=kind::BRK => mappings::change(call, kind, arguments),
        kind::LOADER => mappings::code_changed(),
        kind::EXECVE..=kind::FEXECVE => exec::exec(call, kind, arguments),
        _ => tasks::handle(call, kind, arguments),
    }
}

/// Finds a system call's arguments among those of a hooked function.
#[derive(Clone, Copy)]
struct Arguments {
    first: usize,
}

impl Arguments {
    fn get(self, call: &Call, index: usize) -> u64 {
        call.argument(self.first + index)
    }
}

/// Stands for the `seccomp` system call, for which libc has no function.
const SECCOMP: u32 = u32::MAX;

fn kind_of_syscall(number: u64) -> Option<u32> {
    Some(match u32::try_from(number).ok()? {
        nr::MMAP => kind::MMAP,
        nr::MUNMAP => kind::MUNMAP,
        nr::MREMAP => kind::MREMAP,
        nr::MADVISE => kind::MADVISE,
        nr::BRK => kind::BRK,
        nr::PRCTL => kind::PRCTL,
        nr::EXECVE => kind::EXECVE,
        nr::EXECVEAT => kind::EXECVEAT,
        nr::EXIT => kind::THREAD_EXIT,
        nr::EXIT_GROUP => kind::EXIT,
        nr::SECCOMP => SECCOMP,
        _ => return None,
    })
}
