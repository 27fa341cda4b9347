//! Everything in the gate that depends on the CPU.

mod x86_64;

pub use self::x86_64::*;
