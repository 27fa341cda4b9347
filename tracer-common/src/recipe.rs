//! What a sampling program is to do for one event.

/// The stand-in that the loader replaces with an event's [`Recipe`].
pub const RECIPE: u32 = 0x7ace_0003;
/// The most members of a group.
pub const GROUP_SIZE: usize = 4;

/// The index of the event's source in the low byte, and flags above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe(pub u32);

impl Recipe {
    pub const USER_FRAMES: u32 = 1 << 8;
    pub const KERNEL_FRAMES: u32 = 1 << 9;
    /// Weigh a sample by the thread's CPU time since its last one, not by the event's period.
    pub const RUN_TIME: u32 = 1 << 10;
    /// No sample: a page fault is about to be handled.
    pub const FAULT_BEGINS: u32 = 1 << 11;
    /// Weigh a sample by the size of the page that the fault brought in.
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
