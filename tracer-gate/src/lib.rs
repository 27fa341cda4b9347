//! The gate: the code that runs inside a target process and samples its allocator calls. `cargo
//! xtask build-gate` builds it into the shared library that `tracer` embeds.
//! [`tracer_common::gate`] defines its memory layout and its terms.
//!
//! The gate runs inside allocator calls, so it must not allocate, take a lock or change `errno`. It
//! may be mapped without a dynamic loader, so outside `preload` it must not use thread-local
//! storage, relocations, or variables with a nonzero initial value.
#![cfg_attr(not(test), no_std)]

#[cfg(any(feature = "image", feature = "shm-image"))]
mod arch;
#[cfg(feature = "image")]
mod calls;
pub mod filter;
#[cfg(feature = "image")]
mod preload;
#[cfg(feature = "shm-image")]
mod shm;
pub mod threads;

#[cfg(feature = "image")]
// SAFETY: `Memory` consists of atomic integers, for which zero is valid.
static MEMORY: tracer_common::gate::Memory = unsafe { core::mem::zeroed() };

/// Refers to an undefined symbol, so the test of the library's imports fails if any code can panic.
#[cfg(all(any(feature = "image", feature = "shm-image"), not(test)))]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn the_gate_must_not_panic() -> !;
    }
    the_gate_must_not_panic()
}

#[cfg(test)]
fn fresh_memory() -> Box<tracer_common::gate::Memory> {
    // SAFETY: `Memory` consists of atomic integers, for which zero is valid.
    unsafe { Box::new_zeroed().assume_init() }
}
