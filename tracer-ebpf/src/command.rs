//! The program that user space runs by a system call, to change the state in the kernel.

use aya_ebpf::{bindings::BPF_NOEXIST, programs::RawTracePointContext};
use tracer_common::{
    event::{Block, Header, kind},
    state::{BlockKey, Counter, command},
};

use crate::{
    kernel::{Task, now},
    maps::{BLOCKS, EVENTS, PROCESSES, STOPPED, count, next_serial},
    ring::{QUIET, has_room},
    seccomp,
};

/// Declared by hand, since aya's macro throws the result away.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub fn run_command(context: *mut core::ffi::c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    let [name, first, second] = core::array::from_fn(|at| context.arg::<u64>(at));
    match name {
        command::INIT => Task::current().adopt_namespace(),
        command::SERIAL => return next_serial(),
        command::ENROLL => {
            return PROCESSES
                .insert(first as u32, second as u32, BPF_NOEXIST.into())
                .is_ok()
                .into();
        }
        command::FORGET if !has_room() => return 0,
        command::FORGET => {
            let key = BlockKey { process: first, address: second };
            if BLOCKS.remove(key).is_ok() && !report_forgotten(key) {
                count(Counter::LostFrees);
            }
        }
        command::COPY_FILTER => return seccomp::copy_filter(first).unwrap_or(0),
        command::STOP => STOPPED.set(1),
        _ => return 0,
    }
    1
}

#[inline(always)]
fn report_forgotten(BlockKey { process, address }: BlockKey) -> bool {
    let header = Header { kind: kind::FORGET, flags: 0, thread: 0, time: now() };
    EVENTS
        .output::<Block>(Block { header, address, process: process as u32, calls: 0 }, QUIET)
        .is_ok()
}
