//! The probe on the gate's no-op instruction. The gate executes that instruction only for the
//! allocator calls that it reports.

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
    heap::{self, Decision},
    kernel::read_user,
    maps::{config, count},
    probe::{Probe, current_probe},
};

#[uprobe]
pub fn gate_report(context: ProbeContext) -> u32 {
    let Some(Probe { thread, .. }) = current_probe(&context) else { return 0 };
    let [report_bits, address, size, mean, sp, fp, ..] = Registers::of(&context).arguments();
    let has_bits = |bits| report_bits & bits != 0;
    thread.counters.emulated += 1;
    thread.unreported_calls += u64::from(has_bits(report::ALLOCATED_SINCE_SAMPLE));
    // The gate filters frees by its own set of sampled blocks, unless it reports every call.
    // `BLOCKS` is not needed then.
    let filtered = config!(every_block) == 0 && config!(pools) == 0;
    let release = |thread: &Thread, kind| match filtered {
        true => heap::report_free(thread, address, kind),
        false => heap::release(thread, address, kind),
    };
    if has_bits(report::FREE) {
        release(thread, kind::FREE);
        return 0;
    }
    // The call is nested in a call of another allocator, which is traced by uprobes.
    if heap::is_nested(&thread.call, sp) {
        return 0;
    }
    if has_bits(report::RELEASE) {
        thread.call.pointer = address;
        thread.call.released = release(thread, kind::RELEASE).into();
        return 0;
    }
    if has_bits(report::FREED | report::KEPT) && thread.call.released != 0 {
        thread.call.flags = if filtered { flag::GATED } else { 0 };
        heap::report_realloc_outcome(thread, has_bits(report::FREED));
    }
    if has_bits(report::UNTRACKED) {
        count(Counter::UntrackedBlocks);
    }
    let Decision { sample, enclosing_pool } = match has_bits(report::UNDECIDED) {
        true => heap::decide_sampling(thread, size, sp),
        false => {
            Decision { sample: has_bits(report::SAMPLED).then_some(Mean(mean)), enclosing_pool: 0 }
        }
    };
    let allocator = (report_bits >> report::ALLOCATOR_SHIFT) as u8;
    thread.call = Call {
        sp,
        return_address: read_user(sp),
        cookie: Site { allocator, ..Site::new(Op::Alloc) }.cookie(0).0,
        pointer: 0,
        size,
        mean: sample.map_or(0, |mean| mean.0),
        sampled: sample.is_some().into(),
        flags: if has_bits(report::SAMPLED) { flag::GATED } else { 0 },
        released: 0,
        enclosing_pool,
    };
    heap::finish(thread, address, fp);
    0
}
