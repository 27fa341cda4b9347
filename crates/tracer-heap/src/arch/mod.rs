//! What depends on the CPU. Each architecture's file defines the same names.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

pub use tracer_common::arch::ADDRESS_BITS;
/// Memory is read in units of the smallest page. A larger page counts as several, so a core can come
/// from a kernel with any page size.
pub use tracer_linux::arch::MIN_PAGE_SIZE as PAGE_SIZE;

pub use self::native::*;

/// Programs keep tags in the bits above an address.
pub const ADDRESS_END: u64 = 1 << ADDRESS_BITS;

/// The place of the thread's id in glibc's `struct pthread`.
pub const GLIBC_TID_OFFSET: u64 = tracer_common::arch::THREAD_ID_OFFSETS[0] as u64;

/// The bytes of a core's `NT_PRPSINFO` note.
pub mod prpsinfo {
    use std::ops::Range;

    pub const PID: usize = 24;
    pub const NAME: Range<usize> = 40..56;
}
