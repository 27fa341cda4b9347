//! What the user has asked a capture to do.

use tracer_common::sampler::Mean;
use tracer_format::recording::Sampling;

use crate::allocator::pool;

/// The perf events to sample, and how to sample them.
#[derive(Clone, Debug, Default)]
pub struct PerfRequest {
    pub events: Vec<String>,
    pub frequency: Option<u64>,
    pub period: Option<u64>,
    pub user_only: bool,
    pub kernel_only: bool,
    pub branches: bool,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub sampling: Sampling,
    pub engine: EngineChoice,
    pub inspect: Inspect,
    pub events: PerfRequest,
    pub pools: Vec<pool::Spec>,
    /// Record the stack of each mapping, and find out which of its pages are resident.
    pub mappings: bool,
    /// The most frames kept of a stack.
    pub depth: u32,
    /// The share of one core that tracing may cost a process.
    pub max_overhead: Option<f64>,
    /// The size of the stack ring in bytes. The other buffers are sized from it.
    pub buffer: u32,
    pub max_tracked: u32,
    /// [`Sampling::All`] turns into sampling once more than `max_tracked` blocks are live.
    pub thins_exact_trace: bool,
    pub max_threads: u32,
    pub seed: u64,
    /// The targets will be started by [`Capture::launch`](crate::Capture::launch).
    pub launching: bool,
    /// With eBPF, the tracer is the command's ptracer only until its libraries are mapped.
    pub releases_command: bool,
    /// The targets will be found by [`Capture::search`](crate::Capture::search).
    pub searching: bool,
    /// Attach as on a kernel without multi-uprobe links.
    pub perf_links: bool,
    /// Do without return probes, as on a kernel where they are unsafe.
    pub no_return_probes: bool,
    /// Attach programs that do nothing, to measure what the traps alone cost.
    pub empty_probes: bool,
}

impl Settings {
    /// Settings for a capture whose backend is not a real one.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn for_tests(sampling: Sampling) -> Self {
        Self {
            sampling,
            engine: EngineChoice::Auto,
            inspect: Inspect::Never,
            events: PerfRequest::default(),
            pools: Vec::new(),
            mappings: true,
            depth: 8,
            max_overhead: None,
            buffer: 1 << 20,
            max_tracked: 1 << 20,
            thins_exact_trace: false,
            max_threads: 64,
            seed: 0,
            launching: false,
            releases_command: false,
            searching: false,
            perf_links: false,
            no_return_probes: false,
            empty_probes: false,
        }
    }

    /// The mean bytes between samples that a process starts with.
    pub(crate) fn first_mean(&self) -> Mean {
        match self.sampling {
            Sampling::Every(mean) => Mean::from_bytes(mean),
            _ => Mean::EVERY_BLOCK,
        }
    }
}

/// The value of `--engine`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineChoice {
    Auto,
    Probe,
    Gate,
}

/// When the heap of a process is inspected at the end of its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inspect {
    /// Where that is quick and does not disturb the process.
    Auto,
    Always,
    Never,
}
