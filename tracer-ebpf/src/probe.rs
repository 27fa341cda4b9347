//! Helpers shared by all uprobes on a traced process.

use aya_ebpf::{EbpfContext, helpers::generated as helper, programs::ProbeContext};
use tracer_common::{
    event::{Block, ThreadCost, kind},
    site::Cookie,
    state::Thread,
};

use crate::{
    kernel::Task,
    maps::{EVENTS, config},
    ring::{QUIET, WAKE, has_room, header, without_preemption},
    threads,
};

/// A thread reports its counters after this many traps, which take about a tenth of a millisecond.
const TRAPS_PER_REPORT: u64 = 128;
const TRAPS_PER_WAKE_UP: u64 = 16 * TRAPS_PER_REPORT;

/// The thread that hit a probe, and the probe's cookie.
pub struct Probe {
    pub thread: &'static mut Thread,
    pub cookie: Cookie,
}

/// Returns `None` if the current thread is not in the process that the probe was attached for.
#[inline(always)]
pub fn current_probe(context: &ProbeContext) -> Option<Probe> {
    // SAFETY: the helper takes the context.
    let cookie = Cookie(unsafe { helper::bpf_get_attach_cookie(context.as_ptr()) });
    let thread = threads::current()?;
    (thread.process == cookie.process()).then_some(Probe { thread, cookie })
}

#[inline(always)]
pub fn count_trap(thread: &mut Thread, cookie: Cookie) {
    let stepped = u64::from(cookie.stepped());
    thread.counters.stepped += stepped;
    thread.counters.emulated += 1 - stepped;
    let traps = thread.counters.stepped + thread.counters.emulated;
    if config!(guarded) != 0 && traps.is_multiple_of(TRAPS_PER_REPORT) {
        report_cost(thread, if traps.is_multiple_of(TRAPS_PER_WAKE_UP) { WAKE } else { QUIET });
    }
}

/// The counters are totals, so the next report makes up for one that is lost.
#[inline(never)]
fn report_cost(thread: &Thread, wake: u64) {
    let header = header(kind::THREAD_COST, 0, thread.serial);
    let event = ThreadCost {
        header,
        process: thread.process.into(),
        run_delay: Task::current().run_delay(),
        counters: thread.counters,
    };
    if has_room() {
        let _ = without_preemption(|| EVENTS.output::<ThreadCost>(&event, wake));
    }
}

#[inline(always)]
pub fn block_event(thread: &Thread, kind: u16, flags: u16, address: u64) -> Block {
    let header = header(kind, flags, thread.serial);
    let calls = thread.counters.calls as u32;
    Block { header, address, process: thread.process, calls }
}
