//! How the tracer has a running process make system calls, without stopping any of its threads.
//!
//! The tracer writes a stub into unused bytes behind a file's code, and makes the allocator's
//! functions call it. The first thread to get there maps a [`RequestPage`], and carries out the requests
//! that the tracer writes into it. Other threads wait in the stub until that is over. Every wait has a
//! time limit, and a thread enters the stub only once, so the tracer may die at any step.

use bytemuck::{Pod, Zeroable};

use super::socket::Setup;

/// The serving thread sleeps this long between looks at the request page, at most this many times in a row.
pub const NAP_NANOS: u64 = 50_000;
pub const MAX_NAPS: u32 = 4000;
/// How long the other threads wait for it.
pub const MAX_WAIT_NANOS: u64 = 500_000_000;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StubArguments {
    pub request_page: u64,
    /// A thread that has been in the stub has this in its countdown word.
    pub mark: u32,
    /// The process's pid in its own namespace. A child passes through the stub.
    pub pid: u32,
    /// Nonzero if the request page is mapped already.
    pub is_mapped: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RequestPage {
    /// One of [`request`]. The thread clears it once it has set `result`.
    pub request: u32,
    /// Nonzero once the serving thread has left.
    pub is_done: u32,
    /// Nonzero once a thread serves the request page.
    pub is_claimed: u64,
    /// The thread stores the request page's own address here, which tells it from the program's memory.
    pub own_address: u64,
    pub result: i64,
    /// The system call's number, or the function's address.
    pub target: u64,
    pub arguments: [u64; 6],
    /// Room for what the arguments point to.
    pub name: [u8; 24],
    pub setup: Setup,
}

/// Values of [`RequestPage::request`]. Each fits in the lowest byte, so it is written at once.
pub mod request {
    pub const SYSCALL: u8 = 1;
    /// A system call that returns a descriptor. The thread closes it at the next such call, or when it
    /// leaves.
    pub const OPEN: u8 = 2;
    pub const CALL: u8 = 3;
    pub const LEAVE: u8 = 4;
}
