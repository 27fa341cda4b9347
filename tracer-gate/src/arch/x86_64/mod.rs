//! x86-64.

#[cfg(feature = "image")]
mod entry_points;
#[cfg(feature = "image")]
mod sampling;
#[cfg(feature = "shm-image")]
mod shm;
#[cfg(feature = "shm-image")]
mod shm_entry_points;

use core::arch::asm;

#[cfg(feature = "image")]
pub use self::sampling::*;
#[cfg(feature = "shm-image")]
pub use self::shm::*;

#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the psABI requires `fs:[0]` to hold the thread pointer in every thread.
    unsafe {
        asm!("mov {}, fs:[0]", out(reg) pointer, options(nostack, readonly, preserves_flags))
    };
    pointer
}
