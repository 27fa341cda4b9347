//! Feeds the fuzzer's bytes to the decoder as if they were records of the rings.

use tracer_common::event as raw;
use tracer_format::recording::{Measure, Source};

use super::{
    decode::{self, Decoded},
    perf::PerfPlan,
    serials::Serials,
};
use crate::{
    Sink,
    backend::PerfSources,
    event::{Fact, Kind},
};

/// Decodes each record, padded with zeros. An event's stack copy is the record that follows it.
pub fn feed<'a>(mut records: impl Iterator<Item = &'a [u8]>, sink: &mut dyn Sink) {
    let whole = |bytes: &[u8]| [bytes, &[0; size_of::<raw::FileMap>()]].concat();
    let plan = PerfPlan { sources: perf_sources().sources, ..PerfPlan::default() };
    let mut serials = Serials::default();
    while let Some(record) = records.next() {
        decode::untraced_exec(record);
        let decoded = decode::event(&whole(record), 0, &plan, &mut serials);
        let Some(Decoded { mut event, stack, .. }) = decoded else { continue };
        // Keep times within what a real clock gives, and keep the stages from reading real
        // processes.
        event.time %= 1 << 60;
        match &mut event.kind {
            Kind::Map { pid, .. } => *pid = 0,
            Kind::PerfSample(hit) => hit.kernel.clear(),
            _ => {}
        }
        let copy = stack.and_then(|_| records.next()).map(whole);
        sink.event(event, copy.as_deref().and_then(decode::stack));
    }
    sink.input(Fact::End(0).into());
    sink.flush(None);
}

pub fn perf_sources() -> PerfSources {
    let all = [("cpu", Measure::Cpu), ("off-cpu", Measure::OffCpu), ("faults", Measure::Faults)];
    let source = |(name, measure): (&str, _)| Source {
        name: name.into(),
        measure,
        kernel_frames_denied: false,
    };
    PerfSources { sources: all.map(source).into(), whole_cpu: Some(0) }
}
