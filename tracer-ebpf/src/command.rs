//! The program that the loader runs itself, to change state or to place an event in the ring.

use aya_ebpf::programs::RawTracePointContext;
use tracer_common::{
    event::{Block, Header, kind},
    state::{BlockKey, command},
};

use crate::{
    kernel::{Task, now},
    maps::{BLOCKS, EVENTS, PROCESSES, STOPPED, next_serial},
    ring::QUIET,
};

/// Declared by hand, since aya's macro throws the result away.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
pub fn run_command(context: *mut core::ffi::c_void) -> u32 {
    let context = RawTracePointContext::new(context);
    let [name, first, second, third, fourth] = core::array::from_fn(|at| context.arg::<u64>(at));
    match name {
        command::INIT => Task::current().adopt_namespace(),
        command::ENROLL => {
            let process = next_serial();
            return PROCESSES.insert(first as u32, process, 0).map_or(0, |()| process);
        }
        command::EMIT => return emit(first as u16, second, third, fourth, || true),
        command::FORGET => {
            let key = BlockKey { process: first, address: second };
            return emit(kind::FORGET, first, second, now(), || BLOCKS.remove(key).is_ok());
        }
        command::STOP => STOPPED.set(1),
        _ => return 0,
    }
    1
}

/// `act` runs only once there is room to report it, and says whether there is anything to report.
#[inline(always)]
fn emit(kind: u16, process: u64, address: u64, time: u64, act: impl FnOnce() -> bool) -> u32 {
    let Some(mut entry) = EVENTS.reserve::<Block>(0) else { return 0 };
    let header = Header { kind, flags: 0, thread: 0, time };
    entry.write(Block { header, address, process: process as u32, calls: 0 });
    if act() {
        entry.submit(QUIET);
    } else {
        entry.discard(QUIET);
    }
    1
}
