//! Tells a sampling program what to record for one perf event.

/// A placeholder in the eBPF code, which the loader replaces with an event's [`SampleConfig`].
pub const SAMPLE_CONFIG_PLACEHOLDER: u32 = 0x7ace_0003;
/// The maximum number of events in a perf event group.
pub const GROUP_SIZE: usize = 4;

/// The index of the event's source in the low byte, and flags above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleConfig(pub u32);

impl SampleConfig {
    pub const USER_FRAMES: u32 = 1 << 8;
    pub const KERNEL_FRAMES: u32 = 1 << 9;
    /// Weight a sample by the thread's CPU time since its previous sample, instead of by the
    /// event's period.
    pub const RUN_TIME: u32 = 1 << 10;
    /// The event marks the start of a page fault, and produces no sample.
    pub const FAULT_BEGINS: u32 = 1 << 11;
    /// Weight a sample by the size of the page that the fault allocated.
    pub const FAULT_ENDS: u32 = 1 << 12;
    pub const GROUP: u32 = 1 << 13;
    pub const BRANCHES: u32 = 1 << 14;

    pub const fn source(self) -> u32 {
        self.0 & 0xff
    }

    pub const fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}
