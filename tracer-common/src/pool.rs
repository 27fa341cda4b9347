//! The configuration and per-thread state of the probes on custom pools.

use bytemuck::{Pod, Zeroable};

/// Must be a power of two.
pub const MAX_POOLS: usize = 4;
/// The size of the `POOL_SITES` map. A probe's cookie holds its index in that map.
pub const MAX_SITES: u32 = 1024;

/// Values of [`PoolSite::role`].
pub mod role {
    /// The entry of the pool's allocation function. `pointer` is the function's out parameter, if
    /// it has one.
    pub const ENTER: u32 = 1;
    /// A return instruction of the allocation function, with the result in `pointer`.
    pub const RETURN: u32 = 2;
    /// A tail call from the allocation function into another file. The next block that `malloc`
    /// returns is the function's result.
    pub const TAIL: u32 = 3;
    /// The entry of the pool's release function.
    pub const RELEASE: u32 = 4;
    /// USDT markers, which can be in the middle of any function.
    pub const MARK_TAKEN: u32 = 5;
    pub const MARK_RELEASED: u32 = 6;
    /// Both `ENTER` and `TAIL`, when they are the same instruction. Two separate probes could run
    /// in either order.
    pub const ENTER_AND_LEAVE: u32 = 7;
}

/// Where a probe finds a value. An all-zero operand is the constant zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Operand {
    /// The index plus one of a register in the kernel's `pt_regs`, or zero for no register.
    pub register: u32,
    /// Nonzero if the sum of the register and the constant is the value's address, and zero if the
    /// sum is the value itself.
    pub in_memory: u32,
    pub constant: u64,
    /// Selects the valid bits of the value.
    pub mask: u64,
}

impl Operand {
    pub const fn constant(value: u64) -> Self {
        Self { register: 0, in_memory: 0, constant: value, mask: u64::MAX }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct PoolSite {
    pub role: u32,
    pub pool: u32,
    pub pointer: Operand,
    pub size: Operand,
}

/// A thread's outermost pending call of a pool's allocation function.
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
