//! Reports the system calls that change a process's address space, each with its stack.

use tracer_common::{
    event::{MID_FUNCTION, Region, call, flag, kind},
    state::{Counter, Thread},
};

use crate::{
    arch::{SYS_BRK, SYS_MADVISE, SYS_MMAP, SYS_MREMAP, SYS_MUNMAP, Syscall},
    kernel::{Task, now, read},
    maps::{config, count},
    ring::{emit_block, header},
    stack::{self, StackStart},
    threads,
};

/// `MADV_DONTNEED`, `MADV_FREE`, `MADV_REMOVE` and `MADV_DONTNEED_LOCKED`, as bits.
const RELEASING_ADVICE: u64 = 1 << 4 | 1 << 8 | 1 << 9 | 1 << 24;

#[inline(always)]
pub fn on_syscall_entry(number: u64) {
    if config!(mappings) != 0
        && matches!(number, SYS_MUNMAP | SYS_MREMAP | SYS_BRK)
        && let Some(thread) = threads::current()
    {
        thread.syscall_began = now();
        thread.old_break = read(Task::current().memory(), config!(offsets.mm_break));
    }
}

/// The [`call`] constant for this system call, or `None` if the call is not reported. `munmap` and
/// executable mappings are always reported, since they change which code is mapped.
#[inline(always)]
pub fn kind_of(syscall: Syscall, number: u64, maps_code: bool) -> Option<u32> {
    Some(match number {
        SYS_MUNMAP => call::MUNMAP,
        SYS_MMAP if maps_code => call::MMAP,
        _ if config!(mappings) == 0 => return None,
        SYS_MMAP => call::MMAP,
        SYS_MREMAP => call::MREMAP,
        SYS_BRK if syscall.argument(0) != 0 => call::BRK,
        SYS_MADVISE if RELEASING_ADVICE.unbounded_shr(syscall.argument(2) as u32) & 1 != 0 => {
            call::MADVISE
        }
        _ => return None,
    })
}

#[inline(never)]
pub fn report(thread: &mut Thread, syscall: Syscall, call: u32, result: u64) {
    let (started, mut arguments) = (now(), core::array::from_fn(|index| syscall.argument(index)));
    if call == call::BRK {
        arguments[0] = thread.old_break;
    }
    let event = |flags| {
        let header = header(kind::REGION, flags | flag::MID_FUNCTION, thread.serial);
        Region {
            header,
            process: thread.process,
            call,
            arguments,
            result,
            began: thread.syscall_began,
        }
    };
    let written = if config!(mappings) != 0 {
        let start =
            StackStart { ip: syscall.ip(), sp: syscall.sp(), fp: syscall.fp(), tag: MID_FUNCTION };
        stack::emit_with(thread, &start, event)
    } else {
        emit_block(&event(0))
    };
    thread.counters.copying += now() - started;
    if !written {
        count(Counter::LostLifecycle);
    }
}
