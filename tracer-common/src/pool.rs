//! What the probes on a custom pool are told, and what they remember.

use bytemuck::{Pod, Zeroable};

/// A power of two.
pub const MAX_POOLS: usize = 4;
/// The entries of `POOL_SITES`. A probe's cookie holds its index.
pub const MAX_SITES: u32 = 1024;

/// Values of [`PoolSite::role`].
pub mod role {
    /// The entry of the function that hands a block out. `pointer` is its out parameter, if any.
    pub const ENTER: u32 = 1;
    /// An instruction that returns from that function, with the result in `pointer`.
    pub const RETURN: u32 = 2;
    /// A jump out of it into another file. The next block from `malloc` is its result.
    pub const TAIL: u32 = 3;
    /// The entry of the function that takes a block back.
    pub const RELEASE: u32 = 4;
    /// Markers in the middle of any function.
    pub const MARK_TAKEN: u32 = 5;
    pub const MARK_RELEASED: u32 = 6;
    /// `ENTER` and `TAIL` on one instruction, where two probes would run in any order.
    pub const ENTER_AND_LEAVE: u32 = 7;
}

/// Where a value is at a probe. All zeros is the constant zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Operand {
    /// One more than the index of a register among those that the kernel saves, or zero for none.
    pub register: u32,
    /// The register and the constant add up to its address, not to itself.
    pub in_memory: u32,
    pub constant: u64,
    /// The bits that count.
    pub mask: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct PoolSite {
    pub role: u32,
    pub pool: u32,
    pub pointer: Operand,
    pub size: Operand,
}

/// The outermost call that a thread is in of a pool's function for handing blocks out.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PoolCall {
    /// The stack pointer at entry. Zero outside a call.
    pub sp: u64,
    pub fp: u64,
    pub return_address: u64,
    pub size: u64,
    pub out: u64,
    pub left_by_jump: u64,
}
