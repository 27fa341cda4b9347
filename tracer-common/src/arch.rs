//! The shared constants that are specific to x86-64.

pub const PAGE_SIZE: u64 = 4096;

/// The path of the kernel struct field that holds a task's thread pointer.
pub const THREAD_POINTER_FIELD: &str = "task_struct.thread.fsbase";
