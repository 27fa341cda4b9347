//! The gate. `cargo xtask build-gate` builds it into the library that `tracer` embeds.
//!
//! It runs inside allocator calls, so it allocates nothing, takes no lock and leaves `errno` alone.
//! It may be mapped without a loader, so outside `preload` it has no thread-local storage, no
//! relocation and no variable that begins as anything but zero.
#![cfg_attr(not(test), no_std)]

#[cfg(feature = "image")]
mod calls;
pub mod filter;
#[cfg(feature = "image")]
mod preload;
pub mod threads;
#[cfg(feature = "image")]
mod x86_64;

#[cfg(feature = "image")]
// SAFETY: it is all atomic integers.
static MEMORY: tracer_common::gate::Memory = unsafe { core::mem::zeroed() };

/// A test of the library's imports fails if any code can get here.
#[cfg(all(feature = "image", not(test)))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn the_gate_must_not_panic() -> !;
    }
    the_gate_must_not_panic()
}

#[cfg(test)]
fn fresh_memory() -> Box<tracer_common::gate::Memory> {
    // SAFETY: it is all atomic integers.
    unsafe { Box::new_zeroed().assume_init() }
}
