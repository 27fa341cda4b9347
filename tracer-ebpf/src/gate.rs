//! The probe on the gate's no-op, which only the calls that it reports pass.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use tracer_common::{
    event::{flag, kind},
    gate::report,
    sampler::Mean,
    site::{Op, Site},
    state::{Call, Counter, Thread},
};

use crate::{
    arch::Registers,
    heap,
    kernel::read_user,
    maps::{config, count},
    probe::subject,
};

#[uprobe]
pub fn gate_report(context: ProbeContext) -> u32 {
    let Some((thread, _)) = subject(&context) else { return 0 };
    let [what, address, size, mean, sp, fp, ..] = Registers::of(&context).arguments();
    let says = |bits| what & bits != 0;
    thread.tally.emulated += 1;
    thread.unseen_calls += u64::from(says(report::MOVED_ON));
    // Unless it reports every call, the gate has the set of sampled blocks, and we need none.
    let filtered = config!(every_block) == 0 && config!(pools) == 0;
    let release = |thread: &Thread, kind| match filtered {
        true => heap::report_free(thread, address, kind),
        false => heap::release(thread, address, kind),
    };
    if says(report::FREE) {
        release(thread, kind::FREE);
        return 0;
    }
    // Inside a call of an allocator that has probes instead.
    if heap::is_nested(&thread.call, sp) {
        return 0;
    }
    if says(report::RELEASE) {
        thread.call.pointer = address;
        thread.call.released = release(thread, kind::RELEASE).into();
        return 0;
    }
    if says(report::FREED | report::KEPT) && thread.call.released != 0 {
        thread.call.flags = if filtered { flag::GATED } else { 0 };
        heap::settle(thread, says(report::FREED));
    }
    if says(report::UNTRACKED) {
        count(Counter::UntrackedBlocks);
    }
    let (sample, backing) = match says(report::UNDECIDED) {
        true => heap::decide(thread, size, sp),
        false => (says(report::SAMPLED).then_some(Mean(mean)), 0),
    };
    let allocator = (what >> report::ALLOCATOR_SHIFT) as u8;
    thread.call = Call {
        sp,
        return_address: read_user(sp),
        cookie: Site { allocator, ..Site::new(Op::Alloc) }.cookie(0).0,
        pointer: 0,
        size,
        mean: sample.map_or(0, |mean| mean.0),
        sampled: sample.is_some().into(),
        flags: if says(report::SAMPLED) { flag::GATED } else { 0 },
        released: 0,
        backing,
    };
    heap::finish(thread, address, fp);
    0
}
