//! x86-64 with the System V calling convention.

pub mod operand;
pub mod patch_site;
pub mod prefix;
pub mod probe_site;
pub mod trampoline;
pub mod unwind;

/// How many integer arguments a function takes in registers. Further arguments are on the stack.
pub const ARGUMENT_REGISTERS: usize = 6;

/// The end of the address range that a process gets unless it asks for higher addresses.
pub const MAX_USER_ADDRESS: u64 = 1 << 47;
