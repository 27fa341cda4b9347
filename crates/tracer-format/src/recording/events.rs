//! The records of perf events.

use serde::{Deserialize, Serialize};

use crate::ids::{Nanos, ProcessId, StackId, ThreadId};

stored! {
    /// A perf event that is sampled, numbered in the order of these records.
    pub struct Source {
        pub name: String,
        pub measure: Measure,
        /// Kernel frames were wanted, but the kernel hides its symbols.
        pub kernel_frames_denied: bool,
    }

    #[derive(Copy)]
    pub enum Measure {
        /// Nanoseconds on a CPU.
        Cpu,
        /// Nanoseconds off the CPU.
        OffCpu,
        /// Bytes first touched.
        Faults,
        Count,
        /// Taken branches, each as a stack of its origin and its target.
        Branches,
    }

    /// What a source added since the last tick.
    pub struct Samples {
        pub process: ProcessId,
        pub time: Nanos,
        pub source: u32,
        pub weights: Vec<Weight>,
    }

    pub struct Weight {
        pub thread: ThreadId,
        pub stack: StackId,
        pub value: u64,
    }

    /// The values that a tracepoint's field had since the last tick.
    pub struct Fields {
        pub process: ProcessId,
        pub source: u32,
        pub field: String,
        pub values: Vec<FieldValue>,
    }

    pub struct FieldValue {
        /// `None` sums up the values beyond the limit on distinct values.
        pub value: Option<String>,
        pub hits: u64,
    }

    /// Samples of perf events that were lost since the last such record.
    pub struct SampleLosses {
        pub samples: u64,
    }
}
