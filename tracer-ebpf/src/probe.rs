//! Helpers shared by all uprobes on a traced process.

use aya_ebpf::{EbpfContext, helpers::generated as helper, programs::ProbeContext};
use tracer_common::{event::Block, site::Cookie, state::Thread};

use crate::{ring::header, threads};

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
}

#[inline(always)]
pub fn block_event(thread: &Thread, kind: u16, flags: u16, address: u64) -> Block {
    let header = header(kind, flags, thread.serial);
    let calls = thread.counters.calls.wrapping_add(thread.unreported_calls) as u32;
    Block { header, address, process: thread.process, calls }
}
