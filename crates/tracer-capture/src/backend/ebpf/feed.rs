//! Takes the place of the rings, for the fuzzer.

use tracer_common::event as raw;
use tracer_format::recording::{Measure, Source};

use super::{decode, perf::Plan};
use crate::event::{Fact, Kind, Sink};

/// Decodes each record, filled up with zeros. An event's stack copy is the record behind it.
pub fn feed<'a>(mut records: impl Iterator<Item = &'a [u8]>, sink: &mut dyn Sink) {
    let whole = |bytes: &[u8]| [bytes, &[0; size_of::<raw::FileMap>()]].concat();
    let plan = Plan { sources: sources(), ..Plan::default() };
    while let Some(record) = records.next() {
        decode::stranger(record);
        let Some((mut event, tag)) = decode::event(&whole(record), 0, &plan) else { continue };
        // The kernel's clock has not run for centuries, and no real process or kernel is to be read.
        event.time %= 1 << 60;
        match &mut event.kind {
            Kind::Map { pid, .. } => *pid = 0,
            Kind::Hit(hit) => hit.kernel.clear(),
            _ => {}
        }
        let copy = tag.and_then(|_| records.next()).map(whole);
        sink.event(event, copy.as_deref().and_then(decode::stack));
    }
    sink.input(Fact::End(0).into());
    sink.flush(None);
}

pub fn sources() -> Vec<Source> {
    let all = [("cpu", Measure::Cpu), ("off-cpu", Measure::OffCpu), ("faults", Measure::Faults)];
    all.map(|(name, measure)| Source { name: name.into(), measure, kernel_frames_denied: false })
        .into()
}
