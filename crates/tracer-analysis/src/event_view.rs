//! The views of perf events: where threads compute, wait and touch memory.

use std::sync::LazyLock;

use tracer_format::{
    ids::{StackId, ThreadId},
    model::{Model, Place, Process},
    recording::{Measure, Origin, Source},
};

/// Substrings of the names of the kernel functions that handle the tracer's probes.
const PROBE_HANDLERS: [&str; 6] =
    ["exc_int3", "exc_debug", "uprobe", "uretprobe", "bpf_trace_run", "trace_syscall_e"];
/// Prefixes of the kernel functions between a tracepoint and the tracer's eBPF program.
const TRACEPOINT_DISPATCH: [&str; 7] = [
    "bpf_",
    "__bpf_",
    "__traceiter_",
    "perf_trace_",
    "trace_call_bpf",
    "perf_call_bpf",
    "[kernel]",
];

static TRACER: LazyLock<Place> = LazyLock::new(|| Place::marker("[tracer probes]"));

/// The view of one perf event, or of on-CPU and off-CPU time together.
pub struct EventView<'a> {
    pub name: String,
    sources: Vec<IndexedSource<'a>>,
    /// The tracer was the ptracer, as under `run`, so ptrace stops are its overhead.
    ptraced: bool,
}

/// A source with its index in the model.
#[derive(Clone, Copy)]
struct IndexedSource<'a> {
    index: u32,
    source: &'a Source,
}

/// A tracepoint's field, and its values from the most frequent down. `None` stands for the rest.
pub type Field<'a> = (&'a str, Vec<(Option<&'a str>, u64)>);

/// What one thread did from one stack.
pub struct Line<'a> {
    pub thread: ThreadId,
    pub places: Vec<&'a Place>,
    /// Microseconds, bytes or a count.
    pub value: u64,
    pub waiting: bool,
}

/// As it is typed after `--view`.
fn view_name(source: &Source) -> String {
    match source.measure {
        Measure::Cpu | Measure::OffCpu | Measure::Faults => source.name.clone(),
        Measure::Count | Measure::Branches => format!("event:{}", source.name),
    }
}

impl<'a> EventView<'a> {
    /// One view for each source, and `wall` if both on-CPU and off-CPU time were recorded.
    pub fn all(model: &'a Model) -> Vec<Self> {
        let sources =
            || (0..).zip(&model.sources).map(|(index, source)| IndexedSource { index, source });
        let first = model.processes().next().filter(|_| model.scope.is_none());
        let ptraced = first.is_some_and(|first| first.origin != Origin::Attached);
        let mut all: Vec<_> = sources()
            .map(|it| Self { name: view_name(it.source), sources: vec![it], ptraced })
            .collect();
        let times: Vec<_> = sources()
            .filter(|it| matches!(it.source.measure, Measure::Cpu | Measure::OffCpu))
            .collect();
        all.extend((times.len() == 2).then(|| Self {
            name: "wall".into(),
            sources: times,
            ptraced,
        }));
        all
    }

    pub fn find(model: &'a Model, name: &str) -> Option<Self> {
        Self::all(model).into_iter().find(|view| view.name == name)
    }

    /// What the view measures, in plain words.
    pub fn title(&self) -> String {
        match self.sources[0].source {
            _ if self.sources.len() > 1 => "Time on a CPU and waiting".into(),
            Source { measure: Measure::Cpu, .. } => "Time on a CPU".into(),
            Source { measure: Measure::OffCpu, .. } => "Time spent waiting".into(),
            Source { measure: Measure::Faults, .. } => "Memory brought in by page faults".into(),
            Source { measure: Measure::Branches, .. } => "Branches taken".into(),
            Source { measure: Measure::Count, name, .. } => format!("Number of {name} events"),
        }
    }

    /// Whether its values come from samples. Waits, faults and tracepoints are recorded one by one. A
    /// recording does not have the period of another event, so that counts as sampled.
    pub fn is_estimated(&self) -> bool {
        self.sources.iter().any(|IndexedSource { source, .. }| match source.measure {
            Measure::Cpu | Measure::Branches => true,
            Measure::OffCpu | Measure::Faults => false,
            Measure::Count => !source.name.contains(':'),
        })
    }

    pub fn is_time(&self) -> bool {
        matches!(self.sources[0].source.measure, Measure::Cpu | Measure::OffCpu)
    }

    pub fn is_bytes(&self) -> bool {
        self.sources[0].source.measure == Measure::Faults
    }

    pub fn unit(&self) -> &'static str {
        match (self.is_time(), self.is_bytes()) {
            (true, _) => "microseconds",
            (_, true) => "bytes",
            _ => "count",
        }
    }

    pub fn kernel_frames_denied(&self) -> bool {
        self.sources.iter().any(|it| it.source.kernel_frames_denied)
    }

    pub fn fields(&self, process: &'a Process) -> Vec<Field<'a>> {
        let index = self.sources[0].index;
        let fields = process.fields.range((index, String::new())..);
        let fields =
            fields.take_while(|((source, _), _)| *source == index).map(|((_, field), values)| {
                let mut values: Vec<_> =
                    values.iter().map(|(value, &hits)| (value.as_deref(), hits)).collect();
                values.sort_by_key(|&(_, hits)| std::cmp::Reverse(hits));
                (field.as_str(), values)
            });
        fields.collect()
    }

    /// A stack without the tracer's own frames, or a marker if its time is the tracer's overhead.
    pub fn places(&self, model: &'a Model, measure: Measure, stack: StackId) -> Vec<&'a Place> {
        let mut places = model.stacks.places(stack);
        let is_dispatch = |it: &mut &Place| {
            it.in_kernel() && TRACEPOINT_DISPATCH.iter().any(|name| it.name.starts_with(name))
        };
        while measure != Measure::Cpu && places.len() > 1 && places.pop_if(is_dispatch).is_some() {}
        let passes = |name: &&str| places.iter().any(|it| it.in_kernel() && it.name.contains(name));
        // Job control stops a thread in the same function.
        let stopped = self.ptraced && passes(&"ptrace_stop") && !passes(&"do_jobctl_trap");
        if self.is_time() && (stopped || PROBE_HANDLERS.iter().any(passes)) {
            vec![&TRACER]
        } else {
            places
        }
    }

    pub fn lines(&self, model: &'a Model, process: &'a Process) -> Vec<Line<'a>> {
        let entries = self.sources.iter().flat_map(|&IndexedSource { index, source }| {
            let from = process.profile.range((index, ThreadId(0), StackId(0))..);
            from.take_while(move |((of, ..), _)| *of == index).map(|entry| (source.measure, entry))
        });
        let lines = entries.filter_map(|(measure, (&(_, thread, stack), &value))| {
            let places = self.places(model, measure, stack);
            let value = if self.is_time() { value.saturating_add(500) / 1000 } else { value };
            (value > 0).then_some(Line {
                thread,
                places,
                value,
                waiting: measure == Measure::OffCpu,
            })
        });
        lines.collect()
    }
}
