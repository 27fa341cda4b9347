//! What all probes in a target's code do.

use aya_ebpf::{EbpfContext, helpers::generated as helper, programs::ProbeContext};
use tracer_common::{event::Block, site::Cookie, state::Thread};

use crate::{ring::header, threads};

#[inline(always)]
pub fn subject(context: &ProbeContext) -> Option<(&'static mut Thread, Cookie)> {
    // SAFETY: the helper takes the context.
    let cookie = Cookie(unsafe { helper::bpf_get_attach_cookie(context.as_ptr()) });
    let thread = threads::current()?;
    (thread.process == cookie.process()).then_some((thread, cookie))
}

#[inline(always)]
pub fn count_trap(thread: &mut Thread, cookie: Cookie) {
    let stepped = u64::from(cookie.stepped());
    thread.tally.stepped += stepped;
    thread.tally.emulated += 1 - stepped;
}

#[inline(always)]
pub fn block(thread: &Thread, kind: u16, flags: u16, address: u64) -> Block {
    let header = header(kind, flags, thread.serial);
    let calls = thread.tally.calls.wrapping_add(thread.unseen_calls) as u32;
    Block { header, address, process: thread.process, calls }
}
