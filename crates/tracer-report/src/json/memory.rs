//! A process's resident memory, and its cgroup's.

use serde_json::{Map, Value, json};
use tracer_analysis::Assessment;
use tracer_format::model::Process;

use super::seconds;

const MAX_POINTS: usize = 200;

pub fn resident(process: &Process, assessment: &Assessment) -> Value {
    let Some((first, last)) = process.memory.first().zip(process.memory.last()) else {
        return Value::Null;
    };
    let growth = assessment.accounting.map(|it| {
        let parts = it.parts().map(|part| (part.key, part.bytes));
        [("total", it.total)]
            .into_iter()
            .chain(parts)
            .map(|(key, bytes)| (key.into(), bytes.into()))
            .collect::<Map<_, _>>()
    });
    // Keep the highest reading of each chunk, so that downsampling hides no spike.
    let runs = process.memory.chunks(process.memory.len().div_ceil(MAX_POINTS));
    let history = runs.filter_map(|run| run.iter().max_by_key(|it| it.resident));
    json!({
        "first": first.resident,
        "last": last.resident,
        "peak": tracer_analysis::peak_resident(process),
        "growth": growth,
        "history": history.map(|it| json!([seconds(it.time), it.resident])).collect::<Value>(),
    })
}

pub fn cgroup(process: &Process) -> Value {
    let readings = tracer_analysis::cgroup_readings(process);
    let Some(((_, first), (_, last))) = readings.first().zip(readings.last()) else {
        return Value::Null;
    };
    json!({
        "first_usage": first.usage,
        "usage": last.usage,
        "limit": last.limit,
        "anonymous": last.anonymous,
        "file": last.file,
        "shared": last.shared,
        "kernel": last.kernel,
        "seconds_left": tracer_analysis::time_left(process).map(seconds),
    })
}
