//! How the tracer keeps the other threads of an exiting process still while it inspects the heap.

/// glibc and musl keep this signal for themselves, so a program can neither handle nor block it.
pub const SIGNAL: i32 = 33;
/// The gate's handler waits on a futex for this value, by which the tracer recognizes it.
pub const FUTEX_VALUE: u32 = 0x7061_726b;
